//! Retries operations on the shared ledger during an outage.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use tokio::{sync::watch, time::Instant};

use crate::model::{Error, ErrorKind, LEDGER_VARIABLE, Result};

/// The total timeout until a member is running, and its minimum afterwards.
const MIN_RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// The remaining timeout of an operation once the wave has been told to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
pub const RETRY_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(200)).without_max_times();

/// Clones share their state.
#[derive(Clone)]
pub struct RetryPolicy {
    /// A connection to a host that has disappeared returns no error, so each attempt needs a timeout.
    attempt_timeout: Duration,
    extended_timeout: Arc<OnceLock<Duration>>,
    is_stopping: watch::Sender<bool>,
}

impl RetryPolicy {
    pub(super) fn new(lease: Duration) -> Self {
        let attempt_timeout = (lease / 8).clamp(Duration::from_secs(4), Duration::from_secs(15));
        Self { attempt_timeout, extended_timeout: Arc::default(), is_stopping: watch::Sender::new(false) }
    }

    pub fn attempt_timeout(&self) -> Duration {
        self.attempt_timeout
    }

    pub fn get_total_timeout(&self) -> Duration {
        self.extended_timeout.get().map_or(MIN_RETRY_TIMEOUT, |&timeout| timeout.max(MIN_RETRY_TIMEOUT))
    }

    pub(super) fn extend_timeout(&self, timeout: Duration) {
        self.extended_timeout.get_or_init(|| timeout);
    }

    pub(super) fn begin_shutdown(&self) {
        self.is_stopping.send_replace(true);
    }

    pub(super) fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    /// Repeats `operation` while it fails with a transient error, until the total or the shutdown timeout.
    pub(super) async fn run_with_retry<T, F: Future<Output = sqlx::Result<T>>>(
        &self,
        operation: impl Fn() -> F,
    ) -> Result<T> {
        let (started_at, mut failure_count, mut last_error) = (Instant::now(), 0u32, None);
        let run_attempt = || async {
            tokio::time::timeout(self.attempt_timeout, operation()).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))
        };
        let attempts = run_attempt.retry(RETRY_BACKOFF).when(|error| {
            failure_count += 1;
            tracing::debug!(%error, failure_count, "shared ledger operation failed");
            if !matches!(error, sqlx::Error::PoolTimedOut) {
                last_error = Some(error.to_string());
            }
            // The first failure is always retried: this process may have been suspended during the attempt.
            is_transient_error(error) && (failure_count == 1 || started_at.elapsed() < self.get_total_timeout())
        });
        let shutdown_timeout = async {
            _ = self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await;
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
        };
        tokio::select! {
            result = attempts => match result {
                Ok(value) => return Ok(value),
                Err(error) if !is_transient_error(&error) => {
                    let message = format_args!("shared ledger operation failed: {error}");
                    return Err(Error::config(message, format_args!("Check --ledger or {LEDGER_VARIABLE}")));
                }
                Err(_) => {}
            },
            () = shutdown_timeout => {}
        }
        let (seconds, reason) = (started_at.elapsed().as_secs(), last_error.unwrap_or("no response".into()));
        Err(Error::new(
            ErrorKind::Unreachable,
            format_args!("connection to the shared ledger failed for {seconds} s: {reason}"),
            format_args!("Work is saved on the item branches. Check --ledger or {LEDGER_VARIABLE}, then run again"),
        ))
    }
}

fn is_transient_error(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => error.code().is_some_and(|code| match code.len() {
            // Postgres: a lost connection, a concurrent write, a standby, exhausted resources, or a restart.
            5 => ["08", "23505", "25", "40", "53", "55", "57", "58"].iter().any(|class| code.starts_with(class)),
            // SQLite: busy or locked.
            _ => code.parse().is_ok_and(|code: u32| matches!(code & 0xff, 5 | 6)),
        }),
        sqlx::Error::Io(error) => error.kind() != std::io::ErrorKind::InvalidData,
        sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_) | sqlx::Error::BeginFailed => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const LEASE: Duration = Duration::from_secs(60);

    /// Returns the error and the elapsed seconds of an operation that always fails with `create_error`.
    async fn run_failing(policy: &RetryPolicy, create_error: fn() -> sqlx::Error) -> (ErrorKind, u64) {
        let started_at = Instant::now();
        let error = policy.run_with_retry(|| async { Err::<(), _>(create_error()) }).await.unwrap_err();
        (error.kind, started_at.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn transient_error_is_retried_until_the_total_timeout() {
        let policy = RetryPolicy::new(LEASE);
        assert_eq!(run_failing(&policy, || sqlx::Error::BeginFailed).await, (ErrorKind::Unreachable, 10));
        policy.extend_timeout(LEASE);
        assert_eq!(run_failing(&policy, || sqlx::Error::BeginFailed).await, (ErrorKind::Unreachable, 60));
    }

    #[tokio::test(start_paused = true)]
    async fn shutdown_shortens_the_timeout() {
        let policy = RetryPolicy::new(LEASE);
        policy.begin_shutdown();
        assert_eq!(run_failing(&policy, || sqlx::Error::BeginFailed).await, (ErrorKind::Unreachable, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn permanent_error_is_not_retried() {
        assert_eq!(run_failing(&RetryPolicy::new(LEASE), || sqlx::Error::RowNotFound).await, (ErrorKind::Config, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn first_attempt_is_retried_after_it_exceeds_the_total_timeout() {
        let is_first = Cell::new(true);
        let operation = || async {
            if is_first.replace(false) {
                std::future::pending::<()>().await;
            }
            Ok(())
        };
        assert_eq!(RetryPolicy::new(2 * LEASE).run_with_retry(operation).await, Ok(()));
    }
}
