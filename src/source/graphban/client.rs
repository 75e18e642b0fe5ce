//! The HTTP client for a Graphban server: JSON-RPC on `api/mcp`, and plain POST requests on a few other routes.
//!
//! A tool's error arrives with status 200 and is returned to the caller. A request without a usable response is
//! retried until the outage exceeds a seat's presence TTL. It does not use `rmcp`, because it must know whether a
//! failed write can have been executed.

use std::{
    collections::VecDeque,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use reqwest::{Response, Url};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::json::remove_null_fields;
use crate::{
    model::{Error, ErrorKind, Result},
    util::{http, mutex::lock_mutex, text::truncate_to_line},
};

/// A hosted server allows 300 calls per minute for a whole organisation.
const MAX_CALLS_PER_MINUTE: usize = 180;
const MINUTE: Duration = Duration::from_secs(60);
/// The outage timeout before a wave opens, and after `shorten_timeouts`.
const MIN_OUTAGE_TIMEOUT: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(4))
    .without_max_times();
/// The delay before each repetition of a write that had no response and no effect.
const LOST_WRITE_DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(4)];
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const AUTHORIZATION_ERROR_CODES: [&str; 6] =
    ["unauthorized", "unauthorised", "forbidden", "not_permitted", "revoked", "role"];

/// The server executed a tool call and rejected it.
#[derive(Clone, Debug)]
pub(super) struct ToolError {
    pub(super) code: String,
    pub(super) message: String,
}

pub(super) type ToolReply = Result<Value, ToolError>;

impl ToolError {
    pub fn new(code: &str, message: impl ToString) -> Self {
        Self { code: code.into(), message: message.to_string() }
    }

    pub fn is_authorization_error(&self) -> bool {
        AUTHORIZATION_ERROR_CODES.contains(&self.code.as_str())
    }

    pub fn into_error(self, tool: &str) -> Error {
        let message = format!("the server rejected {tool}: {}", truncate_to_line(&self.message, 400));
        let hint = "Check --project, and that GBFLEET_API_KEY is a planner's key with the write scope";
        if self.is_authorization_error() { Error::config(message, hint) } else { Error::internal(message) }
    }
}

#[derive(Debug, thiserror::Error)]
enum RequestError {
    /// The server did not execute the request, so any request can be repeated.
    #[error("{cause}")]
    NotExecuted { cause: String, retry_after: Option<Duration> },
    /// The server may have executed the request.
    #[error("{0}")]
    Indeterminate(String),
    #[error("route not found")]
    RouteNotFound,
    #[error(transparent)]
    Fatal(#[from] Error),
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        let cause = http::describe_request_error(&error);
        if error.is_connect() { Self::NotExecuted { cause, retry_after: None } } else { Self::Indeterminate(cause) }
    }
}

pub(super) struct GraphbanClient {
    http: reqwest::Client,
    server_url: Url,
    api_key: SecretString,
    /// Added to every tool call as `project_id`.
    project: Option<String>,
    /// The times of the most recent calls. `None` for a loopback server, which is not rate limited.
    recent_calls: Option<tokio::sync::Mutex<VecDeque<Instant>>>,
    outage_start: Mutex<Option<Instant>>,
    outage_timeout_seconds: AtomicU64,
    has_short_timeouts: AtomicBool,
}

impl GraphbanClient {
    pub fn new(server_url: &Url, api_key: SecretString, project: Option<&str>) -> Result<Self> {
        Ok(Self {
            http: http::build_client(server_url)?,
            server_url: server_url.clone(),
            api_key,
            project: project.map(Into::into),
            recent_calls: (!http::is_loopback(server_url)).then(Default::default),
            outage_start: Mutex::default(),
            outage_timeout_seconds: AtomicU64::new(0),
            has_short_timeouts: AtomicBool::new(false),
        })
    }

    pub fn with_project(self, project: &str) -> Self {
        Self { project: Some(project.into()), ..self }
    }

    pub fn set_outage_timeout(&self, seconds: u64) {
        self.outage_timeout_seconds.store(seconds, Relaxed);
    }

    pub fn shorten_timeouts(&self) {
        self.has_short_timeouts.store(true, Relaxed);
    }

    pub fn has_short_timeouts(&self) -> bool {
        self.has_short_timeouts.load(Relaxed)
    }

    pub async fn list_tools(&self) -> Result<Value> {
        self.send_idempotent(|| self.send_rpc("tools/list", json!({}))).await
    }

    /// As [`Self::call_tool`], but a rejection is an error.
    pub async fn query_tool(&self, tool: &str, arguments: Value) -> Result<Value> {
        self.call_tool(tool, arguments).await?.map_err(|error| error.into_error(tool))
    }

    /// Calls an idempotent `tool`, with retries. Null arguments are omitted.
    pub async fn call_tool(&self, tool: &str, arguments: Value) -> Result<ToolReply> {
        self.send_idempotent(|| self.send_tool_call(tool, &arguments)).await
    }

