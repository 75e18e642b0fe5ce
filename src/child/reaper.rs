//! The reaper process: a keeper's parent, which kills the job's process tree if the keeper dies.
//!
//! It is a subreaper, so every orphan of a killed keeper becomes its child, whatever its session or environment.
//! It inherits the job's FIFOs, so a supervisor sees them close only once the whole tree is dead.

use std::{io, os::unix::process::CommandExt, path::Path, process::Command, time::Duration};

use nix::{
    errno::Errno,
    sys::{
        signal::{SigSet, Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

use super::{
    job_files::{EXIT_FILE, remove_fifos},
    protocol::KEEPER_SUBCOMMAND,
    system,
};
use crate::{
    model::{JobExit, PathContext, Result},
    util::json_file::write_json,
};

/// An exiting process reparents its children without a signal to the new parent.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs the keeper of `job_directory`, and returns when no process of the job is left.
pub(crate) fn run_reaper(job_directory: &Path) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD]);
    let result = match spawn_keeper(job_directory, &signals).with_path(job_directory) {
        Ok(keeper) => {
            wait_for_keeper(keeper, &signals);
            kill_orphans();
            Ok(())
        }
        Err(error) => write_json(&job_directory.join(EXIT_FILE), &Result::<JobExit>::Err(error)),
    };
    remove_fifos(job_directory);
    result
}

fn spawn_keeper(job_directory: &Path, signals: &SigSet) -> io::Result<Pid> {
    system::become_subreaper(c"job-reaper")?;
    signals.thread_block()?;
    let keeper = Command::new(system::get_own_executable()?)
        .arg0("gbfleet")
        .arg(KEEPER_SUBCOMMAND)
        .arg(job_directory)
        .spawn()?;
    Ok(Pid::from_raw(keeper.id() as i32))
}

/// Forwards termination signals to `keeper`, and resumes it if it is suspended, since it enforces the limits.
fn wait_for_keeper(keeper: Pid, signals: &SigSet) {
    loop {
        match waitpid(keeper, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED)) {
            Ok(WaitStatus::Stopped(..)) => _ = kill(keeper, Signal::SIGCONT),
            Ok(WaitStatus::StillAlive) => {
                if let Ok(signal) = signals.wait()
                    && signal != Signal::SIGCHLD
                {
                    let _ = kill(keeper, signal);
                }
            }
            Err(Errno::EINTR) => {}
            Ok(_) | Err(_) => return,
        }
    }
}

/// A keeper that exits normally leaves no orphans, and this then makes only one `waitpid` call.
fn kill_orphans() {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => {
                system::list_children().for_each(|orphan| _ = kill(orphan, Signal::SIGKILL));
                std::thread::sleep(POLL_INTERVAL);
            }
            Ok(_) | Err(Errno::EINTR) => {}
            Err(_) => return,
        }
    }
}
