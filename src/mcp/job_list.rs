//! A repository's children, reconstructed from its journal, so that any supervisor's children are included.

use std::{collections::BTreeMap, path::Path, time::SystemTime};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    child::KeeperHandle,
    ledger::Database,
    model::{ItemId, JobExit, JobId, JobLaunch, JobOutcome, JournalEntry, Result, Step},
};

/// The number of recent runs to search for children that are still running.
const MAX_RUN_COUNT: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct ChildRecord {
    job: JobId,
    item: ItemId,
    launch: JobLaunch,
    step: Step,
    launched_at: Timestamp,
    launch_latency_seconds: f64,
    exit: Option<JobExit>,
    /// Whether the wave accepted its work, and a description of the result.
    result: Option<(bool, String)>,
}

/// The children of the last run, and those of earlier runs that have no recorded exit.
pub(super) async fn read_children(state_directory: &Path) -> Result<Vec<ChildRecord>> {
    let database = Database::open_read_only(state_directory).await?;
    let entries = database.load_recent_entries(MAX_RUN_COUNT).await;
    database.close_pool().await;
    let (mut started_jobs, mut records) = (BTreeMap::new(), Vec::<ChildRecord>::new());
    for (time, entry) in entries? {
        let mut set_result = |item: &ItemId, is_accepted: bool, detail: String| {
            if let Some(record) = records.iter_mut().rfind(|record| record.item == *item) {
                record.result = Some((is_accepted, detail));
            }
        };
        match entry {
            JournalEntry::Proposed { item, branch, .. } => {
                set_result(&item, true, format!("its work is on {}", branch.unwrap_or_default()))
            }
            JournalEntry::Approved { item, .. } => set_result(&item, true, "it approved the item".into()),
            JournalEntry::Failed { item, failure, .. } => set_result(&item, false, failure.summary),
            JournalEntry::WaveStarted { .. } => records.retain(|record| record.exit.is_none()),
            JournalEntry::JobStarted { job, item, step, .. } => _ = started_jobs.insert(job, (item, step, time)),
            JournalEntry::Launched { job, launch } => {
                let Some((item, step, started_at)) = started_jobs.remove(&job) else { continue };
                let launch_latency_seconds = time.duration_since(started_at).as_secs_f64();
                let (launched_at, exit, result) = (time, None, None);
                records.push(ChildRecord {
                    job,
                    item,
                    launch,
                    step,
                    launched_at,
                    launch_latency_seconds,
                    exit,
                    result,
                });
            }
            JournalEntry::JobEnded { job, exit, .. } => {
                for record in records.iter_mut().filter(|record| record.job == job) {
                    record.exit = Some(exit.clone().unwrap_or(JobOutcome::Stopped.into()));
                }
            }
            _ => {}
        }
    }
    Ok(records)
}

impl ChildRecord {
    pub fn job(&self) -> JobId {
        self.job
    }

    pub fn item(&self) -> &ItemId {
        &self.item
    }

    pub fn launch(&self) -> &JobLaunch {
        &self.launch
    }

    pub fn exit(&self) -> Option<&JobExit> {
        self.exit.as_ref()
    }

    pub fn is_running(&self) -> bool {
        self.exit.is_none() && KeeperHandle::from_job_directory(&self.launch.job_directory).is_alive()
    }

    /// The total size of its logs in bytes, and the seconds since the last write.
    pub fn measure_output(&self) -> (u64, Option<f64>) {
        let logs = ["stdout.log", "stderr.log"].map(|name| self.launch.job_directory.join(name).metadata());
        let logs = Vec::from_iter(logs.into_iter().flatten().filter(|log| log.len() > 0));
        let last_write = logs.iter().filter_map(|log| log.modified().ok()).max();
        let silence = last_write.map(|time| SystemTime::now().duration_since(time).unwrap_or_default().as_secs_f64());
        (logs.iter().map(|log| log.len()).sum(), silence)
    }

    pub fn get_age_seconds(&self) -> f64 {
        Timestamp::now().duration_since(self.launched_at).as_secs_f64()
    }

    /// `reported_bytes` is the log size at the previous call, and `stop_reason` is the `reason` passed to `stop`.
    pub fn to_json(&self, reported_bytes: u64, stop_reason: Option<&str>) -> Value {
        let (launch, (total_bytes, silence)) = (&self.launch, self.measure_output());
        let stopped_because = self.exit.as_ref().and_then(|exit| match exit.outcome {
            JobOutcome::Cancelled => Some(stop_reason.unwrap_or("asked")),
            JobOutcome::TimedOut => Some("wall_clock"),
            JobOutcome::Stopped | JobOutcome::TokenLimitExceeded => Some("shutdown"),
            _ => None,
        });
        let (verdict, detail) = match &self.result {
            // A judge that rejects the work has still completed its job.
            Some((is_accepted, detail)) if *is_accepted || self.step == Step::Review => ("did", &**detail),
            Some((_, detail)) => ("nothing", &**detail),
            None => ("unknown", "no result yet"),
        };
        let debug_log = Some(launch.job_directory.join("debug.log")).filter(|log| log.exists());
        json!({
            "agent_id": launch.agent, "pid": launch.pid, "adapter": launch.adapter, "branch": launch.branch,
            "worktree": launch.worktree, "running": self.is_running(), "stopped_because": stopped_because,
            "registration_latency": self.launch_latency_seconds, "wall_clock_cap": launch.wall_clock.as_secs_f64(),
            "debug_log": debug_log, "outcome": {"verdict": verdict, "items": [self.item], "detail": detail},
            "output": {
                "total_bytes": total_bytes, "new_bytes": total_bytes.saturating_sub(reported_bytes), "watched": true,
                "age": self.get_age_seconds(), "silent_for": silence.map_or(json!("never_wrote"), Value::from),
            },
        })
    }
}
