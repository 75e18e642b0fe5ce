//! An item's position in a Markdown plan. It distinguishes a new plan's item from an old one with the same key.
//!
//! It is serialized as `PATH/HEADINGS/ITEMS`, each a comma-separated list: the headings above the item, and a bottom-k
//! sample of the file's headings and of its item keys. A sample is exact up to `SAMPLE_SIZE` entries. `/id` follows
//! for an item with an explicit id.

use std::collections::BTreeSet;

use super::ItemKey;
use crate::util::text::compute_digest;

const SAMPLE_SIZE: usize = 24;
const DIGEST_LENGTH: usize = 6;
/// Two plans can share fewer items than this by coincidence, such as "Add tests" and "Update the docs".
const MIN_DISTINCTIVE_ITEM_COUNT: usize = 3;
/// Shorter words that differ in one letter are usually two words, such as "cart" and "card".
const MIN_SUBSTITUTION_WORD_LENGTH: usize = 6;
/// Prefixes a word that has no near spellings, such as a number.
const EXACT_PREFIX: char = '=';

/// The part of a section that all items of one file share.
#[derive(Debug)]
pub struct PlanSample(String);

impl PlanSample {
    pub fn new<'a>(headings: impl Iterator<Item = &'a str>, keys: impl Iterator<Item = &'a ItemKey>) -> Self {
        let headings = serialize_sample(headings.map(|title| shorten_digest(&encode_heading(title))).collect());
        Self(format!("{headings}/{}", serialize_sample(keys.map(|key| shorten_digest(key)).collect())))
    }

    /// `path` has the titles of the headings above the item.
    pub fn serialize_section<'a>(&self, path: impl Iterator<Item = &'a str>, has_id: bool) -> String {
        let suffix = if has_id { "/id" } else { "" };
        format!("{}/{}{suffix}", path.map(encode_heading).collect::<Vec<_>>().join(","), self.0)
    }
}

fn shorten_digest(text: &str) -> String {
    compute_digest([text])[..DIGEST_LENGTH].to_owned()
}

fn serialize_sample(digests: BTreeSet<String>) -> String {
    digests.into_iter().take(SAMPLE_SIZE).collect::<Vec<_>>().join(",")
}

/// Ignores letter case, punctuation and emoji. Each letter becomes one hex digit, which keeps edit distances and does
/// not put the title in a commit message.
fn encode_heading(title: &str) -> String {
    let encode_word =
        |word: String| match (3..=20).contains(&word.len()) && word.bytes().all(|it| it.is_ascii_alphabetic()) {
            true => word.bytes().map(|letter| format!("{:x}", letter % 16)).collect(),
            false => format!("{EXACT_PREFIX}{}", shorten_digest(&word)),
        };
    let words = title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).map(encode_word).collect::<Vec<_>>().join("-")
}

struct Section<'a> {
    path: Vec<&'a str>,
    headings: BTreeSet<&'a str>,
    items: BTreeSet<&'a str>,
    has_id: bool,
}

impl<'a> Section<'a> {
    fn from_serialized(serialized: &'a str) -> Option<Self> {
        let mut lists = serialized.split('/').map(|list| list.split(','));
        Some(Self {
            path: lists.next()?.collect(),
            headings: lists.next()?.collect(),
            items: lists.next()?.collect(),
            has_id: lists.next().is_some(),
        })
    }

    /// Whether this file has an item that `other` lacks. A full sample omits the digests above its last.
    fn has_item_missing_from(&self, other: &Self) -> bool {
        let upper_bound = other.items.last().filter(|_| other.items.len() == SAMPLE_SIZE);
        self.items.difference(&other.items).any(|item| upper_bound.is_none_or(|bound| item < bound))
    }

    fn has_path_in_file_of(&self, other: &Self) -> bool {
        self.path.iter().all(|heading| other.headings.contains(&*shorten_digest(heading)))
    }

    fn is_subpath_of(&self, other: &Self) -> bool {
        self.path.iter().all(|heading| other.path.contains(heading))
    }

    fn list_words(&self) -> Vec<&'a str> {
        self.path.iter().flat_map(|heading| heading.split('-')).collect()
    }
}

fn is_near_spelling(old: &str, new: &str) -> bool {
    let is_substitution = strsim::hamming(old, new).is_ok_and(|distance| distance == 1);
    old == new
        || (![old, new].iter().any(|word| word.starts_with(EXACT_PREFIX))
            && strsim::osa_distance(old, new) == 1
            && (!is_substitution || old.len() >= MIN_SUBSTITUTION_WORD_LENGTH))
}

/// Whether an item that was built in the `old` section is the same item in the `new` one. An empty section is unknown,
/// and matches any. In an ambiguous case it is false, since a second build costs less than a wrong completion mark.
pub(super) fn is_same_plan(old: &str, new: &str) -> bool {
    let Some((old, new)) = Section::from_serialized(old).zip(Section::from_serialized(new)) else { return true };
    if old.path == new.path {
        return true;
    }
    let (has_removed_item, has_added_item) = (old.has_item_missing_from(&new), new.has_item_missing_from(&old));
    if old.is_subpath_of(&new) || new.is_subpath_of(&old) {
        return !(has_removed_item && has_added_item);
    }
    if has_removed_item {
        return false;
    }
    let is_moved = old.has_path_in_file_of(&new) || new.has_path_in_file_of(&old);
    let (old_words, new_words) = (old.list_words(), new.list_words());
    let is_respelled = old_words.len() == new_words.len()
        && old_words.iter().zip(&new_words).all(|(old, new)| is_near_spelling(old, new));
    // "Release 1" and "Release 2" are two plans, whichever items they share.
    let keeps_exact_words = old_words.iter().all(|word| !word.starts_with(EXACT_PREFIX) || new_words.contains(word));
    let is_extended = has_added_item
        && (old_words.iter().all(|word| new_words.contains(word))
            || (keeps_exact_words && old.items.len() >= MIN_DISTINCTIVE_ITEM_COUNT));
    // Plans reuse ids, whereas an unchanged list of bare titles is one plan under a new name.
    let is_renamed = !has_added_item && !new.has_id && keeps_exact_words;
    is_moved || is_respelled || is_extended || is_renamed
}
