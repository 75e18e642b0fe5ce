//! The ledger: the database that stores the journal, item records, jobs and snapshots between waves, and the lock
//! that gives one supervisor write access. It makes no decisions.

mod database;
mod integrity;
mod job_statistics;
mod journal;
mod lock;
mod metadata;
mod queries;
mod retention;
mod snapshot;
mod sqlite_url;

pub use database::Database;
pub use journal::Journal;
pub use lock::SupervisorLock;
pub use metadata::MetadataKind;

// For `cluster`, which stores a shared wave in the same tables.
pub(crate) use self::{
    database::{DURABLE_PRAGMAS, POSTGRES, RETAINED_RUN_COUNT, SQLITE, check_schema_version, decode_json, encode_json},
    integrity::check_integrity,
    journal::{insert_run, to_sql_integer},
    queries::to_timestamp,
    sqlite_url::format_sqlite_url,
};
