//! The files of a job directory.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use crate::{model::Result, util::json_file::write_json};

pub(super) const SPEC_FILE: &str = "spec.json";
/// The child's stdin.
pub(super) const PROMPT_FILE: &str = "prompt.md";
/// A `Result<JobExit>`. The error means that the child could not be started.
pub(super) const EXIT_FILE: &str = "exit.json";
/// Overrides `KeeperSpec::token_limit`.
pub(super) const TOKEN_LIMIT_FILE: &str = "ceiling.json";
pub(super) const LOG_FILES: [&str; 2] = ["stdout.log", "stderr.log"];
/// Carries each `StopRequest` to the keeper.
pub(super) const CONTROL_FIFO: &str = "control";
/// Carries each `KeeperMessage` from the keeper.
pub(super) const MESSAGE_FIFO: &str = "news";

/// Sets the token count at which the keeper in `job_directory` stops its child if no supervisor reads its messages.
pub(crate) fn write_token_limit(job_directory: &Path, token_limit: u64) -> Result<()> {
    write_json(&job_directory.join(TOKEN_LIMIT_FILE), &token_limit)
}

pub(super) fn open_fifo_reader(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_NONBLOCK).open(path)
}

/// Fails if the FIFO has no reader.
pub(super) fn open_fifo_writer(path: &Path) -> io::Result<File> {
    File::options().write(true).custom_flags(O_NONBLOCK).open(path)
}

/// Opening a FIFO with no writer blocks, which would hang tools such as `tail` and `grep -r` in the log directory.
pub(super) fn remove_fifos(job_directory: &Path) {
    [CONTROL_FIFO, MESSAGE_FIFO].iter().for_each(|name| _ = fs::remove_file(job_directory.join(name)));
}

/// Opens `path` for reading, and fails if a child has replaced it with a symlink, a FIFO or a device.
pub(crate) fn open_regular_file(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
