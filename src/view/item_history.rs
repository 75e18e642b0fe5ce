//! One item's history for `gbfleet show`: its jobs, checks, verdicts and messages, and its current state.

use jiff::Timestamp;
use serde::Serialize;

use super::{
    format::{format_local_time, format_usage},
    live_job::{LiveJob, RunState},
    log,
    progress_state::ProgressState,
    styled_line::{LineStyle, StyledLine},
};
use crate::{
    model::{
        ItemId, ItemSnapshot, JobExit, JobOutcome, JournalEntry, JournalRow, SecretFingerprints, UsageTotals,
        to_wire_name,
    },
    util::text::{pluralize, truncate_middle},
};

const MAX_BODY_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, Serialize)]
pub struct HistoryEntry {
    pub(super) at: Timestamp,
    /// The journal entry's `event` name.
    event: String,
    pub(super) text: String,
    /// An agent's message, a judge's reasons or a check's output.
    pub body: Option<String>,
    tokens: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ItemHistory {
    pub id: ItemId,
    pub title: String,
    /// `None` if the item was not in the wave's last run, for example because the backlog marks it done.
    #[serde(rename = "position")]
    pub snapshot: Option<ItemSnapshot>,
    pub(super) spend: UsageTotals,
    #[serde(rename = "posts")]
    pub(super) entries: Vec<HistoryEntry>,
}

/// An item's history, with its running jobs.
#[derive(Clone, Debug, Serialize)]
pub struct ItemView {
    pub schema: u32,
    pub wave: String,
    pub state: RunState,
    pub at: Timestamp,
    #[serde(flatten)]
    pub history: ItemHistory,
    pub jobs: Vec<LiveJob>,
}

/// One entry for each of `records` that has a log line, with secrets masked.
pub fn build_history_entries<'a>(
    records: impl IntoIterator<Item = &'a JournalRow>,
    fingerprints: &SecretFingerprints,
) -> Vec<HistoryEntry> {
    let mut state = ProgressState::default();
    let build_entry = |JournalRow { at, entry, .. }: &JournalRow| {
        let line = log::format_entry(entry, &state);
        state.apply_entry(entry);
        let text = fingerprints.mask_text(line?.lines().next()?);
        let body = get_entry_body(entry).map(|body| fingerprints.mask_text(&truncate_middle(body, MAX_BODY_BYTES)));
        let tokens = match entry {
            JournalEntry::JobEnded { exit: Some(JobExit { usage: Some(usage), .. }), .. } => Some(usage.sum_tokens()),
            _ => None,
        };
        let event = serde_json::to_value(entry).ok()?["event"].as_str()?.to_owned();
        Some(HistoryEntry { at: *at, event, body: body.filter(|body| !text.contains(body)), text, tokens })
    };
    records.into_iter().filter_map(build_entry).collect()
}

fn get_entry_body(entry: &JournalEntry) -> Option<&str> {
    match entry {
        JournalEntry::JobEnded { exit: Some(exit), .. } => get_outcome_message(&exit.outcome),
        JournalEntry::Failed { failure, .. } => Some(&failure.evidence),
        JournalEntry::BaselineChecked { baseline, .. } => Some(&baseline.failure.as_ref()?.evidence),
        JournalEntry::Approved { reason: text, .. }
        | JournalEntry::Advised { advice: text, .. }
        | JournalEntry::Parked { reason: text, .. }
        | JournalEntry::Held { reason: text, .. }
        | JournalEntry::ControlApplied { description: text, .. }
        | JournalEntry::Notice { text, .. } => Some(text),
        _ => None,
    }
}

pub(super) fn get_outcome_message(outcome: &JobOutcome) -> Option<&str> {
    match outcome {
        JobOutcome::Completed(text) | JobOutcome::Crashed(text) => Some(text),
        JobOutcome::Refused(error) => Some(&error.message),
        _ => None,
    }
}

