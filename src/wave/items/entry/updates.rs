//! The transitions of an `ItemEntry`. None reads another item or emits an effect.

use std::sync::Arc;

use super::{ItemEntry, Origin, SavedItem};
use crate::{
    model::{
        BacklogStatus, CompletedBuild, Error, Hold, HoldKind, Item, ItemBranch, ItemRecord, JobExit, Landing,
        LandingCommit, Proposal, ProviderSelection, PublishedBranch, ReviewRecord, RoutingHints, Salvage, Verdict,
        VerifyResult,
    },
    wave::{config::WaveConfig, item_index::ItemIndex},
};

/// The number of verdicts that an item's record keeps.
const MAX_VERDICTS: usize = 10;

impl ItemEntry {
    pub fn set_hold(&mut self, hold: Hold) {
        self.wave_hold = Some(hold);
    }

    pub fn clear_hold_if(&mut self, is_expired: impl FnOnce(&Hold) -> bool) {
        self.wave_hold.take_if(|hold| is_expired(hold));
    }

    pub fn set_locally_owned(&mut self, is_locally_owned: bool) {
        self.is_locally_owned = is_locally_owned;
    }

    pub fn set_remote_owner(&mut self, machine: Option<String>) {
        self.remote_owner = machine;
    }

    pub fn set_routing_hints(&mut self, hints: RoutingHints) {
        self.routing_hints = Some(hints);
    }

    pub fn set_verdict(&mut self, verdict: Verdict) {
        self.verdict = Some(verdict);
    }

    pub fn set_branch(&mut self, branch: Option<ItemBranch>) {
        self.branch = branch;
    }

    pub fn take_branch(&mut self) -> Option<ItemBranch> {
        self.branch.take()
    }

    /// Sets a landing that another supervisor made.
    pub fn set_remote_landing(&mut self, landing: Landing) {
        self.landing = Some(landing);
    }

    pub fn mark_done(&mut self) {
        Arc::make_mut(&mut self.item).status = BacklogStatus::Done;
    }

    /// The entry becomes locally owned, so that no change in a server's listing clears the hold.
    pub fn hold_unsaved_work(&mut self, error: Error) {
        self.wave_hold = Some(Hold::from_error(&error));
        (self.is_locally_owned, self.is_unsaved) = (true, true);
    }

    /// Applies `update` to its completed build, if it has one.
    pub fn update_build(&mut self, update: impl FnMut(&mut CompletedBuild)) {
        self.record.completed_build.iter_mut().for_each(update);
    }

    pub fn add_job_tokens(&mut self, exit: &JobExit) {
        self.record.tokens = self.record.tokens.saturating_add(exit.usage.map_or(0, |usage| usage.sum_tokens()));
    }

    pub fn record_job_exit(&mut self, exit: &JobExit, is_unsaved: bool) {
        self.add_job_tokens(exit);
        self.refused_commands.extend(exit.refused_commands.iter().cloned());
        self.is_unsaved = is_unsaved;
    }

    /// Takes the work of a build or repair by `builder`, and discards the results that applied to the previous head.
    pub fn apply_salvage(&mut self, salvage: &Salvage, builder: &ProviderSelection) {
        self.branch.clone_from(&salvage.branch);
        let record = &mut self.record;
        (record.completed_build, record.baseline) = (None, None);
        record.is_rejected &= !salvage.has_edits;
        record.has_extra_commits |= salvage.has_extra_commits;
        record.ignored.merge_job(&salvage.ignored, &salvage.paths);
        if salvage.has_edits || record.author.is_none() {
            record.author = Some(builder.clone());
        }
        // Routing hints include the item's spend, so the next attempt needs new ones.
        (self.verify_result, self.verdict, self.routing_hints) = (None, None, None);
    }

    /// `no_edit_reason` is the explanation of a builder that made no edit.
    pub fn complete_build(&mut self, summary: String, no_edit_reason: Option<String>) {
        let (commit, text_digest) = (self.get_head_commit().cloned(), self.item.fingerprint.clone());
        self.record.summary = Some(summary);
        self.record.completed_build =
            Some(CompletedBuild { commit, unchanged: no_edit_reason, text_digest, ..Default::default() });
    }

    pub fn record_verify_failure(&mut self) {
        self.verify_result = Some(VerifyResult::Failed);
    }

    /// `result` is `Passed`, or `None` if the project has no verify command.
    pub fn record_verify_success(&mut self, result: VerifyResult) {
        self.verify_result = Some(result);
        self.update_build(|build| build.verify = Some(result));
    }

    pub fn record_verdict(&mut self, judge: &ProviderSelection, verdict: Verdict, reason: String) {
        self.verdict = Some(verdict);
        let shares_authors_vendor = self.record.author.as_ref().map(|author| author.vendor == judge.vendor);
        let verdicts = &mut self.record.verdicts;
        verdicts.push(ReviewRecord { verdict, reason, judge: judge.clone(), shares_authors_vendor });
        verdicts.drain(..verdicts.len().saturating_sub(MAX_VERDICTS));
    }

    /// A push squashes the branch without changing its tree, so the build and the approval move to the new head.
    pub fn apply_published_branch(&mut self, published: &PublishedBranch) {
        let old_head = self.get_head_commit().cloned();
        self.branch.clone_from(&published.branch);
        let new_head = self.get_head_commit().cloned();
        let ItemRecord { completed_build, approved_commit, .. } = &mut self.record;
        let commits = completed_build.iter_mut().map(|build| &mut build.commit).chain([approved_commit]);
        commits.filter(|commit| **commit == old_head).for_each(|commit| commit.clone_from(&new_head));
    }

