//! User intervention in a shared wave.

use crate::{
    assert_contains,
    support::{
        ClusterFixture, Database, Fixture,
        ItemState::{InReview, Landed},
        Reason, RunningProcess, wait_until,
    },
};

const CHAIN: &str = "- [ ] A1 One\n- [ ] A2 Two\n- [ ] A3 Three\n";

/// Returns when A1 has landed and A2 waits for `go`, with the wave branch checked out in the user's clone.
fn start_wave_with_one_landing(flags: &str) -> (ClusterFixture, RunningProcess) {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_backlog(CHAIN));
    cluster.set_script("A2.build", "mark second; await go; touch A2.txt");
    let ann = cluster.start_wave_on("ann", flags);
    cluster.wait_for_marker("second");
    cluster.run_shell("git fetch -q; git switch -q gbfleet/wave");
    (cluster, ann)
}

#[test]
fn removed_or_reverted_landing_ends_the_wave() {
    for (command, expected, landing_count) in [
        ("git push -qf origin main:gbfleet/wave", "deleted or rewritten", 0),
        ("git revert --no-edit HEAD; git push -q", "was reverted", 1),
    ] {
        let (cluster, ann) = start_wave_with_one_landing("");
        cluster.run_shell(command);
        cluster.create_marker("go");
        assert_contains!(ann.wait_for_exit().expect_config_error(), expected);
        assert_eq!(cluster.list_remote_landings().len(), landing_count);
        cluster.run_wave_on("bob", "").assert_exit(Reason::Idle, 0);
        assert_contains!(cluster.run_remote_git("ls-tree --name-only gbfleet/wave"), "A1.txt", "A2.txt", "A3.txt");
    }
}

#[test]
fn failing_commit_on_a_shared_wave_branch_costs_no_attempt() {
    let (cluster, ann) = start_wave_with_one_landing("--verify 'test ! -e broken'");
    cluster.run_shell("touch broken; git add broken; git commit -qm Oops; git push -q");
    cluster.create_marker("go");
    assert_eq!(ann.wait_for_exit().assert_exit(Reason::BaseFailing, 1).get_outcome("A2"), (InReview, 1));
}

#[test]
fn failing_commit_on_a_local_wave_branch_costs_no_attempt() {
    let repo = Fixture::with_backlog(CHAIN);
    repo.set_script("A2.build", "mark second; await go; touch A2.txt");
    let wave = repo.start_wave("--verify 'test ! -e broken'");
    repo.wait_for_marker("second");
    repo.run_shell("git worktree add -q ../w gbfleet/wave; cd ../w; touch broken; git add broken; git commit -qm Oops");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::BaseFailing, 1).get_outcome("A2"), (InReview, 1));
}

#[test]
fn rejected_push_ends_the_wave() {
    let (cluster, ann) = start_wave_with_one_landing("--no-review");
    let hook = cluster.install_program("hook", "#!/bin/sh\n! grep -q gbfleet/wave\n");
    cluster.run_shell(&format!("cp {} ../remote.git/hooks/pre-receive", hook.display()));
    cluster.create_marker("go");
    assert_contains!(ann.wait_for_exit().expect_config_error(), "Let this machine push to gbfleet/wave");
    assert_eq!(cluster.run_remote_git("cat-file -t gb/wave-A2:A2.txt"), "blob");
}

#[test]
fn late_machine_merges_the_base_that_its_items_need() {
    let (cluster, ann) = start_wave_with_one_landing("--no-review");
    cluster.run_shell(
        "git switch -q main; echo lib >lib.txt; printf -- '- [x] B1 Lib\n- [ ] B2 Use it\n  - after: B1\n' >>BACKLOG.md
             git add -A; git commit -qm Lib; git push -q origin main; git -C ../bob pull -q",
    );
    cluster.set_script("B2.build", "cp lib.txt B2.txt; mark go");
    cluster.run_wave_on("bob", "--no-review").assert_exit(Reason::Idle, 0);
    ann.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_remote_landings(), ["A1", "A2", "A3", "B2"]);
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:B2.txt"), "lib");
}

