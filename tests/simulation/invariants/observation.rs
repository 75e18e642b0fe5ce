//! Updates the checker's state and the item facts from each event, before the core handles it.

use gbfleet::model::{
    CheckOutcome, Error, Event, ExitReason, HoldKind, JobExit, JobId, JobOutcome, MergeResult, NotStartedReason,
    OperationResult, ProviderErrorKind, RefUpdate, ServerOutcome, Step,
};

use super::checker::InvariantChecker;
use crate::{
    fixtures::{APPROVE, NO_EDIT, create_response, parse_item_index},
    simulator::Simulator,
};

impl InvariantChecker {
    pub fn observe_event(&mut self, world: &mut Simulator, event: &Event) {
        self.idle_tracker.observe_event(world.now, event, |job| self.jobs[&job].started_at);
        match event {
            Event::Interrupted(signal) => self.signal = self.signal.or(Some(*signal)),
            Event::FatalError(error) | Event::BaseChecked(Err(error)) | Event::Polled(Err(error)) => {
                self.record_error(error)
            }
            Event::BaseChecked(Ok(CheckOutcome::Failed(_) | CheckOutcome::Stopped)) => {
                self.valid_exit_reasons.push(ExitReason::BaseFailing)
            }
            Event::Finalized(result) => result.errors.iter().for_each(|error| self.record_error(error)),
            Event::Polled(Ok(poll)) => {
                poll.items.iter().for_each(|items| self.record_listing(items));
                poll.merged.keys().for_each(|key| self.items[parse_item_index(key)].has_landed = true);
            }
            Event::JobProgressed { job, progress } => {
                progress.outcome.iter().for_each(|outcome| self.record_outcome(world.now, *job, outcome));
                progress.usage.iter().for_each(|usage| self.record_tokens(*job, usage.sum_tokens()));
            }
            Event::JobNotStarted { job, reason } => {
                self.spawned_count -= usize::from(job.0 > self.last_inherited_job_id);
                self.remove_job(*job);
                match reason {
                    NotStartedReason::Failed(error) => self.record_error(error),
                    NotStartedReason::SetupFailed(_) => self.valid_exit_reasons.push(ExitReason::InternalError),
                    NotStartedReason::Held(hold) if hold.kind == HoldKind::ClaimRejected => {
                        self.valid_exit_reasons.push(ExitReason::Stuck)
                    }
                    _ => {}
                }
            }
            Event::JobEnded { job, exit, salvage, server_outcome } => {
                self.record_result(salvage);
                self.record_job_end(world, *job, exit, server_outcome.as_ref());
            }
            Event::OperationCompleted(id, result) => {
                self.record_operation_result(world, parse_item_index(&id.item), result)
            }
            _ => {}
        }
    }

    fn record_operation_result(&mut self, world: &mut Simulator, item: usize, result: &OperationResult) {
        let (observed, facts) = (&mut self.items[item], &mut world.facts[item]);
        observed.is_busy = false;
        // A failure in a batch is not attributed to any item yet, so a batched item's build stays valid.
        match result {
            OperationResult::MergedWithTip(result) => {
                let keeps_build = match result {
                    Ok(MergeResult::Clean(commit)) => !commit.landing.unchanged || facts.claims_no_edit,
                    other => other.is_err(),
                };
                facts.is_built &= observed.is_batched || keeps_build;
                observed.has_passed |= !self.config.has_verify_command;
                self.record_result(result);
            }
            OperationResult::Checked(result) => {
                let outcome = result.as_ref().map(|report| &report.check);
                let keeps_build = match outcome {
                    Ok(CheckOutcome::Stopped) => world.checks_are_stopped,
                    Ok(CheckOutcome::Failed(_)) => false,
                    Ok(CheckOutcome::Passed) | Err(_) => true,
                };
                facts.is_built &= observed.is_batched || keeps_build;
                observed.has_passed = observed.is_batched || outcome == Ok(&CheckOutcome::Passed);
                self.record_result(result);
            }
            OperationResult::BranchAdvanced(result) => {
                for item in std::mem::take(&mut self.batched_items).into_iter().chain([item]) {
                    self.items[item].has_landed = *result == Ok(RefUpdate::Applied);
                    self.items[item].is_busy = false;
                }
                self.record_result(result);
            }
            OperationResult::Published(result) => {
                observed.is_proposed = result.is_ok();
                observed.has_landed |= result.is_ok() && !self.config.uses_server() && facts.edit_count == 0;
                self.record_result(result);
            }
            OperationResult::CandidateSelected(_) => unreachable!("the scenario has no candidates"),
        }
    }

