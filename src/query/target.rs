//! The wave that a query reads.

use crate::{cluster::DatabaseUrl, model::Variables, repo::Repo};

#[derive(Clone)]
pub struct QueryTarget {
    pub repo: Repo,
    pub wave: String,
    pub variables: Variables,
    /// For a shared wave: the ledger's URL, and the wave's name in it.
    pub ledger: Option<(DatabaseUrl, String)>,
}
