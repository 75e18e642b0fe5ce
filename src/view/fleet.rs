//! Formats a fleet and a routing decision for `gbfleet fleet`.

use std::fmt::Write;

use crate::{
    model::{Fleet, HealthState, RouteTarget, RoutingResolution, format_account_key, to_wire_name},
    util::text::sanitize_text,
};

pub fn format_fleet(fleet: &Fleet) -> String {
    let mut rows = vec![["PROVIDER", "VIA", "STATE", "DEFAULT", "BILLING", "FINGERPRINT", "MODELS"].map(String::from)];
    let mut notes = Vec::new();
    let accounts =
        fleet.providers.iter().flat_map(|provider| provider.accounts.iter().map(move |account| (provider, account)));
    for (provider, account) in accounts {
        let name = format_account_key(&provider.name, account.account.as_deref());
        let health = fleet.health.get(&name);
        let state = match (health.map(|health| health.state), &account.unusable_reason) {
            _ if !provider.is_enabled => "disabled",
            (_, Some(_)) => "unusable",
            (Some(HealthState::Disabled { .. }), _) => "auto-off",
            (Some(HealthState::RateLimited { .. }), _) => "cooling",
            (Some(HealthState::Warned { .. }), _) => "warned",
            (None, None) => "ready",
        };
        let note = match &account.unusable_reason {
            Some(reason) => Some(format!("cannot run: {reason}")),
            None => health.map(|health| health.describe_state(&name)),
        };
        notes.extend(note.filter(|_| provider.is_enabled).map(|note| format!("{name} {note}")));
        let tiers = provider.models.iter().map(|(tier, model)| format!("{}={model}", to_wire_name(tier)));
        rows.push([
            name,
            if provider.is_api { "api".into() } else { provider.adapter.clone() },
            state.into(),
            if provider.is_default { "yes" } else { "no" }.into(),
            if account.is_subscription { "subscription" } else { "-" }.into(),
            account.fingerprint.clone().unwrap_or("-".into()),
            provider.model.iter().cloned().chain(tiers).collect::<Vec<_>>().join(" "),
        ]);
    }
    let mut text = format_table(&rows);
    let routing = &fleet.routing;
    let rules = routing.steps.iter().map(|(step, targets)| (to_wire_name(step), targets));
    let rules = rules.chain(routing.kinds.iter().map(|(kind, targets)| (to_wire_name(kind), targets)));
    for (rule, targets) in rules.chain(routing.tiers.iter().map(|(tier, targets)| (to_wire_name(tier), targets))) {
        let targets = Vec::from_iter(targets.iter().map(RouteTarget::to_string)).join(", then ");
        notes.push(format!("{rule} goes to {targets}"));
    }
    notes.iter().for_each(|note| _ = writeln!(text, "{note}"));
    sanitize_text(&text)
}

/// Pads each column to its widest cell.
fn format_table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let format_row = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(format_row).collect()
}

pub fn format_resolution(resolution: &RoutingResolution) -> String {
    let RoutingResolution { step, tier, kind, ranking, filter_results, .. } = resolution;
    let mut text = format!("step {}, kind {}, tier {}\n", step.as_str(), to_wire_name(kind), to_wire_name(tier));
    for (index, choice) in ranking.iter().enumerate() {
        let prefix = if index == 0 { "goes to" } else { "   then" };
        text += &format!("{prefix} {}, by {}", choice.selection.format_with_billing(), choice.source);
        let format_axis = |(name, value): (&String, &Option<f64>)| {
            value.map_or(format!("{name} unmeasured"), |score| format!("{name} {score:.2}"))
        };
        let axes: Vec<String> = choice.axes.iter().map(format_axis).collect();
        text.extend(choice.score.map(|score| format!(", score {score} ({})", axes.join(", "))));
        text.extend(choice.note.as_ref().map(|note| format!("; {note}")));
        text.push('\n');
    }
    for result in filter_results {
        let filter = to_wire_name(result.filter);
        text.extend(
            result.dropped.iter().map(|(choice, reason)| format!("dropped at `{filter}`: {choice} {reason}\n")),
        );
    }
    text.extend(resolution.emptied_by.map(|filter| format!("no provider is left after `{}`\n", to_wire_name(filter))));
    sanitize_text(&text)
}
