//! Two real CLIs as one fleet.

use std::sync::OnceLock;

use jiff::{SignedDuration, Timestamp};

use crate::{
    cli_setup::Cli,
    fixture::{Fixture, ItemState::Landed, Reason},
    mock_model::{MockModel, Reply},
};

/// Claude reaches a usage limit of `duration` after its first edit. The job that finds that edit finishes the item.
fn create_repo_with_usage_limit(duration: SignedDuration) -> (MockModel, Fixture) {
    let reset = OnceLock::new();
    let model = MockModel::start(move |request| {
        let is_resumed = request.prompt.contains("already holds the earlier work");
        let is_limited = request.token.contains("claudes") && reset.get().is_none_or(|&reset| Timestamp::now() < reset);
        match request.tool_results.len() {
            0 if request.find_item_id().is_some() && !is_resumed && !request.is_review() => {
                Reply::from_command("echo hello >greeting.txt")
            }
            _ if is_limited => {
                let compute_reset_time = || Timestamp::from_second((Timestamp::now() + duration).as_second()).unwrap();
                Reply::UsageLimit(*reset.get_or_init(compute_reset_time))
            }
            _ if request.is_review() => Reply::from_verdict(true),
            0 => Reply::from_command("echo world >>greeting.txt"),
            _ => Reply::from_text("Done."),
        }
    });
    let mut fixture = Fixture::with_backlog("- [ ] A1 Write a greeting\n");
    Cli::Claude.install_into(&mut fixture, model.address());
    fixture.run_shell("umask 077; echo claudes-dummy-token >~/token");
    assert_eq!(fixture.run_gbfleet("fleet account add mine --token-file ../home/token").exit_code, 0);
    (model, fixture)
}

#[test]
#[ignore = "needs the real CLIs: run .ci/prepare, then .ci/real-clis"]
fn codex_resumes_from_the_edits_of_a_limited_claude() {
    let (model, mut fixture) = create_repo_with_usage_limit(SignedDuration::from_hours(2));
    std::fs::remove_file(fixture.root.join("bin/node")).unwrap();
    Cli::Codex.install_into(&mut fixture, model.address());
    Cli::Codex.log_in(&mut fixture, model.address());
    fixture.append_home_file(".config/gbfleet/fleet.toml", "\n[providers.codex]\n");

    let run = fixture.run_gbfleet("until --budget 5M").assert_exit(Reason::Idle, 0);

    assert_eq!(run.list_providers(), ["claude", "codex", "codex"]);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(fixture.read_file_at("gbfleet/wave", "greeting.txt"), "hello\nworld\n");
    model.assert_counted_exactly(&run);
}

#[test]
#[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
fn claude_resumes_at_the_reset() {
    let (model, fixture) = create_repo_with_usage_limit(SignedDuration::from_secs(10));

    let run = fixture.run_gbfleet("until --budget 5M --wait-for-reset").assert_exit(Reason::Idle, 0);

    assert_eq!(run.list_providers(), ["claude"; 3]);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(fixture.read_file_at("gbfleet/wave", "greeting.txt"), "hello\nworld\n");
    model.assert_counted_exactly(&run);
}
