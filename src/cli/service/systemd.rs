//! A systemd user service, which restarts after each wave with a delay.

use std::path::PathBuf;

use super::manager::{STOP_TIMEOUT_SECONDS, ServiceManager, ServiceState, UNIT_MARKER, find_property};
use crate::{cli::external_program::ExternalProgram, model::Result};

pub(super) struct Systemd {
    systemctl: ExternalProgram,
    config_directory: PathBuf,
}

impl Systemd {
    pub fn new(systemctl: ExternalProgram, config_directory: PathBuf) -> Self {
        Self { systemctl, config_directory }
    }

    fn run_systemctl(&self, arguments: &[&str], name: &str) -> Result<String> {
        self.systemctl.capture_stdout(&[&["--user"], arguments, &[&format_unit_name(name)]].concat())
    }
}

impl ServiceManager for Systemd {
    fn get_unit_path(&self, name: &str) -> PathBuf {
        self.config_directory.join("systemd/user").join(format_unit_name(name))
    }

    fn render_unit(&self, name: &str, command_line: &[String], interval_seconds: u64) -> String {
        let arguments = Vec::from_iter(command_line.iter().map(|argument| quote_argument(argument)));
        let command = arguments.join(" ").replacen('"', "\":", 1);
        format!(
            "# {UNIT_MARKER}.
[Unit]
Description=gbfleet waves ({name})
StartLimitIntervalSec=0

[Service]
Type=exec
# The colon keeps systemd from expanding variables.
ExecStart={command}
Restart=always
RestartSec={interval_seconds}
# Only the supervisor gets the signal, so that it can save its children's work.
KillMode=mixed
TimeoutStopSec={STOP_TIMEOUT_SECONDS}
SuccessExitStatus=143
# An out-of-memory kill of a child does not stop the service.
OOMPolicy=continue

[Install]
WantedBy=default.target
"
        )
    }

    fn start_service(&self, name: &str) -> Result<()> {
        self.reload_units()?;
        ["enable", "restart"].into_iter().try_for_each(|command| self.run_systemctl(&[command], name).map(drop))
    }

    fn stop_service(&self, name: &str) -> Result<()> {
        self.run_systemctl(&["disable", "--now"], name).map(drop)
    }

    fn reload_units(&self) -> Result<()> {
        self.systemctl.capture_stdout(&["--user", "daemon-reload"]).map(drop)
    }

    fn query_state(&self, name: &str) -> Result<ServiceState> {
        let text = self.run_systemctl(&["show", "--property=SubState,ExecMainCode,ExecMainStatus"], name)?;
        let status = find_property(&text, "ExecMainStatus").and_then(|status| status.parse::<i32>().ok());
        // `ExecMainCode` is `waitid`'s `si_code`: 0 if the process never ended, 1 for an exit, higher for a signal.
        let last_exit_code = match find_property(&text, "ExecMainCode") {
            None | Some("0") => None,
            Some("1") => status,
            Some(_) => status.map(|signal| 128 + signal),
        };
        Ok(match find_property(&text, "SubState").unwrap_or_default() {
            "running" => ServiceState::Running,
            state if state == "start" || state.starts_with("auto-restart") => ServiceState::Waiting { last_exit_code },
            _ => ServiceState::Inactive { last_exit_code },
        })
    }

    fn format_log_command(&self, name: &str) -> String {
        format!("journalctl --user -u {}", format_unit_name(name))
    }

    fn describe_availability(&self) -> &'static str {
        "The service stops when you log out, unless you run `loginctl enable-linger`."
    }
}

fn format_unit_name(name: &str) -> String {
    format!("gbfleet-{name}.service")
}

fn quote_argument(argument: &str) -> String {
    let escapes = [('\\', r"\\"), ('"', "\\\""), ('%', "%%"), ('\n', r"\n"), ('\r', r"\r"), ('\t', r"\t")];
    format!("\"{}\"", escapes.iter().fold(argument.to_owned(), |text, (raw, escaped)| text.replace(*raw, escaped)))
}
