//! The report in Markdown, for a pull request's body or a CI job's summary.

use std::fmt::Write;

use super::{
    format::{format_checks, format_tokens, format_usage},
    wave_report::WaveReportView,
};
use crate::{
    model::{ItemSnapshot, StatusCategory, to_wire_name},
    util::text::truncate_to_line,
};

/// Row limits per category, so that the report fits in a pull request's body.
const MAX_DONE_ROWS: usize = 200;
const MAX_OTHER_ROWS: usize = 25;

/// Puts untrusted `text` in a code span, where it cannot add markup, mention a user or close an issue.
pub fn format_code_span(text: &str, width: usize) -> String {
    format!("`{}`", truncate_to_line(text, width).replace('`', "'"))
}

fn format_table_row(cells: &[String]) -> String {
    let escaped: Vec<String> = cells.iter().map(|cell| cell.replace("\\|", "\\ |").replace('|', "\\|")).collect();
    format!("| {} |\n", escaped.join(" | "))
}

impl WaveReportView {
    pub fn to_markdown(&self) -> String {
        let status = &self.status;
        let mut text = format!("## gbfleet: {}\n\n", status.format_headline());
        text.extend(status.format_detail().map(|detail| format!("{}\n\n", format_code_span(&detail, 400))));
        text += &self.format_items_markdown();
        if !status.summary.pull_requests.is_empty() {
            text += "\n### Pull requests\n\n";
        }
        for pull_request in &status.summary.pull_requests {
            let _ = writeln!(text, "- {}: {}", pull_request.url, format_code_span(&format_checks(pull_request), 200));
        }
        text
    }

    /// The part of the report that changes only when an item does.
    pub fn format_items_markdown(&self) -> String {
        let mut text =
            format!("**{}.** Spend: {}.\n", self.status.format_progress(), format_usage(&self.timeline.spend));
        use StatusCategory::{Done, Held, NeedsUserAction, Queued, ToMerge, Working};
        for category in [NeedsUserAction, Done, ToMerge, Working, Queued, Held] {
            let items: Vec<&ItemSnapshot> = self.filter_by_category(category).map(|(_, snapshot)| snapshot).collect();
            let (max_rows, headers) = match category {
                _ if items.is_empty() => continue,
                Done => (MAX_DONE_ROWS, &["Item", "Commit", "Attempts", "Verify", "Review", "Tokens"][..]),
                _ => (MAX_OTHER_ROWS, &["Item", "Why", "Resolution"][..]),
            };
            let _ = writeln!(text, "\n### {} ({})\n", category.get_title(), items.len());
            let _ = writeln!(text, "| {} |\n|{}", headers.join(" | "), "---|".repeat(headers.len()));
            text.extend(items.iter().take(max_rows).map(|item| format_table_row(&format_item_cells(item))));
            text.extend((items.len() > max_rows).then(|| format!("\nAnd {} more.\n", items.len() - max_rows)));
        }
        if self.timeline.by_provider.len() > 1 {
            text += "\n### Spend\n\n| Provider | Jobs | Used |\n|---|---|---|\n";
            let providers = self.timeline.by_provider.iter();
            text.extend(providers.map(|(provider, usage)| {
                format_table_row(&[format_code_span(provider, 80), usage.jobs.to_string(), format_usage(usage)])
            }));
        }
        text
    }
}

fn format_item_cells(item: &ItemSnapshot) -> Vec<String> {
    let name = format_code_span(&format!("{} {}", item.id, item.title), 100);
    match &item.hold {
        Some(hold) => vec![
            name,
            format_code_span(item.stage.as_ref().unwrap_or(&hold.reason), 200),
            format_code_span(&hold.resolution, 100),
        ],
        None => vec![
            name,
            item.commit.as_ref().map_or("-", |commit| commit.as_short()).to_owned(),
            if item.attempts > 0 { item.attempts.to_string() } else { "-".into() },
            item.verify.map_or("-".into(), to_wire_name),
            item.verdict.map_or("-".into(), to_wire_name),
            format_tokens(item.tokens),
        ],
    }
}
