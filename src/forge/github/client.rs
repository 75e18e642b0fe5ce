//! The HTTP layer of GitHub's API: serialized requests, rate limits, conditional requests and redirects. It knows
//! no endpoint.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use reqwest::{Client, Method, StatusCode, Url, header::HeaderMap};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until, timeout_at},
};

use super::{auth::GitHubCredentials, error::ForgeError, retry::RetryBudget};
use crate::{
    model::{Error, ErrorKind, Result},
    util::{http, text::truncate_to_line},
};

pub(super) const PAGE_SIZE: usize = 100;
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RATE_LIMIT_DELAY: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_REDIRECTS: usize = 5;
const MAX_RESPONSE_BYTES: usize = 64 << 20;
const DOWNLOAD_TAIL_BYTES: usize = 1 << 20;
const MAX_CACHED_RESPONSES: usize = 2000;

/// The method, the URL and the JSON body.
pub(super) type ApiRequest<'a> = (Method, Url, Option<&'a Value>);

#[derive(Clone)]
pub(super) struct ResponsePage {
    pub(super) body: Value,
    pub(super) next: Option<Url>,
}

pub(super) struct GitHubClient {
    credentials: GitHubCredentials,
    http: Client,
    /// Locked for the duration of a request, because GitHub asks clients not to send concurrent requests.
    state: Mutex<RequestState>,
}

struct RequestState {
    next_request_at: Instant,
    next_write_at: Instant,
    last_success_at: Instant,
    /// Responses with their ETags. A 304 response does not count against the rate limit.
    cache: BTreeMap<Url, (String, ResponsePage)>,
}

impl GitHubClient {
    pub fn new(credentials: GitHubCredentials) -> Result<Self> {
        let (now, cache) = (Instant::now(), BTreeMap::new());
        let state = RequestState { next_request_at: now, next_write_at: now, last_success_at: now, cache };
        Ok(Self { http: http::build_client(&credentials.api_root)?, credentials, state: Mutex::new(state) })
    }

    pub fn credentials(&self) -> &GitHubCredentials {
        &self.credentials
    }

    pub fn build_url(&self, path: &str) -> Url {
        let mut url = self.credentials.api_root.clone();
        url.set_path(&format!("{}/{path}", self.credentials.api_root.path().trim_end_matches('/')));
        url
    }

    /// Enterprise Server serves GraphQL at `/api/graphql`, not under `/api/v3`.
    pub fn build_graphql_url(&self) -> Url {
        let mut url = self.build_url("graphql");
        url.set_path(&url.path().replace("/v3/graphql", "/graphql"));
        url
    }

    /// The token may be sent only to such a URL.
    fn is_api_origin(&self, url: &Url) -> bool {
        url.origin() == self.credentials.api_root.origin()
    }

    /// `request` must be idempotent.
    pub async fn send_with_retry(
        &self,
        request: ApiRequest<'_>,
        budget: &RetryBudget,
    ) -> Result<ResponsePage, ForgeError> {
        budget.run_with_retry(|| self.send_once(request.clone(), budget)).await
    }

    /// Waits until any rate limit ends, and makes one attempt. A limit that outlasts `budget` is `Fatal`.
    pub async fn send_once(
        &self,
        (method, url, body): ApiRequest<'_>,
        budget: &RetryBudget,
    ) -> Result<ResponsePage, ForgeError> {
        let queued_at = Instant::now();
        let mut state = self.state.lock().await;
        // Waiting for the lock counts against the deadline only while the requests ahead are failing.
        let deadline = budget.extend_deadline(state.last_success_at.saturating_duration_since(queued_at));
        if state.next_request_at > deadline.max(Instant::now()) {
            let delay = Duration::from_secs(state.next_request_at.duration_since(Instant::now()).as_secs() + 1);
            let hint = format!("Run again in {}", humantime::format_duration(delay));
            return Err(
                Error::new(ErrorKind::Unreachable, "GitHub's rate limit for this token is exhausted", hint).into()
            );
        }
        let graphql_query = body.and_then(|body| body["query"].as_str());
        let is_write = method != Method::GET && !graphql_query.is_some_and(|query| query.starts_with("query"));
        let (etag, cached_page) = state.cache.get(&url).filter(|_| method == Method::GET).cloned().unzip();
        sleep_until(if is_write { state.next_request_at.max(state.next_write_at) } else { state.next_request_at })
            .await;
        let response = self.send_following_redirects((method.clone(), url.clone(), body), etag.as_deref());
        let response = timeout_at(deadline, response).await;
        // A loopback server has no limit on writes.
        if is_write && !http::is_loopback(&self.credentials.api_root) {
            state.next_write_at = Instant::now() + MIN_WRITE_INTERVAL;
        }
        let (mut status, headers, json) =
            response.map_err(|_| ForgeError::Transient("no response before the deadline".into()))??;
        if let Some(page) = cached_page.filter(|_| status == StatusCode::NOT_MODIFIED) {
            state.last_success_at = Instant::now();
            return Ok(page);
        }
        // GraphQL reports errors, including its rate limit, with status 200.
        if graphql_query.is_some() && status.is_success() && json.as_ref().is_some_and(|json| json["errors"].is_array())
        {
            status = StatusCode::FORBIDDEN;
        }
        if !status.is_success() {
            let message = self.format_error_response(status, &json.unwrap_or_default());
            return Err(state.classify_failure(status, &headers, message));
        }
        state.last_success_at = Instant::now();
        state.next_request_at = Instant::now() + parse_reset_delay(&headers, SystemTime::now()).unwrap_or_default();
        let body = json.ok_or_else(|| ForgeError::Transient("the response is not JSON".into()))?;
        let next = parse_next_link(&headers).map(|link| {
            let next = Url::parse(link).ok().filter(|next| self.is_api_origin(next));
            next.ok_or_else(|| ForgeError::Rejected(status, "the next page is outside the API's origin".into()))
        });
        let page = ResponsePage { body, next: next.transpose()? };
        if method == Method::GET {
            state.cache_response(url, &headers, &page);
        }
        Ok(page)
    }

