//! Explains why an unfinished item is not running, which items block it, and what would clear the hold.

use crate::{
    model::{BacklogStatus, ExitReason, Hold, HoldKind, ItemId, Proposal, SkippedItem, TokenCount},
    util::text::{format_truncated_list, pluralize},
    wave::{Wave, hold_rules::StartBlocker, item_index::ItemIndex, items::ItemPhase, scheduler::SchedulingStatus},
};

impl Wave {
    pub(super) fn get_phase(&self, index: ItemIndex) -> ItemPhase<'_> {
        self.items[index].get_phase(self.attempts.contains(index), &self.config)
    }

    pub(in crate::wave) fn explain_hold(&self, index: ItemIndex) -> Hold {
        let id = self.items[index].id();
        match self.get_phase(index) {
            ItemPhase::Remote(machine) => Hold::new(
                HoldKind::ClaimedElsewhere,
                format!("it is claimed by {machine}"),
                "wait for that machine to land it, or for its lease to expire",
            ),
            ItemPhase::Parked(reason) | ItemPhase::AwaitingAdvice(reason) if reason.is_question() => {
                Hold::new(HoldKind::Parked, reason, format!("gbfleet say {id} ANSWER"))
            }
            ItemPhase::Parked(reason) | ItemPhase::AwaitingAdvice(reason) => {
                Hold::new(HoldKind::Parked, reason, format!("gbfleet retry {id}"))
            }
            ItemPhase::Deploy => Hold::for_deploy(),
            ItemPhase::Held(hold) => hold.clone(),
            ItemPhase::Proposed => self.auto_merger.find_hold(index).unwrap_or_else(|| self.explain_proposal(index)),
            ItemPhase::Active => Hold::new(
                HoldKind::Running,
                "a wave has started it",
                "wait for its job to end, or start a wave to adopt it",
            ),
            // `Landed` and `Done` do not occur: callers pass only unfinished items.
            ItemPhase::Pending | ItemPhase::Landed(_) | ItemPhase::Done => self
                .find_prerequisite_hold(index)
                .or_else(|| self.find_order_hold(index))
                .unwrap_or_else(|| self.explain_start_blocker(index)),
        }
    }

    fn explain_proposal(&self, index: ItemIndex) -> Hold {
        let entry = &self.items[index];
        let reason = entry.get_proposal().map_or_default(|proposal| match proposal {
            Proposal::PullRequest(url) => format!("it is proposed in {url}"),
            Proposal::Pushed(cause) => format!("it is pushed, with no pull request: {cause}"),
            Proposal::Local(cause) => format!("it is not pushed: {cause}"),
        });
        let branch = entry.branch().map_or("its branch", |branch| &branch.branch);
        Hold::new(HoldKind::AwaitingMerge, reason, format!("merge {branch} into {}", self.config.delivery.base))
    }

    /// The hold that the item's `after` causes.
    fn find_prerequisite_hold(&self, index: ItemIndex) -> Option<Hold> {
        let get_status = |other: ItemIndex| self.scheduler.get_status(other);
        let mut blockers: Vec<ItemIndex> = self.scheduler.iter_prerequisites(index).collect();
        blockers.retain(|&other| get_status(other) != SchedulingStatus::Done);
        let has_excluded = blockers.iter().any(|&other| get_status(other) == SchedulingStatus::Excluded);
        blockers.retain(|&other| !has_excluded || get_status(other) == SchedulingStatus::Excluded);
        let ids: Vec<ItemId> = blockers.iter().map(|&other| self.items[other].id().clone()).collect();
        let names = format_truncated_list(&ids);
        let hold = if ids.is_empty() {
            return None;
        } else if has_excluded {
            let (kind, state) = match &self.config.prd {
                Some(prd) => (HoldKind::OutsidePrd, format!("is not an open item of the PRD {prd}")),
                None => (HoldKind::Prerequisite, "is neither open nor done".to_owned()),
            };
            let resolution = format!("finish {names} first, or remove it from `after`");
            Hold::new(kind, format!("it comes after {names}, which {state}"), resolution)
        } else if blockers.iter().all(|&other| self.items[other].is_proposed(&self.config)) {
            let reason = format!("it comes after {names}, which is finished but not in {}", self.config.delivery.base);
            Hold::new(HoldKind::AwaitingMerge, reason, format!("merge {names} first"))
        } else {
            Hold::new(HoldKind::Prerequisite, format!("it comes after {names}"), format!("land {names} first"))
        };
        Some(hold.with_blockers(ids))
    }

    /// The hold that the item's `BacklogPhase`, parent, list position or `touches` cause.
    fn find_order_hold(&self, index: ItemIndex) -> Option<Hold> {
        let get_id = |other: ItemIndex| self.items[other].id().clone();
        let (kind, blocker, reason, resolution);
        if let Some(other) = self.scheduler.find_phase_or_parent_blocker(index) {
            (kind, blocker) = (HoldKind::Prerequisite, get_id(other));
            reason = format!("it depends on {blocker} through its phase or a parent item");
            resolution = format!("land {blocker} first");
        } else if let Some(other) = self.scheduler.find_list_blocker(index) {
            (kind, blocker) = (HoldKind::ListOrder, get_id(other));
            reason = format!(
                "it has neither `touches` nor `after`, so it waits for all the items above it, from {blocker} on"
            );
            resolution = "land those items first, add `touches` or `after`, or pass --unordered".to_owned();
        } else {
            let (other, own_pattern, other_pattern) = self.scheduler.find_path_blocker(index)?;
            (kind, blocker) = (HoldKind::PathOverlap, get_id(other));
            reason = format!("it touches {own_pattern}, which overlaps {other_pattern} of {blocker}");
            resolution = format!("wait for {blocker} to land or be parked");
        }
        Some(Hold::new(kind, reason, resolution).with_blockers(vec![blocker]))
    }

    /// The hold for the wave-wide limit on `index`. With candidates, it uses an unfinished one, preferring one not yet
    /// built.
    fn explain_start_blocker(&self, index: ItemIndex) -> Hold {
        let candidate =
            self.iter_unfinished_candidates(index).min_by_key(|&candidate| self.items[candidate].is_built());
        let next = candidate.filter(|_| self.items[index].record().candidate_count > 0).unwrap_or(index);
        self.explain_wave_hold(index, self.find_start_blocker(next).unwrap_or(StartBlocker::ShuttingDown))
    }

    /// The hold that `blocker` causes for the item at `index`.
    pub(in crate::wave) fn explain_wave_hold(&self, index: ItemIndex, blocker: StartBlocker) -> Hold {
        let list_running = || self.attempts.iter_indices().map(|index| self.items[index].id().clone()).collect();
        let kind = blocker.to_hold_kind();
        match blocker {
            StartBlocker::NoFreeWorker => {
                let reason = format!("--max-workers allows {}", pluralize(self.capacity.max_worker_count(), "item"));
                Hold::new(kind, reason, "wait for a free worker, or raise --max-workers").with_blockers(list_running())
            }
            StartBlocker::Budget => {
                let reason = format!(
                    "{} of the budget of {} is spent, and the estimated cost of an item is {}",
                    TokenCount(self.budget.sum_spent_tokens()),
                    TokenCount(self.budget.get_soft_limit().unwrap_or(0)),
                    TokenCount(self.budget.estimate_item_cost())
                );
                let resolution =
                    "wait for a running item to end within the budget, start a new wave, or raise --budget";
                Hold::new(kind, reason, resolution).with_blockers(list_running())
            }
            StartBlocker::MaxChildren => {
                Hold::new(kind, self.capacity.describe_max_children(), "start a new wave, or raise --max-children")
            }
            StartBlocker::Paused => Hold::new(kind, "the wave is paused", "gbfleet resume"),
            StartBlocker::ShuttingDown => self.explain_shutdown(index),
        }
    }

    fn explain_shutdown(&self, index: ItemIndex) -> Hold {
        if let Some((ExitReason::VendorLimit, detail)) = self.lifecycle.get_shutdown_cause() {
            return Hold::new(
                HoldKind::ProviderUsageLimit,
                detail,
                "wait for the usage limit to reset, or add a provider",
            );
        }
        let entry = &self.items[index];
        let has_progress = entry.record().attempts > 0 || entry.branch().is_some() || entry.is_built();
        let milestone = if has_progress || self.capacity.has_started_item(index) { "finished" } else { "started" };
        Hold::new(HoldKind::WaveEnded, format!("the wave ended before the item {milestone}"), "start a new wave")
    }

    /// The items in scope that are never scheduled: those with a `skip_reason` or a skipped status, and open steps of a
    /// done item.
    pub(super) fn list_skipped_items(&self) -> Vec<SkippedItem> {
        let (mut skipped, mut last_top_level_item) = (Vec::new(), None);
        for item in self.items.iter_entries().filter(|entry| entry.is_in_scope(&self.config)).map(|entry| entry.item())
        {
            let top_level_item = if item.parent.is_none() {
                last_top_level_item.insert(item)
            } else {
                last_top_level_item.get_or_insert(item)
            };
            let reason = match (item.status, top_level_item.status) {
                _ if let Some(reason) = &item.skip_reason => reason.clone(),
                (BacklogStatus::Skipped(mark), _) => {
                    format!("it is marked [{mark}], or struck out, so it is neither open nor done")
                }
                (BacklogStatus::Open, BacklogStatus::Done) => {
                    format!("it is a step of {}, which is marked done", top_level_item.id)
                }
                _ => continue,
            };
            skipped.push(SkippedItem { id: item.id.clone(), reason });
        }
        skipped
    }
}
