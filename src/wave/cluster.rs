//! This supervisor's claims and landing lock in a shared wave, and when it synchronises with the shared ledger.
//!
//! The ledger only orders claims. An item is claimed and then admitted again against all earlier claims, so
//! of two claims that conflict over paths or the budget, the later one is released. A claim is kept only while its item
//! has
//! an attempt, or while a user's command for it is being stored.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{
    BudgetUsage, ClaimRelease, ClaimState, ItemCommand, ItemKey, LandingLockState, SyncRequest, SyncResponse,
};

/// The ledger sends no notifications. These bound the polling interval while waiting for the landing lock or for work.
const MIN_LANDING_INTERVAL: SignedDuration = SignedDuration::from_millis(10);
const MIN_WORK_INTERVAL: SignedDuration = SignedDuration::from_millis(50);
const MAX_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

/// Only a claim for `Work` reserves tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClaimPurpose {
    Work,
    Command,
}

/// A user's command that waits for a claim of its item.
#[derive(Debug)]
pub(super) struct PendingCommand {
    pub(super) request_id: String,
    pub(super) index: ItemIndex,
    pub(super) command: ItemCommand,
}

/// The claims, releases and usage that the next synchronisation must send.
#[derive(Debug, Default)]
pub(super) struct SyncDemand {
    pub(super) usage: BudgetUsage,
    /// Items whose attempt waits for a claim.
    pub(super) claims: Vec<ItemIndex>,
    /// Claimed items that have no attempt.
    pub(super) releases: Vec<ItemIndex>,
    pub(super) needs_landing_lock: bool,
    pub(super) has_free_worker: bool,
}

/// A synchronisation to send. The caller adds the records of these items to `request`.
#[derive(Debug)]
pub(super) struct SyncPlan {
    pub(super) request: SyncRequest,
    pub(super) claims: Vec<ItemIndex>,
    pub(super) releases: Vec<ItemIndex>,
    /// Items with changed records, other than `releases`.
    pub(super) changed_items: BTreeSet<ItemIndex>,
}

/// The local changes that the next request reports.
#[derive(Debug, Default)]
struct SyncOutbox {
    changed_items: BTreeSet<ItemIndex>,
    /// Inherited claims for items that this backlog no longer has. Other supervisors would wait for them.
    orphaned_claims: Vec<ClaimRelease>,
}

#[derive(Debug, Default)]
struct SyncTimer {
    last_change_at: Timestamp,
    next_sync_at: Option<Timestamp>,
    /// The last response reported items as held only because their branches were still to be fetched.
    is_fetch_pending: bool,
}

/// Invariant: at most one request is outstanding, and `granted_items` is a subset of `claimed_items`.
#[derive(Debug, Default)]
pub(super) struct ClusterState {
    round: String,
    peer_count: usize,
    claimed_items: BTreeSet<ItemIndex>,
    /// The members of `claimed_items` that may start during the current event.
    granted_items: BTreeSet<ItemIndex>,
    /// Items released since the scheduler was last updated.
    released_items: BTreeSet<ItemIndex>,
    /// The claims of the outstanding request, if there is one.
    requested_claims: Option<BTreeMap<ItemIndex, ClaimPurpose>>,
    pending_commands: Vec<PendingCommand>,
    /// The last reported state of keys that this backlog does not have yet. The ledger reports each change once.
    unmatched_claims: BTreeMap<ItemKey, ClaimState>,
    /// This supervisor's usage as the ledger has it, if known.
    stored_usage: Option<BudgetUsage>,
    landing_lock: LandingLockState,
    /// The lock permits one update of the wave's branch.
    is_landing_lock_used: bool,
    /// The ledger connection or the lease is lost. No further request is sent, but finalization still pushes the work.
    is_disconnected: bool,
    outbox: SyncOutbox,
    timer: SyncTimer,
}

impl ClusterState {
    /// `claimed_items` and `orphaned_claims` are inherited from this clone's previous supervisor.
    pub fn new(round: String, claimed_items: BTreeSet<ItemIndex>, orphaned_claims: Vec<ClaimRelease>) -> Self {
        Self { round, claimed_items, outbox: SyncOutbox { orphaned_claims, ..Default::default() }, ..Self::default() }
    }

