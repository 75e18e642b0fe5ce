//! Brings the scheduler up to date after entries have changed outside an attempt.

use std::sync::Arc;

use crate::{
    model::Item,
    wave::{
        Wave,
        item_index::ItemIndex,
        items::Origin,
        scheduler::{Scheduler, SchedulingStatus, StatusUpdate},
    },
};

impl Wave {
    /// Replaces the scheduler with one built from all entries, in time linear in their number.
    pub(super) fn rebuild_scheduler(&mut self) {
        let (mut items, mut positions, mut statuses) = (Vec::new(), Vec::new(), Vec::new());
        for (index, entry) in self.items.iter() {
            let (item, origin) = (entry.item(), entry.origin());
            // A removed item becomes a placeholder with an empty `id` and no `after`, since another item may now use
            // its id.
            items.push(match origin {
                Origin::Backlog { is_removed: true, .. } => {
                    Arc::new(Item { status: item.status, ..Item::new("".into(), item.key.clone(), String::new()) })
                }
                _ => Arc::clone(item),
            });
            positions.push(match origin {
                Origin::Backlog { position: Some(position), .. } => *position,
                _ => index.to_usize(),
            });
            statuses.push(entry.get_scheduling_status(&self.config));
        }
        self.scheduler = Scheduler::new(&items, &statuses, &positions, self.config.unordered);
        self.items.iter_indices().zip(statuses).for_each(|(index, status)| self.reserve_paths(index, status));
    }

    /// Updates the scheduler for the entries at `indices`. Calls `rebuild_scheduler` only on `NeedsRebuild`.
    pub(super) fn reschedule_items(&mut self, indices: impl IntoIterator<Item = ItemIndex>) {
        for index in indices {
            let status = self.items[index].get_scheduling_status(&self.config);
            match self.scheduler.update_status(index, status) {
                StatusUpdate::Applied => self.reserve_paths(index, status),
                StatusUpdate::NeedsRebuild => return self.rebuild_scheduler(),
            }
        }
    }

    /// Reserves the paths of an item that has an attempt, or for which `reserves_paths` is true.
    fn reserve_paths(&mut self, index: ItemIndex, status: SchedulingStatus) {
        let has_attempt = self.attempts.contains(index);
        if status.is_scheduled() && (has_attempt || self.items[index].reserves_paths(&self.config)) {
            self.scheduler.dequeue_and_reserve_paths(index);
            if !has_attempt && status.is_startable() {
                self.scheduler.requeue_item(index, status == SchedulingStatus::Built);
            }
        }
    }
}
