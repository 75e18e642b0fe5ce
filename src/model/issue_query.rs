//! Selects the issues that serve as a backlog. Defines each tracker's `--backlog` syntax and environment variables.

use std::{fmt, path::Path};

/// The space-separated patterns of the variables that select a GitHub host and authenticate with it.
pub(crate) const GITHUB_VARIABLES: &str =
    "GH_* GITHUB_TOKEN GITHUB_ENTERPRISE_TOKEN GITHUB_SERVER_URL GITHUB_API_URL GIT_SSH*";

#[derive(Clone, Copy, Debug)]
pub enum IssueTrackerKind {
    GitHub,
}

impl IssueTrackerKind {
    const ALL: &[Self] = &[Self::GitHub];

    fn get_backlog_prefix(self) -> &'static str {
        match self {
            Self::GitHub => "github:",
        }
    }

    /// The space-separated patterns of the variables that the tracker's source reads. `service install` saves them.
    pub fn get_variable_patterns(self) -> &'static str {
        match self {
            Self::GitHub => GITHUB_VARIABLES,
        }
    }
}

/// The values of `--backlog TRACKER:REPOSITORY` and `--label`.
#[derive(Clone, Debug)]
pub struct IssueQuery {
    pub tracker: IssueTrackerKind,
    /// The text after the tracker's prefix: `OWNER/REPO` for GitHub.
    pub repository_name: String,
    pub label: String,
}

impl IssueQuery {
    /// `None` if `backlog` is a file path.
    pub fn from_backlog_argument(backlog: &Path, label: Option<&str>) -> Option<Self> {
        IssueTrackerKind::ALL.iter().find_map(|&tracker| {
            let repository_name = backlog.to_str()?.strip_prefix(tracker.get_backlog_prefix())?.into();
            Some(Self { tracker, repository_name, label: label.unwrap_or("gbfleet").into() })
        })
    }

    /// The inverse of [`Self::from_backlog_argument`].
    pub fn to_backlog_argument(&self) -> String {
        format!("{}{}", self.tracker.get_backlog_prefix(), self.repository_name)
    }
}

impl fmt::Display for IssueQuery {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the issues of {} with the label {}", self.repository_name, self.label)
    }
}
