//! The user's commands to a wave, and their effect on an item's stored record.
//!
//! The record transitions are here, not in `wave`, because the ledgers also apply them while no wave runs.

use serde::{Deserialize, Serialize};

use super::{ItemKey, ItemRecord, MessagePriority};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlCommand {
    Item(ItemKey, ItemCommand),
    Stop,
    Pause,
    Resume,
    Set { workers: Option<usize>, budget: Option<u64>, hard_budget: Option<u64> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemCommand {
    /// `is_immediate` restarts the item's running job.
    Say {
        #[serde(rename = "words")]
        message: String,
        #[serde(rename = "now")]
        is_immediate: bool,
    },
    Retry,
    Approve,
    Stop,
}

/// What the command did, or why it was rejected. For an item command, it is a phrase that follows the item's id.
pub type ControlReply = Result<String, String>;

impl ItemRecord {
    /// Discards a completed build, and refunds its attempt. The branch is kept.
    pub fn discard_build(&mut self) {
        if self.completed_build.take().is_some() {
            self.attempts = self.attempts.saturating_sub(1);
        }
    }

    pub fn discard_unpublished_build(&mut self) {
        if self.completed_build.as_ref().is_some_and(|build| build.proposal.is_none()) {
            self.discard_build();
        }
    }

    /// Stores `message` for the item's later jobs, and reopens the item if it is parked. Returns the reply.
    pub fn add_message(&mut self, message: &str, is_immediate: bool) -> String {
        let priority = if is_immediate { MessagePriority::Now } else { MessagePriority::NextJob };
        self.pending_message = self.pending_message.max(Some(priority));
        self.messages.push(message.into());
        if self.parked.is_none() {
            return "will receive the message in its next job".into();
        }
        *self = self.to_reopened();
        "is open again, and will receive the message in its next job".into()
    }

    /// As `apply_command`, for an item that no running wave has, where only the record shows a landing.
    pub fn apply_offline_command(&mut self, command: &ItemCommand) -> ControlReply {
        if self.landed.is_some() { Err("has landed".into()) } else { self.apply_command(command) }
    }

    pub fn apply_command(&mut self, command: &ItemCommand) -> ControlReply {
        let clears_stop = matches!(command, ItemCommand::Say { .. } | ItemCommand::Retry);
        let was_stopped = self.stopped_in_round.take_if(|_| clears_stop).is_some();
        match command {
            ItemCommand::Say { message, is_immediate } => {
                self.discard_unpublished_build();
                Ok(self.add_message(message, *is_immediate))
            }
            ItemCommand::Retry if self.parked.is_some() => {
                *self = self.to_reopened();
                Ok("is open again, and continues from its earlier work".into())
            }
            ItemCommand::Retry if was_stopped => Ok("continues from its earlier work".into()),
            ItemCommand::Retry => Err("is not parked, so the next wave continues it".into()),
            ItemCommand::Approve => {
                *self = self.with_approved_commit().ok_or("has no completed build to approve")?;
                Ok("may be pushed at its current commit".into())
            }
            ItemCommand::Stop => Err("is not running".into()),
        }
    }
}
