//! gbfleet's own state files.

use std::path::Path;

use serde::{Serialize, de::DeserializeOwned};

use super::{
    error::{Error, PathContext, Result},
    files::{FileMode, read_bytes, write_atomically},
};

/// Replaces `path` atomically, with mode 0600.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value).map_err(Error::internal)?;
    write_atomically(path, &json, FileMode::Private).with_path(path)
}

/// Returns `None` if `path` is missing, unreadable or not a `T`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&read_bytes(path).ok()?).ok()
}
