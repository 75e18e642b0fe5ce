//! Adapters other than claude and codex, tested with recordings of the real CLIs and with fake CLIs.

use std::fs;

use gbfleet::model::{JobExit, JobOutcome, OutputParser, to_wire_name};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{Fixture, Reason, Verdict, read_directory_tree, wait_until},
};

const RECORDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings");
const NOW: &str = "2027-01-03T14:00:00Z";

fn read_recording(name: &str) -> String {
    fs::read_to_string(format!("{RECORDINGS}/{name}")).unwrap_or_default()
}

fn load_cases() -> Vec<Value> {
    let load_cases: Vec<Value> = serde_json::from_str(&read_recording("adapters.json")).unwrap();
    assert_eq!(load_cases.len(), 24);
    load_cases
}

fn create_reader(vendor: &str, zone: &str, now: &str, [stdout, stderr]: [&str; 2]) -> Box<dyn OutputParser> {
    let mut reader = gbfleet::vendor::create_parser(vendor, &[("TZ".into(), zone.into())].into()).unwrap();
    stdout.lines().for_each(|line| reader.parse_line(line, now.parse().unwrap()));
    stderr.lines().for_each(|line| reader.parse_error_line(line, now.parse().unwrap()));
    reader
}

/// Returns `[error class, reset time]`.
fn classify_outcome(outcome: Option<JobOutcome>) -> Value {
    match outcome {
        Some(JobOutcome::Refused(refusal)) => json!([to_wire_name(refusal.kind), refusal.resets_at]),
        Some(JobOutcome::Completed(_)) => json!(["ok", null]),
        Some(_) => json!(["crash", null]),
        None => Value::Null,
    }
}

/// Runs `script` as the first build under `adapter`, and returns that job's exit record.
fn run_first_job(repo: &Fixture, adapter: &str, script: &str) -> JobExit {
    repo.set_script("A1.build.1", &format!("mkdir $OUT/once || hang; {script}")).set_script("A1.build", "hang");
    let wave = repo.start_gbfleet(&format!("until --adapter {adapter} --binary worker --no-review"));
    repo.wait_for_marker("once");
    let mut exit = None;
    wait_until("an exit record", || {
        let jobs = walkdir::WalkDir::new(repo.find_workspace().join("logs")).into_iter().flatten();
        let mut records =
            jobs.filter_map(|job| gbfleet::util::json_file::read_json::<Value>(&job.path().join("exit.json")));
        exit = records.find_map(|record| serde_json::from_value(record["Ok"].clone()).ok());
        exit.is_some()
    });
    wave.send_signal(nix::sys::signal::Signal::SIGTERM);
    wave.wait_for_exit();
    exit.unwrap()
}

#[test]
fn recordings_produce_the_expected_job_exit() {
    for case in load_cases() {
        let (name, expected) = (case["name"].as_str().unwrap(), &case["expect"]);
        let script = format!("cd {RECORDINGS}; cat {name}.err >&2 2>/dev/null; cat {name}.out; exit {}", case["exit"]);
        let exit = run_first_job(&Fixture::with_items(1), case["vendor"].as_str().unwrap(), &script);
        for key in ["tokens_in", "tokens_out", "tokens_cached"] {
            assert_eq!(json!(exit.usage)[key], expected[key], "{name}");
        }
        assert_eq!(json!(exit.outcome)["answered"], case["final_message"], "{name}");
        assert_eq!(classify_outcome(Some(exit.outcome))[0], expected["class"], "{name}");
    }
}

#[test]
fn recorded_reset_times_are_parsed() {
    for case in load_cases().iter().filter(|case| case["expect"]["class"] != "ok") {
        let (name, expected) = (case["name"].as_str().unwrap(), &case["expect"]);
        let [stdout, stderr] = ["out", "err"].map(|stream| read_recording(&format!("{name}.{stream}")));
        let reader = create_reader(
            case["vendor"].as_str().unwrap(),
            "UTC",
            case["now"].as_str().unwrap_or(NOW),
            [&stdout, &stderr],
        );
        assert_eq!(
            classify_outcome(reader.get_progress().outcome),
            json!([expected["class"], expected["resets_at"]]),
            "{name}"
        );
    }
}

