//! Formats each journal entry as a log line.

use super::progress_state::ProgressState;
use crate::{
    model::{JobExit, JobOutcome, JournalEntry, Proposal, TokenCount, to_wire_name},
    util::text::{pluralize, truncate_to_line},
};

const MAX_TEXT_WIDTH: usize = 200;

/// `state` is the state before `entry`. Returns `None` for an entry that is not logged.
pub(super) fn format_entry(entry: &JournalEntry, state: &ProgressState) -> Option<String> {
    let shorten = |text: &str| truncate_to_line(text, MAX_TEXT_WIDTH);
    Some(match entry {
        JournalEntry::WaveStarted { open, workers, .. } => {
            format!("{} to do, on up to {}", pluralize(*open, "item"), pluralize(*workers, "worker"))
        }
        JournalEntry::Notice { text, .. } => text.clone(),
        JournalEntry::CheckingBase => "checking the base".into(),
        JournalEntry::JobStarted { item, step, adopted: true, .. } => {
            format!("{item}: adopting the {} that an earlier wave started", step.as_str())
        }
        JournalEntry::JobStarted { item, title, step, attempt, selection, .. } => {
            format!("{item}: {}, attempt {attempt}, by {selection}: {}", step.as_str(), shorten(title))
        }
        JournalEntry::ControlApplied { item: Some(item), description } => format!("{item}: {}", shorten(description)),
        JournalEntry::ControlApplied { description, .. } => description.clone(),
        JournalEntry::ProviderHealthChanged { account_key, health } => {
            format!("{account_key} {}", health.describe_state(account_key))
        }
        JournalEntry::Advised { item, adviser, advice } => {
            format!("{item}: the {} says: {}", to_wire_name(adviser), shorten(advice))
        }
        JournalEntry::JobEnded { job, item, exit: Some(exit), branch, .. } => {
            let step = state.find_job_step(*job).map_or("job", |step| step.as_str());
            format!("{item}: {step} {}", format_exit(exit, branch.as_deref()))
        }
        JournalEntry::Verifying { item } => format!("{item}: verify"),
        JournalEntry::Requeued { item } => format!("{item}: back in the queue"),
        JournalEntry::Verified { item } => format!("{item}: verify passed"),
        JournalEntry::BaselineChecked { item, baseline } => {
            format!("{item}: {}", truncate_to_line(&baseline.format_summary(), 3 * MAX_TEXT_WIDTH))
        }
        JournalEntry::Approved { item, reason } => format!("{item}: approved: {}", shorten(reason)),
        JournalEntry::Failed { item, attempt, failure } => {
            let lines: Vec<&str> = failure.evidence.lines().filter(|line| !line.trim().is_empty()).collect();
            let last_lines = &lines[lines.len().saturating_sub(3)..];
            let evidence: String = last_lines.iter().map(|line| format!("\n         | {}", shorten(line))).collect();
            format!("{item}: attempt {attempt} failed: {}{evidence}", failure.summary)
        }
        JournalEntry::Parked { item, reason, .. } => format!("{item}: parked: {}", shorten(reason)),
        JournalEntry::Held { item, reason } => {
            format!("{item}: set aside: {}", truncate_to_line(reason, 2 * MAX_TEXT_WIDTH))
        }
        JournalEntry::Landed { item, landing, .. } => {
            let result = if landing.unchanged { "needs no edit, noted in" } else { "landed as" };
            format!("{item}: {result} {}", landing.commit.as_short())
        }
        JournalEntry::Proposed { item, branch, proposal } => match (branch, proposal) {
            (None, _) => return None,
            (_, Proposal::PullRequest(url)) => format!("{item}: pushed, and proposed in {url}"),
            (Some(branch), Proposal::Pushed(reason)) => {
                format!("{item}: pushed {branch}, with no pull request: {reason}")
            }
            (Some(branch), Proposal::Local(reason)) => format!("{item}: {branch} is not pushed: {reason}"),
        },
        JournalEntry::AwaitingMerge { item, .. } => format!("{item}: finished, waiting to be merged"),
        JournalEntry::Closing { reason, detail } => format!("closing ({}): {detail}", to_wire_name(reason)),
        JournalEntry::SeatAdded { .. }
        | JournalEntry::SeatsProcessed
        | JournalEntry::Waiting { .. }
        | JournalEntry::LimitsChanged { .. }
        | JournalEntry::Launched { .. }
        | JournalEntry::JobEnded { exit: None, .. }
        | JournalEntry::JobProgress { .. }
        | JournalEntry::WaveEnded { .. } => return None,
    })
}

pub(super) fn format_exit(exit: &JobExit, branch: Option<&str>) -> String {
    let mut text = match &exit.outcome {
        JobOutcome::Completed(_) => "ended".to_owned(),
        JobOutcome::Refused(error) => format!("was refused by the vendor ({})", to_wire_name(error.kind)),
        JobOutcome::Crashed(_) => "crashed".to_owned(),
        JobOutcome::TimedOut => "reached its wall-clock limit".to_owned(),
        JobOutcome::TokenLimitExceeded | JobOutcome::Stopped | JobOutcome::Cancelled => "was stopped".to_owned(),
    };
    text.extend(exit.usage.map(|usage| format!(", {} tokens", TokenCount(usage.sum_tokens()))));
    let is_complete = matches!(exit.outcome, JobOutcome::Completed(_));
    text.extend(branch.filter(|_| !is_complete).map(|branch| format!("; its work is on {branch}")));
    if !exit.refused_commands.is_empty() {
        text += &format!("; it tried {}, which was refused", exit.refused_commands.join(", "));
    }
    text
}
