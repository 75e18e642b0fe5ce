//! Merges a completed build onto the tip and checks the result.
//!
//! Work is always checked and judged as the commit that would land: merged with the tip, and marked done in the
//! backlog. So while the tip does not move, the tree that lands needs no second check.

use std::sync::Arc;

use crate::{
    model::{
        BaselineCheck, CheckOutcome, CheckProbes, CheckReport, Error, Failure, Hold, HoldKind, ItemKey, JournalEntry,
        LandingCommit, MergeResult, Operation, ParkReason, Sha, Verdict,
    },
    util::text::format_truncated_list,
    wave::{Wave, item_index::ItemIndex},
};

impl Wave {
    pub(super) fn start_merge_with_tip(&mut self, index: ItemIndex, tip: Sha) {
        let entry = &self.items[index];
        let verdict = match self.config.requires_review() || entry.is_judge_approved() {
            true if self.config.uses_server() => Verdict::Unjudged,
            true => Verdict::Approved,
            false => Verdict::Skipped,
        };
        let compose = Operation::MergeWithTip {
            item: Arc::clone(entry.item()),
            branch: entry.get_starting_branch(),
            base: entry.get_merged_base().map(|base| base.commit.clone()),
            is_user_approved: entry.is_user_approved(),
            tip,
            verdict,
        };
        self.start_operation(index, compose);
    }

    pub(super) fn handle_merge_with_tip(&mut self, index: ItemIndex, merge: MergeResult) {
        let build_failure = |summary: &str, paths: &[String]| Failure {
            summary: format!("{summary} {}", format_truncated_list(paths)),
            evidence: String::new(),
        };
        match merge {
            _ if self.lifecycle.is_halted() => self.requeue_item(index),
            MergeResult::Clean(commit) if self.can_join_batch(index, &commit) => self.add_to_batch(index, commit),
            // Any other result may be caused by the unlanded items ahead of it, so it is merged again after they land
            // or fail.
            _ if self.is_behind_batch(index) => self.attempts.close_batch_before(index),
            MergeResult::Conflict(paths) => {
                self.fail_for_repair(index, build_failure("it conflicts with work that landed meanwhile, in", &paths))
            }
            MergeResult::ConflictMarkers(paths) => {
                self.fail_for_repair(index, build_failure("conflict markers are left in", &paths))
            }
            MergeResult::SecretsFound(locations) => {
                self.fail_attempt(index, build_failure("a secret must be taken out of it:", &locations))
            }
            MergeResult::Clean(commit) if self.items[index].is_base_merge() && commit.landing.sensitive => {
                let changes = format_truncated_list(&commit.sensitive_changes);
                self.abandon_base_merge(index, &format!("these changes require a manual merge: {changes}"))
            }
            MergeResult::Clean(commit) if commit.landing.unchanged => self.handle_empty_change(index, commit),
            MergeResult::Clean(commit) => {
                self.items[index].update_build(|build| build.unchanged = None);
                self.start_verify(index, commit);
            }
        }
    }

    fn handle_empty_change(&mut self, index: ItemIndex, commit: LandingCommit) {
        let record = self.items[index].record_mut();
        match record.completed_build.as_ref().and_then(|build| build.unchanged.as_ref()) {
            Some(_) if commit.landing.verdict != Verdict::Skipped => self.start_verify(index, commit),
            Some(explanation) => {
                let reason = ParkReason::from_unreviewed_empty_change(explanation);
                // Discard the build, or `gbfleet retry` would resume it and park the item again.
                record.completed_build = None;
                self.park_item(index, reason);
            }
            None => {
                let summary = "the agent changed nothing, the backlog apart".into();
                let failure = Failure { summary, evidence: record.summary.clone().unwrap_or_default() };
                self.fail_attempt(index, failure);
            }
        }
    }

    pub(super) fn is_verified_tree(&self, index: ItemIndex, commit: &LandingCommit) -> bool {
        self.attempts.get(index).is_some_and(|attempt| attempt.is_verified_tree(&commit.tree))
    }

    pub(super) fn start_verify(&mut self, index: ItemIndex, commit: LandingCommit) {
        if !self.config.has_verify_command || self.is_verified_tree(index, &commit) {
            return self.handle_verified(index, commit);
        }
        let (is_queued, probes) = (self.attempts.is_queued(index), self.choose_probes(index, &commit));
        let is_unbatched = !is_queued || self.attempts.iter_batch().next().is_none_or(|(first, _)| first == index);
        let entry = &mut self.items[index];
        entry.record_mut().baseline.take_if(|_| probes.runs_baseline && !is_queued);
        let (item, attempt) = (Arc::clone(entry.item()), entry.record().attempts);
        self.context.record_entry(JournalEntry::Verifying { item: item.id.clone() });
        self.start_operation(index, Operation::Check { item, attempt, commit, is_alone: is_unbatched, probes });
    }

    fn choose_probes(&self, index: ItemIndex, commit: &LandingCommit) -> CheckProbes {
        let entry = &self.items[index];
        let Some(branch) = entry.branch().filter(|_| !entry.is_candidate()) else { return CheckProbes::default() };
        if self.attempts.is_queued(index) {
            // Later landings may have added tests that the item's version of the check skips.
            return CheckProbes { isolated_commit: None, runs_baseline: entry.has_passed_baseline() };
        }
        let has_other_work = branch.base_commit != commit.parent && !entry.is_base_merge();
        CheckProbes {
            isolated_commit: has_other_work.then(|| branch.commit.clone()),
            runs_baseline: !entry.is_user_approved(),
        }
    }

