//! Process management that differs between Linux and macOS.
//!
//! Linux reparents orphans to the keeper and lists processes in `/proc`. macOS does neither, so there a keeper stops
//! only the child's process group.

use std::{
    collections::BTreeSet,
    ffi::CStr,
    fs, io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        signal::{SigHandler, Signal, kill, killpg, signal},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, getpid, setsid},
};

use super::process_tree::{ProcessInfo, add_descendants, list_processes};
use crate::model::{Error, Result};

const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns freed memory to the kernel. glibc retains it, as after a large index, and each fork copies its page tables.
pub(crate) fn release_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it frees only what the allocator holds unused, under the allocator's own locks.
    let _has_freed_any = unsafe { nix::libc::malloc_trim(0) };
}

pub(super) fn get_own_executable() -> io::Result<PathBuf> {
    // `/proc/self/exe` refers to the running program even after an upgrade has replaced its file.
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Adopts orphans, and starts a new session, so that Ctrl-C reaches the child only as a stop request.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(super) fn become_subreaper(process_name: &CStr) -> io::Result<()> {
    setsid()?;
    #[cfg(target_os = "linux")]
    {
        nix::sys::prctl::set_child_subreaper(true)?;
        nix::sys::prctl::set_name(process_name)?;
    }
    Ok(())
}

/// A child and its descendants.
#[derive(Debug)]
pub(super) struct SupervisedTree {
    root: Pid,
    status: Option<WaitStatus>,
    signalled: BTreeSet<Pid>,
}

impl SupervisedTree {
    pub(super) fn spawn_root(mut command: Command) -> io::Result<Self> {
        // A signal that cron or nohup ignored would stay ignored through exec.
        let reset_signals = || {
            for ignored in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGPIPE] {
                // SAFETY: the default disposition runs no code of ours.
                unsafe { signal(ignored, SigHandler::SigDfl) }?;
            }
            // Kills the child if the keeper and the reaper are killed together.
            #[cfg(target_os = "linux")]
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(())
        };
        // SAFETY: `reset_signals` makes only async-signal-safe calls.
        let child = unsafe { command.process_group(0).pre_exec(reset_signals) }.spawn()?;
        Ok(Self { root: Pid::from_raw(child.id() as i32), status: None, signalled: BTreeSet::new() })
    }

    /// The exit status of the root process, once it has exited.
    pub(super) fn status(&self) -> Option<WaitStatus> {
        self.status
    }

    /// Reaps the processes that have exited, and returns whether any is still alive.
    pub(super) fn reap_children(&mut self) -> bool {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Ok(status) if status.pid() == Some(self.root) => self.status = Some(status),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(_) => return !cfg!(target_os = "linux") && killpg(self.root, None).is_ok(),
            }
        }
    }

    /// Sends SIGTERM to each process once, or SIGKILL if `force`. Only the keeper's own children are signalled by id,
    /// since an id cannot be reused before its parent reaps it. Their children are then reparented to the keeper.
    pub(super) fn signal_processes(&mut self, force: bool) {
        let stop_signal = if force { Signal::SIGKILL } else { Signal::SIGTERM };
        let can_signal_group = self.status.is_none() || !cfg!(target_os = "linux");
        if (self.signalled.insert(self.root) || force) && can_signal_group {
            let _ = killpg(self.root, stop_signal);
        }
        for pid in list_children() {
            if self.signalled.insert(pid) || force {
                let _ = kill(pid, stop_signal);
            }
        }
    }
}

/// This process's live children.
pub(super) fn list_children() -> impl Iterator<Item = Pid> {
    let own_pid = getpid();
    list_processes().filter(move |process| process.parent == own_pid).map(|process| process.pid)
}

/// Kills the processes whose environment has `variable` set to `value`, and their descendants.
pub(super) fn kill_marked_processes(variable: &str, value: &Path) -> Result<()> {
    let marker = [variable.as_bytes(), b"=", value.as_os_str().as_bytes()].concat();
    let is_marked = |pid: Pid| {
        fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|environment| environment.split(|&byte| byte == 0).any(|entry| entry == marker))
    };
    let deadline = Instant::now() + KILL_TIMEOUT;
    let mut killed_pids: BTreeSet<Pid> = BTreeSet::new();
    loop {
        let processes: Vec<ProcessInfo> = list_processes().filter(|process| process.pid != getpid()).collect();
        // A killed process has no readable environment, so it is tracked by id until it exits.
        let is_any_exiting = processes.iter().any(|process| killed_pids.contains(&process.pid));
        let mut marked_pids: BTreeSet<Pid> =
            processes.iter().map(|process| process.pid).filter(|&pid| is_marked(pid)).collect();
        add_descendants(&mut marked_pids, &processes);
        if marked_pids.is_empty() && !is_any_exiting {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(Error::internal(format_args!(
                "processes of the job in {} are still running {} s after SIGKILL",
                value.display(),
                KILL_TIMEOUT.as_secs()
            )));
        }
        marked_pids.iter().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
        killed_pids.extend(marked_pids);
        std::thread::sleep(Duration::from_millis(10));
    }
}
