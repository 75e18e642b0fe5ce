//! Beads: a database export with one issue per line, and edges for dependencies and parents.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use serde_json::Value;

use super::{
    common::skip_for_status,
    definition::{BacklogFormat, DatabaseTool, STRUCTURED_DEFAULTS},
};
use crate::{
    backlog::{
        error::ParseError,
        input::ParseInput,
        json::JsonDocument,
        limits::{self, MAX_ITEM_COUNT},
        parsed_item::ParsedItem,
        predict_touches::predict_touches,
        task_record::{TaskRecord, format_value, normalize_name},
        text_edit::split_lines_inclusive,
    },
    model::{BacklogStatus, Hold, HoldKind},
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "Beads",
    known_paths: &[".beads/issues.jsonl", ".beads/beads.jsonl"],
    is_match: |sample| sample.has_extension("jsonl") || sample.has_json_key("issue_type"),
    parse_items,
    prd_noun: "epic",
    add_item_hint: "Add an issue with `bd create`, then run `bd export -o .beads/issues.jsonl`",
    database_tool: Some(DatabaseTool {
        program: "bd",
        close_arguments: &["close", "--reason", "Landed by gbfleet", "--"],
        has_database,
    }),
    ..STRUCTURED_DEFAULTS
};

const NON_WORK_TYPES: [&str; 11] =
    ["epic", "milestone", "gate", "message", "molecule", "event", "agent", "role", "rig", "convoy", "mergerequest"];

fn has_database(directory: &Path) -> bool {
    let is_database = |path: &Path| {
        path.extension().is_some_and(|suffix| suffix == "db")
            || ["dolt", "embeddeddolt"].iter().any(|name| path.ends_with(name))
    };
    directory.ends_with(".beads")
        && directory.read_dir().into_iter().flatten().flatten().any(|entry| is_database(&entry.path()))
}

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let json = JsonDocument::new(input.get_text());
    let mut live_lines = split_lines_inclusive(input.get_text())
        .filter(|line| line.contains("\"title\"") && !line.contains("\"tombstone\""));
    if let Some(line) = live_lines.nth(MAX_ITEM_COUNT) {
        return Err(limits::build_item_count_error(json.find_line_number(line)));
    }
    // Each issue with its parent's id. A later line for an id replaces an earlier one.
    let mut issues: Vec<(ParsedItem, Option<String>)> = Vec::new();
    let (mut index_by_id, mut deleted_ids) = (HashMap::new(), HashSet::new());
    for line in split_lines_inclusive(input.get_text()).filter(|line| !line.trim().is_empty()) {
        let (record, _) = json.parse_task(line, issues.len(), &[])?;
        if !["", "issue"].contains(&&*record.get_text("_type")) && record.get_value("title").is_none() {
            continue;
        }
        let id = record.require_text("id")?;
        if record.get_text("status").eq_ignore_ascii_case("tombstone") {
            deleted_ids.insert(id);
            continue;
        }
        let issue = parse_issue(input, &record, &id)?;
        deleted_ids.remove(&id);
        match *index_by_id.entry(id).or_insert(issues.len()) {
            index if index < issues.len() => issues[index] = issue,
            _ => issues.push(issue),
        }
    }
    issues.retain(|(issue, _)| !deleted_ids.contains(&*issue.item.id));
    let index_by_id: HashMap<String, usize> =
        (issues.iter().map(|(issue, _)| issue.item.id.to_string())).zip(0..).collect();
    let link = |(mut issue, parent_id): (ParsedItem, Option<String>)| {
        issue.parent_index = parent_id.and_then(|parent_id| index_by_id.get(&parent_id).copied());
        issue.item.after.retain(|id| !deleted_ids.contains(&**id));
        issue
    };
    Ok(issues.into_iter().map(link).collect())
}

/// Returns the issue and its parent's id. Other fields are ignored, because they contain names and email addresses.
fn parse_issue(
    input: &ParseInput<'_>,
    record: &TaskRecord<'_>,
    id: &str,
) -> Result<(ParsedItem, Option<String>), ParseError> {
    let (mut item, mut parent_id) = (record.build_item(&[input.origin], id)?, None);
    item.description = record.build_description(["Design", "Acceptance criteria", "Notes"]);
    predict_touches(&mut item);
    let edges = record.get_value("dependencies");
    for edge in edges.and_then(Value::as_array).map_or_else(|| Vec::from_iter(edges), Vec::from_iter) {
        let get_field = |name: &str| {
            let mut fields = edge.as_object().into_iter().flatten();
            fields.find(|(key, _)| normalize_name(key) == name).map(|(_, value)| format_value(value))
        };
        let target_id = get_field("dependsonid").or_else(|| get_field("id")).unwrap_or_else(|| format_value(edge));
        let kind = get_field("type").or_else(|| get_field("dependencytype")).unwrap_or_default();
        match &*normalize_name(&kind) {
            "blocks" | "" => item.after.push((*target_id).into()),
            "parentchild" => parent_id = parent_id.or(Some(target_id)),
            "conditionalblocks" | "waitsfor" => {
                let reason = format!("it has a {kind} dependency on {target_id}, which only Beads can evaluate");
                item.source_hold = Some(Hold::new(HoldKind::Prerequisite, reason, "remove that dependency"));
            }
            _ => {}
        }
    }
    let (status, kind) = (record.get_text("status"), record.get_text("issue_type"));
    let mut skip_reason = NON_WORK_TYPES
        .contains(&&*normalize_name(&kind))
        .then(|| format!("its type is {kind}, which is not a work item"));
    match &*normalize_name(&status) {
        "closed" => item.status = BacklogStatus::Done,
        _ if record.parse_flag("is_template")? => item.mark_skipped("it is a template".into()),
        "open" | "" => {}
        // Its open children can still start.
        "inprogress" => skip_reason = Some("it is in progress, so it is already claimed".into()),
        _ => skip_for_status(&mut item, &status),
    }
    // `bd import` keeps the newer version of an issue, and rejects a closed issue without `closed_at`.
    let now = format!("\"{}\"", input.opened_at.strftime("%Y-%m-%dT%H:%M:%SZ"));
    let mut done_edits =
        vec![record.build_field_edit("status", "\"closed\"".into()), record.build_field_edit("closed_at", now.clone())];
    done_edits.extend(record.get_value("updated_at").map(|_| record.build_field_edit("updated_at", now)));
    Ok((ParsedItem { skip_reason, ..ParsedItem::new(item, done_edits) }, parent_id))
}
