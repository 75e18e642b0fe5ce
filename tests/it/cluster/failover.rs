//! Failover in a shared wave whose supervisors are terminated, killed, suspended or disconnected.

use nix::sys::signal::Signal;

use crate::{
    assert_contains, on_both_databases,
    support::{ClusterFixture, Database, Fixture, ItemState::Landed, Reason, RunningProcess, wait_until},
};

on_both_databases!(
    peer_resumes_from_the_checkpoint_of_a_killed_supervisor,
    sigterm_hands_the_item_over_immediately,
    restarted_supervisor_adopts_its_jobs_before_lease_expiry,
    checkpoint_excludes_secrets_without_modifying_the_worktree,
    resumed_supervisor_with_an_expired_lease_lands_nothing,
    in_flight_push_is_rejected_after_a_takeover,
);

/// Appends the machine's name. On the machine `ann`, the build then waits for the marker `go`.
const PAUSE_ON_ANN_SCRIPT: &str = "machine >>$GBFLEET_ITEM.txt; if [ $(machine) = ann ]; then mark half; await go; fi";
/// Short enough for a test to wait for its expiry, and long enough for a busy machine to renew it.
const LEASE_FLAG: &str = "--lease 6s";

fn start_paused_build(database: Database, flags: &str) -> (ClusterFixture, RunningProcess) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(1));
    cluster.set_script("any.build", PAUSE_ON_ANN_SCRIPT);
    let ann = cluster.start_wave_on("ann", flags);
    cluster.wait_for_marker("half");
    (cluster, ann)
}

/// Suspends `supervisor` between writes, because a process suspended during an SQLite write blocks all others.
fn suspend_supervisor(cluster: &ClusterFixture, supervisor: &RunningProcess) {
    wait_until("a moment between writes", || {
        supervisor.send_signal(Signal::SIGSTOP);
        let is_writable = cluster.run_gbfleet("retry A1").stderr.contains("in progress on");
        if !is_writable {
            supervisor.send_signal(Signal::SIGCONT);
        }
        is_writable
    });
}

fn peer_resumes_from_the_checkpoint_of_a_killed_supervisor(database: Database) {
    let (cluster, ann) = start_paused_build(database, &format!("{LEASE_FLAG} --round night"));
    cluster.wait_for_push("gb/wave-A1", "A1.txt");
    ann.kill_and_wait();
    wait_until("the expiry of the lease", || cluster.run_gbfleet("say A1 'Mind the gap'").exit_code == 0);
    assert_eq!(cluster.run_gbfleet("until --dry-run --repo ../bob").json["would_delegate"][0], "A1");
    let bob = cluster.run_wave_on("bob", "--round night").assert_exit(Reason::Idle, 0);
    assert_contains!(bob.stderr, ":ann expired; its claims are released");
    assert_contains!(cluster.read_output_file("A1.build.1.prompt"), "Mind the gap");
    assert_eq!(bob.get_outcome("A1"), (Landed, 1));
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "ann\nbob");
    // The final usage of the lost job is unknown, so its whole token reservation counts.
    let machines = &cluster.run_gbfleet("status --json").json["machines"];
    assert_eq!(machines[0]["state"], "lost");
    assert_eq!(bob.report().tokens_elsewhere, Some(1_000_000));
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_remote_landings(), ["A1"]);
}

fn sigterm_hands_the_item_over_immediately(database: Database) {
    let (cluster, ann) = start_paused_build(database, "--lease 1h");
    let mut bob = cluster.start_wave_on("bob", "");
    bob.wait_for_stderr("beside 1 other supervisor");
    ann.send_signal(Signal::SIGTERM);
    ann.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_eq!(bob.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "ann\nbob");
}

fn restarted_supervisor_adopts_its_jobs_before_lease_expiry(database: Database) {
    let (cluster, ann) = start_paused_build(database, "--lease 1h");
    let mut bob = cluster.start_wave_on("bob", "");
    bob.wait_for_stderr("beside 1 other supervisor");
    ann.kill_and_wait();
    let mut ann = cluster.start_wave_on("ann", "");
    ann.wait_for_stderr("beside 1 other supervisor");
    cluster.create_marker("go");
    _ = [ann, bob].map(|wave| wave.wait_for_exit().assert_exit(Reason::Idle, 0));
    assert_eq!(cluster.list_started_jobs().len(), 2);
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "ann");
}

fn checkpoint_excludes_secrets_without_modifying_the_worktree(database: Database) {
    let mut cluster = ClusterFixture::new(database, Fixture::with_items(1));
    cluster.repo.environment.insert("DEPLOY_TOKEN".into(), "tok-5e1f88c2d7".into());
    let build = "echo $DEPLOY_TOKEN >leak; git init -q inner; touch inner/file; await warned; rm leak; touch safe
                 await go; test -d inner/.git && test -z \"$(git diff --cached)\"";
    cluster.set_script("A1.build", build);
    let mut ann = cluster.start_wave_on("ann", &format!("{LEASE_FLAG} --pass-env DEPLOY_TOKEN"));
    ann.wait_for_stderr("has no checkpoint: leak holds the value of DEPLOY_TOKEN");
    cluster.create_marker("warned");
    cluster.wait_for_push("gb/wave-A1", "safe");
    assert_eq!(cluster.run_remote_git("ls-tree --name-only gb/wave-A1"), "BACKLOG.md\nsafe\nshared.txt");
    cluster.create_marker("go");
    assert_eq!(ann.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert!(!cluster.run_remote_git("cat-file --batch-all-objects --batch").contains("tok-5e1f88c2d7"));
}

fn resumed_supervisor_with_an_expired_lease_lands_nothing(database: Database) {
    let (cluster, ann) = start_paused_build(database, &format!("{LEASE_FLAG} --no-review"));
    suspend_supervisor(&cluster, &ann);
    cluster.create_marker("go");
    cluster.set_script("A1.review", "mark judging; await ann-has-ended; approve");
    let bob = cluster.start_wave_on("bob", "");
    cluster.wait_for_marker("judging");
    ann.send_signal(Signal::SIGCONT);
    assert_contains!(
        ann.wait_for_exit().assert_exit(Reason::Unreachable, 1).get_detail(),
        "another supervisor revoked it"
    );
    assert!(cluster.list_remote_landings().is_empty());
    cluster.create_marker("ann-has-ended");
    bob.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "bob");
    assert_eq!(cluster.list_remote_landings(), ["A1"]);
    assert_eq!(cluster.run_git("-C ../ann show gb/wave-A1:A1.txt"), "ann");
}

