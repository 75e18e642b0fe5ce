//! A Graphban server, as the driver presents it to the core.

use std::sync::Arc;

use gbfleet::model::{Hold, HoldKind, Item, ItemId, ReviewDecision, ServerOutcome, Sha, Step};

use crate::simulator::Simulator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerStatus {
    /// A user will create the item later.
    Unfiled,
    Open,
    ClaimedByWave,
    ClaimedByOther,
    Blocked,
    Review,
    Done,
}

impl ServerStatus {
    pub fn is_available_to_wave(self) -> bool {
        matches!(self, Self::Open | Self::ClaimedByWave)
    }
}

impl Simulator {
    fn get_server_item(&self, item: usize) -> Item {
        let status = self.server[item];
        let unfinished =
            self.scenario.prerequisites[item].iter().filter(|&&other| self.server[other] != ServerStatus::Done);
        let after: Vec<ItemId> = unfinished.map(|&other| self.scenario.items[other].id.clone()).collect();
        let hold = match status {
            ServerStatus::ClaimedByOther => Some(Hold::new(HoldKind::Running, "claimed by another agent", "")),
            ServerStatus::Blocked => Some(Hold::new(HoldKind::BlockedAtSource, "blocked on the server", "")),
            _ if after.is_empty() => None,
            _ => Some(Hold::new(HoldKind::Prerequisite, "unfinished prerequisites", "").with_blockers(after.clone())),
        };
        let branch = self.repo.pushed[item].as_ref().map(|_| format!("gb/wave-I{item}"));
        Item {
            after,
            source_hold: hold,
            branch,
            in_review: status == ServerStatus::Review,
            ..Item::clone(&self.scenario.items[item])
        }
    }

    /// An item's priority is its index in the listing, so one change on the server changes many items.
    pub fn list_server_items(&self) -> Vec<Arc<Item>> {
        let is_listed = |&item: &usize| !matches!(self.server[item], ServerStatus::Unfiled | ServerStatus::Done);
        let listed = self.scenario.list_indices().filter(is_listed);
        listed.zip(0..).map(|(item, priority)| Arc::new(Item { priority, ..self.get_server_item(item) })).collect()
    }

    pub fn has_foreign_claims(&self) -> bool {
        self.server.contains(&ServerStatus::ClaimedByOther)
    }

    pub fn claim_on_server(&mut self, item: usize, step: Step, tip: &Sha) -> Result<(), Hold> {
        let Some(&status) = self.server.get(item) else { return Ok(()) };
        let taken = Hold::new(HoldKind::ClaimedElsewhere, "the status has changed", "");
        if step == Step::Review {
            return (status == ServerStatus::Review).ok_or(taken);
        }
        if let Some(hold) = self.get_server_item(item).source_hold.filter(|hold| hold.kind != HoldKind::Running) {
            return Err(hold);
        }
        let is_merged = |&other: &usize| self.repo.contains_item(tip, other) || self.needs_no_commit(other);
        if !self.scenario.prerequisites[item].iter().all(is_merged) {
            return Err(Hold::new(HoldKind::AwaitingMerge, "a prerequisite is not merged", ""));
        }
        if status == ServerStatus::Open && self.rng.draw_bool(self.fault_rates.machine) {
            return Err(Hold::new(HoldKind::ClaimRejected, "the item is reserved", ""));
        }
        status.is_available_to_wave().ok_or(taken)?;
        self.server[item] = ServerStatus::ClaimedByWave;
        Ok(())
    }

    pub fn release_on_server(&mut self, item: usize) {
        let has_agent = self.agents.values().any(|agent| agent.item == item && !agent.has_exited);
        if self.server.get(item) == Some(&ServerStatus::ClaimedByWave) && !has_agent {
            self.server[item] = ServerStatus::Open;
        }
    }

    /// Applies the end of a job, with its `decision` if it is a review.
    pub fn decide_server_outcome(
        &mut self,
        item: usize,
        step: Step,
        decision: Option<ReviewDecision>,
    ) -> Option<ServerOutcome> {
        let status = self.server.get_mut(item)?;
        match decision {
            Some(_) if *status != ServerStatus::Review || self.rng.draw_bool(self.fault_rates.judge / 5) => {
                Some(ServerOutcome::VerdictRejected("no".into()))
            }
            Some(decision) => {
                let is_approved = matches!(decision, ReviewDecision::Approve(_));
                *status = if is_approved { ServerStatus::Done } else { ServerStatus::Open };
                Some(ServerOutcome::VerdictAccepted(decision))
            }
            None if step == Step::Review || !self.rng.draw_bool(self.fault_rates.agent / 4) => None,
            None if *status == ServerStatus::ClaimedByWave && self.rng.draw_bool(500) => {
                *status = ServerStatus::Blocked;
                Some(ServerOutcome::Blocked("a key is missing".into()))
            }
            None => Some(ServerOutcome::GaveUp),
        }
    }
}
