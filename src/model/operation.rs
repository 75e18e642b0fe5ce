//! Operations: the git work and checks that the core starts for one item. Agent jobs have `JobId`s instead.

use std::sync::Arc;

use super::{
    CheckProbes, CheckReport, Item, ItemBranch, ItemKey, Landing, Proposal, ProviderSelection, Result, Sha, Verdict,
};

/// Identifies one started [`Operation`] within a wave.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OperationId {
    pub item: ItemKey,
    pub sequence: u64,
}

/// Each started operation produces exactly one [`OperationResult`] of the matching variant, even if it is cancelled.
#[derive(Clone, Debug)]
pub enum Operation {
    /// Merges `branch` onto `tip`, as the commit that would land.
    MergeWithTip {
        item: Arc<Item>,
        branch: Option<ItemBranch>,
        tip: Sha,
        verdict: Verdict,
        /// The user has approved the sensitive changes on `branch`.
        is_user_approved: bool,
        /// Set if the commit must be a merge of this commit of the base.
        base: Option<Sha>,
    },
    /// Copies the chosen candidate's `branch` to the branch of `item`.
    SelectCandidate { item: Arc<Item>, branch: ItemBranch },
    Check {
        item: Arc<Item>,
        attempt: u32,
        commit: LandingCommit,
        /// `commit` contains no other unlanded item, so a failure is attributable to `item`.
        is_alone: bool,
        probes: CheckProbes,
    },
    /// Moves the wave's branch to `commit`. `below` are the unlanded ancestors that land with it, oldest first.
    AdvanceBranch { commit: LandingCommit, below: Vec<(ItemKey, LandingCommit)> },
    /// Pushes `commit` to the item's branch, opens its pull request and reports it to the item source.
    Publish {
        item: Arc<Item>,
        branch: Option<ItemBranch>,
        commit: LandingCommit,
        keeps_history: bool,
        author: ProviderSelection,
    },
}

impl Operation {
    /// Whether the operation moves no branch, so that its result may be discarded.
    pub fn is_cancellable(&self) -> bool {
        matches!(self, Self::MergeWithTip { .. } | Self::Check { .. })
    }
}

#[derive(Clone, Debug)]
pub enum OperationResult {
    MergedWithTip(Result<MergeResult>),
    CandidateSelected(Result<Option<ItemBranch>>),
    Checked(Result<CheckReport>),
    BranchAdvanced(Result<RefUpdate>),
    Published(Result<PublishedBranch>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RefUpdate {
    Applied,
    /// The wave's branch was moved concurrently, to this commit.
    Rejected(Sha),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedBranch {
    /// The branch as it was pushed.
    pub branch: Option<ItemBranch>,
    pub proposal: Proposal,
}

/// An item's work merged onto the wave's tip, as the commit that would land.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LandingCommit {
    pub parent: Sha,
    pub tree: Sha,
    pub landing: Landing,
    /// The changes that the user must approve before the commit is pushed.
    pub sensitive_changes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MergeResult {
    /// Its `landing.unchanged` is set if the work changes nothing but the backlog.
    Clean(LandingCommit),
    /// These paths conflict with the tip.
    Conflict(Vec<String>),
    /// These paths still contain the markers of an earlier conflict.
    ConflictMarkers(Vec<String>),
    /// These locations contain a secret that gbfleet holds or has passed to an agent.
    SecretsFound(Vec<String>),
}

impl MergeResult {
    pub fn get_commit(&self) -> Option<&Sha> {
        if let Self::Clean(commit) = self { Some(&commit.landing.commit) } else { None }
    }
}
