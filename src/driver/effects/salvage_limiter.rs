//! Limits concurrent salvage, so that jobs that end together are saved in sequence.
//!
//! Concurrent salvages on too few cores all finish late. In sequence, the first item lands and its dependent starts
//! while the others are saved, which also staggers the ends of later jobs.

use std::{thread::available_parallelism, time::Duration};

use tokio::sync::{Semaphore, SemaphorePermit};

/// The longest that a slow salvage can delay another.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) struct SalvageLimiter(Semaphore);

impl SalvageLimiter {
    /// Leaves half of the cores free for landing and for starting jobs.
    pub fn new() -> Self {
        Self(Semaphore::new(available_parallelism().map_or(1, |core_count| core_count.get().div_ceil(2))))
    }

    /// Returns `None` after `PERMIT_TIMEOUT`. The caller then proceeds without a permit.
    pub async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        tokio::time::timeout(PERMIT_TIMEOUT, self.0.acquire()).await.ok()?.ok()
    }
}
