//! Applies external changes: a server's item listing, merges into the base, and the seats that a client adds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    model::{
        BacklogStatus, ErrorKind, Item, ItemBranch, ItemId, ItemKey, JournalEntry, Landing, ParkReason, PollResult,
        Result,
    },
    wave::{
        Wave,
        hold_rules::HoldExpiry,
        item_index::ItemIndex,
        items::{ItemEntry, Origin, SavedItem},
        lifecycle::ShutdownScope,
        polling::Recheck,
        scheduler::SchedulingStatus,
    },
};

impl Wave {
    /// Starts a poll if one is due and its result could make an item startable.
    pub(super) fn poll_if_due(&mut self) {
        if !self.config.uses_pull_requests()
            || self.poller.is_polling()
            || self.auto_merger.is_request_pending()
            || self.lifecycle.is_shutting_down()
            || (self.count_free_workers() == 0 && !self.poller.needs_refresh())
        {
            return;
        }
        let is_idle = self.attempts.is_idle() && self.jobs.is_empty();
        if self.poller.is_poll_due(is_idle, self.context.now()) && !self.branch.is_checking() {
            let proposed = self.items.iter_entries().filter(|entry| entry.is_proposed(&self.config));
            let proposed = proposed.filter_map(|entry| Some((Arc::clone(entry.item()), entry.branch()?.clone())));
            self.poller.start_poll(proposed.collect(), is_idle, &mut self.context);
        } else if !self.config.is_client_driven() {
            self.poller.schedule_poll(&self.config, &mut self.context);
        }
    }

    pub(super) fn handle_poll_result(&mut self, result: Result<PollResult>) {
        self.poller.finish_poll();
        match result {
            // The wave is halted, so only `poll.merged` is applied: the report must not list a merged item as
            // unfinished.
            Ok(poll) if self.lifecycle.is_halted() => self.land_merged_items(poll.merged),
            Ok(poll) => self.apply_poll_result(poll),
            Err(error) if matches!(error.kind, ErrorKind::Internal | ErrorKind::Unreachable) => {
                self.begin_shutdown_for_error(&error, ShutdownScope::NewJobs)
            }
            Err(error) => self.abort_wave(&error),
        }
    }

    fn apply_poll_result(&mut self, mut poll: PollResult) {
        let has_base_moved = poll.tip != *self.branch.tip();
        self.branch.follow_base(poll.tip);
        self.land_merged_items(poll.merged);
        for key in &poll.closed {
            self.items.find_index(key).into_iter().for_each(|index| self.park_closed_proposal(index));
        }
        let change_count = poll.items.map_or(0, |items| self.apply_server_listing(items, &mut poll.branches));
        self.poller.record_listing(change_count > 0, poll.has_active_peers);
        self.expire_transient_holds(has_base_moved);
        self.rebuild_scheduler();
    }

    fn land_merged_items(&mut self, merged: BTreeMap<ItemKey, Landing>) {
        for (key, landing) in merged {
            if let Some(index) = self.items.find_index(&key).filter(|&index| !self.attempts.contains(index)) {
                self.land_item(index, landing);
            }
        }
    }

    pub(super) fn park_closed_proposal(&mut self, index: ItemIndex) {
        self.items[index].record_mut().completed_build = None;
        self.park_item(index, ParkReason::for_closed_pull_request());
    }

    /// Returns the number of entries that changed. Locally owned entries are newer than any listing, and are kept.
    fn apply_server_listing(&mut self, items: Vec<Arc<Item>>, branches: &mut BTreeMap<ItemKey, ItemBranch>) -> usize {
        let (mut change_count, mut unlisted) = (0, BTreeSet::from_iter(self.items.iter_indices()));
        for item in items {
            let Some(index) = self.items.find_index(&item.key) else {
                let record = self.items.get_unmatched_mut(item.key.clone()).record.take();
                let saved = SavedItem { record, branch: branches.remove(&item.key), ..SavedItem::default() };
                self.items.add_entry(ItemEntry::new(item, Origin::BACKLOG, saved, &self.config));
                change_count += 1;
                continue;
            };
            unlisted.remove(&index);
            let entry = &mut self.items[index];
            if !entry.is_locally_owned() && **entry.item() != *item {
                let (listed, local) = (branches.remove(&item.key), entry.take_branch());
                let branch =
                    if self.poller.was_salvaged_since_poll(index) { local.or(listed) } else { listed.or(local) };
                entry.apply_server_listing(item, branch, &self.config);
                change_count += 1;
            }
        }
        for index in unlisted {
            let entry = &mut self.items[index];
            if !entry.is_locally_owned() && entry.item().status != BacklogStatus::Done {
                entry.mark_done();
                change_count += 1;
            }
        }
        change_count
    }

    /// Clears the holds whose `HoldExpiry` condition is met, so that the claim of their item is retried.
    pub(super) fn expire_transient_holds(&mut self, has_base_moved: bool) {
        let (is_due, config) = (self.poller.take_recheck(self.context.now()) == Recheck::Due, &self.config);
        let collect_ids = |filter: &dyn Fn(&ItemEntry) -> bool| -> BTreeSet<ItemId> {
            self.items.iter_entries().filter(|entry| filter(entry)).map(|entry| entry.id().clone()).collect()
        };
        let finished = collect_ids(&|entry| {
            entry.get_scheduling_status(config) == SchedulingStatus::Done || entry.is_proposed(config)
        });
        let held_or_parked_ids = collect_ids(&|entry| entry.wave_hold().is_some() || entry.record().parked.is_some());
        self.items.clear_holds(|hold| match hold.kind.get_expiry() {
            HoldExpiry::Never => false,
            HoldExpiry::OnRecheck => is_due,
            HoldExpiry::OnClientRecheck => is_due && config.is_client_driven(),
            HoldExpiry::OnBaseMove => is_due || has_base_moved,
            HoldExpiry::OnAllBlockersFinished => is_due || hold.held_by.iter().all(|id| finished.contains(id)),
            HoldExpiry::OnAnyBlockerEnded => {
                is_due || hold.held_by.iter().any(|id| finished.contains(id) || held_or_parked_ids.contains(id))
            }
        });
    }

    pub(super) fn handle_seat_added(&mut self, agent: String, item: Option<ItemId>, is_reviewer: bool) {
        if !is_reviewer {
            self.capacity.add_seat(item);
        }
        self.poller.record_new_seat(self.jobs.last_job_id(), self.context.now());
        self.context.record_entry(JournalEntry::SeatAdded { agent });
    }

    /// Records `JournalEntry::SeatsProcessed` once each seat that the client added has a job, or has no item to start.
    pub(super) fn acknowledge_seats(&mut self) {
        let is_starting = self.poller.needs_refresh() || self.branch.is_checking() || self.jobs.has_unlaunched_job();
        if self.poller.has_unacknowledged_seat() && !is_starting {
            self.poller.acknowledge_seats();
            self.context.record_entry(JournalEntry::SeatsProcessed);
        }
    }
}
