//! Phase 2 of start-up: takes the lock, opens the ledgers and the item source, and recovers earlier work.
//!
//! The order of the steps in `WaveOpener::open_wave` is the order of their side effects.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, sync::Arc};

use jiff::Timestamp;

use super::{
    backlog_renames,
    base_branch::BaseQuery,
    budget::{BudgetPolicy, DAILY_BUDGET_WINDOW},
    checks::{ResolvedChecks, resolve_checks},
    driver_inputs::{build_backlog_watcher, build_effect_options, create_sandbox, describe_wave},
    initial_state::{RepoStateLoader, load_stored_state, record_completion_marks},
    inputs::WaveInputs,
    item_source::load_routing_preferences,
    sandbox_inputs::resolve_copy_paths,
    validate::ResolvedValues,
    wave_secrets::build_wave_secrets,
};
use crate::{
    cluster::{self, ClusterClient, SharedLedger, SqlMember},
    config::options::RunMode,
    driver::{EffectResources, EffectRunners, OpenedWave, ResourceMonitor, SlotPool},
    gc::workspaces,
    ledger::{Database, MetadataKind, SupervisorLock},
    model::{Error, InitialState, PathContext, Result, Secrets, Sha, TokenCount},
    repo::{BranchStatus, DEFAULT_CACHE_DIRECTORIES, SlotConfig, WaveBranch, choose_base},
    source::{
        FileSource, ItemSource,
        graphban::{GraphbanOptions, GraphbanSource},
    },
    util::text::pluralize,
    view,
    wave::{SeatAllocation, Wave},
};

pub(super) async fn acquire_resources(mut inputs: WaveInputs, now: Timestamp) -> Result<OpenedWave> {
    let state_directory = inputs.project.repo.get_state_directory();
    let is_first_run = !Database::exists_in(&state_directory);
    if is_first_run {
        validate_base(&inputs)?;
    }
    let limits = &inputs.options.limits;
    let shared_ledger = match &inputs.shared_wave {
        Some((url, name)) => Some(SharedLedger::open_writable(url, name.clone(), limits.lease).await?),
        None => None,
    };
    let lock = SupervisorLock::acquire_lock(&state_directory)?;
    inputs.project.repo.clear_stale_locks();
    let database = Database::open_read_write(&state_directory).await?;
    let fleet_notices = inputs.fleet.describe_providers(!inputs.options.checks.no_review, now);
    let notices = [&fleet_notices[..], &inputs.checkout_notices, &inputs.mcp_servers.notices].concat();
    load_routing_preferences(&mut inputs.fleet, inputs.server.as_ref(), &database).await?;
    let local_spend = database.sum_tokens_since(now - DAILY_BUDGET_WINDOW).await?;
    let (repo, wave) = (&inputs.project.repo, &inputs.options.location.wave);
    let member = match shared_ledger {
        Some(ledger) => {
            Some(cluster::join_wave(ledger, repo, &database, wave, limits.round.clone(), limits.lease).await?)
        }
        None => None,
    };
    let opener = WaveOpener { inputs, database, member: member.clone(), notices };
    // On a first run, `validate_base` has already fetched the base.
    let result = opener.open_wave(lock, local_spend, !is_first_run, now).await;
    // Leave the shared wave on failure, so that other supervisors do not wait for this one's lease to expire.
    if let Some(member) = member.filter(|_| result.is_err()) {
        member.abandon_wave().await;
    }
    result
}

/// Rejects an invalid base, check or `--copy` path, so that a first run with bad flags creates no ledger.
fn validate_base(WaveInputs { options, project, server, services, .. }: &WaveInputs) -> Result<()> {
    let query = BaseQuery { may_fetch: true, ..BaseQuery::new(options, server.as_ref(), None) };
    let status = query.read_branch_status(project, services.remote())?;
    resolve_checks(options, project, &status)?;
    resolve_copy_paths(options, &project.repo, &status).map(drop)
}

