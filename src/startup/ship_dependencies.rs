//! Evaluates `after: SHIP#ID` prerequisites against what has landed in each ship. It writes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    sync::Arc,
};

use petgraph::{algo::kosaraju_scc, graph::DiGraph};
use tokio::runtime::Handle;

use super::ship_progress::ShipProgress;
use crate::{
    config::{
        options::RunOptions,
        ships::{Ship, ShipsFile},
    },
    model::{BacklogStatus, DependencyGraph, Error, Hold, HoldKind, Item, ItemId, MAX_PARENT_DEPTH, Result},
    repo::Repo,
    util::{
        blocking::run_blocking,
        text::{find_closest_match, format_truncated_list},
    },
    wave::sort_open_items,
};

pub struct ShipDependencies {
    file: ShipsFile,
    /// One entry per ship of `file`.
    progress: Vec<Result<ShipProgress>>,
    is_unordered: bool,
}

/// A ship's index in the file, and an item's index in that ship.
type ShipItemIndex = (usize, usize);

/// Holds each of `items`, which belong to `repo`, that has an unlanded prerequisite in a ship.
pub(super) fn apply_ship_holds(options: &RunOptions, repo: &Repo, items: &mut [Arc<Item>]) -> Result<()> {
    if items.iter().all(|item| list_ship_prerequisites(item).next().is_none()) {
        return Ok(());
    }
    let dependencies = run_blocking(|| Handle::current().block_on(ShipDependencies::load_all_ships(options)))?;
    dependencies.reject_cycles(|ship| ship.has_root(repo.root()))?;
    // The hold of a step applies to its parent, whose job implements it.
    let compute_hold =
        |item: &Arc<Item>| Some((item.parent.as_ref().unwrap_or(&item.id).clone(), dependencies.compute_hold(item)?));
    let mut holds = BTreeMap::new();
    holds.extend(items.iter().filter_map(compute_hold));
    let groups = BTreeMap::from_iter(items.iter().filter_map(|item| Some((item.id.clone(), item.group.clone()?))));
    for item in items.iter_mut().filter(|item| item.source_hold.is_none()) {
        let ancestors = successors(Some(&item.id), |id| groups.get(*id));
        if let Some(hold) = ancestors.take(MAX_PARENT_DEPTH + 1).find_map(|id| holds.get(id)).cloned() {
            Arc::make_mut(item).source_hold = Some(hold);
        }
    }
    Ok(())
}

/// Returns a function that adds the ship's `name` to an error's message.
pub fn add_ship_context(name: &str) -> impl Fn(Error) -> Error {
    move |error| Error { message: format!("in the ship {name}, {}", error.message), ..error }
}

/// The `SHIP#ID` prerequisites of `item`, if it is open.
fn list_ship_prerequisites(item: &Item) -> impl Iterator<Item = &ItemId> {
    item.after.iter().filter(|id| item.status == BacklogStatus::Open && id.split_ship_prefix().is_some())
}

impl ShipDependencies {
    /// Stores the error of an unreadable ship. It is returned when a prerequisite refers to that ship.
    pub async fn load_all_ships(options: &RunOptions) -> Result<Self> {
        let (file, mut progress) = (ShipsFile::load_file()?, Vec::new());
        for ship in file.ships() {
            let result = ShipProgress::load_progress(ship, &options.location.variables).await;
            progress.push(result.map_err(add_ship_context(&ship.name)));
        }
        Ok(Self { file, progress, is_unordered: options.scope.unordered })
    }

    pub fn ships(&self) -> &[Ship] {
        self.file.ships()
    }

    /// The index and the progress of the ship `name`.
    fn find_ship(&self, name: &str) -> Result<(usize, &ShipProgress)> {
        let name = &self.file.find_ship(name)?.name;
        let index = self.ships().iter().position(|ship| ship.name == *name).unwrap_or_default();
        Ok((index, self.progress[index].as_ref().map_err(Clone::clone)?))
    }

    /// The index of the job that implements `qualified_id`, or `None` if that item has landed.
    fn find_unlanded_item(&self, qualified_id: &ItemId) -> Result<Option<ShipItemIndex>> {
        let (ship, id) = qualified_id.split_ship_prefix().unwrap_or_default();
        let (ship_index, progress) = self.find_ship(ship)?;
        let index = progress.find_index(id).ok_or_else(|| {
            let known_ids = progress.items().iter().map(|item| &*item.id).filter(|known| id.len() <= 2 * known.len());
            let suggestion =
                find_closest_match(id, known_ids).map_or_default(|id| format!("Did you mean {ship}#{id}? "));
            Error::config(
                format_args!("{} of the ship {ship} has no item {id}", progress.backlog_name()),
                format_args!("{suggestion}Add that item, or remove it from `after`"),
            )
        })?;
        Ok((progress.items()[index].status != BacklogStatus::Done)
            .then(|| (ship_index, progress.find_job_index(index))))
    }

