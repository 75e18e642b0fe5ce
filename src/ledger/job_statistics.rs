//! Aggregates over past jobs: token totals for budgets, and model measurements for routing.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::database::Database;
use crate::model::{Axis, Measurement, ProviderSelection, Result};

const MAX_MEASURED_BUILDS: i64 = 500;
/// The mean build duration that gives a latency score of 0.5.
const REFERENCE_BUILD_SECONDS: f64 = 600.0;

impl Database {
    pub async fn sum_tokens_since(&self, since: Timestamp) -> Result<u64> {
        let query = sqlx::query_scalar("SELECT tokens FROM jobs WHERE ended_at > $1 AND tokens IS NOT NULL");
        let tokens: Vec<i64> = query.bind(since.as_millisecond()).fetch_all(self.pool()).await?;
        Ok(tokens.into_iter().fold(0, |sum, tokens| sum.saturating_add(tokens as u64)))
    }

    /// Sums the tokens that supervisor `pid` charged for the jobs of `wave` that ended at `since` or later.
    pub(crate) async fn sum_supervisor_spend(&self, wave: &str, pid: i64, since: Timestamp) -> Result<u64> {
        let query = sqlx::query_scalar(
            "SELECT tokens FROM jobs WHERE ended_at >= $1 AND tokens IS NOT NULL
             AND run IN (SELECT id FROM runs WHERE wave = $2 AND pid = $3)",
        );
        let tokens: Vec<i64> = query.bind(since.as_millisecond()).bind(wave).bind(pid).fetch_all(self.pool()).await?;
        Ok(tokens.into_iter().fold(0, |sum, tokens| sum.saturating_add(tokens as u64)))
    }

    /// For each model, measures the acceptance rate and the latency of its recent builds.
    pub async fn compute_model_measures(&self) -> Result<Vec<Measurement>> {
        let query = sqlx::query_as(
            "SELECT pick, accepted, ended_at - started_at FROM jobs
             WHERE accepted IS NOT NULL AND ended_at IS NOT NULL ORDER BY id DESC LIMIT $1",
        );
        let builds: Vec<(String, i64, i64)> = query.bind(MAX_MEASURED_BUILDS).fetch_all(self.pool()).await?;
        let mut totals: BTreeMap<(String, Option<String>), (u64, i64, i64)> = BTreeMap::new();
        for (selection_json, accepted, millis) in builds {
            let ProviderSelection { vendor, model, .. } = serde_json::from_str(&selection_json).unwrap_or_default();
            let sum = totals.entry((vendor, model)).or_default();
            *sum = (sum.0 + 1, sum.1 + accepted, sum.2 + millis.max(0));
        }
        let mut measurements = Vec::new();
        for ((vendor, model), (samples, accepted, millis)) in totals {
            let seconds = millis as f64 / 1000.0 / samples as f64;
            let values = [
                (Axis::Quality, accepted as f64 / samples as f64),
                (Axis::Latency, REFERENCE_BUILD_SECONDS / (REFERENCE_BUILD_SECONDS + seconds)),
            ];
            measurements.extend(values.map(|(axis, value)| {
                let (vendor, model) = (vendor.clone(), model.clone());
                Measurement {
                    vendor,
                    model,
                    lane: None,
                    tier: None,
                    capability: None,
                    distance: 0,
                    axis,
                    value,
                    samples,
                }
            }));
        }
        Ok(measurements)
    }
}
