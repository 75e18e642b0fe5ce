//! The input of each MCP tool. A field's doc comment is its description in the tool's schema.
#![expect(dead_code, reason = "a command tool's input is only a schema: the subcommand parses the values")]

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::model::ItemId;

#[derive(Deserialize, JsonSchema)]
pub(super) struct SpawnInput {
    /// The seat's code
    pub(super) enrolment_code: String,
    /// An adapter, or a provider of fleet.toml. It takes precedence over tier
    pub(super) adapter: Option<String>,
    /// Resolved through --tier, fleet.toml or the matrix
    #[schemars(extend("enum" = ["cheap", "frontier"]))]
    pub(super) tier: Option<String>,
    #[schemars(extend("enum" = ["frontend", "backend", "mixed", "any"]))]
    pub(super) lane: Option<String>,
    /// The reasoning effort, for a CLI that supports one
    pub(super) effort: Option<String>,
    /// For gbagent: the maximum number of turns
    #[schemars(extend("type" = ["string", "integer"]))]
    pub(super) turns: Option<Value>,
    /// For gbagent: the model's context window, in tokens
    #[schemars(extend("type" = ["string", "integer"]))]
    pub(super) window: Option<Value>,
    pub(super) model: Option<String>,
    /// For claude
    pub(super) fallback_model: Option<String>,
    /// The item to build
    #[schemars(with = "Option<String>")]
    pub(super) item: Option<ItemId>,
    /// The time limit, in seconds
    pub(super) child_wall_clock: Option<f64>,
    /// Make the CLI write a debug log, if it supports one
    #[serde(default)]
    pub(super) debug: bool,
    /// Deprecated: the seat determines the role.
    #[schemars(skip)]
    pub(super) role: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct StopInput {
    pub(super) agent_id: Option<String>,
    pub(super) pid: Option<u32>,
    /// The item stays stopped until retry or the next wave
    item: Option<String>,
    /// Stop the whole wave
    all: Option<bool>,
    #[schemars(extend("enum" = ["asked", "scaled_down", "shutdown"]))]
    pub(super) reason: Option<String>,
}

#[derive(JsonSchema)]
pub(super) struct EmptyInput {}

#[derive(JsonSchema)]
pub(super) struct ItemInput {
    /// The item's id
    item: String,
}

#[derive(JsonSchema)]
pub(super) struct UntilInput {
    prd: Option<String>,
    /// Tokens, such as 5M
    #[schemars(extend("type" = ["string", "integer"]))]
    budget: Option<Value>,
    max_workers: Option<usize>,
}

#[derive(JsonSchema)]
pub(super) struct SayInput {
    /// The item's id
    item: String,
    words: String,
    /// Restart the item's running job from its saved work
    now: Option<bool>,
}

#[derive(JsonSchema)]
pub(super) struct SetInput {
    max_workers: Option<usize>,
    /// Tokens, such as 5M
    #[schemars(extend("type" = ["string", "integer"]))]
    budget: Option<Value>,
    /// Tokens, such as 5M
    #[schemars(extend("type" = ["string", "integer"]))]
    hard_budget: Option<Value>,
}
