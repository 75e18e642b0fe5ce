//! Validates the dependencies of a backlog in any format.

use std::collections::{BTreeSet, HashMap};

use petgraph::algo::kosaraju_scc;

use super::{error::ParseError, parsed_item::ParsedItem};
use crate::{
    model::{DependencyGraph, Hold, HoldKind, ItemId},
    util::text::{find_closest_match, format_truncated_list},
};

/// Replaces each reference in `after` with its item's exact id, and removes duplicates. An unknown id is an error in
/// the native format. Other tools keep references to deleted tasks, so there it only holds the referring item.
pub(super) fn resolve_prerequisites(parsed: &mut [ParsedItem], is_native: bool) -> Result<(), ParseError> {
    let index_by_id: HashMap<String, usize> =
        parsed.iter().enumerate().map(|(index, entry)| (entry.item.id.to_lowercase(), index)).collect();
    for index in 0..parsed.len() {
        let mut seen = BTreeSet::new();
        for reference in std::mem::take(&mut parsed[index].item.after) {
            let id = match index_by_id.get(&reference.to_lowercase()) {
                Some(&target) if target == index && is_native => {
                    let message = format!("dependency cycle: {reference} comes after itself");
                    return Err(build_cycle_error(&parsed[index], message));
                }
                Some(&target) => parsed[target].item.id.clone(),
                None if reference.split_ship_prefix().is_some() => reference,
                None if is_native => return Err(build_unknown_prerequisite_error(parsed, index, &reference)),
                None => {
                    let reason = format!("it comes after {reference}, but no item has that id");
                    let hold = Hold::new(HoldKind::Prerequisite, reason, "add that item, or remove the dependency");
                    parsed[index].item.source_hold.get_or_insert(hold.with_blockers(vec![reference.clone()]));
                    reference
                }
            };
            parsed[index].item.after.extend(seen.insert(id.clone()).then_some(id));
        }
    }
    Ok(())
}

pub(super) fn reject_cycles(parsed: &[ParsedItem]) -> Result<(), ParseError> {
    let graph = DependencyGraph::new(&Vec::from_iter(parsed.iter().map(|entry| &entry.item)));
    let Some(nodes) = kosaraju_scc(&graph.to_petgraph()).into_iter().find(|nodes| nodes.len() > 1) else {
        return Ok(());
    };
    let members: BTreeSet<usize> = nodes.iter().map(|node| graph.get_item_index(node.index())).collect();
    let members: Vec<&ParsedItem> = members.into_iter().map(|index| &parsed[index]).collect();
    let ids: Vec<&ItemId> = members.iter().map(|member| &member.item.id).collect();
    Err(build_cycle_error(members[0], format!("dependency cycle among {}", format_truncated_list(&ids))))
}

fn build_cycle_error(member: &ParsedItem, message: String) -> ParseError {
    ParseError::new(member.item.line, message, "Remove one of these dependencies").with_file_index(member.file_index)
}

fn build_unknown_prerequisite_error(parsed: &[ParsedItem], index: usize, reference: &ItemId) -> ParseError {
    let item = &parsed[index].item;
    let others = parsed.iter().map(|other| &*other.item.id).filter(|other| **other != *item.id);
    // Edit distance takes time proportional to the product of the lengths, and `reference` can be as long as an item.
    let others = others.filter(|other| other.len().abs_diff(reference.len()) <= other.len());
    let suggestion = find_closest_match(reference, others).map_or_default(|id| format!("Did you mean {id}? "));
    let message = format!("{} comes after {:?}, but no item has that id", item.id, &**reference);
    let hint = format!("{suggestion}Add that item, or remove it from `after`; `gbfleet items` lists the ids");
    ParseError::new(item.line, message, hint)
}
