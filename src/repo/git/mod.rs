//! Git plumbing. It knows nothing of items or slots.
//!
//! libgit2 reads, writes objects whose content is already known, and moves branches that are not checked out.
//! The `git` program does everything that configuration can affect: checkouts, snapshots, merges and the network.

pub(super) mod blob_reader;
mod command;
pub(super) mod config;
mod error;
mod gc_lock;
mod handle_pool;
pub(super) mod index;
pub(super) mod merge_tree;
mod objects;
mod ref_lock;
pub(super) mod refs;
mod remote;
mod repository;
mod sandbox_paths;
mod timeout;
mod trees;

pub(super) use command::GitCommand;
pub(super) use objects::{Commit, ReflogEntry};
pub use objects::{GitIdentity, ObjectStore};
pub use remote::Remote;
pub use repository::Repo;
pub use timeout::{GitTimeouts, ShutdownLevel};
pub use trees::FileContents;
pub(super) use trees::{MAX_BLOB_BYTES, TreeChange, TreeEntry};
