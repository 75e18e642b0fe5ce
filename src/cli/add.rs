//! `gbfleet add`: appends an item to the backlog.

use clap::Args;

use super::output::print_line;
use crate::{
    backlog::{Backlog, NewItem},
    config::{ProjectConfig, options::CheckoutOptions},
    control,
    model::{Result, Variables},
    startup,
};

pub(super) const DEFAULT_BACKLOG_NAME: &str = "BACKLOG.md";

#[derive(Debug, Args)]
pub(super) struct AddArgs {
    /// Title of the item. The next id is assigned unless the title starts with one
    title: String,
    /// Items that must land first
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<String>,
    /// Path or glob that the item will change. Can be repeated
    #[arg(long, value_name = "PATH")]
    touches: Vec<String>,
    #[command(flatten)]
    checkout: CheckoutOptions,
}

pub(super) fn run_add(AddArgs { title, after, touches, checkout }: AddArgs, variables: Variables) -> Result<i32> {
    let location = checkout.into_location(variables);
    let repo = startup::discover_repo(&location)?;
    let path = startup::get_backlog_path(&location, &ProjectConfig::load_file(repo.root())?);
    let backlog = Backlog::find_backlog(repo.root(), path.as_deref())?
        .unwrap_or_else(|| Backlog::new_checklist(repo.root().join(DEFAULT_BACKLOG_NAME), DEFAULT_BACKLOG_NAME.into()));
    let item = backlog.add_item(&NewItem { title, after, touches })?;
    control::notify_supervisor(&repo.get_state_directory());
    print_line(&format!("Added {} at {}:{}", item.id, backlog.name(), item.line));
    Ok(0)
}
