//! Markdown checklist dialects.

use super::ids;

/// The differences between Markdown checklist formats.
#[derive(Debug)]
pub(super) struct MarkdownDialect {
    /// A tool wrote the list: an unknown field is description rather than a typo, and ids may repeat.
    pub(super) is_generated: bool,
    /// `2.1` is an id.
    pub(super) has_numeric_ids: bool,
    /// A numbered checkbox is a job at any depth, never a step.
    pub(super) numbers_are_jobs: bool,
    /// Checkbox characters, other than a space, that mean the item is open.
    pub(super) open_marks: &'static [char],
}

impl MarkdownDialect {
    pub const NATIVE: Self =
        Self { is_generated: false, has_numeric_ids: false, numbers_are_jobs: false, open_marks: &[] };
    pub const GENERATED: Self = Self { is_generated: true, ..Self::NATIVE };
    pub const NUMBERED: Self = Self { has_numeric_ids: true, ..Self::GENERATED };

    pub fn is_id(&self, word: &str) -> bool {
        ids::is_id(word) || (self.has_numeric_ids && ids::is_number(word))
    }
}
