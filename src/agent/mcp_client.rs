//! A client for MCP servers that use the streamable HTTP transport.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use reqwest::{
    Method, Url,
    header::{ACCEPT, HeaderName, HeaderValue},
};
use rmcp::{
    RoleClient, ServiceError, ServiceExt,
    model::{CallToolRequestParams, ClientCapabilities, ClientConfig, Implementation, ProtocolVersion, Tool},
    service::{ClientInitializeError, RunningService},
    transport::{
        DynamicTransportError, StreamableHttpClientTransport,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use serde_json::{Map, Value};

use crate::{
    model::{Error, Result},
    util::{http, text::truncate_to_line},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RESPONSE_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum McpError {
    /// The tool returned an error with the code `conflict`.
    #[error("{0}")]
    Conflict(String),
    /// The tool returned any other error.
    #[error("{0}")]
    Tool(String),
    /// The configuration, the transport or the protocol failed.
    #[error("{0}")]
    Request(String),
}

pub(super) struct McpClient {
    session: RunningService<RoleClient, ClientConfig>,
    url: Url,
    tools: Vec<Tool>,
}

/// Returns the `mcpServers` object of the JSON file at `path`.
pub(super) fn read_server_entries(path: &Path) -> Result<Map<String, Value>> {
    let create_error = |cause: &dyn std::fmt::Display| {
        Error::config(format_args!("{}: {cause}", path.display()), "Give --mcp-config a JSON file with `mcpServers`")
    };
    let bytes = std::fs::read(path).map_err(|error| create_error(&error))?;
    let config: Value = serde_json::from_slice(&bytes).map_err(|error| create_error(&error))?;
    config["mcpServers"].as_object().cloned().ok_or_else(|| create_error(&"no `mcpServers` object"))
}

impl McpClient {
    /// Initializes a session with the server in `entry`, one value of `mcpServers`, and lists its tools.
    pub async fn connect_server(entry: &Value) -> Result<Self, McpError> {
        let url = entry["url"].as_str().and_then(|url| Url::parse(url).ok());
        let url =
            url.ok_or(McpError::Request("its entry has no valid `url`; stdio servers are not supported".into()))?;
        let headers = entry["headers"].as_object().into_iter().flatten().map(|(name, value)| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value.as_str()?).ok()?))
        });
        let mut headers: HashMap<_, _> =
            headers.collect::<Option<_>>().ok_or(McpError::Request("its entry has a malformed header".into()))?;
        // The transport sets this header, and rejects a custom one.
        headers.remove(&ACCEPT);
        let config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
            .custom_headers(headers)
            .max_json_response_size(MAX_RESPONSE_BYTES)
            .max_sse_event_size(MAX_RESPONSE_BYTES);
        let http_client =
            http::build_client_with_timeout(&url, REQUEST_TIMEOUT).map_err(|error| McpError::Request(error.message))?;
        let client =
            ClientConfig::new(ClientCapabilities::default(), Implementation::new("gbagent", env!("CARGO_PKG_VERSION")))
                .with_protocol_version(ProtocolVersion::V_2025_06_18);
        let transport = StreamableHttpClientTransport::with_client(http_client, config);
        let session = send_request(&url, client.serve(transport)).await?;
        let tools = send_request(&url, session.list_all_tools()).await?;
        Ok(Self { session, url, tools })
    }

    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    /// Returns the result's structured content, or else its text.
    pub async fn call_tool(&self, tool: &str, arguments: Value) -> Result<Value, McpError> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let request = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        let result = send_request(&self.url, self.session.call_tool(request)).await?;
        let parts = result.content.iter().filter_map(|part| Some(part.as_text()?.text.as_str()));
        let (text, content) = (Vec::from_iter(parts).join("\n"), result.structured_content.unwrap_or_default());
        if result.is_error != Some(true) {
            return Ok(if content.is_null() { text.into() } else { content });
        }
        let message = match content["error"]["code"].as_str() {
            Some(code) if !text.starts_with(code) => format!("{code}: {text}"),
            _ => text,
        };
        Err(if message.starts_with("conflict") { McpError::Conflict(message) } else { McpError::Tool(message) })
    }
}

/// Applies the timeout to `request`, and logs it. The transport does not expose the HTTP status, and the path of
/// `url` can be a credential.
async fn send_request<T>(
    url: &Url,
    request: impl Future<Output = Result<T, impl Into<McpError>>>,
) -> Result<T, McpError> {
    let started_at = Instant::now();
    let result = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(McpError::Request(format!("no response within {} s", REQUEST_TIMEOUT.as_secs()))),
    };
    let error = result.is_err().then(|| "the MCP request failed".to_owned());
    http::log_request(&Method::POST, &http::format_log_url(url, false), None, error, started_at);
    result
}

impl From<ServiceError> for McpError {
    fn from(error: ServiceError) -> Self {
        match error {
            ServiceError::TransportSend(error) => error.into(),
            other => Self::Request(truncate_to_line(&other.to_string(), 300)),
        }
    }
}

impl From<ClientInitializeError> for McpError {
    fn from(error: ClientInitializeError) -> Self {
        match error {
            ClientInitializeError::TransportError { error, .. } => error.into(),
            other => Self::Request(truncate_to_line(&other.to_string(), 300)),
        }
    }
}

/// Omits the URL and the response body, either of which can contain a credential.
impl From<DynamicTransportError> for McpError {
    fn from(DynamicTransportError { error, .. }: DynamicTransportError) -> Self {
        Self::Request(match error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
            Some(StreamableHttpError::Client(error)) => http::describe_request_error(error),
            // The format is `HTTP <status>: <body>`.
            Some(StreamableHttpError::UnexpectedServerResponse(text)) => {
                text.split(": ").next().unwrap_or_default().to_owned()
            }
            _ => truncate_to_line(&error.to_string(), 300),
        })
    }
}

/// The text that the model receives as a tool's result.
impl From<McpError> for String {
    fn from(error: McpError) -> Self {
        error.to_string()
    }
}
