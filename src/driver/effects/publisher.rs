//! Pushes branches, opens their pull requests, and reports them to the item source.

use std::{collections::BTreeSet, sync::Arc};

use super::seat_registry::SeatRegistry;
use crate::{
    driver::{remote_services::NO_REMOTE, wave_repository::WaveRepository},
    forge::PullRequestDraft,
    ledger::Database,
    model::{
        Error, ErrorKind, Item, ItemBranch, ItemKey, Landing, LandingCommit, Proposal, ProviderSelection,
        PublishedBranch, Result, Step, UnfinishedItem, Verdict, VerifyResult,
    },
    prompt::fence_text,
    query,
    repo::format_pull_request_title,
    source::{ItemSource, Submission},
    util::{
        blocking::run_blocking,
        text::{pluralize, truncate_middle, truncate_to_line},
    },
    view::format_code_span,
};

/// A branch of the wave itself, and its proposal. `None` if there is nothing to propose.
pub(super) type WaveProposal = Option<(String, Proposal)>;

/// Distinguishes a failed push, after which finalization does not contact an unreachable remote again.
pub(super) enum PublishError {
    Push(Error),
    Other(Error),
}

impl From<Error> for PublishError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<PublishError> for Error {
    fn from((PublishError::Push(error) | PublishError::Other(error)): PublishError) -> Self {
        error
    }
}

pub(in crate::driver) struct Publisher {
    repository: Arc<WaveRepository>,
    source: Arc<dyn ItemSource>,
    seats: Arc<SeatRegistry>,
    database: Database,
    verify: Option<String>,
}

impl Publisher {
    pub fn new(
        repository: &Arc<WaveRepository>,
        source: &Arc<dyn ItemSource>,
        seats: &Arc<SeatRegistry>,
        database: &Database,
        verify: Option<String>,
    ) -> Self {
        let (repository, source, seats) = (Arc::clone(repository), Arc::clone(source), Arc::clone(seats));
        Self { repository, source, seats, database: database.clone(), verify }
    }

    /// Pushes `commit` to the item's `branch`, opens its pull request, and submits it for review on a server.
    pub async fn publish_item(
        &self,
        item: &Item,
        mut branch: Option<ItemBranch>,
        commit: &LandingCommit,
        keeps_history: bool,
        author: &ProviderSelection,
    ) -> Result<PublishedBranch> {
        let (wave_branch, remote) = (self.repository.branch(), self.repository.remote());
        let (mut proposal, mut changed_paths) = (Proposal::Local("it needs no edit".into()), Vec::new());
        if let Some(branch) = branch.as_mut().filter(|_| !commit.landing.unchanged) {
            *branch = run_blocking(|| wave_branch.publish_landing_commit(remote, item, branch, commit, keeps_history))?;
            changed_paths = run_blocking(|| wave_branch.list_changed_paths(Some(&branch.base_commit), &branch.commit))?;
            let body = self.format_item_body(item, &commit.landing);
            proposal = self.open_pull_request(&branch.branch, format_pull_request_title(item), body).await?;
        }
        if let Some(reviews) = self.source.review_service() {
            let branch = branch.as_ref().filter(|_| !commit.landing.unchanged);
            let (branch_name, verify_command) = (branch.map_or("", |it| &it.branch), self.verify.as_deref());
            let claim = self.seats.create_claim_request(author, Step::Build, branch_name, &commit.parent);
            let submission = Submission { branch, changed_paths: &changed_paths, proposal: &proposal, verify_command };
            reviews.submit_for_review(item, claim, submission).await?;
        }
        Ok(PublishedBranch { branch, proposal })
    }

    /// `None` if there is no remote, or it already has the branch's head.
    pub(super) async fn publish_unfinished(
        &self,
        unfinished: &UnfinishedItem,
    ) -> Result<Option<PublishedBranch>, PublishError> {
        let UnfinishedItem { item, branch, record, reason } = unfinished;
        let (wave_branch, delivery) = (self.repository.branch(), self.repository.delivery());
        let Some(remote) = self.repository.remote() else { return Ok(None) };
        if remote.find_branch_head(&branch.branch)?.as_ref() == Some(&branch.commit) {
            return Ok(None);
        }
        let keep_local =
            |reason| Ok(Some(PublishedBranch { branch: Some(branch.clone()), proposal: Proposal::Local(reason) }));
        if delivery.owns_wave_branch()
            && run_blocking(|| wave_branch.detect_base_rewrite(Some(&branch.base_commit)))?.is_some()
        {
            return keep_local(format!("it is built on a commit that {} dropped", self.repository.base_name()));
        }
        let is_approved = record.approved_commit.as_ref() == Some(&branch.commit);
        let push = || wave_branch.publish_unfinished_work(remote, item, branch, is_approved, record.has_extra_commits);
        let pushed = match run_blocking(push).map_err(PublishError::Push)? {
            Ok(pushed) => pushed,
            Err(reason) => return keep_local(reason),
        };
        let proposal = if delivery.uses_pull_requests {
            let (quotation, reason) = (quote_item(item), fence_text(&truncate_middle(reason, 2000)));
            let body = format!(
                "**Unfinished: do not merge.** The next attempt starts from this branch.\n\n{quotation}\n\n{reason}\n"
            );
            self.open_pull_request(&pushed.branch, format!("WIP: {}", format_pull_request_title(item)), body).await?
        } else {
            Proposal::Pushed("it is unfinished".into())
        };
        if let Some(reviews) = self.source.review_service() {
            let submission =
                Submission { branch: Some(&pushed), changed_paths: &[], proposal: &proposal, verify_command: None };
            match reviews.report_salvage(item, submission, reason).await {
                // The branch is pushed, so an unreachable server loses no work.
                Err(error) if error.kind == ErrorKind::Unreachable => tracing::debug!(%error, "salvage report failed"),
                result => result?,
            }
        }
        Ok(Some(PublishedBranch { branch: Some(pushed), proposal }))
    }

