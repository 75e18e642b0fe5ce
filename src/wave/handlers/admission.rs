//! Starts ready items, within the limits on workers, tokens, seats and `--max-children`.

use std::{collections::BTreeSet, ops::ControlFlow};

use crate::{
    model::{Hold, HoldKind, ParkReason, RoutingResolution, Step},
    wave::{
        Wave, attempts::AttemptStage, config::MAX_ATTEMPTS, hold_rules::StartBlocker, item_index::ItemIndex,
        providers::RoutingOutcome, scheduler::Rank,
    },
};

/// The maximum number of items deferred for a busy provider in one pass. Each is routed again at every event.
const MAX_DEFERRED_ITEMS: usize = 100;

impl Wave {
    pub(super) fn start_ready_items(&mut self) {
        self.providers.set_has_waiting_item(false);
        self.update_provider_load();
        self.start_reviews();
        if self.poller.needs_refresh() && !self.lifecycle.is_shutting_down() {
            return;
        }
        let mut deferred_count = 0;
        loop {
            // If no judge is available for the item just admitted, `start_reviews` holds it, which frees its worker.
            self.start_reviews();
            let Some(rank) = self.scheduler.select_next_item() else { break };
            if self.admit_item(rank, &mut deferred_count).is_break() {
                break;
            }
        }
        self.scheduler.restore_deferred();
        self.process_landing_queue();
    }

    /// Starts, defers, holds or parks the ready item at `rank`. Returns `Break` if it and all lower ranks must wait.
    fn admit_item(&mut self, rank: Rank, deferred_count: &mut usize) -> ControlFlow<()> {
        let index = rank.to_index();
        if !self.items[self.items.get_owner_index(index)].is_open() {
            // The owner item was removed from the backlog or marked done while this entry was in progress.
            self.scheduler.dequeue_and_reserve_paths(index);
            self.rebuild_scheduler();
        } else if self.has_exhausted_attempts(index) {
            self.scheduler.dequeue_and_reserve_paths(index);
            self.park_or_escalate(index, ParkReason::from_exhausted_attempts(MAX_ATTEMPTS, None));
        } else if !self.has_seat(index) {
            self.items[index].set_hold(Hold::new(HoldKind::NoSeat, "no seat is left for it", "add a seat"));
            self.items[index].set_locally_owned(false);
            self.scheduler.dequeue_and_reserve_paths(index);
            self.scheduler.release_paths(index);
        } else {
            match self.find_start_blocker(index) {
                // Continue with lower ranks: another item with progress may already count towards `--max-children`, or
                // need no job.
                Some(blocker) if !blocker.blocks_all_items() && rank.has_progress() => self.scheduler.defer_item(rank),
                Some(_) => return ControlFlow::Break(()),
                None => return self.route_item(rank, deferred_count),
            }
        }
        ControlFlow::Continue(())
    }

    fn route_item(&mut self, rank: Rank, deferred_count: &mut usize) -> ControlFlow<()> {
        let index = rank.to_index();
        // An adopted job with this key is being stopped, and may still hold the item's claim or change its branch.
        if self.jobs.has_job_for_key(&self.items[index].item().key) {
            return ControlFlow::Break(());
        }
        self.reserve_worker_for_higher_ranked_item(rank)?;
        let Some(step) = self.items[index].find_next_step(&self.config) else { return self.start_item(index, None) };
        match self.route_job(index, step) {
            RoutingOutcome::Ready(resolution) => return self.start_item(index, Some(&resolution)),
            RoutingOutcome::RetryLater => {
                self.providers.set_has_waiting_item(true);
                *deferred_count += 1;
                if *deferred_count > MAX_DEFERRED_ITEMS {
                    return ControlFlow::Break(());
                }
                self.scheduler.defer_item(rank);
            }
            RoutingOutcome::Held(hold) => self.handle_missing_provider(index, step, hold),
        }
        ControlFlow::Continue(())
    }

    /// `resolution` is the routing of the item's next job, if it needs one.
    fn start_item(&mut self, index: ItemIndex, resolution: Option<&RoutingResolution>) -> ControlFlow<()> {
        if !self.branch.is_base_accepted() {
            self.start_base_check();
            return ControlFlow::Break(());
        } else if self.needs_candidates(index) {
            self.advance_candidates(index);
        } else if self.cluster.as_ref().is_some_and(|cluster| !cluster.is_granted(index)) {
            // A `Claiming` attempt reserves a worker, paths and tokens until the shared ledger responds.
            self.begin_attempt(index);
            self.attempts.set_stage(index, AttemptStage::Claiming);
        } else {
            self.cluster.iter_mut().for_each(|cluster| cluster.consume_grant(index));
            if self.items[index].get_proposal().is_none() {
                self.capacity.assign_seat(index, self.items[index].id());
            }
            self.begin_attempt(index);
            if let Some(resolution) = resolution {
                self.start_first_job(index, resolution);
            } else {
                // The branch head may have changed. Persist `completed_build.commit` before a verdict or approval
                // refers to it.
                self.persist_item(index);
                self.advance_attempt(index);
            }
        }
        ControlFlow::Continue(())
    }

