//! A repository with a mock forge and a mock Graphban server, and a client for a child's relay seat.

use std::io::{Read, Write};

use serde_json::{Value, json};

use super::{
    Fixture, ProcessOutput, RunningProcess,
    mock_forge::MockForge,
    mock_graphban::{API_KEY, Generation, MockGraphban, PROJECT},
};

pub const ALL_GENERATIONS: [Generation; 2] = [Generation::Old, Generation::New];
/// A worker script that copies its seat file to `$OUT`, then waits for the marker `ITEM.STEP.go`.
pub const EXPORT_SEAT_SCRIPT: &str = r#"cp "$1" "$OUT/$job.seat"; mark $job; await $job.go"#;

pub struct GraphbanFixture {
    pub repo: Fixture,
    pub server: MockGraphban,
    pub forge: MockForge,
}

impl GraphbanFixture {
    /// With the items `DEMO-1` to `DEMO-n`, which can all run at once.
    pub fn with_items(generation: Generation, item_count: usize) -> Self {
        let mut repo = Fixture::with_files(&[("shared.txt", "value = 0\n")]);
        repo.environment.insert("GBFLEET_API_KEY".into(), API_KEY.into());
        let (forge, server) = (MockForge::attach(&mut repo), MockGraphban::start(generation));
        for number in 1..=item_count {
            server.add_item(json!({"title": format!("Item {number}"), "description": format!("Do thing {number}."), "touchpoints": [format!("DEMO-{number}.txt")]}));
        }
        Self { repo, server, forge }
    }

    pub fn format_server_flags(&self) -> String {
        format!("--server {} --project {PROJECT}", self.server.url())
    }

    /// `command` is `until` or `up`, with its flags.
    pub fn start_gbfleet(&self, command: &str) -> RunningProcess {
        self.repo.start_gbfleet(&format!(
            "{command} {} -- worker {{seat_file}} {{instruction_file}} on={{branch}}",
            self.format_server_flags()
        ))
    }

    pub fn run_gbfleet(&self, command: &str) -> ProcessOutput {
        self.start_gbfleet(command).wait_for_exit()
    }

    pub fn get_item_status(&self, id: &str) -> String {
        self.server.get_item(id)["status"].as_str().unwrap().to_owned()
    }

    pub fn list_tool_calls(&self, tool: &str) -> Vec<Value> {
        self.server.list_calls().into_iter().filter(|(name, _)| name == tool).map(|(_, arguments)| arguments).collect()
    }

    pub fn read_remote_file(&self, branch: &str, path: &str) -> String {
        self.repo.run_git(&format!("-C ../origin.git show '{branch}:{path}'"))
    }

    /// Waits for `job` to run `EXPORT_SEAT_SCRIPT`, and returns a client with its seat.
    pub fn wait_for_seat(&self, job: &str) -> RelayClient {
        self.repo.wait_for_marker(job);
        let config: Value = serde_json::from_str(&self.repo.read_output_file(&format!("{job}.seat"))).unwrap();
        RelayClient(config["mcpServers"]["graphban"].clone())
    }
}

pub struct RelayClient(pub Value);

impl RelayClient {
    /// Sends a JSON-RPC request. Returns the HTTP status and the body.
    pub fn send_request(&self, method: &str, params: Value) -> (u16, Value) {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();
        let mut stream = self.send_headers("HTTP/1.0", body.len());
        stream.write_all(body.as_bytes()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        (
            reply[9..12].parse().unwrap(),
            serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or_default(),
        )
    }

    /// `version_line` is the HTTP version, and any additional header lines.
    pub fn send_headers(&self, version_line: &str, body_length: usize) -> std::net::TcpStream {
        let address = self.0["url"].as_str().unwrap().trim_start_matches("http://").trim_end_matches("/api/mcp");
        let token = self.0["headers"]["X-API-Key"].as_str().unwrap();
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        write!(stream, "POST /api/mcp {version_line}\r\nX-API-Key: {token}\r\nContent-Length: {body_length}\r\n\r\n")
            .unwrap();
        stream
    }

    pub fn call_tool(&self, tool: &str, arguments: Value) -> Value {
        self.send_request("tools/call", json!({"name": tool, "arguments": arguments})).1["result"]["structuredContent"]
            .clone()
    }
}
