//! Escalation: tiers on retry, the captain, the mediator, and merges of new base commits.

use crate::{
    assert_contains,
    support::{
        ALL_GENERATIONS, Fixture, GraphbanFixture,
        ItemState::{Landed, Parked},
        ProcessOutput, Reason,
    },
};

const NEEDS_GUIDANCE_SCRIPT: &str =
    r#"grep -q 'use the blue one' "$OUT/$job.$GBFLEET_ATTEMPT.prompt" && echo blue >A1.txt"#;

fn count_rule_jobs(repo: &Fixture) -> usize {
    repo.list_started_jobs().iter().filter(|job| job.ends_with(".rule")).count()
}

#[test]
fn retry_escalates_only_to_a_configured_tier() {
    for (flags, models) in
        [("--tier cheap=claude:small --tier frontier=claude:big", "small big"), ("--model only", "only only")]
    {
        let repo = Fixture::with_items(1);
        repo.install_program("claude", "#!/bin/sh\nexec worker \"$@\"");
        repo.set_script(
            "A1.build",
            r#"echo "$*" | sed 's/.*--model //' >>A1.txt; [ $GBFLEET_ATTEMPT = 2 ] && emit_result 1 done"#,
        );
        repo.run_gbfleet(&format!("until --no-review {flags}")).assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt").trim().replace('\n', " "), models);
    }
}

#[test]
fn captain_guidance_reaches_the_retry_of_a_parked_item() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", &format!("echo tried >notes.txt; {NEEDS_GUIDANCE_SCRIPT}"))
        .set_script("A1.rule", r#"echo '{"retry": "use the blue one"}'"#);
    repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_eq!(count_rule_jobs(&repo), 0);
    let run = repo.run_wave("--captain").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(count_rule_jobs(&repo), 1);
    assert_contains!(repo.read_output_file("A1.rule.3.prompt"), "A1 Item 1", "+tried", "the agent failed");
    assert_eq!(run.report().spend.by_child[0].tier, "frontier");
}

#[test]
fn captain_rules_once_without_marking_work_done() {
    for ruling in [r#"{"retry": "again"}"#, r#"{"verdict": "approve", "done": true}"#, r#"{"ask": "Red or blue?"}"#] {
        let repo = Fixture::with_items(1);
        repo.set_script("A1.build", "echo x >>A1.txt; exit 1")
            .set_script("A1.rule", &format!("echo done >A1.txt; echo '{ruling}'"));
        let run = repo.run_wave("--captain").assert_exit(Reason::Stuck, 1);
        repo.run_wave("--captain").assert_exit(Reason::Stuck, 1);
        assert_eq!(run.get_outcome("A1"), (Parked, 3));
        assert_eq!(count_rule_jobs(&repo), 1);
        assert_eq!(repo.list_landed_items().len(), 0);
        assert_eq!(run.get_detail().contains("the captain asks: Red or blue?"), ruling.contains("ask"));
        assert!(!repo.read_file_at("gb/wave-A1", "A1.txt").contains("done"));
    }
}

#[test]
fn split_item_is_built_in_parts_and_reviewed_whole() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.rule",
        r#"echo '{"split": [{"title": "PART-left"}, {"title": "PART-right", "description": "d"}]}'"#,
    );
    repo.set_script(
        "A1.build",
        r#"grep -x 'PART-[a-z]*' "$OUT/$job.$GBFLEET_ATTEMPT.prompt" >>A1.txt || echo '{"blocked": "too big"}'"#,
    );
    let run =
        repo.run_wave("--captain --verify '! test -s A1.txt || grep -q right A1.txt'").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.rule", "A1.build", "A1.build", "A1.review"]);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "PART-left\nPART-right\n");
    assert_eq!(repo.list_landed_items(), ["A1"]);
    assert_eq!(run.get_item("A1").parts[1]["title"], "PART-right");
    assert!(!repo.read_output_file("A1.review.1.prompt").contains("Your part"));
}

#[test]
fn mediator_advice_reaches_the_attempt_after_a_failed_repair() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await began; echo one >shared.txt");
    repo.set_script("A2.build.1", "mark began; await go; echo two >shared.txt")
        .set_script("A2.repair.2", "echo more >>shared.txt");
    repo.set_script("A2.repair.3", "echo both >shared.txt").set_script("A2.rule", "echo 'Each wants the one line.'");
    let mut wave = repo.start_wave("");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 3));
    assert_contains!(repo.read_output_file("A2.rule.2.prompt"), "decide nothing", "A2 Item 2", "A1 Item 1");
    assert_contains!(repo.read_output_file("A2.repair.3.prompt"), "Each wants the one line.");
    assert_eq!(count_rule_jobs(&repo), 1);
}

