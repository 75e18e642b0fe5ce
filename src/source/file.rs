//! The item source for a backlog file or directory.

use std::{
    collections::BTreeSet,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;

use super::item_source::{ItemListing, ItemSource};
use crate::{
    backlog::Backlog,
    model::{Error, Item, ItemKey, OWN_SECRET_VARIABLES, Result},
    util::text::truncate_to_line,
};

/// The timeout of one command that closes an item in the backlog's database.
const CLOSE_COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct FileSource {
    backlog: Backlog,
    items: Vec<Arc<Item>>,
}

impl FileSource {
    /// `items` were read from `backlog` at start-up.
    pub fn new(backlog: Backlog, items: Vec<Arc<Item>>) -> Self {
        Self { backlog, items }
    }
}

#[async_trait]
impl ItemSource for FileSource {
    async fn list_items(&self) -> Result<ItemListing> {
        Ok(ItemListing { items: self.items.clone(), has_external_workers: false })
    }

    async fn mark_done(&self, keys: &BTreeSet<ItemKey>) -> Result<()> {
        for command in self.backlog.build_close_commands(keys)? {
            run_close_command(command).await?;
        }
        self.backlog.mark_done_in_place(keys)
    }
}

async fn run_close_command(command: Command) -> Result<()> {
    let arguments = std::iter::once(command.get_program()).chain(command.get_args());
    let command_line = shlex::try_join(arguments.filter_map(|argument| argument.to_str())).unwrap_or_default();
    tracing::debug!(command = command_line, "closing a backlog item");
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::null()).kill_on_drop(true);
    OWN_SECRET_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    let reason = match tokio::time::timeout(CLOSE_COMMAND_TIMEOUT, command.output()).await {
        Ok(Ok(output)) if output.status.success() => return Ok(()),
        Ok(Ok(output)) => truncate_to_line(&String::from_utf8_lossy(&[output.stderr, output.stdout].concat()), 400),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("timed out after {} s", CLOSE_COMMAND_TIMEOUT.as_secs()),
    };
    Err(Error::config(
        format_args!("the work has landed, but `{command_line}` failed: {reason}"),
        "Fix the command, or close the item manually and export the backlog; then run again",
    ))
}
