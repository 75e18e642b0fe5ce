//! Checks the base before any item starts, and merges a base that has moved into the wave's branch.
//!
//! A base merge goes through the landing queue like an item's work, and is repaired and judged only if it conflicts.

use std::sync::Arc;

use crate::{
    model::{CheckOutcome, CompletedBuild, Effect, ExitReason, Hold, HoldKind, Item, ItemKey, ItemRecord, Result},
    util::text::compute_digest,
    wave::{
        Wave, config::Delivery, item_index::ItemIndex, items::Origin, lifecycle::ShutdownScope,
        policy::is_base_accepted,
    },
};

impl Wave {
    pub(super) fn start_base_check(&mut self) {
        if !self.lifecycle.is_shutting_down() {
            self.branch.start_check(&mut self.context);
        }
    }

    pub(super) fn handle_base_checked(&mut self, result: Result<CheckOutcome>) {
        self.branch.finish_check();
        if result.as_ref().is_ok_and(|outcome| is_base_accepted(outcome, self.config.fix_base)) {
            self.branch.accept_tip();
        }
        match result {
            Ok(CheckOutcome::Passed) => {}
            Ok(CheckOutcome::Failed(failure)) if self.branch.is_base_accepted() => self
                .context
                .record_notice(format!("base check failed: {}; continuing because of --fix-base", failure.summary)),
            Ok(CheckOutcome::Failed(failure)) => self.shut_down_for_failing_base(&failure.summary, &failure.evidence),
            Ok(CheckOutcome::Stopped) => self.shut_down_for_failing_base("the check was stopped", ""),
            Err(error) => self.abort_wave(&error),
        }
    }

    fn shut_down_for_failing_base(&mut self, summary: &str, output: &str) {
        let (base, commit) = (&self.config.delivery.base, self.branch.tip().as_short());
        let detail = format!(
            "base check failed at {commit}: {summary}. Fix {base}, pass required ignored files with --copy PATH, \
             or pass --fix-base if the backlog fixes the failure.\n{output}"
        );
        self.begin_shutdown(ExitReason::BaseFailing, detail.trim_end(), ShutdownScope::NewJobs);
    }

    /// Adds the entry for a pending base merge. One runs at a time, and a newer base replaces one that was abandoned.
    pub(super) fn enqueue_base_merge(&mut self) {
        let previous = self.items.base_merge_index().filter(|&index| self.items[index].is_open());
        if previous.is_some_and(|index| self.items[index].wave_hold().is_none()) {
            return;
        }
        let Some(base_commit) = self.branch.take_base_to_merge() else { return };
        previous.into_iter().for_each(|index| self.items[index].mark_done());
        let Delivery { base, branch, .. } = &self.config.delivery;
        let key = ItemKey(compute_digest(["base", &*base_commit.commit]));
        let item = Arc::new(Item {
            description: format!(
                "{base} has gained commits while {branch} was being built. The change brings them in. \
                 All that either side does must still work, and nothing else may change. \
                 If {base} has dropped or amended a commit, the files and lines that it removed must stay removed."
            ),
            priority: 0,
            ..Item::new(base.as_str().into(), key, format!("Merge {base} into {branch}"))
        });
        let index = self.items.add_item(item, Origin::BaseMerge(base_commit), &self.config);
        let entry = &mut self.items[index];
        if entry.branch().is_none() && entry.record().failure.is_none() {
            // A base merge without conflicts contains no agent's edit, so it needs no review.
            entry.record_mut().completed_build = Some(CompletedBuild { approved: true, ..CompletedBuild::default() });
        }
        self.rebuild_scheduler();
    }

    /// A wave's items were read from the base, so at its start none may run on a tip that lacks the base.
    pub(super) fn hold_items_for_base_merge(&mut self) {
        let Some(merge_index) = self.items.base_merge_index() else { return };
        let Delivery { base, branch, .. } = &self.config.delivery;
        let hold = Hold::new(
            HoldKind::Prerequisite,
            format!("{base} conflicts with {branch}"),
            format!("merge {base} into {branch}"),
        )
        .with_blockers(vec![self.items[merge_index].id().clone()]);
        for index in self.items.iter_indices().filter(|&index| index != merge_index) {
            if self.items[index].wave_hold().is_none() && self.scheduler.get_status(index).is_startable() {
                self.items[index].set_hold(hold.clone());
            }
        }
        self.rebuild_scheduler();
    }

    pub(super) fn complete_base_merge(&mut self, index: ItemIndex) {
        let blockers = [self.items[index].id().clone()];
        self.items.clear_holds(|hold| hold.held_by == blockers);
        let entry = &mut self.items[index];
        entry.mark_done();
        *entry.record_mut() = ItemRecord::default();
        let (item, landed_branch) = (Arc::clone(entry.item()), entry.take_branch());
        self.rebuild_scheduler();
        self.persist_item(index);
        self.context.emit_effect(Effect::ReleaseItem { item, landed_branch, park_reason: None });
        let Delivery { base, branch, .. } = &self.config.delivery;
        self.context.record_notice(format!("merged the new commits of {base} into {branch}"));
    }

    pub(super) fn abandon_base_merge(&mut self, index: ItemIndex, cause: &str) {
        let Delivery { base, branch, .. } = &self.config.delivery;
        let reason = format!("{base} could not be merged into {branch}: {cause}");
        let resolution = format!(
            "merge the branches manually (`git merge {branch}`), or if {base} was rewritten, \
             run `git rebase -i {base} {branch}` without the dropped commits"
        );
        self.hold_item(index, Hold::new(HoldKind::InternalError, reason, resolution));
    }
}
