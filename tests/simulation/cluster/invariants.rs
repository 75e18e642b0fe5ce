//! The invariants of a cluster, checked against the supervisors' events and output. No core's state is read.

use std::collections::{BTreeMap, BTreeSet};

use gbfleet::{
    model::{
        Action, CheckOutcome, CheckReport, ControlCommand, ControlReply, Effect, Event, ExitReason, HoldKind,
        ItemBranch, ItemCommand, ItemKey, ItemReport, JobId, JobOutcome, JobRequest, JobTask, JournalEntry,
        LedgerWrite, MergeResult, Operation, OperationResult, Sha, SyncRequest,
    },
    wave::{COST_HISTORY_LENGTH, MAX_ATTEMPTS},
};

use super::{fake_git::format_branch_name, scenario::TYPICAL_ITEM_COST, world::ClusterWorld};
use crate::{
    fixtures::{QUESTION, REVISE, parse_item_index},
    runner::record_trace,
};

/// A supervisor syncs at least once a second, and may then have to check the base, claim and fetch.
const MAX_IDLE_MS: u64 = 6_000;
/// Twice the syncs that it takes to back off from the shortest interval to one second.
const MAX_SYNCS_AFTER_CHANGE: u64 = 60;

#[derive(Default)]
pub struct ClusterHistory {
    pub passed_trees: BTreeSet<Sha>,
    pub approved_edits: BTreeSet<String>,
    /// By item: every failed build, review, check and merge.
    failure_counts: BTreeMap<usize, u32>,
    /// The failed attempts that a core has journaled.
    failures: Vec<ItemUpdate>,
    /// The messages of `gbfleet say` that were acknowledged.
    messages: Vec<(String, ItemUpdate)>,
    /// Items whose holder has pushed a checkpoint.
    checkpointed_items: BTreeSet<usize>,
    stopped_items: BTreeSet<usize>,
    charges: BTreeMap<JobId, JobCharge>,
    last_change_at: u64,
    sync_write_count: u64,
}

/// A change to `item` that `run` must store in the shared ledger.
struct ItemUpdate {
    item: usize,
    run: usize,
    sync_status: SyncStatus,
}

impl ItemUpdate {
    fn is_stored_for(&self, item: usize) -> bool {
        self.item == item && matches!(self.sync_status, SyncStatus::Stored(_))
    }
}

struct JobCharge {
    run: usize,
    is_build: bool,
    /// `None` until the job has ended.
    tokens: Option<u64>,
    sync_status: SyncStatus,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SyncStatus {
    /// With the sequence number of the write.
    Stored(u64),
    Sent,
    Unsent,
}

#[derive(Default)]
pub struct RunHistory {
    /// Each with the time at which the run started on it.
    active_items: BTreeMap<usize, u64>,
    ready_since: BTreeMap<usize, u64>,
    pending_commands: BTreeMap<String, ControlCommand>,
    /// The branches that the running sync must push.
    released_branches: Vec<ItemBranch>,
    pub has_seen_remote_outage: bool,
    is_paused: bool,
    is_shutting_down: bool,
    is_disconnected: bool,
    is_pushing: bool,
    /// Since `last_change_at`.
    sync_count: u64,
    last_sync_write: u64,
}

impl ClusterWorld {
    /// Records something that may justify more frequent syncs.
    pub fn record_change(&mut self, format_line: impl FnOnce() -> String) {
        record_trace(self.now, format_line);
        self.reset_sync_counts();
    }

    fn reset_sync_counts(&mut self) {
        self.history.last_change_at = self.now;
        self.runs.iter_mut().for_each(|run| run.history.sync_count = 0);
    }

    fn update_sync_status(&mut self, run: usize, from: SyncStatus, to: SyncStatus) {
        let ClusterHistory { charges, failures, messages, .. } = &mut self.history;
        let charges = charges.values_mut().filter(|charge| charge.run == run && charge.tokens.is_some());
        let updates =
            failures.iter_mut().chain(messages.iter_mut().map(|(_, update)| update)).filter(|update| update.run == run);
        let statuses =
            charges.map(|charge| &mut charge.sync_status).chain(updates.map(|update| &mut update.sync_status));
        statuses.filter(|status| **status == from).for_each(|status| *status = to);
    }

