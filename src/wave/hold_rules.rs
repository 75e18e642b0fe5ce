//! Every decision that depends on a hold's kind.
//!
//! Each match is exhaustive, so that the compiler lists the decisions for a new `HoldKind`. Do not add a `_` arm.

use crate::model::{
    ExitReason,
    HoldKind::{self, *},
    ItemCommand, ItemState, StatusCategory,
};

/// A wave-wide condition that prevents a job from starting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StartBlocker {
    ShuttingDown,
    Paused,
    NoFreeWorker,
    MaxChildren,
    Budget,
}

impl StartBlocker {
    pub fn to_hold_kind(self) -> HoldKind {
        match self {
            Self::ShuttingDown => WaveEnded,
            Self::Paused => Paused,
            Self::NoFreeWorker => NoFreeWorker,
            Self::MaxChildren => MaxChildren,
            Self::Budget => Budget,
        }
    }

    /// Whether it blocks all items. If false, an item with earlier work may
    /// still start: it needs no job, or already counts towards `--max-children`.
    pub fn blocks_all_items(self) -> bool {
        match self {
            Self::Paused | Self::NoFreeWorker => true,
            Self::ShuttingDown | Self::MaxChildren | Self::Budget => false,
        }
    }

    /// Whether an idle supervisor of a shared wave keeps running. `peers_reserve_tokens` and `peers_have_claims`
    /// describe the other supervisors.
    pub fn should_wait_for_peers(self, peers_reserve_tokens: bool, peers_have_claims: bool) -> bool {
        match self {
            Self::MaxChildren => false,
            Self::Budget => peers_reserve_tokens || peers_have_claims,
            Self::ShuttingDown | Self::Paused | Self::NoFreeWorker => peers_have_claims,
        }
    }
}

/// When a poll clears a hold. A recheck is due once per `RECHECK_INTERVAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HoldExpiry {
    Never,
    /// At the first poll after `RECHECK_INTERVAL`. Only waves that use pull requests poll.
    OnRecheck,
    /// On a recheck, but only in a client-driven wave.
    OnClientRecheck,
    /// On a recheck, or when the base moves.
    OnBaseMove,
    /// On a recheck, or when all items in `held_by` have finished.
    OnAllBlockersFinished,
    /// On a recheck, or when an item in `held_by` is finished, held or parked, which ends its area reservation.
    OnAnyBlockerEnded,
}

impl HoldKind {
    /// Returns `(precedence, reason)`. A wave without a shutdown cause exits with the `reason` of the hold that has
    /// the lowest `precedence`. `None` is for a hold that only follows from another hold or from a shutdown.
    pub(super) fn get_exit_rule(self) -> Option<(u8, ExitReason)> {
        Some(match self {
            Budget => (1, ExitReason::Budget),
            MaxChildren => (2, ExitReason::MaxChildren),
            ProviderUsageLimit => (3, ExitReason::VendorLimit),
            NoUsableProvider => (4, ExitReason::Config),
            ProviderOverloaded => (5, ExitReason::Unreachable),
            Parked => (6, ExitReason::Stuck),
            ClaimRejected => (7, ExitReason::Stuck),
            InternalError => (8, ExitReason::InternalError),
            WaveEnded => (9, ExitReason::InternalError),
            Unreviewed => (10, ExitReason::NoReviewVerdict),
            StoppedByUser => (11, ExitReason::Stuck),
            AwaitingApproval => (12, ExitReason::IdleWithWaits),
            NoSeat => (13, ExitReason::IdleWithWaits),
            BlockedAtSource => (14, ExitReason::IdleWithWaits),
            AwaitingMerge => (15, ExitReason::IdleWithWaits),
            Running => (16, ExitReason::IdleWithWaits),
            ClaimedElsewhere => (17, ExitReason::IdleWithWaits),
            Deploy => (18, ExitReason::IdleWithWaits),
            OutsidePrd => (19, ExitReason::IdleWithWaits),
            Prerequisite => (20, ExitReason::IdleWithWaits),
            ListOrder | PathOverlap | Paused | NoFreeWorker => return None,
        })
    }

    /// Whether the report lists the item under `waits`.
    pub(super) fn is_reported_as_wait(self) -> bool {
        match self {
            Deploy | OutsidePrd | BlockedAtSource | AwaitingMerge | AwaitingApproval => true,
            Prerequisite | ListOrder | PathOverlap | Parked | Running | ClaimedElsewhere | ClaimRejected
            | StoppedByUser | Paused | NoSeat | InternalError | Unreviewed | ProviderUsageLimit | NoUsableProvider
            | ProviderOverloaded | NoFreeWorker | Budget | MaxChildren | WaveEnded => false,
        }
    }

    /// The item's state in the report. `build_state` is `Proposed` or `InReview` if it has a completed build.
    pub(super) fn get_item_state(self, build_state: Option<ItemState>) -> ItemState {
        match self {
            Parked => ItemState::Parked,
            InternalError | AwaitingApproval => ItemState::Held,
            WaveEnded | Budget | MaxChildren | NoFreeWorker | NoSeat | StoppedByUser | ProviderUsageLimit
            | NoUsableProvider | ProviderOverloaded => build_state.unwrap_or(ItemState::Open),
            Prerequisite | OutsidePrd | ListOrder | PathOverlap | Deploy | Running | ClaimedElsewhere
            | ClaimRejected | BlockedAtSource | AwaitingMerge | Paused | Unreviewed => {
                build_state.unwrap_or(ItemState::Held)
            }
        }
    }

