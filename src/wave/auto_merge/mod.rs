//! The state of `--merge` on a forge: tracks each pull request, and merges one at a time.
//!
//! A head is merged only onto the commit that this wave verified it with. The first pull request that is ready takes
//! the merge lock, and keeps it while it is verified on a newer base, so that no other merge makes it stale again.

mod mergeability;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

pub(super) use self::mergeability::MergeAssessment;
use self::mergeability::{MergeContext, assess_pull_request};
use super::{
    config::{MergeTimeouts, WaveConfig},
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{Effect, ForgeCheck, Hold, ItemBranch, MergeStep, PullRequestStatus, Sha};

const MIN_INTERVAL: SignedDuration = SignedDuration::from_millis(500);
const MAX_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// The owner of a tracked pull request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MergeSubject {
    Item(ItemIndex),
    /// The wave's branch, or the branch that marks items done.
    Wave,
}

#[derive(Debug)]
enum TrackingState {
    PollAt(Timestamp),
    AwaitingLock,
    /// Its item is being verified again or repaired, or is no longer proposed.
    Suspended,
    Abandoned(Hold),
}

#[derive(Debug)]
pub(super) struct TrackedPullRequest {
    branch: ItemBranch,
    /// The commit of the base that the head has passed verify with.
    verified_base: Option<Sha>,
    state: TrackingState,
    interval: SignedDuration,
    timeout_at: Timestamp,
    /// The time by which the forge is assumed to have started all checks of the head.
    checks_start_by: Timestamp,
    /// An earlier head had checks, so an empty check list means that they have not started yet.
    had_checks: bool,
    failing_checks: Vec<String>,
    reverify_count: u32,
}

impl TrackedPullRequest {
    pub fn branch(&self) -> &ItemBranch {
        &self.branch
    }

    pub fn failing_checks(&self) -> &[String] {
        &self.failing_checks
    }

    pub fn reverify_count(&self) -> u32 {
        self.reverify_count
    }

    pub fn is_timed_out(&self, now: Timestamp) -> bool {
        now >= self.timeout_at
    }

    /// Returns `verified_base`, unless `base_tip` is known and differs from it.
    pub fn find_merge_base(&self, base_tip: Option<&Sha>) -> Option<Sha> {
        self.verified_base.clone().filter(|verified| base_tip.is_none_or(|tip| tip == verified))
    }

    pub fn assess_status(
        &self,
        status: &PullRequestStatus,
        base_tip: Option<&Sha>,
        config: &WaveConfig,
        now: Timestamp,
    ) -> MergeAssessment {
        let context = MergeContext {
            head: &self.branch.commit,
            base: &config.delivery.base,
            is_check_delay_over: now >= self.checks_start_by,
            is_overdue: self.is_timed_out(now),
            needs_checks: self.had_checks || !config.has_verify_command,
            is_stale: self.find_merge_base(base_tip).is_none(),
        };
        assess_pull_request(status, context)
    }
}

/// Invariant: at most one forge request is outstanding, and nothing is tracked without `--merge`.
#[derive(Debug, Default)]
pub(super) struct AutoMerger {
    /// `None` without `--merge`.
    timeouts: Option<MergeTimeouts>,
    tracked: BTreeMap<MergeSubject, TrackedPullRequest>,
    /// By pull request URL, as last reported.
    checks: BTreeMap<String, Vec<ForgeCheck>>,
    /// A request never overlaps another or a poll, so an older base is never reported after a newer one.
    pending_request: Option<MergeSubject>,
    lock_holder: Option<MergeSubject>,
    timer_at: Option<Timestamp>,
    has_resumed: bool,
    has_published_wave_branch: bool,
}

impl AutoMerger {
    pub fn new(timeouts: Option<MergeTimeouts>) -> Self {
        Self { timeouts, ..Self::default() }
    }

    pub fn is_enabled(&self) -> bool {
        self.timeouts.is_some()
    }

    pub fn is_request_pending(&self) -> bool {
        self.pending_request.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.is_request_pending() || self.find_next_poll().is_some()
    }

    /// Whether the pull requests of earlier waves have been looked up.
    pub fn has_resumed(&self) -> bool {
        self.has_resumed
    }

    pub fn has_published_wave_branch(&self) -> bool {
        self.has_published_wave_branch
    }

    pub fn get(&self, subject: MergeSubject) -> Option<&TrackedPullRequest> {
        self.tracked.get(&subject)
    }

    pub fn is_tracking(&self, index: ItemIndex) -> bool {
        self.tracked.contains_key(&MergeSubject::Item(index))
    }

