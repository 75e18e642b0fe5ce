//! Decodes a backlog file, and applies edits that preserve its encoding and all other bytes.

use std::{borrow::Cow, cell::Cell, ops::Range};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

use super::error::ParseError;
use crate::util::text::{decode_text, decode_text_strictly};

#[derive(Clone, Debug)]
pub(super) struct TextEdit {
    pub(super) span: Range<usize>,
    pub(super) text: Cow<'static, str>,
}

impl TextEdit {
    pub fn new_insertion(offset: usize, text: String) -> Self {
        Self { span: offset..offset, text: text.into() }
    }
}

/// Rejects invalid byte sequences, and NUL characters, which indicate UTF-16 without a BOM.
pub(super) fn decode_backlog_text(bytes: &[u8]) -> Result<Cow<'_, str>, ParseError> {
    if let Some(text) = decode_text_strictly(bytes).filter(|text| !text.contains('\0')) {
        return Ok(text);
    }
    let text = decode_text(bytes);
    let offset = text.find('\0').or_else(|| text.find(char::REPLACEMENT_CHARACTER)).unwrap_or(0);
    Err(ParseError::new(LineCounter::new(&text).find_line_number(offset), "invalid UTF-8", "Save the file as UTF-8"))
}

/// The spans of `edits` are offsets into the decoded text, and must not overlap.
pub(super) fn apply_edits(bytes: &[u8], mut edits: Vec<&TextEdit>) -> Vec<u8> {
    edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
    let (text, bom_encoding) = (decode_text(bytes), Encoding::for_bom(bytes).map(|(encoding, _)| encoding));
    let (mut edited, mut copied_length) = (String::with_capacity(text.len()), 0);
    edited.extend(bom_encoding.map(|_| '\u{feff}'));
    for edit in edits {
        edited.extend([text.get(copied_length..edit.span.start).unwrap_or_default(), &edit.text]);
        copied_length = edit.span.end;
    }
    edited.push_str(&text[copied_length..]);
    match bom_encoding {
        Some(encoding) if encoding == UTF_16LE => edited.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        Some(encoding) if encoding == UTF_16BE => edited.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => edited.into_bytes(),
    }
}

/// The line ending of the first line of `text`.
pub(super) fn detect_line_ending(text: &str) -> &'static str {
    match text.find(['\n', '\r']).map(|offset| &text[offset..]) {
        Some(rest) if rest.starts_with("\r\n") => "\r\n",
        Some(rest) if rest.starts_with('\r') => "\r",
        _ => "\n",
    }
}

/// Splits `text` into lines that keep their endings. One file can mix `\n`, `\r\n` and `\r`.
pub(super) fn split_lines_inclusive(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let skip_ending = |offset: usize| offset + if text[offset..].starts_with("\r\n") { 2 } else { 1 };
        let end = text.bytes().position(|byte| matches!(byte, b'\n' | b'\r'));
        let (line, rest) = text.split_at(end.map_or(text.len(), skip_ending));
        text = rest;
        Some(line).filter(|line| !line.is_empty())
    })
}

/// The byte range of `slice`, which must be a subslice of `text`.
pub(super) fn find_span(text: &str, slice: &str) -> Range<usize> {
    text.substr_range(slice).expect("`slice` is a subslice of `text`").into()
}

/// Converts offsets to line numbers. It counts from the previous offset, so one pass over a file takes linear time.
pub(super) struct LineCounter<'a> {
    text: &'a str,
    /// The previous offset and its line number.
    last: Cell<(usize, usize)>,
}

impl<'a> LineCounter<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, last: Cell::new((0, 1)) }
    }

    pub fn find_line_number(&self, offset: usize) -> usize {
        let (previous, line) = self.last.get();
        let between = &self.text.as_bytes()[previous.min(offset)..previous.max(offset)];
        let newline_count = between.iter().filter(|&&byte| byte == b'\n').count();
        self.last.set((offset, if offset < previous { line - newline_count } else { line + newline_count }));
        self.last.get().1
    }
}
