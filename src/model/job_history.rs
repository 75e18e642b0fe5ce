//! Past jobs and their usage, as the ledger returns them.

use jiff::Timestamp;
use serde::Serialize;

use super::{ItemId, JobId, JobLaunch, ProviderSelection, Step};

/// The summary of one job's journal entries.
#[derive(Clone, Debug)]
pub struct PastJob {
    pub job: JobId,
    /// The run that started the job. `run` is the last run that supervised it.
    pub first_run: u64,
    pub run: u64,
    pub wave: String,
    pub item: ItemId,
    pub title: String,
    pub step: Step,
    pub attempt: u32,
    pub selection: ProviderSelection,
    pub launch: Option<JobLaunch>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// The job has ended, and an agent process ran.
    pub is_charged: bool,
    pub reported_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    /// For a build: whether its work was accepted, and the time of that result.
    pub judged: Option<(bool, Timestamp)>,
}

/// The summed usage of a set of jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct UsageTotals {
    /// `None` if no job reported any.
    pub tokens: Option<u64>,
    /// `None` if no vendor reported a cost.
    pub cost_usd: Option<f64>,
    pub jobs: usize,
    /// Jobs whose tokens are not in `tokens`.
    pub unreported: usize,
}

impl UsageTotals {
    pub fn add_job(&mut self, tokens: Option<u64>, cost_usd: Option<f64>) {
        self.tokens = self.tokens.into_iter().chain(tokens).reduce(u64::saturating_add);
        self.cost_usd = self.cost_usd.into_iter().chain(cost_usd).reduce(|sum, cost| sum + cost);
        self.jobs += 1;
        self.unreported += usize::from(tokens.is_none());
    }
}
