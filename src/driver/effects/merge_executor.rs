//! Runs the steps of `--merge` on a forge. The core chooses each step from the results of the earlier ones.

use std::{collections::BTreeMap, fmt::Write, sync::Arc};

use tokio::sync::watch;

use super::{check_runner::CheckRunner, local_merger::LocalMerger, publisher::Publisher};
use crate::{
    child::StopRequest,
    driver::{
        event_sender::EventSender,
        remote_services::NO_REMOTE,
        slot_runner::SlotRunner,
        slot_task::{SlotTask, TaskSubject, wait_for_stop},
        wave_repository::WaveRepository,
    },
    forge::{Forge, MergeReply, MergeRequest},
    ledger::Database,
    model::{
        CheckOutcome, CheckState, Error, Failure, ForgeCheck, Item, ItemBranch, ItemKey, Landing, MergeResult,
        MergeStep, MergeStepResult, MergeTarget, Mergeability, Proposal, PullRequest, PullRequestState,
        PullRequestStatus, Result, Sha, Verdict, VerifyResult,
    },
    repo::{LandingMetadata, MergeDetector, Remote},
    source::ItemSource,
    util::{
        blocking::run_blocking,
        text::{format_truncated_list, sanitize_text, truncate_middle},
    },
};

const MAX_LOG_COUNT: usize = 4;
/// The limit for all logs of one pull request together.
const MAX_LOG_BYTES: usize = 16 << 10;

pub(in crate::driver) struct MergeExecutor {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    source: Arc<dyn ItemSource>,
    database: Database,
    checks: Arc<CheckRunner>,
    local_merger: Arc<LocalMerger>,
    publisher: Arc<Publisher>,
}

impl MergeExecutor {
    pub fn new(
        repository: &Arc<WaveRepository>,
        slots: &Arc<SlotRunner>,
        source: &Arc<dyn ItemSource>,
        database: &Database,
        checks: &Arc<CheckRunner>,
        local_merger: &Arc<LocalMerger>,
        publisher: &Arc<Publisher>,
    ) -> Self {
        let (repository, slots, source) = (Arc::clone(repository), Arc::clone(slots), Arc::clone(source));
        let (checks, local_merger, publisher) = (Arc::clone(checks), Arc::clone(local_merger), Arc::clone(publisher));
        Self { repository, slots, source, database: database.clone(), checks, local_merger, publisher }
    }

    pub async fn run_step(
        &self,
        step: MergeStep,
        stop: watch::Receiver<StopRequest>,
        events: &EventSender,
    ) -> Result<MergeStepResult> {
        let begin_task =
            |stop| self.slots.begin_task(self.slots.acquire_check_slot(), TaskSubject::default(), stop, events);
        match step {
            MergeStep::PublishWaveBranch(landed) => {
                let mut task = begin_task(stop);
                let result = self.publish_wave_branch(&mut task, &landed).await;
                self.slots.release_slot(task.into_lease());
                result.map(MergeStepResult::WaveBranchPublished)
            }
            MergeStep::VerifyMerge(target, tip) => {
                let mut task = begin_task(stop);
                let result = self.verify_merge(&mut task, &target, tip).await;
                self.slots.release_slot(task.into_lease());
                result
            }
            MergeStep::GetStatus(target) => run_until_stopped(stop, self.find_status(&target, events)).await,
            MergeStep::FindOpenPullRequests(heads) => {
                run_until_stopped(stop, self.find_open_pull_requests(&heads)).await
            }
            MergeStep::FetchCheckLogs(target, failed_checks) => {
                run_until_stopped(stop, self.fetch_check_logs(&target.work, &failed_checks)).await
            }
            MergeStep::MarkReady(number) => {
                let mark_ready =
                    async { self.get_forge()?.mark_ready(number).await.map(|()| MergeStepResult::MarkedReady) };
                run_until_stopped(stop, mark_ready).await
            }
            MergeStep::Merge { target, number, onto } => {
                run_until_stopped(stop, self.merge_pull_request(&target, number, &onto, events)).await
            }
        }
    }

    fn get_forge(&self) -> Result<&dyn Forge> {
        self.repository.services().forge().map_err(Error::internal)
    }

    fn get_remote(&self) -> Result<&Remote> {
        self.repository.remote().ok_or_else(|| Error::internal(NO_REMOTE))
    }

    fn fetch_base(&self) -> Result<Sha> {
        let (remote, base) = (self.get_remote()?, self.repository.base_name());
        run_blocking(|| remote.fetch_branches(&[base]))?;
        let head = remote.find_branch_head(base)?;
        head.ok_or_else(|| Error::internal(format_args!("{} has no branch {base}", remote.name())))
    }

    async fn find_status(&self, target: &MergeTarget, events: &EventSender) -> Result<MergeStepResult> {
        let forge = self.get_forge()?;
        let Some(found) = forge.find_pull_request(&target.work.branch).await? else {
            return Ok(MergeStepResult::Status(None));
        };
        self.read_status(target, forge.get_pull_request(found.number).await?, events).await
    }

