//! The HTTP layer: authentication, JSON-RPC, the receipt routes and injected faults.

use std::sync::{Arc, Mutex};

use axum::{
    Json, Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::{API_KEY, Fault, state::*, tools};

const RECEIPT_ROUTES: [&str; 3] = ["/api/fleet/attempts", "/api/fleet/observations", "/api/harness/surface"];

#[derive(Default)]
pub struct Server {
    pub project: ProjectState,
    pub calls: Vec<(String, Value)>,
    pub faults: Vec<(String, Fault)>,
    pub hidden_tools: Vec<String>,
    pub is_down: bool,
}

pub fn create_router(server: Arc<Mutex<Server>>) -> Router {
    Router::new().fallback(move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
        server.lock().unwrap().handle_request(
            &method,
            uri.path(),
            &headers,
            serde_json::from_slice(&body).unwrap_or_default(),
        )
    })
}

impl Server {
    fn handle_request(&mut self, method: &Method, path: &str, headers: &HeaderMap, body: Value) -> Response {
        let is_rest = path != "/api/mcp";
        let is_tool = !is_rest && body["method"] == "tools/call";
        let (name, arguments) = match (is_rest, is_tool) {
            (true, _) => (path, &body),
            (_, true) => (body["params"].get_text("name"), &body["params"]["arguments"]),
            _ => (body.get_text("method"), &body["params"]),
        };
        if method == Method::POST && (is_rest || is_tool) {
            self.calls.push((name.into(), arguments.clone()));
        }
        let has_header = |header: &str, value: &str| headers.get(header).is_some_and(|sent| sent == value);
        if self.is_down {
            return create_error_response(503, "Service Unavailable");
        } else if is_rest && !(self.project.is_new && RECEIPT_ROUTES.contains(&path)) {
            return create_error_response(404, "Not Found");
        } else if method != Method::POST {
            return create_error_response(405, "Method Not Allowed");
        } else if !has_header("x-api-key", API_KEY) && !has_header("authorization", &format!("Bearer {API_KEY}")) {
            return create_error_response(401, "invalid api key");
        }
        let fault = self.faults.iter().position(|(target, _)| target == name).map(|index| self.faults.remove(index).1);
        let response = match fault {
            Some(Fault::Status(status)) => create_error_response(status, "injected"),
            Some(Fault::ToolError(code)) if is_rest => create_error_response(422, code),
            Some(Fault::ToolError(code)) => create_tool_response(&body, create_error(code, "injected")),
            _ if is_rest => Json(self.project.record_receipt(arguments)).into_response(),
            _ if is_tool => create_tool_response(&body, self.project.call_tool(name, arguments)),
            _ => self.handle_protocol_method(&body),
        };
        if matches!(fault, Some(Fault::LoseReply)) { create_error_response(502, "Bad Gateway") } else { response }
    }

    fn handle_protocol_method(&self, request: &Value) -> Response {
        let create_rpc_error =
            |code: i32, message: &str| create_rpc_response(request, "error", json!({"code": code, "message": message}));
        match request.get_text("method") {
            _ if request.is_null() => create_rpc_error(-32700, "not JSON"),
            _ if !request.is_object() => create_rpc_error(-32600, "not an object"),
            "notifications/initialized" => StatusCode::ACCEPTED.into_response(),
            "initialize" => {
                let requested_version = request["params"].get_text("protocolVersion");
                let version = if ["2025-03-26", "2025-06-18"].contains(&requested_version) {
                    requested_version
                } else {
                    "2025-11-25"
                };
                let server = json!({"name": "graphban", "version": "0.1.0"});
                let result = json!({"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server});
                ([("mcp-session-id", "dummy")], create_rpc_response(request, "result", result)).into_response()
            }
            "tools/list" => {
                let listed = tools::list_tools(self.project.is_new)
                    .filter(|tool| !self.hidden_tools.contains(&tool.get_string("name")));
                create_rpc_response(request, "result", json!({"tools": listed.collect::<Vec<_>>()}))
            }
            other => create_rpc_error(-32601, &format!("method not found: {other}")),
        }
    }
}

fn create_error_response(status: u16, detail: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({"detail": detail}))).into_response()
}

fn create_rpc_response(request: &Value, outcome: &str, value: Value) -> Response {
    Json(json!({"jsonrpc": "2.0", "id": request["id"], outcome: value})).into_response()
}

fn create_tool_response(request: &Value, reply: Reply) -> Response {
    let create_result =
        |text: String, value: Value| json!({"content": [{"type": "text", "text": text}], "structuredContent": value});
    let result = match reply {
        Ok(value) => create_result(value.to_string(), value),
        Err(error_body) => {
            let text = format!("{}: {}", error_body["error"].get_text("code"), error_body["error"].get_text("message"));
            create_result(text, error_body).with_fields(json!({"isError": true}))
        }
    };
    create_rpc_response(request, "result", result)
}
