//! Parses JSON one level at a time, so that each value keeps its offset and a large file is never one tree in memory.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    error::ParseError,
    limits::{self, MAX_ITEM_COUNT},
    task_record::{TaskField, TaskRecord, normalize_name},
    text_edit::{LineCounter, find_span},
};

/// The entries of an object, or of an array with empty names. At most `MAX_ITEM_COUNT + 1` are kept.
struct RawEntries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for RawEntries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawEntriesVisitor(PhantomData))
    }
}

struct RawEntriesVisitor<'de>(PhantomData<&'de ()>);

impl<'de> Visitor<'de> for RawEntriesVisitor<'de> {
    type Value = RawEntries<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let values = std::iter::from_fn(|| list.next_element().transpose()).take(MAX_ITEM_COUNT + 1);
        let entries = values.map(|value| Ok((String::new(), value?))).collect::<Result<_, A::Error>>()?;
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(RawEntries(entries))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose()).take(MAX_ITEM_COUNT + 1);
        let entries = entries.collect::<Result<_, _>>()?;
        while map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        Ok(RawEntries(entries))
    }
}

/// A JSON file. Every `slice` that its methods take or return is a subslice of `text`.
pub(super) struct JsonDocument<'a> {
    text: &'a str,
    line_counter: LineCounter<'a>,
}

impl<'a> JsonDocument<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, line_counter: LineCounter::new(text) }
    }

    pub fn find_line_number(&self, slice: &str) -> usize {
        self.line_counter.find_line_number(find_span(self.text, slice).start)
    }

    fn parse_slice<T: Deserialize<'a>>(&self, slice: &'a str) -> Result<T, ParseError> {
        serde_json::from_str(slice).map_err(|error| {
            let detail = error.to_string();
            let message = format!("invalid JSON: {}", detail.split(" at line ").next().unwrap_or(&detail));
            let hint = "JSON requires straight quotes, and allows no comments or trailing commas";
            ParseError::new(self.find_line_number(slice) + error.line().saturating_sub(1), message, hint)
        })
    }

    /// The names and unparsed values of the object or array `slice`, in order.
    pub fn parse_entries(&self, slice: &'a str) -> Result<Vec<(String, &'a str)>, ParseError> {
        let RawEntries(entries) = self.parse_slice(slice)?;
        match entries.get(MAX_ITEM_COUNT) {
            Some((_, value)) => Err(limits::build_item_count_error(self.find_line_number(value.get()))),
            None => Ok(entries.into_iter().map(|(name, value)| (name, value.get())).collect()),
        }
    }

    /// The elements of the last non-null entry that has one of `names`. Its value must be an array.
    pub fn find_list(&self, entries: &[(String, &'a str)], names: &[&str]) -> Result<Option<Vec<&'a str>>, ParseError> {
        let is_match = |(name, value): &&(String, &str)| names.contains(&&*normalize_name(name)) && *value != "null";
        let Some(&(ref name, value)) = entries.iter().rfind(is_match) else { return Ok(None) };
        if !value.starts_with('[') {
            return Err(ParseError::from_message(self.find_line_number(value), format!("`{name}` is not an array")));
        }
        Ok(Some(self.parse_entries(value)?.into_iter().map(|(_, value)| value).collect()))
    }

    /// Parses the task in `slice`, which follows `item_count` others. Also returns the elements under `subtask_keys`.
    pub fn parse_task(
        &self,
        slice: &'a str,
        item_count: usize,
        subtask_keys: &[&str],
    ) -> Result<(TaskRecord<'a>, Vec<&'a str>), ParseError> {
        let (slice, mut fields) = (slice.trim(), BTreeMap::new());
        let line = self.find_line_number(slice);
        if !slice.starts_with('{') {
            return Err(ParseError::new(line, "expected a task", "Write each task as a JSON object"));
        }
        let mut entries = self.parse_entries(slice)?;
        let subtasks = self.find_list(&entries, subtask_keys)?.unwrap_or_default();
        entries.retain(|(name, _)| !subtask_keys.contains(&&*normalize_name(name)));
        let byte_count = entries.iter().map(|(name, value)| name.len() + value.len()).sum();
        limits::check_item_limits(item_count, byte_count, line)?;
        for (name, value) in entries {
            let span = Some(find_span(self.text, value));
            fields.insert(normalize_name(&name), TaskField { span, value: self.parse_slice(value)? });
        }
        Ok((TaskRecord::new(self.text, find_span(self.text, slice).start, line, fields), subtasks))
    }
}
