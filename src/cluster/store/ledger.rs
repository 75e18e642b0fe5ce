//! The connection to a shared ledger, and the operations that need no membership.

use std::time::Duration;

use sqlx::{Connection, any::AnyPoolOptions};

use super::{
    database_url::DatabaseUrl,
    protocol::ClaimRow,
    retry::RetryPolicy,
    tables::{parse_member_state, to_usage_column},
};
use crate::{
    ledger::{
        DURABLE_PRAGMAS, Database, POSTGRES, RETAINED_RUN_COUNT, SQLITE, check_integrity, check_schema_version,
        decode_json, encode_json, format_sqlite_url, to_timestamp,
    },
    model::{ControlReply, ItemCommand, ItemKey, ItemRecord, MemberState, MemberSummary, Result},
};

/// One wave of one repo, in a shared database.
#[derive(Clone)]
pub struct SharedLedger {
    database: Database,
    /// As `owner/repo/wave`.
    wave: String,
    retry_policy: RetryPolicy,
}

impl SharedLedger {
    /// Creates or migrates the tables. `lease` scales the timeout of each attempt.
    pub async fn open_writable(url: &DatabaseUrl, wave: String, lease: Duration) -> Result<Self> {
        let retry_policy = RetryPolicy::new(lease);
        let database = connect_database(url, "mode=rwc", &retry_policy).await?;
        check_schema_version(retry_policy.run_with_retry(|| database.apply_migrations()).await?, "the shared ledger")?;
        Ok(Self { database, wave, retry_policy })
    }

