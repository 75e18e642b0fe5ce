//! Parsing the output of claude and codex, with recordings of the real CLIs replayed by a fake.

use std::{fs, path::Path};

use gbfleet::model::{JobOutcome, to_wire_name};
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{InReview, Landed, Open, Parked},
        Reason, Verdict,
    },
};

const RECORDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings");

fn load_cases() -> Vec<Value> {
    let load_cases: Vec<Value> =
        serde_json::from_slice(&fs::read(format!("{RECORDINGS}/cases.json")).unwrap()).unwrap();
    assert_eq!(load_cases.len(), 31);
    load_cases
}

fn get_recording_path(name: &Value) -> String {
    name.as_str().map_or("/dev/null".into(), |name| format!("{RECORDINGS}/{name}"))
}

/// Puts the case's rollout where codex would have written it.
fn install_rollout(case: &Value, home: &Path) {
    if case["rollout"].is_object() {
        let output = fs::read_to_string(get_recording_path(&case["stdout"])).unwrap();
        let started: Value = serde_json::from_str(output.lines().next().unwrap()).unwrap();
        let day = home.join(".codex/sessions/2027/01/03");
        fs::create_dir_all(&day).unwrap();
        fs::copy(
            get_recording_path(&case["rollout"]["file"]),
            day.join(format!("rollout-T-{}.jsonl", started["thread_id"].as_str().unwrap())),
        )
        .unwrap();
    }
}

fn get_token_counts(usage: &Value) -> [&Value; 3] {
    ["tokens_in", "tokens_out", "tokens_cached"].map(|key| &usage[key])
}

fn get_expected_token_counts(case: &Value) -> [&Value; 3] {
    get_token_counts(case.get("rollout").unwrap_or(&case["expect"]))
}

#[test]
fn recordings_parse_to_the_expected_reading() {
    for case in load_cases() {
        let home = tempfile::tempdir().unwrap();
        install_rollout(&case, home.path());
        let variables = [("HOME", home.path().to_str().unwrap()), ("TZ", case["tz"].as_str().unwrap_or("UTC"))];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let mut reader = gbfleet::vendor::create_parser(case["vendor"].as_str().unwrap(), &variables).unwrap();
        let now = case["now"].as_str().unwrap_or("2027-01-03T14:00:00Z").parse().unwrap();
        fs::read_to_string(get_recording_path(&case["stdout"]))
            .unwrap()
            .lines()
            .for_each(|line| reader.parse_line(line, now));
        reader.poll_transcript();
        let reading = reader.get_progress();
        let (class, resets_at, message) = match reading.outcome {
            Some(JobOutcome::Completed(message)) => ("ok".into(), None, Some(message)),
            Some(JobOutcome::Refused(refusal)) => (to_wire_name(refusal.kind), refusal.resets_at, None),
            _ => ("crash".into(), None, None),
        };
        let (name, expected) = (&case["name"], &case["expect"]);
        assert_eq!(
            json!([class, resets_at, message]),
            json!([expected["class"], expected["resets_at"], case["final_message"]]),
            "{name}"
        );
        assert_eq!(get_token_counts(&json!(reading.usage)), get_expected_token_counts(&case), "{name}");
    }
}

#[test]
fn recordings_produce_the_expected_wave_result() {
    for case in load_cases() {
        let (repo, name) = (Fixture::with_items(1), &case["name"]);
        install_rollout(&case, &repo.output_directory);
        repo.set_script(
            "A1.build",
            &format!(
                "touch edit; cp -r $OUT/.codex/sessions $CODEX_HOME 2>/dev/null; cat '{}'; cat '{}' >&2; exit {}",
                get_recording_path(&case["stdout"]),
                get_recording_path(&case["stderr"]),
                case["exit"]
            ),
        );
        let mut wave = repo.start_gbfleet(&format!("until --adapter {} --binary worker --no-review", case["vendor"]));
        let class = case["expect"]["class"].as_str().unwrap();
        if class == "transient" {
            wave.wait_for_stderr("retrying in");
            wave.send_signal(nix::sys::signal::Signal::SIGTERM);
        }
        let run = wave.wait_for_exit();
        let (reason, outcome) = match class {
            "ok" => (Reason::Idle, (Landed, 1)),
            "limit" => (Reason::VendorLimit, (Open, 0)),
            "auth" | "billing" => (Reason::Config, (Open, 0)),
            "transient" => (Reason::Interrupted, (Open, 0)),
            _ => (Reason::Stuck, (Parked, 3)),
        };
        assert_eq!(run.report().reason, reason, "{name}");
        assert_eq!(run.get_outcome("A1"), outcome, "{name}");
        assert_eq!(get_token_counts(&run.json["spend"]["by_child"][0]), get_expected_token_counts(&case), "{name}");
        assert!(
            repo.list_files_at(if class == "ok" { "gbfleet/wave" } else { "gb/wave-A1" }).contains(&"edit".into()),
            "{name}"
        );
    }
}

