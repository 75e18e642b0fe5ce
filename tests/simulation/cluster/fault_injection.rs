//! Faults on the machines, and the actions of users.

use std::rc::Rc;

use gbfleet::model::{ControlCommand, Event, ItemCommand};

use super::{
    executor::{ClusterSimulator, SupervisorProcess},
    scenario::{ClusterFaultRates, Fault},
    world::ClusterWorld,
};
use crate::rng::Rng;

impl ClusterSimulator {
    /// Starts some supervisors, injects up to 25 faults, and then sets the fault rates to zero.
    pub async fn inject_faults(self: Rc<Self>, seed: u64) {
        let (machine_count, lease_ms) =
            self.with_world(|world| (world.scenario.machine_count, world.scenario.lease_ms));
        let initial_count = self.with_world(|world| 1 + world.rng.draw_index(machine_count + 2)).min(machine_count);
        (0..initial_count).for_each(|machine| self.start_supervisor(machine));
        let max_delay = self.with_world(|ClusterWorld { rng, scenario, .. }| {
            rng.choose_from(&[1, 4]) * (scenario.max_job_ms / 4 + scenario.max_latency_ms * 2)
        });
        // A separate generator, so that the other seeds keep their sequence of draws.
        let mut manual_commit_rng = seed.is_multiple_of(4).then_some(Rng(!seed));
        for _ in 0..self.with_world(|world| world.rng.draw_range(2, 25)) {
            self.sleep_ms(self.with_world(|world| world.rng.draw_range(1, max_delay))).await;
            manual_commit_rng.iter_mut().for_each(|rng| self.with_world(|world| world.push_manual_commit(rng)));
            let (machine, fault) = self.with_world(|world| {
                let index = world.rng.draw_index(world.scenario.enabled_faults.len() + 1);
                (world.rng.draw_index(machine_count), world.scenario.enabled_faults.get(index).copied())
            });
            match fault {
                Some(fault) => self.inject_fault(machine, fault),
                None => self.start_supervisor(machine),
            }
        }
        self.sleep_ms(self.with_world(|world| world.rng.choose_from(&[0, lease_ms]))).await;
        self.with_world(|world| world.scenario.fault_rates = ClusterFaultRates::default());
    }

    fn inject_fault(self: &Rc<Self>, machine: usize, fault: Fault) {
        let (run, duration) = self.with_world(|world| {
            world.record_change(|| format!("{fault:?} on m{machine}"));
            let max_duration =
                world.rng.choose_from(&[world.scenario.lease_ms / 4, world.scenario.lease_ms * 2, 15_000]);
            (world.find_run_on(machine), world.rng.draw_range(1, max_duration))
        });
        let fault_end = self.get_time() + duration;
        let extend_outage = |end: &mut u64| *end = fault_end.max(*end);
        match (fault, run) {
            (Fault::Kill, Some(run)) => self.kill_supervisor(run, duration),
            (Fault::KillAndRestart, _) => {
                run.into_iter().for_each(|run| self.kill_supervisor(run, duration));
                self.start_supervisor(machine);
            }
            (Fault::Freeze, _) => self.with_world(|world| extend_outage(&mut world.machines[machine].frozen_until)),
            (Fault::LedgerOutage, _) => {
                self.with_world(|world| extend_outage(&mut world.machines[machine].ledger_outage_end))
            }
            (Fault::RemoteOutage, _) => {
                self.with_world(|world| extend_outage(&mut world.machines[machine].remote_outage_end))
            }
            (Fault::Interrupt, Some(run)) => self.schedule_event(run, 0, |_| Event::Interrupted(15)),
            (Fault::Pause, Some(run)) => {
                self.schedule_event(run, 0, |world| world.create_command_event(ControlCommand::Pause));
                self.schedule_event(run, duration, |world| world.create_command_event(ControlCommand::Resume));
            }
            (Fault::ItemCommand, _) => self.send_item_command(run),
            (Fault::BacklogEdit, Some(run)) => self.schedule_event(run, 0, move |world| {
                world.edit_backlog(machine);
                Event::BacklogChanged(world.list_backlog_items(machine))
            }),
            (Fault::BacklogEdit, None) => self.with_world(|world| world.edit_backlog(machine)),
            (Fault::Kill | Fault::Interrupt | Fault::Pause, None) => {}
        }
    }

