//! The user's commands to a running wave: `stop`, `pause`, `resume`, `set`, `say`, `retry` and `approve`.

use std::collections::BTreeSet;

use crate::{
    model::{
        BacklogStatus, ControlCommand, ControlReply, Effect, ExitReason, Hold, HoldKind, ItemCommand, ItemKey,
        JournalEntry, MessagePriority, TokenCount,
    },
    util::text::pluralize,
    wave::{Wave, attempts::Interruption, config::TokenLimits, item_index::ItemIndex, lifecycle::ShutdownScope},
};

/// `gbfleet stop` gives the exit code of this signal.
const SIGTERM: i32 = 15;

impl Wave {
    pub(super) fn handle_control_command(&mut self, request_id: String, command: ControlCommand) {
        let reply = match command {
            ControlCommand::Item(key, command) if self.needs_claim_for_command(&key, &command) => {
                return self.claim_for_command(request_id, &key, command);
            }
            ControlCommand::Item(key, command) => self.apply_item_command(key, &command),
            ControlCommand::Stop => Ok(self.stop_wave()),
            _ if self.lifecycle.is_shutting_down() || !self.lifecycle.is_working() => Err("the wave is ending".into()),
            ControlCommand::Pause => Ok(self.set_paused(true)),
            ControlCommand::Resume => Ok(self.set_paused(false)),
            ControlCommand::Set { workers, budget, hard_budget } => {
                Ok(self.set_limits(workers, budget.zip(hard_budget).map(|(soft, hard)| TokenLimits { soft, hard })))
            }
        };
        self.context.emit_effect(Effect::Reply { request_id, reply });
    }

    fn stop_wave(&mut self) -> String {
        if self.lifecycle.signal().is_none() {
            self.begin_shutdown(ExitReason::Interrupted, "stopped by `gbfleet stop`", ShutdownScope::Everything);
            if self.lifecycle.has_exit_reason(ExitReason::Interrupted) {
                self.lifecycle.set_signal(SIGTERM);
            }
        }
        "the wave is stopping its jobs and saving their work".into()
    }

    fn set_paused(&mut self, is_paused: bool) -> String {
        self.lifecycle.set_paused(is_paused);
        self.record_limits(
            if is_paused { "paused: running jobs finish, and no new job starts" } else { "resumed" }.into(),
        )
    }

    fn set_limits(&mut self, worker_count: Option<usize>, token_limits: Option<TokenLimits>) -> String {
        worker_count.into_iter().for_each(|worker_count| self.capacity.set_worker_count(worker_count));
        if let Some(limits) = token_limits {
            self.budget.set_limits(limits);
            self.items.clear_holds(|hold| hold.kind == HoldKind::Budget);
            self.rebuild_scheduler();
            self.enforce_hard_budget();
        }
        let budget = self.budget.limits().map_or("no budget".into(), |limits| {
            format!("a budget of {} and a hard stop at {}", TokenCount(limits.soft), TokenCount(limits.hard))
        });
        self.record_limits(format!(
            "the wave has {}, and {budget}",
            pluralize(self.capacity.max_worker_count(), "worker")
        ))
    }

    /// Journals the current limits, and returns `description`.
    fn record_limits(&mut self, description: String) -> String {
        let (workers, budget) = (self.capacity.max_worker_count(), self.budget.get_soft_limit());
        self.context.record_entry(JournalEntry::LimitsChanged {
            workers,
            budget,
            is_paused: self.lifecycle.is_paused(),
        });
        self.context.record_entry(JournalEntry::ControlApplied { item: None, description: description.clone() });
        description
    }

