//! Implements the MCP protocol, and dispatches each tool call.

use std::sync::Arc;

use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ErrorCode, Implementation, JsonObject,
        ListToolsResult, PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
};
use serde_json::json;

use super::{command_tools::call_command_tool, spawn_tools::SpawnTools, tools};
use crate::{
    config::options::RunOptions,
    driver::SignalListener,
    model::{Error, Result},
};

/// Serves until stdin closes or a signal arrives, then stops the children and saves their work.
pub async fn serve_stdio(options: RunOptions) -> Result<()> {
    let mut signals = SignalListener::install_handlers()?;
    let spawn_tools = Arc::new(SpawnTools::new(options)?);
    let session = async {
        // A client that disconnects before the handshake is not an error.
        if let Ok(session) = McpToolServer(Arc::clone(&spawn_tools)).serve(rmcp::transport::stdio()).await
            && let Err(error) = session.waiting().await
        {
            tracing::debug!(%error, "the MCP session ended abnormally");
        }
    };
    tokio::select! {
        () = session => {}
        _ = signals.wait_for_signal() => {}
    }
    spawn_tools.stop_wave().await;
    Ok(())
}

struct McpToolServer(Arc<SpawnTools>);

impl ServerHandler for McpToolServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("gbfleet", env!("CARGO_PKG_VERSION")))
            .with_protocol_version(ProtocolVersion::V_2025_06_18)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list_tools()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let mut input = call.arguments.unwrap_or_default();
        // Some clients send null for each argument that the model omitted.
        input.retain(|_, value| !value.is_null());
        // `gbfleet stop` stops an item or the whole wave. Only the server can stop one child.
        let is_stop_command = input.remove("all") == Some(true.into()) || input.contains_key("item");
        let result = match &*call.name {
            "spawn" => async { self.0.spawn_child(parse_tool_input(input)?).await }.await,
            "stop" if !is_stop_command => async { self.0.stop_child(parse_tool_input(input)?).await }.await,
            "ps" => self.0.report_children().await,
            "orphans" => self.0.list_orphans().await,
            name => match tools::find_command_tool(name) {
                Some(tool) => call_command_tool(self.0.location(), tool, input).await,
                None => {
                    return Err(ErrorData::new(ErrorCode::METHOD_NOT_FOUND, format!("unknown tool {name:?}"), None));
                }
            },
        };
        let report_error =
            |error: Error| CallToolResult::structured_error(json!({"error": {"message": error.to_string()}}));
        Ok(result.map_or_else(report_error, CallToolResult::structured).into())
    }
}

fn parse_tool_input<T: serde::de::DeserializeOwned>(input: JsonObject) -> Result<T> {
    serde_json::from_value(input.into()).map_err(|error| Error::config(error, "See the tool's schema"))
}
