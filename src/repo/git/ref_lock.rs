//! Retrying a ref update while another process holds its lock file.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use backon::{BlockingRetryable, ExponentialBuilder};

use super::timeout::{self, ShutdownLevel};
use crate::model::{Error, ErrorKind, Result};

const REF_LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const SHUTDOWN_REF_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// A lock may be released between a failure and the check for it, so this many retries need no lock file.
const UNCONDITIONAL_RETRY_COUNT: usize = 2;

/// The lock files that can block an update of `reference`.
pub(super) fn list_lock_files(common_directory: &Path, reference: &str) -> Vec<PathBuf> {
    let names = [&format!("{reference}.lock"), "packed-refs.lock", "reftable/tables.list.lock"];
    names.map(|name| common_directory.join(name)).into()
}

/// Runs `update`, and retries it with exponential backoff while another process holds one of `lock_files`.
pub(super) fn retry_ref_update<T>(lock_files: &[PathBuf], update: impl FnMut() -> Result<T>) -> Result<T> {
    let (started_at, mut unlocked_failure_count) = (Instant::now(), 0);
    let is_retryable = |error: &Error| {
        let timeout = match timeout::get_shutdown_level() {
            None => REF_LOCK_TIMEOUT,
            Some(ShutdownLevel::Graceful) => SHUTDOWN_REF_LOCK_TIMEOUT,
            Some(ShutdownLevel::Forced) => Duration::ZERO,
        };
        // A stale lock would otherwise cost every update the whole timeout.
        let is_recent_lock = |path: &PathBuf| {
            let modified_at = path.metadata().ok().filter(fs::Metadata::is_file).and_then(|lock| lock.modified().ok());
            modified_at.is_some_and(|time| time.elapsed().unwrap_or_default() < REF_LOCK_TIMEOUT)
        };
        unlocked_failure_count += usize::from(!lock_files.iter().any(is_recent_lock));
        error.kind == ErrorKind::Internal
            && started_at.elapsed() < timeout
            && unlocked_failure_count <= UNCONDITIONAL_RETRY_COUNT
    };
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(25))
        .with_max_delay(Duration::from_secs(1))
        .without_max_times();
    update.retry(backoff).when(is_retryable).call()
}
