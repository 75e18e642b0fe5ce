//! The description of a backlog format, and the defaults that formats extend.

use std::path::Path;

use super::sample::FormatSample;
use crate::backlog::{
    checkbox::resembles_task, dialect::MarkdownDialect, error::ParseError, input::ParseInput, markdown,
    parsed_item::ParsedItem, text_edit::split_lines_inclusive,
};

#[derive(Debug)]
pub(in crate::backlog) struct BacklogFormat {
    pub name: &'static str,
    /// Well-known paths, relative to the repository root.
    pub known_paths: &'static [&'static str],
    pub is_match: fn(&FormatSample<'_>) -> bool,
    pub parse_items: fn(&ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError>,
    /// What `--prd` selects in this format, for messages.
    pub prd_noun: &'static str,
    pub add_item_hint: &'static str,
    /// The format is a Markdown checklist, so `gbfleet add` can append to it.
    pub is_checklist: bool,
    /// If the backlog is a directory: its files and subdirectories.
    pub parts: &'static [&'static str],
    /// Patterns of adjacent files whose text is included in prompts.
    pub documents: &'static [&'static str],
    /// Adjacent files that affect parsing.
    pub settings_files: &'static [&'static str],
    pub database_tool: Option<DatabaseTool>,
}

/// A program whose database the backlog file may be exported from.
#[derive(Debug)]
pub(in crate::backlog) struct DatabaseTool {
    pub program: &'static str,
    /// The arguments that close an item. The item's id follows them.
    pub close_arguments: &'static [&'static str],
    pub has_database: fn(&Path) -> bool,
}

/// The native format, and the defaults of the other Markdown formats.
pub(in crate::backlog) const CHECKLIST: BacklogFormat = BacklogFormat {
    name: "Markdown checklist",
    known_paths: &["backlog.md", "todo.md", "tasks.md", "prd.md"],
    is_match: |sample| split_lines_inclusive(sample.text).any(resembles_task),
    parse_items: |input| markdown::parse_checklist(input, &MarkdownDialect::NATIVE),
    prd_noun: "heading",
    add_item_hint: "Write each item as a checkbox line, such as `- [ ] A1 Add the login form`",
    is_checklist: true,
    parts: &[],
    documents: &[],
    settings_files: &[],
    database_tool: None,
};

/// The defaults of the JSON and YAML formats.
pub(super) const STRUCTURED_DEFAULTS: BacklogFormat = BacklogFormat { is_checklist: false, ..CHECKLIST };

impl BacklogFormat {
    pub fn is_native(&self) -> bool {
        self.name == CHECKLIST.name
    }
}