    fn compute_hold(&self, item: &Item) -> Option<Hold> {
        let mut unlanded_ids = Vec::new();
        for id in list_ship_prerequisites(item) {
            match self.find_unlanded_item(id) {
                Ok(index) => unlanded_ids.extend(index.map(|_| id.clone())),
                Err(error) => {
                    let reason = format!("it comes after {id}, but {}", error.message);
                    return Some(
                        Hold::new(HoldKind::Prerequisite, reason, error.get_resolution())
                            .with_blockers(vec![id.clone()]),
                    );
                }
            }
        }
        let ids = (!unlanded_ids.is_empty()).then(|| format_truncated_list(&unlanded_ids))?;
        let resolution = format!("land {ids} first; `gbfleet until --all` runs every ship");
        Some(Hold::new(HoldKind::Prerequisite, format!("it comes after {ids}"), resolution).with_blockers(unlanded_ids))
    }

    /// The items of `ship` that have an unlanded `SHIP#ID` prerequisite.
    pub fn list_blocked_items(&self, ship: &str) -> BTreeSet<ItemId> {
        let items = self.find_ship(ship).into_iter().flat_map(|(_, progress)| progress.items());
        items.filter(|item| self.compute_hold(item).is_some()).map(|item| item.id.clone()).collect()
    }

    /// Rejects an unreadable ship, an unknown prerequisite and a dependency cycle.
    pub fn validate_dependencies(&self) -> Result<()> {
        for (ship, progress) in self.file.require_ships()?.iter().zip(&self.progress) {
            let progress = progress.as_ref().map_err(Clone::clone)?;
            for item in progress.items() {
                for id in list_ship_prerequisites(item) {
                    self.find_unlanded_item(id).map_err(|error| {
                        let source = format!("{}:{}", progress.backlog_name(), item.line);
                        let message = format!("{source}: {} comes after {id}, but {}", item.id, error.message);
                        add_ship_context(&ship.name)(Error { message, ..error })
                    })?;
                }
            }
        }
        self.reject_cycles(|_| true)
    }

    /// Rejects a cycle that includes an item of a ship for which `is_relevant` returns `true`.
    fn reject_cycles(&self, is_relevant: impl Fn(&Ship) -> bool) -> Result<()> {
        let graph = self.build_dependency_graph();
        let to_indices = |nodes: Vec<_>| BTreeSet::from_iter(nodes.into_iter().filter_map(|node| graph[node]));
        let is_cycle = |nodes: &Vec<_>| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]);
        let mut cycles = kosaraju_scc(&graph).into_iter().filter(is_cycle).map(to_indices);
        let cycle = cycles.find(|cycle| cycle.iter().any(|&(ship_index, _)| is_relevant(&self.ships()[ship_index])));
        let Some(cycle) = cycle else { return Ok(()) };
        let (mut descriptions, mut has_implicit_order) = (Vec::new(), false);
        for (ship_index, index) in cycle {
            let Ok(progress) = &self.progress[ship_index] else { continue };
            let (ship, item) = (&self.ships()[ship_index].name, &progress.items()[index]);
            descriptions.push(format!("{ship}#{} ({}:{})", item.id, progress.backlog_name(), item.line));
            has_implicit_order |= item.waits_for_earlier_items && !self.is_unordered;
        }
        let note = has_implicit_order
            .then_some(". An item with neither `touches` nor `after` waits for all the items above it");
        Err(Error::config(
            format_args!("{} form a dependency cycle across ships", format_truncated_list(&descriptions)),
            format_args!("Remove one of them from an `after`{}", note.unwrap_or_default()),
        ))
    }

    /// Edges point from an item to its prerequisites, within and across ships. A `None` node represents a set of items.
    fn build_dependency_graph(&self) -> DiGraph<Option<ShipItemIndex>, ()> {
        let (mut graph, mut open_nodes, mut cross_edges) = (DiGraph::new(), BTreeMap::new(), Vec::new());
        for (ship_index, progress) in self.progress.iter().enumerate() {
            let Ok(progress) = progress else { continue };
            let (items, prerequisites) = (progress.items(), DependencyGraph::new(progress.items()).prerequisites);
            let add_node = |index| graph.add_node((index < items.len()).then_some((ship_index, index)));
            let nodes = Vec::from_iter((0..prerequisites.len()).map(add_node));
            for (&node, indices) in nodes.iter().zip(&prerequisites) {
                graph.extend_with_edges(indices.iter().map(|&index| (node, nodes[index])));
            }
            // A chain of prefix nodes represents "after all preceding items" with a linear number of edges.
            let mut prefix = graph.add_node(None);
            for index in sort_open_items(items, None).into_iter().filter(|_| !self.is_unordered) {
                graph.extend_with_edges(items[index].waits_for_earlier_items.then_some((nodes[index], prefix)));
                let next_prefix = graph.add_node(None);
                graph.extend_with_edges([(next_prefix, prefix), (next_prefix, nodes[index])]);
                prefix = next_prefix;
            }
            let find_group = |&index: &usize| progress.find_index(items[index].group.as_ref()?);
            for index in (0..items.len()).filter(|&index| items[index].status == BacklogStatus::Open) {
                open_nodes.insert((ship_index, index), nodes[index]);
                let ancestors = successors(Some(index), find_group).take(MAX_PARENT_DEPTH + 1);
                let ids = ancestors.flat_map(|ancestor| list_ship_prerequisites(&items[ancestor]));
                let targets = ids.filter_map(|id| self.find_unlanded_item(id).ok()?);
                cross_edges.extend(targets.map(|target| (nodes[progress.find_job_index(index)], target)));
            }
        }
        graph
            .extend_with_edges(cross_edges.iter().filter_map(|(node, target)| Some((*node, *open_nodes.get(target)?))));
        graph
    }
}
