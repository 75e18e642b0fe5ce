//! Supervisors in separate clones that share one wave.

use serde_json::json;

use crate::{
    assert_contains, on_both_databases,
    support::{
        ClusterFixture, Database, Fixture,
        ItemState::{Landed, Open, Parked},
        PASSWORD, Reason, RunningProcess, read_directory_tree, wait_until,
    },
};

on_both_databases!(
    each_item_lands_once_across_concurrent_machines,
    prerequisites_and_touches_apply_across_machines,
    combined_tree_is_verified_before_landing,
    one_budget_covers_all_machines,
    named_round_keeps_its_budget_for_a_late_machine,
    item_state_is_shared_between_machines,
    work_awaiting_approval_is_not_rebuilt_on_another_machine,
    status_and_report_cover_all_machines,
    wave_restarts_from_the_remote_base_after_a_merge,
);

fn list_item_ids(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("A{number}")).collect()
}

fn each_item_lands_once_across_concurrent_machines(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(9));
    cluster.set_script("any.build", "mark $(machine); await ann; await bob; await cy; touch $GBFLEET_ITEM.txt");
    let waves = ["ann", "bob", "cy"].map(|machine| cluster.start_wave_on(machine, "--max-workers 2"));
    for run in waves.map(|wave| wave.wait_for_exit().assert_exit(Reason::Idle, 0)) {
        list_item_ids(9).iter().for_each(|id| assert_eq!(run.get_outcome(id), (Landed, 1)));
    }
    assert_eq!(cluster.list_remote_landings(), list_item_ids(9));
    assert_eq!(cluster.list_started_jobs().len(), 18);
    assert_eq!(cluster.list_remote_branches(), ["gbfleet/wave", "main"]);
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:BACKLOG.md").matches("[x]").count(), 9);
    assert_eq!(cluster.run_git("-C ../bob rev-parse gbfleet/wave"), cluster.run_remote_git("rev-parse gbfleet/wave"));
}

fn prerequisites_and_touches_apply_across_machines(database: Database) {
    let backlog = "- [ ] A1 One\n  - touches: a.txt\n- [ ] A2 Two\n  - touches: a.txt\n\
                   - [ ] A3 Three\n  - after: A1\n  - touches: c.txt\n- [ ] A4 Four\n  - touches: d.txt\n";
    let cluster = ClusterFixture::new(database, Fixture::with_backlog(backlog));
    cluster.set_script("A1.build", "mark A1; await A4; echo one >a.txt");
    cluster.set_script("A4.build", "machine >$OUT/A4; touch d.txt");
    cluster.set_script("A2.build", "mark A2; await A3; echo two >>a.txt; machine >>$OUT/who");
    cluster.set_script("A3.build", "mark A3; await A2; grep one a.txt >c.txt; machine >>$OUT/who");
    let ann = cluster.start_wave_on("ann", "--max-workers 1 --no-review");
    cluster.wait_for_marker("A1");
    cluster.run_wave_on("bob", "--max-workers 1 --no-review").assert_exit(Reason::Idle, 0);
    ann.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.read_output_file("A4"), "bob\n");
    assert_eq!(cluster.list_started_jobs().len(), 4);
    assert_contains!(cluster.read_output_file("who"), "ann", "bob");
    assert_eq!(
        ["a.txt", "c.txt"].map(|file| cluster.run_remote_git(&format!("show gbfleet/wave:{file}"))),
        ["one\ntwo", "one"]
    );
}

fn combined_tree_is_verified_before_landing(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(2));
    cluster.set_script("any.build", "mark $(machine); await ann; await bob; touch $GBFLEET_ITEM.txt");
    cluster.set_script("any.repair", "touch peace");
    let flags = "--max-workers 1 --verify 'test ! -e A1.txt -o ! -e A2.txt -o -e peace'";
    _ = ["ann", "bob"]
        .map(|machine| cluster.start_wave_on(machine, flags))
        .map(|wave| wave.wait_for_exit().assert_exit(Reason::Idle, 0));
    assert_eq!(cluster.list_remote_landings(), list_item_ids(2));
    assert_contains!(cluster.run_remote_git("ls-tree --name-only gbfleet/wave"), "A1.txt", "A2.txt", "peace");
}

