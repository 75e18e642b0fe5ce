//! Marks items done, changing as few bytes as possible.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    process::Command,
};

use petgraph::algo::kosaraju_scc;

use super::{
    descriptor::Backlog,
    formats::DatabaseTool,
    input::{BacklogFiles, ParsePurpose},
    parsed_item::ParsedItem,
    text_edit,
};
use crate::model::{
    BacklogStatus, CompletionMarks, DependencyGraph, Error, Item, ItemKey, Result, build_unconditional_marks,
};

impl Backlog {
    /// Marks the items in `marks` done in `files`, with their steps and the parents that they complete. Returns the
    /// changed files, and the keys of `marks` that are now done. Both are empty if `files` cannot be parsed.
    pub fn mark_items_done(&self, files: &BacklogFiles, marks: &CompletionMarks) -> (BacklogFiles, BTreeSet<ItemKey>) {
        self.apply_completion_marks(files, marks, |parsed| self.list_parents_of_added_items(files, parsed))
    }

    fn apply_completion_marks(
        &self,
        files: &BacklogFiles,
        marks: &CompletionMarks,
        list_unfinished: impl Fn(&[ParsedItem]) -> BTreeSet<ItemKey>,
    ) -> (BacklogFiles, BTreeSet<ItemKey>) {
        let mut parsed = self.parse_files(files, ParsePurpose::StatusOnly).unwrap_or_default();
        parsed.iter_mut().filter(|entry| marks.contains_key(&entry.item.key)).for_each(ParsedItem::set_fingerprint);
        let (marked_indices, done_keys) = propagate_completion(&mut parsed, marks, list_unfinished);
        let mut edits: BTreeMap<usize, Vec<&text_edit::TextEdit>> = BTreeMap::new();
        for entry in marked_indices.into_iter().map(|index| &parsed[index]) {
            edits.entry(entry.file_index).or_default().extend(&entry.done_edits);
        }
        let edits_only_checkboxes = edits.values().flatten().all(|edit| edit.text == "x");
        let mut after = files.clone();
        edits.into_iter().for_each(|(index, edits)| after[index].1 = text_edit::apply_edits(&files[index].1, edits));
        // A YAML alias can share one value among items, so the result is reparsed to check that no other item changed.
        let list_statuses = |parsed: &[ParsedItem]| {
            Vec::from_iter(parsed.iter().map(|entry| (entry.item.key.clone(), entry.item.status)))
        };
        if !edits_only_checkboxes
            && !self
                .parse_files(&after, ParsePurpose::StatusOnly)
                .is_ok_and(|reparsed| list_statuses(&reparsed) == list_statuses(&parsed))
        {
            return Default::default();
        }
        let changed_files = after.into_iter().zip(files).filter(|(after, before)| after != *before);
        (changed_files.map(|(file, _)| file).collect(), done_keys)
    }

    /// The parents that have an unfinished child in the files on disk that is missing from `files`.
    fn list_parents_of_added_items(&self, files: &BacklogFiles, parsed: &[ParsedItem]) -> BTreeSet<ItemKey> {
        let parse = |files: &BacklogFiles| self.parse_files(files, ParsePurpose::StatusOnly).unwrap_or_default();
        let Some(on_disk) = self.load_files().ok().filter(|on_disk| on_disk != files).as_ref().map(parse) else {
            return BTreeSet::new();
        };
        let known_keys: BTreeSet<&ItemKey> = parsed.iter().map(|entry| &entry.item.key).collect();
        let added = on_disk
            .iter()
            .filter(|entry| entry.item.status != BacklogStatus::Done && !known_keys.contains(&entry.item.key));
        added.filter_map(|entry| Some(on_disk[entry.parent_index?].item.key.clone())).collect()
    }

    /// The keys of the items that are done in `files`.
    pub fn list_done_keys(&self, files: &BacklogFiles) -> BTreeSet<ItemKey> {
        let parsed = self.parse_files(files, ParsePurpose::StatusOnly).unwrap_or_default();
        parsed
            .into_iter()
            .filter(|entry| entry.item.status == BacklogStatus::Done)
            .map(|entry| entry.item.key)
            .collect()
    }

    /// Marks `keys` done in the files on disk. Replaces each file atomically, and retries after a concurrent edit.
    pub fn mark_done_in_place(&self, keys: &BTreeSet<ItemKey>) -> Result<()> {
        let mut is_complete = keys.is_empty();
        let marks = build_unconditional_marks(keys);
        while !is_complete {
            let before = self.load_files()?;
            let contents: BTreeMap<&String, &Vec<u8>> = before.iter().map(|(name, bytes)| (name, bytes)).collect();
            is_complete = true;
            let (changed_files, _) =
                self.apply_completion_marks(&before, &marks, |parsed| list_unbuilt_parents(parsed, keys));
            for (name, after) in changed_files {
                is_complete &= self.replace_file_if_unchanged(&name, contents[&name], &after)?;
            }
        }
        Ok(())
    }

