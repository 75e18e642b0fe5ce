//! Counts tokens, and decides whether another job is affordable.

use std::collections::VecDeque;

use super::{
    config::TokenLimits,
    invariant::{InvariantViolation, ensure_invariant},
};
use crate::model::BudgetUsage;

/// The expected cost of an item, in tokens, in a repository with no history.
const DEFAULT_ITEM_COST: u64 = 1_000_000;
/// The expected cost is the mean over this many finished items.
pub const COST_HISTORY_LENGTH: usize = 20;

/// The only owner of the token limits. Invariant: `own_tokens` includes the tokens of every running job.
#[derive(Debug)]
pub(super) struct Budget {
    limits: Option<TokenLimits>,
    /// Newest first.
    item_costs: VecDeque<u64>,
    /// Reported tokens, plus an estimate for each job that reported none.
    own_tokens: u64,
    /// The usage of the other supervisors of a shared wave.
    peer_usage: BudgetUsage,
}

impl Budget {
    /// `item_costs` is oldest first.
    pub fn new(limits: Option<TokenLimits>, item_costs: &[u64]) -> Self {
        let mut budget = Self { limits, item_costs: VecDeque::new(), own_tokens: 0, peer_usage: Default::default() };
        item_costs.iter().for_each(|&tokens| budget.record_item_cost(tokens));
        budget
    }

    pub fn limits(&self) -> Option<TokenLimits> {
        self.limits
    }

    pub fn own_tokens(&self) -> u64 {
        self.own_tokens
    }

    pub fn peer_usage(&self) -> BudgetUsage {
        self.peer_usage
    }

    pub fn get_soft_limit(&self) -> Option<u64> {
        self.limits.map(|limits| limits.soft)
    }

    pub fn set_limits(&mut self, limits: TokenLimits) {
        self.limits = Some(limits);
    }

    pub fn set_peer_usage(&mut self, usage: BudgetUsage) {
        self.peer_usage = usage;
    }

    /// Adds a finished item to the history. Zero `tokens` means that its agent reports no usage, and is ignored.
    pub fn record_item_cost(&mut self, tokens: u64) {
        if tokens > 0 {
            self.item_costs.push_front(tokens);
            self.item_costs.truncate(COST_HISTORY_LENGTH);
        }
    }

    /// Replaces one job's `previous` token count with `current`.
    pub fn update_job_tokens(&mut self, previous: u64, current: u64) {
        self.own_tokens = self.own_tokens.saturating_sub(previous).saturating_add(current);
    }

    pub fn estimate_item_cost(&self) -> u64 {
        let total = self.item_costs.iter().copied().fold(0, u64::saturating_add);
        total.checked_div(self.item_costs.len() as u64).unwrap_or(DEFAULT_ITEM_COST)
    }

    /// The tokens used by all supervisors.
    pub fn sum_spent_tokens(&self) -> u64 {
        self.own_tokens.saturating_add(self.peer_usage.sum_used_tokens())
    }

    pub fn is_below_soft_limit(&self) -> bool {
        self.limits.is_none_or(|limits| self.sum_spent_tokens() < limits.soft)
    }

    /// `reserved_tokens` is the expected remaining cost of all started items, including the job's own.
    /// With `is_only_job` it is ignored, so that a soft limit below one item's cost still allows one job at a time.
    pub fn can_afford_job(&self, reserved_tokens: u64, is_only_job: bool) -> bool {
        let reserved_tokens = reserved_tokens.saturating_add(self.peer_usage.reserved_tokens);
        let committed_tokens = self.sum_spent_tokens().saturating_add(reserved_tokens);
        self.is_below_soft_limit() && (is_only_job || self.limits.is_none_or(|limits| committed_tokens <= limits.soft))
    }

    /// The tokens remaining below the soft limit, divided by the estimated item cost.
    pub fn count_affordable_items(&self) -> usize {
        self.limits.map_or(usize::MAX, |limits| {
            (limits.soft.saturating_sub(self.sum_spent_tokens()) / self.estimate_item_cost().max(1)) as usize
        })
    }

    pub fn get_remaining_hard_limit(&self) -> Option<u64> {
        self.limits.map(|limits| limits.hard.saturating_sub(self.sum_spent_tokens()))
    }

    pub fn is_hard_limit_reached(&self) -> bool {
        self.get_remaining_hard_limit() == Some(0)
    }

    pub fn check_invariants(&self, running_tokens: u64) -> Result<(), InvariantViolation> {
        let own_tokens = self.own_tokens;
        ensure_invariant!(own_tokens >= running_tokens, "{own_tokens} tokens counted, but jobs use {running_tokens}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Option<TokenLimits> = Some(TokenLimits { soft: 100, hard: 200 });

    #[test]
    fn estimate_is_mean_of_recent_reported_costs() {
        let costs = [&[1000][..], &[10; COST_HISTORY_LENGTH], &[0]].concat();
        assert_eq!(Budget::new(None, &costs).estimate_item_cost(), 10);
        assert_eq!(Budget::new(None, &[]).estimate_item_cost(), DEFAULT_ITEM_COST);
    }

    #[test]
    fn only_lone_job_may_reserve_past_soft_limit() {
        let mut budget = Budget::new(LIMITS, &[]);
        budget.update_job_tokens(0, 60);
        assert!(budget.can_afford_job(40, false) && !budget.can_afford_job(41, false));
        assert!(budget.can_afford_job(41, true));
        budget.update_job_tokens(60, 100);
        assert!(!budget.can_afford_job(0, true));
    }

    #[test]
    fn peer_usage_counts_towards_hard_limit() {
        let mut budget = Budget::new(LIMITS, &[]);
        budget.update_job_tokens(0, 50);
        budget.set_peer_usage(BudgetUsage { spent_tokens: 100, running_tokens: 50, ..BudgetUsage::default() });
        assert!(budget.is_hard_limit_reached());
    }

    #[test]
    fn uncounted_job_tokens_violate_invariant() {
        assert!(Budget::new(LIMITS, &[]).check_invariants(1).is_err());
    }
}
