//! Drops the options that cannot run a job, each with a reason, and ranks the rest.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    request::{ProviderStatus, RoutingRequest},
    resolver::{RouteOption, RouteResolver},
};
use crate::model::{FilterResult, Fleet, HealthState, RoutingFilter, RoutingResolution, Step, VerificationStatus};

const ROUTING_FILTERS: [RoutingFilter; 12] = [
    RoutingFilter::Enabled,
    RoutingFilter::Policy,
    RoutingFilter::Caps,
    RoutingFilter::Profile,
    RoutingFilter::Failed,
    RoutingFilter::Installed,
    RoutingFilter::Off,
    RoutingFilter::Unreachable,
    RoutingFilter::Abstained,
    RoutingFilter::Cooling,
    RoutingFilter::Overloaded,
    RoutingFilter::Busy,
];

/// Ranks the providers that can run `request`, best first, and explains why each other one cannot.
pub fn resolve_route(
    fleet: &Fleet,
    status: &ProviderStatus,
    request: &RoutingRequest,
    now: Timestamp,
) -> RoutingResolution {
    let resolver = RouteResolver { fleet, status, request, now };
    let (tier, mut options) = (resolver.get_tier(), resolver.list_options());
    let (mut filter_results, mut emptied_by) = (Vec::new(), options.is_empty().then_some(RoutingFilter::Rules));
    for filter in ROUTING_FILTERS {
        let mut dropped = BTreeMap::new();
        options.retain(|option| {
            let reason = resolver.find_rejection_reason(filter, option);
            dropped.extend(reason.clone().map(|reason| (option.choice.selection.to_string(), reason)));
            reason.is_none()
        });
        if !dropped.is_empty() {
            emptied_by = options.is_empty().then_some(filter);
            filter_results.push(FilterResult { filter, kept: options.len(), dropped });
        }
    }
    options.split_mut(|option| option.row.is_none()).for_each(|rows| resolver.rank_options(rows));
    let mut account_keys = BTreeSet::new();
    let mut ranking: Vec<_> = options.into_iter().map(|option| option.choice).collect();
    // Keep one choice per account, except for reviews, where two models of one account are distinct judges.
    ranking.retain(|choice| request.step == Step::Review || account_keys.insert(choice.selection.format_account_key()));
    let mut providers = BTreeSet::new();
    let provider_starts =
        Vec::from_iter((0..ranking.len()).filter(|&index| providers.insert(&ranking[index].selection.provider)));
    if let Some(offset) = request.provider_offset.checked_rem(provider_starts.len()) {
        ranking.rotate_left(provider_starts[offset]);
    }
    let profile = fleet.matrix.preferences.profile.as_ref().map(|profile| profile.user.clone());
    RoutingResolution { step: request.step, tier, kind: request.kind, ranking, filter_results, emptied_by, profile }
}

impl RouteResolver<'_> {
    /// Why `filter` drops `option`, as a phrase that follows the option's name.
    fn find_rejection_reason(&self, filter: RoutingFilter, option: &RouteOption<'_>) -> Option<String> {
        let Self { fleet, status, request, now } = self;
        let (selection, preferences) = (&option.choice.selection, &fleet.matrix.preferences);
        let Some(provider) = option.provider else { return Some("is not in the fleet".into()) };
        let (account_key, harness) = (selection.format_account_key(), &provider.adapter);
        let describe_health = |is_match: fn(HealthState) -> bool| {
            let health = status.get_health(&account_key, *now).filter(|health| is_match(health.state));
            health.map(|health| health.describe_state(&account_key))
        };
        let excludes_harness = |allowed: &[String]| !allowed.is_empty() && !allowed.contains(harness);
        let reason = match filter {
            RoutingFilter::Rules => return None,
            RoutingFilter::Enabled if !provider.is_enabled => "is disabled",
            RoutingFilter::Enabled if option.account.is_none() => "is not an account of that provider",
            RoutingFilter::Policy if preferences.policy.local_only && !option.is_local() => {
                "is not local, which the project's policy requires"
            }
            RoutingFilter::Policy if excludes_harness(&preferences.policy.allowed_harnesses) => {
                "is not allowed by the project's policy"
            }
            RoutingFilter::Caps => return self.check_token_caps(option),
            RoutingFilter::Profile => {
                let profile = preferences.profile.as_ref().filter(|_| option.is_implicit())?;
                let row = format!("{harness}:{}", selection.model.as_deref().unwrap_or_default());
                match () {
                    () if excludes_harness(&profile.defaults) => "is not among your profile's defaults",
                    () if profile.excludes.iter().any(|name| name == harness || *name == row) => {
                        "is excluded by your profile"
                    }
                    () => return None,
                }
            }
            RoutingFilter::Failed if option.row.is_some_and(|row| row.status == VerificationStatus::Failed) => {
                "has a matrix row with status `failed`"
            }
            RoutingFilter::Installed if status.broken.contains_key(&account_key) => &status.broken[&account_key],
            RoutingFilter::Installed => {
                return Some(format!("cannot run: {}", option.account?.unusable_reason.as_ref()?));
            }
            RoutingFilter::Off => return describe_health(|state| matches!(state, HealthState::Disabled { .. })),
            RoutingFilter::Unreachable => return status.unreachable.get(&account_key).cloned(),
            RoutingFilter::Abstained if request.abstainers.contains(&selection.to_string()) => {
                "gave no verdict on this change"
            }
            RoutingFilter::Abstained if request.step == Step::Review => {
                return status.failed_judges.get(&account_key).cloned();
            }
            RoutingFilter::Cooling => return describe_health(|state| matches!(state, HealthState::RateLimited { .. })),
            RoutingFilter::Overloaded if status.backoff_until.get(&account_key).is_some_and(|until| now < until) => {
                "is overloaded"
            }
            RoutingFilter::Busy
                if provider
                    .max_workers
                    .is_some_and(|limit| status.running_job_counts.get(&provider.name) >= Some(&limit)) =>
            {
                "has reached its max_workers"
            }
            _ => return None,
        };
        Some(reason.into())
    }
}
