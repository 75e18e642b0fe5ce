//! Formats a journal entry as a self-contained notification.

use super::{log, progress_state::ProgressState};
use crate::{
    model::{ItemState, JournalEntry, TokenCount, to_wire_name},
    util::text::pluralize,
};

pub fn format_notification(entry: &JournalEntry) -> String {
    match entry {
        JournalEntry::Parked { item, reason, .. } => format!("{item} is parked: {reason}"),
        JournalEntry::WaveEnded { report } => {
            let is_done = |state| matches!(state, ItemState::Landed | ItemState::Unchanged | ItemState::Proposed);
            let done_count = report.items.iter().filter(|item| is_done(item.state)).count();
            let tokens = TokenCount(report.spend.tokens);
            let spend =
                if report.spend.reported_job_count > 0 { format!(", for {tokens} tokens") } else { String::new() };
            let (reason, total) = (to_wire_name(report.reason), pluralize(report.items.len(), "item"));
            format!("the wave ended {reason}, with {done_count} of {total} done{spend}: {}", report.detail)
        }
        entry => log::format_entry(entry, &ProgressState::default()).unwrap_or_default(),
    }
}
