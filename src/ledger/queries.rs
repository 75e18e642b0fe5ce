//! Reads the journal and the job history for views. Each query about the current state uses an index.

use jiff::{SignedDuration, Timestamp};
use sqlx::{AssertSqlSafe, Row, any::AnyRow};

use super::database::{Database, decode_json};
use crate::{
    model::{
        ItemId, JobId, JournalEntry, JournalRow, PLAN_WAVE, PastJob, Result, SecretFingerprints, Step, UsageTotals,
        from_wire_name,
    },
    util::text::truncate_to_line,
};

/// The number of recent jobs from which an item's duration is estimated.
const PACE_SAMPLE_JOBS: i64 = 200;

pub(crate) fn to_timestamp(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or_default()
}

impl Database {
    /// Returns the entries of `wave` from `run` onwards.
    pub async fn load_journal_since_run(&self, wave: &str, run: u64) -> Result<Vec<JournalRow>> {
        self.query_journal(wave, &format!("run >= {run} AND $2 = '' ORDER BY run, place"), "").await
    }

    pub async fn load_item_journal(&self, wave: &str, id: &str) -> Result<Vec<JournalRow>> {
        self.query_journal(wave, "item = $2 ORDER BY run, place", &id.to_lowercase()).await
    }

    /// Returns the last `max_rows` entries of `runs`, oldest first.
    pub async fn load_journal_tail(&self, wave: &str, runs: &[u64], max_rows: usize) -> Result<Vec<JournalRow>> {
        let mut tail = Vec::new();
        for run in runs {
            let clause = format!("run = {run} AND $2 = '' ORDER BY place DESC LIMIT {max_rows}");
            tail.extend(self.query_journal(wave, &clause, "").await?.into_iter().rev());
        }
        tail.sort_by_key(|row| row.at);
        Ok(tail.split_off(tail.len().saturating_sub(max_rows)))
    }

    /// Returns the entries of the last `run_count` runs of any wave, oldest first.
    pub async fn load_recent_entries(&self, run_count: usize) -> Result<Vec<(Timestamp, JournalEntry)>> {
        let query = sqlx::query_as(
            "SELECT at, entry FROM journal
             WHERE run IN (SELECT id FROM runs WHERE wave <> $2 ORDER BY id DESC LIMIT $1) ORDER BY run, place",
        );
        let rows: Vec<(i64, String)> = query.bind(run_count as i64).bind(PLAN_WAVE).fetch_all(self.pool()).await?;
        Ok(rows.iter().map(|(at, json)| (to_timestamp(*at), decode_entry(json))).collect())
    }

    /// `clause` must use `$2`, which is bound to `value`. `wave_ended` entries are omitted because they are large.
    async fn query_journal(&self, wave: &str, clause: &str, value: &str) -> Result<Vec<JournalRow>> {
        let query = format!(
            "SELECT run, at, item, entry FROM journal
             WHERE kind <> 'wave_ended' AND (SELECT wave FROM runs WHERE id = run) = $1 AND {clause}"
        );
        let rows: Vec<(i64, i64, Option<String>, String)> =
            sqlx::query_as(AssertSqlSafe(query)).bind(wave).bind(value).fetch_all(self.pool()).await?;
        let decode_row = |(run, at, item, json): (i64, i64, Option<String>, String)| JournalRow {
            run: run as u64,
            at: to_timestamp(at),
            item,
            entry: decode_entry(&json),
        };
        Ok(rows.into_iter().map(decode_row).collect())
    }

    /// Returns the jobs of every wave, oldest first.
    pub async fn load_all_jobs(&self) -> Result<Vec<PastJob>> {
        self.query_jobs("NULL", "$1 = '' AND $2 = ''", ["", ""]).await
    }

    pub async fn load_unfinished_jobs(&self, wave: &str) -> Result<Vec<PastJob>> {
        self.query_jobs("launch", "ended_at IS NULL AND wave = $1 AND $2 = ''", [wave, ""]).await
    }

    pub async fn load_item_jobs(&self, wave: &str, item: &ItemId) -> Result<Vec<PastJob>> {
        self.query_jobs("launch", "wave = $1 AND item = $2", [wave, item]).await
    }

    async fn query_jobs(&self, launch_column: &str, clause: &str, values: [&str; 2]) -> Result<Vec<PastJob>> {
        let query = format!(
            "SELECT id, first_run, run, wave, item, title, step, attempt, pick, started_at, ended_at, tokens, reported, cost,
             accepted, judged_at, {launch_column} AS launch FROM jobs WHERE {clause} ORDER BY id"
        );
        let rows = sqlx::query(AssertSqlSafe(query)).bind(values[0]).bind(values[1]).fetch_all(self.pool()).await?;
        rows.iter().map(decode_job_row).collect()
    }

