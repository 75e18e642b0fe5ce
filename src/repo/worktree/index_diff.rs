//! How a slot's files differ from its saved index, according to their metadata alone.
//!
//! git would scan the whole tree for each command, and read every file that was checked out in the index's last
//! second. One walk that compares nanoseconds gives it the paths instead. No process can set a file's ctime.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs::{DirEntry, Metadata},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use crate::repo::git::index::FileStat;

/// Every other file, except in caches, is as git checked it out.
#[derive(Clone, Debug, Default)]
pub(in crate::repo) struct IndexDiff {
    pub modified: Vec<PathBuf>,
    pub(super) deleted: Vec<PathBuf>,
    /// A new directory represents everything in it.
    pub(super) added: Vec<PathBuf>,
    pub has_new_directory: bool,
    /// A file was modified within the second of its checkout, which git detects only by reading it.
    pub(super) has_racy_edit: bool,
}

impl IndexDiff {
    pub fn list_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.modified.iter().chain(&self.deleted).chain(&self.added)
    }
}

/// Builds an `IndexDiff` from the entries of a walk.
pub(super) struct IndexComparator {
    unvisited: HashMap<Vec<u8>, FileStat>,
    tracked_directories: HashSet<Vec<u8>>,
    /// The index's ctime. No child ran before it.
    saved_at: (u32, u32),
    /// `None` once metadata has proved insufficient.
    diff: Option<IndexDiff>,
    /// A reused buffer for the current entry's path.
    path: Vec<u8>,
}

impl IndexComparator {
    pub fn new(files: HashMap<Vec<u8>, FileStat>, index: &Metadata) -> Self {
        let mut tracked_directories = HashSet::from([Vec::new()]);
        for mut path in files.keys().map(Vec::as_slice) {
            loop {
                path = &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)];
                if tracked_directories.contains(path) {
                    break;
                }
                tracked_directories.insert(path.to_vec());
            }
        }
        let saved_at = FileStat::from_metadata(index).ctime;
        Self { unvisited: files, tracked_directories, saved_at, diff: Some(IndexDiff::default()), path: Vec::new() }
    }

    pub fn visit_entry(&mut self, directory: &Path, entry: &DirEntry) {
        if self.compare_entry(directory, entry).is_none() {
            self.diff = None;
        }
    }

    fn compare_entry(&mut self, directory: &Path, entry: &DirEntry) -> Option<()> {
        let (diff, name, parent) = (self.diff.as_mut()?, entry.file_name(), directory.as_os_str().as_bytes());
        self.path.clear();
        self.path.extend(parent.iter().chain(if parent.is_empty() { &b""[..] } else { b"/" }).chain(name.as_bytes()));
        let is_directory = entry.file_type().ok()?.is_dir();
        let Some(indexed) = (!is_directory).then(|| self.unvisited.remove(&self.path)).flatten() else {
            let is_tracked = is_directory && self.tracked_directories.contains(&self.path);
            if !is_tracked && self.tracked_directories.contains(parent) {
                diff.added.push(directory.join(name));
                diff.has_new_directory |= is_directory;
            }
            return Some(());
        };
        let actual = FileStat::from_metadata(&entry.metadata().ok()?);
        // With a coarse clock, or a git that stores only seconds, equal times prove nothing.
        if (actual == indexed && indexed.ctime >= self.saved_at) || (indexed.ctime.1 == 0 && actual.ctime.1 != 0) {
            return None;
        }
        if actual != indexed {
            diff.modified.push(directory.join(name));
            diff.has_racy_edit |= actual.mtime.0 == indexed.mtime.0;
        }
        Some(())
    }

    /// `None` if only git can compute the difference.
    pub fn into_diff(self) -> Option<IndexDiff> {
        let deleted = self.unvisited.into_keys().map(|path| OsString::from_vec(path).into()).collect();
        Some(IndexDiff { deleted, ..self.diff? })
    }
}
