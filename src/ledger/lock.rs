//! The file lock that allows one supervisor per repository. The kernel releases it when its holder exits.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};

use crate::model::{Error, ErrorKind, PathContext, Result};

const LOCK_FILE_NAME: &str = "lock";
/// `doctor` holds the lock briefly, and so does a dead supervisor's child between fork and exec.
const BACKOFF: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(10);

#[derive(Debug)]
pub struct SupervisorLock {
    _file: File,
}

impl SupervisorLock {
    pub fn acquire_lock(state_directory: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(state_directory).with_path(state_directory)?;
        let path = state_directory.join(LOCK_FILE_NAME);
        let mut file = File::options().create(true).truncate(false).write(true).open(&path).with_path(&path)?;
        match (|| file.try_lock()).retry(BACKOFF).when(|error| matches!(error, TryLockError::WouldBlock)).call() {
            Ok(()) => file.set_len(0).and_then(|()| write!(file, "{}", std::process::id())).with_path(&path)?,
            Err(TryLockError::Error(error)) => return Err(error).with_path(&path),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).unwrap_or_default();
                let message = format!("another gbfleet (process {pid}) is running in this repo");
                let hint = "Wait for it, or stop it; `gbfleet until --dry-run` does not need the lock";
                return Err(Error::new(ErrorKind::Locked, message, hint));
            }
        }
        Ok(Self { _file: file })
    }

    /// Returns the process id of the supervisor that holds the lock, if any.
    pub fn find_holder_pid(state_directory: &Path) -> Option<String> {
        let path = state_directory.join(LOCK_FILE_NAME);
        let is_held = matches!(File::open(&path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
        is_held.then(|| fs::read_to_string(&path).unwrap_or_default())
    }
}
