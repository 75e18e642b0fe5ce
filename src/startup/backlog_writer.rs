//! Connects `backlog` to `repo`, neither of which imports the other.

use std::{collections::BTreeSet, path::Path};

use crate::{
    backlog::Backlog,
    model::{CompletionMarks, ItemKey},
    repo::{BacklogWriter, FileContents},
};

impl BacklogWriter for Backlog {
    fn list_paths(&self) -> Vec<String> {
        let mut paths = self.list_parts();
        for path in self.get_former_names().iter().flat_map(|name| self.list_parts_at(name)) {
            paths.extend((!paths.contains(&path)).then_some(path));
        }
        paths.retain(|path| Path::new(path).is_relative());
        paths
    }

    /// A database export is not edited on a branch. Its items are closed in the database when the base contains them.
    fn mark_done(&self, files: FileContents, marks: &CompletionMarks) -> (FileContents, BTreeSet<ItemKey>) {
        if self.is_database_export() {
            return Default::default();
        }
        Backlog::mark_items_done(self, &self.filter_backlog_files(files), marks)
    }

    fn list_done_keys(&self, files: FileContents) -> BTreeSet<ItemKey> {
        Backlog::list_done_keys(self, &self.filter_backlog_files(files))
    }
}
