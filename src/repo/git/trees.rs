//! Reading, comparing and editing trees in this process. Each `tree` parameter names a commit or a tree.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use git2::{FileMode, ObjectType, Tree, build::TreeUpdateBuilder};

use super::objects::{ObjectStore, to_sha};
use crate::model::{Result, Sha};

/// A larger file is not read into memory.
pub(in crate::repo) const MAX_BLOB_BYTES: usize = 64 << 20;

/// Each file's path from the repository root, and its content.
pub type FileContents = Vec<(String, Vec<u8>)>;

/// A file, symlink, directory or submodule in a tree or an index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::repo) struct TreeEntry {
    pub id: Sha,
    pub mode: i32,
}

impl TreeEntry {
    pub fn new(id: Sha, mode: FileMode) -> Self {
        Self { id, mode: mode.into() }
    }

    fn from_git(entry: &git2::TreeEntry<'_>) -> Self {
        Self { id: to_sha(entry.id()), mode: entry.filemode() }
    }

    pub fn has_mode(&self, mode: FileMode) -> bool {
        self.mode == i32::from(mode)
    }

    /// `None` for a directory or a submodule.
    pub fn get_blob_id(&self) -> Option<&Sha> {
        (!self.has_mode(FileMode::Tree) && !self.has_mode(FileMode::Commit)).then_some(&self.id)
    }
}

/// A file, symlink or submodule that differs between two trees.
#[derive(Clone, Debug)]
pub(in crate::repo) struct TreeChange {
    pub path: PathBuf,
    pub old: Option<TreeEntry>,
    pub new: Option<TreeEntry>,
}

impl ObjectStore {
    /// The paths of `list_changes`, for display and comparison. One that is not UTF-8 cannot be looked up again.
    pub(in crate::repo) fn list_changed_paths(&self, from: &Sha, to: &Sha) -> Result<BTreeSet<String>> {
        Ok(self.list_changes(from, to)?.iter().map(|change| change.path.to_string_lossy().into()).collect())
    }

