//! Merging commits without a checkout. The `git` program does it, so merge drivers and attributes apply.

use std::path::Path;

use super::{command::GitCommand, objects::ObjectStore, repository::Repo};
use crate::model::{Result, Sha};

/// Older versions ignore `GIT_ATTR_SOURCE`, except for 2.41 and 2.42, whose `merge-tree` crashes with it.
const MIN_ATTR_SOURCE_VERSION: (u32, u32) = (2, 43);
const MIN_MERGE_BASE_OPTION_VERSION: (u32, u32) = (2, 40);

#[derive(Debug)]
pub(in crate::repo) struct MergedTree {
    /// It has conflict markers in the `conflicts` paths.
    pub tree: Sha,
    pub conflicts: Vec<String>,
}

impl MergedTree {
    pub fn from_clean_tree(tree: Sha) -> Self {
        Self { tree, conflicts: Vec::new() }
    }
}

impl Repo {
    /// Applies the difference between `base` and `theirs` to `ours`.
    pub(in crate::repo) fn merge_with_base(
        &self,
        objects: &ObjectStore,
        base: &Sha,
        ours: &Sha,
        theirs: &Sha,
    ) -> Result<MergedTree> {
        if base == ours || base == theirs {
            return objects.get_tree_id(if base == ours { theirs } else { ours }).map(MergedTree::from_clean_tree);
        }
        // Finding the merge base walks every commit that has landed since, which makes a long queue quadratic.
        if self.has_git_version(MIN_MERGE_BASE_OPTION_VERSION)? {
            return run_merge_tree(self.build_merge_command(ours)?.arg(format!("--merge-base={base}")), ours, theirs);
        }
        if objects.find_merge_base(ours, theirs)?.as_ref() == Some(base) {
            return self.merge_commits(ours, theirs);
        }
        // An older git finds `base` if it is the parent of both sides.
        let reparent = |side: &Sha| objects.create_commit(side, &[base], "A side of a merge\n");
        self.merge_commits(&reparent(ours)?, &reparent(theirs)?)
    }

    pub(in crate::repo) fn merge_commits(&self, ours: &Sha, theirs: &Sha) -> Result<MergedTree> {
        run_merge_tree(self.build_merge_command(ours)?, ours, theirs)
    }

    /// Writes the result's objects to the directory `scratch`, and nothing to the repository.
    pub(in crate::repo) fn merge_in_scratch(&self, scratch: &Path, ours: &Sha, theirs: &Sha) -> Result<MergedTree> {
        let escaped =
            self.common_directory().join("objects").to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"");
        let command = self.build_merge_command(ours)?.env("GIT_OBJECT_DIRECTORY", scratch);
        run_merge_tree(command.env("GIT_ALTERNATE_OBJECT_DIRECTORIES", format!("\"{escaped}\"")), ours, theirs)
    }

    /// If git supports it, attributes come from `ours` and not from the user's checkout.
    fn build_merge_command(&self, ours: &Sha) -> Result<GitCommand> {
        let mut command = self.build_git_command();
        if self.has_git_version(MIN_ATTR_SOURCE_VERSION)? {
            command = command.env("GIT_ATTR_SOURCE", &**ours);
        }
        Ok(command.args(["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z"]))
    }
}

fn run_merge_tree(command: GitCommand, ours: &Sha, theirs: &Sha) -> Result<MergedTree> {
    let mut command = command.args([ours, theirs].map(|id| &**id));
    let output = command.capture_output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let mut fields = stdout.split('\0').filter(|field| !field.is_empty());
    // Exit code 1 is a conflict or an invalid argument. Only a conflict prints a tree.
    let (Some(tree), Some(exit_code @ (0 | 1))) = (fields.next(), output.status.code()) else {
        return Err(command.create_exit_error(&output).into());
    };
    let mut conflicts: Vec<String> = fields.map(Into::into).collect();
    if exit_code == 1 && conflicts.is_empty() {
        conflicts.push("a renamed directory".into());
    }
    Ok(MergedTree { tree: tree.into(), conflicts })
}

/// Only a marker whose label is a full commit id counts, so that an example in a document does not.
pub(in crate::repo) fn is_conflict_marker(line: &[u8]) -> bool {
    let label = line.splitn(2, |&byte| byte == b' ').nth(1).and_then(|label| label.get(..40));
    (line.starts_with(b"<<<<<<<") || line.starts_with(b">>>>>>>"))
        && label.is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
}
