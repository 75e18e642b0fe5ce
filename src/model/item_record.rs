//! The state of an item besides its text, as the ledger and the repository store it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BaselineCheck, Failure, IgnoredFiles, ItemKey, Landing, ParkReason, Proposal, ProviderSelection, Sha, Verdict,
    VerifyResult,
};

/// The state of an item that persists between waves. The ledger stores it as JSON, so its keys must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ItemRecord {
    pub attempts: u32,
    /// The number of its jobs that were stopped at the hard budget.
    pub budget_stops: u32,
    /// Why it waits for `gbfleet retry`. Stored under the keys `parked` and `park_kind`.
    #[serde(flatten, with = "super::park_reason::record_keys")]
    pub parked: Option<ParkReason>,
    /// Why the last attempt failed, for the next one's prompt.
    pub failure: Option<Failure>,
    /// The judge rejected the current head of its branch.
    #[serde(rename = "sent_back")]
    pub is_rejected: bool,
    /// It failed only together with work that had landed during its build.
    #[serde(rename = "clashed")]
    pub needs_repair: bool,
    /// The landed items that it failed together with.
    #[serde(rename = "rivals")]
    pub conflicting_items: Vec<ItemKey>,
    /// A later wave continues from this build without building again.
    #[serde(rename = "built")]
    pub completed_build: Option<CompletedBuild>,
    /// The builder's final message, for the prompts of dependants.
    pub summary: Option<String>,
    /// The branch also has a stash or commits that were not in the worktree, so it is kept after a landing.
    #[serde(rename = "has_asides")]
    pub has_extra_commits: bool,
    #[serde(skip_serializing_if = "IgnoredFiles::is_empty")]
    pub ignored: IgnoredFiles,
    /// Set if its current work may weaken the check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineCheck>,
    /// The total that its jobs have reported.
    pub tokens: u64,
    /// Its last landing. If the item is reopened afterwards, this record is discarded.
    pub landed: Option<Landing>,
    /// The head of its branch that `gbfleet approve` has accepted.
    #[serde(rename = "cleared")]
    pub approved_commit: Option<Sha>,
    /// The provider that last edited it.
    pub author: Option<ProviderSelection>,
    pub verdicts: Vec<ReviewRecord>,
    #[serde(rename = "counsel")]
    pub advice: AdviceState,
    /// The messages from `gbfleet say`. Each of its jobs is given all of them.
    pub messages: Vec<String>,
    /// Set while one of `messages` is newer than its latest job.
    #[serde(rename = "unheard")]
    pub pending_message: Option<MessagePriority>,
    /// In a shared wave: the round in which the user stopped it.
    #[serde(rename = "stopped_in")]
    pub stopped_in_round: Option<String>,
    /// The number of its candidates, until one is chosen.
    #[serde(rename = "candidates")]
    pub candidate_count: u32,
    /// The comparisons so far, so that no later wave pays for one again.
    pub votes: Vec<CandidateVote>,
    /// Set on a candidate that was not chosen: its parent item.
    #[serde(rename = "lost_for")]
    pub rejected_candidate_of: Option<ItemKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessagePriority {
    NextJob,
    Now,
}

/// One comparison of two candidates, each by its number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CandidateVote {
    pub shown: [u32; 2],
    pub preferred: Option<u32>,
}

/// One verdict and its judge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReviewRecord {
    pub verdict: Verdict,
    pub reason: String,
    pub judge: ProviderSelection,
    /// `None` if the author is not known.
    pub shares_authors_vendor: Option<bool>,
}

/// The advice of the captain and the mediator on an item, and whether either is due.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdviceState {
    /// It is parked for a cause that advice could resolve, and has had no advice.
    #[serde(rename = "may_appeal")]
    pub can_escalate: bool,
    #[serde(rename = "is_ruled")]
    pub has_captain_decision: bool,
    pub guidance: Option<String>,
    /// The parts that the captain split it into, which are built in sequence on its branch.
    pub parts: Vec<ItemPart>,
    pub parts_built: usize,
    /// The last build was a repair.
    pub was_repaired: bool,
    #[serde(rename = "wants_brief")]
    pub needs_mediation: bool,
    /// The mediator's summary of both changes. It is empty if the mediator gave none.
    #[serde(rename = "brief")]
    pub mediator_summary: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ItemPart {
    pub title: String,
    #[serde(default)]
    pub description: String,
}

impl ItemRecord {
    /// A copy in which the user has approved the completed build, if there is one.
    pub fn with_approved_commit(&self) -> Option<Self> {
        Some(Self { approved_commit: Some(self.completed_build.as_ref()?.commit.clone()?), ..self.clone() })
    }

    /// A copy that is not parked and has used no attempts. `failure` is kept for the next prompt.
    pub fn to_reopened(&self) -> Self {
        let advice = AdviceState { can_escalate: false, has_captain_decision: false, ..self.advice.clone() };
        Self { attempts: 0, budget_stops: 0, parked: None, is_rejected: false, advice, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompletedBuild {
    /// The head of the item's branch that the other fields apply to.
    pub commit: Option<Sha>,
    /// The builder's reason why the item needs no edit.
    pub unchanged: Option<String>,
    pub approved: bool,
    #[serde(default)]
    pub verify: Option<VerifyResult>,
    /// Set once it has been published.
    #[serde(default)]
    pub proposal: Option<Proposal>,
    /// The item's `fingerprint` when it was built.
    #[serde(rename = "wording", default, skip_serializing_if = "Option::is_none")]
    pub text_digest: Option<String>,
}
