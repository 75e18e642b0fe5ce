//! Rebuilding the wave's branch without the commits that the user has dropped from the base. A merge would restore them.

use std::collections::{BTreeMap, BTreeSet};

use super::{WaveBranch, pins::pin_replaced_head};
use crate::{
    model::{Error, ItemBranch, ItemKey, Landing, Result, Sha},
    repo::{
        git::{Commit, ObjectStore, merge_tree::MergedTree},
        history::{
            BranchStatus, collect_landings,
            commit_message::{self, BasePosition},
        },
        item_branch::naming::choose_branch_name,
    },
    util::{
        mutex::lock_mutex,
        text::{format_truncated_list, pluralize},
    },
};

/// The result of updating the wave's branch from its base.
#[derive(Debug)]
pub struct BaseUpdate {
    /// The commit that the wave continues from. The branch moves there once it has passed the checks.
    pub tip: Sha,
    pub landings: BTreeMap<ItemKey, Landing>,
    pub notice: Option<String>,
    /// The base, if the landing queue still has to merge it.
    pub pending_base_merge: Option<ItemBranch>,
}

impl BaseUpdate {
    pub(super) fn new(tip: Sha, landings: BTreeMap<ItemKey, Landing>) -> Self {
        Self { tip, landings, notice: None, pending_base_merge: None }
    }
}

impl WaveBranch {
    /// For a wave that starts on a rewritten base. A replay that conflicts or `needs_check` is left to the landing
    /// queue, which verifies and repairs it. Otherwise the branch moves now.
    pub fn open_on_rewritten_base(&self, status: &BranchStatus, needs_check: bool) -> Result<BaseUpdate> {
        self.check_not_checked_out()?;
        let objects = self.repo.open_objects()?;
        if let Some(head) = status.head().filter(|_| status.has_unmerged_work())
            && (needs_check || !self.list_conflicts(&self.merge_rewritten_base(&objects, status)?).is_empty())
        {
            let branch = self.create_replay_branch(&objects, status)?;
            // A landing on the old head must not record the new base as its position.
            let position = status.commits_to_replay().iter().find_map(Commit::get_base_position);
            let reflog_cursor = position.map_or_default(|position| position.reflog_cursor);
            *lock_mutex(&self.base_position) = BasePosition { commit: branch.base_commit.clone(), reflog_cursor };
            let (notice, landings) = (Some(self.format_replay_notice(status)), status.landings().clone());
            return Ok(BaseUpdate { tip: head.clone(), landings, notice, pending_base_merge: Some(branch) });
        }
        let update = self.replay_onto_base(status)?;
        self.move_to_replayed_tip(status, &update.tip).map(|()| update)
    }

    /// Rebuilds the branch's commits on the base, and fails if they conflict. The branch does not move.
    pub fn replay_onto_base(&self, status: &BranchStatus) -> Result<BaseUpdate> {
        let (objects, base) = (self.repo.open_objects()?, status.base_commit());
        let merged = self.merge_rewritten_base(&objects, status)?;
        self.check_no_conflicts(&merged)?;
        let tree = self.resolve_backlog_conflicts(&objects, merged, base, status.landings())?;
        let (tip, mut notice) = (self.copy_own_commits(&objects, status, &tree)?, self.format_replay_notice(status));
        if let Some(head) = status.head() {
            notice += &format!("; the old head is {}", pin_replaced_head(&objects, &self.wave, head)?);
        }
        let landings = collect_landings(objects.list_commits(&[&tip], &[base])?);
        Ok(BaseUpdate { notice: Some(notice), ..BaseUpdate::new(tip, landings) })
    }

    /// Moves the branch to the `tip` that `replay_onto_base` returned for `status`.
    pub fn move_to_replayed_tip(&self, status: &BranchStatus, tip: &Sha) -> Result<()> {
        self.check_not_checked_out()?;
        self.move_to_tip(tip)?;
        *lock_mutex(&self.seen_base) = status.base_commit().clone();
        self.set_base_position(status.get_base_position())
    }

    /// Updates the base position after the landing queue has moved the branch to a replayed `tip`.
    pub(super) fn record_replay(&self, tip: &Sha) -> Result<()> {
        let status = self.compute_branch_status(Some(tip))?;
        let merge_base = self.repo.open_objects()?.find_merge_base(tip, status.base_commit())?;
        let Some(commit) = merge_base.filter(|_| !status.has_dropped_commits()) else { return Ok(()) };
        self.set_base_position(BasePosition { commit, ..status.get_base_position() })
    }

    fn set_base_position(&self, position: BasePosition) -> Result<()> {
        self.pin_base(&position.commit)?;
        *lock_mutex(&self.base_position) = position;
        Ok(())
    }

