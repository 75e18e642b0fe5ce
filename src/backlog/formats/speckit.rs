//! Spec Kit: `T012 [P] [US1] text`, in phases.
//!
//! Tasks run in order, except that adjacent `[P]` tasks run in parallel. Phases run in order too, except that
//! user stories run in parallel unless the file's prose may define an order for them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, LazyLock},
};

use regex::bytes::Regex;

use super::{
    common::{build_label_prd, build_phase},
    definition::{BacklogFormat, CHECKLIST},
};
use crate::{
    backlog::{
        dialect::MarkdownDialect, error::ParseError, ids, input::ParseInput, markdown, parsed_item::ParsedItem,
        text_edit::split_lines_inclusive,
    },
    model::{BacklogPhase, Item, ItemId, Prd},
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "Spec Kit",
    known_paths: &["specs/*/tasks.md"],
    is_match: |sample| {
        sample.has_majority_first_word(|word| parse_task_number(ids::strip_decoration(word)).is_some())
            && sample.matches_pattern(r"^#+[^\r\n]*phase|\[P\]|\[US\d")
    },
    parse_items,
    prd_noun: "heading or story",
    add_item_hint: "Write each item as a checkbox line, such as `- [ ] T001 Add the login form`",
    documents: &["spec.md", "plan.md", "data-model.md", "contracts/*"],
    ..CHECKLIST
};

/// A longer `T001-T099` range contributes only its two endpoints.
const MAX_RANGE_LENGTH: usize = 64;

fn compile_pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i-u){text}")).expect("the pattern is a valid constant")
}

static DEPENDS_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(r"depends on:?((?:\s*(?:,|&|\+|and|to|through|-|\xE2\x80\x93)*\s*T\d+[a-z]?\b)+)")
});
static TASK_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| compile_pattern(r"(-|\xE2\x80\x93|to|through)?\s*(T\d+[a-z]?)"));
static STORY_PATTERN: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"\b(?:US|story|(phase))[ -]?(\d+)"));

fn parse_task_number(id: &str) -> Option<usize> {
    id.strip_prefix(['T', 't'])?.trim_end_matches(char::is_alphabetic).parse().ok()
}

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let mut parsed = markdown::parse_checklist(input, &MarkdownDialect::GENERATED)?;
    let mut tasks: Vec<&mut Item> =
        parsed.iter_mut().map(|entry| &mut entry.item).filter(|entry| entry.parent.is_none()).collect();
    let id_by_number: HashMap<usize, _> =
        tasks.iter().filter_map(|task| Some((parse_task_number(&task.id)?, task.id.clone()))).collect();
    let headings: Vec<Option<Arc<Prd>>> = tasks.iter().map(|task| find_phase_heading(task)).collect();
    let are_stories_parallel = !has_story_ordering(input.get_text(), &headings);
    // The phases that a story waits for, and the last phase of each story that follows them.
    let (mut prerequisites, mut story_phases): (Vec<Arc<BacklogPhase>>, Vec<Arc<BacklogPhase>>) = Default::default();
    let mut previous: Option<(Arc<BacklogPhase>, Option<Arc<Prd>>, bool)> = None;
    let is_story = |heading: &Option<Arc<Prd>>| {
        are_stories_parallel && heading.as_ref().is_some_and(|prd| parse_story_number(&prd.title).is_some())
    };
    for (index, task) in tasks.iter_mut().enumerate() {
        let (is_parallel, story) = take_labels(task);
        let phase = match previous.take() {
            Some((previous_phase, heading, true)) if is_parallel && is_same_heading(&heading, &task.prd) => {
                previous_phase
            }
            Some((previous_phase, ..)) if is_same_heading(&headings[index - 1], &headings[index]) => {
                build_phase(task, [&previous_phase])
            }
            finished => {
                match finished {
                    Some((previous_phase, ..)) if is_story(&headings[index - 1]) => story_phases.push(previous_phase),
                    finished => prerequisites = Vec::from_iter(finished.map(|(previous_phase, ..)| previous_phase)),
                }
                if !is_story(&headings[index]) {
                    prerequisites.append(&mut story_phases);
                }
                build_phase(task, &prerequisites)
            }
        };
        previous = Some((Arc::clone(&phase), task.prd.clone(), is_parallel));
        (task.phase, task.waits_for_earlier_items) = (Some(phase), false);
        task.prd = story.map(|story| build_label_prd(&story, task.prd.clone())).or(task.prd.take());
        add_title_dependencies(task, &id_by_number);
    }
    Ok(parsed)
}

