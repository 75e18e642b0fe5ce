//! The operations that a member performs on the shared ledger, independent of the database.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    cluster::clock::Clock,
    model::{BudgetUsage, ItemKey, ItemRecord, LandingLockState, Result, Sha},
};

const RENEWALS_PER_LEASE: u32 = 6;

/// One member's connection to the shared ledger. Every operation is idempotent, and retries during an outage.
///
/// An expired lease is lost only when a peer revokes it, so a member that was suspended with no peers continues.
/// A lost lease and a long outage are both `ErrorKind::Unreachable`.
#[expect(async_fn_in_trait, reason = "the simulation's futures are not `Send`")]
pub trait ClusterStore {
    fn membership(&self) -> &Membership;
    /// Whether the wave has been told to stop.
    fn is_stopping(&self) -> bool;
    /// Fails if the lease was revoked. A peer that revokes it later receives the last `pushing_from`.
    async fn renew_lease(&self, pushing_from: Option<&Sha>) -> Result<()>;
    /// Stores `write` atomically, and reads the changes after `write.seen_version`.
    async fn sync_claims(&self, write: &SyncWrite) -> Result<SyncRead>;
    /// Revokes every peer's expired lease, after which that peer cannot write.
    async fn revoke_expired_leases(&self) -> Result<Vec<ExpiredMember>>;
    /// Frees the claims of `member`. Call it only when no push of `member` can still arrive.
    async fn remove_expired_member(&self, member: &ExpiredMember) -> Result<()>;
    /// Frees this member's claims, and returns whether it was the last member.
    async fn leave_wave(&self) -> Result<bool>;
}

/// The heartbeat. It runs until it is cancelled.
pub async fn renew_lease_periodically(store: &impl ClusterStore, clock: &impl Clock) {
    loop {
        clock.sleep_for(store.membership().config.lease / RENEWALS_PER_LEASE).await;
        // The next sync meets the same error, and reports it.
        if let Err(error) = store.renew_lease(None).await {
            tracing::debug!(%error, "lease renewal failed");
        }
    }
}

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub machine: String,
    /// Identifies the clone.
    pub checkout_id: String,
    /// `None` joins the round of a running member, or else starts a new one.
    pub round: Option<String>,
    pub lease: Duration,
}

#[derive(Clone, Debug)]
pub struct Membership {
    pub wave: String,
    pub run_id: i64,
    /// The members of one round share one budget.
    pub round: String,
    pub config: MemberConfig,
}

/// A member whose lease is revoked and whose claims are not yet free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpiredMember {
    pub run_id: i64,
    pub machine: String,
    /// Its push of the wave's branch from this commit may still arrive.
    pub pushing_from: Option<Sha>,
}

/// A `SyncRequest` whose released work has been pushed.
#[derive(Debug, Default)]
pub struct SyncWrite {
    /// The newest version that the writer has read.
    pub seen_version: i64,
    pub claims: BTreeSet<ItemKey>,
    pub records: BTreeMap<ItemKey, ItemRecord>,
    /// Each also has an entry in `records`.
    pub releases: BTreeSet<ItemKey>,
    /// `None` if unchanged.
    pub usage: Option<BudgetUsage>,
    /// `None` if unchanged. `Requested` takes a new ticket, and any other state drops the ticket.
    pub landing_lock: Option<LandingLockState>,
}

impl SyncWrite {
    /// Whether it takes a new version of the wave, and so is serialized with the peers' writes.
    pub fn needs_version(&self) -> bool {
        self.landing_lock.is_some() || !(self.claims.is_empty() && self.records.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRow {
    pub is_held: bool,
    /// The machine of the current or last holder.
    pub machine: String,
    pub record: ItemRecord,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SyncRead {
    pub seen_version: i64,
    pub granted: BTreeSet<ItemKey>,
    /// The claims of this clone's previous supervisor.
    pub inherited: BTreeSet<ItemKey>,
    /// The rows that peers changed, and those of rejected claims.
    pub rows: BTreeMap<ItemKey, ClaimRow>,
    /// Summed over the other members of this round, including those that have left.
    pub peer_usage: BudgetUsage,
    pub peer_count: usize,
    /// This member is first in the queue for the landing lock.
    pub has_lowest_ticket: bool,
    pub has_expired_peer: bool,
}
