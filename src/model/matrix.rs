//! The preference matrix: the harness and model for each tier, with preferences from a server or job history.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    #[default]
    Cheap,
    Frontier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VerificationStatus {
    Verified,
    Unverified,
    Failed,
    /// gbfleet has no adapter for its harness.
    Unregistered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CostClass {
    Local,
    Cheap,
    Frontier,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixRow {
    pub harness: String,
    /// `None` is the harness's own default.
    pub model: Option<String>,
    pub vendor: Option<String>,
    pub tier: Tier,
    /// `None` matches any lane.
    pub lane: Option<String>,
    pub status: VerificationStatus,
    pub order: i64,
    pub cost_class: CostClass,
    pub is_local: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matrix {
    pub rows: Vec<MatrixRow>,
    /// It routes every build, as with `--matrix` or a server. Otherwise it routes only those that request a tier.
    pub always_applies: bool,
    /// It was loaded from `--matrix`.
    pub is_user_supplied: bool,
    pub preferences: RoutingPreferences,
}

/// Preferences from a Graphban server. Without one, only `measurements` is set, from the repository's job history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutingPreferences {
    pub policy: RoutingPolicy,
    pub profile: Option<RoutingProfile>,
    /// The one model for a harness and a tier.
    pub tier_map: BTreeMap<(String, Tier), String>,
    pub measurements: Vec<Measurement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutingPolicy {
    pub local_only: bool,
    /// Empty allows all.
    pub allowed_harnesses: Vec<String>,
    pub tokens_per_attempt: Option<u64>,
    pub tokens_per_item: Option<u64>,
    pub tokens_per_period: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutingProfile {
    pub user: String,
    /// The allowed harnesses, best first. Empty allows all.
    pub defaults: Vec<String>,
    pub excludes: Vec<String>,
    pub weights: BTreeMap<String, f64>,
    /// The share of attempts that each harness should get.
    pub mix: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Axis {
    /// From 0 to 1, as is `Latency`. More is better.
    Quality,
    Latency,
    Tokens,
}

/// A measurement of one model. A lane, tier or capability of `None` matches any.
#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    pub vendor: String,
    pub model: Option<String>,
    pub lane: Option<String>,
    pub tier: Option<Tier>,
    pub capability: Option<String>,
    /// 0 for the project, 1 for its organisation, 2 for the platform. The lowest takes precedence.
    pub distance: usize,
    pub axis: Axis,
    pub value: f64,
    pub samples: u64,
}

/// Routing data that a server returns only with an item's details.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutingHints {
    pub tier: Option<Tier>,
    pub lane: Option<String>,
    pub capabilities: Vec<String>,
    /// The project's attempts so far, by harness.
    pub attempts: BTreeMap<String, u64>,
    pub item_tokens: u64,
    pub period_tokens: u64,
}

impl Matrix {
    /// Whether `hints` could change a selection that was made without them.
    pub fn depends_on_hints(&self, hints: &RoutingHints) -> bool {
        let RoutingPreferences { policy, profile, measurements, .. } = &self.preferences;
        hints.tier == Some(Tier::Frontier)
            || self.rows.iter().any(|row| row.lane.is_some())
            || !measurements.is_empty()
            || profile.as_ref().is_some_and(|profile| !profile.mix.is_empty())
            || policy.tokens_per_item.or(policy.tokens_per_period).is_some()
    }
}
