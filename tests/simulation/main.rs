//! Seeded simulations of the real core. A seed determines the backlog, the configuration, the order of events and
//! every fault. Invariants are checked after each step. Then the faults stop, and the backlog must drain.
//!
//! | Simulator | Covers |
//! |---|---|
//! | `simulator` | One supervisor: branches, pull requests, a server, providers and crashes |
//! | `derived_items` | Candidates, parts of a split item, and merges of the base |
//! | `cluster` | Several supervisors that share a wave through the real `ClusterClient` |
//!
//! `GBFLEET_SEEDS=0..100000 cargo test --test simulation` runs other seeds than the default ones.

mod agents;
mod cluster;
mod control_commands;
mod derived_items;
mod digest;
mod effects;
mod external_actions;
mod fixtures;
mod harness;
mod invariants;
mod regressions;
mod repo;
mod rng;
mod runner;
mod scenario;
mod server;
mod simulator;
mod store;
mod supervisor;
mod task_queue;

#[path = "../it/support"]
mod support {
    #[expect(dead_code, reason = "the contract tests only start a server")]
    pub mod postgres;
    mod wait;

    use wait::wait_until;
}

use self::runner::run_seeds;

#[test]
fn single_supervisor_keeps_invariants() {
    run_seeds(0..2000, supervisor::run_seed);
}

#[test]
fn derived_items_keep_invariants() {
    run_seeds(0..2000, derived_items::run_seed);
}

#[test]
fn cluster_keeps_invariants() {
    run_seeds(0..300, cluster::run_seed);
}

/// In this seed a supervisor is killed, and its successor is killed just after a job that it only stopped has ended.
#[test]
fn twice_killed_supervisor_loses_no_token_count() {
    cluster::run_seed(157_971);
}

#[test]
fn merge_polled_after_the_deadline_is_reported() {
    supervisor::run_seed(8182);
}
