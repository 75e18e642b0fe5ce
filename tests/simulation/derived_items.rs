//! A smaller simulator for the items that a wave creates: candidates, the parts of a split item, and merges of the
//! base. The main simulator tracks only the backlog's items.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use gbfleet::{
    model::{
        Action, Adviser, CheckOutcome, Effect, Event, ExitReason, FinalizeResult, HoldKind, InitialState, Item,
        ItemBranch, ItemKey, ItemReport, JobExit, JobId, JobOutcome, JobRequest, JobTask, Landing, LandingCommit,
        MergeResult, NotStartedReason, OpenJob, Operation, OperationId, OperationResult, PollResult, Proposal,
        ProviderError, ProviderErrorKind, PublishedBranch, RefUpdate, Report, Salvage, Sha, TokenUsage, Verdict,
    },
    wave::{LandingMode, TokenLimits, Wave, WaveConfig},
};
use jiff::{SignedDuration, Timestamp};

use crate::{
    fixtures::{
        APPROVE, ASK, DONE, QUESTION, RETRY, REVISE, UNPARSABLE, create_check_failure, create_default_config,
        create_item, create_landing, create_response, generate_fleet, to_review_policy,
    },
    rng::Rng,
    runner::{record_trace, step_wave},
    store::FakeLedger,
};

const SPLIT: &str = r#"{"split": [{"title": "one"}, {"title": "two"}]}"#;
const TOKENS_PER_JOB: u64 = 100;
/// A wave or a backlog that exceeds these counts as not terminating.
const MAX_STEPS: usize = 5_000;
const MAX_WAVES: usize = 300;

/// The limits stay after the faults stop, since periodic runs on a small budget must drain the backlog too.
pub fn run_seed(seed: u64) {
    let mut world = DerivedItemSimulator::new(seed);
    (0..world.rng.draw_range(1, 8)).for_each(|_| world.run_wave());
    (world.fault_rate, world.crash_rate) = (0, 0);
    for _ in 0..MAX_WAVES {
        world.retry_parked_items();
        world.run_wave();
        if world.has_landed_all() {
            return;
        }
    }
    panic!("only {:?} land, even without faults", world.repo.landings.keys());
}

/// A repository that models the change in each commit.
#[derive(Default)]
struct ContentRepo {
    /// Maps a commit to the first commit that had the same change. The empty change is `""`.
    contents: BTreeMap<Sha, Sha>,
    branches: BTreeMap<ItemKey, ItemBranch>,
    /// The base's new head, until the wave has merged it.
    moved_base: Option<ItemBranch>,
    proposed: BTreeMap<ItemKey, Landing>,
    landings: BTreeMap<ItemKey, Landing>,
}

impl ContentRepo {
    /// `None` is a new change.
    fn write_commit(&mut self, content: Option<Sha>) -> Sha {
        let commit = Sha(format!("c{}", self.contents.len()));
        self.contents.insert(commit.clone(), content.unwrap_or(commit.clone()));
        commit
    }

    fn save_branch(&mut self, key: &ItemKey, content: Option<Sha>, base: &Sha) -> ItemBranch {
        let branch =
            ItemBranch { branch: format!("gb/{key}"), commit: self.write_commit(content), base_commit: base.clone() };
        self.branches.insert(key.clone(), branch.clone());
        branch
    }

    fn get_content(&self, branch: Option<&ItemBranch>) -> Sha {
        branch.map_or("".into(), |branch| self.contents[&branch.commit].clone())
    }
}

struct DerivedItemSimulator {
    rng: Rng,
    config: WaveConfig,
    /// The probability that an agent or a check fails, in thousandths.
    fault_rate: u64,
    /// The probability that the supervisor is killed at a step, in thousandths.
    crash_rate: u64,
    now: Timestamp,
    items: Vec<Arc<Item>>,
    ledger: FakeLedger,
    agents: BTreeMap<JobId, JobRequest>,
    repo: ContentRepo,
    tip: Sha,
    passed_trees: BTreeSet<Sha>,
    approved_contents: BTreeSet<Sha>,
    /// Requests that an agent has completed, and that must not be paid for again.
    answered_requests: BTreeSet<String>,
}

