//! `--merge` on a forge: turns each pull request's status into a merge, a new verification, a repair or a hold.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{
        Error, ErrorKind, ExitReason, Failure, Hold, HoldKind, Item, ItemBranch, Landing, MergeStep, MergeStepResult,
        MergeTarget, Proposal, PullRequestState, PullRequestStatus, Result, Sha,
    },
    util::text::{format_truncated_list, truncate_to_line},
    wave::{
        Wave,
        auto_merge::{MergeAssessment, MergeSubject},
        item_index::ItemIndex,
        items::{ItemEntry, Origin, SavedItem},
        lifecycle::ShutdownScope,
        scheduler::SchedulingStatus,
    },
};

/// The number of times that one pull request is verified again on a base that others keep moving.
const MAX_REVERIFY_COUNT: u32 = 8;

impl Wave {
    /// The item has just been pushed or signed off.
    pub(super) fn track_pull_request(&mut self, index: ItemIndex) {
        let Some(branch) = self.items[index].branch().cloned() else { return };
        // On a server, another client may have pushed the head.
        let verified_base = (!self.config.uses_server()).then(|| branch.base_commit.clone());
        self.auto_merger.track_branch(MergeSubject::Item(index), branch, verified_base, self.context.now());
    }

    pub(super) fn advance_auto_merge(&mut self) {
        if self.auto_merger.is_enabled() && !self.auto_merger.has_resumed() && !self.poller.is_polling() {
            self.resume_earlier_pull_requests();
        }
        if !self.auto_merger.is_enabled() || self.auto_merger.is_request_pending() || self.poller.is_polling() {
            return;
        }
        let Self { items, config, attempts, lifecycle, auto_merger, context: step, .. } = self;
        let is_reverifying = |index: ItemIndex| {
            let is_ready = items[index].get_scheduling_status(config) == SchedulingStatus::Built;
            items[index].is_built() && (attempts.contains(index) || (is_ready && !lifecycle.is_shutting_down()))
        };
        // The user may have merged or closed a pull request.
        auto_merger.pass_lock(|index| items[index].is_proposed(config), is_reverifying, step.now());
        while let Some((time, subject)) = self.auto_merger.find_next_poll() {
            if self.must_stop_merging() {
                self.abandon_merge(subject, HoldKind::AwaitingMerge, "the wave ended before the merge completed");
            } else if time <= self.context.now() {
                return self.send_merge_request(subject, MergeStep::GetStatus);
            } else {
                return self.auto_merger.set_timer(time, &mut self.context);
            }
        }
    }

    fn resume_earlier_pull_requests(&mut self) {
        self.auto_merger.mark_resumed();
        for (index, entry) in self.items.iter() {
            let is_waiting = entry.is_proposed(&self.config)
                && entry.get_scheduling_status(&self.config) == SchedulingStatus::Held
                && entry.item().source_hold.is_none();
            if let Some(branch) = entry.branch().filter(|_| is_waiting && !self.auto_merger.is_tracking(index)) {
                self.auto_merger.track_branch(MergeSubject::Item(index), branch.clone(), None, self.context.now());
            }
        }
        // A server's listing omits signed-off items, so they are restored from their stored records.
        let signed_off = self.items.iter_unmatched_records().filter_map(|(key, record)| {
            let build = record.completed_build.as_ref().filter(|build| build.approved && build.proposal.is_some())?;
            Some((key.clone(), build.commit.clone()?))
        });
        let heads: BTreeMap<_, _> = signed_off.collect();
        if self.config.uses_server() && !heads.is_empty() {
            self.auto_merger.send_request(
                MergeSubject::Wave,
                MergeStep::FindOpenPullRequests(heads),
                &mut self.context,
            );
        }
    }

    fn restore_signed_off_item(&mut self, item: Arc<Item>, branch: ItemBranch) {
        let mut entry = ItemEntry::new(item, Origin::BACKLOG, SavedItem::default(), &self.config);
        if entry.is_in_scope(&self.config)
            && let Some(record) = self.items.get_unmatched_mut(entry.item().key.clone()).record.take()
        {
            entry.restore_signed_off(record, branch);
            let index = self.items.add_entry(entry);
            self.track_pull_request(index);
        }
    }