    /// Creates no file and no table: if the tables do not exist, it reads empty ones in memory.
    pub async fn open_read_only(url: &DatabaseUrl, wave: String) -> Result<Self> {
        let retry_policy = RetryPolicy::new(Duration::from_secs(60));
        if !matches!(url, DatabaseUrl::Sqlite(path) if !path.exists()) {
            let database = connect_database(url, "mode=rw", &retry_policy).await?;
            let read_version = || async { database.read_schema_version(&mut *database.pool().acquire().await?).await };
            if check_schema_version(retry_policy.run_with_retry(read_version).await?, "the shared ledger")? > 0 {
                return Ok(Self { database, wave, retry_policy });
            }
        }
        Ok(Self { database: Database::create_in_memory().await?, wave, retry_policy })
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn wave(&self) -> &str {
        &self.wave
    }

    pub(in crate::cluster) fn retry_policy(&self) -> &RetryPolicy {
        &self.retry_policy
    }

    /// Lists every retained run with its round, oldest first.
    pub async fn list_members(&self) -> Result<Vec<(String, MemberSummary)>> {
        let query = sqlx::query_as(
            "SELECT round, run, machine, state, lease_until - (SELECT now FROM clock), spent, running
             FROM members WHERE wave = $1 ORDER BY run",
        );
        let rows: Vec<(String, i64, String, String, i64, i64, i64)> =
            query.bind(&self.wave).fetch_all(self.database.pool()).await?;
        let members = rows.into_iter().map(|(round, run_id, name, state, remaining_lease_ms, spent, running)| {
            let state = parse_member_state(&state);
            let state = if state.is_active() && remaining_lease_ms < 0 { MemberState::Lost } else { state };
            (round, MemberSummary { run: run_id as u64, name, state, tokens: spent as u64 + running as u64 })
        });
        Ok(members.collect())
    }

    /// An item whose holder's lease has expired counts as free.
    pub async fn list_claims(&self) -> Result<Vec<(ItemKey, ClaimRow)>> {
        let query = sqlx::query_as(
            "SELECT item_key, (SELECT run FROM members WHERE run = holder AND lease_until >= (SELECT now FROM clock)),
             machine, standing FROM claims WHERE wave = $1",
        );
        let rows: Vec<(String, Option<i64>, String, String)> =
            query.bind(&self.wave).fetch_all(self.database.pool()).await?;
        let claims = rows.into_iter().map(|(key, holder, machine, json)| {
            Ok((ItemKey(key), ClaimRow { is_held: holder.is_some(), machine, record: decode_json(&json)? }))
        });
        claims.collect()
    }

    pub async fn find_record(&self, key: &ItemKey) -> Result<Option<ItemRecord>> {
        let query = sqlx::query_scalar("SELECT standing FROM claims WHERE wave = $1 AND item_key = $2");
        let json: Option<String> = query.bind(&self.wave).bind(&**key).fetch_optional(self.database.pool()).await?;
        json.as_deref().map(decode_json).transpose()
    }

    /// Applies a user's `command` to an item that no live member holds. Running members read it at their next sync.
    pub async fn apply_item_command(&self, key: &ItemKey, command: &ItemCommand) -> Result<ControlReply> {
        let (mut transaction, version) = self.begin_versioned_transaction().await?;
        let query = sqlx::query_as("SELECT holder, machine, standing FROM claims WHERE wave = $1 AND item_key = $2");
        let row: Option<(Option<i64>, String, String)> =
            query.bind(&self.wave).bind(&**key).fetch_optional(&mut *transaction).await?;
        let (holder, machine, json) = row.unwrap_or((None, String::new(), "{}".into()));
        let mut record: ItemRecord = decode_json(&json)?;
        // Otherwise a holder with an expired lease could resume and overwrite the record.
        let revoke =
            sqlx::query("UPDATE members SET lease_until = 0 WHERE run = $1 AND lease_until < (SELECT now FROM clock)");
        let is_held = holder.is_some() && revoke.bind(holder).execute(&mut *transaction).await?.rows_affected() == 0;
        let reply = match is_held {
            true => Err(format!("is in progress on {machine}; run the command there")),
            false => record.apply_offline_command(command),
        };
        if reply.is_ok() {
            let upsert = sqlx::query(
                "INSERT INTO claims (wave, item_key, machine, standing, version, writer) VALUES ($1, $2, '', $3, $4, 0)
                 ON CONFLICT (wave, item_key) DO UPDATE SET standing = $3, version = $4, writer = 0",
            );
            let upsert = upsert.bind(&self.wave).bind(&**key).bind(encode_json(&record)?).bind(version);
            upsert.execute(&mut *transaction).await?;
            transaction.commit().await?;
        }
        Ok(reply)
    }

    /// Raises the spend of the previous supervisor of `checkout_id` to its total in that clone's `local_database`.
    ///
    /// A job's end is in the local journal before it is in the shared ledger, and a kill can fall between the two.
    /// The caller holds the clone's lock, and has not joined yet. `local_wave` is the wave's name in `local_database`.
    pub(in crate::cluster) async fn reconcile_spend(
        &self,
        checkout_id: &str,
        local_database: &Database,
        local_wave: &str,
    ) -> Result<()> {
        let find_previous = || {
            let query = sqlx::query_as(
                "SELECT members.run, runs.pid, runs.started_at FROM members JOIN runs ON runs.id = members.run
                 WHERE members.wave = $1 AND members.checkout = $2 ORDER BY members.run DESC LIMIT 1",
            );
            query.bind(&self.wave).bind(checkout_id).fetch_optional(self.database.pool())
        };
        let previous: Option<(i64, i64, i64)> = self.retry_policy.run_with_retry(find_previous).await?;
        let Some((run_id, pid, started_at)) = previous else { return Ok(()) };
        let spent = local_database.sum_supervisor_spend(local_wave, pid, to_timestamp(started_at)).await?;
        let raise_spend = || {
            let update = sqlx::query("UPDATE members SET spent = $1 WHERE run = $2 AND spent < $1");
            update.bind(to_usage_column(spent)).bind(run_id).execute(self.database.pool())
        };
        self.retry_policy.run_with_retry(raise_spend).await.map(drop)
    }

    /// Deletes the journals and jobs of all but the newest `RETAINED_RUN_COUNT` runs of this wave.
    pub(in crate::cluster) async fn prune_old_runs(&self) -> sqlx::Result<()> {
        let query = sqlx::query_scalar("SELECT id FROM runs WHERE wave = $1 ORDER BY id DESC LIMIT 1 OFFSET $2");
        let query = query.bind(&self.wave).bind(RETAINED_RUN_COUNT);
        let Some::<i64>(last_pruned_id) = query.fetch_optional(self.database.pool()).await? else { return Ok(()) };
        for delete in [
            "DELETE FROM journal WHERE run IN (SELECT id FROM runs WHERE wave = $1 AND id <= $2)",
            "DELETE FROM jobs WHERE wave = $1 AND run <= $2",
            "DELETE FROM runs WHERE wave = $1 AND id <= $2",
        ] {
            sqlx::query(delete).bind(&self.wave).bind(last_pruned_id).execute(self.database.pool()).await?;
        }
        Ok(())
    }

    /// Increments the wave's version, which serializes the transaction with every other one of this wave.
    pub(super) async fn begin_versioned_transaction(
        &self,
    ) -> sqlx::Result<(sqlx::Transaction<'static, sqlx::Any>, i64)> {
        let mut transaction = self.database.begin_transaction().await?;
        let increment = "INSERT INTO waves (wave, version) VALUES ($1, 1)
                         ON CONFLICT (wave) DO UPDATE SET version = waves.version + 1 RETURNING version";
        let version = sqlx::query_scalar(increment).bind(&self.wave).fetch_one(&mut *transaction).await?;
        Ok((transaction, version))
    }
}

async fn connect_database(url: &DatabaseUrl, sqlite_mode: &str, retry_policy: &RetryPolicy) -> Result<Database> {
    let idle_timeout = retry_policy.attempt_timeout() / 2;
    let (url, dialect, settings) = match url {
        DatabaseUrl::Sqlite(path) => {
            check_integrity(path, sqlite_mode).await?;
            (format_sqlite_url(path, sqlite_mode), &SQLITE, DURABLE_PRAGMAS.to_owned())
        }
        DatabaseUrl::Postgres(url) => {
            let timeout_ms = idle_timeout.as_millis();
            let settings = format!("SET search_path = gbfleet; SET idle_in_transaction_session_timeout = {timeout_ms}");
            (url.to_string(), &POSTGRES, settings)
        }
    };
    let create_options = || {
        // One connection each for the heartbeat, the sync and the journal replicator.
        let options = AnyPoolOptions::new().max_connections(3).acquire_timeout(retry_policy.attempt_timeout());
        // The pool's own ping has no timeout, so an unresponsive connection would occupy its pool slot for ever.
        options.after_release(move |connection, _| {
            Box::pin(async move {
                let result = tokio::time::timeout(idle_timeout, connection.ping()).await;
                result.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map(|()| true)
            })
        })
    };
    retry_policy.run_with_retry(|| Database::connect_pool(&url, dialect, &settings, create_options())).await
}
