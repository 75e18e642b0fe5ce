//! The work that the core requests from the driver. Each effect is safe to repeat.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    ControlReply, Item, ItemBranch, ItemRecord, JobId, JobRequest, Landing, MergeStep, OpenJob, Operation, OperationId,
    ParkReason, Sha, SyncRequest,
};

/// At most one each of `CheckBase`, `Poll`, `SyncCluster`, `Merge` and `Finalize` is outstanding, so they need no id.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "an effect lives for one step")]
pub enum Effect {
    StartJob(JobRequest),
    /// Follows a job that an earlier supervisor started.
    AdoptJob(OpenJob),
    /// `force` kills without the grace period.
    StopJob {
        job: JobId,
        force: bool,
    },
    StartOperation(OperationId, Operation),
    /// Stops one operation. The driver still reports its result, which the core ignores.
    CancelOperation(OperationId),
    /// Stops every running and future check, and shortens the timeouts of git and the servers. Results still count.
    StopChecks {
        force: bool,
    },
    CheckBase {
        tip: Sha,
    },
    /// Reads the server's listing, fetches the base if `fetch` is set, and finds which of `proposed` are merged.
    Poll {
        proposed: Vec<(Arc<Item>, ItemBranch)>,
        fetch: bool,
    },
    SyncCluster(SyncRequest),
    Merge(MergeStep),
    Finalize(FinalizeRequest),
    /// Pushes the wave's branch, so that losing the machine loses no landing.
    PushWaveBranch,
    /// Releases the item at its source. `landed_branch` can be deleted.
    ReleaseItem {
        item: Arc<Item>,
        landed_branch: Option<ItemBranch>,
        park_reason: Option<ParkReason>,
    },
    Reply {
        request_id: String,
        reply: ControlReply,
    },
    WakeAt(Timestamp),
}

/// The work to push and report when a wave ends.
#[derive(Clone, Debug)]
pub struct FinalizeRequest {
    pub unfinished: Vec<UnfinishedItem>,
    /// Branches that wait to be merged.
    pub proposed: Vec<ItemBranch>,
    pub landed: Vec<(Arc<Item>, Landing)>,
}

/// An unfinished item that has a branch.
#[derive(Clone, Debug)]
pub struct UnfinishedItem {
    pub item: Arc<Item>,
    pub branch: ItemBranch,
    pub record: ItemRecord,
    /// The reason of its hold.
    pub reason: String,
}
