//! The core's input: everything that the driver observes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    BaselineCheck, CheckOutcome, ControlCommand, Error, Failure, Hold, Item, ItemBranch, ItemId, ItemKey, JobExit,
    JobId, JobLaunch, JobProgress, Landing, MergeStepResult, OperationId, OperationResult, Proposal, ProviderSelection,
    PublishedBranch, Result, RoutingHints, Salvage, ServerOutcome, Sha, SyncResponse,
};

#[derive(Clone, Debug)]
pub enum Event {
    /// The wave has been created, or the time of an `Effect::WakeAt` has come.
    Timer,
    /// The process received this signal.
    Interrupted(i32),
    /// The MCP client that drives the wave has disconnected.
    ClientDisconnected,
    /// The journal, or something else that every item needs, has failed.
    FatalError(Error),
    /// A user's command. It is answered by an `Effect::Reply` with the same `request_id`.
    Control {
        request_id: String,
        command: ControlCommand,
    },
    /// The MCP client has added a seat, which is bound to `item` if that is set.
    SeatAdded {
        agent: String,
        item: Option<ItemId>,
        is_reviewer: bool,
    },
    /// The backlog file has changed, and now has these items.
    BacklogChanged(Vec<Arc<Item>>),
    /// The base has commits that the wave's branch lacks.
    BaseMoved(ItemBranch),
    BaseChecked(Result<CheckOutcome>),
    Polled(Result<PollResult>),
    ClusterSynced(Result<SyncResponse>),
    MergeStepCompleted(Result<MergeStepResult>),
    Finalized(FinalizeResult),
    OperationCompleted(OperationId, OperationResult),
    JobLaunched {
        job: JobId,
        launch: JobLaunch,
    },
    JobProgressed {
        job: JobId,
        progress: JobProgress,
    },
    /// The agent has printed nothing for `duration`.
    JobSilent {
        job: JobId,
        duration: Duration,
    },
    /// No agent ran, so no tokens were spent.
    JobNotStarted {
        job: JobId,
        reason: NotStartedReason,
    },
    /// The job's processes have exited and, for a build, its slot has been salvaged.
    JobEnded {
        job: JobId,
        exit: JobExit,
        salvage: Result<Salvage>,
        server_outcome: Option<ServerOutcome>,
    },
    /// The MCP client chose another provider for `job` than the wave did.
    ProviderOverridden {
        job: JobId,
        selection: ProviderSelection,
    },
    LeaseLost {
        item: ItemId,
    },
    /// A review job has checked work that was submitted without a local check.
    BaselineChecked {
        key: ItemKey,
        baseline: Option<BaselineCheck>,
    },
    /// The clone cannot tell whether the base contains a prerequisite of `item`. The item proceeds.
    PrerequisiteUnknown {
        item: ItemId,
        reason: String,
    },
    /// A job's start waits for memory or disk space.
    ResourceWait {
        reason: String,
    },
    /// Verify failed and then passed on one tree: that of this item, or else of the base.
    FlakyCheck(Option<ItemId>),
    Notice(String),
    /// The core prefixes `text` with the id of `item`.
    ItemNotice {
        item: ItemId,
        text: String,
    },
}

/// The answer to `Effect::Poll`.
#[derive(Clone, Debug)]
pub struct PollResult {
    /// A server's unfinished items.
    pub items: Option<Vec<Arc<Item>>>,
    /// The branches that `items` name.
    pub branches: BTreeMap<ItemKey, ItemBranch>,
    pub has_active_peers: bool,
    pub tip: Sha,
    /// Proposed items that the base now contains.
    pub merged: BTreeMap<ItemKey, Landing>,
    /// Proposed items whose pull requests were closed without a merge.
    pub closed: Vec<ItemKey>,
}

#[derive(Clone, Debug)]
pub enum NotStartedReason {
    /// The item's source or the repository requires the item to wait.
    Held(Hold),
    /// `setup` failed on each retry, and the item's work is not the cause.
    SetupFailed(Failure),
    /// The server's hints may route the job to another provider.
    RoutingHintsChanged(RoutingHints),
    /// This judge cannot be shown the whole change.
    JudgeUnsuitable(String),
    Stopped,
    Failed(Error),
}

/// The answer to `Effect::Finalize`.
#[derive(Clone, Debug, Default)]
pub struct FinalizeResult {
    pub published: Vec<(ItemKey, PublishedBranch)>,
    /// The wave's own branches.
    pub proposals: Vec<(String, Proposal)>,
    /// By branch: the number of commits that the base has gained since the branch began.
    pub behind: BTreeMap<String, usize>,
    /// Why `behind` could not be measured.
    pub behind_unmeasured: Option<String>,
    pub minted_seat_count: usize,
    pub has_merged: bool,
    /// The wave's branch still has commits that the base has dropped, so a merge would restore them.
    pub has_dropped_commits: bool,
    /// Each with the item that it is about, if any. The core prefixes the text with that id.
    pub notices: Vec<(Option<ItemId>, String)>,
    pub errors: Vec<Error>,
}
