//! Reading and writing index entries, and git's NUL-separated path lists.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    command::GitCommand,
    objects::ObjectStore,
    trees::{TreeChange, TreeEntry},
};
use crate::model::{Result, Sha};

/// A file's metadata as the index stores it, with each number truncated to 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::repo) struct FileStat {
    /// Seconds and nanoseconds.
    pub ctime: (u32, u32),
    pub mtime: (u32, u32),
    inode: u32,
    size: u32,
}

impl FileStat {
    pub fn from_metadata(metadata: &std::fs::Metadata) -> Self {
        Self {
            ctime: (metadata.ctime() as u32, metadata.ctime_nsec() as u32),
            mtime: (metadata.mtime() as u32, metadata.mtime_nsec() as u32),
            inode: metadata.ino() as u32,
            size: metadata.size() as u32,
        }
    }
}

impl ObjectStore {
    /// The files in the `index` file, by path. `None` if it cannot be read, or contains a submodule.
    pub(in crate::repo) fn read_index_stats(&self, index: &Path) -> Option<HashMap<Vec<u8>, FileStat>> {
        let index = git2::Index::open_ext(index, self.repository.object_format()).ok()?;
        let mut files = HashMap::with_capacity(index.len());
        for git2::IndexEntry { path, mode, ctime, mtime, ino, file_size, .. } in index.iter() {
            if mode == u32::from(git2::FileMode::Commit) {
                return None;
            }
            let [ctime, mtime] = [ctime, mtime].map(|time| (time.seconds() as u32, time.nanoseconds()));
            files.insert(path, FileStat { ctime, mtime, inode: ino, size: file_size });
        }
        Some(files)
    }
}

impl GitCommand {
    /// Runs this `diff-tree` or `diff-index` command on `revisions`. For trees in the user's repository,
    /// `ObjectStore::list_changes` needs no process.
    pub fn read_raw_diff(self, revisions: &[&Sha]) -> Result<Vec<TreeChange>> {
        let options = ["-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none"];
        let output = self.args(options).args(revisions.iter().map(|id| &***id)).read_bytes()?;
        let fields: Vec<&[u8]> = output.split(|&byte| byte == 0).collect();
        let parse_entry = |mode: &str, id: &str| {
            Some(TreeEntry { mode: i32::from_str_radix(mode, 8).ok().filter(|&mode| mode != 0)?, id: id.into() })
        };
        let parse_record = |[header, path]: &[&[u8]; 2]| {
            let header: Vec<&str> = str::from_utf8(header).ok()?.strip_prefix(':')?.split(' ').collect();
            let [old_mode, new_mode, old_id, new_id, _] = header[..] else { return None };
            let (old, new) = (parse_entry(old_mode, old_id), parse_entry(new_mode, new_id));
            Some(TreeChange { path: OsStr::from_bytes(path).into(), old, new })
        };
        Ok(fields.as_chunks().0.iter().filter_map(parse_record).collect())
    }

    /// Sets each path of the index to its entry, or removes it for `None`. `id_length` is that of the repository's ids.
    pub fn update_index(self, id_length: usize, entries: &[(PathBuf, Option<TreeEntry>)]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let removal = TreeEntry { mode: 0, id: Sha("0".repeat(id_length)) };
        let records = entries.iter().flat_map(|(path, entry)| {
            let TreeEntry { mode, id } = entry.as_ref().unwrap_or(&removal);
            [format!("{mode:o} {id}\t").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
        });
        self.args(["update-index", "-z", "--index-info"]).with_input(Vec::from_iter(records)).run_to_completion()
    }
}

pub(in crate::repo) fn join_paths<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}

pub(in crate::repo) fn split_paths(output: &[u8]) -> impl Iterator<Item = PathBuf> {
    output.split(|&byte| byte == 0).filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into())
}
