//! The driver of one simulated supervisor: start-up, the loop around its core, and shutdown.

use std::{rc::Rc, time::Duration};

use gbfleet::{
    cluster::{ClusterClient, ClusterStore, GitRemote, MemberConfig, Membership, renew_lease_periodically},
    model::{
        Action, Effect, Event, FinalizeResult, InitialState, ItemKey, JournalEntry, LedgerWrite, OpenJob, Operation,
        OperationResult, Result,
    },
    wave::{COST_HISTORY_LENGTH, Wave},
};
use jiff::{SignedDuration, Timestamp};

use super::{
    executor::{ClusterSimulator, SupervisorProcess},
    fake_store::SimulatedStore,
    scenario::TYPICAL_ITEM_COST,
    world::{ClusterWorld, SupervisorRun},
};
use crate::runner::{record_trace, step_wave};

pub type SimulatedClient = ClusterClient<SimulatedStore, SupervisorProcess, SupervisorProcess>;

impl ClusterWorld {
    /// `None` if `machine` already has a supervisor, is frozen, or cannot reach the ledger.
    fn join_wave(&mut self, machine: usize) -> Option<Membership> {
        let blocked_until = self.machines[machine].frozen_until.max(self.machines[machine].ledger_outage_end);
        if self.find_run_on(machine).is_some() || self.now < blocked_until {
            return None;
        }
        let (name, lease) = (format!("m{machine}"), Duration::from_millis(self.scenario.lease_ms));
        self.tables.reconcile_spend(&name, |run| self.runs[run].journaled_spend);
        let config =
            MemberConfig { machine: name.clone(), checkout_id: name, round: self.scenario.round.clone(), lease };
        let membership = self.tables.join_wave(self.now, config);
        self.runs.push(SupervisorRun { machine, ..SupervisorRun::default() });
        self.record_change(|| format!("run {} starts on m{machine}", membership.run_id));
        Some(membership)
    }
}

impl ClusterSimulator {
    pub fn start_supervisor(self: &Rc<Self>, machine: usize) {
        let Some(membership) = self.with_world(|world| world.join_wave(machine)) else { return };
        let process = SupervisorProcess { simulator: Rc::clone(self), run: membership.run_id as usize };
        let store = SimulatedStore { process: process.clone(), membership };
        let client = Rc::new(ClusterClient::new(store, process.clone(), process.clone()));
        self.with_world(|world| world.runs[process.run].client = Rc::downgrade(&client));
        process.spawn_task(async move |process| renew_lease_periodically(client.store(), &process).await);
        process.spawn_task(async |process| match process.open_wave().await {
            Ok(()) => process.handle_event(Event::Timer),
            Err(_) => {
                _ = process.get_client().store().leave_wave().await;
                process.with_world(|world| world.runs[process.run].has_exited = true);
            }
        });
    }
}

impl SupervisorProcess {
    pub fn get_client(&self) -> Rc<SimulatedClient> {
        self.with_world(|world| world.runs[self.run].client.upgrade()).expect("the heartbeat task owns the client")
    }

    /// Notices go only to the trace.
    pub fn create_notice_sink(&self) -> impl Fn(Event) + Sync {
        let (now, run) = (self.get_time(), self.run);
        move |notice| record_trace(now, || format!("run {run}: {notice:?}"))
    }

    async fn open_wave(&self) -> Result<()> {
        let (client, machine) = (self.get_client(), self.with_world(|world| world.runs[self.run].machine));
        client.take_over_expired_members(&self.create_notice_sink()).await?;
        self.fetch_branches().await?;
        let tip = self.with_world(|world| world.git.get_fetched_head(machine).clone());
        client.store().renew_lease(None).await?;
        let mut state = self.with_world(|world| world.machines[machine].ledger.to_initial_state());
        client.load_initial_state(tip.clone(), &mut state, &mut Vec::new()).await?;
        self.with_world(|world| {
            let state = InitialState {
                items: world.list_backlog_items(machine),
                item_costs: vec![TYPICAL_ITEM_COST; COST_HISTORY_LENGTH],
                landings: world.git.list_landings(None, &tip).into_iter().collect(),
                ..state
            };
            record_trace(world.now, || format!("run {} opens with {:?}", self.run, state.cluster_state));
            world.runs[self.run].wave = Some(Wave::new(world.scenario.config.clone(), state, tip));
        });
        Ok(())
    }

