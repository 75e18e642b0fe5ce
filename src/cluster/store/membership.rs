//! [`ClusterStore`] in SQL: joining, the lease, leaving, and the removal of expired members.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use jiff::Timestamp;
use tokio::task::JoinSet;

use super::{
    ledger::SharedLedger,
    protocol::{ClusterStore, ExpiredMember, MemberConfig, Membership, SyncRead, SyncWrite, renew_lease_periodically},
    sync::run_sync,
    tables::{list_member_rows, transfer_claims},
};
use crate::{
    cluster::clock::SystemClock,
    ledger::insert_run,
    model::{Error, ErrorKind, MemberState, Result, SecretFingerprints, Sha, to_wire_name},
};

const DAY_MS: i64 = 24 * 3600 * 1000;
const MEMBER_RETENTION_MS: i64 = 90 * DAY_MS;

/// A handle on one supervisor's row in `members`. Clones share their state.
#[derive(Clone)]
pub struct SqlMember {
    ledger: SharedLedger,
    membership: Membership,
    /// Set for the oldest active member, which writes the wave's snapshot.
    is_snapshot_writer: Arc<AtomicBool>,
    /// Dropping the last reference cancels the heartbeat.
    _heartbeat: Option<Arc<JoinSet<()>>>,
}

impl SqlMember {
    /// Inherits the claims of the clone's previous supervisor, which is dead because the caller holds the repo's lock.
    pub async fn join_wave(ledger: SharedLedger, config: MemberConfig) -> Result<Self> {
        let (run_id, round) = ledger.retry_policy().run_with_retry(|| insert_member(&ledger, &config)).await?;
        let membership = Membership { wave: ledger.wave().to_owned(), run_id, round, config };
        Ok(Self { ledger, membership, is_snapshot_writer: Arc::default(), _heartbeat: None })
    }

    pub(in crate::cluster) fn with_heartbeat(self) -> Self {
        let (mut tasks, member) = (JoinSet::new(), self.clone());
        tasks.spawn(async move { renew_lease_periodically(&member, &SystemClock::default()).await });
        Self { _heartbeat: Some(Arc::new(tasks)), ..self }
    }

    pub(in crate::cluster) fn ledger(&self) -> &SharedLedger {
        &self.ledger
    }

    pub(in crate::cluster) fn is_snapshot_writer(&self) -> bool {
        self.is_snapshot_writer.load(Relaxed)
    }

    /// From now on, an operation waits only 3 s for an unreachable database.
    pub fn shorten_timeouts(&self) {
        self.ledger.retry_policy().begin_shutdown();
    }

    /// Leaves after a failed start-up, so that peers do not wait for the lease to expire.
    pub async fn abandon_wave(&self) {
        self.shorten_timeouts();
        if let Err(error) = self.leave_wave().await {
            tracing::debug!(%error, "leaving the shared wave failed");
        }
    }

    /// Whether no member is building on the wave's branch yet.
    pub(in crate::cluster) async fn is_alone(&self) -> Result<bool> {
        let pool = self.ledger.database().pool();
        let list_rows = || async { list_member_rows(&mut *pool.acquire().await?, &self.membership).await };
        let rows = self.ledger.retry_policy().run_with_retry(list_rows).await?;
        Ok(rows.iter().all(|row| row.state != MemberState::Running))
    }

    /// From now on the member builds on the wave's branch, and an operation retries for a whole lease.
    pub(in crate::cluster) async fn mark_running(&self) -> Result<()> {
        self.ledger.retry_policy().extend_timeout(self.membership.config.lease);
        let update_state = || {
            let update = sqlx::query("UPDATE members SET state = 'running' WHERE run = $1 AND lease_until > 0");
            update.bind(self.membership.run_id).execute(self.ledger.database().pool())
        };
        let row_count = self.ledger.retry_policy().run_with_retry(update_state).await?.rows_affected();
        (row_count == 1).ok_or_else(|| self.create_lease_lost_error())
    }

