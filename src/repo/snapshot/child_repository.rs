//! Reading the refs of a git directory that a child has written, without running git in it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::{model::Sha, repo::worktree::filesystem::read_regular_file};

/// Files that name a commit which may be on no branch.
const SAVED_COMMIT_FILES: [&str; 5] = [
    "rebase-merge/orig-head",
    "rebase-merge/autostash",
    "rebase-apply/orig-head",
    "rebase-apply/autostash",
    "MERGE_AUTOSTASH",
];

#[derive(Clone, Debug)]
pub(in crate::repo) struct ChildRepository {
    /// It contains `HEAD` and its reflog.
    directory: PathBuf,
    /// It contains refs and objects. It differs from `directory` for a linked worktree.
    common_directory: PathBuf,
    id_length: usize,
}

/// The commits that a child's git directory refers to.
#[derive(Debug, Default)]
pub(in crate::repo) struct ChildRefs {
    pub head: Option<Sha>,
    /// The head of the branch that the child started on.
    pub branch: Option<Sha>,
    /// It checked out, or reset to, another branch. Amending a commit does not count.
    pub has_switched_branch: bool,
    /// Branches, stashes, and commits that a checkout moved away from.
    pub all: BTreeSet<Sha>,
    /// Commits that a reset, an amend or a rebase replaced.
    pub rewritten: BTreeSet<Sha>,
}

impl ChildRepository {
    /// The repository of `worktree`, if its git directory is inside `boundary`.
    pub(super) fn from_worktree(worktree: &Path, boundary: &Path, id_length: usize) -> Option<Self> {
        let link = read_regular_file(&worktree.join(".git"));
        let directory =
            worktree.join(link.strip_prefix("gitdir: ").map_or(".git", str::trim_end)).canonicalize().ok()?;
        let is_inside = directory.starts_with(boundary.canonicalize().ok()?) && directory.is_dir();
        is_inside.then(|| Self { common_directory: directory.clone(), directory, id_length })
    }

    pub(super) fn get_objects_directory(&self) -> PathBuf {
        self.common_directory.join("objects")
    }

    /// Each linked worktree's repository, with its root if that still exists.
    pub fn list_worktrees(&self) -> Vec<(Self, Option<PathBuf>)> {
        let entries = std::fs::read_dir(self.common_directory.join("worktrees")).into_iter().flatten().flatten();
        let open_worktree = |directory: PathBuf| {
            let link = directory.join(read_regular_file(&directory.join("gitdir")).trim_end());
            let links_back = |root: &PathBuf| {
                let linked = Self::from_worktree(root, &self.common_directory, self.id_length);
                linked.is_some_and(|linked| linked.directory == directory)
            };
            let root = link.parent().and_then(|root| root.canonicalize().ok()).filter(links_back);
            (Self { directory, ..self.clone() }, root)
        };
        entries.map(|entry| open_worktree(entry.path())).collect()
    }

    /// `branch` is the one that the child started on, or empty.
    pub fn read_refs(&self, branch: &str) -> ChildRefs {
        let read_file = |name: &str| read_regular_file(&self.directory.join(name));
        let head = read_file("HEAD");
        let head = match head.trim().strip_prefix("ref: refs/heads/") {
            Some(name) => self.resolve_branch(name),
            None => self.parse_id(head.trim()),
        };
        let mut refs = ChildRefs { head, branch: self.resolve_branch(branch), ..ChildRefs::default() };
        refs.all.extend(SAVED_COMMIT_FILES.iter().filter_map(|name| self.parse_id(read_file(name).trim())));
        refs.all.extend(self.list_refs("refs/heads/").into_iter().chain(self.list_refs("refs/stash")));
        let stash_log = read_regular_file(&self.common_directory.join("logs/refs/stash"));
        refs.all.extend(stash_log.lines().filter_map(|line| self.parse_id(line.split(' ').nth(1)?)));
        for (ids, action) in read_file("logs/HEAD").lines().filter_map(|line| line.split_once('\t')) {
            let previous = ids.split(' ').next().and_then(|id| self.parse_id(id));
            let reset_target = action.strip_prefix("reset: moving to ");
            let is_checkout = action.starts_with("checkout: moving");
            let is_branch = |target: &str| !target.starts_with(['H', '@']) && self.parse_id(target).is_none();
            refs.has_switched_branch |= is_checkout || reset_target.is_some_and(is_branch);
            if is_checkout {
                refs.all.extend(previous);
            } else if reset_target.is_some() || action.starts_with("commit (amend)") || action.contains("(start)") {
                refs.rewritten.extend(previous);
            }
        }
        refs
    }

    /// The commits that were fetched from a remote. A clone packs the tags that it fetches.
    pub(super) fn list_fetched_commits(&self) -> BTreeSet<Sha> {
        let fetch_head = read_regular_file(&self.directory.join("FETCH_HEAD"));
        let fetched = fetch_head.lines().filter_map(|line| self.parse_id(line.split('\t').next()?));
        let tags = self.list_packed_refs(|name| name.starts_with("refs/tags/"));
        fetched.chain(self.list_refs("refs/remotes/")).chain(tags).collect()
    }

    fn resolve_branch(&self, branch: &str) -> Option<Sha> {
        let reference = format!("refs/heads/{branch}");
        let loose = self.parse_id(read_regular_file(&self.common_directory.join(&reference)).trim());
        loose.or_else(|| self.list_packed_refs(|name| name == reference).pop())
    }

    fn list_refs(&self, prefix: &str) -> Vec<Sha> {
        let files = walkdir::WalkDir::new(self.common_directory.join(prefix)).into_iter().flatten();
        let loose = files.filter_map(|file| self.parse_id(read_regular_file(file.path()).trim()));
        loose.chain(self.list_packed_refs(|name| name.starts_with(prefix))).collect()
    }

    fn list_packed_refs(&self, is_selected: impl Fn(&str) -> bool) -> Vec<Sha> {
        let packed = read_regular_file(&self.common_directory.join("packed-refs"));
        let refs = packed.lines().filter_map(|line| line.split_once(' '));
        refs.filter(|(_, name)| is_selected(name)).filter_map(|(id, _)| self.parse_id(id)).collect()
    }

    fn parse_id(&self, text: &str) -> Option<Sha> {
        let is_id = text.len() == self.id_length && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_id && text.bytes().any(|byte| byte != b'0')).then(|| text.into())
    }
}
