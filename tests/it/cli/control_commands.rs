//! Controlling a running wave, its event sinks, and `gbfleet plan`.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture, GBFLEET,
        ItemState::{Held, Landed, Open, Parked},
        MockModel, Reason, Reply, SandboxLevel, wait_until,
    },
};

const MESSAGE: &str = "Blue; it's `$(touch pwned)` — \"exactly\"\n  that";

fn send_message(repo: &Fixture, arguments: &[&str]) -> String {
    let output = repo.create_command(GBFLEET).arg("say").args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn answered_question_lands_in_the_same_wave() {
    let repo = Fixture::with_items(2);
    repo.set_script(
        "A1.build",
        r#"grep -q Blue "$OUT/$job.1.prompt" && touch A1.txt || echo '{"blocked": "Which colour?"}'"#,
    );
    repo.set_script("A2.build", "await go; touch A2.txt");
    let mut wave = repo.start_wave("");
    wave.wait_for_stderr("A1: parked");
    wait_until("the remedy in `show`", || repo.run_gbfleet("show A1").stdout.contains("gbfleet say A1"));
    assert_contains!(send_message(&repo, &["a1", MESSAGE]), "A1 is open again");
    wave.wait_for_stderr("A1: landed");
    assert_contains!(repo.run_gbfleet("say A1 more").stderr, "A1 is done");
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.build.1.prompt"), MESSAGE, "Which colour?");
    assert_contains!(repo.read_output_file("A1.review.1.prompt"), MESSAGE);
}

#[test]
fn message_sent_between_waves_reaches_the_next_wave() {
    let repo = Fixture::with_items(1);
    assert_contains!(send_message(&repo, &["A1", "--", "--be brief"]), "run `gbfleet until`");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.build.1.prompt"), "--be brief");
}

#[test]
fn pause_requires_a_running_wave() {
    let repo = Fixture::with_items(1);
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.run_gbfleet("pause").stderr, "no wave is running");
}

#[test]
fn say_now_restarts_the_job_from_its_saved_work() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", r#"echo once >>A1.txt; grep -q Blue "$OUT/$job.1.prompt" || { mark began; hang; }"#);
    let wave = repo.start_wave("");
    repo.wait_for_marker("began");
    assert_contains!(send_message(&repo, &["A1", MESSAGE, "--now"]), "restarts from its saved work");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "once\nonce\n");
}

#[test]
fn say_now_reaches_a_job_whose_supervisor_died() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", r#"echo once >>A1.txt; grep -q Blue "$OUT/$job.1.prompt" || { mark began; hang; }"#);
    let first = repo.start_wave("");
    repo.wait_for_marker("began");
    first.kill_and_wait();
    send_message(&repo, &["A1", MESSAGE, "--now"]);
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "once\nonce\n");
}

#[test]
fn stop_and_retry_apply_to_a_running_wave() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "test -e half || { touch half; mark one; hang; }")
        .set_script("A2.build", "touch part; mark two; hang");
    let mut wave = repo.start_wave("");
    ["one", "two"].iter().for_each(|name| repo.wait_for_marker(name));
    assert_eq!(repo.run_gbfleet("stop A1").exit_code, 0);
    wave.wait_for_stderr("A1: set aside: it was stopped on request");
    assert_eq!(repo.run_gbfleet("retry A1").exit_code, 0);
    wave.wait_for_stderr("A1: landed");
    assert_eq!(repo.run_gbfleet("stop").exit_code, 0);
    let run = wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_outcome("A2"), (Open, 0));
    assert!(repo.list_files_at("gb/wave-A2").contains(&"part".into()));
}

#[test]
fn paused_wave_starts_no_job_until_resumed() {
    let repo = Fixture::with_items(3);
    repo.set_script("A1.build", "mark A1; await go; touch A1.txt")
        .set_script("any.build", "mark $GBFLEET_ITEM; await A2; await A3; touch $GBFLEET_ITEM.txt");
    let mut wave = repo.start_wave("--max-workers 1 --no-review");
    repo.wait_for_marker("A1");
    assert_contains!(repo.run_gbfleet("pause").stdout, "paused");
    repo.create_marker("go");
    wave.wait_for_stderr("A1: landed");
    assert_contains!(repo.run_gbfleet("set --max-workers 2").stdout, "2 workers");
    assert_contains!(repo.run_gbfleet("set --budget 0").stderr, "more than 0");
    assert_contains!(repo.run_gbfleet("set --budget 1M").stderr, "reports no token usage");
    assert_eq!(repo.list_started_jobs(), ["A1.build"]);
    repo.run_gbfleet("resume");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
}

