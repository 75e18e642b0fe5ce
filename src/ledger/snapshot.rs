//! Stores a wave's snapshot in pages, so that an update writes few rows and a query for one item reads one.

use jiff::Timestamp;

use super::{
    database::{Database, decode_json},
    queries::to_timestamp,
};
use crate::model::{Error, ItemSnapshot, LastRun, PLAN_WAVE, Result, WaveSnapshot};

const ITEMS_PER_PAGE: usize = 64;

/// The `ids` and `content` columns of each page. Page 0 is the summary, and the others have one item per line.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct SnapshotPages(Vec<(String, String)>);

impl SnapshotPages {
    pub fn from_snapshot(snapshot: &WaveSnapshot) -> Result<Self> {
        let encode_page = |items: &[ItemSnapshot]| {
            let lines: Vec<String> = items.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
            Ok((items.iter().map(|item| format_id_entry(&item.id)).collect(), lines.join("\n")))
        };
        let summary = serde_json::to_string(&snapshot.summary).map(|json| (String::new(), json));
        let pages = std::iter::once(summary).chain(snapshot.items.chunks(ITEMS_PER_PAGE).map(encode_page));
        pages.collect::<Result<_, _>>().map(Self).map_err(Error::internal)
    }

    /// Writes the summary, and the pages that differ from `stored`.
    pub async fn write_changed_pages(
        &self,
        stored: &Self,
        connection: &mut sqlx::AnyConnection,
        wave: &str,
        run: i64,
        now: Timestamp,
    ) -> Result<()> {
        let delete = sqlx::query("DELETE FROM outlooks WHERE wave = $1 AND page >= $2");
        delete.bind(wave).bind(self.0.len() as i64).execute(&mut *connection).await?;
        let changed = self.0.iter().enumerate().filter(|&(page, new)| page == 0 || stored.0.get(page) != Some(new));
        for (page, (ids, content)) in changed {
            let upsert = "INSERT INTO outlooks (wave, page, ids, run, at, content) VALUES ($1, $2, $3, $4, $5, $6)
                          ON CONFLICT (wave, page) DO UPDATE
                          SET ids = excluded.ids, run = excluded.run, at = excluded.at, content = excluded.content";
            let upsert = sqlx::query(upsert).bind(wave).bind(page as i64).bind(ids.as_str()).bind(run);
            upsert.bind(now.as_millisecond()).bind(content.as_str()).execute(&mut *connection).await?;
        }
        Ok(())
    }
}

fn format_id_entry(id: &str) -> String {
    format!("\n{}\n", id.to_lowercase())
}

impl Database {
    pub async fn load_last_run(&self, wave: &str) -> Result<Option<LastRun>> {
        let query = sqlx::query_as(
            "SELECT run, pid, started_at, at, content FROM outlooks JOIN runs ON runs.id = run
             WHERE outlooks.wave = $1 AND page = 0",
        );
        let row: Option<(i64, i64, i64, i64, String)> = query.bind(wave).fetch_optional(self.pool()).await?;
        let Some((run, pid, started_at, at, json)) = row else { return Ok(None) };
        let (started_at, updated_at, summary) = (to_timestamp(started_at), to_timestamp(at), decode_json(&json)?);
        Ok(Some(LastRun { run: run as u64, pid: pid as u32, started_at, updated_at, summary }))
    }

    /// Returns every item of the wave's last run, or only the item `id`, compared case-insensitively.
    pub async fn load_item_snapshots(&self, wave: &str, id: Option<&str>) -> Result<Vec<ItemSnapshot>> {
        let query = sqlx::query_scalar(
            "SELECT content FROM outlooks WHERE wave = $1 AND page > 0 AND REPLACE(ids, $2, '') <> ids ORDER BY page",
        );
        let pages: Vec<String> =
            query.bind(wave).bind(id.map_or("\n".into(), format_id_entry)).fetch_all(self.pool()).await?;
        let mut items: Vec<ItemSnapshot> =
            pages.iter().flat_map(|page| page.lines()).map(decode_json).collect::<Result<_>>()?;
        items.retain(|item| id.is_none_or(|id| format_id_entry(id) == format_id_entry(&item.id)));
        Ok(items)
    }

    /// Returns the waves that have run in this ledger, most recent first.
    pub async fn list_waves(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT wave FROM outlooks WHERE page = 0 AND wave <> $1 ORDER BY run DESC");
        Ok(query.bind(PLAN_WAVE).fetch_all(self.pool()).await?)
    }
}