    /// Calls a `tool` that is not idempotent. If the response is lost, `find_result` reads the server and returns
    /// the result if the call took effect. The call is repeated only if it returns `None`.
    pub async fn call_tool_once<F>(
        &self,
        tool: &str,
        arguments: Value,
        find_result: impl Fn() -> F,
    ) -> Result<ToolReply>
    where
        F: Future<Output = Result<Option<Value>>>,
    {
        let attempt = || async {
            match self.send_with_retry(false, || self.send_tool_call(tool, &arguments)).await {
                Err(error @ RequestError::Indeterminate(_)) => find_result().await?.map(Ok).ok_or(error),
                result => result,
            }
        };
        let is_lost = |error: &RequestError| matches!(error, RequestError::Indeterminate(_));
        attempt.retry(LOST_WRITE_DELAYS.into_iter()).when(is_lost).await.map_err(|error| match error {
            RequestError::Indeterminate(cause) => {
                let attempt_count = LOST_WRITE_DELAYS.len() + 1;
                Error::internal(format!("{tool} failed {attempt_count} times, although other calls succeed: {cause}"))
            }
            other => self.convert_error(other),
        })
    }

    /// Posts `body` without its null fields, and retries through an outage. Returns whether `route` exists.
    pub async fn post_json(&self, route: &str, body: Value) -> Result<bool> {
        let body = remove_null_fields(body);
        self.send_idempotent(|| self.send_post(route, &body, Duration::from_secs(10))).await
    }

    /// As [`Self::post_json`], but makes one short attempt and ignores a failure.
    pub async fn post_best_effort(&self, route: &str, body: Value) {
        match self.send_post(route, &remove_null_fields(body), Duration::from_secs(2)).await {
            Ok(_) => *lock_mutex(&self.outage_start) = None,
            Err(error) => tracing::debug!(route, %error, "ignored a failed POST"),
        }
    }

    async fn send_post(&self, route: &str, body: &Value, timeout: Duration) -> Result<bool, RequestError> {
        match self.send_request(route, body, Some(timeout)).await {
            Err(RequestError::RouteNotFound) => Ok(false),
            result => result.map(|_| true),
        }
    }

    async fn send_idempotent<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, RequestError>>,
    {
        self.send_with_retry(true, attempt).await.map_err(|error| self.convert_error(error))
    }

    /// Retries until the outage timeout. Unless `is_idempotent`, an `Indeterminate` error is returned immediately.
    async fn send_with_retry<T, F>(&self, is_idempotent: bool, attempt: impl FnMut() -> F) -> Result<T, RequestError>
    where
        F: Future<Output = Result<T, RequestError>>,
    {
        let started_at = Instant::now();
        let choose_delay = |error: &RequestError, backoff: Option<Duration>| {
            let (backoff, retry_after) = match error {
                RequestError::NotExecuted { retry_after, .. } => (backoff?, *retry_after),
                RequestError::Indeterminate(_) if is_idempotent => (backoff?, None),
                _ => return None,
            };
            let outage_start = started_at.min(*lock_mutex(&self.outage_start).get_or_insert(started_at));
            let (delay, timeout) = (retry_after.unwrap_or(backoff).clamp(backoff, MINUTE), self.get_outage_timeout());
            (outage_start.elapsed() < timeout).then_some(delay.min(timeout))
        };
        attempt.retry(BACKOFF).adjust(choose_delay).await.inspect(|_| *lock_mutex(&self.outage_start) = None)
    }

    fn get_outage_timeout(&self) -> Duration {
        let seconds = if self.has_short_timeouts() { 0 } else { self.outage_timeout_seconds.load(Relaxed) };
        Duration::from_secs(seconds).max(MIN_OUTAGE_TIMEOUT)
    }

    /// Converts the final `error` of a request, after all retries.
    fn convert_error(&self, error: RequestError) -> Error {
        let (url, seconds) = (&self.server_url, self.get_outage_timeout().as_secs());
        match error {
            RequestError::Fatal(error) => error,
            RequestError::RouteNotFound => Error::config(
                format!("{url} is not a Graphban server"),
                "Pass the base URL to --server, without /api/mcp",
            ),
            RequestError::NotExecuted { cause, .. } | RequestError::Indeterminate(cause) => {
                let message = format!("no response from {url} within {seconds} s: {cause}");
                Error::new(ErrorKind::Unreachable, message, "Run again when the server is available: all work is saved")
            }
        }
    }

    async fn send_tool_call(&self, tool: &str, arguments: &Value) -> Result<ToolReply, RequestError> {
        let mut arguments = arguments.as_object().cloned().unwrap_or_default();
        arguments.retain(|_, value| !value.is_null());
        arguments.extend(self.project.clone().map(|project| ("project_id".to_owned(), project.into())));
        let mut result = self.send_rpc("tools/call", json!({"name": tool, "arguments": arguments})).await?;
        let content = result["structuredContent"].take();
        if result["isError"] != true {
            let create_error = || Error::internal(format!("the server's response to {tool} has no structuredContent"));
            return Ok(Ok(Some(content).filter(Value::is_object).ok_or_else(create_error)?));
        }
        let message = content["error"]["message"].as_str().or(result["content"][0]["text"].as_str());
        let message = message.unwrap_or_default().replace(self.api_key.expose_secret(), "[secret]");
        match content["error"]["code"].as_str().unwrap_or("unknown") {
            // The server rolls back a call that fails with `internal`.
            "rate_limited" | "internal" => Err(RequestError::NotExecuted { cause: message, retry_after: None }),
            code => Ok(Err(ToolError::new(code, message))),
        }
    }

