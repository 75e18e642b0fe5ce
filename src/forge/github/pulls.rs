//! GitHub's implementation of [`Forge`]: finding, creating and updating pull requests.

use std::collections::BTreeMap;

use async_trait::async_trait;
use reqwest::{Method, StatusCode, Url};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    checks,
    client::PAGE_SIZE,
    error::{ApiOperation, ForgeError},
    merge,
    repository::GitHub,
    retry::RetryBudget,
};
use crate::{
    forge::{
        pull_request_body::{LengthLimits, PullRequestBody},
        pull_requests::{Forge, MergeReply, MergeRequest, PullRequestDraft},
    },
    model::{ForgeCheck, Mergeability, PullRequest, PullRequestState, Result, Sha},
    util::text::truncate_to_line,
};

const LENGTH_LIMITS: LengthLimits = LengthLimits { title: 256, body: 65_536 };

#[derive(Deserialize)]
struct PullResponse {
    number: u64,
    #[serde(default)]
    node_id: String,
    html_url: String,
    #[serde(default)]
    draft: bool,
    /// Absent from list responses.
    mergeable_state: Option<String>,
    state: String,
    body: Option<String>,
    head: BranchHeadResponse,
    base: BranchHeadResponse,
    merged_at: Option<String>,
    /// A test merge until `merged_at` is set.
    merge_commit_sha: Option<Sha>,
}

#[derive(Deserialize)]
struct BranchHeadResponse {
    #[serde(rename = "ref")]
    branch: String,
    sha: Sha,
}

impl From<PullResponse> for PullRequest {
    fn from(pull: PullResponse) -> Self {
        // The commit id becomes an argument of git.
        let is_commit_id = |sha: &Sha| matches!(sha.len(), 40 | 64) && sha.chars().all(|c| c.is_ascii_hexdigit());
        let state = match pull.merged_at {
            Some(_) => PullRequestState::Merged(pull.merge_commit_sha.filter(is_commit_id)),
            None if pull.state == "open" => PullRequestState::Open,
            None => PullRequestState::Closed,
        };
        let mergeability = match pull.mergeable_state.as_deref() {
            Some("clean" | "has_hooks") => Mergeability::Clean,
            Some("dirty" | "behind") => Mergeability::Outdated,
            Some("blocked") => Mergeability::Protected,
            _ => Mergeability::Unknown,
        };
        let (url, base) = (truncate_to_line(&pull.html_url, 500), pull.base.branch);
        Self { number: pull.number, url, head: pull.head.sha, base, is_draft: pull.draft, state, mergeability }
    }
}

impl GitHub {
    async fn fetch_pull(&self, number: u64) -> Result<PullResponse> {
        let url = self.build_repo_url(&["pulls", &number.to_string()]).await?;
        self.request_json(ApiOperation::GetPull(number), (Method::GET, url, None), &RetryBudget::new()).await
    }

    /// Returns the first page of the pull requests of `branch`, newest first, and whether that page is full.
    async fn list_pulls(&self, branch: &str, state: &str, budget: &RetryBudget) -> Result<(Vec<PullResponse>, bool)> {
        let head = format!("{}:{branch}", self.resolve_repo_path(budget).await?.split('/').next().unwrap_or_default());
        let mut url = self.build_repo_url(&["pulls"]).await?;
        url.query_pairs_mut().extend_pairs([("head", &*head), ("state", state), ("per_page", &PAGE_SIZE.to_string())]);
        let mut pulls: Vec<PullResponse> =
            self.request_json(ApiOperation::ListPulls, (Method::GET, url, None), budget).await?;
        let is_full = pulls.len() >= PAGE_SIZE;
        // GitHub ignores a `head` filter that it cannot parse.
        pulls.retain(|pull| pull.head.branch == branch);
        pulls.sort_by_key(|pull| std::cmp::Reverse(pull.number));
        Ok((pulls, is_full))
    }

    async fn update_pull(
        &self,
        pull: PullResponse,
        body: &PullRequestBody,
        budget: &RetryBudget,
    ) -> Result<PullResponse> {
        let edit = body.compute_edit(pull.body.as_deref().unwrap_or_default());
        let fields = [("title", edit.title), ("body", edit.body)];
        let fields: BTreeMap<_, _> = fields.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
        if fields.is_empty() {
            return Ok(pull);
        }
        let url = self.build_repo_url(&["pulls", &pull.number.to_string()]).await?;
        self.request_json(ApiOperation::UpdatePull(pull.number), (Method::PATCH, url, Some(&json!(fields))), budget)
            .await
    }

