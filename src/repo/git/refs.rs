//! Moving and deleting gbfleet's branches, without disturbing a worktree that has one checked out.

use std::{fs, path::PathBuf, time::Duration};

use super::{
    command::GitCommand,
    handle_pool::HandlePool,
    objects::ObjectStore,
    ref_lock::{list_lock_files, retry_ref_update},
    repository::Repo,
};
use crate::model::{Error, ErrorKind, QUARANTINE_PREFIX, Result, Sha};

/// The user's git may lock one of gbfleet's branches, but for less than this.
const STALE_BRANCH_LOCK_AGE: Duration = Duration::from_secs(3);

/// The full ref name for `branch`. The name of a quarantine ref is already full.
pub(in crate::repo) fn get_reference_name(branch: &str) -> String {
    if branch.starts_with(QUARANTINE_PREFIX) { branch.to_owned() } else { format!("refs/heads/{branch}") }
}

/// The result of a compare-and-swap of a ref.
#[derive(Debug)]
pub(in crate::repo) enum RefSwap {
    Applied,
    /// The ref has this other value, or does not exist.
    Mismatch(Option<Sha>),
}

impl RefSwap {
    /// For a caller that cannot handle a concurrent update of `branch`.
    pub fn require_applied(self, branch: &str) -> Result<()> {
        let Self::Mismatch(actual) = self else { return Ok(()) };
        let change = actual.map_or("deleted it".to_owned(), |commit| format!("moved it to {}", commit.as_short()));
        Err(Error::internal(format_args!("failed to update {branch}: another process has {change}")))
    }
}

/// A worktree that has a branch checked out, or is rebasing it.
#[derive(Debug)]
struct BranchCheckout {
    root: PathBuf,
    git_directory: PathBuf,
    is_rebasing: bool,
}

impl BranchCheckout {
    fn fast_forward_branch(&self, branch: &str, target: &Sha) -> Result<()> {
        let create_error = |reason: &str| {
            let message = format_args!("{branch} is checked out in {}, and {reason}", self.root.display());
            Error::new(ErrorKind::Internal, message, "Switch that checkout to another branch, then run again")
        };
        if self.is_rebasing {
            return Err(create_error("is being rebased"));
        }
        let arguments =
            ["merge", "-q", "--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-verify-signatures"];
        let result = GitCommand::in_checkout(&self.root).args(arguments).arg(&**target).run_to_completion();
        result.map_err(|error| if error.kind == ErrorKind::DiskFull { error } else { create_error(&error.message) })
    }
}

impl Repo {
    /// Whether any worktree has `branch` checked out, or is rebasing it.
    pub(in crate::repo) fn is_checked_out(&self, branch: &str) -> bool {
        self.find_branch_checkout(branch).is_some()
    }

    fn find_branch_checkout(&self, branch: &str) -> Option<BranchCheckout> {
        let reference = format!("refs/heads/{branch}");
        let mut directories =
            std::iter::once(self.common_directory().to_owned()).chain(self.list_linked_git_directories());
        directories.find_map(|git_directory| {
            let names_branch = |file: &str| {
                fs::read_to_string(git_directory.join(file)).is_ok_and(|text| text.trim().ends_with(&reference))
            };
            let is_rebasing = names_branch("rebase-merge/head-name") || names_branch("rebase-apply/head-name");
            // Opening a worktree costs far more than this test. With a reftable, the HEAD file is a placeholder.
            if !is_rebasing && !names_branch("HEAD") && !git_directory.join("reftable").exists() {
                return None;
            }
            let objects = ObjectStore::new(&HandlePool::default(), &git_directory, None).ok()?;
            let root = objects.get_worktree_root()?;
            let is_in_use = root.is_dir() && (is_rebasing || objects.get_head_branch().as_deref() == Some(branch));
            is_in_use.then_some(BranchCheckout { root, git_directory, is_rebasing })
        })
    }

    /// As `swap_branch`, but a mismatch is an error.
    pub(in crate::repo) fn move_branch(&self, branch: &str, expected: Option<&Sha>, target: &Sha) -> Result<()> {
        self.swap_branch(branch, expected, target)?.require_applied(branch)
    }

    /// Moves `branch` to `target` only if it is at `expected`. If it is checked out, the worktree is fast-forwarded
    /// too, and a conflicting local edit is an error.
    pub(in crate::repo) fn swap_branch(&self, branch: &str, expected: Option<&Sha>, target: &Sha) -> Result<RefSwap> {
        let reference = get_reference_name(branch);
        let mut lock_files = list_lock_files(self.common_directory(), &reference);
        if let Some(checkout) = self.find_branch_checkout(branch) {
            lock_files.extend(["index.lock", "HEAD.lock"].map(|name| checkout.git_directory.join(name)));
        }
        retry_ref_update(&lock_files, || match self.find_branch_checkout(branch) {
            Some(checkout) => checkout.fast_forward_branch(branch, target).map(|()| RefSwap::Applied),
            None => self.swap_ref(&reference, expected, target),
        })
    }

