//! Converts `WaveInputs` to the values that the driver takes.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    checks::ResolvedChecks, inputs::WaveInputs, sandbox_inputs::get_sandbox_level, ship_dependencies::apply_ship_holds,
};
use crate::{
    backlog::Backlog,
    config::options::RunOptions,
    driver::{self, BacklogWatcher, EffectOptions},
    model::{Result, Sha},
    repo::{Repo, WaveBranch},
    sandbox::{Sandbox, SandboxInputs, SandboxLevel},
};

pub(super) fn build_effect_options(inputs: &WaveInputs, checks: &ResolvedChecks, now: Timestamp) -> EffectOptions {
    EffectOptions {
        flags: RunOptions::clone(&inputs.options),
        verify: checks.verify.clone(),
        plan: inputs.plan.clone(),
        mcp_servers: inputs.mcp_servers.entries.clone(),
        base_source: get_base_source(inputs),
        started_at: now,
    }
}

/// What selected the base branch, in the terms of the Graphban protocol.
fn get_base_source(WaveInputs { options, server, services, .. }: &WaveInputs) -> &'static str {
    if options.delivery.base.is_some() {
        "flag"
    } else if server.as_ref().is_some_and(|server| server.base_branch().is_some()) {
        "gitops"
    } else if options.uses_pull_requests() && services.remote().is_some() {
        "remote_default"
    } else {
        "head"
    }
}

pub(super) fn create_sandbox(inputs: &WaveInputs, repo: &Repo, base: &Sha) -> Result<Sandbox> {
    let WaveInputs { options, fleet, sandbox, .. } = inputs;
    let sandbox_inputs = SandboxInputs {
        variables: &options.location.variables,
        pass_env: &options.sandbox.pass_env,
        passed_variables: fleet.passed_variables(),
        level: get_sandbox_level(&options.sandbox),
        extra_paths: sandbox.extra_paths.clone(),
        secret_files: options.scope.seats_file.iter().chain(fleet.token_files()).cloned().collect(),
        stubs: sandbox.stubs.clone(),
    };
    driver::create_sandbox(sandbox_inputs, repo, base, &sandbox.workspace)
}

/// `None` unless the wave runs a backlog file.
pub(super) fn build_backlog_watcher(inputs: &WaveInputs, repo: &Repo) -> Option<BacklogWatcher> {
    let backlog = inputs.project.backlog.clone().filter(|_| inputs.plan.is_none())?;
    let (options, watched_repo) = (inputs.options.clone(), repo.clone());
    let read_items = move |backlog: &Backlog| {
        let mut items = Vec::from_iter(backlog.read_items(options.scope.prd.as_deref())?.into_iter().map(Arc::new));
        apply_ship_holds(&options, &watched_repo, &mut items).map(|()| items)
    };
    Some(BacklogWatcher::new(backlog, inputs.project.backlog_fingerprint.clone(), repo, Box::new(read_items)))
}

/// Returns the notices that a wave starts with: a summary line, then `notices`, then the wave's settings.
pub(super) fn describe_wave(
    inputs: &WaveInputs,
    wave_branch: &WaveBranch,
    source_name: &str,
    mut notices: Vec<String>,
    checks: ResolvedChecks,
) -> Vec<String> {
    let destination = match inputs.options.uses_pull_requests() {
        true => "with a branch for each item".to_owned(),
        false => format!("to land on {}", wave_branch.branch()),
    };
    notices.insert(0, format!("building on {}, {destination}, from {source_name}", wave_branch.base()));
    notices.extend(inputs.options.is_pushing().then(|| inputs.services.describe_delivery()));
    notices.extend(checks.notices);
    let level = get_sandbox_level(&inputs.options.sandbox);
    notices.extend((level != SandboxLevel::Full).then(|| level.to_string()));
    notices.push(format!("slots and logs are in {}", inputs.sandbox.workspace.display()));
    notices
}
