//! Short commands that run without a keeper.

use std::{
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Output, Stdio},
    sync::mpsc,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tracing::debug;

use super::output::read_file_tail;
use crate::sandbox::SandboxPolicy;

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs `program`, unconfined, with the variables of `policy`. Returns what it printed within `PROBE_TIMEOUT`.
pub(crate) fn run_probe_command(program: &Path, arguments: &[&str], policy: &SandboxPolicy) -> String {
    let run_command = || -> io::Result<String> {
        let (directory, output) = (tempfile::tempdir()?, tempfile::NamedTempFile::new()?);
        let mut command = Command::new(program);
        policy.apply_variables(&mut command);
        command.args(arguments).current_dir(directory.path()).process_group(0);
        command.stdin(Stdio::null()).stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?);
        wait_with_timeout(PROBE_TIMEOUT, command.spawn()?);
        Ok(read_file_tail(output.path()))
    };
    debug!(program = %program.display(), ?arguments, "running probe command");
    run_command().inspect_err(|error| debug!(%error, "probe command failed")).unwrap_or_default()
}

/// Waits for `child`, which must lead its own process group. After `timeout`, kills the group and returns `None`.
pub(crate) fn wait_with_timeout(timeout: Duration, child: Child) -> Option<Output> {
    let (group, (sender, receiver)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    receiver.recv_timeout(timeout).inspect_err(|_| _ = killpg(group, Signal::SIGKILL)).ok()?.ok()
}
