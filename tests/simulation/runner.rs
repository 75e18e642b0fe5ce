//! Runs a simulator for a range of seeds, and replays the first failing seed with a trace.

use std::{cell::RefCell, ops::Range, panic::catch_unwind};

use gbfleet::{
    model::{Event, StepOutput},
    wave::Wave,
};
use jiff::Timestamp;

use crate::digest;

const MAX_TRACE_LINES: usize = 200;

thread_local! {
    /// `Some` during a replay. The first entry describes the scenario.
    static TRACE: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Calls `format_line` only during a replay. A simulator's first call describes its scenario.
pub fn record_trace(now_ms: u64, format_line: impl FnOnce() -> String) {
    TRACE.with_borrow_mut(|trace| {
        if let Some(lines) = trace {
            lines.push(format!("{:>9} {}", now_ms % 1_000_000_000, format_line()));
        }
    });
}

/// Runs one step of the core, records its output, and checks the core's own invariants.
pub fn step_wave(wave: &mut Wave, now: Timestamp, event: Event) -> StepOutput {
    let output = wave.handle_event(now, event);
    digest::record_entries(&output);
    for action in output.actions() {
        record_trace(now.as_millisecond() as u64, || format!("    {action:?}"));
    }
    wave.check_invariants().unwrap_or_else(|violation| panic!("{violation}"));
    output
}

/// Calls `run_seed` for each seed of `GBFLEET_SEEDS`, or else of `default_seeds`, and reports all that panic.
pub fn run_seeds(default_seeds: Range<u64>, run_seed: fn(u64)) {
    let find_failure = |seed| {
        let panic = catch_unwind(|| run_seed(seed)).err();
        digest::write_digest(seed);
        let panic = panic?;
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Some((seed, format!("seed {seed}: {}\n", message.unwrap_or_default())))
    };
    let (seeds, messages): (Vec<u64>, String) = select_seeds(default_seeds).filter_map(find_failure).unzip();
    let Some(&seed) = seeds.first() else { return };
    TRACE.set(Some(Vec::new()));
    assert!(catch_unwind(|| run_seed(seed)).is_err(), "seed {seed} failed and then passed: it is not deterministic");
    let trace = TRACE.take().unwrap_or_default();
    let (scenario, steps) = trace.split_first().expect("the trace starts with the scenario");
    let steps = steps[steps.len().saturating_sub(MAX_TRACE_LINES)..].join("\n");
    panic!(
        "{scenario}\n{steps}\n{messages}{} seeds failed. The trace is of seed {seed}: GBFLEET_SEEDS={seed}..{}",
        seeds.len(),
        seed + 1
    );
}

fn select_seeds(default_seeds: Range<u64>) -> Range<u64> {
    let Some(text) = std::env::var_os("GBFLEET_SEEDS") else { return default_seeds };
    let parse_range = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let seeds = text.to_str().and_then(|text| text.split_once("..")).and_then(parse_range);
    seeds.filter(|seeds| !seeds.is_empty()).expect("GBFLEET_SEEDS must be a non-empty range, such as 0..1000")
}