/// The state of start-up after the repository's lock is taken.
struct WaveOpener {
    inputs: WaveInputs,
    database: Database,
    /// Set in a shared wave.
    member: Option<SqlMember>,
    notices: Vec<String>,
}

impl WaveOpener {
    async fn open_wave(
        mut self,
        lock: SupervisorLock,
        local_spend: u64,
        may_fetch: bool,
        now: Timestamp,
    ) -> Result<OpenedWave> {
        let mut budget = self.create_budget_policy(local_spend).await?;
        let token_limits = budget.compute_limits()?;
        let status = self.update_branch_status(may_fetch).await?;
        let checks = resolve_checks(&self.inputs.options, &self.inputs.project, &status)?;
        let slot_config = self.resolve_slot_config(&status, &checks)?;
        let secrets =
            build_wave_secrets(&self.inputs, &self.database, status.base_commit(), &slot_config.copies).await?;
        view::register_log_secrets(&secrets);
        let repo = self.inputs.project.repo.with_secrets(&secrets);
        self.prepare_workspace(&status).await?;
        let (wave, backlog_writer) = (&self.inputs.options.location.wave, self.inputs.project.get_backlog_writer());
        let wave_branch = Arc::new(WaveBranch::new(repo.clone(), wave, &status, backlog_writer, secrets.clone()));
        let (source_name, effect_options) =
            (self.inputs.describe_source(), build_effect_options(&self.inputs, &checks, now));
        let source = self.open_source(secrets).await?;
        let sandbox = create_sandbox(&self.inputs, &repo, status.base_commit())?;
        let slot_pool = SlotPool::new(self.inputs.sandbox.workspace.clone(), &repo, &sandbox);

        let mut state = self.load_stored_state(&*source).await?;
        let workspaces = workspaces::claim_workspaces(&self.database, &repo, &mut self.notices).await?;
        let orphaned_jobs = slot_pool.recover_slots(&workspaces, &mut state, &mut self.notices).await;
        self.load_repo_state(&status, &wave_branch, (&*source, &source_name), &mut state).await?;
        let cluster = self.member.clone().zip(self.inputs.services.clone_remote());
        let cluster = cluster
            .map(|(member, remote)| Arc::new(ClusterClient::from_member(member, Arc::clone(&wave_branch), remote)));
        let tip = self.update_wave_branch(&status, &wave_branch, cluster.as_deref(), &checks, &mut state).await?;

        let Self { inputs, database, notices, .. } = self;
        let leases = source.lease_service().filter(|_| inputs.options.mode != RunMode::Until);
        let seats = leases.map(|leases| leases.count_provided_seats());
        let values = ResolvedValues {
            wave_branch: &wave_branch,
            fleet: inputs.fleet.fleet().clone(),
            token_limits,
            seats: seats.map(|(bound, unbound_count)| SeatAllocation { bound, unbound_count }),
            has_verify_command: checks.verify.is_some(),
            has_remote: inputs.services.remote().is_some(),
            is_planning: inputs.plan.is_some(),
            is_dry_run: false,
        };
        let disks = [inputs.sandbox.workspace.clone(), repo.common_directory().to_owned()];
        Ok(OpenedWave {
            wave: Wave::new(inputs.options.build_wave_config(values, now), state, tip),
            notices: describe_wave(&inputs, &wave_branch, &source_name, notices, checks),
            backlog_watcher: build_backlog_watcher(&inputs, &repo),
            runners: EffectRunners::new(
                effect_options,
                EffectResources {
                    resource_monitor: ResourceMonitor::new(inputs.options.limits.get_headroom_bytes(), disks),
                    remote_services: inputs.services,
                    fleet: inputs.fleet,
                    wave_branch,
                    database,
                    source,
                    cluster,
                    sandbox,
                    slot_pool,
                    slot_config,
                },
            ),
            update_limits: Box::new(move |budgets, current| budget.update_limits(budgets, current)),
            orphaned_jobs,
            lock,
        })
    }

