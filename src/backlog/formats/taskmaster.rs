//! Task Master: one list of tasks with subtasks, or one such list per tag.

use std::{collections::HashSet, sync::Arc};

use serde_json::Value;

use super::{
    common::{assign_sequential_phases, build_label_prd, skip_for_status},
    definition::{BacklogFormat, STRUCTURED_DEFAULTS},
};
use crate::{
    backlog::{
        error::ParseError,
        input::{ParseInput, ParsePurpose},
        json::JsonDocument,
        limits::{self, MAX_ITEM_BYTES},
        parsed_item::ParsedItem,
        paths::{join_normalized, read_file_prefix},
        predict_touches::predict_touches,
        task_record::{TaskRecord, normalize_name},
    },
    model::{BacklogStatus, Prd},
    util::text::{decode_text, format_truncated_list},
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "Task Master",
    known_paths: &[".taskmaster/tasks/tasks.json", "tasks/tasks.json"],
    is_match: |sample| sample.has_json_key("tasks") && sample.has_json_key("id") && sample.has_json_key("title"),
    parse_items,
    prd_noun: "tag or parent task",
    add_item_hint: "Add a task with `task-master add-task`, or choose another tag with --prd",
    settings_files: &[STATE_FILE],
    ..STRUCTURED_DEFAULTS
};

const STATE_FILE: &str = "../state.json";
/// The tool migrates an untagged list to this tag, which must not change the items' keys.
const MASTER_TAG: &str = "master";

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let json = JsonDocument::new(input.get_text());
    let root = json.parse_entries(input.get_text())?;
    let mut tags = Vec::new();
    for (tag, value) in root.iter().filter(|(_, value)| value.starts_with('{')) {
        tags.extend(json.find_list(&json.parse_entries(value)?, &["tasks"])?.map(|tasks| (&**tag, tasks)));
    }
    if tags.is_empty() {
        tags.extend(json.find_list(&root, &["tasks"])?.map(|tasks| (MASTER_TAG, tasks)));
    }
    let mut parsed = Vec::new();
    let ParsePurpose::Work(prd) = input.purpose else {
        for (tag, tasks) in &tags {
            // An error in one tag does not prevent marking another tag's items done.
            let item_count = parsed.len();
            if parse_tag(input, &json, tag, tasks, &mut parsed).is_err() {
                parsed.truncate(item_count);
            }
        }
        return Ok(parsed);
    };
    let current_tag = read_current_tag(input);
    let find_tag = |name: &str| tags.iter().find(|(tag, _)| tag.eq_ignore_ascii_case(name.trim()));
    let selected = [prd, current_tag.as_deref(), Some(MASTER_TAG)].into_iter().flatten().find_map(find_tag);
    match (selected, &tags[..]) {
        (Some((tag, tasks)), _) | (None, [(tag, tasks)]) => parse_tag(input, &json, tag, tasks, &mut parsed)?,
        (None, []) => {}
        (None, _) => {
            let names = format_truncated_list(&Vec::from_iter(tags.iter().map(|(tag, _)| tag)));
            return Err(ParseError::new(1, "no current tag is set", format!("Choose one of {names} with --prd")));
        }
    }
    Ok(parsed)
}

fn read_current_tag(input: &ParseInput<'_>) -> Option<String> {
    let bytes = read_file_prefix(&join_normalized(input.directory, STATE_FILE), MAX_ITEM_BYTES).ok()?;
    let state: Value = serde_json::from_str(&decode_text(&bytes)).ok()?;
    state["currentTag"].as_str().map(Into::into)
}

fn parse_tag<'a>(
    input: &ParseInput<'_>,
    json: &JsonDocument<'a>,
    tag: &str,
    tasks: &[&'a str],
    parsed: &mut Vec<ParsedItem>,
) -> Result<(), ParseError> {
    let (key_scope, prd, mut used_ids) = ([input.origin, tag], build_label_prd(tag, None), HashSet::new());
    let mut add_task = |parsed: &mut Vec<ParsedItem>, record: &TaskRecord<'_>, id: &str| {
        if !used_ids.insert(id.to_lowercase()) {
            let message = format!("duplicate id {id} in tag {tag}");
            return Err(ParseError::new(record.line(), message, "Give each task a unique id"));
        }
        parse_task(record, &key_scope, id, &prd).map(|task| parsed.push(task))
    };
    // Counting is much faster than parsing, so the item limit is checked first.
    tasks.iter().filter(|slice| slice.starts_with('{')).try_fold(parsed.len(), |count, slice| {
        let count = count + json.find_list(&json.parse_entries(slice)?, &["subtasks"])?.map_or(0, |found| found.len());
        limits::check_item_limits(count, 0, json.find_line_number(slice)).map(|()| count + 1)
    })?;
    for slice in tasks {
        let (record, subtasks) = json.parse_task(slice, parsed.len(), &["subtasks"])?;
        let (parent, parent_id) = (parsed.len(), record.require_text("id")?);
        add_task(parsed, &record, &parent_id)?;
        let qualify_id = |id: &str| if id.contains('.') { id.to_owned() } else { format!("{parent_id}.{id}") };
        for slice in subtasks {
            let (record, _) = json.parse_task(slice, parsed.len(), &[])?;
            add_task(parsed, &record, &qualify_id(&record.require_text("id")?))?;
        }
        let (priority, subtasks) = (parsed[parent].item.priority, &mut parsed[parent + 1..]);
        let siblings: HashSet<String> = subtasks.iter().map(|entry| entry.item.id.to_string()).collect();
        for ParsedItem { item, parent_index, .. } in &mut *subtasks {
            (*parent_index, item.priority) = (Some(parent), priority);
            // An unqualified number refers to a sibling if one has it, and otherwise to a top-level task.
            for reference in &mut item.after {
                let sibling = qualify_id(reference);
                if siblings.contains(&sibling) && sibling != *item.id {
                    reference.0 = sibling;
                }
            }
        }
        // Subtasks with no dependencies on each other run in list order.
        if !subtasks.iter().any(|entry| entry.item.after.iter().any(|reference| siblings.contains(&**reference))) {
            assign_sequential_phases(subtasks, (0..subtasks.len()).map(|index| vec![index]));
        }
    }
    Ok(())
}

fn parse_task(record: &TaskRecord<'_>, key_scope: &[&str], id: &str, tag: &Arc<Prd>) -> Result<ParsedItem, ParseError> {
    let (mut item, status) = (record.build_item(key_scope, id)?, record.get_text("status"));
    item.description = record.build_description(["Details", "Acceptance criteria", "Test strategy"]);
    item.after = record.get_list("dependencies").iter().map(|id| (**id).into()).collect();
    item.prd = Some(Arc::clone(tag));
    predict_touches(&mut item);
    match &*normalize_name(&status) {
        "" | "pending" | "inprogress" => {}
        "done" | "completed" => item.status = BacklogStatus::Done,
        // The tool treats it as complete, so it blocks neither its parent nor its dependants.
        "cancelled" => {
            skip_for_status(&mut item, &status);
            item.status = BacklogStatus::Done;
        }
        _ => skip_for_status(&mut item, &status),
    }
    Ok(ParsedItem::new(item, vec![record.build_field_edit("status", "\"done\"".into())]))
}
