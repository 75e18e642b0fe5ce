//! Schedules polls of a server's item listing and of merges into the base, neither of which sends notifications.

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{
    config::WaveConfig,
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{Effect, Item, ItemBranch, JobId};

/// A server is polled at `MIN_INTERVAL` after a change, backing off to `MAX_INTERVAL` while nothing changes.
const MIN_INTERVAL: SignedDuration = SignedDuration::from_secs(4);
const MAX_INTERVAL: SignedDuration = SignedDuration::from_secs(30);
/// The interval for fetching the base, and for retrying an item whose claim was refused.
const RECHECK_INTERVAL: SignedDuration = SignedDuration::from_secs(60);

/// Whether the listing is known to be too old to start items from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Refresh {
    #[default]
    NotNeeded,
    Required,
    /// The outstanding poll began after the refresh became required.
    InProgress,
}

/// Whether `RECHECK_INTERVAL` has elapsed, so that transient holds are cleared and their claims retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recheck {
    Due,
    NotDue,
}

/// Invariant: at most one poll is outstanding, and no timer is pending beside it.
#[derive(Debug, Default)]
pub(super) struct SourcePoller {
    is_polling: bool,
    refresh: Refresh,
    /// An attempt has ended since the last poll began, so the wave must poll again before it ends.
    is_stale: bool,
    /// Items salvaged since the last poll began, for which that poll may report an older commit.
    salvaged_items: BTreeSet<ItemIndex>,
    /// Other clients hold leases on the server, so more items may arrive for review.
    has_active_peers: bool,
    /// The last job that started before the client added its newest seat.
    last_job_before_seat: JobId,
    /// The client waits for `JournalEntry::SeatsProcessed`.
    has_unacknowledged_seat: bool,
    next_poll_at: Option<Timestamp>,
    interval: SignedDuration,
    fetched_at: Option<Timestamp>,
    rechecked_at: Option<Timestamp>,
}

impl SourcePoller {
    pub fn new(has_active_peers: bool, needs_refresh: bool) -> Self {
        let refresh = if needs_refresh { Refresh::Required } else { Refresh::NotNeeded };
        Self { has_active_peers, refresh, ..Self::default() }
    }

    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    pub fn has_active_peers(&self) -> bool {
        self.has_active_peers
    }

    pub fn has_unacknowledged_seat(&self) -> bool {
        self.has_unacknowledged_seat
    }

    /// Whether no item may start before a new poll has completed.
    pub fn needs_refresh(&self) -> bool {
        self.refresh != Refresh::NotNeeded
    }

    pub fn was_salvaged_since_poll(&self, index: ItemIndex) -> bool {
        self.salvaged_items.contains(&index)
    }

    pub fn was_seat_added_since(&self, job: JobId) -> bool {
        job <= self.last_job_before_seat
    }

    /// `is_idle`: the wave has no attempt and no job.
    pub fn is_poll_due(&self, is_idle: bool, now: Timestamp) -> bool {
        self.needs_refresh() || self.next_poll_at.is_some_and(|time| time <= now) || (is_idle && self.is_stale)
    }

