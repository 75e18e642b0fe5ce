//! One run of an agent: its step, progress and outcome.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::TokenUsage;

/// A job's number, unique in a repository across waves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct JobId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Plan,
    Build,
    Review,
    /// A build that resolves a merge conflict, or a check failure, with newly landed work.
    Repair,
    /// A captain or mediator job.
    #[serde(rename = "rule")]
    Advise,
}

impl Step {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Build => "build",
            Self::Review => "review",
            Self::Repair => "repair",
            Self::Advise => "rule",
        }
    }

    /// Whether the job's edits are saved as the item's work.
    pub fn is_editing(self) -> bool {
        matches!(self, Self::Build | Self::Repair)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProviderErrorKind {
    /// A subscription's quota is exhausted until its reset time.
    Limit,
    Billing,
    Auth,
    /// An overload, or a 429 with no reset time. A retry may succeed.
    Transient,
    /// The conversation exceeded the model's context window.
    Context,
}

/// An API error, parsed from the error records of a vendor's CLI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderError {
    #[serde(rename = "class")]
    pub kind: ProviderErrorKind,
    pub message: String,
    pub resets_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobOutcome {
    /// The agent exited normally, with this final message. Its work is not yet verified.
    #[serde(rename = "answered")]
    Completed(String),
    Refused(ProviderError),
    Crashed(String),
    /// The job reached its wall-clock limit.
    TimedOut,
    /// The keeper stopped the job at its token limit.
    #[serde(rename = "over-ceiling")]
    TokenLimitExceeded,
    /// A supervisor stopped the job, or its keeper was killed.
    Stopped,
    /// The user stopped the job.
    #[serde(rename = "dismissed")]
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReviewDecision {
    Approve(String),
    Revise(String),
}

/// A job's result on a Graphban server. It takes precedence over the [`JobOutcome`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServerOutcome {
    /// The server recorded this decision.
    #[serde(rename = "ruled")]
    VerdictAccepted(ReviewDecision),
    /// The server rejected the decision, for this reason.
    #[serde(rename = "unruled")]
    VerdictRejected(String),
    /// The agent marked its item as blocked on the user.
    Blocked(String),
    /// The agent released its item.
    GaveUp,
    /// Another client holds the item, or the job's seat was revoked.
    LeaseLost(String),
}

/// A vendor's warning that a quota is nearly exhausted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageWarning {
    pub message: String,
    pub resets_at: Option<Timestamp>,
}

/// The state of a running job, parsed from its agent's output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    /// `None` is "not reported", which is not zero.
    pub usage: Option<TokenUsage>,
    pub cost_usd: Option<f64>,
    pub turns: Option<u64>,
    pub activity: Option<String>,
    #[serde(default)]
    pub warning: Option<UsageWarning>,
    /// Set once the CLI has reported an outcome, which can be before it exits.
    pub outcome: Option<JobOutcome>,
}

/// Parses one vendor's output. The keeper depends only on this trait, not on `vendor`.
pub trait OutputParser: Send {
    /// Parses one line of the agent's stdout.
    fn parse_line(&mut self, line: &str, now: Timestamp);

    /// Parses one line of its stderr. The order of lines between the two streams is undefined.
    fn parse_error_line(&mut self, _line: &str, _now: Timestamp) {}

    /// Called periodically while the agent runs, for a CLI that reports a provider error only by silence.
    fn advance_clock(&mut self, _now: Timestamp) {}

    /// Whether the CLI can still recover from the outcome that it reported. If so, the keeper does not stop it.
    fn may_recover(&self) -> bool {
        false
    }

    /// Reads the CLI's transcript files. Returns false if this CLI has none.
    fn poll_transcript(&mut self) -> bool {
        false
    }

    fn get_progress(&self) -> JobProgress;

    /// The final message of an agent that exited 0, for a CLI that reports no outcome.
    fn get_final_message(&self) -> Option<String> {
        None
    }
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobExit {
    pub outcome: JobOutcome,
    pub usage: Option<TokenUsage>,
    pub cost_usd: Option<f64>,
    #[serde(default)]
    pub turns: Option<u64>,
    /// The exit code, or the negated number of the terminating signal.
    #[serde(default)]
    pub status: Option<i32>,
    /// Commands that the agent ran and a stub denied.
    #[serde(default)]
    pub refused_commands: Vec<String>,
    #[serde(default)]
    pub warning: Option<UsageWarning>,
}

impl From<JobOutcome> for JobExit {
    fn from(outcome: JobOutcome) -> Self {
        Self {
            outcome,
            usage: None,
            cost_usd: None,
            turns: None,
            status: None,
            refused_commands: Vec::new(),
            warning: None,
        }
    }
}
