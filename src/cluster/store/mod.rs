//! The shared ledger: Postgres, or an SQLite file for the clones of one machine.
//!
//! It holds the members, their claims, their budget usage and the landing lock, and a copy of each journal for views.

mod database_url;
mod ledger;
mod membership;
mod protocol;
mod retry;
mod sync;
mod tables;

pub use database_url::DatabaseUrl;
pub use ledger::SharedLedger;
pub use membership::SqlMember;
pub use protocol::{
    ClaimRow, ClusterStore, ExpiredMember, MemberConfig, Membership, SyncRead, SyncWrite, renew_lease_periodically,
};
pub(super) use retry::RETRY_BACKOFF;
