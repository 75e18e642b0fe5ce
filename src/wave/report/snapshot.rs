//! The snapshot of a running wave: its report so far, with the items grouped by what each waits for.

use std::collections::BTreeMap;

use crate::{
    model::{
        Findings, Hold, HoldKind, ItemReport, ItemSnapshot, Proposal, PullRequestSnapshot, Report, StatusCategory,
        WaveSnapshot, WaveSummary,
    },
    wave::{Wave, attempts::AttemptStage, item_index::ItemIndex, scheduler::SchedulingStatus},
};

/// A summary lists this many items of each category, and as many pull requests.
const MAX_LISTED_COUNT: usize = 50;

impl Wave {
    /// The current status of the wave and of each reported item, for `gbfleet status` and the other views.
    pub fn build_snapshot(&self) -> WaveSnapshot {
        use StatusCategory::{Done, Held, Queued};
        let Report { items, findings, reason, detail, landed_on, .. } = self.build_report();
        let mut stages = self.describe_active_stages();
        let build_entry = |(index, item)| (index, self.build_item_snapshot(index, item, stages.remove(&index)));
        let snapshots = BTreeMap::from_iter(self.iter_reported_items().zip(items).map(build_entry));
        let mut categories: BTreeMap<StatusCategory, Vec<ItemIndex>> = BTreeMap::new();
        snapshots.iter().for_each(|(&index, item)| categories.entry(item.category).or_default().push(index));
        categories.entry(Queued).and_modify(|queued| queued.sort_by_key(|&index| self.scheduler.get_rank(index)));
        categories.entry(Done).and_modify(|done| done.reverse());
        let waiting = [Queued, Held].into_iter().filter_map(|category| categories.get(&category)).flatten();
        let hold_kinds = waiting.filter_map(|index| Some(snapshots[index].hold.as_ref()?.kind));
        let shutdown_cause = self.lifecycle.get_shutdown_cause().map(|(reason, detail)| (reason, detail.to_owned()));
        let (reason, detail) = if self.is_finished() { Some((reason, detail)) } else { shutdown_cause }.unzip();
        let listed = categories.values().flat_map(|members| members.iter().take(MAX_LISTED_COUNT));
        let summary = WaveSummary {
            base: self.config.delivery.base.clone(),
            landed_on,
            workers: self.capacity.max_worker_count(),
            budget: self.budget.get_soft_limit(),
            reason,
            detail,
            is_paused: self.lifecycle.is_paused(),
            is_over: self.is_finished(),
            // Most items wait for other items, so any other kind is more informative.
            waiting_on: hold_kinds.min_by_key(|kind| kind.is_order_hold()),
            rounds_left: self.estimate_rounds_left(&snapshots),
            counts: categories.iter().map(|(&category, members)| (category, members.len())).collect(),
            items: listed.map(|index| snapshots[index].clone()).collect(),
            pull_requests: self.list_pull_requests(&findings),
            merged_into: findings.merged_into,
            providers: findings.providers,
        };
        WaveSnapshot { summary, items: snapshots.into_values().collect() }
    }

    /// What is being done for each item that is in progress, here or on another machine.
    fn describe_active_stages(&self) -> BTreeMap<ItemIndex, String> {
        let local = self.attempts.iter().map(|(index, attempt)| match self.items.get_owner_index(index) {
            owner if owner == index => (index, describe_stage(attempt.stage()).to_owned()),
            owner => (owner, "its candidates are being built".to_owned()),
        });
        let unlanded = self.items.iter().filter(|(_, entry)| entry.landing().is_none());
        let remote =
            unlanded.filter_map(|(index, entry)| Some((index, format!("claimed by {}", entry.remote_owner()?))));
        local.chain(remote).collect()
    }

    fn build_item_snapshot(&self, index: ItemIndex, item: ItemReport, stage: Option<String>) -> ItemSnapshot {
        let ItemReport { id, title, state, attempts, branch, commit, verify, verdict, hold, .. } = item;
        let is_running = self.lifecycle.is_working() && !self.lifecycle.is_shutting_down();
        let hold = hold.map(|hold| match hold.kind {
            _ if stage.is_some() => {
                Hold::new(HoldKind::Running, "a wave has started it", "wait for its attempt to end")
            }
            HoldKind::WaveEnded if is_running => self.explain_ready_item(),
            // `held_by` lists the running items, so it would change every queued item's snapshot at each event.
            kind if kind.is_held_by_running_items() => hold.with_blockers(Vec::new()),
            _ => hold,
        });
        let category = match &hold {
            None => StatusCategory::Done,
            Some(_) if stage.is_some() => StatusCategory::Working,
            Some(hold) => hold.kind.get_status_category(state),
        };
        let entry = &self.items[index];
        ItemSnapshot {
            key: entry.item().key.clone(),
            tokens: Some(entry.record().tokens).filter(|&tokens| tokens > 0),
            after: self.scheduler.iter_prerequisites(index).map(|other| self.items[other].id().clone()).collect(),
            stage,
            id,
            title,
            category,
            state,
            hold,
            attempts,
            branch,
            commit,
            verify,
            verdict,
        }
    }

