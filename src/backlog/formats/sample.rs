//! Content tests for format detection.

use std::path::Path;

use crate::backlog::{checkbox::resembles_task, fields, text_edit::split_lines_inclusive};

/// A file or directory whose format is being detected.
pub(in crate::backlog) struct FormatSample<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

/// The number of checkboxes inspected to distinguish Markdown formats.
const SAMPLED_CHECKBOX_COUNT: usize = 200;

impl FormatSample<'_> {
    pub fn has_extension(&self, expected: &str) -> bool {
        self.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(expected))
    }

    pub fn is_json(&self) -> bool {
        let start = self.text.trim_start();
        self.has_extension("json") || (start.starts_with('{') && !self.has_extension("md"))
    }

    /// `pattern` is case-insensitive, and `^` matches at the start of any line.
    pub fn matches_pattern(&self, pattern: &str) -> bool {
        regex::bytes::Regex::new(&format!("(?imR-u){pattern}")).is_ok_and(|regex| regex.is_match(self.text.as_bytes()))
    }

    /// Whether the text is JSON with one of the `|`-separated keys in `names`.
    pub fn has_json_key(&self, names: &str) -> bool {
        self.is_json() && self.matches_pattern(&format!(r#""({names})"\s*:"#))
    }

    /// The first word of each unindented checkbox. Empty if the list uses `after` or `touches`, which makes it native.
    pub fn list_first_words(&self) -> Vec<&str> {
        if self.matches_pattern(r"^[ \t]+[-*+ \t]*(after|touches)\**:")
            && split_lines_inclusive(self.text).any(fields::is_ordering_field)
        {
            return Vec::new();
        }
        let checkboxes =
            split_lines_inclusive(self.text).filter(|line| !line.starts_with([' ', '\t']) && resembles_task(line));
        let words = checkboxes
            .filter_map(|line| line.split_once(']')?.1.trim_start_matches(['*', '\\']).split_whitespace().next());
        words.take(SAMPLED_CHECKBOX_COUNT).collect()
    }

    /// Whether the first word of most checkboxes satisfies `predicate`.
    pub fn has_majority_first_word(&self, predicate: impl Fn(&str) -> bool) -> bool {
        let words = self.list_first_words();
        words.iter().filter(|word| predicate(word)).count() * 2 > words.len()
    }
}
