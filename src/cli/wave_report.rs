//! Prints the final report of a wave, or of an error that prevented one.

use std::{fs::File, io::Write};

use super::{
    blocked_output,
    output::{print_error, print_json, print_notice, write_stderr, write_stdout},
    process::block_on,
};
use crate::{
    config::options::WaveLocation,
    model::{Error, Report},
    query, startup, view,
};

/// Prints `error`, and with `is_json` also its report. Returns the report.
pub(super) fn report_error(error: Error, is_json: bool) -> Report {
    print_error(&error);
    let report = Report::from(error);
    if is_json {
        print_json(&report);
    }
    report
}

/// Prints `summary`, and with `is_json` also `report`. Returns `exit_code`.
pub(super) fn print_report(report: &impl serde::Serialize, summary: &str, exit_code: i32, is_json: bool) -> i32 {
    if is_json {
        write_stderr(summary);
    }
    blocked_output::print_interruptibly(exit_code, || {
        if is_json { print_json(report) } else { write_stdout(&format!("\n{summary}")) }
    });
    exit_code
}

/// The summary of `report`, whose suggested commands select `location`.
pub(super) fn format_summary(report: &Report, location: &WaveLocation) -> String {
    let repo_flag = location.to_flags().into_iter().filter(|(name, _)| *name == "--repo");
    let git_command = format!("git{}", format_flags(repo_flag.map(|(_, directory)| ("-C", directory))));
    view::format_report_summary(report, &git_command, &format_flags(location.to_flags()))
}

/// Formats each flag as ` NAME VALUE`, quoted for a shell.
pub(super) fn format_flags(flags: impl IntoIterator<Item = (&'static str, String)>) -> String {
    flags.into_iter().filter_map(|(name, value)| Some(format!(" {name} {}", shlex::try_quote(&value).ok()?))).collect()
}

/// Under GitHub Actions, appends the report to the job summary. A failure does not change the exit code.
pub(super) fn append_github_step_summary(location: &WaveLocation) {
    let Some(path) = location.variables.get("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()) else { return };
    let report = block_on(async { query::query_report(&startup::build_query_target(location)?).await });
    let result = report.and_then(|report| {
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| writeln!(file, "{}", report.to_markdown())).map_err(Error::internal)
    });
    if let Err(error) = result {
        print_notice(&format!("failed to write the job summary to {path}: {}", error.message));
    }
}
