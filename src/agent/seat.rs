//! A worker's seat on a Graphban server, for a gbagent that runs without a supervisor.

use std::{cell::RefCell, time::Duration};

use serde_json::{Value, json};

use super::{
    args::RunArguments,
    file_tools::ToolResult,
    mcp_client::{McpClient, McpError},
    output::AgentExitReason,
};
use crate::{
    model::{Error, Result},
    util::text::truncate_to_line,
};

/// The tools that the model may call. gbagent itself registers, sends heartbeats and releases items.
pub(super) const ALLOWED_GRAPHBAN_TOOLS: &str = "get_context get_item_details related_work search_memory search_code \
    get_code_map code_neighbors claim_cluster update_item create_item link_items claim_review sign_off bounce";
const DEFAULT_HEARTBEAT_SECONDS: u64 = 50;

pub(super) struct StandaloneSeat<'a> {
    server: &'a McpClient,
    agent_id: String,
    /// The server quarantines an agent that calls one of these three times.
    forbidden_tools: Value,
    heartbeat_interval: Duration,
    held_item: RefCell<Option<HeldItem>>,
}

#[derive(Clone, PartialEq)]
struct HeldItem {
    item_id: String,
    is_review: bool,
}

impl<'a> StandaloneSeat<'a> {
    /// Returns `None` if another agent holds the seat's item.
    pub async fn register_seat(server: &'a McpClient, options: &RunArguments, prompt: &str) -> Result<Option<Self>> {
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::config(format_args!("gbagent cannot register: {cause}"), "Mint a new seat, or pass --agent-id")
        };
        let registration = match &options.agent_id {
            Some(agent_id) => json!({"agent_id": agent_id}),
            None => {
                let code = prompt.split("enrolment_code='").nth(1).and_then(|rest| Some(rest.split_once('\'')?.0));
                let code = code.ok_or_else(|| create_error(&"the prompt contains no enrolment_code='CODE'"))?;
                let worktree = std::path::absolute(&options.worktree).unwrap_or_default();
                let arguments = json!({
                    "enrolment_code": code, "label": "gbagent", "worktree": worktree.to_string_lossy(),
                    "branch": options.branch.as_deref().unwrap_or_default(),
                    "capabilities": {"vendor": "gbagent", "model": options.model.name},
                });
                server.call_tool("register_agent", arguments).await.map_err(|error| create_error(&error))?
            }
        };
        let seconds = registration["heartbeat_interval_seconds"].as_u64().unwrap_or(DEFAULT_HEARTBEAT_SECONDS);
        let agent_id = registration["agent_id"].as_str();
        let seat = Self {
            server,
            agent_id: agent_id.ok_or_else(|| create_error(&"the response has no agent_id"))?.into(),
            forbidden_tools: registration["tools_off_limits"].clone(),
            heartbeat_interval: Duration::from_secs(seconds.max(1)),
            held_item: RefCell::default(),
        };
        let assignment = &registration["assigned"];
        match (assignment["state"].as_str(), &options.item) {
            (Some("taken"), _) => return Ok(None),
            (Some("claimed"), _) => seat.set_held_item(&assignment["item"], false),
            (_, Some(item_id)) => {
                let details = seat.fetch_item_details(item_id).await.map_err(|error| {
                    Error::config(format_args!("--item {item_id}: {error}"), "Pass the id of an item on the server")
                })?;
                match details["claimed_by"].as_str().filter(|holder| !holder.is_empty()) {
                    _ if details["status"] == "review" => {}
                    Some(holder) if holder == seat.agent_id => seat.set_held_item(&json!(item_id), false),
                    Some(_) => return Ok(None),
                    None => {}
                }
            }
            _ => {}
        }
        Ok(Some(seat))
    }

    /// `item` is an id, or an object with an `id`. Any other value clears the held item.
    fn set_held_item(&self, item: &Value, is_review: bool) {
        let item_id = item.as_str().or(item["id"].as_str());
        self.held_item.replace(item_id.map(|item_id| HeldItem { item_id: item_id.into(), is_review }));
    }

    pub fn get_held_item_id(&self) -> Option<String> {
        self.held_item.borrow().as_ref().map(|held| held.item_id.clone())
    }

    pub fn is_tool_allowed(&self, tool: &str) -> bool {
        !self.forbidden_tools.as_array().is_some_and(|tools| tools.iter().any(|forbidden| forbidden == tool))
    }

    pub fn format_instructions(&self, requested_item_id: Option<&str>) -> String {
        let holding = match self.get_held_item_id() {
            Some(item_id) => format!("You hold {item_id}."),
            None => format!(
                "Claim {} with claim_cluster, or with claim_review to review; if there is none, end.",
                requested_item_id.unwrap_or("an item")
            ),
        };
        format!(include_str!("prompts/seat.md"), agent = self.agent_id, holding = holding)
    }

    async fn fetch_item_details(&self, item_id: &str) -> Result<Value, McpError> {
        self.server.call_tool("get_item_details", json!({"id": item_id, "agent_id": self.agent_id})).await
    }

    /// Calls `tool` as this agent, and updates the held item.
    pub async fn call_tool(&self, tool: &str, mut arguments: Value) -> ToolResult<Value> {
        arguments["agent_id"] = json!(self.agent_id);
        let target_id = arguments["id"].as_str().map(str::to_owned);
        let is_claim = tool.starts_with("claim_");
        if is_claim {
            if let Some(item_id) = self.get_held_item_id() {
                return Err(format!("you hold {item_id}; finish that first"));
            }
            // The model's arguments are dropped: `lease_seconds` could take over another agent's live lease.
            arguments = json!({"agent_id": self.agent_id, "max_items": 1, "wait_seconds": 0});
        }
        if let (Some(added), Some(item_id)) = (arguments["evidence"].as_array(), &target_id)
            && tool == "update_item"
            && self.is_evidence_replaced()
        {
            let item = self.fetch_item_details(item_id).await?;
            arguments["evidence"] = item["evidence"].as_array().into_iter().flatten().chain(added).cloned().collect();
        }
        let changes_status =
            tool == "update_item" && arguments["status"].as_str().is_some_and(|new| new != "in_progress");
        let ends_lease = changes_status || ["sign_off", "bounce", "release_item"].contains(&tool);
        let releases_item = ends_lease && target_id == self.get_held_item_id();
        // Cleared before the call, so that a concurrent heartbeat's conflict is not treated as a lost lease.
        let released = self.held_item.borrow_mut().take_if(|_| releases_item);
        let reply = self.server.call_tool(tool, arguments).await;
        match &reply {
            Ok(reply) if tool == "claim_review" => self.set_held_item(&reply["item"], true),
            Ok(reply) if is_claim => self.set_held_item(&reply["items"][0], false),
            Err(_) if releases_item => _ = self.held_item.replace(released),
            _ => {}
        }
        Ok(reply?)
    }

    /// An older server's `update_item` replaces the evidence list. Its `heartbeat` has no `status` argument.
    fn is_evidence_replaced(&self) -> bool {
        let heartbeat = self.server.tools().iter().find(|tool| tool.name == "heartbeat");
        heartbeat.and_then(|tool| tool.input_schema.get("properties")).is_none_or(|fields| fields["status"].is_null())
    }

    /// Sends heartbeats until the seat or its item is lost, and returns the reason.
    pub async fn send_heartbeats(&self) -> String {
        loop {
            tokio::time::sleep(self.heartbeat_interval).await;
            let held = self.held_item.borrow().clone();
            let mut arguments = json!({"agent_id": self.agent_id});
            match &held {
                Some(HeldItem { is_review: false, item_id }) => arguments["id"] = json!(item_id),
                Some(HeldItem { item_id, .. }) => self.renew_review(item_id).await,
                None => {}
            }
            match self.server.call_tool("heartbeat", arguments).await {
                Ok(reply) if reply["directive"]["type"] == "session_expired" => return "the seat was revoked".into(),
                Err(McpError::Conflict(message)) if held.is_some() && held == *self.held_item.borrow() => {
                    return format!("the item's lease was lost ({message})");
                }
                _ => {}
            }
        }
    }

    /// Only `claim_review` renews a review. It returns the oldest item in review, so others are released and skipped.
    async fn renew_review(&self, item_id: &str) {
        let mut skipped_ids = Vec::new();
        while self.get_held_item_id().as_deref() == Some(item_id)
            && let arguments = json!({"agent_id": self.agent_id, "skip": skipped_ids})
            && let Ok(claim) = self.server.call_tool("claim_review", arguments).await
            && let Some(id) =
                claim["item"]["id"].as_str().filter(|id| *id != item_id && !skipped_ids.contains(&json!(id)))
        {
            let _ = self.server.call_tool("release_item", json!({"agent_id": self.agent_id, "id": id})).await;
            skipped_ids.push(json!(id));
        }
    }

    /// Releases an item that is still held, with `note`, so that it is available before its lease expires.
    pub async fn release_held_item(&self, exit_reason: AgentExitReason, note: &str) -> AgentExitReason {
        use AgentExitReason::{Finished, HandoffFailed, Stuck};
        let Some(item_id) = self.get_held_item_id() else { return exit_reason };
        let detail = format!("gbagent gave this item back: {}", truncate_to_line(note, 1000));
        let update = json!({"id": item_id, "evidence": [{"kind": "note", "detail": detail}]});
        let note_result = self.call_tool("update_item", update).await;
        let release_result = self.call_tool("release_item", json!({"id": item_id})).await;
        match (note_result, release_result, exit_reason) {
            (_, Err(error), reason) => {
                HandoffFailed(format!("{}; {item_id} is still claimed: {error}", reason.get_message()))
            }
            (_, _, Finished(_)) => Stuck(format!("the model finished without submitting {item_id}")),
            (Err(error), _, Stuck(reason)) => Stuck(format!("{reason}; adding a note to {item_id} failed: {error}")),
            (_, _, reason) => reason,
        }
    }
}
