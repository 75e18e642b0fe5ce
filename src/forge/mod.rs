//! Pull requests and issues on the service that hosts the remote. Nothing here runs git or knows about items.
//!
//! To add a forge, implement [`Forge`] in a new directory and return it from [`discover_forge`].

mod discovery;
mod github;
mod issue_tracker;
mod pull_request_body;
mod pull_requests;
mod remote_url;

pub(crate) use discovery::create_issue_tracker;
pub use discovery::discover_forge;
pub(crate) use issue_tracker::{ForgeIssueApi, Issue, IssueProvenance, IssueRef, IssueState};
pub use pull_requests::{Forge, MergeReply, MergeRequest, PullRequestDraft};
pub(crate) use remote_url::RemoteUrl;
