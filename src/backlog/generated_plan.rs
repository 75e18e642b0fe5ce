//! Validates the backlog, or the ordering fields for one, that a model returns to `gbfleet plan`.

use std::{collections::BTreeMap, fmt::Write, sync::Arc};

use serde::Deserialize;

use super::descriptor::Backlog;
use crate::{
    model::{BacklogStatus, Error, ErrorKind, Item, ItemKey, Result},
    util::text::compute_digest,
};

#[derive(Clone, Debug)]
pub struct PlanRequest {
    /// The file that the plan is written to.
    pub backlog: Backlog,
    /// A specification, or the backlog's text if `is_annotation`.
    pub source: String,
    /// The model adds `touches` and `after` to existing items, instead of writing new ones.
    pub is_annotation: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct OrderAnnotation {
    touches: Vec<String>,
    after: Vec<String>,
}

fn create_plan_error(message: impl std::fmt::Display) -> Error {
    Error::from_message(ErrorKind::Config, message)
}

impl PlanRequest {
    /// The lines before and after the plan in a response.
    pub(crate) const MARKERS: [&str; 2] = ["BEGIN-PLAN", "END-PLAN"];

    /// The key is unique to each run, so that each run has its own attempts.
    pub(crate) fn create_plan_item(&self) -> Arc<Item> {
        let key = ItemKey(compute_digest(["plan", &jiff::Timestamp::now().to_string()]));
        Arc::new(Item::new("plan".into(), key, format!("Plan {}", self.backlog.name)))
    }

    /// The open items of `source` that have no ordering fields.
    pub(crate) fn list_unordered_items(&self) -> Result<Vec<Item>> {
        let mut items = self.backlog.parse_bytes(self.source.as_bytes())?;
        items
            .retain(|item| item.is_schedulable() && item.status == BacklogStatus::Open && item.waits_for_earlier_items);
        Ok(items)
    }

    /// Returns the backlog's new text and its items. Fails if `message` does not contain a valid plan.
    pub(crate) fn parse_response(&self, message: &str) -> Result<(String, Vec<Item>)> {
        let plan = extract_plan(message)?;
        let text = if self.is_annotation { self.apply_annotations(&plan)? } else { format!("{}\n", plan.trim()) };
        let items = self.backlog.parse_bytes(text.as_bytes())?;
        let list_keys = |items: &[Item]| items.iter().map(|item| (item.key.clone(), item.status)).collect::<Vec<_>>();
        if self.is_annotation && list_keys(&items) != list_keys(&self.backlog.parse_bytes(self.source.as_bytes())?) {
            return Err(create_plan_error("adding the fields changes the backlog's set of items"));
        }
        let is_invalid =
            |item: &&Item| item.is_schedulable() && (item.status != BacklogStatus::Open || item.touches.is_empty());
        match items.iter().find(is_invalid).filter(|_| !self.is_annotation) {
            Some(item) => Err(create_plan_error(format_args!("{} must be an unchecked item with `touches`", item.id))),
            None => Ok((text, items)),
        }
    }

    /// Inserts the fields in the JSON `plan` below their items in `source`. No existing line changes.
    fn apply_annotations(&self, plan: &str) -> Result<String> {
        let mut by_id: BTreeMap<String, OrderAnnotation> = serde_json::from_str(plan)
            .map_err(|error| create_plan_error(format_args!("the plan is not JSON of the requested form: {error}")))?;
        let mut by_line = BTreeMap::new();
        for item in self.list_unordered_items()? {
            let Some(annotation) = by_id.remove(&*item.id).filter(|annotation| !annotation.touches.is_empty()) else {
                return Err(create_plan_error(format_args!("{} has no `touches`", item.id)));
            };
            by_line.insert(item.line, annotation);
        }
        let newline = if self.source.contains("\r\n") { "\r\n" } else { "\n" };
        let mut text = String::new();
        for (line, line_number) in self.source.split_inclusive('\n').zip(1..) {
            text += line;
            let Some(OrderAnnotation { touches, after }) = by_line.get(&line_number) else { continue };
            text.extend((!line.ends_with('\n')).then_some(newline));
            let indent: String =
                line.chars().take_while(|&c| c != '[').map(|c| if c == '\t' { c } else { ' ' }).collect();
            for (name, values) in
                [("touches", touches), ("after", after)].iter().filter(|(_, values)| !values.is_empty())
            {
                let _ = write!(text, "{indent}- {name}: {}{newline}", values.join(", ").replace(char::is_control, " "));
            }
        }
        Ok(text)
    }
}

/// The text between the last markers in `message`, without an enclosing code fence.
fn extract_plan(message: &str) -> Result<String> {
    let lines: Vec<&str> = message.lines().collect();
    let find_marker = |marker: &str| lines.iter().rposition(|line| line.trim_matches([' ', '`', '*']) == marker);
    let [begin, end] = PlanRequest::MARKERS;
    match find_marker(begin).zip(find_marker(end)).and_then(|(first, last)| lines.get(first + 1..last)) {
        Some([open, plan @ .., close]) if open.starts_with("```") && close.starts_with("```") => Ok(plan.join("\n")),
        Some(plan) => Ok(plan.join("\n")),
        None => Err(create_plan_error(format_args!("the response has no plan between the lines {begin} and {end}"))),
    }
}
