//! This process's async runtime and executable path.

use crate::model::{Error, ErrorKind, Result};

/// Runs `future` on a new runtime.
pub(super) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().map_err(Error::internal)?;
    let result = runtime.block_on(future);
    // A blocked read of stdin, or a push that a second Ctrl-C abandoned, must not delay the exit.
    runtime.shutdown_background();
    result
}

/// The path of this executable, for a command line that another program runs.
pub(super) fn get_executable_path() -> Result<String> {
    let path = std::env::current_exe().map_err(Error::internal)?.into_os_string();
    path.into_string().map_err(|path| {
        Error::from_message(ErrorKind::Config, format_args!("the path of gbfleet, {path:?}, is not valid UTF-8"))
    })
}
