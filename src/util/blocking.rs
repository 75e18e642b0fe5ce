//! Blocking calls from asynchronous code.

/// Runs `operation`, which may block and borrow. The runtime moves its other tasks to another thread meanwhile.
pub fn run_blocking<T>(operation: impl FnOnce() -> T) -> T {
    tokio::task::block_in_place(operation)
}
