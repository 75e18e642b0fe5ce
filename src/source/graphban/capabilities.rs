//! A connection to a server: the project, the tools that it offers, and the calls that several modules share.
//!
//! A server ignores an unknown argument, so a successful call does not prove support. Only `tools/list` does.

use reqwest::Url;
use serde_json::{Value, json};

use super::{
    client::GraphbanClient,
    json::{as_nonempty, as_text, iter_array},
};
use crate::{
    model::{Error, ErrorKind, Result},
    util::text::{format_truncated_list, pluralize},
};

const PROBE_PRD_ID: &str = "__gbfleet_probe_no_such_prd__";

pub struct GraphbanServer {
    client: GraphbanClient,
    url: Url,
    project: String,
    base_branch: Option<String>,
    project_warning: Option<String>,
    tools: Vec<Value>,
    /// Tools that the key may call, but that `tools/list` omits because the key lacks their tier.
    unlisted_tools: Vec<String>,
}

impl GraphbanServer {
    /// Makes only read requests. If `project` is `None`, the key's default project is used.
    pub async fn connect_server(url: &Url, api_key: &str, project: Option<&str>) -> Result<Self> {
        let client = GraphbanClient::new(url, api_key.into(), project)?;
        let responses = tokio::try_join!(client.query_tool("get_context", json!({})), client.list_tools());
        let (context, manifest) = responses.map_err(|error| match error.kind {
            ErrorKind::Config => error,
            _ => Error::config(error.message, "Check --server, and that the server is up"),
        })?;
        let readable: Vec<&str> =
            iter_array(&context["readable_projects"]).filter_map(|row| row.as_str().or(row["id"].as_str())).collect();
        let selected = project.or(context["project_id"].as_str());
        let selected = selected.filter(|id| readable.is_empty() || readable.contains(id)).ok_or_else(|| {
            let message = project.map(|project| format!("the key cannot read the project {project:?}"));
            let hint = format!("Pass --project with one of: {}", readable.join(", "));
            Error::config(message.unwrap_or("the key has no default project".into()), hint)
        })?;
        let base = &context["gitops"]["base_branch"];
        let unlisted_tools = iter_array(&context["missing_tiers"]).flat_map(|tier| iter_array(&tier["tools"]));
        Ok(Self {
            client: client.with_project(selected),
            url: url.clone(),
            project: selected.to_owned(),
            base_branch: as_nonempty(&base["value"]).filter(|_| base["source"] != "unmeasured").map(Into::into),
            project_warning: (project.is_none() && readable.len() > 1).then(|| {
                format!("the API key can read several projects ({}), and none is selected", readable.join(", "))
            }),
            tools: iter_array(&manifest["tools"]).cloned().collect(),
            unlisted_tools: unlisted_tools.map(|name| as_text(name).to_owned()).collect(),
        })
    }

