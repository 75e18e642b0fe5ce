//! The attempts in progress, with their operations and their positions in the landing queue.

mod attempt;
mod landing_queue;
mod operations;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use self::{
    attempt::{Attempt, AttemptStage, Interruption},
    operations::Completion,
};
use self::{landing_queue::LandingQueue, operations::OperationTable};
use super::{
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{ItemKey, LandingCommit, Operation, OperationId};

/// Invariant: each queue entry and each cancellable operation belongs to an attempt, no item is queued twice, and
/// the batch is a prefix of the queue.
#[derive(Debug, Default)]
pub(super) struct AttemptTable {
    active: BTreeMap<ItemIndex, Attempt>,
    queue: LandingQueue,
    operations: OperationTable,
}

impl AttemptTable {
    pub fn queue(&self) -> &LandingQueue {
        &self.queue
    }

    pub fn get(&self, index: ItemIndex) -> Option<&Attempt> {
        self.active.get(&index)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ItemIndex, &Attempt)> {
        self.active.iter().map(|(&index, attempt)| (index, attempt))
    }

    pub fn iter_indices(&self) -> impl Iterator<Item = ItemIndex> {
        self.active.keys().copied()
    }

    pub fn contains(&self, index: ItemIndex) -> bool {
        self.active.contains_key(&index)
    }

    pub fn get_stage(&self, index: ItemIndex) -> Option<&AttemptStage> {
        self.get(index).map(Attempt::stage)
    }

    /// Whether there is no attempt, and no cancelled operation is still running.
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.operations.is_empty()
    }

    pub fn is_queued(&self, index: ItemIndex) -> bool {
        self.queue.contains(index)
    }

    /// Whether the item's attempt has reached a landing stage that cannot be interrupted.
    pub fn is_landing(&self, index: ItemIndex) -> bool {
        self.is_queued(index)
            || matches!(self.get_stage(index), Some(AttemptStage::Advancing | AttemptStage::Publishing))
    }

    /// The number of attempts that occupy a worker.
    pub fn count_working(&self) -> usize {
        self.active.len() - self.queue.len()
    }

    fn iter_working(&self) -> impl Iterator<Item = &Attempt> {
        self.iter().filter(|&(index, _)| !self.is_queued(index)).map(|(_, attempt)| attempt)
    }

    pub fn count_unreviewed(&self) -> usize {
        self.iter_working().filter(|attempt| !attempt.has_started_review()).count()
    }

    /// The expected remaining cost of the attempts that may still need an agent, if each item costs `item_cost`.
    pub fn sum_reserved_tokens(&self, item_cost: u64) -> u64 {
        self.iter_working().map(|attempt| item_cost.saturating_sub(attempt.spent_tokens())).fold(0, u64::saturating_add)
    }

    pub fn begin_attempt(&mut self, index: ItemIndex, spent_tokens: u64) {
        self.active.insert(index, Attempt::new(spent_tokens));
    }

    /// Applies `update` to the attempt of `index`, if it has one.
    pub fn update_attempt<T>(&mut self, index: ItemIndex, update: impl FnOnce(&mut Attempt) -> T) -> Option<T> {
        self.active.get_mut(&index).map(update)
    }

    pub fn set_stage(&mut self, index: ItemIndex, stage: AttemptStage) {
        self.update_attempt(index, |attempt| attempt.set_stage(stage));
    }

    /// Removes the attempt and its queue entry, and cancels its operations.
    pub fn remove_attempt(&mut self, index: ItemIndex, context: &mut EventContext) -> Option<Attempt> {
        let owned = self.operations.iter_cancellable().filter(|&(_, owner)| owner == index);
        for id in Vec::from_iter(owned.map(|(id, _)| id.clone())) {
            self.operations.cancel_operation(&id, context);
        }
        self.queue.remove(index);
        self.active.remove(&index)
    }

    /// Starts `operation` for the attempt of `index`, whose item has `key`, and moves it to the matching stage.
    pub fn start_operation(
        &mut self,
        index: ItemIndex,
        key: &ItemKey,
        operation: Operation,
        context: &mut EventContext,
    ) {
        let stage = match operation {
            Operation::MergeWithTip { .. } | Operation::SelectCandidate { .. } => AttemptStage::Composing,
            Operation::Check { .. } => AttemptStage::Verifying,
            Operation::AdvanceBranch { .. } => AttemptStage::Advancing,
            Operation::Publish { .. } => AttemptStage::Publishing,
        };
        self.set_stage(index, stage);
        self.operations.start_operation(index, key, operation, context);
    }

    #[must_use]
    pub fn complete_operation(&mut self, id: &OperationId) -> Completion {
        match self.operations.complete_operation(id) {
            Completion::Active(index, _) if !self.contains(index) => Completion::Unexpected,
            completion => completion,
        }
    }

    pub fn enqueue_attempt(&mut self, index: ItemIndex) {
        self.set_stage(index, AttemptStage::Queued);
        self.queue.push(index);
    }

    /// The entries at the front of the queue that are merged, each on top of the previous, and wait for a check.
    pub fn iter_batch(&self) -> impl Iterator<Item = (ItemIndex, &LandingCommit)> {
        self.queue.iter().map_while(|index| match self.get_stage(index)? {
            AttemptStage::Batched(commit) => Some((index, commit)),
            _ => None,
        })
    }

    /// Ends the batch before `index`, which is composed again once it is at the front of the queue.
    pub fn close_batch_before(&mut self, index: ItemIndex) {
        self.queue.limit_batch_size(self.iter_batch().count());
        self.set_stage(index, AttemptStage::Queued);
    }

    /// Returns the batch, and `top`, which was being checked or landed on top of it, to `Queued`.
    pub fn dissolve_batch(&mut self, top: ItemIndex) {
        let members: Vec<ItemIndex> = self.iter_batch().map(|(index, _)| index).chain([top]).collect();
        members.into_iter().for_each(|index| self.set_stage(index, AttemptStage::Queued));
    }

    /// Records that the first `entry_count` queue entries fail verify together. The next batch takes half of them.
    pub fn bisect_queue_front(&mut self, entry_count: usize) {
        self.queue.set_bisect_count(entry_count);
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let queued: BTreeSet<ItemIndex> = self.queue.iter().collect();
        ensure_invariant!(queued.len() == self.queue.len(), "an item is queued twice: {:?}", self.queue);
        for index in self.queue.iter().chain(self.operations.iter_cancellable().map(|(_, index)| index)) {
            ensure_invariant!(self.contains(index), "{index:?} has a queue entry or an operation, but no attempt");
        }
        let batch: BTreeSet<ItemIndex> = self.iter_batch().map(|(index, _)| index).collect();
        for (index, attempt) in self.iter() {
            let is_consistent = match attempt.stage() {
                AttemptStage::Batched(_) => batch.contains(&index),
                AttemptStage::Queued | AttemptStage::Advancing => queued.contains(&index),
                _ => true,
            };
            ensure_invariant!(is_consistent, "{index:?} is {:?} in {:?}", attempt.stage(), self.queue);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::{
        model::{CheckProbes, Effect},
        wave::test_support::{FIRST, SECOND, THIRD, build_commit, build_item, take_effects},
    };

    fn build_queue_of_three() -> AttemptTable {
        let mut attempts = AttemptTable::default();
        for index in [FIRST, SECOND, THIRD] {
            attempts.begin_attempt(index, 0);
            attempts.enqueue_attempt(index);
        }
        attempts
    }

    fn start_check(attempts: &mut AttemptTable, context: &mut EventContext) -> OperationId {
        let (item, commit, probes) = (build_item("A"), build_commit("a"), CheckProbes::default());
        let check = Operation::Check { item, attempt: 1, commit, is_alone: true, probes };
        attempts.operations.start_operation(FIRST, &"A".into(), check, context)
    }

    #[test]
    fn operations_of_one_item_are_cancelled_independently() {
        let (mut attempts, mut context) = (build_queue_of_three(), EventContext::default());
        let (first, second) = (start_check(&mut attempts, &mut context), start_check(&mut attempts, &mut context));
        attempts.operations.cancel_operation(&first, &mut context);
        assert_matches!(&take_effects(&mut context)[2..], [Effect::CancelOperation(id)] if *id == first);
        assert_matches!(attempts.complete_operation(&second), Completion::Active(FIRST, _));
        assert_matches!(attempts.complete_operation(&first), Completion::Cancelled);
        assert_matches!(attempts.complete_operation(&second), Completion::Unexpected);
    }

    #[test]
    fn result_for_removed_attempt_does_not_reach_next_attempt() {
        let (mut attempts, mut context) = (AttemptTable::default(), EventContext::default());
        attempts.begin_attempt(FIRST, 0);
        let id = start_check(&mut attempts, &mut context);
        attempts.remove_attempt(FIRST, &mut context);
        assert!(!attempts.is_idle());
        attempts.begin_attempt(FIRST, 0);
        assert_matches!(attempts.complete_operation(&id), Completion::Cancelled);
    }

    #[test]
    fn branch_update_is_never_cancelled() {
        let (mut attempts, mut context) = (build_queue_of_three(), EventContext::default());
        let advance = Operation::AdvanceBranch { commit: build_commit("a"), below: Vec::new() };
        attempts.start_operation(FIRST, &"A".into(), advance, &mut context);
        attempts.remove_attempt(FIRST, &mut context);
        let [Effect::StartOperation(id, _)] = &take_effects(&mut context)[..] else {
            panic!("expected only the start")
        };
        assert_matches!(attempts.complete_operation(id), Completion::Unexpected);
    }

    #[test]
    fn queued_attempt_reserves_no_tokens() {
        let mut attempts = AttemptTable::default();
        attempts.begin_attempt(FIRST, 30);
        attempts.begin_attempt(SECOND, 0);
        attempts.enqueue_attempt(SECOND);
        assert_eq!((attempts.count_working(), attempts.sum_reserved_tokens(100)), (1, 70));
    }

    #[test]
    fn bisection_ends_when_entry_leaves_queue() {
        let mut attempts = build_queue_of_three();
        attempts.bisect_queue_front(3);
        assert_eq!(attempts.queue().get_max_batch_size(), 2);
        attempts.remove_attempt(SECOND, &mut EventContext::default());
        assert_eq!((attempts.queue().bisect_count(), attempts.queue().len()), (0, 2));
    }

    #[test]
    fn batch_outside_queue_prefix_violates_invariant() {
        let mut attempts = build_queue_of_three();
        attempts.set_stage(SECOND, AttemptStage::Batched(build_commit("b")));
        assert!(attempts.check_invariants().is_err());
        attempts.set_stage(FIRST, AttemptStage::Batched(build_commit("a")));
        assert_eq!(attempts.check_invariants(), Ok(()));
    }
}
