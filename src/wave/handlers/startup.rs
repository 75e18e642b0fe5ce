//! Builds a wave from its initial state, and adopts the jobs that an earlier supervisor left running.

use crate::{
    model::{Effect, InitialState, JobId, JournalEntry, OpenJob, Sha, Step, TokenCount},
    util::text::pluralize,
    wave::{
        Wave,
        auto_merge::AutoMerger,
        branch::BranchState,
        budget::Budget,
        capacity::Capacity,
        config::{MAX_ATTEMPTS, WaveConfig},
        item_index::ItemIndex,
        items::ItemTable,
        jobs::{Job, JobStart, JobTable},
        polling::SourcePoller,
        providers::ProviderPool,
        response_parser::MAX_PARTS,
        scheduler::SchedulingStatus,
    },
};

impl Wave {
    /// `tip` is the commit that the first items start from. The first event should be `Event::Timer`.
    pub fn new(config: WaveConfig, mut state: InitialState, tip: Sha) -> Self {
        let (items, capacity) = (ItemTable::from_initial_state(&mut state, &config), Capacity::new(&config));
        // A pull request from an earlier wave may have been merged since, so poll before starting any item.
        let needs_refresh = !config.uses_server() && items.iter_entries().any(|entry| entry.is_proposed(&config));
        let mut wave = Self {
            context: Default::default(),
            scheduler: Default::default(),
            attempts: Default::default(),
            jobs: JobTable::new(JobId(state.last_job_id)),
            budget: Budget::new(config.limits.tokens, &state.item_costs),
            providers: ProviderPool::new(&config.fleet, JobId(state.last_job_id)),
            branch: BranchState::new(tip, state.base_to_merge, &config),
            lifecycle: Default::default(),
            poller: SourcePoller::new(state.has_active_peers && !capacity.has_fixed_seats(), needs_refresh),
            auto_merger: AutoMerger::new(config.delivery.auto_merge),
            cluster: None,
            findings: Default::default(),
            items,
            capacity,
            config,
        };
        wave.config.limits.deadline.into_iter().for_each(|deadline| wave.context.set_timer(deadline));
        state.cluster_state.into_iter().for_each(|response| wave.join_cluster(response));
        wave.rebuild_scheduler();
        wave.record_start_notices();
        wave.enqueue_base_merge();
        for index in wave.items.iter_indices() {
            if wave.items[index].record().candidate_count > 0 && wave.scheduler.get_status(index).is_startable() {
                wave.add_candidate_entries(index);
            }
        }
        state.open_jobs.into_iter().for_each(|open_job| wave.adopt_job(open_job));
        wave.deliver_pending_messages();
        wave.hold_items_for_base_merge();
        wave
    }

    /// Records how much the wave may spend, and why it may use fewer workers than it has.
    fn record_start_notices(&mut self) {
        let scheduler = &self.scheduler;
        let open_count = scheduler.iter_list().filter(|&index| scheduler.get_status(index).is_startable()).count();
        let (workers, budget) = (self.capacity.max_worker_count(), self.budget.get_soft_limit());
        self.context.record_entry(JournalEntry::WaveStarted { open: open_count, workers, budget });
        if open_count == 0 {
            return;
        }
        self.context.record_notice(match self.budget.limits() {
            Some(limits) => format!(
                "budget {} tokens, with a hard stop at {}; the estimated cost of an item is {}",
                TokenCount(limits.soft),
                TokenCount(limits.hard),
                TokenCount(self.budget.estimate_item_cost())
            ),
            None => {
                let job_count = count_max_jobs(open_count, &self.config);
                let job_count = self.capacity.get_max_job_count().map_or(job_count, |limit| job_count.min(limit));
                let (jobs, items) = (pluralize(job_count, "job"), pluralize(open_count, "item"));
                format!("no --budget: this wave may run {jobs} for {items}")
            }
        });
        let ordered_count = scheduler.iter_list().filter_map(|index| scheduler.find_list_blocker(index)).count();
        if ordered_count > 0 && workers > 1 {
            self.context.record_notice(format!(
                "workers may idle: {} with neither `touches` nor `after` must wait for all the items above; \
                 add those fields, or pass --unordered",
                pluralize(ordered_count, "item")
            ));
        }
    }

    /// Adds `open_job` to the job table. If its item no longer needs it, it is stopped and its edits are only salvaged.
    fn adopt_job(&mut self, open_job: OpenJob) {
        let index = self.items.find_index(&open_job.key).filter(|&index| self.can_use_job(index, open_job.step));
        index.into_iter().for_each(|index| self.begin_attempt(index));
        self.record_job_start(&open_job, index, true);
        self.jobs.insert(open_job.job, Job::new(open_job.clone(), index, JobStart::Adopted, self.context.now()));
        self.jobs.mark_launched(open_job.job, &self.get_adapter_name(&open_job.selection));
        let job = open_job.job;
        self.context.emit_effect(Effect::AdoptJob(open_job));
        if index.is_none() {
            self.context.emit_effect(Effect::StopJob { job, force: false });
        }
    }

    fn can_use_job(&self, index: ItemIndex, step: Step) -> bool {
        let (entry, status) = (&self.items[index], self.scheduler.get_status(index));
        self.holds_claim(index)
            && match step {
                Step::Build | Step::Repair => {
                    (entry.is_candidate() || status.is_startable()) && entry.record().parked.is_none()
                }
                Step::Review => status == SchedulingStatus::Built && entry.verdict().is_some(),
                Step::Advise => status.is_startable() && entry.find_due_adviser(&self.config).is_some(),
                Step::Plan => false,
            }
    }
}

/// An upper bound on the jobs for `item_count` items.
fn count_max_jobs(item_count: usize, config: &WaveConfig) -> usize {
    let review_count = usize::from(config.requires_review());
    let attempt_jobs = MAX_ATTEMPTS as usize * (1 + review_count);
    let candidate_jobs = (config.candidate_count as usize - 1) * (1 + 2 * review_count);
    // A captain can grant new attempts for each part, and any item may get a mediator.
    let captain_jobs = if config.is_captain_enabled { 1 + attempt_jobs * MAX_PARTS } else { 0 };
    item_count * (attempt_jobs + candidate_jobs + captain_jobs + usize::from(item_count > 1))
}
