//! Lists the server's items and reads their details. It makes no write calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    clusters::{fetch_clusters, list_holders, prioritize_by_cluster},
    item_parser::{apply_constraints, parse_completed_prerequisite, parse_item},
    json::{as_nonempty, as_text, iter_array},
    preferences::parse_routing_hints,
};
use crate::{
    model::{Error, Hold, HoldKind, Item, Result},
    source::item_source::{ItemDetails, ItemListing},
    util::text::format_truncated_list,
};

/// The server truncates a search to this many results before it paginates, so a `total` this large is a lower bound.
const SEARCH_LIMIT: u64 = 10_000;
/// The server requires the reviewer of an item with this `effort` or more to edit and run the code.
const MIN_EFFORT_FOR_WRITE_TOOLS: u64 = 3;

impl GraphbanServer {
    async fn fetch_all_pages(&self, tool: &str, mut arguments: Value) -> Result<Vec<Value>> {
        let (mut rows, mut seen_ids, mut offset) = (Vec::new(), BTreeSet::new(), 0);
        (arguments["fields"], arguments["limit"]) = ("full".into(), SEARCH_LIMIT.into());
        loop {
            arguments["offset"] = offset.into();
            let page = self.client().query_tool(tool, arguments.clone()).await?;
            let results = get_results(tool, &page)?;
            if tool == "search_items" && page["total"].as_u64() >= Some(SEARCH_LIMIT) {
                let message = "the server lists at most 10,000 items of one status, and this project has that many";
                return Err(Error::config(message, "Split the project"));
            }
            // Offsets shift when items change, so an item can appear on two pages.
            let previous_count = rows.len();
            rows.extend(results.iter().filter(|row| seen_ids.insert(as_text(&row["id"]).to_owned())).cloned());
            if page["has_more"] != true || rows.len() == previous_count {
                return Ok(rows);
            }
            offset += results.len();
        }
    }

    pub(super) async fn search_by_status(&self, status: &str) -> Result<Vec<Value>> {
        self.fetch_all_pages("search_items", json!({"status": status})).await
    }

    /// Highest priority first.
    async fn list_claimable_items(&self) -> Result<Vec<Value>> {
        if self.has_tool("get_backlog") {
            return self.fetch_all_pages("get_backlog", json!({})).await;
        }
        Ok([self.search_by_status("next").await?, self.search_by_status("backlog").await?].concat())
    }

