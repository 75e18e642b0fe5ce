//! The usage limits, warnings and errors that vendors report for an account.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ProviderErrorKind;

/// The latest limit, warning or error that a vendor reported for an account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProviderHealth {
    #[serde(flatten)]
    pub state: HealthState,
    pub evidence: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub at: Timestamp,
    /// The fingerprint of the credential that was in use.
    pub fingerprint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum HealthState {
    /// If `is_persistent`, it stays disabled until `gbfleet fleet enable`.
    #[serde(rename = "off")]
    Disabled {
        class: ProviderErrorKind,
        #[serde(rename = "lasts")]
        is_persistent: bool,
    },
    /// Not used before `until`. `resets_at` is the reset time that the vendor reported.
    #[serde(rename = "cooling")]
    RateLimited {
        #[schemars(with = "String", extend("format" = "date-time"))]
        until: Timestamp,
        #[schemars(with = "Option<String>", extend("format" = "date-time"))]
        resets_at: Option<Timestamp>,
    },
    Warned {
        #[schemars(with = "String", extend("format" = "date-time"))]
        until: Timestamp,
    },
}

impl ProviderHealth {
    pub fn is_active_at(&self, now: Timestamp) -> bool {
        match self.state {
            HealthState::Disabled { .. } => true,
            HealthState::RateLimited { until, .. } | HealthState::Warned { until } => now < until,
        }
    }

    /// A predicate to print after `account_key`.
    pub fn describe_state(&self, account_key: &str) -> String {
        let evidence = &self.evidence;
        match self.state {
            HealthState::Disabled { class, is_persistent } => {
                let remedy = match class {
                    ProviderErrorKind::Billing => "Add credit to the billed account",
                    _ => "Log in again, or correct its API key",
                };
                let enable = if is_persistent {
                    format!(", then run `gbfleet fleet enable {account_key}`")
                } else {
                    String::new()
                };
                format!("is disabled after the error \"{evidence}\". {remedy}{enable}")
            }
            HealthState::RateLimited { resets_at: Some(at), .. } => {
                format!("reported \"{evidence}\". The limit resets at {at:.0}")
            }
            HealthState::RateLimited { until, .. } => {
                format!("reported \"{evidence}\" with no reset time, and is not used until {until:.0}")
            }
            HealthState::Warned { .. } => format!("is near a usage limit: {evidence}"),
        }
    }
}
