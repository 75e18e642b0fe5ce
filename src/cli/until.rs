//! `gbfleet until` and `gbfleet up`. stdout gets exactly one report, however the wave ends.

use std::{
    ffi::OsString,
    panic::{AssertUnwindSafe, catch_unwind},
};

use clap::{ArgMatches, Args, FromArgMatches};

use super::{
    blocked_output, detach,
    event_sinks::{EventSinkOptions, EventSinks},
    output::{print_json, print_notice, should_print_json, write_stdout},
    process::block_on,
    until_all,
    wave_report::{append_github_step_summary, format_summary, print_report, report_error},
};
use crate::{
    config::options::{RunFlags, RunMode, RunOptions},
    model::{Error, JournalEntry, Result, Variables},
    startup::{self, WaveTask},
    util::text::truncate_to_line,
    view::{self, ProgressDisplay},
};

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub(super) struct OutputOptions {
    /// Print the JSON report even if stdout is a terminal
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub(super) sinks: EventSinkOptions,
}

#[derive(Debug, Args)]
pub(super) struct UntilArgs {
    #[command(flatten)]
    pub(super) flags: RunFlags,
    /// Run every ship in sequence, under one set of limits
    #[arg(long, conflicts_with_all = ["repo", "backlog", "server", "wave", "prd", "detach"], help_heading = "Items")]
    pub(super) all: bool,
    /// Print which items would start and why the others are held. Takes no lock and writes nothing
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Run in the background, and return when the wave has started
    #[arg(long, conflicts_with = "dry_run", help_heading = "Output")]
    detach: bool,
    #[command(flatten)]
    pub(super) output: OutputOptions,
}

#[derive(Debug, Args)]
#[command(mut_arg("server", |server| server.required(true)), mut_arg("seats_file", |file| file.required(true)))]
pub(super) struct UpArgs {
    #[command(flatten)]
    flags: RunFlags,
    #[command(flatten)]
    output: OutputOptions,
}

/// Parses the `arguments` that follow `gbfleet until`, for commands that run it indirectly.
pub(super) fn parse_until_arguments(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<(UntilArgs, ArgMatches)> {
    let command = UntilArgs::augment_args(clap::Command::new("gbfleet until"));
    let matches = command.no_binary_name(true).args_override_self(true).try_get_matches_from(arguments);
    let parsed = matches.and_then(|matches| Ok((UntilArgs::from_arg_matches(&matches)?, matches)));
    parsed.map_err(|error| convert_clap_error(&error))
}

/// Converts `error` to one line, without the usage text.
pub(super) fn convert_clap_error(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let lines = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let message = Vec::from_iter(lines).join(" ");
    Error::config(truncate_to_line(message.trim_prefix("error: "), 1000), "See `gbfleet until --help`")
}

pub(super) fn run_until(arguments: UntilArgs, variables: Variables) -> i32 {
    let UntilArgs { flags, all, dry_run, detach, output } = arguments;
    let (options, is_json) = (flags.into_options(RunMode::Until, variables), should_print_json(output.json));
    if detach {
        let result = detach::run_detached(&options.location, is_json);
        return result.unwrap_or_else(|error| report_error(error, is_json).exit);
    }
    // A dry run publishes no events.
    let sink_options = (!dry_run).then_some(output.sinks);
    run_with_report(options, sink_options, is_json, |options, sinks| match (all, dry_run) {
        (false, false) => run_wave(options, sinks, is_json),
        (false, true) => print_dry_run(options, is_json),
        (true, false) => until_all::run_ships(options, sinks, is_json),
        (true, true) => until_all::print_dry_runs(&options, is_json),
    })
}

pub(super) fn run_up(UpArgs { flags, output }: UpArgs, variables: Variables) -> i32 {
    let (options, is_json) = (flags.into_options(RunMode::Up, variables), should_print_json(output.json));
    run_with_report(options, Some(output.sinks), is_json, |options, sinks| run_wave(options, sinks, is_json))
}

/// Calls `run_command`, and prints a report in its place if it fails or panics. Returns the exit code.
fn run_with_report(
    options: RunOptions,
    sink_options: Option<EventSinkOptions>,
    is_json: bool,
    run_command: impl FnOnce(RunOptions, &mut EventSinks) -> Result<i32>,
) -> i32 {
    blocked_output::set_deadline(options.limits.deadline);
    let mut sinks = match sink_options.map(|sinks| sinks.open_sinks(&options.location.variables)).transpose() {
        Ok(sinks) => sinks.unwrap_or_default(),
        Err(error) => return report_error(error, is_json).exit,
    };
    let result = catch_unwind(AssertUnwindSafe(|| run_command(options, &mut sinks)))
        .unwrap_or_else(|_| Err(Error::internal("gbfleet panicked (see above); the next wave adopts its jobs")));
    let exit_code = result.unwrap_or_else(|error| {
        let report = Box::new(report_error(error, is_json));
        let exit_code = report.exit;
        sinks.publish_entry(&JournalEntry::WaveEnded { report });
        exit_code
    });
    sinks.flush_and_close(exit_code);
    exit_code
}

fn run_wave(options: RunOptions, sinks: &mut EventSinks, is_json: bool) -> Result<i32> {
    let location = options.location.clone();
    let mut progress = ProgressDisplay::new(location.variables.get("TERM").map(String::as_str));
    let mut on_entry = |entry: &JournalEntry| {
        progress.show_entry(entry);
        sinks.publish_entry(entry);
    };
    let report = block_on(startup::run_wave(options, WaveTask::RunItems, &mut on_entry))?;
    append_github_step_summary(&location);
    Ok(print_report(&report, &format_summary(&report, &location), report.exit, is_json))
}

fn print_dry_run(options: RunOptions, is_json: bool) -> Result<i32> {
    let (plan, notices) = block_on(startup::plan_dry_run(options))?;
    notices.iter().for_each(|notice| print_notice(notice));
    if is_json {
        let item_ids = Vec::from_iter(plan.immediate_starts.iter().map(|id| &**id));
        print_notice(&format!("would delegate {}: {}", item_ids.len(), item_ids.join(", ")));
        print_json(&plan)
    } else {
        write_stdout(&view::format_plan(&plan))
    }
    Ok(0)
}
