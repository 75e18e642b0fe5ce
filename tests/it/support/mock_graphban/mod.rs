//! An in-memory Graphban on loopback, in two generations.
//!
//! `Old` was compared with the real server. `New` is inferred from the Python client, so a test must not depend on
//! its messages.

mod agents;
mod claims;
mod http;
mod items;
mod state;
mod tools;

use std::sync::{Arc, Mutex, MutexGuard};

use http::Server;
use serde_json::Value;
use state::{JsonFields, ProjectState};

use super::LoopbackServer;

pub const API_KEY: &str = "gb-dummy-planner-key";
pub const PROJECT: &str = "demo";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Old,
    New,
}

pub enum Fault {
    Status(u16),
    /// A tool error with this code.
    ToolError(&'static str),
    /// The call takes effect, and the client gets a 502.
    LoseReply,
}

pub struct MockGraphban {
    server: Arc<Mutex<Server>>,
    listener: LoopbackServer,
}

impl MockGraphban {
    pub fn start(generation: Generation) -> Self {
        let server = Arc::new(Mutex::new(Server { project: ProjectState::new(generation), ..Server::default() }));
        Self { listener: LoopbackServer::start(http::create_router(server.clone())), server }
    }

    fn lock_server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.listener.address())
    }

    /// Adds an item, by default `next` with effort 1, and returns its id. `fields` are not validated.
    pub fn add_item(&self, fields: Value) -> String {
        self.lock_server().project.add_item(&fields).get_text("id").to_owned()
    }

    pub fn add_dependency(&self, item: &str, prerequisite: &str) {
        self.lock_server().project.links.push([item, prerequisite, "dependency"].map(Into::into));
    }

    /// Every stored field. Times are Unix seconds.
    pub fn get_item(&self, id: &str) -> Value {
        let project = &self.lock_server().project;
        project.items[project.find_item_index(id).unwrap()].clone()
    }

    /// Overwrites `fields` without validation.
    pub fn edit_item(&self, id: &str, fields: Value) {
        let project = &mut self.lock_server().project;
        let index = project.find_item_index(id).unwrap();
        project.items[index].set_fields(&fields);
    }

    /// Calls `tool` as another client, without recording the call or applying faults.
    pub fn call_tool(&self, tool: &str, arguments: Value) -> Value {
        self.lock_server().project.call_tool(tool, &arguments).unwrap_or_else(|error| error)
    }

    /// Mints a seat as a user does, and returns its enrolment code. Only `New` binds it to `item`.
    pub fn mint_seat(&self, role: &str, item: Option<&str>) -> String {
        let project = &mut self.lock_server().project;
        let item = item.filter(|_| project.is_new);
        project.mint_seat(&serde_json::json!({"role": role, "item": item})).get_text("enrolment_code").to_owned()
    }

    /// Registers another worker on `branch` with a new seat, bound to `item` if there is one. Returns its agent id.
    pub fn register_worker(&self, item: Option<&str>, branch: &str) -> Value {
        let arguments = serde_json::json!({"enrolment_code": self.mint_seat("worker", item), "branch": branch});
        self.call_tool("register_agent", arguments)["agent_id"].take()
    }

    /// The agents as `fleet_status` lists them.
    pub fn list_agents(&self) -> Vec<Value> {
        self.lock_server().project.list_agents()
    }

    /// Every seat, oldest first, with its `code` and `state`.
    pub fn list_seats(&self) -> Vec<Value> {
        self.lock_server().project.seats.clone()
    }

    /// Each tool call and REST post that arrived over HTTP, whatever its answer: the tool or path, and the arguments.
    pub fn list_calls(&self) -> Vec<(String, Value)> {
        self.lock_server().calls.clone()
    }

    pub fn set_intervals(&self, heartbeat_seconds: u64, presence_ttl_seconds: u64) {
        let project = &mut self.lock_server().project;
        (project.heartbeat_seconds, project.presence_seconds) = (heartbeat_seconds, presence_ttl_seconds);
    }

    pub fn set_down(&self, is_down: bool) {
        self.lock_server().is_down = is_down;
    }

    /// Queues a fault for one call. `tool` may also be a REST path, or a method such as `tools/list`.
    pub fn fail_next_call(&self, tool: &str, fault: Fault) {
        self.lock_server().faults.push((tool.into(), fault));
    }

    /// Leaves a tool out of `tools/list`. It can still be called.
    pub fn hide_tool(&self, tool: &str) {
        self.lock_server().hidden_tools.push(tool.into());
    }

    pub fn set_context(&self, fields: Value) {
        self.lock_server().project.context.set_fields(&fields);
    }

    pub fn set_preferences(&self, fields: Value) {
        self.lock_server().project.preferences.set_fields(&fields);
    }

    pub fn set_page_limit(&self, limit: usize) {
        self.lock_server().project.page_limit = limit;
    }

    /// Adds `seconds` to the server's clock, which also advances in real time.
    pub fn advance_clock(&self, seconds: u64) {
        self.lock_server().project.clock_offset_seconds += seconds;
    }
}
