//! The data of `gbfleet report`, and its terminal format.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    format::{format_seconds, format_usage},
    item_history::ItemHistory,
    live_job::RunState,
    status::WaveStatus,
    styled_line::StyledLine,
    timeline::Timeline,
};
use crate::{
    model::{ItemSnapshot, JournalRow, SecretFingerprints, StatusCategory},
    util::text::format_truncated_list,
};

#[derive(Clone, Debug, Serialize)]
pub struct WaveReportView {
    pub(super) status: WaveStatus,
    /// Covers every run that worked on `items`.
    pub(super) timeline: Timeline,
    /// The last run's items in backlog order, followed by any others that those runs worked on.
    pub(super) items: Vec<ItemHistory>,
}

impl WaveReportView {
    pub fn new(
        status: WaveStatus,
        snapshots: Vec<ItemSnapshot>,
        records: &[JournalRow],
        fingerprints: &SecretFingerprints,
    ) -> Self {
        let mut by_item: BTreeMap<&str, Vec<&JournalRow>> = BTreeMap::new();
        for record in records {
            record.item.iter().for_each(|id| by_item.entry(id).or_default().push(record));
        }
        let build_history = |snapshot: ItemSnapshot| {
            let item_records = by_item.remove(&*snapshot.id.to_lowercase()).unwrap_or_default();
            ItemHistory::from_records(Some(snapshot), &item_records, fingerprints)
        };
        let mut items: Vec<ItemHistory> = snapshots.into_iter().filter_map(build_history).collect();
        items.extend(
            by_item.values().filter_map(|item_records| ItemHistory::from_records(None, item_records, fingerprints)),
        );
        let timeline = Timeline::from_records(records, (status.state == RunState::Running).then_some(status.at));
        Self { status, timeline, items }
    }

    pub(super) fn filter_by_category(
        &self,
        category: StatusCategory,
    ) -> impl Iterator<Item = (&ItemHistory, &ItemSnapshot)> {
        let pairs = self.items.iter().filter_map(|history| Some((history, history.snapshot.as_ref()?)));
        pairs.filter(move |(_, snapshot)| snapshot.category == category)
    }

    /// Each cause of idle time with its duration in seconds, longest first.
    pub(super) fn list_idle_causes(&self) -> Vec<(String, f64)> {
        let describe_cause = |cause: &str| match cause {
            "drained" => "no item was left to start".into(),
            "after" => "items waited for their prerequisites".into(),
            "list-order" => "items waited for those above them in the list".into(),
            "touches" => "items' paths overlapped".into(),
            "workers" => "starting, checking the base and landing".into(),
            "budget" => "the budget allowed no further job".into(),
            "limit" | "overload" => format!("providers were unavailable ({cause})"),
            "merge" => "items waited for a merge".into(),
            "paused" => "the wave was paused".into(),
            "ended" => "the wave was closing".into(),
            rule => format!("the rule `{rule}` held the next item"),
        };
        let significant = self.timeline.idle.iter().filter(|(_, seconds)| **seconds >= 0.05);
        let mut causes: Vec<(String, f64)> =
            significant.map(|(cause, seconds)| (describe_cause(cause), *seconds)).collect();
        causes.sort_by(|a, b| b.1.total_cmp(&a.1));
        causes
    }

    pub fn render_lines(&self, max_rows: usize) -> Vec<StyledLine> {
        let (mut lines, timeline) = (self.status.render_lines(max_rows), &self.timeline);
        if !timeline.spans.is_empty() {
            let (time, path) =
                (format_seconds(timeline.seconds), format_truncated_list(&timeline.list_critical_path()));
            lines.extend([StyledLine::blank(), StyledLine::heading(format!("Time: {time}"))]);
            lines.push(StyledLine::plain(format!("  critical path: {path}")));
            for (cause, seconds) in self.list_idle_causes() {
                lines.push(StyledLine::plain(format!("  idle {}: {cause}", format_seconds(seconds))));
            }
            let total = format_usage(&timeline.spend);
            lines.extend([StyledLine::blank(), StyledLine::heading(format!("Total spend: {total}"))]);
            for (provider, usage) in &timeline.by_provider {
                lines.push(StyledLine::plain(format!("  {provider}: {}", format_usage(usage))));
            }
        }
        lines
    }
}
