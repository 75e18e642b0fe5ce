//! Order, overlap, approval and budget, checked on each effect of the core.

use gbfleet::{
    model::{
        Action, Effect, HoldKind, ItemBranch, JobId, JobRequest, JobTask, JournalEntry, LandingCommit, LedgerWrite,
        Operation, ProviderSelection, Sha, Step, StepOutput,
    },
    wave::MAX_ATTEMPTS,
};

use super::checker::{InvariantChecker, ObservedJob};
use crate::{fixtures::parse_item_index, simulator::Simulator};

impl InvariantChecker {
    pub fn check_output(&mut self, world: &mut Simulator, output: &StepOutput) {
        for action in output.actions() {
            match action {
                Action::Write(write) => self.observe_write(write),
                Action::Run(effect) => {
                    self.check_effect(world, effect);
                    self.idle_tracker.observe_effect(world.now, effect);
                }
            }
        }
        self.is_first_step = false;
        self.check_hard_budget();
        self.check_utilization(world);
    }

    fn observe_write(&mut self, write: &LedgerWrite) {
        match write {
            LedgerWrite::SaveItem { key, record } => {
                self.items[parse_item_index(key)].update_from_record(record, &self.config)
            }
            LedgerWrite::Append(JournalEntry::Closing { .. }) => self.is_shutting_down = true,
            LedgerWrite::Append(JournalEntry::AwaitingMerge { tokens: tokens @ 1.., .. }) => {
                self.item_costs.push(*tokens)
            }
            LedgerWrite::Append(JournalEntry::Landed { tokens: tokens @ 1.., .. })
                if !self.config.uses_pull_requests() =>
            {
                self.item_costs.push(*tokens)
            }
            LedgerWrite::Append(_) => {}
        }
    }

    fn check_effect(&mut self, world: &mut Simulator, effect: &Effect) {
        match effect {
            Effect::AdoptJob(open_job) => {
                world.agents.entry(open_job.job).and_modify(|agent| agent.is_disowned = false);
                self.add_job(
                    world.now,
                    open_job.job,
                    parse_item_index(&open_job.key),
                    open_job.step,
                    &open_job.selection,
                );
            }
            Effect::StopJob { job, .. } => {
                let Some(observed) = self.jobs.get_mut(job) else { return };
                observed.is_stopped = true;
                if self.is_first_step && !self.is_shutting_down {
                    self.items[observed.item].is_held = false;
                    world.agents.entry(*job).and_modify(|agent| agent.is_disowned = true);
                }
            }
            Effect::StartJob(request) => self.check_start(world, request),
            Effect::StartOperation(id, operation) => self.check_operation(world, parse_item_index(&id.item), operation),
            Effect::ReleaseItem { item, .. } => {
                let observed = &mut self.items[parse_item_index(&item.key)];
                (observed.is_held, observed.was_released) = (false, true);
            }
            Effect::Finalize(_) => {
                assert!(self.items.iter().all(|item| !item.is_busy), "the wave ends with work in progress")
            }
            _ => {}
        }
    }

    fn check_operation(&mut self, world: &Simulator, item: usize, operation: &Operation) {
        match operation {
            Operation::MergeWithTip { tip, .. } => {
                let is_unlanded =
                    |other| world.repo.contains_item(tip, other) && !world.repo.contains_item(&world.repo.tip, other);
                self.items[item].is_batched = world.scenario.list_indices().any(is_unlanded);
            }
            Operation::Check { is_alone, .. } => {
                assert_eq!(*is_alone, !self.items[item].is_batched, "a failure could be misattributed to I{item}")
            }
            Operation::AdvanceBranch { commit: head, below } => {
                self.batched_items = below.iter().map(|(key, _)| parse_item_index(key)).collect();
                for (key, commit) in below {
                    self.check_delivery(world, parse_item_index(key), commit, head);
                    self.mark_busy(parse_item_index(key));
                }
                self.check_delivery(world, item, head, head);
            }
            Operation::Publish { commit, .. } => self.check_delivery(world, item, commit, commit),
            Operation::SelectCandidate { .. } => unreachable!("the scenario has no candidates"),
        }
        self.mark_busy(item);
    }