#[test]
fn budget_can_be_changed_during_a_wave() {
    for (change, reason, exit_code, landed_count) in
        [("--budget 1M", Reason::Idle, 0, 3), ("--budget 10", Reason::Budget, 1, 0)]
    {
        let repo = Fixture::with_items(3);
        repo.set_script(
            "any.build",
            "touch $GBFLEET_ITEM.txt; emit_usage m1 100; mark began; await go; emit_result 100 done",
        );
        let wave = repo.start_gbfleet("until --adapter claude --binary worker --no-review --budget 100");
        repo.wait_for_marker("began");
        assert_eq!(repo.run_gbfleet(&format!("set {change}")).exit_code, 0);
        if landed_count > 0 {
            repo.create_marker("go");
        }
        wave.wait_for_exit().assert_exit(reason, exit_code);
        assert_eq!(repo.list_landed_items().len(), landed_count);
    }
}

#[test]
fn child_cannot_control_its_wave() {
    let repo = Fixture::with_items(1);
    let (checkout, mail) = (repo.checkout.display(), repo.checkout.join(".git/gbfleet/mail"));
    let attempts = format!(
        "{GBFLEET} stop --repo {checkout}; env -u GBFLEET_STEP {GBFLEET} stop --repo {checkout}; touch {}/1.letter && echo posted",
        mail.display()
    );
    repo.set_script("A1.build", &format!(r#"{{ {attempts}; }} >"$OUT/tried" 2>&1; touch A1.txt"#));
    let run = repo.run_wave("");
    assert_contains!(repo.read_output_file("tried"), "cannot send control commands");
    if run.report().confinement != Some(SandboxLevel::None) {
        assert!(!repo.read_output_file("tried").contains("posted"));
        run.assert_exit(Reason::Idle, 0);
    }
}

#[test]
fn detached_wave_reports_a_startup_error_immediately() {
    let repo = Fixture::with_items(1);
    assert_contains!(repo.run_wave("--detach --prd NONE").assert_exit(Reason::Config, 2).stderr, "matches no");
}

#[test]
fn wait_returns_the_report_of_a_detached_wave() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "await go; exit 1");
    let started = repo.run_wave("--detach");
    assert_eq!(started.exit_code, 0);
    assert_eq!(started.json["detached"], true);
    repo.run_wave("--detach").assert_exit(Reason::Locked, 3);
    let wait_command = repo.start_gbfleet("wait");
    repo.create_marker("go");
    assert_eq!(wait_command.wait_for_exit().assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 3));
    assert_contains!(std::fs::read_to_string(started.json["log"].as_str().unwrap()).unwrap(), "A1: parked");
}

#[test]
fn event_sinks_receive_agent_text_verbatim() {
    let (repo, webhook) = (Fixture::with_items(2), MockModel::start([Reply::from_status(200, "ok")]));
    repo.set_script("A1.build", r#"echo '{"blocked": "$(touch pwned) <!channel>?"}'"#);
    repo.run_wave(
        r#"--events ../events --notify 'echo "$GBFLEET_EVENT $GBFLEET_TEXT" >>../out/said; cat >../out/last'"#,
    )
    .assert_exit(Reason::Stuck, 1);
    let notifications = repo.read_output_file("said");
    assert_eq!(Vec::from_iter(notifications.lines().map(|line| line.split(' ').next().unwrap())), ["parked", "end"]);
    assert_contains!(notifications, "$(touch pwned)", "1 of 2 items done");
    assert_eq!(
        serde_json::from_str::<Value>(&repo.read_output_file("last")).unwrap()["entry"]["report"]["reason"],
        "stuck"
    );
    let events: Vec<Value> =
        repo.read_file("../events").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().all(|event| event["at"].is_string()));
    assert!(events.iter().any(|event| event["event"] == "landed"));
    assert!(!repo.checkout.join("pwned").exists());

    repo.run_wave(&format!("--notify {}/hook-secret", webhook.url)).assert_exit(Reason::Stuck, 1);
    let run = repo.run_wave(&format!("--notify {}/hook-secret --prd NONE", webhook.url)).assert_exit(Reason::Config, 2);
    let requests = webhook.list_requests();
    assert_contains!(requests[0].body["text"], "‹!channel›");
    assert_eq!(requests.len(), 2);
    assert_eq!(requests[1].body["entry"]["report"]["reason"], "config");
    assert!(!run.stderr.contains("hook-secret"));
}

#[test]
fn backlog_edits_apply_to_a_running_wave() {
    let repo = Fixture::with_backlog("- [ ] A1 One\n- [ ] A2 Two\n- [ ] A3 Three\n- [ ] A4 Four\n");
    repo.set_script("A1.build", "mark began; await go; touch A1.txt");
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    let edited = "- [ ] A1 One\n- [ ] B1 New\n- [x] A3 Three\n- [ ] A4 Four\n  In blue.\n";
    repo.write_file("BACKLOG.md", edited);
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items().join(" "), "A1 B1 A4");
    assert_eq!(repo.read_file("BACKLOG.md"), edited);
    assert_contains!(repo.read_output_file("A4.build.1.prompt"), "In blue.");
    assert_contains!(run.json["skipped"], "A2", "removed from the backlog");
}

