//! The ignored files that a builder wrote: deciding which are work, and saving the others.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::worktree_snapshot::WorktreeSnapshot;
use crate::{
    model::{Result, Sha},
    repo::{
        git::index::{join_paths, split_paths},
        worktree::{Worktree, path_set::PathSet},
    },
};

/// Limits on what one job's ignored files add to the repository. Further files are only listed.
const MAX_SAVED_FILE_COUNT: usize = 200;
const MAX_SAVED_BYTES: u64 = 4 << 20;

pub(in crate::repo) struct IgnoredFileScanner<'a> {
    worktree: &'a Worktree<'a>,
    snapshot: &'a WorktreeSnapshot<'a>,
    /// Caches, `--copy` paths, setup's output and nested repositories.
    skipped: PathSet<'a>,
}

impl<'a> IgnoredFileScanner<'a> {
    pub fn new(
        worktree: &'a Worktree<'a>,
        snapshot: &'a WorktreeSnapshot<'a>,
        skipped: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Self {
        Self { worktree, snapshot, skipped: skipped.into_iter().collect() }
    }

    /// Adds the new files that the child staged with `--force`, and returns them. Those in an ignored directory that
    /// `start_commit` lacks stay ignored: the user has excluded that directory as a whole.
    pub fn add_forced_files(&self, start_commit: &Sha) -> Result<Vec<PathBuf>> {
        let child_index = self.worktree.root().join(".git/index");
        let read_stat = |path: &Path| {
            path.symlink_metadata().ok().filter(|file| file.is_file()).map(|file| (file.len(), file.modified().ok()))
        };
        if read_stat(&child_index).is_none_or(|stat| Some(stat) == read_stat(self.worktree.saved_index())) {
            return Ok(Vec::new());
        }
        let command = self.snapshot.build_git_command().env("GIT_INDEX_FILE", &child_index);
        let staged = command.args(["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]).read_bytes();
        let objects = self.worktree.repo().open_objects()?;
        let is_new = |path: &Path| !path.as_os_str().is_empty() && !objects.has_path(start_commit, path);
        let is_file = |path: &Path| self.worktree.root().join(path).symlink_metadata().is_ok_and(|file| !file.is_dir());
        let mut forced: Vec<PathBuf> = split_paths(&staged.unwrap_or_default()).collect();
        forced.retain(|path| !self.skipped.covers_path(path) && is_new(path) && is_file(path));
        // No pattern names this file, so it is ignored only if its whole directory is.
        let to_probe = |path: &PathBuf| path.with_file_name("gbfleet-probe");
        let probes: BTreeSet<PathBuf> =
            forced.iter().filter(|path| path.parent().is_some_and(is_new)).map(to_probe).collect();
        if !probes.is_empty() {
            // It exits 1 if no path is ignored.
            let command = self.snapshot.build_git_command().args(["check-ignore", "--no-index", "-z", "--stdin"]);
            let output = command.with_input(join_paths(&probes)).capture_output()?;
            let ignored_probes: BTreeSet<PathBuf> = split_paths(&output.stdout).collect();
            forced.retain(|path| !ignored_probes.contains(&to_probe(path)));
        }
        self.add_to_index(&forced).map(|()| forced)
    }

    fn add_to_index(&self, files: &[PathBuf]) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let command = self.snapshot.build_git_command().args(["update-index", "--add", "--replace", "-z", "--stdin"]);
        command.with_input(join_paths(files)).run_to_completion()
    }

    /// The untracked paths that git ignores. A directory ends in `/`.
    pub fn list_ignored_paths(&self) -> Result<Vec<PathBuf>> {
        let arguments = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"];
        let mut paths = Vec::from_iter(split_paths(&self.snapshot.build_git_command().args(arguments).read_bytes()?));
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        paths.retain(|path| self.list_files(path).next().is_some());
        Ok(paths)
    }

    /// The files at or under `path`, each with its size.
    fn list_files(&self, path: &Path) -> impl Iterator<Item = (PathBuf, u64)> {
        let root = self.worktree.root();
        let to_relative =
            move |entry: &walkdir::DirEntry| entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned();
        let entries = walkdir::WalkDir::new(root.join(path)).follow_root_links(false).into_iter();
        let entries = entries.filter_entry(move |entry| !self.skipped.covers_path(&to_relative(entry))).flatten();
        let files = entries.filter(|entry| !entry.file_type().is_dir());
        files.filter_map(move |entry| Some((to_relative(&entry), entry.metadata().ok()?.len())))
    }

    /// Adds the smallest of `paths` that fit the limits to the index, and returns its tree if any did.
    pub fn write_tree_with_paths(&self, paths: &[PathBuf]) -> Result<Option<Sha>> {
        let measure_path = |path: &PathBuf| {
            let files: Vec<(PathBuf, u64)> = self.list_files(path).take(MAX_SAVED_FILE_COUNT + 1).collect();
            (files.iter().map(|(_, size)| size).sum::<u64>(), files)
        };
        let mut groups: Vec<_> = paths.iter().map(measure_path).collect();
        groups.sort();
        let (mut selected, mut total_bytes) = (Vec::new(), 0);
        for (bytes, files) in groups {
            if selected.len() + files.len() <= MAX_SAVED_FILE_COUNT && total_bytes + bytes <= MAX_SAVED_BYTES {
                total_bytes += bytes;
                selected.extend(files.into_iter().map(|(path, _)| path));
            }
        }
        self.add_to_index(&selected)?;
        (!selected.is_empty()).then(|| self.snapshot.write_tree()).transpose()
    }
}
