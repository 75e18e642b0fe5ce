//! Checks out a commit in a slot and runs the setup command, with retries.

use std::{sync::Arc, time::Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::{
    driver::{
        slot_runner::SlotRunner,
        slot_task::{SlotTask, wait_for_stop},
        wave_repository::WaveRepository,
    },
    model::{CheckOutcome, Error, Event, Failure, Result, Sha},
    repo::CacheReset,
    util::{
        blocking::run_blocking,
        text::{truncate_middle, truncate_to_line},
    },
    wave::policy::CheckPolicy,
};

/// Setup is retried after 1, 3 and 9 seconds.
const SETUP_BACKOFF: ExponentialBuilder = ExponentialBuilder::new().with_factor(3.0).with_max_times(3);

pub(in crate::driver) struct SetupRunner {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    policy: CheckPolicy,
}

impl SetupRunner {
    pub fn new(repository: &Arc<WaveRepository>, slots: &Arc<SlotRunner>, policy: CheckPolicy) -> Self {
        Self { repository: Arc::clone(repository), slots: Arc::clone(slots), policy }
    }

    /// Checks out `commit`, and runs setup unless its inputs are unchanged. `branch` is set for a builder.
    pub async fn prepare_slot(&self, task: &mut SlotTask, commit: &Sha, branch: Option<&str>) -> Result<CheckOutcome> {
        let mut delays = SETUP_BACKOFF.build().enumerate();
        loop {
            let started_at = Instant::now();
            let outcome = self.run_setup(task, commit, branch).await?;
            let (CheckOutcome::Failed(failure), Some((retry_index, delay))) = (&outcome, delays.next()) else {
                return Ok(outcome);
            };
            // After one retry, a failure that the builder's earlier work may have caused goes into its prompt.
            let is_builder_error = branch.is_some() && retry_index > 0 && self.has_changed_inputs(task, commit)?;
            if is_builder_error || !self.policy.should_retry_setup(started_at.elapsed()) {
                return Ok(outcome);
            }
            let output = truncate_to_line(&truncate_middle(&failure.evidence, 200), 300);
            let (summary, delay_seconds) = (&failure.summary, delay.as_secs());
            let text = format!("{summary}; retrying in {delay_seconds} s: {output}");
            task.events().send_event(match task.item() {
                Some(item) => Event::ItemNotice { item: item.id.clone(), text },
                None => Event::Notice(format!("the base: {text}")),
            });
            if tokio::time::timeout(delay, wait_for_stop(task.stop_request().clone())).await.is_ok() {
                return Ok(CheckOutcome::Stopped);
            }
            if task.lease().is_check_slot() {
                self.reset_caches(task, commit)?;
            }
        }
    }

    /// Whether `commit` changes a file that setup depends on, so that it may be the cause of a setup failure.
    pub fn has_changed_inputs(&self, task: &SlotTask, commit: &Sha) -> Result<bool> {
        let command = self.slots.config().setup.as_deref().unwrap_or_default();
        Ok(!task.slot().has_same_setup_inputs(command, commit, &self.repository.get_landed_tip()?)?)
    }

    /// Whether a builder starts although setup failed.
    pub fn should_build_without_setup(&self, has_earlier_work: bool) -> bool {
        self.policy.should_build_without_setup(has_earlier_work)
    }

    /// Discards what unlanded trees wrote to the caches of a check slot.
    pub fn reset_caches(&self, task: &SlotTask, commit: &Sha) -> Result<CacheReset> {
        let heads = self.repository.list_landed_heads()?;
        let is_landed = |tree: &Sha| self.repository.branch().is_recent_tree(tree, &heads);
        run_blocking(|| task.slot().reset_caches(commit, self.slots.config(), is_landed))
    }

    /// Fails if setup also fails on the landed tip, as in a registry outage, which no item has caused.
    pub async fn check_setup_is_available(&self, task: &mut SlotTask) -> Result<()> {
        let tip = self.repository.get_landed_tip()?;
        self.reset_caches(task, &tip)?;
        task.slot().invalidate_setup()?;
        let CheckOutcome::Failed(Failure { summary, evidence }) = self.run_setup(task, &tip, None).await? else {
            return Ok(());
        };
        let message = format!("{summary}, also without this item's change: {}", truncate_middle(&evidence, 1 << 10));
        Err(Error::internal(message).with_hint("fix the setup command, and start a new wave"))
    }

    async fn run_setup(&self, task: &mut SlotTask, commit: &Sha, branch: Option<&str>) -> Result<CheckOutcome> {
        let (config, needs_setup) = (self.slots.config(), self.slots.reset_worktree(task, commit, branch)?);
        let Some(command) = config.setup.as_ref().filter(|_| needs_setup) else { return Ok(CheckOutcome::Passed) };
        let outcome = self.slots.run_command(task, "setup", command).await?;
        if outcome == CheckOutcome::Passed {
            run_blocking(|| task.slot().record_setup(commit, config))?;
        }
        // Otherwise, setup's changes to tracked files would be salvaged as the agent's work.
        self.slots.reset_worktree(task, commit, branch)?;
        Ok(outcome)
    }
}
