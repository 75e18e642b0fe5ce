//! `gbfleet plan`: generates a backlog from a specification, or adds `touches` and `after` to an existing one.

use std::{
    fmt::Display,
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Args;

use super::{
    add::DEFAULT_BACKLOG_NAME,
    output::{print_notice, write_stdout},
    process::block_on,
};
use crate::{
    backlog::{Backlog, PlanRequest},
    config::options::{RunFlags, RunMode, RunOptions, WaveLocation},
    model::{Error, ErrorKind, ExitReason, JobOutcome, JournalEntry, PathContext, Report, Result, Variables},
    startup::{self, WaveTask},
    util::{
        text::{decode_text, decode_text_strictly, pluralize, sanitize_text},
        user_file::replace_if_unchanged,
    },
    view::ProgressDisplay,
    wave,
};

const MAX_SOURCE_BYTES: u64 = 512 << 10;

#[derive(Debug, Args)]
pub(super) struct PlanArgs {
    /// Text file that describes what to build
    #[arg(value_name = "SPEC", required_unless_present = "annotate", conflicts_with = "annotate")]
    spec: Option<PathBuf>,
    /// Print the backlog with proposed `touches` and `after` fields for the items that have neither
    #[arg(long)]
    annotate: bool,
    /// Overwrite the --backlog file [default: BACKLOG.md]
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    flags: RunFlags,
}

pub(super) fn run_plan(PlanArgs { spec, force, flags, .. }: PlanArgs, variables: Variables) -> Result<i32> {
    let options = flags.into_options(RunMode::Until, variables).into_planning_options();
    let request = build_plan_request(spec.as_deref(), force, &options.location)?;
    if request.is_annotation && request.list_unordered_items()?.is_empty() {
        print_notice("Every open item already has `touches` or `after`.");
        return Ok(0);
    }
    let (path, original) = (request.backlog.path(), fs::read(request.backlog.path()).unwrap_or_default());
    let (report, response) = run_planning_wave(options, request.clone())?;
    let Some(response) = response.filter(|_| report.reason == ExitReason::Idle) else {
        print_notice(&format!("No plan was written: {}", report.detail));
        return Ok(report.exit.max(1));
    };
    let (text, items) = request.parse_response(&response)?;
    if request.is_annotation && !force {
        write_stdout(&sanitize_text(&text));
        print_notice("The backlog was not changed. Pass --force to write this proposal to it.");
    } else {
        // The plan cost tokens, so print it if it cannot be saved.
        write_backlog(path, &original, &text, force).inspect_err(|_| write_stdout(&sanitize_text(&text)))?;
        print_notice(&format!("Wrote {}. Review it, then run `gbfleet until --dry-run`.", path.display()));
    }
    let widths = wave::estimate_round_widths(&Vec::from_iter(items.into_iter().map(Arc::new)));
    let (item_count, round_count) = (pluralize(widths.iter().sum(), "open item"), pluralize(widths.len(), "round"));
    print_notice(&format!("{item_count} in {round_count}, with up to {} at once.", widths.iter().max().unwrap_or(&0)));
    Ok(0)
}

/// Without `spec`, the request is to annotate the existing backlog.
fn build_plan_request(spec: Option<&Path>, force: bool, location: &WaveLocation) -> Result<PlanRequest> {
    if location.has_remote_source() {
        let hint = "Omit --server, or pass a file to --backlog";
        return Err(Error::config("`gbfleet plan` requires a backlog file", hint));
    }
    let Some(spec) = spec else {
        let backlog = startup::load_project(location)?.backlog.filter(Backlog::is_native);
        let backlog = backlog
            .ok_or_else(|| Error::config("--annotate requires a Markdown checklist", "Pass one to --backlog"))?;
        return Ok(PlanRequest { source: read_source(backlog.path())?, backlog, is_annotation: true });
    };
    let path = match &location.backlog {
        Some(path) => path.clone(),
        None => startup::discover_repo(location)?.root().join(DEFAULT_BACKLOG_NAME),
    };
    if path.exists() && !force {
        let hint = "Pass another file to --backlog, or pass --force to replace it";
        return Err(Error::config(format_args!("{} exists", path.display()), hint));
    }
    let path = std::path::absolute(&path).with_path(&path)?;
    if !path.parent().is_some_and(Path::is_dir) {
        let message = format_args!("the parent directory of {} does not exist", path.display());
        return Err(Error::config(message, "Create the directory"));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(PlanRequest { source: read_source(spec)?, backlog: Backlog::new_checklist(path, name), is_annotation: false })
}

fn read_source(path: &Path) -> Result<String> {
    let create_error =
        |reason: &dyn Display| Error::from_message(ErrorKind::Config, reason).with_context(path.display());
    let byte_count = path.metadata().map_err(|error| create_error(&error))?.len();
    if byte_count > MAX_SOURCE_BYTES {
        let error = create_error(&format_args!("the size of {byte_count} bytes exceeds the limit of 512 KiB"));
        return Err(error.with_hint("Split the file, and plan each part separately"));
    }
    let bytes = fs::read(path).map_err(|error| create_error(&error))?;
    let text = decode_text_strictly(&bytes).filter(|text| !text.trim().is_empty());
    text.map(Into::into).ok_or_else(|| create_error(&"the file is empty, or is not valid UTF-8"))
}

/// Returns the wave's report, and the final message of its last completed job.
fn run_planning_wave(options: RunOptions, request: PlanRequest) -> Result<(Report, Option<String>)> {
    let mut progress = ProgressDisplay::new(options.location.variables.get("TERM").map(String::as_str));
    let mut response = None;
    let mut on_entry = |entry: &JournalEntry| {
        if let JournalEntry::JobEnded { exit: Some(exit), .. } = entry
            && let JobOutcome::Completed(message) = &exit.outcome
        {
            response = Some(message.clone());
        }
        // These entries describe branches and checks, which a plan does not use.
        if !matches!(entry, JournalEntry::Notice { .. } | JournalEntry::WaveStarted { .. }) {
            progress.show_entry(entry);
        }
    };
    let report = block_on(startup::run_wave(options, WaveTask::WritePlan(request), &mut on_entry))?;
    Ok((report, response))
}

fn write_backlog(path: &Path, original: &[u8], text: &str, may_replace: bool) -> Result<()> {
    if may_replace {
        return replace_if_unchanged(path, &decode_text(original), text);
    }
    fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())).with_path(path)
}
