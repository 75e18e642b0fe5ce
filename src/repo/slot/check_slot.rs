//! A slot in which only setup and verify run.
//!
//! Invariant: when a check starts, the slot's caches contain only what setup and verify wrote in
//! passing checks of trees that have landed. A check's output stays in the worktree until the next
//! check, which captures it in the snapshot if its tree has landed by then, and otherwise rolls it back.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    CHECK_STATE_FILE, Slot, SlotConfig,
    cache_snapshot::{CacheSnapshot, FileFingerprints, SyncDirection},
    setup_record::SetupRecord,
};
use crate::{
    model::{Result, Sha},
    repo::worktree::{
        Worktree,
        filesystem::{is_directory, is_within, remove_path, remove_within},
        path_set::PathSet,
        scan::is_build_cache,
    },
    util::json_file::{read_json, write_json},
};

const CACHE_MANIFEST_FILE: &str = "caches.json";
const SNAPSHOT_DIRECTORY: &str = "caches";

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct CheckSlotState {
    /// The tree of the slot's last check, if that passed.
    passed_tree: Option<Sha>,
}

/// The contents of the snapshot.
#[derive(Debug, Default, Serialize, Deserialize)]
struct CacheManifest {
    roots: Vec<PathBuf>,
    fingerprints: FileFingerprints,
    #[serde(rename = "stamp")]
    setup_record: Option<SetupRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheReset {
    Ready,
    /// Output was discarded, and there is no snapshot: every check would be a cold build.
    NeedsWarmUp,
}

impl Slot {
    pub fn is_check_slot(&self) -> bool {
        self.directory.join(CHECK_STATE_FILE).exists()
    }

    pub fn has_cache_snapshot(&self) -> bool {
        self.directory.join(CACHE_MANIFEST_FILE).exists()
    }

    /// Makes the output of the check that just passed on `tree` eligible for the snapshot.
    pub fn record_passed_tree(&self, tree: Sha) -> Result<()> {
        write_json(&self.directory.join(CHECK_STATE_FILE), &CheckSlotState { passed_tree: Some(tree) })
    }

    /// Establishes the module's invariant for a check of `commit`. `reset_worktree` must follow.
    pub fn reset_caches(
        &self,
        commit: &Sha,
        config: &SlotConfig,
        has_landed: impl Fn(&Sha) -> bool,
    ) -> Result<CacheReset> {
        let [state_file, manifest_file] = [CHECK_STATE_FILE, CACHE_MANIFEST_FILE].map(|name| self.directory.join(name));
        let state: Option<CheckSlotState> = read_json(&state_file);
        if state != Some(CheckSlotState::default()) {
            self.clear_temp_directory()?;
            write_json(&state_file, &CheckSlotState::default())?;
        }
        let landed_tree = state.and_then(|state| state.passed_tree).filter(has_landed);
        let (previous, record) = (read_json::<CacheManifest>(&manifest_file), self.read_setup_record());
        let worktree = self.open_worktree(&config.keep);
        let mut roots = list_cache_directories(&worktree, landed_tree.as_ref().unwrap_or(commit))?;
        roots.extend(record.iter().flat_map(SetupRecord::list_outputs));
        if landed_tree.is_none() && previous.is_none() {
            let has_output = record.is_some() || roots.iter().any(|root| !is_bytecode(root));
            self.clear_caches(&roots)?;
            return Ok(if has_output { CacheReset::NeedsWarmUp } else { CacheReset::Ready });
        }
        let previous = previous.unwrap_or_default();
        if roots.is_empty() && previous.roots.is_empty() && record.is_none() && previous.setup_record.is_none() {
            return Ok(CacheReset::Ready);
        }
        self.discard_last_scan();
        // An interrupted synchronization must not leave a manifest that describes the old snapshot.
        remove_path(&manifest_file)?;
        let manifest = match landed_tree {
            Some(_) => self.capture_caches(&roots, record, &previous, config),
            None => self.restore_caches(&roots, previous, config),
        };
        match manifest.and_then(|manifest| write_json(&manifest_file, &manifest).map(|()| manifest)) {
            Ok(manifest) => self.remove_stale_caches(&manifest, commit, config)?,
            // A cold build is correct too, for example when the disk has no room for the snapshot.
            Err(error) => {
                tracing::debug!(slot = %self.directory.display(), %error, "cache snapshot failed; clearing the caches");
                self.clear_caches(&[roots, list_cache_directories(&worktree, commit)?].concat())?;
            }
        }
        Ok(CacheReset::Ready)
    }

