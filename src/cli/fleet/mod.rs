//! `gbfleet fleet`: the subcommands that read and change `fleet.toml`.

mod account;
mod context;
mod edit;
mod init;
mod inspect;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use self::context::FleetCommandContext;
use crate::{
    config::options::WaveLocation,
    model::{Result, RouteTarget, Variables},
};

#[derive(Debug, Args)]
pub(super) struct FleetArgs {
    /// Path of the git checkout. Its fleet.toml, if any, replaces the user's
    #[arg(long, value_name = "DIR", default_value = ".", global = true)]
    repo: PathBuf,
    #[command(subcommand)]
    command: FleetCommand,
}

#[derive(Debug, Subcommand)]
enum FleetCommand {
    /// Generate fleet.toml from the installed CLIs and the exported API keys
    Init(init::FleetInitArgs),
    /// List the providers, their states and the routing rules
    #[command(alias = "status")]
    List,
    /// Enable a provider, and clear its recorded errors and usage limits
    Enable {
        #[arg(value_name = "PROVIDER[@ACCOUNT]")]
        provider: String,
    },
    /// Disable a provider for all steps
    Disable { provider: String },
    /// Set whether a provider builds items that match no routing rule
    SetDefault {
        provider: String,
        #[arg(value_parser = ["on", "off"])]
        setting: String,
    },
    /// Set a provider's model, or route a category of work to that model
    SetModel {
        provider: String,
        model: String,
        /// Tier, task kind or step to route to the model
        #[arg(long = "for", value_name = "WORK")]
        work: Option<String>,
    },
    /// Show which provider an item or task is routed to, and why the others are excluded
    Route(Box<inspect::RouteArgs>),
    /// Open fleet.toml in your editor. Invalid changes are not saved
    Edit,
    /// Check fleet.toml, each provider and the order of judges
    Doctor,
    /// Manage the accounts that providers authenticate with
    #[command(subcommand)]
    Account(account::AccountCommand),
}

pub(super) async fn run_fleet_command(arguments: FleetArgs, variables: Variables) -> Result<i32> {
    let context = FleetCommandContext::new(WaveLocation::new(arguments.repo, variables))?;
    let paths = &context.paths;
    match arguments.command {
        FleetCommand::Init(arguments) => init::run_init(&context, &arguments)?,
        FleetCommand::List => inspect::print_providers(&context)?,
        FleetCommand::Enable { provider } => edit::enable_provider(paths, &RouteTarget::from_text(&provider))?,
        FleetCommand::Disable { provider } => edit::set_provider_key(paths, &provider, &[], "enabled", false)?,
        FleetCommand::SetDefault { provider, setting } => {
            edit::set_provider_key(paths, &provider, &[], "default", setting == "on")?
        }
        FleetCommand::SetModel { provider, model, work } => edit::set_model(paths, &provider, &model, work)?,
        FleetCommand::Route(arguments) => return inspect::print_route(&context, *arguments).await,
        FleetCommand::Edit => edit::run_editor(paths, &context.location.variables)?,
        FleetCommand::Doctor => return Ok(inspect::run_doctor(&context)),
        FleetCommand::Account(command) => account::run_account_command(paths, command)?,
    }
    Ok(0)
}
