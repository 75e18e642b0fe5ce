//! An item's status in the scheduler, and the order in which ready items start.

use std::cmp::Reverse;

use crate::wave::item_index::ItemIndex;

/// The startable statuses are last, in order of increasing progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchedulingStatus {
    Done,
    /// Unfinished, and outside this wave's scope.
    Excluded,
    /// In scope, but it waits for the user or for another machine.
    Held,
    /// It has reserved its paths and needs no worker, usually because it is running.
    Started,
    Open,
    /// It has a branch from an earlier attempt.
    Resumable,
    /// It has a completed build.
    Built,
}

impl SchedulingStatus {
    /// Whether the item takes a worker once its prerequisites and paths allow.
    pub fn is_startable(self) -> bool {
        self >= Self::Open
    }

    /// Whether the item is unfinished and in this wave's scope.
    pub fn is_scheduled(self) -> bool {
        !matches!(self, Self::Done | Self::Excluded)
    }
}

/// The lowest rank starts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// `Built` ranks first, since it can land even when `--budget` or `--max-children` blocks new builds.
    pub(super) progress: Reverse<SchedulingStatus>,
    pub(super) priority: u32,
    /// The length of the longest chain of items that waits for this one.
    pub(super) chain_length: Reverse<usize>,
    pub(super) position: usize,
    pub(super) node: usize,
}

impl Rank {
    /// The rank of an open item of top priority that nothing waits for.
    pub(super) fn new(node: usize) -> Self {
        Self { progress: Reverse(SchedulingStatus::Open), priority: 0, chain_length: Reverse(1), position: node, node }
    }

    pub fn to_index(self) -> ItemIndex {
        ItemIndex::new(self.node)
    }

    pub fn has_progress(self) -> bool {
        self.progress.0 > SchedulingStatus::Open
    }
}
