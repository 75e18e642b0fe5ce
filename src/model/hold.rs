//! Why an item is not running, and what would let it start.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, ItemId};

/// Why an item is not running.
// `wave/hold_rules.rs` has every decision that depends on the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HoldKind {
    /// An item in its `after`, its phase or its parent item is unfinished.
    #[serde(rename = "after")]
    Prerequisite,
    /// An item in its `after` is unfinished and outside `--prd`.
    OutsidePrd,
    /// It has neither `touches` nor `after`, an earlier item is unfinished, and `--unordered` is not set.
    ListOrder,
    /// Its `touches` overlap the paths that another item has reserved.
    #[serde(rename = "touches")]
    PathOverlap,
    /// Its `reach` is `deploy`, so no agent is started for it.
    Deploy,
    /// It is parked until `gbfleet retry` or `gbfleet say`.
    Parked,
    /// It has an attempt in progress, or another agent has its lease on the server.
    Running,
    /// Another client or supervisor has claimed it, or has reserved paths in its `touches`.
    #[serde(rename = "taken")]
    ClaimedElsewhere,
    /// The server rejected its claim or its seat.
    #[serde(rename = "refused")]
    ClaimRejected,
    /// The server or issue tracker marks it blocked, or its issue is closed or untrusted.
    #[serde(rename = "blocked")]
    BlockedAtSource,
    /// Its branch, or that of an item in its `after`, is finished but not merged into `--base`.
    #[serde(rename = "merge")]
    AwaitingMerge,
    /// Its change requires `gbfleet approve`.
    #[serde(rename = "approval")]
    AwaitingApproval,
    /// `gbfleet stop ID` or an MCP client stopped it.
    #[serde(rename = "dismissed")]
    StoppedByUser,
    /// `gbfleet pause` is in effect.
    Paused,
    /// No pre-minted seat is available for it.
    #[serde(rename = "seats")]
    NoSeat,
    /// A git, ledger, `setup` or `--merge` operation failed.
    #[serde(rename = "fault")]
    InternalError,
    /// It is built, but no judge gave a `verdict`.
    #[serde(rename = "unjudged")]
    Unreviewed,
    /// Every eligible provider is at a usage limit (see `--wait-for-reset`).
    #[serde(rename = "limit")]
    ProviderUsageLimit,
    /// Every provider is disabled, not installed or excluded by a routing rule (see `gbfleet fleet list`).
    #[serde(rename = "provider")]
    NoUsableProvider,
    /// Every eligible provider is overloaded.
    #[serde(rename = "overload")]
    ProviderOverloaded,
    /// All `--max-workers` workers are in use.
    #[serde(rename = "workers")]
    NoFreeWorker,
    /// The tokens remaining in `--budget` do not cover its next job.
    Budget,
    /// The item limit or the job limit of `--max-children` is reached.
    #[serde(rename = "cap")]
    MaxChildren,
    /// The wave ended before the item finished.
    #[serde(rename = "ended")]
    WaveEnded,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    #[serde(rename = "rule")]
    pub kind: HoldKind,
    pub held_by: Vec<ItemId>,
    #[serde(rename = "because")]
    pub reason: String,
    /// The action that clears the hold: an imperative phrase, or a command.
    #[serde(rename = "frees")]
    pub resolution: String,
}

impl Hold {
    pub fn new(kind: HoldKind, reason: impl ToString, resolution: impl ToString) -> Self {
        Self { kind, held_by: Vec::new(), reason: reason.to_string(), resolution: resolution.to_string() }
    }

    /// The hold for an error that no item caused.
    pub fn from_error(error: &Error) -> Self {
        Self::new(HoldKind::InternalError, &error.message, error.get_resolution())
    }

    pub fn for_user_stop() -> Self {
        Self::new(
            HoldKind::StoppedByUser,
            "it was stopped on request",
            "run gbfleet retry during this wave, or start a new wave",
        )
    }

    pub fn for_deploy() -> Self {
        Self::new(
            HoldKind::Deploy,
            "its reach is deploy, and no agent acts on a running system",
            "do it yourself, and mark it done",
        )
    }

    pub fn with_blockers(self, held_by: Vec<ItemId>) -> Self {
        Self { held_by, ..self }
    }
}
