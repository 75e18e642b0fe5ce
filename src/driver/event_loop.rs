//! The event loop. It sleeps until an event arrives, passes it to the core, commits the step's writes, and only then
//! starts the step's effects.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tokio::{sync::mpsc, task::JoinError};

use super::{
    backlog_watcher::BacklogWatcher,
    debug_log::log_event,
    dispatch::{Dispatcher, TaskOutput},
    effects::seat_registry::SpawnRequest,
    event_sender::EventSender,
    journal_writer::JournalWriter,
    resource_monitor::read_memory_usage,
    runners::EffectRunners,
    shutdown::ShutdownListener,
    signals::SignalListener,
    slot_pool::{OrphanedJobs, SlotLease},
};
use crate::{
    control::ControlChannel,
    ledger::SupervisorLock,
    model::{
        ControlCommand, Effect, Error, Event, ItemCommand, JournalEntry, LedgerWrite, NotStartedReason, Report, Result,
        StepOutput,
    },
    wave::{TokenLimits, Wave},
};

/// Validates the `(budget, hard_budget)` of `gbfleet set` against the current limits, and returns the new limits.
pub(crate) type UpdateLimits =
    Box<dyn FnMut((Option<u64>, Option<u64>), Option<TokenLimits>) -> Result<Option<TokenLimits>> + Send>;

/// A wave in its initial state, with the resources that it runs on.
pub(crate) struct OpenedWave {
    pub wave: Wave,
    pub runners: EffectRunners,
    pub orphaned_jobs: OrphanedJobs,
    /// The first entries of the journal.
    pub notices: Vec<String>,
    pub backlog_watcher: Option<BacklogWatcher>,
    pub update_limits: UpdateLimits,
    pub lock: SupervisorLock,
}

type OnEntry<'a> = &'a mut (dyn FnMut(&JournalEntry) + Send);

/// Runs a wave to its end, and calls `on_entry` with each journal entry after it is written.
/// A wave with `spawn_requests` ends when their sender is dropped.
pub(crate) async fn drive_wave(
    opened: OpenedWave,
    signals: SignalListener,
    shutdown: ShutdownListener,
    spawn_requests: Option<mpsc::Receiver<SpawnRequest>>,
    on_entry: OnEntry<'_>,
) -> Result<Report> {
    let OpenedWave { wave, runners, orphaned_jobs, notices, backlog_watcher, update_limits, lock: _lock } = opened;
    let journal = runners.open_journal().await?;
    let control_channel = runners.open_control_channel()?;
    let (event_sender, event_receiver) = EventSender::create_channel();
    let event_loop = EventLoop {
        wave,
        journal,
        dispatcher: Dispatcher::new(runners, orphaned_jobs, shutdown, event_sender),
        event_receiver,
        signals,
        control_channel,
        spawn_requests,
        backlog_watcher,
        update_limits,
        timers: BTreeSet::new(),
        pending: notices.into_iter().map(JournalEntry::from_notice).collect(),
        finished_leases: Vec::new(),
        has_task_panicked: false,
    };
    Ok(event_loop.run_until_finished(on_entry).await)
}

struct EventLoop {
    wave: Wave,
    journal: JournalWriter,
    dispatcher: Dispatcher,
    event_receiver: mpsc::UnboundedReceiver<Event>,
    signals: SignalListener,
    control_channel: ControlChannel,
    spawn_requests: Option<mpsc::Receiver<SpawnRequest>>,
    backlog_watcher: Option<BacklogWatcher>,
    update_limits: UpdateLimits,
    timers: BTreeSet<Timestamp>,
    /// The core's output since the last commit.
    pending: StepOutput,
    /// Slots that return to the pool after the next commit.
    finished_leases: Vec<SlotLease>,
    has_task_panicked: bool,
}

impl EventLoop {
    async fn run_until_finished(mut self, on_entry: OnEntry<'_>) -> Report {
        let lease_renewal = self.dispatcher.start_lease_renewal();
        let free_memory_bytes = read_memory_usage().map(|memory| memory.free_bytes);
        self.handle_event(Event::Timer);
        loop {
            self.commit_pending(on_entry).await;
            if let Err(error) = self.dispatcher.publish_token_limits(&self.wave) {
                self.handle_event(Event::FatalError(error));
                continue;
            }
            self.timers.extend(self.journal.refresh_snapshot(&self.wave).await);
            // After a panic, the core would wait forever for that task's event.
            if self.dispatcher.is_idle() && (self.wave.is_finished() || self.has_task_panicked) {
                break;
            }
            self.wait_for_events().await;
        }
        lease_renewal.abort();
        let mut report = self.wave.build_report();
        report.findings.headroom_bytes = free_memory_bytes;
        report.findings.confinement = Some(self.dispatcher.runners().get_sandbox_level().as_str().into());
        if let Some(masked) = self.journal.secrets().mask_copy(&report) {
            report = Report { consumed_limits: report.consumed_limits, ..masked };
        }
        if let Err(error) = self.dispatcher.runners().prune_workspace().await {
            self.pending.push_entry(JournalEntry::from_notice(error.to_string()));
        }
        self.pending.push_entry(JournalEntry::WaveEnded { report: Box::new(report.clone()) });
        self.commit_pending(on_entry).await;
        self.journal.close_journal().await;
        report
    }

