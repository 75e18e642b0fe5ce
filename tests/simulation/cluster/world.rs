//! The state of all machines. Times are in milliseconds.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Weak,
    sync::Arc,
};

use gbfleet::{
    model::{Item, JobId, Sha},
    wave::Wave,
};

use super::{
    fake_git::FakeGit,
    fake_jobs::ClusterAgent,
    fake_tables::FakeTables,
    invariants::{ClusterHistory, RunHistory},
    scenario::ClusterScenario,
    supervisor::SimulatedClient,
};
use crate::{rng::Rng, runner::record_trace, store::FakeLedger};

/// The state that outlives a supervisor on its machine.
#[derive(Default)]
pub struct FakeMachine {
    pub ledger: FakeLedger,
    pub agents: BTreeMap<JobId, ClusterAgent>,
    /// The items of its backlog, each with the time at which it was added.
    pub listed_since: BTreeMap<usize, u64>,
    pub frozen_until: u64,
    pub ledger_outage_end: u64,
    pub remote_outage_end: u64,
}

/// One supervisor process.
#[derive(Default)]
pub struct SupervisorRun {
    pub machine: usize,
    /// `None` during start-up.
    pub wave: Option<Wave>,
    /// The heartbeat task owns the client, which refers back to the simulator.
    pub client: Weak<SimulatedClient>,
    pub has_exited: bool,
    pub is_stopping: bool,
    pub stopped_jobs: BTreeSet<JobId>,
    /// An update of the wave's branch, from one commit to another, that has not reached the remote yet.
    pub pending_push: Option<(Sha, Sha)>,
    pub history: RunHistory,
    /// The tokens that its local journal has charged.
    pub journaled_spend: u64,
}

/// A run's id is its index in `runs`, and in the `members` table.
pub struct ClusterWorld {
    pub rng: Rng,
    pub scenario: ClusterScenario,
    pub now: u64,
    pub tables: FakeTables,
    pub git: FakeGit,
    pub machines: Vec<FakeMachine>,
    pub runs: Vec<SupervisorRun>,
    pub history: ClusterHistory,
}

impl ClusterWorld {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let scenario = ClusterScenario::new(&mut rng);
        record_trace(0, || scenario.to_string());
        let create_machine = |_| FakeMachine {
            listed_since: (0..scenario.initial_item_count).map(|item| (item, 0)).collect(),
            ..FakeMachine::default()
        };
        Self {
            rng,
            now: 0,
            tables: FakeTables::default(),
            git: FakeGit::new(scenario.machine_count),
            machines: (0..scenario.machine_count).map(create_machine).collect(),
            runs: Vec::new(),
            history: ClusterHistory::default(),
            scenario,
        }
    }

    pub fn get_machine(&mut self, run: usize) -> &mut FakeMachine {
        &mut self.machines[self.runs[run].machine]
    }

    pub fn find_run_on(&self, machine: usize) -> Option<usize> {
        self.runs.iter().rposition(|run| run.machine == machine && !run.has_exited)
    }

    /// Whether the process of `run` exists and its lease is not revoked.
    pub fn is_live(&self, run: usize) -> bool {
        !self.runs[run].has_exited && !self.tables.is_revoked(run)
    }

    pub fn list_backlog_items(&self, machine: usize) -> Vec<Arc<Item>> {
        self.machines[machine].listed_since.keys().map(|&item| Arc::clone(&self.scenario.items[item])).collect()
    }
}