    /// `local_spend` is this clone's token usage in the last 24 hours. A shared wave adds the other clones'.
    async fn create_budget_policy(&mut self, local_spend: u64) -> Result<BudgetPolicy> {
        let spent_today = match &self.member {
            Some(member) => member.sum_daily_spend(local_spend).await?,
            None => local_spend,
        };
        let options = self.inputs.options.limits.tokens;
        self.notices.extend(options.daily_budget.map(|budget| {
            let (spent, budget) = (TokenCount(spent_today), TokenCount(budget));
            format!("{spent} of the daily budget of {budget} was spent in the last 24 hours")
        }));
        Ok(BudgetPolicy::new(options, &self.inputs.fleet, spent_today))
    }

    /// Synchronises the wave's branch with the remote, and compares it with the base.
    async fn update_branch_status(&mut self, may_fetch: bool) -> Result<BranchStatus> {
        let WaveInputs { options, project, server, services, .. } = &self.inputs;
        let (repo, wave, backlog) = (&project.repo, &*options.location.wave, project.get_backlog_writer());
        let stored_base = self.database.get_metadata(MetadataKind::Base, wave).await?;
        let query = BaseQuery { may_fetch, ..BaseQuery::new(options, server.as_ref(), stored_base.as_deref()) };
        if let Some((member, remote)) = self.member.as_ref().zip(services.clone_remote()) {
            let base = choose_base(repo, wave, query.named_base, query.stored_base)?;
            return cluster::update_remote_branch(member, repo, &remote, (wave, &base), backlog, &mut self.notices)
                .await;
        }
        let status = query.read_branch_status(project, services.remote())?;
        if let Some(remote) = services.remote().filter(|_| !options.uses_pull_requests()) {
            // The remote's base distinguishes a commit that this clone has not pulled from one that was dropped.
            remote.fetch_branches(&[status.base()])?;
            if repo.resume_wave(remote, &status, wave, &*backlog)? {
                return query.read_branch_status(project, None);
            }
        }
        Ok(status)
    }

    fn resolve_slot_config(&self, status: &BranchStatus, checks: &ResolvedChecks) -> Result<SlotConfig> {
        let WaveInputs { options, project, .. } = &self.inputs;
        let keep = project.config.keep.clone().unwrap_or_else(|| DEFAULT_CACHE_DIRECTORIES.map(Into::into).into());
        Ok(SlotConfig {
            keep,
            copies: resolve_copy_paths(options, &project.repo, status)?,
            setup: checks.setup.clone(),
        })
    }

    /// Creates the workspace, and stores its path, the base branch and whether the wave is shared.
    async fn prepare_workspace(&self, status: &BranchStatus) -> Result<()> {
        let (database, sandbox, wave) = (&self.database, &self.inputs.sandbox, &self.inputs.options.location.wave);
        DirBuilder::new().recursive(true).mode(0o700).create(&sandbox.workspace).with_path(&sandbox.workspace)?;
        sandbox.stubs.install_stubs()?;
        database.set_metadata(MetadataKind::Base, wave, status.base()).await?;
        match self.member {
            Some(_) => database.set_metadata(MetadataKind::SharedWave, wave, "").await?,
            None => database.delete_metadata(MetadataKind::SharedWave, wave).await?,
        }
        database.set_metadata(MetadataKind::Workspace, &sandbox.workspace.to_string_lossy(), "").await
    }

