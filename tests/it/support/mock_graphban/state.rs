//! The server's state and clock, and tool dispatch. Rows are stored as JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Generation, PROJECT, tools};

/// The duration of an item lease, a reservation, a review claim and a bounce pin.
pub const LEASE_SECONDS: f64 = 600.0;

pub type Reply<T = Value> = Result<T, Value>;

pub fn create_error<T>(code: &str, message: impl Into<String>) -> Reply<T> {
    Err(json!({"error": {"code": code, "message": message.into()}}))
}

#[derive(Default)]
pub struct ProjectState {
    pub is_new: bool,
    pub items: Vec<Value>,
    /// `[source, target, link type]`.
    pub links: Vec<[String; 3]>,
    pub agents: Vec<Value>,
    pub seats: Vec<Value>,
    pub reservations: Vec<Value>,
    pub context: Value,
    /// The routing preferences that `fleet_status` returns.
    pub preferences: Value,
    pub heartbeat_seconds: u64,
    pub presence_seconds: u64,
    pub page_limit: usize,
    pub clock_offset_seconds: u64,
    replies_by_key: BTreeMap<String, Value>,
}

impl ProjectState {
    pub fn new(generation: Generation) -> Self {
        let mut context = json!({
            "project_id": PROJECT, "key_project_id": PROJECT, "scopes": ["read", "write"],
            "readable_projects": [PROJECT], "writable_projects": [PROJECT],
        });
        let is_new = generation == Generation::New;
        if is_new {
            context["gitops"] = json!({"base_branch": {"value": null, "source": "unmeasured"}});
        }
        Self {
            is_new,
            context,
            preferences: json!({}),
            heartbeat_seconds: 50,
            presence_seconds: 150,
            page_limit: usize::MAX,
            ..Self::default()
        }
    }

    pub fn read_clock(&self) -> f64 {
        Timestamp::now().as_millisecond() as f64 / 1000.0 + self.clock_offset_seconds as f64
    }

    /// Whether a stored time is set, and no more than `seconds` ago.
    pub fn is_within(&self, time: &Value, seconds: f64) -> bool {
        time.as_f64().is_some_and(|time| self.read_clock() - time <= seconds)
    }

    pub fn find_item_index(&self, id: &str) -> Reply<usize> {
        let index = self.items.iter().position(|item| item["id"] == id);
        index.map_or_else(|| create_error("not_found", format!("item not found: {id}")), Ok)
    }

    pub fn call_tool(&mut self, tool: &str, arguments: &Value) -> Reply {
        if !["", PROJECT].contains(&arguments.get_text("project_id")) {
            return create_error("unauthorized", format!("this key cannot reach project {}", arguments["project_id"]));
        }
        let args = &tools::validate_arguments(self.is_new, tool, arguments)?;
        self.check_role(tool, args)?;
        if let Some(cached_reply) = self.replies_by_key.get(args.get_text("idempotency_key")) {
            return Ok(cached_reply.clone());
        }
        let mut reply = self.dispatch_tool(tool, args)?;
        if args.has_text("idempotency_key") {
            self.replies_by_key.insert(args.get_string("idempotency_key"), reply.clone());
        }
        if self.find_agent_seat(args.get_text("agent_id"))["state"] == "revoked" {
            reply["directive"] = json!({"type": "session_expired", "role": null, "reason": "the seat was revoked"});
        }
        Ok(reply)
    }

    fn dispatch_tool(&mut self, tool: &str, args: &Value) -> Reply {
        let agent_id = if args.has_text("agent_id") { args.get_text("agent_id") } else { "key:planner" };
        let item = self.find_item_index(args.get_text("id"));
        match tool {
            "get_context" => Ok(self.context.clone()),
            "register_agent" => self.register_agent(args),
            "mint_enrolment" => Ok(self.mint_seat(
                &args.select_fields("role wave review_only scope").with_fields(json!({"minted_by": agent_id})),
            )),
            "delegate" => self.delegate_item(item?, agent_id, args),
            "retire_wave" => self.retire_wave(agent_id, args),
            "fleet_status" => self.get_fleet_status(args),
            "propose_allocation" => Ok(self.propose_allocation()),
            "heartbeat" => self.record_heartbeat(agent_id, args),
            "search_items" => Ok(self.search_items(args)),
            "get_backlog" => Ok(self.get_backlog(args)),
            "get_item_details" => Ok(self.render_item_details(item?)),
            "related_work" => Ok(self.list_related_work(item?)),
            "create_item" => Ok(self.create_item(args)),
            "update_item" => self.update_item(item?, args),
            "link_items" => self.link_items(args),
            "collision_clusters" => Ok(self.list_collision_clusters(args)),
            "claim_next" => Ok(self.claim_next(agent_id, args)),
            "claim_cluster" => self.claim_cluster(agent_id, args),
            "release_item" => self.release_item(item?, agent_id, args),
            "claim_review" => Ok(self.claim_review(agent_id, args)),
            "sign_off" => self.sign_off(item?, agent_id, args),
            "bounce" => self.bounce_item(item?, args),
            // The memory and code searches, which the relay only forwards.
            _ => Ok(json!({"results": []})),
        }
    }
}

/// A stored time as the server gives it on SQLite: UTC, with no offset.
pub fn format_timestamp(seconds: Option<f64>) -> Value {
    let time = seconds.map(|seconds| Timestamp::from_millisecond((seconds * 1000.0) as i64).unwrap());
    json!(time.map(|time| format!("{time:.6}").replace('Z', "")))
}

/// Lenient access to a row: a field that is absent reads as empty.
pub trait JsonFields {
    fn get_text(&self, name: &str) -> &str;
    fn get_list(&self, name: &str) -> &[Value];
    fn set_fields(&mut self, fields: &Value);
    /// Returns an object with those of the space-separated `names` that exist.
    fn select_fields(&self, names: &str) -> Value;

    fn get_string(&self, name: &str) -> String {
        self.get_text(name).into()
    }

    fn has_text(&self, name: &str) -> bool {
        !self.get_text(name).is_empty()
    }

    fn get_strings(&self, name: &str) -> Vec<String> {
        self.get_list(name).iter().filter_map(Value::as_str).map(Into::into).collect()
    }

    fn with_fields(mut self, fields: Value) -> Self
    where
        Self: Sized,
    {
        self.set_fields(&fields);
        self
    }
}

impl JsonFields for Value {
    fn get_text(&self, name: &str) -> &str {
        self[name].as_str().unwrap_or_default()
    }

    fn get_list(&self, name: &str) -> &[Value] {
        self[name].as_array().map_or(&[], Vec::as_slice)
    }

    fn set_fields(&mut self, fields: &Value) {
        fields.as_object().unwrap().iter().for_each(|(name, value)| self[name] = value.clone());
    }

    fn select_fields(&self, names: &str) -> Value {
        names.split(' ').filter_map(|name| Some((name, self.get(name)?.clone()))).collect()
    }
}
