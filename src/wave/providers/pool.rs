//! The health, backoff and load of each provider account during a wave.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::routing::{ProviderStatus, RoutingRequest, resolve_route};
use crate::{
    model::{
        ExitReason, Fleet, HealthState, Hold, HoldKind, JobId, JournalEntry, ProviderError, ProviderErrorKind,
        ProviderHealth, ProviderSelection, RoutingFilter, RoutingResolution, Step, UsageWarning, format_account_key,
    },
    util::text::truncate_to_line,
    wave::{
        config::WaveConfig,
        context::EventContext,
        invariant::{InvariantViolation, ensure_invariant},
        item_index::ItemIndex,
    },
};

/// The delay after each consecutive overload. One more overload disables the account for the wave.
const OVERLOAD_BACKOFF_SECONDS: [i64; 5] = [2, 15, 60, 300, 900];
/// The duration of a limit or warning that names no reset time.
const DEFAULT_LIMIT_DURATION: SignedDuration = SignedDuration::from_mins(30);
/// Vendors round reset times down. For a reset time in the past, the retry delay is the time since it, at least this.
const MIN_OVERDUE_DELAY: SignedDuration = SignedDuration::from_secs(30);
/// The number of items whose agent must crash at startup before the account is disabled.
const STARTUP_CRASH_ITEM_COUNT: usize = 3;

#[derive(Debug)]
pub enum RoutingOutcome {
    Ready(Box<RoutingResolution>),
    /// A provider is only busy or overloaded.
    RetryLater,
    Held(Hold),
}

/// Whether an error has made an account unusable, so that the wave may have no provider left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthChange {
    Unusable,
    Unchanged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JudgeStatus {
    Disabled,
    /// The account stays enabled: it is the last judge and is also used for builds.
    Retained,
}

/// Invariant: an account's consecutive overloads never exceed the backoff schedule, and each has set a backoff.
#[derive(Debug)]
pub struct ProviderPool {
    status: ProviderStatus,
    /// By account key: consecutive overloads.
    overload_counts: BTreeMap<String, usize>,
    /// By account key: the items whose build crashed with no token usage and no edits. `None` means that a job on
    /// the account has run normally, which disables startup-crash detection.
    startup_crashes: BTreeMap<String, Option<Vec<ItemIndex>>>,
    /// The usage-limit reset that held items wait for.
    resume_at: Option<Timestamp>,
    /// A ready item waits for a provider that is busy or overloaded.
    has_waiting_item: bool,
}

impl ProviderPool {
    /// Account rotation starts at `last_job_id`, so that consecutive waves do not all start with the first account.
    pub fn new(fleet: &Fleet, last_job_id: JobId) -> Self {
        let mut status = ProviderStatus::from_fleet(fleet);
        let names = fleet.providers.iter().map(|provider| provider.name.clone());
        status.assigned_job_counts = names.map(|name| (name, last_job_id.0 as usize)).collect();
        let (overload_counts, startup_crashes) = Default::default();
        Self { status, overload_counts, startup_crashes, resume_at: None, has_waiting_item: false }
    }

    pub fn has_waiting_item(&self) -> bool {
        self.has_waiting_item
    }

    pub fn set_has_waiting_item(&mut self, has_waiting_item: bool) {
        self.has_waiting_item = has_waiting_item;
    }

    /// By account key: those that are disabled, rate limited or warned at `now`.
    pub fn list_unhealthy_accounts(&self, now: Timestamp) -> BTreeMap<String, ProviderHealth> {
        let active = self.status.health.iter().filter(|(_, health)| health.is_active_at(now));
        active.map(|(key, health)| (key.clone(), health.clone())).collect()
    }

    pub fn get_overload_count(&self, selection: &ProviderSelection) -> usize {
        self.overload_counts.get(&selection.format_account_key()).copied().unwrap_or(0)
    }

