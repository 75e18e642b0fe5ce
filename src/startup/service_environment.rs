//! Selects the environment variables that a wave needs in order to run later as a service.

use jiff::Timestamp;

use super::{item_source::GRAPHBAN_API_KEY_VARIABLE, project_inputs::discover_repo};
use crate::{
    config::options::RunOptions,
    fleet::{locate_fleet_files, resolve_fleet},
    model::{Fleet, GITHUB_VARIABLES, LEDGER_VARIABLE, Result, Variables},
    sandbox::{SandboxPolicy, known_paths::is_credential_path_variable},
    util::text::matches_any_pattern,
    vendor::{AgentInvocation, Vendor},
};

/// Variables that a login session sets. Saved values become stale, so a service run prefers the current ones.
pub const SESSION_VARIABLES: [&str; 4] = ["SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "TMPDIR"];
const GIT_VARIABLES: &str = "GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL EMAIL GNUPGHOME";

/// The variables of `options` that the wave uses, and those in `extra_names`.
pub fn select_required_variables(options: &RunOptions, extra_names: &[String]) -> Result<Variables> {
    let (location, root) = (&options.location, discover_repo(&options.location)?.root().to_owned());
    let variables = &location.variables;
    let fleet = resolve_fleet(&options.fleet, &options.sandbox.pass_env, Some(&root), variables, Timestamp::now())?;
    let mut patterns = [extra_names, fleet.passed_variables()].concat();
    let forge_names = GITHUB_VARIABLES.split(' ').filter(|_| options.is_pushing());
    let tracker_names = location.issue_query.iter().flat_map(|query| query.tracker.get_variable_patterns().split(' '));
    let server_name = location.server.as_ref().map(|_| GRAPHBAN_API_KEY_VARIABLE);
    let names = GIT_VARIABLES.split(' ').chain(SESSION_VARIABLES).chain([LEDGER_VARIABLE]);
    patterns.extend(names.chain(forge_names).chain(tracker_names).chain(server_name).map(Into::into));
    if fleet.file().is_some() {
        let providers = locate_fleet_files(Some(&root))?.load_active_file()?.unwrap_or_default().providers;
        patterns.extend(
            providers.into_iter().filter(|entry| entry.is_enabled).filter_map(|entry| entry.definition.key_env),
        );
    }
    for (_, command, _) in fleet.list_agents() {
        patterns.extend(list_agent_variables(command.vendor(), fleet.fleet(), variables));
    }
    let (mut selected, child_policy) = (variables.clone(), SandboxPolicy::from_allowed_variables(variables, &[]));
    selected.retain(|name, _| {
        child_policy.get_variable(name).is_some()
            || matches_any_pattern(name, patterns.iter().map(String::as_str))
            || is_credential_path_variable(name)
    });
    Ok(selected)
}

/// The names or patterns of the `variables` that the CLI of `vendor` uses.
fn list_agent_variables(vendor: &Vendor, fleet: &Fleet, variables: &Variables) -> Vec<String> {
    let mut names = (vendor.list_variables)(variables);
    let Some(state) = &vendor.state else { return names };
    names.push(state.variable.into());
    // A CLI's settings can refer to any variable. A variable is in use if removing it changes a job's configuration.
    let provider_models =
        fleet.providers.iter().flat_map(|provider| provider.model.iter().chain(provider.models.values()));
    let tier_models = fleet.flagged_tiers.values().flat_map(|target| &target.model);
    let models = Vec::from_iter(provider_models.chain(tier_models).map(|model| Some(&**model)).chain([None]));
    let build_configurations = |variables: &Variables| {
        Vec::from_iter(models.iter().map(|&model| {
            let invocation = AgentInvocation { variables: Some(variables), model, ..AgentInvocation::default() };
            ((vendor.build_job_variables)(&invocation), (state.build_settings)(variables, &invocation))
        }))
    };
    let baseline = build_configurations(variables);
    let is_used = |name: &&String| {
        let mut remaining = variables.clone();
        remaining.remove(*name);
        build_configurations(&remaining) != baseline
    };
    names.extend(variables.keys().filter(is_used).cloned());
    names
}
