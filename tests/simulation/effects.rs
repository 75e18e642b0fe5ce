//! Executes effects on the simulator, and produces their events.

use std::{collections::BTreeMap, sync::Arc};

use gbfleet::{
    model::{
        BaselineCheck, CheckOutcome, CheckProbes, CheckReport, Effect, Error, Event, FinalizeRequest, FinalizeResult,
        Item, ItemBranch, ItemKey, JobLaunch, JobOutcome, JobRequest, JobTask, LandingCommit, MergeResult,
        NotStartedReason, Operation, OperationResult, PollResult, Proposal, PublishedBranch, RefUpdate, Result, Sha,
        Step, VerifyResult,
    },
    wave::LandingMode,
};

use crate::{
    fixtures::{create_check_failure, parse_item_index},
    repo::PullRequestState,
    server::ServerStatus,
    simulator::{ScheduledTask, Simulator},
};

impl Simulator {
    /// Performs the synchronous part of `effect`, and schedules the rest with a random delay.
    pub fn start_effect(&mut self, effect: Effect) {
        match effect {
            // A cancelled operation still delivers its result.
            Effect::PushWaveBranch | Effect::CancelOperation(_) => {}
            Effect::WakeAt(at) => {
                let delay = (at.as_nanosecond() as u128).div_ceil(1_000_000).saturating_sub(self.now.into());
                self.schedule_task(delay as u64, ScheduledTask::DeliverEvent(Box::new(Event::Timer)));
            }
            Effect::StopChecks { .. } => self.checks_are_stopped = true,
            Effect::AdoptJob(open_job) => {
                if !self.adopt_agent(open_job.job) {
                    self.inbox.push_back(Event::JobNotStarted { job: open_job.job, reason: NotStartedReason::Stopped });
                }
            }
            effect => {
                if let Effect::StopJob { job, .. } = effect {
                    self.cancelled_jobs.insert(job);
                }
                self.schedule_with_jitter(ScheduledTask::ExecuteEffect(Box::new(effect)))
            }
        }
    }

    pub fn execute_effect(&mut self, effect: Effect) {
        let event = match effect {
            Effect::StartJob(request) => match self.prepare_job(&request) {
                Ok(()) => return self.start_agent(&request),
                Err(reason) => Event::JobNotStarted { job: request.job, reason },
            },
            Effect::StopJob { job, .. } => return self.exit_agent(job, Some(JobOutcome::Stopped)),
            Effect::CheckBase { .. } => Event::BaseChecked(self.run_check(self.fault_rates.merge / 10)),
            Effect::StartOperation(id, operation) => {
                let result = self.execute_operation(&id.item, operation);
                Event::OperationCompleted(id, result)
            }
            Effect::Poll { proposed, fetch } => {
                Event::Polled(self.maybe_inject_error().map(|()| self.poll_source(&proposed, fetch)))
            }
            Effect::ReleaseItem { item, landed_branch, .. } => {
                return self.release_item(parse_item_index(&item.key), landed_branch);
            }
            Effect::Finalize(request) => Event::Finalized(self.finalize_wave(request)),
            other => unreachable!("unexpected effect {other:?}"),
        };
        self.schedule_event(event);
    }

    fn execute_operation(&mut self, key: &ItemKey, operation: Operation) -> OperationResult {
        let item = parse_item_index(key);
        match operation {
            Operation::MergeWithTip { branch, tip, verdict, is_user_approved, .. } => {
                let mut result = self.merge_item(item, branch.as_ref(), &tip);
                if let Ok(MergeResult::Clean(LandingCommit { landing, .. })) = &mut result {
                    (landing.verdict, landing.sensitive) = (verdict, landing.sensitive && !is_user_approved);
                }
                OperationResult::MergedWithTip(result)
            }
            Operation::Check { commit, probes, .. } => {
                OperationResult::Checked(self.check_item(item, commit.tree, &probes))
            }
            Operation::AdvanceBranch { commit, mut below } => {
                below.push((key.clone(), commit));
                OperationResult::BranchAdvanced(self.land_batch(below))
            }
            Operation::Publish { branch, commit, .. } => {
                OperationResult::Published(self.publish_item(item, branch, commit))
            }
            other => unreachable!("unexpected operation {other:?}"),
        }
    }

