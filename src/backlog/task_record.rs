//! One task of a JSON or YAML file: its fields by normalized name, and their offsets.

use std::{collections::BTreeMap, ops::Range};

use serde_json::Value;

use super::{
    error::ParseError,
    fields::parse_priority,
    text_edit::{TextEdit, detect_line_ending, find_span, split_lines_inclusive},
};
use crate::{
    model::{DEFAULT_PRIORITY, Item, ItemKey},
    util::text::{compute_digest, truncate_to_line},
};

#[derive(Debug)]
pub(super) struct TaskField {
    /// The byte range of the value. `None` for a field that comes from a YAML merge key.
    pub(super) span: Option<Range<usize>>,
    pub(super) value: Value,
}

#[derive(Debug)]
pub(super) struct TaskRecord<'a> {
    file_text: &'a str,
    /// The offset of the opening brace, or else of the first key.
    start: usize,
    line: usize,
    /// Keyed by [`normalize_name`].
    fields: BTreeMap<String, TaskField>,
}

/// Maps `dependsOn`, `depends_on` and `Depends On` to the same name.
pub(super) fn normalize_name(name: &str) -> String {
    name.chars().filter(|c| !matches!(c, '_' | '-' | ' ')).flat_map(char::to_lowercase).collect()
}

/// Formats `value` as plain text, with one line per array or object entry.
pub(super) fn format_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        Value::Array(values) => {
            Vec::from_iter(values.iter().map(|entry| format!("- {}", format_value(entry)))).join("\n")
        }
        Value::Object(map) => {
            Vec::from_iter(map.iter().map(|(key, entry)| format!("{key}: {}", format_value(entry)))).join("\n")
        }
        // Some programs write every number as a float.
        other => other.to_string().trim_end_matches(".0").to_owned(),
    }
}

impl<'a> TaskRecord<'a> {
    pub fn new(file_text: &'a str, start: usize, line: usize, fields: BTreeMap<String, TaskField>) -> Self {
        Self { file_text, start, line, fields }
    }

    pub fn line(&self) -> usize {
        self.line
    }

    pub fn iter_names(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    pub fn get_value(&self, name: &str) -> Option<&Value> {
        self.fields.get(&normalize_name(name)).map(|field| &field.value).filter(|value| !value.is_null())
    }

    /// Empty if the field is absent.
    pub fn get_text(&self, name: &str) -> String {
        self.get_value(name).map(format_value).unwrap_or_default()
    }

    pub fn require_text(&self, name: &str) -> Result<String, ParseError> {
        let is_scalar = self.get_value(name).is_some_and(|value| !value.is_array() && !value.is_object());
        let text = self.get_text(name).split_whitespace().collect::<Vec<_>>().join(" ");
        let build_error = || ParseError::new(self.line, format!("task has no `{name}`"), "Set it to a string");
        Some(text).filter(|text| is_scalar && !text.is_empty()).ok_or_else(build_error)
    }

    /// The elements of an array, or of a comma-separated string.
    pub fn get_list(&self, name: &str) -> Vec<String> {
        let names: Vec<String> = match self.get_value(name) {
            Some(Value::Array(values)) => values.iter().map(format_value).collect(),
            _ => self.get_text(name).split(',').map(|name| name.trim().to_owned()).collect(),
        };
        names.into_iter().filter(|name| !name.is_empty()).collect()
    }

    pub fn parse_flag(&self, name: &str) -> Result<bool, ParseError> {
        match &*self.get_text(name).to_lowercase() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" | "" => Ok(false),
            _ => Err(self.build_value_error(name, "true or false")),
        }
    }

    pub fn parse_number(&self, name: &str) -> Result<Option<f64>, ParseError> {
        let text = Some(self.get_text(name)).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|_| self.build_value_error(name, "a number"))).transpose()
    }

    fn build_value_error(&self, name: &str, expected: &str) -> ParseError {
        let value = truncate_to_line(&self.get_text(name), 40);
        ParseError::new(self.line, format!("invalid value {value:?} for `{name}`"), format!("Write {expected}"))
    }

    /// An open item with its title and priority. `key_scope` identifies the backlog and the list within it.
    pub fn build_item(&self, key_scope: &[&str], id: &str) -> Result<Item, ParseError> {
        let title = self.require_text("title")?;
        let key = ItemKey(compute_digest(key_scope.iter().chain(&[&*id.to_lowercase(), &*title])));
        let priority = parse_priority(&self.get_text("priority").to_lowercase()).unwrap_or(DEFAULT_PRIORITY);
        Ok(Item { line: self.line, priority, ..Item::new(id.into(), key, title) })
    }

    /// The `description` field, followed by each non-empty field in `names` under a heading.
    pub fn build_description<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> String {
        let mut text = self.get_text("description");
        let sections = names.into_iter().map(|name| (name, self.get_text(name)));
        text.extend(
            sections.filter(|(_, body)| !body.is_empty()).map(|(name, body)| format!("\n\n## {name}\n\n{body}")),
        );
        text.trim_start().to_owned()
    }

    /// The edit that sets the field `name`, adding it if it is absent. `value` is in the file's syntax.
    pub fn build_field_edit(&self, name: &str, value: String) -> TextEdit {
        let rest = &self.file_text[self.start..];
        match (self.fields.get(&normalize_name(name)).and_then(|field| field.span.clone()), rest.strip_prefix('{')) {
            (Some(span), _) if span.is_empty() => TextEdit::new_insertion(span.start, format!(" {value}")),
            (Some(span), _) => TextEdit { span, text: value.into() },
            (None, Some(inside)) => {
                let indent = &inside[..inside.len() - inside.trim_start().len()];
                let space = if indent.is_empty() { "" } else { " " };
                TextEdit::new_insertion(self.start + 1, format!("{indent}\"{name}\":{space}{value},"))
            }
            (None, None) => {
                let before = &self.file_text[..self.start];
                let column = before.len() - before.rfind(['\n', '\r']).map_or(0, |offset| offset + 1);
                let mut lines = split_lines_inclusive(rest).map(str::trim_end);
                let first = lines.next().unwrap_or(rest);
                let is_in_mapping = |line: &&str| line.len() - line.trim_start().len() >= column;
                let last = lines.filter(|line| !line.is_empty()).take_while(is_in_mapping).last().unwrap_or(first);
                let end = find_span(self.file_text, last).end;
                let end = end + self.file_text[end..].find(['\n', '\r']).unwrap_or(self.file_text.len() - end);
                let newline = detect_line_ending(self.file_text);
                TextEdit::new_insertion(end, format!("{newline}{:column$}{name}: {value}", ""))
            }
        }
    }
}
