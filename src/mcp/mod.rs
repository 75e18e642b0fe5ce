//! `gbfleet mcp`: an MCP server on stdio, whose tools let a planning agent run and control waves.

mod agent_selection;
mod command_tools;
mod inputs;
mod job_list;
mod server;
mod spawn_tools;
mod tools;
mod wave_handle;

pub use server::serve_stdio;
