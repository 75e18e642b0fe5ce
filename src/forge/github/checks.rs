//! A commit's check runs and statuses, and their logs.

use serde::Deserialize;
use serde_json::Value;

use super::{
    error::ApiOperation,
    repository::GitHub,
    workflows::{convert_to_checks, list_workflow_runs},
};
use crate::{
    model::{CheckState, ForgeCheck, Result, Sha},
    util::text::truncate_to_line,
};

#[derive(Deserialize)]
struct CheckRun {
    id: u64,
    name: String,
    status: String,
    conclusion: Option<String>,
    #[serde(default)]
    output: Value,
    #[serde(default)]
    app: Value,
    #[serde(default)]
    check_suite: Value,
}

#[derive(Deserialize)]
struct CommitStatus {
    context: String,
    state: String,
    description: Option<String>,
}

impl From<&CheckRun> for ForgeCheck {
    fn from(run: &CheckRun) -> Self {
        let state = match run.conclusion.as_deref().filter(|_| run.status == "completed") {
            None => CheckState::Pending,
            Some("success") => CheckState::Passed,
            Some("skipped" | "neutral") => CheckState::Skipped,
            Some("failure" | "timed_out") => CheckState::Failed,
            Some(_) => CheckState::Halted,
        };
        let summary_parts = ["title", "summary", "text"].iter().filter_map(|part| run.output[part].as_str());
        Self {
            name: truncate_to_line(&run.name, 100),
            state,
            summary: Vec::from_iter(summary_parts).join("\n"),
            // An Actions job has the same id as its check run.
            log_id: (run.app["slug"] == "github-actions").then_some(run.id),
        }
    }
}

impl From<CommitStatus> for ForgeCheck {
    fn from(status: CommitStatus) -> Self {
        let state = match &*status.state {
            "success" => CheckState::Passed,
            "failure" | "error" => CheckState::Failed,
            _ => CheckState::Pending,
        };
        Self {
            name: truncate_to_line(&status.context, 100),
            state,
            summary: status.description.unwrap_or_default(),
            log_id: None,
        }
    }
}

pub(super) async fn fetch_checks(github: &GitHub, commit: &Sha) -> Result<Vec<ForgeCheck>> {
    // Read first, so that every check run of a completed workflow run is in the next response.
    let workflow_runs = list_workflow_runs(github, commit).await?;
    let url = github.build_repo_url(&["commits", commit, "check-runs"]).await?;
    let runs: Vec<CheckRun> = github.list_pages(ApiOperation::ListCheckRuns, url, Some("check_runs")).await?;
    let url = github.build_repo_url(&["commits", commit, "status"]).await?;
    // The combined state is "pending" if there are no statuses, so only the list is read.
    let statuses: Vec<CommitStatus> =
        github.list_pages(ApiOperation::ListCommitStatuses, url, Some("statuses")).await?;
    // Two workflows can have jobs of the same name, so a newer run supersedes only a cancelled one.
    let is_superseded = |run: &CheckRun| {
        run.conclusion.as_deref() == Some("cancelled")
            && runs.iter().any(|other| other.name == run.name && other.id > run.id)
    };
    let suite_ids = runs.iter().filter_map(|run| run.check_suite["id"].as_u64()).collect();
    let checks = runs.iter().filter(|run| !is_superseded(run)).map(ForgeCheck::from);
    let checks = checks.chain(statuses.into_iter().map(Into::into));
    Ok(checks.chain(convert_to_checks(&workflow_runs, &suite_ids)).collect())
}

pub(super) async fn fetch_job_log(github: &GitHub, job_id: u64) -> Option<String> {
    let url = github.build_repo_url(&["actions", "jobs", &job_id.to_string(), "logs"]).await.ok()?;
    Some(trim_job_log(&github.client().download_tail(url).await?))
}

/// Removes the timestamps from `log`, and the cleanup output that follows its last error.
fn trim_job_log(log: &str) -> String {
    let lines = log.lines().map(|line| match line.trim_start_matches('\u{feff}').split_once(' ') {
        Some((time, rest)) if time.parse::<jiff::Timestamp>().is_ok() => rest,
        _ => line,
    });
    let lines: Vec<&str> = lines.collect();
    let end = lines.iter().rposition(|line| line.starts_with("##[error]")).map_or(lines.len(), |index| index + 1);
    lines[..end].join("\n")
}
