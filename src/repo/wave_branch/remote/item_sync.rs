//! Pushing and fetching item branches.
//!
//! Each push of an item's branch is one new commit on top of the previous push. Intermediate attempts
//! stay local, since one of them may contain a secret that a later one removed.

use std::collections::BTreeMap;

use crate::{
    model::{Error, ErrorKind, Item, ItemBranch, ItemKey, LandingCommit, Result, Sha, strip_quarantine_prefix},
    repo::{
        git::{ObjectStore, Remote},
        history::{MergeDetector, commit_message},
        item_branch::naming::list_item_branches_under,
        wave_branch::WaveBranch,
    },
    util::text::format_truncated_list,
};

/// The content of a commit to push on an item's branch.
pub(super) struct PushedCommit<'a> {
    pub(super) tree: &'a Sha,
    pub(super) base_commit: &'a Sha,
    pub(super) message: &'a str,
}

impl PushedCommit<'_> {
    /// Creates it as a descendant of `remote_head`, so that the push is a fast-forward.
    pub fn create_on(&self, objects: &ObjectStore, remote_head: Option<&Sha>, trailers: &str) -> Result<Sha> {
        let has_base = remote_head.map_or(Ok(false), |head| objects.is_ancestor(self.base_commit, head))?;
        let parents = Vec::from_iter(remote_head.into_iter().chain((!has_base).then_some(self.base_commit)));
        objects.create_commit(self.tree, &parents, &format!("{}{trailers}", self.message))
    }
}

impl WaveBranch {
    /// Makes a copy of `commit` the head of the item's `branch`, locally and on `remote`.
    /// With `keeps_history`, the old head is saved on a backup branch.
    pub fn publish_landing_commit(
        &self,
        remote: Option<&Remote>,
        item: &Item,
        branch: &ItemBranch,
        commit: &LandingCommit,
        keeps_history: bool,
    ) -> Result<ItemBranch> {
        let message = self.secrets.mask_text(commit_message::format_landing_message(item, &self.base, &commit.landing))
            + &commit_message::format_work_trailers(&self.wave, &item.key, &commit.parent);
        let content = PushedCommit { tree: &commit.tree, base_commit: &commit.parent, message: &message };
        self.replace_branch_head(remote, branch, &content, keeps_history)
    }

    /// The inner error is the reason why nothing was pushed.
    pub fn publish_unfinished_work(
        &self,
        remote: &Remote,
        item: &Item,
        branch: &ItemBranch,
        is_approved: bool,
        keeps_history: bool,
    ) -> Result<Result<ItemBranch, String>> {
        if remote.find_branch_head(&branch.branch)?.as_ref() == Some(&branch.commit) {
            return Ok(Ok(branch.clone()));
        }
        let (objects, base_commit) = (self.repo.open_objects()?, &branch.base_commit);
        let tree = &self.apply_item_branch(&objects, branch, base_commit)?.tree;
        if *tree == objects.get_tree_id(base_commit)? {
            return Ok(Err("it changes nothing".into()));
        }
        if let Some(reason) = self.find_push_blocker(base_commit, tree, is_approved)? {
            return Ok(Err(reason));
        }
        let content = PushedCommit { tree, base_commit, message: &self.format_work_message(item, branch) };
        self.replace_branch_head(Some(remote), branch, &content, keeps_history).map(Ok)
    }

    /// The reason why the change from `base_commit` to `tree` must not be pushed.
    pub(super) fn find_push_blocker(&self, base_commit: &Sha, tree: &Sha, is_approved: bool) -> Result<Option<String>> {
        let scan = self.repo.scan_change(base_commit, tree, &self.secrets)?;
        if !scan.leaks.is_empty() {
            return Ok(Some(format_truncated_list(&scan.leaks)));
        }
        let needs_approval = !scan.sensitive_changes.is_empty() && !is_approved;
        Ok(needs_approval.then(|| format!("it needs approval: {}", format_truncated_list(&scan.sensitive_changes))))
    }

    pub(super) fn format_work_message(&self, item: &Item, branch: &ItemBranch) -> String {
        let subject = self.secrets.mask_text(commit_message::format_subject(item));
        commit_message::format_work_message(&subject, &item.id, &self.wave, &item.key, &branch.base_commit)
    }

    /// The name of the branch that preserves `commit` when `branch` loses it.
    pub fn format_backup_branch_name(branch: &str, commit: &Sha) -> String {
        format!("gb-aside/{}-{}", strip_quarantine_prefix(branch).trim_start_matches("gb/"), commit.as_short())
    }

    pub(super) fn create_backup_branch(&self, branch: &str, commit: &Sha) -> Result<()> {
        self.repo.set_ref(&format!("refs/heads/{}", Self::format_backup_branch_name(branch, commit)), commit)
    }

