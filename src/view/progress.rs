//! Shows a running wave on stderr.

use std::{
    io::{IsTerminal, Write},
    sync::{Arc, Mutex},
};

use super::{log, output_queue::STDERR_QUEUE, progress_bars::ProgressBars, progress_state::ProgressState};
use crate::{
    model::JournalEntry,
    util::{mutex::lock_mutex, text::sanitize_text},
};

/// Prints one line per journal entry, with progress bars below if stderr is a terminal. It never blocks the wave.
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
        // Each progress entry supersedes the previous one, so they are dropped while stderr is blocked.
        if matches!(entry, JournalEntry::JobProgress { .. }) && STDERR_QUEUE.is_blocked() {
            return;
        }
        let (renderer, entry, time) = (Arc::clone(&self.0), entry.clone(), jiff::ZonedDateTime::now());
        STDERR_QUEUE.submit_write(move || lock_mutex(&renderer).render_entry(&entry, &time));
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        // Dropping the progress bars also writes to the terminal.
        let renderer = Arc::clone(&self.0);
        STDERR_QUEUE.submit_write(move || lock_mutex(&renderer).bars = None);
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
