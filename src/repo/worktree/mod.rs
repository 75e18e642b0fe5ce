//! A worktree whose git directory is private, uses the repository's objects as an alternate, and is new for each use.
//!
//! `checkout -f` and `clean` leave rebases, stashes, hooks and index flags behind. Replacing the git directory does not.
//! The index is saved separately, so that unchanged files keep their mtimes and build caches stay valid.

pub(super) mod filesystem;
mod git_directory;
pub(super) mod index_diff;
pub(super) mod path_set;
mod reset;
pub(super) mod scan;

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Instant,
};

use self::{
    index_diff::{IndexComparator, IndexDiff},
    scan::ScannedPaths,
};
use super::git::{GitCommand, Repo};
use crate::{
    model::{Result, Sha},
    sandbox::SandboxPolicy,
    util::{mutex::lock_mutex, text::compute_digest},
};

/// The result of one walk of the files.
#[derive(Clone, Debug)]
pub(super) struct WorktreeScan {
    pub(super) paths: ScannedPaths,
    /// `None` if only git can compare the files with the index, as when there are submodules.
    pub(super) index_diff: Option<IndexDiff>,
    scanned_at: Instant,
}

/// What a slot keeps in memory between operations on its worktree.
#[derive(Debug, Default)]
pub(super) struct WorktreeCache {
    /// The scan of the last snapshot, until a job or a reset changes the files.
    last_scan: Mutex<Option<WorktreeScan>>,
    /// Git directories that were created in advance, where no child can write. Creating their files costs more
    /// than filling them.
    git_directory_pool: Mutex<Vec<PathBuf>>,
}

#[derive(Clone, Debug)]
pub(super) struct Worktree<'a> {
    repo: Repo,
    root: PathBuf,
    /// The index as git wrote it before any child ran.
    saved_index: PathBuf,
    /// The names or paths of the directories that survive a reset.
    keep: &'a [String],
    sandbox: &'a SandboxPolicy,
    cache: Option<&'a WorktreeCache>,
}

/// The submodules of a commit that the user has initialized. Each uses the objects of the user's clone of it.
#[derive(Default)]
pub(super) struct Submodules<'a> {
    paths: Vec<PathBuf>,
    checkouts: Vec<(Worktree<'a>, Sha)>,
}

impl<'a> Submodules<'a> {
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The path, worktree and recorded commit of each.
    pub fn iter_checkouts(&self) -> impl Iterator<Item = (&PathBuf, &Worktree<'a>, &Sha)> {
        self.paths.iter().zip(&self.checkouts).map(|(path, (worktree, commit))| (path, worktree, commit))
    }
}

impl<'a> Worktree<'a> {
    pub fn new(
        repo: Repo,
        root: PathBuf,
        saved_index: PathBuf,
        keep: &'a [String],
        sandbox: &'a SandboxPolicy,
    ) -> Self {
        Self { repo, root, saved_index, keep, sandbox, cache: None }
    }

    pub fn with_cache(self, cache: Option<&'a WorktreeCache>) -> Self {
        Self { cache, ..self }
    }

    /// Another directory in the same slot, without a cache.
    pub fn to_nested(&self, root: PathBuf, saved_index: PathBuf) -> Self {
        Self { root, saved_index, cache: None, ..self.clone() }
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn saved_index(&self) -> &Path {
        &self.saved_index
    }

    pub fn keep(&self) -> &[String] {
        self.keep
    }

    pub fn build_git_command(&self, git_directory: &Path) -> GitCommand {
        GitCommand::in_slot(&self.root, git_directory, self.sandbox)
    }

    /// Returns the previous scan.
    pub fn replace_last_scan(&self, scan: Option<WorktreeScan>) -> Option<WorktreeScan> {
        std::mem::replace(&mut lock_mutex(&self.cache?.last_scan), scan)
    }

    /// Walks the files, except those in the nested `repositories`. `commit` decides which paths are tracked.
    pub fn scan_files(&self, commit: &Sha, repositories: &[PathBuf]) -> Result<WorktreeScan> {
        let objects = self.repo.open_objects()?;
        let index = self.saved_index.metadata().ok().filter(|_| repositories.is_empty());
        let mut comparator =
            index.and_then(|index| Some(IndexComparator::new(objects.read_index_stats(&self.saved_index)?, &index)));
        let is_tracked = |path: &Path| objects.has_path(commit, path);
        let paths = scan::scan_worktree(&self.root, self.keep, repositories, is_tracked, |directory, entry| {
            comparator.iter_mut().for_each(|comparator| comparator.visit_entry(directory, entry));
        })?;
        Ok(WorktreeScan {
            paths,
            index_diff: comparator.and_then(IndexComparator::into_diff),
            scanned_at: Instant::now(),
        })
    }

    pub fn remove_nested_git(&self, scan: &WorktreeScan) -> Result<()> {
        scan.paths.nested_git.iter().try_for_each(|path| filesystem::remove_path(&self.root.join(path)))
    }

    pub fn scan_and_remove_nested_git(&self, commit: &Sha, repositories: &[PathBuf]) -> Result<WorktreeScan> {
        let scan = self.scan_files(commit, repositories)?;
        self.remove_nested_git(&scan).map(|()| scan)
    }

    pub fn list_initialized_submodules(&self, commit: &Sha) -> Result<Submodules<'a>> {
        let (objects, mut submodules) = (self.repo.open_objects()?, Submodules::default());
        if !objects.has_path(commit, Path::new(".gitmodules")) {
            return Ok(submodules);
        }
        let gitlinks = objects.list_gitlinks(commit)?.into_iter();
        for (path, commit) in gitlinks.filter(|(path, _)| self.repo.root().join(path).join(".git").exists()) {
            let (repo, root) = (self.repo.open_submodule(path.as_ref())?, self.root.join(&path));
            let saved_index = self.saved_index.with_extension(compute_digest([root.as_os_str().as_bytes()]));
            if repo.open_objects()?.has_object(&commit) {
                submodules.paths.push(path.into());
                submodules.checkouts.push((Self { repo, ..self.to_nested(root, saved_index) }, commit));
            }
        }
        Ok(submodules)
    }

    /// The path and commit of each submodule of `commit` that is not `initialized` and whose directory is not empty.
    pub fn list_populated_gitlinks(&self, commit: &Sha, initialized: &[PathBuf]) -> Result<BTreeMap<PathBuf, Sha>> {
        let gitlinks = self.repo.open_objects()?.list_gitlinks(commit)?;
        let is_populated = |(path, _): &(PathBuf, Sha)| {
            !initialized.contains(path)
                && filesystem::is_within(&self.root, &path.join(".git"))
                && std::fs::read_dir(self.root.join(path)).is_ok_and(|mut entries| entries.next().is_some())
        };
        Ok(gitlinks.into_iter().map(|(path, id)| (path.into(), id)).filter(is_populated).collect())
    }
}
