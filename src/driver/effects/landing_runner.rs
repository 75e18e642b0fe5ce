//! The git operations that land an item: composing its commit, advancing the wave's branch, and cleaning up.

use std::sync::Arc;

use tracing::debug;

use crate::{
    driver::{event_sender::EventSender, wave_repository::WaveRepository},
    model::{
        Event, Item, ItemBranch, ItemKey, LandingCommit, MergeResult, RefUpdate, Result, Sha, Verdict, VerifyResult,
    },
    repo::LandingMetadata,
    source::ItemSource,
    util::blocking::run_blocking,
};

pub(in crate::driver) struct LandingRunner {
    repository: Arc<WaveRepository>,
    source: Arc<dyn ItemSource>,
    /// The result that a composed commit records. The commit lands only after its check has passed.
    verify_result: VerifyResult,
}

impl LandingRunner {
    pub fn new(repository: &Arc<WaveRepository>, source: &Arc<dyn ItemSource>, has_verify: bool) -> Self {
        let verify_result = if has_verify { VerifyResult::Passed } else { VerifyResult::None };
        Self { repository: Arc::clone(repository), source: Arc::clone(source), verify_result }
    }

    /// Merges `branch` onto `tip`, as a merge of `base` if that is set. Blocks.
    pub fn merge_with_tip(
        &self,
        item: &Item,
        branch: Option<ItemBranch>,
        tip: &Sha,
        verdict: Verdict,
        is_approved: bool,
        base: Option<Sha>,
    ) -> Result<MergeResult> {
        let (wave_branch, marks_done) = (self.repository.branch(), !self.repository.delivery().uses_pull_requests);
        let metadata = LandingMetadata { verify: self.verify_result, verdict, marks_done, is_approved };
        let compose = || match base.zip(branch.as_ref()) {
            Some((base, branch)) => wave_branch.create_base_merge_commit(&base, branch, tip, metadata),
            None => wave_branch.create_landing_commit(item, branch.as_ref(), tip, metadata),
        };
        wave_branch.create_pinned_commit(&item.key, compose, MergeResult::get_commit)
    }

    /// Copies the chosen candidate's `branch` to the branch of `item`. Blocks.
    pub fn select_candidate(&self, item: &Item, branch: &ItemBranch) -> Result<Option<ItemBranch>> {
        let _gc_guard = self.repository.repo().lock_gc()?;
        self.repository.branch().adopt_candidate(item, branch)
    }

    /// Moves the wave's branch to `commit`. `below` are its unlanded ancestors, oldest first.
    pub async fn advance_wave_branch(
        &self,
        commit: &LandingCommit,
        below: &[(ItemKey, LandingCommit)],
        events: &EventSender,
    ) -> Result<RefUpdate> {
        let (old_head, new_head) = (&below.first().map_or(commit, |(_, oldest)| oldest).parent, &commit.landing.commit);
        if let Some(cluster) = self.repository.get_cluster() {
            return cluster.advance_branch(old_head, new_head).await;
        }
        run_blocking(|| {
            let update = self.repository.branch().advance_branch(old_head, new_head)?;
            if update == RefUpdate::Applied {
                match self.repository.branch().poll_base_update(new_head) {
                    Ok(Some(base)) => events.send_event(Event::BaseMoved(base)),
                    Ok(None) => {}
                    Err(error) => debug!(%error, "reading the base failed; the next wave merges it"),
                }
            }
            Ok(update)
        })
    }

    /// Blocks. Finalization repeats a failed push and reports its error.
    pub fn push_wave_branch(&self) {
        if let Some(Err(error)) = self.repository.remote().map(|it| self.repository.branch().push_wave_branch(it)) {
            debug!(%error, "pushing the wave's branch failed");
        }
    }

    /// Deletes the item's pin and its `landed_branch`, and releases its claim.
    pub async fn release_item(
        &self,
        item: &Item,
        landed_branch: Option<ItemBranch>,
        park_reason: Option<&crate::model::ParkReason>,
    ) -> Result<()> {
        // A leftover pin or landed branch is harmless.
        if let Err(error) = run_blocking(|| self.repository.branch().pin_pending_commit(&item.key, None)) {
            debug!(%error, "deleting the pin failed");
        }
        if let Some(Err(error)) = landed_branch.map(|branch| run_blocking(|| self.delete_item_branch(item, &branch))) {
            debug!(%error, "deleting the landed branch failed");
        }
        if let Some(reason) = park_reason {
            self.source.report_parked(item, reason).await?;
        }
        let Some(leases) = self.source.lease_service() else { return Ok(()) };
        leases.release_item(item).await
    }

    fn delete_item_branch(&self, item: &Item, branch: &ItemBranch) -> Result<()> {
        self.repository.repo().delete_branch(&branch.branch, &branch.commit)?;
        let Some(cluster) = self.repository.get_cluster() else { return Ok(()) };
        cluster.delete_checkpoints(item, &branch.branch)
    }
}
