//! Turns flags and provider configuration into the fleet that the core routes among, and a command for each account.

mod agent_command;
mod agent_environment;
mod builder;
mod cli_detection;
mod provider_selection;
mod resolved;

pub(crate) use agent_command::{AgentCommand, AgentSettings};
pub(crate) use builder::{locate_fleet_files, resolve_fleet};
pub(crate) use resolved::ResolvedFleet;
