//! GitHub's implementation of [`ForgeIssueApi`]. Lists and links use REST; only GraphQL has the edit history.

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use reqwest::{Method, StatusCode, Url};
use secrecy::SecretString;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    error::{ApiOperation, ForgeError},
    repository::GitHub,
    retry::RetryBudget,
};
use crate::{
    forge::issue_tracker::{
        ForgeIssueApi, Issue, IssueComment, IssueEvent, IssueProvenance, IssueRef, IssueState, Milestone,
    },
    model::{Error, Result},
};

/// GitHub aborts a GraphQL query after 10 s.
const ISSUES_PER_QUERY: usize = 25;
const ACTOR_FRAGMENT: &str = "fragment Who on Actor { __typename login }";
const HISTORY_FRAGMENT: &str = "fragment History on Issue {
    title body author { ...Who } editor { ...Who } lastEditedAt
    userContentEdits(first: 100) { pageInfo { hasNextPage } nodes { editedAt editor { ...Who } } }
    timelineItems(last: 100, itemTypes: [LABELED_EVENT, RENAMED_TITLE_EVENT, REOPENED_EVENT]) {
        pageInfo { hasPreviousPage }
        nodes {
            __typename
            ... on LabeledEvent { createdAt actor { ...Who } label { name } }
            ... on RenamedTitleEvent { createdAt actor { ...Who } }
            ... on ReopenedEvent { createdAt }
        }
    }
}";
const COMMENTS_FRAGMENT: &str = "fragment Comments on Issue { comments(last: 100) { nodes { body lastEditedAt author { ...Who } editor { ...Who } } } }";

#[derive(Deserialize)]
struct IssueResponse {
    number: u64,
    repository_url: String,
    state: String,
    state_reason: Option<String>,
    labels: Vec<LabelResponse>,
    milestone: Option<Milestone>,
    parent_issue_url: Option<String>,
    /// Set for a pull request, which the issues endpoint also lists.
    pull_request: Option<Value>,
    /// Older servers omit this field and the next.
    #[serde(default)]
    issue_dependencies_summary: Value,
    #[serde(default)]
    sub_issues_summary: Value,
}

#[derive(Deserialize)]
struct LabelResponse {
    name: String,
}

