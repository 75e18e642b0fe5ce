//! Decides which item may start next, from prerequisites, phases, list order, `touches` and rank.
//!
//! It knows nothing of jobs or tokens. The cost of starting or finishing an item does not depend on the backlog's
//! length. Parents and the gates of a `DependencyGraph` are nodes too: no worker takes them, and each is passed as
//! soon as its prerequisites are met.

mod path_overlap;
mod status;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use petgraph::{
    algo::toposort,
    graph::{DiGraph, NodeIndex},
};

pub(super) use self::{
    path_overlap::PathPattern,
    status::{Rank, SchedulingStatus},
};
use super::{
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{BacklogStatus, DependencyGraph, Item};

#[derive(Debug)]
struct ScheduleNode {
    status: SchedulingStatus,
    rank: Rank,
    is_gate: bool,
    is_optional: bool,
    /// It is optional and was held, so its dependants no longer wait for it.
    is_bypassed: bool,
    /// The node indices of the schedulable items in its `after`, finished or not.
    prerequisites: Vec<usize>,
    dependants: Vec<usize>,
    unmet: BTreeSet<usize>,
    /// It still waits for the items above it in the list.
    waits_for_list: bool,
    patterns: Vec<usize>,
    /// The key in `waiting` that it was dequeued from. While it is in `ready`, the rest of that queue stays in
    /// `waiting`.
    woken_pattern: Option<usize>,
}

impl ScheduleNode {
    /// An excluded node without prerequisites or paths.
    fn new(node: usize) -> Self {
        Self {
            status: SchedulingStatus::Excluded,
            rank: Rank::new(node),
            is_gate: false,
            is_optional: false,
            is_bypassed: false,
            prerequisites: Vec::new(),
            dependants: Vec::new(),
            unmet: BTreeSet::new(),
            waits_for_list: false,
            patterns: Vec::new(),
            woken_pattern: None,
        }
    }

    fn set_status(&mut self, status: SchedulingStatus) {
        (self.status, self.rank.progress) = (status, Reverse(status.max(SchedulingStatus::Open)));
    }

    fn is_in_graph(&self) -> bool {
        self.is_gate || self.status.is_scheduled()
    }
}

/// The result of `Scheduler::update_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StatusUpdate {
    Applied,
    /// Nothing was changed: the item enters or leaves the wave, or its dependants have already bypassed it.
    NeedsRebuild,
}

/// Invariant: a ready item is startable and has no unmet prerequisite, a started item holds its paths, and no item
/// stays deferred between events.
#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// The items, then spare nodes for `append_excluded_item`, then from `first_gate` on the gates.
    nodes: Vec<ScheduleNode>,
    item_count: usize,
    first_gate: usize,
    patterns: Vec<(PathPattern, String)>,
    /// The scheduled items in backlog order, with each prerequisite moved above its dependants.
    list: Vec<usize>,
    /// The position in `list` of the first unfinished item.
    cursor: usize,
    ready: BTreeSet<Rank>,
    /// Ready items that `defer_item` has hidden, so that lower-ranked items can start.
    deferred: BTreeSet<Rank>,
    /// The items that hold their paths, each with the patterns that were found to wait for it.
    holders: BTreeMap<usize, BTreeSet<usize>>,
    /// By pattern: the otherwise ready items that wait for it.
    waiting: BTreeMap<usize, BTreeSet<Rank>>,
}

