//! What a job's progress and end mean for the budget, its provider and its item, whatever its step.

use std::time::Duration;

use crate::{
    model::{
        Failure, Hold, HoldKind, JobExit, JobId, JobLaunch, JobOutcome, JobProgress, JournalEntry, NotStartedReason,
        ParkReason, ProviderErrorKind, Result, Salvage, ServerOutcome, Step,
    },
    util::text::truncate_middle,
    wave::{Wave, item_index::ItemIndex, items::MAX_BUDGET_STOPS, jobs::Job, response_parser::MAX_SUMMARY_BYTES},
};

/// A job exit that the agent did not cause, and that therefore does not increment `attempts`.
#[derive(Clone, Copy, Debug)]
pub(super) enum UnchargedExit {
    /// A command or a backlog edit interrupted the attempt.
    Interrupted,
    /// The user cancelled the job itself.
    Cancelled,
    HardBudget,
    /// A provider error or a shutdown.
    External,
}

impl Wave {
    pub(super) fn handle_job_launched(&mut self, job: JobId, launch: JobLaunch) {
        self.jobs.mark_launched(job, &launch.adapter);
        self.context.record_entry(JournalEntry::Launched { job, launch });
    }

    pub(super) fn handle_job_progress(&mut self, id: JobId, progress: JobProgress) {
        let JobProgress { usage, activity, outcome, .. } = progress;
        self.context.record_entry(JournalEntry::JobProgress { job: id, usage, activity });
        if let (Some(JobOutcome::Refused(error)), Some(job)) = (outcome, self.jobs.get(id)) {
            self.handle_provider_error(&job.selection.clone(), job.is_adopted(), &error);
        }
        usage.into_iter().for_each(|usage| self.update_job_tokens(id, usage.sum_tokens()));
    }

    pub(super) fn handle_job_silence(&mut self, id: JobId, duration: Duration) {
        let Some(job) = self.jobs.get(id) else { return };
        // `--judge-timeout` does not apply with a server, whose reviewer may run tests without producing output.
        if job.step == Step::Review && !self.config.uses_server() && duration >= self.config.limits.judge_timeout {
            return self.jobs.stop_for_timeout(id, &mut self.context);
        }
        let duration = humantime::format_duration(duration);
        self.context.record_item_notice(
            &job.item,
            format_args!("no output for {duration}; the job continues until --child-wall-clock"),
        );
    }

    fn update_job_tokens(&mut self, id: JobId, tokens: u64) {
        let Some((index, previous)) = self.jobs.get(id).map(|job| (job.index, job.counted_tokens())) else { return };
        self.jobs.set_counted_tokens(id, tokens);
        self.budget.update_job_tokens(previous, tokens);
        if let Some(index) = index {
            self.attempts.update_attempt(index, |attempt| attempt.update_job_tokens(previous, tokens));
        }
        self.enforce_hard_budget();
    }

    pub(super) fn handle_job_not_started(&mut self, id: JobId, reason: NotStartedReason) {
        let Some(job) = self.jobs.remove_unstarted_job(id) else { return };
        self.findings.discard_routing(id);
        if !job.is_adopted() {
            self.capacity.refund_job();
            self.providers.unassign_provider(&job.selection);
        }
        self.context.record_entry(JournalEntry::JobEnded {
            job: id,
            item: job.item,
            exit: None,
            branch: None,
            charged: 0,
        });
        let Some(index) = job.index else { return };
        match reason {
            NotStartedReason::Held(hold) if hold.kind == HoldKind::NoSeat && self.poller.was_seat_added_since(id) => {
                self.requeue_item(index)
            }
            NotStartedReason::Held(hold) => {
                if job.step.is_editing() && !self.jobs.has_spend_for_item(self.items[index].id()) {
                    self.capacity.refund_item(index);
                }
                self.hold_item(index, hold);
            }
            NotStartedReason::SetupFailed(Failure { summary, evidence }) => {
                let reason = format!("{summary} on each retry: {}", truncate_middle(&evidence, MAX_SUMMARY_BYTES));
                self.hold_item(
                    index,
                    Hold::new(HoldKind::InternalError, reason, "fix the setup command, and start a new wave"),
                );
            }
            NotStartedReason::RoutingHintsChanged(hints) => {
                self.items[index].set_routing_hints(hints);
                self.record_item_notice(index, "routing its builder again with the server's routing hints");
                self.requeue_item(index);
            }
            NotStartedReason::JudgeUnsuitable(reason) => self.handle_abstention(index, &job.selection, &reason),
            NotStartedReason::Stopped => self.requeue_unless_interrupted(index),
            NotStartedReason::Failed(error) => self.hold_for_error(index, &error),
        }
    }

