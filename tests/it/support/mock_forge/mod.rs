//! GitHub's API on loopback, over a real bare repo that the fixture has as `origin`.

mod issues;
mod merging;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::support::{Fixture, LoopbackServer};

const WEB_URL: &str = "https://github.com/acme/widgets";
const TOKEN: &str = "mock-forge-token";
const TIMESTAMP: &str = "2026-01-01T00:00:00Z";

type Reply = (u16, Value);

pub struct MockForge {
    state: Arc<Mutex<ForgeState>>,
    _server: LoopbackServer,
}

#[derive(Default)]
struct ForgeState {
    bare_repository: PathBuf,
    environment: BTreeMap<String, String>,
    pull_requests: Vec<Value>,
    requests: Vec<String>,
    failures: (usize, u16),
    loses_create_reply: bool,
    rules: merging::ForgeRules,
    issues: issues::Issues,
    address: String,
    /// Headers to add to the current response.
    extra_headers: Vec<(&'static str, String)>,
}

impl MockForge {
    /// The remote starts with the fixture's branches, and the one that is checked out is its default.
    pub fn attach(fixture: &mut Fixture) -> Self {
        let bare_repository = fixture.root.join("origin.git");
        fixture.run_shell(&format!(
            "git clone -q --bare . '{bare_repository}'
             git -C '{bare_repository}' remote remove origin
             git remote add origin {WEB_URL}.git
             git config 'url.{bare_repository}.insteadOf' {WEB_URL}.git
             git fetch -q origin
             git remote set-head origin --auto",
            bare_repository = bare_repository.display()
        ));
        let forge = Arc::new(Mutex::new(ForgeState {
            bare_repository,
            environment: fixture.environment.clone(),
            ..ForgeState::default()
        }));
        let server = LoopbackServer::start(Router::new().fallback(handle_request).with_state(forge.clone()));
        let address = format!("http://{}", server.address());
        forge.lock().unwrap().address.clone_from(&address);
        fixture.environment.insert("GITHUB_API_URL".into(), address);
        fixture.environment.insert("GH_TOKEN".into(), TOKEN.into());
        Self { state: forge, _server: server }
    }

    /// Every pull request as GitHub would show it, oldest first.
    pub fn list_pull_requests(&self) -> Vec<Value> {
        self.lock_state().pull_requests.clone()
    }

    /// Squash-merges the pull request of `branch` with only its title and number, so no trailer survives.
    /// Returns the commit.
    pub fn squash_pull_request(&self, branch: &str) -> String {
        let mut forge = self.lock_state();
        let pull = forge.find_open_pull_request(branch).clone();
        let index = forge.find_pull_request_index(&pull["number"].to_string()).unwrap();
        let commit = forge.merge_into_base(index, &format!("{} (#{})", as_text(&pull["title"]), pull["number"]), false);
        forge.run_git(&["update-ref", "-d", &format!("refs/heads/{branch}")]).unwrap();
        commit
    }

    /// Closes the pull request of `branch` without merging it or deleting the branch.
    pub fn close_pull_request(&self, branch: &str) {
        mark_closed(self.lock_state().find_open_pull_request(branch));
    }

    /// Lists all requests, failed ones included, as `METHOD PATH` without the query.
    pub fn list_requests(&self) -> Vec<String> {
        self.lock_state().requests.clone()
    }

    /// Fails the next `count` requests with `status`. A 429 has `retry-after: 1`, and a 403 is a permission error.
    pub fn fail_next_requests(&self, count: usize, status: u16) {
        self.lock_state().failures = (count, status);
    }

    /// The next pull request is opened, but the client gets a gateway's 502.
    pub fn lose_next_create_reply(&self) {
        self.lock_state().loses_create_reply = true;
    }

    fn lock_state(&self) -> MutexGuard<'_, ForgeState> {
        let mut forge = self.state.lock().unwrap();
        forge.sync_with_branches();
        forge
    }
}

