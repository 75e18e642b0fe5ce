//! Resolves parent and child items: which of them are jobs, and what a child inherits.

use std::{collections::BTreeMap, sync::Arc};

use super::{error::ParseError, parsed_item::ParsedItem};
use crate::model::{BacklogStatus, Item, ItemId, MAX_PARENT_DEPTH, Prd};

/// Title words that mark a task as testing or documenting an implementation.
const AUXILIARY_WORDS: [&str; 10] =
    ["test", "tests", "testing", "verify", "review", "checkpoint", "document", "documentation", "docs", "readme"];

fn is_auxiliary(item: &Item) -> bool {
    let mut words = item.title.split(|c: char| !c.is_alphanumeric());
    item.is_optional || words.any(|word| AUXILIARY_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word)))
}

/// Sets `has_own_work` on each non-auxiliary parent whose children are all auxiliary, regardless of status.
pub(super) fn flag_parents_with_own_work(parsed: &mut [ParsedItem]) {
    let mut has_only_auxiliaries: BTreeMap<usize, bool> = BTreeMap::new();
    for child in parsed.iter().filter(|child| child.item.parent.is_none()) {
        if let Some(parent) = child.parent_index {
            *has_only_auxiliaries.entry(parent).or_insert(true) &= is_auxiliary(&child.item);
        }
    }
    for (index, has_only_auxiliaries) in has_only_auxiliaries {
        let parent = &mut parsed[index];
        parent.has_own_work |= has_only_auxiliaries && parent.skip_reason.is_none() && !is_auxiliary(&parent.item);
    }
}

/// An open parent with unfinished children is a group and not a job, unless it `has_own_work`. A parent with no
/// unfinished children is scheduled, as in the tool that wrote the backlog.
pub(super) fn resolve_hierarchy(parsed: &mut [ParsedItem]) -> Result<(), ParseError> {
    let parents: Vec<Option<usize>> =
        parsed.iter().map(|entry| entry.parent_index.filter(|_| entry.item.parent.is_none())).collect();
    let mut by_depth = Vec::with_capacity(parsed.len());
    for (index, &parent) in parents.iter().enumerate() {
        let depth = std::iter::successors(parent, |&ancestor| parents[ancestor]).take(MAX_PARENT_DEPTH + 1).count();
        if depth > MAX_PARENT_DEPTH {
            let ParsedItem { item, file_index, .. } = &parsed[index];
            let message = format!("the parents of {} form a cycle or exceed depth {MAX_PARENT_DEPTH}", item.id);
            let hint = "Change or remove the parent of one of them";
            return Err(ParseError::new(item.line, message, hint).with_file_index(*file_index));
        }
        by_depth.push((depth, index));
        if let Some(parent) = parent.filter(|_| parsed[index].item.status != BacklogStatus::Done) {
            let key = parsed[index].item.key.clone();
            match &mut parsed[parent] {
                ParsedItem { has_own_work: true, item, .. } => item.subtask_keys.push(key),
                ParsedItem { item, .. } => item.is_group = true,
            }
        }
    }
    by_depth.sort_unstable();
    let mut prds: Vec<Option<Arc<Prd>>> = vec![None; parsed.len()];
    for (_, index) in by_depth {
        if let Some(parent_index) = parents[index] {
            let Ok([ParsedItem { item: parent, .. }, child]) = parsed.get_disjoint_mut([parent_index, index]) else {
                continue;
            };
            let prd = prds[parent_index].get_or_insert_with(|| {
                let (title, text) = (parent.title.clone(), parent.description.clone());
                Arc::new(Prd { id: parent.id.to_string(), title, text, parent: parent.prd.clone() })
            });
            child.item.prd = Some(Arc::clone(prd));
            inherit_from_parent(&mut child.item, parent);
        }
        let ParsedItem { item, skip_reason, .. } = &mut parsed[index];
        item.is_group &= item.status == BacklogStatus::Open;
        if let Some(reason) = skip_reason.take().filter(|_| item.status == BacklogStatus::Open && !item.is_group) {
            item.mark_skipped(reason);
        }
    }
    link_schedulable_parents(parsed, &parents);
    Ok(())
}

fn inherit_from_parent(child: &mut Item, parent: &Item) {
    if parent.subtask_keys.is_empty() {
        child.group = Some(parent.id.clone());
    } else {
        child.group.clone_from(&parent.group);
        child.after.extend((!child.after.contains(&parent.id)).then(|| parent.id.clone()));
    }
    child.reach = child.reach.max(parent.reach);
    child.source_hold = child.source_hold.take().or_else(|| parent.source_hold.clone());
    match parent.status {
        _ if child.status != BacklogStatus::Open => {}
        BacklogStatus::Done => child.mark_skipped(format!("its parent {} is finished", parent.id)),
        BacklogStatus::Skipped(_) => child.mark_skipped(format!("its parent {} is skipped", parent.id)),
        BacklogStatus::Open => {}
    }
}

/// For each parent that is a job: lists its children in its prompt, and makes its dependants wait for them too.
fn link_schedulable_parents(parsed: &mut [ParsedItem], parents: &[Option<usize>]) {
    let list_ancestors = |index: usize| std::iter::successors(parents[index], |&ancestor| parents[ancestor]);
    let mut descendants: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for index in (0..parsed.len()).filter(|&index| parsed[index].item.status != BacklogStatus::Done) {
        for ancestor in list_ancestors(index) {
            if parsed[ancestor].item.status == BacklogStatus::Open && !parsed[ancestor].item.subtask_keys.is_empty() {
                descendants.entry(ancestor).or_default().push(index);
            }
        }
    }
    let mut subtask_ids: BTreeMap<ItemId, (usize, Vec<ItemId>)> = BTreeMap::new();
    for (parent, members) in descendants {
        let members = || members.iter().map(|&index| &parsed[index].item);
        let ids: Vec<ItemId> = members().map(|member| member.id.clone()).collect();
        let lines: String = members().map(|member| format!("\n- {} {}", member.id, member.title)).collect();
        let item = &mut parsed[parent].item;
        let text = format!("Later jobs do these, so leave them out:{lines}");
        item.prd = Some(Arc::new(Prd { id: String::new(), title: "Subtasks".into(), text, parent: item.prd.take() }));
        // Landing the last child marks the parent done, so no child may start without the parent's work.
        item.is_optional = false;
        item.after.retain(|id| !ids.contains(id));
        subtask_ids.insert(item.id.clone(), (parent, ids));
    }
    for (index, ParsedItem { item, .. }) in parsed.iter_mut().enumerate() {
        let parent_jobs = item.after.iter().filter_map(|id| subtask_ids.get(id));
        let unrelated =
            parent_jobs.filter(|(parent, _)| *parent != index && !list_ancestors(index).any(|other| other == *parent));
        let added: Vec<ItemId> =
            unrelated.flat_map(|(_, ids)| ids).filter(|id| !item.after.contains(id)).cloned().collect();
        item.after.extend(added);
    }
}
