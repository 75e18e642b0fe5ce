//! Several supervisors that share a wave. Each runs the real core and the real `ClusterClient`, against an in-memory
//! ledger, an in-memory git remote and a simulated clock.

mod executor;
mod fake_git;
mod fake_jobs;
mod fake_remote;
mod fake_store;
mod fake_tables;
mod fault_injection;
mod invariants;
mod scenario;
mod store_contract;
mod supervisor;
mod world;

use std::rc::Rc;

use self::{executor::ClusterSimulator, world::ClusterWorld};

/// Injects faults, then runs every machine without them, and then again after a user has unblocked the items.
pub fn run_seed(seed: u64) {
    let simulator = ClusterSimulator::new(ClusterWorld::new(seed));
    simulator.spawn_task(None, Rc::clone(&simulator).inject_faults(seed));
    simulator.run_tasks();
    run_on_all_machines(&simulator, ClusterWorld::end_outages);
    run_on_all_machines(&simulator, ClusterWorld::unblock_all_items);
    // An item that was stopped as its last attempt failed is parked by the first wave that lists it.
    if simulator.with_world(|world| world.tables.has_parked_item()) {
        run_on_all_machines(&simulator, ClusterWorld::unblock_all_items);
    }
    simulator.with_world(|world| world.check_all_items_landed());
}

fn run_on_all_machines(simulator: &Rc<ClusterSimulator>, prepare_world: fn(&mut ClusterWorld)) {
    simulator.with_world(prepare_world);
    (0..simulator.with_world(|world| world.machines.len())).for_each(|machine| simulator.start_supervisor(machine));
    simulator.run_tasks();
}
