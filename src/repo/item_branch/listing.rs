//! Listing item branches for `gbfleet gc` and for MCP clients.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{naming::list_item_branches_under, quarantine::QUARANTINE_HISTORY_PREFIX};
use crate::{
    model::{ItemBranch, ItemKey, QUARANTINE_PREFIX, Result, Sha},
    repo::{git::Repo, history::MergeDetector},
};

/// An item branch of any wave, as MCP clients receive it.
#[derive(Debug, Serialize)]
pub struct BranchInfo {
    pub branch: String,
    commit: Sha,
    subject: String,
    /// Its head is unfinished work.
    salvaged: bool,
    item_keys: Vec<String>,
}

impl Repo {
    /// The name and head of each item branch or quarantine ref of `wave`, and whether it can be deleted. That requires
    /// that only gbfleet has committed on it, and that it is one of:
    /// - the branch of a `finished` item, all of whose content the wave's branch or `base` has;
    /// - one of the `rejected_candidates`;
    /// - a history ref of a `finished` item that has no other work left.
    pub fn list_branches_for_gc(
        &self,
        wave: &str,
        base: &str,
        finished: &BTreeSet<ItemKey>,
        rejected_candidates: &BTreeSet<ItemKey>,
    ) -> Result<Vec<(String, Sha, bool)>> {
        let (objects, mut branches, mut unlanded) = (self.open_objects()?, Vec::new(), BTreeSet::new());
        let targets = [format!("heads/gbfleet/{wave}"), format!("heads/{base}"), format!("remotes/origin/{base}")];
        let targets: Vec<Sha> =
            targets.iter().filter_map(|name| objects.resolve_ref(&format!("refs/{name}"))).collect();
        let mut detectors =
            targets.iter().map(|head| MergeDetector::new(self, head, &())).collect::<Result<Vec<_>>>()?;
        for prefix in ["refs/heads/", QUARANTINE_PREFIX, QUARANTINE_HISTORY_PREFIX] {
            let is_history = prefix == QUARANTINE_HISTORY_PREFIX;
            for (key, ItemBranch { branch, commit, base_commit }) in list_item_branches_under(&objects, wave, prefix)? {
                let name = format!("{}{branch}", prefix.trim_prefix("refs/heads/"));
                let commits = objects.list_commits(&[&commit], &[&base_commit])?;
                let has_only_own_commits = commits.iter().all(|commit| commit.get_work_origin(wave).is_some());
                let is_superseded = is_history && finished.contains(&key) && !unlanded.contains(&key);
                let mut is_obsolete = has_only_own_commits && (rejected_candidates.contains(&key) || is_superseded);
                for detector in detectors.iter_mut().filter(|_| has_only_own_commits && finished.contains(&key)) {
                    is_obsolete = is_obsolete || detector.has_content_of(&commit)?;
                }
                unlanded.extend((!is_obsolete && !is_history).then_some(key));
                let is_deletable = is_obsolete && !self.is_checked_out(&name);
                branches.push((name, commit, is_deletable));
            }
        }
        Ok(branches)
    }

    pub fn list_item_branches(&self) -> Result<Vec<BranchInfo>> {
        let objects = self.open_objects()?;
        let describe_branch = |(reference, commit): (String, Sha)| {
            let (head, branch) = (objects.read_commit(&commit)?, reference.trim_prefix("refs/heads/").into());
            let subject = head.message.lines().next().unwrap_or_default().to_owned();
            let item_keys = Vec::from_iter(head.get_item_id().map(Into::into));
            Ok(BranchInfo { branch, salvaged: subject.starts_with("WIP"), item_keys, commit, subject })
        };
        objects.list_refs("refs/heads/gb/")?.into_iter().map(describe_branch).collect()
    }
}
