//! Builds every HTTP client, and logs every request.

use std::{
    error::Error as _,
    time::{Duration, Instant},
};

use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url, redirect::Policy};

use super::error::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a client for `service_url`. It follows no redirects, which could send a credential to another host.
pub fn build_client(service_url: &Url) -> Result<Client> {
    build_client_with_timeout(service_url, DEFAULT_TIMEOUT)
}

/// As [`build_client`]. `timeout` limits a whole request; connecting is still limited to 30 s.
pub fn build_client_with_timeout(service_url: &Url, timeout: Duration) -> Result<Client> {
    // This fails only if a provider is already installed.
    #[expect(deprecated, reason = "the other provider needs cmake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder()
        .user_agent(concat!("gbfleet/", env!("CARGO_PKG_VERSION")))
        .timeout(timeout)
        .connect_timeout(DEFAULT_TIMEOUT)
        .redirect(Policy::none());
    if is_loopback(service_url) {
        builder = builder.no_proxy();
    }
    if service_url.scheme() == "http" {
        // Loading the system's root certificates is slow, and fails on a machine that has none.
        builder = builder.tls_certs_only([]);
    }
    builder.build().map_err(|error| Error::internal(describe_request_error(&error)))
}

/// Sends `request`, and logs it with its origin and path.
pub async fn send_request(request: RequestBuilder) -> reqwest::Result<Response> {
    send_and_log(request, true).await
}

/// As [`send_request`], but logs only the origin. For a URL whose path can be a credential, such as a webhook's.
pub async fn send_to_secret_url(request: RequestBuilder) -> reqwest::Result<Response> {
    send_and_log(request, false).await
}

async fn send_and_log(request: RequestBuilder, logs_path: bool) -> reqwest::Result<Response> {
    let (client, request) = request.build_split();
    let request = request?;
    let (method, url, started_at) = (request.method().clone(), request.url().clone(), Instant::now());
    let result = client.execute(request).await;
    let status = result.as_ref().ok().map(Response::status);
    let error = result.as_ref().err().map(describe_request_error);
    log_request(&method, &format_log_url(&url, logs_path), status, error, started_at);
    result
}

/// `url` must come from [`format_log_url`].
pub fn log_request(method: &Method, url: &str, status: Option<StatusCode>, error: Option<String>, started_at: Instant) {
    let (status, duration) = (status.map(|status| status.as_u16()), started_at.elapsed());
    tracing::debug!(%method, url, status, error, ?duration, "HTTP request");
}

/// Omits the user name, password, query and fragment.
pub fn format_log_url(url: &Url, includes_path: bool) -> String {
    url.origin().ascii_serialization() + if includes_path { url.path() } else { "" }
}

/// Reads the body, but stops after the first chunk that exceeds `max_bytes`.
pub async fn read_body(mut response: Response, max_bytes: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() <= max_bytes
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub async fn read_body_text(response: Response, max_bytes: usize) -> reqwest::Result<String> {
    read_body(response, max_bytes).await.map(String::from_utf8_lossy_owned)
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Returns the root cause of `error`. Unlike the error's own text, it never contains the URL.
pub fn describe_request_error(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or_else(|| "the request failed".to_owned(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_url_omits_credentials_and_query() {
        let url = Url::parse("https://user:hunter2@example.test:8443/v1/items?signature=hunter2#hunter2").unwrap();
        assert_eq!(format_log_url(&url, true), "https://example.test:8443/v1/items");
        assert_eq!(format_log_url(&url, false), "https://example.test:8443");
    }
}