    /// One attempt. It lists first: an earlier create that seemed to fail, or another client's, may have succeeded.
    async fn try_upsert_pull(
        &self,
        draft: &PullRequestDraft,
        is_draft: bool,
        budget: &RetryBudget,
    ) -> Result<PullResponse, ForgeError> {
        let body = PullRequestBody::new(draft, LENGTH_LIMITS);
        // A pull request that a person retargeted to another base still belongs to this branch.
        let (open_pulls, _) = self.list_pulls(&draft.head, "open", budget).await?;
        if let Some(pull) = open_pulls.into_iter().min_by_key(|pull| pull.base.branch != draft.base) {
            return Ok(self.update_pull(pull, &body, budget).await?);
        }
        let fields = json!({
            "head": draft.head, "base": draft.base, "title": body.title(), "body": body.format_body(), "draft": is_draft,
        });
        let url = self.build_repo_url(&["pulls"]).await?;
        match self.client().send_once((Method::POST, url, Some(&fields)), budget).await {
            Err(error) if error.is_validation_error("already exists") => Err(ForgeError::Transient(error.to_string())),
            response => Ok(self.decode_body(ApiOperation::CreatePull { branch: &draft.head }, response?.body)?),
        }
    }
}

#[async_trait]
impl Forge for GitHub {
    fn get_display_name(&self) -> String {
        self.format_name()
    }

    fn get_token(&self) -> &SecretString {
        &self.client().credentials().token
    }

    async fn find_pull_request(&self, branch: &str) -> Result<Option<PullRequest>> {
        let budget = &RetryBudget::new();
        let (mut pulls, is_page_full) = self.list_pulls(branch, "all", budget).await?;
        if is_page_full {
            // Of those on later pages, only an open one can change the result.
            pulls.extend(self.list_pulls(branch, "open", budget).await?.0);
        }
        Ok(pulls.into_iter().max_by_key(|pull| (pull.state == "open", pull.number)).map(Into::into))
    }

    async fn find_pull_request_by_url(&self, url: &str) -> Result<Option<PullRequest>> {
        let Some((path, number)) = parse_pull_url(url, &self.client().credentials().host) else { return Ok(None) };
        let (budget, operation) = (&RetryBudget::new(), ApiOperation::GetPull(number));
        let current_path = self.resolve_repo_path(budget).await?;
        if !path.eq_ignore_ascii_case(current_path) && !path.eq_ignore_ascii_case(self.remote_path()) {
            return Ok(None);
        }
        let url = self.build_repo_url(&["pulls", &number.to_string()]).await?;
        match self.client().send_with_retry((Method::GET, url, None), budget).await {
            Ok(page) => Ok(Some(self.decode_body::<PullResponse>(operation, page.body)?.into())),
            // The token can read the repository, so a 404 means that the number does not exist.
            Err(ForgeError::Rejected(StatusCode::NOT_FOUND, _)) => Ok(None),
            Err(error) => Err(self.convert_error(operation, error)),
        }
    }

    async fn upsert_pull_request(&self, draft: &PullRequestDraft) -> Result<PullRequest> {
        let budget = &RetryBudget::new();
        let mut result = budget.run_with_retry(|| self.try_upsert_pull(draft, true, budget)).await;
        // Some plans do not allow drafts in private repositories.
        if result.as_ref().is_err_and(|error| error.is_validation_error("draft pull requests are not supported")) {
            result = budget.run_with_retry(|| self.try_upsert_pull(draft, false, budget)).await;
        }
        let operation = ApiOperation::CreatePull { branch: &draft.head };
        result.map(Into::into).map_err(|error| self.convert_error(operation, error))
    }

    async fn get_pull_request(&self, number: u64) -> Result<PullRequest> {
        self.fetch_pull(number).await.map(Into::into)
    }

    async fn list_checks(&self, commit: &Sha) -> Result<Vec<ForgeCheck>> {
        checks::fetch_checks(self, commit).await
    }

    async fn fetch_check_log(&self, check: &ForgeCheck) -> Option<String> {
        checks::fetch_job_log(self, check.log_id?).await
    }

    async fn mark_ready(&self, number: u64) -> Result<()> {
        let pull = self.fetch_pull(number).await?;
        if !pull.draft {
            return Ok(());
        }
        // The REST API has no equivalent.
        let mutation =
            "mutation($id: ID!) { markPullRequestReadyForReview(input: {pullRequestId: $id}) { clientMutationId } }";
        self.send_graphql::<Value>(ApiOperation::MarkPullReady(number), mutation, json!({"id": pull.node_id}))
            .await
            .map(drop)
    }

    async fn merge_pull_request(&self, request: &MergeRequest) -> Result<MergeReply> {
        merge::send_merge_request(self, request).await
    }
}

