//! Decoding, sanitizing, truncating and hashing text.

use std::borrow::Cow;

use regex::bytes::{Regex, RegexBuilder};
use sha2::{Digest, Sha256};

/// Compiles a constant `pattern` with ASCII-only classes. Panics if it is invalid.
pub fn compile_pattern(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("a constant pattern compiles")
}

/// Decodes a user's file: UTF-8, or UTF-16 with a BOM. The BOM is removed, and invalid bytes become U+FFFD.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// As [`decode_text`], but `None` if `bytes` has an invalid sequence.
pub fn decode_text_strictly(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then_some(text)
}

/// Replaces control and bidirectional override characters with U+FFFD. Newlines and tabs stay; `\r` is removed.
pub fn sanitize_text(text: &str) -> String {
    let is_bidi_control = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .filter(|&c| c != '\r')
        .map(|c| match c {
            '\n' | '\t' => c,
            _ if c.is_control() || is_bidi_control(c) => '\u{fffd}',
            _ => c,
        })
        .collect()
}

/// The sanitized text on one line of at most `width` characters.
pub fn truncate_to_line(text: &str, width: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| std::iter::once(' ').chain(word.chars()));
    let mut chars: Vec<char> = words.skip(1).take(width.saturating_add(1)).collect();
    if chars.len() > width {
        chars.truncate(width.saturating_sub(1));
        chars.push('…');
    }
    sanitize_text(&String::from_iter(chars))
}

/// Keeps about `limit` bytes: a quarter from the start, and the rest from the end, where failures are reported.
pub fn truncate_middle(text: &str, limit: usize) -> String {
    let text = text.trim();
    if text.len() <= limit {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(limit / 4);
    let tail = text.ceil_char_boundary(text.len() - limit / 4 * 3);
    format!("{}\n[… {} bytes left out …]\n{}", &text[..head], tail - head, &text[tail..])
}

/// `1 item`, `2 items`.
pub fn pluralize(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first six names, and the count of the rest.
pub fn format_truncated_list<T: std::fmt::Display>(names: &[T]) -> String {
    const MAX_NAME_COUNT: usize = 6;
    let shown: Vec<String> = names.iter().take(MAX_NAME_COUNT).map(T::to_string).collect();
    match names.len().saturating_sub(MAX_NAME_COUNT) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Sixteen hexadecimal digits that identify a list of parts. Commits and the ledger store these.
pub fn compute_digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..8])
}

/// The entry of `known` that `typed` most likely misspells, by edit distance.
pub fn find_closest_match<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    known
        .into_iter()
        .map(|word| (strsim::damerau_levenshtein(&typed, &word.to_lowercase()), word))
        .filter(|(distance, word)| *distance <= 1 + word.len() / 6)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, word)| word)
}

/// A final `*` in a pattern matches any suffix.
pub fn matches_any_pattern<'a>(name: &str, patterns: impl IntoIterator<Item = &'a str>) -> bool {
    patterns
        .into_iter()
        .any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)))
}
