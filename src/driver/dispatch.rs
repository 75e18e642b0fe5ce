//! Starts each effect as a task on its runner, and delivers stop requests to running tasks.

use std::sync::Arc;

use tokio::{
    sync::watch,
    task::{JoinError, JoinHandle, JoinSet},
};
use tracing::{Instrument, Span};

use super::{
    debug_log::create_effect_span,
    effects::seat_registry::SpawnRequest,
    event_sender::EventSender,
    runners::EffectRunners,
    shutdown::ShutdownListener,
    slot_pool::{OrphanedJobs, SlotLease},
    slot_task::{SlotTask, TaskSubject},
    stop_requests::StopRequests,
    token_limits::TokenLimitPublisher,
};
use crate::{
    child::StopRequest,
    model::{
        Effect, Error, Event, FinalizeRequest, FinalizeResult, JobId, JobRequest, JournalEntry, NotStartedReason,
        OpenJob, Operation, OperationId, OperationResult, Result,
    },
    wave::Wave,
};

/// A task's result, and the slot that it used.
pub(super) type TaskOutput = (Option<Event>, Option<SlotLease>);

pub(super) struct Dispatcher {
    runners: Arc<EffectRunners>,
    events: EventSender,
    tasks: JoinSet<TaskOutput>,
    /// Tasks that have no result for the core. Finalization waits for them.
    background_tasks: JoinSet<()>,
    stop_requests: StopRequests,
    shutdown: ShutdownListener,
    orphaned_jobs: OrphanedJobs,
    token_limits: TokenLimitPublisher,
}

impl Dispatcher {
    pub fn new(
        runners: EffectRunners,
        orphaned_jobs: OrphanedJobs,
        shutdown: ShutdownListener,
        events: EventSender,
    ) -> Self {
        Self {
            runners: Arc::new(runners),
            events,
            tasks: JoinSet::new(),
            background_tasks: JoinSet::new(),
            stop_requests: StopRequests::default(),
            shutdown,
            orphaned_jobs,
            token_limits: TokenLimitPublisher::default(),
        }
    }

