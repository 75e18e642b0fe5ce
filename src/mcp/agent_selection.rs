//! Selects the agent for a `spawn` call. It uses a wave's routing, and the call's inputs override the server's flags.

use std::path::Path;

use jiff::Timestamp;
use serde_json::Value;

use super::inputs::SpawnInput;
use crate::{
    config::{
        options::{AgentOptions, FleetOptions, RunOptions},
        units,
    },
    fleet::{AgentCommand, AgentSettings, resolve_fleet},
    model::{Error, Result, RoutingHints, RoutingResolution, Step, from_wire_name},
    startup,
    wave::routing::{self, ProviderStatus, RoutingRequest},
};

/// Returns the fleet options for a new wave, the child's command, and a resolution with a non-empty ranking.
pub(super) async fn select_agent(
    options: &RunOptions,
    root: &Path,
    input: &SpawnInput,
) -> Result<(FleetOptions, AgentCommand, RoutingResolution)> {
    let (variables, now) = (&options.location.variables, Timestamp::now());
    let mut fleet_options = override_fleet_options(&options.fleet, input)?;
    let mut resolved = resolve_fleet(&fleet_options, &options.sandbox.pass_env, Some(root), variables, now)?;
    tokio::task::block_in_place(|| resolved.probe_credentials(variables));
    if let Some(server) = startup::connect_server(&options.location).await? {
        resolved.matrix_mut().preferences = server.load_preferences().await?;
    }
    if input.adapter.is_some() {
        resolved.matrix_mut().rows.clear();
    }
    let hints = RoutingHints { lane: input.lane.clone().filter(|lane| lane != "any"), ..RoutingHints::default() };
    let request = RoutingRequest { hints, ..RoutingRequest::new(Step::Build) };
    let resolution =
        routing::resolve_route(resolved.fleet(), &ProviderStatus::from_fleet(resolved.fleet()), &request, now);
    let build_error = || Error::config(resolution.explain_empty_ranking(), "Pass adapter and model");
    let selection = &resolution.ranking.first().ok_or_else(build_error)?.selection;
    let command = override_agent_command(resolved.get_agent_command(selection)?, input)?;
    if fleet_options.agent.command.is_empty() {
        fleet_options.agent.adapter = Some(selection.provider.clone());
    }
    Ok((fleet_options, command, resolution))
}

fn override_fleet_options(defaults: &FleetOptions, input: &SpawnInput) -> Result<FleetOptions> {
    let parse_tier = |tier: &String| {
        from_wire_name(tier)
            .ok_or_else(|| Error::config(format_args!("unknown tier {tier:?}"), "Pass cheap or frontier"))
    };
    let tier = input.tier.as_ref().map(parse_tier).transpose()?;
    let agent = &defaults.agent;
    let is_default_agent = input.adapter.is_none() || input.adapter == agent.adapter || !agent.command.is_empty();
    Ok(FleetOptions {
        agent: AgentOptions {
            adapter: input.adapter.clone().or_else(|| agent.adapter.clone()),
            model: input.model.clone().or_else(|| agent.model.clone().filter(|_| is_default_agent)),
            ..if is_default_agent { agent.clone() } else { AgentOptions::default() }
        },
        tiers: if input.adapter.is_some() { Vec::new() } else { defaults.tiers.clone() },
        requested_tier: tier.or(defaults.requested_tier),
        allows_any_cli: tier.is_some() || defaults.allows_any_cli,
        ..defaults.clone()
    })
}

fn override_agent_command(command: AgentCommand, input: &SpawnInput) -> Result<AgentCommand> {
    let parse_count = |name: &str, value: &Option<Value>| {
        let text = value.as_ref().map(|value| value.as_str().map_or(value.to_string(), Into::into));
        let count = text.map(|text| units::parse_token_count(&text)).transpose();
        count.map_err(|_| Error::config(format_args!("invalid value for {name}"), "Pass an integer"))
    };
    let wall_clock = input.child_wall_clock.map(|seconds| units::parse_duration(&seconds.to_string())).transpose();
    let defaults = command.settings().clone();
    Ok(command.with_settings(AgentSettings {
        fallback_model: input.fallback_model.clone(),
        effort: input.effort.clone().or(defaults.effort.clone()),
        max_turns: parse_count("turns", &input.turns)?.and_then(|turns| turns.try_into().ok()).or(defaults.max_turns),
        context_window: parse_count("window", &input.window)?.or(defaults.context_window),
        debug: input.debug || defaults.debug,
        wall_clock: wall_clock.map_err(|hint| Error::config("child_wall_clock is out of range", hint))?,
        ..defaults
    }))
}