    /// Pushes the wave's branch and opens its pull request.
    pub(super) async fn propose_wave_branch(
        &self,
        landed: &[(Arc<Item>, Landing)],
    ) -> Result<WaveProposal, PublishError> {
        let Some(remote) = self.repository.remote().filter(|_| !landed.is_empty()) else { return Ok(None) };
        let (wave_branch, delivery) = (self.repository.branch(), self.repository.delivery());
        let is_merged = || wave_branch.compute_remote_status(remote).is_ok_and(|status| !status.has_unmerged_work());
        if delivery.merge && run_blocking(is_merged) {
            return Ok(None);
        }
        // In a shared wave, each landing has already pushed the branch.
        if !delivery.is_shared && !run_blocking(|| wave_branch.push_wave_branch(remote)).map_err(PublishError::Push)? {
            return Ok(None);
        }
        // The closing lines come first, since a long body is truncated.
        let closing_lines: String =
            landed.iter().filter_map(|(item, _)| Some(self.source.format_closing_line(item)? + "\n")).collect();
        let report = query::read_report(&self.database, self.repository.wave_name()).await?.format_items_markdown();
        let (branch, body) =
            (self.repository.branch_name(), format!("Each item is one commit.\n\n{closing_lines}\n{report}"));
        let title = format!("{branch}: {}", pluralize(landed.len(), "item"));
        Ok(Some((branch.to_owned(), self.open_pull_request(branch, title, body).await?)))
    }

    /// Marks merged items as done in a separate pull request, so that the items' pull requests never conflict.
    pub(super) async fn propose_completion_marks(
        &self,
        landed: &[(Arc<Item>, Landing)],
        is_exact: bool,
    ) -> Result<WaveProposal, PublishError> {
        let unmarked: BTreeSet<ItemKey> =
            landed.iter().filter(|(_, landing)| !landing.ticked).map(|(item, _)| item.key.clone()).collect();
        if unmarked.is_empty() || self.source.review_service().is_some() {
            return Ok(None);
        }
        let (base, remote) = (self.repository.get_base_commit()?, self.repository.remote());
        let push = || self.repository.branch().publish_completion_marks(remote, &base, &unmarked, is_exact);
        let (branch, marked) = run_blocking(push).map_err(PublishError::Push)?;
        self.source.mark_done(&(&unmarked - &marked)).await?;
        let Some(branch) = branch else { return Ok(None) };
        let items = landed.iter().map(|(item, _)| item).filter(|item| marked.contains(&item.key));
        let list: String =
            items.map(|item| format!("- {}\n", format_code_span(&format_pull_request_title(item), 200))).collect();
        let body = format!("These are done:\n\n{list}");
        let proposal = self.open_pull_request(&branch, "Tick the merged items".into(), body).await?;
        Ok(Some((branch, proposal)))
    }

    /// If the forge rejects the request, the result is `Proposal::Pushed` with the reason.
    async fn open_pull_request(&self, branch: &str, title: String, body: String) -> Result<Proposal> {
        let forge = match (self.repository.remote(), self.repository.services().forge()) {
            (None, _) => return Ok(Proposal::Local(NO_REMOTE.into())),
            (_, Err(reason)) => return Ok(Proposal::Pushed(reason.into())),
            (_, Ok(forge)) => forge,
        };
        let (base, secrets) = (self.repository.base_name().into(), self.repository.secrets());
        let draft = PullRequestDraft {
            head: branch.into(),
            base,
            title: secrets.mask_text(title),
            body: secrets.mask_text(body),
        };
        match forge.upsert_pull_request(&draft).await {
            Ok(pull_request) => Ok(Proposal::PullRequest(pull_request.url)),
            Err(error) if error.kind == ErrorKind::Internal => Ok(Proposal::Pushed(error.to_string())),
            Err(error) => Err(error),
        }
    }

    fn format_item_body(&self, item: &Item, landing: &Landing) -> String {
        let check = match self.verify.as_ref().filter(|_| landing.verify == VerifyResult::Passed) {
            Some(command) => format!("It passes `{}`.", truncate_to_line(command, 200)),
            None => "No check was run on it.".into(),
        };
        let review = match landing.verdict {
            Verdict::Approved => "A fresh judge approved it.",
            Verdict::Skipped => "No judge has read it.",
            _ => "Its review is on the Graphban item.",
        };
        let closing_line = self.source.format_closing_line(item).unwrap_or_default();
        format!("{}\n\n{check} {review}\n\n{closing_line}", quote_item(item))
    }
}

/// The item's text in a code block, so that the forge does not act on mentions or closing keywords in it.
fn quote_item(item: &Item) -> String {
    fence_text(&truncate_middle(&format!("{}\n\n{}", format_pull_request_title(item), item.description), 20_000))
}
