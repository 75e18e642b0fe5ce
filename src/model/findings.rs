//! The observations in a wave's report.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ItemId, Proposal, Sha};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PullRequestLink {
    pub url: String,
    ok: bool,
}

/// The report's observations. Maps are keyed by branch unless stated otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Findings {
    pub proposed: BTreeMap<String, PullRequestLink>,
    pub unproposed: BTreeMap<String, String>,
    /// By path: branches that changed it concurrently.
    pub collided: BTreeMap<String, Vec<String>>,
    /// Paths that the item's `touches` do not cover.
    pub undeclared: BTreeMap<String, Vec<String>>,
    /// How many commits the base has gained since the branch was created.
    pub behind: BTreeMap<String, usize>,
    pub behind_unmeasured: String,
    /// By item: prerequisites whose merge into the base this clone cannot determine.
    pub dependency_unknown: BTreeMap<ItemId, String>,
    pub give_ups: Vec<String>,
    pub lease_moved: Vec<String>,
    pub published_in_review: BTreeMap<String, Sha>,
    pub review_unreadable: BTreeMap<String, Vec<ItemId>>,
    /// The subjects of checks that failed and then passed on the same tree.
    pub flaky: Vec<String>,
    /// The base, if `--merge` moved it.
    pub merged_into: Option<String>,
    /// The wave's branch still has commits that the base has dropped, so a merge would restore them.
    #[serde(default)]
    pub has_dropped_commits: bool,
    /// Why a start had to wait for memory or disk.
    pub gated: Vec<String>,
    /// The memory that was free at the start.
    pub headroom_bytes: Option<u64>,
    #[schemars(extend("enum" = ["full", "partial", "none", null]))]
    pub confinement: Option<String>,
    /// Routing results that used the matrix or skipped a provider. Their keys may change.
    pub resolutions: Vec<serde_json::Map<String, serde_json::Value>>,
    /// By account key: accounts that are disabled, rate-limited or near a limit when the wave ends.
    pub providers: BTreeMap<String, super::ProviderHealth>,
    /// In a shared wave: the tokens charged to the other supervisors.
    pub tokens_elsewhere: Option<u64>,
    // Scripts for the Python gbfleet read these keys. They are always empty: this supervisor does not ask which
    // model answered, reads `touches` with each item, and ends rather than skip a server poll.
    substituted: BTreeMap<String, ()>,
    declared_unread: BTreeMap<String, ()>,
    review_unmeasured: String,
    landed_unmeasured: String,
}

impl Findings {
    pub fn record_proposal(&mut self, branch: &str, proposal: &Proposal) {
        let branch = super::strip_quarantine_prefix(branch);
        self.unproposed.remove(branch);
        match proposal {
            Proposal::PullRequest(url) => {
                _ = self.proposed.insert(branch.into(), PullRequestLink { url: url.clone(), ok: true })
            }
            Proposal::Pushed(reason) | Proposal::Local(reason) => {
                _ = self.unproposed.insert(branch.into(), reason.clone())
            }
        }
    }
}
