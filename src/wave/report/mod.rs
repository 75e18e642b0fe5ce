//! Read-only views of a wave: the final report, the live snapshot, each item's hold, and the dry-run plan.

mod dry_run;
mod final_report;
mod holds;
mod snapshot;
