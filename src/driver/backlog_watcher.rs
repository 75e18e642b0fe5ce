//! Detects edits of the backlog. It scans only when the event loop handles an event, so it needs no timer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    backlog::Backlog,
    model::{Event, Item, Result},
    repo::Repo,
    util::blocking::run_blocking,
};

/// Progress events cause at most one scan in this interval.
const MIN_PROGRESS_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// A backlog with up to this many files is scanned on every event.
const MAX_FILES_PER_EVENT: usize = 100;
/// A larger one is scanned after this multiple of the last scan's duration, or sooner if a directory has changed.
const SCAN_BACKOFF_FACTOR: u32 = 30;

type ReadItems = Box<dyn Fn(&Backlog) -> Result<Vec<Arc<Item>>> + Send>;

pub(crate) struct BacklogWatcher {
    backlog: Backlog,
    read_items: ReadItems,
    repo: Repo,
    /// The branch that was checked out at the start. The backlog of another branch is not an edit.
    branch: Option<String>,
    fingerprint: String,
    /// The fingerprint of the backlog's directories at the last event, if `is_large`.
    shallow_fingerprint: String,
    scanned_at: Instant,
    scan_interval: Duration,
    is_large: bool,
}

impl BacklogWatcher {
    /// `fingerprint` must have been computed before the backlog was read.
    pub fn new(backlog: Backlog, fingerprint: String, repo: &Repo, read_items: ReadItems) -> Self {
        Self {
            is_large: backlog.count_files() > MAX_FILES_PER_EVENT,
            backlog,
            read_items,
            repo: repo.clone(),
            branch: repo.get_current_branch().ok().flatten(),
            fingerprint,
            shallow_fingerprint: String::new(),
            scanned_at: Instant::now(),
            scan_interval: Duration::ZERO,
        }
    }

    /// The event that the core must handle before `next_event`, if the backlog has changed.
    pub(super) fn detect_change(&mut self, next_event: &Event) -> Option<Event> {
        if matches!(next_event, Event::JobProgressed { .. }) && self.scanned_at.elapsed() < MIN_PROGRESS_SCAN_INTERVAL {
            return None;
        }
        if self.is_large {
            let previous = std::mem::replace(&mut self.shallow_fingerprint, self.backlog.compute_shallow_fingerprint());
            if previous == self.shallow_fingerprint && self.scanned_at.elapsed() < self.scan_interval {
                return None;
            }
        }
        self.scanned_at = Instant::now();
        let fingerprint = self.backlog.compute_fingerprint();
        self.scan_interval = self.scanned_at.elapsed() * SCAN_BACKOFF_FACTOR;
        if fingerprint == self.fingerprint || self.repo.get_current_branch().ok()? != self.branch {
            return None;
        }
        (self.fingerprint, self.is_large) = (fingerprint, self.backlog.count_files() > MAX_FILES_PER_EVENT);
        Some(match run_blocking(|| (self.read_items)(&self.backlog)) {
            Ok(items) => Event::BacklogChanged(items),
            Err(error) => Event::Notice(format!("reading the edited backlog failed, so the edit is ignored: {error}")),
        })
    }
}