/// Returns `owner/repo` and the number from the web URL of a pull request on `host`, or of one of its tabs.
fn parse_pull_url(url: &str, host: &str) -> Option<(String, u64)> {
    let url = Url::parse(url.trim()).ok()?;
    url.host_str().filter(|&url_host| url_host == host || url_host.strip_prefix("www.") == Some(host))?;
    match url.path_segments()?.collect::<Vec<_>>()[..] {
        [owner, repo, "pull", number, ..] => Some((format!("{owner}/{repo}"), number.parse().ok()?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::model::ErrorKind;

    #[test]
    fn pull_url_is_parsed_only_for_the_expected_host() {
        let parse = |url| parse_pull_url(url, "github.com");
        assert_eq!(parse("https://github.com/a/b/pull/7"), Some(("a/b".into(), 7)));
        assert_eq!(parse(" https://www.github.com/a/b/pull/7/files?w=1#top\n"), Some(("a/b".into(), 7)));
        for url in
            ["https://git.example/a/b/pull/7", "https://github.com/a/b/issues/7", "https://github.com/a/b/pull/new"]
        {
            assert_eq!(parse(url), None, "{url}");
        }
    }

    #[test]
    fn test_merge_commit_does_not_mean_merged() {
        let (tip, commit) = (json!({"ref": "b", "sha": "1"}), "c".repeat(40));
        let state = |state: &str, merged_at: Option<&str>| {
            let pull = json!({
                "number": 1, "html_url": "", "state": state, "head": tip, "base": tip,
                "merged_at": merged_at, "merge_commit_sha": commit,
            });
            PullRequest::from(serde_json::from_value::<PullResponse>(pull).unwrap()).state
        };
        assert_eq!((state("open", None), state("closed", None)), (PullRequestState::Open, PullRequestState::Closed));
        assert_eq!(
            state("closed", Some("2026-01-01T00:00:00Z")),
            PullRequestState::Merged(Some(commit.as_str().into()))
        );
    }

    /// Upserts against a server that sends `responses` in order. A redirect's body is its target.
    /// Returns the result, and each request as `METHOD PATH DRAFT`.
    async fn upsert_with_responses(responses: &[(u16, Value)]) -> (Result<PullRequest>, Vec<String>) {
        let (responses, (sender, requests)) = (Arc::new(Mutex::new(responses.to_vec())), std::sync::mpsc::channel());
        let handle_request = move |method: Method, uri: axum::http::Uri, body: String| async move {
            let draft = serde_json::from_str::<Value>(&body).map(|body| format!(" {}", body["draft"]));
            sender.send(format!("{method} {}{}", uri.path(), draft.unwrap_or_default())).unwrap();
            let (status, response) = responses.lock().unwrap().remove(0);
            let headers = [("location", response.as_str().unwrap_or_default()), ("retry-after", "3600")];
            (StatusCode::from_u16(status).unwrap(), headers.map(|(a, b)| (a, b.to_owned())), axum::Json(response))
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let root = format!("http://{}/v3/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle_request)).into_future());
        let variables = [("GH_TOKEN".into(), "hunter2".into()), ("GITHUB_API_URL".into(), root)].into();
        let forge = crate::forge::discover_forge("https://github.com/old/name", &variables).unwrap();
        let draft = PullRequestDraft { head: "b".into(), base: "main".into(), title: "A1".into(), body: String::new() };
        (forge.upsert_pull_request(&draft).await, requests.try_iter().collect())
    }

    #[tokio::test]
    async fn upsert_follows_rename_and_falls_back_from_draft() {
        let tip = json!({"ref": "b", "sha": "1"});
        let no_drafts = json!({"errors": [{"message": "Draft pull requests are not supported in this repository."}]});
        let (pull, requests) = upsert_with_responses(&[
            (301, json!("/v3/repositories/9")),
            (200, json!({"full_name": "new/name"})),
            (200, json!([])),
            (422, no_drafts),
            (200, json!([])),
            (201, json!({"number": 7, "html_url": "", "state": "open", "head": tip, "base": tip})),
        ])
        .await;
        assert_eq!(pull.unwrap().number, 7);
        assert_eq!(requests[..2], ["GET /v3/repos/old/name", "GET /v3/repositories/9"]);
        assert_eq!(
            [&requests[3], &requests[5]],
            ["POST /v3/repos/new/name/pulls true", "POST /v3/repos/new/name/pulls false"]
        );
    }

    #[tokio::test]
    async fn permanent_failure_is_not_retried() {
        let other_server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (response, kind, expected_text) in [
            (
                (301, json!(format!("http://{}", other_server.local_addr().unwrap()))),
                ErrorKind::Internal,
                "redirects away",
            ),
            ((401, json!({"message": "Bad credentials hunter2"})), ErrorKind::Internal, "Renew the token in GH_TOKEN"),
            ((404, json!({})), ErrorKind::Internal, "pull-requests: write"),
            ((403, json!({})), ErrorKind::Unreachable, "rate limit"),
        ] {
            let (result, requests) = upsert_with_responses(&[response]).await;
            let error = result.unwrap_err();
            assert_eq!((error.kind, requests.len()), (kind, 1));
            assert!(error.to_string().contains(expected_text) && !error.message.contains("hunter2"), "{error}");
        }
    }
}
