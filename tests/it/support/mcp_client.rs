//! An MCP client that runs `gbfleet mcp` as a child process and sends it raw JSON-RPC over stdio.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
};

use serde_json::{Value, json};

use super::{Fixture, GBFLEET};

const PROTOCOL_VERSION: &str = "2025-06-18";

/// Dropping the client closes the server's stdin and waits for its exit.
pub struct McpClient {
    server: Child,
    responses: BufReader<ChildStdout>,
}

impl McpClient {
    /// Starts `gbfleet mcp` with the space-separated `flags`, and completes the handshake.
    pub fn start(repo: &Fixture, flags: &str) -> Self {
        let arguments = format!("mcp {} {flags}", repo.format_writable_flag());
        let mut command = repo.create_command(GBFLEET);
        command.args(arguments.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = command.spawn().unwrap();
        let mut client = Self { responses: BufReader::new(server.stdout.take().unwrap()), server };
        let client_info = json!({"name": "test", "version": "0"});
        let params = json!({"protocolVersion": PROTOCOL_VERSION, "capabilities": {}, "clientInfo": client_info});
        let response = client.send_request("initialize", params);
        assert_eq!(response["result"]["serverInfo"]["name"], "gbfleet");
        assert_eq!(response["result"]["protocolVersion"], PROTOCOL_VERSION);
        client.send_message(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        client
    }

    fn send_message(&mut self, message: Value) {
        writeln!(self.server.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    /// Returns the whole JSON-RPC response.
    pub fn send_request(&mut self, method: &str, params: Value) -> Value {
        self.send_message(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        let mut line = String::new();
        self.responses.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    /// Returns the result's `structuredContent`.
    pub fn call_tool(&mut self, tool: &str, arguments: Value) -> Value {
        let mut response = self.send_request("tools/call", json!({"name": tool, "arguments": arguments}));
        response["result"]["structuredContent"].take()
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        self.server.stdin.take();
        self.server.wait().unwrap();
    }
}
