//! Resetting a worktree to a commit, rewriting as few files as possible.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    Worktree, WorktreeScan,
    filesystem::{copy_recursively, is_directory, is_within, remove_path, remove_within},
    index_diff::IndexDiff,
    path_set::PathSet,
    scan::ScannedPaths,
};
use crate::{
    model::{PathContext, Result, Sha},
    repo::git::index::{join_paths, split_paths},
};

/// A slot that goes directly from one job to the next is scanned once. The user may edit one that has been idle.
const MAX_SCAN_AGE: Duration = Duration::from_secs(2);

impl Worktree<'_> {
    /// Makes the files those of `commit`, except for caches and the `preserved` paths.
    /// `branches` become its local branches, and the first is checked out.
    pub fn reset_to_commit(&self, commit: &Sha, branches: &[(&str, &Sha)], preserved: &[PathBuf]) -> Result<()> {
        let last_scan = self.replace_last_scan(None).filter(|scan| scan.scanned_at.elapsed() < MAX_SCAN_AGE);
        let has_new_attributes = self.discard_index_if_attributes_changed(commit)?;
        let is_new = !is_directory(&self.root);
        if is_new {
            remove_path(&self.root).and_then(|()| remove_path(&self.saved_index))?;
            fs::create_dir_all(&self.root).with_path(&self.root)?;
        }
        self.fetch_missing_blobs(commit)?;
        let (submodules, objects) = (self.list_initialized_submodules(commit)?, self.repo.open_objects()?);
        let last_scan = last_scan.filter(|WorktreeScan { paths, index_diff, .. }| {
            let is_reusable = !is_new && !has_new_attributes && index_diff.is_some() && submodules.paths().is_empty();
            is_reusable && !paths.iter_kept_directories().any(|path| objects.has_path(commit, path))
        });
        drop(objects);
        let WorktreeScan { paths, index_diff, .. } =
            last_scan.map_or_else(|| self.scan_and_remove_nested_git(commit, submodules.paths()), Ok)?;
        let protected: PathSet<'_> = paths.iter_kept_directories().chain(preserved).collect();
        let index_diff = index_diff.map(|diff| self.revert_index_diff(diff, &protected)).transpose()?;
        if index_diff.is_none() && !is_new {
            self.remove_reset_leftovers(commit, &paths, submodules.paths(), preserved)?;
        }
        let git_directory = self.root.join(".git");
        self.write_git_directory(&git_directory, branches.first().map(|(name, _)| *name), commit, index_diff.as_ref())?;
        self.write_refs(&git_directory, branches)?;
        self.copy_hooks(&git_directory)?;
        let index_diff =
            index_diff.filter(|diff| self.check_out_incrementally(&git_directory, commit, &diff.deleted).is_ok());
        if index_diff.is_none() {
            let reset =
                || self.build_git_command(&git_directory).args(["reset", "-q", "--hard", commit]).run_to_completion();
            // The saved index may refer to objects that have since been pruned.
            reset().or_else(|_| remove_path(&git_directory.join("index")).and_then(|()| reset()))?;
        }
        let ignored = self.filter_ignored_paths(&git_directory, &paths.cache_candidates)?;
        let retained: PathSet<'_> = paths.caches.iter().chain(&ignored).chain(preserved).collect();
        if !is_new && !index_diff.is_some_and(|diff| diff.added.iter().all(|path| retained.covers_path(path))) {
            // `git clean` would match each file against a pattern for each retained path.
            let command = self.build_git_command(&git_directory).args(["ls-files", "-z", "--others", "--directory"]);
            retained.remove_uncovered_paths(&self.root, split_paths(&command.read_bytes()?).collect())?;
        }
        self.save_index(&git_directory)?;
        self.record_index_tree(commit)?;
        Self::exclude_paths(&git_directory, &paths.caches)?;
        submodules.iter_checkouts().try_for_each(|(_, worktree, commit)| worktree.reset_to_commit(commit, &[], &[]))
    }

    fn copy_hooks(&self, git_directory: &Path) -> Result<()> {
        let hooks = fs::read_dir(self.repo.common_directory().join("hooks")).into_iter().flatten().flatten();
        let mut hooks = hooks.filter(|hook| hook.path().extension() != Some("sample".as_ref()));
        hooks.try_for_each(|hook| {
            copy_recursively(&hook.path(), &git_directory.join("hooks").join(hook.file_name()), |_| None)
        })
    }

    /// Deletes attribute files that `commit` lacks, which a checkout would apply, and the content of its
    /// submodules that are neither `initialized` nor `preserved`.
    fn remove_reset_leftovers(
        &self,
        commit: &Sha,
        paths: &ScannedPaths,
        initialized: &[PathBuf],
        preserved: &[PathBuf],
    ) -> Result<()> {
        let (objects, gitlinks) = (self.repo.open_objects()?, self.list_populated_gitlinks(commit, initialized)?);
        let attribute_files = paths.attribute_files.iter().filter(|path| !objects.has_path(commit, path));
        remove_within(&self.root, attribute_files.chain(gitlinks.keys().filter(|path| !preserved.contains(path))))
    }

    /// The file with the id of the tree that the saved index describes.
    fn get_index_tree_file(&self) -> PathBuf {
        self.saved_index.with_added_extension("tree")
    }

    fn record_index_tree(&self, commit: &Sha) -> Result<()> {
        let (path, tree) = (self.get_index_tree_file(), self.repo.open_objects()?.get_tree_id(commit)?);
        // It is not truncated: ext4 would flush it, and every id has the same length.
        let file = fs::File::options().write(true).create(true).truncate(false).open(&path);
        file.and_then(|mut file| file.write_all(tree.as_bytes())).with_path(&path)
    }

    /// git rewrites no file whose blob is unchanged, even if its attributes changed. Without an index it rewrites all.
    fn discard_index_if_attributes_changed(&self, commit: &Sha) -> Result<bool> {
        let previous_tree = Sha(fs::read_to_string(self.get_index_tree_file()).unwrap_or_default());
        let changes = self.repo.open_objects()?.list_changes(&previous_tree, commit);
        let has_changed =
            changes.map_or(true, |changes| changes.iter().any(|change| change.path.ends_with(".gitattributes")));
        if has_changed {
            remove_path(&self.saved_index).and_then(|()| remove_path(&self.get_index_tree_file()))?;
        }
        Ok(has_changed)
    }

    /// Deletes each modified or added path, unless it is or contains a `protected` one. Returns the remaining difference.
    fn revert_index_diff(&self, diff: IndexDiff, protected: &PathSet<'_>) -> Result<IndexDiff> {
        let is_protected = |path: &PathBuf| protected.covers_path(path) || protected.has_member_under(path);
        let (added, unprotected): (Vec<PathBuf>, Vec<PathBuf>) = diff.added.into_iter().partition(is_protected);
        remove_within(&self.root, diff.modified.iter().chain(&unprotected))?;
        Ok(IndexDiff { deleted: [diff.deleted, diff.modified].concat(), added, ..IndexDiff::default() })
    }

    /// Checks out `commit` over files that match the index or are `deleted`. git inspects no other files.
    fn check_out_incrementally(&self, git_directory: &Path, commit: &Sha, deleted: &[PathBuf]) -> Result<()> {
        self.build_git_command(git_directory).args(["read-tree", "-m", "-u", commit]).run_to_completion()?;
        let objects = self.repo.open_objects()?;
        // git has just written any deleted path that exists, unless it is a directory or is behind a symlink.
        let is_restored = |path: &Path| {
            self.root.join(path).symlink_metadata().is_ok_and(|file| !file.is_dir()) && is_within(&self.root, path)
        };
        let missing = join_paths(deleted.iter().filter(|path| !is_restored(path) && objects.has_path(commit, path)));
        if missing.is_empty() {
            return Ok(());
        }
        let command = self.build_git_command(git_directory).args(["checkout-index", "-fuz", "--stdin"]);
        command.with_input(missing).run_to_completion()
    }

    fn filter_ignored_paths(&self, git_directory: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        // It exits 1 if no path is ignored.
        let command = self.build_git_command(git_directory).args(["check-ignore", "-z", "--stdin"]);
        Ok(split_paths(&command.with_input(join_paths(paths)).capture_output()?.stdout).collect())
    }

    /// A slot has no remote, so a partial clone must fetch the files of `commit` for it.
    fn fetch_missing_blobs(&self, commit: &Sha) -> Result<()> {
        let promisor =
            self.repo.config().list_remote_values(".promisor").into_iter().find(|(_, value)| *value == "true");
        let Some((remote, _)) = promisor else { return Ok(()) };
        let list_objects = ["rev-list", "--objects", "--no-walk", "--missing=print", commit];
        let output = self.repo.build_git_command().args(list_objects).read_text()?;
        let missing: String = output.split_inclusive('\n').filter_map(|line| line.strip_prefix('?')).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let command = self.repo.build_git_command().args(["-c", "fetch.negotiationAlgorithm=noop", "fetch", "-q"]);
        let options = ["--no-tags", "--no-write-fetch-head", "--filter=blob:none", "--stdin", remote];
        command.args(options).with_input(missing).run_to_completion()
    }
}
