//! Runs the captain for a parked item and the mediator for a failed repair, and limits the effect of their advice.

use crate::{
    model::{Adviser, ItemRecord, JobOutcome, JobTask, JournalEntry, ParkReason},
    util::text::{truncate_middle, truncate_to_line},
    wave::{
        Wave,
        item_index::ItemIndex,
        jobs::Job,
        response_parser::{CaptainResponse, MAX_EVIDENCE_BYTES, parse_captain_response},
    },
};

impl Wave {
    /// Parks an item that its agents could not finish, unless an adviser is due first.
    pub(super) fn park_or_escalate(&mut self, index: ItemIndex, reason: ParkReason) {
        let record = self.items[index].record_mut();
        (record.advice.can_escalate, record.parked) = (!record.advice.has_captain_decision, Some(reason.clone()));
        if self.items[index].find_due_adviser(&self.config).is_none() {
            return self.park_item(index, reason);
        }
        self.persist_item(index);
        self.requeue_item(index);
    }

    pub(super) fn build_advice_task(&self, index: ItemIndex, adviser: Adviser) -> JobTask {
        let ItemRecord { failure, parked, advice, .. } = self.items[index].record();
        let failure = failure.as_ref().map(|failure| format!("{}\n{}", failure.summary, failure.evidence));
        JobTask::Advise {
            adviser,
            tip: self.branch.tip().clone(),
            branch: self.items[index].branch().cloned(),
            failure_description: failure.or(parked.as_ref().map(ToString::to_string)).unwrap_or_default(),
            conflicting_items: if advice.needs_mediation {
                self.items.list_conflicting_items(index)
            } else {
                Vec::new()
            },
            mediator_summary: advice.mediator_summary.clone(),
        }
    }

    pub(super) fn handle_advice_ended(&mut self, index: ItemIndex, job: &Job, outcome: &JobOutcome) {
        match (self.find_uncharged_exit(index, job, outcome), outcome) {
            (Some(exit), _) => self.handle_uncharged_exit(index, job, exit),
            (None, JobOutcome::Completed(message)) => self.apply_advice(index, message),
            (None, _) => self.apply_advice(index, ""),
        }
    }

    /// Applies the due adviser's final `message`. The adviser does not run again, even if `message` is empty or
    /// unparsable.
    pub(super) fn apply_advice(&mut self, index: ItemIndex, message: &str) {
        let entry = &mut self.items[index];
        let Some(adviser) = entry.find_due_adviser(&self.config) else { return self.requeue_item(index) };
        let (item, record) = (entry.id().clone(), entry.record_mut());
        let advice = match adviser {
            Adviser::Mediator => {
                record.advice.needs_mediation = false;
                record.advice.mediator_summary.insert(truncate_middle(message, MAX_EVIDENCE_BYTES)).clone()
            }
            Adviser::Captain => apply_captain_response(record, parse_captain_response(message)),
        };
        self.context.record_entry(JournalEntry::Advised { item, adviser, advice });
        if let (Adviser::Captain, Some(reason)) = (adviser, record.parked.clone()) {
            return self.park_item(index, reason);
        }
        self.persist_item(index);
        self.requeue_item(index);
    }
}

/// Returns a description of `response` for the journal. The record stays parked unless the captain reopens it.
fn apply_captain_response(record: &mut ItemRecord, response: Option<CaptainResponse>) -> String {
    if matches!(response, Some(CaptainResponse::Retry(_) | CaptainResponse::Split(_))) {
        *record = record.to_reopened();
    }
    (record.advice.can_escalate, record.advice.has_captain_decision) = (false, true);
    match response {
        Some(CaptainResponse::Retry(guidance)) => {
            format!("try again: {}", record.advice.guidance.insert(truncate_middle(&guidance, MAX_EVIDENCE_BYTES)))
        }
        Some(CaptainResponse::Split(parts)) => {
            let titles = Vec::from_iter(parts.iter().map(|part| part.title.as_str())).join("; ");
            (record.advice.parts, record.advice.parts_built) = (parts, 0);
            format!("build it in parts: {titles}")
        }
        Some(CaptainResponse::Ask(question)) => {
            let question = truncate_middle(&question, MAX_EVIDENCE_BYTES);
            let line = truncate_to_line(&question, MAX_EVIDENCE_BYTES);
            record.parked = record.parked.take().map(|reason| reason.with_captain_question(&line));
            format!("ask the user: {question}")
        }
        None => "nothing".into(),
    }
}
