//! Running the `git` program with no hooks and no terminal, under a timeout.

use std::{
    ffi::OsStr,
    io::{self, Seek, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    time::Instant,
};

use super::{
    error::{GitError, strip_url_credentials},
    timeout::{self, GitResource},
};
use crate::{
    model::{OWN_SECRET_VARIABLES, PathContext, Result, Sha},
    sandbox::SandboxPolicy,
};

/// Set by a git hook or alias that runs gbfleet. They would redirect git to another repository.
const REPOSITORY_VARIABLES: [&str; 8] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_NAMESPACE",
    "GIT_PREFIX",
];
const CONFIG_OVERRIDES: [&str; 6] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.filesRefLockTimeout=3000",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
];
const FSYNC_OPTIONS: [&str; 4] = ["-c", "core.fsync=committed,loose-object,reference", "-c", "core.fsyncMethod=batch"];

#[derive(Debug)]
pub(in crate::repo) struct GitCommand {
    command: Command,
    directory: PathBuf,
    input: Option<Vec<u8>>,
    sandbox: SandboxPolicy,
    resource: GitResource,
}

impl GitCommand {
    /// Runs unconfined in the user's repository. Its writes survive a power failure.
    pub fn in_checkout(root: &Path) -> Self {
        let mut command = Command::new("git");
        REPOSITORY_VARIABLES.iter().chain(&OWN_SECRET_VARIABLES).for_each(|name| _ = command.env_remove(name));
        Self::new(command, root).args(FSYNC_OPTIONS)
    }

    /// Runs on a slot's files. Both directories are explicit, so git never searches parent directories.
    /// `sandbox` confines it, since attributes that a child wrote can start filters.
    pub fn in_slot(worktree: &Path, git_directory: &Path, sandbox: &SandboxPolicy) -> Self {
        let mut command = Command::new("git");
        sandbox.apply_variables(&mut command);
        command.env("GIT_DIR", git_directory).env("GIT_WORK_TREE", worktree);
        let sandbox = sandbox.clone().with_writable([git_directory.to_owned()]);
        Self { sandbox, resource: GitResource::Slot(worktree.to_owned()), ..Self::new(command, worktree) }
    }

    fn new(mut command: Command, directory: &Path) -> Self {
        command.current_dir(directory);
        command.envs([("LC_ALL", "C"), ("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0")]);
        // It leaves the terminal's process group, so that Ctrl-C cannot interrupt a salvage.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.args(CONFIG_OVERRIDES.iter().flat_map(|setting| ["-c", setting]));
        let (directory, sandbox) = (directory.to_owned(), SandboxPolicy::default());
        Self { command, directory, input: None, sandbox, resource: GitResource::Checkout }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn with_input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: Some(bytes.into()), ..self }
    }

    /// `pipe` is the output of another git process.
    pub fn with_stdin(mut self, pipe: io::PipeReader) -> Self {
        self.command.stdin(pipe);
        Self { resource: GitResource::Pipe, ..self }
    }

    pub fn with_stdout(mut self, target: impl Into<Stdio>) -> Self {
        self.command.stdout(target);
        self
    }

    /// Accepts any exit status, for commands whose status is their result.
    pub fn capture_output(&mut self) -> Result<Output> {
        if let Some(input) = self.input.take() {
            let write_input = || {
                let mut file = tempfile::tempfile()?;
                file.write_all(&input).and_then(|()| file.rewind()).map(|()| file)
            };
            self.command.stdin(write_input().with_path(&std::env::temp_dir())?);
        }
        Ok(self.run_and_log()?)
    }

    pub fn read_bytes(mut self) -> Result<Vec<u8>> {
        let output = self.capture_output()?;
        Ok(self.check_status(output)?)
    }

    pub fn read_text(self) -> Result<String> {
        self.read_bytes().map(String::from_utf8_lossy_owned)
    }

    pub fn read_sha(self) -> Result<Sha> {
        Ok(self.read_text()?.trim().into())
    }

    pub fn run_to_completion(self) -> Result<()> {
        self.read_bytes().map(drop)
    }

    /// Runs a command that contacts the remote, with the network timeouts and without credential prompts.
    pub(super) fn read_remote_text(mut self) -> Result<String, GitError> {
        self.command.env("SSH_ASKPASS_REQUIRE", "never").env("GCM_INTERACTIVE", "never");
        self.resource = GitResource::Remote;
        let output = self.run_and_log()?;
        self.check_status(output).map(String::from_utf8_lossy_owned)
    }

    pub(super) fn create_exit_error(&self, output: &Output) -> GitError {
        GitError::from_output(self.get_subcommand(), output, &self.resource)
    }

    fn check_status(&self, output: Output) -> Result<Vec<u8>, GitError> {
        if output.status.success() { Ok(output.stdout) } else { Err(self.create_exit_error(&output)) }
    }

    fn run_and_log(&mut self) -> Result<Output, GitError> {
        let (started_at, result) = (Instant::now(), self.spawn_and_wait());
        tracing::debug!(
            arguments = strip_url_credentials(&Vec::from_iter(self.iter_arguments()).join(" ")),
            directory = %self.directory.display(),
            status = result.as_ref().map_or_else(GitError::to_string, |output| output.status.to_string()),
            duration = ?started_at.elapsed(),
            "git command"
        );
        result
    }

    fn spawn_and_wait(&mut self) -> Result<Output, GitError> {
        let (subcommand, directory, resource) = (self.get_subcommand(), &self.directory, &self.resource);
        let to_timeout_error = |timeout| {
            let (subcommand, directory, resource) = (subcommand.clone(), directory.clone(), resource.clone());
            GitError::Timeout { subcommand, directory, timeout, resource }
        };
        let to_process_error = |source| GitError::Process { directory: directory.clone(), source };
        timeout::check_responsive(resource).map_err(to_timeout_error)?;
        match self.sandbox.confine_command(&mut self.command).and_then(|()| self.command.spawn()) {
            Ok(child) => {
                timeout::wait_with_timeout(child, resource).map_err(to_timeout_error)?.map_err(to_process_error)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound && directory.is_dir() => Err(GitError::NotInstalled),
            Err(error) => Err(to_process_error(error)),
        }
    }

    /// The subcommand and its arguments, without the options before it.
    fn iter_arguments(&self) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
        let arguments = self.command.get_args().map(OsStr::to_string_lossy);
        arguments.skip_while(|argument| argument.starts_with('-') || argument.contains('='))
    }

    fn get_subcommand(&self) -> String {
        self.iter_arguments().next().unwrap_or_default().into()
    }
}
