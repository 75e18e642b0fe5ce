//! The supervisors of a shared wave, from the shared ledger. Logs and patches stay on the machine that produced them.

use std::collections::BTreeMap;

use crate::{
    cluster::SharedLedger,
    model::{ItemKey, ItemRecord, JournalEntry, JournalRow, LastRun, MemberState, MemberSummary, Result},
    view::RunState,
};

pub(super) struct ClusterMembers {
    store: SharedLedger,
    /// Each member with the name of its round, oldest first.
    members: Vec<(String, MemberSummary)>,
}

impl ClusterMembers {
    pub async fn load_members(store: SharedLedger) -> Result<Self> {
        Ok(Self { members: store.list_members().await?, store })
    }

    pub async fn find_record(&self, key: &ItemKey) -> Result<Option<ItemRecord>> {
        self.store.find_record(key).await
    }

    pub fn derive_run_state(&self, last_run: Option<&LastRun>) -> RunState {
        let states = || self.list_current().map(|member| member.state);
        match last_run {
            _ if states().any(MemberState::is_active) => RunState::Running,
            None => RunState::NeverRun,
            Some(run) if run.summary.is_over && states().any(|state| state == MemberState::Left) => RunState::Ended,
            Some(_) => RunState::Crashed,
        }
    }

    /// The members of the newest round, and any other member that is running.
    pub fn list_current(&self) -> impl Iterator<Item = &MemberSummary> {
        let newest = self.members.last().map(|(round, _)| round);
        let current =
            self.members.iter().filter(move |(round, member)| Some(round) == newest || member.state.is_active());
        current.map(|(_, member)| member)
    }

    pub fn is_running(&self, run: u64) -> bool {
        self.list_current().any(|member| member.run == run && member.state.is_active())
    }

    /// The first run number in the round that contains `run`.
    pub fn find_first_run_of_round(&self, run: u64) -> u64 {
        let round = self.members.iter().find(|(_, member)| member.run == run).map(|(round, _)| round);
        self.members.iter().find(|(other, _)| Some(other) == round).map_or(run, |(_, first)| first.run)
    }

    /// Rewrites `records` so that each round is one run, whose worker count is the sum over its members.
    pub fn merge_rounds(&self, records: &mut [JournalRow]) {
        records.sort_by_key(|record| record.at);
        let mut workers_by_round: BTreeMap<u64, BTreeMap<u64, usize>> = BTreeMap::new();
        let mut first_runs: BTreeMap<u64, u64> = BTreeMap::new();
        for record in records.iter_mut() {
            let first_run = *first_runs.entry(record.run).or_insert_with(|| self.find_first_run_of_round(record.run));
            if let JournalEntry::WaveStarted { workers, .. } | JournalEntry::LimitsChanged { workers, .. } =
                &mut record.entry
            {
                let round = workers_by_round.entry(first_run).or_default();
                round.insert(record.run, *workers);
                *workers = round.values().sum();
            }
            record.run = first_run;
        }
        records.sort_by_key(|record| record.run);
    }
}
