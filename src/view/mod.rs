//! Everything that a person reads. It turns entries and reports into text, and changes nothing.

mod dashboard;
mod debug_log;
mod fleet;
mod graph;
mod html;
mod item_history;
mod log;
mod markdown;
mod notification;
mod output_queue;
mod progress_bars;
mod progress_state;
mod stats;
mod status;
mod styled_line;
mod summary;
mod timeline;
mod transcript;
mod wave_report;

use std::{
    io::{IsTerminal, Write},
    sync::{Arc, Mutex, PoisonError},
};

pub use dashboard::{Dashboard, DashboardAction, DashboardKey, DashboardScreen};
pub use debug_log::{install_debug_log, register_log_secrets};
pub use fleet::{format_fleet, format_resolution};
pub use graph::format_mermaid_graph;
pub use item_history::{ItemHistory, ItemView, build_history_entries};
pub use markdown::format_code_span;
pub use notification::format_notification;
pub use output_queue::{OutputQueue, STDERR_QUEUE};
pub use stats::ProviderStats;
pub use status::{LiveJob, RunState, WaveStatus};
pub use styled_line::{LineStyle, StyledLine};
pub use summary::{format_item_list, format_plan, format_report_summary, format_spend};
pub use transcript::Transcript;
pub use wave_report::WaveReportView;

use self::{progress_bars::ProgressBars, progress_state::ProgressState};
use crate::{model::JournalEntry, util::text::sanitize_text};

/// Follows a wave on stderr: a line an event, with live rows beneath on a terminal. It never blocks the wave.
pub struct ProgressDisplay(Arc<Mutex<ProgressRenderer>>);

struct ProgressRenderer {
    state: ProgressState,
    can_redraw: bool,
    bars: Option<ProgressBars>,
}

impl ProgressDisplay {
    /// `terminal` is the value of `TERM`.
    pub fn new(terminal: Option<&str>) -> Self {
        let can_redraw = std::io::stderr().is_terminal() && terminal.is_some_and(|name| name != "dumb");
        Self(Arc::new(Mutex::new(ProgressRenderer { state: ProgressState::default(), can_redraw, bars: None })))
    }

    pub fn show_entry(&mut self, entry: &JournalEntry) {
        // These are frequent, and each supersedes the last, so they must not accumulate behind a blocked stderr.
        if matches!(entry, JournalEntry::JobProgress { .. }) && STDERR_QUEUE.is_blocked() {
            return;
        }
        let (renderer, entry, time) = (Arc::clone(&self.0), entry.clone(), jiff::ZonedDateTime::now());
        STDERR_QUEUE
            .submit_write(move || renderer.lock().unwrap_or_else(PoisonError::into_inner).render_entry(&entry, &time));
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        // Dropping the live rows writes to the terminal too.
        let renderer = Arc::clone(&self.0);
        STDERR_QUEUE.submit_write(move || renderer.lock().unwrap_or_else(PoisonError::into_inner).bars = None);
        STDERR_QUEUE.flush_unless_blocked();
    }
}

impl ProgressRenderer {
    fn render_entry(&mut self, entry: &JournalEntry, time: &jiff::ZonedDateTime) {
        let line = log::format_entry(entry, &self.state)
            .map(|line| format!("{} {}", time.strftime("%H:%M:%S"), sanitize_text(&line)));
        self.state.apply_entry(entry);
        if self.can_redraw {
            self.bars.get_or_insert_with(ProgressBars::new).update_bars(&self.state, line.as_deref());
        } else if let Some(line) = line {
            // A closed stderr must not end a wave.
            let _ = writeln!(std::io::stderr(), "{line}");
        }
    }
}
