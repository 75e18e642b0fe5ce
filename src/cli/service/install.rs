//! `gbfleet service install`: validates the arguments of `until`, then writes and starts the unit.

use std::{path::Path, time::Duration};

use clap::{Args, parser::ValueSource};

use super::{
    host::{ServiceHost, write_private_file},
    saved_environment::SavedEnvironment,
};
use crate::{
    cli::{
        event_sinks::NOTIFY_VARIABLE,
        output::{print_line, print_notice, write_stdout},
        process::{block_on, get_executable_path},
        until::{UntilArgs, parse_until_arguments},
    },
    config::{
        name_validation::parse_plain_name,
        options::{RunMode, RunOptions},
        units::parse_duration,
    },
    model::{Error, ErrorKind, LEDGER_VARIABLE, Result, Variables},
    ships, startup,
};

pub(super) const DEFAULT_SERVICE_NAME: &str = "drain";

#[derive(Debug, Args)]
pub(crate) struct ServiceInstallArgs {
    /// Name of the service. An existing service with this name is replaced
    #[arg(long, default_value = DEFAULT_SERVICE_NAME, value_parser = parse_plain_name)]
    name: String,
    /// Delay between waves
    #[arg(long, value_name = "TIME", default_value = "300", value_parser = parse_duration)]
    every: Duration,
    /// Also save this environment variable, for example for a custom command that the wave runs
    #[arg(long, value_name = "NAME")]
    keep_env: Vec<String>,
    /// Print the unit, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Arguments of `gbfleet until`, including --repo or --all
    #[arg(last = true, required = true, value_name = "UNTIL-ARGS")]
    arguments: Vec<String>,
}

impl ServiceInstallArgs {
    pub(super) fn install_service(self, host: &ServiceHost, variables: &Variables) -> Result<i32> {
        let (name, manager) = (&*self.name, host.manager());
        let (unit_path, environment_path) = (manager.get_unit_path(name), host.get_environment_path(name));
        let waves = self.validate_waves(variables)?;
        let saved_variables = waves.iter().flat_map(|options| options.location.variables.clone()).collect();
        let environment = SavedEnvironment::from_current_directory(saved_variables)?;
        let unit = manager.render_unit(name, &self.build_command_line(&environment_path)?, self.every.as_secs().max(1));
        host.is_installed(name)?;
        if waves.iter().any(|options| options.limits.tokens.daily_budget.is_none()) {
            print_notice("warning: limits reset for each wave, so only --daily-budget limits a service's total spend");
        }
        let (shown_path, names) = (environment_path.display(), environment.list_variable_names().join(" "));
        if self.dry_run {
            print_notice(&format!("{shown_path} would store the values of {names}\n{} would be:", unit_path.display()));
            write_stdout(&unit);
            return Ok(0);
        }
        write_private_file(&environment_path, &environment.to_json()?)?;
        write_private_file(&unit_path, &unit)?;
        print_line(&format!("{shown_path} stores the values of {names}\n{} is the unit", unit_path.display()));
        manager.start_service(name)?;
        let exit_code = host.print_state(name);
        print_line(manager.describe_availability());
        Ok(exit_code)
    }

    /// Returns the options of each wave that the service runs, validated with only the variables that it will have.
    fn validate_waves(&self, variables: &Variables) -> Result<Vec<RunOptions>> {
        let until = self.parse_arguments(variables)?;
        let options = until.flags.into_options(RunMode::Until, variables.clone());
        if options.scope.seats_file.as_deref() == Some(Path::new("-")) {
            return Err(Error::config("--seats-file -: a service has no stdin", "Pass a file path"));
        }
        let extra_names = [&self.keep_env[..], &[NOTIFY_VARIABLE.into()]].concat();
        let mut waves = if until.all { ships::list_ship_options(&options)? } else { vec![options] };
        for options in &mut waves {
            options.location.variables = startup::select_required_variables(options, &extra_names)?;
            block_on(startup::validate_startup(options.clone()))?;
        }
        Ok(waves)
    }

    /// Rejects arguments that a service cannot use, and secrets: other users can read a unit's command line.
    fn parse_arguments(&self, variables: &Variables) -> Result<UntilArgs> {
        if self.keep_env.iter().any(|name| !variables.contains_key(name)) {
            // The value is not quoted, because it could be `NAME=secret`.
            let hint = "Export the variable, and pass only its name";
            return Err(Error::config("--keep-env names a variable that is not set", hint));
        }
        if self.arguments.iter().any(|argument| startup::contains_credential(argument, variables)) {
            let message = "an argument contains a credential, which the unit would expose to other users";
            return Err(Error::config(message, "Export it, and pass the variable's name to --pass-env or --keep-env"));
        }
        let (until, matches) = parse_until_arguments(&self.arguments)?;
        let is_given = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
        if !is_given("repo") && !is_given("all") {
            let hint = "Add --repo DIR or --all after `--`";
            return Err(Error::config("a service requires an explicit repository", hint));
        }
        if let Some(id) = ["dry_run", "detach"].into_iter().find(|id| is_given(id)) {
            let message = format!("--{} cannot be used in a service", id.replace('_', "-"));
            return Err(Error::from_message(ErrorKind::Config, message));
        }
        let has_ledger_url = self.arguments.iter().any(|argument| argument.starts_with("--ledger"));
        let (flag, variable) = match (has_ledger_url, until.output.sinks.has_webhook()) {
            (true, _) => ("--ledger", LEDGER_VARIABLE),
            (false, true) => ("--notify", NOTIFY_VARIABLE),
            (false, false) => return Ok(until),
        };
        let message = format!("the unit would expose the URL of {flag} to other users");
        Err(Error::config(message, format_args!("Export it as {variable} instead")))
    }

    fn build_command_line(&self, environment_path: &Path) -> Result<Vec<String>> {
        let (program, environment_path) = (get_executable_path()?, environment_path.display().to_string());
        let prefix = [program, "service".into(), "run".into(), environment_path, "--".into()];
        let command_line = [&prefix[..], &self.arguments].concat();
        // XML cannot represent the other control characters.
        let is_unsupported = |c: char| c.is_control() && !"\t\n\r".contains(c);
        match command_line.iter().find(|argument| argument.contains(is_unsupported)) {
            Some(argument) => Err(Error::config(format!("{argument:?} contains a control character"), "Remove it")),
            None => Ok(command_line),
        }
    }
}
