//! Where a build starts, and saving its result on the item's branch.

use serde::{Deserialize, Serialize};

use super::{
    naming::{find_branch_owner, find_unused_branch_name},
    quarantine::CommitPlacement,
};
use crate::{
    model::{Item, ItemBranch, ItemId, ItemKey, QUARANTINE_PREFIX, Result, Sha},
    repo::{
        git::{ObjectStore, Repo, merge_tree::MergedTree, refs::get_reference_name},
        history::commit_message,
    },
};

/// Where a build starts, and where its work is saved. It is stored in the slot's assignment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildStart {
    commit: Sha,
    branch: String,
    /// The paths that start with conflict markers, because `previous_branch` conflicts with `tip`.
    conflicts: Vec<String>,
    key: ItemKey,
    item: ItemId,
    wave: String,
    subject: String,
    tip: Sha,
    /// The work of earlier attempts.
    #[serde(rename = "earlier")]
    previous_branch: Option<ItemBranch>,
}

/// Unfinished work to push for another machine, and its commit message.
#[derive(Debug)]
pub struct Checkpoint {
    pub branch: ItemBranch,
    pub message: String,
}

impl BuildStart {
    /// A first attempt. `subject` is that of its commits.
    pub(in crate::repo) fn new(item: &Item, wave: &str, subject: String, branch: String, tip: &Sha) -> Self {
        let (key, item, wave, tip) = (item.key.clone(), item.id.clone(), wave.to_owned(), tip.clone());
        Self {
            commit: tip.clone(),
            branch,
            conflicts: Vec::new(),
            key,
            item,
            wave,
            subject,
            tip,
            previous_branch: None,
        }
    }

    /// A retry. `merged` is `previous` merged with the tip, if it is based on another commit.
    pub(in crate::repo) fn with_previous_branch(
        mut self,
        objects: &ObjectStore,
        previous: ItemBranch,
        merged: Option<MergedTree>,
    ) -> Result<Self> {
        self.commit = previous.commit.clone();
        if let Some(MergedTree { tree, conflicts }) = merged {
            self.commit =
                objects.create_commit(&tree, &[&previous.commit, &self.tip], &self.format_message(&self.tip))?;
            self.conflicts = conflicts;
        }
        Ok(Self { previous_branch: Some(previous), ..self })
    }

    /// The same build in a submodule that was checked out at `commit`.
    pub(in crate::repo) fn to_submodule_start(&self, commit: &Sha) -> Self {
        Self { commit: commit.clone(), tip: commit.clone(), previous_branch: None, ..self.clone() }
    }

    pub fn commit(&self) -> &Sha {
        &self.commit
    }

    pub fn branch(&self) -> &str {
        &self.branch
    }

    pub fn conflicts(&self) -> &[String] {
        &self.conflicts
    }

    pub fn key(&self) -> &ItemKey {
        &self.key
    }

    /// The tip of the wave when the build started.
    pub(in crate::repo) fn tip(&self) -> &Sha {
        &self.tip
    }

    pub(in crate::repo) fn previous_branch(&self) -> Option<&ItemBranch> {
        self.previous_branch.as_ref()
    }

    fn format_message(&self, base_commit: &Sha) -> String {
        commit_message::format_work_message(&self.subject, &self.item, &self.wave, &self.key, base_commit)
    }

    /// Commits `tree` without moving the branch.
    pub(in crate::repo) fn create_checkpoint(&self, objects: &ObjectStore, tree: &Sha) -> Result<Checkpoint> {
        let message = self.format_message(&self.tip);
        let commit = objects.create_commit(tree, &[&self.commit], &message)?;
        let branch = ItemBranch { branch: self.branch.clone(), commit, base_commit: self.tip.clone() };
        Ok(Checkpoint { branch, message })
    }

    /// Commits `tree` on the item's branch, or on its quarantine ref if the branch would contain a secret. It is
    /// idempotent, and whatever either ref pointed to stays reachable. `None` if there is no work to save.
    pub(in crate::repo) fn save_tree(
        &self,
        repo: &Repo,
        tree: &Sha,
        base: &Sha,
        extra_parents: &[Sha],
    ) -> Result<Option<ItemBranch>> {
        let (objects, previous_head) = (repo.open_objects()?, self.previous_branch().map(|branch| &branch.commit));
        if *tree == objects.get_tree_id(&self.commit)? && extra_parents.is_empty() && previous_head.is_none() {
            return Ok(None);
        }
        let find_own_base =
            |head: &Sha| Some(find_branch_owner(&objects, &self.wave, head).filter(|(key, _)| *key == self.key)?.1);
        let names = [self.branch.clone(), format!("{QUARANTINE_PREFIX}{}", self.branch)];
        let refs = names.into_iter().filter_map(|name| Some((objects.resolve_ref(&get_reference_name(&name))?, name)));
        let (own_refs, foreign_refs): (Vec<_>, Vec<_>) =
            refs.partition(|(head, _)| Some(head) == previous_head || find_own_base(head).is_some());
        let up_to_date_ref = own_refs.iter().find(|(head, _)| {
            extra_parents.is_empty() && find_own_base(head).as_ref() == Some(base) && objects.has_tree(head, tree)
        });
        let moved_heads = own_refs.iter().map(|(head, _)| head).filter(|head| Some(*head) != previous_head);
        let mut parents: Vec<&Sha> = match up_to_date_ref {
            Some((head, _)) => vec![head],
            None => std::iter::once(&self.commit).chain(extra_parents).chain(moved_heads).collect(),
        };
        // If screening fails, the work must still be saved, and it is not known to be free of secrets.
        let placement = repo.choose_placement(tree, &parents, base, &self.tip).unwrap_or_else(|error| {
            tracing::debug!(branch = self.branch, %error, "quarantining work that could not be screened");
            CommitPlacement::Quarantine
        });
        let prefix = if placement == CommitPlacement::Quarantine { QUARANTINE_PREFIX } else { "" };
        let (mut branch, mut is_rewritten) = (format!("{prefix}{}", self.branch), false);
        if let CommitPlacement::RewrittenBranch(clean_parents) = &placement {
            (parents, is_rewritten) = (clean_parents.iter().collect(), true);
        }
        let commit = match up_to_date_ref.filter(|(_, name)| *name == branch && !is_rewritten) {
            Some((head, _)) => head.clone(),
            None => {
                if !foreign_refs.is_empty() || repo.is_checked_out(&branch) {
                    branch = format!("{prefix}{}", find_unused_branch_name(&objects, &self.branch));
                }
                let commit = objects.create_commit(tree, &parents, &self.format_message(base))?;
                let old_head = own_refs.iter().find(|(_, name)| *name == branch).map(|(head, _)| head);
                old_head.filter(|_| is_rewritten).map_or(Ok(()), |head| repo.archive_head(&objects, &branch, head))?;
                repo.move_branch(&branch, old_head, &commit)?;
                commit
            }
        };
        for (head, name) in own_refs.iter().filter(|(_, name)| *name != branch) {
            repo.retire_branch(&objects, name, head, &commit)?;
        }
        Ok(Some(ItemBranch { branch, commit, base_commit: base.clone() }))
    }
}
