//! `status`, `show`, `logs`, `diff`, `report` and `stats`: during a wave, after it and after a crash.

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        CLAUDE_WAVE, Fixture, GBFLEET, Reason, RunningProcess, create_repo_with_forge, read_directory_tree,
        run_mixed_wave, wait_until,
    },
};

fn find_item<'a>(status: &'a Value, id: &str) -> &'a Value {
    status["items"].as_array().unwrap().iter().find(|item| item["id"] == id).unwrap_or(&Value::Null)
}

fn render_view(repo: &Fixture, arguments: &str) -> String {
    repo.normalize_output(&repo.run_gbfleet(arguments).stdout)
}

fn wait_for_status(repo: &Fixture, description: &str, condition: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until(description, || {
        status = repo.run_gbfleet("status --json").json;
        condition(&status)
    });
    status
}

#[test]
fn views_of_an_ended_wave_match_its_report_without_writing() {
    let (repo, run) = run_mixed_wave();
    let before = read_directory_tree(&repo.root);
    let status = repo.run_gbfleet("status --json").json;
    for id in ["A1", "A2", "A3", "A4", "A5"] {
        assert_eq!(
            ["state", "hold", "commit"].map(|key| &find_item(&status, id)[key]),
            ["state", "hold", "commit"].map(|key| &find_item(&run.json, id)[key])
        );
    }
    assert_eq!(status["state"], "ended");
    assert_eq!(status["reason"], "stuck");
    assert_eq!(status["counts"], json!({"needs_you": 2, "held": 1, "done": 2}));
    assert_eq!(status["spend"]["tokens"], 4200);
    assert_eq!(run.report().spend.tokens, 4200);
    assert_snapshot!(render_view(&repo, "status"), @r"
    wave ended [time] (stuck)
    A3: the agent asks: Which port?
    Items  ████████░░░░░░░░░░░░ 2 of 5 done, on gbfleet/wave (from main)
    Spend  4.2k tokens

    Needs you (2)
      A3  Ask
          the agent asks: Which port?
          resolution: gbfleet say A3 ANSWER
      A5  Roll out
          its reach is deploy, and no agent acts on a running system
          resolution: do it yourself, and mark it done

    Held (1)
      A4  After the question        it comes after A3

    Done (2)
      A2  [commit]   2.1k  <script>document.write('<b'+'link>')</script> | @somebody
      A1  [commit]   1.1k  First
    ");
    for view in ["show A2", "logs A2", "diff A2", "diff A3", "report", "report --markdown", "stats"] {
        let run = repo.run_gbfleet(view);
        assert_eq!(run.exit_code, 0, "{view}: {run:?}");
        assert!(!run.stdout.is_empty(), "{view}: {run:?}");
        assert!(!run.stdout.contains('\x1b'), "{view}: {run:?}");
    }
    assert!(read_directory_tree(&repo.root) == before);
}

#[test]
fn status_reflects_a_retry_between_waves() {
    let (repo, _) = run_mixed_wave();
    assert_eq!(repo.run_gbfleet("retry A3").exit_code, 0);
    let status = repo.run_gbfleet("status --json").json;
    assert_eq!(find_item(&status, "A3")["state"], "open");
    assert_eq!(status["counts"]["needs_you"], 1);
}

#[test]
fn show_and_diff_cover_each_attempt() {
    let (repo, _) = run_mixed_wave();
    let history = repo.run_gbfleet("show a2 --json").json;
    let events: Vec<&str> =
        history["posts"].as_array().unwrap().iter().map(|post| post["event"].as_str().unwrap()).collect();
    let attempts =
        "job_started job_ended verifying failed job_started job_ended verifying verified job_started job_ended";
    assert_eq!(events.join(" "), format!("{attempts} approved landed"));
    assert_eq!(history["posts"][1]["tokens"], 1000);
    assert_eq!(history["spend"]["tokens"], 2100);
    assert_snapshot!(render_view(&repo, "show A2"), @r#"
    A2  <script>document.write('<b'+'link>')</script> | @somebody
    landed, commit [commit], 2 attempts, verify: passed, review: approved
    Spend: 2.1k tokens

    [date]
    [time] build, attempt 1, by claude
    [time] build ended, 1k tokens
             | �[2J</pre><img src=/planted>
    [time] verify
    [time] attempt 1 failed: verify (`! grep -H bad A*.txt`) failed
             | A2.txt:bad
             | (exit status 1)
    [time] build, attempt 2, by claude
    [time] build ended, 1k tokens
             | Wrote it
    [time] verify
    [time] verify passed
    [time] review, attempt 2, by claude
    [time] review ended, 100 tokens
             | {"verdict": "approve", "reason": "It reads well"}
    [time] approved: It reads well
    [time] landed as [commit]
    "#);
    assert_snapshot!(render_view(&repo, "show A4"), @r"
    A4  After the question
    held
    Spend: no job has ended

    Not running [after]: it comes after A3
    Resolution: land A3 first
    ");
    assert_snapshot!(render_view(&repo, "diff A2"), @r"
    diff --git a/A2.txt b/A2.txt
    new file mode 100644
    index 0000000..12799cc
    --- /dev/null
    +++ b/A2.txt
    @@ -0,0 +1 @@
    +good
    diff --git a/BACKLOG.md b/BACKLOG.md
    index e9a24bf..ab3c850 100644
    --- a/BACKLOG.md
    +++ b/BACKLOG.md
    @@ -1,6 +1,6 @@
     - [x] A1 First
       - touches: A1.txt
    -- [ ] A2 <script>document.write('<b'+'link>')</script> | @somebody
    +- [x] A2 <script>document.write('<b'+'link>')</script> | @somebody
       - after: A1
       - touches: A2.txt
     - [ ] A3 Ask
    ");
    assert_contains!(repo.run_gbfleet("diff A3").stdout, "+half");
    assert_contains!(repo.run_gbfleet("diff A4").stderr, "no saved work");
    let unknown = repo.run_gbfleet("show AA1");
    assert_eq!(unknown.exit_code, 2);
    assert_contains!(unknown.stderr, "Did you mean A1?");
}

#[test]
fn new_plan_item_does_not_inherit_the_history_of_its_id() {
    let repo = Fixture::with_backlog("- [ ] A1 Old\n");
    repo.set_script("A1.build", "echo old plan; touch old")
        .run_wave("--no-review --merge --verify true")
        .assert_exit(Reason::Idle, 0);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.run_gbfleet("diff A1").stdout, "b/old");
    repo.commit_files(&[("BACKLOG.md", "- [ ] A1 New\n")]);
    repo.set_script("A1.build", "echo new plan; touch new").run_wave("--no-review").assert_exit(Reason::Idle, 0);
    for view in ["show A1", "logs A1"] {
        let text = repo.run_gbfleet(view).stdout;
        assert!(text.contains("new plan"), "{text}");
        assert!(!text.contains("old plan"), "{text}");
    }
}

#[test]
fn running_job_is_visible_before_and_after_a_supervisor_crash() {
    let repo = Fixture::with_items(3);
    assert_eq!(repo.run_gbfleet("status --json").json["state"], "never_run");
    assert!(!repo.checkout.join(".git/gbfleet").exists());
    repo.set_script("any.build", "touch $GBFLEET_ITEM.txt; emit_result 1000 done");
    repo.set_script(
        "A2.build",
        "emit_text Thinking; await go; emit_text Writing; touch A2.txt; emit_result 900 Finished",
    );
    let flags = format!("{CLAUDE_WAVE} --no-review --max-workers 1 --budget 5M");
    let wave = repo.start_gbfleet(&flags);
    let is_thinking = |status: &Value| {
        status["jobs"][0]["activity"] == "Thinking"
            && status["counts"]["done"] == 1
            && find_item(status, "A2")["group"] == "working"
    };
    let status = wait_for_status(&repo, "A2's activity", is_thinking);
    assert_eq!(status["state"], "running");
    assert_eq!(status["jobs"][0]["tokens"], 700);
    assert_eq!(status["spend"]["tokens"], 1700);
    assert_eq!(status["budget"], 5_000_000);
    assert_eq!(find_item(&status, "A3")["hold"]["rule"], "workers");
    assert_eq!(status["rounds_left"], 2);
    assert!(status["estimated_finish"].is_string());

    wave.kill_and_wait();
    let status = repo.run_gbfleet("status --json").json;
    assert_eq!(status["state"], "crashed");
    assert_eq!(status["jobs"][0]["is_alive"], true);
    assert_contains!(repo.run_gbfleet("report").stdout, "crashed without a report", "Thinking");
    assert_contains!(repo.run_gbfleet("diff A2").stderr, "unsaved edits are in");
    repo.create_marker("go");
    let followed = repo.run_gbfleet("logs A2 -f").stdout;
    assert_eq!(
        followed.lines().skip(1).collect::<Vec<_>>(),
        ["Thinking", "Writing", "Finished", "── ended, 900 tokens"]
    );

    repo.run_gbfleet(&flags).assert_exit(Reason::Idle, 0);
    let timeline = &repo.run_gbfleet("report --json").json["timeline"];
    assert_eq!(timeline["runs"].as_array().unwrap().len(), 2);
    assert_eq!(timeline["spend"]["tokens"], 2900);
}

#[test]
fn logs_follow_continues_through_later_jobs() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "echo building; await go; touch A1.txt");
    let wave = repo.start_wave("");
    wait_for_status(&repo, "the build", |status| status["jobs"][0]["activity"] == "building");
    let follower = format!("'{}' logs A1 -f >&2", GBFLEET);
    let mut follower = RunningProcess::new(repo.create_command("sh").args(["-c", &follower]));
    follower.wait_for_stderr("building");
    repo.create_marker("go");
    assert_contains!(follower.wait_for_exit().stderr, "── review, attempt 1", r#"{"verdict": "approve""#);
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    let spend = &repo.run_gbfleet("status --json").json["spend"];
    assert_eq!(spend["tokens"], Value::Null);
    assert_eq!(spend["unreported"], 2);
    assert_eq!(repo.run_gbfleet("stats --json").json["models"][0]["tokens_to_landing"], Value::Null);
}

#[test]
fn views_mask_secrets_without_the_wave_environment() {
    const SECRET: &str = "c0rrect-h0rse-battery";
    let mut repo = Fixture::with_items(1);
    repo.environment.insert("SHOP_TOKEN".into(), SECRET.into());
    // The padding makes the secret span the offset at which an activity line is truncated.
    let build = r#"emit_text "$(printf %0110d 0)$SHOP_TOKEN"; echo $SHOP_TOKEN | tee A1.txt >&2; emit_result 1 "I used $SHOP_TOKEN""#;
    repo.set_script("A1.build", build).run_claude_wave("--pass-env SHOP_TOKEN").assert_exit(Reason::Stuck, 1);
    repo.environment.remove("SHOP_TOKEN");
    for view in ["logs A1", "logs A1 --raw", "diff A1", "show A1", "report --json"] {
        let text = repo.run_gbfleet(view).stdout;
        assert!(text.contains("[secret]"), "{view}: {text}");
        assert!(!text.contains(&SECRET[..7]), "{view}: {text}");
    }
    let stored = read_directory_tree(&repo.checkout.join(".git/gbfleet"));
    assert!(stored.values().all(|bytes| !String::from_utf8_lossy(bytes).contains(SECRET)));
}

#[test]
fn timeline_marks_failures_and_the_critical_path() {
    let (repo, _) = run_mixed_wave();
    let timeline = &repo.run_gbfleet("report --json").json["timeline"];
    let list_steps = |flag: &str| -> Vec<String> {
        let spans = timeline["spans"].as_array().unwrap().iter().filter(|span| span[flag] == true);
        spans
            .map(|span| format!("{} {}", span["item"].as_str().unwrap_or("base"), span["step"].as_str().unwrap()))
            .collect()
    };
    assert!(list_steps("has_failed").contains(&"A2 verify".into()));
    assert!(!list_steps("has_failed").contains(&"A1 verify".into()));
    let path = "base verify, A1 build, A1 verify, A1 review, A2 build, A2 verify, A2 build, A2 verify, A2 review";
    assert_eq!(list_steps("is_critical").join(", "), path);
    assert!(timeline["idle"]["after"].as_f64().unwrap() > 0.0);
}

#[test]
fn stats_sum_the_jobs() {
    let (repo, _) = run_mixed_wave();
    let stats = &repo.run_gbfleet("stats --json").json["models"][0];
    let keys = ["provider", "jobs", "tokens", "landed", "first_tries", "first_try_rate", "tokens_to_landing"];
    assert_eq!(json!(keys.map(|key| &stats[key])), json!(["claude", 6, 4200, 2, 2, 0.5, 1600]));
}

#[test]
fn markdown_report_is_the_pull_request_body_and_step_summary() {
    let (mut repo, forge) = create_repo_with_forge("- [ ] A1 Tell @somebody | `now`\n- [ ] A2 Ask\n");
    let summary = repo.write_home_file("summary.md", "An earlier step\n");
    repo.environment.insert("GITHUB_STEP_SUMMARY".into(), summary.to_string_lossy().into());
    repo.set_script("A2.build", r#"echo '{"blocked": "Closes #1?"}'"#).run_wave("--push").assert_exit(Reason::Stuck, 1);
    let markdown = repo.run_gbfleet("report --markdown").stdout;
    assert_eq!(std::fs::read_to_string(summary).unwrap(), format!("An earlier step\n{markdown}\n"));
    for text in [json!(markdown), forge.list_pull_requests()[0]["body"].clone()] {
        assert_contains!(
            text,
            "**1 of 2 done",
            r"| `A1 Tell @somebody \| 'now'` |",
            "### Needs you (1)",
            "Closes #1?` |"
        );
    }
    assert_contains!(
        repo.run_gbfleet("status").stdout,
        forge.list_pull_requests()[0]["html_url"].as_str().unwrap(),
        "checks not read"
    );
}

#[test]
fn status_shows_forge_checks() {
    let (repo, forge) = create_repo_with_forge("- [ ] A1 First\n");
    forge.update_rules(|rules| rules.status = Some("pending"));
    let _wave = repo.start_wave("--land pr --merge --check-delay 0.05");
    wait_for_status(&repo, "the checks", |status| status["pull_requests"][0]["checks"].to_string().contains("pending"));
    assert_contains!(repo.run_gbfleet("status").stdout, "To merge (1)", "1 pending");
}

#[test]
fn status_shows_a_usage_limited_provider() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "any.build",
        r#"echo '{"type":"result","is_error":true,"result":"Claude AI usage limit reached"}'"#,
    );
    repo.run_claude_wave("").assert_exit(Reason::VendorLimit, 1);
    assert_eq!(repo.run_gbfleet("status --json").json["providers"]["claude"]["state"], "cooling");
}

#[test]
fn views_cover_every_item_of_a_long_backlog() {
    let backlog: String = (1..=200).map(|n| format!("- [ ] D{n} Deploy {n}\n  - reach: deploy\n")).collect();
    let repo = Fixture::with_backlog(&backlog);
    repo.run_wave("--wave night").assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(repo.run_gbfleet("status").stdout, "wave has not run here", "--wave night");
    assert_contains!(repo.run_gbfleet("status --wave night").stdout, "Needs you (200)", "and 190 more");
    assert_eq!(repo.run_gbfleet("show D200 --wave night --json").json["position"]["hold"]["rule"], "deploy");
    assert_eq!(repo.run_gbfleet("status --watch").exit_code, 2);
}
