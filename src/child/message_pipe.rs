//! The keeper's end of the message FIFO, which also detects whether a supervisor is reading it.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{job_files::open_fifo_reader, protocol::KeeperMessage};
use crate::model::JobProgress;

/// A supervisor that leaves a message unread for this long is suspended, and is not enforcing the hard budget.
const UNREAD_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) enum SupervisorState {
    /// If a message is unread, the state must be checked again at `recheck_at`.
    Reading {
        recheck_at: Option<Instant>,
    },
    DeadOrSuspended,
}

pub(super) struct MessagePipe {
    writer: File,
    path: PathBuf,
    /// `None` if the last write failed.
    last_sent_progress: Option<JobProgress>,
    /// When the oldest progress message that may be unread was written.
    unread_since: Option<Instant>,
}

impl MessagePipe {
    /// `writer` is the FIFO at `path`.
    pub fn new(writer: File, path: PathBuf) -> Self {
        Self { writer, path, last_sent_progress: None, unread_since: None }
    }

    pub fn send_message(&mut self, message: &KeeperMessage) -> io::Result<()> {
        self.writer.write_all(format!("\n{}\n", serde_json::to_string(message)?).as_bytes())
    }

    /// Makes the next `publish_progress` send a message even if nothing has changed.
    pub fn reset_progress(&mut self) {
        self.last_sent_progress = None;
    }

    /// Sends `progress` if it has changed.
    pub fn publish_progress(&mut self, progress: &JobProgress, now: Instant) -> SupervisorState {
        if self.unread_since.is_some() && !self.has_unread_messages() {
            self.unread_since = None;
        }
        if self.last_sent_progress.as_ref() != Some(progress) {
            let result = self.send_message(&KeeperMessage::Progress(progress.clone()));
            self.last_sent_progress = result.ok().map(|()| progress.clone());
            self.unread_since.get_or_insert(now);
        }
        let recheck_at = self.unread_since.map(|since| since + UNREAD_TIMEOUT);
        if self.last_sent_progress.is_none() || recheck_at.is_some_and(|at| at <= now) {
            SupervisorState::DeadOrSuspended
        } else {
            SupervisorState::Reading { recheck_at }
        }
    }

    /// The read end is open only during this call, so that a write still fails when the supervisor is dead.
    fn has_unread_messages(&self) -> bool {
        let Ok(reader) = open_fifo_reader(&self.path) else { return true };
        poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
    }
}
