//! A pooled worktree, and the state files in its directory.

mod cache_snapshot;
pub(super) mod check_slot;
mod live_snapshot;
mod salvage;
mod setup_inputs;
mod setup_record;

use std::{
    fs,
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use self::{setup_inputs::SetupDigestCache, setup_record::SetupRecord};
use super::{
    git::Repo,
    item_branch::{BuildStart, Checkpoint},
    wave_branch::WaveBranch,
    worktree::{
        Worktree, WorktreeCache,
        filesystem::{copy_recursively, remove_path, remove_within},
    },
};
use crate::{
    model::{Error, JobId, PathContext, Result, Salvage, Sha},
    sandbox::SandboxPolicy,
    util::{
        json_file::{read_json, write_json},
        text::compute_digest,
    },
};

/// Its presence makes a slot a check slot.
const CHECK_STATE_FILE: &str = "check.json";
const SETUP_RECORD_FILE: &str = "setup.json";
const ASSIGNMENT_FILE: &str = "assignment.json";
const INDEX_FILE: &str = "index";
const GIT_DIRECTORY_POOL: &str = "blanks";

/// What a slot has besides a commit's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SlotConfig {
    /// The names or paths of the cache directories that survive a reset.
    pub keep: Vec<String>,
    /// The `--copy` paths, relative to the root of the user's checkout.
    pub copies: Vec<PathBuf>,
    pub setup: Option<String>,
}

/// Written before a process starts in a slot, and removed once nothing is left to save.
/// A slot that has one is never reset. Salvage needs nothing else, so it works without the ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotAssignment {
    /// `None` for setup and verify.
    pub job: Option<JobId>,
    #[serde(rename = "folder")]
    pub job_directory: PathBuf,
    /// Set for a build.
    pub start: Option<BuildStart>,
    #[serde(rename = "furnishing")]
    pub slot_config: SlotConfig,
}

#[derive(Clone, Debug)]
pub struct Slot {
    directory: PathBuf,
    /// The root of the worktree.
    tree: PathBuf,
    /// The child's `TMPDIR`, which is emptied for each use.
    temp_directory: PathBuf,
    /// The job's files outside the worktree, which may contain its token.
    private_directory: PathBuf,
    repo: Repo,
    sandbox: SandboxPolicy,
    worktree_cache: Arc<WorktreeCache>,
    setup_digests: Arc<SetupDigestCache>,
}

