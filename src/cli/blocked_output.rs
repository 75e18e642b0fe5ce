//! Lets a command exit when its stdout or stderr is blocked. The wave has ended by then, and the ledger has the report.

use std::{
    os::fd::AsFd,
    sync::{OnceLock, mpsc},
    time::{Duration, Instant},
};

use nix::sys::{
    signal::{SigHandler, Signal, signal},
    stat::fstat,
};

use crate::{
    model::ExitReason,
    view::{OutputQueue, STDERR_QUEUE},
};

/// How long the report may block on stdout before signals take effect.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

static DEADLINE: OnceLock<Instant> = OnceLock::new();

/// After `deadline`, which is `--deadline`, the process no longer waits for blocked progress output.
pub(super) fn set_deadline(deadline: Option<Duration>) {
    if let Some(deadline) = deadline.and_then(|duration| Instant::now().checked_add(duration)) {
        let _ = DEADLINE.set(deadline);
    }
}

/// Waits until `queue` is flushed, a signal arrives or the deadline passes.
pub(super) fn flush_before_exit(queue: &OutputQueue, exit_code: i32) {
    if !queue.flush_unless_blocked() && !is_interrupted(exit_code) {
        restore_default_signal_actions();
        queue.flush_within(
            DEADLINE.get().map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now())),
        );
    }
}

/// Runs `print_report`. If that blocks, an interrupted process exits with `exit_code`, and any other can be signalled.
pub(super) fn print_interruptibly(exit_code: i32, print_report: impl FnOnce()) {
    let (_printing, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if finished.recv_timeout(REPORT_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            if is_interrupted(exit_code) {
                signal_hook::low_level::exit(exit_code);
            }
            restore_default_signal_actions();
        }
    });
    print_report();
}

/// If stdout and stderr are one file, waits for what is queued for stderr, so that they do not interleave.
pub(super) fn order_stdout_after_stderr() {
    let get_file_id = |descriptor| fstat(descriptor).map(|file| (file.st_dev, file.st_ino));
    let (stdout, stderr) = (std::io::stdout(), std::io::stderr());
    if get_file_id(stdout.as_fd()) == get_file_id(stderr.as_fd()) {
        STDERR_QUEUE.flush_within(Duration::MAX);
    }
}

fn is_interrupted(exit_code: i32) -> bool {
    exit_code >= ExitReason::Interrupted.to_exit_code()
}

/// A wave's signal handlers remain installed after it ends, and would otherwise discard signals.
fn restore_default_signal_actions() {
    for signal_kind in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the default action runs no code of this process.
        let _ = unsafe { signal(signal_kind, SigHandler::SigDfl) };
    }
}
