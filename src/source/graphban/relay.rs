//! The loopback MCP endpoint that children use in place of the server. It authenticates each request with a running
//! job's token. It keeps no sessions, so a child continues to work after the supervisor restarts.

use std::{borrow::Cow, net::Ipv4Addr, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::post,
};
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
        PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::AbortHandle};

use super::{
    client::ToolError,
    relay_tools::RelayTools,
    seats::{SeatRecord, SeatStore},
};
use crate::model::{Error, Result};

pub(super) const RELAY_PATH: &str = "/api/mcp";

/// Listens on the previous run's port if it is free, because children of that run may still be running.
pub(super) async fn start_relay(seats: Arc<SeatStore>, tools: RelayTools) -> Result<AbortHandle> {
    let bind = |port: u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let listener = match bind(seats.get_pool().relay_port.unwrap_or(0)).await {
        Ok(listener) => listener,
        Err(_) => {
            bind(0).await.map_err(|error| Error::internal(format!("the relay cannot listen on loopback: {error}")))?
        }
    };
    let port = listener.local_addr().map_err(Error::internal)?.port();
    seats.update_pool(|pool| pool.relay_port = Some(port)).await?;
    let routes = Router::new().route(RELAY_PATH, post(handle_request)).with_state((seats, Arc::new(tools)));
    let listener = axum::serve::ListenerExt::tap_io(listener, |stream| _ = stream.set_nodelay(true));
    Ok(tokio::spawn(axum::serve(listener, routes).into_future()).abort_handle())
}

/// `body` is buffered before authentication, so a delayed request cannot use a revoked token or an outdated seat.
async fn handle_request(
    State((seats, tools)): State<(Arc<SeatStore>, Arc<RelayTools>)>,
    mut parts: Parts,
    body: Bytes,
) -> Response {
    let headers = &mut parts.headers;
    let get_header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let token = get_header("x-api-key").or_else(|| get_header("authorization")?.strip_prefix("Bearer "));
    let Some(seat) = token.and_then(|token| seats.find_by_token(token)) else {
        return (StatusCode::UNAUTHORIZED, Json(json!({"detail": "invalid api key"}))).into_response();
    };
    // `rmcp` requires these headers and Graphban does not, so a script that is written for the server may omit them.
    // The token, not the `Host` check, is what prevents DNS rebinding.
    headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(header::HOST, HeaderValue::from_static("localhost"));
    let handler = SeatHandler { seat, tools };
    let config = StreamableHttpServerConfig::default().with_legacy_session_mode(false).with_json_response(true);
    let service =
        StreamableHttpService::new(move || Ok(handler.clone()), Arc::new(NeverSessionManager::default()), config);
    service.handle(Request::from_parts(parts, Body::from(body))).await.into_response()
}

/// Serves one authenticated request.
#[derive(Clone)]
struct SeatHandler {
    seat: SeatRecord,
    tools: Arc<RelayTools>,
}

impl ServerHandler for SeatHandler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("graphban", env!("CARGO_PKG_VERSION")))
            .with_protocol_version(ProtocolVersion::V_2025_11_25)
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        Cow::Borrowed(ProtocolVersion::known_up_to(&ProtocolVersion::V_2025_11_25))
    }

    /// Omits a tool whose schema from the server is not valid MCP.
    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools =
            self.tools.list_schemas(self.seat.step).filter_map(|schema| serde_json::from_value(schema.clone()).ok());
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (Self { seat, tools }, arguments) = (self.clone(), Value::Object(call.arguments.unwrap_or_default()));
        // A separate task, so that a child that disconnects cannot cancel a sign-off before the seat records it.
        let task = tokio::spawn(async move { tools.call_tool(&seat, &call.name, arguments).await });
        let reply = task.await.map_err(Error::internal).flatten();
        let result = match reply.unwrap_or_else(|error| Err(ToolError::new("unavailable", error.message))) {
            Ok(value) => CallToolResult::structured(value),
            Err(ToolError { code, message }) => {
                let mut result = CallToolResult::structured_error(json!({"error": {"code": code, "message": message}}));
                result.content = vec![ContentBlock::text(format!("{code}: {message}"))];
                result
            }
        };
        Ok(result.into())
    }
}
