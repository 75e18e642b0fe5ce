//! One GitHub repository: its URLs, pagination, and the conversion of responses and errors.

use reqwest::{Method, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    auth::GitHubCredentials,
    client::{ApiRequest, GitHubClient, PAGE_SIZE},
    error::{ApiOperation, CHECK_URL_HINT, ForgeError},
    retry::RetryBudget,
};
use crate::{
    forge::remote_url::RemoteUrl,
    model::{Error, ErrorKind, Result, Variables},
};

const MAX_PAGES: usize = 1000;

pub struct GitHub {
    client: GitHubClient,
    /// `owner/repo` in the remote's URL.
    remote_path: String,
    /// The current `owner/repo`. After a transfer, a search by the previous owner finds nothing.
    current_path: OnceCell<String>,
}

#[derive(Deserialize)]
struct RepositoryResponse {
    full_name: String,
}

impl GitHub {
    pub fn new(remote: RemoteUrl, variables: &Variables) -> Result<Self, String> {
        let credentials = GitHubCredentials::find_credentials(&remote, variables)?;
        if remote.path.split('/').count() != 2 {
            return Err(format!("{} is not a repo on {}; expected OWNER/REPO", remote.path, credentials.host));
        }
        let client = GitHubClient::new(credentials).map_err(|error| {
            format!("cannot create an HTTPS client ({}); check that CA certificates are installed", error.message)
        })?;
        Ok(Self { client, remote_path: remote.path, current_path: OnceCell::new() })
    }

    pub(super) fn client(&self) -> &GitHubClient {
        &self.client
    }

    pub(super) fn remote_path(&self) -> &str {
        &self.remote_path
    }

    pub(super) fn format_name(&self) -> String {
        format!("GitHub ({})", self.remote_path)
    }

    /// Returns the current `owner/repo`. Only the first successful call sends a request.
    pub(super) async fn resolve_repo_path(&self, budget: &RetryBudget) -> Result<&str> {
        let fetch_path = || async {
            let request = (Method::GET, self.client.build_url(&format!("repos/{}", self.remote_path)), None);
            let repository: RepositoryResponse =
                self.request_json(ApiOperation::GetRepository, request, budget).await?;
            Ok(repository.full_name)
        };
        self.current_path.get_or_try_init(fetch_path).await.map(String::as_str)
    }

    /// Each of `segments` is escaped to remain one path segment.
    pub(super) async fn build_repo_url(&self, segments: &[&str]) -> Result<Url> {
        let mut url = self.client.build_url(&format!("repos/{}", self.resolve_repo_path(&RetryBudget::new()).await?));
        url.path_segments_mut().into_iter().for_each(|mut path| _ = path.extend(segments));
        Ok(url)
    }

    /// `request` must be idempotent.
    pub(super) async fn request_json<T: DeserializeOwned>(
        &self,
        operation: ApiOperation<'_>,
        request: ApiRequest<'_>,
        budget: &RetryBudget,
    ) -> Result<T> {
        let page = self.client.send_with_retry(request, budget).await;
        self.decode_body(operation, page.map_err(|error| self.convert_error(operation, error))?.body)
    }

    /// Returns every entry of a paginated list. If the response is an object, `field` names the list.
    pub(super) async fn list_pages<T: DeserializeOwned>(
        &self,
        operation: ApiOperation<'_>,
        url: Url,
        field: Option<&str>,
    ) -> Result<Vec<T>> {
        self.try_list_pages(operation, url, field).await.map_err(|error| self.convert_error(operation, error))
    }

    /// As [`Self::list_pages`], for a caller that handles a rejection.
    pub(super) async fn try_list_pages<T: DeserializeOwned>(
        &self,
        operation: ApiOperation<'_>,
        mut url: Url,
        field: Option<&str>,
    ) -> Result<Vec<T>, ForgeError> {
        url.query_pairs_mut().append_pair("per_page", &PAGE_SIZE.to_string());
        let mut entries = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.client.send_with_retry((Method::GET, url, None), &RetryBudget::new()).await?;
            let list = field.map_or(&page.body, |field| &page.body[field]).clone();
            entries.extend(self.decode_body::<Vec<T>>(operation, list)?);
            let Some(next) = page.next else { return Ok(entries) };
            url = next;
        }
        let message = format!("{} failed to {operation}: the list exceeds {MAX_PAGES} pages", self.format_name());
        Err(Error::internal(message).into())
    }

    /// `query` must be idempotent. A partial response is an error.
    pub(super) async fn send_graphql<T: DeserializeOwned>(
        &self,
        operation: ApiOperation<'_>,
        query: &str,
        variables: Value,
    ) -> Result<T> {
        let body = json!({"query": query, "variables": variables});
        let request = (Method::POST, self.client.build_graphql_url(), Some(&body));
        let mut response: Value = self.request_json(operation, request, &RetryBudget::new()).await?;
        self.decode_body(operation, response.get_mut("data").map_or_default(Value::take))
    }

    pub(super) fn decode_body<T: DeserializeOwned>(&self, operation: ApiOperation<'_>, body: Value) -> Result<T> {
        serde_json::from_value(body).map_err(|_| {
            let message = format!("{} failed to {operation}: unexpected response format", self.format_name());
            Error::new(ErrorKind::Internal, message, CHECK_URL_HINT)
        })
    }

    pub(super) fn convert_error(&self, operation: ApiOperation<'_>, error: ForgeError) -> Error {
        match error {
            ForgeError::Fatal(error) => error,
            ForgeError::Transient(message) => Error::from_message(ErrorKind::Unreachable, message),
            ForgeError::Rejected(status, message) => {
                let hint =
                    operation.format_hint(status, &message, self.client.credentials().token_source, &self.remote_path);
                let message = format!("{} rejected the request to {operation}: {message}", self.format_name());
                Error::new(ErrorKind::Internal, message, hint)
            }
        }
    }
}
