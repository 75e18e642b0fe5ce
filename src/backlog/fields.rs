//! Parses the `name: value` lines under a checklist item.
//!
//! A misread field would drop a dependency or a `reach`, so a likely typo is an error. Any other
//! `word: text` line is part of the description.

use super::{checkbox::strip_bullet, ids};
use crate::{
    model::{Item, Reach},
    util::text::find_closest_match,
};

const FIELD_NAMES: [&str; 5] = ["after", "touches", "priority", "reach", "tier"];
/// Common words within one edit of a field name.
const NON_TYPO_WORDS: [&str; 10] =
    ["react", "each", "teach", "beach", "breach", "alter", "timer", "tie", "tree", "tiers"];
/// Other tools' names for `after`.
const AFTER_SYNONYMS: [&str; 8] =
    ["depends", "depends on", "dependson", "dependencies", "deps", "needs", "requires", "blocked by"];
const MAX_PATTERN_BYTES: usize = 1024;
/// Bounds the search for the first word after a colon, so that a line of colons takes linear time.
const FIRST_WORD_BYTES: usize = 128;

/// A message and its hint.
type FieldError = (String, String);

/// Applies `line` to `item` if it is a field, and returns whether it is one.
pub(super) fn apply_field_line(item: &mut Item, line: &str) -> Result<bool, FieldError> {
    let Some((name, value)) = split_field(line) else { return reject_prerequisite_without_colon(line).map(|()| false) };
    if !FIELD_NAMES.contains(&name.as_str()) {
        return reject_misspelled_field(&name, value).map(|()| false);
    }
    // `After: the page loads` is prose, paired with a `Before:` line.
    if name == "after"
        && strip_bullet(line.trim_start()).is_none()
        && line.trim_start().starts_with("After")
        && !split_ids(value).any(ids::is_reference)
    {
        return Ok(false);
    }
    reject_embedded_field(value)?;
    let value = &*strip_parenthesized_comments(value);
    if value.is_empty() {
        let hint = "Write the value on the same line, separating several with commas";
        return Err((format!("`{name}` has no value"), hint.into()));
    }
    let build_error = |expected: &str| (format!("invalid value {value:?} for `{name}`"), format!("Write {expected}"));
    let word = value.trim_matches(['`', '*', '"', '\'', '.']).to_lowercase();
    match name.as_str() {
        "after" => {
            item.waits_for_earlier_items = false;
            item.after.extend(split_ids(value).map(Into::into));
        }
        "touches" => {
            item.waits_for_earlier_items = false;
            for path in split_paths(value) {
                if path.len() > MAX_PATTERN_BYTES || path.split('/').any(|name| name == "..") {
                    return Err(build_error("paths relative to the repository root, each under 1 KiB"));
                }
                item.touches.push(path);
            }
        }
        "priority" => {
            item.priority = parse_priority(&word)
                .ok_or_else(|| build_error("an integer (lower runs first), or high, medium or low"))?
        }
        "reach" if word == "deploy" => item.reach = Reach::Deploy,
        "reach" if word == "repo" => {}
        "reach" => return Err(build_error("repo or deploy")),
        "tier" if matches!(word.as_str(), "cheap" | "frontier") => item.tier = Some(word),
        "tier" => return Err(build_error("cheap or frontier")),
        _ => return Ok(false),
    }
    Ok(true)
}

/// For generated checklists, where `Priority: must have` is prose: applies `line` only if it is a valid field.
pub(super) fn apply_unambiguous_field(item: &mut Item, line: &str) -> bool {
    let mut scratch_item = Item::new("".into(), "".into(), String::new());
    let is_valid = split_field(line).is_some_and(|(name, _)| FIELD_NAMES.contains(&name.as_str()))
        && apply_field_line(&mut scratch_item, line) == Ok(true)
        && scratch_item.after.iter().all(|id| ids::is_reference(id) || ids::is_number(id));
    is_valid && apply_field_line(item, line) == Ok(true)
}

/// Whether `line` sets `touches`, or `after` with an id.
pub(super) fn is_ordering_field(line: &str) -> bool {
    split_field(line)
        .is_some_and(|(name, value)| name == "touches" || (name == "after" && is_unambiguous_field(&name, value)))
}

/// Whether `line`, which is outside any item, was intended as a field.
pub(super) fn is_field(line: &str, follows_item: bool) -> bool {
    let is_nested = strip_bullet(line.trim_start()).is_some() || line.starts_with([' ', '\t']);
    split_field(line).is_some_and(|(name, value)| {
        (is_nested && follows_item && FIELD_NAMES.contains(&name.as_str())) || is_unambiguous_field(&name, value)
    })
}

/// Whether `value` shows that a field is intended, regardless of the line's position.
fn is_unambiguous_field(name: &str, value: &str) -> bool {
    let first_word = || split_ids(value).next().unwrap_or_default();
    (name == "reach" && first_word().eq_ignore_ascii_case("deploy"))
        || (name == "after" && ids::is_reference(first_word()))
}