    fn capture_caches(
        &self,
        roots: &[PathBuf],
        setup_record: Option<SetupRecord>,
        previous: &CacheManifest,
        config: &SlotConfig,
    ) -> Result<CacheManifest> {
        let directory = self.directory.join(SNAPSHOT_DIRECTORY);
        let (bytecode, mut roots): (Vec<_>, Vec<_>) = roots.iter().cloned().partition(|root| is_bytecode(root));
        remove_within(&self.tree, &bytecode)?;
        roots.retain(|root| is_within(&self.tree, root) && self.tree.join(root).symlink_metadata().is_ok());
        roots.retain(|root| !config.copies.iter().any(|copy| root.starts_with(copy)));
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        remove_within(&directory, previous.roots.iter().filter(|root| roots.binary_search(root).is_err()))?;
        let snapshot = CacheSnapshot::new(&self.tree, &directory, &config.copies);
        let fingerprints = snapshot.sync_roots(SyncDirection::Capture, &roots, &previous.fingerprints)?;
        Ok(CacheManifest { roots, fingerprints, setup_record })
    }

    fn restore_caches(&self, roots: &[PathBuf], manifest: CacheManifest, config: &SlotConfig) -> Result<CacheManifest> {
        let restored = PathSet::from_iter(&manifest.roots);
        remove_within(&self.tree, roots.iter().filter(|root| !restored.covers_path(root)))?;
        let directory = self.directory.join(SNAPSHOT_DIRECTORY);
        let snapshot = CacheSnapshot::new(&self.tree, &directory, &config.copies);
        let fingerprints = snapshot.sync_roots(SyncDirection::Restore, &manifest.roots, &manifest.fingerprints)?;
        match &manifest.setup_record {
            Some(record) => self.write_setup_record(record)?,
            None => self.invalidate_setup()?,
        }
        Ok(CacheManifest { fingerprints, ..manifest })
    }

    fn clear_caches(&self, roots: &[PathBuf]) -> Result<()> {
        if !roots.is_empty() {
            self.discard_last_scan();
        }
        self.invalidate_setup()?;
        remove_path(&self.directory.join(SNAPSHOT_DIRECTORY))?;
        remove_within(&self.tree, roots)
    }

    /// Removes trusted output that would let `commit` pass where a fresh clone fails.
    fn remove_stale_caches(&self, manifest: &CacheManifest, commit: &Sha, config: &SlotConfig) -> Result<()> {
        let (objects, record) = (self.repo.open_objects()?, manifest.setup_record.as_ref());
        let outputs = record.map_or_default(SetupRecord::list_outputs);
        let input_digest = config.setup.as_ref().map(|setup| self.compute_setup_digest(commit, setup)).transpose()?;
        // `pip install -r` leaves a removed dependency installed.
        if record.is_some_and(|record| !record.has_inputs(input_digest.as_deref())) {
            self.invalidate_setup()?;
            remove_within(&self.tree, outputs.iter().filter(|path| !is_build_cache(&self.tree.join(path))))?;
        }
        // A cache keeps its deleted parent directory in existence, which Python imports as a package.
        let submodules = self.open_worktree(&config.keep).list_initialized_submodules(commit)?;
        let exempt: PathSet<'_> = outputs.iter().chain(submodules.paths()).collect();
        let is_orphan = |root: &&PathBuf| {
            let parent = root.parent().filter(|parent| !parent.as_os_str().is_empty());
            parent.is_some_and(|parent| !objects.has_path(commit, parent))
                && !exempt.covers_path(root)
                && !config.keep.iter().any(|entry| *root == Path::new(entry))
        };
        remove_within(&self.tree, manifest.roots.iter().filter(is_orphan))
    }
}

/// The directories that a reset would keep, including those in submodules.
fn list_cache_directories(worktree: &Worktree<'_>, commit: &Sha) -> Result<Vec<PathBuf>> {
    if !is_directory(worktree.root()) {
        return Ok(Vec::new());
    }
    let submodules = worktree.list_initialized_submodules(commit)?;
    let scan = worktree.scan_and_remove_nested_git(commit, submodules.paths())?;
    let mut directories = Vec::from_iter(scan.paths.iter_kept_directories().cloned());
    worktree.replace_last_scan(Some(scan));
    for (path, submodule, commit) in submodules.iter_checkouts().filter(|(path, ..)| is_within(worktree.root(), path)) {
        directories.extend(list_cache_directories(submodule, commit)?.iter().map(|directory| path.join(directory)));
    }
    Ok(directories)
}

/// Python validates bytecode by the source's size and mtime in seconds, which two checkouts can share.
fn is_bytecode(root: &Path) -> bool {
    root.ends_with("__pycache__")
}
