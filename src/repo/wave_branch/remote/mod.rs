//! Pushing a wave's branches to the remote, and adopting the remote's.

pub(in crate::repo) mod checkpoint;
mod item_sync;
pub(in crate::repo) mod shared_branch;
mod wave_sync;
