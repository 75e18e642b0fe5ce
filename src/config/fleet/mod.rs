//! `fleet.toml`. The user's file defines providers and accounts. A project's file can only select among them.

mod entries;
mod parse;
mod paths;
pub mod token;

pub use entries::{AccountEntry, FleetFile, ProviderDefinition, ProviderEntry};
pub use paths::FleetPaths;

pub const FLEET_FILE: &str = "fleet.toml";
