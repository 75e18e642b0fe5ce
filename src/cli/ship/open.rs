//! `gbfleet ship open`: creates a tmux session for a ship from the user's window template.

use std::{io::IsTerminal, path::Path};

use clap::Args;

use crate::{
    cli::{
        external_program::ExternalProgram, output::print_line, process::get_executable_path, wave_report::format_flags,
    },
    config::{
        options::WaveLocation,
        ships::{DASHBOARD_PANE, Ship, ShipsFile, TmuxWindow},
    },
    model::{Error, Result, Variables},
    repo::Repo,
    startup,
};

/// Starts a shell when the command exits or is interrupted, so that its output stays visible.
const RUN_THEN_SHELL_SCRIPT: &str = r#"trap : INT; sh -c "$1"; exec "${SHELL:-sh}""#;

#[derive(Debug, Args)]
pub(crate) struct ShipOpenArgs {
    /// Name of the ship [default: the ship that contains the current directory]
    name: Option<String>,
    /// Create the session without attaching to it
    #[arg(long)]
    detach: bool,
}

impl ShipOpenArgs {
    pub(super) fn open_session(self, file: &ShipsFile, variables: &Variables) -> Result<()> {
        let ship =
            self.name.as_deref().map_or_else(|| find_current_ship(file, variables), |name| file.find_ship(name))?;
        let location = WaveLocation::from_ship(ship, variables);
        startup::discover_repo(&location)?;
        let tmux = ExternalProgram::find_on_path("tmux", variables)
            .ok_or(Error::config("tmux is not on PATH", "Install tmux"))?;
        let program = shlex::try_quote(&get_executable_path()?).map_err(Error::internal)?.into_owned();
        let session = TmuxSession {
            tmux,
            name: format!("gbfleet-{}", ship.name),
            directory: escape_tmux_formats(&ship.path.to_string_lossy()),
            dashboard_command: format!("{program} status --watch{}", format_flags(location.to_flags())),
        };
        // Without `=`, tmux matches the name as a prefix.
        let target = format!("={}", session.name);
        if session.run_tmux(&["has-session", "-t", &target]).is_err() {
            session.create_windows(&file.list_windows(ship))?;
        }
        if self.detach || !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() {
            print_line(&format!("the ship {} is open: tmux attach -t {}", ship.name, session.name));
            return Ok(());
        }
        let subcommand = if variables.contains_key("TMUX") { "switch-client" } else { "attach-session" };
        session.tmux.replace_process(&[subcommand, "-t", &target])
    }
}

fn find_current_ship<'a>(file: &'a ShipsFile, variables: &Variables) -> Result<&'a Ship> {
    let root = Repo::discover(Path::new("."), variables).ok().map(|repo| repo.root().to_owned());
    let ship = file.require_ships()?.iter().find(|ship| root.as_ref().is_some_and(|root| ship.has_root(root)));
    ship.ok_or(Error::config("the current directory is not in a ship", "Pass a name from `gbfleet ship list`"))
}

struct TmuxSession {
    tmux: ExternalProgram,
    name: String,
    directory: String,
    dashboard_command: String,
}

impl TmuxSession {
    fn run_tmux(&self, arguments: &[&str]) -> Result<String> {
        // tmux treats a trailing semicolon as a command separator.
        let escape = |text: &&str| text.strip_suffix(';').map_or(text.to_string(), |prefix| format!("{prefix}\\;"));
        let arguments = Vec::from_iter(arguments.iter().map(escape));
        self.tmux.capture_stdout(&Vec::from_iter(arguments.iter().map(String::as_str)))
    }

    /// Runs the tmux command in `tmux_arguments`, which creates a pane. Returns the pane's id.
    fn start_pane(&self, tmux_arguments: &[&str], pane_command: &str) -> Result<String> {
        let command = pane_command.replace(DASHBOARD_PANE, &self.dashboard_command);
        let program =
            if command.trim().is_empty() { &[][..] } else { &["sh", "-c", RUN_THEN_SHELL_SCRIPT, "sh", &command] };
        self.run_tmux(&[tmux_arguments, &["-P", "-F", "#{pane_id}", "-c", &self.directory], program].concat())
    }

    fn create_windows(&self, windows: &[TmuxWindow]) -> Result<()> {
        let (target, mut session_pane) = (format!("={}:", self.name), None);
        let result = windows.iter().try_for_each(|TmuxWindow { name, layout, panes }| {
            let name = escape_tmux_formats(name);
            // The size applies until a client attaches, and is large enough for every split.
            let tmux_arguments = match session_pane {
                None => &["new-session", "-d", "-s", &self.name, "-x", "200", "-y", "50", "-n", &name][..],
                Some(_) => &["new-window", "-d", "-t", &target, "-n", &name],
            };
            let first_pane = self.start_pane(tmux_arguments, &panes[0])?;
            session_pane.get_or_insert(first_pane.clone());
            let mut last_pane = first_pane.clone();
            panes[1..].iter().try_for_each(|command| {
                last_pane = self.start_pane(&["split-window", "-d", "-t", &last_pane], command)?;
                self.run_tmux(&["select-layout", "-t", &first_pane, layout]).map(drop)
            })
        });
        // Remove an incomplete session, which the next `ship open` would reuse.
        if let Some(pane) = session_pane.filter(|_| result.is_err())
            && let Err(error) = self.run_tmux(&["kill-session", "-t", &pane])
        {
            tracing::debug!(%error, "failed to remove an incomplete tmux session");
        }
        result
    }
}

/// tmux expands formats in directories and window names, and `#(…)` would run a command.
fn escape_tmux_formats(text: &str) -> String {
    text.replace('#', "##")
}
