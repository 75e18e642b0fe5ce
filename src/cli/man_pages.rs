//! `gbfleet completions` and `gbfleet man`, generated from the clap definitions.

use std::{fs, path::PathBuf};

use clap::{Args, Command};
use clap_complete::Shell;

use super::output::write_stdout;
use crate::{
    model::{Error, PathContext, Result},
    util::text::find_closest_match,
};

#[derive(Debug, Args)]
pub(super) struct CompletionsArgs {
    /// Shell to generate the script for
    shell: Shell,
}

#[derive(Debug, Args)]
pub(super) struct ManArgs {
    /// Command whose page to print, such as `ship add` [default: the overview]
    #[arg(value_name = "COMMAND")]
    command_path: Vec<String>,
    /// Write every page to this directory
    #[arg(long = "dir", value_name = "DIR", conflicts_with = "command_path")]
    output_directory: Option<PathBuf>,
}

pub(super) fn print_completions(CompletionsArgs { shell }: CompletionsArgs, mut root: Command) -> i32 {
    // Buffered, because the generator panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut root, "gbfleet", &mut script);
    write_stdout(&String::from_utf8_lossy(&script));
    0
}

pub(super) fn run_man(ManArgs { command_path, output_directory }: ManArgs, root: Command) -> Result<i32> {
    if let Some(directory) = output_directory {
        let result = fs::create_dir_all(&directory).and_then(|()| clap_mangen::generate_to(root, &directory));
        return result.with_path(&directory).map(|()| 0);
    }
    let mut root = root.disable_help_subcommand(true);
    root.build();
    let command = command_path.iter().try_fold(&root, |parent, name| {
        parent.find_subcommand(name).ok_or_else(|| {
            let closest = find_closest_match(name, parent.get_subcommands().map(Command::get_name));
            let hint = closest.map_or("See `gbfleet --help`".into(), |closest| format!("Did you mean {closest}?"));
            Error::config(format_args!("{} has no command {name:?}", parent.get_name()), hint)
        })
    })?;
    let mut page = Vec::new();
    clap_mangen::Man::new(command.clone()).render(&mut page).map_err(Error::internal)?;
    write_stdout(&String::from_utf8_lossy(&page));
    Ok(0)
}
