//! The services of the current user: their files, their state and their removal.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;

use super::{
    launchd::Launchd,
    manager::{ServiceManager, ServiceState, UNIT_MARKER},
    systemd::Systemd,
};
use crate::{
    cli::{
        external_program::ExternalProgram,
        output::{print_error, print_line},
    },
    config::find_user_directories,
    model::{Error, PathContext, Result, Variables},
    util::user_file::{lock_directory, replace_file},
};

pub(super) struct ServiceHost {
    manager: Box<dyn ServiceManager>,
    /// Contains one `SavedEnvironment` file per service. The sandbox hides it from child processes.
    environment_directory: PathBuf,
}

impl ServiceHost {
    pub fn detect_manager(variables: &Variables) -> Result<Self> {
        let find_program = |name| ExternalProgram::find_on_path(name, variables);
        let user = find_user_directories()?;
        let manager: Box<dyn ServiceManager> = if let Some(launchctl) = find_program("launchctl") {
            Box::new(Launchd::new(launchctl, user.home_dir().to_owned()))
        } else if let Some(systemctl) = find_program("systemctl") {
            Box::new(Systemd::new(systemctl, user.config_dir()))
        } else {
            let hint = "Run `gbfleet until` from cron instead";
            return Err(Error::config("neither systemctl nor launchctl is on PATH", hint));
        };
        Ok(Self { manager, environment_directory: user.config_dir().join("gbfleet/services") })
    }

    pub fn manager(&self) -> &dyn ServiceManager {
        &*self.manager
    }

    pub fn get_environment_path(&self, name: &str) -> PathBuf {
        self.environment_directory.join(format!("{name}.json"))
    }

    /// Fails if the unit file exists and gbfleet did not write it.
    pub fn is_installed(&self, name: &str) -> Result<bool> {
        let unit_path = self.manager.get_unit_path(name);
        match fs::read(&unit_path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(self.get_environment_path(name).exists()),
            Ok(bytes) if !String::from_utf8_lossy(&bytes).contains(UNIT_MARKER) => Err(Error::config(
                format_args!("{} was not written by gbfleet", unit_path.display()),
                "Remove the file, or pass another --name",
            )),
            result => result.map(|_| true).with_path(&unit_path),
        }
    }

    fn require_installed(&self, name: &str) -> Result<()> {
        let hint = "`gbfleet service status` lists the services";
        self.is_installed(name)?.ok_or_else(|| Error::config(format_args!("there is no service {name}"), hint))
    }

    fn list_service_names(&self) -> Vec<String> {
        let parse_name = |path: &Path| Some(path.file_name()?.to_str()?.strip_suffix(".json")?.to_owned());
        let entries = walkdir::WalkDir::new(&self.environment_directory).max_depth(1).sort_by_file_name();
        entries.into_iter().flatten().filter_map(|entry| parse_name(entry.path())).collect()
    }

    /// Returns the exit code: 0 if the service is known to be active, otherwise 1.
    pub fn print_state(&self, name: &str) -> i32 {
        let (exit_code, state) = match self.manager.query_state(name) {
            Ok(state) => (i32::from(matches!(state, ServiceState::Inactive { .. })), state.to_string()),
            Err(error) => (1, format!("unknown: {}", error.message)),
        };
        print_line(&format!("{name}: {state}\n  log: {}", self.manager.format_log_command(name)));
        exit_code
    }

    /// Prints the state of the service `name`, or of all services.
    pub fn print_status(&self, name: Option<String>) -> Result<i32> {
        name.iter().try_for_each(|name| self.require_installed(name))?;
        let names = name.map_or_else(|| self.list_service_names(), |name| vec![name]);
        if names.is_empty() {
            print_line("no service is installed");
        }
        Ok(names.iter().map(|name| self.print_state(name)).max().unwrap_or(0))
    }

    pub fn uninstall_service(&self, name: &str) -> Result<i32> {
        self.require_installed(name)?;
        let (unit_path, environment_path) = (self.manager.get_unit_path(name), self.get_environment_path(name));
        let stop_result = if unit_path.exists() { self.manager.stop_service(name) } else { Ok(()) };
        // Without this file no further wave starts, even if the manager was unreachable.
        remove_if_exists(&environment_path)?;
        print_line(&format!("removed {}", environment_path.display()));
        if let Err(error) = stop_result {
            print_error(&error.with_hint("A wave may still be running. Fix the error, then uninstall again"));
            return Ok(1);
        }
        remove_if_exists(&unit_path)?;
        print_line(&format!("removed {}", unit_path.display()));
        self.manager.reload_units().map(|()| 0)
    }
}

pub(super) fn write_private_file(path: &Path, text: &str) -> Result<()> {
    let _lock = lock_directory(path.parent().unwrap_or(path))?;
    // `replace_file` keeps an existing file's mode, and creates a new file with mode 600.
    remove_if_exists(path).and_then(|()| replace_file(path, text))
}

fn remove_if_exists(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_path(path),
    }
}