    pub fn skip_refresh(&mut self) {
        self.refresh = Refresh::NotNeeded;
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn mark_salvaged(&mut self, index: ItemIndex) {
        self.salvaged_items.insert(index);
    }

    /// Requires a refresh and a recheck, since the client that added the seat has read a newer listing.
    pub fn record_new_seat(&mut self, last_job_id: JobId, now: Timestamp) {
        (self.refresh, self.has_unacknowledged_seat) = (Refresh::Required, true);
        (self.rechecked_at, self.last_job_before_seat) = (Some(now - RECHECK_INTERVAL), last_job_id);
    }

    pub fn acknowledge_seats(&mut self) {
        self.has_unacknowledged_seat = false;
    }

    /// Sets a timer for the next poll, unless one is pending.
    pub fn schedule_poll(&mut self, config: &WaveConfig, context: &mut EventContext) {
        if self.next_poll_at.is_none() {
            let interval = if config.uses_server() { self.interval.max(MIN_INTERVAL) } else { RECHECK_INTERVAL };
            context.set_timer(*self.next_poll_at.insert(context.now() + interval));
        }
    }

    /// Emits a poll for the `proposed` items. It also fetches the base if the wave `is_idle`, or a fetch is due.
    pub fn start_poll(&mut self, proposed: Vec<(Arc<Item>, ItemBranch)>, is_idle: bool, context: &mut EventContext) {
        (self.is_polling, self.is_stale, self.next_poll_at) = (true, false, None);
        self.salvaged_items.clear();
        let now = context.now();
        let fetch = is_idle || now >= *self.fetched_at.get_or_insert(now) + RECHECK_INTERVAL;
        if fetch {
            self.fetched_at = Some(now);
        }
        if self.needs_refresh() {
            self.refresh = Refresh::InProgress;
        }
        context.emit_effect(Effect::Poll { proposed, fetch });
    }

    pub fn finish_poll(&mut self) {
        self.is_polling = false;
        if self.refresh == Refresh::InProgress {
            self.refresh = Refresh::NotNeeded;
        }
    }

    /// Records what a successful poll found. The interval grows unless the listing `has_changed`.
    pub fn record_listing(&mut self, has_changed: bool, has_active_peers: bool) {
        self.has_active_peers = has_active_peers;
        let backoff = (self.interval.max(MIN_INTERVAL) * 3 / 2).min(MAX_INTERVAL);
        self.interval = if has_changed { MIN_INTERVAL } else { backoff };
    }

    /// Returns `Recheck::Due` at most once per `RECHECK_INTERVAL`.
    pub fn take_recheck(&mut self, now: Timestamp) -> Recheck {
        if now < *self.rechecked_at.get_or_insert(now) + RECHECK_INTERVAL {
            return Recheck::NotDue;
        }
        self.rechecked_at = Some(now);
        Recheck::Due
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let is_consistent =
            if self.is_polling { self.next_poll_at.is_none() } else { self.refresh != Refresh::InProgress };
        ensure_invariant!(is_consistent, "the poll state is inconsistent: {self:?}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::wave::{
        config::ItemSourceKind,
        test_support::{build_config, take_effects},
    };

    #[test]
    fn poll_that_began_before_seat_does_not_satisfy_refresh() {
        let (mut poller, mut context) = (SourcePoller::new(false, true), EventContext::default());
        poller.start_poll(Vec::new(), true, &mut context);
        poller.record_new_seat(JobId(1), context.now());
        poller.finish_poll();
        assert!(poller.needs_refresh());
        poller.start_poll(Vec::new(), true, &mut context);
        poller.finish_poll();
        assert_eq!((poller.needs_refresh(), poller.check_invariants()), (false, Ok(())));
    }

    #[test]
    fn unchanged_listing_backs_off_to_max_interval() {
        let config =
            WaveConfig { source: ItemSourceKind::Server { seats: None, is_review_only: false }, ..build_config() };
        let (mut poller, mut context) = (SourcePoller::default(), EventContext::default());
        (0..10).for_each(|_| poller.record_listing(false, false));
        poller.schedule_poll(&config, &mut context);
        poller.schedule_poll(&config, &mut context);
        assert_matches!(take_effects(&mut context)[..], [Effect::WakeAt(time)] if time == context.now() + MAX_INTERVAL);
    }

    #[test]
    fn recheck_is_due_once_per_interval() {
        let (mut poller, start) = (SourcePoller::default(), Timestamp::UNIX_EPOCH);
        let rechecks = [start, start + RECHECK_INTERVAL, start + RECHECK_INTERVAL].map(|now| poller.take_recheck(now));
        assert_eq!(rechecks, [Recheck::NotDue, Recheck::Due, Recheck::NotDue]);
    }
}
