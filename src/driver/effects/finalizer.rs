//! The last effect of a wave: merges, pushes unfinished work, opens the wave's pull request and closes the source.

use std::sync::Arc;

use super::{
    local_merger::LocalMerger,
    publisher::{PublishError, Publisher},
};
use crate::{
    cluster::ClusterStore,
    driver::{slot_task::SlotTask, wave_repository::WaveRepository},
    model::{Error, ErrorKind, FinalizeRequest, FinalizeResult, Result},
    source::ItemSource,
    util::blocking::run_blocking,
};

pub(in crate::driver) struct Finalizer {
    repository: Arc<WaveRepository>,
    source: Arc<dyn ItemSource>,
    merger: Arc<LocalMerger>,
    publisher: Arc<Publisher>,
}

impl Finalizer {
    pub fn new(
        repository: &Arc<WaveRepository>,
        source: &Arc<dyn ItemSource>,
        merger: &Arc<LocalMerger>,
        publisher: &Arc<Publisher>,
    ) -> Self {
        let (repository, source) = (Arc::clone(repository), Arc::clone(source));
        Self { repository, source, merger: Arc::clone(merger), publisher: Arc::clone(publisher) }
    }

    pub fn needs_check_slot(&self) -> bool {
        self.repository.delivery().is_merged_locally() || self.merger.has_dropped_commits()
    }

    /// `check_task` must be set if `needs_check_slot`. A failed step does not prevent the later ones.
    pub async fn finalize_wave(&self, request: FinalizeRequest, check_task: Option<&mut SlotTask>) -> FinalizeResult {
        let mut result = FinalizeResult::default();
        if let Some(task) = check_task {
            match self.merger.merge_wave_branch(task).await {
                Ok(has_merged) => result.has_merged = has_merged,
                Err(error) => result.errors.push(error),
            }
            result.has_dropped_commits = self.merger.has_dropped_commits();
        }
        let remote_outage = self.publish_branches(&request, &mut result).await;
        if let Err(error) = run_blocking(|| self.count_commits_behind(&request, remote_outage, &mut result)) {
            result.behind_unmeasured = Some(error.message);
        }
        result.minted_seat_count = self.source.lease_service().map_or(0, |leases| leases.count_minted_seats());
        match self.source.close_source().await {
            Ok(notices) => result.notices.extend(notices),
            Err(error) => result.errors.push(error),
        }
        result
    }

    /// Returns the error of the first push that could not reach the remote.
    async fn publish_branches(&self, request: &FinalizeRequest, result: &mut FinalizeResult) -> Option<Error> {
        let mut remote_outage = None;
        let mut record_error = |error: PublishError| {
            if let PublishError::Push(error @ Error { kind: ErrorKind::Unreachable, .. }) = &error {
                remote_outage.get_or_insert_with(|| error.clone());
            }
            result.errors.push_mut(error.into()).kind
        };
        for unfinished in &request.unfinished {
            match self.publisher.publish_unfinished(unfinished).await.map_err(&mut record_error) {
                Ok(published) => result.published.extend(published.map(|it| (unfinished.item.key.clone(), it))),
                // Each remaining item would wait for the same timeout.
                Err(ErrorKind::Unreachable) => break,
                Err(_) => {}
            }
        }
        let is_last_member = match self.repository.get_cluster() {
            Some(cluster) => cluster.store().leave_wave().await.map_err(|error| record_error(error.into())) == Ok(true),
            None => true,
        };
        let proposal = if self.repository.delivery().uses_pull_requests {
            self.publisher.propose_completion_marks(&request.landed, false).await
        } else if is_last_member {
            self.publisher.propose_wave_branch(&request.landed).await
        } else {
            Ok(None)
        };
        result.proposals.extend(proposal.map_err(record_error).unwrap_or_default());
        remote_outage
    }

    /// Records how far each branch that awaits a merge is behind the base.
    fn count_commits_behind(
        &self,
        request: &FinalizeRequest,
        remote_outage: Option<Error>,
        result: &mut FinalizeResult,
    ) -> Result<()> {
        let (delivery, wave_branch) = (self.repository.delivery(), self.repository.branch_name());
        let branches: Vec<_> = if delivery.uses_pull_requests {
            let branches = request.proposed.iter().chain(request.unfinished.iter().map(|it| &it.branch));
            branches.map(|it| (it.branch.clone(), it.base_commit.clone())).collect()
        } else {
            Vec::from_iter(self.repository.repo().find_branch(wave_branch)?.map(|head| (wave_branch.to_owned(), head)))
        };
        if branches.is_empty() || delivery.is_merged_on_forge() {
            return Ok(());
        }
        if let Some(error) = remote_outage {
            return Err(error);
        }
        if let Some(remote) = self.repository.remote().filter(|_| delivery.uses_pull_requests) {
            remote.fetch_branches(&[self.repository.base_name()])?;
        }
        let base = self.repository.get_base_commit()?;
        for (branch, commit) in branches {
            if let commit_count @ 1.. = self.repository.branch().count_commits_behind(&commit, &base)? {
                result.behind.insert(branch, commit_count);
            }
        }
        Ok(())
    }
}
