//! The input of routing: what a job needs, and the current status of the providers.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::task_kind::classify_item;
use crate::model::{Fleet, Item, ItemRecord, ProviderHealth, RoutingHints, Step, TaskKind, Tier, from_wire_name};

#[derive(Clone, Debug)]
pub struct RoutingRequest {
    pub step: Step,
    /// `None` if the item names no tier.
    pub tier: Option<Tier>,
    pub kind: TaskKind,
    pub hints: RoutingHints,
    /// An earlier attempt has failed.
    pub is_retry: bool,
    /// The vendor whose work is under review.
    pub author_vendor: Option<String>,
    /// Providers that have given no verdict on this work.
    pub abstainers: BTreeSet<String>,
    /// The number of providers to skip, so that different providers build an item's candidates.
    pub provider_offset: usize,
}

impl RoutingRequest {
    pub fn from_item(item: &Item, record: &ItemRecord, step: Step) -> Self {
        Self {
            tier: item.tier.as_deref().and_then(from_wire_name),
            kind: classify_item(item),
            is_retry: record.attempts > 0 && record.landed.is_none(),
            author_vendor: record.author.as_ref().map(|author| author.vendor.clone()),
            ..Self::new(step)
        }
    }

    pub fn new(step: Step) -> Self {
        Self {
            step,
            tier: None,
            kind: TaskKind::CodeSmall,
            hints: RoutingHints::default(),
            is_retry: false,
            author_vendor: None,
            abstainers: BTreeSet::new(),
            provider_offset: 0,
        }
    }
}

/// The job counts are by provider name. The other maps are by account key, and their strings are reasons.
#[derive(Clone, Debug, Default)]
pub struct ProviderStatus {
    pub(in crate::wave::providers) health: BTreeMap<String, ProviderHealth>,
    /// Accounts whose agent crashes at startup.
    pub(in crate::wave::providers) broken: BTreeMap<String, String>,
    pub(in crate::wave::providers) unreachable: BTreeMap<String, String>,
    pub(in crate::wave::providers) failed_judges: BTreeMap<String, String>,
    pub(in crate::wave::providers) backoff_until: BTreeMap<String, Timestamp>,
    pub(in crate::wave::providers) running_job_counts: BTreeMap<String, usize>,
    /// The position in each provider's account rotation.
    pub(in crate::wave::providers) assigned_job_counts: BTreeMap<String, usize>,
}

impl ProviderStatus {
    pub fn from_fleet(fleet: &Fleet) -> Self {
        Self { health: fleet.health.clone(), ..Self::default() }
    }

    pub fn get_health(&self, account_key: &str, now: Timestamp) -> Option<&ProviderHealth> {
        self.health.get(account_key).filter(|health| health.is_active_at(now))
    }
}