    fn swap_ref(&self, reference: &str, expected: Option<&Sha>, target: &Sha) -> Result<RefSwap> {
        let arguments = ["update-ref", "-m", "gbfleet", reference, target, expected.map_or("", |id| id)];
        let result = self.open_objects()?.compare_and_swap_ref(reference, expected, target).or_else(|error| {
            tracing::debug!(reference, %error, "libgit2 ref update failed");
            // Unlike libgit2, git waits for a lock, and its error message is more specific.
            self.build_git_command().args(arguments).run_to_completion()
        });
        let Err(error) = result else { return Ok(RefSwap::Applied) };
        // A failed update may have taken effect. libgit2 syncs the ref's directory after it has written the ref,
        // and fails if `git pack-refs` has packed the ref and deleted that directory in between.
        match self.read_ref(reference) {
            Ok(Some(actual)) if actual == *target => Ok(RefSwap::Applied),
            Ok(actual) if actual.as_ref() != expected => Ok(RefSwap::Mismatch(actual)),
            _ => Err(error),
        }
    }

    /// The value of `reference` according to the `git` program, for a decision that must not rely on libgit2's cache.
    pub(in crate::repo) fn read_ref(&self, reference: &str) -> Result<Option<Sha>> {
        let mut command = self.build_git_command().args(["rev-parse", "-q", "--verify", reference]);
        let output = command.capture_output()?;
        match output.status.code() {
            Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).trim().into())),
            Some(1) => Ok(None),
            _ => Err(command.create_exit_error(&output).into()),
        }
    }

    /// Points `reference` at `commit`, whatever its current value.
    pub(in crate::repo) fn set_ref(&self, reference: &str, commit: &Sha) -> Result<()> {
        let update = || self.build_git_command().args(["update-ref", reference, commit]).run_to_completion();
        retry_ref_update(&list_lock_files(self.common_directory(), reference), update)
    }

    /// Deletes `branch`, unless it has moved from `expected` or is checked out.
    pub fn delete_branch(&self, branch: &str, expected: &Sha) -> Result<()> {
        let reference = get_reference_name(branch);
        retry_ref_update(&list_lock_files(self.common_directory(), &reference), || {
            let objects = self.open_objects()?;
            if self.is_checked_out(branch) || objects.resolve_ref(&reference).as_ref() != Some(expected) {
                return Ok(());
            }
            objects.delete_ref(&reference, expected)
        })
    }

    /// Deletes every ref whose name starts with `prefix`, with one git process.
    pub(in crate::repo) fn delete_refs_under(&self, prefix: &str) -> Result<()> {
        let names = Vec::from_iter(self.open_objects()?.list_refs(prefix)?.into_iter().map(|(name, _)| name));
        if names.is_empty() {
            return Ok(());
        }
        let lock_files = Vec::from_iter(names.iter().flat_map(|name| list_lock_files(self.common_directory(), name)));
        let commands: String = names.iter().map(|name| format!("delete {name}\n")).collect();
        retry_ref_update(&lock_files, || {
            self.build_git_command().args(["update-ref", "--stdin"]).with_input(&*commands).run_to_completion()
        })
    }

    /// Removes the lock files that a killed wave left on gbfleet's refs. The caller holds the supervisor's lock.
    pub fn clear_stale_locks(&self) {
        for prefix in ["refs/gbfleet", "refs/heads/gb", "refs/heads/gbfleet"] {
            let min_age = if prefix.starts_with("refs/heads/") { STALE_BRANCH_LOCK_AGE } else { Duration::ZERO };
            let entries = walkdir::WalkDir::new(self.common_directory().join(prefix)).into_iter().flatten();
            for lock in
                entries.map(walkdir::DirEntry::into_path).filter(|path| path.extension() == Some("lock".as_ref()))
            {
                let read_mtime = || lock.symlink_metadata().and_then(|metadata| metadata.modified()).ok();
                let Some(modified_at) = read_mtime() else { continue };
                std::thread::sleep(min_age.saturating_sub(modified_at.elapsed().unwrap_or_default()));
                if read_mtime() == Some(modified_at) {
                    // If this fails, the command that needs the lock reports its path.
                    let result = fs::remove_file(&lock);
                    tracing::debug!(path = %lock.display(), ?result, "removing stale ref lock");
                }
            }
        }
    }
}
