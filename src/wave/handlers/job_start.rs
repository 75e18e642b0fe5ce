//! Builds the `JobRequest` for an agent job, and computes its `token_limit` from the hard budget.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{BranchNotes, Effect, JobId, JobRequest, JobTask, JournalEntry, OpenJob, RoutingResolution, Step},
    wave::{
        Wave,
        attempts::AttemptStage,
        item_index::ItemIndex,
        jobs::{Job, JobStart},
    },
};

impl Wave {
    /// Starts the job with which an attempt begins: advice, a plan, a build or a repair.
    pub(super) fn start_first_job(&mut self, index: ItemIndex, resolution: &RoutingResolution) {
        let entry = &self.items[index];
        let task = match entry.find_due_adviser(&self.config) {
            Some(adviser) => self.build_advice_task(index, adviser),
            None if resolution.step == Step::Plan => {
                JobTask::Plan { tip: self.branch.tip().clone(), failure: entry.record().failure.clone() }
            }
            None => self.prepare_build_task(index, resolution.step == Step::Repair),
        };
        self.start_job(index, resolution, task);
    }

    fn prepare_build_task(&mut self, index: ItemIndex, is_repair: bool) -> JobTask {
        if is_repair {
            self.items.record_conflicting_items(index);
        }
        let (entry, owner) = (&self.items[index], self.items.get_owner_index(index));
        self.capacity.charge_item(owner);
        let prerequisites = self.scheduler.iter_prerequisites(owner).map(|other| self.items[other].to_prerequisite());
        JobTask::Build {
            tip: self.branch.tip().clone(),
            branch: entry.get_starting_branch(),
            failure: entry.record().failure.clone(),
            prerequisites: prerequisites.collect(),
            conflicting_items: is_repair.then(|| self.items.list_conflicting_items(index)),
            advice: entry.record().advice.clone(),
            base: entry.get_merged_base().map(|merged_base| merged_base.commit.clone()),
        }
    }

    pub(super) fn start_job(&mut self, index: ItemIndex, resolution: &RoutingResolution, task: JobTask) {
        let (job, step, item) = (self.jobs.allocate_id(), resolution.step, Arc::clone(self.items[index].item()));
        self.findings.record_routing(job, &item.id, resolution);
        let (selection, token_limit) = (self.providers.assign_provider(resolution), self.compute_token_allowance());
        let start = JobStart::Spawned {
            token_allowance: token_limit.unwrap_or(0),
            overload_count: self.providers.get_overload_count(&selection),
        };
        let open_job =
            OpenJob { job, key: item.key.clone(), item: item.id.clone(), step, selection: selection.clone() };
        self.record_job_start(&open_job, Some(index), false);
        self.jobs.insert(job, Job::new(open_job, Some(index), start, self.context.now()));
        self.capacity.charge_job();
        self.attempts.set_stage(index, AttemptStage::RunningJob);
        self.update_provider_load();
        let owner = self.items.get_owner_index(index);
        if self.items[owner].record_mut().pending_message.take().is_some() {
            self.persist_item(owner);
        }
        let (entry, record) = (&self.items[index], self.items[index].record());
        self.context.emit_effect(Effect::StartJob(JobRequest {
            job,
            item,
            attempt: entry.get_attempt_number(step),
            token_limit,
            step,
            selection,
            candidate_number: entry.get_candidate_number(),
            has_routing_hints: entry.routing_hints().is_some(),
            messages: self.items[owner].record().messages.clone(),
            notes: BranchNotes {
                has_extra_commits: record.has_extra_commits,
                ignored: record.ignored.clone(),
                baseline: record.baseline.clone(),
            },
            task,
        }));
    }

    pub(super) fn record_job_start(&mut self, open_job: &OpenJob, index: Option<ItemIndex>, adopted: bool) {
        let OpenJob { job, key, item, step, selection } = open_job.clone();
        let entry = index.map(|index| &self.items[index]);
        let (title, attempt) =
            entry.map_or_default(|entry| (entry.item().title.clone(), entry.get_attempt_number(step)));
        self.context.record_entry(JournalEntry::JobStarted {
            job,
            key,
            item,
            title,
            step,
            attempt,
            adopted,
            selection,
        });
    }

    /// The tokens remaining below the hard limit, divided by the number of supervisors.
    fn get_local_hard_limit(&self) -> Option<u64> {
        let machine_count = 1 + self.cluster.as_ref().map_or(0, |cluster| cluster.peer_count()) as u64;
        Some(self.budget.get_remaining_hard_limit()? / machine_count)
    }

    /// The `token_limit` of a new job: the local hard limit minus the unused allowances of running jobs, divided by the
    /// number of jobs that can start now. `None` without a budget.
    fn compute_token_allowance(&self) -> Option<u64> {
        let max_concurrent_job_count = self.budget.count_affordable_items().min(self.capacity.max_worker_count());
        let new_job_count = max_concurrent_job_count.saturating_sub(self.jobs.len()).max(1);
        Some(self.get_local_hard_limit()?.saturating_sub(self.jobs.sum_unused_allowances()) / new_job_count as u64)
    }

    /// New token limits for the running jobs, or none if those in `published` fit the rest of the hard budget.
    ///
    /// Keepers enforce their limits only while no supervisor runs. Their sum can exceed the hard budget when a supervised job
    /// exceeds its own, or when the hard budget is lowered. `None` in `published` is no limit.
    pub fn rebalance_token_limits(&self, published: &BTreeMap<JobId, Option<u64>>) -> BTreeMap<JobId, u64> {
        self.get_local_hard_limit().map_or_default(|tokens| self.jobs.rebalance_token_limits(published, tokens))
    }
}
