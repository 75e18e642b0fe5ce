//! Claims an item together with its area reservation, which stops other agents from claiming overlapping items.
//!
//! A server reserves areas in two calls only: `register_agent` on a seat that is bound to an item, and
//! `claim_cluster`. This module serves unbound agents. `claim_cluster` cannot name an item: it returns the first
//! item of the first free cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    claim::{ItemClaimer, create_rejection_hold},
    clusters::{fetch_clusters, index_items, list_holders},
    json::{as_text, iter_array},
};
use crate::{
    model::{Hold, HoldKind, Item, ItemId, Result, Step},
    util::mutex::lock_mutex,
};

/// The older server never renews a reservation, so one must last for three attempts at the default
/// `--child-wall-clock`. A longer `lease_seconds` cannot take over another agent's lease; only a shorter one can.
const OLD_SERVER_RESERVATION_SECONDS: u64 = 3 * 60 * 60;
/// The maximum number of items that are claimed temporarily before the older server returns the requested item.
const MAX_SKIPPED_ITEMS: usize = 100;

/// The result of repeating `claim_cluster` for one item.
enum ClusterClaim {
    Claimed(Value),
    Held(Hold),
    /// `claim_cluster` cannot return the item to this agent, for a reason other than a reservation.
    Unavailable,
}

pub(super) struct Reservations {
    server: Arc<GraphbanServer>,
    claimer: Arc<ItemClaimer>,
    prd: Option<String>,
    /// The areas that this wave has reserved with `claim_cluster`.
    areas_by_item: Mutex<BTreeMap<ItemId, BTreeSet<String>>>,
}

impl Reservations {
    pub fn new(server: Arc<GraphbanServer>, claimer: Arc<ItemClaimer>, prd: Option<String>) -> Self {
        Self { server, claimer, prd, areas_by_item: Mutex::default() }
    }

    /// `claim` is the server's reply. One without `areas` reserved nothing.
    pub fn record_claim(&self, item_id: &ItemId, claim: &Value) {
        if claim["areas"].is_array() {
            let areas = iter_array(&claim["areas"]).map(|area| as_text(area).to_owned()).collect();
            lock_mutex(&self.areas_by_item).insert(item_id.clone(), areas);
        }
    }

    pub fn remove_item(&self, item_id: &ItemId) {
        lock_mutex(&self.areas_by_item).remove(item_id);
    }

    /// Returns this wave's items, other than `item_id`, whose areas pass `is_match`.
    fn find_blockers(&self, item_id: &ItemId, is_match: impl Fn(&BTreeSet<String>) -> bool) -> Vec<ItemId> {
        let areas_by_item = lock_mutex(&self.areas_by_item);
        areas_by_item.iter().filter(|(id, areas)| *id != item_id && is_match(areas)).map(|(id, _)| id.clone()).collect()
    }

    /// Returns a hold, without a request, if the older server is known to have `item` in one of this wave's areas.
    pub fn check_own_reservations(&self, item: &Item) -> Option<Hold> {
        let blockers = self.find_blockers(&item.id, |areas| item.touches.iter().any(|path| areas.contains(path)));
        (!self.server.is_new_generation() && !blockers.is_empty()).then(|| create_overlap_hold(blockers))
    }

    /// Claims `item_id` and reserves its areas. Where the server cannot reserve them, only claims it.
    pub async fn claim_and_reserve(&self, agent_id: &str, item_id: &ItemId) -> Result<Result<Value, Hold>> {
        let details = self.server.fetch_item(item_id).await?;
        // `claim_cluster` skips these items as if they were reserved. `claim_next` returns them, or the reason.
        let is_pinned_elsewhere = details["reserved_for"].as_str().is_some_and(|author| author != agent_id);
        if (is_pinned_elsewhere || !matches!(as_text(&details["status"]), "next" | "backlog"))
            && let Err(hold) = self.claimer.requeue_item(agent_id, item_id).await?
        {
            return Ok(Err(hold));
        }
        match self.claim_from_clusters(agent_id, item_id).await? {
            ClusterClaim::Claimed(claim) => Ok(Ok(claim)),
            ClusterClaim::Held(hold) => Ok(Err(hold)),
            ClusterClaim::Unavailable => self.claimer.claim_by_id(agent_id, item_id, Step::Build).await,
        }
    }

