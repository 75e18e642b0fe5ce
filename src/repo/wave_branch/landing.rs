//! Composing the commit that would land an item, and moving the wave's branch to it.

use super::{WaveBranch, pins::pin_replaced_head};
use crate::{
    model::{
        CompletionMarks, Error, Item, ItemBranch, Landing, LandingCommit, MergeResult, RefUpdate, Result, Sha, Verdict,
        VerifyResult,
    },
    repo::{
        git::{
            merge_tree::MergedTree,
            refs::{RefSwap, get_reference_name},
        },
        history::commit_message,
    },
    util::mutex::lock_mutex,
};

/// What a landing commit records in its trailers.
#[derive(Clone, Copy, Debug)]
pub struct LandingMetadata {
    pub verify: VerifyResult,
    pub verdict: Verdict,
    /// The commit marks the item done in the backlog.
    pub marks_done: bool,
    /// The user has approved its sensitive changes.
    pub is_approved: bool,
}

impl WaveBranch {
    /// Creates the commit that would land `branch` on `tip`. The caller pins it.
    pub fn create_landing_commit(
        &self,
        item: &Item,
        branch: Option<&ItemBranch>,
        tip: &Sha,
        LandingMetadata { verify, verdict, marks_done, is_approved }: LandingMetadata,
    ) -> Result<MergeResult> {
        let objects = self.repo.open_objects()?;
        let tip_tree = objects.get_tree_id(tip)?;
        let MergedTree { tree, conflicts } = match branch {
            Some(branch) => self.apply_item_branch(&objects, branch, tip)?,
            None => MergedTree::from_clean_tree(tip_tree.clone()),
        };
        if !conflicts.is_empty() {
            return Ok(MergeResult::Conflict(conflicts));
        }
        let scan = self.repo.scan_change(tip, &tree, &self.secrets)?;
        if !scan.conflict_marker_paths.is_empty() {
            return Ok(MergeResult::ConflictMarkers(scan.conflict_marker_paths));
        } else if !scan.leaks.is_empty() {
            return Ok(MergeResult::SecretsFound(scan.leaks));
        }
        let (unchanged, sensitive) = (tree == tip_tree, !scan.sensitive_changes.is_empty() && !is_approved);
        let marks = CompletionMarks::from([(item.key.clone(), item.fingerprint.clone())]);
        let (tree, marked_keys) = if marks_done { self.mark_done(&objects, tree, &marks)? } else { (tree, [].into()) };
        let (ticked, text_digest) = (!marked_keys.is_empty(), item.fingerprint.clone());
        let mut landing = Landing { commit: tip.clone(), unchanged, verify, verdict, ticked, sensitive, text_digest };
        let message = self.secrets.mask_text(commit_message::format_landing_message(item, &self.base, &landing));
        let message = commit_message::set_base_position(&message, &self.get_base_position());
        landing.commit = objects.create_commit(&tree, &[tip], &message)?;
        let (parent, sensitive_changes) = (tip.clone(), scan.sensitive_changes);
        Ok(MergeResult::Clean(LandingCommit { parent, tree, landing, sensitive_changes }))
    }

    /// Moves the branch from `parent` to `target`, which descends from `parent` or from a replay of it.
    pub fn advance_branch(&self, parent: &Sha, target: &Sha) -> Result<RefUpdate> {
        if let Some(status) = self.detect_base_rewrite(Some(target))? {
            self.check_no_dropped_landings(&status)?;
        }
        let (mut head, objects) = (lock_mutex(&self.head), self.repo.open_objects()?);
        let mut actual = objects.resolve_branch(&self.branch);
        if actual != *head {
            actual = self.repo.read_ref(&get_reference_name(&self.branch))?;
        }
        let swap =
            if actual == *head { self.move_head_from(&mut head, parent, target)? } else { RefSwap::Mismatch(actual) };
        match swap {
            RefSwap::Applied => Ok(RefUpdate::Applied),
            RefSwap::Mismatch(Some(actual)) if objects.is_ancestor(parent, &actual)? => {
                Ok(RefUpdate::Rejected(head.insert(actual).clone()))
            }
            // Commits that this wave counts as landed may be gone, so nothing more can build on them.
            _ => Err(Error::config(
                format_args!("{} was deleted or rewritten during the wave", self.branch),
                "Run again",
            )),
        }
    }

    /// As `move_head`. If `target` does not descend from `parent`, it is a replay, and `parent` is pinned first.
    fn move_head_from(&self, head: &mut Option<Sha>, parent: &Sha, target: &Sha) -> Result<RefSwap> {
        let objects = self.repo.open_objects()?;
        if objects.is_ancestor(parent, target)? {
            return self.move_head(head, target);
        }
        self.check_not_checked_out()?;
        pin_replaced_head(&objects, &self.wave, parent)?;
        let swap = self.move_head(head, target)?;
        // The branch has moved, so this must not fail. A stale position only costs time at each landing.
        if let RefSwap::Applied = swap
            && let Err(error) = self.record_replay(target)
        {
            tracing::debug!(%error, "base position not updated after a replay");
        }
        Ok(swap)
    }
}
