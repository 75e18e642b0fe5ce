//! `gbfleet items`: lists the items as parsed from the backlog, without any wave's state.

use std::sync::Arc;

use clap::Args;
use serde::Serialize;

use super::output::{print_json, write_stdout};
use crate::{
    backlog::Backlog,
    config::options::LocationOptions,
    model::{BacklogStatus, Item, ItemId, Reach, Result, Variables},
    startup, view, wave,
};

#[derive(Debug, Args)]
pub(super) struct ItemsArgs {
    #[command(flatten)]
    location: LocationOptions,
    /// List only the items under this heading, tag or epic
    #[arg(long, value_name = "ID")]
    prd: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the dependency graph of the unfinished items in Mermaid syntax
    #[arg(long, conflicts_with = "json")]
    graph: bool,
}

#[derive(Serialize)]
struct ItemListJson<'a> {
    items: Vec<ItemJson<'a>>,
}

#[derive(Serialize)]
struct ItemJson<'a> {
    id: &'a ItemId,
    title: &'a str,
    done: bool,
    prd: Option<&'a str>,
    parent: Option<&'a ItemId>,
    after: &'a [ItemId],
    touches: Vec<&'a String>,
    priority: u32,
    reach: Reach,
    tier: Option<&'a str>,
    /// The reason why the item never starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<&'a str>,
}

pub(super) async fn run_items(arguments: ItemsArgs, variables: Variables) -> Result<i32> {
    let (location, prd) = (arguments.location.into_location(variables), arguments.prd.as_deref());
    let mut items = match (startup::discover_repo(&location), &location.backlog) {
        (Ok(repo), _) => startup::list_items(&location, &startup::read_project(&location, repo, prd)?).await?,
        // An explicit `--backlog` can be read outside a repository.
        (Err(_), Some(path)) => {
            let root = location.directory.canonicalize().unwrap_or_else(|_| location.directory.clone());
            Backlog::require_backlog(&root, Some(path))?.read_items(prd)?.into_iter().map(Arc::new).collect()
        }
        (Err(error), None) => return Err(error),
    };
    if arguments.graph {
        write_stdout(&view::format_mermaid_graph(&items, &wave::sort_open_items(&items, prd)));
        return Ok(0);
    }
    items.retain(|item| prd.is_none_or(|prd| item.is_in_prd(prd)));
    if arguments.json {
        print_json(&ItemListJson { items: items.iter().map(|item| to_item_json(item)).collect() });
    } else {
        write_stdout(&view::format_item_list(&items));
    }
    Ok(0)
}

fn to_item_json(item: &Item) -> ItemJson<'_> {
    ItemJson {
        id: &item.id,
        title: &item.title,
        done: item.status == BacklogStatus::Done,
        prd: item.prd.as_ref().map(|prd| prd.id.as_str()),
        parent: item.parent.as_ref().or(item.group.as_ref()),
        after: &item.after,
        touches: item.iter_paths().collect(),
        priority: item.priority,
        reach: item.reach,
        tier: item.tier.as_deref(),
        skipped: item.skip_reason.as_deref(),
    }
}
