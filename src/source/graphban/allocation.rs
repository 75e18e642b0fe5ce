//! Lists the server's free clusters, and the agents that hold the other clusters, for the dry run.

use serde_json::{Map, Value, json};

use super::{
    capabilities::GraphbanServer,
    clusters::{fetch_clusters, list_holders},
    json::iter_array,
};
use crate::model::Result;

impl GraphbanServer {
    /// Returns keys of the dry run's JSON output.
    pub async fn describe_allocation(&self, prd: Option<&str>) -> Result<Map<String, Value>> {
        let (clusters, fleet) = tokio::try_join!(fetch_clusters(self, prd), self.fetch_fleet_status())?;
        let (reservations, mut free, mut held) = (&clusters["holds"], Vec::new(), Vec::new());
        for cluster in iter_array(&clusters["clusters"]) {
            let (items, joined) = (&cluster["items"], cluster.get("because").cloned().unwrap_or(json!([])));
            if list_holders(cluster).next().is_none() {
                free.push(json!({"seed": items[0], "items": items, "areas": cluster["areas"], "joined": joined}));
                continue;
            }
            let holds = iter_array(reservations).filter(|row| list_holders(cluster).any(|id| row["agent_id"] == id));
            held.push(json!({
                "items": items, "held_by": cluster["held_by"], "free_in": cluster["free_in"],
                "because": cluster["held_because"], "holds": Vec::from_iter(holds), "joined": joined,
            }));
        }
        let holders = iter_array(&fleet["agents"]).filter_map(|agent| describe_holder(agent, reservations));
        let allocation = json!({
            "seats_scoped": prd.is_some(), "clusters_free": free.len(), "clusters_held": held.len(), "free": free,
            "held": held, "holds": clusters.get("holds").unwrap_or(&json!([])), "holders": Vec::from_iter(holders),
        });
        Ok(allocation.as_object().cloned().unwrap_or_default())
    }
}

/// Returns `None` if `agent` holds no item and no area.
fn describe_holder(agent: &Value, reservations: &Value) -> Option<Value> {
    let items: Vec<&Value> = iter_array(&agent["holdings"]).map(|holding| &holding["id"]).collect();
    let areas: Vec<&Value> =
        iter_array(reservations).filter(|row| row["agent_id"] == agent["id"]).map(|row| &row["area"]).collect();
    let is_retired = agent["retired"] == true || agent["state"] == "retired" || agent["dismissed"] == true;
    let (state, advice) = match agent["state"].as_str() {
        _ if is_retired => ("retired", "it cannot reconnect, so do not wait for it"),
        Some("offline") => ("offline", "its lease will expire"),
        _ => ("live", "it is working"),
    };
    (!items.is_empty() || !areas.is_empty())
        .then(|| json!({"agent": agent["id"], "state": state, "advice": advice, "items": items, "areas": areas}))
}
