//! `gbfleet status`: the items by category, the running jobs and the spend.

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{
    format::{format_checks, format_duration, format_local_time, format_tokens, format_usage},
    item_history::HistoryEntry,
    live_job::{LiveJob, RunState},
    styled_line::{LineStyle, StyledLine},
};
use crate::{
    model::{ItemId, ItemSnapshot, MemberSummary, StatusCategory, TokenCount, UsageTotals, WaveSummary, to_wire_name},
    util::text::truncate_to_line,
};

const BAR_WIDTH: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct WaveStatus {
    pub schema: u32,
    pub wave: String,
    pub state: RunState,
    /// When this status was read.
    pub at: Timestamp,
    pub started_at: Option<Timestamp>,
    /// When the wave last stored a changed snapshot.
    pub updated_at: Option<Timestamp>,
    #[serde(flatten)]
    pub summary: WaveSummary,
    /// The supervisors of a shared wave's newest round.
    pub machines: Vec<MemberSummary>,
    pub jobs: Vec<LiveJob>,
    /// The last run's usage, including what its running jobs have reported.
    pub spend: UsageTotals,
    /// The tokens counted against the budget, including an estimate for each job that reported none.
    pub charged: u64,
    pub estimated_finish: Option<Timestamp>,
    pub recent: Vec<HistoryEntry>,
    pub other_waves: Vec<String>,
}

impl WaveStatus {
    pub fn count_items(&self, category: StatusCategory) -> usize {
        self.summary.counts.get(&category).copied().unwrap_or(0)
    }

    /// Assumes that each round takes `item_duration`, and that the running jobs have completed part of one.
    pub fn estimate_finish(&self, item_duration: SignedDuration) -> Option<Timestamp> {
        let is_progressing =
            self.state == RunState::Running && self.summary.reason.is_none() && !self.summary.is_paused;
        let rounds = i32::try_from(self.summary.rounds_left).ok().filter(|&rounds| rounds > 0 && is_progressing)?;
        let elapsed = self.jobs.iter().map(|job| self.at.duration_since(job.started_at)).min().unwrap_or_default();
        self.at.checked_add(item_duration.checked_mul(rounds)? - elapsed.min(item_duration)).ok()
    }

    /// The wave's name and state in one line.
    pub fn format_headline(&self) -> String {
        let format_time =
            |at: Option<Timestamp>| at.map(|at| format_local_time(at, "%a %-d %b %H:%M")).unwrap_or_default();
        let reason = self.summary.reason.map(to_wire_name);
        let state = match (self.state, reason) {
            (RunState::NeverRun, _) => "has not run here".to_owned(),
            (RunState::Crashed, _) => format!("crashed without a report, after {}", format_time(self.updated_at)),
            (RunState::Ended, reason) => {
                format!("ended {} ({})", format_time(self.updated_at), reason.unwrap_or_default())
            }
            (RunState::Running, Some(reason)) => format!("is closing ({reason})"),
            (RunState::Running, None) if self.summary.is_paused => "is paused; run `gbfleet resume` to continue".into(),
            (RunState::Running, None) => {
                let age = format_duration(self.at.duration_since(self.started_at.unwrap_or(self.at)));
                let format_eta = |at: Timestamp| {
                    format!("{}, in {}", format_local_time(at, "%H:%M"), format_duration(at.duration_since(self.at)))
                };
                let finish = self.estimated_finish.map(|at| format!("; may finish at {}", format_eta(at)));
                format!("has run for {age}{}", finish.unwrap_or_default())
            }
        };
        format!("{} {state}", self.wave)
    }

    /// The action that the state requires, or the reason that the wave ended.
    pub(super) fn format_detail(&self) -> Option<String> {
        match self.state {
            RunState::NeverRun => Some("`gbfleet until --dry-run` shows what a wave would do".into()),
            RunState::Crashed => Some("Run the same command again: it adopts the jobs and saves their work".into()),
            _ => self.summary.detail.as_ref().map(|detail| truncate_to_line(detail, 400)),
        }
    }

    pub(super) fn format_progress(&self) -> String {
        format!("{} done{}", self.format_done_count(), self.format_destination())
    }

    pub(super) fn format_done_count(&self) -> String {
        format!("{} of {}", self.count_items(StatusCategory::Done), self.summary.counts.values().sum::<usize>())
    }

    pub(super) fn format_destination(&self) -> String {
        match (&self.summary.merged_into, &self.summary.landed_on) {
            (Some(base), _) => format!(", merged into {base}"),
            (None, Some(branch)) => format!(", on {branch} (from {})", self.summary.base),
            (None, None) => String::new(),
        }
    }

    /// Lists at most `max_rows` items per category.
    pub fn render_lines(&self, max_rows: usize) -> Vec<StyledLine> {
        let mut lines = self.render_heading();
        lines.extend(self.render_sections(max_rows));
        lines
    }