    /// Returns every unfinished item. A claim or reservation of an agent in `own_ids` does not cause a hold.
    pub async fn list_items(&self, prd: Option<&str>, own_ids: &BTreeSet<String>) -> Result<ItemListing> {
        // In lifecycle order, so that an item which advances between two requests is still listed.
        let claimable = self.list_claimable_items().await?;
        let (running, blocked) =
            tokio::try_join!(self.search_by_status("in_progress"), self.search_by_status("blocked"))?;
        let in_review = self.search_by_status("review").await?;
        let has_other_holder = running.iter().any(|row| !own_ids.contains(as_text(&row["claimed_by"])));
        let fleet =
            if has_other_holder || !in_review.is_empty() { self.fetch_fleet_status().await? } else { Value::Null };
        let agents: BTreeMap<_, _> = iter_array(&fleet["agents"]).map(|agent| (as_text(&agent["id"]), agent)).collect();
        let clusters = if claimable.is_empty() { Value::Null } else { fetch_clusters(self, prd).await? };
        let reserved_clusters: BTreeMap<&str, &Value> = iter_array(&clusters["clusters"])
            .filter(|cluster| list_holders(cluster).any(|holder| !own_ids.contains(holder)))
            .flat_map(|cluster| iter_array(&cluster["items"]).map(move |id| (as_text(id), cluster)))
            .collect();

        let (mut items, mut index_by_id) = (Vec::new(), BTreeMap::new());
        for row in claimable.iter().chain(&running).chain(&blocked).chain(&in_review) {
            let mut item = parse_item(self.project(), row);
            item.priority = items.len() as u32;
            let create_reservation_hold = || reserved_clusters.get(&*item.id).copied().map(create_reservation_hold);
            item.source_hold =
                find_claim_hold(row, &agents, own_ids).or(item.source_hold.take()).or_else(create_reservation_hold);
            // The older server stores a branch only on the agent that built the item.
            if item.in_review && item.branch.is_none() {
                let author = agents.get(as_text(&row["built_by"]));
                item.branch = author.and_then(|author| as_nonempty(&author["branch"])).map(Into::into);
            }
            match *index_by_id.entry(item.id.clone()).or_insert(items.len()) {
                index if index < items.len() => items[index] = item,
                _ => items.push(item),
            }
        }
        if !self.is_new_generation() {
            prioritize_by_cluster(items.iter_mut(), &clusters);
        }
        let has_external_workers = items.iter().any(|item| {
            prd.is_none_or(|prd| item.is_in_prd(prd))
                && item.source_hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Running)
        });
        Ok(ItemListing { items: items.into_iter().map(Arc::new).collect(), has_external_workers })
    }

    /// Fails if no item of any status belongs to `prd`.
    pub async fn check_prd(&self, prd: &str) -> Result<()> {
        for status in ["next", "backlog", "in_progress", "review", "blocked", "done"] {
            if self.search_by_status(status).await?.iter().any(|row| parse_item(self.project(), row).is_in_prd(prd)) {
                return Ok(());
            }
        }
        let message = format!("--prd {prd:?} matches no item of the project {}", self.project());
        Err(Error::config(message, "Check the PRD's id, and --project"))
    }

    pub async fn get_item_details(&self, listed_item: &Item) -> Result<ItemDetails> {
        let mut item = Item { source_hold: None, after: Vec::new(), ..listed_item.clone() };
        let related = self.client().query_tool("related_work", json!({"id": item.id}));
        let (details, related) = tokio::try_join!(self.fetch_item(&listed_item.id), related)?;
        apply_constraints(&mut item, &details);
        item.description = as_text(&details["description"]).to_owned();
        if let Some(reason) = as_nonempty(&details["bounce_reason"]) {
            item.description += &format!("\n\nA reviewer sent an earlier attempt back: {reason}");
        }
        // The older server does not report a link's direction, so any finished dependency counts as a prerequisite.
        let prerequisites = get_results("related_work", &related)?
            .iter()
            .filter(|row| row["status"] == "done" && iter_array(&row["link_types"]).any(|kind| kind == "dependency"));
        Ok(ItemDetails {
            completed_prerequisites: prerequisites.map(parse_completed_prerequisite).collect(),
            needs_write_tools: details["effort"].as_u64() >= Some(MIN_EFFORT_FOR_WRITE_TOOLS),
            routing_hints: parse_routing_hints(&details["brief"]),
            ..ItemDetails::new(Arc::new(item))
        })
    }
}

fn get_results<'a>(tool: &str, response: &'a Value) -> Result<&'a Vec<Value>> {
    let results = response["results"].as_array();
    results.ok_or_else(|| Error::internal(format!("the server's response to {tool} has no `results` array")))
}

/// Returns a hold if a person, or a live agent that is not in `own_ids`, is working on the item in `row`.
fn find_claim_hold(row: &Value, agents: &BTreeMap<&str, &Value>, own_ids: &BTreeSet<String>) -> Option<Hold> {
    let (holder, is_in_progress) = match as_text(&row["status"]) {
        "review" => (as_text(&row["review_claimed_by"]), false),
        "in_progress" => (as_text(&row["claimed_by"]), true),
        _ => return None,
    };
    match agents.get(holder) {
        _ if own_ids.contains(holder) => None,
        Some(agent) => (agent["state"] != "offline" && agent["retired"] != true).then(|| {
            Hold::new(
                HoldKind::Running,
                format!("{holder} is working on it"),
                "wait for that agent to finish, or for its lease to expire",
            )
        }),
        None => is_in_progress.then(|| {
            Hold::new(
                HoldKind::ClaimedElsewhere,
                "it is in progress, but no agent holds it",
                "set its status to `next` on the server",
            )
        }),
    }
}

fn create_reservation_hold(cluster: &Value) -> Hold {
    let holders = format_truncated_list(&Vec::from_iter(list_holders(cluster)));
    let expiry = cluster["free_in"].as_u64().map_or_default(|seconds| format!(" in {seconds} s"));
    Hold::new(
        HoldKind::ClaimedElsewhere,
        format!("its paths are reserved by {holders}"),
        format!("wait for the reservation to expire{expiry}"),
    )
}
