//! The command line: parses arguments, calls the library and prints results. It makes no decision about a wave.

mod add;
mod args;
mod blocked_output;
mod control;
mod dashboard;
mod demo;
mod detach;
mod doctor;
mod event_sinks;
mod external_program;
mod fleet;
mod gc;
mod help;
mod init;
mod items;
mod man_pages;
mod output;
mod plan;
mod process;
mod query;
mod redact_ledger_argument;
mod service;
mod ship;
mod surface;
mod terminal;
mod until;
mod until_all;
mod wave_report;

use std::{ffi::OsString, path::Path, process::ExitCode};

use clap::{CommandFactory, FromArgMatches};

use self::{
    args::{Cli, CliCommand},
    output::{print_error, print_json, should_print_json},
    process::block_on,
};
use crate::{
    child,
    config::options::RunMode,
    model::{ControlCommand, Error, ExitReason, ItemCommand, Report, Result, Variables},
    vendor,
    view::{self, STDERR_QUEUE},
};

pub fn main() -> ExitCode {
    run_with_arguments(std::env::args_os().collect())
}

/// Runs the command in `arguments`, whose first element is the program name.
pub fn run_with_arguments(arguments: Vec<OsString>) -> ExitCode {
    // gbfleet neither reads nor passes on a variable that is not valid UTF-8.
    let to_utf8 = |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
    let variables: Variables = std::env::vars_os().filter_map(to_utf8).collect();
    let exit_code = match &arguments[..] {
        [_, subcommand, job_directory] if subcommand == child::KEEPER_SUBCOMMAND => {
            let result = child::run_keeper(Path::new(job_directory), |name| vendor::create_parser(name, &variables));
            return ExitCode::from(to_exit_code(result.map(|()| 0)) as u8);
        }
        [_, subcommand]
            if subcommand == child::REAPER_SUBCOMMAND
                && let Some(job_directory) = std::env::var_os(child::JOB_MARKER_VARIABLE) =>
        {
            return child::run_reaper(Path::new(&job_directory)).map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS);
        }
        [_, subcommand, rest @ ..] if subcommand == vendor::AGENT_SUBCOMMAND => {
            match view::install_debug_log(&variables) {
                Ok(()) => return crate::agent::main(rest, &variables),
                Err(error) => to_exit_code(Err(error)),
            }
        }
        _ if let Err(error) = view::install_debug_log(&variables)
            .and_then(|()| redact_ledger_argument::move_ledger_url_to_environment(&arguments)) =>
        {
            print_error(&error);
            print_error_report(&arguments, error.clone());
            ExitReason::from(error.kind).to_exit_code()
        }
        _ => match parse_arguments(&arguments) {
            Ok(cli) => to_exit_code(run_command(cli.command, variables)),
            Err(error) => report_argument_error(&arguments, &error),
        },
    };
    blocked_output::flush_before_exit(&STDERR_QUEUE, exit_code);
    ExitCode::from(exit_code as u8)
}

fn parse_arguments(arguments: &[OsString]) -> Result<Cli, clap::Error> {
    Cli::from_arg_matches(&help::group_subcommands(Cli::command()).try_get_matches_from(arguments)?)
}

/// Returns the exit code.
fn run_command(command: CliCommand, variables: Variables) -> Result<i32> {
    use CliCommand::*;
    match command {
        Until(arguments) => Ok(until::run_until(*arguments, variables)),
        Up(arguments) => Ok(until::run_up(*arguments, variables)),
        Wait(arguments) => block_on(detach::wait_for_wave(arguments, variables)),
        Mcp(flags) => block_on(crate::mcp::serve_stdio(flags.into_options(RunMode::Mcp, variables))).map(|()| 0),
        Doctor(flags) => block_on(doctor::run_doctor(flags.into_options(RunMode::Until, variables))),
        Demo(arguments) => demo::run_demo(arguments, variables),
        Items(arguments) => block_on(items::run_items(arguments, variables)),
        Add(arguments) => add::run_add(arguments, variables),
        Init(checkout) => init::run_init(&checkout.into_location(variables)),
        Plan(arguments) => plan::run_plan(*arguments, variables),
        Status(arguments) => block_on(query::run_status(arguments, variables)),
        Show(arguments) => block_on(query::run_show(arguments, variables)),
        Logs(arguments) => block_on(query::run_logs(arguments, variables)),
        Diff(arguments) => block_on(query::run_diff(arguments, variables)),
        Report(arguments) => block_on(query::run_report(arguments, variables)),
        Stats(arguments) => block_on(query::run_stats(arguments, variables)),
        Retry(items) => block_on(control::send_item_command(items, ItemCommand::Retry, variables)),
        Approve(items) => block_on(control::send_item_command(items, ItemCommand::Approve, variables)),
        Say(arguments) => block_on(control::run_say(arguments, variables)),
        Stop(arguments) => block_on(control::run_stop(arguments, variables)),
        Pause(location) => block_on(control::send_wave_command(location, ControlCommand::Pause, variables)),
        Resume(location) => block_on(control::send_wave_command(location, ControlCommand::Resume, variables)),
        Set(arguments) => block_on(control::run_set(arguments, variables)),
        Fleet(arguments) => block_on(fleet::run_fleet_command(*arguments, variables)),
        Ship(command) => ship::run_ship_command(command, variables),
        Service(command) => service::run_service_command(command, variables),
        Surface(location) => block_on(surface::run_surface(location.into_location(variables))),
        Gc(arguments) => block_on(gc::run_gc(arguments, variables)),
        Completions(arguments) => Ok(man_pages::print_completions(arguments, Cli::command())),
        Man(arguments) => man_pages::run_man(arguments, Cli::command()),
    }
}

fn report_argument_error(arguments: &[OsString], error: &clap::Error) -> i32 {
    let _ = error.print();
    if error.use_stderr() {
        print_error_report(arguments, until::convert_clap_error(error));
    }
    error.exit_code()
}

/// `until` and `up` print a JSON report even for an invalid flag.
fn print_error_report(arguments: &[OsString], error: Error) {
    if arguments.get(1).is_some_and(|command| command == "until" || command == "up")
        && should_print_json(arguments.iter().any(|flag| flag == "--json"))
    {
        print_json(&Report::from(error));
    }
}

/// Prints the error, if `result` is one.
fn to_exit_code(result: Result<i32>) -> i32 {
    result.unwrap_or_else(|error| {
        print_error(&error);
        ExitReason::from(error.kind).to_exit_code()
    })
}
