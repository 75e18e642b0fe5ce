//! Applies an edit of the backlog file to a running wave.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    model::{BacklogStatus, HoldKind, Item, Reach},
    util::text::pluralize,
    wave::{Wave, attempts::Interruption, item_index::ItemIndex, items::Origin},
};

#[derive(Debug, Default)]
struct BacklogDiff {
    added_count: usize,
    /// Unfinished items that agents must no longer work on.
    withdrawn: Vec<ItemIndex>,
    /// Items whose fingerprint has changed, so that an existing build no longer applies.
    text_changed_items: Vec<ItemIndex>,
}

impl Wave {
    pub(super) fn handle_backlog_change(&mut self, items: Vec<Arc<Item>>) {
        if !self.lifecycle.is_working() {
            return;
        }
        let mut diff = BacklogDiff::default();
        let is_listed = |origin: &Origin| matches!(origin, Origin::Backlog { is_removed: false, .. });
        let mut removed: BTreeSet<ItemIndex> =
            self.items.iter().filter(|(_, entry)| is_listed(entry.origin())).map(|(index, _)| index).collect();
        for (position, item) in items.into_iter().enumerate() {
            let index = self.items.find_index(&item.key).unwrap_or_else(|| {
                diff.added_count += usize::from(item.is_schedulable() && item.status == BacklogStatus::Open);
                self.items.add_item(Arc::clone(&item), Origin::BACKLOG, &self.config)
            });
            removed.remove(&index);
            self.apply_item_edit(index, item, position, &mut diff);
        }
        self.match_new_items_to_claims();
        for index in removed {
            let entry = &mut self.items[index];
            diff.withdrawn.extend((entry.is_open() && entry.landing().is_none()).then_some(index));
            entry.mark_removed();
        }
        self.interrupt_edited_items(&diff);
        // The wave's own completion marks also change the file, and need no notice.
        if diff.added_count + diff.withdrawn.len() + diff.text_changed_items.len() > 0 {
            let (added, withdrawn_count) = (pluralize(diff.added_count, "new item"), diff.withdrawn.len());
            self.context
                .record_notice(format!("the backlog has changed: {added}, and {withdrawn_count} no longer open"));
        }
        self.rebuild_scheduler();
    }

    fn apply_item_edit(&mut self, index: ItemIndex, item: Arc<Item>, position: usize, diff: &mut BacklogDiff) {
        let entry = &mut self.items[index];
        let (was_deploy, is_deploy) = (entry.item().reach == Reach::Deploy, item.reach == Reach::Deploy);
        let was_unfinished = entry.item().is_schedulable() && entry.is_open() && entry.landing().is_none();
        if was_unfinished && (item.status != BacklogStatus::Open || (is_deploy && !was_deploy)) {
            diff.withdrawn.push(index);
        }
        // Undo the stop that an earlier edit caused.
        if matches!(entry.origin(), Origin::Backlog { is_removed: true, .. }) || (was_deploy && !is_deploy) {
            entry.clear_hold_if(|hold| hold.kind == HoldKind::StoppedByUser);
            if self.is_interrupted(index) {
                self.attempts.update_attempt(index, |attempt| attempt.set_interruption(Interruption::Restart));
            }
        }
        let has_text_changed = !item.matches_fingerprint(self.items[index].item().fingerprint.as_ref());
        // `Landing::text_digest` keeps the old fingerprint, so the next wave builds the item again for its new text.
        let keeps_fingerprint = has_text_changed && self.attempts.is_landing(index);
        diff.text_changed_items.extend((has_text_changed && !keeps_fingerprint).then_some(index));
        self.items[index].apply_backlog_edit(item, position, keeps_fingerprint);
    }

    fn interrupt_edited_items(&mut self, diff: &BacklogDiff) {
        for &index in &diff.text_changed_items {
            if !self.list_owned_attempts(index).is_empty() {
                self.interrupt_attempts(index, Interruption::Restart);
            } else if self.items[index].is_built() && self.items[index].get_proposal().is_none() {
                self.items[index].record_mut().discard_build();
                self.persist_item(index);
            }
        }
        for &index in &diff.withdrawn {
            if !self.attempts.is_queued(index) {
                self.interrupt_attempts(index, Interruption::Stop);
            }
        }
    }
}
