//! Parses the tool calls in a reply, including those that a weak model malforms or writes as text.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::model_client::ModelReply;
use crate::util::text::truncate_to_line;

#[derive(Debug)]
pub(super) struct ToolCall {
    pub(super) name: String,
    /// A JSON object, or `None` if the arguments cannot be parsed.
    pub(super) arguments: Option<Value>,
    /// The unmodified call, or null for an inline call. Some servers add a signature that must be sent back.
    pub(super) original: Value,
}

impl ToolCall {
    pub fn format_summary(&self) -> String {
        let target = self.arguments.as_ref().and_then(|arguments| {
            ["command", "pattern", "path", "id"].into_iter().find_map(|name| arguments[name].as_str())
        });
        format!("{} {}", self.name, target.unwrap_or_default())
    }
}

pub(super) fn parse_structured_calls(reply: &ModelReply) -> Vec<ToolCall> {
    let create_call = |original: &Value| ToolCall {
        name: parse_tool_name(&original["function"]),
        arguments: parse_arguments(&original["function"]["arguments"]),
        original: original.clone(),
    };
    reply.message["tool_calls"].as_array().into_iter().flatten().map(create_call).collect()
}

/// Parses calls that are written in `text` as tags or as JSON, and whose name passes `is_tool`.
pub(super) fn parse_inline_calls(text: &str, is_tool: impl Fn(&str) -> bool) -> Vec<ToolCall> {
    let create_call =
        |name: String, arguments| is_tool(&name).then_some(ToolCall { name, arguments, original: Value::Null });
    let mut calls: Vec<ToolCall> =
        parse_tagged_calls(text).filter_map(|(name, arguments)| create_call(name, Some(arguments))).collect();
    let mut rest = if calls.is_empty() { text } else { "" };
    while let Some(offset) = rest.find('{') {
        let (value, length) = parse_json_prefix(&rest[offset..]).unwrap_or((Value::Null, 1));
        let value = if value["function"].is_object() { &value["function"] } else { &value };
        let raw_arguments = ["arguments", "parameters", "input"].into_iter().find_map(|key| value.get(key));
        calls.extend(raw_arguments.and_then(|raw| create_call(parse_tool_name(value), parse_arguments(raw))));
        rest = &rest[offset + length..];
    }
    calls
}

/// Whether `text`, in which no call could be parsed, looks like an attempt at one.
pub(super) fn is_malformed_call(text: &str) -> bool {
    let prefixes = ["<tool_call>", "<function=", "[TOOL_CALLS]", "{\"name\""];
    text.lines().any(|line| prefixes.iter().any(|prefix| line.starts_with(prefix)))
}

fn parse_tool_name(function: &Value) -> String {
    let name = function["name"].as_str().unwrap_or_default().trim_start_matches("functions.");
    let name = name.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next();
    truncate_to_line(name.filter(|name| !name.is_empty()).unwrap_or("unnamed"), 64)
}

/// Repairs only unambiguous defects: a code fence or prose around the object, or double-encoded JSON.
fn parse_arguments(raw_arguments: &Value) -> Option<Value> {
    match raw_arguments {
        Value::Object(_) => Some(raw_arguments.clone()),
        Value::Null => Some(Map::new().into()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new().into()),
        Value::String(text) => match serde_json::from_str(text) {
            Ok(inner) => parse_arguments(&inner),
            Err(_) => parse_json_prefix(&text[text.find('{')?..]).map(|(value, _)| value),
        },
        _ => None,
    }
}

/// Returns the JSON value at the start of `text`, and its length in bytes.
fn parse_json_prefix(text: &str) -> Option<(Value, usize)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, values.byte_offset()))
}

/// Parses Qwen's format: `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
fn parse_tagged_calls(text: &str) -> impl Iterator<Item = (String, Value)> {
    fn compile_tag_pattern(name: &str) -> Option<Regex> {
        RegexBuilder::new(&format!(r"(?s)<{name}=([\w-]+)>\n?(.*?)\n?</{name}>")).unicode(false).build().ok()
    }
    static TAG_PATTERNS: LazyLock<[Option<Regex>; 2]> =
        LazyLock::new(|| ["function", "parameter"].map(compile_tag_pattern));
    let find_elements = |tag: &Option<Regex>, text: &str| -> Vec<(String, String)> {
        let matches = tag.iter().flat_map(|tag| tag.captures_iter(text.as_bytes()));
        matches.map(|groups| [1, 2].map(|index| String::from_utf8_lossy(&groups[index]).into_owned()).into()).collect()
    };
    find_elements(&TAG_PATTERNS[0], text)
        .into_iter()
        .map(move |(name, body)| (name, find_elements(&TAG_PATTERNS[1], &body).into_iter().collect()))
}
