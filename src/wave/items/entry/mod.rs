//! One item and its run-time state. `updates` has the transitions.

mod updates;

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    model::{
        BacklogStatus, CompletedBuild, Error, Hold, HoldKind, Item, ItemBranch, ItemId, ItemRecord, Landing,
        LandingCommit, Prerequisite, Proposal, RoutingHints, Sha, Step, Verdict, VerifyResult,
    },
    wave::{config::WaveConfig, item_index::ItemIndex},
};

/// Why an entry exists. Only `Backlog` entries are reported as the backlog's items.
#[derive(Debug)]
pub enum Origin {
    /// `position` is its index in the backlog file, once that has been edited during the wave.
    Backlog { position: Option<usize>, is_removed: bool },
    /// One of the `--candidates` builds of `parent`, numbered from 1. `passed_commit` is set once it passes verify.
    Candidate { parent: ItemIndex, number: u32, passed_commit: Option<LandingCommit> },
    /// The merge of this commit of the base into the wave's branch.
    BaseMerge(ItemBranch),
}

impl Origin {
    pub const BACKLOG: Self = Self::Backlog { position: None, is_removed: false };
}

/// What the ledger and the repository hold for one key.
#[derive(Debug, Default)]
pub struct SavedItem {
    pub record: Option<ItemRecord>,
    pub branch: Option<ItemBranch>,
    pub landing: Option<Landing>,
    /// Set if its last edits could not be salvaged, and are still in a slot.
    pub salvage_error: Option<Error>,
}

/// The `--candidates` builds of one item.
#[derive(Debug, Default)]
struct CandidateSet {
    members: Vec<ItemIndex>,
    chosen: Option<ItemIndex>,
}

#[derive(Debug)]
pub struct ItemEntry {
    item: Arc<Item>,
    origin: Origin,
    record: ItemRecord,
    branch: Option<ItemBranch>,
    landing: Option<Landing>,
    /// Excludes it for the rest of the wave, or until the hold's cause changes.
    wave_hold: Option<Hold>,
    /// This wave has started it, so local state overrides the server's listing.
    is_locally_owned: bool,
    /// The machine of another supervisor that has claimed it.
    remote_owner: Option<String>,
    /// Salvage failed, so its last edits exist only in a worktree slot.
    is_unsaved: bool,
    verify_result: Option<VerifyResult>,
    verdict: Option<Verdict>,
    refused_commands: BTreeSet<String>,
    routing_hints: Option<RoutingHints>,
    candidates: CandidateSet,
}

impl ItemEntry {
    /// Keeps only the parts of `saved` that still apply to the current text and branch of `item`.
    pub fn new(item: Arc<Item>, origin: Origin, saved: SavedItem, config: &WaveConfig) -> Self {
        let landing = saved.landing.filter(|landing| landing.satisfies_item(&item));
        let is_done = landing.is_some() || item.status == BacklogStatus::Done;
        let mut record = saved.record.filter(|record| record.landed.is_none() || is_done).unwrap_or_default();
        // Discard a build whose `text_digest` differs from the item's fingerprint: it was built for a different text.
        if record.completed_build.as_ref().is_some_and(|build| !item.matches_fingerprint(build.text_digest.as_ref())) {
            record.discard_unpublished_build();
        }
        let head = saved.branch.as_ref().map(|branch| branch.commit.clone());
        let current_build = record.completed_build.as_ref().filter(|build| build.commit == head);
        let verdict = current_build.map(|build| if build.approved { Verdict::Approved } else { Verdict::Unjudged });
        if record.completed_build.is_some() && current_build.is_none() {
            // The user has changed or deleted the branch, so no stored verdict applies to its head.
            record.completed_build = head.map(|commit| CompletedBuild { commit: Some(commit), ..Default::default() });
        }
        let mut entry = Self {
            verify_result: record.completed_build.as_ref().and_then(|build| build.verify),
            item,
            origin,
            record,
            branch: saved.branch,
            landing,
            wave_hold: None,
            is_locally_owned: false,
            remote_owner: None,
            is_unsaved: false,
            verdict,
            refused_commands: BTreeSet::new(),
            routing_hints: None,
            candidates: CandidateSet::default(),
        };
        if config.uses_server() {
            entry.apply_server_review_state();
        }
        saved.salvage_error.into_iter().for_each(|error| entry.hold_unsaved_work(error));
        entry
    }

    pub fn item(&self) -> &Arc<Item> {
        &self.item
    }

