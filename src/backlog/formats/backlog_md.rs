//! Backlog.md: a directory with one file per task, whose fields are YAML front matter.

use std::collections::HashMap;

use super::{
    common::{build_label_prd, skip_for_status},
    definition::{BacklogFormat, STRUCTURED_DEFAULTS},
};
use crate::{
    backlog::{
        error::ParseError,
        ids,
        input::ParseInput,
        limits,
        parsed_item::ParsedItem,
        predict_touches::predict_touches,
        task_record::{TaskRecord, normalize_name},
        text_edit::{find_span, split_lines_inclusive},
        yaml,
    },
    model::{BacklogStatus, ItemId},
};

pub(super) const FORMAT: BacklogFormat = BacklogFormat {
    name: "Backlog.md",
    known_paths: &["backlog", ".backlog"],
    is_match: |sample| sample.path.join("tasks").is_dir(),
    parse_items,
    prd_noun: "milestone or parent task",
    add_item_hint: "Add a task with `backlog task create`",
    parts: &["tasks", "completed", "config.yml", "../backlog.config.yml"],
    ..STRUCTURED_DEFAULTS
};

/// The tool accepts `assignee: @name`, which is invalid YAML, so only these fields are parsed.
const PARSED_FIELDS: [&str; 12] = [
    "id",
    "title",
    "status",
    "dependencies",
    "parenttaskid",
    "priority",
    "ordinal",
    "milestone",
    "modifiedfiles",
    "statuses",
    "defaultstatus",
    "description",
];

/// A reference expands to every task with its number, so their count must be bounded.
const MAX_DUPLICATE_IDS: usize = 16;

struct StatusNames {
    open: String,
    done: String,
}

/// A task whose parent and position are resolved after all tasks are parsed.
struct UnlinkedTask {
    parsed: ParsedItem,
    parent_id: String,
    ordinal: f64,
}

fn parse_items(input: &ParseInput<'_>) -> Result<Vec<ParsedItem>, ParseError> {
    let (mut statuses, mut tasks) = (StatusNames { open: "To Do".into(), done: "Done".into() }, Vec::new());
    let files = || input.files.iter().enumerate();
    if let Some((file_index, (_, text))) = files().find(|(_, (name, _))| name.ends_with("config.yml")) {
        statuses.apply_config(text).map_err(|error| error.with_file_index(file_index))?;
    }
    let mut task_files = files().filter(|(_, (name, text))| name.ends_with(".md") && text.starts_with("---"));
    if let Some((file_index, _)) = task_files.nth(limits::MAX_ITEM_COUNT) {
        return Err(limits::build_item_count_error(1).with_file_index(file_index));
    }
    for (file_index, (name, text)) in files().filter(|(_, (name, _))| name.ends_with(".md")) {
        let result = limits::check_item_limits(tasks.len(), text.len(), 1)
            .and_then(|()| parse_task_file(input, name, text, &statuses));
        if let Some(mut task) = result.map_err(|error| error.with_file_index(file_index))? {
            task.parsed.file_index = file_index;
            tasks.push(task);
        }
    }
    tasks.sort_by_cached_key(|task| {
        Vec::from_iter(normalize_id(&task.parsed.item.id).split('.').map(|part| part.parse::<u64>().ok()))
    });
    tasks.sort_by(|a, b| a.ordinal.total_cmp(&b.ordinal));
    // Prefixes and zero padding vary, so a reference matches every task with the same number.
    let mut by_number: HashMap<String, Vec<(usize, ItemId)>> = HashMap::new();
    for (index, UnlinkedTask { parsed: ParsedItem { item, .. }, .. }) in tasks.iter_mut().enumerate() {
        let duplicates = by_number.entry(normalize_id(&item.id)).or_default();
        if !duplicates.is_empty() {
            item.id = ItemId(format!("{}-{}", item.id, duplicates.len() + 1));
        }
        if duplicates.len() == MAX_DUPLICATE_IDS {
            let message = format!("more than {MAX_DUPLICATE_IDS} tasks have the same id");
            let error = ParseError::new(1, message, "Give each task a unique id");
            return Err(error.with_file_index(tasks[index].parsed.file_index));
        }
        duplicates.push((index, item.id.clone()));
    }
    let link = |UnlinkedTask { mut parsed, parent_id, .. }| {
        parsed.parent_index = by_number.get(&normalize_id(&parent_id)).map(|duplicates| duplicates[0].0);
        let expand_reference = |reference: ItemId| match by_number.get(&normalize_id(&reference)) {
            Some(duplicates) => duplicates.iter().map(|(_, id)| id.clone()).collect(),
            None => vec![reference],
        };
        parsed.item.after = std::mem::take(&mut parsed.item.after).into_iter().flat_map(expand_reference).collect();
        parsed
    };
    Ok(tasks.into_iter().map(link).collect())
}

