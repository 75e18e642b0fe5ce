//! Repositories inside a slot that gbfleet did not check out.
//!
//! The files of a child's linked worktrees, and of submodules that the user has not initialized, are never the item's
//! files. Those of any other nested repository are, so only its other branches are read here.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use super::{
    child_repository::ChildRepository, ignored_files::IgnoredFileScanner, worktree_snapshot::WorktreeSnapshot,
};
use crate::{
    model::{Result, Sha},
    repo::{
        git::TreeEntry,
        worktree::{
            Worktree,
            filesystem::{is_within, read_regular_file},
        },
    },
};

/// The work in the nested repositories. Its trees are in the user's object database.
#[derive(Debug, Default)]
pub(in crate::repo) struct NestedWork {
    /// The trees of linked worktrees with uncommitted edits.
    pub worktree_trees: Vec<Sha>,
    /// Submodules with content that no remote has, each with a tree of that content.
    pub submodule_trees: Vec<(PathBuf, Sha)>,
    /// Branches and stashes of repositories whose files are ordinary work, each with its repository's path.
    pub branch_trees: Vec<(PathBuf, Sha)>,
    /// The index entry that the item's work gets for each submodule.
    pub gitlinks: Vec<(PathBuf, Option<TreeEntry>)>,
    pub unsaved_paths: Vec<PathBuf>,
}

pub(in crate::repo) struct NestedRepositories<'a> {
    worktree: &'a Worktree<'a>,
    start_commit: &'a Sha,
    withheld: &'a [PathBuf],
    slot_directory: PathBuf,
}

impl<'a> NestedRepositories<'a> {
    pub fn new(worktree: &'a Worktree<'a>, start_commit: &'a Sha, withheld: &'a [PathBuf]) -> Self {
        let slot_directory =
            worktree.saved_index().parent().and_then(|path| path.canonicalize().ok()).unwrap_or_default();
        Self { worktree, start_commit, withheld, slot_directory }
    }

    /// The child's repository for the worktree at `root`, if its git directory is inside the slot.
    pub fn open_repository(&self, root: &Path) -> Option<ChildRepository> {
        ChildRepository::from_worktree(root, &self.slot_directory, self.start_commit.len())
    }

    /// Saves the uncommitted edits in the linked worktree of `repository` at `root`.
    pub fn read_worktree(&self, repository: &ChildRepository, root: &Path, work: &mut NestedWork) -> Result<()> {
        // Salvage changes nothing outside the slot, and no reset deletes it.
        if !root.starts_with(&self.slot_directory) {
            work.unsaved_paths.push(root.join(""));
            return Ok(());
        }
        let (head, unsaved) = (repository.read_refs("").head, &mut work.unsaved_paths);
        let edits =
            self.with_snapshot(root, Some(repository), head.as_ref(), unsaved, |snapshot, tree, is_clean| {
                (!is_clean).then(|| snapshot.export_trees([&tree]).map(|()| tree)).transpose()
            })?;
        work.worktree_trees.extend(edits);
        Ok(())
    }

    /// `recorded` is the submodule's commit in the start commit, and `setup_tree` is what setup checked out there.
    pub fn read_submodule(
        &self,
        path: &Path,
        recorded: Option<&Sha>,
        setup_tree: Option<&Sha>,
        work: &mut NestedWork,
    ) -> Result<()> {
        let root = self.worktree.root().join(path);
        let repository = self.open_repository(&root);
        let refs = repository.as_ref().map_or_default(|repository| repository.read_refs(""));
        let mut published = repository.as_ref().map_or_default(ChildRepository::list_fetched_commits);
        published.extend(recorded.cloned());
        let (head, unsaved) = (refs.head.as_ref(), &mut work.unsaved_paths);
        let (gitlink, trees) =
            self.with_snapshot(&root, repository.as_ref(), head, unsaved, |snapshot, tree, is_clean| {
                let gitlink = head.filter(|head| is_clean && is_reachable(snapshot, head, &published));
                let mut trees = read_unreachable_trees(snapshot, refs.all.iter().chain(head), &published)?;
                trees.extend((gitlink.is_none() && setup_tree != Some(&tree)).then_some(tree));
                if !trees.is_empty() {
                    snapshot.export_trees(&trees)?;
                }
                Ok((gitlink, trees))
            })?;
        let entry = gitlink.or(recorded).map(|id| TreeEntry::new(id.clone(), git2::FileMode::Commit));
        work.gitlinks.push((path.to_owned(), entry));
        work.submodule_trees.extend(trees.into_iter().map(|tree| (path.to_owned(), tree)));
        Ok(())
    }

