//! Every decision of a wave, as a pure function: state and an event in, ledger writes and effects out.
//!
//! There is no I/O, clock or randomness here. Time arrives with each event, so a dry run, a simulation and a real
//! wave run the same code.
//!
//! Each field of [`Wave`] is a component with private state and a documented invariant. No component sees `Wave`.
//! Only `handlers` (which routes events between the components) and `report` (which reads them) do.

mod attempts;
mod auto_merge;
mod branch;
mod budget;
mod capacity;
mod cluster;
mod config;
mod context;
mod findings;
mod handlers;
mod hold_rules;
mod invariant;
mod item_index;
mod items;
mod jobs;
mod lifecycle;
pub(crate) mod policy;
mod polling;
mod providers;
mod report;
mod response_parser;
mod scheduler;
#[cfg(test)]
mod test_support;

use self::{
    attempts::AttemptTable, auto_merge::AutoMerger, branch::BranchState, budget::Budget, capacity::Capacity,
    cluster::ClusterState, context::EventContext, findings::FindingsCollector, invariant::ensure_invariant,
    items::ItemTable, jobs::JobTable, lifecycle::Lifecycle, polling::SourcePoller, providers::ProviderPool,
    scheduler::Scheduler,
};
pub use self::{
    budget::COST_HISTORY_LENGTH,
    config::{
        Delivery, ItemSourceKind, LandingMode, MAX_ATTEMPTS, MergeTimeouts, ReviewPolicy, SeatAllocation, Termination,
        TokenLimits, WaveConfig, WaveLimits,
    },
    invariant::InvariantViolation,
    jobs::{START_DEBOUNCE, sum_spend},
    providers::routing,
    response_parser::{MAX_PARTS, is_response_in_patch, parse_review_decision},
    scheduler::{estimate_round_widths, sort_open_items},
};

/// The state of one wave. Create it with [`Wave::new`], and drive it with [`Wave::handle_event`].
#[derive(Debug)]
pub struct Wave {
    config: WaveConfig,
    context: EventContext,
    items: ItemTable,
    scheduler: Scheduler,
    attempts: AttemptTable,
    jobs: JobTable,
    capacity: Capacity,
    budget: Budget,
    providers: ProviderPool,
    branch: BranchState,
    lifecycle: Lifecycle,
    poller: SourcePoller,
    auto_merger: AutoMerger,
    /// Set if the wave is shared with other supervisors.
    cluster: Option<ClusterState>,
    findings: FindingsCollector,
}

impl Wave {
    /// The current token limits, which `gbfleet set` can change.
    pub fn get_limits(&self) -> Option<TokenLimits> {
        self.budget.limits()
    }

    /// Whether nothing is running and nothing more will start.
    pub fn is_finished(&self) -> bool {
        self.lifecycle.is_finished()
    }

    /// Checks each component's invariant, and those between components. They hold between any two events.
    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        self.items.check_invariants()?;
        self.scheduler.check_invariants()?;
        self.attempts.check_invariants()?;
        self.jobs.check_invariants()?;
        self.capacity.check_invariants()?;
        self.budget.check_invariants(self.jobs.sum_counted_tokens())?;
        self.providers.check_invariants()?;
        self.branch.check_invariants()?;
        self.lifecycle.check_invariants()?;
        self.poller.check_invariants()?;
        self.auto_merger.check_invariants()?;
        self.findings.check_invariants()?;
        self.cluster.as_ref().map_or(Ok(()), ClusterState::check_invariants)?;
        for (id, job) in self.jobs.iter() {
            let has_attempt = job.index.is_none_or(|index| self.attempts.contains(index));
            ensure_invariant!(has_attempt, "{id:?} runs for item {}, which has no active attempt", job.item);
        }
        for index in self.attempts.iter_indices() {
            let is_startable = self.scheduler.get_status(index).is_startable();
            ensure_invariant!(!is_startable, "item {} is startable during its attempt", self.items[index].id());
        }
        let is_overlapping = self.poller.is_polling() && self.auto_merger.is_request_pending();
        ensure_invariant!(!is_overlapping, "a poll and a merge step are outstanding together");
        let is_idle = self.jobs.is_empty() && self.attempts.is_idle();
        ensure_invariant!(self.lifecycle.is_working() || is_idle, "the wave is finalizing with work in progress");
        Ok(())
    }
}
