//! The wave's branch, `gbfleet/<wave>`. This file has its state and the primitives that the submodules share.

mod base_merge;
mod base_tracking;
mod item_branches;
pub(super) mod landing;
mod patch;
mod pins;
pub(super) mod remote;
pub(super) mod replay;
mod update_from_base;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use super::{
    git::{ObjectStore, Repo, merge_tree::MergedTree, refs::RefSwap},
    history::{BacklogWriter, BranchStatus, branch_status::format_wave_branch_name, commit_message::BasePosition},
};
use crate::{
    model::{CompletionMarks, Error, ItemBranch, ItemKey, Landing, Result, Secrets, Sha},
    util::{mutex::lock_mutex, text::format_truncated_list},
};

/// A check's output is captured by the slot's next check, so its tree is among the newest.
const RECENT_TREE_COUNT: usize = 256;

pub struct WaveBranch {
    repo: Repo,
    wave: String,
    branch: String,
    base: String,
    backlog: Arc<dyn BacklogWriter>,
    secrets: Secrets,
    /// The base's head when the wave started.
    base_commit: Sha,
    /// The branch's head when the wave started.
    initial_head: Option<Sha>,
    /// The last observed head, which is the expected value of each ref update.
    head: Mutex<Option<Sha>>,
    push_lock: Mutex<()>,
    /// The newest commit of the base that has been reported to the wave.
    seen_base: Mutex<Sha>,
    /// The base when the wave started, or when its commits were last replayed.
    base_position: Mutex<BasePosition>,
    /// The landings that the base had dropped when the wave started. Their items are open.
    reopened_landings: BTreeSet<Sha>,
}

