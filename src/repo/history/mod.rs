//! Read-only queries on commit history: what has landed, and what the base has merged, reverted or dropped.
//!
//! A commit of a wave's branch is *absorbed* if the base has its content, by merge, squash or rebase.

mod backlog_writer;
pub(super) mod branch_status;
pub(super) mod commit_message;
pub(super) mod dropped_commits;
mod item_traces;
mod merge_detection;
mod merged_landings;
mod reverts;

pub use backlog_writer::BacklogWriter;
pub use branch_status::{BranchStatus, choose_base};
pub use merge_detection::MergeDetector;
pub(super) use reverts::collect_landings;
