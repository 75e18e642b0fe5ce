//! The environment of a single supervisor, and its simulated clock. Times are in milliseconds.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gbfleet::model::{BacklogStatus, Effect, Error, ErrorKind, Event, ItemRecord, JobId, Sha};
use jiff::Timestamp;

use crate::{
    agents::FakeAgent,
    invariants::Bounds,
    repo::FakeRepo,
    rng::Rng,
    runner::record_trace,
    scenario::{FaultRates, Scenario},
    server::ServerStatus,
    store::FakeLedger,
    task_queue::TaskQueue,
};

pub enum ScheduledTask {
    /// The supervisor commits its pending writes, and then starts their effects.
    Flush,
    ExecuteEffect(Box<Effect>),
    DeliverEvent(Box<Event>),
    CollectJob(JobId),
    RunAgentTurn(JobId),
    ExternalAction,
}

impl ScheduledTask {
    fn is_owned_by_supervisor(&self) -> bool {
        !matches!(self, Self::RunAgentTurn(_) | Self::ExternalAction)
    }
}

/// The ground truth about one item, over all waves. Each set holds versions of the work, identified by edit count.
#[derive(Clone, Default)]
pub struct ItemFacts {
    pub edit_count: u32,
    pub approved: BTreeSet<u32>,
    pub rejected: BTreeSet<u32>,
    pub sensitive: BTreeSet<u32>,
    /// The base's version of the check fails on these.
    pub weakens_check: BTreeSet<u32>,
    pub user_approved: BTreeSet<u32>,
    /// A build has finished, and no merge, check or review has rejected it.
    pub is_built: bool,
    pub claims_no_edit: bool,
    pub attempts: Bounds,
    pub tokens: Bounds,
}

pub struct Simulator {
    pub rng: Rng,
    pub scenario: Scenario,
    pub fault_rates: FaultRates,
    pub now: u64,
    task_queue: TaskQueue<ScheduledTask>,
    /// Events that reach the core without delay, in this order.
    pub inbox: VecDeque<Event>,
    pub repo: FakeRepo,
    pub ledger: FakeLedger,
    /// By item. Empty without a server.
    pub server: Vec<ServerStatus>,
    /// Each stays until the journal has the end of its job.
    pub agents: BTreeMap<JobId, FakeAgent>,
    /// Agents whose edits could not be salvaged.
    pub quarantined_slots: Vec<FakeAgent>,
    /// Jobs that were told to stop, possibly before their agent started.
    pub cancelled_jobs: BTreeSet<JobId>,
    pub checks_are_stopped: bool,
    pub passed_trees: BTreeSet<Sha>,
    pub facts: Vec<ItemFacts>,
}

