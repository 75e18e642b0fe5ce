//! The immutable configuration of a wave. Limits that `gbfleet set` changes are copied into `Budget` and `Capacity`.

use std::{collections::BTreeSet, time::Duration};

use jiff::{SignedDuration, Timestamp};

use crate::model::{Fleet, ItemId};

/// The value of `ItemRecord::attempts` at which a failed item is parked.
pub const MAX_ATTEMPTS: u32 = 3;

/// The validated options of one wave.
#[derive(Clone, Debug)]
pub struct WaveConfig {
    pub source: ItemSourceKind,
    /// Restricts the wave to the items of this PRD.
    pub prd: Option<String>,
    pub unordered: bool,
    pub delivery: Delivery,
    /// Whether the project has a verify command.
    pub has_verify_command: bool,
    pub fix_base: bool,
    pub review: ReviewPolicy,
    pub termination: Termination,
    pub limits: WaveLimits,
    pub fleet: Fleet,
    pub waits_for_reset: bool,
    pub candidate_count: u32,
    pub is_captain_enabled: bool,
}

/// Where the items come from.
#[derive(Clone, Debug)]
pub enum ItemSourceKind {
    /// A backlog file or an issue tracker.
    Backlog,
    /// The only item is a plan to write (`gbfleet plan`).
    Plan,
    /// A Graphban server, which also stores the reviews.
    Server {
        /// `None` if the wave mints seats on demand.
        seats: Option<SeatAllocation>,
        /// `--max-workers 0`: the wave reviews submitted items and builds none.
        is_review_only: bool,
    },
}

/// Seats that were minted before the wave. Each builds one item.
#[derive(Clone, Debug, Default)]
pub struct SeatAllocation {
    pub bound: BTreeSet<ItemId>,
    pub unbound_count: usize,
}

/// The branches and the landing mode: `--land`, `--push` and `--merge`.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub mode: LandingMode,
    /// Whether work is pushed to a remote or merged into `base`. If so, a sensitive change requires `gbfleet approve`.
    pub pushes: bool,
    /// Set if the wave merges its pull requests on the forge.
    pub auto_merge: Option<MergeTimeouts>,
    pub base: String,
    /// The wave's branch.
    pub branch: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LandingMode {
    /// Items land on the wave's branch, in sequence.
    Branch,
    /// Each item is proposed on its own branch.
    PullRequest,
}

#[derive(Clone, Copy, Debug)]
pub struct MergeTimeouts {
    /// The longest wait for one head commit to become mergeable.
    pub timeout: SignedDuration,
    /// The time that the forge may take to start its checks.
    pub check_start_delay: SignedDuration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReviewPolicy {
    Skip,
    /// A judge must approve each item. With `ItemSourceKind::Server`, the server must also accept the verdict.
    Required,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// The wave ends when no item can make progress.
    WhenDrained,
    /// An MCP client adds seats, and the wave ends when it disconnects.
    OnClientDisconnect,
}

/// The limits at the start of a wave.
#[derive(Clone, Copy, Debug)]
pub struct WaveLimits {
    pub max_worker_count: usize,
    pub tokens: Option<TokenLimits>,
    pub max_children: Option<usize>,
    pub deadline: Option<Timestamp>,
    /// `--judge-timeout`: a local judge that produces no output for this duration is stopped.
    pub judge_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenLimits {
    /// `--budget`: no job starts once the spent tokens reach this value.
    pub soft: u64,
    /// The hard budget: running jobs are stopped once the spent tokens reach this value.
    pub hard: u64,
}

impl WaveConfig {
    /// The defaults: a backlog source, two workers, required review, landing on `gbfleet/wave`, and no other limit.
    pub fn new(fleet: Fleet) -> Self {
        let (base, branch) = ("main".into(), "gbfleet/wave".into());
        Self {
            source: ItemSourceKind::Backlog,
            prd: None,
            unordered: false,
            delivery: Delivery { mode: LandingMode::Branch, pushes: false, auto_merge: None, base, branch },
            has_verify_command: false,
            fix_base: false,
            review: ReviewPolicy::Required,
            termination: Termination::WhenDrained,
            limits: WaveLimits {
                max_worker_count: 2,
                tokens: None,
                max_children: None,
                deadline: None,
                judge_timeout: Duration::MAX,
            },
            fleet,
            waits_for_reset: false,
            candidate_count: 1,
            is_captain_enabled: false,
        }
    }

    pub fn uses_server(&self) -> bool {
        matches!(self.source, ItemSourceKind::Server { .. })
    }

    pub fn requires_review(&self) -> bool {
        self.review == ReviewPolicy::Required
    }

    pub fn uses_pull_requests(&self) -> bool {
        self.delivery.mode == LandingMode::PullRequest
    }

    pub(super) fn is_planning(&self) -> bool {
        matches!(self.source, ItemSourceKind::Plan)
    }

    pub(super) fn is_review_only(&self) -> bool {
        matches!(self.source, ItemSourceKind::Server { is_review_only: true, .. })
    }

    pub(super) fn is_client_driven(&self) -> bool {
        self.termination == Termination::OnClientDisconnect
    }
}