    fn must_stop_merging(&self) -> bool {
        self.lifecycle.is_halted() || self.lifecycle.has_exit_reason(ExitReason::Unreachable)
    }

    /// The wave's own branch is proposed once, after all other work.
    pub(super) fn should_merge_wave_branch(&self) -> bool {
        let is_due = self.auto_merger.is_enabled() && !self.auto_merger.has_published_wave_branch();
        is_due && !self.config.uses_server() && !self.must_stop_merging()
    }

    pub(super) fn publish_wave_branch(&mut self) {
        let request = MergeStep::PublishWaveBranch(self.items.list_landings());
        self.auto_merger.send_request(MergeSubject::Wave, request, &mut self.context);
    }

    fn send_merge_request(&mut self, subject: MergeSubject, build_request: impl FnOnce(MergeTarget) -> MergeStep) {
        let Some(tracked) = self.auto_merger.get(subject) else { return };
        let item = match subject {
            MergeSubject::Item(index) => Some(Arc::clone(self.items[index].item())),
            MergeSubject::Wave => None,
        };
        let request = build_request(MergeTarget { item, work: tracked.branch().clone() });
        self.auto_merger.send_request(subject, request, &mut self.context);
    }

    pub(super) fn handle_merge_step_result(&mut self, result: Result<MergeStepResult>) {
        let Some(subject) = self.auto_merger.take_pending_request() else { return };
        let result = match result {
            Ok(result) => result,
            Err(error) => return self.handle_merge_error(subject, &error),
        };
        match result {
            MergeStepResult::Merged { landing, tip, is_as_verified } => {
                self.handle_merged(subject, landing, tip, is_as_verified)
            }
            _ if self.lifecycle.is_halted() => {
                self.abandon_merge(subject, HoldKind::AwaitingMerge, "the wave ended before the merge completed")
            }
            MergeStepResult::WaveBranchPublished(None) => _ = self.auto_merger.untrack_branch(subject),
            MergeStepResult::WaveBranchPublished(Some((branch, proposal))) => {
                let (name, verified_base) = (branch.branch.clone(), Some(branch.base_commit.clone()));
                self.findings.record_proposal(name.as_str().into(), Some(name), proposal, &mut self.context);
                self.auto_merger.track_branch(subject, branch, verified_base, self.context.now());
            }
            MergeStepResult::OpenPullRequests(found) => {
                found.into_iter().for_each(|(item, branch)| self.restore_signed_off_item(item, branch));
                self.rebuild_scheduler();
            }
            MergeStepResult::Status(None) => {
                let branch = self.auto_merger.get(subject).map(|tracked| &tracked.branch().branch);
                let cause = branch.and_then(|branch| self.findings.findings().unproposed.get(branch));
                let suffix = cause.map_or_default(|cause| format!(": {cause}"));
                self.abandon_merge(subject, HoldKind::InternalError, &format!("it has no pull request{suffix}"));
            }
            MergeStepResult::Status(Some(status)) => self.handle_pull_request_status(subject, &status),
            MergeStepResult::CheckLogs { logs, failing_on_base } => {
                self.handle_failing_checks(subject, logs, &failing_on_base)
            }
            MergeStepResult::MarkedReady => {
                self.auto_merger.restart_check_delay(subject, self.context.now());
                self.poll_pull_request_later(subject, "it is still a draft");
            }
            MergeStepResult::MergeVerified(Ok(tip)) => self.auto_merger.set_verified_base(subject, Some(tip)),
            MergeStepResult::MergeVerified(Err(failure)) => self.abandon_unrepairable_merge(subject, &failure),
            MergeStepResult::BaseMoved(tip) => {
                self.auto_merger.set_verified_base(subject, None);
                self.follow_forge_base(tip);
            }
            MergeStepResult::Declined(reason) => self.abandon_merge(subject, HoldKind::AwaitingMerge, &reason),
            MergeStepResult::Unknown => self.poll_pull_request_later(subject, "the forge has not confirmed a merge"),
        }
    }

