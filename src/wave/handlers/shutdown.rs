//! Ends a wave: signals, fatal errors, limits, and the final pushes.

use std::sync::Arc;

use crate::{
    model::{Effect, Error, ExitReason, FinalizeRequest, FinalizeResult, JournalEntry, TokenCount, UnfinishedItem},
    util::text::truncate_to_line,
    wave::{
        Wave,
        lifecycle::{ShutdownChange, ShutdownScope},
    },
};

impl Wave {
    /// The first signal stops jobs and checks gracefully. Any later signal stops them with `force`.
    pub(super) fn handle_signal(&mut self, signal: i32) {
        if self.lifecycle.signal().is_some() {
            return self.stop_running_work(ShutdownScope::Everything, true);
        }
        let detail = format!("stopped by signal {signal}");
        self.begin_shutdown(ExitReason::Interrupted, &detail, ShutdownScope::Everything);
        // A signal decides the exit code, even if a shutdown had already begun.
        self.lifecycle.override_exit_reason(ExitReason::Interrupted, detail);
        self.lifecycle.set_signal(signal);
    }

    pub(super) fn enforce_deadline(&mut self) {
        if self.config.limits.deadline.is_some_and(|deadline| self.context.now() >= deadline) {
            self.begin_shutdown(ExitReason::Deadline, "the deadline passed", ShutdownScope::Everything);
        }
    }

    pub(super) fn enforce_hard_budget(&mut self) {
        if self.budget.is_hard_limit_reached() {
            let detail =
                format!("the hard budget was reached, at {} tokens", TokenCount(self.budget.sum_spent_tokens()));
            self.begin_shutdown(ExitReason::Budget, &detail, ShutdownScope::Agents);
        }
    }

    pub(super) fn abort_wave(&mut self, error: &Error) {
        self.begin_shutdown_for_error(error, ShutdownScope::Everything);
    }

    pub(super) fn begin_shutdown_for_error(&mut self, error: &Error, scope: ShutdownScope) {
        self.begin_shutdown(error.kind.into(), &error.to_string(), scope);
    }

    pub(super) fn begin_shutdown(&mut self, reason: ExitReason, detail: &str, scope: ShutdownScope) {
        if self.lifecycle.escalate_shutdown(reason, detail, scope) == ShutdownChange::Escalated {
            self.context.record_entry(JournalEntry::Closing { reason, detail: truncate_to_line(detail, 300) });
            self.stop_running_work(scope, false);
        }
    }

    fn stop_running_work(&mut self, scope: ShutdownScope, force: bool) {
        if scope >= ShutdownScope::Agents {
            self.jobs.stop_jobs(|_| true, force, &mut self.context);
        }
        if scope == ShutdownScope::Everything {
            self.context.emit_effect(Effect::StopChecks { force });
        }
    }

    /// Requests the final pushes once nothing is running and nothing more can start.
    pub(super) fn finalize_if_done(&mut self) {
        let next_ready = self.scheduler.select_next_item().map(|rank| rank.to_index());
        let has_ready_item = next_ready.is_some();
        // If `has_ready_item` while nothing runs, a limit blocks new jobs, so a peer's submission could not be
        // reviewed.
        let expects_peer_submissions =
            self.poller.has_active_peers() && !has_ready_item && self.budget.is_below_soft_limit();
        let can_be_resumed = || self.items.iter_entries().any(|entry| entry.is_open() && entry.is_stopped_by_user());
        let expects_work = self.providers.has_waiting_item()
            || (self.lifecycle.is_paused() && (has_ready_item || can_be_resumed()))
            || self.is_waiting_for_reset()
            || self.config.is_client_driven()
            || expects_peer_submissions;
        let should_wait = || expects_work || self.should_wait_for_peers(next_ready);
        if self.is_busy() || (!self.lifecycle.is_shutting_down() && should_wait()) {
            return;
        } else if self.should_merge_wave_branch() {
            return self.publish_wave_branch();
        }
        self.lifecycle.begin_finalizing();
        self.context.emit_effect(Effect::Finalize(self.build_finalize_request()));
    }

    fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
            || !self.attempts.is_idle()
            || self.branch.is_checking()
            || self.poller.is_polling()
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_syncing())
            || self.auto_merger.is_busy()
    }

    fn build_finalize_request(&self) -> FinalizeRequest {
        let (mut unfinished, mut proposed) = (Vec::new(), Vec::new());
        for (index, entry) in self.items.iter().filter(|(_, entry)| entry.landing().is_none()) {
            let Some(branch) = entry.branch().cloned() else { continue };
            if entry.get_proposal().is_some() && self.config.uses_pull_requests() {
                proposed.push(branch);
            } else if self.is_reported(index) && self.cluster.is_none() {
                let (item, reason) = (Arc::clone(entry.item()), self.explain_hold(index).reason);
                unfinished.push(UnfinishedItem { item, branch, record: entry.record().clone(), reason });
            }
        }
        FinalizeRequest { unfinished, proposed, landed: self.items.list_landings() }
    }

    pub(super) fn handle_finalized(&mut self, mut result: FinalizeResult) {
        self.lifecycle.mark_finished();
        if result.has_merged {
            self.findings.record_merge(&self.config.delivery.branch, &self.config.delivery.base, &mut self.context);
        }
        for (key, published) in &result.published {
            if let Some(index) = self.items.find_index(key) {
                self.record_published_branch(index, published);
                self.persist_item(index);
            }
        }
        for (branch, proposal) in std::mem::take(&mut result.proposals) {
            self.findings.record_proposal(branch.as_str().into(), Some(branch), proposal, &mut self.context);
        }
        self.findings.record_finalization(&result, &self.config.delivery.base, &mut self.context);
        for (item_id, text) in result.notices {
            match item_id {
                Some(item_id) => self.context.record_item_notice(&item_id, text),
                None => self.context.record_notice(text),
            }
        }
        for error in &result.errors {
            self.context.record_notice(error.to_string());
            self.begin_shutdown_for_error(error, ShutdownScope::NewJobs);
        }
    }
}
