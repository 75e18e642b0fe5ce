//! Applies signals and the deadline to running git commands, including during start-up, before the event loop runs.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::task::JoinSet;

use super::signals::SignalListener;
use crate::{
    model::{Error, ErrorKind, ExitReason, Report, Result},
    repo::{GitTimeouts, ShutdownLevel},
};

pub(crate) struct ShutdownListener {
    timeouts: Arc<GitTimeouts>,
    deadline: Option<Timestamp>,
    _listener: JoinSet<()>,
}

impl ShutdownListener {
    pub fn start_listening(wall_clock: Duration, deadline: Option<Timestamp>) -> Result<Self> {
        let timeouts = Arc::new(GitTimeouts::new(wall_clock, deadline));
        let (mut signals, mut listener, weak_timeouts) =
            (SignalListener::install_handlers()?, JoinSet::new(), Arc::downgrade(&timeouts));
        listener.spawn(async move {
            for level in [ShutdownLevel::Graceful, ShutdownLevel::Forced] {
                signals.wait_for_signal().await;
                weak_timeouts.upgrade().inspect(|timeouts| timeouts.begin_shutdown(level));
            }
        });
        Ok(Self { timeouts, deadline, _listener: listener })
    }

    /// Applies a shutdown that the core has begun.
    pub(super) fn notify_git(&self, is_forced: bool) {
        self.timeouts.begin_shutdown(if is_forced { ShutdownLevel::Forced } else { ShutdownLevel::Graceful });
    }

    /// The report of a start-up that failed with `error` after a signal or the deadline. Otherwise returns `error`.
    pub async fn report_failed_open(&self, error: Error, signals: &mut SignalListener) -> Result<Report> {
        if let Ok(signal) = tokio::time::timeout(Duration::ZERO, signals.wait_for_signal()).await {
            let report =
                Report::empty(ExitReason::Interrupted, format!("stopped by signal {signal}: {}", error.message));
            Ok(Report { exit: report.exit + signal, ..report })
        } else if error.kind != ErrorKind::Config && self.deadline.is_some_and(|deadline| deadline <= Timestamp::now())
        {
            Ok(Report::empty(ExitReason::Deadline, format!("the deadline passed: {}", error.message)))
        } else {
            Err(error)
        }
    }
}
