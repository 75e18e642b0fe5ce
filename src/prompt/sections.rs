//! Markdown sections that several prompts share.

use std::fmt::Write;

use crate::{
    model::{Item, Prerequisite, RelayCredential},
    util::text::{format_truncated_list, truncate_middle},
};

const MAX_PRD_BYTES: usize = 64 << 10;
const MAX_CONFLICTING_ITEM_COUNT: usize = 20;
pub(super) const MAX_DESCRIPTION_BYTES: usize = 4 << 10;

/// A landed item, and the paths that it changed.
pub(crate) type RelatedItem<'a> = (&'a Prerequisite, Vec<String>);

/// The text that is appended to an item's description for the `messages` of `gbfleet say`.
pub(crate) fn format_messages(messages: &[String]) -> String {
    let blocks = messages.iter().map(|message| format!("\n\n{}", fence_text(message)));
    format!(
        "\n\n# What the item's owner has said since\n\nIt is part of the item, and the last word wins.{}",
        blocks.collect::<String>()
    )
}

pub(super) fn format_conflicting_items(conflicting_items: &[RelatedItem<'_>]) -> String {
    let mut text = String::new();
    for (Prerequisite { item, .. }, paths) in conflicting_items.iter().rev().take(MAX_CONFLICTING_ITEM_COUNT) {
        let description = truncate_middle(&item.description, MAX_DESCRIPTION_BYTES).replace('\n', "\n  ");
        let _ = writeln!(
            text,
            "- {} {}, which changed {}.\n  {description}",
            item.id,
            item.title,
            format_truncated_list(paths)
        );
    }
    text
}

pub(super) fn format_seat(item: &Item, RelayCredential { agent_id, placeholder_code, .. }: &RelayCredential) -> String {
    format!(
        "This item is on a Graphban server, which you reach as the MCP server `graphban`. You are registered there as {agent_id}, and you hold {} and no other item. \
         (A program that must register can call register_agent with enrolment_code='{placeholder_code}'.) ",
        item.id
    )
}

pub(super) fn describe_item(item: &Item) -> String {
    let mut text = String::new();
    if !item.description.is_empty() {
        let _ = writeln!(text, "{}\n", item.description);
    }
    if !item.touches.is_empty() {
        let _ = writeln!(text, "It is expected to touch: {}\n", item.touches.join(", "));
    }
    for prd in item.iter_prds().collect::<Vec<_>>().into_iter().rev() {
        let _ = writeln!(text, "# It is part of: {}\n\n{}\n", prd.title, truncate_middle(&prd.text, MAX_PRD_BYTES));
    }
    text
}

pub(super) fn append_section(text: &mut String, title: &str, body: &str) {
    if !body.is_empty() {
        let _ = writeln!(text, "# {title}\n\n{}\n", body.trim_end());
    }
}

/// Wraps `text` in a code fence that is longer than any run of backticks in it.
pub(crate) fn fence_text(text: &str) -> String {
    let max_run_length = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(max_run_length.max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}