fn start_claude_wave(cluster: &ClusterFixture, machine: &str, flags: &str) -> RunningProcess {
    cluster.start_gbfleet(&format!("until --repo ../{machine} --adapter claude --binary worker --no-review {flags}"))
}

fn one_budget_covers_all_machines(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(9));
    cluster.set_script("any.build", "await go; touch $GBFLEET_ITEM.txt; emit_result 1000000 Done");
    let mut waves = ["ann", "bob", "cy"].map(|machine| start_claude_wave(&cluster, machine, "--budget 4M"));
    waves.iter_mut().for_each(|wave| wave.wait_for_stderr("sharing remote/wave"));
    wait_until("four builds", || cluster.list_started_jobs().len() >= 4);
    cluster.create_marker("go");
    for run in waves.map(|wave| wave.wait_for_exit().assert_exit(Reason::Budget, 1)) {
        assert_eq!(run.report().spend.tokens + run.report().tokens_elsewhere.unwrap(), 4_000_000);
    }
    assert_eq!(cluster.list_started_jobs().len(), 4);
    assert_eq!(cluster.list_remote_landings().len(), 4);
}

fn named_round_keeps_its_budget_for_a_late_machine(database: Database) {
    let mut cluster = ClusterFixture::new(database, Fixture::with_items(9));
    cluster.set_script("any.build", "touch $GBFLEET_ITEM.txt; emit_result 1000000 Done");
    let count_builds = |machine: &str, flags: &str| {
        start_claude_wave(&cluster, machine, flags).wait_for_exit().assert_exit(Reason::Budget, 1).report().spawned
    };
    assert_eq!(count_builds("ann", "--budget 2M --round night"), 2);
    assert_eq!(count_builds("bob", "--budget 2M --round night"), 0);
    assert_eq!(count_builds("bob", "--budget 2M"), 2);
    assert_eq!(count_builds("cy", "--daily-budget 5M"), 1);
    let url = cluster.repo.environment.remove("GBFLEET_LEDGER").unwrap();
    start_claude_wave(&cluster, "cy", "--wave alone --budget 1M").wait_for_exit().assert_exit(Reason::Budget, 1);
    assert_eq!(
        start_claude_wave(&cluster, "cy", &format!("--ledger {url} --daily-budget 6M"))
            .wait_for_exit()
            .report()
            .spawned,
        0
    );
}

fn item_state_is_shared_between_machines(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(1));
    cluster.set_script("A1.build", "machine >>tries; [ -e $OUT/repaired ] || exit 9");
    let run = cluster.run_wave_on("ann", "--max-children 1 --no-review").assert_exit(Reason::Cap, 1);
    assert_eq!(run.get_outcome("A1"), (Open, 2));
    assert_eq!(cluster.run_wave_on("bob", "--no-review").assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 3));
    assert_eq!(cluster.run_wave_on("ann", "--no-review").assert_exit(Reason::Stuck, 1).report().spawned, 0);
    assert_contains!(cluster.run_gbfleet("until --dry-run --repo ../cy").stdout, "parked");
    assert_eq!(cluster.run_gbfleet("say A1 'Use the other door'").exit_code, 0);
    cluster.create_marker("repaired");
    assert_eq!(cluster.run_wave_on("ann", "--no-review").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_contains!(cluster.read_output_file("A1.build.1.prompt"), "Use the other door");
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:tries"), "ann\nann\nbob\nann");
    assert_eq!(cluster.list_remote_branches(), ["gbfleet/wave", "main"]);
}

