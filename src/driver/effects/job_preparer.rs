//! Prepares a job: claims its item, checks out its commit, and renders its prompt.

use std::{sync::Arc, time::Duration};

use super::{
    check_runner::CheckRunner,
    judge_patches::{present_changes, read_patch_or_summary},
    seat_registry::SeatRegistry,
};
use crate::{
    backlog::PlanRequest,
    driver::{slot_runner::SlotRunner, slot_task::SlotTask, wave_repository::WaveRepository},
    fleet::{AgentCommand, ResolvedFleet},
    model::{
        BaselineCheck, CheckOutcome, CheckProbes, Error, Event, Failure, Hold, HoldKind, ItemBranch, JobRequest,
        JobTask, LandingCommit, NotStartedReason, Prerequisite, RelayCredential, Result, Sha, Step, VerifyResult,
    },
    prompt::{self, AdvicePrompt, BuildPrompt, RelatedItem, ReviewPrompt},
    repo::BuildStart,
    source::{ItemDetails, ItemSource},
    util::blocking::run_blocking,
    wave::MAX_PARTS,
};

/// A job whose slot is ready.
pub(super) struct PreparedJob {
    /// Set for a build.
    pub(super) start: Option<BuildStart>,
    /// The commit that is checked out.
    pub(super) commit: Sha,
    pub(super) prompt: String,
    pub(super) relay_credential: Option<RelayCredential>,
    pub(super) has_write_tools: bool,
    pub(super) silence_timeout: Duration,
}

/// Why no agent is started for a job.
pub(super) enum PrepareError {
    NotStarted(NotStartedReason),
    /// The commit to review, which another agent submitted, fails its check.
    CheckFailed(Failure),
}

impl From<Error> for NotStartedReason {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl<T: Into<NotStartedReason>> From<T> for PrepareError {
    fn from(reason: T) -> Self {
        Self::NotStarted(reason.into())
    }
}

pub(in crate::driver) struct JobPreparer {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    checks: Arc<CheckRunner>,
    source: Arc<dyn ItemSource>,
    seats: Arc<SeatRegistry>,
    fleet: Arc<ResolvedFleet>,
    is_reviewed: bool,
    plan: Option<PlanRequest>,
}

impl JobPreparer {
    #[expect(clippy::too_many_arguments, reason = "one argument for each dependency")]
    pub fn new(
        repository: &Arc<WaveRepository>,
        slots: &Arc<SlotRunner>,
        checks: &Arc<CheckRunner>,
        source: &Arc<dyn ItemSource>,
        seats: &Arc<SeatRegistry>,
        fleet: &Arc<ResolvedFleet>,
        is_reviewed: bool,
        plan: Option<PlanRequest>,
    ) -> Self {
        let (repository, slots, checks) = (Arc::clone(repository), Arc::clone(slots), Arc::clone(checks));
        let (source, seats, fleet) = (Arc::clone(source), Arc::clone(seats), Arc::clone(fleet));
        Self { repository, slots, checks, source, seats, fleet, is_reviewed, plan }
    }

    pub(super) fn plan(&self) -> Option<&PlanRequest> {
        self.plan.as_ref()
    }

