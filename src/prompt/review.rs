//! The prompts of judges: the review of one change, and the comparison of two.

use std::path::{Path, PathBuf};

use super::sections::{MAX_DESCRIPTION_BYTES, append_section, describe_item, fence_text, format_seat};
use crate::{
    model::{BaselineCheck, Failure, IgnoredFiles, Item, RelayCredential},
    util::text::truncate_middle,
};

const NO_CHANGE: &str =
    "There is no change: the author claims that the item needs no edit. Approve only if you can see that to be true.";
/// A larger patch is not included in the prompt. The judge gets its path instead.
pub(crate) const MAX_PATCH_BYTES: usize = 300 << 10;

#[derive(Debug)]
pub(crate) enum PresentedChange {
    Patch(String),
    TooLarge { summary: String, file: PathBuf },
}

impl PresentedChange {
    fn render_change(&self) -> String {
        match self {
            Self::Patch(patch) => fence_text(patch),
            Self::TooLarge { summary, file } => format!(
                "The patch is too large to show here. Read all of it in {}. In summary:\n\n{}",
                file.display(),
                fence_text(&truncate_middle(summary, MAX_PATCH_BYTES))
            ),
        }
    }
}

pub(crate) struct ReviewPrompt<'a> {
    pub item: &'a Item,
    /// `None` for a judge that cannot read files.
    pub worktree: Option<&'a Path>,
    pub verify: Option<&'a str>,
    /// `None` if the builder reported that the item needs no edit.
    pub change: Option<PresentedChange>,
    pub weakening_signs: &'a [String],
    pub baseline: Option<&'a BaselineCheck>,
    pub ignored: &'a IgnoredFiles,
    pub seat: Option<&'a RelayCredential>,
    pub has_write_tools: bool,
}

impl ReviewPrompt<'_> {
    pub fn render_prompt(&self) -> String {
        let Self { item, worktree, verify, change, .. } = self;
        let mut sections = describe_item(item);
        if let Some(seat) = self.seat {
            let sabotage = if self.has_write_tools { include_str!("templates/sabotage.md") } else { "" };
            append_section(
                &mut sections,
                "The server",
                &format!(
                    "{}Your verdict below is passed on to it, or you may call sign_off or bounce yourself.\n\n{sabotage}",
                    format_seat(item, seat)
                ),
            );
        }
        if !self.weakening_signs.is_empty() {
            let body = format!(
                "Send it back unless the item calls for each of these.\n\n{}",
                fence_text(&self.weakening_signs.join("\n"))
            );
            append_section(&mut sections, "Signs that the change weakens a check", &body);
        }
        append_section(
            &mut sections,
            "The base's version of the check",
            &self.baseline.map_or_default(format_baseline),
        );
        append_section(&mut sections, "Files that git ignores", &format_ignored_files(self.ignored));
        format!(
            include_str!("templates/review.md"),
            id = item.id,
            title = item.title,
            sections = sections,
            files = worktree.map_or_default(|worktree| {
                let edits = if self.has_write_tools {
                    "No edit of yours is kept."
                } else {
                    "Read what you need, and edit nothing."
                };
                format!(" The files in your working directory, {}, include the change. {edits}", worktree.display())
            }),
            verify = format_check_status(*verify),
            change = change.as_ref().map_or(NO_CHANGE.into(), PresentedChange::render_change),
        )
    }
}

fn format_baseline(BaselineCheck { files, failure }: &BaselineCheck) -> String {
    let result = match failure {
        None => "It passes.".to_owned(),
        Some(Failure { summary, evidence }) => format!(
            "It FAILS: {summary}. Send the change back unless the item calls for what makes it fail.\n\n{}",
            fence_text(evidence)
        ),
    };
    format!(
        "The check was also run with the base's version of these files:\n\n{}\n\n{result}",
        fence_text(&files.join("\n"))
    )
}

fn format_ignored_files(ignored: &IgnoredFiles) -> String {
    let lists = [
        (
            "The author wrote these, and they are not part of the change. Send it back if the item needs one:",
            &ignored.excluded,
        ),
        (
            "The author added these with `git add --force`. Send it back unless the item calls for that:",
            &ignored.force_added,
        ),
    ];
    let format_list = |(text, paths): &(&str, &Vec<String>)| {
        format!("{text}\n\n{}\n\n", fence_text(&truncate_middle(&paths.join("\n"), MAX_DESCRIPTION_BYTES)))
    };
    lists.iter().filter(|(_, paths)| !paths.is_empty()).map(format_list).collect()
}

fn format_check_status(verify: Option<&str>) -> String {
    verify.map_or("No check was run.".into(), |command| format!("The project's check, `{command}`, passes."))
}

pub(crate) fn render_comparison_prompt(item: &Item, verify: Option<&str>, changes: &[PresentedChange]) -> String {
    let mut sections = describe_item(item);
    for (name, change) in ["A", "B"].iter().zip(changes) {
        append_section(
            &mut sections,
            &format!("Change {name}"),
            &format!("{}\n\n{}", format_check_status(verify), change.render_change()),
        );
    }
    format!(include_str!("templates/compare.md"), id = item.id, title = item.title, sections = sections)
}
