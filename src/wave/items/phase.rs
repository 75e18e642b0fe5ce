//! The phase of an item. The scheduler's status, the item's hold and its report state are all derived from it.

use super::entry::{ItemEntry, Origin};
use crate::{
    model::{Adviser, BacklogStatus, Hold, HoldKind, Landing, ParkReason, Reach, Step},
    wave::{config::WaveConfig, scheduler::SchedulingStatus},
};

/// The value of `ItemRecord::budget_stops` at which an item is parked, so that later waves spend no more tokens on it.
pub const MAX_BUDGET_STOPS: u32 = 3;

/// The facts in an entry are independent: an item can be parked in the ledger, held in this wave and claimed by
/// another machine at once. The phase is the first variant that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemPhase<'a> {
    Landed(&'a Landing),
    /// Its source marks it done.
    Done,
    /// Another supervisor has claimed it. The value is that supervisor's machine name (`remote_owner`).
    Remote(&'a str),
    Parked(&'a ParkReason),
    /// It is parked, but an adviser's job is due or running, and may reopen it.
    AwaitingAdvice(&'a ParkReason),
    /// Its `reach` is `Reach::Deploy`, so no agent is started for it.
    Deploy,
    /// The entry's `wave_hold` or the item's `source_hold` is set.
    Held(&'a Hold),
    /// It only waits for its pull request to be merged.
    Proposed,
    /// It has an attempt in progress.
    Active,
    /// It waits for other items, a worker or a provider.
    Pending,
}

impl ItemEntry {
    pub fn get_phase(&self, has_attempt: bool, config: &WaveConfig) -> ItemPhase<'_> {
        if let Some(landing) = self.landing() {
            return ItemPhase::Landed(landing);
        } else if self.item().status == BacklogStatus::Done {
            return ItemPhase::Done;
        } else if let Some(machine) = self.remote_owner() {
            return ItemPhase::Remote(machine);
        }
        match (&self.record().parked, self.find_blocked_phase(config)) {
            (Some(reason), None) if self.find_due_adviser(config).is_some() => ItemPhase::AwaitingAdvice(reason),
            (Some(reason), _) => ItemPhase::Parked(reason),
            (None, Some(phase)) => phase,
            (None, None) if has_attempt => ItemPhase::Active,
            (None, None) => ItemPhase::Pending,
        }
    }

    fn find_blocked_phase(&self, config: &WaveConfig) -> Option<ItemPhase<'_>> {
        if self.item().reach == Reach::Deploy {
            Some(ItemPhase::Deploy)
        } else if let Some(hold) = self.wave_hold() {
            Some(ItemPhase::Held(hold))
        } else if self.is_proposed(config) {
            Some(ItemPhase::Proposed)
        } else {
            self.item().source_hold.as_ref().filter(|_| !self.is_locally_owned()).map(ItemPhase::Held)
        }
    }

    /// The status that the scheduler gives it while it has no attempt.
    pub fn get_scheduling_status(&self, config: &WaveConfig) -> SchedulingStatus {
        use ItemPhase::{Active, AwaitingAdvice, Deploy, Done, Held, Landed, Parked, Pending, Proposed, Remote};
        match self.get_phase(false, config) {
            Landed(_) | Done => SchedulingStatus::Done,
            _ if !(self.item().is_schedulable() && self.is_open() && self.is_in_scope(config)) => {
                SchedulingStatus::Excluded
            }
            Remote(_) | Parked(_) | Deploy | Held(_) | Proposed => SchedulingStatus::Held,
            AwaitingAdvice(_) | Active | Pending => self.get_progress_status(config),
        }
    }

    fn get_progress_status(&self, config: &WaveConfig) -> SchedulingStatus {
        let has_earlier_work = self.branch().is_some() || self.record().candidate_count > 0;
        if self.is_built() {
            SchedulingStatus::Built
        } else if config.is_review_only() {
            SchedulingStatus::Excluded
        } else if has_earlier_work && !config.is_client_driven() {
            // In a client-driven wave, earlier work may belong to a stopped item, which must not outrank open items.
            SchedulingStatus::Resumable
        } else {
            SchedulingStatus::Open
        }
    }

    pub fn is_in_scope(&self, config: &WaveConfig) -> bool {
        match self.origin() {
            Origin::Backlog { .. } => config.prd.as_ref().is_none_or(|prd| self.item().is_in_prd(prd)),
            Origin::Candidate { .. } => false,
            Origin::BaseMerge(_) => true,
        }
    }

    /// Whether it is pushed and judged, and waits to be merged.
    pub fn is_proposed(&self, config: &WaveConfig) -> bool {
        let is_judged = !config.requires_review() || self.is_judge_approved();
        config.uses_pull_requests() && self.landing().is_none() && self.get_proposal().is_some() && is_judged
    }

    /// The adviser whose job must run before any other job of the item.
    pub fn find_due_adviser(&self, config: &WaveConfig) -> Option<Adviser> {
        let (record, is_parked) = (self.record(), self.record().parked.is_some());
        let is_escalated = config.is_captain_enabled
            && is_parked
            && record.advice.can_escalate
            && record.budget_stops < MAX_BUDGET_STOPS;
        if !self.is_backlog_item() {
            None
        } else if record.advice.needs_mediation && !self.is_built() && (is_escalated || !is_parked) {
            Some(Adviser::Mediator)
        } else {
            is_escalated.then_some(Adviser::Captain)
        }
    }

    /// The job that it needs next, or `None` if it continues with a completed build or with its candidates.
    pub fn find_next_step(&self, config: &WaveConfig) -> Option<Step> {
        match () {
            () if self.is_built() || self.record().candidate_count > 0 => None,
            () if config.is_planning() => Some(Step::Plan),
            () if self.find_due_adviser(config).is_some() => Some(Step::Advise),
            () if self.record().needs_repair => Some(Step::Repair),
            () => Some(Step::Build),
        }
    }

    /// Whether items with overlapping paths must wait for it while it has no attempt.
    pub fn reserves_paths(&self, config: &WaveConfig) -> bool {
        let is_parked = self.record().parked.is_some() && self.find_due_adviser(config).is_none();
        if self.remote_owner().is_some() {
            return true;
        } else if self.is_proposed(config) {
            // A server counts a signed-off item as done, and a done item holds no paths.
            return !config.uses_server() || !config.requires_review();
        } else if self.is_locally_owned() && is_parked {
            // The item's `in_review` comes from a listing that predates this wave's claim, and may be stale.
            return false;
        }
        let is_leased = self.item().source_hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Running);
        let has_work = self.branch().is_some() || self.is_unsaved() || self.record().candidate_count > 0;
        let may_still_land = self.is_locally_owned() && (self.wave_hold().is_none() || has_work);
        // A held item with a completed build keeps its paths: its supervisor lands it without reserving them again.
        let is_held_build = !config.uses_pull_requests() && self.is_built() && !is_parked && self.wave_hold().is_some();
        self.item().in_review || is_leased || may_still_land || is_held_build
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::{
        model::{CompletedBuild, ItemRecord, Verdict},
        wave::{
            items::SavedItem,
            test_support::{build_branch, build_commit, build_config, build_item},
        },
    };

    fn build_entry(saved: SavedItem) -> ItemEntry {
        ItemEntry::new(build_item("A"), Origin::BACKLOG, saved, &build_config())
    }

    fn build_escalated_entry() -> ItemEntry {
        let mut record = ItemRecord { parked: Some(ParkReason::from_question("which?")), ..ItemRecord::default() };
        record.advice.can_escalate = true;
        build_entry(SavedItem { record: Some(record), ..SavedItem::default() })
    }

    #[test]
    fn parked_item_is_startable_only_for_captain() {
        let (entry, with_captain) =
            (build_escalated_entry(), WaveConfig { is_captain_enabled: true, ..build_config() });
        assert_eq!(entry.get_scheduling_status(&build_config()), SchedulingStatus::Held);
        assert_eq!(entry.get_scheduling_status(&with_captain), SchedulingStatus::Open);
        assert_eq!(entry.find_next_step(&with_captain), Some(Step::Advise));
    }

    #[test]
    fn hold_postpones_advice() {
        let mut entry = build_escalated_entry();
        entry.set_hold(Hold::for_user_stop());
        assert_matches!(
            entry.get_phase(false, &WaveConfig { is_captain_enabled: true, ..build_config() }),
            ItemPhase::Parked(_)
        );
    }

    #[test]
    fn landing_overrides_every_other_fact() {
        let mut entry = build_escalated_entry();
        entry.set_remote_owner(Some("other".into()));
        entry.set_remote_landing(build_commit("a").landing);
        assert_matches!(entry.get_phase(true, &build_config()), ItemPhase::Landed(_));
    }

    #[test]
    fn approval_is_dropped_when_branch_has_moved() {
        for (head, expected_verdict) in [("a", Some(Verdict::Approved)), ("b", None)] {
            let build = CompletedBuild { commit: Some("a".into()), approved: true, ..CompletedBuild::default() };
            let record = Some(ItemRecord { completed_build: Some(build), ..ItemRecord::default() });
            let entry = build_entry(SavedItem { record, branch: Some(build_branch(head)), ..SavedItem::default() });
            assert_eq!((entry.verdict(), entry.is_judge_approved()), (expected_verdict, expected_verdict.is_some()));
            assert_eq!(entry.get_scheduling_status(&build_config()), SchedulingStatus::Built);
        }
    }
}
