//! Receives the signals that begin a graceful shutdown: SIGINT, SIGTERM, and SIGHUP unless it is ignored.

use nix::sys::signal::{SigHandler, Signal};
use tokio::signal::unix::{self, SignalKind};

use crate::model::{Error, Result};

#[derive(Debug)]
pub(crate) struct SignalListener(Vec<(i32, unix::Signal)>);

impl SignalListener {
    pub fn install_handlers() -> Result<Self> {
        // Only the first call can see the inherited disposition, since it installs a handler.
        static IS_UNDER_NOHUP: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        let is_under_nohup = *IS_UNDER_NOHUP.get_or_init(is_hangup_ignored);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()]
            .into_iter()
            .chain((!is_under_nohup).then_some(SignalKind::hangup()));
        kinds
            .map(|kind| Ok((kind.as_raw_value(), unix::signal(kind).map_err(Error::internal)?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Returns the signal's number.
    pub async fn wait_for_signal(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let received =
                self.0.iter_mut().find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            received.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}

fn is_hangup_ignored() -> bool {
    // SAFETY: ignoring a signal runs no code, and no handler of ours is installed yet.
    matches!(unsafe { nix::sys::signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }, Ok(SigHandler::SigIgn))
}