    pub fn is_locked_by_other(&self, subject: MergeSubject) -> bool {
        self.lock_holder.is_some_and(|holder| holder != subject)
    }

    pub fn get_checks(&self, url: &str) -> Option<&[ForgeCheck]> {
        self.checks.get(url).map(Vec::as_slice)
    }

    /// Why the item's pull request was left unmerged.
    pub fn find_hold(&self, index: ItemIndex) -> Option<Hold> {
        let TrackingState::Abandoned(hold) = &self.get(MergeSubject::Item(index))?.state else { return None };
        Some(hold.clone())
    }

    pub fn find_next_poll(&self) -> Option<(Timestamp, MergeSubject)> {
        let get_poll = |(&subject, tracked): (&MergeSubject, &TrackedPullRequest)| match tracked.state {
            TrackingState::PollAt(time) => Some((time, subject)),
            _ => None,
        };
        self.tracked.iter().filter_map(get_poll).min()
    }

    pub fn mark_resumed(&mut self) {
        self.has_resumed = true;
    }

    /// Starts to track `branch`, or restarts with its new head. Does nothing without `--merge`.
    pub fn track_branch(
        &mut self,
        subject: MergeSubject,
        branch: ItemBranch,
        verified_base: Option<Sha>,
        now: Timestamp,
    ) {
        let Some(timeouts) = self.timeouts else { return };
        let previous = self.tracked.remove(&subject);
        let same_head = previous.as_ref().filter(|previous| previous.branch.commit == branch.commit);
        let tracked = TrackedPullRequest {
            checks_start_by: same_head.map_or(now + timeouts.check_start_delay, |previous| previous.checks_start_by),
            timeout_at: now + timeouts.timeout,
            had_checks: previous.as_ref().is_some_and(|previous| previous.had_checks),
            reverify_count: previous.map_or(0, |previous| previous.reverify_count),
            state: TrackingState::PollAt(now),
            interval: MIN_INTERVAL,
            failing_checks: Vec::new(),
            branch,
            verified_base,
        };
        self.tracked.insert(subject, tracked);
    }

    pub fn untrack_branch(&mut self, subject: MergeSubject) -> Option<ItemBranch> {
        self.tracked.remove(&subject).map(|tracked| tracked.branch)
    }

    pub fn send_request(&mut self, subject: MergeSubject, request: MergeStep, context: &mut EventContext) {
        self.pending_request = Some(subject);
        self.has_published_wave_branch |= matches!(request, MergeStep::PublishWaveBranch(_));
        context.emit_effect(Effect::Merge(request));
    }

    pub fn take_pending_request(&mut self) -> Option<MergeSubject> {
        self.pending_request.take()
    }

    pub fn set_timer(&mut self, time: Timestamp, context: &mut EventContext) {
        if self.timer_at.replace(time) != Some(time) {
            context.set_timer(time);
        }
    }

    fn update_tracked(&mut self, subject: MergeSubject, update: impl FnOnce(&mut TrackedPullRequest)) {
        self.tracked.entry(subject).and_modify(update);
    }

    pub fn record_status(&mut self, subject: MergeSubject, status: &PullRequestStatus) {
        self.checks.insert(status.pull_request.url.clone(), status.checks.clone());
        self.update_tracked(subject, |tracked| tracked.had_checks |= status.has_checks());
    }

    pub fn record_failing_checks(&mut self, subject: MergeSubject, checks: &[ForgeCheck]) {
        let names = checks.iter().map(|check| check.name.clone()).collect();
        self.update_tracked(subject, |tracked| tracked.failing_checks = names);
    }

    pub fn record_reverification(&mut self, subject: MergeSubject) {
        self.update_tracked(subject, |tracked| tracked.reverify_count += 1);
    }

    pub fn set_verified_base(&mut self, subject: MergeSubject, base: Option<Sha>) {
        self.update_tracked(subject, |tracked| tracked.verified_base = base);
    }

    /// Gives the forge time to start the checks that skip drafts.
    pub fn restart_check_delay(&mut self, subject: MergeSubject, now: Timestamp) {
        let deadline = now + self.timeouts.map_or_default(|timeouts| timeouts.check_start_delay);
        self.update_tracked(subject, |tracked| (tracked.checks_start_by, tracked.interval) = (deadline, MIN_INTERVAL));
    }