impl Slot {
    /// git runs in it under `sandbox`, with write access to the slot.
    pub fn new(directory: PathBuf, repo: &Repo, sandbox: &SandboxPolicy) -> Self {
        let [tree, temp_directory, private_directory] = ["tree", "tmp", "private"].map(|name| directory.join(name));
        let sandbox = sandbox.clone().with_variable("TMPDIR", &temp_directory);
        let sandbox = sandbox.with_writable([tree.clone(), temp_directory.clone()]);
        let (repo, (worktree_cache, setup_digests)) = (repo.clone(), Default::default());
        Self { directory, tree, temp_directory, private_directory, repo, sandbox, worktree_cache, setup_digests }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn tree(&self) -> &Path {
        &self.tree
    }

    pub fn temp_directory(&self) -> &Path {
        &self.temp_directory
    }

    pub fn private_directory(&self) -> &Path {
        &self.private_directory
    }

    fn open_worktree<'a>(&'a self, keep: &'a [String]) -> Worktree<'a> {
        let worktree =
            Worktree::new(self.repo.clone(), self.tree.clone(), self.directory.join(INDEX_FILE), keep, &self.sandbox);
        worktree.with_cache(Some(&self.worktree_cache))
    }

    fn discard_last_scan(&self) {
        self.open_worktree(&[]).replace_last_scan(None);
    }

    /// A confined CLI's state directory, which is deleted after the job.
    pub fn get_vendor_state_directory(&self) -> PathBuf {
        Self::locate_vendor_state_directory(&self.tree)
    }

    /// As `get_vendor_state_directory`, for the slot whose worktree is `tree`.
    pub fn locate_vendor_state_directory(tree: &Path) -> PathBuf {
        tree.with_file_name("private").join("state")
    }

    /// Resets the worktree to `commit`, on `branch`, which is `None` for a check. Returns whether setup has to run.
    pub fn reset_worktree(
        &self,
        wave: &WaveBranch,
        commit: &Sha,
        branch: Option<&str>,
        config: &SlotConfig,
    ) -> Result<bool> {
        let objects = self.repo.open_objects()?;
        // `git gc` does not know that slots use the repository's objects.
        objects.set_pin(&self.get_pin_name(), Some(commit))?;
        self.clear_temp_directory()?;
        let input_digest = config.setup.as_ref().map(|setup| self.compute_setup_digest(commit, setup)).transpose()?;
        let record = self.read_setup_record().filter(|record| {
            // Output that was built from another tree is acceptable for a builder, but not for a check.
            let is_stale = branch.is_none() && record.is_built_from_other_tree(&objects, commit);
            record.has_inputs(input_digest.as_deref()) && !is_stale && record.is_intact(&self.tree)
        });
        let other_branches = [wave.base(), wave.branch()].map(|name| Some((name, objects.resolve_branch(name)?)));
        let mut branches = vec![(branch.unwrap_or("gbfleet-check"), commit)];
        branches.extend(other_branches.iter().flatten().map(|(name, head)| (*name, head)));
        drop(objects);
        let outputs = record.as_ref().map_or_default(SetupRecord::list_outputs);
        self.open_worktree(&config.keep).reset_to_commit(commit, &branches, &outputs)?;
        config.copies.iter().try_for_each(|path| self.copy_from_checkout(path, commit))?;
        let unignored_outputs = record.iter().flat_map(SetupRecord::list_unignored_outputs);
        Worktree::exclude_paths(&self.tree.join(".git"), config.copies.iter().chain(unignored_outputs))?;
        let is_ready = record.is_some_and(|record| record.is_intact(&self.tree));
        if !is_ready {
            self.invalidate_setup()?;
        }
        Ok(input_digest.is_some() && !is_ready)
    }

    /// Prepares the salvage and the next reset while a child still runs. It touches none of the child's files.
    pub fn precreate_git_directories(&self) -> Result<()> {
        self.open_worktree(&[]).fill_git_directory_pool(&self.directory.join(GIT_DIRECTORY_POOL))
    }

    fn copy_from_checkout(&self, path: &Path, commit: &Sha) -> Result<()> {
        // A commit could turn a parent directory into a symlink, and so redirect a secret anywhere.
        if let Some(link) = path.ancestors().skip(1).find(|ancestor| self.tree.join(ancestor).is_symlink()) {
            let (path, link) = (path.display(), link.display());
            return Err(Error::internal(format_args!("cannot copy {path} into the slot: {link} is a symlink")));
        }
        let (objects, target) = (self.repo.open_objects()?, self.tree.join(path));
        remove_path(&target)?;
        // A symlink to tracked code, such as a workspace package in `node_modules`, must point to the slot's version.
        copy_recursively(&self.repo.root().join(path), &target, |link| {
            let destination = link.canonicalize().ok()?;
            let destination = destination.strip_prefix(self.repo.root()).ok()?;
            (destination.as_os_str().is_empty() || objects.has_path(commit, destination))
                .then(|| self.tree.join(destination))
        })
    }

    fn compute_setup_digest(&self, commit: &Sha, setup: &str) -> Result<String> {
        self.setup_digests.get_digest(&self.repo, commit, setup)
    }

    fn read_setup_record(&self) -> Option<SetupRecord> {
        read_json(&self.directory.join(SETUP_RECORD_FILE))
    }

    fn write_setup_record(&self, record: &SetupRecord) -> Result<()> {
        write_json(&self.directory.join(SETUP_RECORD_FILE), record)
    }

    /// Makes the next reset run setup.
    pub fn invalidate_setup(&self) -> Result<()> {
        remove_path(&self.directory.join(SETUP_RECORD_FILE))
    }

    /// Whether the `setup` command has the same inputs in both commits.
    pub fn has_same_setup_inputs(&self, setup: &str, commit: &Sha, other: &Sha) -> Result<bool> {
        Ok(self.compute_setup_digest(commit, setup)? == self.compute_setup_digest(other, setup)?)
    }

    /// Records the outputs of a successful setup, so that later resets keep them and salvage omits them.
    pub fn record_setup(&self, commit: &Sha, config: &SlotConfig) -> Result<()> {
        let input_digest = self.compute_setup_digest(commit, config.setup.as_deref().unwrap_or_default())?;
        let worktree = self.open_worktree(&config.keep);
        self.write_setup_record(&SetupRecord::capture_outputs(&worktree, commit, input_digest, &config.copies)?)
    }

    /// A running build's work so far.
    pub fn snapshot_running_build(&self, assignment: &SlotAssignment) -> Result<Option<Checkpoint>> {
        let SlotAssignment { start: Some(start), slot_config: config, .. } = assignment else { return Ok(None) };
        // The precreated git directories are reserved for operations that the wave waits for.
        let (worktree, record) = (self.open_worktree(&config.keep).with_cache(None), self.read_setup_record());
        live_snapshot::snapshot_running_build(&worktree, start, &config.copies, &record.unwrap_or_default())
    }

    /// Saves a build's work on its branch. Every process in the slot must have exited.
    pub fn salvage_work(&self, assignment: &SlotAssignment) -> Result<Salvage> {
        // Clearing TMPDIR here only frees disk space for the salvage. It is skipped if a linked worktree may be in it.
        if assignment.start.is_none() || !self.tree.join(".git/worktrees").exists() {
            self.clear_temp_directory()?;
        }
        let SlotAssignment { start: Some(start), slot_config: config, .. } = assignment else {
            return Ok(Salvage::default());
        };
        let (worktree, record) = (self.open_worktree(&config.keep), self.read_setup_record());
        let result = salvage::salvage_worktree(&worktree, start, &config.copies, &record.clone().unwrap_or_default());
        let (branch, tree) = (start.branch(), self.tree.display());
        let context = format_args!("its edits could not be saved on {branch}, and are still in {tree}");
        let salvage = result.map_err(|error| error.with_context(context))?;
        // Clearing it here is required: a check must not find the builder's temporary files by their absolute paths.
        self.clear_temp_directory()?;
        if let (Some(record), Some(setup)) = (record, &config.setup) {
            let metadata = self.directory.join(SETUP_RECORD_FILE).metadata();
            let recorded_at = metadata.and_then(|file| file.modified()).with_path(&self.directory)?;
            let digest =
                salvage.branch.as_ref().map(|branch| self.compute_setup_digest(&branch.commit, setup)).transpose()?;
            // What the agent installed must not be available to the next item.
            if (digest.is_some() && !record.has_inputs(digest.as_deref()))
                || record.was_changed_after(&self.tree, recorded_at)
            {
                self.write_setup_record(&record.into_invalidated())?;
            }
        }
        Ok(salvage)
    }

    /// Writes a file that only the user can read, and that is deleted after the job.
    pub fn write_private_file(&self, name: impl AsRef<Path>, content: &str) -> Result<PathBuf> {
        let path = self.private_directory.join(name);
        fs::create_dir_all(&self.private_directory).with_path(&path)?;
        let file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(content.as_bytes())).with_path(&path).map(|()| path)
    }

