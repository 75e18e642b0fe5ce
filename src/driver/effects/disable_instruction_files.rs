//! Renames the instruction files that a read-only judge's CLI would load, since the change's author can write them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::judge_patches::{PATCH_FILE_NAMES, get_patch_path};
use crate::{
    model::{PathContext, Result, Sha},
    repo::{Repo, Slot},
    util::text::format_truncated_list,
};

/// Renames each file or directory of the worktree that has one of `file_names` and is not in `copies`. Returns `prompt`,
/// updated for the renames. `commit` is the one that is checked out.
pub(super) fn disable_instruction_files(
    repo: &Repo,
    slot: &Slot,
    commit: &Sha,
    file_names: &[&str],
    copies: &[PathBuf],
    mut prompt: String,
) -> Result<String> {
    if file_names.is_empty() {
        return Ok(prompt);
    }
    let (objects, worktree) = (repo.open_objects()?, slot.tree());
    let (tree, mut renamed_paths) = (objects.get_tree_id(commit)?, Vec::new());
    let mut entries = walkdir::WalkDir::new(worktree).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        let (path, relative_path) = (entry.path(), entry.path().strip_prefix(worktree).unwrap_or(entry.path()));
        let is_instruction_file = file_names.iter().any(|name| entry.file_name().eq_ignore_ascii_case(name))
            && !copies.iter().any(|copy| copy == relative_path);
        if entry.file_type().is_dir() && (is_instruction_file || !objects.has_path(&tree, relative_path)) {
            entries.skip_current_dir();
        }
        if is_instruction_file {
            fs::rename(path, find_unused_path(path, "inert")).with_path(path)?;
            renamed_paths.push(format!("{relative_path:?}"));
        }
    }
    // The read tools of such a CLI may deny access to all of `.git`.
    for name in PATCH_FILE_NAMES {
        let patch_path = get_patch_path(slot, name);
        if prompt.contains(&*patch_path.to_string_lossy()) {
            let new_path = find_unused_path(&worktree.join(format!("gbfleet-{name}")).with_extension(""), "patch");
            fs::rename(&patch_path, &new_path).with_path(&patch_path)?;
            prompt = prompt.replace(&*patch_path.to_string_lossy(), &new_path.to_string_lossy());
        }
    }
    if !renamed_paths.is_empty() {
        let names = format_truncated_list(&renamed_paths);
        prompt += &format!("\nSo that they cannot instruct you, your copies of these end in `.inert`: {names}.\n");
    }
    Ok(prompt)
}

/// Appends `extension` to `path`, repeatedly if the result exists.
fn find_unused_path(path: &Path, extension: &str) -> PathBuf {
    let extended = path.with_added_extension(extension);
    if extended.symlink_metadata().is_ok() { find_unused_path(&extended, extension) } else { extended }
}