    pub fn id(&self) -> &ItemId {
        &self.item.id
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn record(&self) -> &ItemRecord {
        &self.record
    }

    /// The caller must persist the record before `handle_event` returns, if a later wave needs the change.
    pub fn record_mut(&mut self) -> &mut ItemRecord {
        &mut self.record
    }

    pub fn branch(&self) -> Option<&ItemBranch> {
        self.branch.as_ref()
    }

    pub fn landing(&self) -> Option<&Landing> {
        self.landing.as_ref()
    }

    pub fn wave_hold(&self) -> Option<&Hold> {
        self.wave_hold.as_ref()
    }

    pub fn remote_owner(&self) -> Option<&str> {
        self.remote_owner.as_deref()
    }

    pub fn is_locally_owned(&self) -> bool {
        self.is_locally_owned
    }

    pub fn is_unsaved(&self) -> bool {
        self.is_unsaved
    }

    pub fn verify_result(&self) -> Option<VerifyResult> {
        self.verify_result
    }

    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }

    pub fn refused_commands(&self) -> &BTreeSet<String> {
        &self.refused_commands
    }

    pub fn routing_hints(&self) -> Option<&RoutingHints> {
        self.routing_hints.as_ref()
    }

    pub fn candidates(&self) -> &[ItemIndex] {
        &self.candidates.members
    }

    pub fn get_chosen_candidate(&self) -> Option<ItemIndex> {
        self.candidates.chosen
    }

    pub fn get_branch_name(&self) -> Option<String> {
        self.branch.as_ref().map(|branch| branch.branch.clone())
    }

    pub fn get_head_commit(&self) -> Option<&Sha> {
        self.branch.as_ref().map(|branch| &branch.commit)
    }

    pub fn get_proposal(&self) -> Option<&Proposal> {
        self.record.completed_build.as_ref()?.proposal.as_ref()
    }

    /// For a base merge, the commit of the base.
    pub fn get_merged_base(&self) -> Option<&ItemBranch> {
        match &self.origin {
            Origin::BaseMerge(base) => Some(base),
            Origin::Backlog { .. } | Origin::Candidate { .. } => None,
        }
    }

    pub fn get_candidate_number(&self) -> Option<u32> {
        match self.origin {
            Origin::Candidate { number, .. } => Some(number),
            Origin::Backlog { .. } | Origin::BaseMerge(_) => None,
        }
    }

    /// For a candidate that has passed verify, the commit that passed.
    pub fn get_passed_commit(&self) -> Option<&LandingCommit> {
        match &self.origin {
            Origin::Candidate { passed_commit, .. } => passed_commit.as_ref(),
            Origin::Backlog { .. } | Origin::BaseMerge(_) => None,
        }
    }

    /// The work that its next job or merge starts from.
    pub fn get_starting_branch(&self) -> Option<ItemBranch> {
        self.branch.as_ref().or(self.get_merged_base()).cloned()
    }

    /// The 1-based attempt number for a job of `step`. `attempts` excludes a running build, whose exit may be
    /// uncharged.
    pub fn get_attempt_number(&self, step: Step) -> u32 {
        self.record.attempts + u32::from(step.is_editing() || step == Step::Plan)
    }

    pub fn is_backlog_item(&self) -> bool {
        matches!(self.origin, Origin::Backlog { .. })
    }

    pub fn is_candidate(&self) -> bool {
        matches!(self.origin, Origin::Candidate { .. })
    }

    pub fn is_base_merge(&self) -> bool {
        matches!(self.origin, Origin::BaseMerge(_))
    }

    pub fn is_open(&self) -> bool {
        self.item.status == BacklogStatus::Open
    }

    pub fn is_built(&self) -> bool {
        self.record.completed_build.is_some()
    }

    pub fn is_judge_approved(&self) -> bool {
        self.record.completed_build.as_ref().is_some_and(|build| build.approved)
    }

    /// Whether `gbfleet approve` has accepted the current head of its branch.
    pub fn is_user_approved(&self) -> bool {
        self.record.approved_commit.is_some() && self.record.approved_commit.as_ref() == self.get_head_commit()
    }

    /// Whether the item modifies the verify check, and has passed the base's version of that check on an earlier tip.
    pub fn has_passed_baseline(&self) -> bool {
        self.record.baseline.as_ref().is_some_and(|baseline| baseline.failure.is_none())
    }

    /// Whether its completed build is a commit that this clone's branch does not have.
    pub fn is_build_missing(&self) -> bool {
        self.record.completed_build.as_ref().is_some_and(|build| build.commit.as_ref() != self.get_head_commit())
    }

    pub fn has_hold(&self, kind: HoldKind) -> bool {
        self.wave_hold.as_ref().is_some_and(|hold| hold.kind == kind)
    }

    pub fn is_stopped_by_user(&self) -> bool {
        self.has_hold(HoldKind::StoppedByUser)
    }

    pub fn to_prerequisite(&self) -> Prerequisite {
        let (item, landing) = (Arc::clone(&self.item), self.landing.clone());
        Prerequisite { item, landing, summary: self.record.summary.clone() }
    }
}