    /// Sorted by path. Unlike libgit2's diff, it does not read directories that are equal.
    pub(in crate::repo) fn list_changes(&self, from: &Sha, to: &Sha) -> Result<Vec<TreeChange>> {
        let mut changes: BTreeMap<Vec<u8>, [Option<TreeEntry>; 2]> = BTreeMap::new();
        let mut pending = vec![(Vec::new(), [Some(self.find_tree(from)?), Some(self.find_tree(to)?)])];
        while let Some((directory, sides)) = pending.pop() {
            let mut subtrees: BTreeMap<Vec<u8>, [Option<Tree<'_>>; 2]> = BTreeMap::new();
            for (side, tree) in sides.iter().enumerate() {
                for entry in tree.iter().flatten() {
                    let other = sides[1 - side].as_ref().and_then(|other| other.get_name_bytes(entry.name_bytes()));
                    if other.is_some_and(|other| (other.id(), other.filemode()) == (entry.id(), entry.filemode())) {
                        continue;
                    }
                    let mut path = [&directory, entry.name_bytes()].concat();
                    if entry.kind() == Some(ObjectType::Tree) {
                        path.push(b'/');
                        subtrees.entry(path).or_default()[side] = Some(self.repository.find_tree(entry.id())?);
                    } else {
                        changes.entry(path).or_default()[side] = Some(TreeEntry::from_git(&entry));
                    }
                }
            }
            pending.extend(subtrees);
        }
        let to_change =
            |(path, [old, new]): (_, [_; 2])| TreeChange { path: OsString::from_vec(path).into(), old, new };
        Ok(changes.into_iter().map(to_change).collect())
    }

    pub(in crate::repo) fn find_entry(&self, tree: &Sha, path: impl AsRef<Path>) -> Option<TreeEntry> {
        Some(TreeEntry::from_git(&self.find_tree(tree).ok()?.get_path(path.as_ref()).ok()?))
    }

    /// Whether `tree` has a file, directory or submodule at `path`.
    pub fn has_path(&self, tree: &Sha, path: &Path) -> bool {
        self.find_entry(tree, path).is_some()
    }

    /// As `find_entry`, but `None` for a directory or a submodule.
    pub(in crate::repo) fn find_blob_entry(&self, tree: &Sha, path: &str) -> Option<TreeEntry> {
        self.find_entry(tree, path).filter(|entry| entry.get_blob_id().is_some())
    }

    /// The result differs between two trees if the content at any of `paths` does.
    pub(in crate::repo) fn list_entry_ids(&self, tree: &Sha, paths: &[String]) -> Vec<Option<Sha>> {
        paths.iter().map(|path| Some(self.find_entry(tree, path)?.id)).collect()
    }

    /// The files at `paths`, and those directly in them. Empty if the latter exceed `MAX_BLOB_BYTES` in total.
    pub(in crate::repo) fn read_files(&self, tree: &Sha, paths: &[String]) -> FileContents {
        let (mut files, mut total_bytes) = (Vec::new(), 0);
        for path in paths {
            files.extend(self.read_file(tree, path).map(|content| (path.clone(), content)));
            let directory = self.find_entry(tree, path).and_then(|entry| self.find_tree(&entry.id).ok());
            for entry in directory.iter().flatten().filter(|entry| entry.filemode() != i32::from(FileMode::Link)) {
                let (Ok(name), Ok(blob)) = (entry.name(), self.repository.find_blob(entry.id())) else { continue };
                total_bytes += blob.size();
                if total_bytes > MAX_BLOB_BYTES {
                    return Vec::new();
                }
                files.push((format!("{path}/{name}"), blob.content().to_vec()));
            }
        }
        files
    }

    /// `None` if the file is missing or over `MAX_BLOB_BYTES`.
    pub fn read_file(&self, tree: &Sha, path: &str) -> Option<Vec<u8>> {
        self.read_small_blob(&self.find_blob_entry(tree, path)?.id, MAX_BLOB_BYTES)
    }

    /// `None` if the blob is over `max_bytes`, or cannot be read.
    pub(in crate::repo) fn read_small_blob(&self, id: &Sha, max_bytes: usize) -> Option<Vec<u8>> {
        let id = self.parse_oid(id).ok()?;
        self.repository.odb().ok()?.read_header(id).ok().filter(|(size, _)| *size <= max_bytes)?;
        Some(self.repository.find_blob(id).ok()?.content().to_vec())
    }

    /// The names in `directory`. An empty `directory` is the root.
    pub fn list_directory(&self, tree: &Sha, directory: &str) -> Vec<String> {
        let subtree = if directory.is_empty() {
            Some(tree.clone())
        } else {
            self.find_entry(tree, directory).map(|entry| entry.id)
        };
        let list_names = |tree: Tree<'_>| tree.iter().filter_map(|entry| entry.name().ok().map(Into::into)).collect();
        subtree.and_then(|subtree| self.find_tree(&subtree).ok()).map_or_default(list_names)
    }

    /// The path and id of each non-directory entry, at any depth, for which `is_selected(name, is_submodule)` holds.
    pub(in crate::repo) fn find_entries(
        &self,
        tree: &Sha,
        is_selected: impl Fn(&str, bool) -> bool,
    ) -> Result<Vec<(String, Sha)>> {
        let (mut entries, mut pending) = (Vec::new(), vec![(String::new(), self.find_tree(tree)?)]);
        while let Some((directory, tree)) = pending.pop() {
            for entry in &tree {
                let name = String::from_utf8_lossy(entry.name_bytes());
                if entry.kind() == Some(ObjectType::Tree) {
                    pending.push((format!("{directory}{name}/"), self.repository.find_tree(entry.id())?));
                } else if is_selected(&name, entry.filemode() == i32::from(FileMode::Commit)) {
                    entries.push((format!("{directory}{name}"), to_sha(entry.id())));
                }
            }
        }
        Ok(entries)
    }

    /// The path and commit of each submodule.
    pub(in crate::repo) fn list_gitlinks(&self, tree: &Sha) -> Result<Vec<(String, Sha)>> {
        self.find_entries(tree, |_, is_submodule| is_submodule)
    }

    /// Returns `tree` with the entry that `source` has at `path`, or without one if `source` has none.
    pub(in crate::repo) fn copy_entry(&self, tree: &Sha, path: &str, source: &Sha) -> Result<Sha> {
        self.replace_entry(tree, path, self.find_entry(source, path))
    }

    /// Returns `tree` with `content` in its existing file at `path`.
    pub(in crate::repo) fn replace_file_content(&self, tree: &Sha, path: &str, content: &[u8]) -> Result<Sha> {
        let id = to_sha(self.repository.blob(content)?);
        self.replace_entry(tree, path, self.find_blob_entry(tree, path).map(|old| TreeEntry { id, ..old }))
    }

    fn replace_entry(&self, tree: &Sha, path: &str, entry: Option<TreeEntry>) -> Result<Sha> {
        if self.find_entry(tree, path) == entry {
            return self.get_tree_id(tree);
        }
        let mut update = TreeUpdateBuilder::new();
        if let Some(entry) = entry {
            let modes = [FileMode::BlobExecutable, FileMode::Link, FileMode::Tree, FileMode::Commit];
            let mode = modes.into_iter().find(|&mode| entry.has_mode(mode)).unwrap_or(FileMode::Blob);
            update.upsert(path, self.parse_oid(&entry.id)?, mode)?;
        } else {
            update.remove(path)?;
        }
        Ok(to_sha(update.create_updated(&self.repository, &self.find_tree(tree)?)?))
    }
}
