//! Writes the patches that judges and advisers read.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use crate::{
    model::{ItemBranch, LandingCommit, NotStartedReason, PathContext, Result},
    prompt::{MAX_PATCH_BYTES, PresentedChange},
    repo::{Slot, WaveBranch},
    util::blocking::run_blocking,
    wave,
};

/// A copy of every patch that the judge was shown. It is in the slot's directory, where no child can change it.
const JUDGED_PATCH_FILE: &str = "judged.patch";
/// In the worktree's git directory: the change, and the change that it is compared with.
pub(super) const PATCH_FILE_NAMES: [&str; 2] = ["change.patch", "other.patch"];
/// The limit for a judge that cannot read files, and so must get the whole patch in its prompt.
const MAX_INLINE_API_PATCH_BYTES: usize = 2 << 20;

pub(super) fn get_patch_path(slot: &Slot, name: &str) -> PathBuf {
    slot.tree().join(".git").join(name)
}

/// Writes the patch of each of `commits` to `slot`. A patch is never truncated.
pub(super) fn present_changes(
    wave_branch: &WaveBranch,
    slot: &Slot,
    commits: &[&LandingCommit],
    can_read_files: bool,
) -> Result<Vec<PresentedChange>, NotStartedReason> {
    let max_bytes = if can_read_files { MAX_PATCH_BYTES } else { MAX_INLINE_API_PATCH_BYTES } / commits.len();
    let copy_path = slot.directory().join(JUDGED_PATCH_FILE);
    let mut copy = File::create(&copy_path).with_path(&copy_path)?;
    let present_change = |(commit, name): (&&LandingCommit, &str)| {
        let file = get_patch_path(slot, name);
        let summary = run_blocking(|| wave_branch.write_patch(&commit.parent, &commit.tree, &file, max_bytes))?;
        File::open(&file).and_then(|mut patch| io::copy(&mut patch, &mut copy)).with_path(&copy_path)?;
        match summary {
            None => Ok(PresentedChange::Patch(read_patch(&file)?)),
            Some(summary) if can_read_files => Ok(PresentedChange::TooLarge { summary, file }),
            Some(_) => Err(NotStartedReason::JudgeUnsuitable(format!(
                "the diff exceeds {} KiB, the limit for a judge that cannot read files",
                max_bytes >> 10
            ))),
        }
    };
    commits.iter().zip(PATCH_FILE_NAMES).map(present_change).collect()
}

/// The patch of `branch`, or a summary of a large one, which suffices because an adviser approves nothing.
pub(super) fn read_patch_or_summary(wave_branch: &WaveBranch, slot: &Slot, branch: &ItemBranch) -> Result<String> {
    let file = get_patch_path(slot, PATCH_FILE_NAMES[0]);
    run_blocking(|| wave_branch.write_patch(&branch.base_commit, &branch.commit, &file, MAX_PATCH_BYTES / 4))?
        .map_or_else(|| read_patch(&file), Ok)
}

/// Whether the JSON object that ends a judge's `message` also occurs in a patch that the judge was shown.
pub(super) fn is_quoted_from_patch(slot: &Slot, message: &str) -> bool {
    File::open(slot.directory().join(JUDGED_PATCH_FILE)).is_ok_and(|patch| {
        run_blocking(|| wave::is_response_in_patch(message, BufReader::new(patch).bytes().map_while(Result::ok)))
    })
}

fn read_patch(file: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy_owned(fs::read(file).with_path(file)?))
}
