//! Copies a supervisor's journal to the shared ledger. Only views read the copy, so no step waits for it.

use std::time::Duration;

use backon::RetryableWithContext;
use jiff::Timestamp;
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, timeout},
};

use super::store::{ClusterStore, RETRY_BACKOFF, SqlMember};
use crate::{
    ledger::Journal,
    model::{JournalEntry, LedgerWrite, Secrets, WaveSnapshot},
};

/// How long a finished wave waits for the remaining batches.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

enum ReplicationBatch {
    Records(Vec<LedgerWrite>),
    Snapshot(Box<WaveSnapshot>),
}

pub struct JournalReplicator {
    sender: mpsc::UnboundedSender<(Timestamp, ReplicationBatch)>,
    task: JoinHandle<()>,
}

impl JournalReplicator {
    pub fn start_replication(member: SqlMember, secrets: &Secrets) -> Self {
        let ledger = member.ledger();
        let journal = Journal::from_run(ledger.database(), ledger.wave(), secrets, member.membership().run_id);
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, task: tokio::spawn(write_batches(member, journal, receiver)) }
    }

    pub fn replicate_entries(&self, writes: &[LedgerWrite]) {
        let is_replicated = |write: &&LedgerWrite| match write {
            LedgerWrite::Append(JournalEntry::JobProgress { .. } | JournalEntry::WaveEnded { .. }) => false,
            write => matches!(write, LedgerWrite::Append(_)),
        };
        let records: Vec<LedgerWrite> = writes.iter().filter(is_replicated).cloned().collect();
        if !records.is_empty() {
            _ = self.sender.send((Timestamp::now(), ReplicationBatch::Records(records)));
        }
    }

    pub fn replicate_snapshot(&self, snapshot: &WaveSnapshot) {
        _ = self.sender.send((Timestamp::now(), ReplicationBatch::Snapshot(Box::new(snapshot.clone()))));
    }

    pub async fn flush_and_close(self) {
        drop(self.sender);
        if timeout(FLUSH_TIMEOUT, self.task).await.is_err() {
            tracing::debug!(timeout = ?FLUSH_TIMEOUT, "journal replication did not finish");
        }
    }
}

async fn write_batches(
    member: SqlMember,
    mut journal: Journal,
    mut receiver: mpsc::UnboundedReceiver<(Timestamp, ReplicationBatch)>,
) {
    let (ledger, retry_policy) = (member.ledger(), member.ledger().retry_policy());
    let attempt_timeout = retry_policy.attempt_timeout();
    while let Some((at, batch)) = receiver.recv().await {
        match batch {
            ReplicationBatch::Records(records) => {
                // A batch that the database never accepts is dropped, so that it does not block later ones.
                let (deadline, records) = (Instant::now() + retry_policy.get_total_timeout(), &records);
                let commit_batch = |mut journal: Journal| async move {
                    let result = timeout(attempt_timeout, journal.commit_step(at, records)).await;
                    (journal, (result == Ok(Ok(()))).ok_or(result))
                };
                let attempts = commit_batch.retry(RETRY_BACKOFF).context(journal).when(|_| Instant::now() < deadline);
                let result;
                (journal, result) = attempts.await;
                _ = result.inspect_err(|error| tracing::debug!(?error, "journal batch not replicated"));
            }
            ReplicationBatch::Snapshot(snapshot) => {
                // The final snapshot is written in full, since peers may have written theirs as they left.
                if snapshot.summary.is_over {
                    journal.invalidate_snapshot_cache();
                }
                let is_stored = member.is_snapshot_writer()
                    && timeout(attempt_timeout, journal.store_snapshot(at, *snapshot)).await == Ok(Ok(()));
                if !is_stored {
                    journal.invalidate_snapshot_cache();
                }
            }
        }
    }
    if member.is_snapshot_writer()
        && let Err(error) = ledger.prune_old_runs().await
    {
        tracing::debug!(%error, "pruning the shared ledger failed");
    }
    ledger.database().close_pool().await;
}
