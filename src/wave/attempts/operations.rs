//! The operations that have been started and have not reported their result.

use std::collections::BTreeMap;

use crate::{
    model::{Effect, ItemKey, Operation, OperationId},
    wave::{context::EventContext, item_index::ItemIndex},
};

#[derive(Debug)]
enum OperationState {
    Running(ItemIndex, Box<Operation>),
    Cancelled,
}

/// What the core must do with an operation's result.
#[derive(Debug)]
pub enum Completion {
    /// Apply it to the attempt of this item.
    Active(ItemIndex, Box<Operation>),
    Cancelled,
    /// The id was never issued, has completed before, or belongs to an attempt that has been removed.
    Unexpected,
}

/// An item can have any number of operations. Each stays here until its result arrives, even if it is cancelled.
#[derive(Debug, Default)]
pub(super) struct OperationTable {
    outstanding: BTreeMap<OperationId, OperationState>,
    last_sequence: u64,
}

impl OperationTable {
    pub fn is_empty(&self) -> bool {
        self.outstanding.is_empty()
    }

    /// The operations that are running and can be cancelled, each with its item.
    pub fn iter_cancellable(&self) -> impl Iterator<Item = (&OperationId, ItemIndex)> {
        self.outstanding.iter().filter_map(|(id, state)| match state {
            OperationState::Running(index, operation) if operation.is_cancellable() => Some((id, *index)),
            OperationState::Running(..) | OperationState::Cancelled => None,
        })
    }

    pub fn start_operation(
        &mut self,
        index: ItemIndex,
        key: &ItemKey,
        operation: Operation,
        context: &mut EventContext,
    ) -> OperationId {
        self.last_sequence += 1;
        let id = OperationId { item: key.clone(), sequence: self.last_sequence };
        self.outstanding.insert(id.clone(), OperationState::Running(index, Box::new(operation.clone())));
        context.emit_effect(Effect::StartOperation(id.clone(), operation));
        id
    }

    /// Does nothing unless `id` is running and cancellable.
    pub fn cancel_operation(&mut self, id: &OperationId, context: &mut EventContext) {
        if self.iter_cancellable().any(|(cancellable, _)| cancellable == id) {
            self.outstanding.insert(id.clone(), OperationState::Cancelled);
            context.emit_effect(Effect::CancelOperation(id.clone()));
        }
    }

    pub fn complete_operation(&mut self, id: &OperationId) -> Completion {
        match self.outstanding.remove(id) {
            Some(OperationState::Running(index, operation)) => Completion::Active(index, operation),
            Some(OperationState::Cancelled) => Completion::Cancelled,
            None => Completion::Unexpected,
        }
    }
}
