//! Kiro: `2.1` is a child of `2.` at any indentation. Tasks run in list order, or by a `"waves"` JSON block.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::{
    common::assign_sequential_phases,
    definition::{BacklogFormat, CHECKLIST},
};
use crate::backlog::{
    checkbox::resembles_task, dialect::MarkdownDialect, error::ParseError, hierarchy, ids, input::ParseInput, markdown,
    parsed_item::ParsedItem, task_record::format_value,
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "Kiro",
    known_paths: &[".kiro/specs/*/tasks.md"],
    is_match: |sample| {
        let is_whole_number = |word: &&str| ids::strip_decoration(word).parse::<u32>().is_ok();
        sample.has_majority_first_word(|word| ids::is_number(ids::strip_decoration(word)))
            && sample.list_first_words().iter().any(is_whole_number)
    },
    parse_items,
    prd_noun: "heading or parent task",
    add_item_hint: "Write each item as a checkbox line, such as `- [ ] 1. Add the login form`",
    documents: &["requirements.md", "bugfix.md", "design.md"],
    ..CHECKLIST
};

const MAX_WAVES_BLOCK_BYTES: usize = 4 << 20;
/// `[-]` is in progress and `[~]` is queued.
const DIALECT: MarkdownDialect =
    MarkdownDialect { numbers_are_jobs: true, open_marks: &['-', '~'], ..MarkdownDialect::NUMBERED };

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let mut parsed = markdown::parse_checklist(input, &DIALECT)?;
    let mut by_number: HashMap<String, usize> = HashMap::new();
    let mut has_children = vec![false; parsed.len()];
    for (index, entry) in parsed.iter_mut().enumerate().filter(|(_, entry)| entry.item.parent.is_none()) {
        // A duplicate number is not used as the id, and stays in the title.
        let words = [&*entry.item.id, ids::strip_decoration(entry.item.title.split(' ').next().unwrap_or_default())];
        let Some(number) = words.into_iter().find(|word| ids::is_number(word)) else { continue };
        entry.parent_index = number.rsplit_once('.').and_then(|(parent, _)| by_number.get(parent)).copied();
        entry.parent_index.into_iter().for_each(|parent| has_children[parent] = true);
        by_number.insert(number.to_owned(), index);
    }
    // The steps of a parent are jobs, like its numbered children.
    for entry in parsed.iter_mut().filter(|entry| entry.parent_index.is_some_and(|parent| has_children[parent])) {
        entry.item.parent = None;
    }
    for (entry, _) in parsed.iter_mut().zip(&has_children).filter(|(_, has_children)| **has_children) {
        entry.has_own_work = entry.item.description.lines().any(is_instruction);
    }
    hierarchy::flag_parents_with_own_work(&mut parsed);
    let wave_by_id = parse_wave_indices(input.get_text());
    let mut phases: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    let mut item_waves: Vec<Option<usize>> = Vec::with_capacity(parsed.len());
    for entry in &mut parsed {
        // A task that the block omits, such as a checkpoint, still waits for every task above it.
        let explicit_wave = wave_by_id.get(&*entry.item.id).copied();
        entry.item.waits_for_earlier_items &= explicit_wave.is_none();
        item_waves.push(explicit_wave.or_else(|| item_waves[entry.parent_index?]));
    }
    // Children come after their parents in the file. A parent that is a job joins the wave of its earliest child.
    let mut earliest_waves: Vec<Option<usize>> = vec![None; parsed.len()];
    for (index, entry) in parsed.iter_mut().enumerate().rev().filter(|(_, entry)| entry.item.parent.is_none()) {
        let wave = if has_children[index] { earliest_waves[index] } else { item_waves[index] };
        let Some(wave) = wave else { continue };
        if let Some(parent) = entry.parent_index {
            earliest_waves[parent] = Some(earliest_waves[parent].map_or(wave, |earliest| earliest.min(wave)));
        }
        if !has_children[index] || entry.has_own_work {
            entry.item.waits_for_earlier_items &= !entry.has_own_work;
            phases.entry(wave).or_default().push(index);
        }
    }
    phases.values_mut().for_each(|phase| phase.reverse());
    assign_sequential_phases(&mut parsed, phases.into_values());
    Ok(parsed)
}

/// Whether a line of a task's description is more than a step or a reference to requirements.
fn is_instruction(line: &str) -> bool {
    let text = line.trim_start_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
    let is_reference = ["requirements:", "requirement:", "validates:"].iter().any(|label| text.starts_with(label));
    !text.is_empty() && !is_reference && !resembles_task(line)
}

/// Maps each task id to its wave's index. An unparsable block gives an empty map, and list order is always safe.
fn parse_wave_indices(text: &str) -> HashMap<String, usize> {
    let parse_block = || {
        let start = text[..text.rfind("\"waves\"")?].rfind('{')?;
        let block = &text[start..text.floor_char_boundary(start + MAX_WAVES_BLOCK_BYTES)];
        let block: Value = serde_json::Deserializer::from_str(block).into_iter().next()?.ok()?;
        let mut waves: Vec<&Value> = block["waves"].as_array()?.iter().collect();
        waves.sort_by_key(|wave| wave["id"].as_u64().or(wave["wave"].as_u64()));
        let tasks = waves.into_iter().enumerate().flat_map(|(index, wave)| {
            let ids = wave["tasks"].as_array().into_iter().flatten();
            ids.map(move |id| (ids::strip_decoration(&format_value(id)).to_owned(), index))
        });
        Some(tasks.collect())
    };
    parse_block().unwrap_or_default()
}