/// Maps `task-7.1` and `BACK-007.01` to the same key.
fn normalize_id(id: &str) -> String {
    let number = id.rsplit('-').next().filter(|number| ids::is_number(number));
    let strip_padding =
        |number: &str| Vec::from_iter(number.split('.').map(|part| part.trim_start_matches('0'))).join(".");
    number.map_or_else(|| id.to_lowercase(), |number| format!("0{}", strip_padding(number)))
}

impl StatusNames {
    /// The tool treats the last status as finished, but `Done` takes precedence: users add `Abandoned` after it.
    fn apply_config(&mut self, config: &str) -> Result<(), ParseError> {
        let known_fields = blank_unknown_fields(config);
        if known_fields.trim().is_empty() {
            return Ok(());
        }
        let config = yaml::parse_mapping(&known_fields)?;
        let statuses = config.get_list("statuses");
        let done = statuses.iter().find(|status| status.eq_ignore_ascii_case("done")).or(statuses.last());
        let open = config.get_list("default_status").into_iter().chain(statuses.first().cloned()).next();
        done.into_iter().for_each(|done| self.done.clone_from(done));
        open.into_iter().for_each(|open| self.open = open);
        Ok(())
    }
}

/// Replaces every field outside `PARSED_FIELDS` with spaces, which preserves offsets and line numbers.
fn blank_unknown_fields(yaml: &str) -> String {
    let (mut output, mut is_known) = (String::with_capacity(yaml.len()), false);
    for line in split_lines_inclusive(yaml) {
        if line.starts_with("---") || line.starts_with(|c: char| c.is_alphabetic() || matches!(c, '"' | '\'')) {
            let name = line.split(':').next().unwrap_or_default().trim_matches(['"', '\'']);
            is_known = PARSED_FIELDS.contains(&&*normalize_name(name));
        }
        let content_length = line.trim_end_matches(['\n', '\r']).len();
        let blank_length = if is_known { 0 } else { content_length };
        output.extend([&" ".repeat(blank_length), &line[blank_length..]]);
    }
    output
}

/// Returns `None` for a file that is not a task, such as a README.
fn parse_task_file(
    input: &ParseInput<'_>,
    path: &str,
    text: &str,
    statuses: &StatusNames,
) -> Result<Option<UnlinkedTask>, ParseError> {
    let mut components = path.rsplit('/');
    let stem = components.next().unwrap_or(path).trim_end_matches(".md");
    let file_name_id = stem.split(' ').next().filter(|word| ids::is_id(word));
    let is_delimiter = |line: &&str| line.trim_end() == "---";
    let mut lines = split_lines_inclusive(text).skip_while(|line| line.trim().is_empty());
    let Some(closing_line) = lines.next().filter(is_delimiter).and_then(|_| lines.find(is_delimiter)) else {
        let hint =
            "Start the file with `id`, `title` and `status` between two `---` lines, or move it out of the directory";
        return file_name_id.map_or(Ok(None), |_| Err(ParseError::new(1, "task file has no front matter", hint)));
    };
    let closing_line = find_span(text, closing_line);
    let front_matter = blank_unknown_fields(&text[..closing_line.start]);
    let record: TaskRecord<'_> = yaml::parse_mapping(&front_matter)?;
    let id = record.require_text("id").unwrap_or_else(|_| file_name_id.unwrap_or(stem).to_owned());
    let (mut item, status) = (record.build_item(&[input.origin], &id)?, record.get_text("status"));
    item.description =
        format!("{}\n\n{}", record.get_text("description"), text[closing_line.end..].trim()).trim().to_owned();
    item.after = record.get_list("dependencies").iter().map(|id| (**id).into()).collect();
    item.prd = record.require_text("milestone").ok().map(|milestone| build_label_prd(&milestone, None));
    item.predicted_touches = record.get_list("modified_files");
    predict_touches(&mut item);
    let has_status = |other: &str| normalize_name(&status) == normalize_name(other);
    if has_status(&statuses.done) || has_status("Done") || components.next() == Some("completed") {
        item.status = BacklogStatus::Done;
    } else if !(status.is_empty() || has_status(&statuses.open) || has_status("In Progress")) {
        skip_for_status(&mut item, &status);
    }
    let is_plain_scalar = statuses.done.chars().all(|c| c.is_alphabetic() || c == ' ');
    let done = if is_plain_scalar { statuses.done.clone() } else { serde_json::json!(statuses.done).to_string() };
    let ordinal = record.parse_number("ordinal").ok().flatten().unwrap_or(f64::MAX);
    let parsed = ParsedItem::new(item, vec![record.build_field_edit("status", done)]);
    Ok(Some(UnlinkedTask { parsed, parent_id: record.get_text("parent_task_id"), ordinal }))
}
