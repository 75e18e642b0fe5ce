//! `gbfleet service`: a user-level systemd or launchd unit that runs `until` periodically.
//!
//! The unit contains only arguments. It starts `service run`, which reads the variables from a private file.

mod host;
mod install;
mod launchd;
mod manager;
mod saved_environment;
mod systemd;

use std::path::PathBuf;

use clap::Subcommand;

use self::{
    host::ServiceHost,
    install::{DEFAULT_SERVICE_NAME, ServiceInstallArgs},
    saved_environment::SavedEnvironment,
};
use crate::{
    config::name_validation::parse_plain_name,
    model::{Result, Variables},
};

#[derive(Debug, Subcommand)]
pub(super) enum ServiceCommand {
    /// Validate the arguments, then write the unit and start it
    #[command(after_help = "Example:\n  gbfleet service install --every 15m -- --repo . --daily-budget 20M")]
    Install(ServiceInstallArgs),
    /// Show each service's state and the exit code of its last wave
    #[command(after_help = "Example:\n  gbfleet service status")]
    Status {
        /// Show only this service
        #[arg(long, value_parser = parse_plain_name)]
        name: Option<String>,
    },
    /// Stop a service, and remove its unit and its saved environment
    #[command(after_help = "Example:\n  gbfleet service uninstall --name drain")]
    Uninstall {
        /// Name of the service
        #[arg(long, default_value = DEFAULT_SERVICE_NAME, value_parser = parse_plain_name)]
        name: String,
    },
    /// Entry point of a unit
    #[command(hide = true)]
    Run {
        environment_file: PathBuf,
        #[arg(last = true)]
        arguments: Vec<String>,
    },
}

pub(super) fn run_service_command(command: ServiceCommand, variables: Variables) -> Result<i32> {
    let detect_host = || ServiceHost::detect_manager(&variables);
    match command {
        ServiceCommand::Install(arguments) => arguments.install_service(&detect_host()?, &variables),
        ServiceCommand::Status { name } => detect_host()?.print_status(name),
        ServiceCommand::Uninstall { name } => detect_host()?.uninstall_service(&name),
        ServiceCommand::Run { environment_file, arguments } => {
            SavedEnvironment::from_file(&environment_file)?.exec_until(&arguments, &variables)
        }
    }
}
