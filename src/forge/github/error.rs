//! The ways in which a GitHub request fails, and the hint for each rejected operation.

use std::fmt;

use reqwest::StatusCode;

use crate::model::Error;

pub(super) const CHECK_URL_HINT: &str = "Check the remote's URL and GITHUB_API_URL";

#[derive(Debug, thiserror::Error)]
pub(super) enum ForgeError {
    /// A retry can succeed. A write may have taken effect despite this error.
    #[error("{0}")]
    Transient(String),
    /// With GitHub's message, which starts with the status.
    #[error("{1}")]
    Rejected(StatusCode, String),
    /// No retry can succeed before the deadline, or a nested operation failed.
    #[error(transparent)]
    Fatal(#[from] Error),
}

impl ForgeError {
    /// GitHub distinguishes its 422 responses only by their text. `phrase` is in lower case.
    pub fn is_validation_error(&self, phrase: &str) -> bool {
        matches!(self, Self::Rejected(StatusCode::UNPROCESSABLE_ENTITY, text) if text.to_lowercase().contains(phrase))
    }
}

/// What a request is for. It names the operation in an error, and selects the permission in the hint.
#[derive(Clone, Copy, Debug)]
pub(super) enum ApiOperation<'a> {
    GetRepository,
    ListPulls,
    GetPull(u64),
    CreatePull { branch: &'a str },
    UpdatePull(u64),
    MarkPullReady(u64),
    MergePull(u64),
    ListCheckRuns,
    ListCommitStatuses,
    ListWorkflowRuns,
    ReadIssues,
    GetLabel,
    GetPermission,
    CommentOnIssue(u64),
    CloseIssue(u64),
}

impl fmt::Display for ApiOperation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GetRepository => write!(f, "read the repository"),
            Self::ListPulls => write!(f, "list pull requests"),
            Self::GetPull(number) => write!(f, "read pull request {number}"),
            Self::CreatePull { branch } => write!(f, "open a pull request for {branch}"),
            Self::UpdatePull(number) => write!(f, "update pull request {number}"),
            Self::MarkPullReady(number) => write!(f, "mark pull request {number} ready"),
            Self::MergePull(number) => write!(f, "merge pull request {number}"),
            Self::ListCheckRuns => write!(f, "list check runs"),
            Self::ListCommitStatuses => write!(f, "list commit statuses"),
            Self::ListWorkflowRuns => write!(f, "list workflow runs"),
            Self::ReadIssues => write!(f, "read issues"),
            Self::GetLabel => write!(f, "read the backlog's label"),
            Self::GetPermission => write!(f, "read a collaborator's permission"),
            Self::CommentOnIssue(number) => write!(f, "comment on issue {number}"),
            Self::CloseIssue(number) => write!(f, "close issue {number}"),
        }
    }
}

impl ApiOperation<'_> {
    /// `message` is GitHub's. A private repository that the token cannot read gives 404, not 403.
    pub fn format_hint(self, status: StatusCode, message: &str, token_source: &str, repo_path: &str) -> String {
        use ApiOperation::*;
        let grant = |permission: &str| format!("Give the token in {token_source} the `repo` scope, or {permission}");
        match (status.as_u16(), self) {
            (401, _) => format!("Renew the token in {token_source}"),
            (403 | 404, ReadIssues | GetLabel | GetPermission | CommentOnIssue(_) | CloseIssue(_)) => {
                grant(&format!("`issues: write`, for {repo_path}"))
            }
            (403, _) if message.contains("GitHub Actions is not permitted") => {
                "Allow GitHub Actions to create pull requests in the repo's settings, or set GH_TOKEN to a token with \
                 that permission"
                    .to_owned()
            }
            (403, ListCheckRuns) if message.contains("personal access token") => format!(
                "Put a classic token with the `repo` scope, or an app's, in {token_source}: a fine-grained one cannot \
                 read checks"
            ),
            (403 | 404, ListCheckRuns | ListCommitStatuses) => grant("`checks: read` and `statuses: read`"),
            (403, ListWorkflowRuns) => grant("`actions: read`"),
            (403 | 404, _) => grant(&format!("`pull-requests: write` with `contents: write`, for {repo_path}")),
            (422, _) => "Check that both branches are on the remote and that they differ, then run again".to_owned(),
            _ => CHECK_URL_HINT.to_owned(),
        }
    }
}
