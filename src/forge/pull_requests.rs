//! The trait that a forge implements for pull requests, their checks and their merges.

use async_trait::async_trait;
use secrecy::SecretString;

use crate::model::{ForgeCheck, PullRequest, Result, Sha};

/// Each call retries transient failures for about two minutes, and then fails with `ErrorKind::Unreachable`.
#[async_trait]
pub trait Forge: Send + Sync {
    /// For example, `GitHub (owner/repo)`.
    fn get_display_name(&self) -> String;

    /// For masking the token in logs and output.
    fn get_token(&self) -> &SecretString;

    /// Returns the open pull request of `branch`, or else its newest.
    async fn find_pull_request(&self, branch: &str) -> Result<Option<PullRequest>>;

    /// Returns `None` if `url` is not a pull request of this repository.
    async fn find_pull_request_by_url(&self, url: &str) -> Result<Option<PullRequest>>;

    /// Opens a draft pull request, or updates gbfleet's section of the open one. Idempotent.
    async fn upsert_pull_request(&self, draft: &PullRequestDraft) -> Result<PullRequest>;

    /// Unlike [`Self::find_pull_request`], this sets `mergeability`.
    async fn get_pull_request(&self, number: u64) -> Result<PullRequest>;

    async fn list_checks(&self, commit: &Sha) -> Result<Vec<ForgeCheck>>;

    /// Returns the tail of the log of `check`, if the forge provides one.
    async fn fetch_check_log(&self, check: &ForgeCheck) -> Option<String>;

    /// Clears the draft flag.
    async fn mark_ready(&self, number: u64) -> Result<()>;

    async fn merge_pull_request(&self, request: &MergeRequest) -> Result<MergeReply>;
}

/// A pull request to open. `head` and `base` are branches on the remote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PullRequestDraft {
    pub head: String,
    pub base: String,
    pub title: String,
    pub body: String,
}

#[derive(Clone, Debug)]
pub struct MergeRequest {
    pub number: u64,
    /// The forge rejects the merge if the head is another commit.
    pub expected_head: Sha,
    /// The title and body of a squash commit. If `None`, the commits are preserved where the forge allows it.
    pub squash_message: Option<(String, String)>,
}

#[derive(Clone, Debug)]
pub enum MergeReply {
    /// The merge may have succeeded. Read the pull request to find out.
    Sent,
    Declined(String),
}
