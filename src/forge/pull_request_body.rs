//! The generated section of a pull request's body, and its title. People also edit both.
//!
//! The section lies between two HTML comments. The first holds digests of the title and text that gbfleet last
//! wrote, so a manual edit does not trigger an update, and a fresh clone needs no stored state.

use super::pull_requests::PullRequestDraft;
use crate::util::text::{compute_digest, sanitize_text, truncate_to_line};

const BEGIN_MARKER: &str = "<!-- gbfleet:begin ";
const END_MARKER: &str = "<!-- gbfleet:end -->";
const TRUNCATION_NOTICE: &str = "\n\n[… the rest does not fit here …]";

/// In characters. The body is truncated by bytes, which is conservative.
#[derive(Clone, Copy)]
pub(super) struct LengthLimits {
    pub(super) title: usize,
    pub(super) body: usize,
}

/// A field that is `None` is left unchanged.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct PullRequestEdit {
    pub(super) title: Option<String>,
    pub(super) body: Option<String>,
}

pub(super) struct PullRequestBody {
    title: String,
    text: String,
    max_length: usize,
}

impl PullRequestBody {
    pub fn new(draft: &PullRequestDraft, limits: LengthLimits) -> Self {
        let title = if draft.title.trim().is_empty() { &draft.head } else { &draft.title };
        // An item's text may quote a marker.
        let text = sanitize_text(draft.body.trim()).replace("<!-- gbfleet:", "<!-- gbfleet :");
        Self { title: truncate_to_line(title, limits.title), text, max_length: limits.body }
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    pub fn format_body(&self) -> String {
        self.insert_section("", &self.text, "")
    }

    /// Returns the edit that updates a pull request whose body is `current_body`.
    pub fn compute_edit(&self, current_body: &str) -> PullRequestEdit {
        let Some((before, digests, inside, after)) = split_at_markers(current_body) else {
            // A person opened or rewrote the pull request, so its title is preserved too.
            let before =
                if current_body.trim().is_empty() { String::new() } else { format!("{}\n\n", current_body.trim_end()) };
            return PullRequestEdit {
                title: None,
                body: Some(self.insert_section(&before, &self.text, "")).filter(|new| self.is_within_limit(new)),
            };
        };
        let (title_digest, text_digest) = digests.split_once(' ').unwrap_or_default();
        let (has_new_title, has_new_text) =
            (title_digest != compute_digest([&self.title]), text_digest != compute_digest([&self.text]));
        let text = if has_new_text { &self.text } else { inside.trim() };
        PullRequestEdit {
            title: has_new_title.then(|| self.title.clone()),
            body: (has_new_title || has_new_text)
                .then(|| self.insert_section(before, text, after))
                .filter(|new| self.is_within_limit(new)),
        }
    }

    fn is_within_limit(&self, body: &str) -> bool {
        body.chars().count() <= self.max_length
    }

    /// Only `text` is truncated, never `before` or `after`.
    fn insert_section(&self, before: &str, text: &str, after: &str) -> String {
        let opening =
            format!("{before}{BEGIN_MARKER}{} {} -->\n", compute_digest([&self.title]), compute_digest([&self.text]));
        let closing = format!("\n{END_MARKER}{after}");
        let available_bytes = self.max_length.saturating_sub(opening.len() + closing.len());
        if text.len() <= available_bytes {
            return format!("{opening}{text}{closing}");
        }
        let kept = &text[..text.floor_char_boundary(available_bytes.saturating_sub(TRUNCATION_NOTICE.len()))];
        format!("{opening}{kept}{TRUNCATION_NOTICE}{closing}")
    }
}

/// Returns the text before the section, its digests, its content, and the text after it.
fn split_at_markers(body: &str) -> Option<(&str, &str, &str, &str)> {
    // Searches from the end: a section that lost its end marker counts as manual text, and a new one follows it.
    let (before, rest) = body.rsplit_once(BEGIN_MARKER)?;
    let (digests, rest) = rest.split_once(" -->")?;
    let (inside, after) = rest.split_once(END_MARKER)?;
    Some((before, digests, inside, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_body(title: &str, body: &str) -> PullRequestBody {
        let draft =
            PullRequestDraft { head: "gb/wave-A1".into(), base: "main".into(), title: title.into(), body: body.into() };
        PullRequestBody::new(&draft, LengthLimits { title: 20, body: 400 })
    }

    #[test]
    fn manual_edits_cause_no_update() {
        let edited = format!("Note\n{}\nThanks", create_body("A1", "one").format_body().replace("one", "ticked"));
        let edited = edited.replace('\n', "\r\n");
        assert_eq!(create_body("A1", "one").compute_edit(&edited), PullRequestEdit::default());
        let retitled = create_body("A2", "one").compute_edit(&edited);
        assert_eq!(retitled.title.as_deref(), Some("A2"));
        assert!(retitled.body.unwrap().contains("ticked"));
    }

    #[test]
    fn new_text_replaces_only_the_generated_section() {
        let edited = format!("Note\n{}\nThanks", create_body("A1", &format!("one {END_MARKER} more")).format_body());
        let new = create_body("A1", "two");
        assert_eq!(
            new.compute_edit(&edited),
            PullRequestEdit { title: None, body: Some(format!("Note\n{}\nThanks", new.format_body())) }
        );
    }

    #[test]
    fn section_is_appended_once_if_markers_are_missing() {
        let generated = create_body("A1", "one");
        for manual_body in ["Mine".to_owned(), generated.format_body().replace(END_MARKER, "Mine")] {
            let body = format!("{manual_body}\n\n{}", generated.format_body());
            assert_eq!(generated.compute_edit(&manual_body), PullRequestEdit { title: None, body: Some(body.clone()) });
            assert_eq!(generated.compute_edit(&body), PullRequestEdit::default());
        }
    }

    #[test]
    fn only_generated_text_is_truncated() {
        let long = create_body(&"é".repeat(50), &"é".repeat(500));
        assert_eq!(long.title().chars().count(), 20);
        assert!(long.format_body().len() <= 400 && long.format_body().contains(TRUNCATION_NOTICE));
        assert_eq!(long.compute_edit(&long.format_body()), PullRequestEdit::default());
        assert_eq!(long.compute_edit(&"x".repeat(390)), PullRequestEdit::default());
    }
}
