//! The relay's access policy: which tools a child may call, on which items, and with which arguments.
//!
//! The server trusts any `agent_id`, and does not check who holds an item, so arguments are rebuilt from an
//! allowlist. Calls are denied here, because the server quarantines an agent after three denials.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{
    capabilities::GraphbanServer,
    client::{ToolError, ToolReply},
    item_writer::ItemWriter,
    json::{as_text, iter_array},
    seats::{SeatRecord, SeatStore, generate_token},
};
use crate::{
    model::{Result, ReviewDecision, ServerOutcome, Step},
    util::text::truncate_to_line,
};

const SEARCH_TOOLS: [&str; 5] = ["get_context", "search_memory", "search_code", "get_code_map", "code_neighbors"];
const COMMON_TOOLS: [&str; 6] =
    ["register_agent", "get_item_details", "related_work", "heartbeat", "release_item", "update_item"];
const BUILDER_TOOLS: [&str; 3] = ["claim_cluster", "create_item", "link_items"];
const REVIEWER_TOOLS: [&str; 3] = ["claim_review", "sign_off", "bounce"];
const MAX_CREATED_ITEMS: usize = 10;

pub(super) struct RelayTools {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    writer: Arc<ItemWriter>,
}

impl RelayTools {
    pub fn new(server: Arc<GraphbanServer>, seats: Arc<SeatStore>, writer: Arc<ItemWriter>) -> Self {
        Self { server, seats, writer }
    }

    /// Returns the server's definitions of the tools that a seat for `step` may call.
    pub fn list_schemas(&self, step: Step) -> impl Iterator<Item = &Value> {
        list_allowed_tools(step).filter_map(|tool| self.server.find_tool_schema(tool))
    }

    /// `arguments` must be an object.
    pub async fn call_tool(&self, seat: &SeatRecord, tool: &str, mut arguments: Value) -> Result<ToolReply> {
        self.writer.secrets().mask_json(&mut arguments);
        if let Some(reply) = self.emulate_tool(seat, tool) {
            return Ok(Ok(reply));
        }
        let (client, agent_id) = (self.server.client(), &seat.agent.id);
        let target_id = arguments["id"].as_str().unwrap_or(&seat.item).to_owned();
        let is_own_item = target_id == *seat.item;
        let is_readable = is_own_item || seat.related_ids.contains(&target_id) || seat.created_ids.contains(&target_id);
        match tool {
            _ if !list_allowed_tools(seat.step).any(|allowed| allowed == tool) => {
                deny_call(format!("a {} seat may not call {}", seat.step.as_str(), truncate_to_line(tool, 60)))
            }
            _ if SEARCH_TOOLS.contains(&tool) => {
                arguments["agent_id"] = json!(agent_id);
                client.call_tool(tool, arguments).await
            }
            "get_item_details" | "related_work" if is_readable => {
                let reply = client.call_tool(tool, json!({"id": target_id, "agent_id": agent_id})).await?;
                if let (Ok(related), "related_work", true) = (&reply, tool, is_own_item) {
                    let ids = iter_array(&related["results"]).map(|row| as_text(&row["id"]).to_owned());
                    self.seats.update_seat(&seat.to_key(), |seat| seat.related_ids.extend(ids)).await?;
                }
                Ok(reply)
            }
            "create_item" => self.create_blocked_item(seat, &arguments).await,
            "link_items" if arguments["a"] == *seat.item && seat.created_ids.contains(as_text(&arguments["b"])) => {
                let link = json!({
                    "a": seat.item, "b": arguments["b"], "type": "dependency", "agent_id": agent_id,
                    "idempotency_key": format!("gbfleet {} {}", seat.item, as_text(&arguments["b"])),
                });
                client.call_tool(tool, link).await
            }
            "link_items" => {
                deny_call(format!("this seat may only link {} to an item that this seat created", seat.item))
            }
            _ if !is_own_item => deny_call(format!("this seat is restricted to item {}", seat.item)),
            _ => self.call_own_item_tool(seat, tool, &arguments).await,
        }
    }

    /// Answers registration and claims from `seat`, because the supervisor has already made those calls. A seat has
    /// one item, so a program that loops over the queue then finds it empty.
    fn emulate_tool(&self, seat: &SeatRecord, tool: &str) -> Option<Value> {
        let (is_build, reason) = (seat.step == Step::Build, "this seat has one item");
        let open_claim = seat.claim.as_ref().filter(|_| seat.outcome.is_none() && !seat.has_finished);
        Some(match (tool, open_claim) {
            ("register_agent", _) => {
                let mut registration = seat.agent.registration.clone();
                registration["agent_id"] = json!(seat.agent.id);
                registration["assigned"] = json!(is_build.then(|| json!({"item": seat.item, "state": "claimed"})));
                registration["review_only"] = json!(!is_build);
                registration["project_id"] = json!(self.server.project());
                registration
            }
            ("claim_cluster" | "claim_next", _) => {
                let item = open_claim.filter(|_| is_build).map(|_| json!({"id": seat.item}));
                json!({"claimed": item.is_some(), "items": Vec::from_iter(&item), "item": item, "reason": reason})
            }
            ("claim_review", Some(claim)) if !is_build => {
                let mut claim = claim.clone();
                claim["branch"] = json!(seat.branch);
                claim
            }
            ("claim_review", _) => json!({"claimed": false, "item": null, "reason": reason}),
            _ => return None,
        })
    }

