//! Saving everything that a build left in its slot on the item's branch.
//!
//! The child's own history is discarded, since one of its commits may contain a `--copy` file. Its files
//! become one commit. Work that is not in the files, such as a stash, becomes extra parents of that commit.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::setup_record::SetupRecord;
use crate::{
    model::{EditedSubmodule, IgnoredFiles, Result, Salvage, Sha},
    repo::{
        item_branch::BuildStart,
        snapshot::{
            AddedFiles, ChildRefs, IgnoredFileScanner, NestedRepositories, NestedWork, WorktreeSnapshot,
            list_declared_submodules,
        },
        sync::run_concurrently,
        worktree::{
            Worktree, WorktreeScan,
            filesystem::{is_directory, is_within},
        },
    },
};

const EXTRA_COMMIT_MESSAGE: &str = "Set aside: a stash, commit, worktree or submodule that was not in the files\n";
const IGNORED_FILES_MESSAGE: &str = "Files that git ignores, as a builder left them\n";

/// A worktree's work, already in the user's object database.
struct CollectedWork {
    tree: Sha,
    /// The child's `HEAD`, if that is not the start commit.
    head: Option<Sha>,
    /// The merge base of `head` and the wave's tip, if the child switched branches.
    fork_point: Option<Sha>,
    extra_commits: Vec<Sha>,
    /// The submodules whose edits are among `extra_commits`.
    edited_submodules: BTreeSet<PathBuf>,
    ignored: IgnoredFiles,
}

/// `withheld` are the `--copy` paths.
pub(super) fn salvage_worktree(
    worktree: &Worktree<'_>,
    start: &BuildStart,
    withheld: &[PathBuf],
    setup: &SetupRecord,
) -> Result<Salvage> {
    if !is_directory(worktree.root()) {
        return Ok(Salvage { branch: start.previous_branch().cloned(), ..Salvage::default() });
    }
    let (repo, mut excluded) = (worktree.repo(), Vec::new());
    let _gc_guard = repo.lock_gc()?;
    let mut submodules = salvage_submodules(worktree, start, &mut excluded)?;
    let mut work = WorkCollector { worktree, start, withheld, setup }.collect_work()?;
    let edited_paths = work.edited_submodules.iter().map(|path| path.display().to_string());
    submodules.extend(edited_paths.map(|path| EditedSubmodule { path, has_own_branch: false }));
    work.ignored.excluded.append(&mut excluded);
    // A child that branched from the base has not reverted what landed in between.
    let base_commit = work.fork_point.as_ref().unwrap_or(start.tip());
    Ok(Salvage {
        has_edits: work.tree != repo.open_objects()?.get_tree_id(start.commit())?,
        has_extra_commits: !work.extra_commits.is_empty(),
        branch: start.save_tree(repo, &work.tree, base_commit, &work.extra_commits)?,
        submodules,
        ignored: Box::new(work.ignored),
        paths: Vec::new(),
    })
}

/// Saves each changed submodule that the user has initialized on a branch of its own repository.
/// Adds the paths that it does not save to `excluded`.
fn salvage_submodules(
    parent: &Worktree<'_>,
    start: &BuildStart,
    excluded: &mut Vec<String>,
) -> Result<Vec<EditedSubmodule>> {
    let mut saved = Vec::new();
    for (path, worktree, commit) in parent.list_initialized_submodules(start.commit())?.iter_checkouts() {
        if !is_within(parent.root(), path) || !is_directory(worktree.root()) {
            continue;
        }
        let (_gc_guard, mut nested_excluded) = (worktree.repo().lock_gc()?, Vec::new());
        let (start, add_prefix) =
            (&start.to_submodule_start(commit), |inner: &String| path.join(inner).display().to_string());
        let nested = salvage_submodules(worktree, start, &mut nested_excluded)?;
        saved.extend(nested.into_iter().map(|nested| EditedSubmodule { path: add_prefix(&nested.path), ..nested }));
        let work = WorkCollector { worktree, start, withheld: &[], setup: &SetupRecord::default() }.collect_work()?;
        excluded.extend(work.ignored.excluded.iter().chain(&nested_excluded).map(add_prefix));
        // Moving a submodule to a commit that it already has is an ordinary change of the parent.
        let head = work.head.as_ref().unwrap_or(commit);
        if !work.extra_commits.is_empty() || !worktree.repo().open_objects()?.has_tree(head, &work.tree) {
            start.save_tree(worktree.repo(), &work.tree, commit, &work.extra_commits)?;
            saved.push(EditedSubmodule { path: path.display().to_string(), has_own_branch: true });
        }
    }
    Ok(saved)
}

/// Reads the worktree of one repository, which was checked out at `start.commit`.
struct WorkCollector<'a> {
    worktree: &'a Worktree<'a>,
    start: &'a BuildStart,
    withheld: &'a [PathBuf],
    setup: &'a SetupRecord,
}

