//! What the end of a build, repair or plan job means for its item.

use crate::{
    model::{EditedSubmodule, Failure, IgnoredFiles, JobId, JobOutcome, ParkReason, Salvage, Verdict},
    util::text::{format_truncated_list, truncate_middle},
    wave::{
        Wave,
        findings::JobChanges,
        item_index::ItemIndex,
        jobs::Job,
        response_parser::{
            BuilderResponse, MAX_EVIDENCE_BYTES, MAX_SUMMARY_BYTES, describe_failure, parse_builder_response,
        },
    },
};

impl Wave {
    pub(super) fn apply_salvage(&mut self, index: ItemIndex, id: JobId, job: &Job, salvage: &Salvage) {
        self.items[index].apply_salvage(salvage, &job.selection);
        self.poller.mark_salvaged(index);
        let entry = &self.items[index];
        if let Some(branch) = entry.branch().filter(|_| entry.is_backlog_item()) {
            let changes = JobChanges { index, job: id, branch: &branch.branch, paths: &salvage.paths };
            let oldest_job = self.jobs.iter().next().map_or(id, |(running, _)| running.min(id));
            let is_parked = |other: ItemIndex| self.items[other].record().parked.is_some();
            self.findings.record_undeclared_paths(entry.item(), changes, &mut self.context);
            self.findings.record_collisions(changes, oldest_job, is_parked, &mut self.context);
        }
        let IgnoredFiles { excluded, saved_on, force_added, .. } = &*salvage.ignored;
        if !excluded.is_empty() {
            let saved = saved_on.as_ref().map_or_default(|reference| format!("; small files are saved on {reference}"));
            let paths = format_truncated_list(excluded);
            self.record_item_notice(
                index,
                format_args!("git ignores {paths}, so it is excluded from the item's branch{saved}"),
            );
        }
        if !force_added.is_empty() {
            let paths = format_truncated_list(force_added);
            self.record_item_notice(index, format_args!("git ignores {paths}, but the agent added it with --force"));
        }
    }

    pub(super) fn handle_build_ended(
        &mut self,
        index: ItemIndex,
        job: &Job,
        outcome: &JobOutcome,
        submodules: &[EditedSubmodule],
    ) {
        if !submodules.is_empty() {
            let branch = self.items[index].get_branch_name().unwrap_or_default();
            return self.park_item(index, ParkReason::from_submodules(submodules, &branch));
        } else if let Some(exit) = self.find_uncharged_exit(index, job, outcome) {
            return self.handle_uncharged_exit(index, job, exit);
        } else if let JobOutcome::Crashed(output) = outcome
            && let Some(earlier_crashes) = self.providers.record_crash(&job.selection, index)
        {
            return self.handle_broken_provider(index, job, output, earlier_crashes);
        }
        let record = self.items[index].record_mut();
        record.attempts += 1;
        record.advice.was_repaired = std::mem::take(&mut record.needs_repair);
        let JobOutcome::Completed(message) = outcome else {
            return self.fail_attempt(index, describe_failure("the agent", outcome));
        };
        match parse_builder_response(message) {
            Some(BuilderResponse::Blocked(question)) => self.handle_builder_question(index, &question),
            Some(BuilderResponse::Unchanged(reason)) => self.complete_build(index, message, Some(&reason)),
            None => self.complete_build(index, message, None),
        }
    }

    fn handle_builder_question(&mut self, index: ItemIndex, question: &str) {
        let question = truncate_middle(question, MAX_EVIDENCE_BYTES);
        let failure = Failure { summary: "the agent stopped to ask a question".into(), evidence: question.clone() };
        self.items[index].record_mut().failure = Some(failure);
        if self.is_interrupted(index) {
            return self.apply_interruption(index);
        }
        self.park_or_escalate(index, ParkReason::from_question(&question));
    }

    /// `unchanged` is the builder's reason why the item needs no edit.
    fn complete_build(&mut self, index: ItemIndex, message: &str, unchanged: Option<&str>) {
        let entry = &mut self.items[index];
        let record = entry.record_mut();
        // An item that the captain has split is checked and judged only after its last part.
        record.advice.parts_built = (record.advice.parts_built + 1).min(record.advice.parts.len());
        if record.advice.parts_built < record.advice.parts.len() {
            (record.attempts, record.failure) = (0, None);
            return self.requeue_item(index);
        }
        if let Some(rejection) = record.failure.as_ref().filter(|_| record.is_rejected) {
            // The head is the one that a judge rejected. Fail the attempt, since a second review could approve it
            // unchanged.
            let summary = "the work is still what the judge sent back".into();
            let failure = Failure { summary, evidence: rejection.evidence.clone() };
            entry.set_verdict(Verdict::Revise);
            return self.fail_attempt(index, failure);
        }
        let unchanged = unchanged.map(|reason| truncate_middle(reason, MAX_EVIDENCE_BYTES));
        entry.complete_build(truncate_middle(message, MAX_SUMMARY_BYTES), unchanged);
        self.advance_attempt(index);
    }

    /// The driver reports a message that is not a valid plan as `JobOutcome::Crashed`.
    pub(super) fn handle_plan_ended(&mut self, index: ItemIndex, job: &Job, outcome: &JobOutcome) {
        if let Some(exit) = self.find_uncharged_exit(index, job, outcome) {
            return self.handle_uncharged_exit(index, job, exit);
        }
        self.items[index].record_mut().attempts += 1;
        if !matches!(outcome, JobOutcome::Completed(_)) {
            return self.fail_attempt(index, describe_failure("the planner", outcome));
        }
        self.items[index].mark_done();
        self.release_item(index, None);
        self.scheduler.finish_item(index);
    }
}
