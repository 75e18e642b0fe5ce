//! The progress of a wave, accumulated from its journal entries.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{ItemId, JobId, JournalEntry, Step, TokenCount};

/// A value, its maximum and a label.
pub(super) type Gauge = (u64, u64, String);

/// One worker's current task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WorkerRow {
    pub(super) stage: String,
    pub(super) activity: String,
    pub(super) tokens: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct ProgressState {
    open_count: usize,
    /// Landed, or proposed for merging.
    finished: BTreeSet<ItemId>,
    parked_count: usize,
    budget: Option<u64>,
    is_over: bool,
    /// The base check has the empty id.
    rows: BTreeMap<ItemId, WorkerRow>,
    jobs: BTreeMap<JobId, (ItemId, Step)>,
    ended_tokens: u64,
}

impl ProgressState {
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn rows(&self) -> &BTreeMap<ItemId, WorkerRow> {
        &self.rows
    }

    pub fn find_job_step(&self, job: JobId) -> Option<Step> {
        self.jobs.get(&job).map(|(_, step)| *step)
    }

    pub fn measure_items(&self) -> Gauge {
        let (done_count, total) = (self.finished.len() as u64, self.open_count as u64);
        let parked = if self.parked_count > 0 { format!(", {} parked", self.parked_count) } else { String::new() };
        (done_count, total, format!("{done_count} of {total} done{parked}"))
    }

    pub fn measure_budget(&self) -> Gauge {
        let spent = self.rows.values().filter_map(|row| row.tokens).fold(self.ended_tokens, u64::saturating_add);
        match self.budget {
            Some(budget) => (spent, budget, format!("{} of {} tokens", TokenCount(spent), TokenCount(budget))),
            None if spent == 0 => (0, 1, "none; no tokens reported".into()),
            None => (0, 1, format!("none; {} tokens so far", TokenCount(spent))),
        }
    }

    pub fn apply_entry(&mut self, entry: &JournalEntry) {
        if matches!(entry, JournalEntry::JobStarted { .. } | JournalEntry::Verifying { .. }) {
            self.rows.remove(&ItemId::from(""));
        }
        match entry {
            JournalEntry::WaveStarted { open, budget, .. } => (self.open_count, self.budget) = (*open, *budget),
            JournalEntry::LimitsChanged { budget, .. } => self.budget = *budget,
            JournalEntry::CheckingBase => self.set_row(&"".into(), "verify".into(), "checking the base"),
            JournalEntry::JobStarted { job, item, title, step, attempt, .. } => {
                self.jobs.insert(*job, (item.clone(), *step));
                self.set_row(item, format!("{} {attempt}", step.as_str()), title);
            }
            JournalEntry::JobProgress { job, usage, activity } => {
                if let Some(row) = self.jobs.get(job).and_then(|(item, _)| self.rows.get_mut(item)) {
                    row.tokens = usage.map(|usage| usage.sum_tokens());
                    row.activity = activity.clone().unwrap_or_else(|| row.activity.clone());
                }
            }
            JournalEntry::JobEnded { job, item, exit, .. } => {
                self.jobs.remove(job);
                self.rows.remove(item);
                let tokens = exit.as_ref().and_then(|exit| exit.usage).map_or(0, |usage| usage.sum_tokens());
                self.ended_tokens = self.ended_tokens.saturating_add(tokens);
            }
            JournalEntry::Verifying { item } => self.set_row(item, "verify".into(), "running the checks"),
            JournalEntry::Requeued { item }
            | JournalEntry::Verified { item }
            | JournalEntry::Failed { item, .. }
            | JournalEntry::Held { item, .. } => _ = self.rows.remove(item),
            JournalEntry::Parked { .. } => self.parked_count += 1,
            JournalEntry::Landed { item, .. } | JournalEntry::AwaitingMerge { item, .. } => {
                _ = self.finished.insert(item.clone())
            }
            JournalEntry::WaveEnded { .. } => self.is_over = true,
            _ => {}
        }
    }

    fn set_row(&mut self, item: &ItemId, stage: String, activity: &str) {
        self.rows.insert(item.clone(), WorkerRow { stage, activity: activity.to_owned(), tokens: None });
    }
}
