//! The input of one agent job, and the work that it leaves behind.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    AdviceState, BaselineCheck, EditedSubmodule, Failure, IgnoredFiles, Item, ItemBranch, JobId, Landing,
    LandingCommit, ProviderSelection, Sha, Step,
};

#[derive(Clone, Debug)]
pub struct JobRequest {
    pub job: JobId,
    pub item: Arc<Item>,
    pub attempt: u32,
    /// While it has no supervisor, the keeper stops the agent at this many tokens.
    pub token_limit: Option<u64>,
    pub step: Step,
    pub selection: ProviderSelection,
    /// Which of the item's candidates it builds, from 1.
    pub candidate_number: Option<u32>,
    /// `selection` was made with the server's routing hints.
    pub has_routing_hints: bool,
    /// The user's messages about the item.
    pub messages: Vec<String>,
    pub notes: BranchNotes,
    pub task: JobTask,
}

/// What a job is told about the item's branch besides its diff.
#[derive(Clone, Debug, Default)]
pub struct BranchNotes {
    pub has_extra_commits: bool,
    pub ignored: IgnoredFiles,
    pub baseline: Option<BaselineCheck>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Adviser {
    Captain,
    Mediator,
}

#[derive(Clone, Debug)]
pub enum JobTask {
    Build {
        tip: Sha,
        branch: Option<ItemBranch>,
        failure: Option<Failure>,
        prerequisites: Vec<Prerequisite>,
        /// Set for a repair: the items that have landed since `branch` began.
        conflicting_items: Option<Vec<Prerequisite>>,
        advice: AdviceState,
        /// Set if the job is to merge this commit of the base.
        base: Option<Sha>,
    },
    /// `failure` is why the previous response was not a valid plan.
    Plan {
        tip: Sha,
        failure: Option<Failure>,
    },
    /// Decides which of two candidates is better.
    Compare([LandingCommit; 2]),
    Advise {
        adviser: Adviser,
        tip: Sha,
        branch: Option<ItemBranch>,
        failure_description: String,
        conflicting_items: Vec<Prerequisite>,
        mediator_summary: Option<String>,
    },
    Review {
        commit: LandingCommit,
        branch: Option<String>,
    },
}

/// Another item, as a prompt describes it.
#[derive(Clone, Debug)]
pub struct Prerequisite {
    pub item: Arc<Item>,
    pub landing: Option<Landing>,
    pub summary: Option<String>,
}

/// What a build left in its slot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Salvage {
    pub branch: Option<ItemBranch>,
    /// The paths that `branch` changes, other than the backlog.
    pub paths: Vec<String>,
    pub ignored: Box<IgnoredFiles>,
    /// This job changed a file.
    pub has_edits: bool,
    /// Stashes and stray commits were saved as further parents of the head of `branch`.
    pub has_extra_commits: bool,
    pub submodules: Vec<EditedSubmodule>,
}
