//! Parses YAML as an event stream, so that each value keeps its offset and size limits apply during parsing.
//!
//! Every scalar is a string, which preserves the id `1.10` and the title `No`.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use granit_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::Value;

use super::{
    error::ParseError,
    limits::{self, MAX_BACKLOG_BYTES, MAX_ITEM_BYTES},
    task_record::{TaskField, TaskRecord, normalize_name},
};

const MAX_YAML_DEPTH: usize = 64;
const NULL_LITERALS: [&str; 4] = ["~", "null", "Null", "NULL"];

struct YamlEvent<'a> {
    event: Event<'a>,
    span: Range<usize>,
    line: usize,
}

struct YamlReader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    /// Each anchor's value and size.
    anchors: HashMap<usize, (Value, usize)>,
    /// The bytes read so far, with aliases expanded.
    size: usize,
    /// The line of the current task, and `size` at its start.
    task_start: (usize, usize),
}

/// Parses a document that is one mapping.
pub(super) fn parse_mapping(text: &str) -> Result<TaskRecord<'_>, ParseError> {
    let mut reader = YamlReader::new(text);
    let first = reader.read_event()?;
    reader.read_record(first)
}

/// Calls `visit` on each mapping in the sequence under the top-level key `name`.
pub(super) fn visit_list_entries<'a>(
    text: &'a str,
    name: &str,
    mut visit: impl FnMut(TaskRecord<'a>) -> Result<(), ParseError>,
) -> Result<(), ParseError> {
    let mut reader = YamlReader::new(text);
    let first = reader.read_event()?;
    if !matches!(first.event, Event::MappingStart { .. }) {
        return Err(ParseError::new(first.line, format!("expected `{name}:`"), "Delete the content before that key"));
    }
    while let Some(key) = reader.read_inner_event()? {
        reader.task_start = (key.line, reader.size);
        let (key, value) = (reader.read_key(key)?, reader.read_event()?);
        if normalize_name(&key) != name || !matches!(value.event, Event::SequenceStart { .. }) {
            reader.read_value(value, 0)?;
            continue;
        }
        while let Some(entry) = reader.read_inner_event()? {
            visit(reader.read_record(entry)?)?;
        }
    }
    match reader.read_event()? {
        YamlEvent { event: Event::MappingStart { .. }, line, .. } => {
            Err(ParseError::new(line, "unexpected second YAML document", "Keep all tasks in one list"))
        }
        _ => Ok(()),
    }
}

