//! Checks of the agents, their credentials, the budget and routing. They use the same resolver as a wave.

use jiff::Timestamp;

use super::report::DoctorReport;
use crate::{
    config::options::RunOptions,
    fleet::{ResolvedFleet, resolve_fleet},
    ledger::Database,
    model::{Error, Fleet, Result, RoutingFilter, Step, Tier, Variables, VerificationStatus, to_wire_name},
    startup::{self, BudgetPolicy},
    util::text::truncate_to_line,
    vendor::CredentialSource,
    wave::routing::{ProviderStatus, RoutingRequest, resolve_route},
};

pub(super) async fn check_agents(report: &mut DoctorReport, options: &RunOptions) {
    let (location, now) = (&options.location, Timestamp::now());
    let repo = startup::discover_repo(location).ok();
    let root = repo.as_ref().map(|repo| repo.root());
    let fleet = resolve_fleet(&options.fleet, &options.sandbox.pass_env, root, &location.variables, now);
    let Some(mut fleet) = check_fleet(report, fleet, &location.variables) else { return };
    match BudgetPolicy::new(options.limits.tokens, &fleet, 0).compute_limits() {
        Ok(None) => report.print_unknown("budget", "no budget is set, so only the attempt limit bounds token usage"),
        limits => _ = report.record_result("budget", limits, |_| "the budget can be enforced".into()),
    }
    // `check_project` has already reported these errors.
    let server = startup::connect_server(location).await.ok().flatten();
    let Some(repo) = repo else { return };
    let Ok(database) = Database::open_read_only(&repo.get_state_directory()).await else { return };
    if startup::load_routing_preferences(&mut fleet, server.as_ref(), &database).await.is_ok() {
        check_tiers(report, fleet.fleet(), now);
        if fleet.fleet().matrix.is_user_supplied || server.is_some() {
            check_matrix(report, &fleet);
        }
    }
}

/// Probes and reports each agent, then reports the builders and the judges. Returns the probed fleet.
pub(crate) fn check_fleet(
    report: &mut DoctorReport,
    fleet: Result<ResolvedFleet>,
    variables: &Variables,
) -> Option<ResolvedFleet> {
    let describe =
        |fleet: &ResolvedFleet| fleet.file().map_or("no fleet.toml".into(), |path| path.display().to_string());
    let mut fleet = report.record_result(if fleet.is_ok() { "fleet" } else { "worker" }, fleet, describe)?;
    fleet.probe_credentials(variables);
    for (account_key, command, credential) in fleet.list_agents() {
        let vendor = command.vendor();
        let output = (vendor.program.is_some() && !vendor.is_built_in).then(|| command.run_probe(&["--version"]));
        let version = output.as_ref().and_then(|output| output.lines().next());
        let version = version.map_or_default(|line| format!(", {}", truncate_to_line(line, 60)));
        let warning = if vendor.is_verified { "" } else { "; its adapter is unverified against the real CLI" };
        let text = format!("{account_key}: {}{version}{warning}", command.program().display());
        report.print_status(vendor.is_verified, "worker", &text);
        let (is_confirmed, text) = match fleet.fleet().health.get(account_key) {
            Some(health) => (false, format!("{account_key} {}", health.describe_state(account_key))),
            None => (*credential != CredentialSource::Unknown, format!("{account_key}: {credential}")),
        };
        report.print_status(is_confirmed, "credential", &text);
    }
    check_route(report, fleet.fleet(), "builders", Step::Build);
    check_route(report, fleet.fleet(), "judges", Step::Review);
    Some(fleet)
}

fn check_route(report: &mut DoctorReport, fleet: &Fleet, subject: &str, step: Step) {
    let route = resolve_route(fleet, &ProviderStatus::from_fleet(fleet), &RoutingRequest::new(step), Timestamp::now());
    let is_pinned = fleet.routing.steps.contains_key(&step);
    let results = route.filter_results.iter().filter(|result| is_pinned || result.filter != RoutingFilter::Enabled);
    for (choice, reason) in results.filter(|_| !route.ranking.is_empty()).flat_map(|result| &result.dropped) {
        report.print_unknown(subject, &format!("{choice} {reason}"));
    }
    let providers = Vec::from_iter(route.ranking.iter().map(|choice| choice.selection.format_with_billing()));
    match route.emptied_by {
        None => report.print_pass(subject, &providers.join(", then ")),
        Some(RoutingFilter::Cooling) => report.print_unknown(subject, &route.explain_empty_ranking()),
        Some(_) => {
            let hint = "`gbfleet fleet list` shows the providers";
            report.record_failure(subject, &Error::config(route.explain_empty_ranking(), hint))
        }
    }
}

fn check_tiers(report: &DoctorReport, fleet: &Fleet, now: Timestamp) {
    for tier in [Tier::Cheap, Tier::Frontier] {
        let request = RoutingRequest { tier: Some(tier), ..RoutingRequest::new(Step::Build) };
        let route = resolve_route(fleet, &ProviderStatus::default(), &request, now);
        let best = route.ranking.first().map(|choice| format!("{} ({})", choice.selection, choice.source));
        let text = format!("{}: {}", to_wire_name(tier), best.unwrap_or_else(|| route.explain_empty_ranking()));
        report.print_status(!route.ranking.is_empty(), "tier", &text);
    }
}

fn check_matrix(report: &DoctorReport, fleet: &ResolvedFleet) {
    for row in &fleet.fleet().matrix.rows {
        let is_available = fleet.list_agents().any(|(_, command, _)| command.vendor().name == row.harness);
        let (tier, status) = (to_wire_name(row.tier), to_wire_name(row.status));
        let model = row.model.as_deref().unwrap_or("its default model");
        let membership = if is_available { "in" } else { "not in" };
        let text = format!("{tier}: {} with {model}; {status}; {membership} this fleet", row.harness);
        report.print_status(is_available && row.status == VerificationStatus::Verified, "matrix", &text);
    }
}