    /// Schedules the next status request, with backoff.
    pub fn schedule_poll(&mut self, subject: MergeSubject, now: Timestamp) {
        self.update_tracked(subject, |tracked| {
            let times = [now + tracked.interval, tracked.checks_start_by, tracked.timeout_at];
            tracked.state = TrackingState::PollAt(times.into_iter().filter(|&time| time > now).min().unwrap_or(now));
            tracked.interval = (tracked.interval * 3 / 2).min(MAX_INTERVAL);
        });
    }

    pub fn suspend_tracking(&mut self, subject: MergeSubject) {
        self.update_tracked(subject, |tracked| tracked.state = TrackingState::Suspended);
    }

    pub fn abandon_merge(&mut self, subject: MergeSubject, hold: Hold) {
        self.update_tracked(subject, |tracked| tracked.state = TrackingState::Abandoned(hold));
    }

    /// Takes the merge lock if it is free. If another subject holds it, `subject` waits for `pass_lock`.
    pub fn request_lock(&mut self, subject: MergeSubject) {
        if *self.lock_holder.get_or_insert(subject) != subject {
            self.update_tracked(subject, |tracked| tracked.state = TrackingState::AwaitingLock);
        }
    }

    /// Suspends the items that are no longer proposed, and gives a lock that its holder no longer needs to the first
    /// waiter. A suspended item keeps the lock while it `is_reverifying`.
    pub fn pass_lock(
        &mut self,
        is_proposed: impl Fn(ItemIndex) -> bool,
        is_reverifying: impl Fn(ItemIndex) -> bool,
        now: Timestamp,
    ) {
        for (&subject, tracked) in &mut self.tracked {
            if matches!(subject, MergeSubject::Item(index) if !is_proposed(index)) {
                tracked.state = TrackingState::Suspended;
            }
        }
        self.lock_holder.take_if(|holder| match (*holder, self.tracked.get(holder).map(|tracked| &tracked.state)) {
            (_, Some(TrackingState::PollAt(_))) => false,
            (MergeSubject::Item(index), Some(TrackingState::Suspended)) => !is_reverifying(index),
            _ => true,
        });
        let waiter = self.tracked.iter().find(|(_, tracked)| matches!(tracked.state, TrackingState::AwaitingLock));
        if let Some((&subject, tracked)) = waiter.filter(|_| self.lock_holder.is_none()) {
            self.lock_holder = Some(subject);
            self.track_branch(subject, tracked.branch.clone(), tracked.verified_base.clone(), now);
        }
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let is_unused = self.tracked.is_empty() && !self.is_request_pending();
        ensure_invariant!(self.is_enabled() || is_unused, "pull requests are tracked without --merge: {self:?}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{MergeSubject::Item, *};
    use crate::wave::test_support::{FIRST, SECOND, build_branch};

    const START: Timestamp = Timestamp::UNIX_EPOCH;

    /// `FIRST` holds the lock, and `SECOND` waits for it.
    fn build_contended_merger() -> AutoMerger {
        let (timeout, check_start_delay) = (SignedDuration::from_mins(10), SignedDuration::ZERO);
        let mut merger = AutoMerger::new(Some(MergeTimeouts { timeout, check_start_delay }));
        for index in [FIRST, SECOND] {
            merger.track_branch(Item(index), build_branch("a"), Some("base".into()), START);
            merger.request_lock(Item(index));
        }
        merger
    }

    #[test]
    fn lock_is_kept_during_reverification() {
        let mut merger = build_contended_merger();
        merger.pass_lock(|index| index == SECOND, |_| true, START);
        assert!(merger.is_locked_by_other(Item(SECOND)) && !merger.is_busy());
    }

    #[test]
    fn lock_passes_to_waiter_after_merge() {
        let mut merger = build_contended_merger();
        merger.untrack_branch(Item(FIRST));
        merger.pass_lock(|_| true, |_| false, START);
        assert_eq!(merger.find_next_poll(), Some((START, Item(SECOND))));
        assert!(merger.is_locked_by_other(Item(FIRST)));
    }

    #[test]
    fn head_merges_only_onto_verified_base() {
        let merger = build_contended_merger();
        let tracked = merger.get(Item(FIRST)).unwrap();
        assert_eq!(tracked.find_merge_base(Some(&"base".into())), Some("base".into()));
        assert_eq!(tracked.find_merge_base(Some(&"newer".into())), None);
    }

    #[test]
    fn nothing_is_tracked_without_merge_flag() {
        let mut merger = AutoMerger::new(None);
        merger.track_branch(Item(FIRST), build_branch("a"), None, START);
        assert_eq!((merger.is_tracking(FIRST), merger.check_invariants()), (false, Ok(())));
    }
}
