//! All flag groups of a command that runs or inspects a wave.

use std::path::PathBuf;

use clap::Args;

use super::{
    checks::CheckOptions,
    delivery::{DeliveryOptions, LandFlag},
    fleet::{AttemptOptions, FleetOptions},
    limits::LimitOptions,
    location::{LocationOptions, WaveLocation},
    sandbox::SandboxOptions,
};
use crate::model::{LEDGER_VARIABLE, PLAN_WAVE, Variables};

/// The command that runs the wave, which determines where its seats come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunMode {
    /// The wave mints seats as required.
    Until,
    /// The wave uses only the seats in `--seats-file`.
    Up,
    /// An MCP client adds seats, and ends the wave by disconnecting.
    Mcp,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Items")]
pub struct ScopeOptions {
    /// Run only the items under this heading
    #[arg(long, value_name = "ID")]
    pub prd: Option<String>,
    /// Do not make items without `touches` or `after` wait for the items above them
    #[arg(long)]
    pub unordered: bool,
    /// File of minted seats, one enrolment code per line; - reads stdin
    #[arg(long, alias = "seats", value_name = "FILE", requires = "server")]
    pub seats_file: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct RunFlags {
    #[command(flatten)]
    location: LocationOptions,
    #[command(flatten)]
    scope: ScopeOptions,
    #[command(flatten)]
    delivery: DeliveryOptions,
    #[command(flatten)]
    fleet: FleetOptions,
    #[command(flatten)]
    attempts: AttemptOptions,
    #[command(flatten)]
    limits: LimitOptions,
    #[command(flatten)]
    checks: CheckOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

impl RunFlags {
    pub fn into_options(self, mode: RunMode, variables: Variables) -> RunOptions {
        let Self { location, scope, delivery, fleet, attempts, mut limits, checks, sandbox } = self;
        // Scripts for the Python gbfleet pass 0 for "no limit".
        for budget in [&mut limits.tokens.budget, &mut limits.tokens.hard_budget] {
            budget.take_if(|token_count| *token_count == 0);
        }
        let location = location.into_location(variables);
        RunOptions { location, mode, scope, delivery, fleet, attempts, limits, checks, sandbox }
    }
}

/// The parsed flags, with the command and its environment.
#[derive(Clone, Debug)]
pub struct RunOptions {
    pub location: WaveLocation,
    pub mode: RunMode,
    pub scope: ScopeOptions,
    pub delivery: DeliveryOptions,
    pub fleet: FleetOptions,
    pub attempts: AttemptOptions,
    pub limits: LimitOptions,
    pub checks: CheckOptions,
    pub sandbox: SandboxOptions,
}

impl RunOptions {
    /// Whether `--land` is `pr`, which is its default for a server and for issues.
    pub fn uses_pull_requests(&self) -> bool {
        self.delivery.land.map_or(self.location.has_remote_source(), |land| land == LandFlag::Pr)
    }

    /// Whether the wave pushes branches, provided that the repository has a remote.
    pub fn is_pushing(&self) -> bool {
        self.delivery.push || self.location.is_shared() || self.uses_pull_requests()
    }

    /// Whether `--merge` merges pull requests, as opposed to merging locally.
    pub fn merges_on_forge(&self) -> bool {
        self.delivery.merge && self.is_pushing()
    }

    /// The options of `gbfleet plan`: a local, unshared wave whose one job is neither verified nor reviewed.
    pub fn into_planning_options(mut self) -> Self {
        self.location.variables.remove(LEDGER_VARIABLE);
        Self {
            location: WaveLocation { wave: PLAN_WAVE.into(), ..self.location },
            scope: ScopeOptions { prd: None, ..self.scope },
            delivery: DeliveryOptions { land: Some(LandFlag::Branch), push: false, merge: false, ..self.delivery },
            attempts: AttemptOptions { candidates: 1, captain: false },
            checks: CheckOptions { no_verify: true, no_review: true, ..self.checks },
            ..self
        }
    }
}
