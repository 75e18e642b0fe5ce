//! A copy of a check slot's caches, from which the output of an untrusted check is rolled back.
//!
//! Only files whose metadata changed since the last synchronization are copied. A copy keeps its
//! modification time, so builds stay incremental: a source file that differs from the snapshot's
//! tree was checked out after the snapshot's outputs were built.

use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::{
    model::{PathContext, Result},
    repo::worktree::filesystem::{is_directory, is_special_file, remove_path},
};

/// Hashes of the path and metadata of each worktree file that equals its copy in the snapshot.
pub(super) type FileFingerprints = HashSet<u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SyncDirection {
    /// From the worktree to the snapshot.
    Capture,
    /// From the snapshot to the worktree.
    Restore,
}

pub(super) struct CacheSnapshot<'a> {
    worktree: &'a Path,
    directory: &'a Path,
    /// The `--copy` paths, which may contain secrets.
    excluded: &'a [PathBuf],
}

impl<'a> CacheSnapshot<'a> {
    pub(super) fn new(worktree: &'a Path, directory: &'a Path, excluded: &'a [PathBuf]) -> Self {
        Self { worktree, directory, excluded }
    }

    /// Makes the target's `roots` equal the source's. It follows no symlink, and skips files with a `previous` fingerprint.
    pub(super) fn sync_roots(
        &self,
        direction: SyncDirection,
        roots: &[PathBuf],
        previous: &FileFingerprints,
    ) -> Result<FileFingerprints> {
        let (source_root, target_root) = match direction {
            SyncDirection::Capture => (self.worktree, self.directory),
            SyncDirection::Restore => (self.directory, self.worktree),
        };
        roots.iter().try_for_each(|root| create_parent_directories(target_root, root))?;
        let (mut pending, mut directories, mut fingerprints) = (roots.to_vec(), Vec::new(), FileFingerprints::new());
        while let Some(path) = pending.pop() {
            let (source, target) = (source_root.join(&path), target_root.join(&path));
            let (metadata, existing) = (source.symlink_metadata().with_path(&source)?, target.symlink_metadata().ok());
            if self.excluded.contains(&path) || is_special_file(metadata.file_type()) {
                remove_path(&target)?;
            } else if metadata.is_dir() {
                let names = sync_directory(&source, &metadata, &target, existing.as_ref())?;
                pending.extend(names.iter().map(|name| path.join(name)));
                directories.push((target, metadata));
            } else {
                let select_worktree_metadata = |existing: Metadata| match direction {
                    SyncDirection::Capture => metadata.clone(),
                    SyncDirection::Restore => existing,
                };
                let fingerprint =
                    existing.and_then(|existing| compute_fingerprint(&path, &select_worktree_metadata(existing)));
                if let Some(fingerprint) = fingerprint.filter(|fingerprint| previous.contains(fingerprint)) {
                    fingerprints.insert(fingerprint);
                    continue;
                }
                remove_path(&target)?;
                let copied = copy_entry(&source, &metadata, &target).with_path(&target)?;
                fingerprints.extend(compute_fingerprint(&path, &select_worktree_metadata(copied)));
            }
        }
        // npm compares the times of package directories with its lock file's.
        for (target, metadata) in directories {
            if target.metadata().with_path(&target)?.modified().ok() != metadata.modified().ok() {
                copy_modification_time(&metadata, &target).with_path(&target)?;
            }
        }
        Ok(fingerprints)
    }
}

/// Creates `target`, and removes its entries that `source` lacks. Returns the names in `source`.
fn sync_directory(
    source: &Path,
    metadata: &Metadata,
    target: &Path,
    existing: Option<&Metadata>,
) -> Result<HashSet<std::ffi::OsString>> {
    let list_names = |directory: &Path| -> Result<HashSet<_>> {
        fs::read_dir(directory)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            .with_path(directory)
    };
    let (names, mode) = (list_names(source)?, metadata.mode() | 0o700);
    let existing = existing.filter(|existing| existing.is_dir());
    if existing.is_none() {
        remove_path(target)?;
        fs::create_dir(target).with_path(target)?;
    }
    if existing.is_none_or(|existing| existing.mode() != mode) {
        fs::set_permissions(target, fs::Permissions::from_mode(mode)).with_path(target)?;
    }
    list_names(target)?.difference(&names).try_for_each(|name| remove_path(&target.join(name)))?;
    Ok(names)
}

/// Replaces any file or symlink among the ancestors of `path`, so that nothing is written outside `root`.
fn create_parent_directories(root: &Path, path: &Path) -> Result<()> {
    let parents: Vec<PathBuf> =
        path.ancestors().skip(1).map(|parent| root.join(parent).components().collect()).collect();
    for parent in parents.iter().rev().filter(|parent| !is_directory(parent)) {
        remove_path(parent)?;
        fs::create_dir(parent).with_path(parent)?;
    }
    Ok(())
}

/// Returns the metadata of the copy.
fn copy_entry(source: &Path, metadata: &Metadata, target: &Path) -> io::Result<Metadata> {
    if metadata.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else {
        fs::copy(source, target)?;
        copy_modification_time(metadata, target)?;
    }
    target.symlink_metadata()
}

fn copy_modification_time(metadata: &Metadata, target: &Path) -> io::Result<()> {
    File::open(target)?.set_modified(metadata.modified()?)
}

/// `None` if the file system's clock is so coarse that a later write could leave the same metadata.
fn compute_fingerprint(path: &Path, metadata: &Metadata) -> Option<u64> {
    if metadata.ctime_nsec() == 0 && metadata.ctime() + 2 >= jiff::Timestamp::now().as_second() {
        return None;
    }
    let mut hasher = DefaultHasher::new();
    (path, metadata.ino(), metadata.size(), metadata.mode()).hash(&mut hasher);
    (metadata.ctime(), metadata.ctime_nsec(), metadata.mtime(), metadata.mtime_nsec()).hash(&mut hasher);
    Some(hasher.finish())
}