impl WaveBranch {
    pub fn new(
        repo: Repo,
        wave: &str,
        status: &BranchStatus,
        backlog: Arc<dyn BacklogWriter>,
        secrets: Secrets,
    ) -> Self {
        Self {
            repo,
            wave: wave.to_owned(),
            branch: format_wave_branch_name(wave),
            base: status.base().to_owned(),
            backlog,
            secrets,
            base_commit: status.base_commit().clone(),
            initial_head: status.head().cloned(),
            head: Mutex::new(status.head().cloned()),
            push_lock: Mutex::default(),
            seen_base: Mutex::new(status.base_commit().clone()),
            base_position: Mutex::new(status.get_base_position()),
            reopened_landings: status.iter_dropped_landings().cloned().collect(),
        }
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    pub fn wave(&self) -> &str {
        &self.wave
    }

    pub fn branch(&self) -> &str {
        &self.branch
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    pub fn backlog(&self) -> &dyn BacklogWriter {
        &*self.backlog
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    pub fn format_branch_name(wave: &str) -> String {
        format_wave_branch_name(wave)
    }

    /// `None` if the branch does not exist.
    pub fn find_branch_head(&self) -> Result<Option<Sha>> {
        Ok(self.repo.open_objects()?.resolve_branch(&self.branch))
    }

    /// Whether one of the newest first-parent commits of any of `heads` has this `tree`.
    pub fn is_recent_tree(&self, tree: &Sha, heads: &[Sha]) -> bool {
        let Ok(objects) = self.repo.open_objects() else { return false };
        let mut commits = heads.iter().flat_map(|head| objects.walk_first_parents(head).take(RECENT_TREE_COUNT));
        commits.any(|commit| objects.has_tree(&commit.id, tree))
    }

    /// The changed paths, masked and without the backlog's. `from` defaults to the last parent of `to`.
    pub fn list_changed_paths(&self, from: Option<&Sha>, to: &Sha) -> Result<Vec<String>> {
        let objects = self.repo.open_objects()?;
        let parent = if from.is_none() { objects.read_commit(to)?.parents.pop() } else { None };
        let Some(from) = from.or(parent.as_ref()) else { return Ok(Vec::new()) };
        let paths = objects.list_changed_paths(from, to)?.into_iter().filter(|path| !self.backlog.contains_path(path));
        Ok(paths.map(|path| self.secrets.mask_text(path)).collect())
    }

    /// Moves the branch, if it exists, to the `tip` of a `BaseUpdate`.
    pub fn move_to_tip(&self, tip: &Sha) -> Result<()> {
        let mut head = lock_mutex(&self.head);
        if head.as_ref().is_none_or(|head| head == tip) {
            return Ok(());
        }
        self.move_head(&mut head, tip)?.require_applied(&self.branch)
    }

    /// The first move also pins the base, as evidence in case the base later drops that commit.
    fn move_head(&self, head: &mut Option<Sha>, target: &Sha) -> Result<RefSwap> {
        // The move comes last, so that after any failure the branch is unchanged.
        if *head == self.initial_head {
            self.pin_base(&self.get_base_position().commit)?;
        }
        let swap = self.repo.swap_branch(&self.branch, head.as_ref(), target)?;
        if let RefSwap::Applied = swap {
            *head = Some(target.clone());
        }
        Ok(swap)
    }

    fn pin_base(&self, commit: &Sha) -> Result<()> {
        self.repo.open_objects()?.set_pin(&format!("base/{}", self.wave), Some(commit))
    }

    fn get_base_position(&self) -> BasePosition {
        lock_mutex(&self.base_position).clone()
    }

    /// Merges an item's `branch` onto `tip`. Its edits of the backlog are discarded, or an agent could mark any item done.
    fn apply_item_branch(&self, objects: &ObjectStore, branch: &ItemBranch, tip: &Sha) -> Result<MergedTree> {
        // The user may have merged a later tip into the branch, and resolved its conflicts.
        let has_user_commit =
            branch.base_commit != *tip && objects.read_commit(&branch.commit)?.get_item_key().is_none();
        let merge_base = if has_user_commit { objects.find_merge_base(&branch.commit, tip)? } else { None };
        let merge_base = merge_base.filter(|commit| objects.is_known_ancestor(&branch.base_commit, commit));
        let base = merge_base.as_ref().unwrap_or(&branch.base_commit);
        self.restore_backlog_from(objects, self.repo.merge_with_base(objects, base, tip, &branch.commit)?, tip)
    }

    /// Returns `merged` with the version of the backlog that `source` has.
    fn restore_backlog_from(&self, objects: &ObjectStore, mut merged: MergedTree, source: &Sha) -> Result<MergedTree> {
        for path in self.backlog.list_paths() {
            merged.tree = objects.copy_entry(&merged.tree, &path, source)?;
        }
        merged.conflicts.retain(|path| !self.backlog.contains_path(path));
        Ok(merged)
    }

    /// As `restore_backlog_from`, but only if the backlog conflicts.
    fn restore_conflicting_backlog(
        &self,
        objects: &ObjectStore,
        merged: MergedTree,
        source: &Sha,
    ) -> Result<MergedTree> {
        let has_conflict = merged.conflicts.iter().any(|path| self.backlog.contains_path(path));
        if has_conflict { self.restore_backlog_from(objects, merged, source) } else { Ok(merged) }
    }

    /// The conflicts outside the backlog.
    fn list_conflicts<'a>(&self, merged: &'a MergedTree) -> Vec<&'a String> {
        merged.conflicts.iter().filter(|path| !self.backlog.contains_path(path)).collect()
    }

    /// Returns `tree` with the items of `marks` marked done, and the keys that its backlog contains.
    fn mark_done(&self, objects: &ObjectStore, tree: Sha, marks: &CompletionMarks) -> Result<(Sha, BTreeSet<ItemKey>)> {
        let (files, keys) = self.backlog.mark_done(objects.read_files(&tree, &self.backlog.list_paths()), marks);
        let write_file = |tree, (path, content): &(String, Vec<u8>)| objects.replace_file_content(&tree, path, content);
        Ok((files.iter().try_fold(tree, write_file)?, keys))
    }

    /// A new item next to a completed one is a textual conflict. It is resolved by taking the backlog of `theirs` and
    /// marking the `landings` done again. Any other conflict is an error.
    fn resolve_backlog_conflicts(
        &self,
        objects: &ObjectStore,
        merged: MergedTree,
        theirs: &Sha,
        landings: &BTreeMap<ItemKey, Landing>,
    ) -> Result<Sha> {
        let MergedTree { tree, conflicts } = self.restore_conflicting_backlog(objects, merged, theirs)?;
        if !conflicts.is_empty() {
            let Self { base, branch, .. } = self;
            return Err(Error::config(
                format_args!("{base} and {branch} both changed {}", format_truncated_list(&conflicts)),
                format_args!("Merge them manually (`git merge {branch}`), or start another wave with --wave NAME"),
            ));
        }
        let marks = landings.iter().map(|(key, landing)| (key.clone(), landing.text_digest.clone())).collect();
        let (tree, marked_keys) = self.mark_done(objects, tree, &marks)?;
        if marked_keys.len() == marks.len() {
            return Ok(tree);
        }
        // git may have merged an old item's completion mark onto a new item with the same key.
        let merged_keys =
            &objects.list_done_keys(&tree, &*self.backlog) - &objects.list_done_keys(theirs, &*self.backlog);
        if !merged_keys.iter().any(|key| marks.contains_key(key) && !marked_keys.contains(key)) {
            return Ok(tree);
        }
        let tree = self.restore_backlog_from(objects, MergedTree::from_clean_tree(tree), theirs)?.tree;
        Ok(self.mark_done(objects, tree, &marks)?.0)
    }
}
