//! The prompt of `gbfleet plan`.

use super::sections::fence_text;
use crate::model::{Failure, Item};

/// Asks for a backlog that implements `source`, or for the ordering fields of `unordered_items` if they are given.
/// The response must be between the lines `begin` and `end`. `failure` is why the previous response was rejected.
pub(crate) fn render_plan_prompt(
    source: &str,
    unordered_items: Option<&[Item]>,
    [begin, end]: [&str; 2],
    failure: Option<&Failure>,
) -> String {
    let source = fence_text(source);
    let mut text = match unordered_items {
        Some(items) => {
            let ids: String = items.iter().map(|item| format!("- {}: {}\n", item.id, item.title)).collect();
            format!(include_str!("templates/annotate.md"), source = source, ids = ids)
        }
        None => format!(include_str!("templates/plan.md"), source = source),
    };
    text += &format!("\nEnd your last message with that, between a line {begin} and a line {end}.\n");
    text.extend(failure.map(|it| format!("\nAn earlier answer was refused:\n\n{}\n", fence_text(&it.evidence))));
    text
}