    pub fn handle_event(&self, event: Event) {
        let output = self.with_world(|world| {
            record_trace(world.now, || format!("run {}: {event:?}", self.run));
            world.observe_event(self.run, &event);
            let now = Timestamp::UNIX_EPOCH + SignedDuration::from_millis(world.now as i64);
            step_wave(world.runs[self.run].wave.as_mut().expect("the wave is open"), now, event)
        });
        for action in output.into_actions() {
            self.with_world(|world| world.check_action(self.run, &action));
            match action {
                Action::Write(write) => self.with_world(|world| {
                    world.get_machine(self.run).ledger.apply_write(&write);
                    if let LedgerWrite::Append(JournalEntry::JobEnded { charged, .. }) = write {
                        world.runs[self.run].journaled_spend += charged;
                    }
                }),
                Action::Run(effect) => self.start_effect(effect),
            }
        }
        self.with_world(|world| {
            world.check_step(self.run);
            world.runs[self.run].has_exited = world.runs[self.run].wave.as_ref().is_some_and(Wave::is_finished);
        });
    }

    /// Runs `task` concurrently, and passes its event to the core.
    fn spawn_effect(&self, task: impl AsyncFnOnce(&Self) -> Event + 'static) {
        self.spawn_task(async |process| process.handle_event(task(&process).await));
    }

    fn start_effect(&self, effect: Effect) {
        match effect {
            Effect::Reply { .. } | Effect::ReleaseItem { landed_branch: None, .. } | Effect::CancelOperation(_) => {}
            Effect::StopJob { job, .. } => _ = self.with_world(|world| world.runs[self.run].stopped_jobs.insert(job)),
            Effect::StopChecks { .. } => self.with_world(|world| world.runs[self.run].is_stopping = true),
            Effect::WakeAt(at) => self.spawn_effect(async move |process| {
                let at = (at.as_microsecond() as u64).div_ceil(1000) + 1;
                process.sleep_ms(at.saturating_sub(process.get_time())).await;
                Event::Timer
            }),
            Effect::SyncCluster(request) => self.spawn_effect(async |process| {
                Event::ClusterSynced(process.get_client().sync_state(request, &process.create_notice_sink()).await)
            }),
            Effect::StartJob(request) => self.spawn_effect(async |process| process.run_job(request).await),
            Effect::AdoptJob(OpenJob { job, .. }) => {
                self.spawn_effect(async move |process| process.supervise_job(job).await)
            }
            Effect::CheckBase { .. } => {
                self.spawn_effect(async |process| Event::BaseChecked(Ok(process.run_check(None).await)))
            }
            Effect::StartOperation(id, operation) => self.spawn_effect(async |process| {
                let result = process.run_operation(&id.item, operation).await;
                Event::OperationCompleted(id, result)
            }),
            Effect::ReleaseItem { item, .. } => self.spawn_task(async move |process| {
                _ = process.call_remote(|world, machine| world.git.delete_branch(machine, &item.key)).await;
            }),
            Effect::Finalize(_) => self.spawn_effect(async |process| {
                let errors = Vec::from_iter(process.get_client().store().leave_wave().await.err());
                Event::Finalized(FinalizeResult { errors, ..FinalizeResult::default() })
            }),
            other => unreachable!("unexpected effect {other:?}"),
        }
    }

    async fn run_operation(&self, key: &ItemKey, operation: Operation) -> OperationResult {
        match operation {
            Operation::MergeWithTip { branch, tip, verdict, is_user_approved, .. } => {
                self.simulate_latency().await;
                OperationResult::MergedWithTip(Ok(
                    self.with_world(|world| world.merge_item(key, branch, tip, verdict, is_user_approved))
                ))
            }
            Operation::Check { commit, .. } => {
                OperationResult::Checked(Ok(self.run_check(Some(commit.tree)).await.into()))
            }
            Operation::AdvanceBranch { commit, below } => {
                let parent = below.first().map_or(&commit.parent, |(_, first)| &first.parent);
                OperationResult::BranchAdvanced(self.get_client().advance_branch(parent, &commit.landing.commit).await)
            }
            other => unreachable!("unexpected operation {other:?}"),
        }
    }
}
