//! Begins an attempt, advances it after its build, and ends it: landed, failed, parked, held or requeued.

use std::{fmt::Display, sync::Arc};

use crate::{
    model::{Effect, Error, ErrorKind, Failure, Hold, JournalEntry, Landing, Operation, ParkReason},
    util::text::truncate_to_line,
    wave::{Wave, attempts::Interruption, config::MAX_ATTEMPTS, item_index::ItemIndex, items::Origin},
};

impl Wave {
    pub(super) fn persist_item(&mut self, index: ItemIndex) {
        self.context.save_record(&self.items[index].item().key, self.items[index].record());
        self.cluster.iter_mut().for_each(|cluster| cluster.mark_for_sync(index));
    }

    pub(super) fn record_item_notice(&mut self, index: ItemIndex, text: impl Display) {
        self.context.record_item_notice(self.items[index].id(), text);
    }

    pub(super) fn start_operation(&mut self, index: ItemIndex, operation: Operation) {
        self.attempts.start_operation(index, &self.items[index].item().key, operation, &mut self.context);
    }

    /// Creates the item's attempt, which occupies a worker, and reserves its paths.
    pub(super) fn begin_attempt(&mut self, index: ItemIndex) {
        self.scheduler.dequeue_and_reserve_paths(index);
        let entry = &mut self.items[index];
        entry.set_locally_owned(true);
        self.attempts.begin_attempt(index, if entry.is_built() { entry.record().tokens } else { 0 });
    }

    /// Starts the next stage for a completed build.
    pub(super) fn advance_attempt(&mut self, index: ItemIndex) {
        let (entry, config) = (&self.items[index], &self.config);
        let needs_no_check = entry.is_judge_approved() || !(config.requires_review() || config.has_verify_command);
        if self.is_interrupted(index) {
            self.apply_interruption(index);
        } else if !self.branch.is_base_accepted() || self.lifecycle.is_halted() {
            self.requeue_item(index);
        } else if config.uses_server() && entry.get_proposal().is_some() {
            self.request_review(index, self.build_submitted_commit(index));
        } else if !config.uses_pull_requests() && !entry.is_candidate() && needs_no_check {
            self.attempts.enqueue_attempt(index);
        } else {
            self.start_merge_with_tip(index, self.branch.tip().clone());
        }
    }

    /// Records `landing`. The tip must already contain the item's work, since its dependants start from the tip.
    pub(super) fn land_item(&mut self, index: ItemIndex, landing: Landing) {
        self.remove_attempt(index);
        self.scheduler.finish_item(index);
        self.items.push_landed(index);
        if self.items[index].is_base_merge() {
            return self.complete_base_merge(index);
        }
        self.findings.record_landing(index, self.jobs.last_job_id());
        let entry = &mut self.items[index];
        let landed_branch = entry.apply_landing(landing.clone());
        let (item, tokens) = (Arc::clone(entry.item()), entry.record().tokens);
        self.context.record_entry(JournalEntry::Landed {
            key: item.key.clone(),
            item: item.id.clone(),
            landing,
            tokens,
        });
        self.persist_item(index);
        self.context.emit_effect(Effect::ReleaseItem { item, landed_branch, park_reason: None });
    }

    /// Records a failure that occurs only after a merge with other landed items. Sets `needs_repair`, so that its next
    /// job is `Step::Repair`.
    pub(super) fn fail_for_repair(&mut self, index: ItemIndex, failure: Failure) {
        self.items[index].record_mut().needs_repair = true;
        self.items.record_conflicting_items(index);
        self.fail_attempt(index, failure);
    }

    /// Stores `failure` for the next attempt's prompt and requeues the item. Parks it at `MAX_ATTEMPTS`, and a
    /// candidate at its first failure.
    pub(super) fn fail_attempt(&mut self, index: ItemIndex, failure: Failure) {
        let (id, is_candidate) = (self.items[index].id().clone(), self.items[index].is_candidate());
        let record = self.items[index].record_mut();
        (record.completed_build, record.failure) = (None, Some(failure.clone()));
        if is_candidate {
            return self.park_item(index, ParkReason::from_candidate_failure(failure));
        }
        // A repair against `conflicting_items` has failed, so the mediator runs, at most once.
        record.advice.needs_mediation = record.advice.was_repaired
            && !record.conflicting_items.is_empty()
            && record.advice.mediator_summary.is_none();
        let attempt = record.attempts;
        self.context.record_entry(JournalEntry::Failed { item: id, attempt, failure: failure.clone() });
        if attempt >= MAX_ATTEMPTS {
            return self.park_or_escalate(index, ParkReason::from_exhausted_attempts(attempt, Some(&failure)));
        }
        self.persist_item(index);
        self.requeue_unless_interrupted(index);
    }

