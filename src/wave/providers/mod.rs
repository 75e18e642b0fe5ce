//! Which provider runs each job, and what a vendor's error means for its account.

mod pool;
pub mod routing;

pub(super) use self::pool::{HealthChange, JudgeStatus, ProviderPool, RoutingOutcome};
