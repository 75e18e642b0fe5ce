//! Updating the wave's branch from its base, when a wave starts and before `--merge`.

use std::collections::BTreeMap;

use super::{WaveBranch, replay::BaseUpdate};
use crate::{
    model::{Error, Result, Sha},
    repo::{
        git::ObjectStore,
        history::{BranchStatus, commit_message::format_base_merge_message},
    },
};

impl WaveBranch {
    /// Without `may_rewrite`, the new tip descends from the branch's head, since other machines build on that.
    pub fn update_from_base(&self, status: &BranchStatus, may_rewrite: bool) -> Result<BaseUpdate> {
        let (objects, base) = (self.repo.open_objects()?, status.base_commit());
        let build_update = |tip: &Sha| BaseUpdate::new(tip.clone(), status.landings().clone());
        let Some(head) = status.head() else { return Ok(build_update(base)) };
        if status.has_dropped_commits() {
            if !may_rewrite {
                let message = format_args!("{} was rewritten while other supervisors build on it", self.base);
                return Err(Error::config(message, "Run again when they have exited"));
            }
            return self.replay_onto_base(status);
        }
        if !status.has_unmerged_work() {
            return self.restart_from_base(&objects, head, base, may_rewrite);
        }
        if status.contains_base() {
            return Ok(build_update(head));
        }
        let absorbed = status.get_absorbed_commit();
        let merged = match absorbed {
            Some(absorbed) => self.repo.merge_with_base(&objects, absorbed, head, base)?,
            None => self.repo.merge_commits(head, base)?,
        };
        if absorbed.is_none()
            && !self.list_conflicts(&merged).is_empty()
            && let Some(branch) = self.create_base_merge_branch(&objects, base, head)?
        {
            return Ok(BaseUpdate { pending_base_merge: Some(branch), ..build_update(head) });
        }
        let tree = self.resolve_backlog_conflicts(&objects, merged, base, status.landings())?;
        let message = format_base_merge_message(&self.base, &self.branch, absorbed);
        Ok(build_update(&objects.create_commit(&tree, &[head, base], &message)?))
    }

    /// For a `base` that has all the content of `head`.
    fn restart_from_base(
        &self,
        objects: &ObjectStore,
        head: &Sha,
        base: &Sha,
        may_rewrite: bool,
    ) -> Result<BaseUpdate> {
        let is_diverged = !objects.is_ancestor(head, base)?;
        // A branch that is checked out can only be fast-forwarded.
        let keeps_history = is_diverged && (!may_rewrite || self.repo.is_checked_out(&self.branch));
        let tip = if !keeps_history {
            base.clone()
        } else if objects.is_ancestor(base, head)? && objects.get_tree_id(base)? == objects.get_tree_id(head)? {
            head.clone()
        } else {
            let message = format_base_merge_message(&self.base, &self.branch, Some(head));
            objects.create_commit(base, &[head, base], &message)?
        };
        if is_diverged {
            objects.set_pin(&format!("merged/{}", self.wave), Some(head))?;
        }
        self.move_to_tip(&tip)?;
        let notice = (is_diverged && tip != *head).then(|| {
            let (Self { base, branch, .. }, old_head) = (self, head.as_short());
            format!("{base} has all the changes of {branch}, which restarts from it; the old head is {old_head}")
        });
        Ok(BaseUpdate { notice, ..BaseUpdate::new(tip, BTreeMap::new()) })
    }
}