#[test]
fn usage_limit_starts_no_further_job() {
    let repo = Fixture::with_items(5);
    repo.set_script("any.build", "touch $GBFLEET_ITEM.txt; emit_result 10 Done");
    repo.set_script("A2.build", &format!("touch half; cat {RECORDINGS}/claude-limit-midrun.out"));
    let run = repo.run_claude_wave("--max-workers 1 --no-review").assert_exit(Reason::VendorLimit, 1);
    assert_eq!(repo.list_started_jobs().len(), 2);
    assert_eq!(run.json["resets_at"], "2027-01-03T16:01:00Z");
    assert_eq!(run.get_outcome("A2"), (Open, 0));
    assert_contains!(run.get_detail(), "claude reported", "You've hit your 5-hour limit", "2027-01-03T16:01:00Z");
}

#[test]
fn usage_limit_is_detected_from_text_alone() {
    for script in [
        r#"echo '{"type":"result","subtype":"success","is_error":true,"result":"You’ve hit your limit · resets 3pm (UTC)"}'"#,
        r#"echo "You've hit your session limit · resets 3pm (UTC)"; exit 1"#,
    ] {
        let repo = Fixture::with_items(1);
        repo.set_script("A1.build", script);
        assert_contains!(repo.run_claude_wave("").assert_exit(Reason::VendorLimit, 1).json["resets_at"], "T15:00:00Z");
    }
}

#[test]
fn usage_limit_during_a_review_is_not_a_verdict() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "touch a; emit_result 10 Done")
        .set_script("A1.review", &format!("cat {RECORDINGS}/claude-limit.out"));
    let run = repo.run_claude_wave("").assert_exit(Reason::VendorLimit, 1);
    assert_eq!(run.get_outcome("A1"), (InReview, 1));
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Unjudged));
    assert_eq!(repo.list_landed_items(), [""; 0]);
}

#[test]
fn invalid_key_is_detected_while_the_cli_retries() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", &format!("head -n 5 {RECORDINGS}/claude-auth.out; hang"));
    assert_contains!(repo.run_claude_wave("").expect_config_error(), "authentication_failed", "Log in");
}

#[test]
fn limit_text_in_agent_or_tool_output_is_not_a_provider_error() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        r#"touch a; echo "You've hit your limit" >&2
        echo '{"type":"user","message":{"content":[{"type":"tool_result","is_error":true,"content":"402 You’ve hit your limit"}]}}'
        echo '{"type":"assistant","message":{"id":"m","content":[{"type":"text","text":"You’ve hit your limit · resets 3pm (UTC)"}]}}'
        emit_result 10 "You've hit your limit, says the new 429 page""#,
    );
    assert_eq!(repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn overload_is_retried_without_costing_an_attempt() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        &format!(
            "if [ -e half ]; then emit_result 10 Done; else touch half; cat {RECORDINGS}/claude-overloaded.out; exit 1; fi"
        ),
    );
    let run = repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.report().spawned, 2);
}

#[test]
fn codex_live_usage_includes_only_its_own_session_and_subagents() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        r#"day=$CODEX_HOME/sessions/2027/01/03; mkdir -p $day
        rollout() {
            echo '{"type":"session_meta","payload":{"session_id":"'$2'"}}' >$day/rollout-$1.jsonl
            echo '{"type":"token_usage_record","payload":{"thread_token_usage":{"input_tokens":'$3'}}}' >>$day/rollout-$1.jsonl
        }
        rollout stranger stranger 7000000; rollout main-thread main-thread 600
        echo '{"type":"thread.started","thread_id":"main-thread"}'; rollout helper main-thread 500; hang"#,
    );
    let run = repo.run_gbfleet("until --adapter codex --binary worker --hard-budget 1k").assert_exit(Reason::Budget, 1);
    assert_eq!(run.report().spend.tokens, 1100);
}

#[test]
fn wave_reports_which_credential_pays() {
    for (adapter, variable, login, expected) in [
        (
            "claude",
            "ANTHROPIC_API_KEY",
            r#"{"loggedIn": true, "authMethod": "claude.ai"}"#,
            "billed per token to an API key (ANTHROPIC_API_KEY)",
        ),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN", "", "uses a subscription's usage limit"),
        (
            "claude",
            "UNRELATED",
            r#"{"loggedIn": true, "authMethod": "claude.ai"}"#,
            "uses a subscription's usage limit",
        ),
        ("claude", "UNRELATED", "unknown option", "does not report which credential it uses"),
        ("codex", "CODEX_API_KEY", "Not logged in", "billed per token to an API key"),
        ("codex", "UNRELATED", "Logged in using ChatGPT", "uses a subscription's usage limit"),
    ] {
        let mut repo = Fixture::with_backlog("- [x] A1 Done\n");
        repo.environment.insert(variable.into(), "dummy".into());
        fs::write(repo.output_directory.join("login"), login).unwrap();
        let run = repo.run_gbfleet(&format!("until --adapter {adapter} --binary worker")).assert_exit(Reason::Idle, 0);
        assert_contains!(run.stderr, expected);
    }
}
