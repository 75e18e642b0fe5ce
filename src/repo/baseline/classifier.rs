//! Deciding whether a changed file is a check definition, a test or a manifest with test settings.

use std::{cell::OnceCell, collections::HashSet};

use super::{
    definition::{self, CheckDefinition},
    finding::{BaselineReplacement, CheckFinding},
    manifest, test_code,
};
use crate::repo::git::{MAX_BLOB_BYTES, ObjectStore, TreeChange, TreeEntry};

const CHECK_DEFINITION_WARNING: &str = "is changed, and can decide what the check runs";

pub(super) struct CheckChangeClassifier<'a> {
    objects: &'a ObjectStore,
    definition: CheckDefinition,
    changes: &'a [TreeChange],
    added_test_lines: OnceCell<HashSet<String>>,
}

impl<'a> CheckChangeClassifier<'a> {
    pub fn new(objects: &'a ObjectStore, definition: CheckDefinition, changes: &'a [TreeChange]) -> Self {
        Self { objects, definition, changes, added_test_lines: OnceCell::new() }
    }

    /// `None` if the baseline commit keeps `change`.
    pub fn classify_change(&self, change: &TreeChange) -> Option<CheckFinding> {
        let path = change.path.to_string_lossy();
        let to_finding =
            |replacement| CheckFinding { replacement, is_suspect: true, warnings: vec![CHECK_DEFINITION_WARNING] };
        if self.definition.includes_path(&path, change.old.is_none()) {
            let (old, new) = self.read_both_versions(change);
            (!definition::only_adds_sources(&path, &old, &new)).then(|| to_finding(BaselineReplacement::BaseVersion))
        } else if test_code::is_test_file(&path)
            || test_code::is_spec_file(&path, || self.read_text(change.old.as_ref().or(change.new.as_ref())))
        {
            self.classify_test_file(&path, change)
        } else if manifest::is_manifest(&path) {
            let (old, new) = self.read_both_versions(change);
            let is_comparable = manifest::is_optional_manifest(&path) || (change.old.is_some() && change.new.is_some());
            is_comparable.then(|| manifest::restore_test_settings(&path, &old, &new))?.map(to_finding)
        } else if path.ends_with(".rs") && change.old.is_some() {
            let (old, new) = self.read_both_versions(change);
            let get_moved_lines = || self.added_test_lines.get_or_init(|| self.list_added_test_lines());
            test_code::compare_inline_tests(&old, &new, get_moved_lines)
        } else {
            None
        }
    }

    fn classify_test_file(&self, path: &str, change: &TreeChange) -> Option<CheckFinding> {
        // A new fixture is not read: there can be thousands.
        let is_new_fixture = change.old.is_none() && !test_code::is_source_file(path);
        let (old, new) = if is_new_fixture { Default::default() } else { self.read_both_versions(change) };
        let mut finding = test_code::compare_tests(&old, &new);
        if change.new.is_none() {
            (finding.is_suspect, finding.warnings) = (true, vec!["is deleted"]);
        }
        // A change of a binary fixture, a symlink or a mode has no lines to compare.
        finding.is_suspect |= change.old.is_some() && old == new;
        // The crate's own code may declare a new test module.
        let is_declared_module = change.old.is_none() && path.ends_with(".rs") && path.contains("src/");
        (!is_declared_module).then_some(finding)
    }

    fn list_added_test_lines(&self) -> HashSet<String> {
        let list_lines = |change: &TreeChange| {
            let (old, new) = self.read_both_versions(change);
            test_code::list_added_test_lines(&change.path.to_string_lossy(), &old, &new)
        };
        let rust_files = self.changes.iter().filter(|change| change.path.extension() == Some("rs".as_ref()));
        rust_files.flat_map(list_lines).collect()
    }

    /// Empty for `None`.
    fn read_text(&self, entry: Option<&TreeEntry>) -> String {
        let blob = entry.and_then(|entry| self.objects.read_small_blob(&entry.id, MAX_BLOB_BYTES));
        blob.map_or_default(String::from_utf8_lossy_owned)
    }

    fn read_both_versions(&self, change: &TreeChange) -> (String, String) {
        (self.read_text(change.old.as_ref()), self.read_text(change.new.as_ref()))
    }
}
