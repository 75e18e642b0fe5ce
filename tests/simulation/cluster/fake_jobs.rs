//! Agents, checks and merges on the machines of a cluster.

use std::time::Duration;

use gbfleet::{
    cluster::GitRemote,
    model::{
        CheckOutcome, Event, ItemBranch, ItemKey, JobExit, JobId, JobOutcome, JobProgress, JobRequest, JobTask,
        MergeResult, NotStartedReason, Salvage, Sha, TokenUsage, Verdict,
    },
};

use super::{executor::SupervisorProcess, scenario::TYPICAL_ITEM_COST, world::ClusterWorld};
use crate::fixtures::{APPROVE, DONE, QUESTION, REVISE, create_check_failure, create_response, parse_item_index};

/// How often an agent reports its usage and checks for a stop request.
const POLL_INTERVAL_MS: u64 = 500;

/// An agent outlives its supervisor.
#[derive(Clone)]
pub struct ClusterAgent {
    request: JobRequest,
    started_at: u64,
    duration_ms: u64,
    token_cost: u64,
    result: Option<(JobExit, Salvage)>,
}

impl ClusterAgent {
    fn get_usage(&self, now: u64) -> Option<TokenUsage> {
        let tokens_in = (self.token_cost * (now - self.started_at) / self.duration_ms).clamp(1, self.token_cost);
        Some(TokenUsage { tokens_in, ..TokenUsage::default() })
    }
}

impl SupervisorProcess {
    pub async fn run_job(&self, request: JobRequest) -> Event {
        self.simulate_latency().await;
        let job = request.job;
        self.with_world(|world| {
            let max_cost = if request.step.is_editing() { TYPICAL_ITEM_COST * 3 / 2 } else { TYPICAL_ITEM_COST / 4 };
            let duration_ms = world.rng.draw_range(1, world.scenario.max_job_ms);
            let token_cost = world.rng.draw_range(max_cost / 3, max_cost);
            let agent = ClusterAgent { request, started_at: world.now, duration_ms, token_cost, result: None };
            world.get_machine(self.run).agents.insert(job, agent);
        });
        self.supervise_job(job).await
    }

    pub async fn supervise_job(&self, job: JobId) -> Event {
        let Some(agent) = self.with_world(|world| world.get_machine(self.run).agents.get(&job).cloned()) else {
            return Event::JobNotStarted { job, reason: NotStartedReason::Stopped };
        };
        let (client, item, ends_at) = (self.get_client(), &agent.request.item, agent.started_at + agent.duration_ms);
        let is_stopped = || self.with_world(|world| world.runs[self.run].stopped_jobs.contains(&job));
        let (supervised_since, checkpoint_interval) =
            (self.get_time(), self.with_world(|world| world.scenario.lease_ms / 2));
        let mut next_checkpoint_at = supervised_since + checkpoint_interval;
        while agent.result.is_none() && self.get_time() < ends_at && !is_stopped() {
            self.sleep_ms((ends_at - self.get_time()).min(POLL_INTERVAL_MS)).await;
            let progress = JobProgress { usage: agent.get_usage(self.get_time()), ..JobProgress::default() };
            self.handle_event(Event::JobProgressed { job, progress });
            if let JobTask::Build { tip, branch, .. } = &agent.request.task
                && self.get_time() >= next_checkpoint_at
            {
                let snapshot = self.with_world(|world| world.git.commit_edit(&item.key, branch.as_ref(), tip));
                client.push_checkpoint(&self.create_checkpoint(item, &snapshot), &self.create_notice_sink()).await;
                next_checkpoint_at = self.get_time() + checkpoint_interval;
            }
        }
        let (exit, salvage) = self.with_world(|world| world.finish_agent(self.run, agent.clone()));
        if let Some(branch) = salvage.branch.as_ref().filter(|_| !is_stopped()) {
            let duration = Duration::from_millis(self.get_time() - supervised_since);
            client.checkpoint_finished_build(item, branch, duration, &self.create_notice_sink()).await;
        }
        self.simulate_latency().await;
        self.maybe_inject_fault();
        Event::JobEnded { job, exit, salvage: Ok(salvage), server_outcome: None }
    }

    /// `tree` is `None` for the base check, which never fails.
    pub async fn run_check(&self, tree: Option<Sha>) -> CheckOutcome {
        self.sleep_ms(self.with_world(|world| world.rng.draw_range(1, world.scenario.max_job_ms / 3))).await;
        self.with_world(|world| match tree {
            _ if world.runs[self.run].is_stopping => CheckOutcome::Stopped,
            Some(_) if world.rng.draw_bool(world.scenario.fault_rates.failure / 2) => {
                CheckOutcome::Failed(create_check_failure())
            }
            tree => {
                world.history.passed_trees.extend(tree);
                CheckOutcome::Passed
            }
        })
    }
}

impl ClusterWorld {
    /// Idempotent, since a later supervisor may adopt an agent that has finished.
    fn finish_agent(&mut self, run: usize, mut agent: ClusterAgent) -> (JobExit, Salvage) {
        if let Some(result) = agent.result {
            return result;
        }
        let (key, is_faulty) = (&agent.request.item.key, self.rng.draw_bool(self.scenario.fault_rates.failure));
        let outcome = match &agent.request.task {
            _ if self.now < agent.started_at + agent.duration_ms => JobOutcome::Stopped,
            JobTask::Build { .. } if is_faulty => {
                self.rng.choose_from(&[JobOutcome::TimedOut, JobOutcome::TimedOut, create_response(QUESTION)])
            }
            JobTask::Review { .. } if is_faulty => create_response(REVISE),
            JobTask::Review { commit, .. } => {
                self.history.approved_edits.insert(self.git.get_edit(&commit.landing.commit));
                create_response(APPROVE)
            }
            // A builder or a mediator.
            _ => create_response(DONE),
        };
        let mut salvage = Salvage::default();
        if let JobTask::Build { tip, branch, .. } = &agent.request.task {
            let branch = self.git.commit_edit(key, branch.as_ref(), tip);
            self.git.set_local_branch(self.runs[run].machine, key, branch.clone());
            (salvage.branch, salvage.has_edits) = (Some(branch), true);
        }
        let result = (JobExit { usage: agent.get_usage(self.now), ..outcome.into() }, salvage);
        agent.result = Some(result.clone());
        self.get_machine(run).agents.insert(agent.request.job, agent);
        result
    }

    pub fn merge_item(
        &mut self,
        key: &ItemKey,
        branch: Option<ItemBranch>,
        tip: Sha,
        verdict: Verdict,
        is_approved: bool,
    ) -> MergeResult {
        let branch = branch.unwrap_or_else(|| panic!("{key} is composed without its branch"));
        if branch.base_commit != tip && self.rng.draw_bool(self.scenario.fault_rates.failure / 2) {
            return MergeResult::Conflict(vec!["a".into()]);
        }
        let is_sensitive = !is_approved && self.scenario.sensitive_item == Some(parse_item_index(key));
        MergeResult::Clean(self.git.create_landing_commit(key, &branch, tip, verdict, is_sensitive))
    }
}