    pub(super) async fn prepare_job(
        &self,
        task: &mut SlotTask,
        request: &JobRequest,
        agent: &AgentCommand,
    ) -> Result<PreparedJob, PrepareError> {
        let mut details = self.source.get_item_details(&request.item).await?;
        if !request.messages.is_empty() {
            Arc::make_mut(&mut details.item).description += &prompt::format_messages(&request.messages);
        }
        // Without a server, the built-in agent judges in one model call that has no tools.
        let can_read_files = !agent.vendor().is_built_in || self.source.review_service().is_some();
        let (wave_branch, verify) = (self.repository.branch(), self.checks.verify_command());
        match &request.task {
            JobTask::Build { tip, branch, failure, prerequisites, conflicting_items, advice, base } => {
                self.check_build_preconditions(task, request, &details, tip, base.as_ref()).await?;
                let start = self.create_build_start(request, branch.as_ref(), tip)?;
                let claim = self.seats.create_claim_request(&request.selection, Step::Build, start.branch(), tip);
                let relay_credential = self.seats.claim_item(&details, task.slot().tree(), claim).await?;
                let setup_failure = self.prepare_build_slot(task, &start, tip).await?;
                let conflicting_items =
                    conflicting_items.as_deref().map(|it| self.select_conflicting_items(it, &start));
                let prompt = BuildPrompt {
                    item: &details.item,
                    resumed_attempt: branch.is_some().then_some(request.attempt),
                    branch: start.branch(),
                    conflict_paths: start.conflicts(),
                    notes: &request.notes,
                    failure: failure.as_ref(),
                    setup_failure: setup_failure.as_ref(),
                    conflicting_items: conflicting_items.transpose()?,
                    prerequisites: self.load_changed_paths(prerequisites)?,
                    advice,
                    worktree: task.slot().tree(),
                    port: task.lease().get_first_port(),
                    verify,
                    is_reviewed: self.is_reviewed,
                    seat: relay_credential.as_ref(),
                };
                let job = self.create_read_only_job(request, start.commit(), prompt.render_prompt());
                Ok(PreparedJob { start: Some(start), relay_credential, has_write_tools: true, ..job })
            }
            JobTask::Review { commit, branch } => {
                self.prepare_review(task, request, &details, commit, branch.as_deref(), can_read_files).await
            }
            JobTask::Compare([first, second]) => {
                self.slots.reset_worktree(task, &first.parent, None)?;
                let changes = present_changes(wave_branch, task.slot(), &[first, second], can_read_files)?;
                let prompt = prompt::render_comparison_prompt(&details.item, verify, &changes);
                Ok(self.create_read_only_job(request, &first.parent, prompt))
            }
            JobTask::Advise { adviser, tip, branch, failure_description, conflicting_items, mediator_summary } => {
                let commit = branch.as_ref().map_or(tip, |branch| &branch.commit);
                self.slots.reset_worktree(task, commit, None)?;
                let prompt = AdvicePrompt {
                    item: &details.item,
                    last_failure: failure_description,
                    patch: branch.as_ref().map(|it| read_patch_or_summary(wave_branch, task.slot(), it)).transpose()?,
                    conflicting_items: self.load_changed_paths(conflicting_items)?,
                    mediator_summary: mediator_summary.as_deref(),
                };
                Ok(self.create_read_only_job(request, commit, prompt.render_prompt(*adviser, MAX_PARTS)))
            }
            JobTask::Plan { tip, failure } => {
                let plan = self.plan().ok_or(NotStartedReason::Stopped)?;
                self.slots.reset_worktree(task, tip, None)?;
                let items = plan.is_annotation.then(|| plan.list_unordered_items()).transpose()?;
                let prompt =
                    prompt::render_plan_prompt(&plan.source, items.as_deref(), PlanRequest::MARKERS, failure.as_ref());
                Ok(self.create_read_only_job(request, tip, prompt))
            }
        }
    }

    fn create_read_only_job(&self, request: &JobRequest, commit: &Sha, prompt: String) -> PreparedJob {
        let is_local_judge = request.step == Step::Review && self.source.review_service().is_none();
        let silence_timeout = self.slots.timeouts().get_silence_timeout(is_local_judge);
        let commit = commit.clone();
        PreparedJob { start: None, commit, prompt, relay_credential: None, has_write_tools: false, silence_timeout }
    }

    /// `base_to_merge` is set if the job merges that commit of the base.
    async fn check_build_preconditions(
        &self,
        task: &SlotTask,
        request: &JobRequest,
        details: &ItemDetails,
        tip: &Sha,
        base_to_merge: Option<&Sha>,
    ) -> Result<(), NotStartedReason> {
        let assessment =
            self.repository.services().check_prerequisites(self.repository.branch(), details, tip, true).await?;
        if let Some(hold) = assessment.hold {
            return Err(NotStartedReason::Held(hold));
        }
        if let Some(hints) = &details.routing_hints
            && !request.has_routing_hints
            && self.fleet.fleet().matrix.depends_on_hints(hints)
        {
            return Err(NotStartedReason::RoutingHintsChanged(hints.clone()));
        }
        if let Some(reason) = assessment.warning {
            task.events().send_event(Event::PrerequisiteUnknown { item: request.item.id.clone(), reason });
        }
        let Some(commit) = base_to_merge else { return Ok(()) };
        let mut check_task = task.with_lease(self.slots.acquire_check_slot());
        let outcome = self.checks.check_with_retry(&mut check_task, commit).await;
        self.slots.release_slot(check_task.into_lease());
        let CheckOutcome::Failed(Failure { summary, .. }) = outcome? else { return Ok(()) };
        let base = self.repository.base_name();
        let reason = format!("{base} is not merged into the wave, because it fails its check: {summary}");
        Err(NotStartedReason::Held(Hold::new(HoldKind::InternalError, reason, format!("fix the check on {base}"))))
    }

    fn create_build_start(&self, request: &JobRequest, branch: Option<&ItemBranch>, tip: &Sha) -> Result<BuildStart> {
        let wave_branch = self.repository.branch();
        let create_start =
            || wave_branch.prepare_build_start(&request.item, request.candidate_number, branch.cloned(), tip);
        run_blocking(|| match branch {
            // The earlier work is merged with `tip` in a new commit, which needs a pin.
            Some(branch) if branch.base_commit != *tip => {
                wave_branch.create_pinned_commit(&request.item.key, create_start, |start| Some(start.commit()))
            }
            _ => create_start(),
        })
    }

