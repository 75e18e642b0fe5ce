//! Item branches. They are identified by their commits' trailers and not by name, so the branch of an old
//! backlog's `A1` is never mistaken for a new one's, and never overwritten.

mod build_start;
mod listing;
pub(super) mod naming;
mod quarantine;

pub use build_start::{BuildStart, Checkpoint};
