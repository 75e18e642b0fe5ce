//! Transferring unfinished work between the clones of a shared wave.
//!
//! A checkpoint is one new commit on top of the remote's branch, so nothing there is ever overwritten.

use std::collections::BTreeMap;

use super::item_sync::PushedCommit;
use crate::{
    model::{Item, ItemBranch, ItemKey, QUARANTINE_PREFIX, Result, Sha, strip_quarantine_prefix},
    repo::{
        git::{Commit, ObjectStore, Remote},
        history::commit_message::{format_checkout_trailer, format_replaces_trailer},
        item_branch::{Checkpoint, naming::list_item_branches_under},
        wave_branch::WaveBranch,
    },
};

/// An item's local branch after a fetch.
#[derive(Debug)]
pub struct ReceivedBranch {
    pub branch: ItemBranch,
    /// The commits that have the same work in other clones.
    pub equivalent_commits: Vec<Sha>,
    /// Its head is a user's commit.
    pub is_modified_externally: bool,
}

impl WaveBranch {
    pub fn create_checkpoint(&self, item: &Item, branch: &ItemBranch) -> Checkpoint {
        let (name, message) = (branch.get_branch_name().to_owned(), self.format_work_message(item, branch));
        Checkpoint { branch: ItemBranch { branch: name, ..branch.clone() }, message }
    }

    /// Returns the reason if the checkpoint must not be pushed. The remote rejects it if its branch has moved from
    /// `remote_head`. `checkout_name` identifies this clone.
    pub fn push_checkpoint(
        &self,
        remote: &Remote,
        Checkpoint { branch, message }: &Checkpoint,
        remote_head: Option<&Sha>,
        is_approved: bool,
        checkout_name: &str,
        on_notice: &dyn Fn(String),
    ) -> Result<Option<String>> {
        let (_gc_guard, objects) = (self.repo.lock_gc()?, self.repo.open_objects()?);
        let ItemBranch { branch: name, commit, base_commit } = branch;
        let tree = &self.apply_item_branch(&objects, branch, base_commit)?.tree;
        let head = remote_head.map(|id| objects.read_commit(id)).transpose()?;
        if head.as_ref().is_some_and(|head| head.id == *commit || head.get_replaced_commit().as_ref() == Some(commit)) {
            return Ok(None);
        }
        if let Some(reason) = self.find_push_blocker(base_commit, tree, is_approved)? {
            return Ok(Some(reason));
        }
        if let Some(head) =
            head.filter(|head| head.get_item_key().is_none() && !objects.is_known_ancestor(&head.id, commit))
        {
            let backup = Self::format_backup_branch_name(name, &head.id);
            remote.push_commit(&head.id, &backup, None)?;
            on_notice(format!(
                "commits that a user pushed to {name} during the build are not in its work, and are on {backup}"
            ));
        }
        let trailers = format_replaces_trailer(commit) + &format_checkout_trailer(checkout_name);
        let pushed = PushedCommit { tree, base_commit, message }.create_on(&objects, remote_head, &trailers)?;
        remote.push_commit(&pushed, name, None).map(|()| None)
    }

    /// Returns every item's branch. For each item that `is_selected`, the last push of another clone replaces the local
    /// branch, whose head is saved on a backup branch. `checkout_name` identifies this clone.
    pub fn receive_item_branches(
        &self,
        remote: &Remote,
        checkout_name: &str,
        is_selected: impl Fn(&ItemKey) -> bool,
    ) -> Result<BTreeMap<ItemKey, ReceivedBranch>> {
        let (objects, mut fetched) = (self.repo.open_objects()?, Vec::<(Commit, ItemKey, ItemBranch)>::new());
        for (key, branch) in list_item_branches_under(&objects, &self.wave, &remote.format_ref_prefix())? {
            if is_selected(&key) {
                fetched.push((objects.read_commit(&branch.commit)?, key, branch));
            }
        }
        fetched.sort_by_key(|(head, ..)| head.commit_seconds);
        let to_received =
            |branch| ReceivedBranch { branch, equivalent_commits: Vec::new(), is_modified_externally: false };
        let local_branches = self.find_item_branches()?.into_iter();
        let mut received = BTreeMap::from_iter(local_branches.map(|(key, branch)| (key, to_received(branch))));
        for (head, key, remote_branch) in fetched {
            let equivalent_commits = Vec::from_iter(head.get_replaced_commit().into_iter().chain([head.id.clone()]));
            let is_newer = |local: &ItemBranch| {
                head.get_checkout_name() == Some(checkout_name) || objects.is_known_ancestor(&head.id, &local.commit)
            };
            let branch = match received.remove(&key).map(|local| local.branch).filter(is_newer) {
                Some(local) => local,
                None => self.replace_local_branch(&objects, &remote_branch).map(|()| remote_branch)?,
            };
            let is_modified_externally = objects.read_commit(&branch.commit)?.get_item_key().is_none();
            received.insert(key, ReceivedBranch { branch, equivalent_commits, is_modified_externally });
        }
        Ok(received)
    }

    fn replace_local_branch(
        &self,
        objects: &ObjectStore,
        ItemBranch { branch, commit, .. }: &ItemBranch,
    ) -> Result<()> {
        let quarantine_ref = format!("{QUARANTINE_PREFIX}{branch}");
        if let Some(head) = objects.resolve_ref(&quarantine_ref) {
            self.repo.retire_branch(objects, &quarantine_ref, &head, commit)?;
        }
        // The item's next save then uses another name.
        if self.repo.is_checked_out(branch) {
            return Ok(());
        }
        let local_head = objects.resolve_branch(branch);
        if let Some(head) = local_head.as_ref().filter(|head| !objects.is_known_ancestor(head, commit)) {
            self.create_backup_branch(branch, head)?;
        }
        self.repo.move_branch(branch, local_head.as_ref(), commit)
    }

    /// Deletes the remote `branch` of a landed `item`, unless its head is a user's commit.
    pub fn delete_checkpoint_branch(&self, remote: &Remote, item: &Item, branch: &str) -> Result<()> {
        let branch = strip_quarantine_prefix(branch);
        let Some(head) = remote.find_branch_head(branch)? else { return Ok(()) };
        let is_own_commit = self.repo.open_objects()?.read_commit(&head)?.get_item_key().as_ref() == Some(&item.key);
        if is_own_commit { remote.delete_branch(branch, &head) } else { Ok(()) }
    }
}
