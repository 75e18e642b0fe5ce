//! The prompts of the captain and the mediator.

use super::sections::{RelatedItem, append_section, describe_item, fence_text, format_conflicting_items};
use crate::model::{Adviser, Item};

pub(crate) struct AdvicePrompt<'a> {
    pub item: &'a Item,
    pub last_failure: &'a str,
    pub patch: Option<String>,
    pub conflicting_items: Vec<RelatedItem<'a>>,
    pub mediator_summary: Option<&'a str>,
}

impl AdvicePrompt<'_> {
    /// The captain may split the item into at most `max_part_count` parts.
    pub fn render_prompt(&self, adviser: Adviser, max_part_count: usize) -> String {
        let mut sections = describe_item(self.item);
        append_section(&mut sections, "What went wrong last", &fence_text(self.last_failure));
        append_section(&mut sections, "Its work so far", &self.patch.as_deref().map_or_default(fence_text));
        let conflicting_items = format_conflicting_items(&self.conflicting_items);
        append_section(&mut sections, "The work that it clashes with", &conflicting_items);
        append_section(&mut sections, "A mediator's brief", self.mediator_summary.unwrap_or_default());
        let Item { id, title, .. } = self.item;
        match adviser {
            Adviser::Captain => format!(
                include_str!("templates/captain.md"),
                id = id,
                title = title,
                sections = sections,
                most = max_part_count
            ),
            Adviser::Mediator => {
                format!(include_str!("templates/mediator.md"), id = id, title = title, sections = sections)
            }
        }
    }
}
