//! Classifies a model endpoint's error from its status, headers and error fields.

use std::time::Duration;

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::{
    model::{ProviderError, ProviderErrorKind},
    util::text::truncate_to_line,
};

/// A 429 with a longer `Retry-After` is a usage limit.
const MAX_TRANSIENT_DELAY: Duration = Duration::from_secs(120);

const MALFORMED_CALL_PATTERNS: &str = "tool_use_failed|failed to parse|parsing tool call|does not match the expected";
const CONTEXT_LIMIT_PATTERNS: &str = "context_length|context length|context_size|context size|context window|context limit|\
    prompt is too long|input is too long|request too large|maximum number of tokens";
const USAGE_LIMIT_PATTERNS: &str = "per day|per-day|daily|weekly|monthly|usage limit|usage_limit|usage cap|spend limit|spend_limit|\
    key limit exceeded";
const BILLING_PATTERNS: &str = "insufficient_quota|credit_balance|credit balance|insufficient balance|insufficient credit|\
    billing_error|billing_not_active|billing_hard_limit";

#[derive(Debug)]
pub(super) enum ModelError {
    Provider(ProviderError),
    /// The server could not parse the model's tool call.
    MalformedToolCall(String),
    /// The endpoint rejected the request, for example because the model is unknown.
    InvalidRequest(String),
}

pub(super) fn create_context_error(message: impl Into<String>) -> ProviderError {
    ProviderError { kind: ProviderErrorKind::Context, message: message.into(), resets_at: None }
}

pub(super) fn create_transient_error(message: impl Into<String>) -> ModelError {
    ModelError::Provider(ProviderError { kind: ProviderErrorKind::Transient, message: message.into(), resets_at: None })
}

/// `error` is the body's error object, or its text.
pub(super) fn classify_error(status: u16, headers: &HeaderMap, error: &Value, now: Timestamp) -> ModelError {
    let detail = error["message"].as_str().or(error["detail"].as_str()).or(error.as_str()).unwrap_or_default();
    let codes = [&error["type"], &error["code"], &error["details"]["error_code"]].map(Value::as_str);
    let codes = codes.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let full_text = format!("{codes} {detail}").to_lowercase();
    // Errors with other statuses can quote the prompt or the reply, so only their codes and `prefix` are matched.
    let prefix = format!("{codes} {}", truncate_to_line(detail, 60)).to_lowercase();
    let billing_text = if matches!(status, 401..=403 | 429) { &full_text } else { &prefix };
    let matches_any = |text: &str, patterns: &str| patterns.split('|').any(|pattern| text.contains(pattern));
    let message = format!("HTTP {status}: {}", truncate_to_line(detail, 500));
    let retry_at = parse_retry_after(headers, now);
    let kind = match status {
        402 => ProviderErrorKind::Billing,
        400 | 500 if matches_any(&prefix, MALFORMED_CALL_PATTERNS) => return ModelError::MalformedToolCall(message),
        // A moderation rejection applies to this prompt, not to the credential.
        403 if error["metadata"]["flagged_input"].is_string() => return ModelError::InvalidRequest(message),
        400 | 403 | 429 if matches_any(billing_text, USAGE_LIMIT_PATTERNS) => ProviderErrorKind::Limit,
        400..=403 | 429 if matches_any(billing_text, BILLING_PATTERNS) => ProviderErrorKind::Billing,
        401 => ProviderErrorKind::Auth,
        _ if status == 413 || matches_any(&full_text, CONTEXT_LIMIT_PATTERNS) => ProviderErrorKind::Context,
        403 => ProviderErrorKind::Auth,
        429 if retry_at.is_some_and(|at| at > now + MAX_TRANSIENT_DELAY) => ProviderErrorKind::Limit,
        408 | 409 | 429 | 500.. => ProviderErrorKind::Transient,
        _ => return ModelError::InvalidRequest(format!("{message}. Check the endpoint's URL and the model's name")),
    };
    let resets_at = match kind {
        ProviderErrorKind::Limit => {
            retry_at.or_else(|| parse_reset_time(headers, error, detail)).filter(|at| *at > now)
        }
        ProviderErrorKind::Transient => retry_at,
        _ => None,
    };
    ModelError::Provider(ProviderError { kind, message, resets_at })
}

/// `Retry-After` is in seconds, or a date.
fn parse_retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Timestamp> {
    let value = headers.get("retry-after")?.to_str().ok()?.trim();
    match value.parse() {
        Ok(seconds) => now.checked_add(Duration::try_from_secs_f64(seconds).ok()?).ok(),
        Err(_) => jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok(),
    }
}

/// OpenRouter sends Unix milliseconds in a header. Anthropic puts a date in the message.
fn parse_reset_time(headers: &HeaderMap, error: &Value, detail: &str) -> Option<Timestamp> {
    let header = headers.get("x-ratelimit-reset").and_then(|value| value.to_str().ok());
    let milliseconds = header.or(error["metadata"]["headers"]["X-RateLimit-Reset"].as_str());
    milliseconds.and_then(|milliseconds| Timestamp::from_millisecond(milliseconds.parse().ok()?).ok()).or_else(|| {
        let time = detail.split_once("regain access on ")?.1.split_once(" UTC")?.0;
        TimeZone::UTC.to_timestamp(DateTime::strptime("%Y-%m-%d at %H:%M", time).ok()?).ok()
    })
}
