//! The server's collision clusters: groups of items whose areas overlap, in the order of `claim_cluster`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    json::{as_nonempty, as_text, iter_array},
};
use crate::model::{Item, Result};

pub(super) async fn fetch_clusters(server: &GraphbanServer, prd: Option<&str>) -> Result<Value> {
    let includes_holds = server.has_tool_argument("collision_clusters", "holds").then_some(true);
    server.client().query_tool("collision_clusters", json!({"prd_id": prd, "holds": includes_holds})).await
}

/// Returns the agents that have reserved `cluster`. `held_by` is one id or an array.
pub(super) fn list_holders(cluster: &Value) -> impl Iterator<Item = &str> {
    iter_array(&cluster["held_by"]).chain([&cluster["held_by"]]).filter_map(as_nonempty)
}

/// Maps each item id to its index in the order in which `claim_cluster` returns items.
pub(super) fn index_items(clusters: &Value) -> BTreeMap<&str, usize> {
    iter_array(&clusters["clusters"]).flat_map(|cluster| iter_array(&cluster["items"])).map(as_text).zip(0..).collect()
}

/// Sets each `priority` to the order of `claim_cluster`, so that the next item to build is the one it returns.
pub(super) fn prioritize_by_cluster<'a>(items: impl Iterator<Item = &'a mut Item>, clusters: &Value) {
    let indices = index_items(clusters);
    for item in items {
        item.priority = indices.get(&*item.id).map_or(indices.len() as u32 + item.priority, |&index| index as u32);
    }
}
