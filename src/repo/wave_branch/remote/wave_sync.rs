//! Pushing the wave's branch and its completion marks, and resuming a wave from the remote.

use std::collections::BTreeSet;

use crate::{
    model::{Error, ErrorKind, ItemKey, Result, Sha, build_unconditional_marks},
    repo::{
        git::{Commit, ObjectStore, Remote, Repo},
        history::{BacklogWriter, BranchStatus, MergeDetector},
        wave_branch::{
            WaveBranch,
            pins::{is_in_replaced_history, pin_replaced_head},
        },
    },
    util::{mutex::lock_mutex, text::format_truncated_list},
};

impl WaveBranch {
    /// Pushes the wave's branch, and returns whether the remote has it. It overwrites the remote's branch only if that
    /// is what this wave started from, or what a replay replaced.
    pub fn push_wave_branch(&self, remote: &Remote) -> Result<bool> {
        let (_guard, objects) = (lock_mutex(&self.push_lock), self.repo.open_objects()?);
        let head = objects.resolve_branch(&self.branch).filter(|head| *head != self.base_commit);
        let Some(head) = head else { return Ok(false) };
        let remote_head = remote.find_branch_head(&self.branch)?;
        if remote_head.as_ref() == Some(&head) {
            return Ok(true);
        }
        if self.detect_base_rewrite(Some(&head))?.is_some() {
            let error = self.create_replay_error("is not pushed, because it still has the dropped commits");
            return Err(Error { kind: ErrorKind::Internal, ..error });
        }
        self.check_pushable(&objects, &head, &Vec::from_iter(remote_head.iter().chain([&self.base_commit])))?;
        let is_replaceable = |remote_head: &&Sha| {
            self.initial_head.as_ref().is_some_and(|initial| objects.is_known_ancestor(remote_head, initial))
                || is_in_replaced_history(&objects, &self.wave, remote_head).unwrap_or(false)
        };
        remote.push_commit(&head, &self.branch, remote_head.as_ref().filter(is_replaceable)).map(|()| true)
    }

    /// Fails if a commit of `head` that no `published` commit reaches needs approval or contains a secret.
    fn check_pushable(&self, objects: &ObjectStore, head: &Sha, published: &[&Sha]) -> Result<()> {
        let branch = &self.branch;
        let is_sensitive = |commit: &&Commit| commit.get_landing().is_some_and(|(_, landing)| landing.sensitive);
        if let Some(commit) = objects.list_commits(&[head], published)?.iter().find(is_sensitive) {
            let reason = "changes CI or gbfleet's settings, or adds what looks like a credential";
            let message = format_args!("{branch} is not pushed, because {} {reason}", commit.id.as_short());
            return Err(Error::new(ErrorKind::Internal, message, "Review that commit, and push the branch yourself"));
        }
        // The user may have committed on the wave's branch, and an earlier wave may have known fewer secrets.
        let seen_base = lock_mutex(&self.seen_base).clone();
        for commit in objects.list_commits(&[head], &[published, &[&seen_base]].concat())? {
            let leaks = self.repo.find_commit_leaks(&commit, &self.base_commit, &self.secrets)?;
            if !leaks.is_empty() {
                let (id, leaks) = (commit.id.as_short(), format_truncated_list(&leaks));
                let hint = "Remove the secret from that commit, or push the branch yourself";
                return Err(Error::internal(format_args!("{branch} is not pushed: in {id}, {leaks}")).with_hint(hint));
            }
        }
        Ok(())
    }

