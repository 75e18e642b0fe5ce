//! The item source for a Graphban server. It supports the older and the newer generation of the server's protocol.
//!
//! The supervisor holds the API key and makes the calls for every seat. A child reaches the server only through the
//! relay, which restricts it to its own seat and item. `source.rs` assembles the parts.

mod allocation;
mod capabilities;
mod claim;
mod client;
mod clusters;
mod item_parser;
mod item_writer;
mod json;
mod leases;
mod listing;
mod preferences;
mod registration;
mod relay;
mod relay_tools;
mod reservation;
mod reviews;
mod seat_allocator;
mod seats;
mod source;

pub use capabilities::GraphbanServer;
pub(crate) use source::{GraphbanOptions, GraphbanSource};
