//! The running agent jobs, and the spend of those that have ended.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
};
use crate::model::{
    Effect, ItemId, ItemKey, JobExit, JobId, JobUsage, OpenJob, ProviderSelection, Spend, Step, TokenUsage,
};

/// The maximum delay before a free worker is reused, while other jobs may be about to end.
pub const START_DEBOUNCE: SignedDuration = SignedDuration::from_millis(250);

/// A running job. `JobTable` exposes it only by shared reference.
#[derive(Debug)]
pub(super) struct Job {
    /// `None` for an adopted job that this wave only stops.
    pub(super) index: Option<ItemIndex>,
    pub(super) item: ItemId,
    pub(super) key: ItemKey,
    pub(super) step: Step,
    pub(super) selection: ProviderSelection,
    pub(super) start: JobStart,
    /// The adapter that its agent runs with. `None` until the agent is launched.
    adapter: Option<String>,
    counted_tokens: u64,
    /// It is a judge that is being stopped because it exceeded `--judge-timeout`.
    has_timed_out: bool,
    started_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobStart {
    /// An earlier supervisor started it.
    Adopted,
    Spawned {
        /// The token limit that the job's keeper enforces while no supervisor is running.
        token_allowance: u64,
        /// The consecutive overloads of its account when it started.
        overload_count: usize,
    },
}

impl Job {
    pub fn new(open_job: OpenJob, index: Option<ItemIndex>, start: JobStart, started_at: Timestamp) -> Self {
        let OpenJob { key, item, step, selection, .. } = open_job;
        let (adapter, counted_tokens, has_timed_out) = (None, 0, false);
        Self { index, item, key, step, selection, start, adapter, counted_tokens, has_timed_out, started_at }
    }

    pub fn counted_tokens(&self) -> u64 {
        self.counted_tokens
    }

    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out
    }

    pub fn is_adopted(&self) -> bool {
        self.start == JobStart::Adopted
    }
}

/// Invariant: each job ends once, and an item has at most one job.
#[derive(Debug, Default)]
pub(super) struct JobTable {
    running: BTreeMap<JobId, Job>,
    last_job_id: JobId,
    spend: Vec<JobUsage>,
    /// `START_DEBOUNCE` after the last job ended. Until this time, admission may wait for other jobs to end.
    debounce_until: Timestamp,
}

impl JobTable {
    pub fn new(last_job_id: JobId) -> Self {
        Self { last_job_id, ..Self::default() }
    }

    pub fn last_job_id(&self) -> JobId {
        self.last_job_id
    }

    pub fn debounce_until(&self) -> Timestamp {
        self.debounce_until
    }

