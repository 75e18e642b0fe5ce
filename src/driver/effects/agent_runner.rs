//! Runs an agent job: admission, preparation, launch, supervision, salvage, and the report to the item source.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::JoinSet};
use tracing::Instrument;

use super::{
    agent_launcher::AgentLauncher,
    job_preparer::{JobPreparer, PrepareError},
    judge_patches::is_quoted_from_patch,
    salvage_limiter::SalvageLimiter,
    seat_registry::SeatRegistry,
};
use crate::{
    child::{KeeperHandle, KeeperMessage},
    driver::{slot_runner::SlotRunner, slot_task::SlotTask, wave_repository::WaveRepository},
    fleet::ResolvedFleet,
    model::{
        Event, Failure, JobExit, JobId, JobOutcome, JobRequest, NotStartedReason, OpenJob, ProviderError, Result,
        Salvage, ServerOutcome, Step,
    },
    repo::SlotAssignment,
    source::JobResult,
    util::blocking::run_blocking,
    wave::policy::{self, JobObservations},
};

pub(in crate::driver) struct AgentRunner {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    seats: Arc<SeatRegistry>,
    fleet: Arc<ResolvedFleet>,
    preparer: JobPreparer,
    launcher: AgentLauncher,
    salvage_limiter: SalvageLimiter,
}

impl AgentRunner {
    pub fn new(
        repository: &Arc<WaveRepository>,
        slots: &Arc<SlotRunner>,
        seats: &Arc<SeatRegistry>,
        fleet: &Arc<ResolvedFleet>,
        preparer: JobPreparer,
        launcher: AgentLauncher,
    ) -> Self {
        let (repository, slots) = (Arc::clone(repository), Arc::clone(slots));
        let (seats, fleet) = (Arc::clone(seats), Arc::clone(fleet));
        Self { repository, slots, seats, fleet, preparer, launcher, salvage_limiter: SalvageLimiter::new() }
    }

    /// Returns `Event::JobEnded` or `Event::JobNotStarted`.
    pub async fn run_job(&self, task: &mut SlotTask, request: JobRequest) -> Event {
        let job = request.job;
        let on_wait = |reason| {
            task.events().send_event(Event::ResourceWait { reason: format!("{} waits: {reason}", request.item.id) })
        };
        let admission = match self.slots.resources().wait_for_admission(task.stop_request(), on_wait).await {
            Ok(admission) => admission,
            Err(reason) => return Event::JobNotStarted { job, reason },
        };
        match self.start_agent(task, &request).await {
            Ok((open_job, keeper, assignment)) => self.supervise_job(task, open_job, keeper, assignment).await,
            Err(PrepareError::NotStarted(reason)) => Event::JobNotStarted { job, reason },
            Err(PrepareError::CheckFailed(failure)) => {
                drop(admission);
                self.report_failed_check(&request, &failure).await
            }
        }
    }

    /// Supervises a job that an earlier supervisor started.
    pub async fn adopt_job(&self, task: &mut SlotTask, open_job: OpenJob, assignment: SlotAssignment) -> Event {
        let keeper = KeeperHandle::from_job_directory(&assignment.job_directory);
        self.supervise_job(task, open_job, keeper, assignment).await
    }

    async fn start_agent(
        &self,
        task: &mut SlotTask,
        request: &JobRequest,
    ) -> Result<(OpenJob, KeeperHandle, SlotAssignment), PrepareError> {
        let (mut agent, mut selection) = (self.fleet.get_agent_command(&request.selection)?, request.selection.clone());
        let prepared = self.preparer.prepare_job(task, request, &agent).await?;
        if task.is_stopped() {
            return Err(NotStartedReason::Stopped.into());
        }
        if let Some(credential) = &prepared.relay_credential
            && let Some(provider) = self.seats.find_provider_override(&credential.agent_id)
        {
            (agent, selection) = provider;
            task.events().send_event(Event::ProviderOverridden { job: request.job, selection: selection.clone() });
        }
        let (keeper, assignment) = run_blocking(|| self.launcher.launch_agent(task, request, &agent, prepared))?;
        let (key, item) = (request.item.key.clone(), request.item.id.clone());
        Ok((OpenJob { job: request.job, key, item, step: request.step, selection }, keeper, assignment))
    }

    async fn report_failed_check(&self, request: &JobRequest, failure: &Failure) -> Event {
        let (job, (exit, decision)) = (request.job, policy::reject_without_judge(failure));
        let (item_id, decision) = (&request.item.id, Some(&decision));
        let result = JobResult { item_id, step: Step::Review, exit: &exit, decision, wall_time: Duration::ZERO };
        match self.seats.report_job_result(result).await {
            Ok(server_outcome) => Event::JobEnded { job, exit, salvage: Ok(Salvage::default()), server_outcome },
            Err(error) => Event::JobNotStarted { job, reason: error.into() },
        }
    }

