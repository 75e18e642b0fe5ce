//! A timeline of jobs and checks, built from the journal. Its clock excludes the time between runs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::model::{HoldKind, ItemId, JobId, JobOutcome, JournalEntry, JournalRow, UsageTotals, to_wire_name};

#[derive(Clone, Debug, Serialize)]
pub(super) struct TimelineSpan {
    /// `None` for the base check.
    pub(super) item: Option<ItemId>,
    /// A job's step, or `verify`.
    pub(super) step: &'static str,
    pub(super) lane: usize,
    /// Seconds on the timeline's clock.
    pub(super) start: f64,
    pub(super) end: f64,
    pub(super) has_failed: bool,
    /// The last span to end depended on this one, directly or transitively.
    pub(super) is_critical: bool,
    #[serde(skip)]
    waited_for: Option<usize>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Timeline {
    pub(super) seconds: f64,
    pub(super) lanes: usize,
    /// Each run's offset on the clock, and its start time.
    pub(super) runs: Vec<(f64, Timestamp)>,
    pub(super) spans: Vec<TimelineSpan>,
    /// Idle worker-seconds, by the kind of hold on the next item. `drained` means that no item was waiting.
    pub(super) idle: BTreeMap<String, f64>,
    /// The cumulative token count at each job's end.
    pub(super) spend_over_time: Vec<(f64, u64)>,
    pub(super) spend: UsageTotals,
    pub(super) by_provider: BTreeMap<String, UsageTotals>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum TimelineTask {
    Job(JobId),
    Check(Option<ItemId>),
}

#[derive(Default)]
struct TimelineBuilder {
    timeline: Timeline,
    open_spans: BTreeMap<TimelineTask, usize>,
    providers: BTreeMap<JobId, String>,
    last_span_by_item: BTreeMap<ItemId, usize>,
    last_ended: Option<usize>,
    /// The last spans of the items that landed at the current clock time.
    just_landed: Vec<usize>,
    worker_count: usize,
    waiting_on: Option<HoldKind>,
}

impl Timeline {
    /// `now` is set if the last run is still running. A run that started no job is omitted.
    pub fn from_records(records: &[JournalRow], now: Option<Timestamp>) -> Self {
        let mut builder = TimelineBuilder::default();
        let has_jobs =
            |run: &&[JournalRow]| run.iter().any(|record| matches!(record.entry, JournalEntry::JobStarted { .. }));
        for run in records.chunk_by(|a, b| a.run == b.run).filter(has_jobs) {
            let (offset, started_at) = (builder.timeline.seconds, run[0].at);
            let to_clock_time = |at: Timestamp| offset + at.duration_since(started_at).as_secs_f64();
            builder.timeline.runs.push((offset, started_at));
            for record in run {
                builder.advance_clock(to_clock_time(record.at));
                builder.apply_entry(&record.entry);
            }
            let is_last = records.last().is_some_and(|last| last.run == run[0].run);
            now.filter(|_| is_last).into_iter().for_each(|now| builder.advance_clock(to_clock_time(now)));
            builder.open_spans.clone().keys().for_each(|task| builder.close_span(task, false));
            builder.waiting_on = None;
        }
        let mut next = builder.last_ended;
        while let Some(span) = next.and_then(|index| builder.timeline.spans.get_mut(index)) {
            (span.is_critical, next) = (true, span.waited_for);
        }
        builder.timeline
    }

    /// The items on the critical path, in order.
    pub fn list_critical_path(&self) -> Vec<&ItemId> {
        let mut items: Vec<&ItemId> =
            self.spans.iter().filter(|span| span.is_critical).flat_map(|span| &span.item).collect();
        items.dedup();
        items
    }
}

impl TimelineBuilder {
    fn advance_clock(&mut self, seconds: f64) {
        let elapsed = seconds - self.timeline.seconds;
        if elapsed <= 0.0 {
            return;
        }
        if let idle_count @ 1.. = self.worker_count.saturating_sub(self.open_spans.len()) {
            let cause = self.waiting_on.map_or("drained".into(), to_wire_name);
            *self.timeline.idle.entry(cause).or_default() += idle_count as f64 * elapsed;
        }
        self.timeline.seconds = seconds;
        self.just_landed.clear();
    }

    fn apply_entry(&mut self, entry: &JournalEntry) {
        let check_task = |item: &ItemId| TimelineTask::Check(Some(item.clone()));
        match entry {
            JournalEntry::WaveStarted { workers, .. } | JournalEntry::LimitsChanged { workers, .. } => {
                self.worker_count = *workers
            }
            JournalEntry::Waiting { rule } => self.waiting_on = *rule,
            JournalEntry::CheckingBase => self.open_span(TimelineTask::Check(None), None, "verify"),
            JournalEntry::Verifying { item } => self.open_span(check_task(item), Some(item), "verify"),
            JournalEntry::JobStarted { job, item, step, selection, .. } => {
                self.providers.insert(*job, selection.to_string());
                self.open_span(TimelineTask::Job(*job), Some(item), step.as_str());
            }
            JournalEntry::JobEnded { job, exit, .. } => {
                let has_failed = exit.as_ref().is_some_and(|exit| !matches!(exit.outcome, JobOutcome::Completed(_)));
                self.close_span(&TimelineTask::Job(*job), has_failed);
                let (Some(exit), Timeline { spend, by_provider, spend_over_time, seconds, .. }) =
                    (exit, &mut self.timeline)
                else {
                    return;
                };
                let (tokens, provider) = (exit.usage.map(|usage| usage.sum_tokens()), self.providers.remove(job));
                spend.add_job(tokens, exit.cost_usd);
                by_provider.entry(provider.unwrap_or_default()).or_default().add_job(tokens, exit.cost_usd);
                spend_over_time.extend(tokens.and(spend.tokens).map(|total| (*seconds, total)));
            }
            JournalEntry::Verified { item } | JournalEntry::Held { item, .. } => {
                self.close_span(&check_task(item), false)
            }
            JournalEntry::Requeued { item } => self.close_span(&check_task(item), true),
            JournalEntry::Failed { item, .. } | JournalEntry::Parked { item, .. } => {
                self.close_span(&check_task(item), true);
                if let Some(&last) = self.last_span_by_item.get(item) {
                    self.timeline.spans[last].has_failed = true;
                }
            }
            JournalEntry::Landed { item, .. } => self.just_landed.extend(self.last_span_by_item.get(item)),
            _ => {}
        }
    }

    fn open_span(&mut self, task: TimelineTask, item: Option<&ItemId>, step: &'static str) {
        // No journal entry ends the base check or a candidate's failed check, so the next span does.
        [&TimelineTask::Check(None), &task].into_iter().for_each(|task| self.close_span(task, false));
        if let (TimelineTask::Job(_), Some(item)) = (&task, item) {
            self.close_span(&TimelineTask::Check(Some(item.clone())), false);
        }
        let Timeline { spans, seconds, lanes, .. } = &mut self.timeline;
        let previous = item.and_then(|item| self.last_span_by_item.get(item)).copied();
        let previous = previous.filter(|previous| self.open_spans.values().all(|open| open != previous));
        let waited_for = previous.or(self.just_landed.last().copied()).or(self.last_ended);
        let is_free = |lane: &usize| self.open_spans.values().all(|&open| spans[open].lane != *lane);
        let lane = waited_for.map(|before| spans[before].lane).into_iter().chain(0..).find(is_free).unwrap_or(0);
        *lanes = (*lanes).max(lane + 1);
        self.open_spans.insert(task, spans.len());
        self.last_span_by_item.extend(item.map(|item| (item.clone(), spans.len())));
        let (item, start, end) = (item.cloned(), *seconds, *seconds);
        spans.push(TimelineSpan { item, step, lane, start, end, has_failed: false, is_critical: false, waited_for });
    }

    fn close_span(&mut self, task: &TimelineTask, has_failed: bool) {
        if let Some(index) = self.open_spans.remove(task) {
            let span = &mut self.timeline.spans[index];
            (span.end, span.has_failed, self.last_ended) = (self.timeline.seconds, has_failed, Some(index));
        }
    }
}
