//! Parses Markdown checklists, whose headings are PRDs: the native format and the lists that tools generate.
//!
//! CommonMark decides which lines are list items, headings or code. The rest is parsed line by line, because users
//! indent fields and descriptions more loosely than CommonMark allows.

use std::sync::Arc;

use pulldown_cmark::HeadingLevel;

use super::{
    checkbox::{LINK_OPENERS, is_unparsed_task},
    dialect::MarkdownDialect,
    error::ParseError,
    fields, ids,
    input::ParseInput,
    keys::assign_ids,
    limits,
    markdown_lines::{LineKind, MarkdownLine, NO_BREAK_SPACE, classify_lines},
    parsed_item::ParsedItem,
    predict_touches::predict_touches,
    text_edit::TextEdit,
};
use crate::model::{BacklogStatus, Item, Prd, section::PlanSample};

/// A heading and the prose under it.
#[derive(Debug)]
struct MarkdownSection {
    level: HeadingLevel,
    title: String,
    text: String,
    parent: Option<usize>,
}

#[derive(Debug)]
struct ChecklistParser<'a> {
    dialect: &'a MarkdownDialect,
    sections: Vec<MarkdownSection>,
    /// Each item, with the index of its section.
    items: Vec<(ParsedItem, Option<usize>)>,
    /// The indices of the items that enclose the current line, outermost first. Steps are excluded.
    open_items: Vec<usize>,
}

pub(super) fn parse_checklist(
    input: &ParseInput<'_>,
    dialect: &MarkdownDialect,
) -> Result<Vec<ParsedItem>, ParseError> {
    limits::check_markdown_limits(input.get_text())?;
    let mut parser = ChecklistParser { dialect, sections: Vec::new(), items: Vec::new(), open_items: Vec::new() };
    for (line_number, line) in (1..).zip(classify_lines(input.get_text())?) {
        while parser.open_items.pop_if(|&mut item| line.start >= parser.items[item].0.end_offset).is_some() {}
        parser.parse_line(line_number, line)?;
    }
    let (mut parsed, sections): (Vec<ParsedItem>, Vec<Option<usize>>) = parser.items.into_iter().unzip();
    let assign_prds = |parsed: &mut [ParsedItem], root: Option<Arc<Prd>>| {
        let mut prds: Vec<Arc<Prd>> = Vec::new();
        let get_prd =
            |prds: &[Arc<Prd>], section: Option<usize>| section.map(|index| &prds[index]).or(root.as_ref()).cloned();
        for MarkdownSection { title, text, parent, .. } in &parser.sections {
            let (id, parent) = (ids::derive_heading_id(title), get_prd(&prds, *parent));
            prds.push(Arc::new(Prd { id, title: title.clone(), text: text.trim().to_owned(), parent }));
        }
        parsed.iter_mut().zip(&sections).for_each(|(entry, &section)| entry.item.prd = get_prd(&prds, section));
    };
    // Keys can depend on headings but not on adjacent documents, so those are attached afterwards.
    assign_prds(&mut parsed, None);
    assign_ids(input.origin, &mut parsed, dialect)?;
    let keys = parsed.iter().filter(|entry| entry.parent_index.is_none()).map(|entry| &entry.item.key);
    let sample = PlanSample::new(parser.sections.iter().map(|section| &*section.title), keys);
    for entry in parsed.iter_mut().filter(|entry| entry.parent_index.is_none() && entry.item.prd.is_some()) {
        let path = entry.item.iter_prds().map(|prd| &*prd.title);
        entry.section = sample.serialize_section(path, dialect.is_id(&entry.item.id));
    }
    input.load_documents().into_iter().for_each(|documents| assign_prds(&mut parsed, Some(documents)));
    for ParsedItem { item, .. } in &mut parsed {
        item.description = strip_common_indent(&item.description);
        if dialect.is_generated {
            predict_touches(item);
        }
    }
    Ok(parsed)
}

