//! Flags for the files, variables and commands that child processes can use.

use std::path::PathBuf;

use clap::Args;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Sandbox")]
pub struct SandboxOptions {
    /// Copy this ignored file or directory into each slot. It is never committed
    #[arg(long = "copy", value_name = "PATH")]
    pub copies: Vec<PathBuf>,
    /// Pass this environment variable to child processes
    #[arg(long, value_name = "NAME")]
    pub pass_env: Vec<String>,
    /// Share this MCP server from ~/.claude.json with agents, including its credential
    #[arg(long = "mcp-server", value_name = "NAME")]
    pub mcp_servers: Vec<String>,
    /// Remove this command from the deny list
    #[arg(long, value_name = "NAME")]
    pub allow: Vec<String>,
    /// Add this command to the deny list
    #[arg(long, value_name = "NAME")]
    pub deny: Vec<String>,
    /// Allow child processes to read this file or directory, which the sandbox hides by default
    #[arg(long, value_name = "PATH")]
    pub readable: Vec<PathBuf>,
    /// Allow child processes to read and write this file or directory, or to use this socket
    #[arg(long, value_name = "PATH")]
    pub writable: Vec<PathBuf>,
    /// Disable the sandbox: child processes get your file and signal permissions
    #[arg(long)]
    pub no_sandbox: bool,
    /// Directory for slots and logs [default: ~/.local/state/gbfleet]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}
