//! Items as a backlog describes them.

use std::{collections::BTreeMap, sync::Arc};

use super::{Hold, ItemId, ItemKey, Sha, section::is_same_plan};

pub const DEFAULT_PRIORITY: u32 = 2;

/// Items to mark done. An item with a fingerprint is marked only if its text still matches it.
pub type CompletionMarks = BTreeMap<ItemKey, Option<String>>;

/// Completion marks that apply whatever the items' fingerprints are.
pub fn build_unconditional_marks<'a>(keys: impl IntoIterator<Item = &'a ItemKey>) -> CompletionMarks {
    keys.into_iter().map(|key| (key.clone(), None)).collect()
}

/// Identifies an item's text and position. It is serialized as `TEXT` or `TEXT SECTION`; an empty part is unknown.
#[derive(Clone, Copy, Debug)]
pub struct ItemFingerprint<'a> {
    /// A digest of the description.
    pub text: &'a str,
    /// See [`super::section`].
    pub section: &'a str,
}

impl<'a> ItemFingerprint<'a> {
    pub fn from_serialized(serialized: &'a str) -> Self {
        let (text, section) = serialized.split_once(' ').unwrap_or((serialized, ""));
        Self { text, section }
    }

    pub fn to_serialized(self) -> String {
        if self.section.is_empty() { self.text.to_owned() } else { format!("{} {}", self.text, self.section) }
    }

    /// Whether work that was done for the `built` fingerprint completes the item with this one.
    fn is_satisfied_by(&self, built: &Self) -> bool {
        let is_same_text = self.text.is_empty() || built.text.is_empty() || self.text == built.text;
        is_same_text && is_same_plan(built.section, self.section)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BacklogStatus {
    Open,
    Done,
    /// Cancelled, in progress elsewhere, or unrecognized. Never started.
    Skipped(char),
}

/// What a landing, or the head of an item's branch, records about its item.
#[derive(Debug)]
pub struct ItemCommitMetadata {
    pub key: ItemKey,
    pub commit: Sha,
    pub fingerprint: Option<String>,
    /// The backlog path that `key` is derived from, if the commit names it.
    pub backlog_origin: Option<String>,
}

/// The systems that an item's work changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    Repo,
    /// It changes a running system, so no agent is given the item.
    Deploy,
}

/// A product requirements section: a backlog heading, and the prose under it.
#[derive(Debug, PartialEq, Eq)]
pub struct Prd {
    pub id: String,
    pub title: String,
    pub text: String,
    pub parent: Option<Arc<Prd>>,
}

/// Items that may run together, once every item of the phases in `after` has landed.
#[derive(Debug, PartialEq, Eq)]
pub struct BacklogPhase {
    pub name: String,
    pub after: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub id: ItemId,
    pub key: ItemKey,
    pub title: String,
    /// All text under the title except the fields. It includes the checklist sub-items.
    pub description: String,
    /// In a backlog file: a serialized [`ItemFingerprint`]. A landing with another fingerprint does not complete it.
    pub fingerprint: Option<String>,
    /// The backlog path that `key` is derived from, if that is inside the repository.
    pub backlog_origin: Option<Arc<str>>,
    pub status: BacklogStatus,
    /// Why the item is never started, if `status` does not explain it.
    pub skip_reason: Option<String>,
    pub prd: Option<Arc<Prd>>,
    /// For a checklist sub-item: the item whose job includes it.
    pub parent: Option<ItemId>,
    /// The group that contains this item. The item inherits the group's prerequisites.
    pub group: Option<ItemId>,
    /// Only its children are scheduled. It is done when all of them are.
    pub is_group: bool,
    /// For a parent that is itself a job: its unfinished children. It is not marked done until they are.
    pub subtask_keys: Vec<ItemKey>,
    pub phase: Option<Arc<BacklogPhase>>,
    /// Its dependants may start once it is parked.
    pub is_optional: bool,
    pub after: Vec<ItemId>,
    pub touches: Vec<String>,
    /// Files that its text names. They serialize overlapping items as `touches` do, but are not checked against the diff.
    pub predicted_touches: Vec<String>,
    /// It declares no order, so it waits for every earlier item.
    pub waits_for_earlier_items: bool,
    /// Lower goes first.
    pub priority: u32,
    pub reach: Reach,
    pub tier: Option<String>,
    pub line: usize,
    /// The item source's own reason why it cannot start.
    pub source_hold: Option<Hold>,
    /// On a server: built, and waiting for a reviewer.
    pub in_review: bool,
    /// On a server: the branch that holds its work.
    pub branch: Option<String>,
}

impl Item {
    /// An open item with no fields.
    pub fn new(id: ItemId, key: ItemKey, title: String) -> Self {
        Self {
            id,
            key,
            title,
            description: String::new(),
            fingerprint: None,
            backlog_origin: None,
            status: BacklogStatus::Open,
            skip_reason: None,
            prd: None,
            parent: None,
            group: None,
            is_group: false,
            subtask_keys: Vec::new(),
            phase: None,
            is_optional: false,
            after: Vec::new(),
            touches: Vec::new(),
            predicted_touches: Vec::new(),
            waits_for_earlier_items: false,
            priority: DEFAULT_PRIORITY,
            reach: Reach::Repo,
            tier: None,
            line: 0,
            source_hold: None,
            in_review: false,
            branch: None,
        }
    }

    /// Whether work that was done for `fingerprint` completes this item. An unknown fingerprint matches.
    pub fn matches_fingerprint(&self, fingerprint: Option<&String>) -> bool {
        fingerprint.zip(self.fingerprint.as_ref()).is_none_or(|(built, own)| {
            ItemFingerprint::from_serialized(own).is_satisfied_by(&ItemFingerprint::from_serialized(built))
        })
    }

    /// Excludes the item from every wave.
    pub fn mark_skipped(&mut self, reason: String) {
        (self.status, self.skip_reason) = (BacklogStatus::Skipped('-'), Some(reason));
    }

    /// Whether the item gets its own job: it is neither a checklist sub-item nor a group.
    pub fn is_schedulable(&self) -> bool {
        self.parent.is_none() && !self.is_group
    }

    /// `touches`, then `predicted_touches`.
    pub fn iter_paths(&self) -> impl Iterator<Item = &String> {
        self.touches.iter().chain(&self.predicted_touches)
    }

    /// The headings above the item, nearest first.
    pub fn iter_prds(&self) -> impl Iterator<Item = &Prd> {
        std::iter::successors(self.prd.as_deref(), |prd| prd.parent.as_deref())
    }

    pub fn is_in_prd(&self, name: &str) -> bool {
        let name = name.trim().to_lowercase();
        !name.is_empty()
            && self.iter_prds().any(|prd| prd.id.to_lowercase() == name || prd.title.to_lowercase() == name)
    }
}
