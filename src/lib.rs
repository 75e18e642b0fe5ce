//! gbfleet: a deterministic wave supervisor. `docs/architecture.md` says where a change goes.
//!
//! The library serves the binaries and their tests. The command line is the public interface.

pub mod agent;
pub mod backlog;
pub mod child;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod control;
pub mod driver;
pub mod fleet;
pub mod forge;
pub mod gc;
pub mod ledger;
pub mod mcp;
pub mod model;
pub mod prompt;
pub mod query;
pub mod repo;
pub mod sandbox;
pub mod ships;
pub mod source;
pub mod startup;
pub mod util;
pub mod vendor;
pub mod view;
pub mod wave;
