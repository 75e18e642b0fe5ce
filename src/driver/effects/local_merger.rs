//! Updates the wave's branch from its base and verifies it. For a local `--merge`, then moves the base to it.

use std::sync::Arc;

use super::check_runner::CheckRunner;
use crate::{
    driver::{slot_task::SlotTask, wave_repository::WaveRepository},
    model::{CheckOutcome, Error, Result, Sha},
    repo::BranchStatus,
    util::blocking::run_blocking,
    wave::policy::{WaveMergeStep, plan_wave_merge},
};

pub(in crate::driver) struct LocalMerger {
    repository: Arc<WaveRepository>,
    checks: Arc<CheckRunner>,
    /// The wave only writes a plan, and does not use its branch.
    is_planning: bool,
}

impl LocalMerger {
    pub fn new(repository: &Arc<WaveRepository>, checks: &Arc<CheckRunner>, is_planning: bool) -> Self {
        Self { repository: Arc::clone(repository), checks: Arc::clone(checks), is_planning }
    }

    /// Whether this supervisor owns the wave's branch, and the branch has commits that the base has dropped.
    /// If the base cannot be read, the next wave handles it.
    pub fn has_dropped_commits(&self) -> bool {
        let wave_branch = self.repository.branch();
        let detect_dropped_commits = || {
            wave_branch.has_base_moved().unwrap_or(true)
                && wave_branch.compute_branch_status(None).is_ok_and(|status| status.has_dropped_commits())
        };
        self.repository.delivery().owns_wave_branch() && !self.is_planning && run_blocking(detect_dropped_commits)
    }

    /// Removes the commits that the base dropped from the wave's branch, and then performs a local `--merge`.
    /// Returns whether the base moved. Work that cannot be merged stays on the wave's branch.
    pub async fn merge_wave_branch(&self, task: &mut SlotTask) -> Result<bool> {
        let wave_branch = self.repository.branch();
        let mut status = run_blocking(|| wave_branch.compute_branch_status(None))?;
        if status.has_dropped_commits() {
            if self.replay_and_verify(task, &status).await?.is_none() {
                return Ok(false);
            }
            status = run_blocking(|| wave_branch.compute_branch_status(None))?;
        }
        if !self.repository.delivery().is_merged_locally() {
            return Ok(false);
        }
        let Some(tip) = self.update_and_verify(task, &status).await? else { return Ok(false) };
        run_blocking(|| wave_branch.move_base(status.base_commit(), &tip))
            .map_err(|it| self.wrap_checkout_error(it))?;
        Ok(true)
    }

    /// Moves the wave's branch to a commit that contains the base of `status` and passes its check, and returns that.
    /// `None` if there is nothing to merge, or the check was stopped.
    pub async fn update_and_verify(&self, task: &mut SlotTask, status: &BranchStatus) -> Result<Option<Sha>> {
        if !status.has_unmerged_work() || task.is_stopped() {
            return Ok(None);
        }
        match plan_wave_merge(status.landings().values(), status.has_dropped_commits()) {
            WaveMergeStep::RequireUserMerge(commit) => {
                let commit = commit.as_short();
                let message =
                    format!("{commit} changes CI or gbfleet's settings, or adds what looks like a credential");
                Err(self
                    .wrap_error(Error::internal(message).with_hint("Read that commit, and merge the branch yourself")))
            }
            WaveMergeStep::ReplayOntoBase => self.replay_and_verify(task, status).await,
            WaveMergeStep::MergeBase => self.merge_base_and_verify(task, status).await,
        }
    }

    async fn merge_base_and_verify(&self, task: &mut SlotTask, status: &BranchStatus) -> Result<Option<Sha>> {
        let (wave_branch, pin_owner) = (self.repository.branch(), self.repository.branch_name());
        let merge_base = || wave_branch.update_from_base(status, true);
        let update = run_blocking(|| wave_branch.create_pinned_commit(pin_owner, merge_base, |it| Some(&it.tip)))
            .map_err(|error| self.wrap_error(error))?;
        if update.pending_base_merge.is_some() {
            let error = Error::internal("the branches conflict").with_hint("Run again to start a repair job");
            return Err(self.wrap_error(error));
        }
        match self.checks.check_commit(task, &update.tip).await? {
            CheckOutcome::Passed => {
                run_blocking(|| wave_branch.move_to_tip(&update.tip)).map_err(|it| self.wrap_checkout_error(it))?;
                Ok(Some(update.tip))
            }
            CheckOutcome::Failed(failure) => {
                let error = Error::internal(format_args!("on the merged tree, {}", failure.summary));
                Err(self.wrap_error(error.with_hint("Fix the failure, then run again")))
            }
            CheckOutcome::Stopped => Ok(None),
        }
    }

    /// Moves the wave's branch to its replay on the base of `status`, if that passes. `None` if the check was stopped.
    async fn replay_and_verify(&self, task: &mut SlotTask, status: &BranchStatus) -> Result<Option<Sha>> {
        let (wave_branch, pin_owner) = (self.repository.branch(), self.repository.branch_name());
        let replay = || wave_branch.replay_onto_base(status);
        let update = run_blocking(|| wave_branch.create_pinned_commit(pin_owner, replay, |it| Some(&it.tip)));
        let tip = update.map_err(|error| self.wrap_error(error))?.tip;
        let is_empty = tip == *status.base_commit();
        match if is_empty { CheckOutcome::Passed } else { self.checks.check_commit(task, &tip).await? } {
            CheckOutcome::Passed => run_blocking(|| wave_branch.move_to_replayed_tip(status, &tip))?,
            CheckOutcome::Failed(failure) => {
                let symptom = format!("depends on what was dropped: without it, {}", failure.summary);
                return Err(self.wrap_error(wave_branch.create_replay_error(&symptom)));
            }
            CheckOutcome::Stopped => return Ok(None),
        }
        wave_branch.check_no_dropped_landings(status).map(|()| Some(tip))
    }

    fn wrap_checkout_error(&self, error: Error) -> Error {
        self.wrap_error(error.with_hint("Commit or stash the conflicting changes in the checkout, then run again"))
    }

    /// States that the work is still on the wave's branch. The result is `Internal`, whatever the kind of `error`.
    fn wrap_error(&self, Error { message, hint, .. }: Error) -> Error {
        let (branch, base) = (self.repository.branch_name(), self.repository.base_name());
        Error { hint, ..Error::internal(format_args!("{branch} was not merged into {base}: {message}")) }
    }
}
