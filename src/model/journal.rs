//! Journal entries. They are stored, and published by `--events` and `--notify`; the views are folds over them.

use std::{path::PathBuf, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Error, ExitReason, Failure, ItemId, ItemKey, JobExit, JobId, Landing, Proposal, ProviderHealth, ProviderSelection,
    Report, Sha, Step, TokenUsage,
};

/// `gbfleet plan` runs as a wave of this name, which the views omit.
pub const PLAN_WAVE: &str = "gbfleet-plan";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobLaunch {
    /// The keeper's process id.
    pub pid: u32,
    pub adapter: String,
    pub worktree: PathBuf,
    /// The job directory, with its logs.
    #[serde(rename = "folder")]
    pub job_directory: PathBuf,
    pub branch: Option<String>,
    pub start: Sha,
    /// The base's name, and its commit at launch.
    pub base: (String, Sha),
    /// How the base was chosen: `flag`, `gitops`, `remote_default` or `head`.
    pub base_source: String,
    pub writes_debug_log: bool,
    /// The job's agent id on a Graphban server.
    pub agent: Option<String>,
    pub wall_clock: Duration,
}

/// A stored entry, with its run and time.
#[derive(Clone, Debug)]
pub struct JournalRow {
    pub run: u64,
    pub at: Timestamp,
    /// The lowercase id of the entry's item.
    pub item: Option<String>,
    pub entry: JournalEntry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum JournalEntry {
    WaveStarted {
        open: usize,
        workers: usize,
        budget: Option<u64>,
    },
    Notice {
        /// The item that `text` starts with. It is stored in the `journal.item` column, not in the JSON.
        #[serde(skip)]
        item: Option<ItemId>,
        text: String,
    },
    CheckingBase,
    JobStarted {
        job: JobId,
        key: ItemKey,
        item: ItemId,
        title: String,
        step: Step,
        attempt: u32,
        adopted: bool,
        #[serde(rename = "pick")]
        selection: ProviderSelection,
    },
    /// An MCP client has added a seat.
    #[serde(rename = "seated")]
    SeatAdded {
        agent: String,
    },
    /// Every added seat has a job, or has no item to work on.
    #[serde(rename = "settled")]
    SeatsProcessed,
    /// The job's process exists.
    Launched {
        job: JobId,
        launch: JobLaunch,
    },
    /// Displayed but not stored, since `JobEnded` has the total.
    JobProgress {
        job: JobId,
        usage: Option<TokenUsage>,
        activity: Option<String>,
    },
    /// `exit` is `None` if no agent ran.
    JobEnded {
        job: JobId,
        item: ItemId,
        exit: Option<JobExit>,
        branch: Option<String>,
        /// Tokens charged to the budget: an estimate if the job reported no usage.
        charged: u64,
    },
    /// A vendor reported a limit, warning or error for an account.
    #[serde(rename = "ailing")]
    ProviderHealthChanged {
        #[serde(rename = "payer")]
        account_key: String,
        health: ProviderHealth,
    },
    /// A control command, such as `gbfleet retry`, was applied.
    #[serde(rename = "steered")]
    ControlApplied {
        item: Option<ItemId>,
        #[serde(rename = "what")]
        description: String,
    },
    /// The wave's limits after `gbfleet set`, `pause` or `resume`.
    #[serde(rename = "bounded")]
    LimitsChanged {
        workers: usize,
        budget: Option<u64>,
        is_paused: bool,
    },
    /// The response of the captain or the mediator.
    Advised {
        item: ItemId,
        adviser: super::Adviser,
        advice: String,
    },
    Verifying {
        item: ItemId,
    },
    /// The item's batch failed verify, and the item waits for a smaller batch.
    Requeued {
        item: ItemId,
    },
    Verified {
        item: ItemId,
    },
    BaselineChecked {
        item: ItemId,
        baseline: super::BaselineCheck,
    },
    Approved {
        item: ItemId,
        reason: String,
    },
    Failed {
        item: ItemId,
        attempt: u32,
        failure: Failure,
    },
    Parked {
        key: ItemKey,
        item: ItemId,
        #[serde(rename = "why")]
        reason: String,
        tokens: u64,
    },
    /// The item stops for this wave, or until a worker is free. No attempt is charged.
    #[serde(rename = "set_aside")]
    Held {
        item: ItemId,
        #[serde(rename = "why")]
        reason: String,
    },
    Landed {
        key: ItemKey,
        item: ItemId,
        landing: Landing,
        tokens: u64,
    },
    Proposed {
        item: ItemId,
        branch: Option<String>,
        proposal: Proposal,
    },
    /// The item's pull request is approved and not yet merged.
    #[serde(rename = "delivered")]
    AwaitingMerge {
        key: ItemKey,
        item: ItemId,
        tokens: u64,
    },
    /// Why a free worker cannot start the next item, until the next such entry. `None` if no item waits.
    Waiting {
        rule: Option<super::HoldKind>,
    },
    /// No further job starts.
    Closing {
        reason: ExitReason,
        detail: String,
    },
    WaveEnded {
        report: Box<Report>,
    },
}

impl From<Error> for JournalEntry {
    fn from(error: Error) -> Self {
        Self::from_notice(error.message)
    }
}

impl JournalEntry {
    /// A notice about the wave as a whole.
    pub fn from_notice(text: impl Into<String>) -> Self {
        Self::Notice { item: None, text: text.into() }
    }

    pub fn get_item_id(&self) -> Option<&ItemId> {
        use JournalEntry::*;
        match self {
            Notice { item, .. } | ControlApplied { item, .. } => item.as_ref(),
            JobStarted { item, .. } | JobEnded { item, .. } | Advised { item, .. } => Some(item),
            Verifying { item } | Requeued { item } | Verified { item } | BaselineChecked { item, .. } => Some(item),
            Approved { item, .. } | Failed { item, .. } | Parked { item, .. } | Held { item, .. } => Some(item),
            Landed { item, .. } | Proposed { item, .. } | AwaitingMerge { item, .. } => Some(item),
            WaveStarted { .. } | CheckingBase | SeatAdded { .. } | SeatsProcessed | Launched { .. } => None,
            JobProgress { .. } | ProviderHealthChanged { .. } | LimitsChanged { .. } => None,
            Waiting { .. } | Closing { .. } | WaveEnded { .. } => None,
        }
    }

    /// Masks the secrets in every field, and keeps the fields that are not serialized.
    pub fn mask_secrets(&mut self, secrets: &super::Secrets) {
        match (secrets.mask_copy(self), self) {
            (Some(Self::Notice { text: masked, .. }), Self::Notice { item, text }) => {
                item.iter_mut().for_each(|item| secrets.mask_in_place(&mut item.0));
                *text = masked;
            }
            (Some(masked), entry) => *entry = masked,
            (None, _) => {}
        }
    }
}