    pub fn spend(&self) -> &[JobUsage] {
        &self.spend
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.running.get(&id)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (JobId, &Job)> {
        self.running.iter().map(|(&id, job)| (id, job))
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn has_job_for_key(&self, key: &ItemKey) -> bool {
        self.running.values().any(|job| job.key == *key)
    }

    /// Whether a job has not launched its agent yet. If the launch fails, `Capacity::refund_job` reverts its charge.
    pub fn has_unlaunched_job(&self) -> bool {
        self.running.values().any(|job| job.adapter.is_none())
    }

    pub fn has_spend_for_item(&self, item: &ItemId) -> bool {
        self.spend.iter().any(|child| child.item == *item)
    }

    pub fn sum_counted_tokens(&self) -> u64 {
        self.running.values().map(|job| job.counted_tokens).fold(0, u64::saturating_add)
    }

    pub fn sum_unused_allowances(&self) -> u64 {
        let get_unused_tokens = |job: &Job| match job.start {
            JobStart::Adopted => 0,
            JobStart::Spawned { token_allowance, .. } => token_allowance.saturating_sub(job.counted_tokens),
        };
        self.running.values().map(get_unused_tokens).fold(0, u64::saturating_add)
    }

    pub fn allocate_id(&mut self) -> JobId {
        self.last_job_id.0 += 1;
        self.last_job_id
    }

    pub fn insert(&mut self, id: JobId, job: Job) {
        self.running.insert(id, job);
    }

    pub fn mark_launched(&mut self, id: JobId, adapter: &str) {
        self.running.entry(id).and_modify(|job| job.adapter = Some(adapter.to_owned()));
    }

    pub fn stop_for_timeout(&mut self, id: JobId, context: &mut EventContext) {
        self.running.entry(id).and_modify(|job| job.has_timed_out = true);
        context.emit_effect(Effect::StopJob { job: id, force: false });
    }

    pub fn set_selection(&mut self, id: JobId, selection: ProviderSelection) {
        self.running.entry(id).and_modify(|job| job.selection = selection);
    }

    pub fn set_counted_tokens(&mut self, id: JobId, tokens: u64) {
        self.running.entry(id).and_modify(|job| job.counted_tokens = tokens);
    }

    /// Emits a stop for each job that `filter` accepts. They stay in the table until they end.
    pub fn stop_jobs(&self, filter: impl Fn(&Job) -> bool, force: bool, context: &mut EventContext) {
        self.iter()
            .filter(|(_, job)| filter(job))
            .for_each(|(job, _)| context.emit_effect(Effect::StopJob { job, force }));
    }

    /// Removes a job that started no agent.
    pub fn remove_unstarted_job(&mut self, id: JobId) -> Option<Job> {
        self.running.remove(&id)
    }

    /// Removes an ended job and records its spend. `default_adapter` applies if its launch was never reported.
    pub fn finish_job(
        &mut self,
        id: JobId,
        exit: &JobExit,
        branch: Option<String>,
        default_adapter: &str,
        now: Timestamp,
    ) -> Option<Job> {
        let job = self.running.remove(&id)?;
        self.debounce_until = now + (now.duration_since(job.started_at) / 8).min(START_DEBOUNCE);
        self.spend.push(JobUsage {
            job: id,
            item: job.item.clone(),
            step: job.step,
            branch,
            adapter: job.adapter.as_deref().unwrap_or(default_adapter).to_owned(),
            selection: job.selection.clone(),
            tokens_in: exit.usage.map(|usage| usage.tokens_in),
            tokens_out: exit.usage.map(|usage| usage.tokens_out),
            tokens_cached: exit.usage.map(|usage| usage.tokens_cached),
            cost_usd: exit.cost_usd,
            turns_used: exit.turns,
        });
        Some(job)
    }

    /// New token limits that divide `remaining_tokens` evenly, or none if those in `published` already fit in it.
    pub fn rebalance_token_limits(
        &self,
        published: &BTreeMap<JobId, Option<u64>>,
        remaining_tokens: u64,
    ) -> BTreeMap<JobId, u64> {
        let get_unused_tokens = |(id, job): (JobId, &Job)| {
            published.get(&id).copied().flatten().unwrap_or(u64::MAX).saturating_sub(job.counted_tokens)
        };
        // With no tokens remaining, the jobs are already being stopped.
        if remaining_tokens == 0 || self.iter().map(get_unused_tokens).fold(0, u64::saturating_add) <= remaining_tokens
        {
            return BTreeMap::new();
        }
        let share = remaining_tokens / self.len() as u64;
        self.iter().map(|(id, job)| (id, job.counted_tokens.saturating_add(share))).collect()
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        for (id, job) in self.iter() {
            ensure_invariant!(self.spend.iter().all(|child| child.job != id), "{id:?} is running after its end");
            let is_only_job =
                job.index.is_none() || self.iter().all(|other| other.0 == id || other.1.index != job.index);
            ensure_invariant!(is_only_job, "item {} has a second job beside {id:?}", job.item);
        }
        Ok(())
    }
}

/// Adds up the usage and cost of `children`.
pub fn sum_spend(children: &[JobUsage]) -> Spend {
    let get_usage = |child: &JobUsage| {
        let (tokens_in, tokens_out, tokens_cached) = (child.tokens_in?, child.tokens_out?, child.tokens_cached?);
        Some(TokenUsage { tokens_in, tokens_out, tokens_cached })
    };
    let usage: TokenUsage = children.iter().filter_map(get_usage).sum();
    let reported = children.iter().filter_map(get_usage).count();
    Spend {
        usage,
        tokens: usage.sum_tokens(),
        cost_usd: children.iter().filter_map(|child| child.cost_usd).reduce(|sum, cost| sum + cost),
        reported_job_count: reported,
        unreported_job_count: children.len() - reported,
        by_child: children.to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::JobOutcome,
        wave::test_support::{FIRST, SECOND},
    };

    fn start_job(jobs: &mut JobTable, index: ItemIndex) -> JobId {
        let job = jobs.allocate_id();
        let open_job =
            OpenJob { job, key: "A".into(), item: "A".into(), step: Step::Build, selection: Default::default() };
        let start = JobStart::Spawned { token_allowance: 100, overload_count: 0 };
        jobs.insert(job, Job::new(open_job, Some(index), start, Timestamp::UNIX_EPOCH));
        job
    }

    #[test]
    fn job_ends_once() {
        let mut jobs = JobTable::new(JobId(7));
        let id = start_job(&mut jobs, FIRST);
        let mut finish_job = || jobs.finish_job(id, &JobOutcome::TimedOut.into(), None, "", Timestamp::UNIX_EPOCH);
        assert!(finish_job().is_some() && finish_job().is_none());
        assert_eq!((id, jobs.spend().len()), (JobId(8), 1));
    }

    #[test]
    fn token_limits_are_rebalanced_only_when_they_exceed_remaining_tokens() {
        let mut jobs = JobTable::default();
        let (first, second) = (start_job(&mut jobs, FIRST), start_job(&mut jobs, SECOND));
        jobs.set_counted_tokens(first, 40);
        let published = BTreeMap::from([(first, Some(100)), (second, Some(100))]);
        assert_eq!(jobs.rebalance_token_limits(&published, 160), BTreeMap::new());
        assert_eq!(jobs.rebalance_token_limits(&published, 100), BTreeMap::from([(first, 90), (second, 50)]));
    }

    #[test]
    fn second_job_for_item_violates_invariant() {
        let mut jobs = JobTable::default();
        start_job(&mut jobs, FIRST);
        start_job(&mut jobs, FIRST);
        assert!(jobs.check_invariants().is_err());
    }
}
