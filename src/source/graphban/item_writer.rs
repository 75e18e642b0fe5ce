//! Writes to an item on the server: field updates, evidence and review decisions. Secrets are masked first.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    client::ToolReply,
    item_parser::SIGNED_OFF_NOTE_PREFIX,
    json::{as_text, iter_array, remove_field},
    reservation::Reservations,
    seats::{SeatRecord, SeatStore},
};
use crate::model::{ItemId, Result, ReviewDecision, Secrets, ServerOutcome};

pub(super) struct ItemWriter {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    reservations: Arc<Reservations>,
    secrets: Secrets,
}

/// Returns an entry for an item's `evidence`.
pub(super) fn create_note(detail: impl Into<String>) -> Value {
    json!({"kind": "note", "detail": detail.into()})
}

impl ItemWriter {
    pub fn new(
        server: Arc<GraphbanServer>,
        seats: Arc<SeatStore>,
        reservations: Arc<Reservations>,
        secrets: Secrets,
    ) -> Self {
        Self { server, seats, reservations, secrets }
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// Calls `update_item`. Each entry of `fields.evidence` is added at most once, and existing entries are kept.
    pub async fn update_item(&self, item_id: &ItemId, agent_id: Option<&str>, mut fields: Value) -> Result<ToolReply> {
        let (client, is_new_server) = (self.server.client(), self.server.is_new_generation());
        self.secrets.mask_json(&mut fields);
        (fields["id"], fields["agent_id"]) = (json!(item_id), json!(agent_id));
        let new_evidence: Vec<Value> = iter_array(&fields["evidence"]).cloned().collect();
        if new_evidence.is_empty() {
            remove_field(&mut fields, "evidence");
            return client.call_tool("update_item", fields).await;
        }
        let item = self.server.fetch_item(item_id).await?;
        // The newer server copies `branch` from the claiming agent, and only a planner may change it.
        if is_new_server
            && let Some(branch) = remove_field(&mut fields, "branch")
            && branch.is_string()
            && branch != item["branch"]
        {
            let arguments = json!({"id": item_id, "agent_id": self.seats.get_pool().planner_id, "branch": branch});
            if let Err(error) = client.call_tool("update_item", arguments).await? {
                return Ok(Err(error));
            }
        }
        // The older server replaces the evidence list, and the newer one appends to it.
        let existing = iter_array(&item["evidence"]).filter(|_| !is_new_server);
        let missing = new_evidence.iter().filter(|entry| !has_evidence(&item, entry));
        fields["evidence"] = existing.chain(missing).cloned().collect();
        let status = fields["status"].clone();
        let find_result = async || {
            let item = self.server.fetch_item(item_id).await?;
            let has_status = status.is_null() || item["status"] == status;
            Ok((has_status && new_evidence.iter().all(|entry| has_evidence(&item, entry))).then_some(item))
        };
        client.call_tool_once("update_item", fields, find_result).await
    }

    /// Calls `sign_off` or `bounce`. If the server accepts it, records the decision on `seat` and ends its claim.
    pub async fn submit_decision(
        &self,
        seat: &SeatRecord,
        decision: ReviewDecision,
        mut arguments: Value,
    ) -> Result<ToolReply> {
        let (tool, expected_status) = match &decision {
            ReviewDecision::Approve(_) => ("sign_off", "done"),
            ReviewDecision::Revise(_) => ("bounce", "next"),
        };
        // The older server drops an entry's `commit`, and dependent items must know which commit to wait for.
        if let (ReviewDecision::Approve(_), Some(commit)) = (&decision, &seat.commit) {
            let note = create_note(format!("{SIGNED_OFF_NOTE_PREFIX}{commit} on {}", seat.branch));
            arguments["evidence"] = iter_array(&arguments["evidence"]).cloned().chain([note]).collect();
        }
        self.secrets.mask_json(&mut arguments);
        (arguments["id"], arguments["agent_id"]) = (json!(seat.item), json!(seat.agent.id));
        // Overwrite the judge's arguments with `seat.commit`, the commit that it was given to review.
        for name in ["commit", "reviewed_commit"].into_iter().filter(|name| self.server.has_tool_argument(tool, name)) {
            arguments[name] = json!(seat.commit);
        }
        let find_result = async || {
            Ok(Some(self.server.fetch_item(&seat.item).await?).filter(|item| item["status"] == expected_status))
        };
        let reply = self.server.client().call_tool_once(tool, arguments, find_result).await?;
        if reply.is_ok() {
            self.reservations.remove_item(&seat.item);
            let outcome = Some(ServerOutcome::VerdictAccepted(decision));
            self.seats.update_seat(&seat.to_key(), |seat| (seat.outcome, seat.claim) = (outcome, None)).await?;
        }
        Ok(reply)
    }
}

fn has_evidence(item: &Value, entry: &Value) -> bool {
    let is_same = |other: &Value| ["detail", "url"].iter().all(|key| as_text(&other[key]) == as_text(&entry[key]));
    iter_array(&item["evidence"]).any(is_same)
}