    fn apply_item_command(&mut self, key: ItemKey, command: &ItemCommand) -> ControlReply {
        let Some(index) = self.items.find_index(&key) else {
            let record = self.items.get_unmatched_mut(key.clone()).record.get_or_insert_default();
            let reply = record.apply_command(command)?;
            self.context.save_record(&key, record);
            return Ok(reply);
        };
        self.check_accepts_command(index, command)?;
        let was_parked = self.items[index].record().parked.is_some();
        let mut reply = self.update_entry_for_command(index, command)?;
        let description = match command {
            ItemCommand::Say { message, is_immediate } => {
                // If `was_parked`, any running adviser job predates this answer, so it is restarted too.
                reply = self.restart_for_message(index, *is_immediate || was_parked).map_or(reply, Into::into);
                format!("message from the user: {message}")
            }
            ItemCommand::Stop => {
                if self.list_owned_attempts(index).is_empty() {
                    self.items[index].set_hold(Hold::for_user_stop());
                }
                self.interrupt_attempts(index, Interruption::Stop);
                "stopped by the user".into()
            }
            ItemCommand::Retry => {
                self.interrupt_attempts(index, Interruption::Restart);
                "reopened by the user".into()
            }
            ItemCommand::Approve => "approved by the user".into(),
        };
        self.context
            .record_entry(JournalEntry::ControlApplied { item: Some(self.items[index].id().clone()), description });
        self.persist_item(index);
        self.rebuild_scheduler();
        Ok(reply)
    }

    fn check_accepts_command(&self, index: ItemIndex, command: &ItemCommand) -> Result<(), String> {
        let entry = &self.items[index];
        if entry.landing().is_some() || entry.item().status == BacklogStatus::Done {
            Err("is done".into())
        } else if let Some(machine) = entry.remote_owner() {
            Err(format!("is in progress on {machine}; run the command there"))
        } else if let Some(hold) = self.find_remote_build_hold(index, command) {
            Err(format!("waits on another machine: {}", hold.reason))
        } else if self.attempts.is_landing(index) {
            Err("is already landing, and cannot be changed".into())
        } else {
            Ok(())
        }
    }

    /// Applies `command` to the item's record and hold.
    fn update_entry_for_command(&mut self, index: ItemIndex, command: &ItemCommand) -> ControlReply {
        let entry = &mut self.items[index];
        let is_parked = entry.record().parked.is_some();
        let reply = match command {
            ItemCommand::Stop => "is stopped, with its work saved, until `gbfleet retry` or the next wave".into(),
            ItemCommand::Retry if entry.is_stopped_by_user() && !is_parked => "continues from its earlier work".into(),
            // Keep `completed_build`, which the attempt in progress is still using.
            ItemCommand::Say { message, is_immediate } if self.attempts.contains(index) && !is_parked => {
                entry.record_mut().add_message(message, *is_immediate)
            }
            command => entry.record_mut().apply_command(command)?,
        };
        entry.clear_hold_if(|hold| hold.kind.is_cleared_by_command(command));
        Ok(reply)
    }

    /// Ensures that a job follows the user's message. Returns a reply if that changes the current attempt.
    fn restart_for_message(&mut self, index: ItemIndex, is_immediate: bool) -> Option<&'static str> {
        if is_immediate && !self.list_owned_attempts(index).is_empty() {
            self.interrupt_attempts(index, Interruption::Restart);
            return Some("restarts from its saved work, with the message");
        }
        let attempt = self.attempts.get(index)?;
        let has_later_job =
            self.config.requires_review() && !self.config.uses_server() && !attempt.has_started_review();
        if has_later_job && !self.items[index].is_built() {
            return None;
        }
        let interruption = attempt.interruption().unwrap_or(Interruption::Restart);
        self.attempts.update_attempt(index, |attempt| attempt.set_interruption(interruption));
        Some("gets one more job, with the message, when the current step ends")
    }

    /// Applies each `pending_message` to an adopted job, whose prompt may predate the message.
    pub(super) fn deliver_pending_messages(&mut self) {
        for index in BTreeSet::from_iter(self.attempts.iter_indices().map(|index| self.items.get_owner_index(index))) {
            if let Some(priority) = self.items[index].record().pending_message {
                self.restart_for_message(index, priority == MessagePriority::Now);
            }
        }
    }
}
