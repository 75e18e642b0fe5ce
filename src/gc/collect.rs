//! `gbfleet gc`, and the log limits that every wave applies when it ends.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::workspaces::{list_own_workspaces, list_slots};
use crate::{
    ledger::{Database, MetadataKind, SupervisorLock},
    model::{ItemKey, ItemRecord, PathContext, Result, Sha},
    repo::{Repo, Slot},
};

const MAX_KEPT_RUN_COUNT: usize = 50;
const MAX_KEPT_LOG_BYTES: u64 = 1 << 30;

/// Something that `gc` removes or keeps.
#[derive(Debug)]
pub(crate) enum GcEntry {
    Directory {
        path: PathBuf,
        bytes: u64,
    },
    Branch(String, Sha),
    /// Names what is kept, and why.
    Kept(String),
}

type OnEntry<'a> = &'a mut dyn FnMut(GcEntry);

/// Never removes a slot that may have unsaved edits, or a branch with unmerged work.
pub(crate) async fn collect_garbage(repo: Repo, dry_run: bool, on_entry: OnEntry<'_>) -> Result<()> {
    let state_directory = repo.get_state_directory();
    let needs_lock = !dry_run && Database::exists_in(&state_directory);
    let _lock = needs_lock.then(|| SupervisorLock::acquire_lock(&state_directory)).transpose()?;
    if needs_lock {
        repo.clear_stale_locks();
    }
    // Read-only, so that this works on a full disk.
    let database = Database::open_read_only(&state_directory).await?;
    for workspace in list_own_workspaces(&database, &repo).await? {
        remove_slots_and_logs(&workspace, &repo, dry_run, on_entry)?;
    }
    for (wave, base) in database.list_metadata(MetadataKind::Base).await? {
        let records = database.load_item_records(&wave).await?;
        let select_keys = |predicate: &dyn Fn(&ItemRecord) -> bool| -> BTreeSet<ItemKey> {
            records.iter().filter(|(_, record)| predicate(record)).map(|(key, _)| key.clone()).collect()
        };
        let finished = select_keys(&|record| {
            record.landed.is_some() || record.completed_build.as_ref().is_some_and(|build| build.proposal.is_some())
        });
        let rejected =
            select_keys(&|record| record.rejected_candidate_of.as_ref().is_some_and(|it| finished.contains(it)));
        for (branch, commit, is_removable) in repo.list_branches_for_gc(&wave, &base, &finished, &rejected)? {
            if !is_removable {
                on_entry(GcEntry::Kept(format!("{branch} has work that has not landed, or is checked out")));
                continue;
            }
            if !dry_run {
                repo.delete_branch(&branch, &commit)?;
            }
            on_entry(GcEntry::Branch(branch, commit));
        }
    }
    Ok(())
}

/// Removes the oldest logs in `workspace`, down to `MAX_KEPT_RUN_COUNT` runs and `MAX_KEPT_LOG_BYTES`.
pub(crate) fn trim_logs(workspace: &Path, repo: &Repo) -> Result<()> {
    let expired = list_expired_logs(workspace, &list_slots(workspace, repo), MAX_KEPT_RUN_COUNT, MAX_KEPT_LOG_BYTES);
    expired.iter().try_for_each(|directory| fs::remove_dir_all(directory).with_path(directory))
}

fn remove_slots_and_logs(workspace: &Path, repo: &Repo, dry_run: bool, on_entry: OnEntry<'_>) -> Result<()> {
    let slots = list_slots(workspace, repo);
    for slot in &slots {
        if slot.is_assigned() {
            on_entry(GcEntry::Kept(format!(
                "{} may hold unsaved work, which the next wave saves",
                slot.tree().display()
            )));
            continue;
        }
        let bytes = measure_directory_bytes(slot.directory());
        if !dry_run {
            slot.remove_directory()?;
        }
        on_entry(GcEntry::Directory { path: slot.directory().to_owned(), bytes });
    }
    for path in list_expired_logs(workspace, &slots, 1, 0) {
        let bytes = measure_directory_bytes(&path);
        if !dry_run {
            fs::remove_dir_all(&path).with_path(&path)?;
        }
        on_entry(GcEntry::Directory { path, bytes });
    }
    Ok(())
}

/// The run directories beyond the newest `max_run_count` or `max_bytes`. The newest run never expires, nor does one with
/// a job that one of `slots` is assigned to.
fn list_expired_logs(workspace: &Path, slots: &[Slot], max_run_count: usize, max_bytes: u64) -> Vec<PathBuf> {
    let mut runs: Vec<PathBuf> =
        fs::read_dir(workspace.join("logs")).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    runs.sort_by(|a, b| b.cmp(a));
    let mut total_bytes = 0;
    let kept_runs = runs.iter().take(max_run_count).take_while(|run| {
        total_bytes += measure_directory_bytes(run);
        total_bytes <= max_bytes
    });
    let kept_count = kept_runs.count().max(1);
    let open_jobs: Vec<PathBuf> = slots.iter().filter_map(|slot| Some(slot.read_assignment()?.job_directory)).collect();
    runs.into_iter().skip(kept_count).filter(|run| !open_jobs.iter().any(|job| job.starts_with(run))).collect()
}

fn measure_directory_bytes(directory: &Path) -> u64 {
    let files = walkdir::WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}
