//! The core's only entry point: routes an event to its handler, then starts whatever has become possible.

use jiff::Timestamp;

use crate::{
    model::{Error, ErrorKind, Event, ExitReason, Operation, OperationId, OperationResult, StepOutput},
    wave::{Wave, attempts::Completion, lifecycle::ShutdownScope},
};

impl Wave {
    /// Applies `event` at time `now`. The caller must commit the output's writes before it starts its effects.
    #[must_use]
    pub fn handle_event(&mut self, now: Timestamp, event: Event) -> StepOutput {
        self.context.set_time(now);
        self.dispatch_event(event);
        if self.lifecycle.is_working() {
            self.enforce_deadline();
            self.branch.invalidate_check_if_unverified(&self.config);
            self.resume_after_reset();
            self.enqueue_base_merge();
            self.start_ready_items();
            self.sync_cluster_if_due();
            self.poll_if_due();
            self.advance_auto_merge();
            self.acknowledge_seats();
            self.finalize_if_done();
        }
        self.context.take_output()
    }

    fn dispatch_event(&mut self, event: Event) {
        match event {
            Event::Timer => {}
            Event::Interrupted(signal) => self.handle_signal(signal),
            Event::ClientDisconnected => {
                self.begin_shutdown(ExitReason::IdleWithWaits, "the MCP client disconnected", ShutdownScope::Everything)
            }
            Event::FatalError(error) => self.abort_wave(&error),
            Event::Control { request_id, command } => self.handle_control_command(request_id, command),
            Event::SeatAdded { agent, item, is_reviewer } => self.handle_seat_added(agent, item, is_reviewer),
            Event::BacklogChanged(items) => self.handle_backlog_change(items),
            Event::BaseMoved(base) => self.branch.set_base_to_merge(base),
            Event::BaseChecked(result) => self.handle_base_checked(result),
            Event::Polled(result) => self.handle_poll_result(result),
            Event::ClusterSynced(result) => self.handle_sync_result(result),
            Event::MergeStepCompleted(result) => self.handle_merge_step_result(result),
            Event::Finalized(result) => self.handle_finalized(result),
            Event::OperationCompleted(id, result) => self.handle_operation_result(&id, result),
            Event::JobLaunched { job, launch } => self.handle_job_launched(job, launch),
            Event::JobProgressed { job, progress } => self.handle_job_progress(job, progress),
            Event::JobSilent { job, duration } => self.handle_job_silence(job, duration),
            Event::JobNotStarted { job, reason } => self.handle_job_not_started(job, reason),
            Event::JobEnded { job, exit, salvage, server_outcome } => {
                self.handle_job_ended(job, exit, salvage, server_outcome)
            }
            Event::ProviderOverridden { job, selection } => self.jobs.set_selection(job, selection),
            // The job's `JobEnded` event then carries the `server_outcome`.
            Event::LeaseLost { item } => self.jobs.stop_jobs(|job| job.item == item, false, &mut self.context),
            Event::BaselineChecked { key, baseline } => self.handle_baseline_checked(&key, baseline),
            Event::PrerequisiteUnknown { item, reason } => {
                self.findings.record_unknown_prerequisite(&item, &reason, &mut self.context)
            }
            Event::ResourceWait { reason } => self.findings.record_resource_wait(reason, &mut self.context),
            Event::FlakyCheck(item) => self.findings.record_flaky_check(item, &mut self.context),
            Event::Notice(text) => self.context.record_notice(text),
            Event::ItemNotice { item, text } => self.context.record_item_notice(&item, text),
        }
    }

