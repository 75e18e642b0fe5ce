//! Mutual exclusion with `git gc`, through the `gc.pid` file that git itself uses for that.
//!
//! `git gc --prune=now` deletes each loose object that was unreachable when it started, even one that a
//! ref has pointed to since. So the lock is held from the first new object until a ref points to it.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use backon::{BlockingRetryable, ExponentialBuilder};

use super::{repository::Repo, timeout::get_shutdown_level};
use crate::{
    model::{PathContext, Result},
    util::mutex::lock_mutex,
};

/// git ignores an older `gc.pid`.
const MAX_PID_FILE_AGE: Duration = Duration::from_hours(12);
const GC_LOCK_TIMEOUT: Duration = Duration::from_mins(10);
const SHUTDOWN_GC_LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The number of this process's guards, by `gc.pid` path.
static GUARD_COUNTS: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());

/// While one exists, `git gc` refuses to start.
#[derive(Debug)]
pub struct GcGuard {
    pid_file: PathBuf,
}

impl Repo {
    /// Waits for a running `git gc` to exit. Guards of one process do not block each other.
    pub fn lock_gc(&self) -> Result<GcGuard> {
        let (pid_file, started_at) = (self.common_directory().join("gc.pid"), Instant::now());
        let try_lock = || {
            let mut counts = lock_mutex(&GUARD_COUNTS);
            let count = counts.entry(pid_file.clone()).or_default();
            if *count == 0 {
                create_pid_file(&pid_file)?;
            }
            *count += 1;
            Ok(())
        };
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(5))
            .with_max_delay(Duration::from_millis(500))
            .with_total_delay(Some(GC_LOCK_TIMEOUT))
            .without_max_times();
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::AlreadyExists;
        let should_retry = |error: &io::Error| {
            is_busy(error) && (get_shutdown_level().is_none() || started_at.elapsed() < SHUTDOWN_GC_LOCK_TIMEOUT)
        };
        let result = try_lock.retry(backoff).when(should_retry).call();
        let create_timeout_error =
            || io::Error::other(format!("`git gc` is still running after {} s", started_at.elapsed().as_secs()));
        result.map_err(|error| if is_busy(&error) { create_timeout_error() } else { error }).with_path(&pid_file)?;
        Ok(GcGuard { pid_file })
    }
}

impl Drop for GcGuard {
    fn drop(&mut self) {
        let mut counts = lock_mutex(&GUARD_COUNTS);
        let count = counts.entry(self.pid_file.clone()).or_insert(1);
        *count -= 1;
        if *count == 0 && is_own_pid_file(&self.pid_file) {
            // If this fails, git ignores the file once this process has exited.
            let _ = fs::remove_file(&self.pid_file);
        }
    }
}

fn get_hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

fn format_own_record() -> String {
    format!("{} {}", std::process::id(), get_hostname())
}

fn is_own_pid_file(pid_file: &Path) -> bool {
    fs::read_to_string(pid_file).is_ok_and(|record| record == format_own_record())
}

/// Fails with `AlreadyExists` while another process holds the lock.
fn create_pid_file(pid_file: &Path) -> io::Result<()> {
    if is_stale_pid_file(pid_file) {
        fs::remove_file(pid_file)?;
    }
    fs::File::create_new(pid_file)?.write_all(format_own_record().as_bytes())?;
    // A starting gc that has found no `gc.pid` renames `gc.pid.lock` over it.
    let is_starting = get_file_age(&pid_file.with_added_extension("lock")).is_some_and(|age| age.as_secs() < 5);
    if is_starting || !is_own_pid_file(pid_file) { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(()) }
}

fn get_file_age(path: &Path) -> Option<Duration> {
    Some(path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

/// The `pid` of a killed gc may have been reused by another program.
fn is_git_or_gbfleet(pid: u32) -> bool {
    use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};
    let (pid, Ok(mut system)) = (Pid::from_u32(pid), System::new()) else { return true };
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let process = system.process(pid).filter(|process| process.status() != ProcessStatus::Zombie);
    let name = process.map_or_default(|process| process.name().to_string_lossy());
    name.starts_with("git") || name.starts_with("gbfleet")
}

fn is_stale_pid_file(pid_file: &Path) -> bool {
    let (Some(age), Ok(record)) = (get_file_age(pid_file), fs::read_to_string(pid_file)) else { return false };
    match record.split_once(' ').and_then(|(pid, host)| Some((pid.parse::<u32>().ok()?, host.trim()))) {
        // A process on another host, such as a deleted container, cannot be inspected.
        Some((_, host)) if host != get_hostname() => age > GC_LOCK_TIMEOUT,
        Some((pid, _)) => age > MAX_PID_FILE_AGE || record == format_own_record() || !is_git_or_gbfleet(pid),
        None => true,
    }
}
