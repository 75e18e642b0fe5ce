//! The time and the output of the event being handled, which components receive instead of `Wave`.

use std::fmt::Display;

use jiff::Timestamp;

use crate::model::{Effect, ItemId, ItemKey, ItemRecord, JournalEntry, LedgerWrite, StepOutput};

#[derive(Debug, Default)]
pub(super) struct EventContext {
    now: Timestamp,
    output: StepOutput,
}

impl EventContext {
    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    pub fn take_output(&mut self) -> StepOutput {
        std::mem::take(&mut self.output)
    }

    pub fn emit_effect(&mut self, effect: Effect) {
        self.output.push_effect(effect);
    }

    /// Requests an `Event::Timer` at `time`.
    pub fn set_timer(&mut self, time: Timestamp) {
        self.emit_effect(Effect::WakeAt(time));
    }

    pub fn record_entry(&mut self, entry: JournalEntry) {
        self.output.push_entry(entry);
    }

    pub fn record_notice(&mut self, text: impl Into<String>) {
        self.record_entry(JournalEntry::from_notice(text));
    }

    pub fn record_item_notice(&mut self, item: &ItemId, text: impl Display) {
        self.record_entry(JournalEntry::Notice { item: Some(item.clone()), text: format!("{item}: {text}") });
    }

    pub fn save_record(&mut self, key: &ItemKey, record: &ItemRecord) {
        self.output.push_write(LedgerWrite::SaveItem { key: key.clone(), record: record.clone() });
    }
}
