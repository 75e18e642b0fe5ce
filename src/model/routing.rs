//! The result of routing a job to a provider, with its explanation.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ProviderSelection, Step, TaskKind, Tier};

/// The filters of provider routing, in the order in which they apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RoutingFilter {
    /// No rule or matrix row names a provider.
    Rules,
    Enabled,
    Policy,
    Caps,
    Profile,
    Failed,
    Installed,
    Off,
    Unreachable,
    /// The provider returned no verdict for this item, or has failed as a judge.
    Abstained,
    Cooling,
    Overloaded,
    Busy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterResult {
    #[serde(rename = "stage")]
    pub filter: RoutingFilter,
    pub kept: usize,
    /// Maps each dropped target to the reason.
    pub dropped: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankedChoice {
    #[serde(flatten)]
    pub selection: ProviderSelection,
    /// The routing rule that proposed it.
    pub source: String,
    /// For a row of the matrix: its score, and each axis that is measured or known.
    pub score: Option<f64>,
    pub axes: BTreeMap<String, Option<f64>>,
    pub note: Option<String>,
}

/// The result of routing one job, with its explanation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutingResolution {
    pub step: Step,
    pub tier: Tier,
    pub kind: TaskKind,
    /// Best first, with at most one entry for each account.
    pub ranking: Vec<RankedChoice>,
    /// The filters that dropped at least one target.
    #[serde(rename = "stages")]
    pub filter_results: Vec<FilterResult>,
    /// If `ranking` is empty, the filter that dropped the last target.
    pub emptied_by: Option<RoutingFilter>,
    pub profile: Option<String>,
}

impl RoutingResolution {
    /// Names the filter that emptied the ranking, and up to six dropped targets with their reasons.
    pub fn explain_empty_ranking(&self) -> String {
        let stage = self.emptied_by.map(super::to_wire_name).unwrap_or_default();
        let dropped = self.filter_results.iter().rev().flat_map(|stage| &stage.dropped);
        let causes: Vec<String> = dropped.take(6).map(|(target, reason)| format!("{target} {reason}")).collect();
        let causes =
            if causes.is_empty() { "no routing rule or matrix row names a provider".into() } else { causes.join("; ") };
        format!("no provider is left for the {} step after the filter `{stage}`: {causes}", self.step.as_str())
    }

    /// The form that the report and the `spawn` tool use.
    pub fn to_json_explanation(&self) -> serde_json::Map<String, serde_json::Value> {
        let dropped: BTreeMap<_, _> =
            self.filter_results.iter().map(|it| (super::to_wire_name(it.filter), &it.dropped)).collect();
        let explained = serde_json::json!({
            "step": self.step, "tier": self.tier, "kind": self.kind,
            "source": self.ranking.first().map(|winner| &winner.source),
            "winner": self.ranking.first(), "runner_up": self.ranking.get(1),
            "stages": self.filter_results, "dropped": dropped, "emptied_by": self.emptied_by,
            "profile": self.profile.as_deref().unwrap_or("none"),
        });
        explained.as_object().cloned().unwrap_or_default()
    }
}
