//! Claims a specific item on a server whose claim tools only return the next available item.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    client::ToolError,
    json::{as_nonempty, as_text, iter_array},
};
use crate::{
    model::{Hold, HoldKind, Item, ItemId, Result, Step},
    util::{mutex::lock_mutex, text::truncate_middle},
};

/// A claim fails after the server has returned this many other items.
const MAX_UNEXPECTED_CLAIMS: usize = 300;

pub(super) struct ItemClaimer {
    server: Arc<GraphbanServer>,
    /// Every id that a listing has returned. A claim passes them as `skip`.
    listed_ids: Mutex<BTreeSet<String>>,
    claim_lock: tokio::sync::Mutex<()>,
}

impl ItemClaimer {
    pub fn new(server: Arc<GraphbanServer>) -> Self {
        Self { server, listed_ids: Mutex::default(), claim_lock: Default::default() }
    }

    pub fn record_listing(&self, items: &[Arc<Item>]) {
        lock_mutex(&self.listed_ids).extend(items.iter().map(|item| item.id.to_string()));
    }

    /// Serializes this wave's claims, each of which can temporarily hold the item that another one needs.
    pub async fn lock_claims(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.claim_lock.lock().await
    }

    /// Claims until the server returns `item_id`, and then releases every other item that it returned.
    pub async fn claim_by_id(&self, agent_id: &str, item_id: &ItemId, step: Step) -> Result<Result<Value, Hold>> {
        let (tool, holder_field) = match step {
            Step::Review => ("claim_review", "review_claimed_by"),
            _ if self.server.has_tool("claim_next") => ("claim_next", "claimed_by"),
            _ => ("claim_cluster", "claimed_by"),
        };
        let mut skipped_ids = lock_mutex(&self.listed_ids).clone();
        skipped_ids.remove(&**item_id);
        let find_claim = async || {
            let item = self.server.fetch_item(item_id).await?;
            Ok((item[holder_field] == agent_id).then(|| json!({"claimed": true, "item": item})))
        };
        let _guard = self.lock_claims().await;
        let (max_items, mut unexpected_ids) = ((tool == "claim_cluster").then_some(1), Vec::<String>::new());
        let result = loop {
            let arguments =
                json!({"agent_id": agent_id, "wait_seconds": 0, "skip": skipped_ids, "max_items": max_items});
            let reply = match self.server.client().call_tool_once(tool, arguments, find_claim).await? {
                Ok(reply) => reply,
                Err(error) => break Err(create_rejection_hold(&error)),
            };
            let (previous_count, mut is_claimed) = (unexpected_ids.len(), false);
            for id in iter_array(&reply["items"]).chain([&reply["item"]]).filter_map(|item| item["id"].as_str()) {
                if id == &**item_id {
                    is_claimed = true;
                } else if !unexpected_ids.iter().any(|known| known == id) {
                    unexpected_ids.push(id.to_owned());
                    skipped_ids.insert(id.to_owned());
                }
            }
            if is_claimed {
                break Ok(reply);
            } else if unexpected_ids.len() == previous_count || previous_count >= MAX_UNEXPECTED_CLAIMS {
                break Err(self.explain_failed_claim(item_id, step, &reply).await?);
            }
        };
        for id in unexpected_ids {
            self.server.release_item(&id, agent_id).await?;
        }
        Ok(result)
    }

    /// Claims and releases `item_id`, which ends a bounce pin or an expired lease, and the reservations of either.
    pub async fn requeue_item(&self, agent_id: &str, item_id: &ItemId) -> Result<Result<(), Hold>> {
        match self.claim_by_id(agent_id, item_id, Step::Build).await? {
            Ok(_) => self.server.release_item(item_id, agent_id).await.map(Ok),
            Err(hold) => Ok(Err(hold)),
        }
    }

    async fn explain_failed_claim(&self, item_id: &ItemId, step: Step, last_reply: &Value) -> Result<Hold> {
        let item = self.server.fetch_item(item_id).await?;
        let is_pinned = iter_array(&last_reply["reserved"]).any(|row| row["id"] == **item_id);
        Ok(match (step, as_text(&item["status"])) {
            (Step::Review, "review") => {
                let reason = "the server did not grant the review claim: another reviewer may hold it";
                Hold::new(HoldKind::Unreviewed, reason, "wait for the other reviewer to finish, then run again")
            }
            (Step::Build, "next" | "backlog") if is_pinned => {
                let reason = "it was bounced, and is reserved for its author";
                Hold::new(HoldKind::ClaimedElsewhere, reason, "wait up to ten minutes for the reservation to expire")
            }
            (Step::Build, "next" | "backlog") => {
                let detail = as_nonempty(&last_reply["reason"]).map_or_default(|reason| format!(": {reason}"));
                Hold::new(
                    HoldKind::ClaimRejected,
                    format!("the server did not grant the claim{detail}"),
                    "run again to retry the claim",
                )
            }
            (Step::Build, "in_progress") => {
                let reason = format!("{} holds it", as_text(&item["claimed_by"]));
                Hold::new(
                    HoldKind::ClaimedElsewhere,
                    reason,
                    "wait for that agent to release it, or for its lease to expire",
                )
            }
            (_, status) => Hold::new(
                HoldKind::ClaimedElsewhere,
                format!("its status changed to {status}"),
                "check its status on the server: another agent may be working on it",
            ),
        })
    }
}

pub(super) fn create_rejection_hold(error: &ToolError) -> Hold {
    let message = truncate_middle(&error.message, 2000);
    // The server has no error code for this case.
    if error.message.contains("acknowledge_reach") || error.message.contains("reach=deploy") {
        let reason =
            format!("the server classifies it as deployment work, which gbfleet never acknowledges: {message}");
        return Hold::new(
            HoldKind::Deploy,
            reason,
            "edit the item's description, or delegate it manually on the server",
        );
    }
    Hold::new(
        HoldKind::ClaimRejected,
        format!("the server rejected the claim: {message}"),
        "run again to retry the claim",
    )
}