    /// Sets `landing`, and resets the record's fields that apply only to unfinished work. Returns the branch if it can
    /// be deleted.
    pub fn apply_landing(&mut self, landing: Landing) -> Option<ItemBranch> {
        let previous = std::mem::take(&mut self.record);
        self.record = ItemRecord {
            attempts: previous.attempts,
            tokens: previous.tokens,
            summary: previous.summary,
            author: previous.author,
            verdicts: previous.verdicts,
            advice: previous.advice,
            ignored: previous.ignored,
            baseline: previous.baseline,
            landed: Some(landing.clone()),
            ..ItemRecord::default()
        };
        (self.landing, self.is_locally_owned) = (Some(landing), true);
        self.branch.take_if(|_| !previous.has_extra_commits)
    }

    pub fn add_candidate(&mut self, candidate: ItemIndex) {
        self.candidates.members.push(candidate);
    }

    pub fn set_chosen_candidate(&mut self, candidate: Option<ItemIndex>) {
        self.candidates.chosen = candidate;
    }

    /// Does nothing unless the entry is a candidate.
    pub fn set_passed_commit(&mut self, commit: Option<LandingCommit>) {
        if let Origin::Candidate { passed_commit, .. } = &mut self.origin {
            *passed_commit = commit;
        }
    }

    /// Replaces the item with its new version, at `position` in the edited backlog. A done item stays done, since
    /// the edit may only have restored an older copy of the file. With `keeps_fingerprint`, the entry still counts
    /// as built for the previous text.
    pub fn apply_backlog_edit(&mut self, mut item: Arc<Item>, position: usize, keeps_fingerprint: bool) {
        if self.item.status == BacklogStatus::Done && item.status != BacklogStatus::Done {
            Arc::make_mut(&mut item).status = BacklogStatus::Done;
        }
        if keeps_fingerprint {
            Arc::make_mut(&mut item).fingerprint.clone_from(&self.item.fingerprint);
        }
        self.item = item;
        if self.is_backlog_item() {
            self.origin = Origin::Backlog { position: Some(position), is_removed: false };
        }
    }

    /// Marks it as removed from the backlog file, and as skipped if it was unfinished.
    pub fn mark_removed(&mut self) {
        let Origin::Backlog { is_removed, .. } = &mut self.origin else { return };
        *is_removed = true;
        if self.is_open() && self.landing.is_none() {
            Arc::make_mut(&mut self.item).mark_skipped("it was removed from the backlog during the wave".into());
        }
    }

    /// Replaces the item and its branch with those of a server's listing.
    pub fn apply_server_listing(&mut self, item: Arc<Item>, branch: Option<ItemBranch>, config: &WaveConfig) {
        (self.item, self.branch) = (item, branch);
        // A new listing clears every hold except `StoppedByUser`, which it clears only in a client-driven wave.
        self.clear_hold_if(|hold| hold.kind != HoldKind::StoppedByUser || config.is_client_driven());
        self.apply_server_review_state();
    }

    /// Restores an item that the server signed off in an earlier wave, and that is still to be merged.
    pub fn restore_signed_off(&mut self, record: ItemRecord, branch: ItemBranch) {
        self.verify_result = record.completed_build.as_ref().and_then(|build| build.verify);
        (self.record, self.branch) = (record, Some(branch));
        (self.verdict, self.is_locally_owned) = (Some(Verdict::Approved), true);
    }

    /// Takes the `record` and `branch` with which `machine` released the item in a shared wave.
    pub fn apply_release(
        &mut self,
        machine: &str,
        record: ItemRecord,
        branch: Option<ItemBranch>,
        config: &WaveConfig,
    ) {
        self.clear_hold_if(|hold| hold.kind.is_cleared_by_release());
        (self.record, self.branch) = (record, branch);
        if self.is_build_missing() && self.record.parked.is_none() {
            let id = self.id();
            let resolution =
                format!("run `gbfleet approve {id}` and a wave there, or `gbfleet say {id} MESSAGE` to build it again");
            let reason = format!("its build is only on {machine}, which did not push the branch");
            return self.set_hold(Hold::new(HoldKind::AwaitingApproval, reason, resolution));
        }
        let (record, branch) = (Some(std::mem::take(&mut self.record)), self.branch.take());
        let saved = SavedItem { record, branch, landing: self.landing.clone(), salvage_error: None };
        let Self { record, branch, verify_result, verdict, .. } =
            Self::new(Arc::clone(&self.item), Origin::BACKLOG, saved, config);
        (self.record, self.branch, self.verify_result, self.verdict) = (record, branch, verify_result, verdict);
    }

    /// The server's `in_review` overrides the stored record.
    pub(super) fn apply_server_review_state(&mut self) {
        let (commit, was_submitted) = (self.get_head_commit().cloned(), self.get_proposal().is_some());
        let record = &mut self.record;
        if !self.item.in_review {
            // An item that was signed off and is open again has been reopened, not rejected.
            if record.completed_build.take_if(|_| was_submitted).is_some_and(|build| build.approved) {
                *record = record.to_reopened();
            }
            return;
        }
        let build = record.completed_build.take().filter(|build| build.commit == commit).unwrap_or_default();
        if commit.is_none() && build.unchanged.is_none() {
            let branch = self.item.branch.as_deref().unwrap_or("not set");
            let reason = format!("it is in review, and its branch ({branch}) cannot be read");
            self.wave_hold = Some(Hold::new(HoldKind::Unreviewed, reason, "ask its author to push the branch"));
        }
        let proposal = build.proposal.clone().or(Some(Proposal::Pushed("another client built it".into())));
        record.completed_build = Some(CompletedBuild { commit, proposal, approved: false, ..build });
        (record.parked, record.advice.can_escalate) = (None, false);
        self.verdict = Some(Verdict::Unjudged);
    }
}