async fn handle_request(
    State(forge): State<Arc<Mutex<ForgeState>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let mut forge = forge.lock().unwrap();
    forge.requests.push(format!("{method} {}", uri.path()));
    if uri.path() == "/storage" {
        forge.requests.extend(headers.contains_key("authorization").then(|| "a download with a token".into()));
        return forge.format_job_log().into_response();
    }
    let (status, reply) = if forge.failures.0 > 0 {
        forge.failures.0 -= 1;
        create_error_reply(forge.failures.1)
    } else if !headers.contains_key("user-agent") {
        create_error_reply(403)
    } else if headers.get("authorization").is_none_or(|header| *header != format!("Bearer {TOKEN}")) {
        create_error_reply(401)
    } else {
        forge.sync_with_branches();
        forge.route_request(&method, &uri, &serde_json::from_slice(&body).unwrap_or_default())
    };
    let code = StatusCode::from_u16(status).unwrap();
    let tag = format!("\"{}\"", gbfleet::util::text::compute_digest([reply.to_string()]));
    let extra = axum::response::AppendHeaders(std::mem::take(&mut forge.extra_headers));
    let response = match status {
        200 if headers.get("if-none-match").is_some_and(|etag| *etag == tag) => {
            forge.requests.push(format!("{} unchanged", uri.path()));
            StatusCode::NOT_MODIFIED.into_response()
        }
        200 => ([("etag", tag)], Json(reply)).into_response(),
        302 => (code, [("location", as_text(&reply))]).into_response(),
        429 => (code, [("retry-after", "1")], Json(reply)).into_response(),
        500.. => (code, "<html>Unicorn!</html>").into_response(),
        _ => (code, Json(reply)).into_response(),
    };
    (extra, response).into_response()
}

impl ForgeState {
    fn route_request(&mut self, method: &Method, uri: &Uri, body: &Value) -> Reply {
        match (method.as_str(), &uri.path().split('/').skip(1).collect::<Vec<_>>()[..]) {
            ("GET", ["repos", "acme", "widgets"]) => (200, json!({"name": "widgets", "full_name": "acme/widgets"})),
            ("GET", ["repos", "acme", "widgets", "pulls"]) => self.list_pull_requests(uri),
            ("POST", ["repos", "acme", "widgets", "pulls"]) => self.create_pull_request(body),
            ("GET" | "PATCH", ["repos", "acme", "widgets", "pulls", number]) => {
                let Some(index) = self.find_pull_request_index(number) else { return create_error_reply(404) };
                check_field_lengths(body).unwrap_or_else(|| {
                    for field in ["title", "body"].into_iter().filter(|field| body.get(field).is_some()) {
                        self.pull_requests[index][field] = body[field].clone();
                    }
                    let mut pull = self.pull_requests[index].clone();
                    pull["mergeable_state"] = self.get_mergeable_state(&pull).into();
                    (200, pull)
                })
            }
            ("PUT", ["repos", "acme", "widgets", "pulls", number, "merge"]) => self
                .find_pull_request_index(number)
                .map_or(create_error_reply(404), |index| self.handle_merge_request(index, body)),
            ("GET", ["repos", "acme", "widgets", "commits", commit, "check-runs"]) => self.list_check_runs(commit),
            ("GET", ["repos", "acme", "widgets", "commits", _, "status"]) => self.list_statuses(),
            ("GET", ["repos", "acme", "widgets", "actions", "runs"]) => self.list_workflow_runs(uri),
            ("GET", ["repos", "acme", "widgets", "actions", "jobs", "77", "logs"]) => (302, json!("/storage?sig=1")),
            ("POST", ["graphql"]) if as_text(&body["query"]).contains("markPullRequestReadyForReview") => {
                self.mark_ready(&body["variables"]["id"])
            }
            ("POST", ["graphql"]) => self.issues.execute_graphql(as_text(&body["query"])),
            (method, ["repos", "acme", "widgets", rest @ ..]) => {
                self.route_issues(method, rest, uri.query().unwrap_or_default(), body)
            }
            _ => create_error_reply(404),
        }
    }

    fn list_pull_requests(&self, uri: &Uri) -> Reply {
        let url = reqwest::Url::parse(&format!("{WEB_URL}?{}", uri.query().unwrap_or_default())).unwrap();
        let query: BTreeMap<_, _> = url.query_pairs().collect();
        let state = query.get("state").map_or("open", |state| state);
        // GitHub ignores a `head` that names no owner.
        let head = query.get("head").filter(|head| head.contains(':'));
        let page_size = query.get("per_page").map_or(30, |page_size| page_size.parse::<usize>().unwrap().min(100));
        let matches_query = |pull: &&Value| {
            (state == "all" || pull["state"] == state) && head.is_none_or(|head| pull["head"]["label"] == **head)
        };
        let mut pulls: Vec<Value> =
            self.pull_requests.iter().rev().filter(matches_query).take(page_size).cloned().collect();
        // A list leaves this field out.
        pulls.iter_mut().for_each(|pull| drop(pull.as_object_mut().unwrap().remove("merged")));
        (200, pulls.into())
    }