    pub fn write_assignment(&self, assignment: &SlotAssignment) -> Result<()> {
        self.discard_last_scan();
        write_json(&self.directory.join(ASSIGNMENT_FILE), assignment)
    }

    /// True also if the assignment cannot be parsed.
    pub fn is_assigned(&self) -> bool {
        self.directory.join(ASSIGNMENT_FILE).exists()
    }

    pub fn read_assignment(&self) -> Option<SlotAssignment> {
        read_json(&self.directory.join(ASSIGNMENT_FILE))
    }

    pub fn clear_assignment(&self) -> Result<()> {
        remove_path(&self.private_directory)?;
        remove_path(&self.directory.join(ASSIGNMENT_FILE))
    }

    /// Deletes the pin, temporary files and `--copy` files of an idle slot. Its files and caches remain.
    pub fn release_resources(&self, config: &SlotConfig) -> Result<()> {
        remove_within(&self.tree, &config.copies)?;
        remove_path(&self.temp_directory)?;
        remove_path(&self.directory.join(GIT_DIRECTORY_POOL))?;
        self.repo.open_objects()?.set_pin(&self.get_pin_name(), None)
    }

    /// The slot must not be assigned.
    pub fn remove_directory(&self) -> Result<()> {
        // The state files go first, so that a partly removed slot is reset from scratch.
        for name in [CHECK_STATE_FILE, SETUP_RECORD_FILE, INDEX_FILE] {
            remove_path(&self.directory.join(name))?;
        }
        remove_path(&self.directory)?;
        self.repo.open_objects()?.set_pin(&self.get_pin_name(), None)
    }

    /// Deletes the job's temporary files, which may be what fills the disk.
    pub fn clear_temp_directory(&self) -> Result<()> {
        let path = &self.temp_directory;
        let is_usable =
            path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.mode() & 0o700 == 0o700);
        if is_usable && fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none()) {
            return Ok(());
        }
        remove_path(path)?;
        fs::create_dir_all(path).with_path(path)
    }

    fn get_pin_name(&self) -> String {
        format!("slots/{}", compute_digest([self.directory.as_os_str().as_encoded_bytes()]))
    }
}
