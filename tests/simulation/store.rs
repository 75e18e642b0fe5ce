//! One clone's ledger: the state that outlives a supervisor.

use std::collections::BTreeMap;

use gbfleet::model::{InitialState, ItemKey, ItemRecord, JobId, JournalEntry, LedgerWrite, OpenJob};

#[derive(Default)]
pub struct FakeLedger {
    pub records: BTreeMap<ItemKey, ItemRecord>,
    pub open_jobs: BTreeMap<JobId, OpenJob>,
    last_job_id: u64,
    /// The tokens of finished items, oldest first.
    pub item_costs: Vec<u64>,
}

impl FakeLedger {
    pub fn apply_write(&mut self, write: &LedgerWrite) {
        match write {
            LedgerWrite::SaveItem { key, record } => _ = self.records.insert(key.clone(), record.clone()),
            LedgerWrite::Append(JournalEntry::JobStarted {
                job,
                key,
                item,
                step,
                selection: pick,
                adopted: false,
                ..
            }) => {
                assert!(job.0 > self.last_job_id, "{job:?} is used twice");
                self.last_job_id = job.0;
                let (key, item, selection) = (key.clone(), item.clone(), pick.clone());
                self.open_jobs.insert(*job, OpenJob { job: *job, key, item, step: *step, selection });
            }
            LedgerWrite::Append(JournalEntry::JobEnded { job, .. }) => {
                assert!(self.open_jobs.remove(job).is_some(), "{job:?} ends twice");
            }
            LedgerWrite::Append(
                JournalEntry::Landed { tokens, .. }
                | JournalEntry::AwaitingMerge { tokens, .. }
                | JournalEntry::Parked { tokens, .. },
            ) if *tokens > 0 => self.item_costs.push(*tokens),
            LedgerWrite::Append(_) => {}
        }
    }

    /// The records and jobs of a new wave. The caller adds the rest.
    pub fn to_initial_state(&self) -> InitialState {
        InitialState {
            records: self.records.clone(),
            open_jobs: self.open_jobs.values().cloned().collect(),
            last_job_id: self.last_job_id,
            ..InitialState::default()
        }
    }
}