    pub fn record_sync_write(&mut self, run: usize) {
        self.history.sync_write_count += 1;
        self.runs[run].history.last_sync_write = self.history.sync_write_count;
        self.update_sync_status(run, SyncStatus::Sent, SyncStatus::Stored(self.history.sync_write_count));
        for (key, record) in self.tables.list_records() {
            let has_succeeded = record.completed_build.is_some() || self.git.landed().contains_key(key);
            let actual =
                self.history.failure_counts.get(&parse_item_index(key)).unwrap_or(&0) + u32::from(has_succeeded);
            assert!(
                record.attempts <= MAX_ATTEMPTS.min(actual),
                "{key} is charged {} attempts, and has had {actual}",
                record.attempts
            );
        }
    }

    pub fn record_checkpoint(&mut self, run: usize, item: usize, branch: &ItemBranch) {
        record_trace(self.now, || format!("run {run} pushes {branch:?}"));
        let key = &self.scenario.items[item].key;
        if self.tables.find_holder(key) == Some(run) && branch.branch == format_branch_name(key) {
            self.history.checkpointed_items.insert(item);
        }
    }

    /// `run` is `None` if `command` was applied directly to the ledger.
    pub fn record_command_reply(
        &mut self,
        run: Option<usize>,
        key: &ItemKey,
        command: &ItemCommand,
        reply: &ControlReply,
    ) {
        record_trace(self.now, || format!("{command:?} on {key}: {reply:?}"));
        let item = parse_item_index(key);
        if let (ItemCommand::Say { message, .. }, Ok(_)) = (command, reply) {
            let sync_status = if run.is_some() { SyncStatus::Unsent } else { SyncStatus::Stored(0) };
            self.history.messages.push((message.clone(), ItemUpdate { item, run: run.unwrap_or(0), sync_status }));
        }
        match command {
            _ if reply.is_err() => {}
            ItemCommand::Stop => _ = self.history.stopped_items.insert(item),
            ItemCommand::Retry | ItemCommand::Say { .. } => self.history.failures.retain(|update| update.item != item),
            ItemCommand::Approve => {}
        }
    }

    pub fn observe_event(&mut self, run: usize, event: &Event) {
        if !matches!(event, Event::Timer | Event::ClusterSynced(_) | Event::JobProgressed { .. }) {
            self.reset_sync_counts();
        }
        let (machine, run_history) = (&self.machines[self.runs[run].machine], &mut self.runs[run].history);
        let mut record_failure =
            |key: &ItemKey| *self.history.failure_counts.entry(parse_item_index(key)).or_default() += 1;
        match event {
            Event::JobEnded { job, exit, .. } => {
                let is_negative =
                    matches!(&exit.outcome, JobOutcome::Completed(message) if [QUESTION, REVISE].contains(&&**message));
                if is_negative || exit.outcome == JobOutcome::TimedOut {
                    record_failure(&machine.ledger.open_jobs[job].key);
                }
                self.history
                    .charges
                    .entry(*job)
                    .and_modify(|charge| charge.tokens = exit.usage.map(|usage| usage.sum_tokens()));
            }
            Event::JobNotStarted { job, .. } => _ = self.history.charges.remove(job),
            Event::OperationCompleted(id, result) => match result {
                OperationResult::Checked(Ok(CheckReport { check: CheckOutcome::Failed(_), .. }))
                | OperationResult::MergedWithTip(Ok(MergeResult::Conflict(_))) => record_failure(&id.item),
                OperationResult::BranchAdvanced(_) => run_history.is_pushing = false,
                _ => {}
            },
            Event::Control { request_id, command } => {
                _ = run_history.pending_commands.insert(request_id.clone(), command.clone())
            }
            Event::ClusterSynced(result) => self.observe_sync_result(run, result.is_ok()),
            _ => {}
        }
    }

    fn observe_sync_result(&mut self, run: usize, is_ok: bool) {
        let run_history = &mut self.runs[run].history;
        // This holds without a lease too: the work then goes to a backup branch.
        for branch in std::mem::take(&mut run_history.released_branches) {
            let is_pushed = self.git.was_pushed(&branch.commit);
            assert!(
                is_pushed || run_history.has_seen_remote_outage,
                "run {run} releases {branch:?} without pushing it"
            );
        }
        if !is_ok {
            // The ledger may or may not have stored what was sent.
            run_history.is_disconnected = true;
            let is_known = |update: &ItemUpdate| update.run != run || update.sync_status != SyncStatus::Sent;
            self.history.failures.retain(is_known);
            self.history.messages.retain(|(_, update)| is_known(update));
            self.update_sync_status(run, SyncStatus::Sent, SyncStatus::Unsent);
        }
    }