    /// The group in `gbfleet status` of an item in `state` that has no attempt.
    pub(super) fn get_status_category(self, state: ItemState) -> StatusCategory {
        match self {
            Parked | AwaitingApproval | Deploy | InternalError | BlockedAtSource | ClaimRejected | StoppedByUser
            | Unreviewed | NoUsableProvider => StatusCategory::NeedsUserAction,
            Paused => StatusCategory::Queued,
            Prerequisite | OutsidePrd | ListOrder | PathOverlap | Running | ClaimedElsewhere | AwaitingMerge
            | NoSeat | ProviderUsageLimit | ProviderOverloaded | NoFreeWorker | Budget | MaxChildren | WaveEnded => {
                match state {
                    ItemState::Proposed => StatusCategory::ToMerge,
                    ItemState::Held => StatusCategory::Held,
                    _ => StatusCategory::Queued,
                }
            }
        }
    }

    /// Whether the hold only follows from the order of items. `WaveSummary::waiting_on` prefers any other kind.
    pub(super) fn is_order_hold(self) -> bool {
        match self {
            Prerequisite | ListOrder => true,
            OutsidePrd | PathOverlap | Deploy | Parked | Running | ClaimedElsewhere | ClaimRejected
            | BlockedAtSource | AwaitingMerge | AwaitingApproval | StoppedByUser | Paused | NoSeat | InternalError
            | Unreviewed | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded | NoFreeWorker | Budget
            | MaxChildren | WaveEnded => false,
        }
    }

    /// Whether `held_by` lists all running items.
    pub(super) fn is_held_by_running_items(self) -> bool {
        match self {
            NoFreeWorker | Budget => true,
            Prerequisite | OutsidePrd | ListOrder | PathOverlap | Deploy | Parked | Running | ClaimedElsewhere
            | ClaimRejected | BlockedAtSource | AwaitingMerge | AwaitingApproval | StoppedByUser | Paused | NoSeat
            | InternalError | Unreviewed | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded | MaxChildren
            | WaveEnded => false,
        }
    }

    /// Whether `hold_item` clears `is_locally_owned`, so that a server's listing can clear the hold.
    pub(super) fn is_cleared_by_listing(self) -> bool {
        match self {
            ClaimedElsewhere | ClaimRejected | BlockedAtSource | Prerequisite | AwaitingMerge | NoSeat
            | StoppedByUser => true,
            OutsidePrd | ListOrder | PathOverlap | Deploy | Parked | Running | AwaitingApproval | Paused
            | InternalError | Unreviewed | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded
            | NoFreeWorker | Budget | MaxChildren | WaveEnded => false,
        }
    }

    /// Whether the hold is cleared when another supervisor releases the item with a new record.
    pub(super) fn is_cleared_by_release(self) -> bool {
        match self {
            AwaitingApproval | Unreviewed => true,
            Prerequisite | OutsidePrd | ListOrder | PathOverlap | Deploy | Parked | Running | ClaimedElsewhere
            | ClaimRejected | BlockedAtSource | AwaitingMerge | StoppedByUser | Paused | NoSeat | InternalError
            | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded | NoFreeWorker | Budget | MaxChildren
            | WaveEnded => false,
        }
    }

    pub(super) fn is_cleared_by_command(self, command: &ItemCommand) -> bool {
        match self {
            // `Say` discards the build that required approval.
            AwaitingApproval => matches!(command, ItemCommand::Approve | ItemCommand::Say { .. }),
            StoppedByUser => matches!(command, ItemCommand::Retry | ItemCommand::Say { .. }),
            Prerequisite | OutsidePrd | ListOrder | PathOverlap | Deploy | Parked | Running | ClaimedElsewhere
            | ClaimRejected | BlockedAtSource | AwaitingMerge | Paused | NoSeat | InternalError | Unreviewed
            | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded | NoFreeWorker | Budget | MaxChildren
            | WaveEnded => false,
        }
    }

    pub(super) fn get_expiry(self) -> HoldExpiry {
        match self {
            Prerequisite => HoldExpiry::OnAllBlockersFinished,
            AwaitingMerge => HoldExpiry::OnBaseMove,
            ClaimedElsewhere => HoldExpiry::OnAnyBlockerEnded,
            ClaimRejected | NoSeat => HoldExpiry::OnRecheck,
            StoppedByUser => HoldExpiry::OnClientRecheck,
            OutsidePrd | ListOrder | PathOverlap | Deploy | Parked | Running | BlockedAtSource | AwaitingApproval
            | Paused | InternalError | Unreviewed | ProviderUsageLimit | NoUsableProvider | ProviderOverloaded
            | NoFreeWorker | Budget | MaxChildren | WaveEnded => HoldExpiry::Never,
        }
    }
}