    pub(super) fn client(&self) -> &GraphbanClient {
        &self.client
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn project(&self) -> &str {
        &self.project
    }

    /// The base branch that is configured for the project.
    pub fn base_branch(&self) -> Option<&str> {
        self.base_branch.as_deref()
    }

    /// Set if the key can read several projects and none was specified.
    pub fn project_warning(&self) -> Option<&str> {
        self.project_warning.as_deref()
    }

    pub(super) fn find_tool_schema(&self, tool: &str) -> Option<&Value> {
        self.tools.iter().find(|schema| as_text(&schema["name"]) == tool)
    }

    pub(super) fn has_tool(&self, tool: &str) -> bool {
        self.find_tool_schema(tool).is_some()
    }

    pub(super) fn has_tool_argument(&self, tool: &str, argument: &str) -> bool {
        self.find_tool_schema(tool).is_some_and(|schema| schema["inputSchema"]["properties"].get(argument).is_some())
    }

    /// Whether `delegate` can mint a seat that is bound to an item.
    pub(super) fn has_bound_seats(&self) -> bool {
        self.has_tool("delegate") || self.unlisted_tools.iter().any(|name| name == "delegate")
    }

    /// The newer generation appends evidence, accepts receipts, and has no reviewer role.
    pub fn is_new_generation(&self) -> bool {
        self.has_bound_seats()
            || self.has_tool_argument("collision_clusters", "prd_id")
            || self.has_tool_argument("mint_enrolment", "review_only")
            || self.has_tool_argument("mint_enrolment", "scope")
    }

    /// Whether `sign_off` records the reviewed commit.
    pub fn supports_attestations(&self) -> bool {
        self.is_new_generation()
            && ["commit", "reviewed_commit"].iter().any(|name| self.has_tool_argument("sign_off", name))
    }

    pub fn describe_server(&self) -> String {
        let generation = match (self.is_new_generation(), self.has_bound_seats()) {
            (false, _) => "an older server, with no bound seats",
            (true, true) => "a server with bound seats",
            (true, false) => "a newer server, but this key is not offered `delegate`, so seats are unbound",
        };
        format!("the project {} on {}: {generation}", self.project, self.url)
    }

    /// Fails unless the server filters by PRD and scopes the seats that it mints.
    pub async fn check_prd_support(&self, prd: &str) -> Result<()> {
        let create_error = |cause: String| {
            let hint = "Upgrade the server, or run without --prd to drain the whole project";
            Error::config(format!("--prd {prd} is not supported: {cause}"), hint)
        };
        let response = self.client.query_tool("collision_clusters", json!({"prd_id": PROBE_PRD_ID})).await;
        let response = response.map_err(|error| create_error(format!("the probe failed: {}", error.message)))?;
        let Some((clusters, total)) = response["clusters"].as_array().zip(response["total"].as_u64()) else {
            return Err(create_error("the probe's response lacks `clusters` or `total`".into()));
        };
        if total > 0 || !clusters.is_empty() {
            let ids: Vec<&str> =
                clusters.iter().flat_map(|cluster| iter_array(&cluster["items"])).map(as_text).collect();
            let (count, ids) = (pluralize(ids.len(), "item"), format_truncated_list(&ids));
            return Err(create_error(format!(
                "this server ignores the filter, so the wave would have drained the whole project: {count} ({ids})"
            )));
        }
        let required = [("collision_clusters", "prd_id"), ("delegate", "scope"), ("mint_enrolment", "scope")];
        match required.iter().find(|(tool, argument)| !self.has_tool_argument(tool, argument)) {
            Some((tool, argument)) => Err(create_error(format!(
                "the server offers no {tool} that takes `{argument}`, so its seats could claim the whole project"
            ))),
            None => Ok(()),
        }
    }

    /// Fails unless the server can mint a review-only seat.
    pub fn check_review_only_support(&self) -> Result<()> {
        let is_supported = self.has_tool("mint_enrolment")
            && (!self.is_new_generation() || self.has_tool_argument("mint_enrolment", "review_only"));
        let message = "--max-workers 0 is not supported: this server cannot mint a review-only seat";
        is_supported.ok_or_else(|| Error::config(message, "Upgrade the server"))
    }

    /// Posts `harnesses`, the configuration that each installed CLI would load. Returns whether the server has that route.
    pub async fn post_surface(&self, host: &str, harnesses: Value) -> Result<bool> {
        let body = json!({"project_id": self.project, "host": host, "harnesses": harnesses});
        self.client.post_json("api/harness/surface", body).await
    }

    /// A receipt is informational, so a failure is ignored. Only the newer server accepts receipts.
    pub(super) async fn post_receipt(&self, route: &str, body: Value) {
        if self.is_new_generation() {
            self.client.post_best_effort(&format!("api/fleet/{route}"), body).await;
        }
    }

    pub(super) async fn fetch_item(&self, item_id: &str) -> Result<Value> {
        self.client.query_tool("get_item_details", json!({"id": item_id})).await
    }

    /// The registered agents, and the project's routing preferences.
    pub(super) async fn fetch_fleet_status(&self) -> Result<Value> {
        self.client.query_tool("fleet_status", json!({})).await
    }

    /// Ignores a rejection, which means that `agent_id` does not hold the item.
    pub(super) async fn release_item(&self, item_id: &str, agent_id: &str) -> Result<()> {
        self.client.call_tool("release_item", json!({"id": item_id, "agent_id": agent_id})).await.map(drop)
    }
}