    /// Sums the tokens that the repo's waves spent in the last 24 hours, excluding this round. `local_spend` is this
    /// clone's own total, including this round.
    pub async fn sum_daily_spend(&self, mut local_spend: u64) -> Result<u64> {
        let list_rows = || {
            let query = sqlx::query_as(
                "SELECT wave, round, checkout, spent, running FROM members WHERE seen_at > (SELECT now FROM clock) - $1",
            );
            query.bind(DAY_MS).fetch_all(self.ledger.database().pool())
        };
        let rows: Vec<(String, String, String, i64, i64)> =
            self.ledger.retry_policy().run_with_retry(list_rows).await?;
        let get_repo_name = |wave: &str| wave.rsplit_once('/').map(|(repo, _)| repo.to_owned());
        let (own, mut peer_spend) = (&self.membership, 0u64);
        for (wave, round, checkout_id, spent, running) in rows {
            match (wave == own.wave && round == own.round, checkout_id == own.config.checkout_id) {
                (true, true) => local_spend = local_spend.saturating_sub(spent as u64),
                (false, false) if get_repo_name(&wave) == get_repo_name(&own.wave) => {
                    peer_spend = peer_spend.saturating_add(spent as u64 + running as u64)
                }
                _ => {}
            }
        }
        Ok(peer_spend.saturating_add(local_spend))
    }

    /// Sets the final `state` of `run_id` and frees its claims. Returns whether no active member remains.
    async fn deactivate_member(&self, run_id: i64, state: MemberState) -> sqlx::Result<bool> {
        let (mut transaction, version) = self.ledger.begin_versioned_transaction().await?;
        // A lost member's jobs may still be running, so its reservation counts as used.
        let update = sqlx::query(
            "UPDATE members SET state = $1, lease_until = 0, ticket = NULL, running = running + reserved,
             reserved = 0, items = 0, jobs = 0 WHERE run = $2 AND state IN ('opening', 'running')",
        );
        update.bind(to_wire_name(state)).bind(run_id).execute(&mut *transaction).await?;
        transfer_claims(&mut transaction, &self.membership.wave, run_id, None, version).await?;
        let prune = sqlx::query("DELETE FROM members WHERE wave = $1 AND seen_at < (SELECT now FROM clock) - $2");
        prune.bind(&self.membership.wave).bind(MEMBER_RETENTION_MS).execute(&mut *transaction).await?;
        let rows = list_member_rows(&mut transaction, &self.membership).await?;
        transaction.commit().await.map(|()| !rows.iter().any(|row| row.state.is_active()))
    }

    fn create_lease_lost_error(&self) -> Error {
        let lease = humantime::format_duration(self.membership.config.lease);
        Error::new(
            ErrorKind::Unreachable,
            format_args!("this supervisor's lease was not renewed within {lease}, and another supervisor revoked it"),
            "Work is saved on the item branches. Run again to rejoin the wave",
        )
    }
}

impl ClusterStore for SqlMember {
    fn membership(&self) -> &Membership {
        &self.membership
    }

    fn is_stopping(&self) -> bool {
        self.ledger.retry_policy().is_stopping()
    }

    async fn renew_lease(&self, pushing_from: Option<&Sha>) -> Result<()> {
        let update_lease = || {
            let update = sqlx::query(
                "UPDATE members SET lease_until = (SELECT now FROM clock) + $1, seen_at = (SELECT now FROM clock),
                 pushing_from = COALESCE($2, pushing_from) WHERE run = $3 AND lease_until > 0",
            );
            let update = update.bind(self.membership.config.lease.as_millis() as i64);
            let update = update.bind(pushing_from.map(|commit| &**commit)).bind(self.membership.run_id);
            update.execute(self.ledger.database().pool())
        };
        let row_count = self.ledger.retry_policy().run_with_retry(update_lease).await?.rows_affected();
        (row_count == 1).ok_or_else(|| self.create_lease_lost_error())
    }

    async fn sync_claims(&self, write: &SyncWrite) -> Result<SyncRead> {
        let outcome = self.ledger.retry_policy().run_with_retry(|| run_sync(&self.ledger, &self.membership, write));
        let outcome = outcome.await?.ok_or_else(|| self.create_lease_lost_error())?;
        self.is_snapshot_writer.store(outcome.is_oldest_member, Relaxed);
        outcome.into_read(self.membership.run_id)
    }

