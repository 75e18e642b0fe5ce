//! The invariants of a single supervisor.
//!
//! The checker derives its state from the core's events and output, and compares it with the simulator's ground truth.
//! It never reads the core's state.

mod charges;
mod checker;
mod observation;
mod report;
mod routing;
mod safety;
mod utilization;

pub use charges::{Bounds, commit_and_check_charges};
pub use checker::InvariantChecker;
pub use report::{check_no_work_is_lost, check_report};
