//! The JSON that scripts read: a wave's report, and a dry run's plan.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Error, ErrorKind, Findings, Hold, ItemId, ItemPart, JobId, ProviderSelection, ReviewRecord, Sha, Step, TokenUsage,
    Verdict, VerifyResult,
};

pub const REPORT_SCHEMA_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ExitReason {
    /// No unfinished item remains.
    Idle,
    /// Every unfinished item waits for a person, a merge or another agent (see `waits`).
    IdleWithWaits,
    /// An item is parked, was stopped by `gbfleet stop ID`, or had its claim rejected.
    Stuck,
    /// `--budget` or the hard budget is reached.
    Budget,
    /// Every eligible provider is at a usage limit (see `resets_at` and `--wait-for-reset`).
    #[serde(rename = "vendor_limit")]
    VendorLimit,
    /// `--max-children` is reached.
    #[serde(rename = "cap")]
    MaxChildren,
    /// `--deadline` has passed.
    Deadline,
    /// The base fails `setup` or `verify` (see `--fix-base`).
    BaseFailing,
    /// Free disk space or inodes are below the minimum.
    DiskFull,
    /// The git remote, the server, the shared ledger or every provider is unreachable.
    Unreachable,
    /// An item is built, but no judge gave a `verdict`.
    #[serde(rename = "review-unsigned")]
    NoReviewVerdict,
    /// Git, the ledger, an item's `setup`, a given seat or `--merge` failed.
    #[serde(rename = "handoff-failed")]
    InternalError,
    /// A flag, configuration file, credential or account is invalid.
    Config,
    /// Another wave holds the repository lock.
    Locked,
    /// A signal or `gbfleet stop` ended the wave.
    Interrupted,
}

impl ExitReason {
    /// For `Interrupted`, the signal's number is added to this.
    pub fn to_exit_code(self) -> i32 {
        match self {
            Self::Idle | Self::IdleWithWaits => 0,
            Self::Config => 2,
            Self::Locked => 3,
            Self::Interrupted => 128,
            _ => 1,
        }
    }
}

impl From<ErrorKind> for ExitReason {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Config => Self::Config,
            ErrorKind::Locked => Self::Locked,
            ErrorKind::DiskFull => Self::DiskFull,
            ErrorKind::Unreachable => Self::Unreachable,
            ErrorKind::Internal => Self::InternalError,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ItemState {
    Landed,
    Unchanged,
    Proposed,
    InReview,
    Parked,
    Held,
    Open,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ItemReport {
    pub id: ItemId,
    pub title: String,
    pub state: ItemState,
    pub attempts: u32,
    pub branch: Option<String>,
    /// The landing commit.
    pub commit: Option<Sha>,
    pub detail: Option<String>,
    pub verify: Option<VerifyResult>,
    pub verdict: Option<Verdict>,
    /// Why the item is not done.
    pub hold: Option<Hold>,
    pub refused_commands: Vec<String>,
    pub verdicts: Vec<ReviewRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline_check: Option<super::BaselineCheck>,
    #[serde(default, skip_serializing_if = "super::IgnoredFiles::is_empty")]
    pub ignored_files: super::IgnoredFiles,
    /// The parts into which the captain split the item.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<ItemPart>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<CandidateReport>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CandidateReport {
    pub author: Option<ProviderSelection>,
    pub branch: Option<String>,
    pub chosen: bool,
    pub detail: String,
}

/// An unfinished backlog entry that no wave starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SkippedItem {
    pub id: ItemId,
    #[serde(rename = "why")]
    pub reason: String,
}

/// One job's usage. A count that the job did not report is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobUsage {
    pub job: JobId,
    pub item: ItemId,
    pub step: Step,
    pub branch: Option<String>,
    pub adapter: String,
    #[serde(flatten)]
    pub selection: ProviderSelection,
    pub tokens_in: Option<u64>,
    pub tokens_out: Option<u64>,
    pub tokens_cached: Option<u64>,
    pub cost_usd: Option<f64>,
    pub turns_used: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spend {
    #[serde(flatten)]
    pub usage: TokenUsage,
    pub tokens: u64,
    /// The sum of the costs that vendors reported. Null if none did.
    pub cost_usd: Option<f64>,
    /// Jobs whose usage is in the sums.
    #[serde(rename = "reported")]
    pub reported_job_count: usize,
    #[serde(rename = "unreported")]
    pub unreported_job_count: usize,
    pub by_child: Vec<JobUsage>,
}

/// What `gbfleet until` prints on stdout for one repository, however the wave ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    #[schemars(extend("const" = REPORT_SCHEMA_VERSION))]
    pub schema: u32,
    /// Whether `exit` is 0.
    pub ok: bool,
    pub reason: ExitReason,
    pub exit: i32,
    pub detail: String,
    /// Agent processes that this wave started.
    #[serde(rename = "spawned")]
    pub spawned_job_count: usize,
    #[serde(rename = "minted")]
    pub minted_seat_count: usize,
    /// Items that wait for the user.
    #[serde(rename = "waits")]
    pub waiting_item_ids: Vec<ItemId>,
    /// Items that are built and not landed.
    #[serde(rename = "review")]
    pub in_review_item_ids: Vec<ItemId>,
    pub base: Option<String>,
    pub landed_on: Option<String>,
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub resets_at: Option<Timestamp>,
    pub spend: Spend,
    pub items: Vec<ItemReport>,
    pub skipped: Vec<SkippedItem>,
    #[serde(flatten)]
    pub findings: Findings,
    #[serde(skip)]
    pub consumed_limits: ConsumedLimits,
}

/// What a wave consumed of its limits. `until --all` subtracts it from the next ship's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConsumedLimits {
    /// Includes an estimate for each job that reported no usage.
    pub token_count: u64,
    pub item_count: usize,
}

impl Report {
    /// A report of a wave that did nothing.
    pub fn empty(reason: ExitReason, detail: String) -> Self {
        Self {
            schema: REPORT_SCHEMA_VERSION,
            ok: reason.to_exit_code() == 0,
            reason,
            exit: reason.to_exit_code(),
            detail,
            spawned_job_count: 0,
            minted_seat_count: 0,
            waiting_item_ids: Vec::new(),
            in_review_item_ids: Vec::new(),
            base: None,
            landed_on: None,
            resets_at: None,
            spend: Spend::default(),
            items: Vec::new(),
            skipped: Vec::new(),
            findings: Findings::default(),
            consumed_limits: ConsumedLimits::default(),
        }
    }
}

impl From<Error> for Report {
    fn from(error: Error) -> Self {
        Self::empty(error.kind.into(), error.to_string())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HeldItem {
    pub item: ItemId,
    #[serde(flatten)]
    pub hold: Hold,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DryRunPlan {
    pub schema: u32,
    pub dry_run: bool,
    pub prd: Option<String>,
    /// The items that start immediately.
    #[serde(rename = "would_delegate")]
    pub immediate_starts: Vec<ItemId>,
    /// The start order, if every first attempt lands and all take equally long.
    pub order: Vec<ItemId>,
    pub capped_by_max_workers: bool,
    pub waiting: Vec<HeldItem>,
    pub skipped: Vec<SkippedItem>,
    /// A server's clusters and reservations.
    #[serde(flatten)]
    pub server: serde_json::Map<String, serde_json::Value>,
}
