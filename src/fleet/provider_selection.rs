//! Selects the providers of a fleet from `fleet.toml` and the flags.

use super::cli_detection::resolve_vendor;
use crate::{
    config::{
        fleet::{FleetFile, ProviderDefinition, ProviderEntry},
        options::{AgentOptions, FleetOptions},
    },
    model::{Error, Matrix, Result, Variables},
    vendor::{EXEC, VENDORS, find_vendor},
};

/// Returns the providers, and the name of the one that flags or detection select as the builder.
pub(super) fn select_providers(
    options: &FleetOptions,
    file: Option<&FleetFile>,
    matrix: &Matrix,
    variables: &Variables,
) -> Result<(Vec<ProviderEntry>, Option<String>)> {
    let (agent, tier_targets) = (&options.agent, options.tiers.iter().map(|(_, target)| target));
    let (mut entries, mut flagged) = (file.map_or_default(|file| file.providers.clone()), None);
    let is_listed = |entries: &[ProviderEntry], name: &str| entries.iter().any(|entry| entry.name == name);
    let adapter = agent.adapter.as_ref().map(|name| name.to_lowercase());
    if !agent.command.is_empty() {
        // A custom command builds, and also runs every other step that the file does not pin to a provider.
        let name = adapter.filter(|name| !is_listed(&entries, name)).unwrap_or_else(|| EXEC.name.into());
        let steps = file.iter().flat_map(|file| &file.routing.steps).filter(|(step, _)| !step.is_editing());
        let targets = Vec::from_iter(steps.flat_map(|(_, targets)| targets).chain(tier_targets.clone()));
        entries.retain(|entry| entry.name != name && targets.iter().any(|target| target.provider == entry.name));
        entries.insert(0, ProviderEntry::with_name(&name));
        flagged = Some(name);
    } else if agent.is_specified() || (file.is_none() && options.tiers.is_empty() && !options.allows_any_cli()) {
        let is_provider_name =
            |name: &String| is_listed(&entries, name) || (file.is_some() && find_vendor(name).is_none());
        let name = match adapter.filter(is_provider_name) {
            Some(name) => name,
            None => resolve_vendor(agent, variables)?.name.into(),
        };
        entries.extend(file.is_none().then(|| ProviderEntry::with_name(&name)));
        flagged = Some(name);
    } else if file.is_none() && options.allows_any_cli() {
        let clis = VENDORS.iter().filter(|vendor| matrix.rows.iter().any(|row| row.harness == vendor.name));
        entries.extend(clis.map(|vendor| ProviderEntry { is_default: false, ..ProviderEntry::with_name(vendor.name) }));
    }
    if let (None, Some(model)) = (&flagged, &agent.model) {
        let names = Vec::from_iter(entries.iter().map(|entry| &*entry.name)).join(", ");
        let suffix = if names.is_empty() { names } else { format!("; configured providers: {names}") };
        return Err(Error::config(
            format!("--model {model} requires --adapter"),
            format!("Pass --adapter NAME{suffix}"),
        ));
    }
    for name in flagged.iter().chain(tier_targets.map(|target| &target.provider)) {
        match file {
            Some(file) if !entries.iter().any(|entry| entry.name == *name && entry.is_enabled) => {
                let message = format!("{name} is absent from {}, or disabled there", file.path.display());
                return Err(Error::config(message, format_args!("Add it, or run `gbfleet fleet enable {name}`")));
            }
            None if !is_listed(&entries, name) => {
                let is_default = flagged.is_none() && !options.allows_any_cli();
                entries.push(ProviderEntry { is_default, ..ProviderEntry::with_name(name) })
            }
            _ => {}
        }
    }
    Ok((entries, flagged))
}

/// The agent options of `entry`. If `is_flagged`, `flags` override its definition.
pub(super) fn merge_agent_options(entry: &ProviderEntry, flags: &AgentOptions, is_flagged: bool) -> AgentOptions {
    let ProviderDefinition { adapter, binary, command, url, reports_usage, .. } = entry.definition.clone();
    let overrides = if is_flagged { flags.clone() } else { AgentOptions::default() };
    let find_built_in = || VENDORS.iter().find(|vendor| vendor.is_built_in).map(|vendor| vendor.name.into());
    let adapter = url.and_then(|_| find_built_in()).or(adapter.filter(|_| command.is_empty()));
    AgentOptions {
        adapter: adapter.or_else(|| Some(entry.name.clone())),
        binary: overrides.binary.or(binary),
        command: if overrides.command.is_empty() { command } else { overrides.command },
        reports_usage: overrides.reports_usage || reports_usage,
        model: overrides.model,
        debug: flags.debug,
    }
}
