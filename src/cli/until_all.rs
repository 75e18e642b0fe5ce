//! The output of `gbfleet until --all`.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    event_sinks::EventSinks,
    output::{print_json, print_notice, write_stderr, write_stdout},
    process::block_on,
    wave_report::{format_summary, print_report},
};
use crate::{
    config::options::{RunOptions, WaveLocation},
    model::{JournalEntry, REPORT_SCHEMA_VERSION, Result, TokenCount, to_wire_name},
    ships::{self, ShipsEvent, ShipsReport},
    util::text::sanitize_text,
    view::{self, ProgressDisplay},
};

pub(super) fn run_ships(options: RunOptions, sinks: &mut EventSinks, is_json: bool) -> Result<i32> {
    let (mut progress, mut locations) = (None, BTreeMap::new());
    let mut on_event = |event: ShipsEvent<'_>| match event {
        ShipsEvent::WaveStarting(name, options) => {
            progress = None;
            let budget = options.limits.tokens.budget;
            let remaining = budget.map_or_default(|tokens| format!(", with {} of the budget left", TokenCount(tokens)));
            write_stderr(&format!("== {name}{remaining}\n"));
            sinks.publish_entry(&JournalEntry::from_notice(format!("starting a wave in the ship {name}")));
            locations.insert(name.to_owned(), options.location.clone());
            progress = Some(ProgressDisplay::new(options.location.variables.get("TERM").map(String::as_str)));
        }
        ShipsEvent::Journal(entry) => {
            progress.iter_mut().for_each(|progress| progress.show_entry(entry));
            sinks.publish_entry(entry);
        }
    };
    let report = block_on(ships::run_all_ships(options, &mut on_event))?;
    drop(progress);
    Ok(print_report(&report, &format_ships_summary(&report, &locations), report.exit, is_json))
}

fn format_ships_summary(total: &ShipsReport, locations: &BTreeMap<String, WaveLocation>) -> String {
    let sections = total.ships.iter().map(|ship| match ship.report.as_ref().zip(locations.get(&ship.name)) {
        Some((report, location)) => {
            let wave_count = ship.earlier.len() + 1;
            let suffix = if wave_count > 1 { format!(", the last of {wave_count} waves") } else { String::new() };
            format!("== {}{suffix}\n{}", ship.name, format_summary(report, location))
        }
        None => format!("== {}\nthe run ended before this ship's first wave\n", ship.name),
    });
    let (reason, spend) = (to_wire_name(total.reason), view::format_spend(&total.spend));
    sections.chain([sanitize_text(&format!("== all ships\n{reason}: {}\n{spend}", total.detail))]).collect()
}

pub(super) fn print_dry_runs(options: &RunOptions, is_json: bool) -> Result<i32> {
    let plans = block_on(ships::plan_all_ships(options))?;
    for (name, plan, notices) in &plans {
        notices.iter().for_each(|notice| print_notice(&format!("{name}: {notice}")));
        if !is_json {
            write_stdout(&format!("== {name}\n{}", view::format_plan(plan)));
        }
    }
    if is_json {
        let ships = Vec::from_iter(plans.iter().map(|(name, plan, _)| json!({"name": name, "plan": plan})));
        print_json(&json!({"schema": REPORT_SCHEMA_VERSION, "dry_run": true, "ships": ships}));
    }
    Ok(0)
}
