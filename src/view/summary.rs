//! Plain-text output for a wave's report, a dry run and `gbfleet items`.

use std::{fmt::Write, sync::Arc};

use super::format::format_local_time;
use crate::{
    model::{
        BacklogStatus, DryRunPlan, ExitReason, HoldKind, Item, ItemId, ItemReport, ItemState, Reach, Report,
        SkippedItem, Spend, TokenCount, to_wire_name,
    },
    util::text::{format_truncated_list, pluralize, sanitize_text, truncate_to_line},
};

/// The number of items listed per state.
const MAX_ROW_COUNT: usize = 20;

/// `git` is the git command prefix for this repository, and `flags` are the gbfleet flags that select this wave.
pub fn format_report_summary(report: &Report, git: &str, flags: &str) -> String {
    let mut text = format!("{}: {}\n", to_wire_name(report.reason), report.detail);
    let mut items: Vec<&ItemReport> = report.items.iter().collect();
    items.sort_by_key(|item| item.state);
    let width = items.iter().map(|item| item.id.chars().count()).max().unwrap_or(0).min(24);
    for same_state in items.chunk_by(|a, b| a.state == b.state) {
        for item in same_state.iter().take(MAX_ROW_COUNT) {
            let (state, detail) = (to_wire_name(item.state), format_item_detail(item));
            text += &format!("  {state:<9} {:<width$}  {detail}\n", item.id);
        }
        if let hidden_count @ 1.. = same_state.len().saturating_sub(MAX_ROW_COUNT) {
            let _ = writeln!(text, "  {:<9} and {hidden_count} more", to_wire_name(same_state[0].state));
        }
    }
    write_skipped_items(&mut text, &report.skipped);
    text += &format_spend(&report.spend);
    for (index, step) in list_next_steps(report, git, flags).iter().enumerate() {
        let _ = writeln!(text, "{:<6} {step}", if index == 0 { "Next:" } else { "" });
    }
    sanitize_text(&text)
}

/// One line, or an empty string if no job ran.
pub fn format_spend(spend: &Spend) -> String {
    let cost = spend.cost_usd.map(|cost| format!(" (${cost:.2} at the vendor's list price)")).unwrap_or_default();
    let reported =
        format!("{} tokens in {}{cost}", TokenCount(spend.tokens), pluralize(spend.reported_job_count, "job"));
    let unreported = format!("{} reported no usage", pluralize(spend.unreported_job_count, "job"));
    match (spend.reported_job_count, spend.unreported_job_count) {
        (0, 0) => String::new(),
        (_, 0) => format!("Spend: {reported}\n"),
        (0, _) => format!("Spend: {unreported}\n"),
        _ => format!("Spend: {reported}; {unreported}\n"),
    }
}

fn format_item_detail(item: &ItemReport) -> String {
    let mut text = match (&item.commit, &item.detail) {
        (Some(commit), _) => format!("{} {}", commit.as_short(), truncate_to_line(&item.title, 70)),
        (None, detail) => truncate_to_line(detail.as_deref().unwrap_or_default(), 160),
    };
    text.extend(item.branch.as_ref().map(|branch| format!(" [work on {branch}]")));
    text.extend((item.commit.is_some() && item.attempts > 1).then(|| format!(" ({} attempts)", item.attempts)));
    text.extend(
        (!item.refused_commands.is_empty()).then(|| format!(" (refused: {})", item.refused_commands.join(", "))),
    );
    text
}

fn list_next_steps(report: &Report, git: &str, flags: &str) -> Vec<String> {
    let quote = |word: &str| shlex::try_quote(word).map(Into::into).unwrap_or_else(|_| String::new());
    let mut steps = Vec::new();
    if let (Some(base), Some(branch)) =
        (&report.base, report.landed_on.as_ref().filter(|_| report.findings.merged_into.is_none()))
    {
        steps.push(format!("{git} log -p {}  # review the landed work", quote(&format!("{base}..{branch}"))));
        steps.push(match report.findings.has_dropped_commits {
            true => {
                format!("{git} rebase -i {} {}  # omit the commits that {base} dropped", quote(base), quote(branch))
            }
            false => format!("{git} merge {}  # run on {base}", quote(branch)),
        });
    }
    let parked = report.items.iter().filter(|item| item.state == ItemState::Parked);
    let parked: Vec<String> = parked.take(MAX_ROW_COUNT).map(|item| quote(&item.id)).collect();
    if !parked.is_empty() {
        steps.push(format!("gbfleet retry{flags} {}  # after fixing the cause", parked.join(" ")));
    }
    let sensitive = report
        .items
        .iter()
        .filter(|item| item.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::AwaitingApproval));
    steps.extend(sensitive.take(MAX_ROW_COUNT).map(|item| {
        let branch = item.branch.as_deref().unwrap_or("it");
        format!("gbfleet approve{flags} {}  # after reviewing {branch}", quote(&item.id))
    }));
    let proposals = report.findings.proposed.iter().take(MAX_ROW_COUNT);
    steps.extend(proposals.map(|(branch, request)| format!("{}  # {branch}", request.url)));
    use ExitReason::{BaseFailing, Config, Idle, IdleWithWaits, Locked, Stuck, VendorLimit};
    steps.extend(match (report.reason, report.resets_at) {
        (VendorLimit, Some(reset)) => {
            Some(format!("run the same command again after {}", format_local_time(reset, "%a %H:%M %Z")))
        }
        (Idle | IdleWithWaits | Stuck | Config | Locked | BaseFailing, _) => None,
        _ => Some("run the same command again to continue".into()),
    });
    steps
}

