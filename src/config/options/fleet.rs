//! Flags that select agents and models.

use std::path::PathBuf;

use clap::Args;

use crate::model::{RouteTarget, Tier, from_wire_name};

/// The program that runs a job.
#[derive(Clone, Debug, Default, Args)]
pub struct AgentOptions {
    /// Agent CLI or fleet.toml provider that builds [default: the fleet's, or the only installed CLI]
    #[arg(long, value_name = "NAME")]
    pub adapter: Option<String>,
    /// Path of the adapter's executable [default: found on PATH]
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,
    /// Model to request from the adapter [default: the CLI's default]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Declare that CMD prints its token usage, so that a budget can be enforced
    #[arg(long, requires = "command")]
    pub reports_usage: bool,
    /// Enable the agent CLI's debug log, if it has one
    #[arg(long)]
    pub debug: bool,
    /// Custom agent command: it reads the prompt from stdin and prints its final message to stdout
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<String>,
}

impl AgentOptions {
    /// Whether `--adapter`, `--binary` or a custom command is given.
    pub fn is_specified(&self) -> bool {
        self.adapter.is_some() || self.binary.is_some() || !self.command.is_empty()
    }
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Agents")]
pub struct FleetOptions {
    #[command(flatten)]
    pub agent: AgentOptions,
    /// Route a tier to a provider, for example frontier=claude:opus
    #[arg(long = "tier", value_name = "TIER=ADAPTER[:MODEL]", value_parser = parse_tier_rule)]
    pub tiers: Vec<(Tier, RouteTarget)>,
    /// Override every item's tier: cheap or frontier
    #[arg(long = "request", value_name = "TIER", value_parser = parse_tier)]
    pub requested_tier: Option<Tier>,
    /// Model matrix file [default: the built-in matrix, used when a tier is requested]
    #[arg(long, value_name = "PATH")]
    pub matrix: Option<PathBuf>,
    /// Ignore fleet.toml
    #[arg(long)]
    pub no_fleet: bool,
    /// Without `fleet.toml` or `--adapter`, adds every CLI in the matrix as a non-default provider. `--matrix` implies it.
    #[arg(skip)]
    pub allows_any_cli: bool,
}

impl FleetOptions {
    /// Whether a CLI that only the matrix lists may be a provider.
    pub fn allows_any_cli(&self) -> bool {
        self.allows_any_cli || self.matrix.is_some()
    }
}

#[derive(Clone, Copy, Debug, Args)]
#[command(next_help_heading = "Agents")]
pub struct AttemptOptions {
    /// Build N candidates per item, and land the best
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=8))]
    pub candidates: u32,
    /// Run one frontier-model job per parked item to decide how to proceed
    #[arg(long)]
    pub captain: bool,
}

fn parse_tier(text: &str) -> Result<Tier, &'static str> {
    from_wire_name(text).ok_or("expected cheap or frontier")
}

fn parse_tier_rule(text: &str) -> Result<(Tier, RouteTarget), &'static str> {
    let rule = text.split_once('=').map(|(tier, target)| (tier, RouteTarget::from_text(target)));
    let (tier, target) = rule
        .filter(|(_, target)| !target.provider.is_empty())
        .ok_or("expected TIER=ADAPTER[:MODEL], such as cheap=claude:sonnet")?;
    Ok((parse_tier(tier)?, target))
}