fn work_awaiting_approval_is_not_rebuilt_on_another_machine(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(1));
    cluster.set_script("A1.build", "mkdir -p .github/workflows; touch .github/workflows/ci.yml");
    cluster.run_wave_on("ann", "").assert_exit(Reason::IdleWithWaits, 0);
    let run = cluster.run_wave_on("bob", "").assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_detail(), "its build is only on", ":ann");
    assert_eq!(cluster.list_remote_branches(), ["gbfleet/wave", "main"]);
    assert_eq!(cluster.run_gbfleet("approve A1").exit_code, 0);
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_started_jobs(), ["A1.build", "A1.review"]);
}

fn status_and_report_cover_all_machines(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(2));
    assert_eq!(cluster.run_gbfleet("status --json").json["state"], "never_run");
    cluster.set_script("any.build", "await go; touch $GBFLEET_ITEM.txt; emit_result 700 Done");
    let waves = ["ann", "bob"].map(|machine| start_claude_wave(&cluster, machine, "--max-workers 1"));
    wait_until("both jobs", || {
        let status = cluster.run_gbfleet("status --json").json;
        status["jobs"].as_array().unwrap().len() == 2 && status["counts"]["working"] == 2
    });
    assert_contains!(cluster.run_gbfleet("status").stdout, ":ann  running", ":bob  running", "Working (2)");
    assert_contains!(cluster.run_gbfleet("retry A1").stderr, "in progress on");
    assert_contains!(cluster.run_gbfleet("doctor -- worker").stdout, "remote/wave", "2 supervisors running");
    cluster.create_marker("go");
    _ = waves.map(|wave| wave.wait_for_exit().assert_exit(Reason::Idle, 0));
    let report = cluster.run_gbfleet("report --json").json;
    let (status, timeline) = (&report["status"], &report["timeline"]);
    assert_eq!(status["state"], "ended");
    assert_eq!(status["counts"], json!({"done": 2}));
    assert_eq!(status["wave"], "wave");
    assert_eq!(status["charged"], 1400);
    assert_eq!(status["spend"]["tokens"], 1400);
    assert_eq!(timeline["spend"]["tokens"], 1400);
    assert_eq!(timeline["lanes"], 2);
    assert_eq!(timeline["runs"].as_array().unwrap().len(), 1);
    ["A1", "A2"].iter().for_each(|id| assert_contains!(cluster.run_gbfleet(&format!("show {id}")).stdout, "landed"));
}

fn wave_restarts_from_the_remote_base_after_a_merge(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(1));
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    cluster.run_shell(
        "git fetch -q; git merge -q --squash origin/gbfleet/wave; git commit -qm Squash
             echo '- [ ] A2 Two' >>BACKLOG.md; git commit -qam More; git push -q origin main",
    );
    assert_contains!(cluster.run_wave_on("bob", "").expect_config_error(), "backlog in this checkout", "pull");
    cluster.run_git("-C ../ann pull -q");
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_remote_landings(), ["A2"]);
    assert_eq!(cluster.list_started_jobs().len(), 4);
}

#[test]
fn unsupported_shared_options_are_rejected_before_any_side_effect() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    for (flags, expected) in [
        ("--land pr", "--land pr cannot"),
        ("--merge", "--merge cannot"),
        ("--candidates 2", "--candidates cannot"),
        ("--ledger postgres://127.0.0.1/x?ssl_mode=verify-full", "unsupported parameter"),
        ("--ledger postgres://127.0.0.1/x?sslrootcert=missing", "sslrootcert in the ledger URL is not a file"),
        ("--lease 1s", "from 2s"),
        ("--ledger ''", "not a valid database URL"),
        ("--ledger mysql://me:hunter2-1@127.0.0.1/x", "not a valid database URL"),
        ("--ledger postgres://me:1/hunter2@127.0.0.1/x", "percent-encoded"),
    ] {
        let run = cluster.run_wave_on("ann", flags).assert_exit(Reason::Config, 2);
        assert_contains!(run.get_detail(), expected);
        assert!(!(run.stderr + &run.stdout).contains("hunter2"));
    }
    assert!(!cluster.root.join("shared.db").exists());
    assert!(!cluster.root.join("ann/.git/gbfleet").exists());
}

