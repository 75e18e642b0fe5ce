//! Checks, their logs, branch protection and merges.

use std::collections::BTreeMap;

use axum::http::Uri;
use serde_json::{Value, json};

use super::{ForgeState, MockForge, Reply, TIMESTAMP, TOKEN, as_text, create_error_reply, mark_closed};

/// The repository's settings, and the faults to inject.
#[derive(Default)]
pub struct ForgeRules {
    /// A workflow fails on any commit with a file named `broken`. Its run appears at the second poll and ends at the third.
    pub has_workflow: bool,
    /// The state of a commit status that every commit has.
    pub status: Option<&'static str>,
    /// Sets `mergeable_state` to `blocked`. A merge request still succeeds, as it does with an administrator's token.
    pub requires_review: bool,
    pub forbids_squash: bool,
    pub requires_linear_history: bool,
    /// Returns 403 for check runs, as GitHub does for a fine-grained token.
    pub hides_checks: bool,
    /// The workflow runs of every commit that `main` lacks, newest first. Only suite 7 has check runs.
    pub workflow_runs: Vec<Value>,
    /// The HTTP status with which the list of workflow runs is refused.
    pub workflow_runs_error: Option<u16>,
    pub loses_merge_reply: bool,
    /// Another user pushes to the branch immediately before the next merge.
    pub races_merge: bool,
    /// The number of check-run requests for each commit.
    poll_counts: BTreeMap<String, usize>,
}

impl MockForge {
    pub fn update_rules(&self, change: impl FnOnce(&mut ForgeRules)) {
        change(&mut self.lock_state().rules);
    }

    /// Counts the requests whose `METHOD PATH` contains `part`.
    pub fn count_requests(&self, part: &str) -> usize {
        self.list_requests().iter().filter(|request| request.contains(part)).count()
    }
}

