//! `gbfleet fleet list`, `route` and `doctor`.

use clap::Args;
use jiff::Timestamp;

use super::context::FleetCommandContext;
use crate::{
    cli::{
        doctor::{DoctorReport, check_fleet},
        output::{print_json, print_line, write_stdout},
    },
    config::{fleet::token, options::FleetOptions},
    fleet::ResolvedFleet,
    ledger::Database,
    model::{Item, Result, Step, from_wire_name, to_wire_name},
    startup, view,
    wave::routing::{ProviderStatus, RoutingRequest, resolve_route},
};

#[derive(Debug, Args)]
pub(super) struct RouteArgs {
    /// Item id, or a task description
    #[arg(value_name = "ITEM|TEXT")]
    task: String,
    /// Step to route: plan, build, review, repair or rule
    #[arg(long, default_value = "build", value_parser = |text: &str| from_wire_name::<Step>(text).ok_or("unknown step"))]
    step: Step,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fleet: FleetOptions,
}

pub(super) fn print_providers(context: &FleetCommandContext) -> Result<()> {
    let mut fleet = context.resolve_fleet(&FleetOptions { allows_any_cli: true, ..FleetOptions::default() })?;
    fleet.probe_credentials(&context.location.variables);
    match fleet.file() {
        Some(path) => print_line(&path.display().to_string()),
        None => print_line("There is no fleet.toml. `gbfleet fleet init` writes one."),
    }
    write_stdout(&view::format_fleet(fleet.fleet()));
    Ok(())
}

/// Returns 1 if no provider can run the task.
pub(super) async fn print_route(context: &FleetCommandContext, arguments: RouteArgs) -> Result<i32> {
    let RouteArgs { task, step, json, fleet } = arguments;
    let (location, mut fleet) = (&context.location, context.resolve_fleet(&fleet)?);
    fleet.probe_credentials(&location.variables);
    let (mut item, mut record) = (Item::new("".into(), "".into(), task.clone()), None);
    if let Some(repo) = &context.repo {
        let database = Database::open_read_only(&repo.get_state_directory()).await?;
        startup::load_routing_preferences(&mut fleet, None, &database).await?;
        let items = startup::read_project(location, repo.clone(), None).map_or_default(|project| project.items);
        item = items.iter().find(|item| item.id.eq_ignore_ascii_case(&task)).map_or(item, |item| Item::clone(item));
        record = database.load_item_record(&location.wave, &item.key).await?;
    }
    let request = RoutingRequest::from_item(&item, &record.unwrap_or_default(), step);
    let route = resolve_route(fleet.fleet(), &ProviderStatus::from_fleet(fleet.fleet()), &request, Timestamp::now());
    if json {
        print_json(&route.to_json_explanation())
    } else {
        write_stdout(&view::format_resolution(&route))
    }
    Ok(i32::from(route.ranking.is_empty()))
}

pub(super) fn run_doctor(context: &FleetCommandContext) -> i32 {
    let mut report = DoctorReport::default();
    let fleet = check_fleet(&mut report, context.resolve_fleet(&FleetOptions::default()), &context.location.variables);
    for account in context.paths.load_active_file().into_iter().flatten().flat_map(|file| file.accounts) {
        let (name, path) = (&account.name, &account.token_file);
        let token = token::read_token(path).map_err(|error| error.with_context(name));
        report.record_result("account", token, |_| format!("{name}: {} is private", path.display()));
    }
    if let Some(fleet) = fleet.filter(|fleet| fleet.file().is_some()) {
        check_routing_rules(&report, &fleet);
        let is_listed = |name: &&str| fleet.fleet().providers.iter().any(|provider| provider.adapter == *name);
        for name in context.list_installed_clis().filter(|name| !is_listed(name)) {
            let text = format!("{name} is installed, and not in the fleet; `gbfleet fleet init --merge` adds it");
            report.print_unknown("drift", &text);
        }
    }
    report.to_exit_code()
}

fn check_routing_rules(report: &DoctorReport, fleet: &ResolvedFleet) {
    let routing = &fleet.fleet().routing;
    let kind_rules = routing.kinds.iter().map(|(kind, targets)| (to_wire_name(kind), targets));
    let tier_rules = routing.tiers.iter().map(|(tier, targets)| (to_wire_name(tier), targets));
    let is_usable = |provider: &str| fleet.list_agents().any(|(key, ..)| key.split('@').next() == Some(provider));
    for (rule, targets) in kind_rules.chain(tier_rules) {
        for target in targets.iter().filter(|target| !is_usable(&target.provider)) {
            report.print_unknown("routing", &format!("{rule} is routed to {target}, which is unavailable"));
        }
    }
}
