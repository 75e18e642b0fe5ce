//! Concurrent actions of users and other agents: commit, merge, close, retry, approve, and change the server's items.

use gbfleet::model::{Event, Landing, ServerOutcome};

use crate::{
    invariants::Bounds,
    repo::PullRequestState,
    runner::record_trace,
    server::ServerStatus::{self, Blocked, ClaimedByOther, ClaimedByWave, Done, Open, Review, Unfiled},
    simulator::{ScheduledTask, Simulator},
};

impl Simulator {
    /// Acts on one random item, and schedules the next action.
    pub fn run_external_action(&mut self) {
        let item = self.rng.draw_index(self.facts.len());
        let delay = self.rng.draw_range(1, self.scenario.max_turn_ms.max(500) * 2);
        self.schedule_task(delay, ScheduledTask::ExternalAction);
        let intervenes = self.rng.draw_bool(self.fault_rates.user);
        if intervenes && self.rng.draw_bool(100) {
            self.repo.add_unrelated_commit();
            record_trace(self.now, || "user commits".into());
        }
        let is_open = matches!(self.repo.pull_requests[item], PullRequestState::Open(_));
        match self.server.get(item) {
            Some(&status) => self.change_server_status(item, status, intervenes),
            // No wave can handle the merge of a pull request whose item is being rebuilt.
            None if self.get_record(item).completed_build.is_none_or(|build| build.proposal.is_none()) => {}
            None if is_open && intervenes && self.rng.draw_bool(200) => {
                (self.repo.pull_requests[item], self.facts[item].is_built) = (PullRequestState::Closed, false);
                record_trace(self.now, || format!("user closes the pull request of I{item}"));
            }
            None if intervenes => self.merge_pull_request(item),
            None => {}
        }
    }

    fn change_server_status(&mut self, item: usize, status: ServerStatus, intervenes: bool) {
        let can_start = self.scenario.is_for_agents(item)
            && self.scenario.prerequisites[item].iter().all(|&other| self.server[other] == Done);
        let status = match status {
            ClaimedByOther if self.is_untouched(item) && self.rng.draw_bool(500) => self.build_elsewhere(item),
            ClaimedByOther | Unfiled => Open,
            _ if !intervenes => return,
            Blocked => Open,
            Open if can_start && self.rng.draw_bool(600) => ClaimedByOther,
            Open if self.rng.draw_bool(300) => Blocked,
            ClaimedByWave if self.rng.draw_bool(300) => self.steal_lease(item),
            Review if self.rng.draw_bool(500) => Done,
            Review if self.facts[item].is_built && self.rng.draw_bool(500) => {
                self.facts[item].is_built = false;
                Open
            }
            Done => return self.merge_pull_request(item),
            _ => return,
        };
        self.server[item] = status;
        record_trace(self.now, || format!("server status of I{item} is now {status:?}"));
    }

    /// Others build only such items, since concurrent edits would need a real merge.
    fn is_untouched(&self, item: usize) -> bool {
        let has_open_job = self.ledger.open_jobs.values().any(|job| job.key == self.scenario.items[item].key);
        self.facts[item].edit_count == 0 && self.facts[item].attempts.max == 0 && !has_open_job
    }

    fn build_elsewhere(&mut self, item: usize) -> ServerStatus {
        let tip = self.repo.tip.clone();
        self.facts[item].edit_count = 1;
        self.repo.pushed[item] = Some(self.repo.rewrite_branch(item, 1, &tip).commit);
        self.repo.pull_requests[item] = PullRequestState::Open(self.repo.create_landing_commit(item, 1, &tip).landing);
        Review
    }

    fn steal_lease(&mut self, item: usize) -> ServerStatus {
        for agent in self.agents.values_mut().filter(|agent| agent.item == item && agent.holds_lease()) {
            agent.server_outcome = Some(ServerOutcome::LeaseLost("claimed by another agent".into()));
            self.inbox.push_back(Event::LeaseLost { item: self.scenario.items[item].id.clone() });
        }
        ClaimedByOther
    }

    /// `gbfleet retry` or `gbfleet approve`, between two waves.
    pub fn unblock_item(&mut self, item: usize) {
        let facts = &mut self.facts[item];
        let Some(record) = self.ledger.records.get_mut(&self.scenario.items[item].key) else { return };
        if record.parked.is_some() {
            *record = record.to_reopened();
            (facts.attempts, facts.is_built) = (Bounds::default(), false);
            facts.rejected.clear();
            record_trace(self.now, || format!("user retries I{item}"));
        } else if let Some(approved) = record.with_approved_commit() {
            *record = approved;
            facts.user_approved.insert(facts.edit_count);
        }
    }

    pub fn unblock_all_items(&mut self) {
        for item in self.scenario.list_indices() {
            self.unblock_item(item);
            let needs_user_review = !self.scenario.config.requires_review() || self.facts[item].edit_count == 0;
            match self.server.get_mut(item) {
                Some(status @ (Unfiled | Blocked)) => *status = Open,
                Some(status @ Review) if needs_user_review => *status = Done,
                _ => {}
            }
            if self.server.get(item).is_none_or(|status| *status == Done) {
                self.merge_pull_request(item);
            }
        }
    }

    fn merge_pull_request(&mut self, item: usize) {
        let (edit_count, tip) = (self.facts[item].edit_count, self.repo.tip.clone());
        if let PullRequestState::Open(landing) = self.repo.pull_requests[item].clone()
            && self.repo.count_landing_edits(&landing) == edit_count
        {
            let commit = self.repo.create_landing_commit(item, edit_count, &tip).landing.commit;
            self.repo.land_item(item, Landing { commit, ..landing });
            self.repo.pull_requests[item] = PullRequestState::None;
            record_trace(self.now, || format!("user merges I{item}"));
        }
    }
}