    pub fn set_running_jobs<'a>(&mut self, selections: impl Iterator<Item = &'a ProviderSelection>) {
        let counts = &mut self.status.running_job_counts;
        counts.clear();
        selections.for_each(|selection| *counts.entry(selection.provider.clone()).or_default() += 1);
    }

    /// `abstainers` are the judges that have given no verdict on this attempt, once for each abstention.
    pub fn route_job(
        &self,
        mut request: RoutingRequest,
        abstainers: &[String],
        fleet: &Fleet,
        now: Timestamp,
    ) -> RoutingOutcome {
        request.abstainers = abstainers.iter().cloned().collect();
        let mut resolution = resolve_route(fleet, &self.status, &request, now);
        // If the only eligible judge has abstained once, it is retried once.
        if abstainers.len() == 1 && resolution.emptied_by == Some(RoutingFilter::Abstained) {
            request.abstainers.clear();
            resolution = resolve_route(fleet, &self.status, &request, now);
        }
        let (kind, remedy) = match resolution.emptied_by {
            None => return RoutingOutcome::Ready(Box::new(resolution)),
            Some(RoutingFilter::Overloaded | RoutingFilter::Busy) => return RoutingOutcome::RetryLater,
            Some(RoutingFilter::Cooling) => (
                HoldKind::ProviderUsageLimit,
                "wait for the usage limit to reset (--wait-for-reset), or add a provider",
            ),
            _ if request.step == Step::Review => {
                (HoldKind::Unreviewed, "start a new wave, which reviews it without building it again")
            }
            Some(RoutingFilter::Unreachable) => {
                (HoldKind::ProviderOverloaded, "start a new wave later, or add a provider")
            }
            _ => (HoldKind::NoUsableProvider, "add or enable a provider; `gbfleet fleet list` shows their status"),
        };
        RoutingOutcome::Held(Hold::new(kind, resolution.explain_empty_ranking(), remedy))
    }

    /// Takes the best choice of `resolution`, and advances its provider's account rotation.
    pub fn assign_provider(&mut self, resolution: &RoutingResolution) -> ProviderSelection {
        let Some(winner) = resolution.ranking.first() else { return ProviderSelection::default() };
        *self.status.assigned_job_counts.entry(winner.selection.provider.clone()).or_default() += 1;
        winner.selection.clone()
    }

    /// Reverts `assign_provider` for a job that started no agent.
    pub fn unassign_provider(&mut self, selection: &ProviderSelection) {
        let count = self.status.assigned_job_counts.entry(selection.provider.clone());
        count.and_modify(|count| *count = count.saturating_sub(1));
    }

    fn set_health(
        &mut self,
        selection: &ProviderSelection,
        state: HealthState,
        message: &str,
        context: &mut EventContext,
    ) {
        let (account_key, fingerprint) = (selection.format_account_key(), selection.fingerprint.clone());
        let health = ProviderHealth { state, evidence: truncate_to_line(message, 500), at: context.now(), fingerprint };
        self.status.health.insert(account_key.clone(), health.clone());
        context.record_entry(JournalEntry::ProviderHealthChanged { account_key, health });
    }

    pub fn record_warning(
        &mut self,
        selection: &ProviderSelection,
        warning: &UsageWarning,
        context: &mut EventContext,
    ) {
        if self.status.get_health(&selection.format_account_key(), context.now()).is_none() {
            let until = warning.resets_at.unwrap_or(context.now() + DEFAULT_LIMIT_DURATION);
            self.set_health(selection, HealthState::Warned { until }, &warning.message, context);
        }
    }

    /// Records a usage-limit, billing or authentication `error`, unless the account's health already includes it.
    #[must_use]
    pub fn record_error(
        &mut self,
        selection: &ProviderSelection,
        error: &ProviderError,
        fleet: &Fleet,
        context: &mut EventContext,
    ) -> HealthChange {
        let now = context.now();
        let known_state = self.status.get_health(&selection.format_account_key(), now).map(|health| health.state);
        let state = match (error.kind, known_state) {
            (ProviderErrorKind::Transient | ProviderErrorKind::Context, _)
            | (_, Some(HealthState::Disabled { .. })) => {
                return HealthChange::Unchanged;
            }
            (ProviderErrorKind::Limit, Some(HealthState::RateLimited { resets_at, .. }))
                if error.resets_at <= resets_at =>
            {
                return HealthChange::Unchanged;
            }
            (ProviderErrorKind::Limit, _) => {
                let until = match error.resets_at {
                    None => now + DEFAULT_LIMIT_DURATION,
                    Some(reset) if reset > now => reset,
                    Some(reset) => now + now.duration_since(reset).clamp(MIN_OVERDUE_DELAY, DEFAULT_LIMIT_DURATION),
                };
                HealthState::RateLimited { until, resets_at: error.resets_at }
            }
            (class, _) => HealthState::Disabled { class, is_persistent: fleet.persists_disabled },
        };
        self.set_health(selection, state, &error.message, context);
        HealthChange::Unusable
    }

    /// Backs the account off. `overload_count` is its count when the job started, so that concurrent jobs that meet
    /// one overload count once.
    #[must_use]
    pub fn record_overload(
        &mut self,
        selection: &ProviderSelection,
        overload_count: usize,
        description: &str,
        context: &mut EventContext,
    ) -> HealthChange {
        let account_key = selection.format_account_key();
        if overload_count != self.get_overload_count(selection) {
            return HealthChange::Unchanged;
        }
        let Some(&seconds) = OVERLOAD_BACKOFF_SECONDS.get(overload_count) else {
            let retry_count = OVERLOAD_BACKOFF_SECONDS.len();
            let reason = format!("{description}. It has not recovered after {retry_count} retries; run again later");
            context.record_notice(format!("{account_key} {reason}"));
            self.status.unreachable.insert(account_key, reason);
            return HealthChange::Unusable;
        };
        let until = context.now() + SignedDuration::from_secs(seconds);
        context.record_notice(format!("{account_key} {description}; retrying in {seconds} s"));
        self.overload_counts.insert(account_key.clone(), overload_count + 1);
        self.status.backoff_until.insert(account_key, until);
        context.set_timer(until);
        HealthChange::Unchanged
    }

    pub fn clear_overloads(&mut self, selection: &ProviderSelection) {
        self.overload_counts.remove(&selection.format_account_key());
    }

    /// Stops using the account as a judge in this wave.
    pub fn disable_judge(
        &mut self,
        selection: &ProviderSelection,
        reason: &str,
        fleet: &Fleet,
        context: &mut EventContext,
    ) -> JudgeStatus {
        let account_key = selection.format_account_key();
        if self.status.failed_judges.insert(account_key.clone(), reason.to_owned()).is_some() {
            return JudgeStatus::Disabled;
        }
        let judges = resolve_route(fleet, &self.status, &RoutingRequest::new(Step::Review), context.now());
        let builders =
            resolve_route(fleet, &ProviderStatus::default(), &RoutingRequest::new(Step::Build), context.now());
        let is_last_judge = judges.emptied_by.is_some_and(|filter| filter < RoutingFilter::Overloaded);
        if is_last_judge && builders.ranking.iter().any(|builder| builder.selection.format_account_key() == account_key)
        {
            self.status.failed_judges.remove(&account_key);
            return JudgeStatus::Retained;
        }
        let next = judges
            .ranking
            .first()
            .map_or("no other judge is available now".into(), |judge| format!("the next judge is {}", judge.selection));
        context.record_notice(format!("{account_key} {reason}; it is disabled as a judge for this wave, and {next}"));
        JudgeStatus::Disabled
    }

    /// Disables startup-crash detection for the account.
    pub fn record_working_agent(&mut self, selection: &ProviderSelection) {
        self.startup_crashes.insert(selection.format_account_key(), None);
    }

    /// Records that the agent of `index` crashed. If that shows the account to be broken, returns the items that its
    /// earlier crashes were charged to, once for each crash and newest first.
    pub fn record_crash(&mut self, selection: &ProviderSelection, index: ItemIndex) -> Option<Vec<ItemIndex>> {
        let account_key = selection.format_account_key();
        let is_broken = self.status.broken.contains_key(&account_key);
        let crashes = self.startup_crashes.entry(account_key).or_insert(Some(Vec::new())).as_mut()?;
        crashes.push(index);
        (is_broken || BTreeSet::from_iter(&*crashes).len() >= STARTUP_CRASH_ITEM_COUNT)
            .then(|| std::mem::take(crashes).into_iter().rev().skip(1).collect())
    }

    /// Disables the account for this wave, because its agent crashes at startup with `output`.
    #[must_use]
    pub fn mark_broken(
        &mut self,
        selection: &ProviderSelection,
        output: &str,
        context: &mut EventContext,
    ) -> HealthChange {
        let account_key = selection.format_account_key();
        let reason = format!(
            "crashed on {STARTUP_CRASH_ITEM_COUNT} items with no token usage and no edits: {}. Run it manually to diagnose the failure",
            truncate_to_line(output, 500)
        );
        if self.status.broken.insert(account_key.clone(), reason.clone()).is_some() {
            return HealthChange::Unchanged;
        }
        context.record_notice(format!("{account_key} {reason}"));
        HealthChange::Unusable
    }

    /// The first time at which a rate-limited account is usable again, and the reset time that its vendor named.
    pub fn find_next_reset(&self, now: Timestamp) -> Option<(Timestamp, Option<Timestamp>)> {
        let get_reset = |health: &ProviderHealth| match health.state {
            HealthState::RateLimited { until, resets_at } if until > now => Some((until, resets_at)),
            _ => None,
        };
        self.status.health.values().filter_map(get_reset).min()
    }

    /// Whether `--wait-for-reset` applies, and the next reset comes before the deadline.
    pub fn can_wait_for_reset(&self, config: &WaveConfig, now: Timestamp) -> bool {
        let is_before_deadline = |(until, _)| config.limits.deadline.is_none_or(|deadline| until < deadline);
        config.waits_for_reset
            && !config.is_client_driven()
            && self.find_next_reset(now).is_some_and(is_before_deadline)
    }

    pub fn resume_at(&self) -> Option<Timestamp> {
        self.resume_at
    }

    pub fn set_resume_at(&mut self, time: Option<Timestamp>) {
        self.resume_at = time;
    }

    fn find_account_failure(&self, account_key: &str, now: Timestamp) -> Option<(ExitReason, String)> {
        let health = self.status.get_health(account_key, now);
        let (exit_reason, reason) = match health.map(|health| (health.state, health.describe_state(account_key))) {
            Some((HealthState::Disabled { .. }, description)) => (ExitReason::Config, description),
            Some((HealthState::RateLimited { .. }, description)) => (ExitReason::VendorLimit, description),
            _ if let Some(reason) = self.status.broken.get(account_key) => (ExitReason::Config, reason.clone()),
            _ => (ExitReason::Unreachable, self.status.unreachable.get(account_key)?.clone()),
        };
        Some((exit_reason, format!("{account_key} {reason}")))
    }

    /// The exit reason and its detail if every account has failed, or in a client-driven wave if any has.
    pub fn find_exhaustion(&self, config: &WaveConfig, now: Timestamp) -> Option<(ExitReason, String)> {
        let failures: Vec<(ExitReason, String)> = if config.is_client_driven() {
            let ProviderStatus { health, unreachable, broken, .. } = &self.status;
            let keys = health.keys().chain(unreachable.keys()).chain(broken.keys());
            keys.filter_map(|key| self.find_account_failure(key, now)).collect()
        } else {
            iter_usable_accounts(&config.fleet)
                .map(|key| self.find_account_failure(&key, now))
                .collect::<Option<_>>()?
        };
        let (reasons, details): (Vec<ExitReason>, Vec<String>) = failures.into_iter().unzip();
        let least_severe_first = [ExitReason::VendorLimit, ExitReason::Unreachable, ExitReason::Config];
        Some((least_severe_first.into_iter().find(|reason| reasons.contains(reason))?, details.join("; ")))
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        for (account_key, &count) in &self.overload_counts {
            let is_backed_off =
                count <= OVERLOAD_BACKOFF_SECONDS.len() && self.status.backoff_until.contains_key(account_key);
            ensure_invariant!(is_backed_off, "account {account_key} has {count} overloads without a matching backoff");
        }
        Ok(())
    }
}

