//! The dry run: runs the real core with simulated results, in which the base passes and every item lands.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    model::{CheckOutcome, DryRunPlan, Event, HeldItem, HoldKind, REPORT_SCHEMA_VERSION},
    wave::{Wave, item_index::ItemIndex},
};

impl Wave {
    /// What a new wave would start at `now`, and in which order.
    pub fn into_dry_run_plan(mut self, now: Timestamp) -> DryRunPlan {
        let adopted: BTreeSet<ItemIndex> = self.attempts.iter_indices().collect();
        self.poller.skip_refresh();
        // A plan lists an item once, however many candidates it has.
        self.config.candidate_count = 1;
        let _ = self.handle_event(now, Event::Timer);
        let _ = self.handle_event(now, Event::BaseChecked(Ok(CheckOutcome::Passed)));
        let mut starting = Vec::from_iter(self.attempts.iter_indices().filter(|index| !adopted.contains(index)));
        starting.sort_by_key(|&index| self.scheduler.get_rank(index));
        let unstarted = BTreeSet::from_iter(self.scheduler.iter_list().filter(|index| !starting.contains(index)));
        let explain_item = |index| HeldItem { item: self.items[index].id().clone(), hold: self.explain_hold(index) };
        let waiting: Vec<HeldItem> = unstarted.into_iter().map(explain_item).collect();
        let order = [starting.clone(), self.simulate_later_starts()].concat();
        let get_id = |index: ItemIndex| self.items[index].id().clone();
        DryRunPlan {
            schema: REPORT_SCHEMA_VERSION,
            dry_run: true,
            prd: self.config.prd.clone(),
            immediate_starts: starting.into_iter().map(get_id).collect(),
            order: order.into_iter().map(get_id).collect(),
            capped_by_max_workers: waiting.iter().any(|held| held.hold.kind == HoldKind::NoFreeWorker),
            waiting,
            skipped: self.list_skipped_items(),
            server: Default::default(),
        }
    }

    /// The order of the later starts, if every item lands at its first attempt and all take equally long.
    fn simulate_later_starts(&mut self) -> Vec<ItemIndex> {
        let (mut order, mut round) = (Vec::new(), Vec::from_iter(self.attempts.iter_indices()));
        while !round.is_empty() {
            round.drain(..).for_each(|index| self.scheduler.finish_item(index));
            while let Some(rank) = self.scheduler.select_next_item()
                && round.len() < self.capacity.max_worker_count()
            {
                self.scheduler.dequeue_and_reserve_paths(rank.to_index());
                round.push(rank.to_index());
            }
            order.extend(&round);
        }
        order
    }
}
