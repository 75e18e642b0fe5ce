//! Writes each step to the local journal, with secrets masked, and replicates it to a shared ledger.

use jiff::Timestamp;

use crate::{
    cluster::JournalReplicator,
    ledger::{Database, Journal},
    model::{Effect, LedgerWrite, Result, Secrets, WaveSnapshot},
    wave::Wave,
};

pub(super) struct JournalWriter {
    database: Database,
    journal: Journal,
    replicator: Option<JournalReplicator>,
    secrets: Secrets,
}

impl JournalWriter {
    pub fn new(database: Database, journal: Journal, replicator: Option<JournalReplicator>, secrets: Secrets) -> Self {
        Self { database, journal, replicator, secrets }
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// Masks the entries in `writes`, since a title or a user's message can contain a secret, and then stores them.
    pub async fn commit_step(&mut self, writes: &mut [LedgerWrite], effects: &[Effect], wave: &Wave) -> Result<()> {
        for write in &mut *writes {
            if let LedgerWrite::Append(entry) = write {
                entry.mask_secrets(&self.secrets);
            }
        }
        let result = self.journal.write_step(Timestamp::now(), writes).await;
        let replicator = self.replicator.as_ref();
        replicator.inspect(|replicator| replicator.replicate_entries(writes));
        self.journal.flush_snapshot_if_required(writes, effects, || create_snapshot(wave, replicator)).await;
        result
    }

    /// Stores a snapshot of `wave` if one is due. Returns the time of a deferred one.
    pub async fn refresh_snapshot(&mut self, wave: &Wave) -> Option<Timestamp> {
        self.journal.refresh_snapshot(|| create_snapshot(wave, self.replicator.as_ref())).await
    }

    pub async fn close_journal(self) {
        if let Some(replicator) = self.replicator {
            replicator.flush_and_close().await;
        }
        self.database.close_pool().await;
    }
}

fn create_snapshot(wave: &Wave, replicator: Option<&JournalReplicator>) -> WaveSnapshot {
    let snapshot = wave.build_snapshot();
    replicator.inspect(|replicator| replicator.replicate_snapshot(&snapshot));
    snapshot
}
