//! ralph's `prd.json`: stories run one at a time in priority order, unless they declare dependencies.

use std::{collections::HashSet, sync::Arc};

use super::definition::{BacklogFormat, STRUCTURED_DEFAULTS};
use crate::{
    backlog::{
        error::ParseError,
        input::ParseInput,
        json::JsonDocument,
        limits::MAX_ITEM_BYTES,
        parsed_item::ParsedItem,
        predict_touches::predict_touches,
        task_record::{format_value, normalize_name},
    },
    model::{BacklogStatus, Prd},
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "ralph",
    known_paths: &["prd.json", "scripts/ralph/prd.json", "tasks/prd.json"],
    is_match: |sample| sample.has_json_key("user[-_ ]?stories|passes"),
    parse_items,
    prd_noun: "project",
    add_item_hint: "Add a story with an `id` and a `title` to `userStories`",
    ..STRUCTURED_DEFAULTS
};

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let json = JsonDocument::new(input.get_text());
    let root = json.parse_entries(input.get_text())?;
    let get_text = |names: &[&str]| {
        let field =
            root.iter().find(|(name, raw)| names.contains(&&*normalize_name(name)) && raw.len() <= MAX_ITEM_BYTES);
        field.and_then(|(_, raw)| serde_json::from_str(raw).ok()).map_or_default(|value| format_value(&value))
    };
    let name = Some(get_text(&["project", "name"])).filter(|name| !name.is_empty()).unwrap_or_else(|| "PRD".into());
    let prd = Arc::new(Prd { id: name.clone(), title: name, text: get_text(&["description"]), parent: None });
    // Each feature replaces the file and restarts its ids, so the branch name is part of a story's key.
    let key_scope = [input.origin, &get_text(&["branchname"])];
    let (mut stories, mut used_ids) = (Vec::new(), HashSet::new());
    for slice in json.find_list(&root, &["userstories", "stories"])?.unwrap_or_default() {
        let (record, _) = json.parse_task(slice, stories.len(), &[])?;
        let mut item = record.build_item(&key_scope, &record.require_text("id")?)?;
        if !used_ids.insert(item.id.to_lowercase()) {
            return Err(ParseError::new(
                record.line(),
                format!("duplicate id {}", item.id),
                "Give each story a unique id",
            ));
        }
        item.description = record.build_description(["Acceptance criteria", "Notes"]);
        item.status = if record.parse_flag("passes")? { BacklogStatus::Done } else { BacklogStatus::Open };
        let dependency_field = ["dependsOn", "dependencies"].into_iter().find(|name| record.get_value(name).is_some());
        item.after = dependency_field.iter().flat_map(|name| record.get_list(name)).map(|id| (*id).into()).collect();
        (item.prd, item.waits_for_earlier_items) = (Some(Arc::clone(&prd)), dependency_field.is_none());
        predict_touches(&mut item);
        let default_rank = if record.get_value("priority").is_some() { item.priority.into() } else { f64::MAX };
        let rank = record.parse_number("priority").ok().flatten().unwrap_or(default_rank);
        stories.push((rank, ParsedItem::new(item, vec![record.build_field_edit("passes", "true".into())])));
    }
    stories.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    let mut parsed: Vec<ParsedItem> = stories.into_iter().map(|(_, story)| story).collect();
    if parsed.iter().all(|story| story.item.after.is_empty()) {
        parsed.iter_mut().for_each(|story| story.item.waits_for_earlier_items = true);
    }
    Ok(parsed)
}
