//! Small key-value rows, in the `facts` table.

use jiff::Timestamp;

use super::database::Database;
use crate::model::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub enum MetadataKind {
    /// A wave's base branch, keyed by the wave's name.
    Base,
    /// A tree that passed verify, keyed by a digest of the tree and the commands.
    VerifiedTree,
    /// A directory that may contain slots.
    Workspace,
    /// A seat on a Graphban server, or the wave's seat pool.
    Seat,
    /// The salt of this ledger's secret fingerprints.
    Salt,
    /// A wave whose last run in this repository was shared.
    SharedWave,
}

impl MetadataKind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::VerifiedTree => "passed",
            Self::Workspace => "workspace",
            Self::Seat => "seat",
            Self::Salt => "salt",
            Self::SharedWave => "shared",
        }
    }
}

impl Database {
    pub async fn get_metadata(&self, kind: MetadataKind, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM facts WHERE kind = $1 AND name = $2");
        Ok(query.bind(kind.as_str()).bind(name).fetch_optional(self.pool()).await?)
    }

    /// Returns each name and value of `kind`, sorted by name.
    pub async fn list_metadata(&self, kind: MetadataKind) -> Result<Vec<(String, String)>> {
        let query = sqlx::query_as("SELECT name, value FROM facts WHERE kind = $1 ORDER BY name");
        Ok(query.bind(kind.as_str()).fetch_all(self.pool()).await?)
    }

    pub async fn set_metadata(&self, kind: MetadataKind, name: &str, value: &str) -> Result<()> {
        let upsert = "INSERT INTO facts (kind, name, value, at) VALUES ($1, $2, $3, $4)
                      ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value, at = excluded.at";
        let upsert = sqlx::query(upsert).bind(kind.as_str()).bind(name).bind(value);
        Ok(upsert.bind(Timestamp::now().as_millisecond()).execute(self.pool()).await.map(drop)?)
    }

    pub async fn delete_metadata(&self, kind: MetadataKind, name: &str) -> Result<()> {
        let delete = sqlx::query("DELETE FROM facts WHERE kind = $1 AND name = $2");
        Ok(delete.bind(kind.as_str()).bind(name).execute(self.pool()).await.map(drop)?)
    }

    pub async fn get_or_create_salt(&self) -> Result<u64> {
        if let Some(salt) = self.get_metadata(MetadataKind::Salt, "").await?.and_then(|salt| salt.parse().ok()) {
            return Ok(salt);
        }
        let salt = getrandom::u64().map_err(Error::internal)?;
        self.set_metadata(MetadataKind::Salt, "", &salt.to_string()).await.map(|()| salt)
    }
}
