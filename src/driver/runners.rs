//! Constructs the components that run effects, and gives each its dependencies.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    effects::{
        agent_launcher::AgentLauncher, agent_runner::AgentRunner, check_runner::CheckRunner, finalizer::Finalizer,
        job_preparer::JobPreparer, landing_runner::LandingRunner, local_merger::LocalMerger,
        merge_executor::MergeExecutor, poll_runner::PollRunner, publisher::Publisher, seat_registry::SeatRegistry,
        setup_runner::SetupRunner,
    },
    journal_writer::JournalWriter,
    remote_services::RemoteServices,
    resource_monitor::ResourceMonitor,
    slot_pool::SlotPool,
    slot_runner::{JobTimeouts, SlotRunner},
    wave_repository::WaveRepository,
};
use crate::{
    backlog::PlanRequest,
    cluster::{ClusterClient, JournalReplicator},
    config::options::{RunMode, RunOptions},
    control::ControlChannel,
    fleet::ResolvedFleet,
    gc,
    ledger::{Database, Journal},
    model::Result,
    repo::{SlotConfig, WaveBranch},
    sandbox::{Sandbox, SandboxLevel},
    source::ItemSource,
    wave::policy::{CheckPolicy, DeliveryPolicy},
};

/// What start-up has resolved from the flags and the project.
pub(crate) struct EffectOptions {
    pub flags: RunOptions,
    pub verify: Option<String>,
    pub plan: Option<PlanRequest>,
    /// The `mcpServers` entries that `--mcp-server` selects.
    pub mcp_servers: serde_json::Map<String, serde_json::Value>,
    /// How the base was chosen, for the report.
    pub base_source: &'static str,

    pub started_at: Timestamp,
}

/// The resources that start-up has acquired.
pub(crate) struct EffectResources {
    pub wave_branch: Arc<WaveBranch>,
    pub remote_services: RemoteServices,
    pub database: Database,
    pub source: Arc<dyn ItemSource>,
    pub cluster: Option<Arc<ClusterClient>>,
    pub fleet: ResolvedFleet,
    pub sandbox: Sandbox,
    pub slot_pool: SlotPool,
    pub slot_config: SlotConfig,
    pub resource_monitor: ResourceMonitor,
}

/// The components that the dispatcher starts effects on. None of them refers to this struct.
pub(crate) struct EffectRunners {
    pub(super) slots: Arc<SlotRunner>,
    pub(super) agents: AgentRunner,
    pub(super) seats: Arc<SeatRegistry>,
    pub(super) checks: Arc<CheckRunner>,
    pub(super) landings: LandingRunner,
    pub(super) publisher: Arc<Publisher>,
    pub(super) poller: PollRunner,
    pub(super) merger: MergeExecutor,
    pub(super) finalizer: Finalizer,
    pub(super) source: Arc<dyn ItemSource>,
    pub(super) fleet: Arc<ResolvedFleet>,
    repository: Arc<WaveRepository>,
    database: Database,
    worker_count: usize,
    started_at: Timestamp,
}

impl EffectRunners {
    pub fn new(options: EffectOptions, resources: EffectResources) -> Self {
        let EffectOptions { flags, verify, plan, mcp_servers, base_source, started_at } = options;
        let EffectResources { database, source, cluster, sandbox, slot_pool, slot_config, .. } = resources;
        let (uses_pull_requests, is_shared) = (flags.uses_pull_requests(), cluster.is_some());
        let (push, merge) = (flags.delivery.push, flags.delivery.merge);
        let delivery = DeliveryPolicy { uses_pull_requests, push, merge, is_shared };
        let check_policy = CheckPolicy::new(flags.checks.fix_base, flags.limits.child_wall_clock);
        let (timeouts, is_reviewed) = (JobTimeouts::new(&flags, started_at), !flags.checks.no_review);
        let (fleet, monitor) = (Arc::new(resources.fleet), resources.resource_monitor);

        let repository =
            Arc::new(WaveRepository::new(resources.wave_branch, resources.remote_services, cluster, delivery));
        let slots =
            Arc::new(SlotRunner::new(&repository, slot_pool, slot_config, sandbox, monitor, timeouts, started_at));
        let setup = Arc::new(SetupRunner::new(&repository, &slots, check_policy));
        let checks = Arc::new(CheckRunner::new(&repository, &slots, &setup, &database, verify.clone(), check_policy));
        let seats = Arc::new(SeatRegistry::new(&repository, &source, &fleet));
        let landings = LandingRunner::new(&repository, &source, verify.is_some());
        let publisher = Arc::new(Publisher::new(&repository, &source, &seats, &database, verify));
        let local_merger = Arc::new(LocalMerger::new(&repository, &checks, plan.is_some()));
        let preparer = JobPreparer::new(&repository, &slots, &checks, &source, &seats, &fleet, is_reviewed, plan);
        let launcher = AgentLauncher::new(&repository, &slots, flags.location.variables, mcp_servers, base_source);
        Self {
            agents: AgentRunner::new(&repository, &slots, &seats, &fleet, preparer, launcher),
            poller: PollRunner::new(&repository, &source, flags.mode == RunMode::Until),
            merger: MergeExecutor::new(&repository, &slots, &source, &database, &checks, &local_merger, &publisher),
            finalizer: Finalizer::new(&repository, &source, &local_merger, &publisher),
            slots,
            seats,
            checks,
            landings,
            publisher,
            source,
            fleet,
            repository,
            database,
            worker_count: flags.limits.max_workers.max(1),
            started_at,
        }
    }

    pub(super) async fn open_journal(&self) -> Result<JournalWriter> {
        let (database, secrets) = (&self.database, self.repository.secrets());
        let journal = Journal::begin_run(database, self.repository.wave_name(), secrets, self.started_at).await?;
        let cluster = self.repository.get_cluster();
        let replicator = cluster.map(|cluster| JournalReplicator::start_replication(cluster.store().clone(), secrets));
        Ok(JournalWriter::new(database.clone(), journal, replicator, secrets.clone()))
    }

    pub(super) fn open_control_channel(&self) -> Result<ControlChannel> {
        ControlChannel::open_channel(&self.repository.repo().get_state_directory(), self.repository.wave_name())
    }

    pub(super) fn get_sandbox_level(&self) -> &SandboxLevel {
        self.slots.sandbox().level()
    }

    /// Makes calls to a server or a shared ledger fail sooner, since the wave is stopping.
    pub(super) fn shorten_timeouts(&self) {
        self.source.lease_service().inspect(|leases| leases.shorten_timeouts());
        self.repository.get_cluster().inspect(|cluster| cluster.store().shorten_timeouts());
    }

    /// Bounds the idle slots, pins, logs and journal rows that waves leave behind.
    pub(super) async fn prune_workspace(&self) -> Result<()> {
        self.slots.trim_idle_slots(self.worker_count)?;
        self.repository.branch().unpin_pending_commits()?;
        gc::trim_logs(self.slots.workspace(), self.repository.repo())?;
        self.database.prune_old_runs().await
    }
}
