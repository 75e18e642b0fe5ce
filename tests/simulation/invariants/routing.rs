//! No job goes to a provider that is rate-limited, disabled, full, or excluded by a routing rule.

use std::collections::BTreeSet;

use gbfleet::model::{JobId, JobOutcome, JobRequest, ProviderErrorKind, Step};

use super::{charges::Bounds, checker::InvariantChecker};

/// The longest cooldown after a rate limit with no usable reset time.
const MAX_DEFAULT_COOLDOWN_MS: u64 = 1_800_000;
/// The core may disable a provider after this many overloads, or after crashes on this many items.
const DISABLING_OVERLOAD_COUNT: usize = 6;
const DISABLING_CRASH_COUNT: usize = 3;

/// The errors that one wave has received from a provider.
#[derive(Default)]
pub struct ObservedProvider {
    /// It must get no job before `min`, and need not get one before `max`.
    cooldown_end: Bounds,
    overloaded_jobs: BTreeSet<JobId>,
    crashed_items: BTreeSet<usize>,
}

impl ObservedProvider {
    fn may_be_disabled(&self) -> bool {
        self.overloaded_jobs.len() >= DISABLING_OVERLOAD_COUNT || self.crashed_items.len() >= DISABLING_CRASH_COUNT
    }
}

impl InvariantChecker {
    pub(super) fn record_provider_outcome(&mut self, now: u64, job: JobId, outcome: &JobOutcome) {
        use ProviderErrorKind::{Auth, Billing, Context, Limit, Transient};
        let provider = self.providers.entry(self.jobs[&job].provider.clone()).or_default();
        let (min, max) = match outcome {
            JobOutcome::Refused(error) => match (error.kind, error.resets_at.map(|at| at.as_millisecond() as u64)) {
                (Limit, Some(reset)) if reset > now => (reset, reset),
                // An error that an earlier wave's agent received may no longer apply.
                (Limit | Auth | Billing, _) if job.0 <= self.last_inherited_job_id => return,
                (Limit, _) => (now, now + MAX_DEFAULT_COOLDOWN_MS),
                (Auth | Billing, _) => (u64::MAX, u64::MAX),
                (Transient, _) => return provider.overloaded_jobs.extend([job]),
                (Context, _) => return,
            },
            JobOutcome::Crashed(_) => return provider.crashed_items.extend([self.jobs[&job].item]),
            _ => return,
        };
        provider.cooldown_end =
            Bounds { min: provider.cooldown_end.min.max(min), max: provider.cooldown_end.max.max(max) };
    }

    fn has_capacity(&self, name: &str) -> bool {
        let max_workers = self.config.fleet.find_provider(name).and_then(|provider| provider.max_workers);
        max_workers.is_none_or(|max| self.jobs.values().filter(|job| job.provider == name).count() < max)
    }

    /// `None` if no routing rule pins the judge.
    pub(super) fn is_pinned_judge(&self, name: &str) -> Option<bool> {
        Some(self.config.fleet.routing.steps.get(&Step::Review)?.iter().any(|target| target.provider == name))
    }

    pub(super) fn check_provider(&self, now: u64, request: &JobRequest) {
        let name = &request.selection.provider;
        let cooldown_end = self.providers.get(name).map_or(0, |provider| provider.cooldown_end.min);
        assert!(now >= cooldown_end, "{name} gets a job during its cooldown");
        assert!(self.has_capacity(name), "{name} gets more jobs than its max_workers");
        let is_enabled = self.config.fleet.find_provider(name).is_some_and(|provider| provider.is_enabled);
        assert!(is_enabled, "{name} gets a job although it is disabled");
        assert!(
            request.step != Step::Review || self.is_pinned_judge(name) != Some(false),
            "{name} is not the pinned judge"
        );
    }

    /// Whether some provider can certainly take a job. If the only provider is disabled, the wave must shut down.
    pub(super) fn has_available_provider(&self, now: u64) -> bool {
        let providers = &self.config.fleet.providers;
        let is_unavailable = |observed: &ObservedProvider| {
            now <= observed.cooldown_end.max || (providers.len() > 1 && observed.may_be_disabled())
        };
        let mut enabled = providers.iter().filter(|provider| provider.is_enabled).map(|provider| &provider.name);
        enabled.any(|name| !self.providers.get(name).is_some_and(is_unavailable) && self.has_capacity(name))
    }
}
