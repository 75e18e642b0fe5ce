//! Processes the landing queue. Items that wait together are batched, verified once, and land in one ref update.
//!
//! A batch that fails is bisected until one item fails alone. Only then is an attempt failed.

use crate::{
    model::{Effect, JournalEntry, LandingCommit, Operation, RefUpdate},
    util::text::format_truncated_list,
    wave::{Wave, attempts::AttemptStage, branch::BaseCheckState, item_index::ItemIndex},
};

impl Wave {
    pub(super) fn process_landing_queue(&mut self) {
        let (queue, batch_size) = (self.attempts.queue(), self.attempts.iter_batch().count());
        let next = queue.iter().nth(batch_size);
        // An operation is running for the entry after the batch.
        if next.is_some_and(|index| !matches!(self.attempts.get_stage(index), Some(AttemptStage::Queued))) {
            return;
        }
        let is_base_unchecked = self.branch.check_state() == BaseCheckState::Unchecked;
        if self.lifecycle.is_halted() || (is_base_unchecked && self.lifecycle.is_shutting_down()) {
            return Vec::from_iter(queue.iter()).into_iter().for_each(|index| self.requeue_item(index));
        } else if !self.branch.is_base_accepted() && !queue.is_empty() {
            return self.start_base_check();
        } else if !self.can_land() {
            return;
        }
        let top = self.attempts.iter_batch().last().map(|(index, commit)| (index, commit.clone()));
        match (next.filter(|_| batch_size < queue.get_max_batch_size()), top) {
            (Some(index), Some((_, top))) => self.start_merge_with_tip(index, top.landing.commit),
            (Some(index), None) => self.start_merge_with_tip(index, self.branch.tip().clone()),
            (None, Some((index, top))) => self.start_verify(index, top),
            (None, None) => {}
        }
    }

    pub(super) fn can_land(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.can_land())
    }

    /// Whether `index` was composed or checked on top of other items that have not landed.
    pub(super) fn is_behind_batch(&self, index: ItemIndex) -> bool {
        self.attempts.is_queued(index) && self.attempts.iter_batch().next().is_some()
    }

    pub(super) fn can_join_batch(&self, index: ItemIndex, commit: &LandingCommit) -> bool {
        let entry = &self.items[index];
        // Batching saves verify runs and, in a shared wave, pushes. With neither, it has no benefit.
        let is_worthwhile = self.config.has_verify_command || self.cluster.is_some();
        let can_land_at_once = !self.is_behind_batch(index) && self.is_verified_tree(index, commit);
        let needs_own_check = commit.landing.unchanged
            || self.has_sensitive_push(commit)
            || entry.has_passed_baseline()
            || entry.is_base_merge();
        self.attempts.is_queued(index) && is_worthwhile && !can_land_at_once && !needs_own_check
    }

    pub(super) fn add_to_batch(&mut self, index: ItemIndex, commit: LandingCommit) {
        self.items[index].update_build(|build| build.unchanged = None);
        self.attempts.set_stage(index, AttemptStage::Batched(commit));
    }

    /// `top` is the last item of the batch, whose check has failed.
    pub(super) fn bisect_failed_batch(&mut self, top: ItemIndex) {
        let members = self.attempts.iter_batch().map(|(index, _)| index).chain([top]);
        let ids = Vec::from_iter(members.map(|index| self.items[index].id()));
        let (batch_size, ids) = (ids.len(), format_truncated_list(&ids));
        self.context.record_notice(format!("verify failed for a batch of {batch_size} items ({ids}); bisecting it"));
        self.context.record_entry(JournalEntry::Requeued { item: self.items[top].id().clone() });
        self.attempts.dissolve_batch(top);
        self.attempts.bisect_queue_front(batch_size);
    }

    pub(super) fn start_advance(&mut self, index: ItemIndex, commit: LandingCommit) {
        let batch = self.attempts.iter_batch();
        let below = batch.map(|(member, commit)| (self.items[member].item().key.clone(), commit.clone())).collect();
        self.start_operation(index, Operation::AdvanceBranch { commit, below });
    }

    pub(super) fn handle_advanced(&mut self, top: ItemIndex, commit: LandingCommit, update: RefUpdate) {
        self.cluster.iter_mut().for_each(|cluster| cluster.consume_landing_lock());
        if let RefUpdate::Rejected(tip) = update {
            self.branch.follow_external_move(tip, true);
            return self.attempts.dissolve_batch(top);
        }
        let batch = self.attempts.iter_batch().map(|(index, commit)| (index, commit.landing.clone()));
        let landings: Vec<_> = batch.chain([(top, commit.landing)]).collect();
        let remaining_suspects = self.attempts.queue().bisect_count().saturating_sub(landings.len());
        for (index, landing) in landings {
            self.branch.advance_to_landing(landing.commit.clone());
            self.budget.record_item_cost(self.items[index].record().tokens);
            self.land_item(index, landing);
        }
        self.attempts.bisect_queue_front(remaining_suspects);
        if self.config.delivery.pushes && self.cluster.is_none() {
            self.context.emit_effect(Effect::PushWaveBranch);
        }
    }
}