impl WorkCollector<'_> {
    fn collect_work(&self) -> Result<CollectedWork> {
        let (&Self { worktree, start, withheld, setup }, commit) = (self, self.start.commit());
        let nested = NestedRepositories::new(worktree, commit, withheld);
        let repository = nested.open_repository(worktree.root());
        let mut refs = repository.as_ref().map_or_default(|repository| repository.read_refs(start.branch()));
        let (scan, nested_paths, nested_work) = self.read_nested_work(&nested, &mut refs)?;
        let excluded = [setup.list_unchanged_files(worktree.root()), nested_paths].concat();
        let snapshot = WorktreeSnapshot::from_scan(worktree, commit, withheld, &scan, &excluded)?;
        let added = snapshot.add_files()?;
        snapshot.set_entries(&nested_work.gitlinks)?;

        let (skipped, outputs) = (scan.paths.caches.iter().chain(withheld).chain(&excluded), setup.list_outputs());
        let forced = IgnoredFileScanner::new(worktree, &snapshot, skipped.clone()).add_forced_files(commit)?;
        let scanner =
            IgnoredFileScanner::new(worktree, &snapshot, skipped.chain(&scan.paths.cache_candidates).chain(&outputs));
        let (tree, ignored_paths) = match added {
            AddedFiles::All => (snapshot.write_files_tree(), Ok(Vec::new())),
            AddedFiles::Unignored => run_concurrently(|| snapshot.write_files_tree(), || scanner.list_ignored_paths()),
        };
        let (mut tree, ignored_paths) = (tree?, ignored_paths?);
        // An unreadable ignored file must not prevent saving the work.
        let ignored_tree = scanner.write_tree_with_paths(&ignored_paths).unwrap_or_default();

        let objects = worktree.repo().open_objects()?;
        repository.iter().try_for_each(|repository| snapshot.add_alternate(repository))?;
        // If the child ended on another branch without editing it, its work is on the branch that it started on.
        if let (Some(head), Some(branch)) = (&refs.head, &refs.branch)
            && head != branch
            && objects.has_tree(head, &tree)
            && let Some(branch_tree) = snapshot.read_commit_tree(branch)?
        {
            (tree, refs.head) = (branch_tree, Some(branch.clone()));
        }
        let mut extra_trees = self.read_unmerged_trees(&snapshot, &refs, &tree)?;
        extra_trees.extend(nested_work.worktree_trees);
        for (path, nested_tree) in nested_work.submodule_trees.iter().chain(&nested_work.branch_trees) {
            extra_trees.insert(snapshot.graft_tree(path, nested_tree)?);
        }
        let start_tree = objects.get_tree_id(commit)?;
        extra_trees.retain(|extra| *extra != tree && *extra != start_tree);
        if tree != start_tree || !extra_trees.is_empty() || ignored_tree.is_some() {
            snapshot.export_trees(extra_trees.iter().chain(&ignored_tree).chain([&tree]))?;
        }
        let head = refs.head.filter(|head| head != commit);
        let switched_head = head.as_ref().filter(|_| refs.has_switched_branch);
        let extra_commits =
            extra_trees.iter().map(|extra| objects.create_commit(extra, &[commit], EXTRA_COMMIT_MESSAGE));
        let edited_copies = withheld.iter().filter(|path| self.is_edited_copy(path));
        let unsaved = nested_work.unsaved_paths.iter().chain(&scan.paths.special_files).chain(edited_copies);
        Ok(CollectedWork {
            extra_commits: extra_commits.collect::<Result<_>>()?,
            fork_point: switched_head.and_then(|head| snapshot.find_merge_base(head, start.tip())),
            edited_submodules: nested_work.submodule_trees.into_iter().map(|(path, _)| path).collect(),
            ignored: IgnoredFiles {
                excluded: ignored_paths.iter().chain(unsaved).map(|path| path.display().to_string()).collect(),
                saved_on: ignored_tree.map(|tree| self.save_ignored_tree(&tree)).transpose()?,
                force_added: forced.iter().map(|path| path.display().to_string()).collect(),
                caches: self.format_untracked_caches(&scan, &tree)?,
            },
            tree,
            head,
        })
    }

    /// Scans the worktree, and reads the repositories in it. Also returns their paths, and adds their commits to `refs`.
    fn read_nested_work(
        &self,
        nested: &NestedRepositories<'_>,
        refs: &mut ChildRefs,
    ) -> Result<(WorktreeScan, Vec<PathBuf>, NestedWork)> {
        let (worktree, commit, mut work) = (self.worktree, self.start.commit(), NestedWork::default());
        let initialized = worktree.list_initialized_submodules(commit)?;
        let mut declared = list_declared_submodules(worktree.root());
        declared.retain(|path| !initialized.paths().contains(path));
        let linked = nested.open_repository(worktree.root()).map_or_default(|repository| repository.list_worktrees());
        let canonical_root = worktree.root().canonicalize().unwrap_or_default();
        let linked_paths = linked.iter().filter_map(|(_, root)| root.as_ref()?.strip_prefix(&canonical_root).ok());
        let mut paths: Vec<PathBuf> = linked_paths.map(Path::to_owned).chain(declared.iter().cloned()).collect();
        let scan = worktree.scan_files(commit, &[initialized.paths(), &paths].concat())?;
        // Innermost first: reading a repository deletes the `.git` of those inside it.
        for path in scan.paths.nested_git.iter().rev().filter_map(|git_path| git_path.parent()) {
            nested.read_other_branches(path, &mut work)?;
        }
        worktree.remove_nested_git(&scan)?;
        worktree.replace_last_scan(Some(scan.clone()));
        for (repository, root) in &linked {
            let linked_refs = repository.read_refs("");
            refs.all.extend(linked_refs.all.into_iter().chain(linked_refs.head));
            refs.rewritten.extend(linked_refs.rewritten);
            root.iter().try_for_each(|root| nested.read_worktree(repository, root, &mut work))?;
        }
        // There is an index diff only if the index has no submodule.
        let gitlinks = scan.index_diff.is_none().then(|| worktree.list_populated_gitlinks(commit, initialized.paths()));
        let gitlinks = gitlinks.transpose()?.unwrap_or_default();
        for path in BTreeSet::from_iter(declared.iter().chain(gitlinks.keys())) {
            nested.read_submodule(path, gitlinks.get(path), self.setup.get_submodule_tree(path), &mut work)?;
        }
        paths.extend(gitlinks.into_keys());
        Ok((scan, paths, work))
    }

    /// The trees of the child's commits whose content may be missing from `tree`.
    fn read_unmerged_trees(
        &self,
        snapshot: &WorktreeSnapshot<'_>,
        refs: &ChildRefs,
        tree: &Sha,
    ) -> Result<BTreeSet<Sha>> {
        let (objects, mut trees) = (self.worktree.repo().open_objects()?, BTreeSet::new());
        let is_ancestor_of_head = |id: &Sha| {
            refs.head.as_ref().is_some_and(|head| head == id || snapshot.find_merge_base(head, id).as_ref() == Some(id))
        };
        let is_unmerged = |id: &&Sha| !objects.has_object(id) && !is_ancestor_of_head(id);
        for id in refs.all.iter().filter(is_unmerged) {
            trees.extend(snapshot.read_stash_trees(id)?);
        }
        // These trees are only in the snapshot's object directory, so git compares them.
        let list_changed_paths = |tree: &Sha| -> Result<BTreeSet<PathBuf>> {
            let changes = snapshot.build_git_command().arg("diff-tree").read_raw_diff(&[self.start.commit(), tree])?;
            Ok(changes.into_iter().map(|change| change.path).collect())
        };
        for id in refs.rewritten.difference(&refs.all).filter(is_unmerged) {
            // An earlier version of the same files is superseded, like any overwritten edit.
            if let Some(earlier) = snapshot.read_commit_tree(id)?
                && !list_changed_paths(&earlier)?.is_subset(&list_changed_paths(tree)?)
            {
                trees.insert(earlier);
            }
        }
        Ok(trees)
    }

    /// Saves `tree` outside `refs/heads`, since ignored files often contain local secrets. Returns the ref's name.
    fn save_ignored_tree(&self, tree: &Sha) -> Result<String> {
        let (objects, branch) = (self.worktree.repo().open_objects()?, self.start.branch());
        let name = format!("ignored/{}", branch.rsplit('/').next().unwrap_or(branch));
        let reference = format!("refs/gbfleet/{name}");
        let previous = objects.resolve_ref(&reference);
        let parents: Vec<&Sha> = std::iter::once(self.start.commit()).chain(&previous).collect();
        objects.set_pin(&name, Some(&objects.create_commit(tree, &parents, IGNORED_FILES_MESSAGE)?))?;
        Ok(reference)
    }

    /// Whether the `--copy` file at `path` differs from its source in the user's checkout.
    fn is_edited_copy(&self, path: &Path) -> bool {
        let read_under = |root: &Path| root.join(path).is_file().then(|| std::fs::read(root.join(path)).ok()).flatten();
        read_under(self.worktree.root()).is_some_and(|copy| Some(copy) != read_under(self.worktree.repo().root()))
    }

    /// The display names of the caches and ignored setup outputs that `tree` lacks.
    fn format_untracked_caches(&self, scan: &WorktreeScan, tree: &Sha) -> Result<Vec<String>> {
        let objects = self.worktree.repo().open_objects()?;
        let format_path = |path: &PathBuf| match path.ends_with("__pycache__") {
            true => "**/__pycache__/".to_owned(),
            false => format!("{}{}", path.display(), if self.worktree.root().join(path).is_dir() { "/" } else { "" }),
        };
        let paths = scan.paths.iter_kept_directories().chain(self.setup.get_ignored_outputs());
        Ok(Vec::from_iter(BTreeSet::from_iter(paths.filter(|path| !objects.has_path(tree, path)).map(format_path))))
    }
}
