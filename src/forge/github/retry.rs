//! The deadline and the exponential backoff that all requests of one forge call share.

use std::{sync::Mutex, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, Retryable};
use tokio::time::Instant;

use super::error::ForgeError;
use crate::{
    model::{Error, ErrorKind},
    util::mutex::lock_mutex,
};

const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(MAX_RETRY_DELAY)
    .without_max_times();

/// The deadline, and the remaining delays. It is shared by reference because retried operations nest.
pub(super) struct RetryBudget(Mutex<(Instant, ExponentialBackoff)>);

impl RetryBudget {
    pub fn new() -> Self {
        Self(Mutex::new((Instant::now() + RETRY_TIMEOUT, BACKOFF.build())))
    }

    /// Returns the new deadline.
    pub fn extend_deadline(&self, extension: Duration) -> Instant {
        let (deadline, _) = &mut *lock_mutex(&self.0);
        *deadline += extension;
        *deadline
    }

    /// Returns `None` if the next delay would reach the deadline.
    fn take_next_delay(&self) -> Option<Duration> {
        let (deadline, delays) = &mut *lock_mutex(&self.0);
        delays.next().filter(|delay| Instant::now() + *delay < *deadline)
    }

    /// Repeats `attempt` while it fails with `Transient`. At the deadline, that error becomes `Fatal`.
    pub async fn run_with_retry<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T, ForgeError>
    where
        F: Future<Output = Result<T, ForgeError>>,
    {
        let delays = std::iter::from_fn(|| self.take_next_delay());
        match attempt.retry(delays).when(|error| matches!(error, ForgeError::Transient(_))).await {
            Err(ForgeError::Transient(cause)) => {
                let message = format!("GitHub requests failed for {} s: {cause}", RETRY_TIMEOUT.as_secs());
                Err(Error::new(ErrorKind::Unreachable, message, "Check the network, then run again").into())
            }
            result => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn transient_failures_back_off_exponentially_until_the_deadline() {
        let (started_at, mut attempt_times) = (Instant::now(), Vec::new());
        let attempt = || {
            attempt_times.push(started_at.elapsed().as_millis());
            async { Err::<(), _>(ForgeError::Transient("502".into())) }
        };
        let result = RetryBudget::new().run_with_retry(attempt).await;
        std::assert_matches!(result, Err(ForgeError::Fatal(Error { kind: ErrorKind::Unreachable, .. })));
        assert_eq!(attempt_times, [0, 500, 1500, 3500, 7500, 15_500, 31_500, 61_500, 91_500]);
        assert!((RETRY_TIMEOUT - MAX_RETRY_DELAY..=RETRY_TIMEOUT).contains(&started_at.elapsed()));
    }
}