impl ChecklistParser<'_> {
    fn parse_line(&mut self, line_number: usize, line: MarkdownLine<'_>) -> Result<(), ParseError> {
        let is_generated = self.dialect.is_generated;
        match (line.kind, self.open_items.last().copied()) {
            (LineKind::Task { .. }, _) if line.text.split_once(']').is_some_and(|(_, rest)| rest.trim().is_empty()) => {
            }
            (LineKind::Task { mark_offset, mark, end }, owner) => {
                let byte_count = if owner.is_none() { end - line.start } else { 0 };
                limits::check_item_limits(self.items.len(), byte_count, line_number)?;
                let mark_end = mark_offset + mark.len_utf8();
                let item = self.build_item(line_number, &line.text[mark_end - line.start + 1..], mark)?;
                let first_word = ids::strip_decoration(item.title.split(' ').next().unwrap_or_default());
                let parent_index = owner.filter(|_| !(self.dialect.numbers_are_jobs && ids::is_number(first_word)));
                match parent_index {
                    Some(owner) => self.append_description(owner, line.text),
                    None => self.open_items.push(self.items.len()),
                }
                let entry = ParsedItem::new(item, vec![TextEdit { span: mark_offset..mark_end, text: "x".into() }]);
                let section = self.sections.len().checked_sub(1);
                self.items.push((ParsedItem { parent_index, end_offset: end, ..entry }, section));
            }
            (LineKind::Text, Some(owner)) if is_generated && !is_unparsed_task(line.text) => {
                if !fields::apply_unambiguous_field(&mut self.items[owner].0.item, line.text) {
                    self.append_description(owner, line.text);
                }
            }
            (LineKind::Text | LineKind::Heading(..), _) if is_unparsed_task(line.text) => {
                let hint = "Write it as `- [ ] Title`, indented at most four spaces past the item above, \
                    or put it in a fenced code block";
                return Err(ParseError::new(
                    line_number,
                    "line looks like a task, but is not a Markdown list item",
                    hint,
                ));
            }
            (LineKind::Text, Some(owner)) => {
                let is_field = fields::apply_field_line(&mut self.items[owner].0.item, line.text);
                if !is_field.map_err(|(message, hint)| ParseError::new(line_number, message, hint))? {
                    self.append_description(owner, line.text);
                }
            }
            (_, Some(owner)) => self.append_description(owner, line.text),
            (LineKind::Heading(level, title), None) => self.add_section(level, title),
            (LineKind::Text, None) if fields::is_field(line.text, !is_generated && self.is_after_item(line_number)) => {
                let hint = "Indent it under its item, by two spaces or past the item's number";
                return Err(ParseError::new(line_number, "field belongs to no item", hint));
            }
            (_, None) => self.sections.last_mut().into_iter().for_each(|last| last.text.extend([line.text, "\n"])),
        }
        Ok(())
    }

    /// Whether an item precedes `line_number` in the same section.
    fn is_after_item(&self, line_number: usize) -> bool {
        let section = self.sections.len().checked_sub(1);
        self.items.last().is_some_and(|(entry, item_section)| *item_section == section && entry.item.line < line_number)
    }

    fn build_item(&self, line_number: usize, title: &str, mark: char) -> Result<Item, ParseError> {
        if mark == ' ' && title.starts_with(LINK_OPENERS) {
            let message = "checkbox would parse as a link once it is ticked";
            return Err(ParseError::new(line_number, message, "Put a space after the checkbox"));
        }
        let optional_title =
            ["* ", "\\* "].iter().find_map(|marker| title.strip_prefix(marker)).filter(|_| self.dialect.is_generated);
        let title = optional_title.unwrap_or(title).split_whitespace().collect::<Vec<_>>().join(" ");
        let mut item = Item::new("".into(), "".into(), title);
        item.line = line_number;
        item.is_optional = optional_title.is_some();
        item.waits_for_earlier_items = true;
        let mut words = item.title.split(' ');
        let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        let is_struck =
            first.starts_with("~~") || (second.starts_with("~~") && self.dialect.is_id(first.trim_end_matches('.')));
        item.status = match mark {
            ' ' | NO_BREAK_SPACE if is_struck => BacklogStatus::Skipped('~'),
            ' ' | NO_BREAK_SPACE => BacklogStatus::Open,
            'x' | 'X' => BacklogStatus::Done,
            other if self.dialect.open_marks.contains(&other) && !is_struck => BacklogStatus::Open,
            other => BacklogStatus::Skipped(other),
        };
        if item.status == BacklogStatus::Open && !self.dialect.is_generated {
            fields::reject_embedded_field(&item.title)
                .map_err(|(message, hint)| ParseError::new(line_number, message, hint))?;
        }
        Ok(item)
    }

    fn append_description(&mut self, owner: usize, line: &str) {
        self.items[owner].0.item.description.extend([line, "\n"]);
    }

    fn add_section(&mut self, level: HeadingLevel, title: String) {
        let mut ancestors =
            std::iter::successors(self.sections.len().checked_sub(1), |&index| self.sections[index].parent);
        let parent = ancestors.find(|&index| self.sections[index].level < level);
        self.sections.push(MarkdownSection { level, title, text: String::new(), parent });
    }
}
fn strip_common_indent(text: &str) -> String {
    let measure_indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let common = text.lines().filter(|line| !line.is_empty()).map(measure_indent).min().unwrap_or(0);
    let lines: Vec<&str> = text.lines().map(|line| line.get(common..).unwrap_or_default()).collect();
    lines.join("\n").trim_matches('\n').to_owned()
}
