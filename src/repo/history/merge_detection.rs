//! Whether the base has a commit's content, by merge, squash or rebase.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use super::backlog_writer::BacklogWriter;
use crate::{
    model::{ItemKey, Landing, PathContext, Result, Sha},
    repo::git::{Commit, ObjectStore, Repo},
};

/// How many commits of the base are tested as the squash of a branch.
const MAX_SQUASH_CANDIDATE_COUNT: usize = 16;

/// The commits of the base since its fork point with a branch.
#[derive(Default)]
struct BaseHistory {
    /// Oldest first, each with the paths that it changed.
    commits: Vec<(Sha, BTreeSet<String>)>,
    changed_paths: BTreeSet<String>,
    /// The item keys that their messages contain or quote.
    named_keys: BTreeSet<ItemKey>,
    /// The key and text digest of each of their landings.
    landings: BTreeSet<(ItemKey, Option<String>)>,
}

impl BaseHistory {
    /// Whether the base has a copy of the landing `commit`, which the user may have amended.
    fn has_copy_of(&self, commit: &Commit) -> bool {
        let landing = commit.get_landing().filter(|_| commit.is_wave_landing());
        landing.is_some_and(|(key, landing)| self.landings.contains(&(key, landing.text_digest)))
    }
}

/// What proves that the base has a commit.
#[derive(Clone, Copy, PartialEq)]
enum MergeEvidence {
    Content,
    /// A trailer or a completion mark is enough.
    ContentOrMetadata,
}

/// Answers queries about one commit of the base, and caches the history that it reads.
pub struct MergeDetector<'a> {
    pub(super) objects: ObjectStore,
    pub(super) base: &'a Sha,
    pub(super) backlog: &'a dyn BacklogWriter,
    repo: &'a Repo,
    /// Commits of the branch that the base had, and has dropped.
    dropped_commits: Vec<Sha>,
    /// Each commit's merge base with `base`, where that is known.
    fork_points: BTreeMap<Sha, Sha>,
    /// The object directory of trial merges.
    scratch: tempfile::TempDir,
    /// The items that are marked done in `base`.
    done_keys: OnceCell<BTreeSet<ItemKey>>,
    /// See `load_amendments`.
    amendments: OnceCell<BTreeMap<Sha, Sha>>,
    /// By fork point.
    histories: BTreeMap<Sha, BaseHistory>,
}

impl<'a> MergeDetector<'a> {
    pub fn new(repo: &'a Repo, base: &'a Sha, backlog: &'a dyn BacklogWriter) -> Result<Self> {
        let (mut objects, scratch) = (repo.open_objects()?, tempfile::tempdir().with_path(&std::env::temp_dir())?);
        objects.add_alternate(scratch.path())?;
        let (dropped_commits, fork_points, done_keys, amendments, histories) = Default::default();
        Ok(Self {
            objects,
            base,
            backlog,
            repo,
            dropped_commits,
            fork_points,
            scratch,
            done_keys,
            amendments,
            histories,
        })
    }

    /// A new detector for another commit of the base.
    pub(super) fn with_base<'b>(&'b self, base: &'b Sha) -> Result<MergeDetector<'b>> {
        MergeDetector::new(self.repo, base, self.backlog)
    }

    /// From now on, `list_unmerged_commits` omits `commits` and their ancestors.
    pub(super) fn set_dropped_commits(&mut self, commits: Vec<Sha>) {
        self.dropped_commits = commits;
    }

    /// The commits of `head` that are not known to be merged, `absorbed` or dropped, newest first.
    pub(super) fn list_unmerged_commits(&self, head: &Sha, absorbed: Option<&Sha>) -> Result<Vec<Commit>> {
        let bases: Vec<&Sha> = self.dropped_commits.iter().chain([self.base]).collect();
        let commits = self.objects.list_commits(&[head], &bases)?;
        let recorded = commits.iter().filter_map(Commit::get_absorbed_commit);
        let recorded: Vec<Sha> = recorded.filter(|id| self.objects.has_object(id)).collect();
        let hidden: Vec<&Sha> = recorded.iter().chain(absorbed).chain(bases.iter().copied()).collect();
        if hidden.len() == bases.len() { Ok(commits) } else { self.objects.list_commits(&[head], &hidden) }
    }