    /// The hold of a ready item that has no `StartBlocker`. It occurs only in the snapshot of a running wave.
    fn explain_ready_item(&self) -> Hold {
        if self.providers.has_waiting_item() {
            Hold::new(
                HoldKind::ProviderOverloaded,
                "the provider is busy or overloaded",
                "wait for the provider to recover",
            )
        } else if self.branch.is_checking() {
            Hold::new(HoldKind::NoFreeWorker, "the base is checked first", "wait for the base check to finish")
        } else {
            Hold::new(
                HoldKind::NoFreeWorker,
                "it is ready, and waits for higher-ranked items",
                "wait for those items to start",
            )
        }
    }

    /// The greater of the longest prerequisite chain and the item count per worker. Excludes items that wait for the
    /// user.
    fn estimate_rounds_left(&self, snapshots: &BTreeMap<ItemIndex, ItemSnapshot>) -> usize {
        let (mut depths, mut max_depth, mut is_list_blocked) = (BTreeMap::new(), 0, false);
        for index in self.scheduler.iter_list() {
            let Some(item) = snapshots.get(&index).filter(|item| item.category != StatusCategory::Done) else {
                continue;
            };
            let waits_for_list = self.scheduler.find_list_blocker(index).is_some_and(|first| first != index);
            let list_depth = if waits_for_list { (!is_list_blocked).then_some(max_depth) } else { Some(0) };
            let prerequisites = self.scheduler.iter_prerequisites(index);
            let mut unmet = prerequisites.filter(|&other| self.scheduler.get_status(other) != SchedulingStatus::Done);
            let depth = list_depth
                .and_then(|depth| unmet.try_fold(depth, |depth, other| Some(depth.max(*depths.get(&other)?))))
                .filter(|_| !matches!(item.category, StatusCategory::NeedsUserAction | StatusCategory::ToMerge));
            match depth {
                Some(depth) => {
                    depths.insert(index, depth + 1);
                    max_depth = max_depth.max(depth + 1);
                }
                None => is_list_blocked = true,
            }
        }
        max_depth.max(depths.len().div_ceil(self.capacity.max_worker_count().max(1)))
    }

    /// The wave's own pull requests, and those of items that have not landed.
    fn list_pull_requests(&self, findings: &Findings) -> Vec<PullRequestSnapshot> {
        let own = findings.proposed.iter().filter(|(branch, _)| branch.starts_with("gbfleet/"));
        let items = self.items.iter_entries().filter(|entry| entry.landing().is_none()).filter_map(|entry| {
            let branch = &entry.branch()?.branch;
            match entry.get_proposal() {
                Some(Proposal::PullRequest(url)) => Some((branch, url)),
                _ => Some((branch, &findings.proposed.get(branch)?.url)),
            }
        });
        let build_snapshot = |(branch, url): (&String, &String)| {
            let checks = self.auto_merger.get_checks(url);
            let checks = checks.map(|checks| checks.iter().map(|check| (check.name.clone(), check.state)).collect());
            PullRequestSnapshot { url: url.clone(), branch: branch.clone(), checks }
        };
        own.map(|(branch, link)| (branch, &link.url)).chain(items).take(MAX_LISTED_COUNT).map(build_snapshot).collect()
    }
}

fn describe_stage(stage: &AttemptStage) -> &'static str {
    match stage {
        AttemptStage::Claiming => "being claimed",
        AttemptStage::RunningJob => "an agent is running",
        AttemptStage::Composing => "being merged with the tip",
        AttemptStage::Verifying => "its checks are running",
        AttemptStage::AwaitingJudge(_) => "waiting for a judge",
        AttemptStage::Queued | AttemptStage::Batched(_) => "in the landing queue",
        AttemptStage::Advancing => "landing",
        AttemptStage::Publishing => "being pushed",
    }
}
