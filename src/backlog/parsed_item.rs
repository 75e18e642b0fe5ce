//! An item with its location in the backlog's files.

use super::text_edit::TextEdit;
use crate::{
    model::{Item, ItemFingerprint},
    util::text::compute_digest,
};

#[derive(Debug)]
pub(super) struct ParsedItem {
    pub(super) item: Item,
    /// The index of the file that contains it.
    pub(super) file_index: usize,
    /// The edits that mark it done.
    pub(super) done_edits: Vec<TextEdit>,
    /// The index of the item that it is a step or a child of.
    pub(super) parent_index: Option<usize>,
    /// In a checklist: the offset at which its text ends.
    pub(super) end_offset: usize,
    /// Why it is not a job although it is open. Its children can still be jobs.
    pub(super) skip_reason: Option<String>,
    /// It is a parent whose children do not cover its work, so it is a job that runs before them.
    pub(super) has_own_work: bool,
    /// In a checklist: its [`ItemFingerprint::section`].
    pub(super) section: String,
}

impl ParsedItem {
    pub fn new(item: Item, done_edits: Vec<TextEdit>) -> Self {
        let (parent_index, skip_reason, section) = Default::default();
        Self { item, file_index: 0, done_edits, parent_index, end_offset: 0, skip_reason, has_own_work: false, section }
    }

    /// Sets `item.fingerprint`, which ignores whitespace and the state of checkboxes in the description.
    pub fn set_fingerprint(&mut self) {
        let description = self.item.description.replace("[x]", "[ ]").replace("[X]", "[ ]");
        let text = &compute_digest(description.split_whitespace());
        self.item.fingerprint = Some(ItemFingerprint { text, section: &self.section }.to_serialized());
    }
}
