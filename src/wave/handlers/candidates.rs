//! `--candidates`: builds an item several times, and chooses one build.
//!
//! Each candidate is an entry of its own, with one attempt. The chosen one's work becomes the item's, and is then
//! judged and landed like any other.

use std::sync::Arc;

use crate::{
    model::{
        CandidateVote, Effect, Item, ItemBranch, ItemKey, ItemRecord, JobOutcome, JobTask, LandingCommit, Operation,
    },
    util::text::compute_digest,
    wave::{
        Wave,
        attempts::{Attempt, AttemptStage},
        item_index::ItemIndex,
        items::Origin,
        response_parser::parse_preferred_candidate,
    },
};

/// The next action in candidate selection, given `ItemRecord::votes`.
enum SelectionStep {
    /// Show these two to a judge, in this order.
    Compare([ItemIndex; 2]),
    /// `None` if no candidate has passed verify with a change.
    Choose(Option<ItemIndex>),
}

impl Wave {
    pub(super) fn needs_candidates(&self, index: ItemIndex) -> bool {
        let (entry, record) = (&self.items[index], self.items[index].record());
        // Advice and `gbfleet retry` reset `attempts` to 0, so `failure` is checked too: a candidate's record would
        // overwrite the item's.
        let is_untried = record.attempts == 0 && record.failure.is_none() && !entry.is_built();
        let is_new = entry.branch().is_none() && is_untried && record.advice == Default::default();
        record.candidate_count > 0 || (self.config.candidate_count > 1 && entry.is_backlog_item() && is_new)
    }

    /// Adds the entries of the item's candidates. If an earlier wave began them, they keep their saved state.
    pub(super) fn add_candidate_entries(&mut self, index: ItemIndex) {
        let is_resumed = self.items[index].record().candidate_count > 0;
        if !is_resumed {
            self.items[index].record_mut().candidate_count = self.config.candidate_count;
            self.persist_item(index);
        }
        let parent = Arc::clone(self.items[index].item());
        for number in 1..=self.items[index].record().candidate_count {
            let key = ItemKey(compute_digest([&*parent.key, "candidate", &number.to_string()]));
            if !is_resumed {
                let saved = self.items.get_unmatched_mut(key.clone());
                (saved.record, saved.branch) = (None, None);
            }
            // As a step of `parent`, it has no prerequisites or list position of its own.
            let mut item = Item { key, parent: Some(parent.id.clone()), ..(*parent).clone() };
            (item.after, item.group, item.phase, item.waits_for_earlier_items) = (Vec::new(), None, None, false);
            self.scheduler.append_excluded_item(&item);
            let origin = Origin::Candidate { parent: index, number, passed_commit: None };
            let candidate = self.items.add_item(Arc::new(item), origin, &self.config);
            self.persist_item(candidate);
        }
        self.reschedule_items([index]);
    }

    /// The candidates of `index` that have not passed verify, failed or been held.
    pub(in crate::wave) fn iter_unfinished_candidates(&self, index: ItemIndex) -> impl Iterator<Item = ItemIndex> {
        self.items[index].candidates().iter().copied().filter(|&candidate| {
            let entry = &self.items[candidate];
            entry.get_passed_commit().is_none() && entry.record().parked.is_none() && entry.wave_hold().is_none()
        })
    }

    /// Queues the item's unfinished candidates, or else selects one. The item keeps its paths meanwhile.
    pub(super) fn advance_candidates(&mut self, index: ItemIndex) {
        if self.items[index].candidates().is_empty() {
            self.add_candidate_entries(index);
        }
        let unfinished: Vec<ItemIndex> = self.iter_unfinished_candidates(index).collect();
        if unfinished.is_empty() {
            self.begin_attempt(index);
            return match self.items[index].candidates().iter().find_map(|&candidate| self.items[candidate].wave_hold())
            {
                Some(hold) => self.hold_item(index, hold.clone()),
                None => self.advance_selection(index),
            };
        }
        self.scheduler.dequeue_and_reserve_paths(index);
        self.items[index].set_locally_owned(true);
        for candidate in unfinished {
            if !self.attempts.contains(candidate) && !self.scheduler.get_status(candidate).is_startable() {
                self.scheduler.requeue_item(candidate, self.items[candidate].is_built());
            }
        }
    }

    /// Ends a candidate's attempt. `passed_commit` is `None` if it has failed or been held.
    pub(super) fn finish_candidate(&mut self, index: ItemIndex, passed_commit: Option<LandingCommit>) {
        self.items[index].set_passed_commit(passed_commit);
        self.persist_item(index);
        self.release_item(index, None);
        self.scheduler.release_paths(index);
        let parent = self.items.get_owner_index(index);
        let is_waiting = self.items[parent].is_locally_owned() && !self.scheduler.get_status(parent).is_startable();
        if is_waiting && self.iter_unfinished_candidates(parent).next().is_none() {
            self.scheduler.requeue_item(parent, true);
        }
    }

    fn get_candidate_numbers(&self, pair: [ItemIndex; 2]) -> [u32; 2] {
        pair.map(|candidate| self.items[candidate].get_candidate_number().unwrap_or(0))
    }

    fn find_vote(&self, index: ItemIndex, pair: [ItemIndex; 2]) -> Option<&CandidateVote> {
        self.items[index].record().votes.iter().find(|vote| vote.shown == self.get_candidate_numbers(pair))
    }

