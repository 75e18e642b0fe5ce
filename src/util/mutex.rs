//! Locks a mutex whose data stays valid if a holder panics.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: work must still be salvaged after another thread has panicked.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
