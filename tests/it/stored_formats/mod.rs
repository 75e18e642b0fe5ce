//! Continuing the waves that release 0.19.0 stored. `tests/stored_formats/README.md` describes each item's state.

mod recording;

use std::path::PathBuf;

use gbfleet::{child::KeeperMessage, model::JournalEntry, util::text::compute_digest};
use nix::sys::signal::Signal;
use recording::{Recording, query_strings};
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Landed, Parked},
        ProcessOutput, Reason, RunningProcess,
    },
};

const VERIFY_FLAG: &str = "--verify 'test ! -e broken'";
const PARKED_REASON: &str = "3 attempts failed; in the last, verify (`test ! -e broken`) failed";

/// Each provider is a fake claude whose builds report 7 tokens and whose reviews report 1.
fn configure_providers(fixture: &Fixture, names: &[&str]) {
    let mut fleet = String::new();
    for name in names {
        fixture.install_program(name, "#!/bin/sh\nexec worker \"$@\"");
        fleet += &format!("[providers.{name}]\nadapter = 'claude'\nbinary = '{name}'\n");
    }
    fixture.write_fleet_file(&fleet);
    fixture.set_script("any.build", "echo resumed >>$GBFLEET_ITEM.txt; emit_result 7 done");
    fixture.set_script("any.review", r#"emit_result 1 '{\"verdict\": \"approve\", \"reason\": \"fine\"}'"#);
}

fn get_ledger_path(fixture: &Fixture) -> PathBuf {
    fixture.checkout.join(".git/gbfleet/ledger.db")
}

fn restore_local_wave() -> (Fixture, Recording) {
    let fixture = Fixture::empty();
    fixture.run_git("init -q -b main");
    let recording = Recording::open(&fixture, "0.19.0/local", "ledger.sql");
    recording.restore_repository(&fixture, "repo", ".git");
    fixture.run_git("reset -q --hard");
    recording.restore_database("ledger.sql", &get_ledger_path(&fixture));
    recording.restore_files("files.json");
    configure_providers(&fixture, &["limited", "unpaid", "working"]);
    (fixture, recording)
}

fn start_wave(fixture: &Fixture, flags: &str) -> RunningProcess {
    fixture.start_gbfleet(&format!("until {VERIFY_FLAG} {flags}"))
}

/// Runs the local wave to its end. The running job finishes after `STRANDED-1` has landed, so it is adopted alive.
fn continue_local_wave(flags: &str) -> (Fixture, ProcessOutput) {
    let (fixture, recording) = restore_local_wave();
    let keeper = recording.start_keeper("-RUNNING-1-build");
    let mut wave = start_wave(&fixture, &format!("--max-workers 4 {flags}"));
    wave.wait_for_stderr("STRANDED-1: landed");
    keeper.finish_job();
    let run = wave.wait_for_exit().assert_exit(Reason::Stuck, 1);
    (fixture, run)
}

/// The fixture's repository is a new clone: the machine that ran the wave is lost.
fn restore_shared_wave() -> Fixture {
    let mut fixture = Fixture::empty();
    fixture.run_git("init -q --bare -b main ../remote.git");
    let recording = Recording::open(&fixture, "0.19.0/shared", "shared.sql");
    recording.restore_repository(&fixture, "remote", "../remote.git");
    fixture.run_git("clone -q ../remote.git .");
    recording.restore_database("shared.sql", &fixture.root.join("shared.db"));
    fixture.environment.insert("GBFLEET_LEDGER".into(), format!("sqlite:{}/shared.db", fixture.root.display()));
    configure_providers(&fixture, &["working"]);
    fixture
}

fn continue_shared_wave() -> (Fixture, ProcessOutput) {
    let fixture = restore_shared_wave();
    let run = start_wave(&fixture, "--round night --budget 50M").wait_for_exit().assert_exit(Reason::Stuck, 1);
    (fixture, run)
}

/// Sorted, and without the `.build` suffix.
fn list_built_items(fixture: &Fixture) -> Vec<String> {
    let mut items: Vec<String> =
        fixture.list_started_jobs().iter().filter_map(|job| job.strip_suffix(".build")).map(Into::into).collect();
    items.sort();
    items
}

/// Asserts that `actual` has every value of `expected`. Later releases may add object keys.
#[track_caller]
fn assert_contains_json(actual: &Value, expected: &Value) {
    match (actual, expected) {
        (Value::Object(actual_fields), Value::Object(expected_fields)) => {
            for (key, value) in expected_fields {
                assert_contains_json(actual_fields.get(key).unwrap_or(&Value::Null), value);
            }
        }
        (Value::Array(actual_values), Value::Array(expected_values)) => {
            assert_eq!(actual_values.len(), expected_values.len(), "{actual} differs in length from {expected}");
            actual_values.iter().zip(expected_values).for_each(|(a, b)| assert_contains_json(a, b));
        }
        _ => assert_eq!(actual, expected),
    }
}

#[test]
fn digest_equals_the_recorded_trailers() {
    assert_eq!(compute_digest(["BACKLOG.md", "landed-1", "Write LANDED-1.txt"]), "e413f50e006b212a");
    assert_eq!(compute_digest(["Put", "the", "id", "in", "the", "file."]), "1ede68613c234d51");
}

#[test]
fn every_journal_entry_decodes_with_all_its_fields() {
    let (local, shared) = (restore_local_wave().0, restore_shared_wave());
    for (path, entry_count) in [(get_ledger_path(&local), 116), (shared.root.join("shared.db"), 42)] {
        let entries = query_strings(&path, "SELECT entry FROM journal");
        assert_eq!(entries.len(), entry_count);
        for stored in entries {
            let entry: JournalEntry = serde_json::from_str(&stored).unwrap_or_else(|error| panic!("{error}: {stored}"));
            assert_contains_json(&serde_json::to_value(entry).unwrap(), &serde_json::from_str(&stored).unwrap());
        }
    }
}

#[test]
fn views_show_the_recorded_wave_before_it_is_continued() {
    let (fixture, _) = restore_local_wave();
    assert_contains!(fixture.run_gbfleet("status").stdout, "PARKED-1", "RUNNING-1", "QUEUED-1");
    assert_contains!(fixture.run_gbfleet("show PARKED-1").stdout, "attempt 3", "test ! -e broken");
    assert_contains!(fixture.run_gbfleet("logs LANDED-1").stdout, "fine");
    assert_contains!(fixture.run_gbfleet("diff BUILT-1").stdout, "+BUILT-1");
}

#[test]
fn landed_items_and_finished_builds_are_not_built_again() {
    let (fixture, run) = continue_local_wave("");
    assert_eq!(list_built_items(&fixture), ["QUEUED-1", "STRANDED-1"], "{}", run.stderr);
    for id in ["MERGED-1", "SQUASHED-1", "LANDED-1", "BUILT-1", "EXITED-1"] {
        assert_eq!(fixture.read_file_at("gbfleet/wave", &format!("{id}.txt")), format!("{id}\n"));
    }
    assert_eq!(["LANDED-1", "BUILT-1", "EXITED-1"].map(|id| run.get_outcome(id)), [(Landed, 1); 3]);
    assert_eq!(fixture.list_landed_items().iter().filter(|id| *id == "LANDED-1").count(), 1);
}

#[test]
fn trailers_identify_landed_items_without_the_ledger() {
    let (fixture, _) = restore_local_wave();
    fixture.run_shell("rm -r .git/gbfleet ../home/.local/state/gbfleet/repo-*");
    let order = fixture.run_gbfleet(&format!("until --dry-run {VERIFY_FLAG}")).json["order"].to_string();
    assert_contains!(order, "RUNNING-1", "QUEUED-1");
    assert!(!["MERGED-1", "SQUASHED-1", "LANDED-1"].iter().any(|id| order.contains(id)), "{order}");
}

#[test]
fn parked_item_keeps_its_attempts_reason_and_branch() {
    let (fixture, run) = continue_local_wave("");
    assert_eq!(run.get_outcome("PARKED-1"), (Parked, 3));
    assert_eq!(run.get_item("PARKED-1").branch.as_deref(), Some("gb/wave-PARKED-1"));
    assert_contains!(run.get_item("PARKED-1").detail, PARKED_REASON);
    assert_eq!(fixture.read_file_at("gb/wave-PARKED-1", "PARKED-1.txt"), "attempt 1\nattempt 2\nattempt 3\n");
}

#[test]
fn stored_message_reaches_the_next_job() {
    let (fixture, _) = continue_local_wave("");
    assert_contains!(fixture.read_output_file("QUEUED-1.build.1.prompt"), "Use tabs, not spaces");
}

#[test]
fn stranded_slot_is_salvaged_and_its_attempt_resumes() {
    let (fixture, run) = continue_local_wave("");
    assert_eq!(run.get_outcome("STRANDED-1"), (Landed, 2));
    assert_eq!(
        ["STRANDED-1.txt", "committed.txt", "untracked.txt"].map(|path| fixture.read_file_at("gbfleet/wave", path)),
        ["attempt 1\nmodified\nresumed\n", "committed\n", "untracked\n"]
    );
    assert_contains!(fixture.read_output_file("STRANDED-1.build.2.prompt"), "test ! -e broken");
}

#[test]
fn open_jobs_are_adopted_with_their_tokens() {
    let (fixture, run) = continue_local_wave("");
    assert_eq!(run.get_outcome("RUNNING-1"), (Landed, 1));
    assert_eq!(fixture.read_file_at("gbfleet/wave", "RUNNING-1.txt"), "before\nafter\n");
    // RUNNING-1, EXITED-1 and the log of STRANDED-1, then two new builds and five new reviews.
    assert_eq!(run.report().spend.tokens, 50_000 + 600_000 + 3_000 + 2 * 7 + 5, "{}", run.stdout);
}

#[test]
fn running_keeper_is_stopped_on_sigterm_and_its_edits_are_saved() {
    let (fixture, recording) = restore_local_wave();
    let keeper = recording.start_keeper("-RUNNING-1-build");
    let mut wave = start_wave(&fixture, "--max-workers 4");
    wave.wait_for_stderr("STRANDED-1: landed");
    wave.send_signal(Signal::SIGTERM);
    assert_eq!(keeper.wait_for_termination(), Some(1));
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_eq!(fixture.read_file_at("gb/wave-RUNNING-1", "RUNNING-1.txt"), "before\n");
}

#[test]
fn reading_on_the_pipe_of_a_running_keeper_decodes() {
    let (_fixture, recording) = restore_local_wave();
    let message: KeeperMessage = serde_json::from_str(&recording.read_file("keeper-news.txt")).unwrap();
    let KeeperMessage::Progress(reading) = message else { panic!("expected progress, got {message:?}") };
    assert_eq!(reading.usage.map(|usage| usage.sum_tokens()), Some(40_000));
}

#[test]
fn spend_history_counts_toward_the_daily_budget() {
    let (_, run) = continue_local_wave("--daily-budget 900M");
    // Three landed items at 110, three attempts of PARKED-1 at 200, BUILT-1 at 100 and STRANDED-1 at 200.
    assert_contains!(run.stderr, &format!("{} of the daily budget", gbfleet::model::TokenCount(1230)));
}

#[test]
fn providers_stay_limited_and_disabled() {
    let (_, run) = continue_local_wave("");
    let expected = json!({
        "limited": {"state": "cooling", "evidence": "HTTP 429"},
        "unpaid": {"state": "off", "evidence": "HTTP 402"},
    });
    assert_contains_json(&run.json["providers"], &expected);
    assert!(run.list_providers().iter().all(|provider| *provider == "working"), "{:?}", run.list_providers());
}

#[test]
fn shared_wave_resumes_from_the_checkpoint_of_a_lost_machine() {
    let (fixture, run) = continue_shared_wave();
    assert_eq!(list_built_items(&fixture), ["QUEUED-1", "RUNNING-1"], "{}", run.stderr);
    assert_eq!(run.get_outcome("RUNNING-1"), (Landed, 1));
    assert_eq!(fixture.run_git("-C ../remote.git show gbfleet/wave:RUNNING-1.txt"), "before\nresumed");
    assert_eq!(fixture.run_git("-C ../remote.git show gbfleet/wave:LANDED-1.txt"), "LANDED-1");
}

#[test]
fn shared_ledger_keeps_parked_items_and_messages() {
    let (fixture, run) = continue_shared_wave();
    assert_eq!(run.get_outcome("PARKED-1"), (Parked, 3));
    assert_contains!(run.get_item("PARKED-1").detail, PARKED_REASON);
    assert_contains!(fixture.read_output_file("QUEUED-1.build.1.prompt"), "Use tabs, not spaces");
}

#[test]
fn shared_ledger_keeps_the_spend_of_the_round() {
    let (_, run) = continue_shared_wave();
    // The lost member's ended jobs, and its running job.
    assert_eq!(run.report().tokens_elsewhere, Some(710 + 40_000));
}
