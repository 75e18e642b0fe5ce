//! Ships: named repositories whose items can depend on each other, and that `until --all` runs under one set of limits.

mod report;
mod run_all;

pub(crate) use report::ShipsReport;
pub(crate) use run_all::{ShipsEvent, list_ship_locations, list_ship_options, plan_all_ships, run_all_ships};
