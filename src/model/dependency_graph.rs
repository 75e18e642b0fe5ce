//! The backlog's prerequisites, as one graph whose size is linear in the backlog's.
//!
//! The first nodes are the items. The rest are gates: the start of each group, and the start and
//! end of each phase. A group's own node is its end.

use std::{borrow::Borrow, collections::BTreeMap};

use super::{BacklogStatus, Item, ItemId};

/// The maximum number of an item's ancestors.
pub const MAX_PARENT_DEPTH: usize = 32;

#[derive(Debug)]
pub struct DependencyGraph {
    /// For each node, the nodes that it waits for.
    pub prerequisites: Vec<Vec<usize>>,
    /// For each gate, an item that waits at it or that it waits for.
    gates: Vec<usize>,
    item_count: usize,
}

impl DependencyGraph {
    pub fn new<T: Borrow<Item>>(items: &[T]) -> Self {
        let items: Vec<&Item> = items.iter().map(Borrow::borrow).collect();
        let mut graph =
            Self { prerequisites: vec![Vec::new(); items.len()], gates: Vec::new(), item_count: items.len() };
        // A step's id refers to the item that contains the step.
        let mut node_by_id: BTreeMap<&ItemId, usize> = BTreeMap::new();
        let mut phases: BTreeMap<&str, (usize, usize, &[String])> = BTreeMap::new();
        let mut starts = Vec::with_capacity(items.len());
        for (index, item) in items.iter().enumerate() {
            let job = item.parent.as_ref().and_then(|parent| node_by_id.get(parent)).copied();
            node_by_id.insert(&item.id, job.unwrap_or(index));
            starts.push(if item.is_group { graph.add_gate(index) } else { index });
            if let Some(phase) = &item.phase {
                let new = || (graph.add_gate(index), graph.add_gate(index), &phase.after[..]);
                phases.entry(&phase.name).or_insert_with(new);
            }
        }
        for &(start, end, after) in phases.values() {
            graph.prerequisites[start]
                .extend(after.iter().filter_map(|name| phases.get(&**name)).map(|&(_, end, _)| end));
            graph.prerequisites[end].push(start);
        }
        let find_group = |&index: &usize| items[index].group.as_ref().and_then(|id| node_by_id.get(id)).copied();
        let is_within = |inner, outer| {
            std::iter::successors(Some(inner), find_group).take(MAX_PARENT_DEPTH + 1).any(|at| at == outer)
        };
        for (index, item) in items.iter().enumerate().filter(|(_, item)| item.status != BacklogStatus::Done) {
            let named = item.after.iter().filter_map(|id| node_by_id.get(id)).copied();
            // Some tools list a group and its child as each other's prerequisite. That edge would be a false cycle.
            graph.prerequisites[starts[index]]
                .extend(named.filter(|&it| !is_within(index, it) && !is_within(it, index)));
            if let Some(group) = find_group(&index).filter(|&group| items[group].is_group) {
                graph.prerequisites[starts[index]].push(starts[group]);
                graph.prerequisites[group].push(index);
            }
            if let Some(phase) = item.phase.as_ref().filter(|_| item.status == BacklogStatus::Open) {
                let (start, end, _) = phases[&*phase.name];
                graph.prerequisites[starts[index]].push(start);
                graph.prerequisites[end].push(index);
            }
        }
        for prerequisites in &mut graph.prerequisites {
            prerequisites.sort_unstable();
            prerequisites.dedup();
        }
        graph
    }

    fn add_gate(&mut self, item: usize) -> usize {
        self.gates.push(item);
        self.prerequisites.push(Vec::new());
        self.prerequisites.len() - 1
    }

    /// The index of the item at `node`, or of an item that is adjacent to the gate at `node`.
    pub fn get_item_index(&self, node: usize) -> usize {
        node.checked_sub(self.item_count).map_or(node, |gate| self.gates[gate])
    }

    /// The graph with an edge from each prerequisite to its dependant.
    pub fn to_petgraph(&self) -> petgraph::graph::DiGraph<(), ()> {
        let mut graph = petgraph::graph::DiGraph::with_capacity(self.prerequisites.len(), 0);
        let nodes: Vec<_> = self.prerequisites.iter().map(|_| graph.add_node(())).collect();
        for (node, prerequisites) in nodes.iter().zip(&self.prerequisites) {
            prerequisites.iter().for_each(|&prerequisite| _ = graph.add_edge(nodes[prerequisite], *node, ()));
        }
        graph
    }
}
