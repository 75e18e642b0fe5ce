//! The flags of a wave. Each is declared once, in a group that derives `clap::Args`.
//!
//! A value parser checks one flag. `startup::validate_options` checks combinations of flags.

mod checks;
mod delivery;
mod fleet;
mod limits;
mod location;
mod run;
mod sandbox;

pub use delivery::LandFlag;
pub use fleet::{AgentOptions, FleetOptions};
pub use limits::{BudgetOptions, parse_worker_count};
pub use location::{CheckoutOptions, LocationOptions, WaveLocation};
pub use run::{RunFlags, RunMode, RunOptions};
pub use sandbox::SandboxOptions;
