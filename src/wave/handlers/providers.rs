//! Routes jobs to providers, and applies provider failures to the items and the wave.

use crate::{
    model::{Hold, HoldKind, JobExit, JobOutcome, ProviderError, ProviderErrorKind, ProviderSelection, Step},
    util::text::truncate_to_line,
    wave::{
        Wave,
        item_index::ItemIndex,
        jobs::{Job, JobStart},
        lifecycle::ShutdownScope,
        providers::{HealthChange, JudgeStatus, RoutingOutcome, routing::RoutingRequest},
    },
};

impl Wave {
    pub(super) fn route_job(&self, index: ItemIndex, step: Step) -> RoutingOutcome {
        let entry = &self.items[index];
        let candidate_number = entry.get_candidate_number().filter(|_| step.is_editing());
        let request = RoutingRequest {
            hints: entry.routing_hints().cloned().unwrap_or_default(),
            provider_offset: candidate_number.map_or(0, |number| number as usize - 1),
            ..RoutingRequest::from_item(entry.item(), entry.record(), step)
        };
        let abstainers = self.attempts.get(index).map_or_default(|attempt| attempt.abstainers());
        self.providers.route_job(request, abstainers, &self.config.fleet, self.context.now())
    }

    pub(super) fn get_adapter_name(&self, selection: &ProviderSelection) -> String {
        let provider = self.config.fleet.find_provider(&selection.provider);
        provider.map_or(&selection.provider, |provider| &provider.adapter).clone()
    }

    pub(super) fn update_provider_load(&mut self) {
        self.providers.set_running_jobs(self.jobs.iter().map(|(_, job)| &job.selection));
    }

    pub(super) fn update_provider_health(&mut self, job: &Job, exit: &JobExit) {
        match &exit.outcome {
            JobOutcome::Refused(error) if error.kind == ProviderErrorKind::Transient => {
                self.handle_overload(job, error)
            }
            JobOutcome::Refused(error) => self.handle_provider_error(&job.selection, job.is_adopted(), error),
            JobOutcome::Completed(_) => self.providers.clear_overloads(&job.selection),
            _ => {}
        }
        exit.warning
            .iter()
            .for_each(|warning| self.providers.record_warning(&job.selection, warning, &mut self.context));
    }

    pub(super) fn handle_provider_error(
        &mut self,
        selection: &ProviderSelection,
        is_adopted: bool,
        error: &ProviderError,
    ) {
        // An error that an earlier wave's agent received may no longer apply.
        if !is_adopted || error.resets_at.is_some_and(|reset| reset > self.context.now()) {
            let change = self.providers.record_error(selection, error, &self.config.fleet, &mut self.context);
            self.handle_health_change(change);
        }
    }

    fn handle_overload(&mut self, job: &Job, error: &ProviderError) {
        let JobStart::Spawned { overload_count, .. } = job.start else { return };
        let description = format!("reported \"{}\"", truncate_to_line(&error.message, 300));
        if job.step == Step::Review {
            match self.providers.disable_judge(&job.selection, &description, &self.config.fleet, &mut self.context) {
                JudgeStatus::Disabled => return,
                JudgeStatus::Retained => {}
            }
        }
        let change = self.providers.record_overload(&job.selection, overload_count, &description, &mut self.context);
        self.handle_health_change(change);
    }

    /// The agent of `job` crashes at startup for every item. Refunds the attempts of its `earlier_crashes`.
    pub(super) fn handle_broken_provider(
        &mut self,
        index: ItemIndex,
        job: &Job,
        output: &str,
        earlier_crashes: Vec<ItemIndex>,
    ) {
        for crashed in earlier_crashes {
            let record = self.items[crashed].record_mut();
            record.attempts = record.attempts.saturating_sub(1);
            record.parked.take_if(|_| !self.attempts.contains(crashed));
            record.advice.can_escalate &= record.parked.is_some();
            self.persist_item(crashed);
        }
        let change = self.providers.mark_broken(&job.selection, output, &mut self.context);
        self.handle_health_change(change);
        self.requeue_item(index);
        self.rebuild_scheduler();
    }

    fn handle_health_change(&mut self, change: HealthChange) {
        if change == HealthChange::Unusable {
            self.shut_down_if_providers_exhausted();
        }
    }

    /// Begins a shutdown if `find_exhaustion` reports that the accounts have failed, so that no job repeats a known
    /// error.
    pub(super) fn shut_down_if_providers_exhausted(&mut self) {
        let now = self.context.now();
        if !self.lifecycle.is_shutting_down()
            && !self.providers.can_wait_for_reset(&self.config, now)
            && let Some((reason, detail)) = self.providers.find_exhaustion(&self.config, now)
        {
            self.begin_shutdown(reason, &detail, ShutdownScope::NewJobs);
        }
    }

    /// For a `ProviderUsageLimit` hold, sets a timer for the next reset, at which `resume_after_reset` clears the hold.
    pub(super) fn schedule_resume_for_hold(&mut self, hold: &Hold) {
        let Some((until, _)) = self.providers.find_next_reset(self.context.now()) else { return };
        if hold.kind == HoldKind::ProviderUsageLimit && self.providers.resume_at() != Some(until) {
            self.providers.set_resume_at(Some(until));
            self.context.set_timer(until);
            if self.is_waiting_for_reset() {
                self.context.record_notice(format!("waiting for a usage limit to reset, at {until:.0}"));
            }
        }
    }

    /// Whether the wave keeps running for a usage-limit reset. Requires a future reset, and budget for another job.
    pub(super) fn is_waiting_for_reset(&self) -> bool {
        self.providers.resume_at().is_some()
            && self.providers.can_wait_for_reset(&self.config, self.context.now())
            && self.budget.is_below_soft_limit()
    }

    pub(super) fn resume_after_reset(&mut self) {
        if self.providers.resume_at().is_some_and(|time| time <= self.context.now()) {
            self.providers.set_resume_at(None);
            if !self.lifecycle.is_shutting_down() {
                self.items.clear_holds(|hold| hold.kind == HoldKind::ProviderUsageLimit);
                self.rebuild_scheduler();
            }
        }
    }
}
