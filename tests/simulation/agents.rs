//! Fake builders, judges and advisers. They fail in every known way, and outlive their supervisor.

use gbfleet::model::{
    Adviser, EditedSubmodule, Event, JobExit, JobId, JobOutcome, JobProgress, JobRequest, JobTask, ProviderError,
    ProviderErrorKind, ReviewDecision, Salvage, ServerOutcome, Sha, Step, TokenUsage,
};

use crate::{
    fixtures::{APPROVE, ASK, DONE, NO_EDIT, QUESTION, RETRY, REVISE, UNPARSABLE, create_response, parse_item_index},
    invariants::Bounds,
    simulator::{ScheduledTask, Simulator},
};

pub struct FakeAgent {
    pub item: usize,
    pub step: Step,
    is_captain: bool,
    tip: Sha,
    /// The version of the work that it received or produced.
    pub edit_count: u32,
    will_edit: bool,
    has_edited: bool,
    changes_submodule: bool,
    remaining_turns: u64,
    reports_usage: bool,
    pub usage: Option<TokenUsage>,
    token_limit: Option<u64>,
    outcome: JobOutcome,
    pub has_exited: bool,
    pub server_outcome: Option<ServerOutcome>,
    pub is_supervised: bool,
    /// A later wave had no use for its result, and stopped it.
    pub is_disowned: bool,
    /// Its salvage failed.
    pub is_unsaved: bool,
}

impl FakeAgent {
    pub fn is_awaited(&self) -> bool {
        self.is_supervised && !self.has_exited
    }

    pub fn holds_lease(&self) -> bool {
        !self.has_exited && self.step != Step::Advise
    }

    fn has_response(&self, expected: &str) -> bool {
        matches!(&self.outcome, JobOutcome::Completed(message) if message == expected)
    }

    /// Whether it is a build whose result was saved while the item still belonged to the wave.
    fn is_chargeable_build(&self) -> bool {
        let has_lost_item =
            matches!(self.server_outcome, Some(ServerOutcome::LeaseLost(_) | ServerOutcome::Blocked(_)));
        self.step == Step::Build && !(has_lost_item || self.is_disowned || self.is_unsaved || self.changes_submodule)
    }

    pub fn has_completed_build(&self) -> bool {
        self.is_chargeable_build()
            && self.server_outcome.is_none()
            && (self.has_response(DONE) || self.has_response(NO_EDIT))
    }

    pub fn grants_retry(&self) -> bool {
        self.is_captain
            && self.has_response(RETRY)
            && !self.is_disowned
            && !self.is_unsaved
            && self.server_outcome.is_none()
    }

    /// The attempts that this job may cost its item.
    pub fn get_attempt_bounds(&self) -> Bounds {
        let (min, max) = match &self.outcome {
            _ if !self.is_chargeable_build() => (0, 0),
            JobOutcome::Refused(error) if error.kind != ProviderErrorKind::Context => (0, 0),
            JobOutcome::TokenLimitExceeded | JobOutcome::Cancelled => (0, 0),
            // These are free if the wave requested the stop, or if the provider turns out to be broken.
            JobOutcome::Stopped => (0, u64::from(self.remaining_turns == 0)),
            JobOutcome::Crashed(_) if self.usage.is_none() && !self.has_edited => (0, 1),
            JobOutcome::Completed(_) if self.server_outcome == Some(ServerOutcome::GaveUp) => (0, 1),
            _ => (1, 1),
        };
        Bounds { min, max }
    }

    /// The tokens that this job may cost its item.
    pub fn get_token_bounds(&self) -> Bounds {
        let max = self.usage.map_or(0, TokenUsage::sum_tokens);
        // The server may no longer list the item of a disowned job.
        Bounds { min: if self.is_disowned { 0 } else { max }, max }
    }

    fn get_progress(&self) -> JobProgress {
        let outcome = (self.remaining_turns == 0).then(|| self.outcome.clone());
        JobProgress { usage: self.usage, outcome, ..JobProgress::default() }
    }
}

