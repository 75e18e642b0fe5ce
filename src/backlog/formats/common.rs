//! Functions that several formats use to build items.

use std::sync::Arc;

use crate::{
    backlog::parsed_item::ParsedItem,
    model::{BacklogPhase, Item, Prd},
    util::text::truncate_to_line,
};

/// A PRD with a name and no text.
pub(super) fn build_label_prd(name: &str, parent: Option<Arc<Prd>>) -> Arc<Prd> {
    Arc::new(Prd { id: name.to_owned(), title: name.to_owned(), text: String::new(), parent })
}

/// A phase that is named after `first_item` and waits for the phases in `after`.
pub(super) fn build_phase<'a>(
    first_item: &Item,
    after: impl IntoIterator<Item = &'a Arc<BacklogPhase>>,
) -> Arc<BacklogPhase> {
    Arc::new(BacklogPhase {
        name: first_item.key.to_string(),
        after: after.into_iter().map(|phase| phase.name.clone()).collect(),
    })
}

/// Makes each of `groups`, a list of indices into `parsed`, a phase that waits for the previous one.
pub(super) fn assign_sequential_phases(parsed: &mut [ParsedItem], groups: impl IntoIterator<Item = Vec<usize>>) {
    let mut phase = None;
    for group in groups.into_iter().filter(|group| !group.is_empty()) {
        phase = Some(build_phase(&parsed[group[0]].item, &phase));
        group.into_iter().for_each(|index| parsed[index].item.phase.clone_from(&phase));
    }
}

pub(super) fn skip_for_status(item: &mut Item, status: &str) {
    item.mark_skipped(format!("its status is {:?}", truncate_to_line(status, 40)));
}
