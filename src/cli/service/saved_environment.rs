//! The working directory and the variables that a service was installed with. The variables include credentials.

use std::{
    fmt::Display,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use serde::{Deserialize, Serialize};

use crate::{
    cli::process::get_executable_path,
    model::{Error, Result, Variables},
    startup::SESSION_VARIABLES,
};

const REINSTALL_HINT: &str = "Run `gbfleet service install` again";

#[derive(Serialize, Deserialize)]
pub(super) struct SavedEnvironment {
    /// The base of relative paths in the service's arguments.
    directory: PathBuf,
    variables: Variables,
}

impl SavedEnvironment {
    pub fn from_current_directory(variables: Variables) -> Result<Self> {
        Ok(Self { directory: std::env::current_dir().map_err(Error::internal)?, variables })
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let create_error = |suffix: &dyn Display| Error::config(format!("{}{suffix}", path.display()), REINSTALL_HINT);
        let bytes = fs::read(path).map_err(|error| create_error(&format_args!(": {error}")))?;
        if path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0) {
            return Err(create_error(&": others can read it").with_hint("Run chmod 600 on it"));
        }
        // The parser's message is omitted, because it could quote a credential.
        serde_json::from_slice(&bytes).map_err(|error| create_error(&format_args!(":{}: invalid JSON", error.line())))
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map(|text| text + "\n").map_err(Error::internal)
    }

    pub fn list_variable_names(&self) -> Vec<&str> {
        self.variables.keys().map(String::as_str).collect()
    }

    /// Replaces this process with `gbfleet until`, so that the manager's signal reaches the wave. Returns only on failure.
    pub fn exec_until(self, arguments: &[String], manager_variables: &Variables) -> Result<i32> {
        let session_variables = SESSION_VARIABLES.iter().filter_map(|name| manager_variables.get_key_value(*name));
        let mut command = Command::new(get_executable_path()?);
        command.arg("until").args(arguments).current_dir(&self.directory);
        let error = command.env_clear().envs(&self.variables).envs(session_variables).exec();
        Err(Error::config(format!("failed to start a wave in {}: {error}", self.directory.display()), REINSTALL_HINT))
    }
}