    /// The backlog's paths are omitted.
    pub(super) fn list_changed_paths(&self, from: &Sha, to: &Sha) -> Result<BTreeSet<String>> {
        let mut paths = self.objects.list_changed_paths(from, to)?;
        paths.retain(|path| !self.backlog.contains_path(path));
        Ok(paths)
    }

    /// The paths in which `commit` differs from its first parent.
    fn list_commit_paths(&self, commit: &Commit) -> Result<BTreeSet<String>> {
        commit.parents.first().map_or(Ok(BTreeSet::new()), |parent| self.list_changed_paths(parent, &commit.id))
    }

    fn load_history_since(&self, fork_point: &Sha) -> Result<BaseHistory> {
        let mut history = BaseHistory::default();
        for commit in self.objects.list_commits(&[self.base], &[fork_point])?.into_iter().rev() {
            history.named_keys.extend(commit.list_named_keys());
            let landings = commit.list_landings().chain(self.find_amended_landing(&commit)?);
            history.landings.extend(landings.map(|(key, landing)| (key, landing.text_digest)));
            let paths = self.list_commit_paths(&commit)?;
            history.changed_paths.extend(paths.iter().cloned());
            history.commits.push((commit.id, paths));
        }
        Ok(history)
    }

    /// Maps each result of `git commit --amend` to its original, by the reflogs of `HEAD` and of the branches at `base`.
    fn load_amendments(&self) -> Result<&BTreeMap<Sha, Sha>> {
        if let Some(amendments) = self.amendments.get() {
            return Ok(amendments);
        }
        let branches = self.objects.list_refs("refs/heads/")?.into_iter().filter(|(_, head)| head == self.base);
        let mut amendments = BTreeMap::new();
        for reference in branches.map(|(name, _)| name).chain(["HEAD".to_owned()]) {
            let entries = self.objects.read_reflog(&reference, |_| true)?;
            amendments.extend(entries.into_iter().filter(|entry| entry.is_amend).map(|entry| (entry.new, entry.old)));
        }
        Ok(self.amendments.get_or_init(|| amendments))
    }

    /// The landing that `commit` was amended from, if `commit` still changes each of that landing's paths.
    /// An amendment can remove the trailers, and then only a reflog links the two.
    pub(super) fn find_amended_landing(&self, commit: &Commit) -> Result<Option<(ItemKey, Landing)>> {
        let amendments = self.load_amendments()?;
        // Amendments within one second can form a cycle.
        let ids = std::iter::successors(amendments.get(&commit.id), |id| amendments.get(id)).take(amendments.len());
        let mut originals = ids.filter_map(|id| self.objects.read_commit(id).ok());
        let Some(original) = originals.find(Commit::is_wave_landing) else { return Ok(None) };
        let is_copy = self.list_commit_paths(&original)?.is_subset(&self.list_commit_paths(commit)?);
        Ok(original.get_landing().filter(|_| is_copy))
    }

    /// As `has_commit`, but `commit` may be abbreviated. `None` if the clone lacks it, or is too shallow to decide.
    pub fn contains_commit(&mut self, commit: &Sha) -> Result<Option<bool>> {
        let Some(commit) = self.objects.find_commit(commit) else { return Ok(None) };
        if self.objects.find_merge_base(&commit, self.base)?.is_none() && self.repo.is_shallow() {
            return Ok(None);
        }
        self.has_commit(&commit).map(Some)
    }

    /// Whether the base has `commit`, by merge, squash or rebase.
    pub fn has_commit(&mut self, commit: &Sha) -> Result<bool> {
        self.detect_merge(commit, MergeEvidence::ContentOrMetadata)
    }

    /// As `has_commit`, but a trailer or a completion mark is not enough.
    pub(in crate::repo) fn has_content_of(&mut self, commit: &Sha) -> Result<bool> {
        self.detect_merge(commit, MergeEvidence::Content)
    }

    /// False also if the clone lacks either commit.
    pub fn is_ancestor(&self, ancestor: &Sha, descendant: &Sha) -> bool {
        self.objects.is_known_ancestor(ancestor, descendant)
    }

