//! Results of the additional verify runs on a change, and the ignored files that its builders wrote.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Sha;
use crate::util::text::format_truncated_list;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub summary: String,
    /// The failing output, or the judge's reasons.
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VerifyResult {
    Passed,
    Failed,
    /// The project has no check.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Approved,
    Revise,
    Unjudged,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckOutcome {
    Passed,
    Failed(Failure),
    Stopped,
}

/// Extra runs of verify that the core requests together with the check of a landing commit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckProbes {
    /// If the check fails, also check this commit: the item's work without what landed during its build.
    pub isolated_commit: Option<Sha>,
    /// If the check passes and the change may have weakened it, also run the base's version of the check.
    pub runs_baseline: bool,
}

/// The result of a landing commit's check and of its [`CheckProbes`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckReport {
    pub check: CheckOutcome,
    pub passes_in_isolation: bool,
    pub baseline: Option<BaselineCheck>,
}

impl From<CheckOutcome> for CheckReport {
    fn from(check: CheckOutcome) -> Self {
        Self { check, passes_in_isolation: false, baseline: None }
    }
}

/// Verify on a change whose tests and check definitions were replaced by the base's versions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BaselineCheck {
    /// The paths that were replaced.
    pub files: Vec<String>,
    /// `None` if verify passed.
    pub failure: Option<Failure>,
}

impl BaselineCheck {
    pub fn format_summary(&self) -> String {
        let result = self.failure.as_ref().map_or("verify passed", |failure| &failure.summary);
        format!("with the base's version of {}, {result}", format_truncated_list(&self.files))
    }
}

/// Paths that builders wrote and that git does not add by default. A directory ends in `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct IgnoredFiles {
    /// Paths that are not part of the work.
    pub excluded: Vec<String>,
    /// The ref that holds those of `excluded` that are within the size limit.
    pub saved_on: Option<String>,
    /// Paths that are part of the work, because a builder ran `git add --force`.
    pub force_added: Vec<String>,
    /// Cache directories and setup's output, which are never saved.
    pub caches: Vec<String>,
}

impl IgnoredFiles {
    /// The maximum length of each list.
    const MAX_PATH_COUNT: usize = 1000;

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds a later job's paths. `work_paths` are all that the item's work changes after that job.
    pub fn merge_job(&mut self, job: &Self, work_paths: &[String]) {
        let work_paths: std::collections::BTreeSet<&String> = work_paths.iter().collect();
        self.excluded.retain(|path| !work_paths.contains(path));
        self.force_added.retain(|path| work_paths.contains(path));
        for (paths, new_paths) in [
            (&mut self.excluded, &job.excluded),
            (&mut self.force_added, &job.force_added),
            (&mut self.caches, &job.caches),
        ] {
            paths.extend_from_slice(new_paths);
            paths.sort();
            paths.dedup();
            paths.truncate(Self::MAX_PATH_COUNT);
        }
        self.saved_on = job.saved_on.clone().or(self.saved_on.take());
    }
}