    fn mark_busy(&mut self, item: usize) {
        let observed = &mut self.items[item];
        assert!(!observed.is_busy, "I{item} has two concurrent jobs or operations");
        (observed.is_busy, observed.is_held) = (true, true);
    }

    fn add_job(&mut self, now: u64, job: JobId, item: usize, step: Step, selection: &ProviderSelection) {
        self.mark_busy(item);
        let provider = selection.provider.clone();
        self.jobs
            .insert(job, ObservedJob { item, provider, step, started_at: now, counted_tokens: 0, is_stopped: false });
    }

    fn check_start(&mut self, world: &Simulator, request: &JobRequest) {
        let item = parse_item_index(&request.item.key);
        assert!(!self.is_shutting_down, "I{item} gets a job during shutdown");
        assert!(world.scenario.is_for_agents(item), "I{item} is not for an agent of this wave");
        assert!(!self.items[item].has_landed, "I{item} gets a job although it has landed");
        assert!(!self.items[item].is_cancelled, "I{item} gets a job although a user stopped it");
        assert!(request.attempt <= MAX_ATTEMPTS, "I{item} gets attempt {}", request.attempt);
        let step = match &request.task {
            JobTask::Build { tip, branch, .. } => {
                self.check_prerequisites(world, item, tip);
                self.check_overlap(world, item);
                check_build(world, item, branch.as_ref());
                self.items[item].was_built_here = true;
                Step::Build
            }
            JobTask::Review { commit, .. } => {
                let is_rejected = world.facts[item].rejected.contains(&world.repo.count_landing_edits(&commit.landing));
                assert!(!is_rejected || self.config.uses_server(), "a rejected version of I{item} is reviewed again");
                Step::Review
            }
            _ => request.step,
        };
        self.check_budget(item, step);
        self.check_provider(world.now, request);
        self.add_job(world.now, request.job, item, step, &request.selection);
        self.spawned_count += 1;
        if let Some(cap) = self.config.limits.max_children {
            assert!(self.spawned_count <= 2 * cap, "{} jobs start under --max-children {cap}", self.spawned_count);
        }
    }

    fn check_prerequisites(&self, world: &Simulator, item: usize, tip: &Sha) {
        if self.config.uses_server() {
            // The claim checks the commit. The core must only not request an item that the server lists as held.
            let observed = &self.items[item];
            return assert!(observed.is_offered() || observed.is_held, "I{item} starts although the server holds it");
        }
        for other in world.scenario.list_predecessors(item, false) {
            let has_no_commit = world.facts[other].edit_count == 0 && self.items[other].has_landed;
            assert!(
                world.repo.contains_item(tip, other) || has_no_commit,
                "I{item} starts from a commit without I{other}"
            );
        }
    }

