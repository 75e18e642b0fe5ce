//! A fault of setup, another item's landing, `git gc` or a copy of the repository costs a wave nothing.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture, Generation, GraphbanFixture,
        ItemState::{Held, Landed},
        Reason, wait_until,
    },
};

/// Flags for a setup that fails the first `count` times that `condition` holds.
fn format_failing_setup(repo: &Fixture, condition: &str, count: usize) -> String {
    let failures = repo.output_directory.join("failures");
    let script = format!(
        "#!/bin/sh\n{condition} || exit 0\necho >>{0}\n[ $(wc -l <{0}) -gt {count} ] || {{ echo 'HTTP 503'; exit 1; }}\n",
        failures.display()
    );
    repo.install_program("install-packages", &script);
    "--setup install-packages --verify true".into()
}

#[test]
fn setup_of_the_base_is_retried() {
    let repo = Fixture::with_items(1);
    let run = repo.run_wave(&format_failing_setup(&repo, "[ -z \"$GBFLEET_ITEM\" ]", 2)).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.report().flaky, [""; 0]);
    assert_contains!(run.stderr, "the base: setup (`install-packages`) failed; retrying in 3 s: HTTP 503");
}

#[test]
fn persistent_setup_failure_holds_only_its_item() {
    let repo = Fixture::with_items(3);
    let flags = format_failing_setup(&repo, "[ \"$GBFLEET_ITEM\" = A1 ]", 99);
    let run = repo.run_wave(&format!("--max-workers 2 {flags}")).assert_exit(Reason::HandoffFailed, 1);
    assert_eq!(["A1", "A2", "A3"].map(|id| run.get_outcome(id)), [(Held, 0), (Landed, 1), (Landed, 1)]);
    assert_contains!(run.get_item("A1").detail, "on each retry: HTTP 503");
    assert_eq!(repo.read_output_file("failures").len(), 4);
}

#[test]
fn setup_outage_during_a_check_costs_no_attempt() {
    let repo = Fixture::with_items(1);
    let flags = format_failing_setup(&repo, &format!("[ -e {}/outage ]", repo.output_directory.display()), 99);
    repo.set_script("A1.build", "touch new.lock; mark outage");
    let run = repo.run_wave(&flags).assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_item("A1").detail, "also without this item's change: HTTP 503");
    repo.run_shell("rm ../out/outage");
    assert_eq!(repo.run_wave(&flags).assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.review"]);
}

#[test]
fn gc_lock_of_a_process_that_is_not_git_is_disregarded() {
    let repo = Fixture::with_items(1);
    repo.run_shell(&format!("printf '{} %s' $(uname -n) >.git/gc.pid", std::process::id()));
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn reviewer_does_not_start_after_a_failed_setup() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    // At this effort the reviewer runs the tests, so its slot needs setup.
    graphban.server.edit_item("DEMO-1", json!({"effort": 3}));
    graphban.repo.set_script("DEMO-1.build", "touch DEMO-1.txt new.lock; echo $GBFLEET_SLOT >\"$OUT/slot\"");
    let condition = format!("grep -qsx $GBFLEET_SLOT {}/slot", graphban.repo.output_directory.display());
    let run = graphban.run_gbfleet(&format!("until {}", format_failing_setup(&graphban.repo, &condition, 99)));
    assert_contains!(run.assert_exit(Reason::HandoffFailed, 1).get_item("DEMO-1").detail, "on each retry: HTTP 503");
    assert_eq!(graphban.repo.list_started_jobs(), ["DEMO-1.build"]);
    assert_eq!(graphban.get_item_status("DEMO-1"), "review");
}

/// `A2` starts first, and ends after `A1` has landed.
fn run_overtaken_item(repo: &Fixture, verify: &str) -> Vec<String> {
    repo.set_script("A1.build", "await second; touch A1.txt")
        .set_script("A2.build.1", "mark second; await landed; touch A2.txt");
    repo.set_script("A2.build", "rm A2.txt; touch fixed").set_script("A2.repair", "rm A2.txt; touch fixed");
    let mut wave = repo.start_wave(&format!("--no-review --verify '{verify}'"));
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("landed");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 2));
    repo.list_started_jobs().into_iter().filter(|job| job.starts_with("A2")).collect()
}

#[test]
fn failure_only_with_a_landed_item_gets_a_repair_that_names_it() {
    let repo = Fixture::with_items(2);
    assert_eq!(run_overtaken_item(&repo, "! ls A1.txt A2.txt"), ["A2.build", "A2.repair"]);
    assert_contains!(
        repo.read_output_file("A2.repair.2.prompt"),
        "landed meanwhile (A1)",
        "- A1 Item 1, which changed A1.txt"
    );
}

