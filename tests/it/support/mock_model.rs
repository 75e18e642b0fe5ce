//! A mock model endpoint on loopback, with scripted replies. It uses Anthropic's format on `/messages`, and OpenAI's
//! on other paths.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, Uri},
    response::Response,
};
use serde_json::{Value, json};

use super::LoopbackServer;

#[derive(Clone, Default)]
pub struct Reply {
    /// A status and a body, in place of a completion.
    raw_response: Option<(u16, String)>,
    headers: Vec<(String, String)>,
    text: String,
    tool_calls: Vec<(String, Value)>,
    /// Defaults to one input token for every four bytes of the request, and ten output tokens.
    usage: Option<Value>,
    is_truncated: bool,
    is_withheld: bool,
}

impl Reply {
    pub fn from_text(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn new_approval() -> Self {
        Self::from_text(r#"{"verdict": "approve", "reason": "fine"}"#)
    }

    /// Arguments that are a string are sent as they are, so they can be malformed.
    pub fn from_tool_call(tool: &str, arguments: Value) -> Self {
        Self::default().with_tool_call(tool, arguments)
    }

    pub fn from_status(status: u16, body: impl ToString) -> Self {
        Self { raw_response: Some((status, body.to_string())), ..Self::default() }
    }

    /// An error in the shape that both formats share.
    pub fn from_error(status: u16, kind: &str, message: &str) -> Self {
        Self::from_status(status, json!({"error": {"type": kind, "message": message}}))
    }

    /// Accepts the request and never responds.
    pub fn without_response() -> Self {
        Self { is_withheld: true, ..Self::default() }
    }

    pub fn with_tool_call(mut self, tool: &str, arguments: Value) -> Self {
        self.tool_calls.push((tool.into(), arguments));
        self
    }

    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// The `usage` object as it is sent, or null for none.
    pub fn with_usage(self, usage: Value) -> Self {
        Self { usage: Some(usage), ..self }
    }

    /// Marks the completion as stopped at its output length limit.
    pub fn into_truncated(self) -> Self {
        Self { is_truncated: true, ..self }
    }

    fn to_completion(&self, request: &Request) -> Value {
        let input_tokens = request.body.to_string().len() / 4;
        if request.path.ends_with("/messages") {
            return json!({
                "type": "message", "role": "assistant", "content": [{"type": "text", "text": self.text}],
                "stop_reason": if self.is_truncated { "max_tokens" } else { "end_turn" },
                "usage": self.usage.clone().unwrap_or(json!({"input_tokens": input_tokens, "output_tokens": 10})),
            });
        }
        let calls = self.tool_calls.iter().enumerate().map(|(index, (name, arguments))| {
            let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
            json!({"id": format!("call_{input_tokens}_{index}"), "type": "function", "function": {"name": name, "arguments": arguments}})
        });
        let mut message = json!({"role": "assistant", "content": Some(&self.text).filter(|text| !text.is_empty())});
        let mut finish_reason = "stop";
        if !self.tool_calls.is_empty() {
            (message["tool_calls"], finish_reason) = (calls.collect(), "tool_calls");
        }
        json!({
            "choices": [{"index": 0, "message": message, "finish_reason": if self.is_truncated { "length" } else { finish_reason }}],
            "usage": self.usage.clone().unwrap_or(json!({"prompt_tokens": input_tokens, "completion_tokens": 10})),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Request {
    /// Returns the header `name`, or an empty string if it is absent.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The text of the last message: the prompt, or a tool's result.
    pub fn get_last_message(&self) -> &str {
        self.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
    }
}

#[derive(Default)]
struct MockState {
    replies: VecDeque<Reply>,
    requests: Vec<Request>,
}

pub struct MockModel {
    state: Arc<Mutex<MockState>>,
    /// The base URL for either API format, without a path.
    pub url: String,
    _server: LoopbackServer,
}

impl MockModel {
    /// Serves `replies` in order, and repeats the last one.
    pub fn start(replies: impl IntoIterator<Item = Reply>) -> Self {
        let state = Arc::new(Mutex::new(MockState { replies: replies.into_iter().collect(), requests: Vec::new() }));
        let shared_state = state.clone();
        let router = Router::new().fallback(move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let body = serde_json::from_slice(&body).unwrap_or_default();
            handle_request(shared_state, Request { path: uri.path().into(), headers, body })
        });
        let server = LoopbackServer::start(router);
        Self { state, url: format!("http://{}", server.address()), _server: server }
    }

    /// Replaces the replies that are left.
    pub fn set_replies(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().unwrap().replies = replies.into_iter().collect();
    }

    pub fn list_requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }
}

async fn handle_request(state: Arc<Mutex<MockState>>, request: Request) -> Response {
    let reply = {
        let MockState { replies, requests } = &mut *state.lock().unwrap();
        requests.push(request.clone());
        if replies.len() > 1 { replies.pop_front().unwrap() } else { replies[0].clone() }
    };
    if reply.is_withheld {
        std::future::pending::<()>().await;
    }
    let (status, body) = reply.raw_response.clone().unwrap_or_else(|| (200, reply.to_completion(&request).to_string()));
    let response = Response::builder().status(status).header("content-type", "application/json");
    let response = reply.headers.iter().fold(response, |response, (name, value)| response.header(name, value));
    response.body(Body::from(body)).unwrap()
}
