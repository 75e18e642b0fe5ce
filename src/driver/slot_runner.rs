//! Starts processes in slots. Agents and checks share this: the pool, the sandbox, the timeouts and the log directory.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use tokio::sync::watch;

use super::{
    event_sender::EventSender,
    resource_monitor::ResourceMonitor,
    slot_pool::{SlotKind, SlotLease, SlotPool},
    slot_task::{SlotTask, TaskSubject},
    wave_repository::WaveRepository,
};
use crate::{
    child::{self, KeeperSpec, StopRequest},
    config::options::RunOptions,
    model::{CheckOutcome, Failure, ItemKey, JobId, JobOutcome, Result, Sha},
    repo::{BuildStart, SlotAssignment, SlotConfig},
    sandbox::{Sandbox, SandboxPolicy},
    util::{
        blocking::run_blocking,
        text::{truncate_middle, truncate_to_line},
    },
};

const MAX_EVIDENCE_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct JobTimeouts {
    wall_clock: Duration,
    silence: Duration,
    judge_silence: Duration,
    deadline: Option<Timestamp>,
}

impl JobTimeouts {
    pub fn new(RunOptions { limits, checks, .. }: &RunOptions, started_at: Timestamp) -> Self {
        let (wall_clock, deadline) = (limits.child_wall_clock, limits.deadline.map(|duration| started_at + duration));
        Self { wall_clock, silence: limits.quiet_after, judge_silence: checks.judge_timeout, deadline }
    }

    pub fn get_silence_timeout(self, is_local_judge: bool) -> Duration {
        if is_local_judge { self.judge_silence } else { self.silence }
    }

    pub fn is_past_deadline(self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Timestamp::now())
    }
}

pub(super) struct SlotRunner {
    repository: Arc<WaveRepository>,
    pool: SlotPool,
    config: SlotConfig,
    sandbox: Sandbox,
    resources: ResourceMonitor,
    timeouts: JobTimeouts,
    /// Contains this run's job directories.
    log_directory: PathBuf,
    task_count: AtomicUsize,
}

impl SlotRunner {
    pub fn new(
        repository: &Arc<WaveRepository>,
        pool: SlotPool,
        config: SlotConfig,
        sandbox: Sandbox,
        resources: ResourceMonitor,
        timeouts: JobTimeouts,
        started_at: Timestamp,
    ) -> Self {
        let log_directory = pool.workspace().join("logs").join(started_at.strftime("%Y%m%d-%H%M%S%.3f").to_string());
        let (repository, task_count) = (Arc::clone(repository), AtomicUsize::new(0));
        Self { repository, pool, config, sandbox, resources, timeouts, log_directory, task_count }
    }

    pub fn config(&self) -> &SlotConfig {
        &self.config
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    pub fn resources(&self) -> &ResourceMonitor {
        &self.resources
    }

    pub fn timeouts(&self) -> JobTimeouts {
        self.timeouts
    }

    pub fn workspace(&self) -> &Path {
        self.pool.workspace()
    }

    pub fn acquire_agent_slot(&self, item: &ItemKey) -> SlotLease {
        self.pool.acquire_slot(SlotKind::Agent, Some(item))
    }

    pub fn acquire_check_slot(&self) -> SlotLease {
        self.pool.acquire_slot(SlotKind::Check, None)
    }

    pub fn release_slot(&self, lease: SlotLease) {
        self.pool.release_slot(lease);
    }

    pub fn trim_idle_slots(&self, worker_count: usize) -> Result<()> {
        self.pool.trim_idle_slots(worker_count, &self.config)
    }

    pub fn begin_task(
        &self,
        lease: SlotLease,
        subject: TaskSubject,
        stop_request: watch::Receiver<StopRequest>,
        events: &EventSender,
    ) -> SlotTask {
        let number = self.task_count.fetch_add(1, Ordering::Relaxed) + 1;
        SlotTask::new(number, lease, subject, stop_request, events.clone())
    }

    /// Checks out `commit`, on `branch` if one is given. Returns whether setup must run.
    pub fn reset_worktree(&self, task: &mut SlotTask, commit: &Sha, branch: Option<&str>) -> Result<bool> {
        run_blocking(|| {
            task.lease_mut().reserve_ports()?;
            task.slot().reset_worktree(self.repository.branch(), commit, branch, &self.config)
        })
    }

    /// An assignment with an unused job directory. `job` is `None` for setup and verify.
    pub fn create_assignment(
        &self,
        task: &SlotTask,
        step: &str,
        job: Option<JobId>,
        start: Option<BuildStart>,
    ) -> SlotAssignment {
        let name = task.format_directory_name(step);
        // One task can run a step several times.
        let numbered_names = (2u32..).map(|run_number| format!("{name}-{run_number}"));
        let mut directories = std::iter::once(name.clone()).chain(numbered_names).map(|it| self.log_directory.join(it));
        let job_directory = directories.find(|directory| !directory.exists()).unwrap_or_default();
        SlotAssignment { job, job_directory, start, slot_config: self.config.clone() }
    }

    pub fn create_keeper_spec(&self, task: &SlotTask, command: Vec<String>, policy: &SandboxPolicy) -> KeeperSpec {
        KeeperSpec {
            command,
            directory: task.slot().tree().to_owned(),
            vendor: None,
            wall_clock: self.timeouts.wall_clock,
            deadline: self.timeouts.deadline,
            silence_timeout: self.timeouts.silence,
            token_limit: None,
            credential_sync: None,
            filesystem_policy: policy.filesystem().cloned(),
        }
    }

    /// Runs the shell `command` of `step`, which is "setup" or "verify".
    pub async fn run_command(&self, task: &mut SlotTask, step: &str, command: &str) -> Result<CheckOutcome> {
        if task.is_stopped() {
            return Ok(CheckOutcome::Stopped);
        }
        let policy = self.sandbox.build_command_policy(&task.to_process_context(step), task.lease().is_check_slot());
        let spec = self.create_keeper_spec(task, ["sh", "-c", command].map(Into::into).into(), &policy);
        let assignment = self.create_assignment(task, step, None, None);
        let keeper = run_blocking(|| task.lease().start_keeper(&assignment, &spec, "", &policy))?;
        // If either call fails, processes may still be running in the slot.
        task.lease_mut().set_quarantined(true);
        task.follow_keeper(&keeper, drop).await?;
        let exit = run_blocking(|| keeper.collect_exit(|_| None))?;
        task.lease_mut().set_quarantined(false);
        if !exit.as_ref().is_ok_and(|exit| matches!(exit.outcome, JobOutcome::Completed(_))) {
            self.resources.check_not_full()?;
        }
        let (result, output) = match exit?.outcome {
            JobOutcome::Completed(_) => return Ok(CheckOutcome::Passed),
            JobOutcome::Crashed(output) => ("failed", output),
            JobOutcome::TimedOut => {
                ("did not end within --child-wall-clock", child::read_output_tail(&assignment.job_directory))
            }
            _ => return Ok(CheckOutcome::Stopped),
        };
        let secrets = self.repository.secrets();
        let (command, output) = (truncate_to_line(&secrets.mask_text(command), 80), secrets.mask_text(output));
        let hint = self.sandbox.explain_command_denial(&policy, &output).map_or_default(|hint| format!(" ({hint})"));
        let summary = format!("{step} (`{command}`) {result}{hint}");
        Ok(CheckOutcome::Failed(Failure { summary, evidence: truncate_middle(&output, MAX_EVIDENCE_BYTES) }))
    }
}
