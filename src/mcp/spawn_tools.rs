//! The `spawn`, `stop`, `ps` and `orphans` tools. `spawn` passes seats to an ordinary wave, which it starts on demand.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{
    agent_selection::select_agent,
    inputs::{SpawnInput, StopInput},
    job_list::{self, ChildRecord},
    wave_handle::WaveHandle,
};
use crate::{
    child::{KeeperHandle, StopRequest},
    config::options::{RunOptions, WaveLocation},
    driver::SpawnRequest,
    gc,
    ledger::SupervisorLock,
    model::{Error, JobId, Result},
    repo::Repo,
    startup,
    util::mutex::lock_mutex,
};

/// How long `stop` waits for a child to exit and for its work to be saved.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct SpawnTools {
    options: RunOptions,
    repo: Repo,
    /// Locked for the whole of each `spawn`, so that the wave's next journal entries concern that call's seat.
    wave: tokio::sync::Mutex<Option<WaveHandle>>,
    /// For each job: the log size that was last reported, and the `reason` passed to `stop`.
    observations: Mutex<BTreeMap<JobId, (u64, Option<String>)>>,
}

impl SpawnTools {
    pub fn new(options: RunOptions) -> Result<Self> {
        let repo = startup::discover_repo(&options.location)?;
        // A planner that runs in one repository and spawns into another is misconfigured.
        if let Ok(current) = Repo::discover(".".as_ref(), &options.location.variables)
            && options.location.server.is_some()
            && current.common_directory() != repo.common_directory()
        {
            let (current, requested) = (current.root().display(), repo.root().display());
            let message = format_args!("the current repository is {current}, but --repo is {requested}");
            return Err(Error::config(message, "Start the server in the repository that it works on"));
        }
        Ok(Self { options, repo, wave: Default::default(), observations: Mutex::default() })
    }

    pub fn location(&self) -> &WaveLocation {
        &self.options.location
    }

    async fn list_children(&self) -> Result<Vec<ChildRecord>> {
        let mut records = job_list::read_children(&self.repo.get_state_directory()).await?;
        records.retain(|record| {
            // A job's directory is `WORKSPACE/logs/RUN/JOB`.
            let workspace = record.launch().job_directory.ancestors().nth(3);
            workspace.is_some_and(|workspace| gc::is_own_workspace(workspace, &self.repo))
        });
        Ok(records)
    }

    async fn find_child(&self, job: JobId) -> Result<Option<ChildRecord>> {
        Ok(self.list_children().await?.into_iter().find(|record| record.job() == job))
    }

    fn describe_child(&self, record: &ChildRecord) -> Value {
        let mut observations = lock_mutex(&self.observations);
        let (reported_bytes, stop_reason) = observations.entry(record.job()).or_default();
        record.to_json(std::mem::replace(reported_bytes, record.measure_output().0), stop_reason.as_deref())
    }