    fn handle_merge_error(&mut self, subject: MergeSubject, error: &Error) {
        match error.kind {
            ErrorKind::Unreachable => self.begin_shutdown_for_error(error, ShutdownScope::NewJobs),
            ErrorKind::Internal => {}
            ErrorKind::Config | ErrorKind::Locked | ErrorKind::DiskFull => self.abort_wave(error),
        }
        self.abandon_merge(subject, HoldKind::InternalError, &error.to_string());
    }

    /// A wave that lands on its own branch does not follow the base.
    fn follow_forge_base(&mut self, tip: Sha) {
        if self.config.uses_pull_requests() && tip != *self.branch.tip() {
            self.branch.follow_base(tip);
            self.expire_transient_holds(true);
            self.rebuild_scheduler();
        }
    }

    fn handle_pull_request_status(&mut self, subject: MergeSubject, status: &PullRequestStatus) {
        status.tip.iter().for_each(|tip| self.follow_forge_base(tip.clone()));
        self.auto_merger.record_status(subject, status);
        let (Some(tracked), pull_request) = (self.auto_merger.get(subject), &status.pull_request) else { return };
        match (&pull_request.state, subject) {
            (PullRequestState::Open, _) => {}
            // If its head differs from the tracked commit, it may be an older pull request for the same branch name.
            (PullRequestState::Closed, MergeSubject::Item(index))
                if pull_request.head == tracked.branch().commit && !self.config.uses_server() =>
            {
                self.begin_attempt(index);
                return self.park_closed_proposal(index);
            }
            _ => {
                return self.abandon_merge(
                    subject,
                    HoldKind::AwaitingMerge,
                    &format!("{} is no longer open", pull_request.url),
                );
            }
        }
        let base_tip = status.tip.as_ref().or(self.config.uses_pull_requests().then(|| self.branch.tip()));
        let (merge_base, number) = (tracked.find_merge_base(base_tip), pull_request.number);
        match tracked.assess_status(status, base_tip, &self.config, self.context.now()) {
            MergeAssessment::Pending(reason) => self.poll_pull_request_later(subject, &reason),
            MergeAssessment::Blocked(reason) => self.abandon_merge(subject, HoldKind::AwaitingMerge, &reason),
            MergeAssessment::Failing(checks) => {
                self.auto_merger.record_failing_checks(subject, &checks);
                self.send_merge_request(subject, |target| MergeStep::FetchCheckLogs(target, checks));
            }
            MergeAssessment::Draft => self.send_merge_request(subject, |_| MergeStep::MarkReady(number)),
            MergeAssessment::Outdated | MergeAssessment::Mergeable => {
                self.auto_merger.request_lock(subject);
                match merge_base {
                    _ if self.auto_merger.is_locked_by_other(subject) => {}
                    Some(onto) => self.send_merge_request(subject, |target| MergeStep::Merge { target, number, onto }),
                    None => self.reverify_on_base(subject),
                }
            }
        }
    }

    /// `reason` is why the pull request cannot be merged yet.
    fn poll_pull_request_later(&mut self, subject: MergeSubject, reason: &str) {
        if self.auto_merger.get(subject).is_some_and(|tracked| tracked.is_timed_out(self.context.now())) {
            let timeout = self.config.delivery.auto_merge.map_or_default(|timeouts| timeouts.timeout);
            let reason = format!("{reason}, and --merge-wait ({timeout:#}) has elapsed");
            return self.abandon_merge(subject, HoldKind::AwaitingMerge, &reason);
        }
        self.auto_merger.schedule_poll(subject, self.context.now());
    }

    fn reverify_on_base(&mut self, subject: MergeSubject) {
        self.auto_merger.record_reverification(subject);
        let (Some(tracked), tip) = (self.auto_merger.get(subject), self.branch.tip().clone()) else { return };
        match subject {
            _ if tracked.reverify_count() > MAX_REVERIFY_COUNT => {
                let reason = format!("the base moved again after each of {MAX_REVERIFY_COUNT} verifications");
                self.abandon_merge(subject, HoldKind::AwaitingMerge, &reason)
            }
            MergeSubject::Wave => self.publish_wave_branch(),
            MergeSubject::Item(index) if !self.config.uses_server() => self.republish_item(index),
            // A server's sign-off is for one commit, which must therefore stay the head.
            MergeSubject::Item(_) if self.config.has_verify_command || tracked.branch().base_commit == tip => {
                self.send_merge_request(subject, |target| MergeStep::VerifyMerge(target, tip))
            }
            MergeSubject::Item(_) => self.abandon_merge(
                subject,
                HoldKind::AwaitingMerge,
                "the base has moved, and there is no verify command to check the merge",
            ),
        }
    }