    /// A renamed repository redirects. Only redirects within the API's origin are followed.
    async fn send_following_redirects(
        &self,
        (method, mut url, body): ApiRequest<'_>,
        etag: Option<&str>,
    ) -> Result<(StatusCode, HeaderMap, Option<Value>), ForgeError> {
        let convert_error = |error| ForgeError::Transient(http::describe_request_error(&error));
        let mut redirect_count = 0;
        loop {
            let mut request = (self.http.request(method.clone(), url.clone()))
                .bearer_auth(self.credentials.token.expose_secret())
                .header("accept", "application/vnd.github+json")
                .header("x-github-api-version", "2022-11-28");
            if let Some(etag) = etag {
                request = request.header("if-none-match", etag);
            }
            if let Some(body) = body {
                request = request.json(body);
            }
            let response = http::send_request(request).await.map_err(convert_error)?;
            let (status, headers) = (response.status(), response.headers().clone());
            if !status.is_redirection() || status == StatusCode::NOT_MODIFIED {
                let bytes = http::read_body(response, MAX_RESPONSE_BYTES).await.map_err(convert_error)?;
                if bytes.len() > MAX_RESPONSE_BYTES {
                    return Err(ForgeError::Transient(format!(
                        "the response exceeds {} MiB",
                        MAX_RESPONSE_BYTES >> 20
                    )));
                }
                return Ok((status, headers, serde_json::from_slice(&bytes).ok()));
            }
            let target = headers.get("location").and_then(|target| url.join(target.to_str().ok()?).ok());
            redirect_count += 1;
            url = target.filter(|target| self.is_api_origin(target) && redirect_count <= MAX_REDIRECTS).ok_or_else(
                || {
                    let message = format!("{status}: redirects away from the API, or more than {MAX_REDIRECTS} times");
                    ForgeError::Rejected(status, message)
                },
            )?;
        }
    }

    /// Returns the last whole lines of the text that `url` redirects to. The target is signed, and gets no token.
    pub async fn download_tail(&self, url: Url) -> Option<String> {
        let state = self.state.lock().await;
        if state.next_request_at > Instant::now() {
            return None;
        }
        let request = self.http.get(url.clone()).bearer_auth(self.credentials.token.expose_secret());
        let mut response = http::send_request(request).await.ok()?;
        drop(state);
        if response.status().is_redirection() {
            let target = url.join(response.headers().get("location")?.to_str().ok()?).ok()?;
            let is_safe = if http::is_loopback(&url) { http::is_loopback(&target) } else { target.scheme() == "https" };
            let client = http::build_client(&target).ok().filter(|_| is_safe)?;
            response = http::send_to_secret_url(client.get(target)).await.ok()?;
        }
        let (mut response, mut tail) = (response.error_for_status().ok()?, Vec::new());
        while let Some(chunk) = response.chunk().await.ok()? {
            tail.extend_from_slice(&chunk);
            if tail.len() > 2 * DOWNLOAD_TAIL_BYTES {
                let excess = tail.len() - DOWNLOAD_TAIL_BYTES;
                tail.drain(..excess + tail[excess..].iter().position(|&byte| byte == b'\n').unwrap_or(0));
            }
        }
        Some(String::from_utf8_lossy_owned(tail))
    }

