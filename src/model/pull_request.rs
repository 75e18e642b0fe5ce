//! The forge operations that the core requests under `--merge`, and their results.

use std::{collections::BTreeMap, sync::Arc};

use super::{Failure, Item, ItemBranch, ItemKey, Landing, Proposal, Sha};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PullRequest {
    pub number: u64,
    pub url: String,
    pub head: Sha,
    /// The branch that it would be merged into.
    pub base: String,
    pub is_draft: bool,
    pub state: PullRequestState,
    pub mergeability: Mergeability,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PullRequestState {
    Open,
    Closed,
    /// With the commit that the forge reports. After a squash or a rebase, the base has only that commit.
    Merged(Option<Sha>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mergeability {
    Clean,
    /// It conflicts with the base, or the forge requires it to be up to date with the base.
    Outdated,
    /// A branch protection rule, such as a required review, is not met.
    Protected,
    Unknown,
}

/// One CI check of a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForgeCheck {
    pub name: String,
    pub state: CheckState,
    /// The check's own description of its result.
    pub summary: String,
    /// The forge's id for the check's log.
    pub log_id: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckState {
    Pending,
    Passed,
    Failed,
    Skipped,
    /// Cancelled, or awaiting approval to run. It is neither a pass nor a failure.
    Halted,
}

/// The results that a Graphban server's gates have recorded for an item.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attestations {
    pub is_done: bool,
    /// Oldest first.
    pub entries: Vec<Attestation>,
    /// The branch that the project releases from.
    pub release: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attestation {
    pub adapter: String,
    pub commit: String,
    /// Each predicate's name, and whether it passed.
    pub predicates: Vec<(String, bool)>,
}

/// A pushed branch to merge. `item` is `None` for the wave's branch and the completion-mark branch.
#[derive(Clone, Debug)]
pub struct MergeTarget {
    pub item: Option<Arc<Item>>,
    pub work: ItemBranch,
}

#[derive(Clone, Debug)]
pub enum MergeStep {
    /// Update the wave's branch or the completion-mark branch from the base, then verify, push and propose it.
    PublishWaveBranch(Vec<(Arc<Item>, Landing)>),
    /// Find which of these commits, signed off in earlier waves, are still heads of open pull requests.
    FindOpenPullRequests(BTreeMap<ItemKey, Sha>),
    GetStatus(MergeTarget),
    /// Read the logs of these checks, and find which checks fail on the base too.
    FetchCheckLogs(MergeTarget, Vec<ForgeCheck>),
    MarkReady(u64),
    /// Verify the merge of the target and this commit, without pushing it.
    VerifyMerge(MergeTarget, Sha),
    /// Merge only if the base is still at `onto` and the pull request's head is still the target's commit.
    Merge {
        target: MergeTarget,
        number: u64,
        onto: Sha,
    },
}

#[derive(Clone, Debug)]
pub enum MergeStepResult {
    /// `None` if the base already has every commit.
    WaveBranchPublished(Option<(ItemBranch, Proposal)>),
    OpenPullRequests(Vec<(Arc<Item>, ItemBranch)>),
    /// `None` if the branch has no pull request.
    Status(Option<Box<PullRequestStatus>>),
    CheckLogs {
        logs: String,
        failing_on_base: Vec<String>,
    },
    MarkedReady,
    /// `Ok` has the commit on which verify passed.
    MergeVerified(Result<Sha, Failure>),
    BaseMoved(Sha),
    /// The forge rejected the merge, for this reason.
    Declined(String),
    /// The base is now at `tip`. `is_as_verified` is true if the merged tree is the one that passed verify.
    Merged {
        landing: Landing,
        tip: Sha,
        is_as_verified: bool,
    },
    /// The result is unknown until the next `GetStatus`.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct PullRequestStatus {
    pub pull_request: PullRequest,
    /// The checks of the target's commit.
    pub checks: Vec<ForgeCheck>,
    pub attestations: Option<Attestations>,
    /// The base's commit, if it was fetched.
    pub tip: Option<Sha>,
}

impl PullRequestStatus {
    pub fn has_checks(&self) -> bool {
        self.checks.iter().any(|check| check.state != CheckState::Skipped)
    }
}
