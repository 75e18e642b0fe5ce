//! Writes output on a dedicated thread, so that a blocked terminal or a full pipe never blocks a wave.

use std::{
    sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError, mpsc},
    time::{Duration, Instant},
};

use crate::util::mutex::lock_mutex;

/// A destination counts as blocked once a write has taken this long.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);

/// All of a supervisor's output to stderr, in order.
pub static STDERR_QUEUE: LazyLock<OutputQueue> = LazyLock::new(OutputQueue::new);

type QueuedWrite = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
struct PendingWrites {
    pending_count: usize,
    /// When the current write started.
    started_at: Instant,
}

struct QueueState {
    pending: Mutex<PendingWrites>,
    drained: Condvar,
}

impl QueueState {
    fn lock_pending(&self) -> MutexGuard<'_, PendingWrites> {
        lock_mutex(&self.pending)
    }
}

/// Runs writes in the order of their submission.
pub struct OutputQueue {
    sender: mpsc::Sender<QueuedWrite>,
    shared: Arc<QueueState>,
}

impl Default for OutputQueue {
    fn default() -> Self {
        Self::new()
    }
}

impl OutputQueue {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::channel::<QueuedWrite>();
        let pending = Mutex::new(PendingWrites { pending_count: 0, started_at: Instant::now() });
        let shared = Arc::new(QueueState { pending, drained: Condvar::new() });
        let writer_shared = Arc::clone(&shared);
        std::thread::spawn(move || {
            for write in receiver {
                // The panic is printed, and later output must still follow it.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(write));
                let mut pending = writer_shared.lock_pending();
                *pending = PendingWrites { pending_count: pending.pending_count - 1, started_at: Instant::now() };
                if pending.pending_count == 0 {
                    writer_shared.drained.notify_all();
                }
            }
        });
        Self { sender, shared }
    }

    /// Never blocks.
    pub fn submit_write(&self, write: impl FnOnce() + Send + 'static) {
        let mut pending = self.shared.lock_pending();
        if pending.pending_count == 0 {
            pending.started_at = Instant::now();
        }
        pending.pending_count += usize::from(self.sender.send(Box::new(write)).is_ok());
    }

    pub fn is_blocked(&self) -> bool {
        let pending = *self.shared.lock_pending();
        pending.pending_count > 0 && pending.started_at.elapsed() >= BLOCKED_AFTER
    }

    /// Waits for all writes and returns `true`, or returns `false` once the destination is blocked.
    pub fn flush_unless_blocked(&self) -> bool {
        loop {
            let timeout = BLOCKED_AFTER.saturating_sub(self.shared.lock_pending().started_at.elapsed());
            if self.flush_within(timeout) {
                return true;
            } else if self.is_blocked() {
                return false;
            }
        }
    }

    /// Returns whether every write was done within `timeout`.
    pub fn flush_within(&self, timeout: Duration) -> bool {
        let pending = self.shared.lock_pending();
        let waited = self.shared.drained.wait_timeout_while(pending, timeout, |pending| pending.pending_count > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.pending_count == 0
    }
}
