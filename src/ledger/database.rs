//! Opens and migrates the database, and reads the state that a wave resumes from.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use sqlx::{AnyConnection, AnyPool, Executor, any::AnyPoolOptions};

use super::{
    integrity::{check_integrity, describe_corruption},
    sqlite_url::format_sqlite_url,
};
use crate::model::{Error, ItemKey, ItemRecord, JobId, OpenJob, Result};

const DATABASE_FILE_NAME: &str = "ledger.db";
/// Never edit a released migration: add a new one.
const MIGRATIONS: [&str; 2] = [include_str!("migrations/001.sql"), include_str!("migrations/002.sql")];

/// The statements that differ between SQLite and Postgres. Every other statement works on both.
#[derive(Debug)]
pub(crate) struct SqlDialect {
    begin: &'static str,
    /// Blocks concurrent migrations, and creates the `clock` view.
    prepare: &'static str,
    has_migrations: &'static str,
}

pub(crate) const SQLITE: SqlDialect = SqlDialect {
    begin: "BEGIN IMMEDIATE",
    prepare: "CREATE VIEW IF NOT EXISTS clock AS SELECT CAST(unixepoch('subsec') * 1000 AS BIGINT) AS now",
    has_migrations: "SELECT COUNT(*) FROM sqlite_master WHERE name = 'migrations'",
};
pub(crate) const POSTGRES: SqlDialect = SqlDialect {
    begin: "BEGIN ISOLATION LEVEL READ COMMITTED",
    // A role can own the schema and lack the CREATE privilege, which `CREATE SCHEMA IF NOT EXISTS` requires.
    prepare: "SELECT pg_advisory_xact_lock(hashtext('gbfleet'));
              DO $$ BEGIN
                  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'gbfleet') THEN CREATE SCHEMA gbfleet; END IF;
              END $$;
              CREATE OR REPLACE VIEW gbfleet.clock AS
              SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) AS now",
    has_migrations: "SELECT COUNT(*) FROM pg_tables WHERE schemaname = 'gbfleet' AND tablename = 'migrations'",
};
/// A transaction is durable before the effects that it records start.
pub(crate) const DURABLE_PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON";

pub(crate) const RETAINED_RUN_COUNT: i64 = 200;

#[derive(Clone, Debug)]
pub struct Database {
    pool: AnyPool,
    dialect: &'static SqlDialect,
    /// Set for a repository's local ledger.
    path: Option<Arc<Path>>,
}

impl Database {
    pub fn exists_in(state_directory: &Path) -> bool {
        state_directory.join(DATABASE_FILE_NAME).exists()
    }

    /// Creates or migrates the ledger in `state_directory`.
    pub async fn open_read_write(state_directory: &Path) -> Result<Self> {
        let database = Self::open_file(&state_directory.join(DATABASE_FILE_NAME), "mode=rwc", DURABLE_PRAGMAS).await?;
        check_schema_version(database.apply_migrations().await?, "this repo's ledger").map(|_| database)
    }

    /// Creates no files. If there is no ledger yet, returns an empty in-memory one.
    pub async fn open_read_only(state_directory: &Path) -> Result<Self> {
        // If there is no WAL file, a reader creates one unless the connection is immutable.
        let is_in_use = state_directory.join(format!("{DATABASE_FILE_NAME}-wal")).exists();
        if Self::exists_in(state_directory) {
            let options = if is_in_use { "mode=ro" } else { "mode=ro&immutable=1" };
            let database = Self::open_file(&state_directory.join(DATABASE_FILE_NAME), options, "").await?;
            let version = database.read_schema_version(&mut *database.pool.acquire().await?).await?;
            if check_schema_version(version, "this repo's ledger")? > 0 {
                return Ok(database);
            }
        }
        Self::create_in_memory().await
    }

    pub(crate) async fn create_in_memory() -> Result<Self> {
        let database = Self::connect_sqlite("sqlite::memory:", "").await?;
        Ok(database.apply_migrations().await.map(|_| database)?)
    }

    async fn open_file(path: &Path, options: &str, settings: &str) -> Result<Self> {
        let url = format_sqlite_url(path, options);
        check_integrity(path, options).await?;
        let database =
            Self::connect_sqlite(&url, settings).await.map_err(|error| Error::from(error).with_context(path.display()));
        Ok(Self { path: Some(path.into()), ..database? })
    }

    pub(crate) fn pool(&self) -> &AnyPool {
        &self.pool
    }

    /// SQLite's integrity check does not cover a row's content, so undecodable state is also reported as corruption.
    fn decode_state<T: serde::de::DeserializeOwned>(&self, json: &str) -> Result<T> {
        decode_json(json).map_err(|error| match &self.path {
            Some(path) => describe_corruption(path, error.message),
            None => error,
        })
    }

    async fn connect_sqlite(url: &str, settings: &str) -> sqlx::Result<Self> {
        Self::connect_pool(url, &SQLITE, settings, AnyPoolOptions::new().max_connections(1)).await
    }

    pub(crate) async fn connect_pool(
        url: &str,
        dialect: &'static SqlDialect,
        settings: &str,
        options: AnyPoolOptions,
    ) -> sqlx::Result<Self> {
        sqlx::any::install_default_drivers();
        let settings = settings.to_owned();
        let options = options.idle_timeout(None).max_lifetime(None).test_before_acquire(false);
        let options = options.after_connect(move |connection, _| {
            let settings = sqlx::AssertSqlSafe(settings.clone());
            Box::pin(async move { connection.execute(settings).await.map(drop) })
        });
        Ok(Self { pool: options.connect(url).await?, dialect, path: None })
    }

