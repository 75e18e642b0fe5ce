//! A pool of libgit2 handles. One landing needs about twenty, and opening one reads every config file.

use std::{
    fmt,
    ops::Deref,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use git2::Repository;

use crate::util::mutex::lock_mutex;

/// A handle caches objects, packs and config as it first read them, so it is reused only briefly.
const MAX_HANDLE_AGE: Duration = Duration::from_millis(500);
const MAX_IDLE_HANDLE_COUNT: usize = 4;

/// The idle handles of one repository, each with the time at which it was opened.
#[derive(Clone, Default)]
pub(super) struct HandlePool(Arc<Mutex<Vec<(Instant, Repository)>>>);

impl HandlePool {
    pub fn acquire_handle(&self, path: &Path) -> Result<PooledHandle, git2::Error> {
        let mut idle_handles = lock_mutex(&self.0);
        idle_handles.retain(|(opened_at, _)| opened_at.elapsed() < MAX_HANDLE_AGE);
        let idle = idle_handles.pop();
        drop(idle_handles);
        let entry = idle.map_or_else(|| Repository::open(path).map(|handle| (Instant::now(), handle)), Ok)?;
        Ok(PooledHandle { entry: Some(entry), pool: self.clone() })
    }
}

impl fmt::Debug for HandlePool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("HandlePool")
    }
}

/// Returns to its pool when it is dropped.
pub(super) struct PooledHandle {
    entry: Option<(Instant, Repository)>,
    pool: HandlePool,
}

impl Deref for PooledHandle {
    type Target = Repository;

    fn deref(&self) -> &Repository {
        &self.entry.as_ref().expect("only `drop` takes the entry").1
    }
}

impl Drop for PooledHandle {
    fn drop(&mut self) {
        let mut idle_handles = lock_mutex(&self.pool.0);
        if idle_handles.len() < MAX_IDLE_HANDLE_COUNT {
            idle_handles.extend(self.entry.take());
        }
    }
}
