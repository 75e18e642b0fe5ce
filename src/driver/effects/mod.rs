//! The components that run effects. Each has private state and only its own dependencies, which `runners.rs` supplies.
//!
//! Every effect is safe to repeat, since a wave that recovers from a crash may run it again.

pub(super) mod agent_launcher;
pub(super) mod agent_runner;
pub(super) mod check_runner;
mod disable_instruction_files;
pub(super) mod finalizer;
pub(super) mod job_preparer;
mod judge_patches;
pub(super) mod landing_runner;
pub(super) mod local_merger;
pub(super) mod merge_executor;
pub(super) mod poll_runner;
pub(super) mod publisher;
mod salvage_limiter;
pub(super) mod seat_registry;
pub(super) mod setup_runner;
