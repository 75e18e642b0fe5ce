//! gbagent's output: a trace on stderr, and one JSON record per line on stdout.
//!
//! Model output appears only as a string inside a record, so it cannot forge a record.

use std::{cell::RefCell, io::Write};

use serde_json::{Value, json};

use super::error_classification::ModelError;
use crate::{
    model::{JobOutcome, JobProgress, ProviderError, ProviderErrorKind, Secrets, TokenUsage},
    util::text::{sanitize_text, truncate_to_line},
};

#[derive(Debug)]
pub(super) enum AgentExitReason {
    /// With the model's final message, which is unverified.
    Finished(String),
    Stuck(String),
    ProviderFailed(ProviderError),
    Misconfigured(String),
    /// The item could not be released, and is still claimed.
    HandoffFailed(String),
    /// Another agent holds the item, or the seat was revoked.
    LeaseLost(String),
    /// With the signal's number.
    Interrupted(u8),
}

impl From<ModelError> for AgentExitReason {
    fn from(error: ModelError) -> Self {
        match error {
            ModelError::Provider(error) => Self::ProviderFailed(error),
            ModelError::MalformedToolCall(message) => Self::Stuck(message),
            ModelError::InvalidRequest(message) => Self::Misconfigured(message),
        }
    }
}

impl AgentExitReason {
    pub fn get_message(&self) -> &str {
        match self {
            Self::Finished(message) | Self::Stuck(message) | Self::Misconfigured(message) => message,
            Self::HandoffFailed(message) | Self::LeaseLost(message) => message,
            Self::Interrupted(_) => "interrupted by a signal",
            Self::ProviderFailed(error) => &error.message,
        }
    }

    /// The exit code, and the status if there is a result record.
    fn get_exit_status(&self) -> (u8, Option<&'static str>) {
        match self {
            Self::Finished(_) => (0, Some("finished")),
            Self::Stuck(_) | Self::ProviderFailed(ProviderError { kind: ProviderErrorKind::Context, .. }) => {
                (75, Some("stuck"))
            }
            Self::ProviderFailed(_) => (69, None),
            Self::Misconfigured(_) => (78, None),
            Self::HandoffFailed(_) => (70, Some("handoff_failed")),
            Self::LeaseLost(_) => (0, None),
            Self::Interrupted(signal) => (128 + signal, None),
        }
    }
}

pub(super) struct AgentOutput {
    secrets: Secrets,
    counters: RefCell<TurnCounters>,
}

#[derive(Default)]
struct TurnCounters {
    turn_count: u64,
    compaction_count: u64,
    usage: Option<TokenUsage>,
    cost_usd: Option<f64>,
    /// A reply had no token counts, so `usage` is incomplete.
    has_missing_usage: bool,
}

impl TurnCounters {
    fn to_progress(&self) -> JobProgress {
        let usage = self.usage.filter(|_| !self.has_missing_usage);
        JobProgress { usage, cost_usd: self.cost_usd, turns: Some(self.turn_count), ..JobProgress::default() }
    }
}

impl AgentOutput {
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, counters: RefCell::default() }
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    pub fn count_reply(&self, usage: Option<TokenUsage>, cost_usd: Option<f64>) {
        let mut counters = self.counters.borrow_mut();
        counters.turn_count += 1;
        counters.has_missing_usage |= usage.is_none();
        counters.usage = counters.usage.into_iter().chain(usage).reduce(|sum, added| sum + added);
        counters.cost_usd = counters.cost_usd.into_iter().chain(cost_usd).reduce(|sum, added| sum + added);
    }

    /// Sums only the replies that had token counts.
    pub fn get_total_tokens(&self) -> u64 {
        self.counters.borrow().usage.map_or(0, TokenUsage::sum_tokens)
    }

    pub fn count_compaction(&self) {
        self.counters.borrow_mut().compaction_count += 1;
        self.report_progress("compacted the context");
    }

    /// Reports `activity` and the usage so far.
    pub fn report_progress(&self, activity: &str) {
        let activity = truncate_to_line(&self.secrets.mask_text(activity), 120);
        self.write_trace(&activity);
        self.write_record(
            json!({"reading": JobProgress { activity: Some(activity), ..self.counters.borrow().to_progress() }}),
        );
    }

    /// Prints the final records, and returns the exit code.
    pub fn report_exit(&self, reason: AgentExitReason) -> u8 {
        let (exit_code, status) = reason.get_exit_status();
        self.write_trace(reason.get_message());
        let outcome = match reason {
            AgentExitReason::Finished(message) => JobOutcome::Completed(message),
            AgentExitReason::ProviderFailed(error) => JobOutcome::Refused(error),
            other => JobOutcome::Crashed(other.get_message().to_owned()),
        };
        let counters = self.counters.borrow();
        let progress = JobProgress { outcome: Some(outcome), ..counters.to_progress() };
        self.write_record(json!({"reading": progress}));
        if let Some(status) = status {
            let (tokens_in, tokens_out) = progress.usage.map(|usage| (usage.tokens_in, usage.tokens_out)).unzip();
            self.write_record(json!({"gbagent": {
                "status": status, "exit": exit_code, "turns": counters.turn_count, "compactions": counters.compaction_count,
                "tokens_in": tokens_in, "tokens_out": tokens_out,
            }}));
        }
        exit_code
    }

    pub fn write_trace(&self, text: &str) {
        let _ = writeln!(std::io::stderr(), "gbagent: {}", sanitize_text(&self.secrets.mask_text(text)));
    }

    /// Prints a human-readable line, for commands that print no records.
    pub fn print_line(&self, text: &str) {
        let _ = writeln!(std::io::stdout(), "{}", truncate_to_line(text, 500));
    }

    fn write_record(&self, mut record: Value) {
        self.secrets.mask_json(&mut record);
        let _ = writeln!(std::io::stdout(), "{record}");
    }
}