impl ItemHistory {
    /// `records` are the journal rows with the item's id. Returns `None` if there is no snapshot and no job.
    pub fn from_records(
        snapshot: Option<ItemSnapshot>,
        records: &[&JournalRow],
        fingerprints: &SecretFingerprints,
    ) -> Option<Self> {
        let get_identity = |record: &JournalRow| match &record.entry {
            JournalEntry::JobStarted { item, title, adopted: false, .. } => {
                Some((item.clone(), fingerprints.mask_text(title)))
            }
            _ => None,
        };
        let identity = snapshot.as_ref().map(|snapshot| (snapshot.id.clone(), snapshot.title.clone()));
        let (id, title) = identity.or_else(|| records.iter().rev().find_map(|record| get_identity(record)))?;
        // Ids restart in each new plan, so records of an item with another title are dropped.
        let item_records = match records
            .iter()
            .rposition(|record| get_identity(record).is_some_and(|(_, other_title)| other_title != title))
        {
            Some(last) => {
                let later = &records[last + 1..];
                &later[later.iter().position(|record| get_identity(record).is_some()).unwrap_or(later.len())..]
            }
            None => records,
        };
        let mut spend = UsageTotals::default();
        for record in item_records {
            if let JournalEntry::JobEnded { exit: Some(exit), .. } = &record.entry {
                spend.add_job(exit.usage.map(|usage| usage.sum_tokens()), exit.cost_usd);
            }
        }
        let mut entries = build_history_entries(item_records.iter().copied(), fingerprints);
        for entry in &mut entries {
            let text = entry.text.strip_prefix(&format!("{id}: ")).unwrap_or(&entry.text);
            entry.text = text.strip_suffix(&format!(": {title}")).unwrap_or(text).to_owned();
        }
        Some(Self { id, title, snapshot, spend, entries })
    }

    /// Short phrases for the item's state, commit, branch, attempts, verify result and verdict.
    pub(super) fn list_facts(&self) -> Vec<String> {
        let Some(item) = &self.snapshot else { return vec!["not in the last run".into()] };
        let facts = [
            Some(item.stage.clone().unwrap_or_else(|| to_wire_name(item.state))),
            item.commit.as_ref().map(|commit| format!("commit {}", commit.as_short())),
            item.branch.as_ref().map(|branch| format!("work on {branch}")),
            (item.attempts > 0).then(|| pluralize(item.attempts as usize, "attempt")),
            item.verify.map(|verify| format!("verify: {}", to_wire_name(verify))),
            item.verdict.map(|verdict| format!("review: {}", to_wire_name(verdict))),
        ];
        facts.into_iter().flatten().collect()
    }
}

impl ItemView {
    pub fn render_lines(&self) -> Vec<StyledLine> {
        let ItemHistory { id, title, snapshot, entries, .. } = &self.history;
        let mut lines = vec![
            StyledLine::heading(format!("{id}  {title}")),
            StyledLine::plain(self.history.list_facts().join(", ")),
            StyledLine::plain(format!("Spend: {}", format_usage(&self.history.spend))),
        ];
        for (index, entry) in entries.iter().enumerate() {
            if index == 0 || format_local_time(entries[index - 1].at, "%F") != format_local_time(entry.at, "%F") {
                lines.extend([StyledLine::blank(), StyledLine::faint(format_local_time(entry.at, "%A %-d %B %Y"))]);
            }
            let style = match &*entry.event {
                "failed" | "parked" | "set_aside" => LineStyle::Alert,
                "landed" | "approved" | "verified" => LineStyle::Good,
                _ => LineStyle::Plain,
            };
            lines.push(StyledLine::new(style, format!("{} {}", format_local_time(entry.at, "%H:%M:%S"), entry.text)));
            let body = entry.body.as_deref().unwrap_or_default();
            lines.extend(StyledLine::split_block(LineStyle::Faint, "         | ", body));
        }
        let waiting = snapshot.as_ref().filter(|item| item.stage.is_none() && self.jobs.is_empty());
        if let Some(hold) = waiting.and_then(|item| item.hold.as_ref()) {
            let reason = hold.reason.lines().next().unwrap_or_default();
            lines.push(StyledLine::blank());
            lines.push(StyledLine::alert(format!("Not running [{}]: {reason}", to_wire_name(hold.kind))));
            lines.push(StyledLine::plain(format!("Resolution: {}", hold.resolution)));
        }
        let summaries = self.jobs.iter().map(|job| job.format_summary(self.at, self.state));
        lines.extend(summaries.map(|summary| StyledLine::heading(format!("Now: {summary}"))));
        if self.state == RunState::Crashed && snapshot.as_ref().is_some_and(|item| item.hold.is_some()) {
            lines.push(StyledLine::alert("The wave crashed without a report, so nothing starts until the next wave."));
        }
        lines
    }
}