/// Rejects a field inside `text`, which is a title or another field's value.
pub(super) fn reject_embedded_field(text: &str) -> Result<(), FieldError> {
    for (colon, _) in text.match_indices(':') {
        let name = text[..colon].rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
        let is_delimited =
            text[..colon].trim_end_matches(char::is_alphabetic).trim_end().ends_with(['(', '[', ',', ';']);
        let value = &text[colon + 1..text.floor_char_boundary(colon + 1 + FIRST_WORD_BYTES)];
        if is_unambiguous_field(&name, value) || (is_delimited && FIELD_NAMES.contains(&name.as_str())) {
            let hint = "Put each field on its own indented line";
            return Err((format!("inline field `{name}:` is not supported"), hint.into()));
        }
    }
    Ok(())
}

fn reject_prerequisite_without_colon(line: &str) -> Result<(), FieldError> {
    let words = strip_bullet(line.trim_start()).unwrap_or_default().trim().to_lowercase();
    let rest = ["after "].iter().chain(&AFTER_SYNONYMS).find_map(|name| words.strip_prefix(name));
    match rest.is_some_and(|rest| split_ids(rest).next().is_some() && split_ids(rest).all(ids::is_reference)) {
        true => Err(("prerequisite is not written as a field".into(), "Write `- after: ID`".into())),
        false => Ok(()),
    }
}

/// Removes parenthesized remarks, as in `src/a.rs (new file)`. Parentheses with no preceding space belong to a path, as in `app/(shop)`.
fn strip_parenthesized_comments(value: &str) -> String {
    let mut parts = value.split(" (");
    let first = parts.next().unwrap_or_default();
    parts
        .map(|part| part.split_once(')').map_or("", |(_, rest)| rest))
        .fold(first.to_owned(), |kept, rest| kept + rest)
        .trim()
        .to_owned()
}

/// Splits `line` into a lowercase name and a value, removing Markdown emphasis.
fn split_field(line: &str) -> Option<(String, &str)> {
    let line = line.trim_start();
    let line = strip_bullet(line).filter(|rest| rest.starts_with(char::is_whitespace)).unwrap_or(line);
    let (name, value) = line.split_once([':', '：', '='])?;
    let (name, value) = (name.trim(), value.split("<!--").next().unwrap_or_default());
    let emphasis = &name[..name.len() - name.trim_start_matches(['*', '_']).len()];
    let value = if name.ends_with(emphasis) { value } else { value.strip_prefix(emphasis).unwrap_or(value) };
    let name = name.trim_matches(['*', '_', '`']).to_lowercase().replace(['_', '-'], " ");
    (name.len() <= 16).then_some((name, value.trim()))
}

fn reject_misspelled_field(name: &str, value: &str) -> Result<(), FieldError> {
    let suggestion = match name {
        _ if NON_TYPO_WORDS.contains(&name) => None,
        "touch" | "touchpoints" => Some("touches"),
        _ if AFTER_SYNONYMS.contains(&name) => {
            split_ids(value).next().is_some_and(ids::is_reference).then_some("after")
        }
        _ => find_closest_match(name, FIELD_NAMES),
    };
    suggestion.map_or(Ok(()), |suggestion| {
        Err((format!("unknown field `{name}`"), format!("Did you mean `{suggestion}`? If it is prose, reword it")))
    })
}

fn is_placeholder(word: &str) -> bool {
    ["", "-", "—", "none", "nothing", "n/a"].iter().any(|placeholder| word.eq_ignore_ascii_case(placeholder))
}

fn split_ids(value: &str) -> impl Iterator<Item = &str> {
    let words = value.split(|c: char| c.is_whitespace() || matches!(c, ',' | ';')).map(ids::strip_decoration);
    words.filter(|word| !is_placeholder(word) && !matches!(*word, "and" | "&"))
}

/// Splits `value` at commas and whitespace, except inside quotes, backticks or a glob's braces.
fn split_paths(value: &str) -> Vec<String> {
    let bracketed = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let (mut paths, mut path) = (Vec::new(), String::new());
    let (mut is_quoted, mut brace_depth) = (false, 0usize);
    for c in bracketed.filter(|inside| !inside.contains(['[', ']'])).unwrap_or(value).chars() {
        match c {
            '`' | '"' | '\'' | '“' | '”' => is_quoted = !is_quoted,
            _ if !is_quoted && brace_depth == 0 && (c.is_whitespace() || matches!(c, ',' | ';')) => {
                paths.push(std::mem::take(&mut path))
            }
            _ if brace_depth > 0 && c == ' ' => {}
            _ => {
                brace_depth = (brace_depth + usize::from(c == '{')).saturating_sub(usize::from(c == '}'));
                path.push(if c == '\\' { '/' } else { c });
            }
        }
    }
    paths.push(path);
    paths.retain(|path| !is_placeholder(path) && path != "and");
    paths
}

pub(super) fn parse_priority(word: &str) -> Option<u32> {
    match word {
        "critical" | "urgent" => Some(0),
        "high" => Some(1),
        "medium" | "normal" => Some(2),
        "low" => Some(3),
        _ => word.trim_start_matches('p').parse().ok(),
    }
}
