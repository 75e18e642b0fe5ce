//! The time source of the cluster client.

use std::time::{Duration, Instant};

pub trait Clock {
    /// Monotonic time since an arbitrary origin.
    fn get_uptime(&self) -> Duration;
    fn sleep_for(&self, duration: Duration) -> impl Future<Output = ()>;
}

pub struct SystemClock(Instant);

impl Default for SystemClock {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Clock for SystemClock {
    fn get_uptime(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep_for(&self, duration: Duration) -> impl Future<Output = ()> {
        tokio::time::sleep(duration)
    }
}