#[test]
fn running_item_marked_as_a_deployment_is_stopped() {
    let repo = Fixture::with_backlog("- [ ] A1 Rotate the key\n");
    repo.set_script("A1.build", "touch half; mark began; hang");
    let wave = repo.start_wave("");
    repo.wait_for_marker("began");
    repo.write_file("BACKLOG.md", "- [ ] A1 Rotate the key\n  - reach: deploy\n");
    repo.run_gbfleet("resume");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::IdleWithWaits, 0).get_outcome("A1"), (Held, 0));
    assert_eq!(repo.list_started_jobs().len(), 1);
    assert_eq!(repo.read_file_at("gb/wave-A1", "half"), "");
}

#[test]
fn running_wave_applies_only_valid_backlog_edits() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "touch half; mark one; hang")
        .set_script("A2.build", "mark two; await go; touch A2.txt");
    let mut wave = repo.start_wave("--no-review");
    ["one", "two"].iter().for_each(|name| repo.wait_for_marker(name));
    repo.write_file("BACKLOG.md", "- [ ] A2 Item 2\n  - touches: A2.txt\n");
    repo.run_gbfleet("add 'B1 New' --touches B1.txt");
    wait_until("the landing of B1", || repo.list_landed_items() == ["B1"]);
    repo.write_file("BACKLOG.md", "- [ ] A2 Item 2\n  - after: A9\n");
    repo.create_marker("go");
    wave.wait_for_stderr("so the edit is ignored");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items().join(" "), "B1 A2");
    assert!(repo.list_files_at("gb/wave-A1").contains(&"half".into()));
}

const PLAN: &str = "## P: Plan\n- [ ] P1 One\n  - touches: a\n- [ ] P2 Two\n  - touches: b\n- [ ] P3 Three\n  - after: P1\n  - touches: c\n";

fn set_planner_reply(repo: &Fixture, attempt: &str, plan: &str) {
    repo.set_script(
        &format!("plan.plan{attempt}"),
        &format!("touch edited; cat <<'EOF'\nHere.\nBEGIN-PLAN\n```\n{}\n```\nEND-PLAN\nEOF", plan.trim()),
    );
}

#[test]
fn invalid_plan_is_retried_and_never_overwrites_the_backlog() {
    let repo = Fixture::with_files(&[("SPEC.md", "Build a shed.")]);
    set_planner_reply(&repo, ".1", &PLAN.replace("after: P1", "after: P9"));
    set_planner_reply(&repo, "", PLAN);
    let run_plan =
        |flags: &str| repo.run_gbfleet(&format!("plan SPEC.md {flags} {} -- worker", repo.format_writable_flag()));
    assert_contains!(run_plan("").stderr, "3 open items in 2 rounds, with up to 2 at once");
    assert_contains!(repo.read_output_file("plan.plan.2.prompt"), "Build a shed.", "P9");
    assert_eq!(repo.read_file("BACKLOG.md"), PLAN);
    assert_eq!(repo.run_git("status --porcelain"), "?? BACKLOG.md");
    assert_eq!(repo.list_branches(), ["main"]);
    assert_contains!(run_plan("").stderr, "exists", "--force");
    set_planner_reply(&repo, "", "no items");
    assert_eq!(run_plan("--force").exit_code, 1);
    assert_eq!(repo.read_file("BACKLOG.md"), PLAN);
    assert_eq!(repo.list_started_jobs().len(), 5);
    assert_contains!(repo.run_gbfleet("wait").stderr, "no wave has run");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_gbfleet("status --json").json["other_waves"], json!([]));
}

#[test]
fn annotate_only_adds_lines() {
    let backlog = "# Mine\r\n* [x] A0 Old\r\n* [ ] A1 One\r\n  Notes.\r\n* [ ] Do the other";
    let repo = Fixture::with_backlog(backlog);
    set_planner_reply(
        &repo,
        "",
        r#"{"A1": {"touches": ["a", "b"]}, "do-the-other": {"touches": ["c"], "after": ["A1"]}}"#,
    );
    let run_annotate =
        |flags: &str| repo.run_gbfleet(&format!("plan --annotate {flags} {} -- worker", repo.format_writable_flag()));
    assert_contains!(run_annotate("").stdout, "  - touches: a, b");
    assert_eq!(repo.read_file("BACKLOG.md"), backlog);
    assert_eq!(run_annotate("--force").exit_code, 0);
    let expected =
        backlog.replace("One\r\n", "One\r\n  - touches: a, b\r\n") + "\r\n  - touches: c\r\n  - after: A1\r\n";
    assert_eq!(repo.read_file("BACKLOG.md"), expected);
}

