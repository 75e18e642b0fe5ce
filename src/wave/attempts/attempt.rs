//! One attempt in progress.

use crate::model::{JobTask, LandingCommit, ProviderSelection, Sha};

#[derive(Debug)]
pub enum AttemptStage {
    /// It waits for the shared ledger to grant its claim.
    Claiming,
    RunningJob,
    Composing,
    Verifying,
    AwaitingJudge(JobTask),
    Queued,
    /// It is merged on top of the earlier queue entries, to be verified together with them.
    Batched(LandingCommit),
    Advancing,
    Publishing,
}

/// What the user has asked to happen to an attempt at the end of its current stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// The item is held until `gbfleet retry` or the next wave.
    Stop,
    /// The item is built again from its saved work.
    Restart,
}

/// An attempt occupies a worker until it joins the landing queue.
#[derive(Debug)]
pub struct Attempt {
    stage: AttemptStage,
    spent_tokens: u64,
    /// The judges that gave no verdict on this attempt.
    abstainers: Vec<String>,
    last_abstention_reason: Option<String>,
    /// The last tree that passed verify.
    verified_tree: Option<Sha>,
    /// The input of the judge that is running or has approved.
    review_task: Option<JobTask>,
    interruption: Option<Interruption>,
}

impl Attempt {
    pub(super) fn new(spent_tokens: u64) -> Self {
        Self {
            stage: AttemptStage::RunningJob,
            spent_tokens,
            abstainers: Vec::new(),
            last_abstention_reason: None,
            verified_tree: None,
            review_task: None,
            interruption: None,
        }
    }

    pub fn stage(&self) -> &AttemptStage {
        &self.stage
    }

    pub fn spent_tokens(&self) -> u64 {
        self.spent_tokens
    }

    pub fn abstainers(&self) -> &[String] {
        &self.abstainers
    }

    pub fn last_abstention_reason(&self) -> Option<&str> {
        self.last_abstention_reason.as_deref()
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.interruption
    }

    pub fn is_verified_tree(&self, tree: &Sha) -> bool {
        self.verified_tree.as_ref() == Some(tree)
    }

    pub fn has_started_review(&self) -> bool {
        self.review_task.is_some()
    }

    pub fn set_stage(&mut self, stage: AttemptStage) {
        self.stage = stage;
    }

    pub fn set_interruption(&mut self, interruption: Interruption) {
        self.interruption = Some(interruption);
    }

    pub fn set_verified_tree(&mut self, tree: Sha) {
        self.verified_tree = Some(tree);
    }

    /// Replaces its job's `previous` token count with `current`.
    pub fn update_job_tokens(&mut self, previous: u64, current: u64) {
        self.spent_tokens = self.spent_tokens.saturating_sub(previous).saturating_add(current);
    }

    pub fn set_review_task(&mut self, task: JobTask) {
        self.review_task = Some(task);
    }

    pub fn take_review_task(&mut self) -> Option<JobTask> {
        self.review_task.take()
    }

    pub fn record_abstention(&mut self, judge: &ProviderSelection, reason: String) {
        self.abstainers.push(judge.to_string());
        self.last_abstention_reason = Some(reason);
    }

    /// Makes every judge eligible again, for a different change.
    pub fn reset_review(&mut self) {
        (self.review_task, self.abstainers) = (None, Vec::new());
    }
}
