//! Decoding content so that a plain search also finds UTF-16 and base64 forms. It knows no secret values.
//!
//! Removing NUL bytes turns ASCII text in UTF-16 or UTF-32 into plain text, for either byte order and any offset.
//! Base64 is decoded at each of its four alignments, since a run may start with unrelated characters.

use std::ops::Range;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};

/// Encodes four bytes, the length of the shortest value that is searched for.
const MIN_BASE64_SYMBOLS: usize = 6;
/// A run of at least this length continues after a space, as in `echo $(base64 FILE)`.
const MIN_SPACE_WRAPPED_SYMBOLS: usize = 32;
/// Decodes to NUL bytes at every alignment.
const RUN_SEPARATOR: &[u8] = b"AAAA";

/// How a view was derived from the content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Plain,
    /// NUL bytes are removed.
    Wide,
    /// Decoded from the standard or the URL-safe alphabet, with NUL bytes removed before and after.
    Base64,
}

/// Calls `search` on each view of `content`, and converts the ranges that it returns to ranges of `content`.
pub fn search_views(content: &[u8], mut search: impl FnMut(&[u8], Encoding) -> Vec<Range<usize>>) -> Vec<Range<usize>> {
    let mut ranges = search(content, Encoding::Plain);
    let narrowed = content.contains(&0).then(|| remove_nuls(content));
    let mut narrowed_ranges = narrowed.as_ref().map(|text| search(text, Encoding::Wide)).unwrap_or_default();
    let runs = Base64Runs::from_text(narrowed.as_deref().unwrap_or(content));
    for alignment in (0..4).filter(|_| !runs.segments.is_empty()) {
        let decoded = runs.decode_at(alignment);
        let decoded_ranges = map_to_unstripped(&decoded, search(&remove_nuls(&decoded), Encoding::Base64));
        narrowed_ranges.extend(decoded_ranges.into_iter().map(|range| {
            runs.get_text_offset(alignment + range.start * 4 / 3)
                ..runs.get_text_offset(alignment + (range.end * 4).div_ceil(3) - 1) + 1
        }));
    }
    ranges.extend(map_to_unstripped(content, narrowed_ranges));
    ranges
}

/// Returns `bytes` without its NUL bytes.
pub fn remove_nuls(bytes: &[u8]) -> Vec<u8> {
    let mut kept = bytes.to_vec();
    kept.retain(|&byte| byte != 0);
    kept
}

/// Whether `line` ends with enough base64 symbols that the encoded data may continue on the next line.
pub fn ends_with_base64(line: &str) -> bool {
    line.bytes().rev().take_while(|&byte| normalize_symbol(byte).is_some()).count() >= MIN_SPACE_WRAPPED_SYMBOLS
}

/// Converts non-empty ranges of `remove_nuls(bytes)` to ranges of `bytes`.
fn map_to_unstripped(bytes: &[u8], ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    if ranges.is_empty() {
        return ranges;
    }
    let offsets: Vec<usize> = (0..bytes.len()).filter(|&offset| bytes[offset] != 0).collect();
    ranges.into_iter().map(|range| offsets[range.start]..offsets[range.end - 1] + 1).collect()
}

fn normalize_symbol(byte: u8) -> Option<u8> {
    match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'+' | b'/' => Some(byte),
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => None,
    }
}

/// The base64 symbols of a text, with wrapped lines joined.
#[derive(Default)]
struct Base64Runs {
    /// In the standard alphabet. Each run ends with `RUN_SEPARATOR`.
    symbols: Vec<u8>,
    /// Each unbroken sequence of symbols: its first index in `symbols`, and its range in the text.
    segments: Vec<(usize, Range<usize>)>,
}

impl Base64Runs {
    fn from_text(text: &[u8]) -> Self {
        let (mut runs, mut run_start, mut offset) = (Self::default(), 0, 0);
        while offset < text.len() {
            let (symbol_index, start) = (runs.symbols.len(), offset);
            while offset < text.len()
                && let Some(symbol) = normalize_symbol(text[offset])
            {
                runs.symbols.push(symbol);
                offset += 1;
            }
            if offset > start {
                runs.segments.push((symbol_index, start..offset));
            }
            let (gap_length, is_wrap) = measure_gap(&text[offset..]);
            let continues = gap_length > 0 && (is_wrap || offset - start >= MIN_SPACE_WRAPPED_SYMBOLS);
            offset += gap_length.max(1);
            if !continues || offset >= text.len() {
                runs.end_run(run_start);
                run_start = runs.symbols.len();
            }
        }
        // `decode` drops an incomplete final group, which must hold no data.
        runs.symbols.extend(RUN_SEPARATOR);
        runs
    }

    fn end_run(&mut self, run_start: usize) {
        if self.symbols.len() - run_start >= MIN_BASE64_SYMBOLS {
            return self.symbols.extend(RUN_SEPARATOR);
        }
        self.symbols.truncate(run_start);
        while self.segments.pop_if(|(symbol_index, _)| *symbol_index >= run_start).is_some() {}
    }

    fn decode_at(&self, alignment: usize) -> Vec<u8> {
        let symbols = &self.symbols[alignment..];
        STANDARD_NO_PAD.decode(&symbols[..symbols.len() / 4 * 4]).expect("whole groups of base64 symbols decode")
    }

    /// A separator maps to the last symbol before it.
    fn get_text_offset(&self, symbol_index: usize) -> usize {
        let (first_index, range) = &self.segments[self.segments.partition_point(|it| it.0 <= symbol_index) - 1];
        (range.start + symbol_index - first_index).min(range.end - 1)
    }
}

/// Measures the whitespace, quotes and comment signs at the start of `text`. Also returns whether they hold a line
/// break or a JSON escape, either of which can interrupt a run.
fn measure_gap(text: &[u8]) -> (usize, bool) {
    let (mut length, mut is_wrap) = (0, false);
    loop {
        match &text[length..] {
            [b'\\', b'n' | b'r', ..] => (length, is_wrap) = (length + 2, true),
            [b'\n' | b'\r', ..] | [b'\\', b'/', ..] => (length, is_wrap) = (length + 1, true),
            // Next to a quote, `+` concatenates string literals and is no symbol.
            [b'"' | b'\'', b' ', b'+', ..] | [b'+', b' ', b'"' | b'\'', ..] => length += 3,
            [b' ' | b'\t' | b'"' | b'\'' | b',' | b'\\' | b'#' | b'*' | b'>', ..] => length += 1,
            _ => return (length, is_wrap),
        }
    }
}
