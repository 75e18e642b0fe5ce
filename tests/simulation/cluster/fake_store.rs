//! `ClusterStore` on the in-memory tables, with latency, outages and lost replies.

use gbfleet::{
    cluster::{ClusterStore, ExpiredMember, Membership, SyncRead, SyncWrite},
    model::{Error, ErrorKind, Result, Sha},
};

use super::{executor::SupervisorProcess, world::ClusterWorld};

/// How long an operation retries during an outage: normally, and once the wave is stopping.
const RETRY_TIMEOUT_MS: u64 = 10_000;
const SHUTDOWN_TIMEOUT_MS: u64 = 3_000;
const RETRY_INTERVAL_MS: u64 = 200;

pub struct SimulatedStore {
    pub process: SupervisorProcess,
    pub membership: Membership,
}

impl SimulatedStore {
    /// Repeats `statement` if its reply is lost. It returns `None` if the lease is lost.
    async fn call_ledger<T>(&self, statement: impl Fn(&mut ClusterWorld, usize) -> Option<T>) -> Result<T> {
        let (process, started_at) = (&self.process, self.process.get_time());
        loop {
            process.simulate_latency().await;
            if process.with_world(|world| world.now < world.get_machine(process.run).ledger_outage_end) {
                let timeout = if self.is_stopping() { SHUTDOWN_TIMEOUT_MS } else { RETRY_TIMEOUT_MS };
                if process.get_time() >= started_at + timeout {
                    return Err(Error::from_message(ErrorKind::Unreachable, "ledger outage"));
                }
                process.sleep_ms(RETRY_INTERVAL_MS).await;
                continue;
            }
            let reply = process.with_world(|world| statement(world, process.run));
            process.simulate_latency().await;
            if !process.with_world(|world| world.rng.draw_bool(world.scenario.fault_rates.reply_loss / 4)) {
                return reply.ok_or_else(|| Error::from_message(ErrorKind::Unreachable, "lease lost"));
            }
        }
    }
}

impl ClusterStore for SimulatedStore {
    fn membership(&self) -> &Membership {
        &self.membership
    }

    fn is_stopping(&self) -> bool {
        self.process.with_world(|world| world.runs[self.process.run].is_stopping)
    }

    async fn renew_lease(&self, pushing_from: Option<&Sha>) -> Result<()> {
        self.call_ledger(|world, run| world.tables.renew_lease(world.now, run, pushing_from)).await
    }

    async fn sync_claims(&self, write: &SyncWrite) -> Result<SyncRead> {
        let run_sync = |world: &mut ClusterWorld, run| {
            world.tables.sync_claims(world.now, run, write).inspect(|_| world.record_sync_write(run))
        };
        let read = self.call_ledger(run_sync).await?;
        if !(write.claims.is_empty() && write.releases.is_empty()) {
            self.process.maybe_inject_fault();
        }
        Ok(read)
    }

    async fn revoke_expired_leases(&self) -> Result<Vec<ExpiredMember>> {
        self.call_ledger(|world, run| Some(world.tables.revoke_expired_leases(world.now, run))).await
    }

    async fn remove_expired_member(&self, member: &ExpiredMember) -> Result<()> {
        let remove_member = |world: &mut ClusterWorld, run| {
            world.tables.deactivate_member(member.run_id as usize);
            world.record_change(|| format!("run {run} takes over from run {}", member.run_id));
            Some(())
        };
        self.call_ledger(remove_member).await
    }

    async fn leave_wave(&self) -> Result<bool> {
        self.call_ledger(|world, run| Some(world.tables.deactivate_member(run))).await
    }
}
