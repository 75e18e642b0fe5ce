//! Formats the dependencies of a backlog's unfinished items as a Mermaid flowchart.

use std::{collections::BTreeSet, fmt::Write, sync::Arc};

use petgraph::algo::kosaraju_scc;

use crate::{
    model::{BacklogStatus, DependencyGraph, Item},
    util::text::truncate_to_line,
};

const TITLE_WIDTH: usize = 48;

/// An arrow points from a prerequisite to its dependant, a dotted arrow shows list order, and a dot joins several
/// prerequisites. `indices` are the items to show, in scheduling order.
pub fn format_mermaid_graph(items: &[Arc<Item>], indices: &[usize]) -> String {
    let graph = DependencyGraph::new(items);
    let is_join = |node: usize| items.get(node).is_none_or(|item| item.is_group);
    // The node that is drawn for each node. A join with fewer than two inputs is replaced by its input.
    let mut representatives: Vec<Option<usize>> = vec![None; graph.prerequisites.len()];
    let mut edges: Vec<BTreeSet<usize>> = vec![BTreeSet::new(); graph.prerequisites.len()];
    for node in kosaraju_scc(&graph.to_petgraph()).into_iter().flatten().rev().map(|node| node.index()) {
        let mut before: BTreeSet<usize> =
            graph.prerequisites[node].iter().filter_map(|&before| representatives[before]).collect();
        if is_join(node) {
            let implied: Vec<usize> = before.iter().filter_map(|&other| edges[other].last().copied()).collect();
            implied.iter().for_each(|other| _ = before.remove(other));
        }
        representatives[node] = match is_join(node) {
            true if before.len() < 2 => before.first().copied(),
            true => Some(node),
            false => (items[node].status != BacklogStatus::Done).then_some(node),
        };
        edges[node] = before;
    }
    let (mut nodes, mut stack) = (BTreeSet::new(), indices.to_vec());
    while let Some(node) = stack.pop() {
        stack.extend(nodes.insert(node).then_some(&edges[node]).into_iter().flatten());
    }
    let mut text = String::from("flowchart TD\n");
    for &node in &nodes {
        let _ = match items.get(node).filter(|_| !is_join(node)) {
            Some(item) => writeln!(text, "  n{node}[\"{}\"]", format_label(item)),
            None => writeln!(text, "  n{node}((\" \"))"),
        };
    }
    for &node in &nodes {
        edges[node].iter().for_each(|before| _ = writeln!(text, "  n{before} --> n{node}"));
    }
    let mut preceding: Vec<usize> = Vec::new();
    for &node in indices {
        if items[node].waits_for_earlier_items {
            preceding.drain(..).for_each(|before| _ = writeln!(text, "  n{before} -.-> n{node}"));
        }
        preceding.push(node);
    }
    text
}

fn format_label(item: &Item) -> String {
    let text = truncate_to_line(&format!("{} {}", item.id, item.title), TITLE_WIDTH);
    text.chars().map(|c| if "\"#&<>`".contains(c) { format!("#{};", u32::from(c)) } else { c.into() }).collect()
}
