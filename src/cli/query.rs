//! `gbfleet status`, `show`, `logs`, `diff`, `report` and `stats`.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;
use serde_json::json;

use super::{
    dashboard,
    output::{is_color_enabled, print_json, print_notice, write_stdout},
};
use crate::{
    config::options::LocationOptions,
    model::{Error, Result, Variables},
    query::{self, ItemLogs, WaveWatcher},
    ships,
    startup::build_query_target,
    view::{LineStyle, StyledLine},
};

/// The number of items shown for each status category.
const MAX_ROWS_PER_GROUP: usize = 10;
const MAX_ROWS_PER_SHIP_GROUP: usize = 3;
/// `logs --follow` polls, because log files and the ledger send no change notifications.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Args)]
pub(super) struct StatusArgs {
    #[command(flatten)]
    location: LocationOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show a full-screen dashboard that updates continuously
    #[arg(long, conflicts_with = "json")]
    watch: bool,
    /// Show every ship
    #[arg(long, conflicts_with_all = ["watch", "repo", "backlog", "server", "wave"])]
    all: bool,
}

#[derive(Debug, Args)]
pub(super) struct ItemArgs {
    /// Id of the item
    id: String,
    #[command(flatten)]
    location: LocationOptions,
}

#[derive(Debug, Args)]
pub(super) struct ShowArgs {
    #[command(flatten)]
    item: ItemArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub(super) struct LogsArgs {
    #[command(flatten)]
    item: ItemArgs,
    /// Keep printing until the item finishes or requires user input
    #[arg(long, short)]
    follow: bool,
    /// Print the agent CLI's unprocessed output, including tool results
    #[arg(long)]
    raw: bool,
}

#[derive(Debug, Args)]
pub(super) struct ReportArgs {
    #[command(flatten)]
    location: LocationOptions,
    /// Write a self-contained HTML page
    #[arg(long, value_name = "FILE", group = "format")]
    html: Option<PathBuf>,
    /// Print Markdown
    #[arg(long, group = "format")]
    markdown: bool,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
}

#[derive(Debug, Args)]
pub(super) struct StatsArgs {
    #[command(flatten)]
    location: LocationOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Prints `lines` without truncation.
fn print_lines(lines: &[StyledLine], variables: &Variables) {
    print_truncated_lines(usize::MAX, lines, variables);
}

/// Prints `lines`, truncated to the terminal's width.
fn print_table(lines: &[StyledLine], variables: &Variables) {
    let columns = console::Term::stdout().size_checked().map(|(_, columns)| columns.into());
    print_truncated_lines(columns.unwrap_or(usize::MAX), lines, variables);
}

fn print_truncated_lines(width: usize, lines: &[StyledLine], variables: &Variables) {
    let has_color = is_color_enabled(variables);
    write_stdout(&lines.iter().map(|line| line.format_for_terminal(width, has_color) + "\n").collect::<String>());
}

pub(super) async fn run_status(arguments: StatusArgs, variables: Variables) -> Result<i32> {
    if arguments.all {
        return print_ships_status(arguments.json, &variables).await;
    }
    let location = arguments.location.into_location(variables);
    if arguments.watch {
        return dashboard::run_dashboard(&location).await;
    }
    match query::query_status(&build_query_target(&location)?).await? {
        status if arguments.json => print_json(&status),
        status => print_table(&status.render_lines(MAX_ROWS_PER_GROUP), &location.variables),
    }
    Ok(0)
}

/// Returns 1 if any ship is unreadable. The other ships are still shown.
async fn print_ships_status(is_json: bool, variables: &Variables) -> Result<i32> {
    let (mut ships, mut lines, mut exit_code) = (Vec::new(), Vec::new(), 0);
    for (name, location) in ships::list_ship_locations(variables)? {
        lines.extend([StyledLine::blank(), StyledLine::new(LineStyle::Heading, format!("== {name} =="))]);
        match async { query::query_status(&build_query_target(&location)?).await }.await {
            Ok(status) => {
                lines.extend(status.render_lines(MAX_ROWS_PER_SHIP_GROUP));
                ships.push(json!({"name": name, "status": status, "error": null}));
            }
            Err(error) => {
                lines.push(StyledLine::new(LineStyle::Alert, &error.message));
                ships.push(json!({"name": name, "status": null, "error": error.message}));
                exit_code = 1;
            }
        }
    }
    if is_json {
        print_json(&json!({"ships": ships}))
    } else {
        print_table(&lines[1..], variables)
    }
    Ok(exit_code)
}

pub(super) async fn run_show(ShowArgs { item, json }: ShowArgs, variables: Variables) -> Result<i32> {
    let location = item.location.into_location(variables);
    match query::query_item(&build_query_target(&location)?, &item.id).await? {
        history if json => print_json(&history),
        history => print_lines(&history.render_lines(), &location.variables),
    }
    Ok(0)
}

pub(super) async fn run_logs(LogsArgs { item, follow, raw }: LogsArgs, variables: Variables) -> Result<i32> {
    let location = item.location.into_location(variables);
    let (mut watcher, mut logs) = (WaveWatcher::new(&build_query_target(&location)?), ItemLogs::new(&item.id, raw));
    let (has_color, mut has_reader) = (is_color_enabled(&location.variables), true);
    loop {
        let mut on_line = |line: StyledLine| {
            has_reader &= writeln!(std::io::stdout(), "{}", line.format_for_terminal(usize::MAX, has_color)).is_ok()
        };
        if !(logs.read_new_lines(&mut watcher, &mut on_line).await? && follow && has_reader) {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if logs.is_empty() {
        print_notice(&format!("No agent has run for {0}. `gbfleet show {0}` shows the reason.", item.id));
    }
    Ok(0)
}

pub(super) async fn run_diff(item: ItemArgs, variables: Variables) -> Result<i32> {
    let location = item.location.into_location(variables);
    let diff = query::query_diff(&build_query_target(&location)?, &item.id).await?;
    print_notice(&diff.note);
    if !is_color_enabled(&location.variables) {
        write_stdout(&diff.patch);
        return Ok(0);
    }
    let get_style = |line: &str| match line.as_bytes().first() {
        Some(b'+') => LineStyle::Good,
        Some(b'-') => LineStyle::Alert,
        Some(b' ') => LineStyle::Plain,
        _ => LineStyle::Heading,
    };
    print_lines(
        &Vec::from_iter(diff.patch.lines().map(|line| StyledLine::new(get_style(line), line))),
        &location.variables,
    );
    Ok(0)
}

pub(super) async fn run_report(arguments: ReportArgs, variables: Variables) -> Result<i32> {
    let location = arguments.location.into_location(variables);
    let report = query::query_report(&build_query_target(&location)?).await?;
    match arguments.html {
        Some(file) => write_html_report(&file, &report.to_html())?,
        None if arguments.markdown => write_stdout(&report.to_markdown()),
        None if arguments.json => print_json(&report),
        None => print_table(&report.render_lines(MAX_ROWS_PER_GROUP), &location.variables),
    }
    Ok(0)
}

/// Overwrites `path` only if it is empty or an earlier report.
fn write_html_report(path: &Path, page: &str) -> Result<()> {
    let create_error = |reason: &dyn std::fmt::Display| {
        Error::config(format_args!("{}: {reason}", path.display()), "Pass another file to --html")
    };
    let is_foreign =
        |bytes: Vec<u8>| !bytes.is_empty() && !String::from_utf8_lossy(&bytes).contains("<title>gbfleet: ");
    if path.is_file() && fs::read(path).map_or(true, is_foreign) {
        return Err(create_error(&"the file exists, and is not a gbfleet report"));
    }
    fs::write(path, page).map_err(|error| create_error(&error))
}

pub(super) async fn run_stats(arguments: StatsArgs, variables: Variables) -> Result<i32> {
    let location = arguments.location.into_location(variables);
    match query::query_stats(&build_query_target(&location)?).await? {
        stats if arguments.json => print_json(&stats),
        stats => print_lines(&stats.render_lines(), &location.variables),
    }
    Ok(0)
}