    /// Merges pull request `number` only if the head of the base is still `expected_base`.
    async fn merge_pull_request(
        &self,
        target: &MergeTarget,
        number: u64,
        expected_base: &Sha,
        events: &EventSender,
    ) -> Result<MergeStepResult> {
        let (forge, tip) = (self.get_forge()?, self.fetch_base()?);
        if tip != *expected_base {
            return Ok(MergeStepResult::BaseMoved(tip));
        }
        let format_message = |item: &Arc<Item>| self.repository.branch().format_squash_message(item, &target.work);
        let squash_message = target.item.as_ref().map(format_message).transpose()?;
        let request = MergeRequest { number, expected_head: target.work.commit.clone(), squash_message };
        let reply = forge.merge_pull_request(&request).await?;
        // The reply may have been lost, or another client may have merged first.
        match (reply, forge.get_pull_request(number).await?) {
            (_, pull_request @ PullRequest { state: PullRequestState::Merged(_), .. }) => {
                self.read_status(target, pull_request, events).await
            }
            (MergeReply::Declined(reason), _) => Ok(MergeStepResult::Declined(reason)),
            (MergeReply::Sent, _) => Ok(MergeStepResult::Unknown),
        }
    }

    /// The server's signed-off items that have an open pull request at their commit in `heads`.
    async fn find_open_pull_requests(&self, heads: &BTreeMap<ItemKey, Sha>) -> Result<MergeStepResult> {
        let (forge, remote, mut open_items) = (self.get_forge()?, self.get_remote()?, Vec::new());
        let Some(reviews) = self.source.review_service() else {
            return Ok(MergeStepResult::OpenPullRequests(open_items));
        };
        let base = self.repository.get_base_commit()?;
        for item in reviews.list_signed_off_items().await? {
            let (Some(head), Some(name)) = (heads.get(&item.key), &item.branch) else { continue };
            let branch = run_blocking(|| self.repository.branch().resolve_named_branch(Some(remote), name, &base))?;
            if let Some(branch) = branch.filter(|branch| branch.commit == *head)
                && forge.find_pull_request(name).await?.is_some_and(|it| it.state == PullRequestState::Open)
            {
                open_items.push((Arc::new(item), branch));
            }
        }
        Ok(MergeStepResult::OpenPullRequests(open_items))
    }

    async fn read_status(
        &self,
        target: &MergeTarget,
        pull_request: PullRequest,
        events: &EventSender,
    ) -> Result<MergeStepResult> {
        let head = &target.work.commit;
        if let PullRequestState::Merged(merge_commit) = &pull_request.state
            && pull_request.head == *head
            && pull_request.base == self.repository.base_name()
        {
            return self.confirm_merge(target, merge_commit.as_ref().unwrap_or(head), &pull_request.url, events).await;
        }
        let attestations = match (self.source.review_service(), &target.item) {
            (Some(reviews), Some(item)) => Some(reviews.load_attestations(&item.id).await?),
            _ => None,
        };
        let tip = (pull_request.mergeability == Mergeability::Outdated).then(|| self.fetch_base()).transpose()?;
        let checks = self.get_forge()?.list_checks(head).await?;
        Ok(MergeStepResult::Status(Some(Box::new(PullRequestStatus { pull_request, checks, attestations, tip }))))
    }

    /// A merge that the forge reports counts only once the fetched base contains `merge_commit`.
    async fn confirm_merge(
        &self,
        MergeTarget { item, work: branch }: &MergeTarget,
        merge_commit: &Sha,
        url: &str,
        events: &EventSender,
    ) -> Result<MergeStepResult> {
        let (tip, remote) = (self.fetch_base()?, self.get_remote()?);
        let landing = run_blocking(|| {
            let mut detector = MergeDetector::new(self.repository.repo(), &tip, &())?;
            let is_merged = detector.contains_commit(merge_commit)? == Some(true);
            is_merged.then(|| detector.read_landing(&branch.commit, Some(merge_commit.clone()))).transpose()
        })?;
        let Some(mut landing) = landing else { return Ok(MergeStepResult::Unknown) };
        let mut cleanup_result = Ok(());
        if let (Some(reviews), Some(item)) = (self.source.review_service(), item) {
            landing.verdict = Verdict::Approved;
            cleanup_result = reviews.report_merge(&item.id, url, merge_commit).await;
        }
        if !self.repository.delivery().uses_pull_requests {
            cleanup_result = run_blocking(|| self.repository.branch().fast_forward_base(&tip));
        } else if branch.branch.starts_with("gb/")
            && let Err(error) = run_blocking(|| remote.delete_branch(&branch.branch, &branch.commit))
        {
            tracing::debug!(%error, "deleting the merged branch failed; the forge may have deleted it");
        }
        if let Err(error) = cleanup_result {
            events.send_notice(format!("{url} is merged, but the update after the merge failed: {}", error.message));
        }
        let is_as_verified = self.repository.get_tree_id(&tip)? == self.repository.get_tree_id(&branch.commit)?;
        Ok(MergeStepResult::Merged { landing, tip, is_as_verified })
    }

