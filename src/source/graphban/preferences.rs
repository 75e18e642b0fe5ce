//! Parses the server's routing data: the project's policy, the user's profile, and model measurements.

use serde_json::Value;

use super::{
    capabilities::GraphbanServer,
    json::{as_nonempty, as_text, iter_array},
};
use crate::model::{
    Axis, Measurement, Result, RoutingHints, RoutingPolicy, RoutingPreferences, RoutingProfile, from_wire_name,
};

fn parse_name(value: &Value) -> Option<String> {
    as_nonempty(value).map(Into::into)
}

fn parse_names(list: &Value) -> Vec<String> {
    iter_array(list).filter_map(parse_name).collect()
}

fn parse_table<T, C: FromIterator<(String, T)>>(table: &Value, parse_value: fn(&Value) -> Option<T>) -> C {
    table
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(name, value)| Some((name.clone(), parse_value(value)?)))
        .collect()
}

impl GraphbanServer {
    /// Called once, when a wave opens. A failed request is an error, never an empty policy.
    pub async fn load_preferences(&self) -> Result<RoutingPreferences> {
        if !self.is_new_generation() {
            return Ok(RoutingPreferences::default());
        }
        let status = self.fetch_fleet_status().await?;
        let (policy, profile) = (&status["policy"], &status["profile"]);
        let parse_override = |entry: &Value| {
            Some((
                (parse_name(&entry["harness"])?, from_wire_name(as_text(&entry["tier"]))?),
                parse_name(&entry["model"])?,
            ))
        };
        Ok(RoutingPreferences {
            policy: RoutingPolicy {
                local_only: policy["local_only"] == true,
                allowed_harnesses: parse_names(&policy["allowed_harnesses"]),
                tokens_per_attempt: policy["caps"]["per_attempt_tokens"].as_u64(),
                tokens_per_item: policy["caps"]["per_item_tokens"].as_u64(),
                tokens_per_period: policy["caps"]["per_period_tokens"].as_u64(),
            },
            profile: profile.as_object().filter(|fields| !fields.is_empty()).map(|_| RoutingProfile {
                user: parse_name(&profile["user"])
                    .or(parse_name(&profile["user_id"]))
                    .unwrap_or("the key's owner".into()),
                defaults: parse_names(&profile["defaults"]),
                excludes: parse_names(&profile["excludes"]),
                weights: parse_table(&profile["weights"], Value::as_f64),
                mix: parse_table(&profile["mix"], Value::as_f64),
            }),
            tier_map: iter_array(&status["tier_map"]["overrides"]).filter_map(parse_override).collect(),
            measurements: iter_array(&status["measured"]).flat_map(parse_measurements).collect(),
        })
    }
}

fn parse_measurements(row: &Value) -> impl Iterator<Item = Measurement> {
    let cost = Some(&row["cost"]).filter(|cost| cost["comparable"] == true).unwrap_or(&Value::Null);
    let samples = [
        (Axis::Quality, &row["quality"]["value"], &row["quality"]["n"]),
        (Axis::Latency, &row["latency"]["value"], &row["latency"]["n"]),
        (Axis::Tokens, &cost["tokens_to_signoff"], &cost["reported"]),
    ];
    samples.into_iter().filter_map(|(axis, value, samples)| {
        let layer = row["layer"].as_str().unwrap_or("project");
        Some(Measurement {
            vendor: parse_name(&row["vendor"])?,
            model: parse_name(&row["model"]),
            lane: parse_name(&row["lane"]),
            tier: from_wire_name(as_text(&row["tier"])),
            capability: parse_name(&row["capability"]),
            distance: ["project", "org", "platform"].iter().position(|known| *known == layer)?,
            axis,
            value: value.as_f64()?,
            samples: samples.as_u64()?,
        })
    })
}

pub(super) fn parse_routing_hints(brief: &Value) -> Option<RoutingHints> {
    brief.is_object().then(|| RoutingHints {
        tier: from_wire_name(as_text(&brief["tier"]["value"])),
        lane: parse_name(&brief["lane"]["value"]),
        capabilities: parse_names(brief["capabilities"].get("value").unwrap_or(&brief["capabilities"])),
        attempts: parse_table(&brief["mix"]["by_harness"], Value::as_u64),
        item_tokens: brief["spend"]["item_tokens"].as_u64().unwrap_or(0),
        period_tokens: brief["spend"]["period_tokens"].as_u64().unwrap_or(0),
    })
}