    pub async fn spawn_child(&self, input: SpawnInput) -> Result<Value> {
        if self.options.location.server.is_none() {
            return Err(Error::config("spawn requires a server's seat", "Use `until`, or restart with --server"));
        }
        let (fleet, agent_command, resolution) = select_agent(&self.options, self.repo.root(), &input).await?;
        let (selection, max_workers) = (resolution.ranking[0].selection.clone(), self.options.limits.max_workers);
        let mut wave_guard = self.wave.lock().await;
        if self.list_children().await?.iter().filter(|child| child.is_running()).count() >= max_workers {
            let message = format_args!("--max-workers allows {max_workers} children");
            return Err(Error::config(message, "Stop one, or wait"));
        }
        let running_wave = wave_guard.take().filter(|wave| !wave.is_finished());
        let wave = running_wave.unwrap_or_else(|| WaveHandle::start_wave(RunOptions { fleet, ..self.options.clone() }));
        let (reply, registration) = oneshot::channel();
        let (enrolment_code, item, model) = (input.enrolment_code, input.item, selection.model.clone());
        wave.send_request(SpawnRequest { enrolment_code, item, agent_command, selection, reply }).await;
        let Ok(registration) = registration.await else {
            let message = format!("the wave has ended: {}", wave.finish_wave().await?.detail);
            return Err(Error::config(message, "Call spawn again to start a new wave"));
        };
        let (wave, agent) = (wave_guard.insert(wave), registration?);
        let job = wave.wait_for_launch(&agent.id).await?;
        let record = self.find_child(job).await?;
        let record =
            record.ok_or_else(|| Error::internal(format_args!("job {} is missing from the journal", job.0)))?;
        let (launch, mut child) = (record.launch(), self.describe_child(&record));
        let source = if launch.start != launch.base.1 { "resume" } else { &launch.base_source };
        child["model"] = json!(model);
        child["tier"] = json!(input.tier);
        child["assigned"] = json!((!agent.is_review_only).then(|| json!({"item": record.item(), "state": "claimed"})));
        child["resolution"] = resolution.to_json_explanation().into();
        child["base"] = json!({"ref": launch.base.0, "commit": launch.start, "source": source, "note": ""});
        if input.role.is_some() {
            child["role_deprecated"] = json!("the seat decides the role");
        }
        if input.debug && !launch.writes_debug_log {
            child["debug_unavailable"] = json!("this adapter has no debug log");
        }
        Ok(child)
    }

    pub async fn stop_child(&self, StopInput { agent_id, pid, reason, .. }: StopInput) -> Result<Value> {
        if agent_id.is_none() && pid.is_none() {
            return Err(Error::config("stop has no target", "Pass agent_id, pid, item or all"));
        }
        let is_match = |child: &ChildRecord| {
            (agent_id.is_some() && child.launch().agent == agent_id) || Some(child.launch().pid) == pid
        };
        let Some(mut record) = self.list_children().await?.into_iter().rfind(is_match) else {
            return Ok(json!({"stopped": false, "reason": "no such child of this repo"}));
        };
        lock_mutex(&self.observations).entry(record.job()).or_default().1 = reason;
        KeeperHandle::from_job_directory(&record.launch().job_directory).send_stop_request(StopRequest::Cancel);
        // Another process may supervise the wave, so the exit can only be polled from the journal.
        let started_at = tokio::time::Instant::now();
        while record.exit().is_none()
            && (record.is_running() || SupervisorLock::find_holder_pid(&self.repo.get_state_directory()).is_some())
            && started_at.elapsed() < STOP_TIMEOUT
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
            record = self.find_child(record.job()).await?.unwrap_or(record);
        }
        let (is_stopped, status) = (!record.is_running(), record.exit().and_then(|exit| exit.status));
        let child = self.describe_child(&record);
        Ok(json!({"stopped": is_stopped, "escalated": status == Some(-9), "exit_code": status, "child": child}))
    }

    pub async fn report_children(&self) -> Result<Value> {
        let (children, quiet_after) = (self.list_children().await?, self.options.limits.quiet_after.as_secs_f64());
        let running: Vec<&ChildRecord> = children.iter().filter(|child| child.is_running()).collect();
        let is_quiet =
            |child: &ChildRecord| child.measure_output().1.unwrap_or_else(|| child.get_age_seconds()) >= quiet_after;
        let quiet = Vec::from_iter(running.iter().filter(|child| is_quiet(child)).map(|child| &child.launch().agent));
        let descriptions = Vec::from_iter(children.iter().map(|child| self.describe_child(child)));
        Ok(json!({"children": descriptions, "running": running.len(), "quiet": quiet, "quiet_after": quiet_after}))
    }

    pub async fn list_orphans(&self) -> Result<Value> {
        let children = self.list_children().await?;
        let mut branches = self.repo.list_item_branches()?;
        branches.retain(|info| {
            !children.iter().any(|child| child.is_running() && child.launch().branch.as_ref() == Some(&info.branch))
        });
        Ok(json!({"orphans": branches}))
    }

    pub async fn stop_wave(&self) {
        if let Some(wave) = self.wave.lock().await.take()
            && let Err(error) = wave.finish_wave().await
        {
            tracing::debug!(%error, "the wave failed during shutdown");
        }
    }
}
