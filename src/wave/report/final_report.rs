//! The report: why the wave ended, and the state of each item.

use crate::{
    model::{
        CandidateReport, ConsumedLimits, ExitReason, Findings, Hold, HoldKind, ItemId, ItemReport, ItemState, Report,
        Verdict,
    },
    util::text::{format_truncated_list, truncate_to_line},
    wave::{Wave, item_index::ItemIndex, items::ItemPhase, jobs::sum_spend, scheduler::SchedulingStatus},
};

impl Wave {
    /// The report as it would be if the wave ended now.
    pub fn build_report(&self) -> Report {
        let items: Vec<ItemReport> = self.iter_reported_items().map(|index| self.build_item_report(index)).collect();
        let unfinished: Vec<(&ItemReport, &Hold)> =
            items.iter().filter_map(|item| self.find_unfinished_hold(item)).collect();
        let waits = unfinished.iter().filter(|(_, hold)| hold.kind.is_reported_as_wait());
        let (reason, detail) = self.find_exit_reason(&unfinished);
        let has_landings = self.items.iter_entries().any(|entry| entry.landing().is_some());
        let next_reset = self.providers.find_next_reset(self.context.now()).and_then(|(_, resets_at)| resets_at);
        Report {
            exit: reason.to_exit_code() + self.lifecycle.signal().unwrap_or(0),
            spawned_job_count: self.capacity.spawned_job_count(),
            waiting_item_ids: waits.map(|(item, _)| item.id.clone()).collect(),
            in_review_item_ids: items
                .iter()
                .filter(|item| item.state == ItemState::InReview)
                .map(|item| item.id.clone())
                .collect(),
            base: Some(self.config.delivery.base.clone()),
            landed_on: (has_landings && !self.config.uses_pull_requests()).then(|| self.config.delivery.branch.clone()),
            resets_at: next_reset.filter(|_| reason == ExitReason::VendorLimit),
            spend: sum_spend(self.jobs.spend()),
            skipped: self.list_skipped_items(),
            minted_seat_count: self.findings.minted_seat_count(),
            findings: self.build_findings(),
            consumed_limits: ConsumedLimits {
                token_count: self.budget.sum_spent_tokens(),
                item_count: self.capacity.count_started_items(),
            },
            items,
            ..Report::empty(reason, detail)
        }
    }

    pub(in crate::wave) fn is_reported(&self, index: ItemIndex) -> bool {
        let entry = &self.items[index];
        let is_scheduled = entry.is_open() && self.scheduler.get_status(index) != SchedulingStatus::Excluded;
        (entry.landing().is_some() || is_scheduled) && entry.is_in_scope(&self.config)
    }

    pub(super) fn iter_reported_items(&self) -> impl Iterator<Item = ItemIndex> {
        self.items.iter_indices().filter(|&index| self.is_reported(index))
    }

