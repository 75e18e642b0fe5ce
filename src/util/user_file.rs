//! Atomic replacement of a user's file, under a lock that excludes other gbfleet processes.

use std::{
    fs::{self, File},
    path::Path,
};

use super::{
    error::{Error, PathContext, Result},
    files::{self, FileMode},
};

/// Replaces `path` atomically, and keeps its mode.
pub fn replace_file(path: &Path, text: &str) -> Result<()> {
    files::write_atomically(path, text.as_bytes(), FileMode::ExistingOr(0o600)).with_path(path)
}

/// Creates `directory` if it is missing, and waits for its exclusive lock.
pub fn lock_directory(directory: &Path) -> Result<File> {
    let created =
        std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700).create(directory);
    created.and_then(|()| File::open(directory)).and_then(|lock| lock.lock().map(|()| lock)).with_path(directory)
}

/// Replaces `path` only if its text is still `expected`. This is for an edit that is too slow to make under the lock.
pub fn replace_if_unchanged(path: &Path, expected: &str, text: &str) -> Result<()> {
    let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let _lock = lock_directory(real_path.parent().unwrap_or(&real_path))?;
    if super::text::decode_text(&files::read_bytes(path).unwrap_or_default()) != expected {
        return Err(Error::config(
            format_args!("{} was modified by another process during the edit", path.display()),
            "Repeat the edit",
        ));
    }
    replace_file(&real_path, text)
}
