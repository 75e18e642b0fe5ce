//! Computes a wave's token limits from `--budget`, `--hard-budget` and `--daily-budget`, and from `gbfleet set`.

use jiff::SignedDuration;

use crate::{
    config::options::BudgetOptions,
    fleet::ResolvedFleet,
    model::{Error, Result, TokenCount},
    wave::TokenLimits,
};

pub(super) const DAILY_BUDGET_WINDOW: SignedDuration = SignedDuration::from_hours(24);

/// The limits of `--budget` and `--hard-budget`, without the daily budget.
pub fn compute_wave_limits(options: BudgetOptions) -> Option<TokenLimits> {
    let soft = options.budget.or(options.hard_budget)?;
    Some(TokenLimits { soft, hard: options.hard_budget.unwrap_or(soft.saturating_mul(2)) })
}

pub(super) fn validate_budget_order(options: BudgetOptions) -> Result<()> {
    match compute_wave_limits(options) {
        Some(TokenLimits { soft, hard }) if hard < soft => Err(Error::config(
            format_args!("--hard-budget {} is less than --budget {}", TokenCount(hard), TokenCount(soft)),
            "Raise --hard-budget, or omit it to get twice --budget",
        )),
        _ => Ok(()),
    }
}

/// Applies the same rules to the flags and to each later `gbfleet set`.
#[derive(Clone, Debug)]
pub struct BudgetPolicy {
    options: BudgetOptions,
    /// The tokens that this repository's jobs used in the 24 hours before the wave.
    spent_today: u64,
    /// An account whose agent reports no usage, which makes any budget unenforceable.
    unmetered_account: Option<String>,
}

impl BudgetPolicy {
    pub fn new(options: BudgetOptions, fleet: &ResolvedFleet, spent_today: u64) -> Self {
        Self { options, spent_today, unmetered_account: fleet.find_unmetered_account().map(Into::into) }
    }

    /// The lower of the wave's limits and the remaining daily budget.
    pub fn compute_limits(&self) -> Result<Option<TokenLimits>> {
        validate_budget_order(self.options)?;
        let remaining = self.options.daily_budget.map(|budget| budget.saturating_sub(self.spent_today));
        let daily_limits = remaining.map(|soft| TokenLimits { soft, hard: soft.saturating_mul(2) });
        let limits = compute_wave_limits(self.options).into_iter().chain(daily_limits);
        let limits = limits.reduce(|a, b| TokenLimits { soft: a.soft.min(b.soft), hard: a.hard.min(b.hard) });
        match self.unmetered_account.as_ref().filter(|_| limits.is_some()) {
            Some(account_key) => Err(Error::config(
                format_args!("a budget cannot be enforced, because the {account_key} worker reports no token usage"),
                "Limit the wave with --max-children or --deadline instead, exclude that provider, \
                 or make the command print its usage and pass --reports-usage",
            )),
            None => Ok(limits),
        }
    }

    /// Applies `gbfleet set --budget --hard-budget` to a wave whose limits are `current`. An error changes nothing.
    ///
    /// A hard budget that the user gave is retained unless `hard_budget` replaces it.
    pub(super) fn update_limits(
        &mut self,
        (budget, hard_budget): (Option<u64>, Option<u64>),
        current: Option<TokenLimits>,
    ) -> Result<Option<TokenLimits>> {
        let retained =
            self.options.hard_budget.filter(|_| !self.options.is_hard_budget_derived && hard_budget.is_none());
        if let Some((soft, hard)) = budget.zip(retained).filter(|(soft, hard)| soft > hard) {
            return Err(Error::config(
                format_args!("--budget {} is above the wave's --hard-budget of {}", TokenCount(soft), TokenCount(hard)),
                "Pass --hard-budget too, to raise both",
            ));
        }
        let (budget, hard_budget) = (budget.or(current.map(|limits| limits.soft)), hard_budget.or(retained));
        let options = BudgetOptions { budget, hard_budget, is_hard_budget_derived: false, ..self.options };
        let updated = Self { options, ..self.clone() };
        updated.compute_limits().inspect(|_| *self = updated.clone())
    }
}
