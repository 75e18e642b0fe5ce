//! The trait for a forge's issues and their edit history. The caller decides which authors to trust.

use async_trait::async_trait;
use jiff::Timestamp;
use secrecy::SecretString;

use crate::model::Result;

/// Identifies an issue in any repository on the forge.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IssueRef {
    /// `owner/repo`, in lower case.
    pub repo: String,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IssueState {
    Open,
    Completed,
    /// Closed as not planned, or as a duplicate.
    ClosedNotCompleted,
}

/// An issue's state and relations. It excludes the title and body, which may be untrusted.
#[derive(Clone, Debug)]
pub struct Issue {
    pub reference: IssueRef,
    pub state: IssueState,
    pub labels: Vec<String>,
    pub milestone: Option<Milestone>,
    pub parent: Option<IssueRef>,
    pub has_blockers: bool,
    pub has_sub_issues: bool,
}

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Milestone {
    pub title: String,
    pub description: Option<String>,
}

#[derive(Clone, Debug)]
pub struct IssueEvent {
    /// The login, or `None` for a bot or a deleted account.
    pub actor: Option<String>,
    pub at: Timestamp,
}

/// An issue's text and history, from a single response, so that no edit can fall between the two.
#[derive(Clone, Debug)]
pub struct IssueProvenance {
    pub title: String,
    pub body: String,
    pub author: Option<String>,
    /// Edits of the title or the body.
    pub edits: Vec<IssueEvent>,
    /// Set if the history is incomplete: there may be unlisted edits up to this time.
    pub history_truncated_at: Option<Timestamp>,
    /// Each with the label that was added.
    pub label_events: Vec<(String, IssueEvent)>,
    pub reopened_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub struct IssueComment {
    /// The author, and the last editor if there is one. See [`IssueEvent::actor`].
    pub authors: Vec<Option<String>>,
    pub body: String,
}

/// The issues of one repository. Calls retry as those of a `Forge` do.
#[async_trait]
pub trait ForgeIssueApi: Send + Sync {
    fn get_token(&self) -> &SecretString;

    /// Returns the current `owner/repo`, in lower case.
    async fn get_repo_name(&self) -> Result<String>;

    async fn has_label(&self, label: &str) -> Result<bool>;

    /// Returns the open issues, oldest first.
    async fn list_labelled_issues(&self, label: &str) -> Result<Vec<Issue>>;

    /// Returns `None` if the issue is deleted or inaccessible.
    async fn get_issue(&self, issue: &IssueRef) -> Result<Option<Issue>>;

    async fn list_blockers(&self, issue: &IssueRef) -> Result<Vec<Issue>>;

    async fn list_sub_issues(&self, issue: &IssueRef) -> Result<Vec<Issue>>;

    /// The result is in the order of `numbers`.
    async fn load_provenances(&self, numbers: &[u64]) -> Result<Vec<IssueProvenance>>;

    async fn has_write_access(&self, login: &str) -> Result<bool>;

    /// Returns the newest 100 comments, oldest first.
    async fn list_comments(&self, number: u64) -> Result<Vec<IssueComment>>;

    /// Does nothing if a comment already contains `marker`. `text` must contain it.
    async fn post_comment_once(&self, number: u64, marker: &str, text: &str) -> Result<()>;

    /// Closes the issue as completed, if it is open.
    async fn close_issue(&self, number: u64) -> Result<()>;
}