impl<'a> YamlReader<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, parser: Parser::new_from_str(text), anchors: HashMap::new(), size: 0, task_start: (1, 0) }
    }

    fn read_event(&mut self) -> Result<YamlEvent<'a>, ParseError> {
        for parsed in &mut self.parser {
            let (event, span) = parsed.map_err(|error| {
                let hint = "Indent with spaces, and quote any string that contains `: ` or starts with a symbol";
                ParseError::new(error.marker().line(), format!("invalid YAML: {}", error.info()), hint)
            })?;
            if !matches!(event, Event::StreamStart { .. } | Event::DocumentStart { .. } | Event::DocumentEnd { .. }) {
                return Ok(YamlEvent { event, span: span.byte_range().unwrap_or_default(), line: span.start.line() });
            }
        }
        Err(ParseError::from_message(self.task_start.0, "unexpected end of YAML"))
    }

    /// Returns `None` at the end of the current sequence or mapping.
    fn read_inner_event(&mut self) -> Result<Option<YamlEvent<'a>>, ParseError> {
        Ok(Some(self.read_event()?)
            .filter(|next| !matches!(next.event, Event::SequenceEnd { .. } | Event::MappingEnd { .. })))
    }

    fn add_size(&mut self, byte_count: usize) -> Result<(), ParseError> {
        self.size += byte_count;
        let (line, start_size) = self.task_start;
        if self.size > MAX_BACKLOG_BYTES {
            let message = "the backlog exceeds the limit of 64 MiB with its aliases expanded";
            return Err(ParseError::new(line, message, limits::SPLIT_HINT));
        }
        if self.size - start_size > MAX_ITEM_BYTES { Err(limits::build_item_size_error(line)) } else { Ok(()) }
    }

    fn read_key(&mut self, key: YamlEvent<'a>) -> Result<String, ParseError> {
        Ok(self.read_value(key, MAX_YAML_DEPTH)?.as_str().unwrap_or_default().to_owned())
    }

    fn read_record(&mut self, first: YamlEvent<'a>) -> Result<TaskRecord<'a>, ParseError> {
        let Event::MappingStart { anchor_id, .. } = first.event else {
            return Err(ParseError::new(first.line, "expected a task", "Write each task as `name: value` lines"));
        };
        self.task_start = (first.line, self.size);
        let is_flow = self.text[first.span.start..].starts_with('{');
        let (mut start, mut fields) = (is_flow.then_some(first.span.start), BTreeMap::new());
        while let Some(key) = self.read_inner_event()? {
            start.get_or_insert(key.span.start);
            let (line, key_end) = (key.line, key.span.end);
            let (name, next) = (self.read_key(key)?, self.read_event()?);
            let (span, value) = (next.span.clone(), self.read_value(next, 0)?);
            if let ("<<", Some(merged)) = (&*name, value.as_object()) {
                for (name, value) in merged {
                    let field = TaskField { span: None, value: value.clone() };
                    fields.entry(normalize_name(name)).or_insert(field);
                }
                continue;
            }
            // The span of an omitted value is the empty range after its colon.
            let is_omitted = value.is_null() && !NULL_LITERALS.contains(&&self.text[span.clone()]);
            let colon = self.text[key_end..].find(':').map_or(key_end, |offset| key_end + offset + 1);
            let field = TaskField { span: Some(if is_omitted { colon..colon } else { span }), value };
            if fields.insert(normalize_name(&name), field).is_some_and(|earlier| earlier.span.is_some()) {
                return Err(ParseError::from_message(line, format!("duplicate key `{name}`")));
            }
        }
        if anchor_id != 0 {
            let map = fields.iter().map(|(name, field)| (name.clone(), field.value.clone())).collect();
            self.anchors.insert(anchor_id, (Value::Object(map), self.size - self.task_start.1));
        }
        Ok(TaskRecord::new(self.text, start.unwrap_or(first.span.start), first.line, fields))
    }

    fn read_value(&mut self, next: YamlEvent<'a>, depth: usize) -> Result<Value, ParseError> {
        let start_size = self.size;
        let (anchor, value) = match next.event {
            Event::Scalar { value, style, anchor_id, .. } => {
                self.add_size(value.len() + 1)?;
                let is_null = matches!(style, ScalarStyle::Plain { .. })
                    && (value.is_empty() || NULL_LITERALS.contains(&&*value));
                (anchor_id, if is_null { Value::Null } else { value.into() })
            }
            Event::Alias { anchor_id, .. } => {
                let (value, size) = self.anchors.get(&anchor_id).cloned().unwrap_or_default();
                self.add_size(size)?;
                (0, value)
            }
            _ if depth == MAX_YAML_DEPTH => {
                return Err(ParseError::from_message(next.line, format!("nesting exceeds {MAX_YAML_DEPTH} levels")));
            }
            Event::SequenceStart { anchor_id, .. } => {
                let mut values = Vec::new();
                while let Some(next) = self.read_inner_event()? {
                    self.add_size(1)?;
                    values.push(self.read_value(next, depth + 1)?);
                }
                (anchor_id, values.into())
            }
            Event::MappingStart { anchor_id, .. } => {
                let mut map = serde_json::Map::new();
                while let Some(key) = self.read_inner_event()? {
                    let (name, next) = (self.read_key(key)?, self.read_event()?);
                    map.insert(name, self.read_value(next, depth + 1)?);
                }
                (anchor_id, map.into())
            }
            _ => (0, Value::Null),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (value.clone(), self.size - start_size));
        }
        Ok(value)
    }
}