    /// The caller has checked that `tool` is allowed and that it targets the seat's item.
    async fn call_own_item_tool(&self, seat: &SeatRecord, tool: &str, arguments: &Value) -> Result<ToolReply> {
        let is_build = seat.step == Step::Build;
        match tool {
            "heartbeat" => {
                let renews_item = is_build && seat.claim.is_some() && arguments["id"].is_string();
                let mut fields = select_fields(arguments, &["status", "files"]);
                (fields["agent_id"], fields["id"]) = (json!(seat.agent.id), json!(renews_item.then_some(&seat.item)));
                self.server.client().call_tool(tool, fields).await
            }
            // The supervisor releases the item after it has saved the work.
            "release_item" => {
                let record_release = |seat: &mut SeatRecord| {
                    seat.outcome =
                        seat.outcome.take().or((is_build && !seat.has_finished).then_some(ServerOutcome::GaveUp));
                };
                self.seats.update_seat(&seat.to_key(), record_release).await?;
                Ok(Ok(json!({"id": seat.item})))
            }
            _ if seat.claim.is_none() => {
                Ok(Err(ToolError::new("conflict", format!("this seat no longer holds {}", seat.item))))
            }
            "update_item" if is_build => self.update_item_as_builder(seat, arguments).await,
            "update_item" if arguments.get("status").is_some() => {
                deny_call("a reviewer may not set `status`; call sign_off or bounce")
            }
            "update_item" => {
                self.writer.update_item(&seat.item, Some(&seat.agent.id), select_fields(arguments, &["evidence"])).await
            }
            "sign_off" => {
                let details = iter_array(&arguments["evidence"]).map(|entry| as_text(&entry["detail"]));
                let decision = ReviewDecision::Approve(Vec::from_iter(details).join("; "));
                self.writer.submit_decision(seat, decision, select_fields(arguments, &["evidence"])).await
            }
            "bounce" => {
                let decision = ReviewDecision::Revise(as_text(&arguments["reason"]).to_owned());
                self.writer.submit_decision(seat, decision, select_fields(arguments, &["reason"])).await
            }
            _ => deny_call(format!("the relay does not implement {tool}")),
        }
    }

    async fn update_item_as_builder(&self, seat: &SeatRecord, arguments: &Value) -> Result<ToolReply> {
        // `effort` is excluded, because lowering it would relax the review. The supervisor sets `touchpoints` and
        // `branch` from the actual diff when it submits the item.
        let mut fields = select_fields(arguments, &["evidence", "blocker", "tags"]);
        match arguments["status"].as_str() {
            // Deferred until the work is verified and pushed, because other agents could claim the review at once.
            Some("review") => {
                let evidence = iter_array(&fields["evidence"]).cloned().collect();
                self.seats
                    .update_seat(&seat.to_key(), |seat| (seat.has_finished, seat.evidence) = (true, evidence))
                    .await?;
                let note = "gbfleet checks and pushes the work when you end, and then submits it";
                return Ok(Ok(json!({"id": seat.item, "status": "review", "note": note})));
            }
            Some("blocked") => fields["status"] = json!("blocked"),
            Some("in_progress") | None => {}
            Some(status) => {
                return deny_call(format!("a worker may not set the status {}", truncate_to_line(status, 40)));
            }
        }
        if fields.as_object().is_none_or(Map::is_empty) {
            return Ok(Ok(json!({"id": seat.item, "status": "in_progress"})));
        }
        let blocker = as_text(&arguments["blocker"]);
        let is_blocked = fields["status"] == "blocked" || !blocker.is_empty();
        let reply = self.writer.update_item(&seat.item, Some(&seat.agent.id), fields).await?;
        if reply.is_ok() && is_blocked {
            let detail = truncate_to_line(if blocker.is_empty() { "user action is required" } else { blocker }, 500);
            let outcome = ServerOutcome::Blocked(format!("its agent blocked it: {detail}"));
            self.seats.update_seat(&seat.to_key(), |seat| seat.outcome = Some(outcome)).await?;
        }
        Ok(reply)
    }

    /// An item that a child creates is always blocked. Otherwise the child could write another child's task.
    async fn create_blocked_item(&self, seat: &SeatRecord, arguments: &Value) -> Result<ToolReply> {
        if seat.created_ids.len() >= MAX_CREATED_ITEMS {
            return deny_call(format!("a seat may create at most {MAX_CREATED_ITEMS} items"));
        }
        let (mut fields, (_, nonce)) = (select_fields(arguments, &["title", "description", "tags"]), generate_token()?);
        (fields["status"], fields["agent_id"]) = (json!("blocked"), json!(seat.agent.id));
        fields["idempotency_key"] = json!(nonce);
        let reply = self.server.client().call_tool("create_item", fields).await?;
        if let Ok(item) = &reply {
            let id = as_text(&item["id"]).to_owned();
            self.seats.update_seat(&seat.to_key(), |seat| _ = seat.created_ids.insert(id)).await?;
        }
        Ok(reply)
    }
}

fn list_allowed_tools(step: Step) -> impl Iterator<Item = &'static str> {
    SEARCH_TOOLS.into_iter().chain(COMMON_TOOLS).chain(if step == Step::Build { BUILDER_TOOLS } else { REVIEWER_TOOLS })
}

fn select_fields(arguments: &Value, names: &[&str]) -> Value {
    names.iter().filter_map(|name| Some((*name, arguments.get(name)?.clone()))).collect()
}

fn deny_call(message: impl ToString) -> Result<ToolReply> {
    Ok(Err(ToolError::new("unauthorized", message)))
}
