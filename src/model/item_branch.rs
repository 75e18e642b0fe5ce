//! Where an item's work is in git: its branch or quarantine ref, and its landing commit.

use serde::{Deserialize, Serialize};

use super::{BacklogStatus, Item, Sha, Verdict, VerifyResult};

/// An item's branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ItemBranch {
    pub branch: String,
    pub commit: Sha,
    /// The commit of the wave that the work was made on. The item's change is the difference.
    #[serde(rename = "from")]
    pub base_commit: Sha,
}

/// Work that holds a secret is saved under this prefix instead of `refs/heads/`. `ItemBranch::branch` is then its ref.
pub const QUARANTINE_PREFIX: &str = "refs/gbfleet/quarantine/";

/// The name of the branch that a quarantine ref stands for. Any other name is returned unchanged.
pub fn strip_quarantine_prefix(name: &str) -> &str {
    name.strip_prefix(QUARANTINE_PREFIX).unwrap_or(name)
}

impl ItemBranch {
    /// The name of the item's branch, also while the work is quarantined.
    pub fn get_branch_name(&self) -> &str {
        strip_quarantine_prefix(&self.branch)
    }
}

/// An item's commit on the wave's branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub commit: Sha,
    pub unchanged: bool,
    pub verify: VerifyResult,
    pub verdict: Verdict,
    /// The commit marks the item done. Otherwise the user's backlog file is updated after the merge.
    pub ticked: bool,
    /// It has a change that the user must approve before it is pushed.
    #[serde(default)]
    pub sensitive: bool,
    /// The item's `fingerprint` when this commit was made.
    #[serde(rename = "wording", default)]
    pub text_digest: Option<String>,
}

impl Landing {
    /// An open item whose text has changed since must be built again.
    pub fn satisfies_item(&self, item: &Item) -> bool {
        item.status != BacklogStatus::Open || item.matches_fingerprint(self.text_digest.as_ref())
    }
}

/// A submodule with edits that only the user can publish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EditedSubmodule {
    pub path: String,
    /// Its edits are on a branch of the user's clone of it, and not in a further parent of the item's branch.
    pub has_own_branch: bool,
}
