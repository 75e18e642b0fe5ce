//! Writes one run's journal. A step's entries and item records are one transaction, so a job's tokens and an item's
//! attempts are counted exactly once, whenever a crash occurs.

use jiff::{SignedDuration, Timestamp};
use sqlx::AnyConnection;

use super::{
    database::{Database, encode_json, upsert_item_record},
    snapshot::SnapshotPages,
};
use crate::model::{
    Effect, Error, HoldKind, JournalEntry, LedgerWrite, MergeStep, Result, SecretFingerprints, Secrets, WaveSnapshot,
};

const MIN_SNAPSHOT_INTERVAL: SignedDuration = SignedDuration::from_millis(250);
/// A snapshot's cost grows with the backlog, so the interval is at least this multiple of the last one's duration.
const SNAPSHOT_INTERVAL_FACTOR: i32 = 30;

#[derive(Debug)]
pub struct Journal {
    database: Database,
    wave: String,
    run_id: i64,
    entry_count: i64,
    failure: Option<Error>,
    secrets: Secrets,
    snapshot_pages: SnapshotPages,
    snapshot_due_at: Timestamp,
    waiting_on: Option<HoldKind>,
}

impl Journal {
    pub async fn begin_run(database: &Database, wave: &str, secrets: &Secrets, now: Timestamp) -> Result<Self> {
        let fingerprints = SecretFingerprints::new(secrets, database.get_or_create_salt().await?);
        Ok(Self::from_run(database, wave, secrets, insert_run(database.pool(), wave, &fingerprints, now).await?))
    }

    pub(crate) fn from_run(database: &Database, wave: &str, secrets: &Secrets, run_id: i64) -> Self {
        Self {
            run_id,
            database: database.clone(),
            wave: wave.to_owned(),
            entry_count: 0,
            failure: None,
            secrets: secrets.clone(),
            snapshot_pages: SnapshotPages::default(),
            snapshot_due_at: Timestamp::UNIX_EPOCH,
            waiting_on: None,
        }
    }

    /// Call this if another supervisor may have stored a snapshot since this journal did.
    pub(crate) fn invalidate_snapshot_cache(&mut self) {
        self.snapshot_pages = SnapshotPages::default();
    }

    /// Stores a snapshot if one is due. Otherwise returns the time when one will be.
    pub async fn refresh_snapshot(&mut self, build_snapshot: impl FnOnce() -> WaveSnapshot) -> Option<Timestamp> {
        let now = Timestamp::now();
        if now < self.snapshot_due_at {
            return Some(self.snapshot_due_at);
        }
        self.try_store_snapshot(now, build_snapshot()).await;
        self.snapshot_due_at =
            now + (Timestamp::now().duration_since(now) * SNAPSHOT_INTERVAL_FACTOR).max(MIN_SNAPSHOT_INTERVAL);
        None
    }

    /// Stores a snapshot immediately if a pull request is about to quote it, or if the wave has ended.
    pub async fn flush_snapshot_if_required(
        &mut self,
        writes: &[LedgerWrite],
        effects: &[Effect],
        build_snapshot: impl FnOnce() -> WaveSnapshot,
    ) {
        let reads_snapshot =
            |effect: &Effect| matches!(effect, Effect::Finalize(_) | Effect::Merge(MergeStep::PublishWaveBranch(_)));
        let is_wave_end = |write: &LedgerWrite| matches!(write, LedgerWrite::Append(JournalEntry::WaveEnded { .. }));
        if effects.iter().any(reads_snapshot) || writes.iter().any(is_wave_end) {
            self.try_store_snapshot(Timestamp::now(), build_snapshot()).await;
        }
    }

    /// Only views read a snapshot, so a failure does not end the wave. A persistent one also fails the next step.
    async fn try_store_snapshot(&mut self, now: Timestamp, snapshot: WaveSnapshot) {
        if let Err(error) = self.store_snapshot(now, snapshot).await {
            tracing::debug!(%error, "cannot store the snapshot");
        }
    }

    pub(crate) async fn store_snapshot(&mut self, now: Timestamp, mut snapshot: WaveSnapshot) -> Result<()> {
        snapshot.mask_secrets(&self.secrets);
        let pages = SnapshotPages::from_snapshot(&snapshot)?;
        if self.failure.is_some() || pages == self.snapshot_pages {
            return Ok(());
        }
        let (mut transaction, waiting_on) = (self.database.begin_transaction().await?, snapshot.summary.waiting_on);
        pages.write_changed_pages(&self.snapshot_pages, &mut transaction, &self.wave, self.run_id, now).await?;
        if waiting_on != self.waiting_on {
            self.entry_count += 1;
            self.append_entry(
                &mut transaction,
                self.entry_count,
                now.as_millisecond(),
                &JournalEntry::Waiting { rule: waiting_on },
            )
            .await?;
        }
        transaction.commit().await?;
        (self.snapshot_pages, self.waiting_on) = (pages, waiting_on);
        Ok(())
    }