    fn replace_branch_head(
        &self,
        remote: Option<&Remote>,
        old: &ItemBranch,
        content: &PushedCommit<'_>,
        keeps_history: bool,
    ) -> Result<ItemBranch> {
        let (_gc_guard, objects, name) = (self.repo.lock_gc()?, self.repo.open_objects()?, old.get_branch_name());
        let is_quarantined = name != old.branch;
        let remote_head = remote.map_or(Ok(None), |remote| remote.find_branch_head(name))?;
        if remote_head.as_ref().is_some_and(|head| !objects.is_known_ancestor(head, &old.commit)) {
            let message = format_args!("{name} has commits on the remote that the local branch lacks");
            let hint = "Merge the remote's branch into the local one, then run again";
            return Err(Error::new(ErrorKind::Internal, message, hint));
        }
        let is_pushed = remote_head.as_ref() == Some(&old.commit) && objects.get_tree_id(&old.commit)? == *content.tree;
        if is_pushed && objects.read_commit(&old.commit)?.message.starts_with(content.message) {
            return Ok(old.clone());
        }
        let trailer = commit_message::format_replaces_trailer(&old.commit);
        let commit = content.create_on(&objects, remote_head.as_ref(), &trailer)?;
        if keeps_history && !is_quarantined {
            self.create_backup_branch(name, &old.commit)?;
        }
        remote.map_or(Ok(()), |remote| remote.push_commit(&commit, name, None))?;
        // The user may check out the branch or commit on it at any time, including during the push.
        let local_head = objects.resolve_branch(name);
        if local_head.as_ref().is_none_or(|head| *head == old.commit) && !self.repo.is_checked_out(name) {
            let result = self.repo.move_branch(name, local_head.as_ref(), &commit);
            result.or_else(|error| if objects.resolve_branch(name) == local_head { Err(error) } else { Ok(()) })?;
        }
        if is_quarantined {
            self.repo.retire_branch(&objects, &old.branch, &old.commit, &commit)?;
        }
        Ok(ItemBranch { branch: name.to_owned(), commit, base_commit: content.base_commit.clone() })
    }

    /// Adds the remote's item branches to the local `branches`, where they are newer. With `may_write`, the local
    /// refs are moved too.
    pub fn merge_remote_item_branches(
        &self,
        remote: &Remote,
        mut branches: BTreeMap<ItemKey, ItemBranch>,
        may_write: bool,
    ) -> Result<BTreeMap<ItemKey, ItemBranch>> {
        let objects = self.repo.open_objects()?;
        for (key, fetched) in list_item_branches_under(&objects, &self.wave, &remote.format_ref_prefix())? {
            let (name, commit, local_head) =
                (&fetched.branch, &fetched.commit, objects.resolve_branch(&fetched.branch));
            let replaces_commit = |local: &Sha| -> Result<bool> {
                let commits = objects.list_commits(&[commit], &[local])?;
                Ok(commits.iter().any(|commit| commit.get_replaced_commit().as_ref() == Some(local)))
            };
            let is_newer = match &local_head {
                _ if branches.get(&key).is_some_and(|local| local.branch != *name) => false,
                None => true,
                Some(local) => local != commit && (objects.is_ancestor(local, commit)? || replaces_commit(local)?),
            };
            if is_newer {
                if may_write && !self.repo.is_checked_out(name) {
                    self.repo.move_branch(name, local_head.as_ref(), commit)?;
                }
                branches.insert(key, fetched);
            }
        }
        Ok(branches)
    }

    /// Resolves a branch that a server names, and that gbfleet may not have created. `None` if it adds nothing to `base`.
    pub fn resolve_named_branch(&self, remote: Option<&Remote>, name: &str, base: &Sha) -> Result<Option<ItemBranch>> {
        let objects = self.repo.open_objects()?;
        let remote_head = remote.map_or(Ok(None), |remote| remote.find_branch_head(name))?;
        let Some(commit) = remote_head.or_else(|| objects.resolve_branch(name)) else { return Ok(None) };
        let base_commit = objects.find_merge_base(&commit, base)?.filter(|merge_base| *merge_base != commit);
        Ok(base_commit.map(|base_commit| ItemBranch { branch: name.to_owned(), commit, base_commit }))
    }

    /// The title and body for a forge's squash. The trailers in the body show any clone that the item has landed.
    pub fn format_squash_message(&self, item: &Item, branch: &ItemBranch) -> Result<(String, String)> {
        let landing = MergeDetector::new(&self.repo, &branch.base_commit, &())?.read_landing(&branch.commit, None)?;
        let message = commit_message::format_landing_message(item, &self.base, &landing);
        let (_, trailers) = message.split_once("\n\n").unwrap_or_default();
        Ok((self.secrets.mask_text(commit_message::format_pull_request_title(item)), self.secrets.mask_text(trailers)))
    }
}
