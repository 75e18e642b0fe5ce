//! A commit's workflow runs. One that awaits approval, is queued or cannot start has no jobs, and so no check runs.

use std::collections::BTreeSet;

use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    error::{ApiOperation, ForgeError},
    repository::GitHub,
};
use crate::{
    model::{CheckState, ForgeCheck, Result, Sha},
    util::text::truncate_to_line,
};

#[derive(Deserialize)]
pub(super) struct WorkflowRun {
    id: u64,
    workflow_id: u64,
    check_suite_id: Option<u64>,
    name: Option<String>,
    path: Option<String>,
    event: String,
    status: Option<String>,
    conclusion: Option<String>,
}

impl WorkflowRun {
    /// The conclusion of a completed run, and otherwise its status.
    fn get_state(&self) -> &str {
        let status = self.status.as_deref().unwrap_or_default();
        self.conclusion.as_deref().filter(|_| status == "completed").unwrap_or(status)
    }

    /// A concurrency group can cancel a run in favour of a run for any event.
    fn is_superseded_by(&self, other: &Self) -> bool {
        other.workflow_id == self.workflow_id
            && other.id > self.id
            && (self.get_state() == "cancelled" || (other.event == self.event && other.get_state() != "skipped"))
    }

    /// Returns `None` if the run adds nothing to its check runs.
    fn convert_to_check(&self, has_check_runs: bool) -> Option<ForgeCheck> {
        let state = match self.get_state() {
            "action_required" => CheckState::Halted,
            // The run's later jobs get check runs only when they are queued.
            _ if self.status.as_deref() != Some("completed") => CheckState::Pending,
            _ if has_check_runs => return None,
            "success" | "skipped" | "neutral" => return None,
            "failure" | "startup_failure" | "timed_out" => CheckState::Failed,
            _ => CheckState::Halted,
        };
        let path = self.path.as_deref().unwrap_or("its file");
        let name = self.name.as_deref().filter(|name| !name.is_empty()).unwrap_or(path);
        let summary = match state {
            CheckState::Failed => format!("The run ended `{}` before any job started. Check {path}.", self.get_state()),
            _ => String::new(),
        };
        Some(ForgeCheck { name: format!("the workflow {}", truncate_to_line(name, 100)), state, summary, log_id: None })
    }
}

/// Returns a check for each run whose state its check runs do not show. `suite_ids` are the suites that have any.
pub(super) fn convert_to_checks(runs: &[WorkflowRun], suite_ids: &BTreeSet<u64>) -> Vec<ForgeCheck> {
    let convert = |run: &WorkflowRun| {
        let check = run.convert_to_check(run.check_suite_id.is_some_and(|id| suite_ids.contains(&id)))?;
        let is_superseded = check.state == CheckState::Halted && runs.iter().any(|other| run.is_superseded_by(other));
        (!is_superseded).then_some(check)
    };
    runs.iter().filter_map(convert).collect()
}

pub(super) async fn list_workflow_runs(github: &GitHub, commit: &Sha) -> Result<Vec<WorkflowRun>> {
    let mut url = github.build_repo_url(&["actions", "runs"]).await?;
    url.query_pairs_mut().append_pair("head_sha", commit);
    match github.try_list_pages(ApiOperation::ListWorkflowRuns, url, Some("workflow_runs")).await {
        // The server has no Actions. If the token cannot read the repository, the request for check runs fails too.
        Err(ForgeError::Rejected(StatusCode::NOT_FOUND, _)) => Ok(Vec::new()),
        result => result.map_err(|error| github.convert_error(ApiOperation::ListWorkflowRuns, error)),
    }
}
