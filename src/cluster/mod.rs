//! The I/O of a wave that several supervisors share. `wave::cluster` makes the decisions.
//!
//! The store orders claims and landings, and the git remote carries the work. [`ClusterClient`] is generic over both
//! and over the clock, so the simulation runs it unchanged.

mod checkpoint;
mod client;
mod clock;
mod join;
mod journal_replicator;
mod remote;
mod store;

pub use client::ClusterClient;
pub use clock::Clock;
pub use join::{join_wave, load_cluster_state, load_landed_records, locate_wave, update_remote_branch};
pub use journal_replicator::JournalReplicator;
pub use remote::{GitRemote, NoticeSink};
pub use store::{
    ClaimRow, ClusterStore, DatabaseUrl, ExpiredMember, MemberConfig, Membership, SharedLedger, SqlMember, SyncRead,
    SyncWrite, renew_lease_periodically,
};
