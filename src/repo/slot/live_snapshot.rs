//! Reading a build's files while its child still runs. Unlike salvage, it changes nothing in the worktree.

use std::path::{Path, PathBuf};

use super::setup_record::SetupRecord;
use crate::{
    model::Result,
    repo::{
        item_branch::{BuildStart, Checkpoint},
        snapshot::{NestedRepositories, WorktreeSnapshot},
        worktree::{Worktree, scan},
    },
};

/// `None` if nothing has changed, or if the child has switched branches.
pub(super) fn snapshot_running_build(
    worktree: &Worktree<'_>,
    start: &BuildStart,
    withheld: &[PathBuf],
    setup: &SetupRecord,
) -> Result<Option<Checkpoint>> {
    let (objects, setup_files) = (worktree.repo().open_objects()?, setup.list_unchanged_files(worktree.root()));
    let repository = NestedRepositories::new(worktree, start.commit(), withheld).open_repository(worktree.root());
    if repository.is_some_and(|repository| repository.read_refs(start.branch()).has_switched_branch) {
        return Ok(None);
    }
    let excluded = [list_excluded_directories(worktree), setup_files].concat();
    let snapshot = WorktreeSnapshot::new("glimpse", worktree, start.commit(), withheld, None, &excluded)?;
    let mut tree = snapshot.write_live_tree()?;
    snapshot.export_trees([&tree])?;
    // No other clone has the commits that a child creates in a submodule.
    for (path, _) in objects.list_gitlinks(start.commit())? {
        tree = objects.copy_entry(&tree, &path, start.commit())?;
    }
    (tree != objects.get_tree_id(start.commit())?).then(|| start.create_checkpoint(&objects, &tree)).transpose()
}

/// Caches, and nested repositories, which git would treat as submodules.
fn list_excluded_directories(worktree: &Worktree<'_>) -> Vec<PathBuf> {
    let mut excluded = Vec::new();
    let should_enter = |entry: &walkdir::DirEntry| {
        if !entry.file_type().is_dir() || entry.file_name() == ".git" {
            return false;
        }
        let path = entry.path().strip_prefix(worktree.root()).unwrap_or(Path::new(""));
        let is_cache = scan::matches_keep(worktree.keep(), path) && scan::is_cache(entry.path());
        let is_excluded = is_cache || entry.path().join(".git").exists();
        excluded.extend(is_excluded.then(|| path.to_owned()));
        !is_excluded
    };
    walkdir::WalkDir::new(worktree.root()).min_depth(1).into_iter().filter_entry(should_enter).for_each(drop);
    excluded
}