    /// The number of the candidate that is preferred in both orders, if either is.
    fn find_agreed_winner(&self, index: ItemIndex, [first, second]: [ItemIndex; 2]) -> Option<u32> {
        let get_preferred = |pair| self.find_vote(index, pair)?.preferred;
        get_preferred([first, second]).filter(|&winner| get_preferred([second, first]) == Some(winner))
    }

    fn find_selection_step(&self, index: ItemIndex) -> SelectionStep {
        let get_tree = |candidate: ItemIndex| {
            self.items[candidate].get_passed_commit().filter(|commit| !commit.landing.unchanged).map(|it| &it.tree)
        };
        let mut passed = self.items[index].candidates().to_vec();
        passed.retain(|&candidate| get_tree(candidate).is_some());
        // Sort by tree id, so that neither the pairing nor a tie depends on which candidate finished first.
        passed.sort_by_key(|&candidate| get_tree(candidate));
        passed.dedup_by_key(|&mut candidate| get_tree(candidate));
        let Some(mut best) = passed.first().copied() else { return SelectionStep::Choose(None) };
        for &other in passed[1..].iter().filter(|_| self.config.requires_review()) {
            let orders = [[best, other], [other, best]];
            if let Some(pair) = orders.into_iter().find(|&pair| self.find_vote(index, pair).is_none()) {
                return SelectionStep::Compare(pair);
            } else if self.find_agreed_winner(index, [best, other]) == self.items[other].get_candidate_number() {
                best = other;
            }
        }
        SelectionStep::Choose(Some(best))
    }

    fn advance_selection(&mut self, index: ItemIndex) {
        match self.find_selection_step(index) {
            SelectionStep::Compare(pair) => {
                let commits = pair.map(|candidate| self.items[candidate].get_passed_commit().cloned());
                let [Some(first), Some(second)] = commits else { return };
                self.attempts.set_stage(index, AttemptStage::AwaitingJudge(JobTask::Compare([first, second])));
            }
            SelectionStep::Choose(best) => self.select_candidate(index, best),
        }
    }

    pub(super) fn handle_comparison_ended(&mut self, index: ItemIndex, outcome: &JobOutcome) {
        let SelectionStep::Compare(pair) = self.find_selection_step(index) else { return self.requeue_item(index) };
        let position =
            if let JobOutcome::Completed(message) = outcome { parse_preferred_candidate(message) } else { None };
        let shown @ [first, second] = self.get_candidate_numbers(pair);
        let vote = CandidateVote { shown, preferred: position.map(|position| shown[position]) };
        self.items[index].record_mut().votes.push(vote);
        if self.find_vote(index, [pair[1], pair[0]]).is_some() {
            let winner = self.find_agreed_winner(index, pair).map_or("neither".into(), |winner| winner.to_string());
            let text = format!("of candidates {second} and {first}, {winner} is preferred in both orders");
            self.record_item_notice(index, text);
        }
        self.attempts.update_attempt(index, Attempt::take_review_task);
        self.advance_selection(index);
    }

    /// If no candidate has passed, the item continues from the one with the most progress.
    fn select_candidate(&mut self, index: ItemIndex, best: Option<ItemIndex>) {
        let get_progress = |&candidate: &ItemIndex| {
            let entry = &self.items[candidate];
            (entry.branch().is_some(), entry.is_built(), entry.record().advice.can_escalate, entry.get_head_commit())
        };
        let chosen = best.or(self.items[index].candidates().iter().copied().max_by_key(get_progress));
        self.items[index].set_chosen_candidate(chosen);
        let item = Arc::clone(self.items[index].item());
        match chosen.and_then(|chosen| self.items[chosen].branch().cloned()) {
            Some(branch) => self.start_operation(index, Operation::SelectCandidate { item, branch }),
            None => self.handle_candidate_selected(index, None),
        }
    }

    /// `branch` is the item's own branch, which now has the chosen candidate's work.
    pub(super) fn handle_candidate_selected(&mut self, index: ItemIndex, branch: Option<ItemBranch>) {
        let entry = &self.items[index];
        let Some(chosen) = entry.get_chosen_candidate() else { return };
        let (candidates, key) = (entry.candidates().to_vec(), entry.item().key.clone());
        let costs = candidates.iter().chain([&index]).map(|&member| self.items[member].record().tokens);
        let (tokens, messages) = (costs.fold(0, u64::saturating_add), entry.record().messages.clone());
        let mut record = ItemRecord { tokens, attempts: 1, messages, ..self.items[chosen].record().clone() };
        let question = record.parked.take().filter(|_| std::mem::take(&mut record.advice.can_escalate));
        // The candidate's extra commits exist only on its own branch, so that branch is not deleted.
        let keeps_branch = std::mem::take(&mut record.has_extra_commits);
        let landed_branch = if keeps_branch { None } else { self.items[chosen].take_branch() };
        let item = Arc::clone(self.items[chosen].item());
        self.context.emit_effect(Effect::ReleaseItem { item, landed_branch, park_reason: None });
        for candidate in candidates.into_iter().filter(|&candidate| candidate != chosen) {
            self.items[candidate].record_mut().rejected_candidate_of = Some(key.clone());
            self.persist_item(candidate);
        }
        let (entry, head) = (&mut self.items[index], branch.as_ref().map(|branch| branch.commit.clone()));
        *entry.record_mut() = record;
        entry.set_branch(branch);
        entry.update_build(|build| build.commit.clone_from(&head));
        self.attempts.update_attempt(index, Attempt::reset_review);
        self.persist_item(index);
        match question {
            Some(question) => self.park_or_escalate(index, question),
            None if self.items[index].is_built() => self.advance_attempt(index),
            None => self.requeue_item(index),
        }
    }
}
