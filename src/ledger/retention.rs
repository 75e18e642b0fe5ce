//! Deletes old rows from a local ledger.

use sqlx::{AssertSqlSafe, Executor};

use super::{
    database::{Database, RETAINED_RUN_COUNT},
    metadata::MetadataKind,
};
use crate::model::Result;

/// Jobs are retained by age, because `--daily-budget` needs them regardless of the number of runs.
const JOB_RETENTION_MS: i64 = 90 * 24 * 3600 * 1000;

impl Database {
    /// Deletes old runs with their journals and snapshots, old jobs, and old verified trees. Item records are kept.
    pub async fn prune_old_runs(&self) -> Result<()> {
        let statements = format!(
            "DELETE FROM journal WHERE run <= (SELECT MAX(id) FROM runs) - {RETAINED_RUN_COUNT};
             DELETE FROM runs WHERE id <= (SELECT MAX(id) FROM runs) - {RETAINED_RUN_COUNT};
             DELETE FROM outlooks WHERE wave NOT IN (SELECT wave FROM runs);
             DELETE FROM jobs WHERE ended_at < (SELECT MAX(started_at) FROM runs) - {JOB_RETENTION_MS}
                 AND id < (SELECT MAX(id) FROM jobs);
             DELETE FROM facts WHERE kind = '{}' AND at < (SELECT MIN(started_at) FROM runs)",
            MetadataKind::VerifiedTree.as_str()
        );
        Ok(self.pool().execute(AssertSqlSafe(statements)).await.map(drop)?)
    }
}
