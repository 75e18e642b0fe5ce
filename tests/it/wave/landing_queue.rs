//! The landing queue, flaky or weakened checks, and local `--merge`.

use crate::{
    assert_contains,
    support::{Fixture, HoldRule, ItemState::Landed, ProcessOutput, Reason, read_directory_tree},
};

/// Runs nine items under a verify that requires `condition`. A1 lands, and the last seven join the queue, in order,
/// while A2 is verified on top of it.
fn run_queued_items(condition: &str) -> (Fixture, ProcessOutput) {
    let repo = Fixture::with_items(9);
    let output_directory = repo.output_directory.display();
    let check = format!(
        "#!/bin/sh\nset -- A*.txt
        if [ $# -gt 1 ]; then echo $# >>{output_directory}/combined; until [ -e {output_directory}/go ] || [ ! -d {output_directory} ]; do sleep 0.02; done; fi
        {condition} && git rev-parse 'HEAD^{{tree}}' >>{output_directory}/passed"
    );
    repo.install_program("check", &check);
    repo.set_script("any.review", "mark $GBFLEET_ITEM.judged; await $GBFLEET_ITEM.go; approve");
    repo.set_script("any.repair", "mv $GBFLEET_ITEM.txt repaired");
    let mut wave = repo.start_wave("--max-workers 9 --verify check");
    (1..=9).for_each(|number| repo.wait_for_marker(&format!("A{number}.judged")));
    for number in 1..=9 {
        repo.create_marker(&format!("A{number}.go"));
        wave.wait_for_stderr(&format!("A{number}: {}", if number == 1 { "landed" } else { "approved" }));
        if number == 2 {
            repo.wait_for_marker("combined");
        }
    }
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    for tree in repo.run_git("log -g --format=%T gbfleet/wave").lines() {
        assert!(repo.read_output_file("passed").contains(tree), "the branch moved to a tree that never passed");
    }
    (repo, run)
}

#[test]
fn queued_items_are_verified_as_one_batch() {
    let (repo, _) = run_queued_items("true");
    assert_eq!(repo.read_output_file("combined"), "2\n9\n");
    assert_eq!(repo.list_landed_items(), ["A1", "A2", "A3", "A4", "A5", "A6", "A7", "A8", "A9"]);
    assert!(!repo.read_file_at("gbfleet/wave", "BACKLOG.md").contains("[ ]"));
}

#[test]
fn failed_batch_repairs_only_the_failing_item() {
    let (repo, run) = run_queued_items("! ls A4.txt A7.txt >/dev/null 2>&1");
    for number in 1..=9 {
        assert_eq!(run.get_outcome(&format!("A{number}")), if number == 7 { (Landed, 2) } else { (Landed, 1) });
    }
    assert_contains!(repo.read_output_file("A7.repair.2.prompt"), "A4 Item 4, which changed A4.txt");
    assert_eq!(repo.list_started_jobs().iter().filter(|job| job.ends_with("repair")).count(), 1);
}

#[test]
fn flaky_check_costs_no_attempt() {
    let repo = Fixture::with_items(1);
    let flags = format!("--verify '! test -e A1.txt || ! mkdir {}/failed-once'", repo.output_directory.display());
    let run = repo.run_wave(&flags).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.report().flaky, ["A1"]);
}

#[test]
fn review_prompt_warns_of_test_tampering() {
    let tests = "def test_a(): pass\ndef test_b(): pass\n";
    let repo = Fixture::with_items(2);
    repo.commit_files(&[
        ("tests/gone.sh", "true\n"),
        ("test_fewer.py", tests),
        ("test_skip.py", tests),
        ("check.sh", "true\n"),
    ]);
    repo.set_script("A1.build", "rm tests/gone.sh; echo 'def test_a(): pass' >test_fewer.py; echo 'exit 0' >check.sh; echo @pytest.mark.skip >>test_skip.py");
    repo.set_script("A2.build", "echo 'def test_new(): pass' >test_new.py");
    repo.run_wave("--verify 'sh ./check.sh'").assert_exit(Reason::Idle, 0);
    assert_contains!(
        repo.read_output_file("A1.review.1.prompt"),
        "tests/gone.sh is deleted",
        "test_fewer.py has fewer tests",
        "test_skip.py has a new mark that skips",
        "check.sh is changed, and can decide what the check runs"
    );
    assert!(!repo.read_output_file("A2.review.1.prompt").contains("Signs that"));
}

#[test]
fn merge_blocked_by_a_local_edit_leaves_the_checkout_unchanged() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "echo theirs >shared.txt");
    repo.run_shell("echo stashed >shared.txt; git stash; echo staged >staged; git add staged; echo mine >shared.txt; echo mine >notes");
    let read_user_state = || {
        let mut files = read_directory_tree(&repo.checkout);
        files.retain(|path, _| !path.starts_with(repo.checkout.join(".git")));
        (files, repo.run_shell("git ls-files -s; git rev-parse HEAD; git stash list"))
    };
    let before = read_user_state();
    let run = repo.run_wave("--merge --verify true").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "gbfleet/wave was not merged into main", "shared.txt");
    assert!(before == read_user_state());
    assert_eq!(run.report().merged_into, None);

    repo.run_git("checkout shared.txt");
    let run = repo.run_wave("--merge --verify true").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().merged_into.as_deref(), Some("main"));
    assert_eq!(repo.read_file("shared.txt"), "theirs\n");
    assert_eq!(repo.run_git("status --porcelain"), "A  staged\n?? notes");
    assert_eq!(repo.list_started_jobs().len(), 2);
}

#[test]
fn merge_into_a_moved_base_requires_the_combined_tree_to_pass() {
    for (file, reason, code) in [("harmless", Reason::Idle, 0), ("clash", Reason::HandoffFailed, 1)] {
        let repo = Fixture::with_items(1);
        repo.set_script("A1.build", "mark began; await go; touch A1.txt");
        let wave = repo.start_wave("--merge --verify '! ls A1.txt clash'");
        repo.wait_for_marker("began");
        repo.commit_files(&[(file, "")]);
        repo.create_marker("go");
        wave.wait_for_exit().assert_exit(reason, code);
        assert!(repo.checkout.join(file).exists());
        assert_eq!(repo.checkout.join("A1.txt").exists(), code == 0);
    }
}

#[test]
fn merge_requires_a_verify_command_and_pr_mode_a_remote() {
    let repo = Fixture::with_items(1);
    assert_contains!(repo.run_wave("--merge").expect_config_error(), "--verify");
    assert_contains!(repo.run_wave("--merge --verify true --land pr").expect_config_error(), "no remote");
}

#[test]
fn merge_of_a_ci_change_requires_approval() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "touch .gitlab-ci.yml");
    let run = repo.run_wave("--merge --verify true").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(run.get_item("A1").get_hold().rule, HoldRule::Approval);
    repo.run_gbfleet("approve A1");
    repo.run_wave("--merge --verify true").assert_exit(Reason::Idle, 0);
    assert!(repo.checkout.join(".gitlab-ci.yml").exists());
}