impl ForgeState {
    fn get_conclusion(&self, commit: &str) -> Option<&'static str> {
        let is_broken = self.run_git(&["cat-file", "-e", &format!("{commit}:broken")]).is_some();
        let is_merged = self.run_git(&["merge-base", "--is-ancestor", commit, "main"]).is_some();
        (is_merged || self.rules.poll_counts.get(commit) > Some(&2)).then_some(if is_broken {
            "failure"
        } else {
            "success"
        })
    }

    pub(super) fn list_check_runs(&mut self, commit: &str) -> Reply {
        if self.rules.hides_checks {
            return create_error_reply(403);
        }
        *self.rules.poll_counts.entry(commit.into()).or_default() += 1;
        let conclusion = self.get_conclusion(commit);
        let run = json!({
            "id": 77, "name": "test", "head_sha": commit, "app": {"slug": "github-actions"}, "check_suite": {"id": 7},
            "status": if conclusion.is_some() { "completed" } else { "in_progress" }, "conclusion": conclusion,
            "output": {"title": null, "summary": null, "text": null},
        });
        let is_shown = self.rules.has_workflow && (conclusion.is_some() || self.rules.poll_counts[commit] > 1);
        (200, json!({"total_count": u8::from(is_shown), "check_runs": Vec::from_iter(is_shown.then_some(run))}))
    }

    pub(super) fn list_workflow_runs(&mut self, uri: &Uri) -> Reply {
        if let Some(status) = self.rules.workflow_runs_error {
            return create_error_reply(status);
        }
        let url = reqwest::Url::parse(&format!("http://localhost{uri}")).unwrap();
        let query: BTreeMap<_, _> = url.query_pairs().collect();
        let get_number = |name: &str, default: usize| query.get(name).map_or(default, |value| value.parse().unwrap());
        let (commit, page_size, page) = (&query["head_sha"], get_number("per_page", 30), get_number("page", 1));
        let is_merged = self.run_git(&["merge-base", "--is-ancestor", commit, "main"]).is_some();
        let runs = if is_merged { Vec::new() } else { self.rules.workflow_runs.clone() };
        if runs.len() > page * page_size {
            let next =
                format!("{}{}?head_sha={commit}&per_page={page_size}&page={}", self.address, uri.path(), page + 1);
            self.extra_headers.push(("link", format!("<{next}>; rel=\"next\"")));
        }
        let page_runs = runs.chunks(page_size).nth(page - 1).unwrap_or_default();
        (200, json!({"total_count": runs.len(), "workflow_runs": page_runs}))
    }

    pub(super) fn list_statuses(&self) -> Reply {
        let status =
            self.rules.status.map(|state| json!({"context": "ci/lint", "state": state, "description": "lint"}));
        (200, json!({"state": self.rules.status.unwrap_or("pending"), "statuses": Vec::from_iter(status)}))
    }

    pub(super) fn format_job_log(&self) -> String {
        let lines = std::iter::repeat_n("compiling".to_owned(), 100_000)
            .chain([
                format!("env: GH_TOKEN={TOKEN}"),
                "the file `broken` must go".into(),
                "##[error]exit code 1".into(),
            ])
            .chain(std::iter::repeat_n("Cleaning up orphan processes".into(), 2000));
        lines.map(|line| format!("2026-01-01T00:00:00.0000000Z {line}\n")).collect()
    }

    fn compute_merged_tree(&self, pull: &Value) -> Option<String> {
        self.run_git(&["merge-tree", "--write-tree", as_text(&pull["base"]["sha"]), as_text(&pull["head"]["sha"])])
    }

    pub(super) fn get_mergeable_state(&self, pull: &Value) -> &'static str {
        let checks_pass =
            !self.rules.has_workflow || self.get_conclusion(as_text(&pull["head"]["sha"])) == Some("success");
        match () {
            () if pull["state"] != "open" => "unknown",
            () if self.compute_merged_tree(pull).is_none() => "dirty",
            () if pull["draft"] == true => "draft",
            () if self.rules.requires_review => "blocked",
            () if checks_pass => "clean",
            () => "unstable",
        }
    }

    pub(super) fn mark_ready(&mut self, id: &Value) -> Reply {
        self.pull_requests
            .iter_mut()
            .filter(|pull| pull["node_id"] == *id)
            .for_each(|pull| pull["draft"] = false.into());
        (200, json!({"data": {"markPullRequestReadyForReview": {"clientMutationId": null}}}))
    }

    pub(super) fn handle_merge_request(&mut self, index: usize, request: &Value) -> Reply {
        if std::mem::take(&mut self.rules.races_merge) {
            let (head, branch) = (
                as_text(&self.pull_requests[index]["head"]["sha"]),
                as_text(&self.pull_requests[index]["head"]["ref"]),
            );
            let commit = self.run_git(&["commit-tree", &format!("{head}^{{tree}}"), "-p", head, "-m", "Mine"]).unwrap();
            self.run_git(&["update-ref", &format!("refs/heads/{branch}"), &commit]).unwrap();
            self.sync_with_branches();
        }
        let (pull, method) = (&self.pull_requests[index], request["merge_method"].as_str().unwrap_or("merge"));
        let create_error = |status, message: &str| (status, json!({"message": message}));
        match () {
            () if pull["state"] != "open" || self.compute_merged_tree(pull).is_none() => {
                create_error(405, "Pull Request is not mergeable")
            }
            () if pull["draft"] == true => create_error(405, "Pull Request is still a draft"),
            () if request.get("sha").is_some_and(|sha| *sha != pull["head"]["sha"]) => {
                create_error(409, "Head branch was modified. Review and try the merge again.")
            }
            () if method == "squash" && self.rules.forbids_squash => {
                create_error(405, "Squash merges are not allowed on this repository.")
            }
            () if method == "merge" && self.rules.requires_linear_history => {
                create_error(405, "Repository rule violations found\n\nThis branch must not contain merge commits.")
            }
            () => {
                let title = request["commit_title"].as_str().unwrap_or("Merge pull request");
                let commit = self.merge_into_base(
                    index,
                    &format!("{title}\n\n{}", as_text(&request["commit_message"])),
                    method == "merge",
                );
                let reply = json!({"sha": commit, "merged": true, "message": "Pull Request successfully merged"});
                if std::mem::take(&mut self.rules.loses_merge_reply) { create_error_reply(502) } else { (200, reply) }
            }
        }
    }

    /// Merges pull request `index` into its base, and returns the commit.
    pub(super) fn merge_into_base(&mut self, index: usize, message: &str, keeps_commits: bool) -> String {
        let pull = &self.pull_requests[index];
        let (base_commit, head) = (as_text(&pull["base"]["sha"]), as_text(&pull["head"]["sha"]));
        let tree = self.compute_merged_tree(pull).expect("the pull request has conflicts");
        let parents = &["-p", base_commit, "-p", head][..if keeps_commits { 4 } else { 2 }];
        let commit = self.run_git(&[&["commit-tree", &tree, "-m", message], parents].concat()).unwrap();
        self.run_git(&["update-ref", &format!("refs/heads/{}", as_text(&pull["base"]["ref"])), &commit, base_commit])
            .unwrap();
        let pull = &mut self.pull_requests[index];
        (pull["merged"], pull["merged_at"]) = (true.into(), TIMESTAMP.into());
        pull["merge_commit_sha"] = commit.clone().into();
        mark_closed(pull);
        self.issues.close_referenced_issues(as_text(&pull["body"]));
        commit
    }
}