    /// Publishes a branch that marks `keys` done in the backlog of `base`. Returns its name, unless it would change
    /// nothing, and the keys that this backlog contains. With `is_exact`, its tree is exactly `base` plus the marks.
    pub fn publish_completion_marks(
        &self,
        remote: Option<&Remote>,
        base: &Sha,
        keys: &BTreeSet<ItemKey>,
        is_exact: bool,
    ) -> Result<(Option<String>, BTreeSet<ItemKey>)> {
        let (_gc_guard, objects) = (self.repo.lock_gc()?, self.repo.open_objects()?);
        let (branch, paths) = (format!("{}-done", self.branch), self.backlog.list_paths());
        let base_tree = objects.get_tree_id(base)?;
        let (tree, marked_keys) = self.mark_done(&objects, base_tree.clone(), &build_unconditional_marks(keys))?;
        let Some(path) = paths.first().filter(|_| tree != base_tree) else { return Ok((None, marked_keys)) };
        let local_head = objects.resolve_branch(&branch);
        let old_head = remote.map_or(Ok(local_head.clone()), |remote| remote.find_branch_head(&branch))?;
        let is_up_to_date = |head: &Sha| match is_exact {
            true => objects.has_tree(head, &tree) && objects.is_known_ancestor(base, head),
            false => objects.list_entry_ids(head, &paths) == objects.list_entry_ids(&tree, &paths),
        };
        if !old_head.as_ref().is_some_and(is_up_to_date) {
            // This text is a stored format: it identifies gbfleet's own commit on the branch.
            let message = format!("Tick the merged items in {path}\n");
            if let Some(old_head) = old_head.as_ref().filter(|_| is_exact)
                && objects.read_commit(old_head)?.message != message
                && !MergeDetector::new(&self.repo, base, &())?.has_commit(old_head)?
            {
                let message = format_args!("{branch} has a commit that gbfleet did not create");
                return Err(Error::new(ErrorKind::Internal, message, "Merge it or delete it yourself"));
            }
            let commit = objects.create_commit(&tree, &[base], &message)?;
            match remote {
                Some(remote) => remote.push_commit(&commit, &branch, old_head.as_ref())?,
                None => self.repo.move_branch(&branch, local_head.as_ref(), &commit)?,
            }
        }
        Ok((Some(branch), marked_keys))
    }

    /// Compares the wave's branch with the remote's base, as of the last fetch.
    pub fn compute_remote_status(&self, remote: &Remote) -> Result<BranchStatus> {
        let base = format!("{}/{}", remote.name(), self.base);
        BranchStatus::compare_with_base(&self.repo, &base, self.find_branch_head()?, None, &*self.backlog)
    }
}

impl Repo {
    /// Moves the wave's local branch to the remote's, if that has work which this clone lacks. Returns whether it moved.
    pub fn resume_wave(
        &self,
        remote: &Remote,
        status: &BranchStatus,
        wave: &str,
        backlog: &dyn BacklogWriter,
    ) -> Result<bool> {
        let (objects, branch, remote_name) =
            (self.open_objects()?, WaveBranch::format_branch_name(wave), remote.name());
        let Some(remote_head) = remote.find_branch_head(&branch)? else { return Ok(false) };
        if let Some(local_head) = status.head() {
            if objects.is_ancestor(&remote_head, local_head)? || is_in_replaced_history(&objects, wave, &remote_head)? {
                return Ok(false);
            }
            if status.has_unmerged_work() {
                let remote_status =
                    BranchStatus::compare_with_base(self, status.base(), Some(remote_head.clone()), None, backlog)?;
                if !remote_status.has_unmerged_work() {
                    return Ok(false);
                }
                if !objects.is_ancestor(local_head, &remote_head)? {
                    if !is_replayed_in(status, &remote_status) {
                        return Err(Error::config(
                            format_args!("{branch} and {remote_name}/{branch} have diverged"),
                            format_args!(
                                "Merge {remote_name}/{branch} into it, or start another wave with --wave NAME"
                            ),
                        ));
                    }
                    pin_replaced_head(&objects, wave, local_head)?;
                }
            }
        }
        self.move_branch(&branch, status.head(), &remote_head).map(|()| true)
    }
}

/// Whether another clone has replayed, on the `remote` branch, every commit of the `local` one that needs a replay.
fn is_replayed_in(local: &BranchStatus, remote: &BranchStatus) -> bool {
    let has_copy = |commit: &Commit| {
        let Some((key, landing)) = commit.get_landing() else { return false };
        remote.landings().get(&key).is_some_and(|copy| copy.text_digest == landing.text_digest)
    };
    local.has_dropped_commits()
        && local.commits_to_replay().iter().filter(|commit| commit.parents.len() == 1).all(has_copy)
}