    fn handle_event(&mut self, event: Event) {
        self.dispatcher.observe_event(&event);
        let backlog_change = self.backlog_watcher.as_mut().and_then(|watcher| watcher.detect_change(&event));
        for event in backlog_change.into_iter().chain([event]) {
            log_event(&event);
            self.pending.append(self.wave.handle_event(Timestamp::now(), event));
        }
    }

    /// Waits for one input, and then handles every task that has finished.
    async fn wait_for_events(&mut self) {
        let timeout = self.timers.first().map(|&at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        tokio::select! {
            biased;
            signal = self.signals.wait_for_signal() => self.handle_event(Event::Interrupted(signal)),
            requests = self.control_channel.receive_requests() => {
                for (request_id, command) in requests {
                    self.handle_control_request(request_id, command);
                }
                // `gbfleet add` sends a wake-up with no request.
                self.handle_event(Event::Timer);
            }
            Some(event) = self.event_receiver.recv() => self.handle_event(event),
            Some(request) = async { Some(self.spawn_requests.as_mut()?.recv().await) } => match request {
                Some(request) => self.dispatcher.start_enrolment(request),
                None => {
                    self.spawn_requests = None;
                    self.handle_event(Event::ClientDisconnected);
                }
            },
            Some(output) = self.dispatcher.wait_for_task() => self.handle_task_output(output),
            () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => {
                let now = Timestamp::now();
                self.timers.retain(|&at| at > now);
                self.handle_event(Event::Timer);
            }
        }
        while let Some(output) = self.dispatcher.take_finished_task() {
            self.handle_task_output(output);
        }
    }

    fn handle_control_request(&mut self, request_id: String, mut command: ControlCommand) {
        match &mut command {
            // A new budget is validated like the flags, including the daily budget.
            ControlCommand::Set { budget, hard_budget, .. } if budget.or(*hard_budget).is_some() => {
                match (self.update_limits)((*budget, *hard_budget), self.wave.get_limits()) {
                    Ok(limits) => (*budget, *hard_budget) = limits.map(|it| (it.soft, it.hard)).unzip(),
                    Err(error) => return self.control_channel.send_reply(&request_id, &Err(error.to_string())),
                }
            }
            ControlCommand::Item(_, ItemCommand::Say { message, .. }) => self.journal.secrets().mask_in_place(message),
            _ => {}
        }
        self.handle_event(Event::Control { request_id, command });
    }

    fn handle_task_output(&mut self, output: Result<TaskOutput, JoinError>) {
        // The events that a task sent while it ran precede its result.
        while let Ok(event) = self.event_receiver.try_recv() {
            self.handle_event(event);
        }
        self.has_task_panicked |= output.is_err();
        let (event, lease) = output.unwrap_or_else(|panic| (Some(Event::FatalError(Error::internal(panic))), None));
        self.finished_leases.extend(lease);
        if let Some(event) = event {
            self.handle_event(event);
        }
    }

    /// Commits the pending writes in one transaction, and then starts the pending effects.
    async fn commit_pending(&mut self, on_entry: OnEntry<'_>) {
        while !self.pending.is_empty() || !self.finished_leases.is_empty() {
            let (mut writes, effects) = std::mem::take(&mut self.pending).into_parts();
            let commit_result = self.journal.commit_step(&mut writes, &effects, &self.wave).await;
            let leases = std::mem::take(&mut self.finished_leases);
            match &commit_result {
                Ok(()) => leases.into_iter().for_each(|lease| self.dispatcher.runners().slots.release_slot(lease)),
                // The end of their jobs is not stored, so the slots stay assigned and the next wave collects them.
                Err(error) => self.handle_event(Event::FatalError(error.clone())),
            }
            for write in writes {
                if let LedgerWrite::Append(entry) = write {
                    on_entry(&entry);
                    self.dispatcher.share_provider_health(entry);
                }
            }
            for effect in effects {
                match effect {
                    Effect::WakeAt(at) => _ = self.timers.insert(at),
                    Effect::Reply { request_id, reply } => {
                        let reply = commit_result.clone().map_err(|error| error.to_string()).and(reply);
                        self.control_channel.send_reply(&request_id, &reply);
                    }
                    Effect::StartJob(request) if commit_result.is_err() => {
                        self.handle_event(Event::JobNotStarted { job: request.job, reason: NotStartedReason::Stopped })
                    }
                    effect => {
                        if let Some(event) = self.dispatcher.start_effect(effect) {
                            self.handle_event(event);
                        }
                    }
                }
            }
        }
    }
}
