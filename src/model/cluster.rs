//! The data that the supervisors of a shared wave exchange through its ledger.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Item, ItemBranch, ItemKey, ItemRecord, Landing, Sha};

/// One supervisor's part of the budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BudgetUsage {
    /// Used by jobs that have ended.
    pub spent_tokens: u64,
    /// Used so far by running jobs.
    pub running_tokens: u64,
    /// The estimated remaining cost of its items.
    pub reserved_tokens: u64,
    /// The items that may still need an agent.
    pub item_count: usize,
    pub job_count: usize,
}

impl BudgetUsage {
    pub fn sum_used_tokens(&self) -> u64 {
        self.spent_tokens.saturating_add(self.running_tokens)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self {
            spent_tokens: self.spent_tokens.saturating_add(other.spent_tokens),
            running_tokens: self.running_tokens.saturating_add(other.running_tokens),
            reserved_tokens: self.reserved_tokens.saturating_add(other.reserved_tokens),
            item_count: self.item_count + other.item_count,
            job_count: self.job_count + other.job_count,
        }
    }
}

/// A supervisor's state in the FIFO lock on the wave's branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LandingLockState {
    #[default]
    Released,
    /// Moves to the back of the queue, even if it held the lock.
    Requested,
    Waiting,
    Held,
}

/// A claim that its holder releases. `item_branch` is pushed first, and is `None` if the item has landed.
#[derive(Clone, Debug)]
pub struct ClaimRelease {
    pub item: Arc<Item>,
    pub record: ItemRecord,
    pub item_branch: Option<ItemBranch>,
}

/// A supervisor's changes, which the ledger stores atomically.
#[derive(Clone, Debug, Default)]
pub struct SyncRequest {
    /// Each is granted only if no peer has changed the item since the last `SyncResponse`.
    pub claims: BTreeSet<ItemKey>,
    pub records: BTreeMap<ItemKey, ItemRecord>,
    pub releases: Vec<ClaimRelease>,
    /// `None` if unchanged.
    pub usage: Option<BudgetUsage>,
    pub landing_lock: LandingLockState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// With the name of the holder's machine.
    Held(String),
    /// `machine` held it last. `item_branch` is what this clone has, which may lack the build in `record`.
    Free { machine: String, record: Box<ItemRecord>, item_branch: Option<ItemBranch> },
}

/// The reply to a `SyncRequest`: the peers' changes that were stored before it.
#[derive(Clone, Debug, Default)]
pub struct SyncResponse {
    pub granted: BTreeSet<ItemKey>,
    /// The claims that this clone's previous supervisor held when it died.
    pub inherited: BTreeSet<ItemKey>,
    pub claim_states: BTreeMap<ItemKey, ClaimState>,
    /// The head of the wave's branch, if it was fetched. It contains the landing of every free item that has landed.
    pub tip: Option<Sha>,
    /// `tip` is not a landing, so no supervisor has verified it.
    pub is_tip_unverified: bool,
    pub landings: BTreeMap<ItemKey, Landing>,
    /// The supervisors of one round share one budget.
    pub round: String,
    pub peer_usage: BudgetUsage,
    /// The number of other active supervisors.
    pub peer_count: usize,
    /// No peer may land until this supervisor releases the lock.
    pub has_landing_lock: bool,
    /// Some free items are reported as held, because their branches have not been fetched yet.
    pub is_fetch_pending: bool,
}

/// A supervisor of a shared wave, as stored in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberSummary {
    pub run: u64,
    pub name: String,
    pub state: MemberState,
    /// The tokens that count against the budget.
    pub tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    /// It may still be updating the wave's branch from the base.
    Opening,
    Running,
    Left,
    /// Its lease expired.
    Lost,
}

impl MemberState {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Opening | Self::Running)
    }
}