#[test]
fn message_sent_during_the_last_job_starts_another_build() {
    for (flags, last_step) in [("", "review"), ("--no-review", "build")] {
        let repo = Fixture::with_items(1);
        let answer = if last_step == "review" { "approve" } else { "touch A1.txt" };
        repo.set_script(&format!("A1.{last_step}"), &format!("mark began; await go; {answer}"));
        let wave = repo.start_wave(flags);
        repo.wait_for_marker("began");
        assert_contains!(send_message(&repo, &["A1", "Make it blue"]), "one more job");
        repo.create_marker("go");
        assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
        let builds = repo.list_started_jobs().iter().filter(|job| *job == "A1.build").count();
        assert_eq!(builds, 2, "{flags}");
        assert_contains!(repo.read_output_file("A1.build.1.prompt"), "Make it blue");
    }
}

#[test]
fn item_edited_while_running_is_rebuilt() {
    let repo = Fixture::with_backlog("- [ ] A1 One\n  - [ ] old step\n");
    repo.set_script(
        "A1.build",
        r#"grep -q 'new step' "$OUT/$job.1.prompt" || { mark began; await go; }; touch A1.txt"#,
    );
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    repo.write_file("BACKLOG.md", "- [ ] A1 One\n  - [ ] old step\n  - [ ] new step\n");
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.build.1.prompt"), "new step");
}

#[test]
fn landed_item_with_a_new_step_is_rebuilt() {
    for is_tracked in [true, false] {
        let repo = Fixture::with_backlog("- [ ] A1 One\n");
        if !is_tracked {
            repo.run_shell("git rm -q --cached BACKLOG.md; git commit -qm untrack");
        }
        repo.run_wave("").assert_exit(Reason::Idle, 0);
        repo.write_file("BACKLOG.md", "- [ ] A1 One\n  - [ ] new step\n");
        repo.run_shell(if is_tracked { "git commit -qam more" } else { "git merge -q gbfleet/wave" });
        repo.set_script("A1.build", "exit 1");
        assert_eq!(repo.run_wave("").assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 3));
        let backlog =
            if is_tracked { repo.run_git("show gbfleet/wave:BACKLOG.md") } else { repo.run_shell("cat BACKLOG.md") };
        assert!(!backlog.contains("[x]"), "{backlog}");
    }
}

#[test]
fn parent_stays_open_for_an_uncommitted_child() {
    let (path, tasks) = (".kiro/specs/a/tasks.md", "- [ ] 1. Parent\n  - [ ] 1.1 First\n    - _Requirements: 1.1_\n");
    let repo = Fixture::with_files(&[(path, tasks)]);
    repo.write_file(path, format!("{tasks}  - [ ] 1.2 Second\n"));
    repo.run_wave("--max-children 1").assert_exit(Reason::Cap, 1);
    assert_contains!(repo.run_git(&format!("show gbfleet/wave:{path}")), "[ ] 1. Parent", "[x] 1.1");
}

#[test]
fn secrets_and_control_characters_in_user_text_are_sanitized() {
    let mut repo = Fixture::with_backlog("- [ ] A1 One\n");
    repo.write_file("BACKLOG.md", "- [ ] A1 Use Zq9secretVALUE \u{9b}2J\n");
    repo.set_script("A1.build", r#"mark began; await go; echo '{"blocked": "Why \u009b2J?"}'"#);
    repo.environment.insert("MY_TOKEN".into(), "Zq9secretVALUE".into());
    assert_eq!(repo.run_wave("--detach --pass-env MY_TOKEN --events ../events").exit_code, 0);
    repo.wait_for_marker("began");
    send_message(&repo, &["A1", "It is Zq9secretVALUE"]);
    repo.create_marker("go");
    let output = repo.run_gbfleet("wait").stdout + &repo.run_shell("cat ../events .git/gbfleet/detached.log");
    assert_contains!(output, "Use [secret]", "It is [secret]");
    assert!(!output.contains("Zq9secretVALUE"), "{output}");
    assert!(!output.contains('\u{9b}'), "{output}");
}

#[test]
fn html_report_overwrites_only_an_earlier_report() {
    let repo = Fixture::with_items(1);
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    let codes = ["page.html", "page.html", "BACKLOG.md"]
        .map(|file| repo.run_gbfleet(&format!("report --html {file}")).exit_code);
    assert_eq!(codes, [0, 0, 2]);
    assert_eq!(repo.run_git("diff --name-only"), "");
}
