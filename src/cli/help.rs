//! The top-level `--help` page. It lists commands under several headings, which clap does not support.

use clap::{Command, builder::styling::Style};

/// Each heading with its commands. An unlisted command goes under the last heading.
const COMMAND_GROUPS: [(&str, &str); 5] = [
    ("Getting started", "demo doctor until status show"),
    ("Backlog", "items add plan init"),
    ("Inspection", "logs diff report stats wait"),
    ("Control", "say retry approve stop pause resume set"),
    ("Configuration and services", "fleet ship service mcp up surface gc completions man"),
];

/// Returns `root` with a help template that groups its subcommands.
pub(super) fn group_subcommands(root: Command) -> Command {
    let mut commands = Vec::from_iter(root.get_subcommands().filter(|command| !command.is_hide_set()));
    commands.sort_by_key(|command| find_position(command));
    let (heading, bold) = (Style::new().bold().underline(), Style::new().bold());
    let mut listing = String::new();
    for group in commands.chunk_by(|left, right| find_position(left).0 == find_position(right).0) {
        listing += &format!("{heading}{}:{heading:#}\n", COMMAND_GROUPS[find_position(group[0]).0].0);
        for command in group {
            let about = command.get_about().map_or_default(ToString::to_string);
            listing += &format!("  {bold}{:<12}{bold:#} {about}\n", command.get_name());
        }
        listing.push('\n');
    }
    root.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{listing}{heading}Options:{heading:#}\n{{options}}\n\n\
         Run `gbfleet COMMAND --help` for a command's flags and an example."
    ))
}

/// The index of `command`'s group, and its index within that group.
fn find_position(command: &Command) -> (usize, usize) {
    let find_index = |names: &str| names.split(' ').position(|name| name == command.get_name());
    let found = COMMAND_GROUPS.iter().enumerate().find_map(|(group, (_, names))| Some((group, find_index(names)?)));
    found.unwrap_or((COMMAND_GROUPS.len() - 1, usize::MAX))
}
