//! Representing a base that moves during a wave as an item branch, which can be merged, repaired and landed.

use super::{WaveBranch, landing::LandingMetadata};
use crate::{
    model::{ItemBranch, Landing, LandingCommit, MergeResult, Result, Sha},
    repo::{
        git::{ObjectStore, merge_tree::MergedTree},
        history::{BranchStatus, collect_landings, commit_message::format_base_merge_message},
        item_branch::naming::choose_branch_name,
    },
    util::mutex::lock_mutex,
};

impl WaveBranch {
    /// The base, if it has gained or dropped commits since the last call. A base that has absorbed part of the wave
    /// by squash or rebase is left for the start of the next wave.
    pub fn poll_base_update(&self, tip: &Sha) -> Result<Option<ItemBranch>> {
        let rewrite = self.detect_base_rewrite(Some(tip))?;
        let mut seen_base = lock_mutex(&self.seen_base);
        if let Some(status) = rewrite {
            if *seen_base == *status.base_commit() || self.repo.is_checked_out(&self.branch) {
                return Ok(None);
            }
            *seen_base = status.base_commit().clone();
            return self.create_replay_branch(&self.repo.open_objects()?, &status).map(Some);
        }
        let Some(base) = self.repo.find_branch(&self.base)? else { return Ok(None) };
        if base == *seen_base && base == self.base_commit {
            return Ok(None);
        }
        let objects = self.repo.open_objects()?;
        let is_merged = objects.is_ancestor(&base, tip)?;
        let previous_base = std::mem::replace(&mut *seen_base, base.clone());
        if is_merged {
            return self.pin_base(&base).map(|()| None);
        }
        if base == previous_base || !objects.is_ancestor(&previous_base, &base)? {
            return Ok(None);
        }
        let status = BranchStatus::compare_with_base(&self.repo, &self.base, Some(tip.clone()), None, &*self.backlog)?;
        if status.get_absorbed_commit().is_some() || status.has_dropped_commits() {
            return Ok(None);
        }
        self.create_base_merge_branch(&objects, &base, tip)
    }

    /// The ref is created only if a repair is saved on it. `None` for unrelated histories.
    pub(super) fn create_base_merge_branch(
        &self,
        objects: &ObjectStore,
        base: &Sha,
        tip: &Sha,
    ) -> Result<Option<ItemBranch>> {
        let branch = choose_branch_name(objects, &self.wave, &self.base.as_str().into(), None);
        Ok(objects.find_merge_base(base, tip)?.map(|base_commit| ItemBranch {
            branch,
            commit: base.clone(),
            base_commit,
        }))
    }

    /// Merges `base` into `tip`. The head of `branch` is `base` itself, or a repair of that merge.
    /// If the base has dropped commits of `tip`, the result is a replay, and does not descend from `tip`.
    pub fn create_base_merge_commit(
        &self,
        base: &Sha,
        branch: &ItemBranch,
        tip: &Sha,
        LandingMetadata { verify, verdict, .. }: LandingMetadata,
    ) -> Result<MergeResult> {
        let objects = self.repo.open_objects()?;
        let build_result = |commit: Sha, tree: Sha, sensitive_changes: Vec<String>| {
            let sensitive = !sensitive_changes.is_empty();
            let landing =
                Landing { commit, unchanged: false, verify, verdict, ticked: false, sensitive, text_digest: None };
            MergeResult::Clean(LandingCommit { parent: tip.clone(), tree, landing, sensitive_changes })
        };
        let rewrite = self.detect_base_rewrite(Some(tip))?;
        let is_current = match &rewrite {
            Some(status) => self.check_no_dropped_landings(status).map(|()| status.base_commit() == base)?,
            None => self.repo.find_branch(&self.base)?.map_or(Ok(true), |head| objects.is_ancestor(base, &head))?,
        };
        // The user has replaced `base` since it was polled, so there is nothing to merge.
        if !is_current {
            return Ok(build_result(tip.clone(), objects.get_tree_id(tip)?, Vec::new()));
        }
        let automatic = match &rewrite {
            Some(status) => self.merge_rewritten_base(&objects, status)?,
            None => self.repo.merge_commits(tip, base)?,
        };
        let MergedTree { tree: automatic_tree, conflicts } =
            self.restore_conflicting_backlog(&objects, automatic, base)?;
        let is_repaired = branch.commit != *base;
        let merged = if is_repaired {
            let mut repaired = self.apply_item_branch(&objects, branch, tip)?;
            // A modify/delete conflict has no markers, and keeping the file would restore dropped content.
            let is_restored = |path: &String| {
                objects.find_entry(base, path).is_none() && objects.find_entry(&repaired.tree, path).is_some()
            };
            repaired.conflicts.extend(conflicts.into_iter().filter(|path| rewrite.is_some() && is_restored(path)));
            self.restore_backlog_from(&objects, repaired, &automatic_tree)?
        } else {
            MergedTree { tree: automatic_tree.clone(), conflicts }
        };
        if !merged.conflicts.is_empty() {
            return Ok(MergeResult::Conflict(merged.conflicts));
        }
        let mut sensitive_changes = Vec::new();
        if is_repaired {
            let marker_paths = self.repo.scan_change(tip, &merged.tree, &self.secrets)?.conflict_marker_paths;
            // Only the repair is screened for secrets: the base's content is the user's own.
            let repair_scan = self.repo.scan_change(&automatic_tree, &merged.tree, &self.secrets)?;
            if !marker_paths.is_empty() {
                return Ok(MergeResult::ConflictMarkers(marker_paths));
            } else if !repair_scan.leaks.is_empty() {
                return Ok(MergeResult::SecretsFound(repair_scan.leaks));
            }
            sensitive_changes = repair_scan.sensitive_changes;
        }
        if let Some(status) = &rewrite {
            let tree = self.resolve_backlog_conflicts(&objects, merged, base, status.landings())?;
            return Ok(build_result(self.copy_own_commits(&objects, status, &tree)?, tree, sensitive_changes));
        }
        let landings = collect_landings(objects.list_commits(&[tip], &[base])?);
        let tree = self.resolve_backlog_conflicts(&objects, merged, base, &landings)?;
        let message = format_base_merge_message(&self.base, &self.branch, None);
        Ok(build_result(objects.create_commit(&tree, &[tip, base], &message)?, tree, sensitive_changes))
    }
}
