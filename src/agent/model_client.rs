//! A client for a model endpoint that uses the OpenAI or the Anthropic API format.

use std::time::Duration;

use backon::Retryable;
use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, Url};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{
    args::{EndpointOptions, ModelOptions},
    error_classification::{ModelError, classify_error, create_context_error, create_transient_error},
    output::AgentOutput,
};
use crate::{
    model::{
        Error, KEY_VARIABLE, ModelApi, ProviderError, ProviderErrorKind, Result, TokenUsage, URL_VARIABLE, Variables,
    },
    util::http,
};

/// The delay before each retry. The supervisor handles longer outages.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 8 << 20;
/// Anthropic's API requires `max_tokens`.
const ANTHROPIC_REPLY_TOKENS: u64 = 8192;
/// A prompt with fewer words fits any context window, so it is not checked for truncation.
const LARGE_PROMPT_WORDS: u64 = 1000;

pub(super) struct ModelClient {
    http: reqwest::Client,
    /// The prefix of `/chat/completions`.
    base_url: Url,
    api: ModelApi,
    api_key: Option<SecretString>,
    timeout: Duration,
}

pub(super) struct ModelReply {
    /// Excludes the model's reasoning.
    pub(super) text: String,
    /// The unmodified message, in OpenAI's format.
    pub(super) message: Value,
    pub(super) usage: Option<TokenUsage>,
    pub(super) is_truncated: bool,
}

impl ModelClient {
    pub fn new(endpoint: &EndpointOptions, variables: &Variables) -> Result<Self> {
        let get_variable = |name| variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let create_url_error =
            |cause| Error::config(cause, format!("Set {URL_VARIABLE} or --base-url, as in http://localhost:11434/v1"));
        let url = endpoint
            .base_url
            .as_deref()
            .or(get_variable(URL_VARIABLE))
            .ok_or_else(|| create_url_error("no endpoint URL is set"))?;
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut base_url = url.ok_or_else(|| create_url_error("the endpoint is not an http or https URL"))?;
        let path = base_url.path().trim_end_matches('/').to_owned();
        let lacks_version = path.is_empty() || (endpoint.api == ModelApi::Anthropic && !path.ends_with("/v1"));
        base_url.set_path(&if lacks_version { path + "/v1" } else { path });
        let api_key = get_variable(KEY_VARIABLE);
        if api_key.is_some_and(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let message = format!("{KEY_VARIABLE} contains whitespace or a non-ASCII character");
            return Err(Error::config(message, "Set it to the key alone"));
        }
        let (http, api_key) = (http::build_client(&base_url)?, api_key.map(SecretString::from));
        Ok(Self { http, base_url, api: endpoint.api, api_key, timeout: endpoint.timeout })
    }

