//! The statements of one sync: it stores a member's changes, and reads those of its peers.

use std::collections::BTreeSet;

use sqlx::AnyConnection;

use super::{
    ledger::SharedLedger,
    protocol::{ClaimRow, Membership, SyncRead, SyncWrite},
    tables::{list_member_rows, to_usage_column},
};
use crate::{
    ledger::{decode_json, encode_json},
    model::{BudgetUsage, ItemKey, LandingLockState, Result},
};

/// Key, holder, machine, record, version and writer.
type ClaimColumns = (String, Option<i64>, String, String, i64, i64);

pub(super) struct SyncOutcome {
    /// Lacks what `claim_rows` holds.
    read: SyncRead,
    claim_rows: Vec<ClaimColumns>,
    pub(super) is_oldest_member: bool,
}

impl SyncOutcome {
    pub(super) fn into_read(self, run_id: i64) -> Result<SyncRead> {
        let mut read = self.read;
        for (key, holder, machine, json, version, writer) in self.claim_rows {
            read.seen_version = read.seen_version.max(version);
            if writer != run_id && holder == Some(run_id) {
                read.inherited.insert(ItemKey(key));
            } else if writer != run_id {
                let row = ClaimRow { is_held: holder.is_some(), machine, record: decode_json(&json)? };
                read.rows.insert(ItemKey(key), row);
            }
        }
        Ok(read)
    }
}

/// Makes one attempt. Returns `None` if the membership has ended.
pub(super) async fn run_sync(
    ledger: &SharedLedger,
    member: &Membership,
    write: &SyncWrite,
) -> sqlx::Result<Option<SyncOutcome>> {
    if !write.needs_version() {
        let mut connection = ledger.database().pool().acquire().await?;
        if write.usage.is_some() && !write_usage(&mut connection, member, write, 0).await? {
            return Ok(None);
        }
        return read_changes(&mut connection, member, write, BTreeSet::new()).await;
    }
    let (mut transaction, version) = ledger.begin_versioned_transaction().await?;
    if !write_usage(&mut transaction, member, write, version).await? {
        return Ok(None);
    }
    let granted = write_claims(&mut transaction, member, write, version).await?;
    let outcome = read_changes(&mut transaction, member, write, granted).await?;
    transaction.commit().await.map(|()| outcome)
}

/// Returns `false` if the lease is revoked. Otherwise the member's row is now locked, so no peer can revoke the lease
/// during the transaction.
async fn write_usage(
    connection: &mut AnyConnection,
    member: &Membership,
    write: &SyncWrite,
    version: i64,
) -> sqlx::Result<bool> {
    let update = sqlx::query(
        "UPDATE members SET spent = COALESCE($1, spent), running = COALESCE($2, running),
         reserved = COALESCE($3, reserved), items = COALESCE($4, items), jobs = COALESCE($5, jobs),
         ticket = CASE WHEN $6 = 1 THEN $7 ELSE ticket END WHERE run = $8 AND lease_until > 0",
    );
    let list_counts = |usage: BudgetUsage| {
        let BudgetUsage { spent_tokens, running_tokens, reserved_tokens, item_count, job_count } = usage;
        [spent_tokens, running_tokens, reserved_tokens, item_count as u64, job_count as u64].map(Some)
    };
    let counts = write.usage.map_or_default(list_counts);
    let update = counts.into_iter().fold(update, |update, count| update.bind(count.map(to_usage_column)));
    let ticket = (write.landing_lock == Some(LandingLockState::Requested)).then_some(version);
    let update = update.bind(i64::from(write.landing_lock.is_some())).bind(ticket).bind(member.run_id);
    Ok(update.execute(connection).await?.rows_affected() == 1)
}

/// Writes only rows that `member` holds, or that are free and unchanged since it read them. Returns the granted claims.
async fn write_claims(
    connection: &mut AnyConnection,
    member: &Membership,
    write: &SyncWrite,
    version: i64,
) -> sqlx::Result<BTreeSet<ItemKey>> {
    let mut granted = BTreeSet::new();
    for key in write.records.keys().chain(&write.claims).collect::<BTreeSet<_>>() {
        let upsert = sqlx::query(
            "INSERT INTO claims (wave, item_key, holder, machine, standing, version, writer)
             VALUES ($1, $2, $3, $4, COALESCE($5, '{}'), $6, $7)
             ON CONFLICT (wave, item_key) DO UPDATE SET
                 holder = CASE WHEN $8 = 1 THEN $3 ELSE claims.holder END, machine = $4,
                 standing = COALESCE($5, claims.standing), version = $6, writer = $7
             WHERE claims.holder = $7 OR (claims.holder IS NULL AND (claims.version <= $9 OR claims.writer = $7))",
        );
        let is_claim = write.claims.contains(key);
        let upsert = upsert.bind(&member.wave).bind(&**key).bind(is_claim.then_some(member.run_id));
        let upsert = upsert.bind(&member.config.machine).bind(write.records.get(key).map(encode_json).transpose()?);
        let changes_holder = i64::from(is_claim || write.releases.contains(key));
        let upsert = upsert.bind(version).bind(member.run_id).bind(changes_holder).bind(write.seen_version);
        if upsert.execute(&mut *connection).await?.rows_affected() == 1 && is_claim {
            granted.insert(key.clone());
        }
    }
    Ok(granted)
}

/// Reads the tickets before the claims, so the member with the lowest ticket has read every earlier landing.
async fn read_changes(
    connection: &mut AnyConnection,
    member: &Membership,
    write: &SyncWrite,
    granted: BTreeSet<ItemKey>,
) -> sqlx::Result<Option<SyncOutcome>> {
    let (own_rows, peers): (Vec<_>, Vec<_>) =
        list_member_rows(connection, member).await?.into_iter().partition(|row| row.run_id == member.run_id);
    let Some(own_row) = own_rows.first().filter(|row| row.state.is_active()) else { return Ok(None) };
    let changed = sqlx::query_as(
        "SELECT item_key, holder, machine, standing, version, writer FROM claims WHERE wave = $1 AND version > $2",
    );
    let mut claim_rows: Vec<ClaimColumns> =
        changed.bind(&member.wave).bind(write.seen_version).fetch_all(&mut *connection).await?;
    // The member's backlog may have lacked the item when the row of a rejected claim was last read.
    for key in write.claims.difference(&granted) {
        if claim_rows.iter().all(|row| row.0 != **key) {
            let rejected = sqlx::query_as(
                "SELECT item_key, holder, machine, standing, version, writer FROM claims
                 WHERE wave = $1 AND item_key = $2",
            );
            claim_rows.push(rejected.bind(&member.wave).bind(&**key).fetch_one(&mut *connection).await?);
        }
    }
    let active_peers = || peers.iter().filter(|peer| peer.state.is_active());
    let is_lowest = |ticket: i64| active_peers().all(|peer| peer.ticket.is_none_or(|other| other > ticket));
    let round_usage = peers.iter().filter(|peer| peer.is_in_round).map(|peer| peer.usage);
    let read = SyncRead {
        seen_version: write.seen_version,
        granted,
        peer_usage: round_usage.fold(BudgetUsage::default(), BudgetUsage::saturating_add),
        peer_count: active_peers().count(),
        has_lowest_ticket: own_row.ticket.is_some_and(is_lowest),
        has_expired_peer: active_peers().any(|peer| peer.is_expired),
        ..SyncRead::default()
    };
    let is_oldest_member = active_peers().all(|peer| peer.run_id > member.run_id);
    Ok(Some(SyncOutcome { read, claim_rows, is_oldest_member }))
}
