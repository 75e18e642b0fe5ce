//! What the core returns for one event: writes to the ledger, and effects.

use super::{Effect, ItemKey, ItemRecord, JournalEntry};

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a write lives for one step")]
pub enum LedgerWrite {
    Append(JournalEntry),
    SaveItem { key: ItemKey, record: ItemRecord },
}

#[derive(Clone, Debug)]
pub enum Action {
    Write(LedgerWrite),
    Run(Effect),
}

/// The driver commits all writes in one transaction, and only then starts the effects.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// In the order in which the core decided them.
    actions: Vec<Action>,
}

impl StepOutput {
    pub fn actions(&self) -> &[Action] {
        &self.actions
    }

    pub fn writes(&self) -> impl DoubleEndedIterator<Item = &LedgerWrite> {
        self.actions.iter().filter_map(|action| if let Action::Write(write) = action { Some(write) } else { None })
    }

    pub fn effects(&self) -> impl DoubleEndedIterator<Item = &Effect> {
        self.actions.iter().filter_map(|action| if let Action::Run(effect) = action { Some(effect) } else { None })
    }

    pub fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    pub fn push_entry(&mut self, entry: JournalEntry) {
        self.push_write(LedgerWrite::Append(entry));
    }

    pub fn push_write(&mut self, write: LedgerWrite) {
        self.actions.push(Action::Write(write));
    }

    pub fn push_effect(&mut self, effect: Effect) {
        self.actions.push(Action::Run(effect));
    }

    pub fn append(&mut self, other: Self) {
        self.actions.extend(other.actions);
    }

    pub fn into_actions(self) -> Vec<Action> {
        self.actions
    }

    pub fn into_parts(self) -> (Vec<LedgerWrite>, Vec<Effect>) {
        let (mut writes, mut effects) = (Vec::new(), Vec::new());
        for action in self.actions {
            match action {
                Action::Write(write) => writes.push(write),
                Action::Run(effect) => effects.push(effect),
            }
        }
        (writes, effects)
    }
}

impl FromIterator<JournalEntry> for StepOutput {
    fn from_iter<I: IntoIterator<Item = JournalEntry>>(entries: I) -> Self {
        Self { actions: entries.into_iter().map(LedgerWrite::Append).map(Action::Write).collect() }
    }
}