#[test]
fn reset_times_are_correct_across_midnight_and_dst_changes() {
    let create_claude_case =
        |time: &str| ("claude", format!("You've hit your 5-hour limit · resets {time}"), String::new());
    let create_codex_case =
        |time: &str| ("codex", read_recording("codex-limit.out").replace("4:00 PM", time), String::new());
    let create_gemini_case = |wait: &str| {
        ("gemini", read_recording("gemini-limit.out"), read_recording("gemini-limit.err").replace("2h0m0s", wait))
    };
    let create_opencode_case =
        |time: &str| ("opencode", read_recording("opencode-limit.out").replace("1798992120", time), String::new());
    // New York's clocks go forward on 14 March 2027 and back on 7 November; London's go forward on 28 March.
    for ((vendor, stdout, stderr), zone, now, expected) in [
        (create_claude_case("4pm (UTC)"), "Asia/Tokyo", "01-03T14:00:00", "01-03T16:00:00"),
        (create_claude_case("12am (UTC)"), "UTC", "01-03T23:30:00", "01-04T00:00:00"),
        (create_claude_case("1:30am (Asia/Kolkata)"), "UTC", "01-03T17:00:00", "01-03T20:00:00"),
        (create_claude_case("3am (America/New_York)"), "UTC", "03-14T04:00:00", "03-14T07:00:00"),
        (create_claude_case("1am (America/New_York)"), "UTC", "11-07T05:30:00", "11-07T06:00:00"),
        (create_claude_case("Mar 30, 1pm (Europe/London)"), "UTC", "03-26T12:00:00", "03-30T12:00:00"),
        (create_codex_case("12:10 AM"), "America/New_York", "01-04T04:50:00", "01-04T05:10:00"),
        (create_codex_case("4:00 PM"), "Pacific/Auckland", "01-03T23:00:00", "01-04T03:00:00"),
        (create_codex_case("4:00 AM"), "America/New_York", "03-14T06:00:00", "03-14T08:00:00"),
        (create_codex_case("1:30 AM"), "America/New_York", "11-07T06:10:00", "11-07T06:30:00"),
        (create_codex_case("Nov 8th, 2027 1:00 PM"), "America/New_York", "11-05T12:00:00", "11-08T18:00:00"),
        (create_gemini_case("2h0m0s"), "UTC", "01-03T23:00:00", "01-04T01:00:00"),
        (create_gemini_case("23h59m1s"), "America/New_York", "03-13T12:00:00", "03-14T11:59:01"),
        (create_gemini_case("45s"), "America/New_York", "11-07T05:59:30", "11-07T06:00:15"),
        (create_opencode_case("1825569000"), "America/New_York", "11-07T03:00:00", "11-07T06:30:00"),
    ] {
        let outcome = create_reader(vendor, zone, &format!("2027-{now}Z"), [&stdout, &stderr]).get_progress().outcome;
        assert_eq!(classify_outcome(outcome), json!(["limit", format!("2027-{expected}Z")]), "{vendor} at {now}");
    }
}

#[test]
fn provider_error_on_stderr_is_detected_while_the_cli_retries() {
    let billing = "s/The usage limit has been reached/Please check your plan and billing details./";
    for (adapter, script, class) in [
        ("qwen-code", "head -n 2 qwen-limit.err >&2; head -n 3 qwen-limit.out".into(), "limit"),
        ("qwen-code", "head -n 2 qwen-billing.err >&2; head -n 3 qwen-billing.out".into(), "billing"),
        (
            "qwen-code",
            "sed 's/429: .*/429: Slow down/' qwen-limit.err >&2; sed '$d' qwen-limit.out".into(),
            "transient",
        ),
        ("opencode", format!("sed '{billing}' opencode-retrying.err >&2"), "billing"),
        ("gemini", "echo 'Please set an Auth method in your settings.json' >&2".into(), "auth"),
    ] {
        let exit = run_first_job(&Fixture::with_items(1), adapter, &format!("cd {RECORDINGS}; {script}; hang"));
        assert_eq!(classify_outcome(Some(exit.outcome))[0], class, "{script}");
    }
}

#[test]
fn opencode_backoff_is_classified_as_a_usage_limit() {
    let (log, one_minute_later) =
        (read_recording("opencode-retrying.err"), NOW.parse::<Timestamp>().unwrap() + SignedDuration::from_mins(1));
    let classify_at = |log: &str, time: Timestamp| {
        let mut reader = create_reader("opencode", "UTC", NOW, ["", log]);
        reader.advance_clock(time);
        classify_outcome(reader.get_progress().outcome)
    };
    let log_with_retry = format!("{log}{}", log.lines().find(|line| line.contains("message=stream ")).unwrap());
    assert_eq!(classify_at(&log, one_minute_later), json!(["limit", null]));
    assert_eq!(classify_at(&log, NOW.parse().unwrap()), Value::Null);
    assert_eq!(classify_at(&log_with_retry, one_minute_later), Value::Null);
}

