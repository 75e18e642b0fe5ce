//! The limits on starting work other than tokens: `--max-workers`, `--max-children` and seats.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    config::{ItemSourceKind, SeatAllocation, WaveConfig},
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::ItemId;

/// Invariant: `--max-children N` admits at most N items and 2N jobs, and each item in `assigned_seats` is in `seats.bound`.
#[derive(Debug)]
pub(super) struct Capacity {
    worker_count: usize,
    max_children: Option<usize>,
    /// Items for which a builder was started.
    started_items: BTreeSet<ItemIndex>,
    spawned_job_count: usize,
    /// `None` if items need no pre-minted seat.
    seats: Option<SeatAllocation>,
    /// Items that took an unbound seat.
    assigned_seats: BTreeMap<ItemIndex, ItemId>,
}

impl Capacity {
    pub fn new(config: &WaveConfig) -> Self {
        Self {
            worker_count: config.limits.max_worker_count,
            max_children: config.limits.max_children,
            started_items: BTreeSet::new(),
            spawned_job_count: 0,
            seats: match &config.source {
                ItemSourceKind::Server { seats, .. } => seats.clone(),
                ItemSourceKind::Backlog | ItemSourceKind::Plan => None,
            },
            assigned_seats: BTreeMap::new(),
        }
    }

    pub fn max_worker_count(&self) -> usize {
        self.worker_count
    }

    pub fn spawned_job_count(&self) -> usize {
        self.spawned_job_count
    }

    pub fn count_started_items(&self) -> usize {
        self.started_items.len()
    }

    pub fn has_started_item(&self, index: ItemIndex) -> bool {
        self.started_items.contains(&index)
    }

    /// The reason for a `MaxChildren` hold, with the started counts and their limits.
    pub fn describe_max_children(&self) -> String {
        let (item_count, job_count) = (self.started_items.len(), self.spawned_job_count);
        let (max_item_count, max_job_count) = (self.max_children.unwrap_or(0), self.get_max_job_count().unwrap_or(0));
        let is_below_limits = item_count < max_item_count && job_count < max_job_count;
        let suffix = if is_below_limits { "; the remaining jobs are reserved for reviews" } else { "" };
        format!(
            "--max-children {max_item_count} reached: {item_count} of {max_item_count} items and \
             {job_count} of {max_job_count} jobs started{suffix}"
        )
    }

    pub fn set_worker_count(&mut self, worker_count: usize) {
        self.worker_count = worker_count;
    }

    pub fn get_max_job_count(&self) -> Option<usize> {
        self.max_children.map(|max_children| max_children.saturating_mul(2))
    }

    pub fn is_job_limit_reached(&self) -> bool {
        self.get_max_job_count().is_some_and(|max_job_count| self.spawned_job_count >= max_job_count)
    }

    /// Whether `--max-children` allows a job for item `index`, and `reserved_review_count` reviews after it.
    pub fn can_start_item_job(&self, index: ItemIndex, reserved_review_count: usize) -> bool {
        let is_below_item_limit = self.max_children.is_none_or(|max_children| self.started_items.len() < max_children);
        (is_below_item_limit || self.started_items.contains(&index))
            && self.get_max_job_count().is_none_or(|limit| self.spawned_job_count + reserved_review_count < limit)
    }

    pub fn charge_item(&mut self, index: ItemIndex) {
        self.started_items.insert(index);
    }

    /// Reverts `charge_item` and `assign_seat` for an item that could not be claimed.
    pub fn refund_item(&mut self, index: ItemIndex) {
        self.started_items.remove(&index);
        if let (Some(seats), Some(item)) = (&mut self.seats, self.assigned_seats.remove(&index)) {
            seats.bound.remove(&item);
            seats.unbound_count += 1;
        }
    }

    pub fn charge_job(&mut self) {
        self.spawned_job_count += 1;
    }

    /// Reverts `charge_job` for a job that started no agent.
    pub fn refund_job(&mut self) {
        self.spawned_job_count -= 1;
    }

    pub fn has_fixed_seats(&self) -> bool {
        self.seats.is_some()
    }