impl Simulator {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let scenario = Scenario::new(&mut rng);
        let item_count = scenario.items.len();
        let draw_status = |_| if rng.draw_bool(150) { ServerStatus::Unfiled } else { ServerStatus::Open };
        let mut simulator = Self {
            server: scenario.list_indices().filter(|_| scenario.config.uses_server()).map(draw_status).collect(),
            fault_rates: FaultRates::new(&mut rng),
            rng,
            scenario,
            now: 1_800_000_000_000,
            task_queue: TaskQueue::new(),
            inbox: VecDeque::new(),
            repo: FakeRepo::new(item_count),
            ledger: FakeLedger::default(),
            agents: BTreeMap::new(),
            quarantined_slots: Vec::new(),
            cancelled_jobs: BTreeSet::new(),
            checks_are_stopped: false,
            passed_trees: BTreeSet::new(),
            facts: vec![ItemFacts::default(); item_count],
        };
        simulator.ledger.item_costs.clone_from(&simulator.scenario.cost_history);
        simulator.schedule_task(0, ScheduledTask::ExternalAction);
        record_trace(0, || simulator.scenario.to_string());
        simulator
    }

    pub fn get_timestamp_after(&self, delay: u64) -> Timestamp {
        Timestamp::from_millisecond((self.now + delay) as i64).expect("a valid timestamp")
    }

    pub fn get_record(&self, item: usize) -> ItemRecord {
        self.ledger.records.get(&self.scenario.items[item].key).cloned().unwrap_or_default()
    }

    pub fn schedule_task(&mut self, delay: u64, task: ScheduledTask) {
        self.task_queue.push_task(self.now + delay, task);
    }

    /// The delay is usually short, and sometimes long enough for any other task to run first.
    pub fn schedule_with_jitter(&mut self, task: ScheduledTask) {
        let max_delay = self.rng.choose_from(&[2, 2, 30, self.scenario.max_turn_ms]);
        let delay = self.rng.draw_range(0, max_delay);
        self.schedule_task(delay, task);
    }

    pub fn schedule_event(&mut self, event: Event) {
        self.schedule_with_jitter(ScheduledTask::DeliverEvent(Box::new(event)));
    }

    /// Returns `true` if the task is a `Flush`, which the caller must perform.
    pub fn run_next_task(&mut self) -> bool {
        let (due_at, task) = self.task_queue.pop_task().expect("an external action is always scheduled");
        self.now = due_at;
        match task {
            ScheduledTask::Flush => return true,
            ScheduledTask::ExecuteEffect(effect) => self.execute_effect(*effect),
            ScheduledTask::DeliverEvent(event) => self.inbox.push_back(*event),
            ScheduledTask::CollectJob(job) => self.collect_job(job),
            ScheduledTask::RunAgentTurn(job) => self.run_agent_turn(job),
            ScheduledTask::ExternalAction => self.run_external_action(),
        }
        false
    }

    pub fn has_pending_event(&self) -> bool {
        self.task_queue.has_task(ScheduledTask::is_owned_by_supervisor)
            || self.agents.values().any(FakeAgent::is_awaited)
    }

    pub fn discard_supervisor_state(&mut self) {
        self.task_queue.remove_tasks(ScheduledTask::is_owned_by_supervisor);
        self.agents.values_mut().for_each(|agent| agent.is_supervised = false);
        self.cancelled_jobs.clear();
        self.inbox.clear();
        self.checks_are_stopped = false;
    }

    pub fn idle_between_waves(&mut self) {
        let end = self.now + self.rng.choose_from(&[0, 1, 8]) * self.scenario.max_turn_ms;
        while self.task_queue.has_task_due_by(end) {
            self.run_next_task();
        }
        self.now = end;
        self.inbox.clear();
        for item in self.scenario.list_indices() {
            if self.rng.draw_bool(self.fault_rates.user) {
                self.unblock_item(item);
            }
        }
    }

    pub fn maybe_inject_error(&mut self) -> Result<(), Error> {
        use ErrorKind::{Config, DiskFull, Internal, Unreachable};
        if !self.rng.draw_bool(self.fault_rates.machine) {
            return Ok(());
        }
        let kind = self.rng.choose_from(&[Internal, Internal, Internal, Internal, Config, DiskFull, Unreachable]);
        Err(Error::from_message(kind, "injected error"))
    }

    /// Whether `item` is done without a commit, so that every commit counts as containing it.
    pub fn needs_no_commit(&self, item: usize) -> bool {
        match self.server.get(item) {
            Some(status) => *status == ServerStatus::Done && self.facts[item].edit_count == 0,
            None if self.scenario.items[item].status == BacklogStatus::Done => true,
            None => {
                self.scenario.config.uses_pull_requests()
                    && self.get_record(item).landed.is_some_and(|landing| landing.unchanged)
            }
        }
    }

    pub fn has_landed(&self, item: usize) -> bool {
        self.repo.landings[item].is_some() || self.needs_no_commit(item)
    }

    /// Lists the items for agents that have not landed although all their predecessors have.
    pub fn list_remaining_items(&self) -> Vec<usize> {
        let can_start =
            |item| self.scenario.list_predecessors(item, true).into_iter().all(|other| self.has_landed(other));
        let is_remaining =
            |&item: &usize| self.scenario.is_for_agents(item) && !self.has_landed(item) && can_start(item);
        self.scenario.list_indices().filter(is_remaining).collect()
    }
}
