//! `gbfleet until --detach` and `gbfleet wait`.

use std::{
    io::{Read, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use clap::Args;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{
    output::{print_json, should_print_json, write_stderr, write_stdout},
    wave_report::{format_summary, print_report},
};
use crate::{
    config::options::{LocationOptions, WaveLocation},
    control,
    ledger::{Database, SupervisorLock},
    model::{Error, JournalEntry, PathContext, Result, Variables},
    startup::discover_repo,
};

const LOG_FILE_NAME: &str = "detached.log";
const START_POLL_INTERVAL: Duration = Duration::from_millis(20);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Args)]
pub(super) struct WaitArgs {
    #[command(flatten)]
    location: LocationOptions,
    /// Print the JSON report even if stdout is a terminal
    #[arg(long)]
    json: bool,
}

/// Reruns this command without `--detach` in a new session. Returns when that wave has started or has exited.
pub(super) fn run_detached(location: &WaveLocation, is_json: bool) -> Result<i32> {
    let repo = discover_repo(location)?;
    let (state_directory, git_directory) = (repo.get_state_directory(), repo.common_directory());
    let flag_count = std::env::args_os().take_while(|argument| argument != "--").count();
    let arguments = std::env::args_os().enumerate().skip(1);
    let arguments = arguments.filter(|(index, argument)| *index >= flag_count || argument != "--detach");
    let create_file =
        || tempfile::Builder::new().prefix("gbfleet-").tempfile_in(git_directory).with_path(git_directory);
    let (mut report, mut log) = (create_file()?, create_file()?);
    let mut command = Command::new(std::env::current_exe().with_path(Path::new("gbfleet"))?);
    command.args(arguments.map(|(_, argument)| argument)).stdin(Stdio::null());
    command.stdout(report.reopen().with_path(&state_directory)?).stderr(log.reopen().with_path(&state_directory)?);
    // SAFETY: `setsid` is async-signal-safe, and accesses no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut supervisor = command.spawn().with_path(Path::new("gbfleet"))?;
    let pid = supervisor.id();
    tracing::debug!(pid, "started a detached supervisor");
    while !(control::is_supervisor_listening(&state_directory)
        && SupervisorLock::find_holder_pid(&state_directory) == Some(pid.to_string()))
    {
        if let Some(status) = supervisor.try_wait().with_path(&state_directory)? {
            write_stderr(&read_captured_output(&mut log));
            write_stdout(&if is_json { read_captured_output(&mut report) } else { String::new() });
            return Ok(status.code().unwrap_or(1));
        }
        std::thread::sleep(START_POLL_INTERVAL);
    }
    let log_path = state_directory.join(LOG_FILE_NAME);
    log.persist(&log_path).map_err(|error| error.error).with_path(&log_path)?;
    write_stderr(&format!(
        "The wave is running as process {pid}, and logs to {}.\n\
         `gbfleet status` shows its progress, and `gbfleet wait` prints its report.\n",
        log_path.display()
    ));
    if is_json {
        print_json(&json!({"detached": true, "pid": pid, "log": log_path}));
    }
    Ok(0)
}

fn read_captured_output(file: &mut NamedTempFile) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = file.rewind().and_then(|()| file.read_to_end(&mut bytes)) {
        tracing::debug!(%error, "failed to read the detached supervisor's output");
    }
    String::from_utf8_lossy_owned(bytes)
}

/// Waits for the running wave, if any. Prints the most recent wave's report, and returns its exit code.
pub(super) async fn wait_for_wave(arguments: WaitArgs, variables: Variables) -> Result<i32> {
    let location = arguments.location.into_location(variables);
    let state_directory = discover_repo(&location)?.get_state_directory();
    while SupervisorLock::find_holder_pid(&state_directory).is_some() {
        tokio::time::sleep(EXIT_POLL_INTERVAL).await;
    }
    match Database::open_read_only(&state_directory).await?.load_recent_entries(1).await?.pop() {
        Some((_, JournalEntry::WaveEnded { report })) => {
            let summary = format_summary(&report, &location);
            Ok(print_report(&report, &summary, report.exit, should_print_json(arguments.json)))
        }
        Some(_) => Err(Error::internal("the last wave was killed before it wrote a report; the next adopts its work")),
        None => Err(Error::config("no wave has run in this repo", "Start one with `gbfleet until --detach`")),
    }
}
