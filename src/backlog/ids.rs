//! The syntax of item ids.

use crate::model::ItemId;

const MAX_ID_BYTES: usize = 64;
const MAX_SLUG_BYTES: usize = 32;

/// Whether `word` is letters followed by a number: `A1`, `T008b`, `AUTH-3`, `task-7.1`, but not `OAuth2`.
pub(super) fn is_id(word: &str) -> bool {
    let Some(number_start) = word.find(|c: char| c.is_ascii_digit()) else { return false };
    let (letters, number) = word.split_at(number_start);
    let number = number.strip_suffix(|c: char| c.is_ascii_lowercase()).unwrap_or(number);
    let is_single_case =
        !letters.contains(|c: char| c.is_ascii_lowercase()) || !letters.contains(|c: char| c.is_ascii_uppercase());
    word.len() <= MAX_ID_BYTES
        && letters.starts_with(|c: char| c.is_ascii_alphabetic())
        && letters.chars().all(|c| c.is_ascii_alphabetic() || matches!(c, '-' | '_'))
        && (is_single_case || letters.ends_with(['-', '_']))
        && number.split(['.', '-']).all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_digit()))
}

/// Whether `word` is an id, optionally with a ship prefix.
pub(super) fn is_reference(word: &str) -> bool {
    is_id(word) || ItemId::from(word).split_ship_prefix().is_some_and(|(_, id)| is_id(id))
}

/// Whether `word` is a numeric id: `2`, `2.1` or `2.1a`.
pub(super) fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit()) && !word.contains('-') && is_id(&format!("A{word}"))
}

/// Returns `A1` for `**A1:**`, `[A1]` and `` `A1` ``.
pub(super) fn strip_decoration(word: &str) -> &str {
    word.trim_matches(['*', '_', '`', '[', ']', '(', ')', ':', '.', '#', '"', '\''])
}

/// Returns `AUTH` for `AUTH: Sign-in`, `P3` for `P3 Sign-in`, and otherwise the whole `title`.
pub(super) fn derive_heading_id(title: &str) -> String {
    let first = title.split_whitespace().next().map(strip_decoration).filter(|word| is_id(word));
    let label = title.split_once(':').map(|(label, _)| label.trim()).filter(|label| !label.is_empty());
    first.or(label).unwrap_or(title.trim()).to_owned()
}

/// The first words of `title`, in a form that is safe in a branch name and a shell.
pub(super) fn build_slug(title: &str) -> String {
    let mut slug = String::new();
    for word in title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        if !slug.is_empty() && slug.len() + 1 + word.len() > MAX_SLUG_BYTES {
            break;
        }
        slug.extend((!slug.is_empty()).then_some('-'));
        slug.push_str(&word[..word.floor_char_boundary(MAX_SLUG_BYTES)].to_lowercase());
    }
    slug
}
