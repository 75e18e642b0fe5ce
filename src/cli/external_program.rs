//! Runs a program from the user's `PATH`, such as tmux or systemctl.

use std::{
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::{
    model::{Error, PathContext, Result, Variables},
    util::text::truncate_to_line,
};

pub(super) struct ExternalProgram {
    name: &'static str,
    path: PathBuf,
}

impl ExternalProgram {
    pub fn find_on_path(name: &'static str, variables: &Variables) -> Option<Self> {
        which::which_in(name, variables.get("PATH"), "/").ok().map(|path| Self { name, path })
    }

    /// Fails unless the program exits with status 0.
    pub fn capture_stdout(&self, arguments: &[&str]) -> Result<String> {
        tracing::debug!(program = self.name, first_argument = arguments.first(), "running an external program");
        let output = Command::new(&self.path).args(arguments).stdin(Stdio::null()).output().with_path(&self.path)?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned());
        }
        let arguments = truncate_to_line(&arguments.join(" "), 100);
        let stderr = truncate_to_line(&String::from_utf8_lossy(&output.stderr), 400);
        Err(Error::internal(format_args!("`{} {arguments}` failed with {}: {stderr}", self.name, output.status)))
    }

    /// Replaces this process with the program. Returns only on failure.
    pub fn replace_process(&self, arguments: &[&str]) -> Result<()> {
        Err(Command::new(&self.path).args(arguments).exec()).with_path(&self.path)
    }
}
