//! A launchd user agent, which starts at an interval unless it is still running.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use super::manager::{STOP_TIMEOUT_SECONDS, ServiceManager, ServiceState, UNIT_MARKER, find_property};
use crate::{
    cli::external_program::ExternalProgram,
    model::{Error, Result},
    util::user_file::lock_directory,
};

const UNLOAD_TIMEOUT: Duration = Duration::from_secs(STOP_TIMEOUT_SECONDS + 10);
const UNLOAD_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Launchd {
    launchctl: ExternalProgram,
    home_directory: PathBuf,
}

impl Launchd {
    pub fn new(launchctl: ExternalProgram, home_directory: PathBuf) -> Self {
        Self { launchctl, home_directory }
    }

    fn run_launchctl(&self, command: &str, name: &str) -> Result<String> {
        self.launchctl.capture_stdout(&[command, &format!("{}/{}", get_user_domain(), format_label(name))])
    }

    fn get_log_path(&self, name: &str) -> PathBuf {
        self.home_directory.join(format!("Library/Logs/gbfleet/{name}.log"))
    }

    /// The output of `launchctl print`, or `None` if the agent is not loaded. Fails if launchd is unreachable.
    fn query_loaded_agent(&self, name: &str) -> Result<Option<String>> {
        let check_domain = |_| self.launchctl.capture_stdout(&["print", &get_user_domain()]).map(|_| None);
        self.run_launchctl("print", name).map(Some).or_else(check_domain)
    }
}

impl ServiceManager for Launchd {
    fn get_unit_path(&self, name: &str) -> PathBuf {
        self.home_directory.join(format!("Library/LaunchAgents/{}.plist", format_label(name)))
    }

    fn render_unit(&self, name: &str, command_line: &[String], interval_seconds: u64) -> String {
        let arguments = String::from_iter(command_line.iter().map(|text| format!("    {}\n", format_string(text))));
        let label = format_string(&format_label(name));
        let log_path = format_string(&self.get_log_path(name).to_string_lossy());
        format!(
            r#"<?xml version="1.0" encoding="UTF-8"?>
<!-- {UNIT_MARKER}. -->
<plist version="1.0">
<dict>
  <key>Label</key>{label}
  <key>ProgramArguments</key>
  <array>
{arguments}  </array>
  <key>RunAtLoad</key><true/>
  <key>StartInterval</key><integer>{interval_seconds}</integer>
  <key>ExitTimeOut</key><integer>{STOP_TIMEOUT_SECONDS}</integer>
  <key>StandardOutPath</key>{log_path}
  <key>StandardErrorPath</key>{log_path}
</dict>
</plist>
"#
        )
    }

    fn start_service(&self, name: &str) -> Result<()> {
        self.get_log_path(name).parent().map(lock_directory).transpose()?;
        self.stop_service(name)?;
        self.run_launchctl("enable", name)?;
        let unit_path = self.get_unit_path(name);
        self.launchctl.capture_stdout(&["bootstrap", &get_user_domain(), &unit_path.to_string_lossy()]).map(drop)
    }

    fn stop_service(&self, name: &str) -> Result<()> {
        if self.query_loaded_agent(name)?.is_none() {
            return Ok(());
        }
        // `bootout` can return, and even fail, while the wave is still saving its work.
        let (result, deadline) = (self.run_launchctl("bootout", name), Instant::now() + UNLOAD_TIMEOUT);
        while self.query_loaded_agent(name)?.is_some() {
            if Instant::now() > deadline {
                let message = format!("{} did not stop within {} s", format_label(name), UNLOAD_TIMEOUT.as_secs());
                return result.and(Err(Error::internal(message)));
            }
            std::thread::sleep(UNLOAD_POLL_INTERVAL);
        }
        Ok(())
    }

    fn reload_units(&self) -> Result<()> {
        Ok(())
    }

    fn query_state(&self, name: &str) -> Result<ServiceState> {
        let Some(text) = self.query_loaded_agent(name)? else {
            return Ok(ServiceState::Inactive { last_exit_code: None });
        };
        let last_exit_code =
            find_property(&text, "last exit code").and_then(|code| code.split(':').next()?.parse().ok());
        let is_running = find_property(&text, "state") == Some("running");
        Ok(if is_running { ServiceState::Running } else { ServiceState::Waiting { last_exit_code } })
    }

    fn format_log_command(&self, name: &str) -> String {
        format!("tail -f {}", shlex::try_quote(&self.get_log_path(name).to_string_lossy()).unwrap_or_default())
    }

    fn describe_availability(&self) -> &'static str {
        "The service runs while you are logged in and the machine is awake."
    }
}

fn format_label(name: &str) -> String {
    format!("gbfleet.{name}")
}

fn get_user_domain() -> String {
    format!("gui/{}", nix::unistd::getuid())
}

/// Formats `text` as a plist `<string>` element.
fn format_string(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\r', "&#13;");
    format!("<string>{escaped}</string>")
}
