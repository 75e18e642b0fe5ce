//! A backlog's location and format. Sibling modules add its operations.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::formats::{BacklogFormat, CHECKLIST};

#[derive(Clone, Debug)]
pub struct Backlog {
    /// The absolute path of its file or directory.
    pub(super) path: PathBuf,
    /// Its path relative to the repository root, or its absolute path if it is outside the repository.
    pub(super) name: String,
    /// Its `name` before any rename. Keys depend on it.
    origin: String,
    /// Earlier values of `name`, under which a branch may still have it.
    former_names: Vec<String>,
    pub(super) format: &'static BacklogFormat,
    /// The completion time for formats that record one. It is fixed, so that composing a tree twice gives one result.
    pub(super) opened_at: Timestamp,
}

impl Backlog {
    /// A Markdown checklist, which need not exist yet.
    pub fn new_checklist(path: PathBuf, name: String) -> Self {
        Self::with_format(path, name, &CHECKLIST)
    }

    pub(super) fn with_format(path: PathBuf, name: String, format: &'static BacklogFormat) -> Self {
        let (origin, former_names) = (name.clone(), Vec::new());
        Self { path, name, origin, former_names, format, opened_at: Timestamp::now() }
    }

    /// A copy whose keys derive from the path `origin`.
    pub fn with_origin(&self, origin: &str, former_names: Vec<String>) -> Self {
        Self { origin: origin.to_owned(), former_names, ..self.clone() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn get_origin(&self) -> &str {
        &self.origin
    }

    pub fn get_former_names(&self) -> &[String] {
        &self.former_names
    }

    pub fn is_native(&self) -> bool {
        self.format.is_native()
    }

    /// The backlog's path if it is a directory, and otherwise its parent.
    pub(super) fn get_directory(&self) -> &Path {
        if self.format.parts.is_empty() { self.path.parent().unwrap_or(Path::new(".")) } else { &self.path }
    }
}