    /// Merges, verifies and pushes the item again, on the current tip.
    fn republish_item(&mut self, index: ItemIndex) {
        self.auto_merger.suspend_tracking(MergeSubject::Item(index));
        self.begin_attempt(index);
        let entry = &mut self.items[index];
        // The build passed verify on an older base, so a failure on the current tip starts `Step::Repair`.
        entry.record_mut().needs_repair = true;
        // In a fresh clone the only evidence of a review is a commit trailer, which anybody can write.
        entry.update_build(|build| build.approved &= matches!(build.proposal.take(), Some(Proposal::PullRequest(_))));
        self.persist_item(index);
        self.advance_attempt(index);
    }

    fn handle_failing_checks(&mut self, subject: MergeSubject, logs: String, failing_on_base: &[String]) {
        let failing = self.auto_merger.get(subject).map_or_default(|tracked| tracked.failing_checks());
        let failure =
            Failure { summary: format!("on the forge, {} failed", format_truncated_list(failing)), evidence: logs };
        match subject {
            _ if failing.iter().all(|name| failing_on_base.contains(name)) => {
                let reason = format!("{}, as it does on {}", failure.summary, self.config.delivery.base);
                self.abandon_merge(subject, HoldKind::InternalError, &reason);
            }
            MergeSubject::Item(index) if !self.config.uses_server() => {
                self.begin_attempt(index);
                self.fail_for_repair(index, failure);
            }
            _ => self.abandon_unrepairable_merge(subject, &failure),
        }
    }

    /// The wave's own branch belongs to no item, and an item that a server has signed off cannot be claimed.
    fn abandon_unrepairable_merge(&mut self, subject: MergeSubject, failure: &Failure) {
        let lines: Vec<&str> = failure.evidence.lines().collect();
        let last_lines = truncate_to_line(&lines[lines.len().saturating_sub(3)..].join(" "), 300);
        self.abandon_merge(subject, HoldKind::InternalError, &format!("{}: {last_lines}", failure.summary));
    }

    fn handle_merged(&mut self, subject: MergeSubject, landing: Landing, tip: Sha, is_as_verified: bool) {
        let Some(branch) = self.auto_merger.untrack_branch(subject) else { return };
        let was_accepted = self.branch.is_base_accepted();
        self.findings.record_merge(&branch.branch, &self.config.delivery.base, &mut self.context);
        if let MergeSubject::Item(index) = subject {
            self.land_item(index, landing);
            // The merge may have unblocked items on the server.
            self.poller.mark_stale();
        }
        self.follow_forge_base(tip);
        if is_as_verified && was_accepted {
            self.branch.accept_tip();
        }
    }

    /// The pull request stays open, for the user or the next wave.
    fn abandon_merge(&mut self, subject: MergeSubject, kind: HoldKind, cause: &str) {
        let branch = self.auto_merger.get(subject).map_or("the wave's work", |tracked| &tracked.branch().branch);
        let name = self.findings.findings().proposed.get(branch).map_or(branch, |link| &link.url);
        let reason = format!("{name} is not merged: {}", cause.trim_end_matches([':', ' ']));
        let hold = Hold::new(kind, &reason, "fix the cause and run again, or merge it manually");
        self.auto_merger.abandon_merge(subject, hold);
        if let MergeSubject::Item(index) = subject {
            return self.record_item_notice(index, reason);
        }
        // The wave's own pull request has no item to hold, so the failure overrides a less severe exit reason.
        self.context.record_notice(reason.clone());
        match (kind, self.build_report().reason) {
            (HoldKind::InternalError, ExitReason::Idle | ExitReason::IdleWithWaits) => {
                self.lifecycle.override_exit_reason(ExitReason::InternalError, reason)
            }
            (_, ExitReason::Idle) => self.lifecycle.override_exit_reason(ExitReason::IdleWithWaits, reason),
            _ => {}
        }
    }
}
