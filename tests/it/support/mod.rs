//! Fixtures and mock servers. This module contains no tests.

mod cluster_fixture;
mod fixture;
mod graphban_fixture;
mod loopback_server;
mod mcp_client;
mod mock_forge;
mod mock_graphban;
mod mock_model;
mod postgres;
mod scenarios;
mod wait;

pub use cluster_fixture::{ClusterFixture, Database};
pub use fixture::*;
pub use graphban_fixture::{ALL_GENERATIONS, EXPORT_SEAT_SCRIPT, GraphbanFixture};
pub use loopback_server::LoopbackServer;
pub use mcp_client::McpClient;
pub use mock_forge::MockForge;
pub use mock_graphban::{API_KEY, Fault, Generation, MockGraphban};
pub use mock_model::{MockModel, Reply};
pub use postgres::PASSWORD;
pub use scenarios::*;
pub use wait::wait_until;
