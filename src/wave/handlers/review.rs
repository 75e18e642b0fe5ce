//! Starts judges, and applies their verdicts.

use crate::{
    model::{
        Failure, Hold, HoldKind, JobOutcome, JobTask, JournalEntry, LandingCommit, ProviderSelection, ReviewDecision,
        ServerOutcome, Step, Verdict,
    },
    util::text::{truncate_middle, truncate_to_line},
    wave::{
        Wave,
        attempts::{Attempt, AttemptStage},
        hold_rules::StartBlocker,
        item_index::ItemIndex,
        jobs::Job,
        providers::RoutingOutcome,
        response_parser::{MAX_EVIDENCE_BYTES, MAX_SUMMARY_BYTES, describe_failure, parse_review_decision},
    },
};

impl Wave {
    pub(super) fn request_review(&mut self, index: ItemIndex, commit: LandingCommit) {
        self.items[index].set_verdict(Verdict::Unjudged);
        let task = JobTask::Review { commit, branch: self.items[index].get_branch_name() };
        self.attempts.set_stage(index, AttemptStage::AwaitingJudge(task));
    }

    pub(super) fn start_reviews(&mut self) {
        let get_task = |(index, attempt): (ItemIndex, &Attempt)| match attempt.stage() {
            AttemptStage::AwaitingJudge(task) => Some((index, task.clone())),
            _ => None,
        };
        for (index, task) in Vec::from_iter(self.attempts.iter().filter_map(get_task)) {
            let is_job_limit_reached = self.capacity.is_job_limit_reached();
            match () {
                () if self.is_interrupted(index) => self.apply_interruption(index),
                () if self.lifecycle.is_shutting_down() => self.hold_unreviewed(index, StartBlocker::ShuttingDown),
                // Wait: if the unlaunched job never starts an agent, `refund_job` lowers the job count below the limit.
                () if is_job_limit_reached && self.jobs.has_unlaunched_job() => {}
                () if is_job_limit_reached => self.hold_unreviewed(index, StartBlocker::MaxChildren),
                () if !self.budget.is_below_soft_limit() => self.hold_unreviewed(index, StartBlocker::Budget),
                () => self.start_review(index, task),
            }
        }
    }

    fn hold_unreviewed(&mut self, index: ItemIndex, blocker: StartBlocker) {
        let reason = format!("it is built, but not reviewed: {}", self.explain_wave_hold(index, blocker).reason);
        self.hold_item(
            index,
            Hold::new(blocker.to_hold_kind(), reason, "start a new wave, which reviews it without building it again"),
        );
    }

    fn start_review(&mut self, index: ItemIndex, task: JobTask) {
        let is_only_job = self.jobs.is_empty() && self.budget.peer_usage().job_count == 0;
        let can_start =
            !self.lifecycle.is_paused() && self.budget.can_afford_job(self.sum_reserved_tokens(), is_only_job);
        match self.route_job(index, Step::Review) {
            RoutingOutcome::Ready(resolution) if can_start => {
                self.attempts.update_attempt(index, |attempt| attempt.set_review_task(task.clone()));
                self.start_job(index, &resolution, task);
            }
            RoutingOutcome::Ready(_) | RoutingOutcome::RetryLater => {}
            RoutingOutcome::Held(mut hold) => {
                let abstention = self.attempts.get(index).and_then(Attempt::last_abstention_reason);
                if let (HoldKind::Unreviewed, Some(reason)) = (hold.kind, abstention) {
                    hold.reason = reason.to_owned();
                }
                self.shut_down_if_providers_exhausted();
                self.schedule_resume_for_hold(&hold);
                self.hold_item(index, hold);
            }
        }
    }

    pub(super) fn handle_review_ended(
        &mut self,
        index: ItemIndex,
        job: &Job,
        outcome: &JobOutcome,
        server_outcome: Option<ServerOutcome>,
    ) {
        let judge = &job.selection;
        match (server_outcome, outcome) {
            (Some(ServerOutcome::VerdictAccepted(decision)), _) => self.apply_review_decision(index, judge, &decision),
            (_, JobOutcome::Stopped) if job.has_timed_out() => {
                let timeout = humantime::format_duration(self.config.limits.judge_timeout);
                let reason = format!("gave no response within {timeout}");
                self.providers.disable_judge(judge, &reason, &self.config.fleet, &mut self.context);
                self.handle_abstention(index, judge, &format!("the judge {reason}"));
            }
            _ if let Some(exit) = self.find_uncharged_exit(index, job, outcome) => {
                self.handle_uncharged_exit(index, job, exit)
            }
            (Some(ServerOutcome::VerdictRejected(reason)), _) => {
                self.handle_abstention(index, judge, &format!("the server refused the verdict: {reason}"))
            }
            _ if self.items[index].record().candidate_count > 0 => self.handle_comparison_ended(index, outcome),
            // With a server, only a verdict that it has accepted counts.
            (_, JobOutcome::Completed(message))
                if !self.config.uses_server()
                    && let Some(decision) = parse_review_decision(message) =>
            {
                self.apply_review_decision(index, judge, &decision)
            }
            _ => {
                let Failure { summary, evidence } = describe_failure("the judge", outcome);
                self.handle_abstention(index, judge, &format!("{summary}: {evidence}"));
            }
        }
    }

    fn apply_review_decision(&mut self, index: ItemIndex, judge: &ProviderSelection, decision: &ReviewDecision) {
        let entry = &mut self.items[index];
        match decision {
            ReviewDecision::Approve(reason) => {
                let reason = truncate_middle(reason, MAX_SUMMARY_BYTES);
                entry.record_verdict(judge, Verdict::Approved, reason.clone());
                entry.update_build(|build| build.approved = true);
                self.context.record_entry(JournalEntry::Approved { item: entry.id().clone(), reason });
                if self.config.uses_server() {
                    self.complete_proposal(index, self.build_submitted_commit(index));
                } else {
                    self.advance_attempt(index);
                }
            }
            ReviewDecision::Revise(reason) => {
                entry.record_verdict(judge, Verdict::Revise, truncate_middle(reason, MAX_SUMMARY_BYTES));
                entry.record_mut().is_rejected = true;
                let evidence = truncate_middle(reason, MAX_EVIDENCE_BYTES);
                self.fail_attempt(index, Failure { summary: "the judge requested changes".into(), evidence });
            }
        }
    }

    /// `judge` gave no verdict. The attempt waits for the next judge.
    pub(super) fn handle_abstention(&mut self, index: ItemIndex, judge: &ProviderSelection, reason: &str) {
        let reason = truncate_to_line(reason, 400);
        let task = self.attempts.update_attempt(index, |attempt| {
            attempt.record_abstention(judge, reason.clone());
            attempt.take_review_task()
        });
        match task {
            None => return,
            Some(Some(task)) => self.attempts.set_stage(index, AttemptStage::AwaitingJudge(task)),
            // An adopted job has no stored `review_task`, so the task is constructed again.
            Some(None) if self.items[index].record().candidate_count > 0 => self.requeue_item(index),
            Some(None) => self.advance_attempt(index),
        }
        self.record_item_notice(index, format_args!("{judge} abstains: {reason}"));
    }
}