    /// Joins the status, `message` and the entries of `errors`, where a 422 response has its details.
    fn format_error_response(&self, status: StatusCode, body: &Value) -> String {
        let format_detail = |error: &Value| {
            let message = error.as_str().or(error["message"].as_str()).map(str::to_owned);
            message.or_else(|| Some(format!("`{}` is {}", error["field"].as_str()?, error["code"].as_str()?)))
        };
        let mut parts = vec![status.to_string()];
        parts.extend(body["message"].as_str().filter(|&text| Some(text) != status.canonical_reason()).map(Into::into));
        parts.extend(body["errors"].as_array().into_iter().flatten().filter_map(format_detail));
        truncate_to_line(&parts.join(": ").replace(self.credentials.token.expose_secret(), "[token]"), 400)
    }
}

impl RequestState {
    /// Also delays later requests if the response is a rate limit.
    fn classify_failure(&mut self, status: StatusCode, headers: &HeaderMap, message: String) -> ForgeError {
        if let Some(delay) = parse_rate_limit_delay(status, headers, &message, SystemTime::now()) {
            self.next_request_at = Instant::now() + delay;
        } else if !status.is_server_error() && status != StatusCode::REQUEST_TIMEOUT {
            return ForgeError::Rejected(status, message);
        }
        ForgeError::Transient(message)
    }

    fn cache_response(&mut self, url: Url, headers: &HeaderMap, page: &ResponsePage) {
        // A full last page can gain a `next` link while its ETag stays the same, so it is not cached.
        let is_full_last_page = page.next.is_none() && page.body.as_array().is_some_and(|list| list.len() >= PAGE_SIZE);
        self.cache.remove(&url);
        if self.cache.len() >= MAX_CACHED_RESPONSES {
            self.cache.clear();
        }
        if let Some(etag) = headers.get("etag").and_then(|etag| etag.to_str().ok()).filter(|_| !is_full_last_page) {
            self.cache.insert(url, (etag.into(), page.clone()));
        }
    }
}

fn parse_next_link(headers: &HeaderMap) -> Option<&str> {
    let mut links = headers.get("link")?.to_str().ok()?.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, relation)| relation.contains("rel=\"next\"")).map(|(url, _)| url)
}

/// Returns the delay before the next request, or `None` if the response is not a rate limit.
fn parse_rate_limit_delay(status: StatusCode, headers: &HeaderMap, message: &str, now: SystemTime) -> Option<Duration> {
    if !matches!(status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS) {
        return None;
    }
    let is_explicit = status == StatusCode::TOO_MANY_REQUESTS || message.to_lowercase().contains("rate limit");
    let retry_after = parse_integer_header(headers, "retry-after").map(Duration::from_secs);
    let delay = retry_after.or_else(|| parse_reset_delay(headers, now));
    Some(delay.or(is_explicit.then_some(Duration::from_secs(60)))?.clamp(Duration::from_secs(1), MAX_RATE_LIMIT_DELAY))
}

/// Returns the time until `x-ratelimit-reset` if `x-ratelimit-remaining` is 0.
fn parse_reset_delay(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let is_exhausted = parse_integer_header(headers, "x-ratelimit-remaining") == Some(0);
    let reset_at = parse_integer_header(headers, "x-ratelimit-reset").filter(|_| is_exhausted)?;
    let now = now.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(Duration::from_secs(reset_at).saturating_sub(now).min(MAX_RATE_LIMIT_DELAY))
}

fn parse_integer_header(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_delay(status: u16, headers: &[(&'static str, &str)], message: &str) -> Option<u64> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
        parse_rate_limit_delay(StatusCode::from_u16(status).unwrap(), &headers, message, now)
            .map(|delay| delay.as_secs())
    }

    #[test]
    fn rate_limit_is_distinguished_from_missing_permission() {
        let reset = ("x-ratelimit-reset", "1040");
        assert_eq!(parse_delay(403, &[("retry-after", "7"), ("x-ratelimit-remaining", "0"), reset], ""), Some(7));
        assert_eq!(parse_delay(403, &[("x-ratelimit-remaining", "0"), reset], ""), Some(40));
        assert_eq!(parse_delay(403, &[], "You have exceeded a secondary rate limit"), Some(60));
        assert_eq!(parse_delay(429, &[], ""), Some(60));
        assert_eq!(parse_delay(403, &[("x-ratelimit-remaining", "9"), reset], "Resource not accessible"), None);
    }
}