/// The keys of the accounts that this machine can run, whatever their health.
fn iter_usable_accounts(fleet: &Fleet) -> impl Iterator<Item = String> {
    fleet.providers.iter().filter(|provider| provider.is_enabled).flat_map(|provider| {
        let usable = provider.accounts.iter().filter(|account| account.unusable_reason.is_none());
        usable.map(|account| format_account_key(&provider.name, account.account.as_deref()))
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::wave::test_support::{FIRST, SECOND, THIRD, build_config};

    fn build_pool() -> (ProviderPool, ProviderSelection, EventContext) {
        let selection = ProviderSelection { provider: "fake".into(), ..ProviderSelection::default() };
        (ProviderPool::new(&build_config().fleet, JobId(0)), selection, EventContext::default())
    }

    fn route_build(pool: &ProviderPool, now: Timestamp) -> RoutingOutcome {
        pool.route_job(RoutingRequest::new(Step::Build), &[], &build_config().fleet, now)
    }

    #[test]
    fn concurrent_jobs_count_one_overload() {
        let (mut pool, selection, mut context) = build_pool();
        (0..2).for_each(|_| assert_eq!(pool.record_overload(&selection, 0, "", &mut context), HealthChange::Unchanged));
        assert_eq!((pool.get_overload_count(&selection), pool.check_invariants()), (1, Ok(())));
        assert_matches!(route_build(&pool, context.now()), RoutingOutcome::RetryLater);
        assert_matches!(route_build(&pool, context.now() + SignedDuration::from_secs(2)), RoutingOutcome::Ready(_));
    }

    #[test]
    fn overload_after_last_backoff_exhausts_fleet() {
        let (mut pool, selection, mut context) = build_pool();
        let changes = [0, 1, 2, 3, 4, 5].map(|count| pool.record_overload(&selection, count, "", &mut context));
        assert_eq!(changes[4..], [HealthChange::Unchanged, HealthChange::Unusable]);
        assert_matches!(pool.find_exhaustion(&build_config(), context.now()), Some((ExitReason::Unreachable, _)));
    }

    #[test]
    fn usage_limit_holds_jobs_until_reset() {
        let (mut pool, selection, mut context) = build_pool();
        let reset = context.now() + SignedDuration::from_mins(5);
        let error = ProviderError { kind: ProviderErrorKind::Limit, message: String::new(), resets_at: Some(reset) };
        let changes = [(); 2].map(|()| pool.record_error(&selection, &error, &build_config().fleet, &mut context));
        assert_eq!(changes, [HealthChange::Unusable, HealthChange::Unchanged]);
        assert_matches!(
            route_build(&pool, context.now()),
            RoutingOutcome::Held(Hold { kind: HoldKind::ProviderUsageLimit, .. })
        );
        assert_matches!(route_build(&pool, reset), RoutingOutcome::Ready(_));
    }

    #[test]
    fn startup_crashes_on_three_items_refund_earlier_crashes() {
        let (mut pool, selection, _) = build_pool();
        let refunds = [FIRST, FIRST, SECOND, THIRD].map(|index| pool.record_crash(&selection, index));
        assert_eq!(refunds, [None, None, None, Some(vec![SECOND, FIRST, FIRST])]);
    }

    #[test]
    fn crashes_after_working_job_are_charged_to_items() {
        let (mut pool, selection, _) = build_pool();
        pool.record_working_agent(&selection);
        assert_eq!([FIRST, SECOND, THIRD].map(|index| pool.record_crash(&selection, index)), [None, None, None]);
    }
}
