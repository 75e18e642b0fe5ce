//! Parses the JSON object that may end an agent's final message. Text before that object has no effect.

use std::collections::VecDeque;

use serde_json::{Map, Value};

use crate::{
    model::{Failure, ItemPart, JobOutcome, ReviewDecision},
    util::text::{truncate_middle, truncate_to_line},
};

/// The object must be within this many bytes of the end.
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The number of parts that a captain may split an item into.
pub const MAX_PARTS: usize = 8;
/// The stored length of an agent's text that a later prompt quotes as evidence, or as a summary.
pub(super) const MAX_EVIDENCE_BYTES: usize = 8 << 10;
pub(super) const MAX_SUMMARY_BYTES: usize = 1 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum BuilderResponse {
    Blocked(String),
    Unchanged(String),
}

pub fn parse_builder_response(message: &str) -> Option<BuilderResponse> {
    let (_, object) = parse_final_object(message)?;
    let get_text = |key: &str| get_string_field(&object, key).filter(|text| !text.is_empty());
    get_text("blocked").map(BuilderResponse::Blocked).or_else(|| get_text("unchanged").map(BuilderResponse::Unchanged))
}

/// The only advice from a captain that has an effect.
#[derive(Debug, PartialEq, Eq)]
pub enum CaptainResponse {
    Retry(String),
    Split(Vec<ItemPart>),
    Ask(String),
}

pub fn parse_captain_response(message: &str) -> Option<CaptainResponse> {
    let object = parse_standalone_object(message)?;
    let get_text = |key: &str| get_string_field(&object, key).filter(|text| !text.is_empty());
    let parts: Option<Vec<ItemPart>> = object.get("split").and_then(|parts| serde_json::from_value(parts.clone()).ok());
    let truncate_part = |part: ItemPart| ItemPart {
        title: truncate_to_line(&part.title, 200),
        description: truncate_middle(&part.description, 4096),
    };
    let parts = parts.filter(|parts| (2..=MAX_PARTS).contains(&parts.len()));
    let split = parts.map(|parts| CaptainResponse::Split(parts.into_iter().map(truncate_part).collect()));
    get_text("ask").map(CaptainResponse::Ask).or(split).or(get_text("retry").map(CaptainResponse::Retry))
}

/// Which of two changes a judge prefers: 0 for the first.
pub fn parse_preferred_candidate(message: &str) -> Option<usize> {
    let winner = get_string_field(&parse_standalone_object(message)?, "winner")?;
    ["A", "B"].iter().position(|name| winner.eq_ignore_ascii_case(name))
}

/// Whether `patch` contains the final object of `message`, ignoring spacing, escaping and reversed key order.
pub fn is_response_in_patch(message: &str, patch: impl Iterator<Item = u8>) -> bool {
    let Some((_, object)) = parse_final_object(message) else { return false };
    let pairs: Vec<String> =
        object.iter().map(|(key, value)| format!("{key}{}", value.as_str().unwrap_or_default())).collect();
    let is_significant = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"{}".contains(byte);
    let normalize =
        |text: String| format!("{{{text}}}").to_ascii_lowercase().bytes().filter(is_significant).collect::<Vec<_>>();
    let forms = [pairs.concat(), pairs.iter().rev().map(String::as_str).collect()].map(normalize);
    let mut window = VecDeque::new();
    patch.filter(is_significant).any(|byte| {
        window.push_back(byte.to_ascii_lowercase());
        window.drain(..window.len().saturating_sub(forms[0].len()));
        byte == b'}' && forms.iter().any(|form| window == *form)
    })
}

/// The final object, if it is alone on its line. Preceding text may negate it, or mark it as a line of the diff.
fn parse_standalone_object(message: &str) -> Option<Map<String, Value>> {
    parse_final_object(message)
        .filter(|(line_prefix, _)| line_prefix.trim_matches([' ', '\t', '`']).is_empty())
        .map(|(_, object)| object)
}

/// `None` is an abstention.
pub fn parse_review_decision(message: &str) -> Option<ReviewDecision> {
    let object = parse_standalone_object(message)?;
    let reason = get_string_field(&object, "reason").unwrap_or_default();
    match get_string_field(&object, "verdict")?.to_lowercase().as_str() {
        "approve" => Some(ReviewDecision::Approve(reason)),
        "revise" => Some(ReviewDecision::Revise(reason)),
        _ => None,
    }
}

fn get_string_field(object: &Map<String, Value>, key: &str) -> Option<String> {
    Some(object.get(key)?.as_str()?.trim().to_owned())
}

/// The final object, with the text that precedes it on its line.
fn parse_final_object(message: &str) -> Option<(&str, Map<String, Value>)> {
    // Models often put JSON in a code fence.
    let message = message.trim_end().trim_end_matches('`').trim_end();
    let tail = &message[message.ceil_char_boundary(message.len().saturating_sub(MAX_RESPONSE_BYTES))..];
    tail.strip_suffix('}')?;
    let (offset, object) =
        tail.rmatch_indices('{').find_map(|(offset, _)| Some((offset, serde_json::from_str(&tail[offset..]).ok()?)))?;
    Some((tail[..offset].rsplit('\n').next().unwrap_or_default(), object))
}

/// The failure of a charged job whose `outcome` has no usable response. `role` names the agent, as in "the judge".
pub(super) fn describe_failure(role: &str, outcome: &JobOutcome) -> Failure {
    let (predicate, evidence) = match outcome {
        JobOutcome::Completed(message) => ("gave no verdict", message.as_str()),
        JobOutcome::Crashed(output) => ("failed", output.as_str()),
        JobOutcome::Refused(error) => ("ran out of context", error.message.as_str()),
        JobOutcome::TimedOut => ("reached its wall clock", "--child-wall-clock sets the limit"),
        JobOutcome::Stopped | JobOutcome::TokenLimitExceeded | JobOutcome::Cancelled => ("was killed from outside", ""),
    };
    Failure { summary: format!("{role} {predicate}"), evidence: truncate_middle(evidence, MAX_EVIDENCE_BYTES) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_standalone_final_object_is_review_decision() {
        let approve = r#"{"verdict": "approve", "reason": "fine {really}"}"#;
        let approved = Some(ReviewDecision::Approve("fine {really}".into()));
        assert_eq!(parse_review_decision(approve), approved);
        assert_eq!(parse_review_decision(&format!("I read it.\n```json\n{approve}\n```\n")), approved);
        assert_eq!(parse_review_decision(&format!("It says {approve} but I am not sure.")), None);
        assert_eq!(parse_review_decision(&format!("Not done, so I cannot answer {approve}")), None);
        assert_eq!(parse_review_decision(&format!("The diff adds:\n+{approve}")), None);
        assert_eq!(parse_review_decision(&format!(r#"{{"quoted": {approve}}}"#)), None);
        assert_eq!(parse_review_decision(r#"{"verdict": "approved-ish"}"#), None);
    }

    #[test]
    fn builder_response_needs_nonempty_text() {
        assert_eq!(
            parse_builder_response(r#"Hm. {"blocked": "which?"}"#),
            Some(BuilderResponse::Blocked("which?".into()))
        );
        assert_eq!(parse_builder_response(r#"{"blocked": false}"#), None);
        assert_eq!(
            parse_builder_response(r#"{"blocked": "", "unchanged": "done"}"#),
            Some(BuilderResponse::Unchanged("done".into()))
        );
    }
}
