//! Drives the core with scripted events, for tests of one behaviour.

use std::sync::Arc;

use gbfleet::{
    model::{
        CheckOutcome, Effect, Event, InitialState, Item, ItemBranch, ItemKey, ItemRecord, JobExit, JobId, JobOutcome,
        JobRequest, JobTask, LedgerWrite, OpenJob, Operation, OperationId, Salvage, ServerOutcome, Step, StepOutput,
    },
    wave::{Wave, WaveConfig},
};
use jiff::{SignedDuration, Timestamp};

use crate::{
    fixtures::{create_item, parse_item_index},
    runner::step_wave,
};

/// A wave whose base check always passes.
pub struct WaveHarness {
    pub wave: Wave,
    pub now: Timestamp,
    /// The output of the last event.
    pub output: StepOutput,
}

impl WaveHarness {
    pub fn start_wave(config: WaveConfig, state: InitialState) -> Self {
        let wave = Wave::new(config, state, "0".into());
        let mut harness = Self { wave, now: Timestamp::UNIX_EPOCH, output: StepOutput::default() };
        harness.send_event(Event::Timer);
        harness
    }

    /// Advances the clock by 5 s first.
    pub fn send_event(&mut self, event: Event) -> &mut Self {
        self.now += SignedDuration::from_secs(5);
        self.output = step_wave(&mut self.wave, self.now, event);
        if self.has_effect(|effect| matches!(effect, Effect::CheckBase { .. })) {
            self.output.append(step_wave(&mut self.wave, self.now, Event::BaseChecked(Ok(CheckOutcome::Passed))));
        }
        self
    }

    /// Ends `job` with no salvaged branch and no server outcome.
    pub fn end_job(&mut self, job: u64, outcome: JobOutcome) -> &mut Self {
        self.end_job_with(job, outcome, None, None)
    }

    pub fn end_job_with(
        &mut self,
        job: u64,
        exit: impl Into<JobExit>,
        branch: Option<ItemBranch>,
        server_outcome: Option<ServerOutcome>,
    ) -> &mut Self {
        let salvage = Ok(Salvage { branch, ..Salvage::default() });
        self.send_event(Event::JobEnded { job: JobId(job), exit: exit.into(), salvage, server_outcome })
    }

    pub fn has_effect(&self, predicate: impl FnMut(&Effect) -> bool) -> bool {
        self.output.effects().any(predicate)
    }

    pub fn is_finalizing(&self) -> bool {
        self.has_effect(|effect| matches!(effect, Effect::Finalize(_)))
    }

    /// The `Compose` operation that the last event started.
    pub fn find_compose_id(&self) -> Option<OperationId> {
        self.output.effects().find_map(|effect| match effect {
            Effect::StartOperation(id, Operation::MergeWithTip { .. }) => Some(id.clone()),
            _ => None,
        })
    }

    /// Lists the builds that the last event started, each as its item and the commit that it resumes from.
    pub fn list_started_builds(&self) -> Vec<(usize, Option<&str>)> {
        let builds = self.output.effects().filter_map(|effect| match effect {
            Effect::StartJob(JobRequest { item, task: JobTask::Build { branch, .. }, .. }) => {
                Some((parse_item_index(&item.key), branch.as_ref().map(|branch| &*branch.commit)))
            }
            _ => None,
        });
        builds.collect()
    }

    /// The record of item `index` that the last event saved.
    pub fn get_saved_record(&self, index: usize) -> ItemRecord {
        let mut records = self.output.writes().filter_map(|write| match write {
            LedgerWrite::SaveItem { key, record } if *key == create_key(index) => Some(record),
            _ => None,
        });
        records.next_back().expect("the record is saved").clone()
    }
}

pub fn create_key(index: usize) -> ItemKey {
    create_item(index).key
}

/// All of these items touch the same paths.
pub fn create_overlapping_item(index: usize) -> Item {
    Item { touches: vec!["src".into()], ..create_item(index) }
}

pub fn create_branch(commit: &str) -> ItemBranch {
    ItemBranch { branch: "gb/wave".into(), commit: commit.into(), base_commit: "0".into() }
}

/// `heads` and `records` are keyed by item index. The state has active peers, so an idle wave does not end.
pub fn create_initial_state(items: &[Item], heads: &[(usize, &str)], records: &[(usize, ItemRecord)]) -> InitialState {
    InitialState {
        items: items.iter().cloned().map(Arc::new).collect(),
        branches: heads.iter().map(|&(index, commit)| (create_key(index), create_branch(commit))).collect(),
        records: records.iter().map(|(index, record)| (create_key(*index), record.clone())).collect(),
        has_active_peers: true,
        ..InitialState::default()
    }
}

/// Adds job 1, a build of item 0 that an earlier wave started.
pub fn add_open_build(state: InitialState) -> InitialState {
    let Item { key, id, .. } = create_item(0);
    let job = OpenJob { job: JobId(1), key, item: id, step: Step::Build, selection: Default::default() };
    InitialState { open_jobs: vec![job], last_job_id: 1, ..state }
}