    pub fn round(&self) -> &String {
        &self.round
    }

    pub fn peer_count(&self) -> usize {
        self.peer_count
    }

    pub fn claimed_items(&self) -> &BTreeSet<ItemIndex> {
        &self.claimed_items
    }

    pub fn is_granted(&self, index: ItemIndex) -> bool {
        self.granted_items.contains(&index)
    }

    pub fn is_syncing(&self) -> bool {
        self.requested_claims.is_some()
    }

    pub fn is_disconnected(&self) -> bool {
        self.is_disconnected
    }

    pub fn can_land(&self) -> bool {
        self.landing_lock == LandingLockState::Held && !self.is_landing_lock_used
    }

    pub fn consume_grant(&mut self, index: ItemIndex) {
        self.granted_items.remove(&index);
    }

    pub fn consume_landing_lock(&mut self) {
        self.is_landing_lock_used = true;
    }

    pub fn mark_for_sync(&mut self, index: ItemIndex) {
        self.outbox.changed_items.insert(index);
    }

    pub fn defer_command(&mut self, command: PendingCommand) {
        self.pending_commands.push(command);
    }

    pub fn take_pending_commands(&mut self) -> Vec<PendingCommand> {
        std::mem::take(&mut self.pending_commands)
    }

    pub fn take_released_items(&mut self) -> BTreeSet<ItemIndex> {
        std::mem::take(&mut self.released_items)
    }

    pub fn store_unmatched_claim(&mut self, key: ItemKey, state: ClaimState) {
        self.unmatched_claims.insert(key, state);
    }

    pub fn take_unmatched_claims(&mut self) -> BTreeMap<ItemKey, ClaimState> {
        std::mem::take(&mut self.unmatched_claims)
    }

    /// Expires this event's grants. Then begins a request if one is due, and otherwise sets a timer for the next.
    pub fn plan_sync(&mut self, demand: SyncDemand, context: &mut EventContext) -> Option<SyncPlan> {
        use LandingLockState::{Held, Released, Requested, Waiting};
        self.granted_items.clear();
        if self.is_syncing() {
            return None;
        }
        let commands = self.pending_commands.iter().map(|command| (command.index, ClaimPurpose::Command));
        let claims =
            BTreeMap::from_iter(commands.chain(demand.claims.iter().map(|&index| (index, ClaimPurpose::Work))));
        let landing_lock = match self.landing_lock {
            _ if !demand.needs_landing_lock => Released,
            Held if !self.is_landing_lock_used => Held,
            Released | Held => Requested,
            Requested | Waiting => Waiting,
        };
        let usage = Some(demand.usage).filter(|&usage| self.stored_usage != Some(usage));
        // The ledger charges a departed supervisor its stored running usage, so a drop to zero must be sent.
        let has_become_idle = usage.is_some_and(|usage| usage.item_count + usage.job_count == 0);
        let has_changes = !(claims.is_empty() && demand.releases.is_empty())
            || !(self.outbox.changed_items.is_empty() && self.outbox.orphaned_claims.is_empty())
            || landing_lock != self.landing_lock
            || has_become_idle;
        if has_changes {
            self.timer.last_change_at = context.now();
        }
        let is_timer_due = self.timer.is_fetch_pending || self.timer.next_sync_at.is_some_and(|at| at <= context.now());
        if self.is_disconnected && demand.releases.is_empty() {
            return None;
        } else if !has_changes && !is_timer_due {
            self.schedule_sync(demand.has_free_worker, context);
            return None;
        }
        let SyncOutbox { mut changed_items, orphaned_claims } = std::mem::take(&mut self.outbox);
        for index in &demand.releases {
            self.claimed_items.remove(index);
            self.released_items.insert(*index);
            changed_items.remove(index);
        }
        self.landing_lock = if landing_lock == Requested { Waiting } else { landing_lock };
        (self.stored_usage, self.is_landing_lock_used) = (usage.or(self.stored_usage), false);
        self.timer.next_sync_at = None;
        Some(SyncPlan {
            request: SyncRequest { usage, landing_lock, releases: orphaned_claims, ..SyncRequest::default() },
            claims: self.requested_claims.insert(claims).keys().copied().collect(),
            releases: demand.releases,
            changed_items,
        })
    }