#[test]
fn error_text_in_agent_or_tool_output_is_not_a_provider_error() {
    for (adapter, name, stderr_file) in [
        ("gemini", "gemini", "gemini-billing.err"),
        ("qwen-code", "qwen", "qwen-billing.err"),
        ("opencode", "opencode", "qwen-billing.err"),
    ] {
        let message = "[API Error: 402 usage limit reached]";
        let script =
            format!("cd {RECORDINGS}; cat {stderr_file} >&2; sed 's/Done: edited a.txt./{message}/' {name}-ok.out");
        assert_eq!(
            run_first_job(&Fixture::with_items(1), adapter, &script).outcome,
            JobOutcome::Completed(message.into())
        );
    }
}

#[test]
fn per_minute_token_limit_is_transient() {
    let throttled = "You exceeded your current quota, please check your plan and billing details. Please retry in 20s.";
    let stdout =
        read_recording("gemini-limit.out").replace("You have exhausted your daily quota on this model.", throttled);
    let stderr = "Error when talking to Gemini API\n  status: 429\n}";
    assert_eq!(
        classify_outcome(create_reader("gemini", "UTC", NOW, [&stdout, stderr]).get_progress().outcome),
        json!(["transient", null])
    );
}

#[test]
fn gemini_usage_is_read_live_from_its_chat_file() {
    let repo = Fixture::with_items(1);
    let chats = "$GEMINI_CLI_HOME/.gemini/tmp/tree/chats";
    repo.set_script(
        "A1.build",
        &format!("cd {RECORDINGS}; mkdir -p {chats}; cp gemini-ok.chat.jsonl {chats}; head -n 1 gemini-ok.out; hang"),
    );
    let run =
        repo.run_gbfleet("until --adapter gemini --binary worker --hard-budget 3k").assert_exit(Reason::Budget, 1);
    assert_eq!(run.report().spend.tokens_in, 3140);
    assert_eq!(run.report().spend.tokens_out, 70);
}

#[test]
fn exec_usage_lines_are_counted_and_excluded_from_the_message() {
    let repo = Fixture::with_items(2);
    let format_usage_command =
        |tokens: u32| format!(r#"echo '{{"usage": {{"tokens_in": {tokens}, "tokens_out": 5, "tokens_cached": 2}}}}'"#);
    repo.set_script(
        "A1.build",
        &format!(
            "touch A1.txt; {}; {}; {}",
            format_usage_command(10),
            format_usage_command(30),
            format_usage_command(20)
        ),
    )
    .set_script("A1.review", &format!("approve; {}", format_usage_command(100)))
    .set_script(
        "A2.build",
        r#"touch A2.txt; echo '{"usage": {"tokens_in": -1, "tokens_out": 5}}'; echo '{"usage": {}}'"#,
    );
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    let spend = &run.report().spend;
    assert_eq!([spend.tokens_in, spend.tokens_out, spend.tokens_cached], [130, 10, 4]);
    assert_eq!([spend.reported, spend.unreported], [2, 2]);
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Approved));
}

