//! Leases and server-side reviews: the optional services of an item source that several supervisors use at once.

use std::{collections::BTreeSet, path::Path, time::Duration};

use async_trait::async_trait;

use crate::model::{
    Attestations, Event, Hold, Item, ItemBranch, ItemId, JobExit, Proposal, ProviderSelection, RelayCredential, Result,
    ReviewDecision, SeatLine, ServerOutcome, Sha, Step,
};

/// Exclusive, expiring claims on items, each held through a seat.
#[async_trait]
pub trait LeaseService: Send + Sync {
    /// Called before each job. Retries reuse the item's seat. Returns a `Hold` if another agent claimed `item` first.
    async fn claim_item(&self, item: &Item, request: ClaimRequest<'_>) -> Result<Result<RelayCredential, Hold>>;

    /// Revokes the job's credential, and returns what the job did on the server.
    async fn report_job_result(&self, job: JobResult<'_>) -> Result<Option<ServerOutcome>>;

    async fn release_item(&self, item: &Item) -> Result<()>;

    /// Renews leases until the future is dropped or a fatal error occurs. Calls `on_event` with that error, and with
    /// each lost lease.
    async fn renew_leases(&self, on_event: &(dyn Fn(Event) + Sync));

    /// Makes later calls fail quickly if the server is unreachable.
    fn shorten_timeouts(&self);

    /// Registers a seat that another planner minted, for a later job. The inner error is the server's rejection.
    async fn enrol_seat(&self, seat: &SeatLine, request: &ClaimRequest<'_>) -> Result<Result<EnrolledAgent, String>>;

    /// Returns the items that the provided worker seats are bound to, and the number of unbound worker seats.
    fn count_provided_seats(&self) -> (BTreeSet<ItemId>, usize);

    fn count_minted_seats(&self) -> usize;
}

/// Reviews that the source tracks, and that agents outside this wave can perform.
#[async_trait]
pub trait ReviewService: Send + Sync {
    /// Submits work that is verified and pushed.
    async fn submit_for_review(&self, item: &Item, request: ClaimRequest<'_>, submission: Submission<'_>)
    -> Result<()>;

    /// Records on `item` the branch that holds its unfinished work.
    async fn report_salvage(&self, item: &Item, submission: Submission<'_>, reason: &str) -> Result<()>;

    async fn list_signed_off_items(&self) -> Result<Vec<Item>>;

    async fn load_attestations(&self, item_id: &ItemId) -> Result<Attestations>;

    async fn report_merge(&self, item_id: &ItemId, pull_request_url: &str, commit: &Sha) -> Result<()>;
}

/// The job that is about to work on an item.
#[derive(Clone, Copy, Debug)]
pub struct ClaimRequest<'a> {
    pub step: Step,
    pub worktree: Option<&'a Path>,
    pub branch: &'a str,
    pub base_commit: &'a Sha,
    pub adapter: &'a str,
    pub selection: &'a ProviderSelection,
}

#[derive(Clone, Debug)]
pub struct EnrolledAgent {
    pub id: String,
    /// The item that its seat is bound to, or that it was enrolled for.
    pub item_id: Option<ItemId>,
    pub is_review_only: bool,
}

/// A job that has ended.
#[derive(Clone, Copy, Debug)]
pub struct JobResult<'a> {
    pub item_id: &'a ItemId,
    pub step: Step,
    pub exit: &'a JobExit,
    /// The decision in a judge's final message, used if the judge sent none to the server.
    pub decision: Option<&'a ReviewDecision>,
    pub wall_time: Duration,
}

/// The location of an item's work.
#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    /// `None` if the item needs no edit.
    pub branch: Option<&'a ItemBranch>,
    pub changed_paths: &'a [String],
    pub proposal: &'a Proposal,
    /// The verify command that succeeded on `branch`.
    pub verify_command: Option<&'a str>,
}
