//! Builds the status, an item's history and the report from a local or shared ledger.

use std::{collections::BTreeSet, path::Path};

use jiff::Timestamp;

use super::cluster::ClusterMembers;
use crate::{
    cluster::{DatabaseUrl, SharedLedger},
    config::provider_health::HealthFile,
    ledger::{Database, SupervisorLock},
    model::{
        Error, Hold, HoldKind, ItemSnapshot, ItemState, LastRun, PastJob, REPORT_SCHEMA_VERSION, Result,
        SecretFingerprints, StatusCategory, WaveSummary,
    },
    util::text::find_closest_match,
    view::{ItemHistory, LiveJob, RunState, WaveReportView, WaveStatus, build_history_entries},
};

const RECENT_ENTRY_COUNT: usize = 30;

/// The report of `wave` for its own supervisor, which already has `database` open.
pub async fn read_report(database: &Database, wave: &str) -> Result<WaveReportView> {
    let reader = LedgerReader::from_database(database.clone(), wave, |_| true).await?;
    reader.build_report(reader.read_status(Vec::new()).await?).await
}

/// An open ledger, with the wave's run state at the time it was opened.
pub(super) struct LedgerReader {
    database: Database,
    wave: String,
    last_run: Option<LastRun>,
    state: RunState,
    fingerprints: SecretFingerprints,
    /// Set for a shared ledger.
    members: Option<ClusterMembers>,
}

impl LedgerReader {
    pub async fn open_local(state_directory: &Path, wave: &str) -> Result<Self> {
        // The lock is checked before and after the read, so that a wave that starts or ends meanwhile is not "crashed".
        let holder_before = SupervisorLock::find_holder_pid(state_directory);
        let database = Database::open_read_only(state_directory).await?;
        let is_alive = |pid: u32| {
            [holder_before, SupervisorLock::find_holder_pid(state_directory)].contains(&Some(pid.to_string()))
        };
        Self::from_database(database, wave, is_alive).await
    }

    pub async fn open_shared(url: &DatabaseUrl, wave: &str) -> Result<Self> {
        let store = SharedLedger::open_read_only(url, wave.to_owned()).await?;
        let (database, last_run) = (store.database().clone(), store.database().load_last_run(wave).await?);
        let members = ClusterMembers::load_members(store).await?;
        // Each member masks its entries before it copies them to the shared ledger.
        let (state, fingerprints) = (members.derive_run_state(last_run.as_ref()), SecretFingerprints::default());
        Ok(Self { database, wave: wave.to_owned(), last_run, state, fingerprints, members: Some(members) })
    }

