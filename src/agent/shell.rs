//! Runs a shell command for the model, with the endpoint's credentials removed from its environment.

use std::{
    io,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::AsyncReadExt,
    process::Command,
    time::{self, sleep},
};

use super::file_tools::ToolResult;
use crate::model::{KEY_VARIABLE, URL_VARIABLE};

/// Bytes kept from the start of the output. At least as many are kept from its end.
const RETAINED_OUTPUT_BYTES: usize = 64 << 10;
/// How long to keep reading after the command exits, since a process that left its group can hold the pipe open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Kills a command's process group when dropped.
struct ProcessGroupGuard(Option<u32>);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|leader| _ = killpg(Pid::from_raw(leader as i32), Signal::SIGKILL));
    }
}

/// Prevents the commands that this process runs from reading its environment, memory and stdout.
///
/// That also hides it from a supervisor's search for orphans, so a supervised process is killed when its keeper dies.
pub(super) fn protect_process(is_supervised: bool) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        nix::sys::prctl::set_dumpable(false)?;
        nix::sys::prctl::set_pdeathsig(is_supervised.then_some(Signal::SIGKILL))?;
    }
    let _ = is_supervised;
    Ok(())
}

/// Returns the output and the exit status. A non-zero status or a timeout is an `Err`.
pub(super) async fn run_script(script: &str, directory: &Path, timeout: Duration) -> ToolResult {
    let (status, output) = capture_output(script, directory, timeout).await.map_err(|error| format!("sh: {error}"))?;
    let output = String::from_utf8_lossy(&output);
    match status {
        Some(status) if status.success() => Ok(format!("{output}\n[{status}]")),
        Some(status) => Err(format!("{output}\n[{status}]")),
        None => Err(format!("{output}\n[stopped after {}]", humantime::format_duration(timeout))),
    }
}

async fn capture_output(
    script: &str,
    directory: &Path,
    timeout: Duration,
) -> io::Result<(Option<ExitStatus>, Vec<u8>)> {
    let (writer, mut reader) = tokio::net::unix::pipe::pipe()?;
    let writer = writer.into_blocking_fd()?;
    let mut child = Command::new("sh")
        .args(["-c", script])
        .current_dir(directory)
        .env_remove(KEY_VARIABLE)
        .env_remove(URL_VARIABLE)
        .env_remove("GBFLEET_API_KEY")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    tracing::debug!(pid = child.id(), ?timeout, "started a shell command");
    let (group, mut status, mut output) = (ProcessGroupGuard(child.id()), None, Vec::new());
    let (exit_sender, exit_receiver) = tokio::sync::oneshot::channel();
    let wait = async {
        status = time::timeout(timeout, child.wait()).await.ok();
        drop(group);
        let _ = exit_sender.send(());
    };
    let read = async {
        let mut chunk = vec![0; RETAINED_OUTPUT_BYTES];
        while let Ok(length @ 1..) = reader.read(&mut chunk).await {
            output.extend_from_slice(&chunk[..length]);
            if output.len() > 4 * RETAINED_OUTPUT_BYTES {
                output.splice(RETAINED_OUTPUT_BYTES..output.len() - RETAINED_OUTPUT_BYTES, "\n[…]\n".bytes());
            }
        }
    };
    let drain_deadline = async {
        let _ = exit_receiver.await;
        sleep(OUTPUT_DRAIN_TIMEOUT).await;
    };
    tokio::join!(wait, async {
        tokio::select! { () = read => {}, () = drain_deadline => {} }
    });
    Ok((status.transpose()?, output))
}