    fn check_overlap(&self, world: &Simulator, item: usize) {
        let is_first_build = world.repo.branches[item].is_none() && !self.items[item].is_held;
        for other in world.scenario.find_overlapping_items(item) {
            let observed = &self.items[other];
            // The wave does not choose which items the server lists as in review.
            let was_chosen = !self.config.uses_server() || observed.was_built_here;
            let is_concurrent = observed.is_held && was_chosen && (observed.is_busy || is_first_build);
            assert!(!is_concurrent, "I{item} starts concurrently with I{other}, whose paths overlap");
            let holds_paths = (world.repo.branches[other].is_some() || observed.is_unsaved)
                && !(observed.has_given_up_paths() || observed.is_cancelled);
            assert!(
                !(is_first_build && holds_paths && !self.config.uses_server()),
                "I{item} starts before I{other}, whose paths overlap, has landed or is parked"
            );
            let is_claimed = observed.listing.as_ref().is_some_and(|listing| {
                listing.in_review || listing.source_hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Running)
            });
            assert!(
                !is_first_build || !is_claimed || observed.is_held || observed.was_released,
                "I{item} starts although another agent has I{other}, whose paths overlap"
            );
        }
    }

    /// Uses a lower bound of the reservations: an item in review may already have used its estimate.
    fn check_budget(&self, item: usize, step: Step) {
        let Some(limits) = self.config.limits.tokens else { return };
        let (estimate, spent) = (self.estimate_item_cost(), self.spent_tokens);
        let get_reservation = |job: &ObservedJob| match job.step {
            Step::Build if self.items[job.item].is_held => estimate.saturating_sub(job.counted_tokens),
            Step::Review if self.items[job.item].is_held => {
                estimate.saturating_sub(self.items[job.item].max_charged_tokens)
            }
            _ => 0,
        };
        let already_charged = if step == Step::Build { 0 } else { self.items[item].max_charged_tokens };
        let committed =
            spent + self.jobs.values().map(get_reservation).sum::<u64>() + estimate.saturating_sub(already_charged);
        let fits = committed <= limits.soft || self.jobs.is_empty();
        assert!(
            spent < limits.soft && fits,
            "I{item} starts with {spent} spent and {committed} committed, of {limits:?}"
        );
    }

    fn check_hard_budget(&self) {
        if self.signal.is_some() || self.config.limits.tokens.is_some_and(|limits| self.spent_tokens >= limits.hard) {
            assert!(self.jobs.values().all(|job| job.is_stopped), "a job continues after a signal or the hard budget");
        }
    }

    /// `head` is the last commit of the batch that contains `commit`. The branch moves straight to it, so its tree is
    /// the one that must have passed verify.
    fn check_delivery(&self, world: &Simulator, item: usize, commit: &LandingCommit, head: &LandingCommit) {
        let (config, facts, edit_count) =
            (&self.config, &world.facts[item], world.repo.count_landing_edits(&commit.landing));
        assert!(!self.items[item].has_landed, "I{item} is delivered twice");
        assert_eq!(edit_count, facts.edit_count, "I{item} is delivered without some of its edits");
        assert!(world.repo.contains_item(&head.landing.commit, item), "the head of the batch lacks I{item}");
        assert!(
            !config.has_verify_command || world.passed_trees.contains(&head.tree),
            "I{item} is delivered in an unverified tree"
        );
        let (is_approved, is_user_approved) =
            (facts.approved.contains(&edit_count), facts.user_approved.contains(&edit_count));
        let needs_judge = (config.requires_review() || edit_count == 0) && !config.uses_server();
        assert!(!needs_judge || is_approved, "I{item} is delivered without approval");
        assert!(
            edit_count > 0 || facts.claims_no_edit,
            "I{item} is delivered empty, although its builder did not say so"
        );
        let may_push = !facts.sensitive.contains(&edit_count) || is_user_approved;
        assert!(
            !config.delivery.pushes || may_push,
            "a sensitive change of I{item} is pushed without a user's approval"
        );
        let is_reviewed = config.requires_review() || is_approved || is_user_approved;
        assert!(
            !config.has_verify_command || is_reviewed || !facts.weakens_check.contains(&edit_count),
            "I{item} lands with a weakened check"
        );
    }
}

fn check_build(world: &Simulator, item: usize, branch: Option<&ItemBranch>) {
    let facts = &world.facts[item];
    assert!(!facts.is_built, "I{item} is rebuilt although its build is valid");
    // If another agent has built it since the last poll, the claim fails.
    if world.server.get(item).is_none_or(|status| status.is_available_to_wave()) {
        assert_eq!(world.repo.count_branch_edits(branch), facts.edit_count, "I{item} starts without its earlier edits");
    }
}