    pub fn has_seat(&self, item: &ItemId) -> bool {
        self.seats.as_ref().is_none_or(|seats| seats.unbound_count > 0 || seats.bound.contains(item))
    }

    /// Adds a builder's seat that is bound to `item`, or else unbound.
    pub fn add_seat(&mut self, item: Option<ItemId>) {
        match (&mut self.seats, item) {
            (Some(seats), Some(item)) => _ = seats.bound.insert(item),
            (Some(seats), None) => seats.unbound_count += 1,
            (None, _) => {}
        }
    }

    /// Binds an unbound seat to `item` for all its attempts, unless it has one. Requires `has_seat`.
    pub fn assign_seat(&mut self, index: ItemIndex, item: &ItemId) {
        if let Some(seats) = &mut self.seats
            && seats.bound.insert(item.clone())
        {
            seats.unbound_count -= 1;
            self.assigned_seats.insert(index, item.clone());
        }
    }

    /// Drops the seat of an item whose job the user cancelled. It is not reused.
    pub fn discard_seat(&mut self, index: ItemIndex, item: &ItemId) {
        self.seats.iter_mut().for_each(|seats| _ = seats.bound.remove(item));
        self.assigned_seats.remove(&index);
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        if let Some(max_children) = self.max_children {
            let (item_count, job_count) = (self.started_items.len(), self.spawned_job_count);
            ensure_invariant!(
                item_count <= max_children && job_count <= max_children.saturating_mul(2),
                "{item_count} items and {job_count} jobs were started under --max-children {max_children}"
            );
        }
        for item in self.assigned_seats.values() {
            let is_bound = self.seats.as_ref().is_some_and(|seats| seats.bound.contains(item));
            ensure_invariant!(is_bound, "item {item} is in `assigned_seats` but not in `seats.bound`");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wave::test_support::{FIRST, SECOND, build_config};

    fn build_capacity_with_one_seat() -> Capacity {
        let seats = Some(SeatAllocation { bound: BTreeSet::new(), unbound_count: 1 });
        Capacity::new(&WaveConfig { source: ItemSourceKind::Server { seats, is_review_only: false }, ..build_config() })
    }

    #[test]
    fn max_children_limits_items_separately_from_jobs() {
        let mut capacity = Capacity { max_children: Some(1), ..Capacity::new(&build_config()) };
        assert!(capacity.can_start_item_job(FIRST, 1));
        capacity.charge_item(FIRST);
        capacity.charge_job();
        assert!(!capacity.can_start_item_job(SECOND, 0));
        assert!(capacity.can_start_item_job(FIRST, 0) && !capacity.can_start_item_job(FIRST, 1));
        capacity.charge_item(SECOND);
        assert!(capacity.check_invariants().is_err());
    }

    #[test]
    fn max_children_reason_has_counts_and_limits() {
        let mut capacity = Capacity { max_children: Some(2), ..Capacity::new(&build_config()) };
        capacity.charge_item(FIRST);
        (0..3).for_each(|_| capacity.charge_job());
        assert_eq!(
            capacity.describe_max_children(),
            "--max-children 2 reached: 1 of 2 items and 3 of 4 jobs started; \
             the remaining jobs are reserved for reviews"
        );
        capacity.charge_item(SECOND);
        assert_eq!(capacity.describe_max_children(), "--max-children 2 reached: 2 of 2 items and 3 of 4 jobs started");
    }

    #[test]
    fn refunded_seat_is_available_to_another_item() {
        let mut capacity = build_capacity_with_one_seat();
        capacity.assign_seat(FIRST, &"A".into());
        assert!(capacity.has_seat(&"A".into()) && !capacity.has_seat(&"B".into()));
        capacity.refund_item(FIRST);
        assert!(capacity.has_seat(&"B".into()));
    }

    #[test]
    fn discarded_seat_is_not_reused() {
        let mut capacity = build_capacity_with_one_seat();
        capacity.assign_seat(FIRST, &"A".into());
        capacity.discard_seat(FIRST, &"A".into());
        assert!(!capacity.has_seat(&"A".into()));
    }
}
