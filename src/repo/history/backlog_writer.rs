//! The interface through which a landing reads and edits the backlog, whatever its format.

use std::{collections::BTreeSet, path::Path};

use crate::{
    model::{CompletionMarks, ItemKey, Sha},
    repo::git::{FileContents, ObjectStore},
};

/// Each `files` parameter is one version of the backlog.
pub trait BacklogWriter: Send + Sync {
    /// Its files and directories, relative to the repository root. A backlog outside the repository has none.
    fn list_paths(&self) -> Vec<String>;

    /// Returns the files that change when the items of `marks` are marked done, and the keys that `files` contains.
    fn mark_done(&self, files: FileContents, marks: &CompletionMarks) -> (FileContents, BTreeSet<ItemKey>);

    fn list_done_keys(&self, files: FileContents) -> BTreeSet<ItemKey>;

    fn contains_path(&self, path: &str) -> bool {
        self.list_paths().iter().any(|backlog_path| Path::new(path).starts_with(backlog_path))
    }
}

/// For items that come from a server, and are in no file.
impl BacklogWriter for () {
    fn list_paths(&self) -> Vec<String> {
        Vec::new()
    }

    fn mark_done(&self, _: FileContents, _: &CompletionMarks) -> (FileContents, BTreeSet<ItemKey>) {
        Default::default()
    }

    fn list_done_keys(&self, _: FileContents) -> BTreeSet<ItemKey> {
        BTreeSet::new()
    }
}

impl ObjectStore {
    /// The items that are marked done in the version of `backlog` that `tree` has.
    pub(in crate::repo) fn list_done_keys(&self, tree: &Sha, backlog: &dyn BacklogWriter) -> BTreeSet<ItemKey> {
        backlog.list_done_keys(self.read_files(tree, &backlog.list_paths()))
    }
}