    pub(super) fn handle_job_ended(
        &mut self,
        id: JobId,
        exit: JobExit,
        salvage: Result<Salvage>,
        server_outcome: Option<ServerOutcome>,
    ) {
        let Some(job) = self.charge_ended_job(id, &exit, salvage.as_ref().ok()) else { return };
        self.update_provider_health(&job, &exit);
        let Some(index) = job.index else { return self.handle_unused_job_ended(&job, &exit, salvage) };
        self.items[index].record_job_exit(&exit, job.step.is_editing() && salvage.is_err());
        let has_edits = salvage.as_ref().is_ok_and(|salvage| salvage.has_edits);
        if exit.usage.is_some() || has_edits || !matches!(exit.outcome, JobOutcome::Crashed(_)) {
            self.providers.record_working_agent(&job.selection);
        }
        if let (true, Ok(salvage)) = (job.step.is_editing(), &salvage) {
            self.apply_salvage(index, id, &job, salvage);
        }
        let mut outcome = exit.outcome;
        if server_outcome == Some(ServerOutcome::GaveUp) {
            self.findings.record_give_up(&job.item, self.items[index].get_attempt_number(job.step));
            if let JobOutcome::Completed(message) | JobOutcome::Crashed(message) = &outcome {
                outcome = JobOutcome::Crashed(format!("{message}\n(it gave the item up)"));
            }
        }
        match (salvage, server_outcome) {
            (Err(error), _) => self.hold_for_error(index, &error),
            (_, Some(ServerOutcome::LeaseLost(reason))) => {
                self.findings.record_lost_lease(&job.item, &reason);
                self.hold_item(
                    index,
                    Hold::new(HoldKind::ClaimedElsewhere, reason, "wait for the lease holder to release it"),
                );
            }
            (_, Some(ServerOutcome::Blocked(reason))) => {
                self.hold_item(index, Hold::new(HoldKind::BlockedAtSource, reason, "clear its blocker on the server"))
            }
            (Ok(salvage), server_outcome) => match job.step {
                Step::Build | Step::Repair => self.handle_build_ended(index, &job, &outcome, &salvage.submodules),
                Step::Review => self.handle_review_ended(index, &job, &outcome, server_outcome),
                Step::Plan => self.handle_plan_ended(index, &job, &outcome),
                Step::Advise => self.handle_advice_ended(index, &job, &outcome),
            },
        }
        self.persist_item(index);
    }

    /// Counts the job's final tokens, journals its end and removes it.
    fn charge_ended_job(&mut self, id: JobId, exit: &JobExit, salvage: Option<&Salvage>) -> Option<Job> {
        let job = self.jobs.get(id)?;
        let charged = match (exit.usage, &exit.outcome) {
            (Some(usage), _) => usage.sum_tokens(),
            // A refused job that reported no usage is not charged an estimate.
            (None, JobOutcome::Refused(_)) => job.counted_tokens(),
            (None, _) => job.counted_tokens().max(self.budget.estimate_item_cost()),
        };
        let branch = salvage.and_then(|salvage| salvage.branch.as_ref()).or_else(|| self.items[job.index?].branch());
        let (branch, adapter) = (branch.map(|branch| branch.branch.clone()), self.get_adapter_name(&job.selection));
        self.update_job_tokens(id, charged);
        let job = self.jobs.finish_job(id, exit, branch.clone(), &adapter, self.context.now())?;
        let (item, exit) = (job.item.clone(), Some(exit.clone()));
        self.context.record_entry(JournalEntry::JobEnded { job: id, item, exit, branch, charged });
        Some(job)
    }

    /// Handles an adopted job whose `index` is `None`. Its `salvage` is kept, since the wave may still start its item.
    fn handle_unused_job_ended(&mut self, job: &Job, exit: &JobExit, salvage: Result<Salvage>) {
        if let Err(error) = &salvage {
            self.context.record_item_notice(&job.item, error);
        }
        let Some(index) = self.items.find_index(&job.key) else { return };
        let entry = &mut self.items[index];
        entry.add_job_tokens(exit);
        if job.step.is_editing() && entry.landing().is_none() && !entry.is_built() {
            match salvage {
                Ok(Salvage { branch: None, .. }) => {}
                Ok(Salvage { branch, .. }) => entry.set_branch(branch),
                Err(error) => entry.hold_unsaved_work(error),
            }
            self.poller.mark_salvaged(index);
            self.rebuild_scheduler();
        }
        self.persist_item(index);
    }

    pub(super) fn find_uncharged_exit(
        &self,
        index: ItemIndex,
        job: &Job,
        outcome: &JobOutcome,
    ) -> Option<UnchargedExit> {
        let limit_exit =
            if self.budget.is_hard_limit_reached() { UnchargedExit::HardBudget } else { UnchargedExit::External };
        match outcome {
            JobOutcome::Stopped if self.is_interrupted(index) => Some(UnchargedExit::Interrupted),
            JobOutcome::Stopped if self.lifecycle.is_stopping_agents() => Some(limit_exit),
            JobOutcome::Stopped => job.is_adopted().then_some(UnchargedExit::External),
            JobOutcome::TokenLimitExceeded => Some(limit_exit),
            JobOutcome::Cancelled => Some(UnchargedExit::Cancelled),
            JobOutcome::Refused(error) => (error.kind != ProviderErrorKind::Context).then_some(UnchargedExit::External),
            JobOutcome::Completed(_) | JobOutcome::Crashed(_) | JobOutcome::TimedOut => None,
        }
    }

    pub(super) fn handle_uncharged_exit(&mut self, index: ItemIndex, job: &Job, exit: UnchargedExit) {
        let record = self.items[index].record_mut();
        match exit {
            UnchargedExit::Interrupted => return self.apply_interruption(index),
            UnchargedExit::Cancelled => {
                self.capacity.discard_seat(index, &job.item);
                return self.hold_item(
                    index,
                    Hold::new(HoldKind::StoppedByUser, "it was stopped on request", "start a new wave"),
                );
            }
            UnchargedExit::HardBudget => record.budget_stops += 1,
            UnchargedExit::External => {}
        }
        if record.budget_stops >= MAX_BUDGET_STOPS {
            self.park_item(index, ParkReason::from_budget_stops(MAX_BUDGET_STOPS));
        } else {
            self.requeue_item(index);
        }
    }
}
