//! The prompt of a build or repair job.

use std::{fmt::Write, path::Path};

use super::sections::{RelatedItem, append_section, describe_item, fence_text, format_conflicting_items, format_seat};
use crate::{
    model::{AdviceState, BranchNotes, Failure, Item, Prerequisite, RelayCredential},
    util::text::format_truncated_list,
};

const MAX_PREREQUISITE_COUNT: usize = 50;

pub(crate) struct BuildPrompt<'a> {
    pub item: &'a Item,
    /// The attempt's number, if the worktree contains an earlier attempt's work.
    pub resumed_attempt: Option<u32>,
    pub branch: &'a str,
    /// The paths where the earlier work conflicts with the tip.
    pub conflict_paths: &'a [String],
    pub notes: &'a BranchNotes,
    /// Why the previous attempt did not land.
    pub failure: Option<&'a Failure>,
    pub setup_failure: Option<&'a Failure>,
    pub prerequisites: Vec<RelatedItem<'a>>,
    /// Set for a repair.
    pub conflicting_items: Option<Vec<RelatedItem<'a>>>,
    pub advice: &'a AdviceState,
    pub worktree: &'a Path,
    pub port: u16,
    pub verify: Option<&'a str>,
    pub is_reviewed: bool,
    pub seat: Option<&'a RelayCredential>,
}

impl BuildPrompt<'_> {
    pub fn render_prompt(&self) -> String {
        let mut sections = describe_item(self.item);
        append_section(&mut sections, "What it builds on", &self.format_prerequisites());
        append_section(&mut sections, "Earlier work on this item", &self.format_history());
        append_section(&mut sections, "This is a repair", &self.format_repair());
        append_section(
            &mut sections,
            "A mediator's brief of both sides",
            self.advice.mediator_summary.as_deref().unwrap_or_default(),
        );
        let guidance =
            self.advice.guidance.as_ref().map(|it| format!("It adds nothing to what the item asks.\n\n{it}"));
        append_section(&mut sections, "Guidance from the captain", &guidance.unwrap_or_default());
        append_section(&mut sections, "Your part", &self.format_part());
        if let Some(Failure { summary, evidence }) = self.setup_failure {
            append_section(
                &mut sections,
                "The worktree is not ready",
                &format!("Before you started, {summary}:\n\n{}", fence_text(evidence)),
            );
        }
        if let Some(seat) = self.seat {
            append_section(
                &mut sections,
                "The server",
                &format!("{}{}", format_seat(self.item, seat), include_str!("templates/seat.md")),
            );
        }
        let verify = self.verify.map(|command| {
            format!("This must pass on your work, so run it before you finish:\n\n{}\n\n", fence_text(command))
        });
        let review = if self.is_reviewed {
            "A judge who sees only the item and your diff decides whether it lands."
        } else {
            "Your work lands with no review."
        };
        format!(
            include_str!("templates/build.md"),
            id = self.item.id,
            title = self.item.title,
            sections = sections,
            tree = self.worktree.display(),
            branch = self.branch,
            port = self.port,
            checks = verify.unwrap_or_default() + review,
        )
    }

    fn format_prerequisites(&self) -> String {
        let mut text = String::new();
        for (Prerequisite { item, landing, summary }, paths) in self.prerequisites.iter().take(MAX_PREREQUISITE_COUNT) {
            let _ = match landing {
                Some(landing) if landing.unchanged => {
                    writeln!(text, "- {} {}: it needed no edit.", item.id, item.title)
                }
                Some(landing) => writeln!(
                    text,
                    "- {} {}: landed as {}, changing {}.",
                    item.id,
                    item.title,
                    landing.commit.as_short(),
                    format_truncated_list(paths)
                ),
                None => writeln!(text, "- {} {}: done before this wave.", item.id, item.title),
            };
            if let Some(summary) = summary.as_ref().filter(|summary| !summary.is_empty()) {
                let _ = writeln!(text, "  Its author said:\n  > {}", summary.replace('\n', "\n  > "));
            }
        }
        if let omitted_count @ 1.. = self.prerequisites.len().saturating_sub(MAX_PREREQUISITE_COUNT) {
            let _ = writeln!(text, "- and {omitted_count} more, which `git log` shows.");
        }
        text
    }

    fn format_repair(&self) -> String {
        let Some(conflicting_items) =
            self.conflicting_items.as_ref().filter(|it| !it.is_empty() || !self.conflict_paths.is_empty())
        else {
            return String::new();
        };
        format!(
            "The earlier work clashes with work that has landed since, which the worktree now holds too. \
             Make both work as their items intend, and undo neither.\n\n{}`git log` shows all that has landed.",
            format_conflicting_items(conflicting_items)
        )
    }

    fn format_part(&self) -> String {
        let AdviceState { parts, parts_built, .. } = self.advice;
        let Some(part) = parts.get(*parts_built) else { return String::new() };
        let later_titles: Vec<&str> = parts[parts_built + 1..].iter().map(|part| &*part.title).collect();
        let rest = match later_titles.is_empty() {
            true => "It is the last, so the whole item must be done when you finish.".into(),
            false => {
                format!("Later jobs do the rest ({}), and checks are run only after the last.", later_titles.join("; "))
            }
        };
        format!(
            "The item is built in {} parts. Do only this one. {rest}\n\n{}\n\n{}",
            parts.len(),
            part.title,
            part.description
        )
    }

    fn format_history(&self) -> String {
        let mut text = String::new();
        if let Some(attempt) = self.resumed_attempt {
            let _ = writeln!(
                text,
                "This is attempt {attempt}. The worktree already holds the earlier work (see `git log`): go on from it.\n"
            );
        }
        if let Some(Failure { summary, evidence }) = self.failure {
            let _ = writeln!(
                text,
                "The last attempt did not land: {summary}.\n\n{}\n",
                if evidence.is_empty() { String::new() } else { fence_text(evidence) }
            );
        }
        if self.notes.has_extra_commits {
            text += "Earlier work that was not in the files, such as a stash or another worktree, is in the commits that \
                     `git log --grep='^Set aside'` lists.\n\n";
        }
        if !self.notes.ignored.excluded.is_empty() {
            let _ = writeln!(
                text,
                "An earlier attempt wrote {}, which git ignores. No check sees such a file, and it does not land. \
                 If the item needs one, write it again and add an exception to `.gitignore`.\n",
                format_truncated_list(&self.notes.ignored.excluded)
            );
        }
        if !self.conflict_paths.is_empty() {
            let _ = writeln!(
                text,
                "That work conflicts with what has landed since, in: {}. Resolve each conflict so that both changes work, and leave no marker. \
                 Where a file has no markers, its two versions are in HEAD^1 (yours) and HEAD^2.",
                self.conflict_paths.join(", ")
            );
        }
        text
    }
}
