//! The wave's items: one entry for each, and the phase that it is in.

mod entry;
mod phase;
mod table;

pub(super) use self::{
    entry::{ItemEntry, Origin, SavedItem},
    phase::{ItemPhase, MAX_BUDGET_STOPS},
    table::ItemTable,
};
