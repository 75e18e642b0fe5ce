//! Runs checks: setup, then verify. A check runs in a check slot, to which no agent has written.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::setup_runner::SetupRunner;
use crate::{
    driver::{slot_runner::SlotRunner, slot_task::SlotTask, wave_repository::WaveRepository},
    ledger::{Database, MetadataKind},
    model::{BaselineCheck, CheckOutcome, CheckProbes, CheckReport, Event, LandingCommit, Result, Sha},
    repo::{CacheReset, CheckChanges, SlotConfig},
    util::{blocking::run_blocking, text::compute_digest},
    wave::policy::CheckPolicy,
};

/// Part of the key of each stored pass, so that a pass under other isolation rules does not count.
const ISOLATION_VERSION: &str = "check slot";
const MAX_BASELINE_PATH_COUNT: usize = 100;

/// The outcome of a check, and the duration of verify if it ran.
type TimedOutcome = (CheckOutcome, Option<Duration>);

pub(in crate::driver) struct CheckRunner {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    setup: Arc<SetupRunner>,
    database: Database,
    verify: Option<String>,
    policy: CheckPolicy,
    copies_digest: String,
}

impl CheckRunner {
    pub fn new(
        repository: &Arc<WaveRepository>,
        slots: &Arc<SlotRunner>,
        setup: &Arc<SetupRunner>,
        database: &Database,
        verify: Option<String>,
        policy: CheckPolicy,
    ) -> Self {
        Self {
            repository: Arc::clone(repository),
            slots: Arc::clone(slots),
            setup: Arc::clone(setup),
            database: database.clone(),
            verify,
            policy,
            copies_digest: digest_copied_files(repository.repo().root(), slots.config()),
        }
    }

    pub fn setup(&self) -> &SetupRunner {
        &self.setup
    }

    pub fn verify_command(&self) -> Option<&str> {
        self.verify.as_deref()
    }

    /// Checks `commit`, unless its tree has passed before.
    pub async fn check_commit(&self, task: &mut SlotTask, commit: &Sha) -> Result<CheckOutcome> {
        Ok(self.run_check_unless_passed(task, commit).await?.0)
    }

    /// Like `check_commit`, but a verify failure counts only if it recurs without the files that the first run wrote.
    pub async fn check_with_retry(&self, task: &mut SlotTask, commit: &Sha) -> Result<CheckOutcome> {
        let (first_outcome, verify_duration) = self.run_check_unless_passed(task, commit).await?;
        if !self.policy.should_repeat_check(&first_outcome, verify_duration) {
            return Ok(first_outcome);
        }
        let outcome = self.check_commit(task, commit).await?;
        if outcome == CheckOutcome::Passed {
            task.events().send_event(Event::FlakyCheck(task.item().map(|item| item.id.clone())));
        }
        Ok(outcome)
    }

    /// Checks `tip`, and moves the wave's branch to it if the wave may build on it.
    pub async fn check_base(&self, task: &mut SlotTask, tip: &Sha) -> Result<CheckOutcome> {
        let outcome = self.check_with_retry(task, tip).await?;
        if self.policy.is_base_accepted(&outcome) && !self.repository.delivery().is_shared {
            run_blocking(|| self.repository.branch().move_to_tip(tip))?;
        }
        Ok(outcome)
    }

    /// `is_alone`: `commit` contains no other unlanded item.
    pub async fn check_landing_commit(
        &self,
        task: &mut SlotTask,
        commit: &LandingCommit,
        is_alone: bool,
        probes: &CheckProbes,
    ) -> Result<CheckReport> {
        let sha = &commit.landing.commit;
        let outcome =
            if is_alone { self.check_with_retry(task, sha).await? } else { self.check_commit(task, sha).await? };
        let mut report = CheckReport::from(outcome);
        match (&report.check, &probes.isolated_commit) {
            (CheckOutcome::Failed(_), Some(isolated_commit)) => {
                report.passes_in_isolation = self.check_commit(task, isolated_commit).await? == CheckOutcome::Passed;
            }
            (CheckOutcome::Passed, _) if probes.runs_baseline => return self.check_baseline(task, commit).await,
            _ => {}
        }
        Ok(report)
    }

    /// The signs that `commit` weakens the check, for its judge.
    pub fn list_weakening_warnings(&self, commit: &LandingCommit) -> Result<Vec<String>> {
        Ok(self.find_check_changes(commit)?.format_warnings())
    }