#[test]
fn user_commit_on_a_running_item_branch_is_kept() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.set_script("A1.build", "touch one; await pushed; touch two; await go");
    let mut ann = cluster.start_wave_on("ann", "--lease 2s");
    cluster.wait_for_push("gb/wave-A1", "one");
    cluster
        .run_shell("git fetch -q; git switch -q gb/wave-A1; touch fix; git add fix; git commit -qm Fix; git push -q");
    cluster.create_marker("pushed");
    ann.wait_for_stderr("are not in its work, and are on gb-aside/wave-A1-");
    cluster.create_marker("go");
    ann.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(
        cluster.run_remote_git(&format!("branch --contains {}", cluster.run_git("rev-parse HEAD"))),
        "gb-aside/wave-A1-"
    );
}

#[test]
fn stopped_item_is_held_on_every_machine_until_the_next_round() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.set_script("A1.build", "touch half; mark began; await go");
    let ann = cluster.start_wave_on("ann", "");
    cluster.wait_for_marker("began");
    let mut bob = cluster.start_wave_on("bob", "");
    bob.wait_for_stderr("beside 1 other supervisor");
    assert_eq!(cluster.run_gbfleet("stop A1 --repo ../ann").exit_code, 0);
    [ann, bob].into_iter().for_each(|wave| {
        assert_contains!(wave.wait_for_exit().assert_exit(Reason::Stuck, 1).get_detail(), "stopped on request")
    });
    cluster.create_marker("go");
    assert_eq!(cluster.run_wave_on("bob", "").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn item_landed_with_newer_text_is_not_rebuilt_with_older_text() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.set_script("A1.build", "mark began; await go; touch A1.txt");
    let ann = cluster.start_wave_on("ann", "--no-review");
    cluster.wait_for_marker("began");
    let mut bob = cluster.start_wave_on("bob", "--no-review");
    bob.wait_for_stderr("beside 1 other supervisor");
    cluster.run_shell("echo '  In blue.' >>../ann/BACKLOG.md");
    wait_until("the new text", || cluster.read_output_file("A1.build.1.prompt").contains("In blue."));
    cluster.create_marker("go");
    ann.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(bob.wait_for_exit().assert_exit(Reason::IdleWithWaits, 0).get_detail(), "with text that differs");
    assert_eq!(cluster.list_remote_landings(), ["A1"]);
}

#[test]
fn untracked_backlog_is_marked_done_on_any_machine_after_the_merge() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_files(&[("shared.txt", "")]));
    cluster.run_shell("for name in ann bob; do echo '- [ ] A1 One' >../$name/BACKLOG.md; done");
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    cluster.run_shell("git fetch -q; git push -q origin origin/gbfleet/wave:main; git -C ../bob pull -q");
    assert_eq!(cluster.run_wave_on("bob", "").assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_eq!(cluster.run_shell("cat ../bob/BACKLOG.md"), "- [x] A1 One\n");
}

#[test]
fn item_parked_before_sharing_is_parked_on_every_machine() {
    let mut cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.set_script("A1.build", "test -e $OUT/repaired && touch A1.txt");
    let url = cluster.repo.environment.remove("GBFLEET_LEDGER").unwrap();
    cluster.run_wave_on("ann", "").assert_exit(Reason::Stuck, 1);
    cluster.repo.environment.insert("GBFLEET_LEDGER".into(), url);
    ["ann", "bob"].iter().for_each(|machine| {
        assert_eq!(cluster.run_wave_on(machine, "").assert_exit(Reason::Stuck, 1).report().spawned, 0)
    });
    assert_contains!(cluster.run_gbfleet(&format!("say A1 ghp_{}", "a1".repeat(18))).stderr, "contains a credential");
    assert_eq!(cluster.run_gbfleet("retry A1").exit_code, 0);
    cluster.create_marker("repaired");
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
}

#[test]
fn shallow_clone_error_suggests_unshallow() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(1));
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    cluster.run_shell("git commit -q --allow-empty -m Later; git push -q origin main; git clone -q --depth 1 file://$PWD/../remote.git ../di");
    assert_contains!(cluster.run_wave_on("di", "").expect_config_error(), "git fetch --unshallow");
}
