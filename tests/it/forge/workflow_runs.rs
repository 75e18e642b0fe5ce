//! `--merge` with workflow runs that have no check runs.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Parked, MockForge, ProcessOutput, Reason, create_repo_with_forge},
};

const MERGE_FLAGS: &str = "--land pr --merge --check-delay 0.05 --verify true";

fn create_run(id: u64, status: &str, conclusion: Option<&str>) -> Value {
    json!({
        "id": id, "workflow_id": 1, "check_suite_id": 1000 + id, "name": "CI", "path": ".github/workflows/ci.yml",
        "event": "pull_request", "status": status, "conclusion": conclusion,
    })
}

fn create_fixture(runs: Vec<Value>) -> (Fixture, MockForge) {
    let (fixture, forge) = create_repo_with_forge("- [ ] A1 First\n");
    forge.update_rules(|rules| rules.workflow_runs = runs);
    (fixture, forge)
}

#[track_caller]
fn assert_merged(fixture: &Fixture, run: ProcessOutput) {
    assert_eq!(run.assert_exit(Reason::Idle, 0).report().merged_into.as_deref(), Some("main"));
    assert_eq!(fixture.run_git("-C ../origin.git show main:A1.txt"), "A1");
}

#[test]
fn run_that_awaits_approval_blocks_the_merge_until_it_has_passed() {
    for (status, conclusion) in [("completed", Some("action_required")), ("action_required", None)] {
        let (fixture, forge) = create_fixture(vec![create_run(1, status, conclusion)]);
        let run = fixture.run_wave(MERGE_FLAGS).assert_exit(Reason::IdleWithWaits, 0);
        assert_contains!(run.get_detail(), "the workflow CI awaits approval");
        assert_eq!(forge.count_requests("PUT"), 0);

        forge.update_rules(|rules| rules.workflow_runs = vec![create_run(1, "completed", Some("success"))]);
        assert_merged(&fixture, fixture.run_wave(MERGE_FLAGS));
        assert_eq!(fixture.list_started_jobs(), ["A1.build", "A1.review"]);
    }
}

#[test]
fn run_that_awaits_approval_is_found_on_the_second_page() {
    let mut runs: Vec<Value> = (2..=101).rev().map(|id| create_run(id, "completed", Some("success"))).collect();
    runs.iter_mut().for_each(|run| run["workflow_id"] = run["id"].clone());
    runs.push(create_run(1, "completed", Some("action_required")));
    let (fixture, _forge) = create_fixture(runs);
    let run = fixture.run_wave(MERGE_FLAGS).assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_detail(), "the workflow CI awaits approval");
}

#[test]
fn queued_run_delays_the_merge() {
    let (fixture, forge) = create_fixture(vec![create_run(1, "queued", None)]);
    let run = fixture.run_wave(&format!("{MERGE_FLAGS} --merge-wait 2s")).assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_detail(), "the workflow CI has not finished");
    assert_eq!(forge.count_requests("PUT"), 0);
}

#[test]
fn newer_run_of_the_same_workflow_supersedes_one_that_never_started() {
    for conclusion in ["action_required", "cancelled"] {
        let runs = vec![create_run(2, "completed", Some("success")), create_run(1, "completed", Some(conclusion))];
        let (fixture, _forge) = create_fixture(runs);
        assert_merged(&fixture, fixture.run_wave(MERGE_FLAGS));
    }
}

#[test]
fn run_that_fails_before_any_job_starts_a_repair() {
    let (fixture, forge) = create_fixture(vec![create_run(1, "completed", Some("startup_failure"))]);
    fixture.set_script("A1.repair", "echo $GBFLEET_ATTEMPT >repair.txt");
    assert_eq!(fixture.run_wave(MERGE_FLAGS).assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 3));
    assert_contains!(fixture.read_output_file("A1.repair.2.prompt"), "startup_failure", ".github/workflows/ci.yml");
    assert_eq!(forge.count_requests("PUT"), 0);
}

#[test]
fn token_that_cannot_list_runs_merges_nothing() {
    let (fixture, forge) = create_fixture(Vec::new());
    forge.update_rules(|rules| rules.workflow_runs_error = Some(403));
    let run = fixture.run_wave(MERGE_FLAGS).assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "`actions: read`");
    assert_eq!(forge.count_requests("PUT"), 0);
}

#[test]
fn server_without_actions_merges() {
    let (fixture, forge) = create_fixture(Vec::new());
    forge.update_rules(|rules| rules.workflow_runs_error = Some(404));
    assert_merged(&fixture, fixture.run_wave(MERGE_FLAGS));
}
