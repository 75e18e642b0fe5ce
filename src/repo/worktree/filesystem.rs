//! File operations on directories that a child has written, which may contain symlinks, FIFOs and unreadable entries.

use std::{
    fs::{self, FileType},
    io::{self, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::{
    child::open_regular_file,
    model::{PathContext, Result},
};

const MAX_TEXT_FILE_BYTES: u64 = 64 << 20;

/// Empty if `path` is anything but a readable regular file.
pub(in crate::repo) fn read_regular_file(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = open_regular_file(path).and_then(|file| file.take(MAX_TEXT_FILE_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy_owned(bytes)
}

/// Unlike `Path::is_dir`, false for a symlink.
pub(in crate::repo) fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// A FIFO, socket or device.
pub(in crate::repo) fn is_special_file(file_type: FileType) -> bool {
    !(file_type.is_file() || file_type.is_dir() || file_type.is_symlink())
}

/// Whether no directory between `root` and the relative `path` is a symlink.
pub(in crate::repo) fn is_within(root: &Path, path: &Path) -> bool {
    !path.ancestors().skip(1).any(|ancestor| root.join(ancestor).components().as_path().is_symlink())
}

/// Adds the permission bits in `mode`.
pub(super) fn grant_permissions(path: &Path, mode: u32) -> Result<()> {
    let current = path.symlink_metadata().with_path(path)?.permissions().mode();
    if current & mode == mode {
        return Ok(());
    }
    fs::set_permissions(path, fs::Permissions::from_mode(current | mode)).with_path(path)
}

/// Gives the owner read and write access to everything under `root`.
pub(in crate::repo) fn grant_owner_access(root: &Path) -> Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let file_type = path.symlink_metadata().with_path(&path)?.file_type();
        if file_type.is_dir() {
            grant_permissions(&path, 0o700)?;
            pending.extend(fs::read_dir(&path).with_path(&path)?.flatten().map(|entry| entry.path()));
        } else if file_type.is_file() {
            grant_permissions(&path, 0o600)?;
        }
    }
    Ok(())
}

/// Deletes the file or directory at `path`, if there is one.
pub(in crate::repo) fn remove_path(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path)
            .or_else(|_| grant_owner_access(path).and_then(|()| fs::remove_dir_all(path).with_path(path))),
        _ => fs::remove_file(path).with_path(path),
    }
}

/// Deletes each of the relative `paths` under `root`, except those that a symlink would lead out of it.
pub(in crate::repo) fn remove_within<'a>(root: &Path, paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    paths.into_iter().filter(|path| is_within(root, path)).try_for_each(|path| remove_path(&root.join(path)))
}

pub(in crate::repo) fn remove_special_files(root: &Path) -> Result<()> {
    let entries = walkdir::WalkDir::new(root).follow_root_links(false).into_iter().flatten();
    let others = entries.filter(|entry| !entry.file_type().is_file() && !entry.file_type().is_dir());
    others.filter(|entry| !entry.path_is_symlink()).try_for_each(|entry| remove_path(entry.path()))
}

/// Copies the file or directory `source`, if it exists. A symlink under it is followed, unless `redirect_link`
/// returns a new destination for it.
pub(in crate::repo) fn copy_recursively(
    source: &Path,
    target: &Path,
    redirect_link: impl Fn(&Path) -> Option<PathBuf>,
) -> Result<()> {
    let mut entries = walkdir::WalkDir::new(source).follow_links(true).into_iter();
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        let relative_path = entry.path().strip_prefix(source).unwrap_or(Path::new(""));
        let copy: PathBuf = target.join(relative_path).components().collect();
        let create_parent = || copy.parent().map_or(Ok(()), fs::create_dir_all);
        if entry.depth() > 0
            && entry.path_is_symlink()
            && let Some(destination) = redirect_link(entry.path())
        {
            create_parent().and_then(|()| symlink(destination, &copy)).with_path(&copy)?;
            if entry.file_type().is_dir() {
                entries.skip_current_dir();
            }
        } else if entry.file_type().is_file() {
            create_parent().and_then(|()| fs::copy(entry.path(), &copy)).with_path(&copy)?;
        }
    }
    Ok(())
}
