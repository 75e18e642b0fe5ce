//! Issues, their links and their history. `maintainer` may write, `helper` may triage, and nobody else has rights.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{ForgeState, MockForge, Reply, as_text, create_error_reply};

const API_URL: &str = "https://api.github.com/repos/acme/widgets";

#[derive(Default)]
pub struct Issues {
    entries: Vec<Issue>,
    clock: i64,
    /// The first request for this page gets a rate limit error.
    pub rate_limited_page: Option<usize>,
    pub loses_comment_reply: bool,
}

#[derive(Clone, Default)]
pub struct Issue {
    pub title: String,
    pub body: String,
    pub author: &'static str,
    /// The reason, once it is closed.
    pub close_reason: Option<String>,
    pub is_pull_request: bool,
    pub milestone: Option<&'static str>,
    pub parent: Option<usize>,
    pub blocked_by: Vec<usize>,
    /// `(author, body)`.
    pub comments: Vec<(&'static str, String)>,
    /// `(actor, event type, timestamp)`.
    history: Vec<(&'static str, &'static str, String)>,
}

impl MockForge {
    /// Opens an issue, labelled by `labeller` if there is one, and returns its number.
    pub fn open_issue(&self, author: &'static str, title: &str, labeller: Option<&'static str>) -> usize {
        let number = {
            let issues = &mut self.lock_state().issues.entries;
            issues.push(Issue { title: title.into(), body: format!("Body of {title}"), author, ..Issue::default() });
            issues.len()
        };
        labeller.into_iter().for_each(|actor| self.add_issue_event(number, actor, "LabeledEvent"));
        number
    }

    /// `kind` is a timeline event's type, or `Edit`.
    pub fn add_issue_event(&self, number: usize, actor: &'static str, kind: &'static str) {
        let issues = &mut self.lock_state().issues;
        issues.clock += 1;
        let timestamp = jiff::Timestamp::from_second(1_800_000_000 + issues.clock).unwrap();
        issues.entries[number - 1].history.push((actor, kind, timestamp.to_string()));
    }

    pub fn with_issue<T>(&self, number: usize, change: impl FnOnce(&mut Issue) -> T) -> T {
        change(&mut self.lock_state().issues.entries[number - 1])
    }

    pub fn update_issues(&self, change: impl FnOnce(&mut Issues)) {
        change(&mut self.lock_state().issues);
    }
}

fn create_user(login: &str) -> Value {
    json!({"__typename": "User", "login": login})
}

impl Issue {
    fn is_labelled(&self) -> bool {
        self.history.iter().any(|(_, kind, _)| *kind == "LabeledEvent")
    }

    fn to_graphql(&self) -> Value {
        let (edits, events): (Vec<_>, Vec<_>) = self.history.iter().partition(|(_, kind, _)| *kind == "Edit");
        let events = events.iter().map(|(actor, kind, timestamp)| {
            let label = (*kind == "LabeledEvent").then(|| json!({"name": "gbfleet"}));
            json!({"__typename": kind, "createdAt": timestamp, "actor": create_user(actor), "label": label})
        });
        let comments = self.comments.iter().map(|(actor, body)| json!({"author": create_user(actor), "body": body}));
        let revisions = edits
            .iter()
            .rev()
            .take(100)
            .map(|(actor, _, timestamp)| json!({"editedAt": timestamp, "editor": create_user(actor)}));
        json!({
            "title": self.title, "body": self.body, "author": create_user(self.author),
            "editor": edits.last().map(|(actor, ..)| create_user(actor)), "lastEditedAt": edits.last().map(|(.., timestamp)| timestamp),
            "userContentEdits": {"pageInfo": {"hasNextPage": edits.len() > 100}, "nodes": Vec::from_iter(revisions)},
            "timelineItems": {"pageInfo": {"hasPreviousPage": false}, "nodes": Vec::from_iter(events)},
            "comments": {"nodes": Vec::from_iter(comments)},
        })
    }
}

impl Issues {
    fn render_issue(&self, number: usize) -> Value {
        let issue = &self.entries[number - 1];
        let mut rendered = json!({
            "number": number, "repository_url": API_URL, "title": issue.title, "body": issue.body,
            "state": if issue.close_reason.is_some() { "closed" } else { "open" }, "state_reason": issue.close_reason,
            "labels": Vec::from_iter(issue.is_labelled().then(|| json!({"name": "gbfleet"}))),
            "milestone": issue.milestone.map(|title| json!({"title": title, "description": format!("Aim of {title}")})),
            "parent_issue_url": issue.parent.map(|parent| format!("{API_URL}/issues/{parent}")),
            "issue_dependencies_summary": {"total_blocked_by": issue.blocked_by.len()},
            "sub_issues_summary": {"total": self.entries.iter().filter(|other| other.parent == Some(number)).count()},
        });
        if issue.is_pull_request {
            rendered["pull_request"] = json!({});
        }
        rendered
    }

