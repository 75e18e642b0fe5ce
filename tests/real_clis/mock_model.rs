//! A scripted model that implements the streaming APIs of Anthropic, OpenAI and Google, and records the usage it serves.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    body::Bytes,
    http::{HeaderMap, StatusCode, Uri},
    response::{AppendHeaders, IntoResponse, Response},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{fixture::ProcessOutput, loopback_server::LoopbackServer};

/// A request from a CLI. Children run concurrently, so a script must choose its reply from the request alone.
#[derive(Clone, Debug)]
pub struct Request {
    /// The concatenated text of all user messages.
    pub prompt: String,
    pub tools: Vec<String>,
    /// The output of each tool call so far.
    pub tool_results: Vec<String>,
    pub body: String,
    /// The bearer token or Google API key.
    pub token: String,
}

pub enum Reply {
    Text(String),
    /// A call of the CLI's shell tool.
    Shell(String),
    /// The tool's name may be `namespace.name`.
    ToolCall(&'static str, Value),
    /// The inner reply, with one million additional input tokens.
    WithFullContext(Box<Reply>),
    InvalidKey,
    /// A usage limit that resets at this time.
    UsageLimit(Timestamp),
}

impl Reply {
    pub fn from_text(text: &str) -> Self {
        Self::Text(text.into())
    }

    pub fn from_command(command: &str) -> Self {
        Self::Shell(command.into())
    }

    pub fn from_verdict(is_approved: bool) -> Self {
        let verdict = if is_approved { "approve" } else { "revise" };
        Self::Text(json!({"verdict": verdict, "reason": "I read it."}).to_string())
    }
}

impl Request {
    fn from_body(body: &Value, token: String) -> Self {
        let iter_turns = || ["messages", "input", "contents"].into_iter().flat_map(|key| iter_array(&body[key]));
        let parts = iter_turns().flat_map(|turn| {
            std::iter::once(turn).chain(iter_array(&turn["content"])).chain(iter_array(&turn["parts"]))
        });
        let tool_results = parts.filter_map(|part| match part["type"].as_str().or(part["role"].as_str()) {
            Some("tool_result" | "tool") => Some(extract_text(&part["content"])),
            Some("function_call_output") => Some(extract_text(&part["output"])),
            _ => Some(part["functionResponse"]["response"].as_object()?.values().map(extract_text).collect()),
        });
        let tools = iter_array(&body["tools"])
            .flat_map(|tool| [tool, &tool["function"]].into_iter().chain(iter_array(&tool["functionDeclarations"])));
        let user_turns = iter_turns().filter(|turn| turn["role"] == "user");
        Self {
            prompt: user_turns.map(|turn| extract_text(&turn["content"]) + &extract_text(&turn["parts"])).collect(),
            tools: tools.filter_map(|tool| tool["name"].as_str()).map(Into::into).collect(),
            tool_results: tool_results.collect(),
            body: body.to_string(),
            token,
        }
    }

    /// Returns the word that follows `prefix` in the prompt.
    pub fn find_word_after(&self, prefix: &str) -> Option<&str> {
        Some(self.prompt.split_once(prefix)?.1.split_whitespace().next()?.trim_end_matches([',', '.']))
    }

    /// Returns `None` for a subagent's request.
    pub fn find_item_id(&self) -> Option<&str> {
        self.find_word_after("# The item:")
    }

    pub fn is_review(&self) -> bool {
        self.prompt.contains("You are the judge")
    }
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// `content` is a string or a list of blocks.
fn extract_text(content: &Value) -> String {
    content.as_str().into_iter().chain(iter_array(content).filter_map(|block| block["text"].as_str())).collect()
}

#[derive(Clone, Copy)]
struct Usage {
    uncached_input: u64,
    cache_read: u64,
    cache_write: u64,
    output: u64,
}

impl Usage {
    /// Each response has a distinct cost, so that one that is counted twice cannot compensate for one that is missed.
    fn from_response_index(index: u64) -> Self {
        Self {
            uncached_input: 1000 + 37 * index,
            cache_read: 5000 + 101 * index,
            cache_write: 300 + 11 * index,
            output: 50 + 7 * index,
        }
    }

    fn sum_input(&self) -> u64 {
        self.uncached_input + self.cache_read + self.cache_write
    }
}

#[derive(Default)]
struct RequestLog {
    requests: Vec<Request>,
    served_usage: Vec<Usage>,
}

pub struct MockModel {
    server: LoopbackServer,
    log: Arc<Mutex<RequestLog>>,
}

impl MockModel {
    pub fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let log = Arc::<Mutex<RequestLog>>::default();
        let (shared_log, script) = (Arc::clone(&log), Arc::new(script));
        let router = Router::new().fallback(move |uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let Some(api) = Api::from_path(uri.path()) else {
                return (StatusCode::NOT_FOUND, Json(json!({}))).into_response();
            };
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let request = Request::from_body(&body, extract_token(&headers).unwrap_or_default().into());
            shared_log.lock().unwrap().requests.push(request.clone());
            // A CLI's auxiliary requests, such as for a summary, may offer no tools. Their usage counts too.
            let reply = if request.tools.is_empty() { Reply::from_text("A summary.") } else { script(&request) };
            create_response(api, &request, &body["model"], reply, &shared_log)
        });
        Self { server: LoopbackServer::start(router), log }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn list_requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().requests.clone()
    }

