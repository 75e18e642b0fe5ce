//! `GBFLEET_LOG`.

use crate::{
    assert_contains,
    support::{API_KEY, Fixture, Generation, GraphbanFixture, ItemState::Landed, Reason},
};

fn create_repo_with_log_level(level: &str) -> Fixture {
    let mut repo = Fixture::with_items(1);
    repo.environment.insert("GBFLEET_LOG".into(), level.into());
    repo
}

/// Whether a debug record of the module `target` contains `text`.
fn has_record(stderr: &str, target: &str, text: &str) -> bool {
    stderr.lines().any(|line| line.contains(" DEBUG ") && line.contains(target) && line.contains(text))
}

#[test]
fn debug_level_logs_events_effects_and_git_commands() {
    let run = create_repo_with_log_level("DEBUG").run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    for (target, text) in [("gbfleet::driver", "event"), ("gbfleet::driver", "effect"), ("gbfleet::repo", "write-tree")]
    {
        assert!(has_record(&run.stderr, target, text), "no {text} record in:\n{}", run.stderr);
    }
}

#[test]
fn nothing_is_logged_by_default() {
    let run = Fixture::with_items(1).run_wave("").assert_exit(Reason::Idle, 0);
    assert!(!run.stderr.contains("gbfleet::"), "{}", run.stderr);
}

#[test]
fn http_requests_are_logged_without_the_api_key() {
    let mut server = GraphbanFixture::with_items(Generation::New, 1);
    server.repo.environment.insert("GBFLEET_LOG".into(), "trace".into());
    let run = server.run_gbfleet("until").assert_exit(Reason::Idle, 0);
    assert!(has_record(&run.stderr, "gbfleet::util::http", "/api/mcp"), "{}", run.stderr);
    assert!(!run.stderr.contains(API_KEY) && !run.stderr.contains("gbfleet_seat_"), "{}", run.stderr);
}

#[test]
fn secret_in_a_logged_value_is_masked() {
    let mut repo = create_repo_with_log_level("debug");
    repo.environment.insert("SERVICE_TOKEN".into(), "Zq9secretVALUE".into());
    let workspace = repo.root.join("Zq9secretVALUE");
    let run = repo.run_wave(&format!("--workspace {}", workspace.display())).assert_exit(Reason::Idle, 0);
    assert!(has_record(&run.stderr, "gbfleet::repo", "/[secret]/"), "{}", run.stderr);
    assert!(!has_record(&run.stderr, "gbfleet::", "Zq9secretVALUE"), "{}", run.stderr);
}

#[test]
fn unknown_level_is_rejected_before_any_job() {
    let repo = create_repo_with_log_level("verbose");
    let run = repo.run_wave("").assert_exit(Reason::Config, 2);
    assert_contains!(run.get_detail(), r#"GBFLEET_LOG="verbose" is not a log level"#);
    assert_eq!(repo.list_started_jobs(), [""; 0]);
}