impl DerivedItemSimulator {
    fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let soft = TOKENS_PER_JOB * rng.choose_from(&[1, 3, 20]);
        let mut config = create_default_config();
        config.delivery.mode = rng.choose_from(&[LandingMode::Branch, LandingMode::Branch, LandingMode::PullRequest]);
        config.limits.max_worker_count = rng.choose_from(&[1, 2, 5]);
        config.limits.tokens = rng.draw_bool(300).then_some(TokenLimits { soft, hard: 2 * soft });
        config.limits.max_children = rng.draw_bool(200).then(|| 1 + rng.draw_index(3));
        config.has_verify_command = rng.draw_bool(800);
        config.review = to_review_policy(rng.draw_bool(800));
        config.fleet = generate_fleet(&mut rng);
        config.waits_for_reset = rng.draw_bool(500);
        config.candidate_count = rng.choose_from(&[1, 2, 3]);
        config.is_captain_enabled = rng.draw_bool(600);
        record_trace(0, || format!("{config:?}"));
        let generate_item = |index: usize| {
            let after = (0..index).filter(|_| rng.draw_bool(200)).map(|other| create_item(other).id).collect();
            Arc::new(Item { after, touches: vec![rng.choose_from(&["a", "b", "c"]).into()], ..create_item(index) })
        };
        let items = (0..1 + seed as usize % 4).map(generate_item).collect();
        Self {
            fault_rate: rng.choose_from(&[0, 150, 500]),
            crash_rate: rng.choose_from(&[0, 20, 100]),
            rng,
            config,
            now: Timestamp::UNIX_EPOCH,
            items,
            ledger: FakeLedger::default(),
            agents: BTreeMap::new(),
            repo: ContentRepo::default(),
            tip: "start".into(),
            passed_trees: BTreeSet::new(),
            approved_contents: BTreeSet::new(),
            answered_requests: BTreeSet::new(),
        }
    }

    fn has_landed_all(&self) -> bool {
        self.repo.landings.len() == self.items.len()
    }

    fn retry_parked_items(&mut self) {
        for item in &self.items {
            if let Some(record) = self.ledger.records.get_mut(&item.key).filter(|record| record.parked.is_some()) {
                *record = record.to_reopened();
                self.answered_requests.retain(|request| !request.starts_with(&*item.id));
            }
        }
    }

    fn record_trace(&self, format_line: impl FnOnce() -> String) {
        record_trace(self.now.as_millisecond() as u64, format_line);
    }

    fn run_wave(&mut self) {
        let state = InitialState {
            items: self.items.clone(),
            branches: self.repo.branches.clone(),
            landings: self.repo.landings.clone(),
            item_costs: vec![TOKENS_PER_JOB],
            base_to_merge: self.repo.moved_base.clone(),
            ..self.ledger.to_initial_state()
        };
        self.record_trace(|| format!("wave starts with {:?}", state.records));
        let mut wave = Wave::new(self.config.clone(), state, self.tip.clone());
        let (mut pending_effects, mut timers, mut stopped_jobs) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let mut events = vec![Event::Timer];
        for _ in 0..MAX_STEPS {
            for event in events {
                self.observe_event(&event);
                for action in step_wave(&mut wave, self.now, event).into_actions() {
                    match action {
                        Action::Write(write) => self.ledger.apply_write(&write),
                        Action::Run(Effect::WakeAt(at)) => _ = timers.insert(at),
                        Action::Run(Effect::StopJob { job, .. }) => _ = stopped_jobs.insert(job),
                        Action::Run(
                            Effect::PushWaveBranch | Effect::StopChecks { .. } | Effect::CancelOperation(_),
                        ) => {}
                        Action::Run(effect) => {
                            if let Effect::StartJob(request) = &effect {
                                self.spawn_agent(request);
                            }
                            pending_effects.push(effect);
                        }
                    }
                }
            }
            let running_count = self.ledger.open_jobs.keys().filter(|job| !stopped_jobs.contains(job)).count();
            assert!(running_count <= self.config.limits.max_worker_count, "{running_count} jobs run concurrently");
            if wave.is_finished() {
                return self.check_report(&wave.build_report());
            }
            self.now += SignedDuration::from_secs(1);
            events = if pending_effects.is_empty() || timers.first().is_some_and(|&at| at <= self.now) {
                self.now = self.now.max(timers.pop_first().expect("the wave has stalled"));
                vec![Event::Timer]
            } else {
                let effect = pending_effects.swap_remove(self.rng.draw_index(pending_effects.len()));
                self.execute_effect(effect, &stopped_jobs)
            };
            if self.rng.draw_bool(self.crash_rate) {
                return self.record_trace(|| format!("supervisor is killed before it receives {events:?}"));
            }
        }
        panic!("the wave does not end within {MAX_STEPS} steps");
    }

    fn check_report(&mut self, report: &Report) {
        let is_parked =
            |item: &Arc<Item>| self.ledger.records.get(&item.key).is_some_and(|record| record.parked.is_some());
        let is_valid = match report.reason {
            ExitReason::Idle => self.has_landed_all(),
            ExitReason::IdleWithWaits => !self.repo.proposed.is_empty(),
            ExitReason::Stuck => self.items.iter().any(is_parked),
            ExitReason::Budget => self.config.limits.tokens.is_some(),
            ExitReason::MaxChildren => self.config.limits.max_children.is_some(),
            ExitReason::VendorLimit => self.fault_rate > 0 && !self.config.waits_for_reset,
            ExitReason::NoReviewVerdict => self.fault_rate > 0,
            ExitReason::InternalError => report.detail.contains("could not be merged"),
            _ => false,
        };
        assert!(is_valid, "the exit reason {:?} is false: {}", report.reason, report.detail);
        // The hard budget and a rate limit end the wave regardless of the remaining items.
        let is_forced_exit =
            report.reason == ExitReason::VendorLimit || report.detail.contains("hard budget was reached");
        let is_startable = |item: &&ItemReport| item.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::WaveEnded);
        let startable = report.items.iter().find(is_startable).filter(|_| !is_forced_exit);
        assert!(startable.is_none(), "the wave ends although it could start {startable:?}");
        // The user merges the base manually, as the report requests.
        self.repo.moved_base.take_if(|_| report.reason == ExitReason::InternalError);
    }

    /// Identifies `request` if it must be completed at most once.
    fn describe_request(&self, request: &JobRequest) -> Option<String> {
        let description = match &request.task {
            JobTask::Build { .. } => format!("candidate {}", request.candidate_number?),
            JobTask::Compare(pair) => {
                format!("{:?}", pair.each_ref().map(|side| &self.repo.contents[&side.landing.commit]))
            }
            JobTask::Advise { adviser: Adviser::Captain, .. } => "captain's decision".into(),
            _ => return None,
        };
        Some(format!("{}: {description}", request.item.id))
    }

    fn observe_event(&mut self, event: &Event) {
        self.record_trace(|| format!("{event:?}"));
        let Event::JobEnded { job, exit, .. } = event else { return };
        let request = self.agents.remove(job).expect("an agent that was started");
        if let (JobOutcome::Completed(message), description) = (&exit.outcome, self.describe_request(&request)) {
            self.answered_requests.extend(description);
            if let (JobTask::Review { commit, .. }, APPROVE) = (&request.task, &**message) {
                self.approved_contents.insert(self.repo.contents[&commit.landing.commit].clone());
            }
        }
    }

    /// With the crash rate, the job is journaled but its agent never starts.
    fn spawn_agent(&mut self, request: &JobRequest) {
        let repeated =
            self.describe_request(request).filter(|description| self.answered_requests.contains(description));
        assert_eq!(repeated, None, "a request is paid for twice");
        if !self.rng.draw_bool(self.crash_rate) {
            self.agents.insert(request.job, request.clone());
        }
    }

    fn execute_effect(&mut self, effect: Effect, stopped_jobs: &BTreeSet<JobId>) -> Vec<Event> {
        match effect {
            Effect::StartJob(JobRequest { job, .. }) | Effect::AdoptJob(OpenJob { job, .. }) => {
                vec![self.end_job(job, stopped_jobs.contains(&job))]
            }
            Effect::CheckBase { .. } => vec![Event::BaseChecked(Ok(CheckOutcome::Passed))],
            Effect::StartOperation(id, operation) => {
                let is_advance = matches!(operation, Operation::AdvanceBranch { .. });
                let result = self.execute_operation(&id, operation);
                let base_moved = (is_advance && self.rng.draw_bool(self.fault_rate)).then(|| self.move_base());
                base_moved.into_iter().chain([Event::OperationCompleted(id, result)]).collect()
            }
            Effect::Poll { proposed, .. } => vec![Event::Polled(Ok(self.merge_pull_requests(proposed)))],
            Effect::ReleaseItem { item, landed_branch, .. } => {
                landed_branch.iter().for_each(|branch| self.delete_branch(&item, branch));
                Vec::new()
            }
            Effect::Finalize(_) => vec![Event::Finalized(FinalizeResult::default())],
            other => unreachable!("unexpected effect {other:?}"),
        }
    }

    fn execute_operation(&mut self, id: &OperationId, operation: Operation) -> OperationResult {
        match operation {
            Operation::MergeWithTip { branch, tip, verdict, .. } => {
                OperationResult::MergedWithTip(Ok(self.merge_item(branch.as_ref(), tip, verdict)))
            }
            Operation::Check { commit, .. } => {
                let passes = !self.rng.draw_bool(self.fault_rate / 2);
                self.passed_trees.extend(passes.then_some(commit.tree));
                let outcome = if passes { CheckOutcome::Passed } else { CheckOutcome::Failed(create_check_failure()) };
                OperationResult::Checked(Ok(outcome.into()))
            }
            Operation::SelectCandidate { item, branch } => {
                let content = self.repo.get_content(Some(&branch));
                OperationResult::CandidateSelected(Ok(Some(self.repo.save_branch(
                    &item.key,
                    Some(content),
                    &branch.base_commit,
                ))))
            }
            Operation::AdvanceBranch { commit, mut below } => {
                let head_tree = commit.tree.clone();
                below.push((id.item.clone(), commit));
                below.into_iter().for_each(|(key, commit)| self.land_item(key, commit, &head_tree));
                OperationResult::BranchAdvanced(Ok(RefUpdate::Applied))
            }
            Operation::Publish { item, branch, commit, .. } => {
                self.check_delivery(&item.key, &commit, &commit.tree);
                self.repo.proposed.insert(item.key.clone(), commit.landing);
                OperationResult::Published(Ok(PublishedBranch {
                    branch,
                    proposal: Proposal::PullRequest(String::new()),
                }))
            }
        }
    }

    fn delete_branch(&mut self, item: &Item, branch: &ItemBranch) {
        if self.repo.branches.get(&item.key) != Some(branch) {
            return;
        }
        self.repo.branches.remove(&item.key);
        let ContentRepo { contents, branches, landings, .. } = &self.repo;
        let mut heads =
            branches.values().map(|other| &other.commit).chain(landings.values().map(|landing| &landing.commit));
        let has_copy = heads.any(|commit| contents[commit] == contents[&branch.commit]);
        assert!(has_copy || self.is_superseded(item), "the only copy of {branch:?} is deleted");
    }

    /// Whether `entry` is a merge of the base, or a candidate whose item has continued from the chosen candidate.
    fn is_superseded(&self, entry: &Item) -> bool {
        let has_work = |key| self.repo.branches.contains_key(key) || self.repo.landings.contains_key(key);
        self.items
            .iter()
            .find(|item| item.id == entry.id)
            .is_none_or(|item| item.key != entry.key && has_work(&item.key))
    }

    fn end_job(&mut self, job: JobId, is_stopped: bool) -> Event {
        let Some(request) = self.agents.get(&job).cloned() else {
            return Event::JobNotStarted { job, reason: NotStartedReason::Stopped };
        };
        let is_faulty = self.rng.draw_bool(self.fault_rate);
        let message = match &request.task {
            JobTask::Build { .. } if is_faulty => self.rng.choose_from(&[DONE, QUESTION]),
            JobTask::Build { .. } => DONE,
            JobTask::Review { .. } if is_faulty => self.rng.choose_from(&[REVISE, REVISE, UNPARSABLE]),
            JobTask::Review { .. } => APPROVE,
            JobTask::Compare(_) => self.rng.choose_from(&[r#"{"winner": "A"}"#, r#"{"winner": "B"}"#, UNPARSABLE]),
            JobTask::Advise { .. } => self.rng.choose_from(&[RETRY, SPLIT, SPLIT, ASK]),
            JobTask::Plan { .. } => unreachable!("the scenario has no plan"),
        };
        let resets_at = Some(self.now + SignedDuration::from_secs(self.rng.choose_from(&[3, 600])));
        let outcome = if is_stopped {
            JobOutcome::Stopped
        } else if self.rng.draw_bool(self.fault_rate / 5) {
            JobOutcome::Refused(ProviderError { kind: ProviderErrorKind::Limit, message: "no".into(), resets_at })
        } else {
            create_response(message)
        };
        let mut salvage = Salvage::default();
        if let JobTask::Build { tip, .. } = &request.task {
            salvage.has_edits = !(is_faulty && self.rng.draw_bool(800));
            if salvage.has_edits {
                self.repo.save_branch(&request.item.key, None, tip);
            }
            salvage.branch = self.repo.branches.get(&request.item.key).cloned();
        }
        let usage = Some(TokenUsage { tokens_in: TOKENS_PER_JOB, ..TokenUsage::default() });
        Event::JobEnded { job, exit: JobExit { usage, ..outcome.into() }, salvage: Ok(salvage), server_outcome: None }
    }

    fn merge_item(&mut self, branch: Option<&ItemBranch>, tip: Sha, verdict: Verdict) -> MergeResult {
        if branch.is_some_and(|branch| branch.base_commit != tip) && self.rng.draw_bool(self.fault_rate / 2) {
            return MergeResult::Conflict(vec!["a".into()]);
        }
        let content = self.repo.get_content(branch);
        let (tree, unchanged) = (Sha(format!("{tip}+{content}")), content.is_empty());
        let landing = Landing { unchanged, ..create_landing(self.repo.write_commit(Some(content)), verdict) };
        MergeResult::Clean(LandingCommit { parent: tip, tree, landing, sensitive_changes: Vec::new() })
    }

    fn move_base(&mut self) -> Event {
        let commit = self.repo.write_commit(None);
        // The user's own commits need no judge.
        self.approved_contents.insert(commit.clone());
        let base = ItemBranch { branch: "gb/main".into(), commit, base_commit: "start".into() };
        Event::BaseMoved(self.repo.moved_base.insert(base).clone())
    }

    /// `head_tree` is the tree of the last commit of the batch.
    fn check_delivery(&self, key: &ItemKey, commit: &LandingCommit, head_tree: &Sha) {
        let content = &self.repo.contents[&commit.landing.commit];
        assert!(!self.repo.landings.contains_key(key), "{key} lands twice");
        assert!(!content.is_empty(), "{key} is delivered empty");
        assert!(
            !self.config.has_verify_command || self.passed_trees.contains(head_tree),
            "{key} is delivered in an unverified tree"
        );
        assert!(
            !self.config.requires_review() || self.approved_contents.contains(content),
            "{key} is delivered without approval"
        );
    }

    fn land_item(&mut self, key: ItemKey, commit: LandingCommit, head_tree: &Sha) {
        self.check_delivery(&key, &commit, head_tree);
        assert_eq!(commit.parent, self.tip, "the landing of {key} drops a commit from the branch");
        self.tip = commit.landing.commit.clone();
        if self.items.iter().any(|item| item.key == key) {
            self.repo.landings.insert(key, commit.landing);
        } else {
            self.repo.moved_base = None;
        }
    }

    /// The user merges every pull request in `proposed`.
    fn merge_pull_requests(&mut self, proposed: Vec<(Arc<Item>, ItemBranch)>) -> PollResult {
        let mut merged = BTreeMap::new();
        for (item, _) in proposed {
            if let Some(landing) = self.repo.proposed.remove(&item.key) {
                self.tip = landing.commit.clone();
                self.repo.landings.insert(item.key.clone(), landing);
            }
            merged.extend(self.repo.landings.get(&item.key).map(|landing| (item.key.clone(), landing.clone())));
        }
        let (items, branches, closed) = Default::default();
        PollResult { items, branches, has_active_peers: false, tip: self.tip.clone(), merged, closed }
    }
}