    async fn supervise_job(
        &self,
        task: &mut SlotTask,
        open_job: OpenJob,
        keeper: KeeperHandle,
        assignment: SlotAssignment,
    ) -> Event {
        let (job, started_at, mut observations) = (open_job.job, Instant::now(), JobObservations::default());
        let collected = self.wait_for_keeper(task, job, &keeper, &assignment).await.and_then(|()| {
            run_blocking(|| keeper.collect_exit(|vendor| self.launcher.create_output_parser(vendor, task.slot())))
        });
        let (mut exit, salvage): (JobExit, _) = match collected {
            Ok(Ok(exit)) => {
                if let Err(error) = self.slots.resources().check_not_full() {
                    task.events().send_event(Event::FatalError(error));
                    observations.is_disk_full = true;
                }
                let _permit = self.salvage_limiter.acquire_permit().await;
                (exit, run_blocking(|| self.salvage_slot(task, &assignment)))
            }
            Ok(Err(launch_error)) => return Event::JobNotStarted { job, reason: launch_error.into() },
            Err(error) => (JobOutcome::Stopped.into(), Err(error)),
        };
        task.lease_mut().set_quarantined(salvage.is_err());
        if let (Some(cluster), Some(item), Ok(Salvage { branch: Some(branch), has_edits: true, .. })) =
            (self.repository.get_cluster(), task.item(), &salvage)
            && !task.is_stopped()
        {
            let on_notice = |event| task.events().send_event(event);
            cluster.checkpoint_finished_build(item, branch, started_at.elapsed(), &on_notice).await;
        }
        self.mask_outcome(&mut exit.outcome);
        match (&exit.outcome, open_job.step, self.preparer.plan()) {
            (JobOutcome::Completed(message), Step::Review, _) => {
                observations.quotes_diff = is_quoted_from_patch(task.slot(), message);
            }
            (JobOutcome::Completed(message), Step::Plan, Some(plan)) => {
                observations.plan_error = plan.parse_response(message).err().map(|error| error.message);
            }
            _ => {}
        }
        exit.outcome = policy::resolve_job_outcome(exit.outcome, observations);
        if let JobOutcome::Completed(message) = &exit.outcome
            && open_job.step.is_editing()
            && policy::is_builder_blocked(message, salvage.as_ref().ok())
            && let Some(hint) = self.slots.sandbox().base_policy().explain_denial(message)
        {
            task.events().send_event(Event::ItemNotice { item: open_job.item.clone(), text: hint.to_string() });
        }
        let server_outcome = self.report_exit(&open_job, &exit, started_at.elapsed()).await.unwrap_or_else(|error| {
            task.events().send_event(Event::FatalError(error));
            None
        });
        Event::JobEnded { job, exit, salvage, server_outcome }
    }

    /// Forwards the keeper's messages until it exits. In a shared wave, a build is also checkpointed meanwhile.
    async fn wait_for_keeper(
        &self,
        task: &SlotTask,
        job: JobId,
        keeper: &KeeperHandle,
        assignment: &SlotAssignment,
    ) -> Result<()> {
        let (running, mut checkpoints) = (watch::Sender::new(()), JoinSet::new());
        if self.repository.delivery().is_shared && assignment.start.is_some() {
            let (repository, events, running) =
                (Arc::clone(&self.repository), task.events().clone(), running.subscribe());
            let (slot, assignment) = (task.slot().clone(), assignment.clone());
            // Pushes block, so they need their own task.
            let checkpoint = async move {
                let Some(cluster) = repository.get_cluster() else { return };
                cluster.checkpoint_running_build(running, &slot, &assignment, &|event| events.send_event(event)).await
            };
            checkpoints.spawn(checkpoint.in_current_span());
        }
        let result =
            task.follow_keeper(keeper, |message| task.events().send_event(self.create_event(job, message))).await;
        drop(running);
        checkpoints.join_all().await;
        result
    }

    fn create_event(&self, job: JobId, message: KeeperMessage) -> Event {
        match message {
            KeeperMessage::Silence(duration) => Event::JobSilent { job, duration },
            KeeperMessage::Progress(mut progress) => {
                progress.activity.iter_mut().for_each(|activity| self.repository.secrets().mask_in_place(activity));
                progress.outcome.iter_mut().for_each(|outcome| self.mask_outcome(outcome));
                Event::JobProgressed { job, progress }
            }
        }
    }

    fn salvage_slot(&self, task: &SlotTask, assignment: &SlotAssignment) -> Result<Salvage> {
        let mut salvage = task.slot().salvage_work(assignment)?;
        if let Some(branch) = &salvage.branch {
            salvage.paths = self.repository.branch().list_changed_paths(Some(&branch.base_commit), &branch.commit)?;
        }
        Ok(salvage)
    }

    async fn report_exit(
        &self,
        open_job: &OpenJob,
        exit: &JobExit,
        wall_time: Duration,
    ) -> Result<Option<ServerOutcome>> {
        let Some((step, decision)) = policy::get_server_report(open_job.step, &exit.outcome) else { return Ok(None) };
        let result = JobResult { item_id: &open_job.item, step, exit, decision: decision.as_ref(), wall_time };
        self.seats.report_job_result(result).await
    }

    fn mask_outcome(&self, outcome: &mut JobOutcome) {
        if let JobOutcome::Completed(text)
        | JobOutcome::Crashed(text)
        | JobOutcome::Refused(ProviderError { message: text, .. }) = outcome
        {
            self.repository.secrets().mask_in_place(text);
        }
    }
}
