//! Removes what waves leave behind: idle slots, old logs, and branches whose work has been merged.

mod collect;
pub(crate) mod workspaces;

pub(crate) use collect::{GcEntry, collect_garbage, trim_logs};
pub(crate) use workspaces::{is_own_workspace, list_slot_directories};
