//! The checkout and the fleet files that a `gbfleet fleet` subcommand operates on.

use jiff::Timestamp;

use crate::{
    config::{
        fleet::FleetPaths,
        options::{AgentOptions, FleetOptions, WaveLocation},
    },
    fleet::{self, AgentCommand, ResolvedFleet},
    model::Result,
    repo::Repo,
    startup,
    vendor::VENDORS,
};

pub(super) struct FleetCommandContext {
    pub(super) location: WaveLocation,
    /// `None` outside a repository.
    pub(super) repo: Option<Repo>,
    pub(super) paths: FleetPaths,
}

impl FleetCommandContext {
    pub fn new(location: WaveLocation) -> Result<Self> {
        let repo = startup::discover_repo(&location).ok();
        Ok(Self { paths: fleet::locate_fleet_files(repo.as_ref().map(|repo| repo.root()))?, location, repo })
    }

    pub fn resolve_fleet(&self, options: &FleetOptions) -> Result<ResolvedFleet> {
        let root = self.repo.as_ref().map(|repo| repo.root());
        fleet::resolve_fleet(options, &[], root, &self.location.variables, Timestamp::now())
    }

    /// `None` if the CLI of `adapter` is not installed.
    pub fn find_cli(&self, adapter: &str) -> Option<AgentCommand> {
        let options = AgentOptions { adapter: Some(adapter.into()), ..AgentOptions::default() };
        AgentCommand::from_options(&options, &self.location.variables, &[]).ok()
    }

    /// The names of the verified agent CLIs on `PATH`.
    pub fn list_installed_clis(&self) -> impl Iterator<Item = &'static str> {
        let clis =
            VENDORS.iter().filter(|vendor| vendor.program.is_some() && !vendor.is_built_in && vendor.is_verified);
        clis.map(|vendor| vendor.name).filter(|name| self.find_cli(name).is_some())
    }
}