    /// Returns the setup failure, if the builder is to fix it.
    async fn prepare_build_slot(
        &self,
        task: &mut SlotTask,
        start: &BuildStart,
        tip: &Sha,
    ) -> Result<Option<Failure>, NotStartedReason> {
        let setup = self.checks.setup();
        match setup.prepare_slot(task, start.commit(), Some(start.branch())).await? {
            CheckOutcome::Failed(failure) if setup.should_build_without_setup(start.commit() != tip) => {
                Ok(Some(failure))
            }
            outcome => self.require_setup(task, outcome).map(|()| None),
        }
    }

    fn require_setup(&self, task: &SlotTask, outcome: CheckOutcome) -> Result<(), NotStartedReason> {
        let is_past_deadline = self.slots.timeouts().is_past_deadline();
        match outcome {
            CheckOutcome::Passed => Ok(()),
            CheckOutcome::Failed(failure) => Err(NotStartedReason::SetupFailed(failure)),
            CheckOutcome::Stopped if task.is_stopped() || is_past_deadline => Err(NotStartedReason::Stopped),
            CheckOutcome::Stopped => Err(Error::internal("setup was killed by an external signal").into()),
        }
    }

    fn load_changed_paths<'a>(&self, items: &'a [Prerequisite]) -> Result<Vec<RelatedItem<'a>>> {
        let load_paths = |item: &'a Prerequisite| match &item.landing {
            Some(landing) => Ok((item, self.repository.branch().list_changed_paths(None, &landing.commit)?)),
            None => Ok((item, Vec::new())),
        };
        items.iter().map(load_paths).collect()
    }

    /// After a merge conflict, those of `items` that changed a conflicting path. After a failed check, all of them.
    fn select_conflicting_items<'a>(
        &self,
        items: &'a [Prerequisite],
        start: &BuildStart,
    ) -> Result<Vec<RelatedItem<'a>>> {
        let mut items = self.load_changed_paths(items)?;
        items.retain(|(_, paths)| {
            start.conflicts().is_empty() || paths.iter().any(|path| start.conflicts().contains(path))
        });
        Ok(items)
    }

    /// Checks out the commit that would land. Nothing that the judge writes is kept.
    async fn prepare_review(
        &self,
        task: &mut SlotTask,
        request: &JobRequest,
        details: &ItemDetails,
        commit: &LandingCommit,
        branch: Option<&str>,
        can_read_files: bool,
    ) -> Result<PreparedJob, PrepareError> {
        let (sha, has_write_tools) = (&commit.landing.commit, details.needs_write_tools);
        let (setup, verify) = (self.checks.setup(), self.checks.verify_command());
        let claim = self.seats.create_claim_request(&request.selection, Step::Review, branch.unwrap_or_default(), sha);
        let relay_credential = self.seats.claim_item(details, task.slot().tree(), claim).await?;
        let mut baseline = request.notes.baseline.clone();
        if verify.is_some() && commit.landing.verify != VerifyResult::Passed {
            baseline = self.check_submitted_commit(task, commit).await?;
            task.events()
                .send_event(Event::BaselineChecked { key: request.item.key.clone(), baseline: baseline.clone() });
        }
        if has_write_tools {
            match setup.prepare_slot(task, sha, None).await? {
                CheckOutcome::Failed(failure) if verify.is_none() && setup.has_changed_inputs(task, sha)? => {
                    return Err(PrepareError::CheckFailed(failure));
                }
                outcome => self.require_setup(task, outcome)?,
            }
        } else {
            self.slots.reset_worktree(task, sha, None)?;
        }
        let mut changes = present_changes(self.repository.branch(), task.slot(), &[commit], can_read_files)?;
        let prompt = ReviewPrompt {
            item: &details.item,
            worktree: can_read_files.then_some(task.slot().tree()),
            verify,
            change: changes.pop().filter(|_| !commit.landing.unchanged),
            weakening_signs: &self.checks.list_weakening_warnings(commit)?,
            baseline: baseline.as_ref(),
            ignored: &request.notes.ignored,
            seat: relay_credential.as_ref(),
            has_write_tools,
        };
        let job = self.create_read_only_job(request, sha, prompt.render_prompt());
        Ok(PreparedJob { relay_credential, has_write_tools, ..job })
    }

    /// Checks a commit that was submitted to a server without a check by this wave, and returns its baseline check.
    async fn check_submitted_commit(
        &self,
        task: &SlotTask,
        commit: &LandingCommit,
    ) -> Result<Option<BaselineCheck>, PrepareError> {
        let mut check_task = task.with_lease(self.slots.acquire_check_slot());
        let probes = CheckProbes { isolated_commit: None, runs_baseline: true };
        let result = self.checks.check_landing_commit(&mut check_task, commit, true, &probes).await;
        self.slots.release_slot(check_task.into_lease());
        let report = result?;
        match report.check {
            CheckOutcome::Passed => Ok(report.baseline),
            CheckOutcome::Failed(failure) => Err(PrepareError::CheckFailed(failure)),
            CheckOutcome::Stopped => Err(NotStartedReason::Stopped.into()),
        }
    }
}
