//! `gbfleet ship`: registers, lists and removes named repositories.

mod open;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::output::{print_json, print_line};
use crate::{
    config::{
        name_validation::{parse_plain_name, parse_wave_name},
        options::WaveLocation,
        ships::{Ship, ShipsFile},
    },
    model::{Error, IssueQuery, Result, Variables},
    repo::Repo,
    startup,
};

#[derive(Debug, Subcommand)]
pub(super) enum ShipCommand {
    /// Register a repository under a name, so that other backlogs can depend on its items
    #[command(after_help = "Example:\n  gbfleet ship add web ~/src/web --run 'npm run dev'")]
    Add(ShipAddArgs),
    /// List the ships
    #[command(after_help = "Example:\n  gbfleet ship list --json")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Unregister a ship. Its repository is not changed
    #[command(after_help = "Example:\n  gbfleet ship remove web")]
    Remove {
        /// Name of the ship
        name: String,
    },
    /// Open a ship in tmux, with the dashboard, a shell and its long-running commands
    #[command(after_help = "Example:\n  gbfleet ship open web")]
    Open(open::ShipOpenArgs),
}

#[derive(Debug, Args)]
pub(super) struct ShipAddArgs {
    /// Name of the ship, as used in `after: NAME#ID`
    #[arg(value_parser = parse_plain_name)]
    name: String,
    /// Path of the git checkout
    #[arg(value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// Backlog path, relative to the root of the checkout [default: auto-detected]
    #[arg(long, value_name = "PATH")]
    backlog: Option<PathBuf>,
    /// Wave name: work lands on gbfleet/NAME [default: wave]
    #[arg(long, value_name = "NAME", value_parser = parse_wave_name)]
    wave: Option<String>,
    /// Long-running command for `ship open` to start
    #[arg(long, value_name = "CMD")]
    run: Vec<String>,
}

pub(super) fn run_ship_command(command: ShipCommand, variables: Variables) -> Result<i32> {
    let file = ShipsFile::load_file()?;
    match command {
        ShipCommand::Add(arguments) => {
            let ship = arguments.into_ship(&variables)?;
            file.add_ship(&ship)?;
            print_line(&format!(
                "added the ship {} at {} to {}",
                ship.name,
                ship.path.display(),
                file.path().display()
            ));
        }
        ShipCommand::List { json } => print_ships(&file, json, &variables),
        ShipCommand::Remove { name } => {
            file.remove_ship(&name)?;
            print_line(&format!("removed the ship {name} from {}", file.path().display()));
        }
        ShipCommand::Open(arguments) => arguments.open_session(&file, &variables)?,
    }
    Ok(0)
}

impl ShipAddArgs {
    fn into_ship(self, variables: &Variables) -> Result<Ship> {
        if self.backlog.as_ref().is_some_and(|backlog| IssueQuery::from_backlog_argument(backlog, None).is_some()) {
            let hint = "Pass a file or a directory to --backlog";
            return Err(Error::config("a ship cannot use issues as its backlog", hint));
        }
        let mut ship = Ship::new(self.name, Repo::discover(&self.directory, variables)?.root().to_owned());
        (ship.backlog, ship.run, ship.wave) = (self.backlog, self.run, self.wave.unwrap_or(ship.wave));
        read_backlog_name(&ship, variables).map(|_| ship)
    }
}

/// Fails if the ship's backlog cannot be parsed.
fn read_backlog_name(ship: &Ship, variables: &Variables) -> Result<String> {
    let project = startup::load_project(&WaveLocation::from_ship(ship, variables))?;
    Ok(project.backlog.map_or_default(|backlog| backlog.name().to_owned()))
}

fn print_ships(file: &ShipsFile, is_json: bool, variables: &Variables) {
    let ships = file.ships().iter().map(|ship| (ship, read_backlog_name(ship, variables)));
    if is_json {
        let rows = ships.map(|(Ship { name, path, wave, run, .. }, backlog)| {
            let (backlog, error) = (backlog.as_ref().ok(), backlog.as_ref().err().map(Error::to_string));
            json!({"name": name, "path": path, "backlog": backlog, "wave": wave, "run": run, "problem": error})
        });
        return print_json(&json!({"ships": Vec::from_iter(rows)}));
    }
    if let Err(error) = file.require_ships() {
        return print_line(&error.to_string());
    }
    let width = file.ships().iter().map(|ship| ship.name.len()).max().unwrap_or(0);
    for (ship, backlog) in ships {
        let backlog = backlog.unwrap_or_else(|error| format!("cannot be read: {}", error.message));
        print_line(&format!("{:<width$}  {}  {backlog}", ship.name, ship.path.display()));
    }
}