    pub fn check_action(&mut self, run: usize, action: &Action) {
        let run_history = &mut self.runs[run].history;
        match action {
            Action::Write(LedgerWrite::Append(JournalEntry::Closing { .. })) => run_history.is_shutting_down = true,
            Action::Write(LedgerWrite::Append(JournalEntry::LimitsChanged { is_paused, .. })) => {
                run_history.is_paused = *is_paused
            }
            Action::Write(LedgerWrite::Append(JournalEntry::Failed { item, .. })) => {
                let item = parse_item_index(item);
                run_history.active_items.remove(&item);
                self.history.failures.push(ItemUpdate { item, run, sync_status: SyncStatus::Unsent });
            }
            Action::Write(_) => {}
            Action::Run(effect) => self.check_effect(run, effect),
        }
    }

    fn check_effect(&mut self, run: usize, effect: &Effect) {
        let run_history = &mut self.runs[run].history;
        match effect {
            Effect::Finalize(_) => run_history.is_shutting_down = true,
            Effect::Reply { request_id, reply } => {
                if let Some(ControlCommand::Item(key, command)) = run_history.pending_commands.remove(request_id) {
                    self.record_command_reply(Some(run), &key, &command, reply);
                }
            }
            Effect::ReleaseItem { item, .. } => _ = run_history.active_items.remove(&parse_item_index(&item.key)),
            Effect::SyncCluster(request) => self.check_sync_request(run, request),
            // Without the claim, the job stays charged to the lost supervisor.
            Effect::AdoptJob(open_job) if self.tables.find_holder(&open_job.key) == Some(run) => {
                self.history.charges.entry(open_job.job).and_modify(|charge| charge.run = run);
            }
            Effect::StartJob(request) => {
                let is_build = request.step.is_editing();
                self.mark_active(run, &request.item.key);
                if is_build && self.is_live(run) {
                    self.check_build(run, request);
                    self.check_budget(run);
                }
                self.history
                    .charges
                    .insert(request.job, JobCharge { run, is_build, tokens: None, sync_status: SyncStatus::Unsent });
            }
            Effect::StartOperation(id, Operation::MergeWithTip { .. }) => self.mark_active(run, &id.item),
            Effect::StartOperation(_, Operation::AdvanceBranch { .. }) => {
                run_history.is_pushing = true;
                let pusher_count = self.list_live_runs().filter(|&other| self.runs[other].history.is_pushing).count();
                assert!(pusher_count <= 1, "{pusher_count} machines land concurrently");
            }
            _ => {}
        }
    }

    fn check_sync_request(&mut self, run: usize, request: &SyncRequest) {
        let run_history = &mut self.runs[run].history;
        let inactive_keys = request.releases.iter().map(|release| &release.item.key).chain(&request.claims);
        inactive_keys.for_each(|key| _ = run_history.active_items.remove(&parse_item_index(key)));
        let sensitive_key = self.scenario.sensitive_item.map(|item| &self.scenario.items[item].key);
        let pushable = request.releases.iter().filter(|release| Some(&release.item.key) != sensitive_key);
        run_history.released_branches = pushable.filter_map(|release| release.item_branch.clone()).collect();
        run_history.sync_count += 1;
        let (sync_count, idle_ms) = (run_history.sync_count, self.now - self.history.last_change_at);
        assert!(
            sync_count <= MAX_SYNCS_AFTER_CHANGE + idle_ms / 500,
            "{sync_count} syncs in {idle_ms} ms without a change"
        );
        self.update_sync_status(run, SyncStatus::Unsent, SyncStatus::Sent);
    }

    fn list_live_runs(&self) -> impl Iterator<Item = usize> {
        (0..self.runs.len()).filter(|&run| self.is_live(run))
    }

    fn has_landed(&self, item: usize) -> bool {
        self.git.landed().contains_key(&self.scenario.items[item].key)
    }

    fn mark_active(&mut self, run: usize, key: &ItemKey) {
        let item = parse_item_index(key);
        self.runs[run].history.active_items.entry(item).or_insert(self.now);
        let run_count =
            self.list_live_runs().filter(|&other| self.runs[other].history.active_items.contains_key(&item)).count();
        assert!(run_count <= 1, "{key} is in progress on {run_count} live machines");
        assert!(
            !self.is_live(run) || self.tables.find_holder(key) == Some(run),
            "{key} is in progress without a claim"
        );
    }