    pub(super) fn handle_baseline_checked(&mut self, key: &ItemKey, baseline: Option<BaselineCheck>) {
        match self.items.find_index(key).filter(|&index| self.attempts.contains(index)) {
            Some(index) => self.record_baseline(index, baseline),
            None => self.abort_wave(&Error::internal(format_args!(
                "internal error: received a baseline check for item key {key}, which has no active attempt"
            ))),
        }
    }

    fn record_baseline(&mut self, index: ItemIndex, baseline: Option<BaselineCheck>) {
        let Some(baseline) = baseline else { return };
        self.items[index].record_mut().baseline = Some(baseline.clone());
        self.context.record_entry(JournalEntry::BaselineChecked { item: self.items[index].id().clone(), baseline });
        self.persist_item(index);
    }

    pub(super) fn handle_checked(&mut self, index: ItemIndex, commit: LandingCommit, report: CheckReport) {
        let CheckReport { check, passes_in_isolation, baseline } = report;
        let is_queued = self.attempts.is_queued(index);
        // A queued item is not reviewed again, so a failure of its baseline check fails the attempt.
        let baseline_failure = baseline
            .as_ref()
            .filter(|_| is_queued)
            .and_then(|baseline| Some(Failure { summary: baseline.format_summary(), ..baseline.failure.clone()? }));
        match baseline_failure.map_or(check, CheckOutcome::Failed) {
            CheckOutcome::Passed => {
                self.attempts.update_attempt(index, |attempt| attempt.set_verified_tree(commit.tree.clone()));
                self.context.record_entry(JournalEntry::Verified { item: self.items[index].id().clone() });
                self.record_baseline(index, baseline);
                self.handle_verified(index, commit);
            }
            CheckOutcome::Stopped if self.lifecycle.is_halted() => self.requeue_item(index),
            _ if self.is_behind_batch(index) => self.bisect_failed_batch(index),
            CheckOutcome::Failed(failure) => {
                self.handle_verify_failure(index, failure, passes_in_isolation || is_queued)
            }
            CheckOutcome::Stopped => {
                self.fail_attempt(index, Failure { summary: "verify was killed".into(), evidence: String::new() })
            }
        }
    }

    fn handle_verify_failure(&mut self, index: ItemIndex, mut failure: Failure, passes_alone: bool) {
        self.items[index].record_verify_failure();
        if !passes_alone {
            return self.fail_attempt(index, failure);
        }
        self.items.record_conflicting_items(index);
        let ids = Vec::from_iter(self.items.list_conflicting_items(index).iter().map(|other| other.item.id.clone()));
        failure.summary += ", together with work that landed meanwhile";
        failure.summary.extend((!ids.is_empty()).then(|| format!(" ({})", format_truncated_list(&ids))));
        self.fail_for_repair(index, failure);
    }

    fn handle_verified(&mut self, index: ItemIndex, commit: LandingCommit) {
        self.items[index].record_verify_success(commit.landing.verify);
        let (entry, config) = (&self.items[index], &self.config);
        if self.lifecycle.is_halted() {
            self.requeue_item(index);
        } else if self.is_interrupted(index) {
            self.apply_interruption(index);
        } else if entry.is_candidate() {
            self.finish_candidate(index, Some(commit));
        } else if config.requires_review() && !config.uses_server() && !entry.is_judge_approved() {
            self.request_review(index, commit);
        } else if let Some(reason) = self.find_approval_reason(index, &commit) {
            self.hold_for_approval(index, reason);
        } else if config.uses_pull_requests() {
            self.start_publish(index, commit);
        } else if self.attempts.is_queued(index) {
            self.start_advance(index, commit);
        } else {
            self.attempts.enqueue_attempt(index);
        }
    }

    pub(super) fn has_sensitive_push(&self, commit: &LandingCommit) -> bool {
        self.config.delivery.pushes && commit.landing.sensitive
    }

    /// Why the user must approve `commit` first. One approval covers both causes, so the reason names both.
    fn find_approval_reason(&self, index: ItemIndex, commit: &LandingCommit) -> Option<String> {
        let entry = &self.items[index];
        let is_reviewed = self.config.requires_review() || entry.is_judge_approved() || entry.is_user_approved();
        let baseline = entry.record().baseline.as_ref().filter(|baseline| baseline.failure.is_some() && !is_reviewed);
        let changes = format_truncated_list(&commit.sensitive_changes);
        match baseline.map(BaselineCheck::format_summary) {
            Some(baseline) => {
                let suffix = if commit.landing.sensitive { format!("; also, {changes}") } else { String::new() };
                Some(format!("it may have weakened its check, and no judge has reviewed it: {baseline}{suffix}"))
            }
            None => (self.has_sensitive_push(commit))
                .then(|| format!("it requires approval before it is pushed or merged: {changes}")),
        }
    }

    fn hold_for_approval(&mut self, index: ItemIndex, reason: String) {
        let entry = &self.items[index];
        if entry.is_base_merge() {
            return self.abandon_base_merge(index, &reason);
        }
        self.hold_item(index, Hold::new(HoldKind::AwaitingApproval, reason, format!("gbfleet approve {}", entry.id())));
    }
}
