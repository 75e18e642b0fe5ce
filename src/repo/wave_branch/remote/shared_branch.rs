//! The branch of a wave that several clones share. The remote's copy is authoritative, and the local one follows it.

use std::collections::BTreeMap;

use crate::{
    model::{Error, ErrorKind, ItemKey, Landing, Result, Sha},
    repo::{
        git::{Commit, Remote, Repo},
        history::{
            BacklogWriter, BranchStatus,
            branch_status::{create_base_mismatch_error, find_recorded_base, resolve_pinned_base},
            collect_landings,
            commit_message::format_fence_message,
        },
        wave_branch::WaveBranch,
    },
};

/// The new commits on the remote's copy of the wave's branch.
#[derive(Debug)]
pub struct RemoteAdvance {
    pub head: Sha,
    pub landings: BTreeMap<ItemKey, Landing>,
    /// `head` is unchanged or is a landing, so its tree has passed verify.
    pub is_verified: bool,
}

impl Repo {
    /// Compares the remote's copies of the wave's branch and of `base`, as of the last fetch, and moves the local
    /// branch to the remote's. It fails if this clone has work or a backlog that the other clones cannot see.
    pub fn compute_shared_status(
        &self,
        remote: &Remote,
        wave: &str,
        base: &str,
        backlog: &dyn BacklogWriter,
    ) -> Result<BranchStatus> {
        let (objects, branch, remote_name) =
            (self.open_objects()?, WaveBranch::format_branch_name(wave), remote.name());
        let is_pushed = |local: &Option<Sha>, remote: &Option<Sha>| {
            local.iter().all(|local| remote.as_ref().is_some_and(|head| objects.is_known_ancestor(local, head)))
        };
        let remote_base = remote.find_branch_head(base)?;
        if remote_base.is_none() || !is_pushed(&objects.resolve_branch(base), &remote_base) {
            let message =
                format_args!("{base} has commits that {remote_name} lacks, so no other machine can build on them");
            return Err(Error::config(message, format_args!("Push {base}")));
        }
        let get_backlog_version = |commit: Sha| objects.list_entry_ids(&commit, &backlog.list_paths());
        if objects.resolve_head().map(get_backlog_version) != remote_base.map(get_backlog_version) {
            let message =
                format_args!("the backlog in this checkout differs from the shared one in {remote_name}/{base}");
            return Err(Error::config(message, format_args!("Switch to {base}, and pull")));
        }
        let compute_status = |head: &Option<Sha>| {
            let (name, pinned_base) = (format!("{remote_name}/{base}"), resolve_pinned_base(&objects, wave));
            BranchStatus::compare_with_base(self, &name, head.clone(), pinned_base, backlog)
        };
        let (local_head, remote_head) = (objects.resolve_branch(&branch), remote.find_branch_head(&branch)?);
        if !is_pushed(&local_head, &remote_head) && compute_status(&local_head)?.has_unmerged_work() {
            let message = format_args!(
                "{branch} has local work that {remote_name} lacks, and a shared wave uses the remote's branch"
            );
            return Err(Error::config(message, format_args!("Push {branch}, or rename or delete it here")));
        }
        let status = compute_status(&remote_head)?.with_base(base);
        let former_base = remote_head.as_ref().and_then(|head| find_recorded_base(&objects, head));
        if let Some(former_base) = former_base.filter(|name| name != base && status.has_unmerged_work()) {
            return Err(create_base_mismatch_error(&branch, &former_base, base));
        }
        if let Some(remote_head) = remote_head.filter(|head| local_head.as_ref() != Some(head)) {
            self.move_branch(&branch, local_head.as_ref(), &remote_head)?;
        }
        Ok(status)
    }
}

impl WaveBranch {
    /// Moves the remote's branch to `target` only if it is at `expected`, and returns whether it was.
    /// In a shared wave, this push is the landing.
    pub fn move_remote_branch(&self, remote: &Remote, expected: Option<&Sha>, target: &Sha) -> Result<bool> {
        match remote.push_commit(target, &self.branch, expected) {
            Ok(()) => self.fast_forward_local_branch(target),
            Err(rejection) if rejection.kind == ErrorKind::Internal => {
                remote.fetch_branches(&[])?;
                let hint = format_args!("Let this machine push to {} on {}", self.branch, remote.name());
                let has_moved = remote.find_branch_head(&self.branch)?.as_ref() != expected;
                return if has_moved { Ok(false) } else { Err(Error::config(rejection.message, hint)) };
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Reads the commits after `tip`, as of the last fetch. It fails if a landing is gone, since the wave counts it as done.
    pub fn follow_remote_branch(&self, remote: &Remote, tip: &Sha) -> Result<RemoteAdvance> {
        let objects = self.repo.open_objects()?;
        let create_error =
            |event| Error::config(format_args!("{event} on {} during the wave", remote.name()), "Run again");
        let head = remote.find_branch_head(&self.branch)?.filter(|head| objects.is_known_ancestor(tip, head));
        let head = head.ok_or_else(|| create_error(format!("{} was deleted or rewritten", self.branch)))?;
        let commits = objects.list_commits(&[&head], &[tip])?;
        for id in commits.iter().flat_map(Commit::list_reverted_ids).filter_map(|id| objects.find_commit(&id.into())) {
            if objects.read_commit(&id)?.get_landing().is_some() && !objects.is_ancestor(&id, &self.base_commit)? {
                return Err(create_error(format!("the landing {} was reverted", id.as_short())));
            }
        }
        self.fast_forward_local_branch(&head);
        let is_verified = commits.first().is_none_or(|newest| newest.get_landing().is_some());
        Ok(RemoteAdvance { head, is_verified, landings: collect_landings(commits) })
    }

    /// Moves the remote's branch past `head` with an empty commit, so that a late push on top of `head` is rejected.
    pub fn push_fence_commit(&self, remote: &Remote, head: &Sha) -> Result<()> {
        remote.fetch_branches(&[])?;
        if remote.find_branch_head(&self.branch)?.as_ref() != Some(head) {
            return Ok(());
        }
        // The commit holds no work, so it needs no gc lock, which would make a takeover wait for the user's `git gc`.
        let fence = self.repo.open_objects()?.create_commit(head, &[head], &format_fence_message(&self.base))?;
        self.move_remote_branch(remote, Some(head), &fence).map(drop)
    }

    /// The local branch is only for the user to read, so a failure to move it is ignored.
    fn fast_forward_local_branch(&self, target: &Sha) {
        let Ok(objects) = self.repo.open_objects() else { return };
        let local_head = objects.resolve_branch(&self.branch);
        if local_head.as_ref().is_none_or(|head| head != target && objects.is_known_ancestor(head, target))
            && let Err(error) = self.repo.move_branch(&self.branch, local_head.as_ref(), target)
        {
            tracing::debug!(branch = self.branch, %error, "local branch not fast-forwarded");
        }
    }
}