/// Adds the prerequisites in a title such as `depends on T003, T005-T008` to `task.after`.
fn add_title_dependencies(task: &mut Item, id_by_number: &HashMap<usize, ItemId>) {
    for list in DEPENDS_PATTERN.captures_iter(task.title.as_bytes()) {
        for reference in TASK_PATTERN.captures_iter(&list[1]) {
            let id = String::from_utf8_lossy(&reference[2]);
            let range_start = reference.get(1).and(task.after.last()).and_then(|start| parse_task_number(start));
            let interior = range_start.zip(parse_task_number(&id)).map(|(start, end)| start.saturating_add(1)..end);
            let numbers = interior.filter(|range| range.len() <= MAX_RANGE_LENGTH).into_iter().flatten();
            task.after.extend(numbers.filter_map(|number| id_by_number.get(&number).cloned()));
            task.after.push((*id).into());
        }
    }
}

fn is_same_heading(a: &Option<Arc<Prd>>, b: &Option<Arc<Prd>>) -> bool {
    a.as_ref().map(Arc::as_ptr) == b.as_ref().map(Arc::as_ptr)
}

/// The outermost heading that starts with "Phase", or else the nearest heading of `task`.
fn find_phase_heading(task: &Item) -> Option<Arc<Prd>> {
    let headings = std::iter::successors(task.prd.as_ref(), |prd| prd.parent.as_ref());
    let is_phase = |prd: &&Arc<Prd>| {
        let title = prd.title.trim_start_matches(|c: char| !c.is_alphabetic());
        title.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("phase "))
    };
    headings.filter(is_phase).last().or(task.prd.as_ref()).cloned()
}

/// For each mention of a story or a phase in `text`: whether it is a phase, and its number.
fn find_mentions(text: &str) -> impl Iterator<Item = (bool, &[u8])> {
    let captures = STORY_PATTERN.captures_iter(text.as_bytes());
    captures.filter_map(|groups| Some((groups.get(1).is_some(), groups.get(2)?.as_bytes())))
}

/// The story number in a heading such as `Phase 3: User Story 1`.
fn parse_story_number(title: &str) -> Option<&[u8]> {
    let mut mentions = find_mentions(title);
    mentions.next().filter(|(is_phase, _)| *is_phase)?;
    mentions.find(|(is_phase, _)| !is_phase).map(|(_, number)| number)
}

/// Whether `text` may order its stories. Prose cannot be parsed reliably, so any indication counts: a line that
/// mentions two stories, a mention of one story in another's section, or a dependency diagram.
fn has_story_ordering(text: &str, headings: &[Option<Arc<Prd>>]) -> bool {
    let story_by_phase: HashMap<&[u8], &[u8]> = headings
        .iter()
        .flatten()
        .filter_map(|heading| Some((find_mentions(&heading.title).next()?.1, parse_story_number(&heading.title)?)))
        .collect();
    let (mut current_story, mut is_dependency_section) = (None, false);
    split_lines_inclusive(text).any(|line| {
        if line.starts_with("## ") || parse_story_number(line).is_some_and(|_| line.starts_with('#')) {
            (current_story, is_dependency_section) = (parse_story_number(line), line.to_lowercase().contains("depend"));
        }
        let stories = find_mentions(line)
            .filter_map(|(is_phase, number)| if is_phase { story_by_phase.get(number).copied() } else { Some(number) });
        let is_diagram = is_dependency_section && (line.contains(['↓', '│', '▼', '►', '└']) || line.contains("->"));
        is_diagram || stories.chain(current_story).collect::<BTreeSet<_>>().len() > 1
    })
}

/// Removes `[P]` and `[US1]` from the title. Returns whether the task is parallel, and its story.
fn take_labels(task: &mut Item) -> (bool, Option<String>) {
    let (mut is_parallel, mut story, mut other_labels, mut rest) = (false, None, String::new(), &*task.title);
    while let Some((label, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        match &*label.to_uppercase() {
            "P" => is_parallel = true,
            name if name.starts_with("US") && ids::is_id(name) && story.is_none() => story = Some(name.to_owned()),
            _ if after.starts_with('(') => break,
            _ => other_labels.extend(["[", label, "] "]),
        }
        rest = after.trim_start();
    }
    if !rest.is_empty() {
        task.title = other_labels + rest;
    }
    (is_parallel, story)
}
