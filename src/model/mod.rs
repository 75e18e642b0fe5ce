//! Data types that the other modules share. This module does no I/O and makes no scheduling decision.

mod check;
mod cluster;
mod control;
mod dependency_graph;
mod effect;
mod event;
mod findings;
mod hold;
mod ids;
mod initial_state;
mod issue_query;
mod item;
mod item_branch;
mod item_record;
mod job;
mod job_history;
mod job_request;
mod journal;
mod matrix;
mod operation;
mod park_reason;
mod proposal;
mod provider;
mod provider_health;
mod pull_request;
mod relay_credential;
mod report;
mod routing;
mod seat;
mod secrets;
pub mod section;
mod snapshot;
mod step_output;
mod token_usage;
mod wire_name;

pub use check::{BaselineCheck, CheckOutcome, CheckProbes, CheckReport, Failure, IgnoredFiles, Verdict, VerifyResult};
pub use cluster::{
    BudgetUsage, ClaimRelease, ClaimState, LandingLockState, MemberState, MemberSummary, SyncRequest, SyncResponse,
};
pub use control::{ControlCommand, ControlReply, ItemCommand};
pub use dependency_graph::{DependencyGraph, MAX_PARENT_DEPTH};
pub use effect::{Effect, FinalizeRequest, UnfinishedItem};
pub use event::{Event, FinalizeResult, NotStartedReason, PollResult};
pub use findings::{Findings, PullRequestLink};
pub use hold::{Hold, HoldKind};
pub use ids::{ItemId, ItemKey, Sha};
pub use initial_state::{InitialState, OpenJob};
pub(crate) use issue_query::GITHUB_VARIABLES;
pub use issue_query::{IssueQuery, IssueTrackerKind};
pub use item::{
    BacklogPhase, BacklogStatus, CompletionMarks, DEFAULT_PRIORITY, Item, ItemCommitMetadata, ItemFingerprint, Prd,
    Reach, build_unconditional_marks,
};
pub use item_branch::{EditedSubmodule, ItemBranch, Landing, QUARANTINE_PREFIX, strip_quarantine_prefix};
pub use item_record::{
    AdviceState, CandidateVote, CompletedBuild, ItemPart, ItemRecord, MessagePriority, ReviewRecord,
};
pub use job::{
    JobExit, JobId, JobOutcome, JobProgress, OutputParser, ProviderError, ProviderErrorKind, ReviewDecision,
    ServerOutcome, Step, UsageWarning,
};
pub use job_history::{PastJob, UsageTotals};
pub use job_request::{Adviser, BranchNotes, JobRequest, JobTask, Prerequisite, Salvage};
pub use journal::{JobLaunch, JournalEntry, JournalRow, PLAN_WAVE};
pub use matrix::{
    Axis, CostClass, Matrix, MatrixRow, Measurement, RoutingHints, RoutingPolicy, RoutingPreferences, RoutingProfile,
    Tier, VerificationStatus,
};
pub use operation::{LandingCommit, MergeResult, Operation, OperationId, OperationResult, PublishedBranch, RefUpdate};
pub use park_reason::{ParkKind, ParkReason};
pub use proposal::Proposal;
pub use provider::{
    Fleet, KEY_VARIABLE, ModelApi, ModelEndpoint, Provider, ProviderAccount, ProviderSelection, RouteTarget,
    RoutingRules, TaskKind, URL_VARIABLE, format_account_key,
};
pub use provider_health::{HealthState, ProviderHealth};
pub use pull_request::{
    Attestation, Attestations, CheckState, ForgeCheck, MergeStep, MergeStepResult, MergeTarget, Mergeability,
    PullRequest, PullRequestState, PullRequestStatus,
};
pub use relay_credential::RelayCredential;
pub use report::{
    CandidateReport, ConsumedLimits, DryRunPlan, ExitReason, HeldItem, ItemReport, ItemState, JobUsage,
    REPORT_SCHEMA_VERSION, Report, SkippedItem, Spend,
};
pub use routing::{FilterResult, RankedChoice, RoutingFilter, RoutingResolution};
pub use seat::{SeatLine, SeatRole};
pub use secrets::{
    FileSignature, LEDGER_VARIABLE, MIN_SECRET_LENGTH, MIN_SUBSTRING_LENGTH, OWN_SECRET_VARIABLES, SEAT_TOKEN_PREFIX,
    SecretFingerprints, SecretMatches, Secrets, encodings, find_well_known_credentials, is_secret_name,
    mask_credential_patterns,
};
pub use snapshot::{ItemSnapshot, LastRun, PullRequestSnapshot, StatusCategory, WaveSnapshot, WaveSummary};
pub use step_output::{Action, LedgerWrite, StepOutput};
pub use token_usage::{TokenCount, TokenUsage};
pub use wire_name::{from_wire_name, to_wire_name};

pub use crate::util::error::{Error, ErrorKind, PathContext, Result};

/// Environment variables. `cli` reads them once and passes them down.
pub type Variables = std::collections::BTreeMap<String, String>;