    fn prepare_job(&mut self, request: &JobRequest) -> Result<(), NotStartedReason> {
        self.maybe_inject_error().map_err(NotStartedReason::Failed)?;
        let (step, tip) = match &request.task {
            JobTask::Build { tip, .. } => (Step::Build, tip),
            JobTask::Review { commit, .. } => (Step::Review, &commit.parent),
            _ => return Ok(()),
        };
        self.claim_on_server(parse_item_index(&request.item.key), step, tip).map_err(NotStartedReason::Held)?;
        if step == Step::Build && self.rng.draw_bool(self.fault_rates.machine / 5) {
            return Err(NotStartedReason::SetupFailed(create_check_failure()));
        }
        if self.cancelled_jobs.contains(&request.job) { Err(NotStartedReason::Stopped) } else { Ok(()) }
    }

    fn start_agent(&mut self, request: &JobRequest) {
        self.spawn_agent(request);
        let launch = JobLaunch {
            pid: 1,
            adapter: "fake".into(),
            worktree: Default::default(),
            job_directory: Default::default(),
            branch: None,
            start: self.repo.observed_tip.clone(),
            base: ("main".into(), self.repo.observed_tip.clone()),
            base_source: "head".into(),
            writes_debug_log: false,
            agent: None,
            wall_clock: Default::default(),
        };
        self.inbox.push_back(Event::JobLaunched { job: request.job, launch });
    }

    fn run_check(&mut self, failure_rate: u64) -> Result<CheckOutcome> {
        self.maybe_inject_error()?;
        Ok(if self.checks_are_stopped || self.rng.draw_bool(failure_rate / 10) {
            CheckOutcome::Stopped
        } else if self.rng.draw_bool(failure_rate) {
            CheckOutcome::Failed(create_check_failure())
        } else {
            CheckOutcome::Passed
        })
    }

    fn check_item(&mut self, item: usize, tree: Sha, probes: &CheckProbes) -> Result<CheckReport> {
        let result = self.run_check(self.fault_rates.merge);
        self.passed_trees.extend((result == Ok(CheckOutcome::Passed)).then_some(tree));
        let facts = &self.facts[item];
        let baseline_failure = facts.weakens_check.contains(&facts.edit_count).then(create_check_failure);
        let runs_baseline = probes.runs_baseline && (baseline_failure.is_some() || self.rng.draw_bool(200));
        let passes_in_isolation = probes.isolated_commit.is_some() && self.rng.draw_bool(500);
        result.map(|check| CheckReport {
            baseline: (runs_baseline && check == CheckOutcome::Passed)
                .then(|| BaselineCheck { files: vec!["Makefile".into()], failure: baseline_failure }),
            passes_in_isolation: passes_in_isolation && matches!(check, CheckOutcome::Failed(_)),
            check,
        })
    }

    fn merge_item(&mut self, item: usize, branch: Option<&ItemBranch>, tip: &Sha) -> Result<MergeResult> {
        self.maybe_inject_error()?;
        let (edit_count, paths) = (self.repo.count_branch_edits(branch), vec!["src/a.rs".to_owned()]);
        if branch.is_some_and(|branch| branch.base_commit != *tip) && self.rng.draw_bool(self.fault_rates.merge) {
            return Ok(MergeResult::Conflict(paths));
        }
        if edit_count > 0 && self.rng.draw_bool(self.fault_rates.merge / 5) {
            return Ok(self.rng.choose_from(&[MergeResult::ConflictMarkers, MergeResult::SecretsFound])(paths));
        }
        let mut commit = self.repo.create_landing_commit(item, edit_count, tip);
        commit.landing.verify =
            if self.scenario.config.has_verify_command { VerifyResult::Passed } else { VerifyResult::None };
        commit.landing.sensitive = self.facts[item].sensitive.contains(&edit_count);
        Ok(MergeResult::Clean(commit))
    }

    fn land_batch(&mut self, batch: Vec<(ItemKey, LandingCommit)>) -> Result<RefUpdate> {
        self.maybe_inject_error()?;
        if self.repo.tip != self.repo.observed_tip {
            self.repo.observed_tip = self.repo.tip.clone();
            return Ok(RefUpdate::Rejected(self.repo.tip.clone()));
        }
        for (key, commit) in batch {
            assert_eq!(commit.parent, self.repo.tip, "the landing of {key} drops a commit from the branch");
            self.repo.land_item(parse_item_index(&key), commit.landing);
        }
        self.repo.observed_tip = self.repo.tip.clone();
        Ok(RefUpdate::Applied)
    }

