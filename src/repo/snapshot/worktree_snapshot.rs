//! A temporary git directory and index, through which a used worktree is read.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{
    child_repository::ChildRepository,
    object_transfer::{transfer_lfs_objects, transfer_trees},
};
use crate::{
    model::{Result, Sha},
    repo::{
        git::{GitCommand, MAX_BLOB_BYTES, TreeChange, TreeEntry},
        sync::run_concurrently,
        worktree::{Worktree, WorktreeScan, filesystem, index_diff::IndexDiff},
    },
};

/// git matches each pathspec against each file, so with more of them a scan of the whole tree is faster.
const MAX_PATHSPEC_COUNT: usize = 64;

pub(in crate::repo) struct WorktreeSnapshot<'a> {
    worktree: &'a Worktree<'a>,
    git_directory: PathBuf,
    start_commit: &'a Sha,
    index_diff: Option<IndexDiff>,
    /// The `--copy` paths, which are never committed.
    withheld: &'a [PathBuf],
}

/// Which files `WorktreeSnapshot::add_files` has added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::repo) enum AddedFiles {
    All,
    /// There may be other files, which git ignores.
    Unignored,
}

impl<'a> WorktreeSnapshot<'a> {
    /// `excluded` are untracked paths that are not work, besides the caches of `scan`.
    pub fn from_scan(
        worktree: &'a Worktree<'a>,
        start_commit: &'a Sha,
        withheld: &'a [PathBuf],
        scan: &WorktreeScan,
        excluded: &[PathBuf],
    ) -> Result<Self> {
        let excluded = [&scan.paths.caches, excluded].concat();
        Self::new("snapshot", worktree, start_commit, withheld, scan.index_diff.clone(), &excluded)
    }

    /// `name` is that of its git directory in the slot.
    pub fn new(
        name: &str,
        worktree: &'a Worktree<'a>,
        start_commit: &'a Sha,
        withheld: &'a [PathBuf],
        index_diff: Option<IndexDiff>,
        excluded: &[PathBuf],
    ) -> Result<Self> {
        let git_directory = worktree.saved_index().with_file_name(name);
        worktree.write_git_directory(&git_directory, None, start_commit, index_diff.as_ref())?;
        Worktree::exclude_paths(&git_directory, withheld.iter().chain(excluded))?;
        let snapshot = Self { worktree, git_directory, start_commit, index_diff, withheld };
        if !worktree.saved_index().exists() {
            snapshot.run_git(&["read-tree", start_commit])?;
        }
        Ok(snapshot)
    }

    pub fn build_git_command(&self) -> GitCommand {
        // This index is discarded, so it needs no checksum.
        let options = ["-c", "core.safecrlf=false", "-c", "index.skipHash=true"];
        self.worktree.build_git_command(&self.git_directory).args(options)
    }

    pub(super) fn run_git(&self, arguments: &[&str]) -> Result<()> {
        self.build_git_command().args(arguments).run_to_completion()
    }

    /// Adds the files and writes their tree without changing any permission, for a worktree that is in use.
    pub fn write_live_tree(&self) -> Result<Sha> {
        self.run_git(&["add", "-A"]).and_then(|()| self.write_files_tree())
    }

    /// Adds the worktree's files to the index.
    pub fn add_files(&self) -> Result<AddedFiles> {
        if let Some(added) = self.add_changed_paths() {
            return Ok(added);
        }
        let add_all = || self.run_git(&["add", "-A"]);
        add_all().or_else(|_| filesystem::grant_owner_access(self.worktree.root()).and_then(|()| add_all()))?;
        Ok(AddedFiles::Unignored)
    }

    /// Adds only the paths of `index_diff`. `None` if the whole tree must be added.
    fn add_changed_paths(&self) -> Option<AddedFiles> {
        let diff = self.index_diff.as_ref().filter(|diff| diff.list_paths().count() <= MAX_PATHSPEC_COUNT)?;
        if diff.list_paths().next().is_none() {
            return Some(AddedFiles::All);
        }
        let arguments = ["--literal-pathspecs", "-c", "core.preloadIndex=false", "add", "-A", "--"];
        let output = self.build_git_command().args(arguments).args(diff.list_paths()).capture_output().ok()?;
        match output.status.code()? {
            0 if !diff.has_new_directory => Some(AddedFiles::All),
            0 => Some(AddedFiles::Unignored),
            // git has added the other paths.
            1 if String::from_utf8_lossy(&output.stderr).contains("paths are ignored") => Some(AddedFiles::Unignored),
            _ => None,
        }
    }