    fn check_build(&self, run: usize, request: &JobRequest) {
        let JobTask::Build { tip, branch, .. } = &request.task else { return };
        let (key, item, attempt) = (&request.item.key, parse_item_index(&request.item.key), request.attempt);
        assert!(!self.has_landed(item), "{key} is built although it has landed");
        let landings = self.git.list_landings(None, tip);
        let is_missing = |&&other: &&usize| landings.iter().all(|(landed, _)| parse_item_index(landed) != other);
        assert_eq!(
            self.scenario.prerequisites[item].iter().find(is_missing),
            None,
            "{key} starts without a prerequisite"
        );
        assert!(
            branch.is_some() || !self.history.checkpointed_items.contains(&item),
            "{key} starts without its checkpoint"
        );
        let failure_count = self.history.failures.iter().filter(|update| update.is_stored_for(item)).count() as u32;
        assert!(
            failure_count < attempt && attempt <= MAX_ATTEMPTS,
            "{key} gets attempt {attempt} after {failure_count} failures"
        );
        let mut messages = self.history.messages.iter().filter(|(_, update)| update.is_stored_for(item));
        assert!(
            messages.all(|(message, _)| request.messages.contains(message)),
            "{key} is built without a user's message"
        );
        // A machine knows the paths only of the items in its own backlog.
        let was_listed = |run: usize, item: usize, time: u64| {
            self.machines[self.runs[run].machine].listed_since.get(&item).is_some_and(|&since| since <= time)
        };
        for other_run in self.list_live_runs() {
            for (&other, &since) in &self.runs[other_run].history.active_items {
                let is_known = was_listed(run, other, self.now) && was_listed(other_run, item, since);
                let conflicts = is_known && self.scenario.has_overlap(item, other) && !self.has_landed(other);
                assert!(!conflicts, "{key} starts while I{other} holds its paths in run {other_run}");
            }
        }
    }

    /// A job whose end `run` cannot have read yet counts for at most the estimate.
    fn check_budget(&self, run: usize) {
        let Some(limits) = self.scenario.config.limits.tokens else { return };
        // The lowest possible mean of the cost history, given the number of landings in it.
        let estimate =
            TYPICAL_ITEM_COST * (COST_HISTORY_LENGTH - self.git.landed().len()) as u64 / COST_HISTORY_LENGTH as u64;
        let last_read = SyncStatus::Stored(self.runs[run].history.last_sync_write);
        let list_charges = || self.history.charges.values().filter(|charge| self.tables.is_same_round(charge.run, run));
        let get_known_tokens = |charge: &JobCharge| match charge.tokens {
            Some(tokens) if charge.sync_status <= last_read => tokens,
            tokens => u64::from(charge.is_build) * tokens.unwrap_or(estimate).min(estimate),
        };
        let total: u64 = list_charges().map(get_known_tokens).sum();
        let is_only_build =
            !list_charges().any(|charge| charge.is_build && charge.tokens.is_none() && self.is_live(charge.run));
        let fits = total + estimate <= limits.soft || (is_only_build && total < limits.soft);
        assert!(fits, "a build starts although {total} of {} tokens are committed", limits.soft);
    }

    /// Checks a push of `run` that moves the wave's branch from `from` to `to`.
    pub fn check_landing(&mut self, run: usize, from: &Sha, to: &Sha) {
        let batch = self.git.list_landings(Some(from), to);
        self.record_change(|| format!("run {run} lands {batch:?}"));
        let config = &self.scenario.config;
        assert!(self.git.is_ancestor(from, to), "a landing drops a commit from the branch");
        assert!(
            !config.has_verify_command || self.history.passed_trees.contains(&self.git.get_tree(to)),
            "an unverified tree lands"
        );
        for (key, landing) in batch {
            let is_approved = self.history.approved_edits.contains(&self.git.get_edit(&landing.commit));
            assert!(!self.git.landed().contains_key(&key), "{key} lands twice");
            assert!(!config.requires_review() || is_approved, "{key} lands without approval");
            assert!(!landing.sensitive, "a sensitive change of {key} lands without a user's approval");
            assert!(self.tables.is_active(run), "{key} lands from a supervisor that has been taken over");
        }
    }

