//! Keeps each keeper's token limit current, so that the hard budget holds if the supervisor dies or is suspended.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::{
    child,
    model::{JobId, Result},
    wave::Wave,
};

#[derive(Debug, Default)]
pub(super) struct TokenLimitPublisher {
    /// `None` is unlimited, or unknown for an adopted job.
    token_limits: BTreeMap<JobId, Option<u64>>,
    /// Has only the jobs that have been launched.
    job_directories: BTreeMap<JobId, PathBuf>,
    /// Changed limits that their keepers do not have yet.
    unwritten_limits: BTreeMap<JobId, u64>,
}

impl TokenLimitPublisher {
    /// `token_limit` is the one in the keeper's spec.
    pub fn add_job(&mut self, job: JobId, token_limit: Option<u64>) {
        self.token_limits.insert(job, token_limit);
    }

    pub fn set_job_directory(&mut self, job: JobId, directory: &Path) {
        self.job_directories.insert(job, directory.to_owned());
    }

    pub fn remove_job(&mut self, job: JobId) {
        self.token_limits.remove(&job);
        self.job_directories.remove(&job);
        self.unwritten_limits.remove(&job);
    }

    /// Writes new limits if the sum of the current ones exceeds the rest of the hard budget.
    pub fn publish_changes(&mut self, wave: &Wave) -> Result<()> {
        for (job, token_limit) in wave.rebalance_token_limits(&self.token_limits) {
            self.token_limits.insert(job, Some(token_limit));
            self.unwritten_limits.insert(job, token_limit);
        }
        for (job, directory) in &self.job_directories {
            // An adopted job has no directory if its supervisor died before starting its keeper.
            if let Some(token_limit) = self.unwritten_limits.remove(job).filter(|_| directory.is_dir()) {
                child::write_token_limit(directory, token_limit)?;
            }
        }
        Ok(())
    }
}
