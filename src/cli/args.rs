//! The list of commands. Each command's module declares its arguments; `config::options` has the flags of a wave.

use clap::{Parser, Subcommand};

use super::{add, control, demo, detach, fleet, gc, items, man_pages, plan, query, service, ship, until};
use crate::config::options::{CheckoutOptions, LocationOptions, RunFlags};

/// Drains a backlog with coding agents, each in its own worktree, then checks, reviews and lands their work.
#[derive(Debug, Parser)]
#[command(name = "gbfleet", version, max_term_width = 100, args_override_self = true)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) command: CliCommand,
}

#[derive(Debug, Subcommand)]
pub(super) enum CliCommand {
    /// Run a wave until no runnable item remains or a limit is reached
    #[command(after_help = "Example:\n  gbfleet until --prd AUTH --budget 5M")]
    Until(Box<until::UntilArgs>),
    /// Run one wave on a Graphban server, using the seats in a file
    #[command(after_help = "Example:\n  gbfleet up --server URL --seats-file seats.txt --adapter claude")]
    Up(Box<until::UpArgs>),
    /// Show the items that need input, are running or are held, and the token usage
    #[command(after_help = "Example:\n  gbfleet status --watch")]
    Status(query::StatusArgs),
    /// Show an item's attempts, checks and verdicts, and why it is not running
    #[command(after_help = "Example:\n  gbfleet show A2")]
    Show(query::ShowArgs),
    /// Print the messages and tool calls of an item's agents
    #[command(after_help = "Example:\n  gbfleet logs A2 -f")]
    Logs(query::LogsArgs),
    /// Print an item's changes as a patch
    #[command(after_help = "Example:\n  gbfleet diff A2")]
    Diff(query::ItemArgs),
    /// Generate a wave's report as text, Markdown, JSON or HTML
    #[command(after_help = "Example:\n  gbfleet report --html wave.html")]
    Report(query::ReportArgs),
    /// Compare providers and models by tokens, time and first-attempt success rate
    #[command(after_help = "Example:\n  gbfleet stats --json")]
    Stats(query::StatsArgs),
    /// List the items in the backlog
    #[command(after_help = "Example:\n  gbfleet items --json")]
    Items(items::ItemsArgs),
    /// Append an item to the backlog
    #[command(after_help = "Example:\n  gbfleet add \"Add the login form\" --after A1 --touches src/login.rs")]
    Add(add::AddArgs),
    /// Write the inferred backlog path, setup command and verify command to gbfleet.toml
    #[command(after_help = "Example:\n  gbfleet init")]
    Init(CheckoutOptions),
    /// Reset parked items, so that each gets three more attempts
    #[command(after_help = "Example:\n  gbfleet retry A2")]
    Retry(control::ItemIdsArgs),
    /// Send a message to an item's next job, or answer its question
    #[command(after_help = "Example:\n  gbfleet say A2 \"Use the v2 endpoint\"")]
    Say(control::SayArgs),
    /// Stop the given items, or the whole wave. All work is saved
    #[command(after_help = "Example:\n  gbfleet stop A2")]
    Stop(control::StopArgs),
    /// Stop starting jobs. Running jobs continue
    #[command(after_help = "Example:\n  gbfleet pause")]
    Pause(LocationOptions),
    /// Resume a paused wave
    #[command(after_help = "Example:\n  gbfleet resume")]
    Resume(LocationOptions),
    /// Change the running wave's worker count or budget
    #[command(after_help = "Example:\n  gbfleet set --max-workers 8 --budget 10M")]
    Set(control::SetArgs),
    /// Wait for the running wave, print its report and exit with its exit code
    #[command(after_help = "Example:\n  gbfleet until --detach && gbfleet wait")]
    Wait(detach::WaitArgs),
    /// Use a model to generate a backlog from a specification, or to order an existing one
    #[command(after_help = "Example:\n  gbfleet plan SPEC.md")]
    Plan(Box<plan::PlanArgs>),
    /// Allow pushing work that changes CI or gbfleet settings, or appears to add a credential
    #[command(after_help = "Example:\n  gbfleet approve A2")]
    Approve(control::ItemIdsArgs),
    /// Check whether a wave with these flags can start
    #[command(after_help = "Example:\n  gbfleet doctor --adapter claude")]
    Doctor(Box<RunFlags>),
    /// Configure providers, accounts and models
    #[command(after_help = "Example:\n  gbfleet fleet init")]
    Fleet(Box<fleet::FleetArgs>),
    /// Serve these commands as MCP tools on stdio
    #[command(after_help = "Example:\n  gbfleet mcp --budget 5M")]
    Mcp(Box<RunFlags>),
    /// List the skills and MCP servers that each installed CLI would load
    #[command(after_help = "Example:\n  gbfleet surface --server URL --project demo")]
    Surface(LocationOptions),
    /// Remove idle slots, old logs, and branches whose work has landed
    #[command(after_help = "Example:\n  gbfleet gc --dry-run")]
    Gc(gc::GcArgs),
    /// Run a small wave in a temporary repository
    #[command(after_help = "Example:\n  gbfleet demo --adapter claude")]
    Demo(demo::DemoArgs),
    /// Register the repositories that `until --all` runs, and open one in tmux
    #[command(subcommand, after_help = "Example:\n  gbfleet ship add api ~/src/api")]
    Ship(ship::ShipCommand),
    /// Run `until` periodically under systemd or launchd
    #[command(subcommand, after_help = "Example:\n  gbfleet service install -- --repo . --daily-budget 20M")]
    Service(service::ServiceCommand),
    /// Print a shell completion script
    #[command(after_help = "Example:\n  gbfleet completions fish >~/.config/fish/completions/gbfleet.fish")]
    Completions(man_pages::CompletionsArgs),
    /// Print one man page, or write all of them to a directory
    #[command(after_help = "Example:\n  gbfleet man --dir ~/.local/share/man/man1")]
    Man(man_pages::ManArgs),
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn argument_definitions_are_consistent() {
        Cli::command().debug_assert();
    }
}