    /// A push that `run` has started still arrives, after `push_delay`.
    fn kill_supervisor(self: &Rc<Self>, run: usize, push_delay: u64) {
        self.with_world(|world| world.runs[run].has_exited = true);
        let simulator = Rc::clone(self);
        self.spawn_task(None, async move {
            simulator.sleep_ms(push_delay).await;
            simulator.with_world(|world| world.receive_push(run));
        });
    }

    /// The event is dropped if `run` is still starting up.
    fn schedule_event(
        self: &Rc<Self>,
        run: usize,
        delay: u64,
        create_event: impl FnOnce(&mut ClusterWorld) -> Event + 'static,
    ) {
        let is_open = self.with_world(|world| world.runs[run].wave.is_some());
        SupervisorProcess { simulator: Rc::clone(self), run }.spawn_task(async move |process| {
            process.sleep_ms(delay).await;
            if is_open {
                process.handle_event(process.with_world(create_event));
            }
        });
    }

    /// Sends a random command to `run`, or else applies it directly to the ledger.
    fn send_item_command(self: &Rc<Self>, run: Option<usize>) {
        let (key, command) = self.with_world(|world| {
            let say = ItemCommand::Say { message: format!("at {}", world.now), is_immediate: world.rng.draw_bool(500) };
            let command = world.rng.choose_from(&[say, ItemCommand::Retry, ItemCommand::Approve, ItemCommand::Stop]);
            let item = world.scenario.sensitive_item.filter(|_| world.rng.draw_bool(500));
            let item = item.unwrap_or_else(|| world.rng.draw_index(world.scenario.items.len()));
            (world.scenario.items[item].key.clone(), command)
        });
        match run {
            Some(run) => {
                self.schedule_event(run, 0, |world| world.create_command_event(ControlCommand::Item(key, command)))
            }
            None => self.with_world(|world| {
                let reply = world.tables.apply_item_command(world.now, &key, &command);
                world.record_command_reply(None, &key, &command, &reply);
            }),
        }
    }
}

impl SupervisorProcess {
    /// Marks a race window that is too short for randomly timed faults to hit.
    pub fn maybe_inject_fault(&self) {
        let draw_fault = |ClusterWorld { rng, scenario, runs, .. }: &mut ClusterWorld| {
            let is_injected = !scenario.enabled_faults.is_empty() && rng.draw_bool(scenario.fault_rates.fault_point);
            is_injected.then(|| (runs[self.run].machine, rng.choose_from(&scenario.enabled_faults)))
        };
        if let Some((machine, fault)) = self.with_world(draw_fault) {
            let simulator = Rc::clone(&self.simulator);
            self.simulator.spawn_task(None, async move { simulator.inject_fault(machine, fault) });
        }
    }
}

impl ClusterWorld {
    fn create_command_event(&mut self, command: ControlCommand) -> Event {
        Event::Control { request_id: self.rng.draw_index(usize::MAX).to_string(), command }
    }

    /// Adds or removes the last item, on which no other item depends.
    fn edit_backlog(&mut self, machine: usize) {
        let listed = &mut self.machines[machine].listed_since;
        if listed.len() < self.scenario.items.len() && self.rng.draw_bool(800) {
            listed.insert(listed.len(), self.now);
        } else {
            listed.pop_last();
        }
    }

    fn push_manual_commit(&mut self, rng: &mut Rng) {
        let key = rng.choose_from(&self.scenario.items).key.clone();
        if self.git.push_manual_commit(&key) {
            self.record_change(|| format!("user commits on the branch of {key}"));
        }
    }

    pub fn end_outages(&mut self) {
        for machine in &mut self.machines {
            (machine.frozen_until, machine.ledger_outage_end, machine.remote_outage_end) = (0, 0, 0);
        }
    }

    /// The documented recovery: retry each item, rebuild the sensitive one, pull the backlog and lift the budget.
    pub fn unblock_all_items(&mut self) {
        let sensitive_item = self.scenario.sensitive_item.take();
        let say = ItemCommand::Say { message: "again".into(), is_immediate: false };
        for (index, item) in self.scenario.items.clone().iter().enumerate() {
            let command = if sensitive_item == Some(index) { &say } else { &ItemCommand::Retry };
            let reply = self.tables.apply_item_command(self.now, &item.key, command);
            self.record_command_reply(None, &item.key, command, &reply);
            self.machines.iter_mut().for_each(|machine| _ = machine.listed_since.entry(index).or_insert(self.now));
        }
        self.scenario.config.limits.tokens = None;
    }
}
