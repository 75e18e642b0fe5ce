//! Queries that combine the ledger with the live output of running jobs.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{log_tail::LogTail, reader::LedgerReader, target::QueryTarget};
use crate::{
    ledger::Database,
    model::{JobId, PastJob, REPORT_SCHEMA_VERSION, Result, SecretFingerprints},
    view::{ItemView, LiveJob, ProviderStats, WaveReportView, WaveStatus},
};

pub async fn query_status(target: &QueryTarget) -> Result<WaveStatus> {
    WaveWatcher::new(target).read_status().await
}

/// `id` is case-insensitive.
pub async fn query_item(target: &QueryTarget, id: &str) -> Result<ItemView> {
    WaveWatcher::new(target).read_item(id).await
}

pub async fn query_report(target: &QueryTarget) -> Result<WaveReportView> {
    let mut watcher = WaveWatcher::new(target);
    let reader = watcher.open_reader().await?;
    let report = async { reader.build_report(watcher.build_status(&reader).await?).await }.await;
    reader.close_database(report).await
}

/// Covers all of the repository's waves.
pub async fn query_stats(target: &QueryTarget) -> Result<ProviderStats> {
    let database = Database::open_read_only(&target.repo.get_state_directory()).await?;
    let jobs = database.load_all_jobs().await;
    database.close_pool().await;
    Ok(ProviderStats::from_jobs(&jobs?))
}

/// Polls one wave. It keeps its offset in each running job's logs, so each line is parsed once.
pub struct WaveWatcher {
    target: QueryTarget,
    tails: BTreeMap<JobId, LogTail>,
}

impl WaveWatcher {
    pub fn new(target: &QueryTarget) -> Self {
        Self { target: target.clone(), tails: BTreeMap::new() }
    }

    pub(super) fn target(&self) -> &QueryTarget {
        &self.target
    }

    pub async fn read_status(&mut self) -> Result<WaveStatus> {
        let reader = self.open_reader().await?;
        let status = self.build_status(&reader).await;
        reader.close_database(status).await
    }

    pub async fn read_item(&mut self, id: &str) -> Result<ItemView> {
        let reader = self.open_reader().await?;
        let result = async {
            let history = reader.read_item_history(id).await?;
            let mut unfinished_jobs = reader.list_unfinished_jobs().await?;
            unfinished_jobs.retain(|job| job.item == history.id);
            let jobs = self.inspect_live_jobs(unfinished_jobs, reader.fingerprints());
            let (schema, wave) = (REPORT_SCHEMA_VERSION, self.target.wave.clone());
            Ok(ItemView { schema, wave, state: reader.state(), at: Timestamp::now(), history, jobs })
        }
        .await;
        reader.close_database(result).await
    }

    async fn open_reader(&mut self) -> Result<LedgerReader> {
        match &self.target.ledger {
            Some((url, wave)) => LedgerReader::open_shared(url, wave).await,
            None => self.open_local_reader().await,
        }
    }

    /// Reads this clone's ledger, even if the wave is shared.
    pub(super) async fn open_local_reader(&mut self) -> Result<LedgerReader> {
        LedgerReader::open_local(&self.target.repo.get_state_directory(), &self.target.wave).await
    }

    async fn build_status(&mut self, reader: &LedgerReader) -> Result<WaveStatus> {
        let unfinished_jobs = reader.list_unfinished_jobs().await?;
        self.tails.retain(|id, _| unfinished_jobs.iter().any(|job| job.job == *id));
        reader.read_status(self.inspect_live_jobs(unfinished_jobs, reader.fingerprints())).await
    }

    fn inspect_live_jobs(&mut self, jobs: Vec<PastJob>, fingerprints: &SecretFingerprints) -> Vec<LiveJob> {
        let QueryTarget { variables, ledger, .. } = &self.target;
        let inspect_job = |PastJob { job, item, title, step, attempt, selection, started_at, launch, .. }| {
            // A shared wave's logs may be on another machine, and its jobs are alive while their member is.
            let (is_alive, progress) = match launch.filter(|_| ledger.is_none()) {
                Some(launch) => {
                    let tail =
                        self.tails.entry(job).or_insert_with(|| LogTail::new(&launch, variables, fingerprints, false));
                    (tail.is_alive(), tail.poll_progress())
                }
                None => (ledger.is_some(), Default::default()),
            };
            let (tokens, activity) = (progress.usage.map(|usage| usage.sum_tokens()), progress.activity);
            LiveJob { job, item, title, step, attempt, selection, started_at, is_alive, tokens, activity }
        };
        jobs.into_iter().map(inspect_job).collect()
    }
}