impl Simulator {
    pub fn spawn_agent(&mut self, request: &JobRequest) {
        let (step, tip, edit_count) = match &request.task {
            JobTask::Build { tip, branch, .. } => (Step::Build, tip, self.repo.count_branch_edits(branch.as_ref())),
            JobTask::Review { commit, .. } => {
                (Step::Review, &commit.parent, self.repo.count_landing_edits(&commit.landing))
            }
            JobTask::Advise { tip, branch, .. } => (Step::Advise, tip, self.repo.count_branch_edits(branch.as_ref())),
            JobTask::Compare(_) | JobTask::Plan { .. } => unreachable!("the scenario has no candidates and no plan"),
        };
        let outcome = self.choose_outcome(step);
        let is_idle = outcome == create_response(NO_EDIT) || self.rng.draw_bool(self.fault_rates.agent / 2);
        let agent = FakeAgent {
            item: parse_item_index(&request.item.key),
            step,
            is_captain: matches!(request.task, JobTask::Advise { adviser: Adviser::Captain, .. }),
            tip: tip.clone(),
            edit_count,
            will_edit: step == Step::Build && !is_idle,
            has_edited: false,
            changes_submodule: step == Step::Build && self.rng.draw_bool(self.fault_rates.agent / 50),
            remaining_turns: self.rng.draw_range(1, 3),
            reports_usage: !self.rng.draw_bool((self.fault_rates.agent + self.fault_rates.vendor) / 2),
            usage: None,
            token_limit: request.token_limit,
            outcome,
            has_exited: false,
            server_outcome: None,
            is_supervised: true,
            is_disowned: false,
            is_unsaved: false,
        };
        self.agents.insert(request.job, agent);
        self.schedule_turn(request.job);
    }

    fn choose_outcome(&mut self, step: Step) -> JobOutcome {
        use ProviderErrorKind::{Auth, Billing, Context, Limit, Transient};
        // `None` is a crash.
        let message = if self.rng.draw_bool(self.fault_rates.vendor) {
            let kind = if self.rng.draw_bool(800) {
                Transient
            } else {
                self.rng.choose_from(&[Limit, Billing, Auth, Context])
            };
            let has_reset = kind == Limit && self.rng.draw_bool(500);
            let resets_at = has_reset.then(|| self.get_timestamp_after(self.scenario.max_turn_ms * 6));
            return JobOutcome::Refused(ProviderError { kind, message: "no".into(), resets_at });
        } else if self.rng.draw_bool(self.fault_rates.agent / 5) {
            return self.rng.choose_from(&[JobOutcome::TimedOut, JobOutcome::Stopped, JobOutcome::Cancelled]);
        } else if step == Step::Build && self.rng.draw_bool(self.fault_rates.agent) {
            self.rng.choose_from(&[None, None, None, Some(QUESTION), Some(NO_EDIT), Some(NO_EDIT)])
        } else if step == Step::Advise {
            self.rng.choose_from(&[Some(RETRY), Some(RETRY), Some(ASK), Some(UNPARSABLE), None])
        } else if step == Step::Review && self.rng.draw_bool(self.fault_rates.judge) {
            self.rng.choose_from(&[Some(REVISE), Some(REVISE), Some(REVISE), Some("It looks fine."), None])
        } else {
            Some(if step == Step::Build { DONE } else { APPROVE })
        };
        message.map_or(JobOutcome::Crashed("exit 1".into()), create_response)
    }

    fn schedule_turn(&mut self, job: JobId) {
        // Turns of the maximum duration make jobs that started together end together.
        let max_duration = self.scenario.max_turn_ms;
        let duration = if self.rng.draw_bool(300) { max_duration } else { self.rng.draw_range(1, max_duration) };
        self.schedule_task(duration, ScheduledTask::RunAgentTurn(job));
    }

    pub fn run_agent_turn(&mut self, job: JobId) {
        let Some(agent) = self.agents.get_mut(&job).filter(|agent| !agent.has_exited) else { return };
        if std::mem::take(&mut agent.will_edit) {
            let facts = &mut self.facts[agent.item];
            assert_eq!(agent.edit_count, facts.edit_count, "I{} is edited without its earlier edits", agent.item);
            facts.edit_count += 1;
            (agent.edit_count, agent.has_edited) = (facts.edit_count, true);
            facts.weakens_check.extend(self.rng.draw_bool(self.fault_rates.merge / 3).then_some(agent.edit_count));
            facts.sensitive.extend(self.rng.draw_bool(self.fault_rates.merge / 3).then_some(agent.edit_count));
        }
        if agent.reports_usage {
            let tokens_in = self.rng.draw_range(1, self.scenario.max_turn_tokens);
            agent.usage =
                Some(agent.usage.unwrap_or_default() + TokenUsage { tokens_in, tokens_out: 9, tokens_cached: 1 });
        }
        agent.remaining_turns -= 1;
        let exceeds_limit = agent.usage.zip(agent.token_limit).is_some_and(|(usage, limit)| usage.sum_tokens() > limit);
        self.inbox.extend(agent.is_supervised.then(|| Event::JobProgressed { job, progress: agent.get_progress() }));
        match agent.remaining_turns {
            0 => self.exit_agent(job, None),
            _ if exceeds_limit && !agent.is_supervised => self.exit_agent(job, Some(JobOutcome::TokenLimitExceeded)),
            _ => self.schedule_turn(job),
        }
    }