    /// The merge base of `commit` and the base. Unless that is `commit`, its entry in `histories` is loaded.
    fn find_fork_point(&mut self, commit: &Commit) -> Result<Option<Sha>> {
        let merge_base = match self.fork_points.get(&commit.id) {
            Some(fork_point) => Some(fork_point.clone()),
            None => self.objects.find_merge_base(&commit.id, self.base)?,
        };
        if let Some(fork_point) = merge_base.as_ref().filter(|fork_point| **fork_point != commit.id) {
            if let [parent] = &commit.parents[..] {
                self.fork_points.insert(parent.clone(), fork_point.clone());
            }
            self.fork_points.insert(commit.id.clone(), fork_point.clone());
            if !self.histories.contains_key(fork_point) {
                self.histories.insert(fork_point.clone(), self.load_history_since(fork_point)?);
            }
        }
        Ok(merge_base)
    }

    /// The newest of a branch's unmerged `commits`, which are newest first, whose content the base has.
    pub(super) fn find_absorbed_commit(&mut self, commits: &[Commit]) -> Result<Option<Sha>> {
        let Some((head, ancestors)) = commits.split_first() else { return Ok(None) };
        let Some(fork_point) = self.find_fork_point(head)? else { return Ok(None) };
        if self.has_commit(&head.id)? {
            return Ok(Some(head.id.clone()));
        }
        // A change that persists until `head`, in a path that the base has not changed, rules out every later commit.
        let history = &self.histories[&fork_point];
        let is_unmerged = |path: &String| {
            !history.changed_paths.contains(path)
                && self.objects.find_entry(&head.id, path) != self.objects.find_entry(&fork_point, path)
        };
        let mut candidates = Vec::new();
        for commit in ancestors.iter().rev() {
            let needs_own_merge = commit.parents.len() == 1 && !history.has_copy_of(commit);
            if needs_own_merge && self.list_commit_paths(commit)?.iter().any(is_unmerged) {
                break;
            }
            candidates.push(&commit.id);
        }
        for candidate in candidates.into_iter().rev() {
            if self.has_commit(candidate)? {
                return Ok(Some(candidate.clone()));
            }
        }
        Ok(None)
    }

    fn detect_merge(&mut self, id: &Sha, evidence: MergeEvidence) -> Result<bool> {
        let head = self.objects.read_commit(id)?;
        let Some(fork_point) = self.find_fork_point(&head)? else { return Ok(false) };
        if fork_point == *id {
            return Ok(true);
        }
        let history = &self.histories[&fork_point];
        // `head` is tested first, so that most calls do not walk the branch.
        let is_true_for_branch = |predicate: &dyn Fn(&Commit) -> bool| -> Result<bool> {
            let accepts_metadata = evidence == MergeEvidence::ContentOrMetadata;
            Ok(accepts_metadata && predicate(&head) && self.list_unmerged_commits(id, None)?.iter().all(predicate))
        };
        let has_only_items = |keys: &BTreeSet<ItemKey>| {
            is_true_for_branch(&|commit| {
                commit.get_item_key().map_or(commit.parents.len() > 1, |key| keys.contains(&key))
            })
        };
        let is_merge_or_copied = |commit: &Commit| commit.parents.len() > 1 || history.has_copy_of(commit);
        if history.has_copy_of(&head) && is_true_for_branch(&is_merge_or_copied)? {
            return Ok(true);
        }
        let paths = self.list_changed_paths(&fork_point, id)?;
        if !paths.is_subset(&history.changed_paths) {
            return Ok(false);
        }
        if has_only_items(&history.named_keys)? {
            return Ok(true);
        }
        // Later edits of the same lines hide a squash from the base's head, so earlier commits are tested.
        let mut missing_paths = paths.clone();
        let candidates = history.commits.iter().filter(|(_, changed)| {
            missing_paths.retain(|path| !changed.contains(path));
            missing_paths.is_empty() && !changed.is_disjoint(&paths)
        });
        let candidates = candidates.map(|(candidate, _)| candidate).take(MAX_SQUASH_CANDIDATE_COUNT);
        let mut applies_cleanly = false;
        for candidate in candidates.chain((!paths.is_empty()).then_some(self.base)) {
            let merged = self.repo.merge_in_scratch(self.scratch.path(), candidate, id)?;
            applies_cleanly = merged.conflicts.iter().all(|path| self.backlog.contains_path(path));
            if applies_cleanly && self.list_changed_paths(candidate, &merged.tree)?.is_empty() {
                return Ok(true);
            }
        }
        // If the user edited while squashing, the branch conflicts, and its completion marks are the only evidence.
        let list_done_keys = || self.objects.list_done_keys(self.base, self.backlog);
        Ok(!applies_cleanly && has_only_items(self.done_keys.get_or_init(list_done_keys))?)
    }
}
