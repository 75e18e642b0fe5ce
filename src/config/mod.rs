//! The user's configuration: option values, configuration files, and defaults inferred from the project.

mod directories;
pub mod fleet;
pub mod gbagent;
mod infer;
pub mod matrix;
mod mcp_credentials;
pub mod mcp_servers;
pub mod name_validation;
pub(crate) mod options;
mod project;
pub mod provider_health;
pub mod seats;
pub mod ships;
pub mod toml_document;
pub mod toml_editing;
pub mod units;

pub use directories::find_user_directories;
pub use infer::{InferredCommands, ProjectFiles, infer_commands};
pub use project::{PROJECT_FILE, ProjectConfig};