    /// Begins a write transaction.
    pub(crate) async fn begin_transaction(&self) -> sqlx::Result<sqlx::Transaction<'static, sqlx::Any>> {
        self.pool.begin_with(self.dialect.begin).await
    }

    pub(crate) async fn read_schema_version(&self, connection: &mut AnyConnection) -> sqlx::Result<usize> {
        match sqlx::query_scalar(self.dialect.has_migrations).fetch_one(&mut *connection).await? {
            0i64 => Ok(0),
            _ => {
                Ok(sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM migrations").fetch_one(connection).await?
                    as usize)
            }
        }
    }

    /// Returns the schema version before the migration.
    pub(crate) async fn apply_migrations(&self) -> sqlx::Result<usize> {
        let version = self.read_schema_version(&mut *self.pool.acquire().await?).await?;
        if version >= MIGRATIONS.len() {
            return Ok(version);
        }
        let mut transaction = self.begin_transaction().await?;
        transaction.execute(self.dialect.prepare).await?;
        transaction.execute("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)").await?;
        let version = self.read_schema_version(&mut transaction).await?;
        for (index, migration) in MIGRATIONS.iter().enumerate().skip(version) {
            transaction.execute(*migration).await?;
            let insert = sqlx::query("INSERT INTO migrations (version) VALUES ($1)");
            insert.bind(index as i64 + 1).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| version)
    }

    pub async fn close_pool(&self) {
        self.pool.close().await;
    }

    pub async fn load_item_records(&self, wave: &str) -> Result<BTreeMap<ItemKey, ItemRecord>> {
        let rows: Vec<(String, String)> = sqlx::query_as("SELECT item_key, standing FROM items WHERE wave = $1")
            .bind(wave)
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter().map(|(key, json)| Ok((ItemKey(key), self.decode_state(&json)?))).collect()
    }

    pub async fn load_item_record(&self, wave: &str, key: &ItemKey) -> Result<Option<ItemRecord>> {
        let query = sqlx::query_scalar("SELECT standing FROM items WHERE wave = $1 AND item_key = $2");
        let json: Option<String> = query.bind(wave).bind(&**key).fetch_optional(&self.pool).await?;
        json.map(|json| self.decode_state(&json)).transpose()
    }

    pub async fn save_item_record(&self, wave: &str, key: &ItemKey, record: &ItemRecord) -> Result<()> {
        upsert_item_record(&self.pool, wave, key, record).await
    }

    /// Returns the open jobs of every wave. Another wave's keys are prefixed, so that they match no item of `wave`.
    pub async fn load_open_jobs(&self, wave: &str) -> Result<Vec<OpenJob>> {
        let query =
            sqlx::query_as("SELECT id, wave, item_key, item, step, pick FROM jobs WHERE ended_at IS NULL ORDER BY id");
        let rows: Vec<(i64, String, String, String, String, String)> = query.fetch_all(&self.pool).await?;
        let decode_row = |(id, job_wave, key, item, step, selection): (i64, String, String, String, String, String)| {
            Ok(OpenJob {
                job: JobId(id as u64),
                key: ItemKey(if job_wave == wave { key } else { format!("{job_wave}/{key}") }),
                item: item.as_str().into(),
                selection: self.decode_state(&selection)?,
                step: serde_json::from_value(step.into()).map_err(|error| sqlx::Error::Decode(error.into()))?,
            })
        };
        rows.into_iter().map(decode_row).collect()
    }

    pub async fn get_last_job_id(&self) -> Result<u64> {
        Ok(sqlx::query_scalar::<_, i64>("SELECT COALESCE(MAX(id), 0) FROM jobs").fetch_one(&self.pool).await? as u64)
    }

    /// Returns the token costs of the last `max_items` finished items, oldest first.
    pub async fn load_recent_item_costs(&self, max_items: usize) -> Result<Vec<u64>> {
        let query = sqlx::query_scalar(
            "SELECT tokens FROM items WHERE finished_at IS NOT NULL AND tokens > 0 ORDER BY finished_at DESC LIMIT $1",
        );
        let newest_first: Vec<i64> = query.bind(max_items as i64).fetch_all(&self.pool).await?;
        Ok(newest_first.into_iter().rev().map(|tokens| tokens as u64).collect())
    }
}

pub(super) async fn upsert_item_record(
    executor: impl Executor<'_, Database = sqlx::Any>,
    wave: &str,
    key: &ItemKey,
    record: &ItemRecord,
) -> Result<()> {
    let upsert = "INSERT INTO items (wave, item_key, standing) VALUES ($1, $2, $3)
                  ON CONFLICT (wave, item_key) DO UPDATE SET standing = excluded.standing";
    sqlx::query(upsert).bind(wave).bind(&**key).bind(encode_json(record)?).execute(executor).await?;
    Ok(())
}

pub(crate) fn encode_json(value: &impl serde::Serialize) -> sqlx::Result<String> {
    serde_json::to_string(value).map_err(|error| sqlx::Error::Encode(error.into()))
}

pub(crate) fn decode_json<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    Ok(serde_json::from_str(json).map_err(|error| sqlx::Error::Decode(error.into()))?)
}

/// Rejects a schema `version` that a newer gbfleet wrote.
pub(crate) fn check_schema_version(version: usize, ledger_name: &str) -> Result<usize> {
    let message = format!("{ledger_name} has version {version}, and this gbfleet supports up to {}", MIGRATIONS.len());
    if version > MIGRATIONS.len() { Err(Error::config(message, "Upgrade gbfleet")) } else { Ok(version) }
}