impl Scheduler {
    /// `positions` gives each item's position in its file. Items beyond its length are at their own index.
    pub fn new(items: &[Arc<Item>], statuses: &[SchedulingStatus], positions: &[usize], unordered: bool) -> Self {
        let mut scheduler = Self { item_count: items.len(), first_gate: items.len(), ..Self::default() };
        let mut pattern_ids: BTreeMap<&str, usize> = BTreeMap::new();
        let is_gate =
            |node: usize| items.get(node).is_none_or(|item| item.is_group && statuses[node] != SchedulingStatus::Done);
        let get_status = |node: usize| if is_gate(node) { SchedulingStatus::Excluded } else { statuses[node] };
        for (index, before) in DependencyGraph::new(items).prerequisites.into_iter().enumerate() {
            let mut node = ScheduleNode { is_gate: is_gate(index), ..ScheduleNode::new(index) };
            node.set_status(get_status(index));
            node.rank.position = positions.get(index).copied().unwrap_or(index);
            node.unmet = before.iter().copied().filter(|&other| get_status(other) != SchedulingStatus::Done).collect();
            node.prerequisites = before.into_iter().filter(|&other| !is_gate(other)).collect();
            if let Some(item) = items.get(index) {
                (node.rank.priority, node.is_optional) = (item.priority, item.is_optional);
                node.waits_for_list = item.waits_for_earlier_items && !unordered && !node.is_gate;
                for text in item.iter_paths().filter(|_| node.status.is_scheduled()) {
                    node.patterns.push(*pattern_ids.entry(text).or_insert_with(|| {
                        scheduler.patterns.push((PathPattern::new(text), text.clone()));
                        scheduler.patterns.len() - 1
                    }));
                }
            }
            scheduler.nodes.push(node);
        }
        scheduler.link_dependants();
        scheduler.sort_list();
        let held = (0..items.len()).filter(|&node| get_status(node) == SchedulingStatus::Held);
        held.for_each(|node| scheduler.release_paths(ItemIndex::new(node)));
        scheduler.advance_cursor();
        (0..items.len()).for_each(|node| scheduler.enqueue_if_ready(node));
        scheduler
    }

    /// A scheduler for the open jobs of `prd`, as if no wave had run.
    fn from_backlog(items: &[Arc<Item>], prd: Option<&str>) -> Self {
        let get_status = |item: &Arc<Item>| match item.status {
            BacklogStatus::Done => SchedulingStatus::Done,
            BacklogStatus::Open if item.is_schedulable() && prd.is_none_or(|prd| item.is_in_prd(prd)) => {
                SchedulingStatus::Open
            }
            BacklogStatus::Open | BacklogStatus::Skipped(_) => SchedulingStatus::Excluded,
        };
        Self::new(items, &Vec::from_iter(items.iter().map(get_status)), &[], false)
    }

