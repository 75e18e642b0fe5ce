//! The interface of a service manager.

use std::{fmt, path::PathBuf};

use crate::model::Result;

/// Identifies a unit file that gbfleet may replace or remove.
pub(super) const UNIT_MARKER: &str = "Written by gbfleet service install";
/// The time that a stopped wave has to save its work.
pub(super) const STOP_TIMEOUT_SECONDS: u64 = 120;

/// systemd or launchd, for the current user. `name` is the service's `--name`.
pub(super) trait ServiceManager {
    fn get_unit_path(&self, name: &str) -> PathBuf;
    /// `interval_seconds` is the delay between waves.
    fn render_unit(&self, name: &str, command_line: &[String], interval_seconds: u64) -> String;
    /// Starts the service now and at each login, replacing any running version.
    fn start_service(&self, name: &str) -> Result<()>;
    fn stop_service(&self, name: &str) -> Result<()>;
    /// Called after a unit file is removed.
    fn reload_units(&self) -> Result<()>;
    fn query_state(&self, name: &str) -> Result<ServiceState>;
    /// The shell command that shows the service's output.
    fn format_log_command(&self, name: &str) -> String;
    /// A sentence that says when services run.
    fn describe_availability(&self) -> &'static str;
}

#[derive(Clone, Copy)]
pub(super) enum ServiceState {
    Running,
    /// The next wave is scheduled.
    Waiting {
        last_exit_code: Option<i32>,
    },
    Inactive {
        last_exit_code: Option<i32>,
    },
}

impl fmt::Display for ServiceState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (text, last_exit_code) = match *self {
            Self::Running => ("running a wave", None),
            Self::Waiting { last_exit_code } => ("waiting for its next wave", last_exit_code),
            Self::Inactive { last_exit_code } => ("not running", last_exit_code),
        };
        formatter.write_str(text)?;
        last_exit_code.map_or(Ok(()), |code| write!(formatter, "; the last wave ended with exit {code}"))
    }
}

/// The value of the first `name=value` line of `text`.
pub(super) fn find_property<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut properties = text.lines().filter_map(|line| line.split_once('='));
    properties.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}