    async fn from_database(database: Database, wave: &str, is_alive: impl FnOnce(u32) -> bool) -> Result<Self> {
        let last_run = database.load_last_run(wave).await?;
        let state = match &last_run {
            None => RunState::NeverRun,
            Some(run) if run.summary.is_over => RunState::Ended,
            Some(run) if is_alive(run.pid) => RunState::Running,
            Some(_) => RunState::Crashed,
        };
        let fingerprints = database.load_secret_fingerprints().await?;
        Ok(Self { database, wave: wave.to_owned(), last_run, state, fingerprints, members: None })
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn state(&self) -> RunState {
        self.state
    }

    pub fn fingerprints(&self) -> &SecretFingerprints {
        &self.fingerprints
    }

    pub async fn list_unfinished_jobs(&self) -> Result<Vec<PastJob>> {
        let mut jobs = self.database.load_unfinished_jobs(&self.wave).await?;
        jobs.retain(|job| self.members.as_ref().is_none_or(|members| members.is_running(job.run)));
        Ok(jobs)
    }

    /// Closes the database on success and failure alike, and returns `result`.
    pub async fn close_database<T>(self, result: Result<T>) -> Result<T> {
        self.database.close_pool().await;
        result
    }

    pub async fn read_status(&self, jobs: Vec<LiveJob>) -> Result<WaveStatus> {
        let Self { database, wave, last_run, .. } = self;
        let (now, machines) =
            (Timestamp::now(), Vec::from_iter(self.members.iter().flat_map(ClusterMembers::list_current).cloned()));
        let runs: Vec<u64> = match self.members {
            Some(_) => machines.iter().map(|member| member.run).collect(),
            None => last_run.iter().map(|last_run| last_run.run).collect(),
        };
        let summary = self.build_summary(now).await?;
        let (mut spend, mut charged) = database.sum_run_usage(&runs).await?;
        for tokens in jobs.iter().filter_map(|job| job.tokens) {
            spend.add_job(Some(tokens), None);
            charged = charged.saturating_add(tokens);
        }
        let charged = machines.iter().map(|member| member.tokens).reduce(u64::saturating_add).unwrap_or(charged);
        // In a shared ledger, a wave's name is prefixed with its repository's.
        let (repo, name) = wave.split_at(wave.rfind('/').map_or(0, |slash| slash + 1));
        let strip_repository = |other: String| {
            Some(other.strip_prefix(repo).filter(|rest| *rest != name && !rest.contains('/'))?.to_owned())
        };
        let mut status = WaveStatus {
            schema: REPORT_SCHEMA_VERSION,
            wave: name.to_owned(),
            machines,
            state: self.state,
            at: now,
            started_at: last_run.as_ref().map(|last_run| last_run.started_at),
            updated_at: last_run.as_ref().map(|last_run| last_run.updated_at),
            summary,
            jobs,
            spend,
            charged,
            estimated_finish: None,
            recent: build_history_entries(
                &database.load_journal_tail(wave, &runs, RECENT_ENTRY_COUNT).await?,
                &self.fingerprints,
            ),
            other_waves: database.list_waves().await?.into_iter().filter_map(strip_repository).collect(),
        };
        status.recent.iter_mut().for_each(|entry| entry.body = None);
        status.estimated_finish =
            database.estimate_item_duration().await?.and_then(|item_duration| status.estimate_finish(item_duration));
        Ok(status)
    }

    /// The last stored summary, updated with changes that the user made after the wave ended.
    async fn build_summary(&self, now: Timestamp) -> Result<WaveSummary> {
        let mut summary = self.last_run.as_ref().map_or_default(|run| run.summary.clone());
        for _ in 0..self.apply_offline_releases(&mut summary.items).await? {
            summary.counts.entry(StatusCategory::NeedsUserAction).and_modify(|count| *count -= 1);
            *summary.counts.entry(StatusCategory::Queued).or_default() += 1;
        }
        if self.state != RunState::Running
            && let Ok(health) = HealthFile::for_current_user().and_then(|file| file.read_entries(now))
        {
            // The user may have re-enabled a provider.
            summary.providers.retain(|account_key, _| health.contains_key(account_key));
        }
        summary.providers.retain(|_, health| health.is_active_at(now));
        Ok(summary)
    }

    /// Updates `items` for each `retry` or `approve` that ran after the wave's last snapshot. Returns their count.
    async fn apply_offline_releases(&self, items: &mut [ItemSnapshot]) -> Result<usize> {
        let mut release_count = 0;
        for item in items
            .iter_mut()
            .filter(|item| item.category == StatusCategory::NeedsUserAction && self.state != RunState::Running)
        {
            let record = match &self.members {
                Some(members) => members.find_record(&item.key).await?,
                None => self.database.load_item_record(&self.wave, &item.key).await?,
            };
            let Some(record) = record else { continue };
            let (state, action) = match item.hold.as_ref().map(|hold| hold.kind) {
                Some(HoldKind::Parked) if record.parked.is_none() => (ItemState::Open, "reopened"),
                Some(HoldKind::AwaitingApproval) if record.with_approved_commit().as_ref() == Some(&record) => {
                    (ItemState::InReview, "approved")
                }
                _ => continue,
            };
            item.hold = Some(Hold::new(
                HoldKind::WaveEnded,
                format!("it was {action} after the wave ended"),
                "start a new wave",
            ));
            (item.category, item.state, item.attempts) = (StatusCategory::Queued, state, record.attempts);
            release_count += 1;
        }
        Ok(release_count)
    }

    pub async fn read_item_history(&self, id: &str) -> Result<ItemHistory> {
        let mut snapshots = self.database.load_item_snapshots(&self.wave, Some(id)).await?;
        self.apply_offline_releases(&mut snapshots).await?;
        let mut records = self.database.load_item_journal(&self.wave, id).await?;
        self.members.iter().for_each(|members| members.merge_rounds(&mut records));
        if let Some(history) = ItemHistory::from_records(snapshots.pop(), &Vec::from_iter(&records), &self.fingerprints)
        {
            return Ok(history);
        }
        let known = self.database.load_item_snapshots(&self.wave, None).await?;
        let hint = match find_closest_match(id, known.iter().map(|item| &*item.id)) {
            Some(closest) => format!("Did you mean {closest}?"),
            None => "`gbfleet until --dry-run` shows the state of a new item".into(),
        };
        Err(Error::config(format_args!("wave {:?} has no item {id:?}", self.wave), hint))
    }

    /// Covers the runs since the first that worked on any current item, or else since the last that ran a job.
    pub async fn build_report(&self, status: WaveStatus) -> Result<WaveReportView> {
        let mut snapshots = self.database.load_item_snapshots(&self.wave, None).await?;
        self.apply_offline_releases(&mut snapshots).await?;
        let mut jobs = self.database.load_all_jobs().await?;
        jobs.retain(|job| job.wave == self.wave);
        let items: BTreeSet<_> = snapshots.iter().map(|item| (&item.id, &item.title)).collect();
        let first_job = jobs.iter().find(|job| items.contains(&(&job.item, &job.title))).or(jobs.last());
        let run = first_job.map(|job| job.first_run).or(self.last_run.as_ref().map(|last_run| last_run.run));
        let run =
            run.map_or(0, |run| self.members.as_ref().map_or(run, |members| members.find_first_run_of_round(run)));
        let mut records = self.database.load_journal_since_run(&self.wave, run).await?;
        self.members.iter().for_each(|members| members.merge_rounds(&mut records));
        Ok(WaveReportView::new(status, snapshots, &records, &self.fingerprints))
    }
}