fn in_flight_push_is_rejected_after_a_takeover(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_items(1));
    let hook = format!(
        "#!/bin/sh\nread -r old new ref\ngit log -1 $new | grep -q 'Gbfleet-Item:' && mkdir {out}/pushing || exit 0\n\
         until [ -e {out}/let-through ] || [ ! -d {out} ]; do sleep 0.02; done\n",
        out = cluster.output_directory.display()
    );
    cluster
        .run_shell(&format!("cp {} ../remote.git/hooks/pre-receive", cluster.install_program("hook", &hook).display()));
    cluster
        .set_script("A1.build", "machine >A1.txt; if [ $(machine) = bob ]; then mark taken; await ann-has-ended; fi");
    let ann = cluster.start_wave_on("ann", LEASE_FLAG);
    cluster.wait_for_marker("pushing");
    suspend_supervisor(&cluster, &ann);
    let bob = cluster.start_wave_on("bob", "");
    cluster.wait_for_marker("taken");
    cluster.create_marker("let-through");
    ann.send_signal(Signal::SIGCONT);
    ann.wait_for_exit().assert_exit(Reason::Unreachable, 1);
    assert!(cluster.list_remote_landings().is_empty());
    cluster.create_marker("ann-has-ended");
    bob.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_remote_landings(), ["A1"]);
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "bob");
}

#[test]
#[ignore = "needs Postgres"]
fn database_restart_stops_no_job() {
    let mut cluster = ClusterFixture::new(Database::Postgres, Fixture::with_items(4));
    cluster.set_script("any.build", "mark $(machine); await go; touch $GBFLEET_ITEM.txt; mark $(machine)-built");
    let waves = ["ann", "bob"].map(|machine| cluster.start_wave_on(machine, "--max-workers 1"));
    ["ann", "bob"].iter().for_each(|machine| cluster.wait_for_marker(machine));
    cluster.postgres.as_mut().unwrap().crash_server();
    cluster.create_marker("go");
    wait_until("both reviews", || cluster.list_started_jobs().len() == 4);
    assert!(cluster.list_remote_landings().is_empty());
    cluster.postgres.as_mut().unwrap().start_server();
    _ = waves.map(|wave| wave.wait_for_exit().assert_exit(Reason::Idle, 0));
    assert_eq!(cluster.list_remote_landings().len(), 4);
    assert_eq!(cluster.list_started_jobs().len(), 8);
}

#[test]
#[ignore = "needs Postgres"]
fn long_database_outage_ends_the_wave_with_its_work_pushed() {
    let (mut cluster, ann) = start_paused_build(Database::Postgres, "--lease 2s");
    cluster.postgres.as_mut().unwrap().crash_server();
    assert_contains!(
        ann.wait_for_exit().assert_exit(Reason::Unreachable, 1).get_detail(),
        "connection to the shared ledger failed"
    );
    let aside_branch =
        cluster.list_remote_branches().into_iter().find(|branch| branch.starts_with("gb-aside/wave-A1-")).unwrap();
    assert_eq!(cluster.run_remote_git(&format!("show {aside_branch}:A1.txt")), "ann");
    cluster.postgres.as_mut().unwrap().start_server();
    cluster.create_marker("go");
    cluster.run_wave_on("ann", "").assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.run_remote_git("show gbfleet/wave:A1.txt"), "ann\nann");
}

#[test]
#[ignore = "needs Postgres"]
fn unresponsive_connections_are_replaced() {
    let (cluster, ann) = start_paused_build(Database::Postgres, "--lease 32s");
    let idle_backends_query =
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND state = 'idle'";
    let backends = cluster.postgres.as_ref().unwrap().run_query(idle_backends_query).replace('\n', " ");
    cluster.run_shell(&format!("kill -STOP {backends}"));
    cluster.create_marker("go");
    let run = ann.wait_for_exit();
    cluster.run_shell(&format!("kill -CONT {backends}"));
    run.assert_exit(Reason::Idle, 0);
}

#[test]
fn unreachable_remote_is_tried_once_at_shutdown() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(3));
    cluster.set_script("any.build", "touch half; mark $GBFLEET_ITEM; hang");
    let ann = cluster.start_wave_on("ann", "");
    ["A1", "A2", "A3"].iter().for_each(|item| cluster.wait_for_marker(item));
    cluster.run_shell("mv ../remote.git ../away.git");
    ann.send_signal(Signal::SIGTERM);
    let stderr = ann.wait_for_exit().assert_exit(Reason::Interrupted, 143).stderr;
    assert_eq!(
        ["not pushed: git push", "not pushed: remote origin is unreachable"]
            .map(|message| stderr.matches(message).count()),
        [1, 2]
    );
}
