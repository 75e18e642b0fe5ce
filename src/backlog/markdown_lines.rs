//! Classifies each line of a Markdown file with a CommonMark parser.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, HeadingLevel, Parser, Tag, TagEnd};

use super::{
    checkbox::{find_checkbox, resembles_task, strip_bullet},
    error::ParseError,
    text_edit::split_lines_inclusive,
};

pub(super) const NO_BREAK_SPACE: char = '\u{a0}';

#[derive(Debug)]
pub(super) enum LineKind {
    Text,
    /// Fenced code, front matter or a comment, in which checkboxes and fields are plain text.
    Literal,
    Heading(HeadingLevel, String),
    /// A list item with a checkbox. Its text, including nested lines, ends at the offset `end`.
    Task {
        mark_offset: usize,
        mark: char,
        end: usize,
    },
}

#[derive(Debug)]
pub(super) struct MarkdownLine<'a> {
    /// The line's offset in the file.
    pub(super) start: usize,
    pub(super) text: &'a str,
    pub(super) kind: LineKind,
}

pub(super) fn classify_lines(text: &str) -> Result<Vec<MarkdownLine<'_>>, ParseError> {
    let (mut lines, normalized) = normalize_lines(text);
    let body_start = find_front_matter_end(&lines);
    let mut literal_spans: Vec<Range<usize>> = std::iter::once(0..body_start).collect();
    let mut heading_index: Option<usize> = None;
    for (event, span) in Parser::new(&normalized[body_start..]).into_offset_iter() {
        let span = span.start + body_start..span.end + body_start;
        let span_text = &normalized[span.clone()];
        match event {
            Event::Start(Tag::Item) => classify_list_item(&mut lines, &normalized, span),
            Event::Start(Tag::Heading { level, .. }) => {
                let index = find_line_index(&lines, span.start);
                if matches!(lines[index].kind, LineKind::Text) {
                    lines[index].kind = LineKind::Heading(level, String::new());
                    heading_index = Some(index);
                }
            }
            Event::End(TagEnd::Heading(_)) => heading_index = None,
            Event::Text(words) | Event::Code(words) => {
                if let Some(LineKind::Heading(_, title)) = heading_index.map(|index| &mut lines[index].kind) {
                    title.push_str(&words);
                }
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(_))) => {
                let is_unclosed = span.end == normalized.len() && !span_text.trim_end().ends_with(['`', '~']);
                if is_unclosed && span_text.lines().any(resembles_task) {
                    let message = "code fence is never closed, so it hides the tasks below it";
                    return Err(ParseError::from_message(find_line_index(&lines, span.start) + 1, message));
                }
                literal_spans.push(span);
            }
            Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_) if span_text.trim_start().starts_with("<!--") => {
                literal_spans.push(span)
            }
            _ => {}
        }
    }
    for span in literal_spans.into_iter().filter(|span| !span.is_empty()) {
        let (first, last) = (find_line_index(&lines, span.start), find_line_index(&lines, span.end - 1));
        // A comment that follows a field on the same line does not hide the field.
        let first = first + usize::from(!normalized[lines[first].start..span.start].trim().is_empty());
        for line in lines[..=last].iter_mut().skip(first).filter(|line| matches!(line.kind, LineKind::Text)) {
            line.kind = LineKind::Literal;
        }
    }
    Ok(lines)
}

/// Returns the lines of `text`, and a copy for the parser, which supports neither a lone `\r` nor no-break spaces.
/// Each line has the same byte length in the copy, so offsets apply to both.
fn normalize_lines(text: &str) -> (Vec<MarkdownLine<'_>>, String) {
    let (mut lines, mut normalized) = (Vec::new(), String::with_capacity(text.len()));
    for line in split_lines_inclusive(text) {
        lines.push(MarkdownLine { start: normalized.len(), text: line.trim_end(), kind: LineKind::Text });
        let (end, content) = (normalized.len() + line.len(), line.trim_end_matches(['\n', '\r']));
        normalized.extend(content.chars().map(|c| if c == NO_BREAK_SPACE { ' ' } else { c }));
        let has_line_ending = content.len() < line.len();
        normalized.extend(std::iter::repeat_n(' ', end - normalized.len() - usize::from(has_line_ending)));
        normalized.extend(has_line_ending.then_some('\n'));
    }
    (lines, normalized)
}

fn find_line_index(lines: &[MarkdownLine<'_>], offset: usize) -> usize {
    lines.partition_point(|line| line.start <= offset).saturating_sub(1)
}

/// Marks the first line of the list item at `span` as a task, if it has a checkbox.
fn classify_list_item(lines: &mut [MarkdownLine<'_>], normalized: &str, span: Range<usize>) {
    let bullet = span.end - normalized[span.clone()].trim_start().len();
    // Return early: counting columns for each of many bullets on one line would take quadratic time.
    if !strip_bullet(&normalized[bullet..span.end]).is_some_and(|rest| rest.trim_start().starts_with('[')) {
        return;
    }
    let line = &mut lines[find_line_index(lines, bullet)];
    if let Some((column, _)) = line.text.char_indices().nth(normalized[line.start..bullet].chars().count())
        && let Some((offset, mark)) = find_checkbox(&line.text[column..])
    {
        // The span can include the indentation of the next item's line.
        let end = span.start + normalized[span].trim_end().len();
        line.kind = LineKind::Task { mark_offset: line.start + column + offset, mark, end };
    }
}

/// The offset at which the Markdown starts. Two `---` lines with tasks between them are not front matter.
fn find_front_matter_end(lines: &[MarkdownLine<'_>]) -> usize {
    let Some((_, rest)) = lines.split_first().filter(|(first, _)| first.text == "---") else { return 0 };
    let closing_line = rest.iter().take_while(|line| !resembles_task(line.text)).find(|line| line.text == "---");
    closing_line.map_or(0, |line| line.start + line.text.len())
}
