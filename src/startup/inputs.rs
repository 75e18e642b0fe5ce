//! Phase 1 of start-up: validates the options and reads every input. It takes no lock and writes nothing.

use jiff::Timestamp;

use super::{
    base_branch::resolve_remote,
    budget::BudgetPolicy,
    item_source::{connect_scoped_server, open_issue_source, read_seats},
    project_inputs::{ProjectInputs, discover_repo, read_project},
    sandbox_inputs::{ResolvedSandbox, resolve_sandbox},
    shared_wave::resolve_shared_wave,
    ship_dependencies::apply_ship_holds,
    validate::{ValidatedOptions, validate_forge, validate_options},
};
use crate::{
    backlog::{Backlog, PlanRequest},
    cluster::DatabaseUrl,
    config::{
        mcp_servers::{SharedServers, select_shared_servers},
        options::RunOptions,
    },
    driver::RemoteServices,
    fleet::{ResolvedFleet, resolve_fleet},
    model::{Error, Fleet, Provider, Result, SeatLine},
    source::{IssueSource, graphban::GraphbanServer},
};

/// Which requirements `resolve_inputs` checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Run,
    /// A dry run starts no agent and pushes nothing, so it needs no installed CLI, login, MCP server or remote.
    DryRun,
}

pub(super) struct WaveInputs {
    pub(super) options: ValidatedOptions,
    /// Set for `gbfleet plan`.
    pub(super) plan: Option<PlanRequest>,
    pub(super) project: ProjectInputs,
    /// The shared ledger, and the wave's name in it.
    pub(super) shared_wave: Option<(DatabaseUrl, String)>,
    pub(super) fleet: ResolvedFleet,
    /// Only in a dry run: why the configured fleet cannot build. `fleet` then has one generic provider.
    pub(super) fleet_error: Option<Error>,
    pub(super) sandbox: ResolvedSandbox,
    pub(super) mcp_servers: SharedServers,
    pub(super) seats: Vec<SeatLine>,
    pub(super) server: Option<GraphbanServer>,
    pub(super) issue_source: Option<Box<dyn IssueSource>>,
    pub(super) services: RemoteServices,
    /// Notices about uncommitted changes.
    pub(super) checkout_notices: Vec<String>,
}

impl WaveInputs {
    /// The name of the item source in notices.
    pub fn describe_source(&self) -> String {
        match (&self.options.location.issue_query, &self.server) {
            (Some(query), _) => query.to_string(),
            (None, Some(server)) => server.describe_server(),
            (None, None) => self.project.backlog.as_ref().map_or_default(|backlog| backlog.name().to_owned()),
        }
    }
}

pub(super) async fn resolve_inputs(
    options: RunOptions,
    plan: Option<PlanRequest>,
    purpose: Purpose,
    now: Timestamp,
) -> Result<WaveInputs> {
    let options = validate_options(options)?;
    let project = read_wave_project(&options, plan.as_ref())?;
    let (repo, location, is_run) = (&project.repo, &options.location, purpose == Purpose::Run);
    let shared_wave = resolve_shared_wave(location, &project)?;
    let remote =
        if is_run { resolve_remote(&options, repo)? } else { repo.find_remote().filter(|_| options.is_pushing()) };
    let fleet = resolve_fleet(&options.fleet, &options.sandbox.pass_env, Some(repo.root()), &location.variables, now);
    let (mut fleet, fleet_error) = match purpose {
        Purpose::Run => (fleet?, None),
        Purpose::DryRun => match fleet.and_then(|fleet| fleet.require_builder(now).map(|()| fleet)) {
            Err(error) if !options.fleet.agent.is_specified() => {
                (ResolvedFleet::without_agents(Fleet::new(vec![Provider::with_name("any")]))?, Some(error))
            }
            fleet => (fleet?, None),
        },
    };
    BudgetPolicy::new(options.limits.tokens, &fleet, 0).compute_limits()?;
    let sandbox = resolve_sandbox(&options, repo)?;
    let mcp_servers = match purpose {
        Purpose::Run => select_shared_servers(repo.root(), &options.sandbox.mcp_servers, &location.variables)?,
        Purpose::DryRun => SharedServers::default(),
    };
    let seats = read_seats(&options)?;
    let server = connect_scoped_server(&options).await?;
    let issue_source = open_issue_source(location, repo, options.scope.prd.as_deref()).await?;
    // The credential probe, forge discovery and the git checks each start processes, so they run in parallel.
    let (checkout_notices, services) = std::thread::scope(|scope| {
        scope.spawn(|| is_run.then(|| fleet.probe_credentials(&location.variables)));
        let services = scope.spawn(|| RemoteServices::new(remote, &location.variables));
        let git_version = is_run.then(|| repo.check_git_version()).transpose();
        let notices = git_version.and_then(|_| project.describe_uncommitted_changes(&options));
        (notices, services.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    if is_run {
        fleet.require_builder(now)?;
    }
    validate_forge(&options, &services, server.as_ref())?;
    Ok(WaveInputs {
        checkout_notices: checkout_notices?,
        options,
        plan,
        project,
        shared_wave,
        fleet,
        fleet_error,
        sandbox,
        mcp_servers,
        seats,
        server,
        issue_source,
        services,
    })
}

/// Validates the repository's history, git identity and branch names, and reads its items with their cross-ship holds.
fn read_wave_project(options: &RunOptions, plan: Option<&PlanRequest>) -> Result<ProjectInputs> {
    let repo = discover_repo(&options.location)?;
    repo.check_has_commits()?;
    repo.require_identity()?;
    repo.check_branch_names()?;
    if let Some(plan) = plan {
        return ProjectInputs::from_plan(repo, plan);
    }
    let mut project = read_project(&options.location, repo, options.scope.prd.as_deref())?;
    apply_ship_holds(options, &project.repo, &mut project.items)?;
    project.backlog.iter().try_for_each(Backlog::check_database_tool).map(|()| project)
}