    /// `forced_outcome` replaces the outcome that was drawn at its start.
    pub fn exit_agent(&mut self, job: JobId, forced_outcome: Option<JobOutcome>) {
        let Some(agent) = self.agents.get_mut(&job).filter(|agent| !agent.has_exited) else { return };
        agent.has_exited = true;
        agent.outcome = forced_outcome.unwrap_or(agent.outcome.clone());
        if agent.is_supervised {
            self.schedule_with_jitter(ScheduledTask::CollectJob(job));
        }
        // An agent can report to the server itself, with or without a supervisor.
        if self.rng.draw_bool(500) {
            self.report_to_server(job);
        }
    }

    /// Returns `false` if the agent of `job` never started.
    pub fn adopt_agent(&mut self, job: JobId) -> bool {
        let Some(agent) = self.agents.get_mut(&job) else { return false };
        agent.is_supervised = true;
        let progress = JobProgress { usage: agent.usage, ..JobProgress::default() };
        self.inbox.push_back(Event::JobProgressed { job, progress });
        if agent.has_exited {
            self.schedule_with_jitter(ScheduledTask::CollectJob(job));
        }
        true
    }

    fn report_to_server(&mut self, job: JobId) {
        let agent = &self.agents[&job];
        if agent.server_outcome.is_some() || agent.step == Step::Advise {
            return;
        }
        let (item, step, edit_count) = (agent.item, agent.step, agent.edit_count);
        let decision = (agent.has_response(APPROVE).then(|| ReviewDecision::Approve("good".into())))
            .or_else(|| agent.has_response(REVISE).then(|| ReviewDecision::Revise("bad".into())));
        let server_outcome = self.decide_server_outcome(item, step, decision.clone());
        let facts = &mut self.facts[item];
        match decision.filter(|_| !matches!(server_outcome, Some(ServerOutcome::VerdictRejected(_)))) {
            Some(ReviewDecision::Approve(_)) => _ = facts.approved.insert(edit_count),
            Some(ReviewDecision::Revise(_)) => {
                facts.rejected.insert(edit_count);
                facts.is_built = false;
            }
            None => {}
        }
        self.agents.entry(job).and_modify(|agent| agent.server_outcome = server_outcome);
    }

    /// Salvages the edits of an agent that has exited, and schedules `JobEnded`.
    pub fn collect_job(&mut self, job: JobId) {
        self.report_to_server(job);
        // A judge has nothing to salvage, so the only error is losing track of its process.
        let can_fail = self.agents[&job].step == Step::Build || self.agents[&job].outcome == JobOutcome::Stopped;
        let result = if can_fail { self.maybe_inject_error() } else { Ok(()) };
        let agent = self.agents.get_mut(&job).expect("an agent stays until its end is stored");
        agent.is_unsaved = result.is_err();
        let submodule =
            agent.changes_submodule.then(|| EditedSubmodule { path: "vendor".into(), has_own_branch: true });
        let salvage = result.map(|()| match agent.step {
            Step::Build => Salvage {
                branch: self.repo.salvage_edits(agent.item, agent.edit_count, &agent.tip),
                paths: vec!["src/a.rs".into()],
                has_edits: agent.has_edited,
                has_extra_commits: self.rng.draw_bool(30),
                submodules: Vec::from_iter(submodule),
                ..Salvage::default()
            },
            _ => Salvage::default(),
        });
        let exit = JobExit { usage: agent.usage, ..agent.outcome.clone().into() };
        let server_outcome = agent.server_outcome.clone();
        self.schedule_event(Event::JobEnded { job, exit, salvage, server_outcome });
    }

    /// Retries the salvage of the quarantined slots, and returns the items for which it fails again.
    pub fn recover_slots(&mut self) -> Vec<usize> {
        for agent in std::mem::take(&mut self.quarantined_slots).into_iter().filter(|agent| agent.step == Step::Build) {
            if self.rng.draw_bool(self.fault_rates.machine * 6) {
                self.quarantined_slots.push(agent);
            } else {
                self.repo.salvage_edits(agent.item, agent.edit_count, &agent.tip);
                // No wave receives an event for this edit, so the new version inherits the rejection of the last.
                let rejected = &mut self.facts[agent.item].rejected;
                if agent.has_edited && rejected.contains(&(agent.edit_count - 1)) {
                    rejected.insert(agent.edit_count);
                }
            }
        }
        self.quarantined_slots.iter().map(|agent| agent.item).collect()
    }
}
