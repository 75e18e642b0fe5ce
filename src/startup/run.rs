//! Runs one wave: resolves its inputs, acquires its resources and starts the driver.

use jiff::Timestamp;
use tokio::sync::mpsc;

use super::{
    inputs::{Purpose, resolve_inputs},
    resources::acquire_resources,
};
use crate::{
    backlog::PlanRequest,
    config::options::RunOptions,
    driver::{self, ShutdownListener, SignalListener, SpawnRequest},
    model::{JournalEntry, Report, Result},
};

pub enum WaveTask {
    /// Runs the items of the backlog, the issues or the server.
    RunItems,
    /// Runs one job that writes a backlog.
    WritePlan(PlanRequest),
    /// Runs the agents that an MCP client requests, until the sender is dropped.
    ServeSpawnRequests(mpsc::Receiver<SpawnRequest>),
}

/// Runs a wave to its end, and calls `on_entry` with each journal entry after it is written.
pub async fn run_wave(
    options: RunOptions,
    task: WaveTask,
    on_entry: &mut (dyn FnMut(&JournalEntry) + Send),
) -> Result<Report> {
    run_wave_with_signals(SignalListener::install_handlers()?, options, task, on_entry).await
}

/// As [`run_wave`], for a caller that must not miss a signal that arrives before the call.
pub async fn run_wave_with_signals(
    mut signals: SignalListener,
    options: RunOptions,
    task: WaveTask,
    on_entry: &mut (dyn FnMut(&JournalEntry) + Send),
) -> Result<Report> {
    let (plan, spawn_requests) = match task {
        WaveTask::RunItems => (None, None),
        WaveTask::WritePlan(plan) => (Some(plan), None),
        WaveTask::ServeSpawnRequests(receiver) => (None, Some(receiver)),
    };
    let now = Timestamp::now();
    let deadline = options.limits.deadline.map(|duration| now + duration);
    let shutdown = ShutdownListener::start_listening(options.limits.child_wall_clock, deadline)?;
    let result = async { acquire_resources(resolve_inputs(options, plan, Purpose::Run, now).await?, now).await };
    match result.await {
        Ok(opened) => driver::drive_wave(opened, signals, shutdown, spawn_requests, on_entry).await,
        Err(error) => {
            let report = shutdown.report_failed_open(error, &mut signals).await?;
            on_entry(&JournalEntry::WaveEnded { report: Box::new(report.clone()) });
            Ok(report)
        }
    }
}