    /// After one failure, every later call fails without writing: an item record stored without its job's end would make
    /// the next wave count that job again.
    pub async fn write_step(&mut self, now: Timestamp, writes: &[LedgerWrite]) -> Result<()> {
        if self.failure.is_none() {
            self.failure =
                self.commit_step(now, writes).await.err().map(|error| error.with_context("cannot write the journal"));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Idempotent: it can be retried after any failure, including a commit whose acknowledgement was lost.
    pub(crate) async fn commit_step(&mut self, now: Timestamp, writes: &[LedgerWrite]) -> Result<()> {
        let is_stored = |write: &&LedgerWrite| !matches!(write, LedgerWrite::Append(JournalEntry::JobProgress { .. }));
        let mut writes = writes.iter().filter(is_stored).peekable();
        if writes.peek().is_none() {
            return Ok(());
        }
        let (mut transaction, mut position) = (self.database.begin_transaction().await?, self.entry_count);
        for write in writes {
            match write {
                LedgerWrite::Append(entry) => {
                    position += 1;
                    self.append_entry(&mut transaction, position, now.as_millisecond(), entry).await?
                }
                LedgerWrite::SaveItem { key, record } => {
                    upsert_item_record(&mut *transaction, &self.wave, key, record).await?
                }
            }
        }
        transaction.commit().await?;
        self.entry_count = position;
        Ok(())
    }

    /// Does nothing if the journal already has an entry at `position`.
    async fn append_entry(
        &self,
        connection: &mut AnyConnection,
        position: i64,
        at: i64,
        entry: &JournalEntry,
    ) -> Result<()> {
        let json = serde_json::to_value(entry).map_err(Error::internal)?;
        let insert = "INSERT INTO journal (run, place, at, kind, item, entry) VALUES ($1, $2, $3, $4, $5, $6)
                      ON CONFLICT DO NOTHING";
        let insert = sqlx::query(insert).bind(self.run_id).bind(position).bind(at).bind(json["event"].as_str());
        let insert = insert.bind(entry.get_item_id().map(|id| id.to_lowercase())).bind(json.to_string());
        if insert.execute(&mut *connection).await?.rows_affected() > 0 {
            self.update_derived_tables(connection, at, entry).await?;
        }
        Ok(())
    }

    /// Applies `entry` to `jobs` and `items`, so that opening a wave does not replay the journal.
    async fn update_derived_tables(&self, connection: &mut AnyConnection, at: i64, entry: &JournalEntry) -> Result<()> {
        use JournalEntry::{AwaitingMerge, Failed, Landed};
        if let Failed { item, .. } | Landed { item, .. } | AwaitingMerge { item, .. } = entry {
            let update = "UPDATE jobs SET accepted = $1, judged_at = $2 WHERE accepted IS NULL AND id =
                          (SELECT MAX(id) FROM jobs WHERE item = $3 AND wave = $4 AND step IN ('build', 'repair'))";
            let update = sqlx::query(update).bind(i64::from(!matches!(entry, Failed { .. }))).bind(at);
            update.bind(&**item).bind(&self.wave).execute(&mut *connection).await?;
        }
        let statement = match entry {
            JournalEntry::JobStarted { job, adopted: true, .. } => {
                sqlx::query("UPDATE jobs SET run = $1 WHERE id = $2").bind(self.run_id).bind(job.0 as i64)
            }
            JournalEntry::JobStarted { job, key, item, title, step, attempt, selection, .. } => {
                let insert =
                    "INSERT INTO jobs (id, wave, item_key, item, step, pick, started_at, first_run, run, title,
                              attempt) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $8, $9, $10)";

                let insert = sqlx::query(insert).bind(job.0 as i64).bind(&self.wave).bind(&**key).bind(&**item);
                let insert = insert.bind(step.as_str()).bind(encode_json(selection)?).bind(at).bind(self.run_id);
                insert.bind(self.secrets.mask_text(title)).bind(i64::from(*attempt))
            }
            JournalEntry::Launched { job, launch } => {
                let update = sqlx::query("UPDATE jobs SET launch = $1 WHERE id = $2");
                update.bind(serde_json::json!(launch).to_string()).bind(job.0 as i64)
            }
            JournalEntry::JobEnded { job, exit, charged, .. } => {
                let tokens = exit.as_ref().map(|_| to_sql_integer(*charged));
                let reported =
                    exit.as_ref().and_then(|exit| exit.usage).map(|usage| to_sql_integer(usage.sum_tokens()));
                let cost = exit.as_ref().and_then(|exit| exit.cost_usd).map(|dollars| (dollars * 1e6).round() as i64);
                let update = "UPDATE jobs SET ended_at = $1, tokens = $2, reported = $3, cost = $4 WHERE id = $5";
                sqlx::query(update).bind(at).bind(tokens).bind(reported).bind(cost).bind(job.0 as i64)
            }
            JournalEntry::Landed { key, tokens, .. }
            | JournalEntry::AwaitingMerge { key, tokens, .. }
            | JournalEntry::Parked { key, tokens, .. } => {
                let update =
                    sqlx::query("UPDATE items SET finished_at = $1, tokens = $2 WHERE wave = $3 AND item_key = $4");
                update.bind(at).bind(to_sql_integer(*tokens)).bind(&self.wave).bind(&**key)
            }
            _ => return Ok(()),
        };
        statement.execute(connection).await?;
        Ok(())
    }
}

pub(crate) async fn insert_run(
    executor: impl sqlx::Executor<'_, Database = sqlx::Any>,
    wave: &str,
    fingerprints: &SecretFingerprints,
    now: Timestamp,
) -> sqlx::Result<i64> {
    let insert = "INSERT INTO runs (id, wave, started_at, pid, prints)
                  SELECT COALESCE(MAX(id), 0) + 1, $1, $2, $3, $4 FROM runs RETURNING id";
    let insert = sqlx::query_scalar(insert).bind(wave).bind(now.as_millisecond());
    insert.bind(i64::from(std::process::id())).bind(encode_json(fingerprints)?).fetch_one(executor).await
}

pub(crate) fn to_sql_integer(tokens: u64) -> i64 {
    i64::try_from(tokens).unwrap_or(i64::MAX)
}
