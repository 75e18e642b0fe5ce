//! A wave's current status. The core computes it and the ledger stores it, so that views do not recompute it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    CheckState, ExitReason, Hold, HoldKind, ItemId, ItemKey, ItemState, ProviderHealth, Secrets, Sha, Verdict,
    VerifyResult,
};

/// An item's section in `gbfleet status`, in display order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StatusCategory {
    #[serde(rename = "needs_you")]
    NeedsUserAction,
    Working,
    ToMerge,
    Queued,
    Held,
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ItemSnapshot {
    pub id: ItemId,
    pub key: ItemKey,
    pub title: String,
    #[serde(rename = "group")]
    pub category: StatusCategory,
    pub state: ItemState,
    /// The current stage of its active attempt.
    pub stage: Option<String>,
    pub hold: Option<Hold>,
    pub attempts: u32,
    /// The tokens that its finished jobs reported.
    pub tokens: Option<u64>,
    pub branch: Option<String>,
    pub commit: Option<Sha>,
    pub verify: Option<VerifyResult>,
    pub verdict: Option<Verdict>,
    pub after: Vec<ItemId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullRequestSnapshot {
    pub url: String,
    pub branch: String,
    /// By name. `None` if the wave has not fetched them, which it does only under `--merge`.
    pub checks: Option<BTreeMap<String, CheckState>>,
}

/// The wave's totals and its first items. Its size does not depend on the backlog's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaveSummary {
    pub base: String,
    pub landed_on: Option<String>,
    pub merged_into: Option<String>,
    pub workers: usize,
    pub budget: Option<u64>,
    /// Set once shutdown has begun.
    pub reason: Option<ExitReason>,
    pub detail: Option<String>,
    pub is_paused: bool,
    pub is_over: bool,
    /// Why a free worker cannot start the next item.
    pub waiting_on: Option<HoldKind>,
    /// The remaining time in units of one item's duration, if every first attempt lands.
    pub rounds_left: usize,
    pub counts: BTreeMap<StatusCategory, usize>,
    /// The first few of each category. Queued items are in start order.
    pub items: Vec<ItemSnapshot>,
    pub pull_requests: Vec<PullRequestSnapshot>,
    /// By account key: accounts that are disabled, rate-limited or near a limit.
    pub providers: BTreeMap<String, ProviderHealth>,
}

#[derive(Clone, Debug)]
pub struct WaveSnapshot {
    pub summary: WaveSummary,
    /// In the backlog's order.
    pub items: Vec<ItemSnapshot>,
}

impl WaveSnapshot {
    pub fn mask_secrets(&mut self, secrets: &Secrets) {
        self.summary.detail.iter_mut().for_each(|detail| secrets.mask_in_place(detail));
        for item in self.items.iter_mut().chain(&mut self.summary.items) {
            secrets.mask_in_place(&mut item.title);
            item.hold.iter_mut().for_each(|hold| secrets.mask_in_place(&mut hold.reason));
        }
    }
}

/// A wave's last run.
#[derive(Clone, Debug)]
pub struct LastRun {
    pub run: u64,
    pub pid: u32,
    pub started_at: Timestamp,
    /// When `summary` last changed.
    pub updated_at: Timestamp,
    pub summary: WaveSummary,
}
