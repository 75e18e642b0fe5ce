//! Finding the local item branches of this wave, and preparing builds on them.

use std::collections::BTreeMap;

use super::WaveBranch;
use crate::{
    model::{Item, ItemBranch, ItemKey, Landing, QUARANTINE_PREFIX, Result, Sha},
    repo::{
        history::commit_message::format_subject,
        item_branch::{
            BuildStart,
            naming::{choose_branch_name, list_item_branches_under},
        },
    },
};

impl WaveBranch {
    /// Each item's branch or quarantine ref. If an item has several, the newest is returned.
    pub fn find_item_branches(&self) -> Result<BTreeMap<ItemKey, ItemBranch>> {
        let (objects, mut branches) = (self.repo.open_objects()?, Vec::new());
        for (ref_prefix, name_prefix) in [("refs/heads/", ""), (QUARANTINE_PREFIX, QUARANTINE_PREFIX)] {
            for (key, mut branch) in list_item_branches_under(&objects, &self.wave, ref_prefix)? {
                branch.branch.insert_str(0, name_prefix);
                branches.push((objects.read_commit(&branch.commit)?.commit_seconds, key, branch));
            }
        }
        branches.sort_by_cached_key(|(seconds, _, branch)| (*seconds, branch.branch.clone()));
        Ok(branches.into_iter().map(|(_, key, branch)| (key, branch)).collect())
    }

    /// A retry starts from the merge of `previous_branch` and `tip`.
    pub fn prepare_build_start(
        &self,
        item: &Item,
        candidate_number: Option<u32>,
        previous_branch: Option<ItemBranch>,
        tip: &Sha,
    ) -> Result<BuildStart> {
        let objects = self.repo.open_objects()?;
        let create_start =
            |name| BuildStart::new(item, &self.wave, self.secrets.mask_text(format_subject(item)), name, tip);
        let Some(previous) = previous_branch else {
            return Ok(create_start(choose_branch_name(&objects, &self.wave, &item.id, candidate_number)));
        };
        let merged =
            (previous.base_commit != *tip).then(|| self.apply_item_branch(&objects, &previous, tip)).transpose()?;
        create_start(previous.get_branch_name().to_owned()).with_previous_branch(&objects, previous, merged)
    }

    /// Saves the tree of `candidate` on the item's own branch. The caller holds the gc lock.
    pub fn adopt_candidate(&self, item: &Item, candidate: &ItemBranch) -> Result<Option<ItemBranch>> {
        let (tree, base_commit) = (self.repo.open_objects()?.get_tree_id(&candidate.commit)?, &candidate.base_commit);
        self.prepare_build_start(item, None, None, base_commit)?.save_tree(&self.repo, &tree, base_commit, &[])
    }

    /// The landing that the head of `branch` describes, if it was proposed for merging.
    pub fn read_proposed_landing(&self, branch: &ItemBranch) -> Result<Option<Landing>> {
        Ok(self.repo.open_objects()?.read_commit(&branch.commit)?.get_landing().map(|(_, landing)| landing))
    }
}