    /// Saves the commits of the repository at `path` that neither its `HEAD` nor a remote has.
    pub fn read_other_branches(&self, path: &Path, work: &mut NestedWork) -> Result<()> {
        let root = self.worktree.root().join(path);
        let Some(repository) = self.open_repository(&root) else { return Ok(()) };
        let (refs, mut known) = (repository.read_refs(""), repository.list_fetched_commits());
        known.extend(refs.head);
        if refs.all.is_subset(&known) {
            return Ok(());
        }
        let trees = self.with_snapshot(&root, Some(&repository), None, &mut Vec::new(), |snapshot, _, _| {
            let trees = read_unreachable_trees(snapshot, refs.all.iter(), &known)?;
            snapshot.export_trees(&trees).map(|()| trees)
        })?;
        work.branch_trees.extend(trees.into_iter().map(|tree| (path.to_owned(), tree)));
        Ok(())
    }

    /// The tree of the files in a submodule that has no repository.
    pub fn hash_submodule(&self, path: &Path) -> Result<Sha> {
        self.with_snapshot(&self.worktree.root().join(path), None, None, &mut Vec::new(), |_, tree, _| Ok(tree))
    }

    /// Calls `read` with a snapshot of `root`, the tree of its files, and whether that equals the tree of `head`.
    fn with_snapshot<T>(
        &self,
        root: &Path,
        repository: Option<&ChildRepository>,
        head: Option<&Sha>,
        unsaved_paths: &mut Vec<PathBuf>,
        read: impl FnOnce(&WorktreeSnapshot<'_>, Sha, bool) -> Result<T>,
    ) -> Result<T> {
        let worktree = self.worktree.to_nested(root.to_owned(), self.slot_directory.join("no-index"));
        let submodules = list_declared_submodules(root);
        let excluded =
            [worktree.scan_and_remove_nested_git(self.start_commit, &submodules)?.paths.caches, submodules.clone()];
        let snapshot =
            WorktreeSnapshot::new("nested", &worktree, self.start_commit, self.withheld, None, &excluded.concat())?;
        repository.iter().try_for_each(|repository| snapshot.add_alternate(repository))?;
        let head_tree = head.map_or(Ok(None), |head| snapshot.read_commit_tree(head))?;
        if head_tree.is_none() {
            snapshot.run_git(&["read-tree", "--empty"])?;
        }
        snapshot.add_files()?;
        let ignored = IgnoredFileScanner::new(&worktree, &snapshot, self.withheld).list_ignored_paths()?;
        let prefix = root.strip_prefix(self.slot_directory.join("tree")).unwrap_or(root);
        unsaved_paths.extend(ignored.iter().chain(&submodules).map(|path| prefix.join(path)));
        let tree = snapshot.write_tree()?;
        read(&snapshot, tree.clone(), head_tree == Some(tree))
    }
}

/// The trees of those `commits` that none of `heads` reaches.
fn read_unreachable_trees<'c>(
    snapshot: &WorktreeSnapshot<'_>,
    commits: impl Iterator<Item = &'c Sha>,
    heads: &BTreeSet<Sha>,
) -> Result<BTreeSet<Sha>> {
    let mut trees = BTreeSet::new();
    for commit in commits.filter(|commit| !is_reachable(snapshot, commit, heads)) {
        trees.extend(snapshot.read_stash_trees(commit)?);
    }
    Ok(trees)
}

/// Whether `commit` is one of `heads` or an ancestor of one. False if git fails.
fn is_reachable(snapshot: &WorktreeSnapshot<'_>, commit: &Sha, heads: &BTreeSet<Sha>) -> bool {
    let revisions: String = heads.iter().map(|id| format!("^{id}\n")).chain([format!("{commit}\n")]).collect();
    let command = snapshot.build_git_command().args(["rev-list", "-n1", "--ignore-missing", "--stdin"]);
    heads.contains(commit) || command.with_input(revisions).read_bytes().is_ok_and(|output| output.is_empty())
}

/// The paths in the `.gitmodules` of `root` that contain a repository.
pub(in crate::repo) fn list_declared_submodules(root: &Path) -> Vec<PathBuf> {
    let parse_path = |line: &str| {
        let (_, value) = line.split_once('=').filter(|(key, _)| key.trim() == "path")?;
        Some(PathBuf::from(value.trim().trim_matches('"').trim_end_matches('/')))
    };
    let is_repository = |path: &PathBuf| {
        path.components().next().is_some()
            && path.components().all(|component| matches!(component, Component::Normal(_)))
            && is_within(root, &path.join(".git"))
            && root.join(path).join(".git").symlink_metadata().is_ok()
    };
    read_regular_file(&root.join(".gitmodules")).lines().filter_map(parse_path).filter(is_repository).collect()
}
