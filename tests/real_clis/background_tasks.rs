//! claude ends its turn while a background command runs. The keeper ends a job 10 seconds after a final result.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    cli_setup::Cli,
    fixture::{ItemState::Landed, Reason},
    mock_model::{MockModel, Reply},
};

/// Calls Bash with `bash_input` and ends its turn. When it is notified, it writes `second.txt`.
fn start_model(bash_input: Value) -> MockModel {
    MockModel::start(move |request| match (request.tool_results.len(), request.body.contains("<task-id>")) {
        (0, _) => Reply::ToolCall("Bash", bash_input.clone()),
        (1, false) => Reply::from_text("Waiting for the command."),
        (1, true) => Reply::from_command("echo second >second.txt"),
        _ => Reply::from_text("Done."),
    })
}

#[track_caller]
fn assert_job_continues(bash_input: Value) {
    let model = start_model(bash_input);
    let fixture = Cli::Claude.create_repo(model.address());

    let run = fixture.run_gbfleet("until --budget 1M --no-review").assert_exit(Reason::Idle, 0);

    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(
        ["first.txt", "second.txt"].map(|path| fixture.read_file_at("gbfleet/wave", path)),
        ["first\n", "second\n"]
    );
    model.assert_counted_exactly(&run);
}

#[test]
#[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
fn job_continues_after_a_background_command() {
    assert_job_continues(json!({"command": "sleep 15; echo first >first.txt", "run_in_background": true}));
}

#[test]
#[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
fn job_continues_after_a_command_that_exceeds_its_foreground_timeout() {
    assert_job_continues(json!({"command": "sh -c 'sleep 17'; echo first >first.txt", "timeout": 2000}));
}

#[test]
#[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
fn job_continues_after_claude_times_out_a_server() {
    let command = "echo first >first.txt; tail -f /dev/null";
    assert_job_continues(json!({"command": command, "run_in_background": true, "timeout": 15_000}));
}

#[test]
#[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
fn job_that_still_waits_at_the_wall_clock_does_not_land() {
    let model = start_model(json!({"command": "echo first >first.txt; tail -f /dev/null", "run_in_background": true}));
    let fixture = Cli::Claude.create_repo(model.address());

    let run =
        fixture.run_gbfleet("until --no-review --child-wall-clock 20s --max-children 1").assert_exit(Reason::Cap, 1);

    assert_contains!(model.find_last_request(|_| true).tool_results[0], "running in background");
    assert!(fixture.list_landed_items().is_empty(), "{}", run.stderr);
    assert_eq!(fixture.read_file_at("gb/wave-A1", "first.txt"), "first\n");
}
