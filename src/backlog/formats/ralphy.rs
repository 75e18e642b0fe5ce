//! ralphy: titled tasks in YAML or JSON. Groups run in ascending order, and the tasks of a group run in parallel.

use std::collections::BTreeMap;

use super::{
    common::assign_sequential_phases,
    definition::{BacklogFormat, STRUCTURED_DEFAULTS},
    sample::FormatSample,
};
use crate::{
    backlog::{
        dialect::MarkdownDialect, error::ParseError, input::ParseInput, json::JsonDocument, keys::assign_ids, limits,
        parsed_item::ParsedItem, predict_touches::predict_touches, task_record::TaskRecord, yaml,
    },
    model::BacklogStatus,
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "ralphy",
    known_paths: &["tasks.yaml", "prd.yaml", ".ralphy/tasks.yaml"],
    is_match,
    parse_items,
    add_item_hint: "Add `- title: Add the login form` under `tasks:`",
    ..STRUCTURED_DEFAULTS
};

const KNOWN_FIELDS: [&str; 4] = ["title", "description", "completed", "parallelgroup"];

fn is_match(sample: &FormatSample<'_>) -> bool {
    if sample.is_json() {
        let has_key = |names| sample.has_json_key(names);
        return has_key("tasks") && has_key("title") && !has_key("status|dependencies|subtasks");
    }
    let contains = |pattern| sample.matches_pattern(pattern);
    (sample.has_extension("yaml") || sample.has_extension("yml"))
&& contains(r#"^[ \t]*["']?tasks["']?\s*:"#)
&& contains(r#"\btitle["']?\s*:"#)
// Other tools store progress in `status`, and their finished tasks must not parse as open.
&& (contains(r#"\b(completed|parallel.?group)["']?\s*:"#) || !contains(r"\b(status|done):"))
}

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let (text, mut parsed) = (input.get_text(), Vec::new());
    let mut groups: BTreeMap<i64, Vec<usize>> = BTreeMap::new();
    let mut add_task = |record: TaskRecord<'_>| {
        limits::check_item_limits(parsed.len(), 0, record.line())?;
        let (mut item, group) =
            (record.build_item(&[], "")?, record.parse_number("parallel_group")?.unwrap_or(0.0) as i64);
        // Custom keys, including `verify`, become part of the description.
        item.description = record.build_description(record.iter_names().filter(|name| !KNOWN_FIELDS.contains(name)));
        item.status = if record.parse_flag("completed")? { BacklogStatus::Done } else { BacklogStatus::Open };
        // Ungrouped tasks have group 0, and run one at a time.
        item.waits_for_earlier_items = group == 0;
        predict_touches(&mut item);
        groups.entry(group).or_default().push(parsed.len());
        parsed.push(ParsedItem::new(item, vec![record.build_field_edit("completed", "true".into())]));
        Ok(())
    };
    if text.trim_start().starts_with('{') {
        let json = JsonDocument::new(text);
        let tasks = json.find_list(&json.parse_entries(text)?, &["tasks"])?.unwrap_or_default();
        tasks.into_iter().try_for_each(|slice| add_task(json.parse_task(slice, 0, &[])?.0))?;
    } else {
        limits::check_title_count(text)?;
        yaml::visit_list_entries(text, "tasks", add_task)?;
    }
    assign_ids(input.origin, &mut parsed, &MarkdownDialect::GENERATED)?;
    assign_sequential_phases(&mut parsed, groups.into_values());
    Ok(parsed)
}
