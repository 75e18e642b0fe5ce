//! Polling for a condition. The simulation's test crate includes this file too.

use std::{
    thread,
    time::{Duration, Instant},
};

/// The limit of each wait. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls `condition` until it is true. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting for {description}");
        thread::sleep(POLL_INTERVAL);
    }
}