    async fn fetch_check_logs(&self, branch: &ItemBranch, failed_checks: &[ForgeCheck]) -> Result<MergeStepResult> {
        let (forge, log_count, mut logs) = (self.get_forge()?, failed_checks.len().min(MAX_LOG_COUNT), String::new());
        for check in &failed_checks[..log_count] {
            let log = forge.fetch_check_log(check).await.unwrap_or_default();
            // Mask first, since truncation could leave part of a secret that no longer matches.
            let text = self.repository.secrets().mask_text(format!("{}\n{log}", check.summary));
            let text = sanitize_text(&truncate_middle(&text, MAX_LOG_BYTES / log_count));
            let _ = writeln!(logs, "{}:\n{text}\n", check.name);
        }
        let base_checks = forge.list_checks(&branch.base_commit).await?.into_iter();
        let failing_on_base = base_checks.filter(|it| it.state == CheckState::Failed).map(|it| it.name).collect();
        Ok(MergeStepResult::CheckLogs { logs: logs.trim_end().into(), failing_on_base })
    }

    /// Checks the commit that merging `target` onto `tip` would create.
    async fn verify_merge(&self, task: &mut SlotTask, target: &MergeTarget, tip: Sha) -> Result<MergeStepResult> {
        let MergeTarget { item: Some(item), work: branch } = target else { return Ok(MergeStepResult::Unknown) };
        let report_failure =
            |summary: String, evidence| Ok(MergeStepResult::MergeVerified(Err(Failure { summary, evidence })));
        let record = self.database.load_item_record(self.repository.wave_name(), &item.key).await?;
        let is_approved = record.is_some_and(|record| record.approved_commit.as_ref() == Some(&branch.commit));
        let metadata =
            LandingMetadata { verify: VerifyResult::None, verdict: Verdict::Approved, marks_done: false, is_approved };
        let wave_branch = self.repository.branch();
        let compose = || wave_branch.create_landing_commit(item, Some(branch), &tip, metadata);
        let commit =
            match run_blocking(|| wave_branch.create_pinned_commit(&item.key, compose, MergeResult::get_commit))? {
                MergeResult::Clean(commit) => commit,
                MergeResult::Conflict(paths) | MergeResult::ConflictMarkers(paths) => {
                    return report_failure("it conflicts with the base".into(), format_truncated_list(&paths));
                }
                MergeResult::SecretsFound(locations) => {
                    return report_failure("it contains a secret".into(), format_truncated_list(&locations));
                }
            };
        if commit.landing.sensitive {
            let changes = format_truncated_list(&commit.sensitive_changes);
            return Ok(MergeStepResult::Declined(format!("it has sensitive changes that require approval: {changes}")));
        }
        match self.checks.check_with_retry(task, &commit.landing.commit).await? {
            CheckOutcome::Passed => Ok(MergeStepResult::MergeVerified(Ok(tip))),
            CheckOutcome::Failed(Failure { summary, evidence }) => {
                report_failure(format!("together with {}, {summary}", self.repository.base_name()), evidence)
            }
            CheckOutcome::Stopped => Ok(MergeStepResult::Unknown),
        }
    }

    /// Proposes the wave's branch, or with `--land pr` the branch of completion marks, and checks its head.
    async fn publish_wave_branch(
        &self,
        task: &mut SlotTask,
        landed: &[(Arc<Item>, Landing)],
    ) -> Result<Option<(ItemBranch, Proposal)>> {
        if landed.is_empty() {
            return Ok(None);
        }
        let (base_commit, remote) = (self.fetch_base()?, self.get_remote()?);
        let (verified_tip, proposed) = if self.repository.delivery().uses_pull_requests {
            (None, self.publisher.propose_completion_marks(landed, true).await?)
        } else {
            let status = run_blocking(|| self.repository.branch().compute_remote_status(remote))?;
            let Some(tip) = self.local_merger.update_and_verify(task, &status).await? else { return Ok(None) };
            (Some(tip), self.publisher.propose_wave_branch(landed).await?)
        };
        let Some((branch, proposal)) = proposed else { return Ok(None) };
        let Some(commit) = verified_tip.or(remote.find_branch_head(&branch)?) else { return Ok(None) };
        match self.checks.check_commit(task, &commit).await? {
            CheckOutcome::Passed => Ok(Some((ItemBranch { branch, commit, base_commit }, proposal))),
            CheckOutcome::Failed(failure) => Err(Error::internal(format_args!("on {branch}, {}", failure.summary))),
            CheckOutcome::Stopped => Ok(None),
        }
    }
}

/// Abandons `request` on a stop, so that a slow forge does not delay shutdown. The next wave can repeat it.
async fn run_until_stopped(
    stop_request: watch::Receiver<StopRequest>,
    request: impl Future<Output = Result<MergeStepResult>>,
) -> Result<MergeStepResult> {
    tokio::select! {
        result = request => result,
        () = wait_for_stop(stop_request) => Ok(MergeStepResult::Unknown),
    }
}