#[test]
fn failure_that_occurs_alone_gets_an_ordinary_retry() {
    assert_eq!(run_overtaken_item(&Fixture::with_items(2), "! ls A2.txt"), ["A2.build", "A2.build"]);
}

#[test]
fn continuous_gc_during_a_wave_loses_nothing() {
    let repo = Fixture::with_items(8);
    repo.set_script("any.build", "echo $GBFLEET_ITEM >$GBFLEET_ITEM.txt; mark started");
    let wave = repo.start_wave("--verify 'git rev-list --objects HEAD' --max-workers 3");
    repo.wait_for_marker("started");
    let script =
        "until [ -e ../out/ended ]; do git gc -q --prune=now 2>/dev/null && echo >>../out/collected; sleep 0.02; done";
    let mut collector = repo.create_command("sh").args(["-c", script]).spawn().unwrap();
    let run = wave.wait_for_exit();
    wait_until("a completed gc", || !repo.read_output_file("collected").is_empty());
    repo.create_marker("ended");
    collector.wait().unwrap();
    assert_eq!(run.assert_exit(Reason::Idle, 0).report().spawned, 16);
    assert_eq!(repo.list_landed_items().len(), 8);
    repo.run_git("fsck --strict --no-dangling");
    assert_eq!(repo.run_git("for-each-ref refs/gbfleet/pending"), "");
}

#[test]
fn concurrent_ref_packing_undoes_no_ref_update() {
    let repo = Fixture::with_items(24);
    let script = "count=0; until [ -e ../out/ended ]; do
        git branch user-$count && count=$((count + 1)); git pack-refs --all || true; done 2>/dev/null; echo $count";
    let packer = repo.create_command("sh").args(["-c", script]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let run = repo.run_wave("--no-review");
    repo.create_marker("ended");
    let branch_count: usize =
        String::from_utf8(packer.wait_with_output().unwrap().stdout).unwrap().trim().parse().unwrap();
    run.assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items().len(), 24);
    assert_eq!(repo.run_git("branch --list 'user-*'").lines().count(), branch_count);
}

#[test]
fn candidate_that_waits_for_a_judge_survives_gc() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await second; touch A1.txt")
        .set_script("A2.build", "mark second; await paused; touch A2.txt");
    repo.set_script("A1.review", "mark judging; await collected; approve");
    let mut wave = repo.start_wave("--verify true");
    repo.wait_for_marker("judging");
    repo.run_gbfleet("pause");
    repo.create_marker("paused");
    wave.wait_for_stderr("A2: verify passed");
    let pending = repo.run_git("for-each-ref --format='%(objectname)' refs/gbfleet/pending");
    wait_until("a completed gc", || {
        repo.create_command("git").args(["gc", "-q", "--prune=now"]).output().unwrap().status.success()
    });
    // The wave's first tip, and both candidates.
    assert_eq!(pending.lines().filter(|commit| repo.run_git(&format!("cat-file -t {commit}")) == "commit").count(), 3);
    repo.create_marker("collected");
    repo.run_gbfleet("resume");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).report().spawned, 4);
    assert_eq!(repo.list_landed_items().len(), 2);
}

#[test]
fn copy_of_the_repository_does_not_adopt_the_original_job() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        "if mkdir \"$OUT/first\"; then echo original >file; await finish; else echo copy >file; fi",
    );
    let original = repo.start_wave("");
    repo.wait_for_marker("first");
    repo.run_shell("cp -a . ../copy");
    assert_eq!(repo.run_wave("--repo ../copy").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert!(!repo.run_gbfleet("gc --repo ../copy").stdout.contains("/repo-"));
    repo.create_marker("finish");
    assert_eq!(original.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.run_git("show gbfleet/wave:file"), "original");
    assert_eq!(repo.run_git("-C ../copy show gbfleet/wave:file"), "copy");
}

#[test]
fn moved_repository_adopts_its_own_job() {
    let mut repo = Fixture::with_items(1);
    repo.set_script("A1.build", "echo original >file; mark edited; await finish");
    let first = repo.start_wave("");
    repo.wait_for_marker("edited");
    first.kill_and_wait();
    repo.run_shell("mv ../repo ../moved");
    repo.checkout = repo.root.join("moved");
    repo.run_shell("cp -a . ../copy");
    let copy = repo.run_gbfleet("until --repo ../copy -- false");
    assert_contains!(copy.stderr, "may hold unsaved work of the repository that this one was copied from");
    repo.create_marker("finish");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs().len(), 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", "file"), "original\n");
}
