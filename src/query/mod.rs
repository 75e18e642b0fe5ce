//! Read-only queries over the journal, the last snapshot and the job directories.
//!
//! They need neither the backlog nor a server, so they work during a wave, after it and after a crash.

mod cluster;
mod diff;
mod item_logs;
mod log_tail;
mod reader;
mod target;
mod watcher;

pub use self::{
    diff::query_diff,
    item_logs::ItemLogs,
    reader::read_report,
    target::QueryTarget,
    watcher::{WaveWatcher, query_item, query_report, query_stats, query_status},
};
