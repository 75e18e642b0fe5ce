//! The user's repository and the slots that share its objects. It knows no backlog format or vendor.
//!
//! Every function here blocks, so the driver calls it outside its event loop. Two rules apply throughout:
//! - Only the `git` program deletes refs, because libgit2 races with `git pack-refs`.
//! - Code that creates objects holds `Repo::lock_gc` until a ref points to them.
//!
//! Each module imports only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `git` | Plumbing: commands, objects, refs, merges and the remote |
//! | `history` | Read-only queries: commit trailers, and what the base has merged, reverted or dropped |
//! | `screening` | Finding secrets and conflict markers in a change |
//! | `item_branch` | Saving an item's work on its branch, or in quarantine |
//! | `wave_branch` | Landing, following the base, and pushing |
//! | `baseline` | Detecting a change that weakens its own check |
//! | `worktree` | Checking out and scanning a slot's files |
//! | `snapshot` | Turning a used worktree into git trees |
//! | `slot` | Slots: assignment, setup, caches and salvage |

mod baseline;
mod git;
mod history;
mod item_branch;
mod screening;
mod slot;
mod snapshot;
mod sync;
mod wave_branch;
mod worktree;

pub(crate) use baseline::CheckChanges;
pub(crate) use git::{FileContents, GitIdentity, GitTimeouts, ObjectStore, Remote, Repo, ShutdownLevel};
pub(crate) use history::{
    BacklogWriter, BranchStatus, MergeDetector, choose_base, commit_message::format_pull_request_title,
};
pub(crate) use item_branch::BuildStart;
pub use item_branch::Checkpoint;
pub(crate) use slot::{Slot, SlotAssignment, SlotConfig, check_slot::CacheReset};
pub use wave_branch::remote::{checkpoint::ReceivedBranch, shared_branch::RemoteAdvance};
pub(crate) use wave_branch::{WaveBranch, landing::LandingMetadata, replay::BaseUpdate};
pub(crate) use worktree::scan::DEFAULT_CACHE_DIRECTORIES;
