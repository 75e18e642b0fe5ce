//! Removes `--ledger URL` from the command line, which every process on the machine can read.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use super::process::get_executable_path;
use crate::{
    cluster::DatabaseUrl,
    model::{Error, LEDGER_VARIABLE, Result},
};

const LEDGER_FLAG: &str = "--ledger";

/// If `arguments` has `--ledger`, re-executes the command with the URL in `GBFLEET_LEDGER` instead.
pub(super) fn move_ledger_url_to_environment(arguments: &[OsString]) -> Result<()> {
    let (mut remaining, mut retained, mut url) = (arguments.iter().skip(1), Vec::new(), None);
    while let Some(argument) = remaining.next() {
        match argument.to_str().and_then(|argument| argument.strip_prefix(LEDGER_FLAG)) {
            Some("") => url = Some(remaining.next().and_then(|url| url.to_str()).unwrap_or_default()),
            Some(suffix) if suffix.starts_with('=') => url = Some(&suffix[1..]),
            _ if argument == "--" => retained.extend([argument].into_iter().chain(&mut remaining)),
            _ => retained.push(argument),
        }
    }
    let Some(url) = url else { return Ok(()) };
    // Rejects the empty URL of an unset shell variable, which would give each machine its own wave and budget.
    DatabaseUrl::parse_url(url)?;
    let error = Command::new(get_executable_path()?).args(retained).env(LEDGER_VARIABLE, url).exec();
    Err(Error::internal(error).with_context("failed to re-execute gbfleet"))
}
