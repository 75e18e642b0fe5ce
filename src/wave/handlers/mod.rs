//! The transitions of a wave. Each file handles one kind of event or one stage of an attempt, by calling the
//! components and routing their outcomes. State lives only in the components.
//!
//! An attempt goes from `admission` through `build`, `verify` and `review` to `landing` or `publish`. `attempt` has
//! every way for it to end.

mod admission;
mod advice;
mod attempt;
mod auto_merge;
mod backlog_sync;
mod base;
mod build;
mod candidates;
mod cluster;
mod control;
mod dispatch;
mod job_events;
mod job_start;
mod landing;
mod polling;
mod providers;
mod publish;
mod review;
mod scheduling;
mod shutdown;
mod startup;
mod verify;
