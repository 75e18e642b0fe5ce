//! The result of publishing a branch.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Proposal {
    PullRequest(String),
    /// Pushed, with the reason why it has no pull request.
    Pushed(String),
    /// Not pushed, with the reason.
    Local(String),
}
