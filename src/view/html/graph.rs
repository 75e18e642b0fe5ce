//! The dependency graph as SVG: one column per depth, with prerequisites on the left.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Html, html};
use petgraph::{
    Incoming,
    algo::toposort,
    graph::{DiGraph, NodeIndex},
    unionfind::UnionFind,
};

use super::links::format_link;
use crate::{
    model::{ItemId, ItemSnapshot, to_wire_name},
    util::text::{pluralize, truncate_to_line},
    view::{format::CATEGORIES, wave_report::WaveReportView},
};

/// Above this item count, each item is an unlabelled square.
const MAX_LABELLED_ITEMS: usize = 60;

struct GraphGrid {
    /// A node's width and height, in pixels.
    node: (usize, usize),
    /// The distance between columns and between rows, in pixels.
    pitch: (usize, usize),
    /// A graph with more rows continues in a new band to the right.
    rows: usize,
}

const LABELLED_GRID: GraphGrid = GraphGrid { node: (176, 28), pitch: (220, 38), rows: usize::MAX };
const DENSE_GRID: GraphGrid = GraphGrid { node: (9, 9), pitch: (17, 13), rows: 44 };

/// Each item's column. An item with no prerequisite is placed just before its first dependant.
fn assign_columns(graph: &DiGraph<&ItemSnapshot, ()>) -> Vec<usize> {
    let mut columns = vec![0; graph.node_count()];
    for node in toposort(graph, None).unwrap_or_default() {
        let before = graph.neighbors_directed(node, Incoming);
        columns[node.index()] = before.map(|before| columns[before.index()] + 1).max().unwrap_or(0);
    }
    for node in graph.externals(Incoming) {
        columns[node.index()] = graph.neighbors(node).map(|after| columns[after.index()] - 1).min().unwrap_or(0);
    }
    columns
}

/// Each item's column and row. Each connected component is a block, and blocks fill bands of `max_rows` rows.
fn compute_layout(graph: &DiGraph<&ItemSnapshot, ()>, max_rows: usize) -> Vec<(usize, usize)> {
    let (columns, mut components) = (assign_columns(graph), UnionFind::new(graph.node_count()));
    graph.raw_edges().iter().for_each(|edge| _ = components.union(edge.source().index(), edge.target().index()));
    let mut blocks = BTreeMap::<usize, BTreeMap<usize, Vec<NodeIndex>>>::new();
    for node in graph.node_indices() {
        blocks.entry(components.find(node.index())).or_default().entry(columns[node.index()]).or_default().push(node);
    }
    let (mut cells, mut left, mut top, mut right) = (vec![(0, 0); graph.node_count()], 0, 0, 0);
    for block in blocks.values() {
        if top >= max_rows {
            (left, top) = (right + 2, 0);
        }
        let mut bottom = top;
        for (column, nodes) in block {
            // An item uses the row of its topmost prerequisite if that row is free.
            let get_preferred_row = |&node: &NodeIndex| {
                let rows = graph.neighbors_directed(node, Incoming).map(|before| cells[before.index()].1);
                (rows.min().unwrap_or(top), node.index())
            };
            let mut next_row = top;
            for (row, node) in nodes.iter().map(get_preferred_row).collect::<BTreeSet<_>>() {
                cells[node] = (left + column, row.max(next_row));
                next_row = cells[node].1 + 1;
            }
            (bottom, right) = (bottom.max(next_row), right.max(left + column));
        }
        top = bottom;
    }
    cells
}

pub(super) fn render_dependencies(report: &WaveReportView) -> Html {
    let mut graph = DiGraph::<&ItemSnapshot, ()>::new();
    let items = report.items.iter().filter_map(|history| history.snapshot.as_ref());
    let nodes: BTreeMap<&ItemId, _> = items.map(|item| (&item.id, graph.add_node(item))).collect();
    for &node in nodes.values() {
        let item = graph[node];
        item.after.iter().filter_map(|id| nodes.get(id)).for_each(|&before| _ = graph.add_edge(before, node, ()));
    }
    let graph = graph.filter_map(|node, item| graph.neighbors_undirected(node).next().map(|_| *item), |_, ()| Some(()));
    let is_labelled = graph.node_count() <= MAX_LABELLED_ITEMS;
    let GraphGrid { node: (width, height), pitch, rows } = if is_labelled { LABELLED_GRID } else { DENSE_GRID };
    let get_corner = |(column, row): (usize, usize)| (2 + column * pitch.0, 2 + row * pitch.1);
    let corners: Vec<(usize, usize)> = compute_layout(&graph, rows).into_iter().map(get_corner).collect();
    let size = corners
        .iter()
        .fold((0, 0), |size, corner| (size.0.max(corner.0 + width + 2), size.1.max(corner.1 + height + 2)));
    let format_curve = |edge: &petgraph::graph::Edge<()>| {
        let (from, to) = (corners[edge.source().index()], corners[edge.target().index()]);
        let (from, to) = ((from.0 + width, from.1 + height / 2), (to.0, to.1 + height / 2));
        let bend = to.0.saturating_sub((pitch.0 - width) / 2);
        let level = to.0.saturating_sub(pitch.0 - width);
        format!("M{} {}H{level}C{bend} {} {bend} {} {} {}", from.0, from.1, from.1, to.1, to.0, to.1)
    };
    let has_category = |category| graph.node_weights().any(|item| item.category == category);
    html! {
        @if graph.node_count() > 0 {
            h2 { "Dependencies" }
            p.legend {
                @for category in CATEGORIES.into_iter().filter(|&category| has_category(category)) {
                    span.(to_wire_name(category)) { i.state {} (category.get_title()) }
                }
            }
            div.graph {
                svg.dense[!is_labelled] width=(size.0) height=(size.1) {
                    path d=(graph.raw_edges().iter().map(format_curve).collect::<String>()) {}
                    @for (item, (x, y)) in graph.node_weights().zip(&corners) {
                        a.(to_wire_name(item.category)) href=(format_link(&item.id)) {
                            title { (item.id) " " (item.title) }
                            rect x=(x) y=(y) width=(width) height=(height) rx=(height / 5) {}
                            @if is_labelled {
                                @let label = truncate_to_line(&format!("{} {}", item.id, item.title), 22);
                                text x=(x + 8) y=(y + 18) { (label) }
                            }
                        }
                    }
                }
            }
            p.faint {
                "Each item depends on the connected items to its left."
                @if let isolated_count @ 1.. = nodes.len() - graph.node_count() {
                    " Omitted: " (pluralize(isolated_count, "item")) " with no dependency."
                }
            }
        }
    }
}