    pub(super) fn park_item(&mut self, index: ItemIndex, reason: ParkReason) {
        let entry = &mut self.items[index];
        match *entry.origin() {
            Origin::BaseMerge(_) => {
                // `gbfleet retry` cannot reopen a base merge, so `parked` is cleared. The stored `attempts` stops later
                // waves from starting more jobs for it.
                let record = entry.record_mut();
                (record.parked, record.completed_build) = (None, None);
                record.attempts = record.attempts.max(record.budget_stops);
                self.persist_item(index);
                self.abandon_base_merge(index, reason.as_str());
            }
            Origin::Candidate { number, .. } => {
                let summary = truncate_to_line(reason.as_str(), 200);
                entry.record_mut().parked = Some(reason);
                self.record_item_notice(index, format_args!("candidate {number} is eliminated: {summary}"));
                self.finish_candidate(index, None);
            }
            Origin::Backlog { .. } => {
                entry.record_mut().parked = Some(reason.clone());
                let (key, item, tokens) = (entry.item().key.clone(), entry.id().clone(), entry.record().tokens);
                self.context.record_entry(JournalEntry::Parked { key, item, reason: reason.to_string(), tokens });
                self.persist_item(index);
                self.release_item(index, Some(reason));
            }
        }
    }

    /// Ends the attempt without incrementing `attempts`. The item is not started until `hold` is cleared or the wave
    /// ends.
    pub(super) fn hold_item(&mut self, index: ItemIndex, hold: Hold) {
        let entry = &mut self.items[index];
        self.context.record_entry(JournalEntry::Held { item: entry.id().clone(), reason: hold.reason.clone() });
        // The server's listing decides again whether the item can start.
        if hold.kind.is_cleared_by_listing() {
            entry.set_locally_owned(false);
        }
        entry.set_hold(hold);
        if entry.is_candidate() { self.finish_candidate(index, None) } else { self.release_item(index, None) }
    }

    /// Holds the item without incrementing `attempts`. Any `error.kind` other than `Internal` also aborts the wave.
    pub(super) fn hold_for_error(&mut self, index: ItemIndex, error: &Error) {
        if error.kind != ErrorKind::Internal {
            self.abort_wave(error);
        }
        self.hold_item(index, Hold::from_error(error));
    }

    /// Ends the attempt. The item keeps its paths, and waits for a worker again.
    pub(super) fn requeue_item(&mut self, index: ItemIndex) {
        self.remove_attempt(index);
        self.scheduler.requeue_item(index, self.items[index].is_built());
    }

    pub(super) fn requeue_unless_interrupted(&mut self, index: ItemIndex) {
        if self.is_interrupted(index) { self.apply_interruption(index) } else { self.requeue_item(index) }
    }

    /// Ends the attempt, and releases the item's claim at its source.
    pub(super) fn release_item(&mut self, index: ItemIndex, park_reason: Option<ParkReason>) {
        self.remove_attempt(index);
        if !self.items[index].reserves_paths(&self.config) {
            self.scheduler.release_paths(index);
        }
        let item = Arc::clone(self.items[index].item());
        self.context.emit_effect(Effect::ReleaseItem { item, landed_branch: None, park_reason });
    }

    fn remove_attempt(&mut self, index: ItemIndex) {
        if self.attempts.remove_attempt(index, &mut self.context).is_some() {
            self.poller.mark_stale();
        }
    }

    /// The attempts of `index` and of its candidates.
    pub(super) fn list_owned_attempts(&self, index: ItemIndex) -> Vec<ItemIndex> {
        self.attempts.iter_indices().filter(|&other| self.items.get_owner_index(other) == index).collect()
    }

    /// Stops the jobs of `index` and of its candidates. `interruption` takes effect when each one's stage ends.
    pub(super) fn interrupt_attempts(&mut self, index: ItemIndex, interruption: Interruption) {
        let owned = self.list_owned_attempts(index);
        self.jobs.stop_jobs(|job| job.index.is_some_and(|index| owned.contains(&index)), false, &mut self.context);
        for index in owned {
            self.attempts.update_attempt(index, |attempt| attempt.set_interruption(interruption));
        }
    }

    pub(super) fn is_interrupted(&self, index: ItemIndex) -> bool {
        self.attempts.get(index).is_some_and(|attempt| attempt.interruption().is_some())
    }

    /// Ends the attempt as its pending interruption requires.
    pub(super) fn apply_interruption(&mut self, index: ItemIndex) {
        match self.attempts.get(index).and_then(|attempt| attempt.interruption()) {
            None => {}
            Some(Interruption::Stop) => self.hold_item(index, Hold::for_user_stop()),
            Some(Interruption::Restart) => {
                self.items[index].record_mut().discard_build();
                self.persist_item(index);
                self.requeue_item(index);
            }
        }
    }
}