    pub async fn list_models(&self) -> Result<Vec<String>, ModelError> {
        let response = self.send_with_retry(|| self.build_request(Method::GET, "models")).await?;
        let models = response["data"].as_array().into_iter().flatten();
        Ok(models.filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    /// Sends one request without tools, in the endpoint's native format.
    pub async fn request_answer(
        &self,
        model: &ModelOptions,
        messages: &[Value],
        output: &AgentOutput,
    ) -> Result<ModelReply, ModelError> {
        if self.api == ModelApi::OpenAi {
            return self.request_completion(model, messages, &[], output).await;
        }
        let body = self.build_body(model, messages);
        let response = self.send_with_retry(|| self.build_request(Method::POST, "messages").json(&body)).await?;
        let get_count = |name: &str| response["usage"][name].as_u64();
        let usage = get_count("input_tokens").zip(get_count("output_tokens")).map(|(uncached, tokens_out)| {
            let [tokens_cached, cache_writes] =
                ["cache_read_input_tokens", "cache_creation_input_tokens"].map(|name| get_count(name).unwrap_or(0));
            TokenUsage {
                tokens_in: uncached.saturating_add(tokens_cached).saturating_add(cache_writes),
                tokens_out,
                tokens_cached,
            }
        });
        let message = response["content"].is_array().then(|| json!({"content": response["content"]}));
        let is_truncated =
            matches!(response["stop_reason"].as_str(), Some("max_tokens" | "model_context_window_exceeded"));
        validate_reply(ModelReply::new(message.unwrap_or_default(), usage, is_truncated), None, messages, output)
    }

    /// Requests a chat completion. Anthropic also serves this route.
    pub async fn request_completion(
        &self,
        model: &ModelOptions,
        messages: &[Value],
        tools: &[Value],
        output: &AgentOutput,
    ) -> Result<ModelReply, ModelError> {
        let mut body = self.build_body(model, messages);
        if !tools.is_empty() {
            body["tools"] = tools.into();
        }
        let response =
            self.send_with_retry(|| self.build_request(Method::POST, "chat/completions").json(&body)).await?;
        let (counts, choice) = (&response["usage"], &response["choices"][0]);
        let get_count = |name: &str| counts[name].as_u64();
        let usage =
            get_count("prompt_tokens").zip(get_count("completion_tokens")).map(|(tokens_in, reported)| TokenUsage {
                tokens_in,
                // Some servers count reasoning only in the total.
                tokens_out: reported.max(get_count("total_tokens").unwrap_or(0).saturating_sub(tokens_in)),
                tokens_cached: counts["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
            });
        let is_truncated =
            matches!(choice["finish_reason"].as_str(), Some("length" | "model_length" | "content_filter"));
        let message = if choice["finish_reason"] == "error" { Value::Null } else { choice["message"].clone() };
        validate_reply(ModelReply::new(message, usage, is_truncated), counts["cost"].as_f64(), messages, output)
    }

    fn build_body(&self, model: &ModelOptions, messages: &[Value]) -> Value {
        let mut body = json!({"model": model.name, "messages": messages});
        if let Some(limit) = model.reply_tokens.or((self.api == ModelApi::Anthropic).then_some(ANTHROPIC_REPLY_TOKENS))
        {
            body["max_tokens"] = limit.into();
        }
        body
    }

    fn build_request(&self, method: Method, route: &str) -> RequestBuilder {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}/{route}", self.base_url.path()));
        let is_native = self.api == ModelApi::Anthropic && route != "chat/completions";
        let request = self.http.request(method, url).timeout(self.timeout);
        let request = if is_native { request.header("anthropic-version", "2023-06-01") } else { request };
        match self.api_key.as_ref().map(ExposeSecret::expose_secret) {
            Some(key) if is_native => request.header("x-api-key", key),
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    async fn send_with_retry(&self, build_request: impl Fn() -> RequestBuilder) -> Result<Value, ModelError> {
        let attempt = || self.send_once(build_request());
        let result = attempt.retry(RETRY_DELAYS.into_iter()).adjust(FailedAttempt::choose_retry_delay).await;
        result.map_err(|failure| failure.error)
    }

    async fn send_once(&self, request: RequestBuilder) -> Result<Value, FailedAttempt> {
        let origin = self.base_url.origin().ascii_serialization();
        let convert_error = |error: reqwest::Error| FailedAttempt {
            error: create_transient_error(format!(
                "request to {origin} failed: {}",
                http::describe_request_error(&error)
            )),
            needs_retry_after: error.is_timeout(),
        };
        let response = http::send_request(request).await.map_err(convert_error)?;
        let (status, headers) = (response.status(), response.headers().clone());
        let text = http::read_body_text(response, MAX_RESPONSE_BYTES).await.map_err(convert_error)?;
        let body: Value = serde_json::from_str(&text).unwrap_or_else(|_| text.into());
        // Gemini wraps its error in an array, and OpenRouter can return one with status 200.
        let error_fields = [&body["error"], &body[0]["error"], &body["choices"][0]["error"]];
        let error = error_fields.into_iter().find(|error| error.is_object() || error.is_string());
        let status = match error {
            None if status.is_success() && body.is_object() => return Ok(body),
            None if status.is_success() => {
                let error = create_transient_error(format!("the response from {origin} is not a JSON object"));
                return Err(FailedAttempt { error, needs_retry_after: false });
            }
            Some(error) if status.is_success() => {
                error["code"].as_u64().filter(|code| (400..600).contains(code)).map_or(502, |code| code as u16)
            }
            _ => status.as_u16(),
        };
        let error = classify_error(status, &headers, error.unwrap_or(&body), Timestamp::now());
        Err(FailedAttempt { error, needs_retry_after: status == 429 })
    }
}

struct FailedAttempt {
    error: ModelError,
    /// The request is retried only if the response has a `Retry-After` header.
    needs_retry_after: bool,
}

impl FailedAttempt {
    /// `default_delay` is `None` once the retries are exhausted. Returns `None` to stop retrying.
    fn choose_retry_delay(&self, default_delay: Option<Duration>) -> Option<Duration> {
        let ModelError::Provider(ProviderError { kind: ProviderErrorKind::Transient, resets_at, .. }) = &self.error
        else {
            return None;
        };
        let requested = resets_at.map(|at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let fallback = (!self.needs_retry_after).then_some(default_delay?);
        requested.or(fallback).filter(|delay| *delay <= MAX_RETRY_DELAY)
    }
}

impl ModelReply {
    fn new(message: Value, usage: Option<TokenUsage>, is_truncated: bool) -> Self {
        let parts = message["content"].as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
        let text: String = message["content"].as_str().into_iter().chain(parts).collect();
        // A local model can put its reasoning in the text.
        let text = match text.trim_start().strip_prefix("<think>") {
            Some(reasoning) => reasoning.split_once("</think>").map_or("", |(_, response)| response),
            None => &text,
        };
        // Zero input tokens means that the server did not count them.
        Self { text: text.trim().to_owned(), message, usage: usage.filter(|usage| usage.tokens_in > 0), is_truncated }
    }
}

/// Records the usage of `reply`, which is billed even if it is invalid, and then validates it.
fn validate_reply(
    reply: ModelReply,
    cost_usd: Option<f64>,
    messages: &[Value],
    output: &AgentOutput,
) -> Result<ModelReply, ModelError> {
    output.count_reply(reply.usage, cost_usd);
    if !reply.message.is_object() {
        return Err(create_transient_error("the endpoint's response contains no message"));
    }
    // Ollama silently truncates a prompt that exceeds its window. A word is at least one token.
    let texts = messages.iter().filter_map(|message| message["content"].as_str());
    let words = texts.flat_map(|text| text.split(|c: char| !c.is_alphanumeric())).filter(|word| !word.is_empty());
    let word_count = words.count() as u64;
    match reply.usage.map(|usage| usage.tokens_in) {
        Some(tokens_in) if word_count >= LARGE_PROMPT_WORDS && tokens_in < word_count / 10 * 9 => {
            let message = format!(
                "the server read {tokens_in} tokens of a {word_count}-word prompt; increase the model's context window"
            );
            Err(ModelError::Provider(create_context_error(message)))
        }
        _ => Ok(reply),
    }
}