    /// Returns the reported usage of the ended jobs of `runs`, and the tokens that their budget charged.
    pub async fn sum_run_usage(&self, runs: &[u64]) -> Result<(UsageTotals, u64)> {
        let [tokens, reported, cost] = ["tokens", "reported", "cost"].map(format_sum_expression);
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT COUNT(tokens), COUNT(reported), COUNT(cost), {tokens}, {reported}, {cost} FROM jobs
             WHERE run IN ({})",
            format_run_list(runs)
        )));
        let (jobs, reported_count, costed_count, charged, tokens, cost): (i64, i64, i64, f64, f64, f64) =
            query.fetch_one(self.pool()).await?;
        let (tokens, cost_usd) =
            ((reported_count > 0).then_some(tokens as u64), (costed_count > 0).then_some(cost / 1e6));
        Ok((
            UsageTotals { tokens, cost_usd, jobs: jobs as usize, unreported: (jobs - reported_count) as usize },
            charged as u64,
        ))
    }

    /// Returns the recent attempt time per accepted item. An attempt that spans two runs is excluded.
    pub async fn estimate_item_duration(&self) -> Result<Option<SignedDuration>> {
        let [durations, accepted] = ["judged_at - started_at", "accepted"].map(format_sum_expression);
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT {durations}, {accepted} FROM jobs WHERE id > (SELECT MAX(id) FROM jobs) - $1
             AND judged_at <= COALESCE((SELECT runs.started_at FROM runs WHERE runs.id = first_run + 1), judged_at)"
        )));
        let (millis, accepted): (f64, f64) = query.bind(PACE_SAMPLE_JOBS).fetch_one(self.pool()).await?;
        Ok((accepted > 0.0).then(|| SignedDuration::from_millis((millis / accepted) as i64)))
    }

    /// Merges the fingerprints of every retained run.
    pub async fn load_secret_fingerprints(&self) -> Result<SecretFingerprints> {
        let all: Vec<String> = sqlx::query_scalar("SELECT DISTINCT prints FROM runs").fetch_all(self.pool()).await?;
        all.iter().try_fold(SecretFingerprints::default(), |all, json| Ok(all.merge_fingerprints(decode_json(json)?)))
    }
}

/// An entry that is corrupt, or that a newer gbfleet wrote, becomes a notice, so that the other entries stay readable.
fn decode_entry(json: &str) -> JournalEntry {
    serde_json::from_str(json).unwrap_or_else(|error| {
        tracing::debug!(%error, "cannot decode a journal entry");
        let cause = truncate_to_line(&error.to_string(), 80);
        JournalEntry::from_notice(format!("cannot decode a journal entry, possibly from a newer gbfleet: {cause}"))
    })
}

/// Returns SQL for a sum that cannot overflow, and is 0 over no rows.
fn format_sum_expression(value: &str) -> String {
    format!("COALESCE(SUM(CAST({value} AS DOUBLE PRECISION)), 0.0)")
}

/// Starts with 0, which is not a run id, so that the list is never empty.
fn format_run_list(runs: &[u64]) -> String {
    runs.iter().fold("0".into(), |list, run| format!("{list}, {run}"))
}

fn decode_job_row(row: &AnyRow) -> Result<PastJob> {
    let (get_integer, get_text) = (|name| row.try_get::<Option<i64>, _>(name), |name| row.try_get::<String, _>(name));
    let get_unsigned = |name| get_integer(name).map(|value| value.unwrap_or(0) as u64);
    Ok(PastJob {
        job: JobId(get_unsigned("id")?),
        first_run: get_unsigned("first_run")?,
        run: get_unsigned("run")?,
        wave: get_text("wave")?,
        item: ItemId(get_text("item")?),
        title: get_text("title")?,
        step: from_wire_name(&get_text("step")?).unwrap_or(Step::Build),
        attempt: get_unsigned("attempt")? as u32,
        selection: decode_json(&get_text("pick")?)?,
        launch: row.try_get::<Option<String>, _>("launch")?.as_deref().map(decode_json).transpose()?,
        started_at: to_timestamp(get_unsigned("started_at")? as i64),
        ended_at: get_integer("ended_at")?.map(to_timestamp),
        is_charged: get_integer("tokens")?.is_some(),
        reported_tokens: get_integer("reported")?.map(|tokens| tokens as u64),
        cost_usd: get_integer("cost")?.map(|cost| cost as f64 / 1e6),
        judged: get_integer("accepted")?.map(|accepted| accepted == 1).zip(get_integer("judged_at")?.map(to_timestamp)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn undecodable_entry_is_returned_as_a_notice() {
        let database = Database::create_in_memory().await.unwrap();
        let rows = r#"INSERT INTO runs VALUES (1, 'wave', 0, 1, '{}');
                      INSERT INTO journal VALUES (1, 1, 0, 'future', NULL, '{"event":"future"}')"#;
        sqlx::raw_sql(rows).execute(database.pool()).await.unwrap();
        let wave_entries = database.load_journal_since_run("wave", 1).await.unwrap().into_iter().map(|row| row.entry);
        let recent_entries = database.load_recent_entries(1).await.unwrap().into_iter().map(|(_, entry)| entry);
        let is_reported =
            |entry: &JournalEntry| matches!(entry, JournalEntry::Notice { text, .. } if text.contains("`future`"));
        assert_eq!(wave_entries.chain(recent_entries).filter(is_reported).count(), 2);
    }
}
