//! Statistics per provider and model, for `gbfleet stats`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    format::{format_seconds, format_tokens},
    styled_line::{LineStyle, StyledLine},
};
use crate::model::{PastJob, REPORT_SCHEMA_VERSION, UsageTotals};

#[derive(Clone, Debug, Default, Serialize)]
struct ModelStats {
    provider: String,
    model: Option<String>,
    /// The total of all its jobs, including reviews.
    #[serde(flatten)]
    usage: UsageTotals,
    /// The number of items whose accepted build it produced.
    landed: usize,
    /// The number of items whose first judged build it produced, and the fraction of those that were accepted.
    first_tries: usize,
    first_try_rate: Option<f64>,
    /// Medians over its landed items, each summed over all jobs. Items with unreported usage have no token sample.
    tokens_to_landing: Option<u64>,
    seconds_to_landing: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProviderStats {
    schema: u32,
    since: Option<Timestamp>,
    models: Vec<ModelStats>,
}

#[derive(Default)]
struct ModelSamples {
    usage: UsageTotals,
    first_tries: Vec<bool>,
    tokens: Vec<u64>,
    millis: Vec<u64>,
}

fn compute_median(mut values: Vec<u64>) -> Option<u64> {
    values.sort_unstable();
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl ProviderStats {
    /// `jobs` must be sorted oldest first.
    pub fn from_jobs(jobs: &[PastJob]) -> Self {
        let get_model_key = |job: &PastJob| (job.selection.provider.clone(), job.selection.model.clone());
        let (mut models, mut items) = (BTreeMap::<_, ModelSamples>::new(), BTreeMap::<_, Vec<&PastJob>>::new());
        for job in jobs.iter().filter(|job| job.is_charged) {
            models.entry(get_model_key(job)).or_default().usage.add_job(job.reported_tokens, job.cost_usd);
            items.entry((&job.wave, &job.item, &job.title)).or_default().push(job);
        }
        for mut rest in items.values().map(Vec::as_slice) {
            // An item that is reopened after it lands starts a new cycle.
            while let Some((first, (accepted, _))) = rest.iter().find_map(|job| Some((job, job.judged?))) {
                models.entry(get_model_key(first)).or_default().first_tries.push(accepted);
                let find_landing =
                    |(index, job): (usize, &&PastJob)| Some((index, job.judged.filter(|verdict| verdict.0)?.1));
                let Some((index, landed_at)) = rest.iter().enumerate().find_map(find_landing) else { break };
                let review_count = rest[index + 1..].iter().take_while(|job| !job.step.is_editing()).count();
                let (cycle, later) = rest.split_at(index + 1 + review_count);
                let samples = models.entry(get_model_key(cycle[index])).or_default();
                samples.millis.push(landed_at.duration_since(cycle[0].started_at).as_millis().max(0) as u64);
                let tokens = cycle.iter().try_fold(0u64, |sum, job| Some(sum.saturating_add(job.reported_tokens?)));
                samples.tokens.extend(tokens);
                rest = later;
            }
        }
        let build_row = |((provider, model), ModelSamples { usage, first_tries, tokens, millis })| ModelStats {
            provider,
            model,
            usage,
            landed: millis.len(),
            first_tries: first_tries.len(),
            first_try_rate: (!first_tries.is_empty())
                .then(|| first_tries.iter().filter(|&&accepted| accepted).count() as f64 / first_tries.len() as f64),
            tokens_to_landing: compute_median(tokens),
            seconds_to_landing: compute_median(millis).map(|millis| millis as f64 / 1e3),
        };
        Self {
            schema: REPORT_SCHEMA_VERSION,
            since: jobs.first().map(|job| job.started_at),
            models: models.into_iter().map(build_row).collect(),
        }
    }

    pub fn render_lines(&self) -> Vec<StyledLine> {
        if self.models.is_empty() {
            return vec![StyledLine::plain("No job has ended in this repository.")];
        }
        let format_name =
            |row: &ModelStats| row.provider.clone() + &row.model.as_ref().map_or_default(|model| format!(":{model}"));
        let width = self.models.iter().map(|row| format_name(row).chars().count()).max().unwrap_or(0).max(8);
        let render_row = |style, [name, jobs, tokens, landed, rate, per_item, time]: [String; 7]| {
            let text = format!("{name:<width$} {jobs:>6} {tokens:>8} {landed:>6} {rate:>12} {per_item:>11} {time:>9}");
            StyledLine::new(style, text)
        };
        let headers = ["Provider", "Jobs", "Tokens", "Landed", "First try", "Tokens/item", "Time/item"];
        let mut lines = vec![render_row(LineStyle::Heading, headers.map(Into::into))];
        for row in &self.models {
            let is_partial = row.usage.unreported > 0 && row.usage.tokens.is_some();
            let cells = [
                format_name(row),
                row.usage.jobs.to_string(),
                format_tokens(row.usage.tokens) + if is_partial { "+" } else { "" },
                row.landed.to_string(),
                row.first_try_rate.map_or("-".into(), |rate| format!("{:.0}% of {}", rate * 100.0, row.first_tries)),
                format_tokens(row.tokens_to_landing),
                row.seconds_to_landing.map_or("-".into(), format_seconds),
            ];
            lines.push(render_row(LineStyle::Plain, cells));
        }
        lines
            .push(StyledLine::faint("Per item: the median, from first job to landing. - unknown, + partly unreported"));
        lines
    }
}