    /// Without `--merge`, an item that a server has signed off counts as finished.
    fn find_unfinished_hold<'a>(&self, item: &'a ItemReport) -> Option<(&'a ItemReport, &'a Hold)> {
        let is_signed_off = self.config.uses_server() && item.state == ItemState::Proposed;
        Some((item, item.hold.as_ref().filter(|_| !is_signed_off || self.auto_merger.is_enabled())?))
    }

    fn build_findings(&self) -> Findings {
        let mut findings = self.findings.findings().clone();
        findings.tokens_elsewhere = self.cluster.as_ref().map(|_| self.budget.peer_usage().sum_used_tokens());
        findings.providers = self.providers.list_unhealthy_accounts(self.context.now());
        for entry in self.items.iter_entries() {
            if entry.item().in_review && entry.branch().is_none() && entry.wave_hold().is_some() {
                let branch = entry.item().branch.clone().unwrap_or_default();
                findings.review_unreadable.entry(branch).or_default().push(entry.id().clone());
            }
        }
        findings
    }

    fn get_unfinished_state(&self, index: ItemIndex, kind: HoldKind) -> ItemState {
        let (entry, config) = (&self.items[index], &self.config);
        let is_proposed = entry.is_proposed(config) && (config.requires_review() || !config.uses_server());
        let build_state =
            if is_proposed { Some(ItemState::Proposed) } else { entry.is_built().then_some(ItemState::InReview) };
        kind.get_item_state(build_state)
    }

    fn build_item_report(&self, index: ItemIndex) -> ItemReport {
        let (entry, record) = (&self.items[index], self.items[index].record());
        let (state, hold) = match self.get_phase(index) {
            ItemPhase::Landed(landing) if landing.unchanged => (ItemState::Unchanged, None),
            ItemPhase::Landed(_) => (ItemState::Landed, None),
            _ => {
                let hold = self.explain_hold(index);
                (self.get_unfinished_state(index, hold.kind), Some(hold))
            }
        };
        let detail = hold.as_ref().map(|hold| match record.failure.as_ref().filter(|_| state == ItemState::Open) {
            Some(failure) => format!("{}; in its last attempt, {}", hold.reason, failure.summary),
            None => hold.reason.clone(),
        });
        let verdict = match entry.landing().map(|landing| landing.verdict).or(entry.verdict()) {
            Some(Verdict::Unjudged) if !self.config.requires_review() => Some(Verdict::Skipped),
            None if state == ItemState::Proposed => Some(Verdict::Skipped),
            verdict => verdict,
        };
        ItemReport {
            id: entry.id().clone(),
            title: entry.item().title.clone(),
            state,
            attempts: record.attempts,
            branch: entry.get_branch_name(),
            commit: entry.landing().map(|landing| landing.commit.clone()),
            detail,
            verify: entry.landing().map(|landing| landing.verify).or(entry.verify_result()),
            verdict,
            hold,
            verdicts: record.verdicts.clone(),
            baseline_check: record.baseline.clone(),
            ignored_files: record.ignored.clone(),
            parts: record.advice.parts.clone(),
            candidates: entry.candidates().iter().map(|&candidate| self.build_candidate_report(candidate)).collect(),
            refused_commands: entry.refused_commands().iter().cloned().collect(),
        }
    }

    fn build_candidate_report(&self, index: ItemIndex) -> CandidateReport {
        let entry = &self.items[index];
        let detail = match (entry.get_passed_commit(), &entry.record().parked) {
            (Some(commit), _) if commit.landing.unchanged => "it changed nothing".into(),
            (Some(_), _) => "it passed".into(),
            (None, Some(reason)) => truncate_to_line(reason.as_str(), 300),
            (None, None) => "it is unfinished".into(),
        };
        let chosen = self.items[self.items.get_owner_index(index)].get_chosen_candidate() == Some(index);
        CandidateReport { author: entry.record().author.clone(), branch: entry.get_branch_name(), chosen, detail }
    }

    /// Returns the exit reason and its detail.
    fn find_exit_reason(&self, unfinished: &[(&ItemReport, &Hold)]) -> (ExitReason, String) {
        if let Some((reason, detail)) = self.lifecycle.get_shutdown_cause() {
            // Ignore a budget, deadline or usage-limit shutdown if all unfinished items are deploy items, which never
            // start.
            let is_limit = matches!(reason, ExitReason::Budget | ExitReason::Deadline | ExitReason::VendorLimit);
            if !is_limit || unfinished.iter().any(|(_, hold)| hold.kind != HoldKind::Deploy) {
                return (reason, detail.to_owned());
            }
        }
        // An `InReview` item without a seat counts as `Unreviewed`, which is more severe than `NoSeat`.
        let get_effective_kind = |item: &ItemReport, hold: &Hold| match (hold.kind, item.state) {
            (HoldKind::NoSeat, ItemState::InReview) => HoldKind::Unreviewed,
            (kind, _) => kind,
        };
        let rules = unfinished.iter().filter_map(|(item, hold)| {
            let kind = get_effective_kind(item, hold);
            Some((kind, kind.get_exit_rule()?))
        });
        if let Some((kind, (_, reason))) = rules.min_by_key(|(_, (precedence, _))| *precedence) {
            let matching = unfinished.iter().filter(|(item, hold)| get_effective_kind(item, hold) == kind);
            let (ids, holds): (Vec<&ItemId>, Vec<&Hold>) = matching.map(|(item, hold)| (&item.id, *hold)).unzip();
            if let (Some(id), Some(hold)) = (ids.first(), holds.first()) {
                let prefix =
                    if ids.len() > 1 { format!("{} are left; ", format_truncated_list(&ids)) } else { String::new() };
                return (reason, format!("{prefix}{id}: {}", truncate_to_line(&hold.reason, 500)));
            }
        }
        match unfinished.first() {
            Some((item, hold)) => (ExitReason::Stuck, format!("{}: {}", item.id, hold.reason)),
            None => (ExitReason::Idle, "nothing is left to do".into()),
        }
    }
}
