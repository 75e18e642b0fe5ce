//! Computes what a wave would do. It takes no lock, registers no agent, fetches nothing and writes nothing.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    base_branch::BaseQuery,
    budget::{BudgetPolicy, DAILY_BUDGET_WINDOW},
    checks::resolve_checks,
    initial_state::{RepoStateLoader, load_stored_state},
    inputs::{Purpose, WaveInputs, resolve_inputs},
    item_source::load_routing_preferences,
    sandbox_inputs::resolve_copy_paths,
    validate::ResolvedValues,
};
use crate::{
    cluster,
    config::options::RunOptions,
    ledger::{Database, MetadataKind},
    model::{BacklogStatus, DryRunPlan, HoldKind, Item, Result, Secrets, Sha},
    repo::WaveBranch,
    source::ItemListing,
    wave::{Wave, policy::PrerequisiteAssessment},
};

/// Reading an item's prerequisites takes one call to the server per item.
const MAX_INSPECTED_ITEMS: usize = 40;

/// Returns the plan, and the notices that the wave would start with.
pub async fn plan_dry_run(options: RunOptions) -> Result<(DryRunPlan, Vec<String>)> {
    let now = Timestamp::now();
    simulate_wave(resolve_inputs(options, None, Purpose::DryRun, now).await?, now).await
}

/// Returns the error that a real wave would fail to start with, without side effects.
pub async fn validate_startup(options: RunOptions) -> Result<()> {
    let now = Timestamp::now();
    simulate_wave(resolve_inputs(options, None, Purpose::Run, now).await?, now).await.map(drop)
}

async fn simulate_wave(mut inputs: WaveInputs, now: Timestamp) -> Result<(DryRunPlan, Vec<String>)> {
    let database = Database::open_read_only(&inputs.project.repo.get_state_directory()).await?;
    if inputs.fleet_error.is_none() {
        load_routing_preferences(&mut inputs.fleet, inputs.server.as_ref(), &database).await?;
    }
    let WaveInputs { options, project, fleet, server, services, .. } = &inputs;
    let (wave, prd, remote) = (&options.location.wave, options.scope.prd.as_deref(), services.remote());
    let spent_today = database.sum_tokens_since(now - DAILY_BUDGET_WINDOW).await?;
    let token_limits = BudgetPolicy::new(options.limits.tokens, fleet, spent_today).compute_limits()?;
    let stored_base = database.get_metadata(MetadataKind::Base, wave).await?;
    let query = BaseQuery::new(options, server.as_ref(), stored_base.as_deref());
    let status = query.read_branch_status(project, remote)?;
    let checks = resolve_checks(options, project, &status)?;
    resolve_copy_paths(options, &project.repo, &status)?;
    let listing = match (server, &inputs.issue_source) {
        (Some(server), _) => server.list_items(prd, &BTreeSet::new()).await?,
        (None, issue_source) => {
            let items = issue_source.as_ref().map_or(&project.items[..], |source| source.items()).to_vec();
            ItemListing { items, has_external_workers: false }
        }
    };
    let mut state = load_stored_state(&database, wave, listing).await?;
    database.close_pool().await;
    let wave_branch =
        &WaveBranch::new(project.repo.clone(), wave, &status, project.get_backlog_writer(), Secrets::default());
    RepoStateLoader::new(project, &status, wave_branch, remote).load_repo_state(options, &mut state)?;
    if let Some((url, name)) = &inputs.shared_wave {
        cluster::load_cluster_state(url, name.clone(), &mut state).await?;
    }

    let mut notices = [&checks.notices[..], &inputs.checkout_notices].concat();
    notices.extend(inputs.fleet_error.as_ref().map(|error| format!("a real run would fail to start: {error}")));
    notices.extend(
        options.is_pushing().then(|| format!("{}; a dry run uses the last fetch", services.describe_delivery())),
    );
    let server_fields =
        inspect_server(&inputs, wave_branch, status.base_commit(), &mut state.items, &mut notices).await?;
    let values = ResolvedValues {
        wave_branch,
        fleet: fleet.fleet().clone(),
        token_limits,
        seats: None,
        has_verify_command: checks.verify.is_some(),
        has_remote: remote.is_some(),
        is_planning: false,
        is_dry_run: true,
    };
    let wave = Wave::new(options.build_wave_config(values, now), state, status.get_tip().clone());
    Ok((DryRunPlan { server: server_fields, ..wave.into_dry_run_plan(now) }, notices))
}

/// Holds the ready `items` whose prerequisites are not in `base`. Returns the plan's server-specific keys.
async fn inspect_server(
    inputs: &WaveInputs,
    wave_branch: &WaveBranch,
    base: &Sha,
    items: &mut [Arc<Item>],
    notices: &mut Vec<String>,
) -> Result<serde_json::Map<String, Value>> {
    let Some(server) = &inputs.server else { return Ok(Default::default()) };
    let (prd, mut dependency_holds) = (inputs.options.scope.prd.as_deref(), Vec::new());
    let is_ready = |item: &&mut Arc<Item>| {
        let is_open = item.source_hold.is_none() && !item.in_review && item.status == BacklogStatus::Open;
        is_open && prd.is_none_or(|prd| item.is_in_prd(prd))
    };
    for (index, item) in items.iter_mut().filter(is_ready).enumerate() {
        if index == MAX_INSPECTED_ITEMS {
            notices.push(format!("the prerequisites of only the first {MAX_INSPECTED_ITEMS} ready items were read"));
            break;
        }
        let details = server.get_item_details(item).await?;
        let PrerequisiteAssessment { hold, warning } =
            inputs.services.check_prerequisites(wave_branch, &details, base, false).await?;
        notices.extend(warning.map(|warning| format!("{}: {warning}", item.id)));
        if let Some(hold) = hold.as_ref().filter(|hold| hold.kind == HoldKind::AwaitingMerge) {
            dependency_holds.push(json!({"item": item.id, "waiting_on": hold.held_by, "already_held": false}));
        }
        Arc::make_mut(item).source_hold = hold;
    }
    let mut fields = server.describe_allocation(prd).await?;
    fields.insert("dependency_holds".into(), dependency_holds.into());
    Ok(fields)
}
