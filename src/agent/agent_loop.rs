//! The agent loop: requests a reply, executes its tool calls, and stops at a final message or a limit.

use serde_json::Value;

use super::{
    args::RunArguments,
    conversation::Conversation,
    error_classification::ModelError,
    model_client::{ModelClient, ModelReply},
    output::{AgentExitReason, AgentOutput},
    tool_call_parser::{ToolCall, is_malformed_call, parse_inline_calls, parse_structured_calls},
    tools::ToolRegistry,
};
use crate::{
    model::{ProviderErrorKind, TokenCount},
    util::text::{compute_digest, pluralize, truncate_middle},
};

/// Consecutive replies that are unusable, or that repeat the previous calls with the same results.
const MAX_UNPRODUCTIVE_TURNS: usize = 4;
/// Reserved in a tool result for the line that says how to continue reading.
const FOOTER_BYTES: usize = 100;
const TRUNCATED_REPLY_CORRECTION: &str =
    "Your reply was cut at its length limit, so nothing in it was done. Go on in smaller steps.";
const MALFORMED_CALL_CORRECTION: &str =
    "That was neither a tool call that can be read nor a last message. Call a tool, with valid JSON.";

pub(super) struct AgentLoop<'a> {
    options: &'a RunArguments,
    client: &'a ModelClient,
    tools: &'a ToolRegistry<'a>,
    output: &'a AgentOutput,
}

impl<'a> AgentLoop<'a> {
    pub fn new(
        options: &'a RunArguments,
        client: &'a ModelClient,
        tools: &'a ToolRegistry,
        output: &'a AgentOutput,
    ) -> Self {
        Self { options, client, tools, output }
    }

    pub async fn run_turns(&self, system_prompt: String, task: String) -> AgentExitReason {
        let (definitions, tool_names) = (self.tools.build_definitions(), self.tools.list_names());
        let conversation = &mut Conversation::new(system_prompt, task, &definitions, self.options.window);
        let (mut spent_tokens, mut unproductive_turns, mut previous_digest) = (0_u64, 0, None);
        for _ in 0..self.options.turns {
            if conversation.compact_if_needed() {
                self.output.count_compaction();
            }
            let estimate = conversation.estimate_tokens();
            if let Some(limit) = self.options.max_tokens.filter(|&limit| spent_tokens.saturating_add(estimate) > limit)
            {
                return AgentExitReason::Stuck(format!(
                    "the next turn would exceed --max-tokens {}",
                    TokenCount(limit)
                ));
            }
            let reply = self.request_reply(conversation, &definitions).await;
            let usage = reply.as_ref().ok().and_then(|reply| reply.usage);
            usage.into_iter().for_each(|usage| conversation.calibrate_estimate(usage.tokens_in));
            let turn_tokens = usage.map_or(estimate, |usage| usage.sum_tokens());
            spent_tokens = spent_tokens.saturating_add(turn_tokens).max(self.output.get_total_tokens());
            let mut send_correction = |reply_text: &str, correction: &str| {
                self.output.report_progress(&format!("sent a correction: {correction}"));
                conversation.add_correction(reply_text, correction);
                None
            };
            // `None` if the turn executed no call.
            let digest = match reply {
                Ok(reply) if reply.is_truncated => send_correction(&reply.text, TRUNCATED_REPLY_CORRECTION),
                Ok(reply) => {
                    let calls = parse_calls(&reply, &tool_names);
                    if !calls.is_empty() {
                        Some(self.execute_calls(conversation, &reply, calls).await)
                    } else if reply.text.is_empty() || is_malformed_call(&reply.text) {
                        send_correction(&reply.text, MALFORMED_CALL_CORRECTION)
                    } else if let Some(id) = self.tools.get_held_item_id().filter(|_| previous_digest.is_some()) {
                        send_correction(&reply.text, &format!("You still hold {id}. Hand it over, if it is done."))
                    } else {
                        return AgentExitReason::Finished(reply.text);
                    }
                }
                Err(ModelError::MalformedToolCall(_)) => send_correction("", MALFORMED_CALL_CORRECTION),
                Err(error) => return error.into(),
            };
            unproductive_turns = if digest.is_none() || digest == previous_digest { unproductive_turns + 1 } else { 0 };
            if unproductive_turns == MAX_UNPRODUCTIVE_TURNS {
                let message = format!("the model's last {MAX_UNPRODUCTIVE_TURNS} replies were unusable or repeated");
                return AgentExitReason::Stuck(message);
            }
            previous_digest = digest;
        }
        AgentExitReason::Stuck(format!("reached the limit of {}", pluralize(self.options.turns as usize, "turn")))
    }

    /// Shrinks `conversation` and retries for as long as the server reports a context overflow.
    async fn request_reply(&self, conversation: &mut Conversation, tools: &[Value]) -> Result<ModelReply, ModelError> {
        loop {
            let messages = conversation.build_messages();
            match self.client.request_completion(&self.options.model, &messages, tools, self.output).await {
                Err(ModelError::Provider(error))
                    if error.kind == ProviderErrorKind::Context && conversation.shrink_window() =>
                {
                    self.output.count_compaction();
                }
                reply => return reply,
            }
        }
    }

    /// Returns a digest of `calls` and their results.
    async fn execute_calls(&self, conversation: &mut Conversation, reply: &ModelReply, calls: Vec<ToolCall>) -> String {
        let (max_bytes, mut results) = (conversation.get_max_result_bytes(), Vec::new());
        for call in calls {
            self.output.report_progress(&call.format_summary());
            let result = self.tools.call_tool(&call, max_bytes - FOOTER_BYTES).await;
            let result = self.output.secrets().mask_text(result.unwrap_or_else(|error| format!("error: {error}")));
            // `truncate_middle` also trims outer whitespace, which `edit_file` must match, so it is conditional.
            results.push((call, if result.len() > max_bytes { truncate_middle(&result, max_bytes) } else { result }));
        }
        let entries = results.iter().map(|(call, result)| format!("{} {:?} {result}", call.name, call.arguments));
        let digest = compute_digest(entries);
        conversation.add_calls(reply, results);
        digest
    }
}

/// Returns the structured calls of `reply`, or else those in its text.
fn parse_calls(reply: &ModelReply, tool_names: &[String]) -> Vec<ToolCall> {
    // A reviewer can quote the diff, and a `sign_off` in that text must not approve the item.
    let is_tool = |name: &str| name != "sign_off" && tool_names.iter().any(|known| known == name);
    let calls = parse_structured_calls(reply);
    if calls.is_empty() { parse_inline_calls(&reply.text, is_tool) } else { calls }
}