    async fn revoke_expired_leases(&self) -> Result<Vec<ExpiredMember>> {
        let revoke_leases = || {
            let update = sqlx::query_as(
                "UPDATE members SET lease_until = 0 WHERE wave = $1 AND run <> $2 AND state IN ('opening', 'running')
                 AND lease_until < (SELECT now FROM clock) RETURNING run, machine, pushing_from",
            );
            update.bind(&self.membership.wave).bind(self.membership.run_id).fetch_all(self.ledger.database().pool())
        };
        let rows: Vec<(i64, String, Option<String>)> = self.ledger.retry_policy().run_with_retry(revoke_leases).await?;
        let rows = rows.into_iter();
        Ok(rows.map(|(run_id, machine, from)| ExpiredMember { run_id, machine, pushing_from: from.map(Sha) }).collect())
    }

    async fn remove_expired_member(&self, member: &ExpiredMember) -> Result<()> {
        let deactivate = || self.deactivate_member(member.run_id, MemberState::Lost);
        self.ledger.retry_policy().run_with_retry(deactivate).await.map(drop)
    }

    async fn leave_wave(&self) -> Result<bool> {
        let deactivate = || self.deactivate_member(self.membership.run_id, MemberState::Left);
        let is_last = self.ledger.retry_policy().run_with_retry(deactivate).await?;
        self.is_snapshot_writer.store(is_last, Relaxed);
        Ok(is_last)
    }
}

/// Returns the new member's run id and round.
async fn insert_member(ledger: &SharedLedger, config: &MemberConfig) -> sqlx::Result<(i64, String)> {
    let ((mut transaction, version), wave) = (ledger.begin_versioned_transaction().await?, ledger.wave());
    let query = sqlx::query_scalar(
        "SELECT round FROM members WHERE wave = $1 AND state IN ('opening', 'running')
         AND lease_until >= (SELECT now FROM clock) ORDER BY run DESC",
    );
    let current_round: Option<String> = query.bind(wave).fetch_optional(&mut *transaction).await?;
    // `--round` cannot contain a space, so a generated name cannot collide with it.
    let round = config.round.clone().or(current_round).unwrap_or(format!("from {version}"));
    let run_id = insert_run(&mut *transaction, wave, &SecretFingerprints::default(), Timestamp::now()).await?;
    let revoke = sqlx::query_as(
        "UPDATE members SET lease_until = 0 WHERE wave = $1 AND checkout = $2 AND lease_until > 0
         RETURNING run, running + reserved, items, jobs",
    );
    let previous: Option<(i64, i64, i64, i64)> =
        revoke.bind(wave).bind(&config.checkout_id).fetch_optional(&mut *transaction).await?;
    // The previous supervisor's jobs are adopted, and their tokens stay reserved until they are counted again.
    let (_, reserved_tokens, item_count, job_count) = previous.unwrap_or_default();
    if let Some((previous_run_id, ..)) = previous {
        let clear = sqlx::query("UPDATE members SET running = 0, reserved = 0, items = 0, jobs = 0 WHERE run = $1");
        clear.bind(previous_run_id).execute(&mut *transaction).await?;
        transfer_claims(&mut transaction, wave, previous_run_id, Some(run_id), version).await?;
    }
    let insert = sqlx::query(
        "INSERT INTO members (run, wave, round, machine, checkout, state, lease_until, seen_at, reserved, items, jobs)
         SELECT $1, $2, $3, $4, $5, 'opening', now + $6, now, $7, $8, $9 FROM clock",
    );
    let insert = insert.bind(run_id).bind(wave).bind(&round).bind(&config.machine).bind(&config.checkout_id);
    let insert = insert.bind(config.lease.as_millis() as i64).bind(reserved_tokens).bind(item_count).bind(job_count);
    insert.execute(&mut *transaction).await?;
    transaction.commit().await.map(|()| (run_id, round))
}