    async fn claim_from_clusters(&self, agent_id: &str, item_id: &ItemId) -> Result<ClusterClaim> {
        let _guard = self.claimer.lock_claims().await;
        let clusters = fetch_clusters(&self.server, self.prd.as_deref()).await?;
        let contains_item = |cluster: &&Value| iter_array(&cluster["items"]).any(|id| *id == **item_id);
        let is_free = |cluster: &&Value| list_holders(cluster).all(|holder| holder == agent_id);
        let Some(cluster) = iter_array(&clusters["clusters"]).find(contains_item) else {
            return Ok(ClusterClaim::Unavailable);
        };
        if !is_free(&cluster) {
            return Ok(ClusterClaim::Held(create_overlap_hold(self.find_blockers(item_id, |_| true))));
        }
        // On the newer server a claim overwrites the item's branch, so no other item may be claimed first.
        let first_free = iter_array(&clusters["clusters"]).find(is_free);
        if self.server.is_new_generation() && first_free.is_none_or(|first| first["items"][0] != **item_id) {
            return Ok(ClusterClaim::Unavailable);
        }
        // A cluster loses its rank as its first items are claimed, so only its first item has a fixed index.
        let indices = index_items(&clusters);
        let is_first = cluster["items"][0] == **item_id;
        let is_later = |id: &str| is_first && indices.get(id) > indices.get(&**item_id);
        let backlog_items = self.server.search_by_status("backlog").await?;
        let mut skipped_ids = Vec::new();
        let result = self.repeat_claim_cluster(agent_id, item_id, is_later, &mut skipped_ids).await;
        for id in skipped_ids {
            let status = if backlog_items.iter().any(|row| row["id"] == id) { "backlog" } else { "next" };
            let arguments = json!({"id": id, "agent_id": agent_id, "to_status": status});
            // A rejection means that the item is already free.
            let _ = self.server.client().call_tool("release_item", arguments).await?;
        }
        result
    }

    /// Claims until the server returns `item_id` or skips it. The caller releases `skipped_ids`.
    async fn repeat_claim_cluster(
        &self,
        agent_id: &str,
        item_id: &ItemId,
        is_later: impl Fn(&str) -> bool,
        skipped_ids: &mut Vec<String>,
    ) -> Result<ClusterClaim> {
        let (client, is_old_server) = (self.server.client(), !self.server.is_new_generation());
        let lease_seconds = is_old_server.then_some(OLD_SERVER_RESERVATION_SECONDS);
        let arguments =
            json!({"agent_id": agent_id, "max_items": 1, "wait_seconds": 0, "lease_seconds": lease_seconds});
        let max_claims = if is_old_server { MAX_SKIPPED_ITEMS + 1 } else { 1 };
        for _ in 0..max_claims {
            let find_lost_claim = async || {
                let is_new_claim =
                    |row: &Value| row["claimed_by"] == agent_id && !skipped_ids.iter().any(|id| row["id"] == *id);
                let row = self.server.search_by_status("in_progress").await?.into_iter().find(is_new_claim);
                Ok(row.map(|row| json!({"claimed": true, "areas": row["touchpoints"], "items": [row]})))
            };
            let reply = match client.call_tool_once("claim_cluster", arguments.clone(), find_lost_claim).await? {
                Ok(reply) => reply,
                Err(error) => return Ok(ClusterClaim::Held(create_rejection_hold(&error))),
            };
            let is_skipped = match reply["items"][0]["id"].as_str() {
                Some(id) if id == &**item_id => return Ok(ClusterClaim::Claimed(reply)),
                Some(id) => {
                    skipped_ids.push(id.to_owned());
                    is_old_server && is_later(id)
                }
                None if list_holders(&reply).next().is_none() => break,
                None => true,
            };
            if is_skipped {
                return Ok(ClusterClaim::Held(create_overlap_hold(self.find_blockers(item_id, |_| true))));
            }
        }
        Ok(ClusterClaim::Unavailable)
    }
}

fn create_overlap_hold(blockers: Vec<ItemId>) -> Hold {
    let reason = "its paths overlap an area that is reserved on the server";
    Hold::new(HoldKind::ClaimedElsewhere, reason, "wait for the reservation to be released or to expire")
        .with_blockers(blockers)
}