    pub fn runners(&self) -> &EffectRunners {
        &self.runners
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    pub async fn wait_for_task(&mut self) -> Option<Result<TaskOutput, JoinError>> {
        self.tasks.join_next().await
    }

    pub fn take_finished_task(&mut self) -> Option<Result<TaskOutput, JoinError>> {
        self.tasks.try_join_next()
    }

    /// Must be called with each event before the core handles it.
    pub fn observe_event(&mut self, event: &Event) {
        match event {
            Event::JobLaunched { job, launch } => self.token_limits.set_job_directory(*job, &launch.job_directory),
            Event::JobEnded { job, .. } | Event::JobNotStarted { job, .. } => {
                self.stop_requests.remove_job(*job);
                self.token_limits.remove_job(*job);
            }
            Event::OperationCompleted(id, _) => self.stop_requests.remove_operation(id),
            _ => {}
        }
    }

    pub fn publish_token_limits(&mut self, wave: &Wave) -> Result<()> {
        self.token_limits.publish_changes(wave)
    }

    /// Returns the result of `effect` if it is known without starting a task.
    pub fn start_effect(&mut self, effect: Effect) -> Option<Event> {
        let _span = create_effect_span(&effect).entered();
        let (runners, events) = (Arc::clone(&self.runners), self.events.clone());
        match effect {
            // The event loop handles these.
            Effect::Reply { .. } | Effect::WakeAt(_) => {}
            Effect::StartJob(request) => self.start_job(request),
            Effect::AdoptJob(open_job) => return self.adopt_job(open_job),
            Effect::StopJob { job, force } => self.stop_requests.stop_job(job, force),
            Effect::StartOperation(id, operation) => self.start_operation(id, operation),
            Effect::CancelOperation(id) => self.stop_requests.cancel_operation(&id),
            Effect::StopChecks { force } => {
                self.shutdown.notify_git(force);
                runners.shorten_timeouts();
                self.stop_requests.stop_checks(force);
            }
            Effect::CheckBase { tip } => {
                let mut task = self.begin_check_task(TaskSubject::default(), self.stop_requests.subscribe_wave());
                self.spawn_task(async move {
                    let result = runners.checks.check_base(&mut task, &tip).await;
                    (Some(Event::BaseChecked(result)), Some(task.into_lease()))
                });
            }
            Effect::SyncCluster(request) => self.spawn_without_slot(async move {
                Event::ClusterSynced(runners.poller.sync_cluster(request, &events).await)
            }),
            Effect::Poll { proposed, fetch } => self
                .spawn_without_slot(async move { Event::Polled(runners.poller.poll_source(&proposed, fetch).await) }),
            Effect::Merge(step) => {
                let stop_request = self.stop_requests.subscribe_wave();
                self.spawn_without_slot(async move {
                    Event::MergeStepCompleted(runners.merger.run_step(step, stop_request, &events).await)
                });
            }
            Effect::PushWaveBranch => {
                let span = Span::current();
                self.background_tasks.spawn_blocking(move || span.in_scope(|| runners.landings.push_wave_branch()));
            }
            Effect::ReleaseItem { item, landed_branch, park_reason } => {
                let release = async move {
                    if let Err(error) = runners.landings.release_item(&item, landed_branch, park_reason.as_ref()).await
                    {
                        events.send_event(Event::FatalError(error));
                    }
                };
                self.background_tasks.spawn(release.in_current_span());
            }
            Effect::Finalize(request) => self.start_finalization(request),
        }
        None
    }

    /// Renews the claims on a server until the returned task is aborted.
    pub fn start_lease_renewal(&self) -> JoinHandle<()> {
        let (source, events) = (Arc::clone(&self.runners.source), self.events.clone());
        tokio::spawn(async move {
            if let Some(leases) = source.lease_service() {
                leases.renew_leases(&|event| events.send_event(event)).await
            }
        })
    }

    pub fn start_enrolment(&mut self, request: SpawnRequest) {
        let runners = Arc::clone(&self.runners);
        self.spawn_task(async move { (runners.seats.handle_spawn_request(request).await, None) });
    }

    /// If `entry` changes a provider's health, stores that for the waves of other repositories.
    pub fn share_provider_health(&mut self, entry: JournalEntry) {
        if let JournalEntry::ProviderHealthChanged { account_key, health } = entry {
            let (runners, events) = (Arc::clone(&self.runners), self.events.clone());
            self.background_tasks.spawn_blocking(move || {
                if let Err(error) = runners.fleet.health_file().record_health(&account_key, &health) {
                    events.send_notice(error.to_string());
                }
            });
        }
    }

    fn start_operation(&mut self, id: OperationId, operation: Operation) {
        let (runners, events) = (Arc::clone(&self.runners), self.events.clone());
        match operation {
            Operation::MergeWithTip { item, branch, tip, verdict, is_user_approved, base } => {
                self.spawn_blocking(move || {
                    let result = runners.landings.merge_with_tip(&item, branch, &tip, verdict, is_user_approved, base);
                    Event::OperationCompleted(id, OperationResult::MergedWithTip(result))
                })
            }
            Operation::SelectCandidate { item, branch } => self.spawn_blocking(move || {
                let result = runners.landings.select_candidate(&item, &branch);
                Event::OperationCompleted(id, OperationResult::CandidateSelected(result))
            }),
            Operation::Check { item, attempt, commit, is_alone, probes } => {
                let stop_request = self.stop_requests.subscribe_operation(&id);
                let mut task = self.begin_check_task(TaskSubject::new(item, attempt, None), stop_request);
                self.spawn_task(async move {
                    let result = runners.checks.check_landing_commit(&mut task, &commit, is_alone, &probes).await;
                    (Some(Event::OperationCompleted(id, OperationResult::Checked(result))), Some(task.into_lease()))
                });
            }
            Operation::AdvanceBranch { commit, below } => self.spawn_without_slot(async move {
                let result = runners.landings.advance_wave_branch(&commit, &below, &events).await;
                Event::OperationCompleted(id, OperationResult::BranchAdvanced(result))
            }),
            Operation::Publish { item, branch, commit, keeps_history, author } => self.spawn_without_slot(async move {
                let result = runners.publisher.publish_item(&item, branch, &commit, keeps_history, &author).await;
                Event::OperationCompleted(id, OperationResult::Published(result))
            }),
        }
    }

    fn start_job(&mut self, request: JobRequest) {
        self.token_limits.add_job(request.job, request.token_limit);
        let lease = self.runners.slots.acquire_agent_slot(&request.item.key);
        let subject = TaskSubject::new(Arc::clone(&request.item), request.attempt, request.candidate_number);
        let (runners, mut task) = (Arc::clone(&self.runners), self.begin_job_task(request.job, lease, subject));
        self.spawn_task(
            async move { (Some(runners.agents.run_job(&mut task, request).await), Some(task.into_lease())) },
        );
    }

    fn adopt_job(&mut self, open_job: OpenJob) -> Option<Event> {
        let job = open_job.job;
        let Some((lease, assignment)) = self.orphaned_jobs.remove(&job) else {
            // The earlier supervisor died before it assigned a slot.
            return Some(Event::JobNotStarted { job, reason: NotStartedReason::Stopped });
        };
        self.token_limits.add_job(job, None);
        self.token_limits.set_job_directory(job, &assignment.job_directory);
        let (runners, mut task) = (Arc::clone(&self.runners), self.begin_job_task(job, lease, TaskSubject::default()));
        self.spawn_task(async move {
            (Some(runners.agents.adopt_job(&mut task, open_job, assignment).await), Some(task.into_lease()))
        });
        None
    }

    fn start_finalization(&mut self, request: FinalizeRequest) {
        let (runners, background_tasks) = (Arc::clone(&self.runners), std::mem::take(&mut self.background_tasks));
        let begin_task = || self.begin_check_task(TaskSubject::default(), self.stop_requests.subscribe_wave());
        let mut task = runners.finalizer.needs_check_slot().then(begin_task);
        let finalize = async move {
            background_tasks.join_all().await;
            (runners.finalizer.finalize_wave(request, task.as_mut()).await, task.map(SlotTask::into_lease))
        };
        // Finalization makes blocking calls, so it runs in its own task, which a forced stop abandons.
        let finalization = tokio::spawn(finalize.in_current_span());
        let mut stop_request = self.stop_requests.subscribe_wave();
        self.spawn_task(async move {
            let output = tokio::select! {
                output = finalization => output.map_err(Error::internal),
                _ = stop_request.wait_for(|request| *request == StopRequest::Kill) => {
                    Err(Error::internal("finalization was interrupted by a forced stop; the next wave repeats it"))
                }
            };
            let (result, lease) =
                output.unwrap_or_else(|error| (FinalizeResult { errors: vec![error], ..Default::default() }, None));
            (Some(Event::Finalized(result)), lease)
        });
    }

    fn begin_job_task(&mut self, job: JobId, lease: SlotLease, subject: TaskSubject) -> SlotTask {
        self.runners.slots.begin_task(lease, subject, self.stop_requests.subscribe_job(job), &self.events)
    }

    fn begin_check_task(&self, subject: TaskSubject, stop_request: watch::Receiver<StopRequest>) -> SlotTask {
        let slots = &self.runners.slots;
        slots.begin_task(slots.acquire_check_slot(), subject, stop_request, &self.events)
    }

    fn spawn_task(&mut self, task: impl Future<Output = TaskOutput> + Send + 'static) {
        self.tasks.spawn(task.in_current_span());
    }

    fn spawn_without_slot(&mut self, task: impl Future<Output = Event> + Send + 'static) {
        self.spawn_task(async move { (Some(task.await), None) });
    }

    fn spawn_blocking(&mut self, task: impl FnOnce() -> Event + Send + 'static) {
        let span = Span::current();
        self.tasks.spawn_blocking(move || (Some(span.in_scope(task)), None));
    }
}