    fn create_pull_request(&mut self, request: &Value) -> Reply {
        let (head, base) = (as_text(&request["head"]).trim_start_matches("acme:"), as_text(&request["base"]));
        let Some(head_sha) = self.find_branch_head(head) else {
            return create_validation_error(json!({"field": "head", "code": "invalid"}));
        };
        let Some(base_sha) = self.find_branch_head(base) else {
            return create_validation_error(json!({"field": "base", "code": "invalid"}));
        };
        let create_custom_error =
            |message: String| create_validation_error(json!({"code": "custom", "message": message}));
        if as_text(&request["title"]).is_empty() {
            return create_validation_error(json!({"field": "title", "code": "missing_field"}));
        }
        if self.pull_requests.iter().any(|pull| is_open(pull, head) && pull["base"]["ref"] == base) {
            return create_custom_error(format!("A pull request already exists for acme:{head}."));
        }
        if self.run_git(&["merge-base", "--is-ancestor", &head_sha, &base_sha]).is_some() {
            return create_custom_error(format!("No commits between {base} and {head}"));
        }
        if let Some(error_reply) = check_field_lengths(request) {
            return error_reply;
        }
        let number = self.pull_requests.len() + 1;
        let pull = json!({
            "number": number, "node_id": format!("PR_{number}"), "html_url": format!("{WEB_URL}/pull/{number}"), "state": "open",
            "title": request["title"], "body": request["body"], "draft": request["draft"] == true,
            "head": {"label": format!("acme:{head}"), "ref": head, "sha": head_sha},
            "base": {"label": format!("acme:{base}"), "ref": base, "sha": base_sha},
            "created_at": TIMESTAMP, "closed_at": null, "merged_at": null, "merged": false,
            // Until the merge, GitHub shows a trial commit that is on no branch.
            "merge_commit_sha": "f".repeat(40),
        });
        self.pull_requests.push(pull.clone());
        if std::mem::take(&mut self.loses_create_reply) { create_error_reply(502) } else { (201, pull) }
    }

    /// An open pull request moves with its branches, and closes when one of them is deleted.
    fn sync_with_branches(&mut self) {
        if !self.pull_requests.iter().any(|pull| pull["state"] == "open") {
            return;
        }
        let heads = self.run_git(&["for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads"]);
        // The command fails after the fixture's directory is deleted.
        let Some(heads) = heads else { return };
        let heads: BTreeMap<_, _> = heads.lines().filter_map(|line| line.split_once(' ')).collect();
        for pull in self.pull_requests.iter_mut().filter(|pull| pull["state"] == "open") {
            for side in ["head", "base"] {
                match heads.get(as_text(&pull[side]["ref"])) {
                    Some(&sha) => pull[side]["sha"] = sha.into(),
                    None => mark_closed(pull),
                }
            }
        }
    }

    fn find_open_pull_request(&mut self, branch: &str) -> &mut Value {
        let pull = self.pull_requests.iter_mut().find(|pull| is_open(pull, branch));
        pull.unwrap_or_else(|| panic!("{branch} has no open pull request"))
    }

    fn find_pull_request_index(&self, number: &str) -> Option<usize> {
        self.pull_requests.iter().position(|pull| pull["number"].as_u64() == number.parse().ok())
    }

    fn find_branch_head(&self, branch: &str) -> Option<String> {
        self.run_git(&["rev-parse", "--verify", &format!("refs/heads/{branch}")])
    }

    fn run_git(&self, arguments: &[&str]) -> Option<String> {
        let mut command = Command::new("git");
        let output = command
            .env_clear()
            .envs(&self.environment)
            .arg("-C")
            .arg(&self.bare_repository)
            .args(arguments)
            .output()
            .ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn is_open(pull: &Value, branch: &str) -> bool {
    pull["state"] == "open" && pull["head"]["ref"] == branch
}

fn mark_closed(pull: &mut Value) {
    pull["state"] = "closed".into();
    pull["closed_at"] = TIMESTAMP.into();
}

fn create_error_reply(status: u16) -> Reply {
    let message = match status {
        401 => "Bad credentials",
        403 => "Resource not accessible by personal access token",
        429 => "You have exceeded a secondary rate limit",
        _ => StatusCode::from_u16(status).unwrap().canonical_reason().unwrap_or_default(),
    };
    (status, json!({"message": message, "status": status.to_string()}))
}

fn create_validation_error(mut error: Value) -> Reply {
    error["resource"] = "PullRequest".into();
    (422, json!({"message": "Validation Failed", "errors": [error], "status": "422"}))
}

fn check_field_lengths(request: &Value) -> Option<Reply> {
    let mut limits = [("title", 256), ("body", 65_536)].into_iter();
    let (field, limit) = limits.find(|(field, limit)| as_text(&request[field]).chars().count() > *limit)?;
    let message = format!("{field} is too long (maximum is {limit} characters)");
    Some(create_validation_error(json!({"field": field, "code": "custom", "message": message})))
}