    fn find_database_tool(&self) -> Option<&'static DatabaseTool> {
        self.format.database_tool.as_ref().filter(|tool| (tool.has_database)(self.get_directory()))
    }

    /// Whether the file is an export of a database, in which case items must be closed in the database.
    pub fn is_database_export(&self) -> bool {
        self.find_database_tool().is_some()
    }

    /// Checks that the program that closes items in the database is installed.
    pub fn check_database_tool(&self) -> Result<()> {
        match self.find_database_tool().filter(|tool| which::which(tool.program).is_err()) {
            Some(DatabaseTool { program, .. }) => Err(Error::config(
                format_args!(
                    "{} is a database export, and `{program}`, which closes its items, is not on PATH",
                    self.name
                ),
                format_args!("Install {}, or add `{program}` to PATH", self.format.name),
            )),
            None => Ok(()),
        }
    }

    /// The commands that close `keys` in the database, and the parents that they complete. Prerequisites and
    /// children come first, as the tool requires.
    pub fn build_close_commands(&self, keys: &BTreeSet<ItemKey>) -> Result<Vec<Command>> {
        let Some(tool) = self.find_database_tool().filter(|_| !keys.is_empty()) else { return Ok(Vec::new()) };
        let files = self.load_files()?;
        let items = self.build_items(&files, None)?;
        let mut parsed =
            self.parse_files(&files, ParsePurpose::StatusOnly).map_err(|error| error.into_error(&files, &self.name))?;
        let marks = build_unconditional_marks(keys);
        let (marked_indices, _) = propagate_completion(&mut parsed, &marks, |all| list_unbuilt_parents(all, keys));
        let marked_indices = BTreeSet::from_iter(marked_indices);
        let reverse_order = kosaraju_scc(&DependencyGraph::new(&items).to_petgraph());
        let indices = reverse_order.iter().flatten().rev().map(|node| node.index());
        let directory = self.get_directory().with_file_name("");
        let build_command = |index: usize| {
            let mut command = Command::new(tool.program);
            command.args(tool.close_arguments).arg(&*items[index].id).current_dir(&directory);
            command
        };
        Ok(indices.filter(|index| marked_indices.contains(index)).map(build_command).collect())
    }
}

/// The parents that have work of their own, and are not among `built_keys`.
fn list_unbuilt_parents(parsed: &[ParsedItem], built_keys: &BTreeSet<ItemKey>) -> BTreeSet<ItemKey> {
    let parent_keys = parsed.iter().filter(|entry| entry.has_own_work).map(|entry| &entry.item.key);
    parent_keys.filter(|key| !built_keys.contains(key)).cloned().collect()
}

/// Returns the indices of the items that it marked, and the keys of `marks` that are now done.
/// `list_unfinished` returns the parents that stay open regardless of their children in `parsed`.
fn propagate_completion(
    parsed: &mut [ParsedItem],
    marks: &CompletionMarks,
    list_unfinished: impl Fn(&[ParsedItem]) -> BTreeSet<ItemKey>,
) -> (Vec<usize>, BTreeSet<ItemKey>) {
    let unfinished_keys = OnceCell::new();
    let is_built =
        |item: &Item| marks.get(&item.key).is_some_and(|fingerprint| item.matches_fingerprint(fingerprint.as_ref()));
    let is_step = |entry: &ParsedItem| entry.item.parent.is_some();
    let should_mark = |entry: &ParsedItem| {
        !is_step(entry) && is_built(&entry.item) && !matches!(entry.item.status, BacklogStatus::Skipped(_))
    };
    let built_indices: Vec<usize> = (0..parsed.len()).filter(|&index| should_mark(&parsed[index])).collect();
    let (mut steps, mut open_child_counts) = (vec![Vec::new(); parsed.len()], vec![0usize; parsed.len()]);
    for (index, entry) in parsed.iter().enumerate() {
        match entry.parent_index {
            Some(parent) if is_step(entry) => steps[parent].push(index),
            Some(parent) => open_child_counts[parent] += usize::from(entry.item.status != BacklogStatus::Done),
            None => {}
        }
    }
    // A parent that is a job is marked with its last child, because the children of a done parent never start.
    let is_deferred = |index: usize| parsed[index].has_own_work && open_child_counts[index] > 0;
    let mut queue: Vec<usize> = built_indices.iter().copied().filter(|&index| !is_deferred(index)).collect();
    let mut marked_indices = Vec::new();
    while let Some(index) = queue.pop() {
        queue.append(&mut steps[index]);
        let entry = &mut parsed[index];
        if entry.item.status == BacklogStatus::Open {
            entry.item.status = BacklogStatus::Done;
            marked_indices.push(index);
            if let Some(parent) = entry.parent_index.filter(|_| !is_step(entry)) {
                open_child_counts[parent] -= 1;
                let is_complete = open_child_counts[parent] == 0
                    && !unfinished_keys.get_or_init(|| list_unfinished(parsed)).contains(&parsed[parent].item.key);
                queue.extend(is_complete.then_some(parent));
            }
        }
    }
    let done =
        built_indices.into_iter().map(|index| &parsed[index].item).filter(|item| item.status == BacklogStatus::Done);
    (marked_indices, done.map(|item| item.key.clone()).collect())
}