    /// No provider can run the item's next job. Sets `hold`, except that `Step::Advise` with no usable provider is
    /// skipped.
    fn handle_missing_provider(&mut self, index: ItemIndex, step: Step, hold: Hold) {
        self.shut_down_if_providers_exhausted();
        if self.lifecycle.is_shutting_down() {
            return;
        }
        self.schedule_resume_for_hold(&hold);
        self.scheduler.dequeue_and_reserve_paths(index);
        if step == Step::Advise && hold.kind == HoldKind::NoUsableProvider {
            return self.apply_advice(index, "");
        }
        self.items[index].set_hold(hold);
        if self.items[index].is_candidate() {
            self.finish_candidate(index, None);
        } else if self.items[index].branch().is_none() {
            self.scheduler.release_paths(index);
        }
    }

    /// `fail_attempt` already parks at `MAX_ATTEMPTS`. This covers attempts that another client of the server rejected.
    fn has_exhausted_attempts(&self, index: ItemIndex) -> bool {
        let entry = &self.items[index];
        !entry.is_built() && entry.record().attempts >= MAX_ATTEMPTS && entry.find_due_adviser(&self.config).is_none()
    }

    fn has_seat(&self, index: ItemIndex) -> bool {
        let entry = &self.items[index];
        entry.get_proposal().is_some() || (!self.config.is_review_only() && self.capacity.has_seat(entry.id()))
    }

    /// The wave-wide limit that keeps a ready item from starting now.
    pub(in crate::wave) fn find_start_blocker(&self, index: ItemIndex) -> Option<StartBlocker> {
        let needs_job = self.items[index].find_next_step(&self.config).is_some();
        let is_shutting_down = self.lifecycle.is_shutting_down();
        if self.lifecycle.is_halted() || (is_shutting_down && (needs_job || !self.branch.is_base_accepted())) {
            Some(StartBlocker::ShuttingDown)
        } else if self.lifecycle.is_paused() {
            Some(StartBlocker::Paused)
        } else if self.count_free_workers() == 0 {
            Some(StartBlocker::NoFreeWorker)
        } else if needs_job && !self.is_within_max_children(index) {
            Some(StartBlocker::MaxChildren)
        } else if needs_job && !self.can_afford_item() {
            Some(StartBlocker::Budget)
        } else {
            None
        }
    }

    /// If review is required, each unreviewed attempt and this item reserve one job each from the job limit.
    fn is_within_max_children(&self, index: ItemIndex) -> bool {
        let review_count = if self.config.requires_review() { self.attempts.count_unreviewed() + 1 } else { 0 };
        self.capacity.can_start_item_job(self.items.get_owner_index(index), review_count)
    }

    fn can_afford_item(&self) -> bool {
        let is_only_job =
            self.jobs.is_empty() && self.attempts.count_working() == 0 && self.budget.peer_usage().item_count == 0;
        self.budget
            .can_afford_job(self.sum_reserved_tokens().saturating_add(self.budget.estimate_item_cost()), is_only_job)
    }

    pub(super) fn sum_reserved_tokens(&self) -> u64 {
        self.attempts.sum_reserved_tokens(self.budget.estimate_item_cost())
    }

    pub(super) fn count_free_workers(&self) -> usize {
        self.capacity.max_worker_count().saturating_sub(self.attempts.count_working())
    }

    /// Returns `Break` if items that outrank `rank`, and are about to become ready, need all free workers.
    ///
    /// Giving that worker to `rank` could stall the longest chain for a whole build. So the wave waits for landings
    /// that need no check, which take milliseconds, and briefly after each job, since jobs that started together
    /// often end together.
    fn reserve_worker_for_higher_ranked_item(&mut self, rank: Rank) -> ControlFlow<()> {
        if self.cluster.as_ref().is_some_and(|cluster| cluster.is_granted(rank.to_index())) {
            return ControlFlow::Continue(());
        }
        let can_land_without_check = |&index: &ItemIndex| {
            self.can_land()
                && !matches!(self.attempts.get_stage(index), Some(AttemptStage::Verifying | AttemptStage::Batched(_)))
        };
        let landing: BTreeSet<ItemIndex> = self.attempts.queue().iter().take_while(can_land_without_check).collect();
        // `running.len()` is added because each of those items frees its own worker when it finishes.
        let needs_worker = |running: &[ItemIndex]| {
            let finishing = landing.iter().chain(running).copied().collect();
            self.scheduler.count_outranking_dependants(&finishing, rank) >= self.count_free_workers() + running.len()
        };
        if needs_worker(&[]) {
            return ControlFlow::Break(());
        }
        let running: Vec<ItemIndex> = self.jobs.iter().filter_map(|(_, job)| job.index).collect();
        let is_debouncing = self.context.now() < self.jobs.debounce_until();
        if is_debouncing && (running.chunks(1).any(needs_worker) || needs_worker(&running)) {
            self.context.set_timer(self.jobs.debounce_until());
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }
}
