//! The input of a format's parser.

use std::{borrow::Cow, path::Path, sync::Arc};

use jiff::Timestamp;

use super::{
    limits::MAX_ITEM_BYTES,
    paths::{list_documents, read_file_prefix},
};
use crate::{model::Prd, util::text::decode_text};

/// One version of a backlog: each file's path relative to the repository root, and its content.
pub type BacklogFiles = Vec<(String, Vec<u8>)>;

#[derive(Clone, Copy)]
pub(super) enum ParsePurpose<'a> {
    /// Listing or running the items, with the value of `--prd`.
    Work(Option<&'a str>),
    /// Only keys and statuses are needed, from every list in the file.
    StatusOnly,
}

/// One decoded version of a backlog. `name`, `origin` and `opened_at` are those of the `Backlog`.
pub(super) struct ParseInput<'a> {
    pub(super) name: &'a str,
    pub(super) origin: &'a str,
    pub(super) directory: &'a Path,
    pub(super) document_patterns: &'a [&'a str],
    pub(super) opened_at: Timestamp,
    /// Each file's name and text.
    pub(super) files: Vec<(&'a str, Cow<'a, str>)>,
    pub(super) purpose: ParsePurpose<'a>,
}

impl ParseInput<'_> {
    /// The text of a single-file backlog.
    pub fn get_text(&self) -> &str {
        self.files.first().map_or("", |(_, text)| text)
    }

    /// The documents adjacent to the backlog, as a PRD chain named after their directory. They may be uncommitted
    /// and an agent cannot read the user's checkout, so each item carries their text.
    pub fn load_documents(&self) -> Option<Arc<Prd>> {
        if matches!(self.purpose, ParsePurpose::StatusOnly) || self.document_patterns.is_empty() {
            return None;
        }
        let mut parent = None;
        for path in list_documents(self.directory, self.document_patterns) {
            let Ok(bytes) = read_file_prefix(&path, MAX_ITEM_BYTES) else { continue };
            let relative_path = path.strip_prefix(self.directory).unwrap_or(&path);
            let title = Path::new(self.name).with_file_name(relative_path).to_string_lossy().into_owned();
            parent = Some(Arc::new(Prd { id: String::new(), title, text: decode_text(&bytes).into_owned(), parent }));
        }
        let name = self.directory.file_name()?.to_string_lossy().into_owned();
        Some(Arc::new(Prd { id: name.clone(), title: name, text: String::new(), parent }))
    }
}