    fn record_error(&mut self, error: &Error) {
        self.valid_exit_reasons.push(error.kind.into());
    }

    fn record_result<T>(&mut self, result: &Result<T, Error>) {
        result.as_ref().err().into_iter().for_each(|error| self.record_error(error));
    }

    fn record_outcome(&mut self, now: u64, job: JobId, outcome: &JobOutcome) {
        self.record_provider_outcome(now, job, outcome);
        // The only allowed judge can become unavailable through an error in one of its builds.
        let is_provider_error = matches!(outcome, JobOutcome::Refused(_) | JobOutcome::Crashed(_));
        if is_provider_error && self.is_pinned_judge(&self.jobs[&job].provider) == Some(true) {
            self.valid_exit_reasons.push(ExitReason::NoReviewVerdict);
        }
        self.valid_exit_reasons.extend(match outcome {
            JobOutcome::Refused(error) => match error.kind {
                ProviderErrorKind::Limit => Some(ExitReason::VendorLimit),
                ProviderErrorKind::Auth | ProviderErrorKind::Billing => Some(ExitReason::Config),
                ProviderErrorKind::Transient => Some(ExitReason::Unreachable),
                ProviderErrorKind::Context => None,
            },
            JobOutcome::Crashed(_) => Some(ExitReason::Config),
            JobOutcome::Cancelled => Some(ExitReason::Stuck),
            _ => None,
        });
    }

    fn record_tokens(&mut self, job: JobId, total: u64) {
        let job = self.jobs.get_mut(&job).expect("a job that was started or adopted");
        let increase = total - std::mem::replace(&mut job.counted_tokens, total);
        self.spent_tokens += increase;
        self.items[job.item].max_charged_tokens += increase;
    }

    fn remove_job(&mut self, job: JobId) {
        let job = self.jobs.remove(&job).expect("a job that was started or adopted");
        self.items[job.item].is_busy = false;
    }

    fn record_job_end(
        &mut self,
        world: &mut Simulator,
        job: JobId,
        exit: &JobExit,
        server_outcome: Option<&ServerOutcome>,
    ) {
        let reported = exit.usage.map(|usage| usage.sum_tokens());
        let estimate = if matches!(exit.outcome, JobOutcome::Refused(_)) { 0 } else { self.estimate_item_cost() };
        self.record_tokens(job, reported.unwrap_or(estimate));
        self.reported_tokens += reported.unwrap_or(0);
        self.record_outcome(world.now, job, &exit.outcome);
        // The core treats an agent that gives up its seat as crashed.
        if server_outcome == Some(&ServerOutcome::GaveUp) {
            self.record_outcome(world.now, job, &JobOutcome::Crashed(String::new()));
        }
        self.remove_job(job);
        let agent = &world.agents[&job];
        let (facts, observed) = (&mut world.facts[agent.item], &mut self.items[agent.item]);
        self.valid_exit_reasons.extend(agent.is_unsaved.then_some(ExitReason::InternalError));
        observed.is_unsaved |= agent.is_unsaved && agent.step == Step::Build;
        observed.is_cancelled =
            exit.outcome == JobOutcome::Cancelled && observed.is_held && !agent.is_unsaved && server_outcome.is_none();
        if agent.step == Step::Build {
            facts.is_built = agent.has_completed_build() && !facts.rejected.contains(&agent.edit_count);
            facts.claims_no_edit = exit.outcome == create_response(NO_EDIT);
            (observed.has_passed, observed.is_proposed) = (false, false);
        } else if agent.step == Step::Advise {
            if agent.grants_retry() {
                facts.is_built = false;
                facts.rejected.clear();
            }
        } else if agent.is_disowned {
            // The branch has moved since, so the wave cannot tell which version was reviewed.
            facts.rejected.remove(&agent.edit_count);
        } else if exit.outcome != create_response(APPROVE)
            || matches!(server_outcome, Some(ServerOutcome::VerdictRejected(_)))
        {
            self.valid_exit_reasons.push(ExitReason::NoReviewVerdict);
        }
    }
}