#[test]
fn unpushed_backlog_edit_is_rejected() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.run_shell("echo '  More words.' >>../ann/BACKLOG.md");
    assert_contains!(cluster.run_wave_on("ann", "").expect_config_error(), "BACKLOG.md has uncommitted edits");
    cluster.run_git("-C ../ann commit -qam Mine");
    assert_contains!(cluster.run_wave_on("ann", "").expect_config_error(), "Push main");
}

#[test]
fn shared_wave_requires_its_ledger_url() {
    let mut cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.run_wave_on("bob", "").assert_exit(Reason::Idle, 0);
    cluster.repo.environment.insert("GBFLEET_LEDGER".into(), String::new());
    assert_contains!(cluster.run_wave_on("bob", "").expect_config_error(), "GBFLEET_LEDGER");
    cluster.repo.environment.remove("GBFLEET_LEDGER");
    assert_contains!(cluster.run_gbfleet("retry A1 --repo ../bob").stderr, "shared wave", "--ledger");
}

#[test]
#[ignore = "needs Postgres"]
fn database_password_reaches_no_child_log_or_hook() {
    let mut cluster = ClusterFixture::new(Database::Postgres, Fixture::with_items(1));
    let url = cluster.repo.environment.remove("GBFLEET_LEDGER").unwrap();
    // Its ancestors are the keeper, the reaper and the supervisor.
    let read_ancestors =
        "pid=$PPID; for _ in 1 2 3; do cat /proc/$pid/cmdline; pid=$(ps -o ppid= -p $pid | tr -d ' '); done";
    cluster.set_script("A1.build", &format!("{{ env; {read_ancestors}; }} >$OUT/seen; touch A1.txt"));
    let hook = cluster
        .install_program("hook", &format!("#!/bin/sh\nenv >>{}/seen-by-others\n", cluster.output_directory.display()));
    cluster.run_shell(&format!("cp {} ../remote.git/hooks/pre-receive", hook.display()));
    let rejected = cluster
        .run_wave_on("ann", &format!("--ledger {}", url.replace(PASSWORD, "wrong-pw-1")))
        .assert_exit(Reason::Config, 2);
    assert_contains!(rejected.get_detail(), "password authentication failed");
    assert!(!(rejected.stderr + &rejected.stdout).contains("wrong-pw-1"));
    let run = cluster.run_wave_on("ann", &format!("--ledger {url} --notify hook")).assert_exit(Reason::Idle, 0);
    assert_contains!(cluster.read_output_file("seen"), "--repo", "GBFLEET_ITEM");
    assert_contains!(cluster.read_output_file("seen-by-others"), "GIT_DIR", "GBFLEET_EVENT");
    let files =
        read_directory_tree(&cluster.root).into_values().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(files.chain([run.stdout, run.stderr]).all(|text| !text.contains(PASSWORD)));
}

#[test]
#[ignore = "needs Postgres"]
fn database_role_needs_only_its_own_schema() {
    let mut cluster = ClusterFixture::new(Database::Postgres, Fixture::with_items(1));
    let postgres = cluster.postgres.take().unwrap();
    postgres.run_query(&format!(
        "CREATE TABLE migrations (name TEXT); CREATE TABLE jobs (name TEXT); CREATE ROLE humble LOGIN PASSWORD '{PASSWORD}'"
    ));
    cluster.repo.environment.insert("GBFLEET_LEDGER".into(), postgres.format_url().replace("team", "humble"));
    assert_contains!(cluster.run_wave_on("ann", "").expect_config_error(), "permission denied");
    postgres.run_query("CREATE SCHEMA gbfleet AUTHORIZATION humble");
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    assert_eq!(postgres.run_query("SELECT (SELECT COUNT(*) FROM jobs), (SELECT COUNT(*) FROM gbfleet.jobs)"), "0|2\n");
}
