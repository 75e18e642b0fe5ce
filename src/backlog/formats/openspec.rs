//! OpenSpec: numbered checkboxes under numbered headings, in list order. Nested checkboxes are steps.

use super::definition::{BacklogFormat, CHECKLIST};
use crate::backlog::{dialect::MarkdownDialect, ids, markdown};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "OpenSpec",
    known_paths: &["openspec/changes/*/tasks.md"],
    is_match: |sample| sample.has_majority_first_word(|word| ids::is_number(ids::strip_decoration(word))),
    parse_items: |input| markdown::parse_checklist(input, &MarkdownDialect::NUMBERED),
    add_item_hint: "Write each item as a checkbox line, such as `- [ ] 1.1 Add the login form`",
    documents: &["proposal.md", "design.md", "specs/*/spec.md"],
    ..CHECKLIST
};
