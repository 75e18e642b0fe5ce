//! Formats the values that several views show.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp, tz::TimeZone};

use crate::{
    model::{
        CheckState, PullRequestSnapshot,
        StatusCategory::{self, Done, Held, NeedsUserAction, Queued, ToMerge, Working},
        TokenCount, UsageTotals, to_wire_name,
    },
    util::text::pluralize,
};

/// The order of categories in the HTML report.
pub(super) const CATEGORIES: [StatusCategory; 6] = [NeedsUserAction, Working, ToMerge, Done, Queued, Held];

impl StatusCategory {
    pub(super) fn get_title(self) -> &'static str {
        match self {
            Self::NeedsUserAction => "Needs you",
            Self::Working => "Working",
            Self::ToMerge => "To merge",
            Self::Queued => "Queued",
            Self::Held => "Held",
            Self::Done => "Done",
        }
    }
}

/// For example, `0.4s`, `42s`, `3m05s` or `2h10m`.
pub(super) fn format_duration(duration: SignedDuration) -> String {
    match duration.as_secs() {
        ..10 => format!("{:.1}s", duration.as_secs_f64().max(0.0)),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub(super) fn format_seconds(seconds: f64) -> String {
    format_duration(SignedDuration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub(super) fn format_local_time(at: Timestamp, format: &str) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime(format).to_string()
}

/// An unreported count is shown as `-`.
pub(super) fn format_tokens(tokens: Option<u64>) -> String {
    tokens.map_or("-".into(), |tokens| TokenCount(tokens).to_string())
}

pub(super) fn format_usage(usage: &UsageTotals) -> String {
    let cost = usage.cost_usd.map(|cost| format!(" (${cost:.2})")).unwrap_or_default();
    let reported = usage.tokens.map(|tokens| format!("{} tokens{cost}", TokenCount(tokens)));
    let unreported =
        (usage.unreported > 0).then(|| format!("{} reported no usage", pluralize(usage.unreported, "job")));
    let parts = reported.into_iter().chain(unreported);
    parts.reduce(|first, second| format!("{first}; {second}")).unwrap_or("no job has ended".into())
}

/// For example, `1 failed (lint), 2 passed`.
pub(super) fn format_checks(pull_request: &PullRequestSnapshot) -> String {
    let Some(checks) = &pull_request.checks else { return "checks not read".into() };
    let mut by_state: BTreeMap<CheckState, Vec<&str>> = BTreeMap::new();
    checks.iter().for_each(|(name, state)| by_state.entry(*state).or_default().push(name));
    let format_state = |(state, names): (CheckState, Vec<&str>)| match state {
        CheckState::Failed | CheckState::Halted => {
            format!("{} {} ({})", names.len(), to_wire_name(state), names.join(", "))
        }
        _ => format!("{} {}", names.len(), to_wire_name(state)),
    };
    by_state.into_iter().map(format_state).reduce(|text, part| format!("{text}, {part}")).unwrap_or("no checks".into())
}
