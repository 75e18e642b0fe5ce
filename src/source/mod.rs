//! Item sources: where a wave's items come from, and where their results are reported. Nothing here schedules.
//!
//! To add an issue tracker, implement `IssueSource` in a new directory, add an `IssueTrackerKind`, and construct the
//! source in `startup::open_issue_source`.

mod file;
mod github_issues;
pub mod graphban;
mod issue_source;
mod item_source;
mod park_comment;
mod services;

pub(crate) use file::FileSource;
pub(crate) use github_issues::GitHubIssueSource;
pub(crate) use issue_source::IssueSource;
pub use item_source::{CompletedPrerequisite, ItemDetails, ItemListing, ItemSource};
pub use services::{ClaimRequest, EnrolledAgent, JobResult, LeaseService, ReviewService, Submission};