    /// Fills in the dependants, and passes the gates that have no unmet prerequisite.
    fn link_dependants(&mut self) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_in_graph() {
                for prerequisite in self.nodes[node].unmet.clone() {
                    self.nodes[prerequisite].dependants.push(node);
                }
            }
        }
        let open_gates = self.nodes.iter().filter(|node| node.is_gate && node.unmet.is_empty());
        self.propagate_met_nodes(open_gates.map(|node| node.rank.node).collect());
    }

    /// Removes the `met` nodes from their dependants' prerequisites. Returns the jobs that have none left.
    fn propagate_met_nodes(&mut self, mut met: Vec<usize>) -> Vec<usize> {
        let mut unblocked = Vec::new();
        while let Some(met_node) = met.pop() {
            for dependant in std::mem::take(&mut self.nodes[met_node].dependants) {
                let node = &mut self.nodes[dependant];
                node.unmet.remove(&met_node);
                if node.unmet.is_empty() {
                    if node.is_gate { &mut met } else { &mut unblocked }.push(dependant);
                }
            }
        }
        unblocked
    }

    /// Fills in `list`, and each rank's `chain_length`.
    fn sort_list(&mut self) {
        let nodes = &mut self.nodes;
        let mut graph = DiGraph::<(), ()>::with_capacity(nodes.len(), 0);
        nodes.iter().for_each(|_| _ = graph.add_node(()));
        for (index, node) in nodes.iter().enumerate().filter(|(_, node)| node.is_in_graph()) {
            for &dependant in &node.dependants {
                graph.add_edge(NodeIndex::new(index), NodeIndex::new(dependant), ());
            }
        }
        // Backlog validation rejects cycles. If one occurs anyway, index order is used, and its items never become
        // ready.
        let sorted = toposort(&graph, None).unwrap_or_else(|_| graph.node_indices().collect());
        let mut sorted: Vec<usize> = sorted.iter().map(|node| node.index()).collect();
        sorted.retain(|&index| nodes[index].is_in_graph());
        let mut positions: Vec<usize> = (0..nodes.len()).collect();
        for &index in sorted.iter().rev() {
            let own = if nodes[index].is_gate { usize::MAX } else { nodes[index].rank.position };
            positions[index] = nodes[index].dependants.iter().map(|&other| positions[other]).fold(own, usize::min);
        }
        sorted.sort_by_key(|&index| {
            let node = &nodes[index];
            (
                positions[index],
                if node.waits_for_list && node.unmet.is_empty() { node.rank.position } else { usize::MAX },
            )
        });
        let mut list_chain_length = 0;
        for &index in sorted.iter().rev() {
            let node = &nodes[index];
            let longest = node.dependants.iter().map(|&other| nodes[other].rank.chain_length.0).fold(0, usize::max);
            let chain_length = if node.is_gate { longest } else { 1 + longest.max(list_chain_length) };
            if node.waits_for_list {
                list_chain_length = chain_length;
            }
            nodes[index].rank.chain_length = Reverse(chain_length);
        }
        self.list = sorted.into_iter().filter(|&index| !nodes[index].is_gate).collect();
    }

    /// Adds an excluded item without prerequisites at the next index, in amortized constant time.
    pub fn append_excluded_item(&mut self, item: &Item) {
        if self.item_count == self.first_gate {
            let (first_gate, added_node_count) = (self.first_gate, self.item_count.max(1));
            let shift_gate = |index: usize| if index < first_gate { index } else { index + added_node_count };
            for node in &mut self.nodes {
                node.rank.node = shift_gate(node.rank.node);
                node.unmet = node.unmet.iter().copied().map(shift_gate).collect();
                node.dependants.iter_mut().for_each(|index| *index = shift_gate(*index));
            }
            self.first_gate += added_node_count;
            self.nodes.splice(first_gate..first_gate, (first_gate..self.first_gate).map(ScheduleNode::new));
        }
        let node = &mut self.nodes[self.item_count];
        (node.rank.priority, node.is_optional) = (item.priority, item.is_optional);
        self.item_count += 1;
    }

    /// Gives one item the state that `Scheduler::new` would give it for `status`.
    #[must_use]
    pub fn update_status(&mut self, index: ItemIndex, status: SchedulingStatus) -> StatusUpdate {
        let node = &mut self.nodes[index.to_usize()];
        if node.is_gate || !node.status.is_scheduled() {
            return if node.status == status { StatusUpdate::Applied } else { StatusUpdate::NeedsRebuild };
        } else if status == SchedulingStatus::Excluded || (node.is_bypassed && status.is_startable()) {
            return StatusUpdate::NeedsRebuild;
        }
        for pattern in &node.patterns {
            self.waiting.entry(*pattern).or_default().remove(&node.rank);
        }
        self.ready.remove(&node.rank);
        self.deferred.remove(&node.rank);
        node.set_status(status);
        let blocked_patterns = self.holders.remove(&index.to_usize()).unwrap_or_default();
        node.woken_pattern.take().into_iter().chain(blocked_patterns).for_each(|pattern| self.wake_waiter(pattern));
        match status {
            SchedulingStatus::Done => self.finish_item(index),
            SchedulingStatus::Held => self.release_paths(index),
            _ => self.enqueue_if_ready(index.to_usize()),
        }
        StatusUpdate::Applied
    }

    fn enqueue_if_ready(&mut self, index: usize) {
        let node = &self.nodes[index];
        if node.status.is_startable() && node.unmet.is_empty() && !node.waits_for_list {
            self.ready.insert(node.rank);
            // An item that an earlier wave started still holds its paths.
            if node.status != SchedulingStatus::Open {
                self.holders.entry(index).or_default();
            }
        }
    }

    fn advance_cursor(&mut self) {
        while let Some(&index) = self.list.get(self.cursor) {
            let node = &mut self.nodes[index];
            if node.status != SchedulingStatus::Done && !node.is_bypassed {
                if std::mem::take(&mut node.waits_for_list) {
                    self.enqueue_if_ready(index);
                }
                return;
            }
            self.cursor += 1;
        }
    }

    /// The best item that could start now. Better ones whose paths are held move to their patterns' wait queues.
    pub fn select_next_item(&mut self) -> Option<Rank> {
        loop {
            let rank = *self.ready.first()?;
            let Some((own_pattern, holder, _)) = self.find_collision(rank.node) else { return Some(rank) };
            self.ready.remove(&rank);
            self.waiting.entry(own_pattern).or_default().insert(rank);
            self.holders.entry(holder).or_default().insert(own_pattern);
            if let Some(pattern) = self.nodes[rank.node].woken_pattern.take().filter(|&pattern| pattern != own_pattern)
            {
                self.wake_waiter(pattern);
            }
        }
    }

    /// Hides the item from `select_next_item` until `restore_deferred`.
    pub fn defer_item(&mut self, rank: Rank) {
        self.ready.remove(&rank);
        self.deferred.insert(rank);
        if let Some(pattern) = self.nodes[rank.node].woken_pattern.take() {
            self.wake_waiter(pattern);
        }
    }

    pub fn restore_deferred(&mut self) {
        self.ready.extend(std::mem::take(&mut self.deferred));
    }

    /// Returns the node's own pattern, a holder, and the holder's overlapping pattern.
    fn find_collision(&self, index: usize) -> Option<(usize, usize, usize)> {
        let is_holder = self.holders.contains_key(&index);
        if is_holder && self.nodes[index].status != SchedulingStatus::Resumable {
            return None;
        }
        // Two holders' paths can overlap after a retry or on a server. A holder is then blocked only by a non-startable
        // one.
        let is_blocking = |holder: &&usize| !is_holder || !self.nodes[**holder].status.is_startable();
        self.nodes[index].patterns.iter().find_map(|&own| {
            self.holders.keys().filter(is_blocking).find_map(|&holder| {
                let overlaps = |&&other: &&usize| self.patterns[own].0.overlaps_pattern(&self.patterns[other].0);
                self.nodes[holder].patterns.iter().find(overlaps).map(|&other| (own, holder, other))
            })
        })
    }

    fn wake_waiter(&mut self, pattern: usize) {
        if let Some(rank) = self.waiting.get_mut(&pattern).and_then(BTreeSet::pop_first) {
            self.nodes[rank.node].woken_pattern = Some(pattern);
            self.ready.insert(rank);
        }
    }

    /// The item holds its paths until `release_paths` or `finish_item`.
    pub fn dequeue_and_reserve_paths(&mut self, index: ItemIndex) {
        let node = &mut self.nodes[index.to_usize()];
        self.ready.remove(&node.rank);
        self.deferred.remove(&node.rank);
        node.status = SchedulingStatus::Started;
        self.holders.entry(index.to_usize()).or_default().extend(node.woken_pattern.take());
    }

    /// Makes a started item startable again, ahead of items that have no progress.
    pub fn requeue_item(&mut self, index: ItemIndex, is_built: bool) {
        let status = if is_built { SchedulingStatus::Built } else { SchedulingStatus::Resumable };
        self.nodes[index.to_usize()].set_status(status);
        self.enqueue_if_ready(index.to_usize());
    }

    /// The item stays unfinished. If it is optional, its dependants no longer wait for it.
    pub fn release_paths(&mut self, index: ItemIndex) {
        for pattern in self.holders.remove(&index.to_usize()).unwrap_or_default() {
            self.wake_waiter(pattern);
        }
        let node = &mut self.nodes[index.to_usize()];
        if node.status == SchedulingStatus::Started {
            node.status = SchedulingStatus::Held;
        }
        if node.is_optional {
            node.is_bypassed = true;
            self.unblock_dependants(index);
        }
    }

    pub fn finish_item(&mut self, index: ItemIndex) {
        self.release_paths(index);
        self.nodes[index.to_usize()].status = SchedulingStatus::Done;
        self.unblock_dependants(index);
    }

    fn unblock_dependants(&mut self, index: ItemIndex) {
        self.propagate_met_nodes(vec![index.to_usize()]).into_iter().for_each(|node| self.enqueue_if_ready(node));
        self.advance_cursor();
    }

    /// The number of items that outrank `rank` and wait only for the `finishing` items.
    pub fn count_outranking_dependants(&self, finishing: &BTreeSet<ItemIndex>, rank: Rank) -> usize {
        let mut met_counts: BTreeMap<usize, usize> = BTreeMap::new();
        for &dependant in finishing.iter().flat_map(|index| &self.nodes[index.to_usize()].dependants) {
            *met_counts.entry(dependant).or_default() += 1;
        }
        let outranks = |&(index, met_count): &(usize, usize)| {
            let node = &self.nodes[index];
            node.status.is_startable() && node.unmet.len() == met_count && node.rank < rank
        };
        met_counts.into_iter().filter(outranks).count()
    }

    pub fn iter_prerequisites(&self, index: ItemIndex) -> impl Iterator<Item = ItemIndex> {
        self.nodes[index.to_usize()].prerequisites.iter().copied().map(ItemIndex::new)
    }

    /// The scheduled items, each after all that it waits for.
    pub fn iter_list(&self) -> impl Iterator<Item = ItemIndex> {
        self.list.iter().copied().map(ItemIndex::new)
    }

    pub fn get_rank(&self, index: ItemIndex) -> Rank {
        self.nodes[index.to_usize()].rank
    }

    pub fn get_status(&self, index: ItemIndex) -> SchedulingStatus {
        self.nodes[index.to_usize()].status
    }

    /// The first unfinished item of the list, if `index` waits for the items above it.
    pub fn find_list_blocker(&self, index: ItemIndex) -> Option<ItemIndex> {
        self.list.get(self.cursor).copied().filter(|_| self.nodes[index.to_usize()].waits_for_list).map(ItemIndex::new)
    }

    /// An unfinished item that `index` waits for through a parent or a phase.
    pub fn find_phase_or_parent_blocker(&self, index: ItemIndex) -> Option<ItemIndex> {
        let gate = self.nodes[index.to_usize()].unmet.iter().find(|&&node| self.nodes[node].is_gate);
        let chain = std::iter::successors(gate, |&&gate| self.nodes[gate].unmet.first());
        chain.take(self.nodes.len()).copied().find(|&node| !self.nodes[node].is_gate).map(ItemIndex::new)
    }

    /// An item that holds paths which overlap those of `index`, with the pattern of `index` and its own.
    pub fn find_path_blocker(&self, index: ItemIndex) -> Option<(ItemIndex, &str, &str)> {
        let (own, holder, other) = self.find_collision(index.to_usize())?;
        Some((ItemIndex::new(holder), &self.patterns[own].1, &self.patterns[other].1))
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        ensure_invariant!(self.deferred.is_empty(), "items stay deferred: {:?}", self.deferred);
        for node in self.ready.iter().map(|rank| &self.nodes[rank.node]) {
            ensure_invariant!(node.status.is_startable() && node.unmet.is_empty(), "a blocked item is ready: {node:?}");
        }
        for node in self.nodes.iter().filter(|node| node.status == SchedulingStatus::Started) {
            ensure_invariant!(self.holders.contains_key(&node.rank.node), "a started item holds no paths: {node:?}");
        }
        Ok(())
    }
}

/// The indices of the open jobs of `prd`, each after all that it waits for.
pub fn sort_open_items(items: &[Arc<Item>], prd: Option<&str>) -> Vec<usize> {
    Scheduler::from_backlog(items, prd).list
}

/// The number of jobs in each round, with unlimited workers and jobs of equal duration.
pub fn estimate_round_widths(items: &[Arc<Item>]) -> Vec<usize> {
    let mut scheduler = Scheduler::from_backlog(items, None);
    let run_round = || {
        let mut round = Vec::new();
        while let Some(index) = scheduler.select_next_item().map(Rank::to_index) {
            scheduler.dequeue_and_reserve_paths(index);
            round.push(index);
        }
        round.iter().for_each(|&index| scheduler.finish_item(index));
        Some(round.len()).filter(|&width| width > 0)
    };
    std::iter::from_fn(run_round).collect()
}
