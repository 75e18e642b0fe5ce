//! Runs the ships' waves in sequence. Each wave gets the limits that the earlier waves did not consume.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;

use super::report::{ShipReport, ShipsReport};
use crate::{
    config::{
        options::{BudgetOptions, RunOptions, WaveLocation},
        ships::ShipsFile,
    },
    driver::SignalListener,
    model::{DryRunPlan, ExitReason, ItemId, JournalEntry, Report, Result, Variables},
    startup::{self, ShipDependencies, WaveTask, add_ship_context},
};

pub enum ShipsEvent<'a> {
    /// A wave is about to start in the named ship, with these options.
    WaveStarting(&'a str, &'a RunOptions),
    Journal(&'a JournalEntry),
}

type EventCallback<'a> = dyn FnMut(ShipsEvent<'_>) + Send + 'a;

struct ShipRun {
    options: RunOptions,
    report: ShipReport,
    /// The items that other ships blocked during its last wave. `None` before its first wave.
    blocked_items: Option<BTreeSet<ItemId>>,
}

/// The name and location of each ship, in file order. Fails if there is no ship.
pub fn list_ship_locations(variables: &Variables) -> Result<Vec<(String, WaveLocation)>> {
    let file = ShipsFile::load_file()?;
    Ok(file.require_ships()?.iter().map(|ship| (ship.name.clone(), WaveLocation::from_ship(ship, variables))).collect())
}

/// `options` with the location of each ship.
pub fn list_ship_options(options: &RunOptions) -> Result<Vec<RunOptions>> {
    let locations = list_ship_locations(&options.location.variables)?;
    Ok(locations.into_iter().map(|(_, location)| RunOptions { location, ..options.clone() }).collect())
}

/// The name, the dry-run plan and the notices of each ship.
pub async fn plan_all_ships(options: &RunOptions) -> Result<Vec<(String, DryRunPlan, Vec<String>)>> {
    ShipDependencies::load_all_ships(options).await?.validate_dependencies()?;
    let mut plans = Vec::new();
    for (name, location) in list_ship_locations(&options.location.variables)? {
        let result = startup::plan_dry_run(RunOptions { location, ..options.clone() }).await;
        let (plan, notices) = result.map_err(add_ship_context(&name))?;
        plans.push((name, plan, notices));
    }
    Ok(plans)
}

/// Validates every ship, then runs waves until no ship can make progress.
pub async fn run_all_ships(options: RunOptions, on_event: &mut EventCallback<'_>) -> Result<ShipsReport> {
    let (mut signals, started_at) = (SignalListener::install_handlers()?, Timestamp::now());
    let mut dependencies = ShipDependencies::load_all_ships(&options).await?;
    dependencies.validate_dependencies()?;
    let mut runs = Vec::new();
    for ship in dependencies.ships() {
        let location = WaveLocation::from_ship(ship, &options.location.variables);
        let options = RunOptions { location, ..options.clone() };
        startup::validate_startup(options.clone()).await.map_err(add_ship_context(&ship.name))?;
        runs.push(ShipRun { options, report: ShipReport::new(ship), blocked_items: None });
    }
    let early_exit = loop {
        let Some((index, blocked_items)) = select_next_ship(&dependencies, &runs) else { break None };
        // Install the wave's listener before polling `signals`, so that no signal is lost between the two.
        let wave_signals = match SignalListener::install_handlers() {
            Ok(listener) => listener,
            Err(error) => break Some(error.into()),
        };
        if let Ok(signal) = tokio::time::timeout(Duration::ZERO, signals.wait_for_signal()).await {
            let report = Report::empty(ExitReason::Interrupted, format!("stopped by signal {signal}"));
            break Some(Report { exit: report.exit + signal, ..report });
        }
        let reports = Vec::from_iter(runs.iter().flat_map(|run| run.report.list_wave_reports()));
        let Some(wave_options) = apply_remaining_limits(runs[index].options.clone(), &reports, started_at) else {
            break Some(Report::empty(ExitReason::Deadline, "the deadline passed".into()));
        };
        let run = &mut runs[index];
        on_event(ShipsEvent::WaveStarting(&run.report.name, &wave_options));
        let mut on_entry = |entry: &JournalEntry| on_event(ShipsEvent::Journal(entry));
        let result =
            startup::run_wave_with_signals(wave_signals, wave_options, WaveTask::RunItems, &mut on_entry).await;
        let report = result.unwrap_or_else(|error| emit_wave_ended(error.into(), on_event));
        let is_interrupted = report.reason == ExitReason::Interrupted;
        run.report.add_wave_report(report);
        if is_interrupted {
            break None;
        }
        match ShipDependencies::load_all_ships(&options).await {
            Ok(reloaded) => dependencies = reloaded,
            Err(error) => break Some(error.into()),
        }
        // The backlog may have gained blocked items during the wave.
        run.blocked_items = Some(&blocked_items | &dependencies.list_blocked_items(&run.report.name));
    };
    let early_exit = early_exit.map(|report| emit_wave_ended(report, on_event));
    Ok(ShipsReport::new(runs.into_iter().map(|run| run.report).collect(), early_exit))
}

/// Emits `WaveEnded` for a `report` that is in no wave's journal.
fn emit_wave_ended(report: Report, on_event: &mut EventCallback<'_>) -> Report {
    on_event(ShipsEvent::Journal(&JournalEntry::WaveEnded { report: Box::new(report.clone()) }));
    report
}

/// The index and the blocked items of a ship that has had no wave, or has had an item unblocked since its last wave.
/// Ships with no blocked item are selected first.
fn select_next_ship(dependencies: &ShipDependencies, runs: &[ShipRun]) -> Option<(usize, BTreeSet<ItemId>)> {
    let runnable = runs.iter().enumerate().filter_map(|(index, run)| {
        let blocked = dependencies.list_blocked_items(&run.report.name);
        run.blocked_items.as_ref().is_none_or(|previous| !previous.is_subset(&blocked)).then_some((index, blocked))
    });
    runnable.min_by_key(|(_, blocked)| !blocked.is_empty())
}

/// Subtracts what `reports` consumed from the limits of `options`. Returns `None` if the deadline has passed.
///
/// A wave with no tokens or children left starts no job, but still adopts running jobs and reports each item's hold.
fn apply_remaining_limits(mut options: RunOptions, reports: &[&Report], started_at: Timestamp) -> Option<RunOptions> {
    let token_count = reports.iter().fold(0, |sum: u64, report| sum.saturating_add(report.consumed_limits.token_count));
    let item_count: usize = reports.iter().map(|report| report.consumed_limits.item_count).sum();
    let job_count: usize = reports.iter().map(|report| report.spawned_job_count).sum();
    let elapsed = Timestamp::now().duration_since(started_at).try_into().unwrap_or_default();
    let limits = &mut options.limits;
    let total = startup::compute_wave_limits(limits.tokens);
    limits.tokens = BudgetOptions {
        budget: total.map(|total| total.soft.saturating_sub(token_count)),
        hard_budget: total.map(|total| total.hard.saturating_sub(token_count)),
        is_hard_budget_derived: limits.tokens.hard_budget.is_none(),
        ..limits.tokens
    };
    // `--max-children N` allows N items and 2N jobs.
    limits.max_children = limits.max_children.map(|limit| limit.saturating_sub(item_count.max(job_count.div_ceil(2))));
    limits.deadline = limits.deadline.map(|duration| duration.saturating_sub(elapsed));
    (limits.deadline != Some(Duration::ZERO)).then_some(options)
}