    /// Returns the last request that offers tools and satisfies `predicate`. It contains its whole conversation.
    #[track_caller]
    pub fn find_last_request(&self, predicate: impl Fn(&Request) -> bool) -> Request {
        let request = self.list_requests().into_iter().rfind(|request| !request.tools.is_empty() && predicate(request));
        request.expect("no request matches the predicate")
    }

    /// Asserts that the token counts in the report of `run` equal the usage that the model served.
    #[track_caller]
    pub fn assert_counted_exactly(&self, run: &ProcessOutput) {
        let usages = self.log.lock().unwrap().served_usage.clone();
        assert!(!usages.is_empty(), "the model served no response:\n{}", run.stderr);
        let sum_tokens = |count: fn(&Usage) -> u64| usages.iter().map(count).sum::<u64>();
        let served = [Usage::sum_input, |usage: &Usage| usage.output, |usage: &Usage| usage.cache_read].map(sum_tokens);
        let spend = &run.report().spend;
        let reported = [spend.tokens_in, spend.tokens_out, spend.tokens_cached];
        #[allow(clippy::print_stdout, reason = "--show-output prints the counts")]
        {
            println!("in, out and cached over {} responses: served {served:?}, reported {reported:?}", usages.len());
        }
        assert_eq!(reported, served, "{}\n{}", run.stderr, run.stdout);
        assert_eq!(spend.unreported, 0);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Api {
    AnthropicMessages,
    OpenAiChat,
    OpenAiResponses,
    Gemini,
}

impl Api {
    fn from_path(path: &str) -> Option<Self> {
        let routes = [
            ("/messages", Self::AnthropicMessages),
            ("/chat/completions", Self::OpenAiChat),
            ("/responses", Self::OpenAiResponses),
            (":streamGenerateContent", Self::Gemini),
        ];
        routes.into_iter().find(|(suffix, _)| path.ends_with(suffix)).map(|(_, api)| api)
    }
}

fn extract_token(headers: &HeaderMap) -> Option<&str> {
    let get_header = |name: &str| headers.get(name)?.to_str().ok();
    get_header("authorization").and_then(|value| value.strip_prefix("Bearer ")).or(get_header("x-goog-api-key"))
}

enum Completion {
    Text(String),
    ToolCall(&'static str, Value),
}

/// Renders `reply` in the format of `api`, and records the usage of a successful response in `log`.
fn create_response(api: Api, request: &Request, model: &Value, reply: Reply, log: &Mutex<RequestLog>) -> Response {
    let (reply, additional_input) = match reply {
        Reply::WithFullContext(reply) => (*reply, 1_000_000),
        reply => (reply, 0),
    };
    let completion = match reply {
        Reply::WithFullContext(_) => panic!("Reply::WithFullContext cannot be nested"),
        Reply::Text(text) => Completion::Text(text),
        Reply::Shell(command) => create_shell_call(api, request, &command),
        Reply::ToolCall(tool, input) => Completion::ToolCall(tool, input),
        Reply::InvalidKey => {
            let kind = if api == Api::AnthropicMessages { "authentication_error" } else { "invalid_api_key" };
            let error = json!({"type": kind, "code": kind, "message": "Incorrect API key."});
            return create_error_response(StatusCode::UNAUTHORIZED, error);
        }
        Reply::UsageLimit(reset) => return create_usage_limit_response(api, reset),
    };
    let (number, usage) = {
        let served_usage = &mut log.lock().unwrap().served_usage;
        let mut usage = Usage::from_response_index(served_usage.len() as u64);
        usage.uncached_input += additional_input;
        served_usage.push(usage);
        (served_usage.len(), usage)
    };
    let events = match api {
        Api::AnthropicMessages => build_messages_events(number, model, completion, usage),
        Api::OpenAiChat => build_chat_events(number, completion, usage),
        Api::OpenAiResponses => build_responses_events(number, completion, usage),
        Api::Gemini => vec![build_gemini_event(completion, usage)],
    };
    let format_event = |event: &Value| {
        let name_line = event["type"].as_str().map_or_default(|name| format!("event: {name}\n"));
        format!("{name_line}data: {event}\n\n")
    };
    ([("content-type", "text/event-stream")], events.iter().map(format_event).collect::<String>()).into_response()
}

fn create_shell_call(api: Api, request: &Request, command: &str) -> Completion {
    match api {
        Api::AnthropicMessages => Completion::ToolCall("Bash", json!({"command": command})),
        Api::OpenAiResponses => Completion::ToolCall("exec_command", json!({"cmd": command, "yield_time_ms": 30_000})),
        Api::OpenAiChat | Api::Gemini => {
            let tool = if request.tools.iter().any(|tool| tool == "bash") { "bash" } else { "run_shell_command" };
            Completion::ToolCall(tool, json!({"command": command, "description": "Run it"}))
        }
    }
}

fn create_usage_limit_response(api: Api, reset: Timestamp) -> Response {
    let (headers, error) = match api {
        Api::AnthropicMessages => {
            let headers = vec![
                ("anthropic-ratelimit-unified-status", "rejected".into()),
                ("anthropic-ratelimit-unified-reset", reset.as_second().to_string()),
                ("anthropic-ratelimit-unified-representative-claim", "five_hour".into()),
            ];
            (headers, json!({"type": "rate_limit_error", "message": "Over the limit."}))
        }
        Api::Gemini => {
            let message = format!("Your quota will reset after {}s.", reset.duration_since(Timestamp::now()).as_secs());
            let daily_quota =
                json!({"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": "PerDay"}]});
            (Vec::new(), json!({"code": 429, "message": message, "details": [daily_quota]}))
        }
        Api::OpenAiChat | Api::OpenAiResponses => {
            let mut error = json!({"type": "usage_limit_reached", "plan_type": "plus", "resets_at": reset.as_second()});
            error["message"] = "The usage limit has been reached".into();
            // Without this header, opencode's retries take a minute.
            (Vec::from_iter((api == Api::OpenAiChat).then(|| ("retry-after-ms", "50".into()))), error)
        }
    };
    (AppendHeaders(headers), create_error_response(StatusCode::TOO_MANY_REQUESTS, error)).into_response()
}

fn create_error_response(status: StatusCode, error: Value) -> Response {
    (status, Json(json!({"type": "error", "error": error}))).into_response()
}

fn build_messages_events(number: usize, model: &Value, completion: Completion, usage: Usage) -> Vec<Value> {
    let counts = |output: u64| {
        json!({"input_tokens": usage.uncached_input, "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write, "output_tokens": output})
    };
    let (block, delta, stop_reason) = match completion {
        Completion::Text(text) => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
        Completion::ToolCall(tool, input) => (
            json!({"type": "tool_use", "id": format!("toolu_{number}"), "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
    };
    vec![
        // As in the real API, the output count is a placeholder until the end.
        json!({"type": "message_start", "message": {"id": format!("msg_{number}"), "type": "message",
            "role": "assistant", "model": model, "content": [], "usage": counts(1)}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": counts(usage.output)}),
        json!({"type": "message_stop"}),
    ]
}

fn build_responses_events(number: usize, completion: Completion, usage: Usage) -> Vec<Value> {
    let item = match completion {
        Completion::Text(text) => json!({"type": "message", "id": format!("msg_{number}"), "role": "assistant",
            "content": [{"type": "output_text", "text": text}]}),
        Completion::ToolCall(tool, input) => {
            let (namespace, name) =
                tool.split_once('.').map_or((None, tool), |(namespace, name)| (Some(namespace), name));
            json!({"type": "function_call", "id": format!("fc_{number}"), "call_id": format!("call_{number}"),
                "namespace": namespace, "name": name, "arguments": input.to_string()})
        }
    };
    let counts = json!({
        "input_tokens": usage.sum_input(),
        "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.output / 3},
        "total_tokens": usage.sum_input() + usage.output,
    });
    let id = format!("resp_{number}");
    vec![
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "output": [item], "usage": counts}}),
    ]
}

fn build_chat_events(number: usize, completion: Completion, usage: Usage) -> Vec<Value> {
    let (delta, stop_reason) = match completion {
        Completion::Text(text) => (json!({"role": "assistant", "content": text}), "stop"),
        Completion::ToolCall(tool, input) => {
            let call = json!({"index": 0, "id": format!("call_{number}"), "type": "function",
                "function": {"name": tool, "arguments": input.to_string()}});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
    };
    let counts = json!({"prompt_tokens": usage.sum_input(), "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        "completion_tokens": usage.output, "completion_tokens_details": {"reasoning_tokens": usage.output / 3},
        "total_tokens": usage.sum_input() + usage.output});
    let id = format!("chat_{number}");
    vec![
        json!({"id": id, "choices": [{"index": 0, "delta": delta}]}),
        json!({"id": id, "choices": [{"index": 0, "delta": {}, "finish_reason": stop_reason}]}),
        json!({"id": id, "choices": [], "usage": counts}),
    ]
}

fn build_gemini_event(completion: Completion, usage: Usage) -> Value {
    let part = match completion {
        Completion::Text(text) => json!({"text": text}),
        Completion::ToolCall(tool, input) => json!({"functionCall": {"name": tool, "args": input}}),
    };
    let thoughts = usage.output / 3;
    json!({
        "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": usage.sum_input(), "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output - thoughts, "thoughtsTokenCount": thoughts,
            "totalTokenCount": usage.sum_input() + usage.output},
    })
}