    pub(super) fn render_heading(&self) -> Vec<StyledLine> {
        let style = if self.state == RunState::Crashed { LineStyle::Alert } else { LineStyle::Heading };
        let mut lines = vec![StyledLine::new(style, self.format_headline())];
        lines.extend(self.format_detail().map(StyledLine::plain));
        if self.state != RunState::NeverRun {
            let total = self.summary.counts.values().sum::<usize>() as u64;
            let bar = format_bar(self.count_items(StatusCategory::Done) as u64, total);
            lines.push(StyledLine::plain(format!("Items  {bar} {}", self.format_progress())));
            let mut text = format_usage(&self.spend);
            if let Some(budget) = self.summary.budget {
                let is_exact = self.spend.unreported == 0 && self.spend.cost_usd.is_none();
                let suffix = if is_exact { " tokens".into() } else { format!(": {text}") };
                let bar = format_bar(self.charged, budget);
                text = format!("{bar} {} of {}{suffix}", TokenCount(self.charged), TokenCount(budget));
            }
            lines.push(StyledLine::plain(format!("Spend  {text}")));
        }
        lines
    }

    pub(super) fn render_sections(&self, max_rows: usize) -> Vec<StyledLine> {
        let WaveSummary { providers, pull_requests, .. } = &self.summary;
        let machines = self.machines.iter().map(|MemberSummary { name, state, tokens, .. }| {
            StyledLine::plain(format!("  {name}  {}, {} tokens", to_wire_name(state), TokenCount(*tokens)))
        });
        let providers = providers.iter().map(|(key, health)| format!("  {key} {}", health.describe_state(key)));
        let requests = pull_requests.iter().map(|request| format!("  {}  {}", request.url, format_checks(request)));
        let other_waves = self.other_waves.iter().map(|wave| StyledLine::faint(format!("  --wave {wave}")));
        let sections = [
            self.render_category(StatusCategory::NeedsUserAction, max_rows),
            ("Machines".into(), machines.collect()),
            ("Providers".into(), providers.map(StyledLine::alert).collect()),
            self.render_category(StatusCategory::Working, max_rows),
            self.render_category(StatusCategory::ToMerge, max_rows),
            ("Pull requests".into(), requests.take(max_rows).map(StyledLine::plain).collect()),
            self.render_category(StatusCategory::Queued, max_rows),
            self.render_category(StatusCategory::Held, max_rows),
            self.render_category(StatusCategory::Done, max_rows),
            ("Other waves".into(), other_waves.take(max_rows).collect()),
        ];
        let sections = sections.into_iter().filter(|(_, rows)| !rows.is_empty());
        sections
            .flat_map(|(title, rows)| [StyledLine::blank(), StyledLine::heading(title)].into_iter().chain(rows))
            .collect()
    }

    /// The title and rows of one category's section.
    fn render_category(&self, category: StatusCategory, max_rows: usize) -> (String, Vec<StyledLine>) {
        let width = self.summary.items.iter().map(|item| item.id.chars().count()).max().unwrap_or(0).min(16);
        // `jobs` is newer than `summary`, so an item with a job is shown as that job.
        let items = self.summary.items.iter().filter(|item| item.category == category);
        let (running, idle): (Vec<&ItemSnapshot>, Vec<_>) =
            items.partition(|item| self.jobs.iter().any(|job| job.item == item.id));
        let idle_count = self.count_items(category).saturating_sub(running.len());
        let render_job = |job: &LiveJob| {
            render_item_row(LineStyle::Plain, &job.item, width, job.format_summary(self.at, self.state))
        };
        let mut rows = Vec::from_iter(self.jobs.iter().filter(|_| category == StatusCategory::Working).map(render_job));
        let (total, hidden_count) = (idle_count + rows.len(), idle_count.saturating_sub(idle.len().min(max_rows)));
        rows.extend(idle.iter().take(max_rows).flat_map(|item| render_item_rows(item, width)));
        rows.extend((hidden_count > 0).then(|| StyledLine::faint(format!("  and {hidden_count} more"))));
        let is_over = self.state != RunState::Running;
        let title = match category {
            StatusCategory::Working if is_over => "Left in progress",
            StatusCategory::Queued if is_over => "Left for the next wave",
            _ => category.get_title(),
        };
        (format!("{title} ({total})"), rows)
    }
}

fn render_item_row(style: LineStyle, id: &ItemId, width: usize, text: String) -> StyledLine {
    StyledLine::new(style, format!("  {id:<width$}  {text}")).with_item(id)
}

fn render_item_rows(item: &ItemSnapshot, width: usize) -> Vec<StyledLine> {
    let first_row = |style, text: String| render_item_row(style, &item.id, width, text);
    let detail_row = |style, text: String| StyledLine::new(style, format!("  {:<width$}  {text}", ""));
    let title = truncate_to_line(&item.title, 200);
    let Some(hold) = &item.hold else {
        let commit = item.commit.as_ref().map_or("", |commit| commit.as_short());
        return vec![first_row(LineStyle::Good, format!("{commit} {:>6}  {title}", format_tokens(item.tokens)))];
    };
    let reason = truncate_to_line(item.stage.as_ref().unwrap_or(&hold.reason), 400);
    if item.category == StatusCategory::NeedsUserAction {
        let resolution = format!("resolution: {}", hold.resolution);
        return vec![
            first_row(LineStyle::Alert, title),
            detail_row(LineStyle::Plain, reason),
            detail_row(LineStyle::Faint, resolution),
        ];
    }
    vec![first_row(LineStyle::Plain, format!("{:<24}  {reason}", truncate_to_line(&title, 24)))]
}

fn format_bar(value: u64, total: u64) -> String {
    let filled_width = (value.min(total) as f64 / total.max(1) as f64 * BAR_WIDTH as f64) as usize;
    "█".repeat(filled_width) + &"░".repeat(BAR_WIDTH - filled_width)
}