fn write_skipped_items(text: &mut String, skipped: &[SkippedItem]) {
    for SkippedItem { id, reason } in skipped.iter().take(MAX_ROW_COUNT) {
        let _ = writeln!(text, "  skipped   {id}  {reason}");
    }
    if let more @ 1.. = skipped.len().saturating_sub(MAX_ROW_COUNT) {
        let _ = writeln!(text, "  skipped   and {more} more");
    }
}

pub fn format_plan(plan: &DryRunPlan) -> String {
    let join_ids = |ids: &[ItemId]| ids.iter().map(|id| &**id).collect::<Vec<_>>().join(", ");
    let mut text = match &plan.immediate_starts[..] {
        [] => "Nothing would start.\n".to_owned(),
        now => format!("Would start now: {}\n", join_ids(now)),
    };
    if let Some(later @ [_, ..]) = plan.order.get(plan.immediate_starts.len()..) {
        let ids = if later.len() > 50 { format_truncated_list(later) } else { join_ids(later) };
        let _ = writeln!(text, "Then, if all goes well: {ids}");
    }
    let width = plan.waiting.iter().map(|held| held.item.chars().count()).max().unwrap_or(0).min(24);
    for held in &plan.waiting {
        let has_holders = held.hold.kind == HoldKind::NoFreeWorker;
        let holders = has_holders.then(|| format!(", now {}", format_truncated_list(&held.hold.held_by)));
        let (kind, reason) = (to_wire_name(held.hold.kind), truncate_to_line(&held.hold.reason, 200));
        let _ = writeln!(text, "  {:<width$}  [{kind}] {reason}{}", held.item, holders.unwrap_or_default());
        let _ = writeln!(text, "  {:<width$}  resolution: {}", "", held.hold.resolution);
    }
    for cluster in plan.server.get("held").and_then(|held| held.as_array()).into_iter().flatten() {
        let [items, holder, reason] = ["items", "held_by", "because"].map(|key| &cluster[key]);
        let _ = writeln!(text, "Held on the server: {items} by {holder}, because {reason}");
    }
    for holder in plan.server.get("holders").and_then(|holders| holders.as_array()).into_iter().flatten() {
        let [agent, state, advice] = ["agent", "state", "advice"].map(|key| holder[key].as_str().unwrap_or_default());
        let (items, areas) = (&holder["items"], &holder["areas"]);
        let _ = writeln!(text, "{agent} ({state}: {advice}) holds the items {items} and the areas {areas}");
    }
    write_skipped_items(&mut text, &plan.skipped);
    sanitize_text(&text)
}

pub fn format_item_list(items: &[Arc<Item>]) -> String {
    let (mut text, mut heading) = (String::new(), None);
    for item in items {
        let prd_title = item.prd.as_ref().map(|prd| &prd.title);
        if let Some(title) = prd_title.filter(|_| std::mem::replace(&mut heading, prd_title) != prd_title) {
            let _ = writeln!(text, "{title}");
        }
        let mark = match item.status {
            BacklogStatus::Open => ' ',
            BacklogStatus::Done => 'x',
            BacklogStatus::Skipped(mark) => mark,
        };
        let indent = if item.parent.is_some() { "      " } else { "  " };
        let _ = write!(text, "{indent}[{mark}] {}  {}", item.id, item.title);
        text.extend((!item.after.is_empty()).then(|| format!("  (after {})", format_truncated_list(&item.after))));
        text.extend(
            (!item.touches.is_empty()).then(|| format!("  (touches {})", format_truncated_list(&item.touches))),
        );
        text.extend((item.reach == Reach::Deploy).then_some("  (reach deploy)"));
        text.extend(
            item.skip_reason
                .iter()
                .chain(item.source_hold.as_ref().map(|hold| &hold.reason))
                .map(|reason| format!("  ({reason})")),
        );
        text.push('\n');
    }
    sanitize_text(&text)
}