/// The user commits `files` on the base while A1 is being built. A2 comes after A1.
fn run_wave_with_base_commit(files: &[(&str, &str)], flags: &str) -> (Fixture, ProcessOutput) {
    let repo = Fixture::with_backlog("- [ ] A1 One\n- [ ] A2 Two\n");
    repo.set_script("A1.build", "mark began; await go; echo one >shared.txt")
        .set_script("main.repair", "echo both >shared.txt; rm -f clash");
    let wave = repo.start_wave(flags);
    repo.wait_for_marker("began");
    repo.commit_files(files);
    repo.create_marker("go");
    let run = wave.wait_for_exit();
    (repo, run)
}

#[test]
fn new_base_commit_is_merged_without_an_agent() {
    let backlog = "# Plan\n- [ ] A1 One\n- [ ] A2 Two\n";
    let (repo, run) = run_wave_with_base_commit(&[("user.txt", "mine\n"), ("BACKLOG.md", backlog)], "--verify true");
    assert_eq!(run.assert_exit(Reason::Idle, 0).report().spawned, 4);
    repo.run_git("merge-base --is-ancestor main gbfleet/wave");
    assert_eq!(repo.read_file_at("gbfleet/wave", "BACKLOG.md"), backlog.replace("[ ]", "[x]"));
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).report().spawned, 0);
}

#[test]
fn base_merge_that_conflicts_or_fails_verify_is_repaired() {
    for files in [("shared.txt", "theirs\n"), ("clash", "")] {
        let (repo, run) = run_wave_with_base_commit(&[files], "--verify '! (test -e clash && grep -q one shared.txt)'");
        run.assert_exit(Reason::Idle, 0);
        repo.run_git("merge-base --is-ancestor main gbfleet/wave");
        assert_eq!(repo.read_file_at("gbfleet/wave", "shared.txt"), "both\n");
        assert_eq!(repo.list_landed_items().len(), 2);
        assert_contains!(repo.list_started_jobs().join(" "), "main.repair", "main.review");
        assert_eq!(repo.list_branches(), ["gbfleet/wave", "main"]);
    }
}

#[test]
fn base_that_fails_on_its_own_starts_no_repair() {
    let (repo, run) = run_wave_with_base_commit(&[("broken", "")], "--verify '! test -e broken'");
    assert_contains!(
        run.assert_exit(Reason::HandoffFailed, 1).get_detail(),
        "main is not merged into the wave, because it fails its check"
    );
    assert_eq!(repo.list_landed_items().len(), 2);
    assert_eq!(repo.list_started_jobs().len(), 4);
}

#[test]
fn repair_in_a_later_wave_names_the_conflicting_item() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await began; echo one >shared.txt");
    repo.set_script("A2.build", "mark began; await go; echo two >shared.txt");
    repo.set_script("A2.repair", "[ -e \"$OUT/repairing\" ] || { mark repairing; hang; }; echo both >shared.txt");
    let mut wave = repo.start_wave("");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("go");
    repo.wait_for_marker("repairing");
    wave.send_signal(nix::sys::signal::Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    repo.run_shell("rm ../out/A2.repair.2.prompt");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A2.repair.2.prompt"), "A1 Item 1");
}

#[test]
fn ruling_is_abandoned_after_three_hard_budget_stops() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", r#"emit_result 1 '{\"blocked\": \"which?\"}'"#)
        .set_script("A1.rule", "emit_usage m 5000; hang");
    for _ in 0..3 {
        repo.run_claude_wave("--captain --budget 1k").assert_exit(Reason::Budget, 1);
    }
    repo.run_claude_wave("--captain --budget 1k").assert_exit(Reason::Stuck, 1);
    assert_eq!(count_rule_jobs(&repo), 3);
}

#[test]
fn pinned_captain_is_independent_of_builder_flags() {
    for flags in ["--adapter a", "-- worker"] {
        let repo = Fixture::with_items(1);
        repo.write_fleet_file(
            "routing.steps.rule = ['b']\nproviders.a.command = ['worker']\nproviders.b.command = ['worker']",
        );
        repo.set_script("A1.build", r#"echo '{"blocked": "which?"}'"#);
        let run = repo.run_gbfleet(&format!("until --captain {flags}")).assert_exit(Reason::Stuck, 1);
        assert_eq!(run.list_providers()[1..], ["b"]);
    }
}

#[test]
fn captain_guidance_reaches_the_retry_of_a_server_item() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban
            .repo
            .set_script("DEMO-1.build", &format!(r#"{NEEDS_GUIDANCE_SCRIPT} || echo '{{"blocked": "which?"}}'"#));
        graphban.repo.set_script("DEMO-1.rule", r#"echo '{"retry": "use the blue one"}'"#);
        graphban.run_gbfleet("until --captain").assert_exit(Reason::Idle, 0);
        assert_eq!(count_rule_jobs(&graphban.repo), 1);
        assert_eq!(graphban.get_item_status("DEMO-1"), "done");
    }
}