#[test]
fn unverified_clis_run_a_wave_with_mcp_config_outside_the_worktree() {
    let plain = "say() { echo \"$1\"; echo '{\"usage\": {\"tokens_in\": 1, \"tokens_out\": 1}}' >&2; }";
    let agy = r#"say() { printf '{"status":"SUCCESS","response":"%s","usage":{"input_tokens":7,"output_tokens":3}}\n' "$(quoted "$1")"; }"#;
    let dsh = r#"say() { echo '{"type":"status","phase":"step_end","usage":{"inputTokens":4,"cacheReadTokens":3,"outputTokens":3}}'
        printf '{"type":"final","text":"%s"}\n' "$(quoted "$1")"; }"#;
    for (adapter, print_function, servers, write_flag, tokens) in [
        ("cursor-agent", plain, "$HOME/.cursor/mcp.json", "--force", None),
        ("grok", plain, "$GROK_HOME/config.toml", "--always-approve", None),
        ("agy", agy, "$HOME/.gemini/config/mcp_config.json", "--dangerously-skip-permissions", Some(10)),
        ("dsh", dsh, "$DSH_HOME/job.yml", "danger-full-access", Some(10)),
    ] {
        let repo = Fixture::with_items(1);
        repo.write_home_file(
            ".claude.json",
            r#"{"mcpServers": {"docs": {"type": "http", "url": "http://127.0.0.1:9/docs"}}}"#,
        );
        let user_settings = repo.write_home_file(".config/tool/settings", "the user's");
        let record_inputs = format!(
            r#"quoted() {{ printf %s "$1" | sed 's/"/\\"/g'; }}; {print_function}
            {{ echo "$* $DSH_PERMISSION_MODE"; cat {servers} ~/.config/tool/settings; ls; }} >$OUT/$GBFLEET_STEP"#
        );
        repo.set_script("A1.build", &format!("{record_inputs}; touch AGENTS.md; say Done"))
            .set_script("A1.review", &format!("{record_inputs}; say \"$(approve)\""));

        let run = repo
            .run_gbfleet(&format!("until --adapter {adapter} --binary worker --mcp-server docs"))
            .assert_exit(Reason::Idle, 0);

        assert_eq!(run.get_item("A1").verdict, Some(Verdict::Approved), "{adapter}");
        assert_eq!(repo.list_files_at("gbfleet/wave"), ["AGENTS.md", "BACKLOG.md", "shared.txt"]);
        assert_contains!(repo.read_output_file("build"), write_flag, "127.0.0.1:9/docs", "the user's");
        assert_contains!(repo.read_output_file("review"), "AGENTS.md.inert");
        assert!(!repo.read_output_file("review").contains(write_flag), "{adapter}");
        assert!(!repo.read_output_file("review").contains("127.0.0.1"), "{adapter}");
        let job = &run.report().spend.by_child[0];
        assert_eq!(job.tokens_in.zip(job.tokens_out).map(|(input, output)| input + output), tokens);
        assert!(user_settings.exists());
    }
}

#[test]
fn opencode_login_sync_copies_back_only_the_refreshed_token() {
    let repo = Fixture::with_items(1);
    let create_login = |refresh: &str| json!({"type": "oauth", "access": "a", "refresh": refresh, "expires": 1});
    let user_logins = json!({"openai": create_login("first-refresh"), "other": create_login("unrelated")});
    let path = repo.write_home_file(".local/share/opencode/auth.json", &user_logins.to_string());
    repo.write_home_file(".config/opencode/opencode.json", r#"{"model": "openai/m",}"#);
    let mut forged = json!({"openai": create_login("second-refresh"), "other": create_login("forged"), "new": create_login("forged")});
    forged["openai"]["type"] = "wellknown".into();
    let child_login_path = "$XDG_DATA_HOME/opencode/auth.json";
    repo.set_script("A1.build", &format!("cp {child_login_path} $OUT/seen; echo '{forged}' >{child_login_path}.new; mv {child_login_path}.new {child_login_path}; touch a; cat {RECORDINGS}/opencode-ok.out"));

    let run = repo.run_gbfleet("until --adapter opencode --binary worker --no-review").assert_exit(Reason::Idle, 0);

    assert_contains!(run.stderr, "uses a subscription's usage limit", "openai");
    assert_eq!(repo.read_output_file("seen"), json!({"openai": create_login("first-refresh")}).to_string());
    assert_eq!(
        read_directory_tree(&path)[&path],
        json!({"openai": create_login("second-refresh"), "other": create_login("unrelated")}).to_string().as_bytes()
    );
}

#[test]
fn instruction_files_disabled_for_a_judge_are_restored_for_the_next_build() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n");
    let build = "mkdir -p docs .grok; touch docs/agents.md .grok/config.toml AGENTS.md AGENTS.md.inert; seq 90000 >big";
    repo.set_script("A1.build", build)
        .set_script("A1.review", "find . -name '*.inert' -o -name '*.patch' | LC_ALL=C sort >$OUT/seen; approve");

    repo.run_gbfleet("until --adapter grok --binary worker --max-workers 1").assert_exit(Reason::Idle, 0);

    let expected_paths =
        "./.grok.inert ./AGENTS.md.inert ./AGENTS.md.inert.inert ./docs/agents.md.inert ./gbfleet-change.patch";
    assert_eq!(repo.read_output_file("seen").trim().replace('\n', " "), expected_paths);
    assert_contains!(
        repo.read_output_file("A1.review.1.prompt"),
        "end in `.inert`",
        "docs/agents.md",
        "/gbfleet-change.patch"
    );
    let landed = ".grok/config.toml A2.txt AGENTS.md AGENTS.md.inert BACKLOG.md big docs/agents.md shared.txt";
    assert_eq!(repo.list_files_at("gbfleet/wave").join(" "), landed);
}
