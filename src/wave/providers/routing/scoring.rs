//! Selects the matrix rows for a job, applies the project's token caps, and scores the rows.

use std::cmp::Reverse;

use super::resolver::{RouteOption, RouteResolver};
use crate::model::{Axis, CostClass, MatrixRow, Measurement, TokenCount, VerificationStatus};

/// A measurement with fewer samples is ignored.
const MIN_SAMPLES: u64 = 5;
/// A profile's mix is ignored until there are this many attempts.
const MIN_ATTEMPTS: u64 = 3;

impl<'a> RouteResolver<'a> {
    pub(super) fn list_matrix_rows(&self) -> Vec<&'a MatrixRow> {
        let (matrix, tier) = (&self.fleet.matrix, self.get_tier());
        let iter_tier_rows = || matrix.rows.iter().filter(move |row| row.tier == tier);
        let is_overridden = |row: &MatrixRow| {
            let pinned = matrix.preferences.tier_map.get(&(row.harness.clone(), tier));
            let has_row = iter_tier_rows().any(|other| other.harness == row.harness && other.model.as_ref() == pinned);
            pinned.is_some() && has_row && row.model.as_ref() != pinned
        };
        let matches_lane = |row: &MatrixRow| {
            row.lane.is_none() || self.request.hints.lane.is_none() || row.lane == self.request.hints.lane
        };
        iter_tier_rows().filter(|row| matches_lane(row) && !is_overridden(row)).collect()
    }

    fn find_measurement(&self, option: &RouteOption<'_>, axis: Axis) -> Option<f64> {
        let (selection, hints) = (&option.choice.selection, &self.request.hints);
        let vendors = [option.row.and_then(|row| row.vendor.as_ref()), Some(&selection.vendor)];
        let lane = hints.lane.as_ref().or(option.row.and_then(|row| row.lane.as_ref()));
        let applies = |measurement: &&Measurement| {
            (measurement.axis, &measurement.model) == (axis, &selection.model)
                && measurement.samples >= MIN_SAMPLES
                && vendors.contains(&Some(&measurement.vendor))
                && measurement.lane.as_ref().is_none_or(|value| Some(value) == lane)
                && measurement.tier.is_none_or(|value| value == selection.tier)
                && measurement.capability.as_ref().is_none_or(|value| hints.capabilities.contains(value))
        };
        let measurements = self.fleet.matrix.preferences.measurements.iter();
        measurements.filter(applies).min_by_key(|measurement| measurement.distance).map(|measurement| measurement.value)
    }

    /// Why a token cap rejects `option`. A matrix row without a measured cost cannot be shown to fit.
    pub(super) fn check_token_caps(&self, option: &RouteOption<'_>) -> Option<String> {
        let (policy, hints) = (&self.fleet.matrix.preferences.policy, &self.request.hints);
        let remaining = [
            policy.tokens_per_attempt,
            policy.tokens_per_item.map(|cap| cap.saturating_sub(hints.item_tokens)),
            policy.tokens_per_period.map(|cap| cap.saturating_sub(hints.period_tokens)),
        ];
        let remaining = remaining.into_iter().flatten().min().filter(|_| self.request.step.is_editing())?;
        match self.find_measurement(option, Axis::Tokens).map(|tokens| tokens as u64) {
            _ if remaining == 0 => Some("has no tokens left under the project's token cap".into()),
            None => option.row.map(|_| "has no measured cost to compare with the project's token cap".into()),
            Some(expected) => (expected > remaining).then(|| {
                format!(
                    "is expected to use {} tokens, but the project's cap leaves {}",
                    TokenCount(expected),
                    TokenCount(remaining)
                )
            }),
        }
    }

    /// Scores and sorts `options`. They have passed every filter, so that a row which cannot run changes no score.
    pub(super) fn rank_options(&self, options: &mut [RouteOption<'a>]) {
        let profile = self.fleet.matrix.preferences.profile.as_ref();
        let weights =
            profile.map(|profile| &profile.weights).filter(|weights| weights.values().any(|&weight| weight > 0.0));
        let weight =
            |axis: &str| weights.map_or(1.0, |weights| weights.get(axis).map_or(0.0, |weight| weight.max(0.0)));
        // Measured costs are comparable only with each other.
        let costs: Option<Vec<f64>> =
            options.iter().map(|option| self.find_measurement(option, Axis::Tokens)).collect();
        let min_cost = costs.iter().flatten().copied().reduce(f64::min).filter(|&min_cost| min_cost > 0.0);
        for (index, option) in options.iter_mut().enumerate() {
            let class_score = match option.row.map(|row| row.cost_class) {
                Some(CostClass::Local) => 1.0,
                Some(CostClass::Cheap) => 0.6,
                _ => 0.2,
            };
            let axes = [
                (
                    "cost",
                    Some(min_cost.zip(costs.as_ref()).map_or(class_score, |(min_cost, costs)| min_cost / costs[index])),
                ),
                ("locality", Some(f64::from(option.is_local()))),
                ("quality", self.find_measurement(option, Axis::Quality)),
                ("latency", self.find_measurement(option, Axis::Latency)),
            ];
            let sum: f64 = axes.iter().map(|(axis, value)| weight(axis) * value.unwrap_or(0.0)).sum();
            let total: f64 = axes.iter().map(|(axis, _)| weight(axis)).sum();
            option.choice.score = Some((sum / total * 1000.0).round() / 1000.0);
            option.choice.axes = axes.map(|(axis, value)| (axis.to_owned(), value)).into();
        }
        options.sort_by_cached_key(|RouteOption { row, choice, .. }| {
            let row = (*row)?;
            let to_sort_key = |value: f64| Reverse((value * 1000.0).round() as i64);
            let profile_position =
                profile.and_then(|profile| profile.defaults.iter().position(|harness| *harness == row.harness));
            let is_unverified = row.status != VerificationStatus::Verified;
            Some((
                to_sort_key(self.get_mix_shortfall(row)),
                choice.score.map(to_sort_key),
                is_unverified,
                profile_position,
                row.order,
            ))
        });
    }

    /// The target fraction of attempts for the row's harness, minus its actual fraction.
    fn get_mix_shortfall(&self, row: &MatrixRow) -> f64 {
        let attempts = &self.request.hints.attempts;
        let total: u64 = attempts.values().sum();
        let profile = self.fleet.matrix.preferences.profile.as_ref();
        profile.filter(|profile| !profile.mix.is_empty() && total >= MIN_ATTEMPTS).map_or(0.0, |profile| {
            let actual_share = attempts.get(&row.harness).map_or(0.0, |&count| count as f64 / total as f64);
            profile.mix.get(&row.harness).unwrap_or(&0.0) - actual_share
        })
    }
}
