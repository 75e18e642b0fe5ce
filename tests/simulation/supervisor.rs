//! The driver's loop around the core: step, commit, start the effects. It can be killed between any two.

use gbfleet::{
    model::{Effect, Error, Event, InitialState, JobOutcome, Landing, NotStartedReason, StepOutput},
    wave::{COST_HISTORY_LENGTH, Wave},
};

use crate::{
    invariants::{InvariantChecker, check_no_work_is_lost, check_report, commit_and_check_charges},
    runner::{record_trace, step_wave},
    scenario::FaultRates,
    simulator::{ScheduledTask, Simulator},
};

pub const MAX_COMMIT_DELAY_MS: u64 = 3;
/// A wave that takes more steps counts as not terminating.
const MAX_STEPS: usize = 20_000;

/// Runs up to six waves with faults, and then waves without faults until the backlog is drained.
pub fn run_seed(seed: u64) {
    let world = &mut Simulator::new(seed);
    for _ in 0..world.rng.draw_range(1, 6) {
        run_supervisor(world);
        world.idle_between_waves();
    }
    world.fault_rates = FaultRates::default();
    run_supervisor(world);
    world.scenario.remove_limits();
    // A chain of pull requests can take one wave for each, and one more to observe the last merge.
    for _ in 0..world.scenario.items.len() + 2 {
        world.unblock_all_items();
        run_supervisor(world);
        if world.list_remaining_items().is_empty() {
            return check_no_work_is_lost(world);
        }
    }
    panic!("items {:?} do not land, even without faults", world.list_remaining_items());
}

struct Supervisor {
    wave: Wave,
    checker: InvariantChecker,
    uncommitted_output: StepOutput,
    is_disk_full: bool,
    step_count: usize,
}

struct Killed;

fn run_supervisor(world: &mut Simulator) {
    let state = load_initial_state(world);
    record_trace(world.now, || format!("wave starts with {:?} and {:?}", state.records, state.branches));
    let mut config = world.scenario.config.clone();
    config.limits.deadline = world.scenario.deadline_ms.map(|delay| world.get_timestamp_after(delay));
    let checker = InvariantChecker::new(world, &state, &config);
    let wave = Wave::new(config, state, world.repo.tip.clone());
    let mut supervisor =
        Supervisor { wave, checker, uncommitted_output: StepOutput::default(), is_disk_full: false, step_count: 0 };
    if supervisor.run_event_loop(world).is_ok() {
        check_report(world, &supervisor.checker, &supervisor.wave.build_report(), !supervisor.is_disk_full);
    } else {
        record_trace(world.now, || "supervisor is killed".into());
        if world.rng.draw_bool(300) {
            record_trace(world.now, || "its agents are killed".into());
            let jobs: Vec<_> = world.agents.keys().copied().collect();
            jobs.into_iter().for_each(|job| world.exit_agent(job, Some(JobOutcome::Stopped)));
        }
    }
    world.discard_supervisor_state();
}

fn load_initial_state(world: &mut Simulator) -> InitialState {
    let unsaved_items = world.recover_slots();
    world.repo.observed_tip = world.repo.tip.clone();
    let (items, config, item_costs) = (&world.scenario.items, &world.scenario.config, &world.ledger.item_costs);
    let find_landing = |item: usize| -> Option<Landing> {
        let find_stored =
            || world.get_record(item).landed.filter(|landing| landing.unchanged && config.uses_pull_requests());
        world.repo.landings[item].clone().or_else(find_stored).filter(|_| !config.uses_server())
    };
    let landings =
        world.scenario.list_indices().filter_map(|item| Some((items[item].key.clone(), find_landing(item)?)));
    let unsaved = unsaved_items.into_iter().map(|item| (items[item].key.clone(), Error::internal("salvage failed")));
    InitialState {
        items: if config.uses_server() { world.list_server_items() } else { items.clone() },
        branches: world.list_item_branches(),
        landings: landings.collect(),
        unsaved: unsaved.collect(),
        item_costs: item_costs[item_costs.len().saturating_sub(COST_HISTORY_LENGTH)..].to_vec(),
        has_active_peers: world.has_foreign_claims(),
        ..world.ledger.to_initial_state()
    }
}

impl Supervisor {
    fn run_event_loop(&mut self, world: &mut Simulator) -> Result<(), Killed> {
        world.inbox.push_back(Event::Timer);
        loop {
            while let Some(event) = world.inbox.pop_front() {
                self.handle_event(world, event);
            }
            if self.wave.is_finished() && self.uncommitted_output.is_empty() {
                return Ok(());
            }
            assert!(world.has_pending_event(), "the wave has stalled: it is not finished, and no event is pending");
            maybe_kill(world)?;
            if world.run_next_task() {
                self.flush_output(world)?;
            }
            if world.rng.draw_bool(world.fault_rates.crash / 8) {
                let signal = Event::Interrupted(world.rng.choose_from(&[2, 15]));
                world.inbox.extend(std::iter::repeat_n(signal, 1 + world.rng.draw_index(2)));
            }
        }
    }

    fn handle_event(&mut self, world: &mut Simulator, event: Event) {
        self.step_count += 1;
        assert!(self.step_count < MAX_STEPS, "the wave does not end within {MAX_STEPS} steps");
        record_trace(world.now, || format!("{event:?}"));
        self.checker.observe_event(world, &event);
        let output = step_wave(&mut self.wave, world.get_timestamp_after(0), event);
        self.checker.check_output(world, &output);
        if self.uncommitted_output.is_empty() && !output.is_empty() {
            let delay = world.rng.draw_range(0, MAX_COMMIT_DELAY_MS);
            world.schedule_task(delay, ScheduledTask::Flush);
        }
        self.uncommitted_output.append(output);
    }

    fn flush_output(&mut self, world: &mut Simulator) -> Result<(), Killed> {
        let (writes, effects) = std::mem::take(&mut self.uncommitted_output).into_parts();
        if !self.is_disk_full && world.rng.draw_bool(world.fault_rates.machine / 20) {
            self.is_disk_full = true;
            world.inbox.push_back(Event::FatalError(Error::internal("No space left on device")));
        }
        if !self.is_disk_full {
            commit_and_check_charges(world, &writes);
            record_trace(world.now, || "committed".into());
        }
        maybe_kill(world)?;
        for effect in effects {
            match effect {
                Effect::StartJob(request) if self.is_disk_full => {
                    world.inbox.push_back(Event::JobNotStarted { job: request.job, reason: NotStartedReason::Stopped })
                }
                effect => world.start_effect(effect),
            }
        }
        Ok(())
    }
}

fn maybe_kill(world: &mut Simulator) -> Result<(), Killed> {
    if world.rng.draw_bool(world.fault_rates.crash) { Err(Killed) } else { Ok(()) }
}