    fn schedule_sync(&mut self, has_free_worker: bool, context: &mut EventContext) {
        let min_interval = match self.landing_lock {
            LandingLockState::Waiting => MIN_LANDING_INTERVAL,
            _ if has_free_worker && self.peer_count > 0 => MIN_WORK_INTERVAL,
            _ => MAX_INTERVAL,
        };
        if self.timer.next_sync_at.is_none() {
            let interval =
                (context.now().duration_since(self.timer.last_change_at) / 4).clamp(min_interval, MAX_INTERVAL);
            context.set_timer(*self.timer.next_sync_at.insert(context.now() + interval));
        }
    }

    pub fn mark_disconnected(&mut self) {
        (self.is_disconnected, self.stored_usage) = (true, None);
    }

    /// Ends the outstanding request, and adds the requested items that `is_granted` accepts to `claimed_items`.
    pub fn finish_sync(&mut self, is_granted: impl Fn(ItemIndex) -> bool) {
        for (index, purpose) in self.requested_claims.take().into_iter().flatten().filter(|claim| is_granted(claim.0)) {
            self.claimed_items.insert(index);
            self.granted_items.extend((purpose == ClaimPurpose::Work).then_some(index));
        }
    }

    pub fn apply_response(&mut self, response: &SyncResponse, now: Timestamp) {
        (self.peer_count, self.timer.is_fetch_pending) = (response.peer_count, response.is_fetch_pending);
        if !response.claim_states.is_empty() {
            self.timer.last_change_at = now;
        }
        if response.has_landing_lock && self.landing_lock == LandingLockState::Waiting {
            self.landing_lock = LandingLockState::Held;
        }
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let Self { granted_items, claimed_items, timer, .. } = self;
        ensure_invariant!(
            granted_items.is_subset(claimed_items),
            "{granted_items:?} are granted, {claimed_items:?} claimed"
        );
        ensure_invariant!(!self.is_syncing() || timer.next_sync_at.is_none(), "a sync is scheduled during another");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wave::test_support::{FIRST, SECOND};

    fn plan_sync(cluster: &mut ClusterState, demand: SyncDemand) -> Option<SyncPlan> {
        cluster.plan_sync(demand, &mut EventContext::default())
    }

    #[test]
    fn only_one_request_is_outstanding() {
        let mut cluster = ClusterState::default();
        let mut claim_item = |index| plan_sync(&mut cluster, SyncDemand { claims: vec![index], ..Default::default() });
        assert!(claim_item(FIRST).is_some() && claim_item(SECOND).is_none());
    }

    #[test]
    fn grant_expires_with_its_step() {
        let mut cluster = ClusterState::default();
        plan_sync(&mut cluster, SyncDemand { claims: vec![FIRST, SECOND], ..Default::default() });
        cluster.finish_sync(|index| index == FIRST);
        assert!(cluster.is_granted(FIRST) && !cluster.is_granted(SECOND));
        let plan = plan_sync(&mut cluster, SyncDemand { releases: vec![FIRST], ..Default::default() }).unwrap();
        assert_eq!((plan.releases, cluster.claimed_items().len()), (vec![FIRST], 0));
        assert_eq!((cluster.is_granted(FIRST), cluster.check_invariants()), (false, Ok(())));
    }

    #[test]
    fn used_landing_lock_is_requested_again() {
        let mut cluster = ClusterState::default();
        for _ in 0..2 {
            let plan = plan_sync(&mut cluster, SyncDemand { needs_landing_lock: true, ..Default::default() }).unwrap();
            assert_eq!((plan.request.landing_lock, cluster.can_land()), (LandingLockState::Requested, false));
            cluster.finish_sync(|_| false);
            cluster.apply_response(&SyncResponse { has_landing_lock: true, ..Default::default() }, Timestamp::MIN);
            assert!(cluster.can_land());
            cluster.consume_landing_lock();
        }
    }
}
