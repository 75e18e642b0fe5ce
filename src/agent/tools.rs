//! The tools that the model can call: their definitions, and dispatch.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{
    args::RunArguments,
    file_tools::{FileTools, ToolResult},
    mcp_client::McpClient,
    seat::{self, StandaloneSeat},
    shell,
    tool_call_parser::ToolCall,
};

pub(super) const GRAPHBAN_SERVER_NAME: &str = "graphban";

/// Name, description and argument names. A `?` suffix marks an optional argument.
type BuiltinTool = (&'static str, &'static str, &'static str);
const READ_TOOLS: [BuiltinTool; 3] = [
    ("read_file", "Read a text file", "path from_line?"),
    ("list_files", "List the files under a directory", "path?"),
    ("search", "Find the lines that match a regular expression", "pattern path?"),
];
const WRITE_TOOLS: [BuiltinTool; 3] = [
    ("write_file", "Create a file, or replace all of it", "path content"),
    ("edit_file", "Replace the text `old`, which must occur exactly once in the file, with `new`", "path old new"),
    ("run", "Run a shell command. Nothing that it starts outlives it", "command"),
];
const TEST_TOOL: BuiltinTool = ("run_tests", "Run the project's tests", "");

pub(super) struct ToolRegistry<'a> {
    files: &'a FileTools,
    has_write_tools: bool,
    /// A script for `sh -c`.
    test_command: Option<&'a str>,
    command_timeout: Duration,
    /// Each with its name in `mcpServers`.
    servers: &'a [(String, McpClient)],
    seat: Option<&'a StandaloneSeat<'a>>,
}

struct McpTool<'a> {
    /// The name that the model uses.
    name: String,
    server: &'a McpClient,
    is_graphban: bool,
    definition: &'a rmcp::model::Tool,
}

impl<'a> ToolRegistry<'a> {
    pub fn new(
        options: &RunArguments,
        files: &'a FileTools,
        test_command: Option<&'a str>,
        servers: &'a [(String, McpClient)],
        seat: Option<&'a StandaloneSeat<'a>>,
    ) -> Self {
        let (has_write_tools, command_timeout) = (!options.read_only, options.command_timeout);
        Self { files, has_write_tools, test_command, command_timeout, servers, seat }
    }

    pub fn get_held_item_id(&self) -> Option<String> {
        self.seat?.get_held_item_id()
    }

    fn list_builtin_tools(&self) -> impl Iterator<Item = BuiltinTool> {
        let write_tools = WRITE_TOOLS.into_iter().chain(self.test_command.map(|_| TEST_TOOL));
        READ_TOOLS.into_iter().chain(write_tools.filter(|_| self.has_write_tools))
    }

    fn list_mcp_tools(&self) -> impl Iterator<Item = McpTool<'_>> {
        let all_tools =
            self.servers.iter().flat_map(|(name, server)| server.tools().iter().map(move |tool| (name, server, tool)));
        all_tools.filter_map(|(server_name, server, definition)| {
            let (tool, is_graphban) = (&*definition.name, server_name == GRAPHBAN_SERVER_NAME);
            let is_allowed = seat::ALLOWED_GRAPHBAN_TOOLS.split_whitespace().any(|known| known == tool)
                && self.seat.map_or(!tool.starts_with("claim_"), |seat| seat.is_tool_allowed(tool));
            let name = if is_graphban { tool.to_owned() } else { format!("{server_name}__{tool}") };
            let name = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(64).collect();
            (is_allowed || !is_graphban).then_some(McpTool { name, server, is_graphban, definition })
        })
    }

    pub fn build_definitions(&self) -> Vec<Value> {
        let builtin_tools = self.list_builtin_tools().map(|(name, description, arguments)| {
            let build_schema = |name| json!({"type": if name == "from_line" { "integer" } else { "string" }});
            let names = arguments.split_whitespace().map(|name| name.trim_end_matches('?'));
            let properties: Map<_, _> = names.map(|name| (name.to_owned(), build_schema(name))).collect();
            let required: Vec<_> = arguments.split_whitespace().filter(|name| !name.ends_with('?')).collect();
            let parameters = json!({"type": "object", "properties": properties, "required": required});
            json!({"name": name, "description": description, "parameters": parameters})
        });
        let mcp_tools = self.list_mcp_tools().map(|McpTool { name, definition, .. }| {
            let description = definition.description.as_deref().unwrap_or_default();
            json!({"name": name, "description": description, "parameters": *definition.input_schema})
        });
        builtin_tools.chain(mcp_tools).map(|function| json!({"type": "function", "function": function})).collect()
    }

    pub fn list_names(&self) -> Vec<String> {
        self.list_builtin_tools()
            .map(|(name, ..)| name.to_owned())
            .chain(self.list_mcp_tools().map(|tool| tool.name))
            .collect()
    }

    /// `max_bytes` limits the output of the file tools.
    pub async fn call_tool(&self, call: &ToolCall, max_bytes: usize) -> ToolResult {
        let name = call.name.as_str();
        if !self.list_names().contains(&call.name) {
            return Err(format!("there is no tool {name}. The tools are: {}", self.list_names().join(", ")));
        }
        let arguments = call.arguments.as_ref().ok_or("the arguments are not a JSON object. Call it again")?;
        if let Some(tool) = self.list_mcp_tools().find(|tool| tool.name == name) {
            let reply = match self.seat.filter(|_| tool.is_graphban) {
                Some(seat) => seat.call_tool(name, arguments.clone()).await?,
                None => tool.server.call_tool(&tool.definition.name, arguments.clone()).await?,
            };
            return Ok(reply.as_str().map_or_else(|| reply.to_string(), str::to_owned));
        }
        let get_string =
            |key: &str| arguments[key].as_str().ok_or_else(|| format!("{name} needs `{key}`, as a string"));
        let (files, directory) = (self.files, get_string("path").unwrap_or("."));
        match name {
            "read_file" => {
                let first_line = arguments["from_line"].as_u64().or_else(|| get_string("from_line").ok()?.parse().ok());
                files.read_lines(get_string("path")?, first_line.unwrap_or(1) as usize, max_bytes)
            }
            "list_files" => files.list_files(directory, max_bytes),
            "search" => files.search_files(get_string("pattern")?, directory, max_bytes),
            "write_file" => files.write_file(get_string("path")?, get_string("content")?),
            "edit_file" => files.edit_file(get_string("path")?, get_string("old")?, get_string("new")?),
            "run" => shell::run_script(get_string("command")?, files.root(), self.command_timeout).await,
            _ => shell::run_script(self.test_command.unwrap_or_default(), files.root(), self.command_timeout).await,
        }
    }
}
