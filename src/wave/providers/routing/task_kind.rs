//! Classifies an item as a kind of task, by fixed rules over its title, description and paths.

use crate::model::{Item, TaskKind};

const QUESTION_VERBS: &str = "explain why what how which where investigate research compare summarise summarize audit";
const DOCUMENTATION_VERBS: &str = "document describe proofread";
const LARGE_CHANGE_VERBS: &str = "implement refactor migrate rewrite redesign port integrate overhaul";
const MAX_SMALL_DESCRIPTION_BYTES: usize = 1500;
const MIN_LARGE_PATH_COUNT: usize = 5;

pub fn classify_item(item: &Item) -> TaskKind {
    let title = item.title.to_lowercase();
    let verb = title.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()).unwrap_or_default();
    let starts_with_verb = |verbs: &str| verbs.split(' ').any(|known| known == verb);
    let is_documentation =
        |path: &String| path.starts_with("docs") || [".md", ".rst", ".adoc"].iter().any(|end| path.ends_with(end));
    if starts_with_verb(QUESTION_VERBS) || title.ends_with('?') {
        TaskKind::Qa
    } else if starts_with_verb(DOCUMENTATION_VERBS)
        || (!item.touches.is_empty() && item.touches.iter().all(is_documentation))
    {
        TaskKind::Docs
    } else if starts_with_verb(LARGE_CHANGE_VERBS)
        || item.description.len() > MAX_SMALL_DESCRIPTION_BYTES
        || item.touches.len() >= MIN_LARGE_PATH_COUNT
    {
        TaskKind::CodeLarge
    } else {
        TaskKind::CodeSmall
    }
}