    fn render_matching_issues(&self, predicate: impl Fn(usize, &Issue) -> bool) -> Vec<Value> {
        (1..)
            .zip(&self.entries)
            .filter(|(number, issue)| predicate(*number, issue))
            .map(|(number, _)| self.render_issue(number))
            .collect()
    }

    pub(super) fn execute_graphql(&self, query: &str) -> Reply {
        let numbers = query.split("issue(number: ").skip(1).map(|rest| rest.split(')').next().unwrap());
        let issues = numbers
            .map(|number| (format!("i{number}"), self.entries[number.parse::<usize>().unwrap() - 1].to_graphql()));
        (200, json!({"data": {"repository": issues.collect::<BTreeMap<_, _>>()}}))
    }

    pub(super) fn close_referenced_issues(&mut self, body: &str) {
        for rest in body.split("Closes acme/widgets#").skip(1) {
            let number: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
            self.entries[number - 1].close_reason = Some("completed".into());
        }
    }
}

impl ForgeState {
    /// `path` is relative to `/repos/acme/widgets`.
    pub(super) fn route_issues(&mut self, method: &str, path: &[&str], query: &str, body: &Value) -> Reply {
        let issues = &mut self.issues;
        let number = path
            .get(1)
            .and_then(|number| number.parse().ok())
            .filter(|number| (1..=issues.entries.len()).contains(number));
        match (method, path, number) {
            ("GET", ["labels", "gbfleet"], _) => (200, json!({"name": "gbfleet"})),
            ("GET", ["collaborators", login, "permission"], _) => {
                (200, json!({"permission": if *login == "maintainer" { "write" } else { "read" }}))
            }
            ("GET", ["issues"], _) => self.list_issues(query),
            ("GET", ["issues", _], Some(number)) => (200, issues.render_issue(number)),
            ("PATCH", ["issues", _], Some(number)) => {
                issues.entries[number - 1].close_reason = Some(as_text(&body["state_reason"]).into());
                (200, issues.render_issue(number))
            }
            ("GET", ["issues", _, "dependencies", "blocked_by"], Some(number)) => (
                200,
                issues.render_matching_issues(|other, _| issues.entries[number - 1].blocked_by.contains(&other)).into(),
            ),
            ("GET", ["issues", _, "sub_issues"], Some(_)) => {
                (200, issues.render_matching_issues(|_, issue| issue.parent == number).into())
            }
            ("POST", ["issues", _, "comments"], Some(number)) => {
                issues.entries[number - 1].comments.push(("maintainer", as_text(&body["body"]).into()));
                if std::mem::take(&mut issues.loses_comment_reply) {
                    create_error_reply(502)
                } else {
                    (201, body.clone())
                }
            }
            _ => create_error_reply(404),
        }
    }

    fn list_issues(&mut self, query: &str) -> Reply {
        let get_parameter =
            |name: &str| query.split('&').filter_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).next_back();
        let get_number = |name: &str| get_parameter(name).map(|number| number.parse::<usize>().unwrap());
        let (page, size) = (get_number("page").unwrap_or(1), get_number("per_page").unwrap_or(30).min(100));
        if self.issues.rate_limited_page.take_if(|limited| *limited == page).is_some() {
            let reset = jiff::Timestamp::now().as_second() + 2;
            self.extra_headers = vec![("x-ratelimit-remaining", "0".into()), ("x-ratelimit-reset", reset.to_string())];
            return (403, json!({"message": "API rate limit exceeded for user ID 1."}));
        }
        let has_label =
            |issue: &Issue| get_parameter("labels").is_none_or(|label| label == "gbfleet" && issue.is_labelled());
        let issues = self.issues.render_matching_issues(|_, issue| issue.close_reason.is_none() && has_label(issue));
        if issues.len() > page * size {
            let format_link = |page: usize| format!("<{}/repos/acme/widgets/issues?{query}&page={page}>", self.address);
            let links = format!("{}; rel=\"first\", {}; rel=\"next\"", format_link(1), format_link(page + 1));
            self.extra_headers = vec![("link", links)];
        }
        (200, issues.into_iter().skip((page - 1) * size).take(size).collect())
    }
}
