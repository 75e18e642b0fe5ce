//! The state of a wave's supervisor and of its running jobs.

use jiff::Timestamp;
use serde::Serialize;

use super::format::{format_duration, format_tokens};
use crate::model::{ItemId, JobId, ProviderSelection, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    NeverRun,
    Running,
    Ended,
    /// The supervisor exited without writing a report.
    Crashed,
}

/// A job that has no `job_ended` entry.
#[derive(Clone, Debug, Serialize)]
pub struct LiveJob {
    pub job: JobId,
    pub item: ItemId,
    pub title: String,
    pub step: Step,
    pub attempt: u32,
    #[serde(flatten)]
    pub selection: ProviderSelection,
    pub started_at: Timestamp,
    /// Its keeper is running, even if the supervisor is not.
    pub is_alive: bool,
    pub tokens: Option<u64>,
    pub activity: Option<String>,
}

impl LiveJob {
    pub(super) fn format_summary(&self, now: Timestamp, state: RunState) -> String {
        let activity = match self.is_alive || state == RunState::Running {
            true => self.activity.as_deref().unwrap_or(&self.title),
            false => "exited; the next wave collects its work",
        };
        let (step, age) = (self.step.as_str(), format_duration(now.duration_since(self.started_at)));
        let (tokens, account_key) = (format_tokens(self.tokens), self.selection.format_account_key());
        format!("{step:<6} {} {age:>6} {tokens:>6}  {account_key}  {activity}", self.attempt)
    }
}