    fn find_check_changes(&self, commit: &LandingCommit) -> Result<CheckChanges> {
        let verify = self.verify_command().unwrap_or_default();
        run_blocking(|| self.repository.branch().find_check_changes(&commit.parent, &commit.landing.commit, verify))
    }

    /// Runs the base's version of the check on `commit`, which has passed its own version.
    async fn check_baseline(&self, task: &mut SlotTask, commit: &LandingCommit) -> Result<CheckReport> {
        let changes = self.find_check_changes(commit)?;
        let mut files = changes.list_suspect_paths();
        if files.is_empty() {
            return Ok(CheckOutcome::Passed.into());
        }
        let (wave_branch, pin_owner) = (self.repository.branch(), task.slot().directory().to_string_lossy());
        let create_commit = || wave_branch.create_baseline_commit(&changes);
        let baseline = run_blocking(|| wave_branch.create_pinned_commit(&pin_owner, create_commit, |it| Some(it)))?;
        let failure = match self.check_with_retry(task, &baseline).await? {
            CheckOutcome::Passed => None,
            CheckOutcome::Failed(failure) => Some(failure),
            CheckOutcome::Stopped => return Ok(CheckOutcome::Stopped.into()),
        };
        files.truncate(MAX_BASELINE_PATH_COUNT);
        files.iter_mut().for_each(|path| self.repository.secrets().mask_in_place(path));
        Ok(CheckReport { baseline: Some(BaselineCheck { files, failure }), ..CheckOutcome::Passed.into() })
    }

    async fn run_check_unless_passed(&self, task: &mut SlotTask, commit: &Sha) -> Result<TimedOutcome> {
        let commands = [self.slots.config().setup.as_deref(), self.verify_command()];
        if commands == [None, None] {
            return Ok((CheckOutcome::Passed, None));
        }
        let tree = self.repository.get_tree_id(commit)?;
        let key_parts = commands.into_iter().map(Option::unwrap_or_default);
        let pass_key = compute_digest(key_parts.chain([&*tree, &self.copies_digest, ISOLATION_VERSION]));
        if self.database.get_metadata(MetadataKind::VerifiedTree, &pass_key).await?.is_some() {
            return Ok((CheckOutcome::Passed, None));
        }
        let can_compare_with_tip = task.item().is_some() && self.policy.is_tip_verified();
        // Without a warm-up, a slot that checks only unlanded trees would build each of them with empty caches.
        if self.setup.reset_caches(task, commit)? == CacheReset::NeedsWarmUp && can_compare_with_tip {
            self.run_check(task, &self.repository.get_landed_tip()?).await?;
            self.setup.reset_caches(task, commit)?;
        }
        let result = self.run_check(task, commit).await?;
        match &result {
            (CheckOutcome::Passed, _) => self.database.set_metadata(MetadataKind::VerifiedTree, &pass_key, "").await?,
            (CheckOutcome::Failed(_), None) if can_compare_with_tip => {
                self.setup.check_setup_is_available(task).await?
            }
            _ => {}
        }
        Ok(result)
    }

    /// The slot's caches must have been reset.
    async fn run_check(&self, task: &mut SlotTask, commit: &Sha) -> Result<TimedOutcome> {
        let (mut outcome, mut verify_duration) = (self.setup.prepare_slot(task, commit, None).await?, None);
        if let (CheckOutcome::Passed, Some(command)) = (&outcome, &self.verify) {
            let started_at = Instant::now();
            outcome = self.slots.run_command(task, "verify", command).await?;
            verify_duration = Some(started_at.elapsed());
        }
        if outcome == CheckOutcome::Passed {
            run_blocking(|| task.slot().record_passed_tree(self.repository.get_tree_id(commit)?))?;
        }
        Ok((outcome, verify_duration))
    }
}

/// A digest of the paths, sizes and times of the `--copy` files under `root`, on which a check's result can depend.
fn digest_copied_files(root: &Path, config: &SlotConfig) -> String {
    let walk_path = |path| walkdir::WalkDir::new(root.join(path)).follow_links(true).sort_by_file_name();
    let format_entry = |entry: walkdir::DirEntry| {
        format!("{:?} {:?}", entry.path(), entry.metadata().map(|it| (it.len(), it.modified().ok())).ok())
    };
    compute_digest(config.copies.iter().flat_map(walk_path).flatten().map(format_entry))
}