    fn publish_item(
        &mut self,
        item: usize,
        branch: Option<ItemBranch>,
        commit: LandingCommit,
    ) -> Result<PublishedBranch> {
        self.maybe_inject_error()?;
        if self.server.get(item).is_some_and(|status| !status.is_available_to_wave()) {
            return Err(Error::internal("the server rejected the submission"));
        }
        let mut published = PublishedBranch { branch, proposal: Proposal::Local("no edit is needed".into()) };
        if !commit.landing.unchanged {
            let branch = self.repo.rewrite_branch(item, self.repo.count_landing_edits(&commit.landing), &commit.parent);
            self.repo.pushed[item] = Some(branch.commit.clone());
            self.repo.pull_requests[item] = PullRequestState::Open(commit.landing);
            published =
                PublishedBranch { branch: Some(branch), proposal: Proposal::PullRequest("a pull request".into()) };
        }
        self.server.get_mut(item).into_iter().for_each(|status| *status = ServerStatus::Review);
        // The reply can be lost after everything has taken effect.
        self.maybe_inject_error().map(|()| published)
    }

    pub fn list_item_branches(&self) -> BTreeMap<ItemKey, ItemBranch> {
        let keys = self.scenario.items.iter().map(|item| item.key.clone());
        keys.zip(&self.repo.branches).filter_map(|(key, branch)| Some((key, branch.clone()?))).collect()
    }

    fn poll_source(&mut self, proposed: &[(Arc<Item>, ItemBranch)], fetches: bool) -> PollResult {
        let (mut merged, mut closed) = (BTreeMap::new(), Vec::new());
        if fetches {
            self.repo.observed_tip = self.repo.tip.clone();
            for key in proposed.iter().map(|(item, _)| &item.key) {
                let item = parse_item_index(key);
                merged.extend(self.repo.landings[item].clone().map(|landing| (key.clone(), landing)));
                closed.extend(matches!(self.repo.pull_requests[item], PullRequestState::Closed).then(|| key.clone()));
            }
        }
        PollResult {
            items: self.scenario.config.uses_server().then(|| self.list_server_items()),
            branches: self.list_item_branches(),
            has_active_peers: self.has_foreign_claims(),
            tip: self.repo.observed_tip.clone(),
            merged,
            closed,
        }
    }

    fn release_item(&mut self, item: usize, landed_branch: Option<ItemBranch>) {
        if landed_branch.is_some() && landed_branch == self.repo.branches[item] {
            let landed_edits = self.repo.landings[item].as_ref().map(|landing| self.repo.count_landing_edits(landing));
            let edit_count = self.facts[item].edit_count;
            assert_eq!(landed_edits, Some(edit_count), "the branch of I{item} is deleted with unlanded edits");
            self.repo.branches[item] = None;
        }
        self.release_on_server(item);
    }

    fn finalize_wave(&mut self, request: FinalizeRequest) -> FinalizeResult {
        let mut result =
            FinalizeResult { errors: Vec::from_iter(self.maybe_inject_error().err()), ..Default::default() };
        for unfinished in request.unfinished.iter().filter(|_| self.scenario.config.delivery.pushes) {
            let (item, branch) = (parse_item_index(&unfinished.item.key), &unfinished.branch);
            // A push squashes the branch, and only if that is at the commit that the wave expects.
            let is_pushed = self.repo.pushed[item].as_ref() == Some(&branch.commit);
            if self.repo.branches[item].as_ref() == Some(branch) && !is_pushed {
                let branch =
                    self.repo.rewrite_branch(item, self.repo.count_branch_edits(Some(branch)), &branch.base_commit);
                self.repo.pushed[item] = Some(branch.commit.clone());
                let proposal = match self.scenario.config.delivery.mode {
                    LandingMode::Branch => Proposal::Pushed("unfinished work".into()),
                    LandingMode::PullRequest => Proposal::PullRequest("a draft".into()),
                };
                result
                    .published
                    .push((unfinished.item.key.clone(), PublishedBranch { branch: Some(branch), proposal }));
            }
        }
        self.scenario.list_indices().for_each(|item| self.release_on_server(item));
        result
    }
}
