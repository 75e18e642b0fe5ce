//! The state of one routing decision, which `options`, `filters` and `scoring` extend.

use jiff::Timestamp;

use super::request::{ProviderStatus, RoutingRequest};
use crate::model::{Fleet, MatrixRow, Provider, ProviderAccount, RankedChoice, Tier};

/// The source of an option that no rule, flag or matrix row has named.
pub(super) const DEFAULT_SOURCE: &str = "default";

/// One provider, account and model that could run the job.
pub(super) struct RouteOption<'a> {
    pub(super) choice: RankedChoice,
    /// `None` if a rule names a provider that is not in the fleet.
    pub(super) provider: Option<&'a Provider>,
    pub(super) account: Option<&'a ProviderAccount>,
    pub(super) row: Option<&'a MatrixRow>,
}

impl RouteOption<'_> {
    /// Whether gbfleet chose it, as opposed to a flag or rule that names it.
    pub fn is_implicit(&self) -> bool {
        self.row.is_some() || self.choice.source == DEFAULT_SOURCE
    }

    pub fn is_local(&self) -> bool {
        self.row.is_some_and(|row| row.is_local) || self.provider.is_some_and(|provider| provider.is_local)
    }
}

pub(super) struct RouteResolver<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) status: &'a ProviderStatus,
    pub(super) request: &'a RoutingRequest,
    pub(super) now: Timestamp,
}

impl RouteResolver<'_> {
    /// The tier that the step or a retry requires, or else that a flag, the item or the server names.
    pub fn find_requested_tier(&self) -> Option<Tier> {
        let Self { fleet, request, .. } = self;
        let has_frontier = fleet.flagged_tiers.contains_key(&Tier::Frontier)
            || fleet.routing.tiers.contains_key(&Tier::Frontier)
            || fleet
                .providers
                .iter()
                .any(|provider| provider.is_enabled && provider.models.contains_key(&Tier::Frontier))
            || (fleet.matrix.is_user_supplied && fleet.matrix.rows.iter().any(|row| row.tier == Tier::Frontier));
        if !request.step.is_editing() || (request.is_retry && has_frontier) {
            return Some(Tier::Frontier);
        }
        fleet.requested_tier.or(request.tier).or(request.hints.tier)
    }

    pub fn get_tier(&self) -> Tier {
        self.find_requested_tier().unwrap_or_default()
    }
}
