//! No worker is idle while an item is ready, except for the delays that the core takes deliberately.

use gbfleet::model::{
    Effect, Event, JobExit, JobId, JobOutcome, Operation, OperationResult, ProviderError, ProviderErrorKind,
};

use super::checker::InvariantChecker;
use crate::{simulator::Simulator, supervisor::MAX_COMMIT_DELAY_MS};

const MAX_BACKOFF_MS: u64 = 900_000;
/// After a job ends, the last free worker may wait for an eighth of that job's duration, up to this limit.
/// It is not imported from the core, so that a longer wait there fails the simulation.
const MAX_DEBOUNCE_MS: u64 = 250;

#[derive(Default)]
pub struct IdleTracker {
    /// The end of the current debounce or overload backoff.
    allowed_until: u64,
    /// The current event reports an overloaded provider.
    is_overloaded: bool,
    is_checking_base: bool,
    is_polling: bool,
    has_polled: bool,
    /// Running `Compose` and `Advance` operations.
    pending_merge_count: usize,
    /// An item that a free worker could have started in the previous step, with the time of that step.
    startable_item: Option<(usize, u64)>,
}

impl IdleTracker {
    pub fn observe_event(&mut self, now: u64, event: &Event, get_start_time: impl FnOnce(JobId) -> u64) {
        if let Some((item, since)) = self.startable_item.take() {
            let deadline = since.max(self.allowed_until) + MAX_COMMIT_DELAY_MS + 1;
            assert!(now <= deadline, "a worker was idle while I{item} was ready");
        }
        self.is_overloaded = false;
        match event {
            Event::JobEnded { job, exit: JobExit { outcome, .. }, .. } => {
                let debounce = (now - get_start_time(*job)).div_ceil(8).min(MAX_DEBOUNCE_MS);
                self.allowed_until = self.allowed_until.max(now + debounce);
                self.is_overloaded =
                    matches!(outcome, JobOutcome::Refused(ProviderError { kind: ProviderErrorKind::Transient, .. }));
            }
            Event::BaseChecked(_) => self.is_checking_base = false,
            Event::Polled(_) => (self.is_polling, self.has_polled) = (false, true),
            Event::OperationCompleted(_, OperationResult::MergedWithTip(_) | OperationResult::BranchAdvanced(_)) => {
                self.pending_merge_count -= 1
            }
            _ => {}
        }
    }

    pub fn observe_effect(&mut self, now: u64, effect: &Effect) {
        match effect {
            Effect::WakeAt(at) if self.is_overloaded => {
                self.allowed_until = self.allowed_until.max((at.as_millisecond() as u64).min(now + MAX_BACKOFF_MS))
            }
            Effect::CheckBase { .. } => self.is_checking_base = true,
            Effect::Poll { .. } => self.is_polling = true,
            Effect::StartOperation(_, Operation::MergeWithTip { .. } | Operation::AdvanceBranch { .. }) => {
                self.pending_merge_count += 1
            }
            _ => {}
        }
    }
}

impl InvariantChecker {
    pub(super) fn check_utilization(&mut self, world: &Simulator) {
        let tracker = &self.idle_tracker;
        let is_landing = !self.config.uses_pull_requests() && tracker.pending_merge_count > 0;
        let is_stopping_disowned_job = self.jobs.values().any(|job| !self.items[job.item].is_held);
        let may_idle = self.is_shutting_down
            || is_stopping_disowned_job
            || is_landing
            || !self.has_available_provider(world.now)
            || tracker.is_checking_base
            || (tracker.is_polling && !tracker.has_polled);
        if !may_idle && self.count_busy_workers(world) < self.config.limits.max_worker_count {
            let can_start = |&item: &usize| self.is_startable(world, item) && self.can_afford(world, item);
            self.idle_tracker.startable_item =
                world.scenario.list_indices().find(can_start).map(|item| (item, world.now));
        }
    }

    fn needs_no_agent(&self, world: &Simulator, item: usize) -> bool {
        let is_approved = world.get_record(item).completed_build.is_some_and(|build| build.approved);
        self.items[item].has_build && !self.config.uses_server() && (!self.config.requires_review() || is_approved)
    }

    fn has_job(&self, item: usize) -> bool {
        self.jobs.values().any(|job| job.item == item)
    }

    /// Whether `item` is in a stage of an attempt, or between two.
    fn is_in_progress(&self, item: usize) -> bool {
        let observed = &self.items[item];
        // An item that the server lists as in review can wait for a judge without any effect.
        let awaits_judge = !observed.was_released && observed.listing.as_ref().is_some_and(|listing| listing.in_review);
        observed.is_busy || (observed.is_held && observed.has_build) || awaits_judge
    }

    fn count_busy_workers(&self, world: &Simulator) -> usize {
        let is_queued = |item: usize| {
            !self.config.uses_pull_requests()
                && self.items[item].has_passed
                && !self.has_job(item)
                && self.needs_no_agent(world, item)
        };
        world.scenario.list_indices().filter(|&item| self.is_in_progress(item) && !is_queued(item)).count()
    }

    /// Conservative: `false` if the observations do not prove that `item` can start.
    pub(super) fn is_startable(&self, world: &Simulator, item: usize) -> bool {
        let (observed, scenario) = (&self.items[item], &world.scenario);
        let is_inactive = observed.has_landed
            || observed.is_parked
            || observed.is_unsaved
            || observed.was_released
            || observed.is_proposed;
        let may_hold_paths = |other: usize| {
            let observed = &self.items[other];
            let is_unavailable = observed.listing.is_some() && !observed.is_offered();
            let has_started = observed.is_held
                || observed.was_released
                || observed.is_unsaved
                || world.repo.branches[other].is_some();
            is_unavailable || observed.is_busy || (has_started && !observed.has_given_up_paths())
        };
        let has_predecessors_landed =
            || scenario.list_predecessors(item, true).iter().all(|&other| self.items[other].has_landed);
        scenario.is_for_agents(item)
            && observed.is_offered()
            && !is_inactive
            && !self.is_in_progress(item)
            && (self.config.uses_server() || has_predecessors_landed())
            && !scenario.find_overlapping_items(item).any(may_hold_paths)
    }

    /// Whether the limits allow `item`, even if each item in progress costs a whole estimate more.
    fn can_afford(&self, world: &Simulator, item: usize) -> bool {
        if self.needs_no_agent(world, item) {
            // It may be waiting in the landing queue, which no effect shows.
            let is_landing = |other: usize| self.items[other].is_busy && !self.has_job(other);
            return self.config.uses_pull_requests() || !world.scenario.list_indices().any(is_landing);
        }
        let active_count = world.scenario.list_indices().filter(|&other| self.is_in_progress(other)).count();
        let fits_budget = self.config.limits.tokens.is_none_or(|limits| {
            let committed = self.spent_tokens + (active_count as u64 + 1) * self.estimate_item_cost();
            self.spent_tokens < limits.soft && (active_count == 0 || committed <= limits.soft)
        });
        let fits_cap = |cap| self.count_items_built_here() < cap && self.spawned_count + active_count + 2 <= 2 * cap;
        fits_budget && self.config.limits.max_children.is_none_or(fits_cap)
    }
}