    /// The tree of the added files. A file that only git's conversion changes keeps its entry of the start commit.
    pub fn write_files_tree(&self) -> Result<Sha> {
        self.remove_from_index(self.withheld)?;
        let write_tree = || self.build_git_command().arg("write-tree").read_sha();
        if self.index_diff.as_ref().is_some_and(|diff| diff.modified.is_empty()) {
            return write_tree();
        }
        let diff_index = self.build_git_command().args(["diff-index", "--cached", "--diff-filter=M"]);
        let (tree, modified) = run_concurrently(write_tree, || diff_index.read_raw_diff(&[self.start_commit]));
        let unedited = modified?.into_iter().filter(|change| self.is_unedited(change).unwrap_or(false));
        let entries: Vec<_> = unedited.map(|change| (change.path, change.old)).collect();
        if entries.is_empty() { tree } else { self.set_entries(&entries).and_then(|()| self.write_tree()) }
    }

    /// Whether the file still has the bytes that were checked out, as with a CRLF blob under `text eol=lf`.
    fn is_unedited(&self, change: &TreeChange) -> Option<bool> {
        let (old, new) = change.old.as_ref().zip(change.new.as_ref())?;
        let (objects, path) = (self.worktree.repo().open_objects().ok()?, self.worktree.root().join(&change.path));
        let metadata = path.symlink_metadata().ok().filter(|file| file.is_file() && old.mode == new.mode)?;
        // A checkout can add one CR for each byte.
        let blob = objects.read_small_blob(&old.id, MAX_BLOB_BYTES.min(metadata.len() as usize))?;
        let content = (metadata.len() <= 2 * blob.len() as u64).then(|| std::fs::read(path).ok())??;
        let strip_cr = |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != b'\r'));
        if blob == content || !blob.contains(&b'\r') || strip_cr(&blob) != strip_cr(&content) {
            return Some(blob == content);
        }
        let path_option = OsString::from_iter(["--path=".as_ref(), change.path.as_os_str()]);
        let command = self.build_git_command().args(["cat-file", "--filters"]).arg(path_option).arg(&*old.id);
        Some(command.read_bytes().ok()? == content)
    }

    pub fn set_entries(&self, entries: &[(PathBuf, Option<TreeEntry>)]) -> Result<()> {
        self.build_git_command().update_index(self.start_commit.len(), entries)
    }

    /// The tree of the child's `commit`, or `None` if that cannot be read. It replaces the index.
    pub fn read_commit_tree(&self, commit: &str) -> Result<Option<Sha>> {
        let is_readable = self.build_git_command().args(["read-tree", commit]).capture_output()?.status.success();
        is_readable.then(|| self.write_tree()).transpose()
    }

    /// The tree of `commit` and, if it is a stash, that of the untracked files in its third parent.
    pub fn read_stash_trees(&self, commit: &Sha) -> Result<Vec<Sha>> {
        let trees = [self.read_commit_tree(commit)?, self.read_commit_tree(&format!("{commit}^3"))?];
        Ok(trees.into_iter().flatten().collect())
    }

    /// The start commit's tree with `tree` at `path`. It replaces the index.
    pub fn graft_tree(&self, path: &Path, tree: &Sha) -> Result<Sha> {
        self.run_git(&["read-tree", self.start_commit])?;
        self.remove_from_index(&[path.to_owned()])?;
        let command = self.build_git_command().args(["read-tree", "-i", "--prefix"]);
        command.arg(path.join("")).arg(&**tree).run_to_completion()?;
        self.write_tree()
    }

    pub(super) fn write_tree(&self) -> Result<Sha> {
        // An exclude pattern is not enough: the child may have un-ignored or committed a withheld path.
        self.remove_from_index(self.withheld)?;
        self.build_git_command().arg("write-tree").read_sha()
    }

    fn remove_from_index(&self, paths: &[PathBuf]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let arguments = ["--literal-pathspecs", "rm", "-rqf", "--cached", "--ignore-unmatch", "--"];
        self.build_git_command().args(arguments).args(paths).run_to_completion()
    }

    /// Makes the objects of `repository` readable too.
    pub fn add_alternate(&self, repository: &ChildRepository) -> Result<()> {
        let objects = repository.get_objects_directory();
        filesystem::remove_special_files(&objects)?;
        Worktree::add_alternate(&self.git_directory, &objects)
    }

    pub fn find_merge_base(&self, first: &Sha, second: &Sha) -> Option<Sha> {
        self.build_git_command().args(["merge-base", first, second]).read_sha().ok()
    }

    /// Copies `trees` into the user's repository.
    pub fn export_trees<'t>(&self, trees: impl IntoIterator<Item = &'t Sha>) -> Result<()> {
        let repo = self.worktree.repo();
        transfer_trees(self.build_git_command(), repo, &Vec::from_iter(trees), self.start_commit)?;
        transfer_lfs_objects(&[self.git_directory.clone(), self.worktree.root().join(".git")], repo)
    }
}

impl Drop for WorktreeSnapshot<'_> {
    /// The git directory may contain blobs of withheld files.
    fn drop(&mut self) {
        if let Err(error) = filesystem::remove_path(&self.git_directory) {
            tracing::debug!(%error, "snapshot directory not removed");
        }
    }
}