    fn handle_operation_result(&mut self, id: &OperationId, result: OperationResult) {
        use OperationResult::{BranchAdvanced, CandidateSelected, Checked, MergedWithTip, Published};
        let (index, operation) = match self.attempts.complete_operation(id) {
            Completion::Active(index, operation) => (index, *operation),
            Completion::Cancelled => return,
            Completion::Unexpected => return self.abort_for_unexpected_result(id),
        };
        match (operation, result) {
            (Operation::MergeWithTip { .. }, MergedWithTip(Ok(merge))) => self.handle_merge_with_tip(index, merge),
            (Operation::SelectCandidate { .. }, CandidateSelected(Ok(branch))) => {
                self.handle_candidate_selected(index, branch)
            }
            (Operation::Check { commit, .. }, Checked(Ok(report))) => self.handle_checked(index, commit, report),
            (Operation::AdvanceBranch { commit, .. }, BranchAdvanced(Ok(update))) => {
                self.handle_advanced(index, commit, update)
            }
            (Operation::Publish { commit, .. }, Published(Ok(branch))) => self.handle_published(index, commit, &branch),
            // Stop only new jobs: running builds do not use the remote, and their work is saved locally.
            (_, Published(Err(error))) if error.kind == ErrorKind::Unreachable => {
                self.begin_shutdown_for_error(&error, ShutdownScope::NewJobs);
                self.hold_for_error(index, &Error { kind: ErrorKind::Internal, ..error });
            }
            (
                _,
                MergedWithTip(Err(error))
                | CandidateSelected(Err(error))
                | Checked(Err(error))
                | BranchAdvanced(Err(error))
                | Published(Err(error)),
            ) => self.hold_for_error(index, &error),
            _ => {
                let error =
                    Error::internal(format_args!("internal error: received the wrong kind of result for {id:?}"));
                self.abort_wave(&error);
                self.hold_for_error(index, &error);
            }
        }
    }

    fn abort_for_unexpected_result(&mut self, id: &OperationId) {
        self.abort_wave(&Error::internal(format_args!(
            "internal error: received a result for {id:?}, which belongs to no active attempt"
        )));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{CheckOutcome, CompletedBuild, Effect, InitialState, ItemRecord, MergeResult},
        wave::test_support::{FIRST, build_branch, build_config, build_item},
    };

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// A wave whose only item is being composed, and the id of that operation.
    fn start_merging_wave() -> (Wave, OperationId) {
        let completed_build = Some(CompletedBuild { commit: Some("a".into()), ..CompletedBuild::default() });
        let state = InitialState {
            items: vec![build_item("A")],
            records: [("A".into(), ItemRecord { completed_build, ..ItemRecord::default() })].into(),
            branches: [("A".into(), build_branch("a"))].into(),
            ..InitialState::default()
        };
        let mut wave = Wave::new(build_config(), state, "base".into());
        let _ = wave.handle_event(NOW, Event::Timer);
        let output = wave.handle_event(NOW, Event::BaseChecked(Ok(CheckOutcome::Passed)));
        let Some(Effect::StartOperation(id, _)) = output.effects().last() else { panic!("no operation in {output:?}") };
        (wave, id.clone())
    }

    fn report_conflict(wave: &mut Wave, id: OperationId) -> StepOutput {
        let result = OperationResult::MergedWithTip(Ok(MergeResult::Conflict(Vec::new())));
        wave.handle_event(NOW, Event::OperationCompleted(id, result))
    }

    #[test]
    fn wave_finalizes_only_after_ignored_result_of_cancelled_operation() {
        let (mut wave, id) = start_merging_wave();
        wave.hold_for_error(FIRST, &Error::internal("git failed"));
        let output = wave.handle_event(NOW, Event::Timer);
        assert!(
            output.effects().any(|effect| matches!(effect, Effect::CancelOperation(cancelled) if *cancelled == id))
        );
        assert!(wave.lifecycle.is_working());
        let (writes, effects) = report_conflict(&mut wave, id).into_parts();
        std::assert_matches!((&writes[..], &effects[..]), ([], [Effect::Finalize(_)]));
    }

    #[test]
    fn result_with_unknown_id_aborts_wave() {
        let (mut wave, id) = start_merging_wave();
        let _ = report_conflict(&mut wave, OperationId { sequence: id.sequence + 1, ..id });
        assert!(wave.lifecycle.is_halted() && wave.items[FIRST].is_built());
    }
}