    async fn send_rpc(&self, method: &str, params: Value) -> Result<Value, RequestError> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let mut response = self.send_request("api/mcp", &request, None).await?;
        let result = response.get_mut("result").map(Value::take).filter(Value::is_object);
        result.ok_or_else(|| {
            let cause = response["error"]["message"].as_str().unwrap_or("the response is not a JSON-RPC result");
            Error::internal(format!("{method} failed on the server: {}", truncate_to_line(cause, 300))).into()
        })
    }

    async fn send_request(&self, route: &str, body: &Value, timeout: Option<Duration>) -> Result<Value, RequestError> {
        self.wait_for_rate_limit().await;
        let url = format!("{}/{route}", self.server_url.as_str().trim_end_matches('/'));
        let request = self.http.post(url).header("X-API-Key", self.api_key.expose_secret()).json(body);
        let response = http::send_request(timeout.into_iter().fold(request, reqwest::RequestBuilder::timeout)).await?;
        check_status(route, &response)?;
        let text = http::read_body_text(response, MAX_RESPONSE_BYTES).await?;
        if text.len() > MAX_RESPONSE_BYTES {
            return Err(
                Error::internal(format!("the response to {route} exceeds {} MiB", MAX_RESPONSE_BYTES >> 20)).into()
            );
        }
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    async fn wait_for_rate_limit(&self) {
        let Some(recent_calls) = &self.recent_calls else { return };
        let mut recent_calls = recent_calls.lock().await;
        if recent_calls.len() == MAX_CALLS_PER_MINUTE
            && let Some(oldest) = recent_calls.pop_front()
        {
            tokio::time::sleep_until(oldest + MINUTE).await;
        }
        recent_calls.push_back(Instant::now());
    }
}

fn check_status(route: &str, response: &Response) -> Result<(), RequestError> {
    let status = response.status();
    Err(match status.as_u16() {
        200..=299 => return Ok(()),
        300..=399 => {
            let message = format!("the server redirects (HTTP {status}), which could send the key to another host");
            Error::config(message, "Pass the redirect's target URL to --server").into()
        }
        401 => Error::config("the server does not accept GBFLEET_API_KEY", "Set it to a current key").into(),
        404 | 405 => RequestError::RouteNotFound,
        429 => {
            let seconds = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
            RequestError::NotExecuted { cause: format!("HTTP {status}"), retry_after: seconds.map(Duration::from_secs) }
        }
        408 | 500..=599 => RequestError::Indeterminate(format!("HTTP {status}")),
        _ => Error::internal(format!("POST {route} failed with HTTP {status}")).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No test sends a request with it.
    fn create_client() -> GraphbanClient {
        GraphbanClient::new(&"http://graphban.invalid".parse().unwrap(), "key".into(), None).unwrap()
    }

    /// Returns the time of each attempt in milliseconds, if every attempt fails with `create_error()`.
    async fn record_attempts(is_idempotent: bool, create_error: impl Fn() -> RequestError) -> Vec<u128> {
        let (client, started_at, mut times) = (create_client(), Instant::now(), Vec::new());
        client.set_outage_timeout(10);
        let attempt = || {
            // `backon` multiplies in `f32` and the timer rounds up, which can add 1 ms to each delay.
            times.push(started_at.elapsed().as_millis() / 10 * 10);
            std::future::ready(Err::<(), _>(create_error()))
        };
        client.send_with_retry(is_idempotent, attempt).await.unwrap_err();
        times
    }

    #[tokio::test(start_paused = true)]
    async fn idempotent_request_backs_off_until_the_outage_timeout() {
        let times = record_attempts(true, || RequestError::Indeterminate("HTTP 502".into())).await;
        assert_eq!(times, [0, 100, 300, 700, 1500, 3100, 6300, 10_300]);
    }

    #[tokio::test(start_paused = true)]
    async fn indeterminate_write_is_not_retried() {
        assert_eq!(record_attempts(false, || RequestError::Indeterminate("HTTP 502".into())).await, [0]);
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_replaces_a_shorter_backoff() {
        let retry_after = Some(Duration::from_secs(6));
        let times =
            record_attempts(false, || RequestError::NotExecuted { cause: "HTTP 429".into(), retry_after }).await;
        assert_eq!(times, [0, 6000, 12_000]);
    }

    #[tokio::test(start_paused = true)]
    async fn calls_to_a_hosted_server_are_rate_limited() {
        let (client, mut times) = (create_client(), Vec::new());
        for _ in 0..1000 {
            client.wait_for_rate_limit().await;
            times.push(Instant::now());
        }
        assert_eq!(times[MAX_CALLS_PER_MINUTE - 1], times[0]);
        assert!(times.windows(MAX_CALLS_PER_MINUTE + 1).all(|calls| calls[MAX_CALLS_PER_MINUTE] - calls[0] >= MINUTE));
    }
}
