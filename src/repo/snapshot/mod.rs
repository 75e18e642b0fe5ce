//! Turning the files and repositories in a used worktree into trees in the user's repository.
//!
//! A child's git directory is untrusted code, since its hooks and config would run. It may also be locked,
//! corrupt or deleted. So git runs in a new git directory, and the child's is only read as files.

mod child_repository;
mod ignored_files;
mod nested_repositories;
mod object_transfer;
mod worktree_snapshot;

pub(super) use child_repository::ChildRefs;
pub(super) use ignored_files::IgnoredFileScanner;
pub(super) use nested_repositories::{NestedRepositories, NestedWork, list_declared_submodules};
pub(super) use worktree_snapshot::{AddedFiles, WorktreeSnapshot};