    /// The change from the old base to the rewritten one.
    pub(super) fn create_replay_branch(&self, objects: &ObjectStore, status: &BranchStatus) -> Result<ItemBranch> {
        let branch = choose_branch_name(objects, &self.wave, &self.base.as_str().into(), None);
        Ok(ItemBranch {
            branch,
            commit: status.base_commit().clone(),
            base_commit: self.find_old_base(objects, status)?,
        })
    }

    /// The base as it was before the rewrite: a commit with everything that the branch has besides its own commits.
    fn find_old_base(&self, objects: &ObjectStore, status: &BranchStatus) -> Result<Sha> {
        let commits = status.commits_to_replay();
        // A merge that names an absorbed commit has that commit's content through its other parent.
        let absorbed: Vec<Sha> = commits.iter().filter_map(Commit::get_absorbed_commit).collect();
        let excluded: BTreeSet<&Sha> = commits.iter().map(|commit| &commit.id).chain(&absorbed).collect();
        let mut boundary = commits.iter().flat_map(|commit| &commit.parents).filter(|id| !excluded.contains(id));
        let mut old_base = boundary.next().or(status.head()).unwrap_or(status.base_commit()).clone();
        for other in boundary {
            if objects.is_ancestor(&old_base, other)? {
                old_base = other.clone();
            } else if !objects.is_ancestor(other, &old_base)? {
                let _gc_guard = self.repo.lock_gc()?;
                let merged = self.repo.merge_commits(&old_base, other)?;
                self.check_no_conflicts(&merged)?;
                old_base = objects.create_commit(&merged.tree, &[&old_base, other], "A virtual merge base\n")?;
                self.pin_pending_commit(&old_base, Some(&old_base))?;
            }
        }
        Ok(old_base)
    }

    /// The three-way merge of the head and the base of `status`, from the old base. It has the edits of merge commits.
    pub(super) fn merge_rewritten_base(&self, objects: &ObjectStore, status: &BranchStatus) -> Result<MergedTree> {
        let head = status.head().unwrap_or(status.base_commit());
        self.repo.merge_with_base(objects, &self.find_old_base(objects, status)?, head, status.base_commit())
    }

    /// Copies the branch's own commits onto the base, and returns a commit whose tree is `final_tree`.
    /// A path in which one commit conflicts gets its content from `final_tree`.
    pub(super) fn copy_own_commits(
        &self,
        objects: &ObjectStore,
        status: &BranchStatus,
        final_tree: &Sha,
    ) -> Result<Sha> {
        let mut tip = status.base_commit().clone();
        for commit in status.commits_to_replay().iter().rev().filter(|commit| commit.parents.len() == 1) {
            let mut merged = self.repo.merge_with_base(objects, &commit.parents[0], &tip, &commit.id)?;
            for path in merged.conflicts.extract_if(.., |path| !self.backlog.contains_path(path)) {
                merged.tree = objects.copy_entry(&merged.tree, &path, final_tree)?;
            }
            let tree =
                self.resolve_backlog_conflicts(objects, merged, &tip, &commit.get_landing().into_iter().collect())?;
            tip = if commit.is_wave_landing() {
                let message = commit_message::set_base_position(&commit.message, &status.get_base_position());
                objects.create_commit(&tree, &[&tip], &message)?
            } else {
                objects.copy_commit(&commit.id, &tree, &tip)?
            };
        }
        if objects.get_tree_id(&tip)? == *final_tree {
            return Ok(tip);
        }
        objects.create_commit(final_tree, &[&tip], &commit_message::format_replay_remainder(&self.base, &self.branch))
    }

    fn check_no_conflicts(&self, merged: &MergedTree) -> Result<()> {
        match &self.list_conflicts(merged)[..] {
            [] => Ok(()),
            paths => Err(self.create_replay_error(&format!("conflicts with it in {}", format_truncated_list(paths)))),
        }
    }

    /// A branch that is checked out can only be fast-forwarded.
    pub(super) fn check_not_checked_out(&self) -> Result<()> {
        if !self.repo.is_checked_out(&self.branch) {
            return Ok(());
        }
        Err(Error::config(
            format_args!("{} has commits that were dropped from {}, and is checked out", self.branch, self.base),
            "Switch that checkout to another branch, then run again",
        ))
    }

    /// `symptom` completes a sentence whose subject is the wave's branch.
    pub fn create_replay_error(&self, symptom: &str) -> Error {
        let Self { base, branch, .. } = self;
        Error::config(
            format_args!("{base} was rewritten, and {branch} {symptom}"),
            format_args!(
                "Run `git rebase -i {base} {branch}` and omit what {base} dropped, or start another wave with --wave NAME"
            ),
        )
    }

    fn format_replay_notice(&self, status: &BranchStatus) -> String {
        let notice =
            format!("{} was rewritten, so the commits of {} are replayed on top of it", self.base, self.branch);
        match status.iter_dropped_landings().len() {
            0 => notice,
            dropped_count => format!("{notice}, without {} that it dropped", pluralize(dropped_count, "landing")),
        }
    }
}