#[derive(Deserialize)]
struct ActorNode {
    #[serde(rename = "__typename")]
    kind: String,
    login: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GraphqlConnection<T> {
    nodes: Vec<T>,
    #[serde(default)]
    page_info: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AuthoredTextNode {
    body: String,
    author: Option<ActorNode>,
    editor: Option<ActorNode>,
    last_edited_at: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct IssueHistoryNode {
    title: String,
    #[serde(flatten)]
    text: AuthoredTextNode,
    user_content_edits: GraphqlConnection<ContentEditNode>,
    timeline_items: GraphqlConnection<TimelineEventNode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContentEditNode {
    edited_at: Timestamp,
    editor: Option<ActorNode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TimelineEventNode {
    #[serde(rename = "__typename")]
    kind: String,
    created_at: Timestamp,
    actor: Option<ActorNode>,
    label: Option<LabelResponse>,
}

#[derive(Deserialize)]
struct IssueCommentsNode {
    comments: GraphqlConnection<AuthoredTextNode>,
}

/// Returns `None` for a bot, which can have the same login as a user.
fn to_user_login(actor: Option<ActorNode>) -> Option<String> {
    actor.filter(|actor| actor.kind == "User").map(|actor| actor.login)
}

fn parse_repo_name(url: &str) -> String {
    url.rsplit_once("/repos/").map_or(url, |(_, repo)| repo).to_lowercase()
}

impl From<IssueResponse> for Issue {
    fn from(issue: IssueResponse) -> Self {
        let parse_parent = |url: &str| {
            let (repo, number) = url.rsplit_once("/issues/")?;
            Some(IssueRef { repo: parse_repo_name(repo), number: number.parse().ok()? })
        };
        Self {
            reference: IssueRef { repo: parse_repo_name(&issue.repository_url), number: issue.number },
            state: match (&*issue.state, issue.state_reason.as_deref()) {
                ("closed", None | Some("completed")) => IssueState::Completed,
                ("closed", _) => IssueState::ClosedNotCompleted,
                _ => IssueState::Open,
            },
            labels: issue.labels.into_iter().map(|label| label.name).collect(),
            milestone: issue.milestone,
            parent: issue.parent_issue_url.as_deref().and_then(parse_parent),
            has_blockers: issue.issue_dependencies_summary["total_blocked_by"].as_u64() > Some(0),
            has_sub_issues: issue.sub_issues_summary["total"].as_u64() > Some(0),
        }
    }
}

impl From<IssueHistoryNode> for IssueProvenance {
    fn from(history: IssueHistoryNode) -> Self {
        let IssueHistoryNode { title, text, user_content_edits: edits, timeline_items: timeline } = history;
        let oldest_event_at = timeline.nodes.iter().map(|event| event.created_at).min();
        let truncation_times = [
            text.last_edited_at.filter(|_| edits.page_info["hasNextPage"] != false),
            oldest_event_at.filter(|_| timeline.page_info["hasPreviousPage"] != false),
        ];
        let edits =
            edits.nodes.into_iter().map(|edit| IssueEvent { actor: to_user_login(edit.editor), at: edit.edited_at });
        let mut provenance = Self {
            edits: edits
                .chain(text.last_edited_at.map(|at| IssueEvent { actor: to_user_login(text.editor), at }))
                .collect(),
            history_truncated_at: truncation_times.into_iter().flatten().max(),
            author: to_user_login(text.author),
            body: text.body,
            label_events: Vec::new(),
            reopened_at: None,
            title,
        };
        for TimelineEventNode { kind, created_at: at, actor, label } in timeline.nodes {
            let event = IssueEvent { actor: to_user_login(actor), at };
            match (&*kind, label) {
                ("LabeledEvent", Some(label)) => provenance.label_events.push((label.name, event)),
                ("ReopenedEvent", _) => provenance.reopened_at = Some(at),
                _ => provenance.edits.push(event),
            }
        }
        provenance
    }
}

impl GitHub {
    fn build_issue_url(&self, issue: &IssueRef, suffix: &str) -> Url {
        self.client().build_url(&format!("repos/{}/issues/{}{suffix}", issue.repo, issue.number))
    }

    async fn list_issues(&self, url: Url) -> Result<Vec<Issue>> {
        let issues: Vec<IssueResponse> = self.list_pages(ApiOperation::ReadIssues, url, None).await?;
        Ok(issues.into_iter().filter(|issue| issue.pull_request.is_none()).map(Into::into).collect())
    }

    /// Returns `None` for 404 and 410.
    async fn get_optional_json<T: DeserializeOwned>(&self, operation: ApiOperation<'_>, url: Url) -> Result<Option<T>> {
        match self.client().send_with_retry((Method::GET, url, None), &RetryBudget::new()).await {
            Ok(page) => self.decode_body(operation, page.body).map(Some),
            Err(ForgeError::Rejected(StatusCode::NOT_FOUND | StatusCode::GONE, _)) => Ok(None),
            Err(error) => Err(self.convert_error(operation, error)),
        }
    }

    /// Returns the fields of the GraphQL `fragment`, which is called `name`, for each of `numbers` in order.
    async fn query_issues<T: DeserializeOwned>(&self, numbers: &[u64], name: &str, fragment: &str) -> Result<Vec<T>> {
        let (owner, repo) = self.resolve_repo_path(&RetryBudget::new()).await?.split_once('/').unwrap_or_default();
        let mut issues = Vec::new();
        for batch in numbers.chunks(ISSUES_PER_QUERY) {
            let fields: String = batch.iter().map(|n| format!("i{n}: issue(number: {n}) {{ ...{name} }} ")).collect();
            let query = format!(
                "query($owner: String!, $repo: String!) {{ repository(owner: $owner, name: $repo) {{ {fields}}} }} \
                 {fragment} {ACTOR_FRAGMENT}"
            );
            let mut data: BTreeMap<String, BTreeMap<String, T>> =
                self.send_graphql(ApiOperation::ReadIssues, &query, json!({"owner": owner, "repo": repo})).await?;
            for number in batch {
                let issue = data.get_mut("repository").and_then(|fields| fields.remove(&format!("i{number}")));
                issues.push(issue.ok_or_else(|| Error::internal(format!("GitHub's response omits issue {number}")))?);
            }
        }
        Ok(issues)
    }
}

#[async_trait]
impl ForgeIssueApi for GitHub {
    fn get_token(&self) -> &SecretString {
        &self.client().credentials().token
    }

    async fn get_repo_name(&self) -> Result<String> {
        Ok(self.resolve_repo_path(&RetryBudget::new()).await?.to_lowercase())
    }

    async fn has_label(&self, label: &str) -> Result<bool> {
        let url = self.build_repo_url(&["labels", label]).await?;
        Ok(self.get_optional_json::<LabelResponse>(ApiOperation::GetLabel, url).await?.is_some())
    }

    async fn list_labelled_issues(&self, label: &str) -> Result<Vec<Issue>> {
        let mut url = self.build_repo_url(&["issues"]).await?;
        // Oldest first, so that an issue opened during pagination does not shift the pages.
        let query = [("labels", label), ("state", "open"), ("sort", "created"), ("direction", "asc")];
        url.query_pairs_mut().extend_pairs(query);
        let by_number = self.list_issues(url).await?.into_iter().map(|issue| (issue.reference.number, issue));
        Ok(by_number.collect::<BTreeMap<_, _>>().into_values().collect())
    }

    async fn get_issue(&self, issue: &IssueRef) -> Result<Option<Issue>> {
        let url = self.build_issue_url(issue, "");
        Ok(self.get_optional_json::<IssueResponse>(ApiOperation::ReadIssues, url).await?.map(Into::into))
    }

    async fn list_blockers(&self, issue: &IssueRef) -> Result<Vec<Issue>> {
        self.list_issues(self.build_issue_url(issue, "/dependencies/blocked_by")).await
    }

    async fn list_sub_issues(&self, issue: &IssueRef) -> Result<Vec<Issue>> {
        self.list_issues(self.build_issue_url(issue, "/sub_issues")).await
    }

    async fn load_provenances(&self, numbers: &[u64]) -> Result<Vec<IssueProvenance>> {
        let histories = self.query_issues::<IssueHistoryNode>(numbers, "History", HISTORY_FRAGMENT).await?;
        Ok(histories.into_iter().map(Into::into).collect())
    }

    async fn has_write_access(&self, login: &str) -> Result<bool> {
        let url = self.build_repo_url(&["collaborators", login, "permission"]).await?;
        let response: Option<Value> = self.get_optional_json(ApiOperation::GetPermission, url).await?;
        // The API reports the maintain role as `write`, and triage as `read`.
        Ok(response.is_some_and(|response| response["permission"] == "admin" || response["permission"] == "write"))
    }

    async fn list_comments(&self, number: u64) -> Result<Vec<IssueComment>> {
        let to_comment = |text: AuthoredTextNode| {
            let editor = text.last_edited_at.map(|_| to_user_login(text.editor));
            IssueComment { authors: [to_user_login(text.author)].into_iter().chain(editor).collect(), body: text.body }
        };
        let issues = self.query_issues::<IssueCommentsNode>(&[number], "Comments", COMMENTS_FRAGMENT).await?;
        Ok(issues.into_iter().flat_map(|issue| issue.comments.nodes).map(to_comment).collect())
    }

    async fn post_comment_once(&self, number: u64, marker: &str, text: &str) -> Result<()> {
        let url = self.build_repo_url(&["issues", &number.to_string(), "comments"]).await?;
        let (body, budget) = (json!({"body": text}), &RetryBudget::new());
        // Each attempt lists first, because a POST that seemed to fail may have succeeded.
        let attempt = || async {
            if !self.list_comments(number).await?.iter().any(|comment| comment.body.contains(marker)) {
                self.client().send_once((Method::POST, url.clone(), Some(&body)), budget).await?;
            }
            Ok(())
        };
        let result = budget.run_with_retry(attempt).await;
        result.map_err(|error| self.convert_error(ApiOperation::CommentOnIssue(number), error))
    }

    async fn close_issue(&self, number: u64) -> Result<()> {
        let url = self.build_repo_url(&["issues", &number.to_string()]).await?;
        let operation = ApiOperation::CloseIssue(number);
        let issue: Option<IssueResponse> = self.get_optional_json(operation, url.clone()).await?;
        if issue.is_none_or(|issue| issue.state != "open") {
            return Ok(());
        }
        let body = json!({"state": "closed", "state_reason": "completed"});
        self.request_json::<Value>(operation, (Method::PATCH, url, Some(&body)), &RetryBudget::new()).await.map(drop)
    }
}