    /// Moves the server or the issue source out of `self.inputs`.
    async fn open_source(&mut self, secrets: Secrets) -> Result<Arc<dyn ItemSource>> {
        let WaveInputs { options, project, seats, server, issue_source, .. } = &mut self.inputs;
        match (server.take(), &project.backlog, issue_source.take()) {
            (Some(server), ..) => {
                let warning = server.project_warning();
                self.notices
                    .extend(warning.map(|text| format!("{text}; pass --project to confirm {}", server.project())));
                let options = GraphbanOptions {
                    wave: options.location.wave.clone(),
                    prd: options.scope.prd.clone(),
                    seats: seats.clone(),
                    can_mint_seats: options.mode == RunMode::Until,
                    secrets,
                };
                Ok(GraphbanSource::open_source(server, &self.database, options).await?)
            }
            (None, Some(backlog), _) => Ok(Arc::new(FileSource::new(backlog.clone(), project.items.clone()))),
            (None, None, Some(mut source)) => {
                source.set_secrets(secrets);
                Ok(Arc::from(source as Box<dyn ItemSource>))
            }
            (None, None, None) => Err(Error::internal("the wave has no backlog, server or issues")),
        }
    }

    async fn load_stored_state(&mut self, source: &dyn ItemSource) -> Result<InitialState> {
        let listing = source.list_items().await?;
        let state = load_stored_state(&self.database, &self.inputs.options.location.wave, listing).await?;
        for (line, id) in self.inputs.seats.iter().filter_map(|seat| Some((seat.line, seat.item.as_ref()?))) {
            if state.items.iter().all(|item| item.id != *id) {
                self.notices
                    .push(format!("the seat on line {line} is for {id}, which is not an open item of this project"));
            }
        }
        Ok(state)
    }

    /// Adds branches and landings to `state`, and marks the items that the base contains as done in `source`.
    async fn load_repo_state(
        &mut self,
        status: &BranchStatus,
        wave_branch: &WaveBranch,
        (source, source_name): (&dyn ItemSource, &str),
        state: &mut InitialState,
    ) -> Result<()> {
        let WaveInputs { options, project, plan, services, .. } = &self.inputs;
        services.fetch_named_branches(&state.items)?;
        if let Some(member) = &self.member {
            cluster::load_landed_records(member, state).await?;
        }
        if let Some(backlog) = project.backlog.as_ref().filter(|_| plan.is_none()) {
            backlog_renames::record_backlog(&project.repo, backlog, &project.items)?;
        }
        // In a shared wave, the cluster client fetches the item branches.
        let remote = services.remote().filter(|_| self.member.is_none());
        let loader = RepoStateLoader::new(project, status, wave_branch, remote).with_branch_updates();
        let merged_keys = loader.load_repo_state(options, state)?;
        if !merged_keys.is_empty() {
            source.mark_done(&merged_keys).await?;
            let items = pluralize(merged_keys.len(), "item");
            self.notices
                .push(format!("marked {items} as done in {source_name}, because {} has the work", status.base()));
        }
        record_completion_marks(&self.database, &options.location.wave, state).await
    }

    /// Brings the wave's branch up to date with the base. Returns the commit that the first jobs start from.
    async fn update_wave_branch(
        &mut self,
        status: &BranchStatus,
        wave_branch: &WaveBranch,
        cluster: Option<&ClusterClient>,
        checks: &ResolvedChecks,
        state: &mut InitialState,
    ) -> Result<Sha> {
        if let Some(cluster) = cluster {
            let tip = status.head().cloned().unwrap_or(status.base_commit().clone());
            return cluster.load_initial_state(tip.clone(), state, &mut self.notices).await.map(|()| tip);
        }
        if self.inputs.options.uses_pull_requests() {
            return Ok(status.base_commit().clone());
        }
        let update_branch = || match status.has_dropped_commits() {
            true => wave_branch.open_on_rewritten_base(status, checks.verify.is_some()),
            false => wave_branch.update_from_base(status, true),
        };
        let update =
            wave_branch.create_pinned_commit(wave_branch.branch(), update_branch, |update| Some(&update.tip))?;
        self.notices.extend(update.notice);
        (state.landings, state.base_to_merge) = (update.landings, update.pending_base_merge);
        Ok(update.tip)
    }
}