    pub fn check_step(&mut self, run: usize) {
        let (machine, run_history) = (&self.machines[self.runs[run].machine], &self.runs[run].history);
        let limits = &self.scenario.config.limits;
        let has_capacity = !(run_history.is_paused || run_history.is_shutting_down)
            && run_history.active_items.len() + machine.ledger.open_jobs.len() < limits.max_worker_count
            && limits.tokens.is_none();
        let outage_end = machine.ledger_outage_end.max(machine.remote_outage_end).max(machine.frozen_until);
        let ready_items = machine.listed_since.keys().filter(|&&item| has_capacity && self.is_startable(run, item));
        let get_ready_time = |item| run_history.ready_since.get(item).map_or(self.now, |&since| since.max(outage_end));
        let ready_since: BTreeMap<usize, u64> = ready_items.map(|item| (*item, get_ready_time(item))).collect();
        let overdue = ready_since.iter().find(|(_, since)| self.now > *since + MAX_IDLE_MS);
        assert_eq!(overdue, None, "run {run} is idle while an item is ready");
        self.runs[run].history.ready_since = ready_since;
        self.check_report(run);
    }

    fn is_startable(&self, run: usize, item: usize) -> bool {
        let get_key = |item: usize| &self.scenario.items[item].key;
        let find_record = |item| self.tables.find_record(get_key(item));
        let is_parked = |item| find_record(item).is_some_and(|record| record.parked.is_some());
        let is_held = |item| self.tables.find_holder(get_key(item)).is_some();
        let has_started = |item| {
            find_record(item).is_some_and(|record| record.completed_build.is_some())
                || self.git.has_branch(self.runs[run].machine, get_key(item))
        };
        let holds_paths = |item| is_held(item) || (has_started(item) && !is_parked(item) && !self.has_landed(item));
        !(self.has_landed(item) || is_held(item) || is_parked(item))
            && self.scenario.sensitive_item != Some(item)
            && !self.history.stopped_items.contains(&item)
            && self.scenario.prerequisites[item].iter().all(|&other| self.has_landed(other) && !is_held(other))
            && !(0..self.scenario.items.len()).any(|other| self.scenario.has_overlap(item, other) && holds_paths(other))
    }

    fn check_report(&self, run: usize) {
        let Some(wave) = self.runs[run].wave.as_ref().filter(|wave| wave.is_finished()) else { return };
        let (report, run_history) = (wave.build_report(), &self.runs[run].history);
        let has_budget = self.scenario.config.limits.tokens.is_some();
        let is_valid = match report.reason {
            ExitReason::Idle => report.items.iter().all(|item| self.has_landed(parse_item_index(&item.id))),
            ExitReason::IdleWithWaits => self.scenario.sensitive_item.is_some(),
            ExitReason::Stuck if report.detail.contains("hard budget") => has_budget,
            ExitReason::Stuck => !(self.history.failure_counts.is_empty() && self.history.stopped_items.is_empty()),
            ExitReason::Budget => has_budget,
            ExitReason::Interrupted | ExitReason::Unreachable => !self.scenario.enabled_faults.is_empty(),
            _ => false,
        };
        let records = &self.machines[self.runs[run].machine].ledger.records;
        let has_stale_hold = |item: &ItemReport| {
            item.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::AwaitingApproval)
                && records[&ItemKey(item.id.to_string())].completed_build.is_none()
        };
        assert!(!report.items.iter().any(has_stale_hold), "an item without a build waits for approval");
        assert!(
            run_history.pending_commands.is_empty(),
            "run {run} ends with no reply to {:?}",
            run_history.pending_commands
        );
        let is_unsent = |update: &ItemUpdate| update.run == run && update.sync_status == SyncStatus::Unsent;
        let has_unsent_message = self.history.messages.iter().any(|(_, update)| is_unsent(update));
        assert!(!has_unsent_message || run_history.is_disconnected, "run {run} ends without storing a user's message");
        assert!(is_valid, "the exit reason {:?} of run {run} is false: {}", report.reason, report.detail);
    }

    pub fn check_all_items_landed(&self) {
        let remaining: Vec<usize> = (0..self.scenario.items.len()).filter(|&item| !self.has_landed(item)).collect();
        assert!(remaining.is_empty(), "items {remaining:?} do not land, even without faults");
    }
}
