//! The message history, kept within the context window. The system prompt and the task are never truncated.

use serde_json::{Value, json};

use super::{model_client::ModelReply, tool_call_parser::ToolCall};
use crate::util::text::truncate_middle;

/// Tokens available for steps if `--window` is not given.
const DEFAULT_STEP_TOKENS: u64 = 32_000;
/// Used until the server reports a prompt's token count.
const DEFAULT_BYTES_PER_TOKEN: f64 = 3.0;
const MIN_RESULT_BYTES: usize = 300;
const MAX_RESULT_BYTES: usize = 30_000;
const DROPPED_STEPS_NOTICE: &str = "\n\n(Your earliest steps are no longer shown. Their edits are in the files.)";

pub(super) struct Conversation {
    system_prompt: String,
    task: String,
    /// The size of the tool definitions, which every request includes.
    tool_bytes: usize,
    /// Each step is a reply and its results. They are removed together: servers reject a call without its result.
    steps: Vec<Vec<Value>>,
    has_dropped_steps: bool,
    window_tokens: u64,
    bytes_per_token: f64,
    call_count: usize,
}

impl Conversation {
    pub fn new(system_prompt: String, task: String, tools: &[Value], window: Option<u64>) -> Self {
        let mut conversation = Self {
            system_prompt,
            task,
            tool_bytes: json!(tools).to_string().len(),
            steps: Vec::new(),
            has_dropped_steps: false,
            window_tokens: 0,
            bytes_per_token: DEFAULT_BYTES_PER_TOKEN,
            call_count: 0,
        };
        conversation.window_tokens = window.unwrap_or(conversation.estimate_tokens() * 2 + DEFAULT_STEP_TOKENS);
        conversation
    }

    pub fn build_messages(&self) -> Vec<Value> {
        let task = format!("{}{}", self.task, if self.has_dropped_steps { DROPPED_STEPS_NOTICE } else { "" });
        let preamble =
            [json!({"role": "system", "content": self.system_prompt}), json!({"role": "user", "content": task})];
        preamble.into_iter().chain(self.steps.iter().flatten().cloned()).collect()
    }

    fn count_bytes(&self) -> usize {
        let steps = self.steps.iter().flatten().map(|message| message.to_string().len());
        self.system_prompt.len() + self.task.len() + self.tool_bytes + steps.sum::<usize>()
    }

    pub fn estimate_tokens(&self) -> u64 {
        (self.count_bytes() as f64 / self.bytes_per_token) as u64
    }

    /// `tokens` is the server's count for the current messages.
    pub fn calibrate_estimate(&mut self, tokens: u64) {
        self.bytes_per_token = (self.count_bytes() as f64 / tokens as f64).clamp(1.0, 5.0);
    }

    /// About one sixth of the window, at 3 bytes per token.
    pub fn get_max_result_bytes(&self) -> usize {
        (self.window_tokens as usize / 2).clamp(MIN_RESULT_BYTES, MAX_RESULT_BYTES)
    }

    /// Stores each call in well-formed form, because servers reject a history that contains a malformed one.
    pub fn add_calls(&mut self, reply: &ModelReply, results: Vec<(ToolCall, String)>) {
        let has_inline_calls = results.iter().any(|(call, _)| call.original.is_null());
        let text = Some(&reply.text).filter(|text| !text.is_empty() && !has_inline_calls);
        let mut step = vec![json!({"role": "assistant", "content": text})];
        // Reasoning models require their reasoning to be sent back with each call.
        for key in ["reasoning_content", "reasoning_details"] {
            if let Some(reasoning) = reply.message.get(key).filter(|reasoning| !reasoning.is_null()) {
                step[0][key] = reasoning.clone();
            }
        }
        let mut calls = Vec::new();
        for (ToolCall { name, arguments, original }, result) in results {
            self.call_count += 1;
            let server_id = original["id"].as_str().filter(|id| !id.is_empty());
            let id = server_id.map_or_else(|| format!("call{:05}", self.call_count), str::to_owned);
            let mut call = if original.is_object() { original } else { json!({}) };
            (call["id"], call["type"]) = (json!(id), json!("function"));
            call["function"] = json!({"name": name, "arguments": arguments.unwrap_or(json!({})).to_string()});
            calls.push(call);
            step.push(json!({"role": "tool", "tool_call_id": id, "content": result}));
        }
        step[0]["tool_calls"] = calls.into();
        self.steps.push(step);
    }

    pub fn add_correction(&mut self, reply_text: &str, correction: &str) {
        let reply_text =
            if reply_text.is_empty() { "(nothing)".into() } else { truncate_middle(reply_text, 2 * MIN_RESULT_BYTES) };
        self.steps.push(vec![
            json!({"role": "assistant", "content": reply_text}),
            json!({"role": "user", "content": correction}),
        ]);
    }

    /// Compacts from 3/4 to 1/2 of the window: rarely, because each compaction invalidates the server's prompt cache.
    /// Returns whether the conversation became smaller.
    pub fn compact_if_needed(&mut self) -> bool {
        let (initial_bytes, target_tokens) = (self.count_bytes(), self.window_tokens / 2);
        if self.estimate_tokens() <= self.window_tokens / 4 * 3 {
            return false;
        }
        for index in 0..self.steps.len().saturating_sub(1) {
            if self.estimate_tokens() > target_tokens {
                truncate_results(&mut self.steps[index], |_| MIN_RESULT_BYTES);
            }
        }
        while self.estimate_tokens() > target_tokens && self.steps.len() > 1 {
            self.steps.remove(0);
            self.has_dropped_steps = true;
        }
        self.count_bytes() < initial_bytes
    }

    /// Handles a context overflow that the server reported. Returns whether the conversation became smaller.
    pub fn shrink_window(&mut self) -> bool {
        let initial_bytes = self.count_bytes();
        self.window_tokens = self.window_tokens.min(self.estimate_tokens());
        if !self.compact_if_needed() {
            self.steps.iter_mut().for_each(|step| truncate_results(step, |length| (length / 3).max(MIN_RESULT_BYTES)));
        }
        if self.count_bytes() == initial_bytes {
            self.has_dropped_steps |= self.steps.pop().is_some();
        }
        self.count_bytes() < initial_bytes
    }
}

fn truncate_results(step: &mut [Value], get_limit: impl Fn(usize) -> usize) {
    for message in step.iter_mut().filter(|message| message["role"] == "tool") {
        if let Some(result) = message["content"].as_str().filter(|result| result.len() > 2 * MIN_RESULT_BYTES) {
            message["content"] = truncate_middle(result, get_limit(result.len())).into();
        }
    }
}
