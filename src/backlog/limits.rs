//! Size limits. They are checked before parsing, which uses many times the file's size in memory.

use super::{checkbox::resembles_task, error::ParseError, text_edit::split_lines_inclusive};

pub(super) const MAX_BACKLOG_BYTES: usize = 64 << 20;
pub(super) const MAX_ITEM_COUNT: usize = 100_000;
pub(super) const MAX_ITEM_BYTES: usize = 256 << 10;
pub(super) const SPLIT_HINT: &str = "Split it into several backlogs";
const MAX_LINE_COUNT: usize = 2_000_000;
/// Each block quote or list that a line opens costs the Markdown parser about 60 bytes.
const MAX_NESTING_DEPTH: usize = 1000;
/// The length of the prefix that is inspected to classify a line.
const LINE_PREFIX_BYTES: usize = 80;

pub(super) fn build_item_count_error(line: usize) -> ParseError {
    ParseError::new(line, "the backlog exceeds the limit of 100,000 items", SPLIT_HINT)
}

pub(super) fn build_item_size_error(line: usize) -> ParseError {
    ParseError::new(line, "item exceeds the limit of 256 KiB", "Move its details to a file, and refer to that file")
}

/// Checks that an item of `byte_count` bytes may be added to `item_count` others.
pub(super) fn check_item_limits(item_count: usize, byte_count: usize, line: usize) -> Result<(), ParseError> {
    match (item_count >= MAX_ITEM_COUNT, byte_count > MAX_ITEM_BYTES) {
        (true, _) => Err(build_item_count_error(line)),
        (_, true) => Err(build_item_size_error(line)),
        _ => Ok(()),
    }
}

/// Estimates the item count of a YAML file from its `title:` lines.
pub(super) fn check_title_count(text: &str) -> Result<(), ParseError> {
    let mut title_lines = (1..)
        .zip(split_lines_inclusive(text))
        .filter(|(_, line)| line.trim_start_matches([' ', '-']).starts_with("title:"));
    title_lines.nth(MAX_ITEM_COUNT).map_or(Ok(()), |(number, _)| Err(build_item_count_error(number)))
}

/// A fast pre-check that never overestimates. The parser checks the exact sizes afterwards.
pub(super) fn check_markdown_limits(text: &str) -> Result<(), ParseError> {
    let (mut item_count, mut is_fenced) = (0, false);
    // The line number of the current item, and its size so far.
    let mut current_item: Option<(usize, usize)> = None;
    for (line_number, line) in (1..).zip(split_lines_inclusive(text)) {
        let prefix = &line[..line.floor_char_boundary(LINE_PREFIX_BYTES)];
        is_fenced ^= ["```", "~~~"].iter().any(|fence| prefix.trim_start().starts_with(fence));
        if !is_fenced && resembles_task(prefix) && !prefix.trim_end().ends_with(']') {
            (item_count, current_item) = (item_count + 1, Some((line_number, 0)));
        } else if !prefix.starts_with(char::is_whitespace) {
            current_item = None;
        }
        current_item.iter_mut().filter(|_| !prefix.trim().is_empty()).for_each(|(_, size)| *size += line.len());
        let markers = line.bytes().filter(|byte| *byte != b' ').take_while(|byte| b">-*+".contains(byte));
        match current_item {
            _ if !is_fenced && markers.take(MAX_NESTING_DEPTH + 1).count() > MAX_NESTING_DEPTH => {
                return Err(ParseError::from_message(
                    line_number,
                    "line exceeds the limit of 1,000 nested quotes and lists",
                ));
            }
            _ if item_count > MAX_ITEM_COUNT => return Err(build_item_count_error(line_number)),
            Some((item_line, size)) if size > MAX_ITEM_BYTES + 2 => return Err(build_item_size_error(item_line)),
            _ if line_number > MAX_LINE_COUNT => {
                return Err(ParseError::new(
                    line_number,
                    "the backlog exceeds the limit of 2 million lines",
                    SPLIT_HINT,
                ));
            }
            _ => {}
        }
    }
    Ok(())
}
