//! Detecting that the base has moved or was rewritten during the wave, and fast-forwarding it.

use super::WaveBranch;
use crate::{
    model::{Error, Result, Sha},
    repo::history::{BranchStatus, branch_status::resolve_pinned_base, dropped_commits::BaseRefs},
    util::{mutex::lock_mutex, text::pluralize},
};

impl WaveBranch {
    /// Whether the base has been updated since its position was recorded, even if it is back at the same commit.
    pub fn has_base_moved(&self) -> Result<bool> {
        let (objects, position) = (self.repo.open_objects()?, self.get_base_position());
        Ok(self.repo.find_branch(&self.base)?.as_ref() != Some(&position.commit)
            || *lock_mutex(&self.seen_base) != position.commit
            || BaseRefs::new(&self.repo, &objects, &self.base).read_cursor(&objects)? != position.reflog_cursor)
    }

    /// Compares `head`, or else the wave's branch, with the current local base.
    pub fn compute_branch_status(&self, head: Option<&Sha>) -> Result<BranchStatus> {
        let objects = self.repo.open_objects()?;
        let head = head.cloned().or_else(|| objects.resolve_branch(&self.branch));
        let pinned_base = resolve_pinned_base(&objects, &self.wave);
        BranchStatus::compare_with_base(&self.repo, &self.base, head, pinned_base, &*self.backlog)
    }

    /// The status of `head`, or else of the wave's branch, if the base has dropped one of its commits during the wave.
    pub fn detect_base_rewrite(&self, head: Option<&Sha>) -> Result<Option<BranchStatus>> {
        if self.repo.find_branch(&self.base)?.is_none() || !self.has_base_moved()? {
            return Ok(None);
        }
        Ok(Some(self.compute_branch_status(head)?).filter(BranchStatus::has_dropped_commits))
    }

    /// Fails if the base has dropped a landing that the wave counts as done.
    pub fn check_no_dropped_landings(&self, status: &BranchStatus) -> Result<()> {
        match status.iter_dropped_landings().filter(|commit| !self.reopened_landings.contains(commit)).count() {
            0 => Ok(()),
            dropped_count => Err(Error::config(
                format_args!("{} dropped {} during the wave", self.base, pluralize(dropped_count, "landing")),
                "Run again to rebuild those items, or remove them from the backlog",
            )),
        }
    }

    /// Fast-forwards the base from `expected` to `target`, including the files of a worktree that has it checked out.
    pub fn move_base(&self, expected: &Sha, target: &Sha) -> Result<()> {
        let (objects, base) = (self.repo.open_objects()?, &self.base);
        if let Some(merge_base) = objects.find_merge_base(&self.base_commit, target)?
            && !objects.is_ancestor(&merge_base, expected)?
        {
            let commit = merge_base.as_short();
            return Err(Error::internal(format_args!(
                "moving {base} would restore {commit}, which was dropped from it"
            )));
        }
        self.repo.move_branch(base, objects.resolve_branch(base).is_some().then_some(expected), target)
    }

    /// Fast-forwards the local base to `remote_head`, since the next wave starts from it.
    pub fn fast_forward_base(&self, remote_head: &Sha) -> Result<()> {
        let objects = self.repo.open_objects()?;
        match objects.resolve_branch(&self.base) {
            Some(local) if objects.is_ancestor(&local, remote_head)? => self.move_base(&local, remote_head),
            Some(_) => Err(Error::internal(format_args!("{} has local commits, so pull it manually", self.base))),
            None => Ok(()),
        }
    }

    /// How many commits `base` has that `commit` lacks.
    pub fn count_commits_behind(&self, commit: &Sha, base: &Sha) -> Result<usize> {
        Ok(self.repo.open_objects()?.list_commits(&[base], &[commit])?.len())
    }
}
