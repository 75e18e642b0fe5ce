//! The commands that control a wave or its items: `say`, `retry`, `approve`, `stop`, `pause`, `resume` and `set`.

use clap::Args;

use super::output::print_line;
use crate::{
    config::{
        options::{LocationOptions, WaveLocation, parse_worker_count},
        units::parse_token_count,
    },
    model::{BacklogStatus, ControlCommand, Error, ItemCommand, Result, Variables},
    startup,
    util::text::find_closest_match,
};

const MAX_MESSAGE_BYTES: usize = 64 << 10;
const LIST_ITEMS_HINT: &str = "`gbfleet items` lists the items";

#[derive(Debug, Args)]
pub(super) struct ItemIdsArgs {
    /// Ids of the items
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    location: LocationOptions,
}

#[derive(Debug, Args)]
pub(super) struct SayArgs {
    /// Id of the item
    id: String,
    /// Message for the item's agents and judges
    #[arg(allow_hyphen_values = true)]
    message: String,
    /// Stop the item's running job, and restart it from the saved work
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    location: LocationOptions,
}

#[derive(Debug, Args)]
pub(super) struct StopArgs {
    /// Ids of the items to stop [default: the whole wave]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    location: LocationOptions,
}

#[derive(Debug, Args)]
#[group(id = "limits", required = true, multiple = true, args = ["max_workers", "budget", "hard_budget"])]
pub(super) struct SetArgs {
    /// Maximum number of concurrent items. Running items are not stopped
    #[arg(long, value_name = "N", value_parser = parse_nonzero_worker_count)]
    max_workers: Option<usize>,
    /// Soft token limit of the wave, including tokens already spent
    #[arg(long, value_name = "TOKENS", value_parser = parse_nonzero_token_count)]
    budget: Option<u64>,
    /// Hard token limit, at which running jobs are stopped [default: the previous --hard-budget, or twice --budget]
    #[arg(long, value_name = "TOKENS", value_parser = parse_nonzero_token_count)]
    hard_budget: Option<u64>,
    #[command(flatten)]
    location: LocationOptions,
}

fn parse_nonzero_worker_count(text: &str) -> Result<usize, String> {
    Some(parse_worker_count(text)?).filter(|&count| count > 0).ok_or("expected 1 or more; see `gbfleet pause`".into())
}

/// Rejects 0, which means "no limit" to `until` but would stop every job here.
fn parse_nonzero_token_count(text: &str) -> Result<u64, String> {
    let count = Some(parse_token_count(text)?).filter(|&count| count > 0);
    count.ok_or("expected more than 0; see `gbfleet pause` and `gbfleet stop`".into())
}

pub(super) async fn run_say(SayArgs { id, message, now, location }: SayArgs, variables: Variables) -> Result<i32> {
    if message.trim().is_empty() || message.len() > MAX_MESSAGE_BYTES {
        let hint = "Put longer text in the item's description";
        return Err(Error::config("the message must be non-empty and at most 64 KiB", hint));
    }
    let command = ItemCommand::Say { message, is_immediate: now };
    send_item_command(ItemIdsArgs { ids: vec![id], location }, command, variables).await
}

pub(super) async fn run_stop(StopArgs { ids, location }: StopArgs, variables: Variables) -> Result<i32> {
    match ids.is_empty() {
        true => send_wave_command(location, ControlCommand::Stop, variables).await,
        false => send_item_command(ItemIdsArgs { ids, location }, ItemCommand::Stop, variables).await,
    }
}

pub(super) async fn run_set(arguments: SetArgs, variables: Variables) -> Result<i32> {
    let SetArgs { max_workers, budget, hard_budget, location } = arguments;
    send_wave_command(location, ControlCommand::Set { workers: max_workers, budget, hard_budget }, variables).await
}

pub(super) async fn send_wave_command(
    location: LocationOptions,
    command: ControlCommand,
    variables: Variables,
) -> Result<i32> {
    send_command(&location.into_location(variables), "", command).await.map(|()| 0)
}

/// Validates every id before it sends `command` for any item.
pub(super) async fn send_item_command(
    ItemIdsArgs { ids, location }: ItemIdsArgs,
    command: ItemCommand,
    variables: Variables,
) -> Result<i32> {
    let location = location.into_location(variables);
    let items = startup::list_items(&location, &startup::load_project(&location)?).await?;
    let mut selected = Vec::new();
    for id in &ids {
        let item = items.iter().find(|item| item.id.to_lowercase() == id.to_lowercase()).ok_or_else(|| {
            let closest = find_closest_match(id, items.iter().map(|item| &*item.id));
            let hint = closest.map_or(LIST_ITEMS_HINT.into(), |closest| format!("Did you mean {closest}?"));
            Error::config(format_args!("there is no item {id:?}"), hint)
        })?;
        if !item.is_schedulable() || item.status != BacklogStatus::Open {
            return Err(Error::config(format_args!("{} is not an open, runnable item", item.id), LIST_ITEMS_HINT));
        }
        selected.extend((!selected.contains(&item)).then_some(item));
    }
    for item in selected {
        let command = ControlCommand::Item(item.key.clone(), command.clone());
        send_command(&location, &format!("{} ", item.id), command).await?;
    }
    Ok(0)
}

/// Sends `command`, and prints the reply after `prefix`.
async fn send_command(location: &WaveLocation, prefix: &str, command: ControlCommand) -> Result<()> {
    // The sandbox denies jobs access to the control channel. This check catches accidental use without a sandbox.
    if location.variables.contains_key("GBFLEET_STEP") {
        let hint = "End the job with a question for the user instead";
        return Err(Error::config("a job cannot send control commands to its wave (GBFLEET_STEP is set)", hint));
    }
    let reply = startup::send_control_command(location, command).await?;
    let hint = "`gbfleet status` shows the current state";
    let reply = reply.map_err(|reason| Error::config(format_args!("{prefix}{reason}"), hint))?;
    print_line(&format!("{prefix}{reply}."));
    Ok(())
}
