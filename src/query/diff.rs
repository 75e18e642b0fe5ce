//! An item's changes as a patch.

use std::{fs, sync::Arc};

use super::{reader::LedgerReader, target::QueryTarget};
use crate::{
    model::{ItemState, JournalEntry, JournalRow, PathContext, Result, Secrets, Sha},
    repo::{BranchStatus, WaveBranch},
    util::text::sanitize_text,
};

#[derive(Clone, Debug, serde::Serialize)]
pub struct ItemDiff {
    /// The source of the patch, or the reason that there is none.
    pub note: String,
    pub patch: String,
}

/// The landed commit of item `id`, or else the current content of its branch.
pub async fn query_diff(target: &QueryTarget, id: &str) -> Result<ItemDiff> {
    let reader = LedgerReader::open_local(&target.repo.get_state_directory(), &target.wave).await?;
    let (database, fingerprints) = (reader.database(), reader.fingerprints().clone());
    let result = async {
        let history = reader.read_item_history(id).await?;
        Ok((history, database.load_item_journal(&target.wave, id).await?, reader.list_unfinished_jobs().await?))
    }
    .await;
    let (history, records, unfinished_jobs) = reader.close_database(result).await?;
    let find_landing = |record: &JournalRow| match &record.entry {
        JournalEntry::Landed { landing, .. } => Some((landing.commit.clone(), landing.unchanged)),
        _ => None,
    };
    let landing = match &history.snapshot {
        Some(item) => item.commit.clone().map(|commit| (commit, item.state == ItemState::Unchanged)),
        None => records.iter().rev().find_map(find_landing),
    };
    let branch_status = BranchStatus::from_base("", Sha::from(""));
    let wave_branch =
        WaveBranch::new(target.repo.clone(), &target.wave, &branch_status, Arc::new(()), Secrets::default());
    let (id, mut item_branches) = (&history.id, wave_branch.find_item_branches()?);
    let (mut note, range) = match (landing, history.snapshot.as_ref().and_then(|item| item_branches.remove(&item.key)))
    {
        (Some((_, true)), _) => (format!("{id} needed no edit"), None),
        (Some((commit, false)), _) => {
            (format!("{id} landed as {}", commit.as_short()), Some((Sha(format!("{commit}^")), commit)))
        }
        (None, Some(saved)) => {
            (format!("{id} has not landed; this is {}", saved.branch), Some((saved.base_commit, saved.commit)))
        }
        (None, None) => (format!("{id} has no saved work"), None),
    };
    // Uncommitted edits are not diffed, because git may run in a child's worktree only inside the child's sandbox.
    let launches =
        unfinished_jobs.iter().filter(|job| job.item == *id && job.step.is_editing()).flat_map(|job| &job.launch);
    note.extend(launches.map(|launch| format!("; a job's unsaved edits are in {}", launch.worktree.display())));
    let Some((from, to)) = range else { return Ok(ItemDiff { note, patch: String::new() }) };
    let file = tempfile::NamedTempFile::new().with_path(&std::env::temp_dir())?;
    wave_branch.write_patch(&from, &to, file.path(), usize::MAX)?;
    let patch = fingerprints.mask_text(&String::from_utf8_lossy(&fs::read(file.path()).with_path(file.path())?));
    Ok(ItemDiff { note, patch: sanitize_text(&patch) })
}
