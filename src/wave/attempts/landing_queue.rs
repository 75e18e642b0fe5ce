//! The order in which items land, and the bisection of a batch that failed verify.

use std::collections::VecDeque;

use crate::wave::item_index::ItemIndex;

/// Bisecting a failed batch of this size takes at most six checks.
const MAX_BATCH_SIZE: usize = 32;

#[derive(Debug, Default)]
pub struct LandingQueue {
    entries: VecDeque<ItemIndex>,
    /// The number of entries at the front that are known to fail verify together.
    bisect_count: usize,
    /// Set if the next batch must be smaller than `MAX_BATCH_SIZE`.
    batch_size_limit: Option<usize>,
}

impl LandingQueue {
    pub fn iter(&self) -> impl Iterator<Item = ItemIndex> {
        self.entries.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn contains(&self, index: ItemIndex) -> bool {
        self.entries.contains(&index)
    }

    pub fn bisect_count(&self) -> usize {
        self.bisect_count
    }

    pub fn get_max_batch_size(&self) -> usize {
        self.batch_size_limit.unwrap_or(MAX_BATCH_SIZE)
    }

    pub(super) fn push(&mut self, index: ItemIndex) {
        self.entries.push_back(index);
    }

    /// Also ends the bisection, since `index` may be the failing entry.
    pub(super) fn remove(&mut self, index: ItemIndex) {
        if let Some(position) = self.entries.iter().position(|&entry| entry == index) {
            self.entries.remove(position);
            self.set_bisect_count(0);
        }
    }

    pub(super) fn limit_batch_size(&mut self, batch_size: usize) {
        self.batch_size_limit = Some(batch_size);
    }

    pub(super) fn set_bisect_count(&mut self, bisect_count: usize) {
        self.bisect_count = bisect_count;
        self.batch_size_limit = (bisect_count > 0).then(|| bisect_count.div_ceil(2));
    }
}
