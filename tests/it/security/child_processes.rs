//! The environment of a child process, and the termination of its process tree.

use std::{collections::BTreeSet, process::Stdio};

use nix::sys::signal::Signal;

use crate::{
    assert_contains,
    support::{
        Fixture, GBFLEET,
        ItemState::{Landed, Open},
        Reason, RunningProcess, wait_until,
    },
};

/// Starts a background job, a double fork in its own session, and a process that ignores SIGTERM.
const BACKGROUND_PROCESSES_SCRIPT: &str = r#"
    sleep 600 & echo $! >"$OUT/plain"
    (setsid sh -c 'echo $$ >"$0/forked"; exec sleep 600' "$OUT" &)
    sh -c 'trap "" TERM; echo $$ >"$0/ignores_term"; exec sleep 600' "$OUT" &
    until [ -s "$OUT/forked" ] && [ -s "$OUT/ignores_term" ]; do sleep 0.02; done
    touch edit; echo $PPID >"$OUT/keeper"; mark spawned"#;

fn list_surviving_processes(repo: &Fixture) -> Vec<&'static str> {
    ["plain", "forked", "ignores_term"].into_iter().filter(|file_name| repo.is_process_alive(file_name)).collect()
}

#[test]
fn child_gets_only_allowed_environment_variables() {
    let mut repo = Fixture::with_items(1);
    for name in [
        "GH_TOKEN",
        "SSH_AUTH_SOCK",
        "GBFLEET_API_KEY",
        "CODEX_API_KEY",
        "ANTHROPIC_API_KEY",
        "PASSED",
        "LC_ALL",
        "CARGO_TARGET_DIR",
    ] {
        repo.environment.insert(name.into(), if name == "LC_ALL" { "C" } else { "decoy-value" }.into());
    }
    repo.set_script("A1.build", "env >\"$OUT/build\"; touch a; emit_result 1 Done");
    let run = repo
        .run_claude_wave(&format!(
            "--no-review --pass-env PASSED --verify 'env >{}/verify'",
            repo.output_directory.display()
        ))
        .assert_exit(Reason::Idle, 0);
    let list_decoy_variables = |file_name: &str| {
        repo.read_output_file(file_name)
            .lines()
            .filter_map(|line| line.strip_suffix("=decoy-value"))
            .map(String::from)
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(list_decoy_variables("build"), ["ANTHROPIC_API_KEY".into(), "PASSED".into()].into());
    assert_eq!(list_decoy_variables("verify"), ["PASSED".into()].into());
    assert_contains!(
        repo.read_output_file("build"),
        "LC_ALL=C",
        "GBFLEET_ITEM=A1",
        "GBFLEET_STEP=build",
        "GBFLEET_ATTEMPT=1",
        "GBFLEET_SLOT=2"
    );
    assert!(!run.stderr.contains("decoy-value"));
    assert_eq!(repo.run_shell(&format!("grep -rl decoy-value .git {} || true", repo.find_workspace().display())), "");
}

#[test]
fn stubbed_deployment_commands_are_reported() {
    let repo = Fixture::with_items(1);
    for name in ["kubectl", "psql", "ssh"] {
        repo.install_program(name, "#!/bin/sh\necho real\n");
    }
    repo.set_script(
        "A1.build",
        "for tool in kubectl psql ssh; do $tool --token secret; echo $tool $?; done >A1.txt 2>\"$OUT/said\"",
    );
    let run = repo.run_wave("--allow psql --deny ssh --deny psql --verify '! kubectl'").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "kubectl 126\nreal\npsql 0\nssh 126\n");
    assert_contains!(repo.read_output_file("said"), "gbfleet refused to run kubectl", "--allow kubectl");
    assert_eq!(run.get_item("A1").refused_commands, ["kubectl", "ssh"]);
}

#[test]
fn each_slot_gets_ten_unused_ports() {
    let first = Fixture::with_items(1);
    first.set_script("A1.build", "echo $GBFLEET_PORT >A1.txt");
    first.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    let used_port: u16 = first.read_file_at("gbfleet/wave", "A1.txt").trim().parse().unwrap();
    let _listener = std::net::TcpListener::bind(("127.0.0.1", used_port + 7)).unwrap();

    let repo = Fixture::with_items(3);
    repo.set_script(
        "any.build",
        "echo $GBFLEET_PORT >$GBFLEET_ITEM.txt; mark $GBFLEET_ITEM; await A1; await A2; await A3",
    );
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    let first_ports = ["A1", "A2", "A3"]
        .map(|id| repo.read_file_at("gbfleet/wave", &format!("{id}.txt")).trim().parse::<u16>().unwrap());
    let ports: BTreeSet<u16> = first_ports.iter().flat_map(|&first| first..first + 10).collect();
    assert_eq!(ports.len(), 30);
    assert!(!ports.contains(&(used_port + 7)));
}

#[test]
#[cfg(target_os = "linux")]
fn background_processes_are_killed_before_verify() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", BACKGROUND_PROCESSES_SCRIPT);
    let verify = format!("! test -e edit || ! ps -p $(cat {}/ignores_term)", repo.output_directory.display());
    let run = repo.run_wave(&format!("--no-review --verify '{verify}'")).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(list_surviving_processes(&repo), [""; 0]);
}

#[test]
#[cfg(target_os = "linux")]
fn wall_clock_kills_the_process_tree_without_a_supervisor() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", &format!("{BACKGROUND_PROCESSES_SCRIPT}; hang"));
    let wave = repo.start_wave("--child-wall-clock 3s");
    repo.wait_for_marker("spawned");
    wave.kill_and_wait();
    wait_until("the keeper's exit", || !repo.is_process_alive("keeper"));
    assert_eq!(list_surviving_processes(&repo), [""; 0]);
}

#[test]
#[cfg(target_os = "linux")]
fn killed_keeper_cleanup_kills_only_its_process_tree() {
    let repo = Fixture::with_items(1);
    let mut unrelated_process =
        repo.create_command("sleep").arg("600").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    repo.set_script("A1.build.1", &format!("{BACKGROUND_PROCESSES_SCRIPT}; hang"));
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("spawned");
    repo.kill_process("keeper");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
    assert_eq!(list_surviving_processes(&repo), [""; 0]);
    assert_eq!(unrelated_process.try_wait().unwrap(), None);
    unrelated_process.kill().and_then(|()| unrelated_process.wait()).unwrap();
}

#[test]
fn cli_that_hangs_after_its_result_still_lands() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "touch a; emit_result 5 Done; hang");
    assert_eq!(repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn child_blocks_on_neither_supervisor_stdin_nor_a_long_prompt() {
    let repo = Fixture::with_backlog(&format!("- [ ] A1 Long\n  {}\n", "words ".repeat(35_000)));
    let mut command = repo.create_command(GBFLEET);
    command.args(["until", "--no-review", "--verify", "cat", "--", "touch", "a"]).stdin(Stdio::piped());
    RunningProcess::new(&mut command).wait_for_exit().assert_exit(Reason::Idle, 0);
}

#[test]
fn signals_ignored_by_the_supervisor_are_reset_for_children() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "mark began; await go; for signal in INT HUP; do sh -c \"kill -$signal \\$\\$; echo survived\"; done >A1.txt; true");
    let wave = RunningProcess::new(repo.create_command("sh").args([
        "-c",
        "trap '' INT HUP; exec \"$0\" until \"$1\" --no-review -- worker",
        GBFLEET,
        &repo.format_writable_flag(),
    ]));
    repo.wait_for_marker("began");
    wave.send_signal(Signal::SIGHUP);
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "");
}

#[test]
fn result_is_read_after_output_exceeds_the_log_limit() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        "echo first; head -c 300000000 /dev/zero; printf '\\n\\377\\376\\n'; touch a; emit_result 42 Done",
    );
    assert_eq!(repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0).report().spend.tokens, 42);
    let log = format!("{}/logs/*/*-A1-build/stdout.log", repo.find_workspace().display());
    assert!(repo.run_shell(&format!("cat {log} | wc -c")).trim().parse::<u64>().unwrap() <= 256 << 20);
    assert_contains!(repo.run_shell(&format!("head -n 1 {log}; tail -n 1 {log}")), "first", "Done");
}

#[test]
fn second_supervisor_is_locked_out() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "mark began; await go; touch a");
    let wave = repo.start_wave("");
    repo.wait_for_marker("began");
    assert_contains!(repo.run_wave("").assert_exit(Reason::Locked, 3).get_detail(), &wave.pid().to_string());
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
}

#[test]
fn launch_failure_costs_no_attempt() {
    let repo = Fixture::with_items(2);
    repo.install_program("worker", "#!/no/such/interpreter\n");
    let run = repo.run_wave("").assert_exit(Reason::Config, 2);
    assert_contains!(run.get_detail(), "could not be started");
    assert_eq!(["A1", "A2"].map(|id| run.get_item(id).attempts), [0, 0]);
}

#[test]
fn worker_that_crashes_on_every_item_costs_no_attempt() {
    let repo = Fixture::with_items(6);
    repo.set_script("any.build", "echo 'error: unknown option' >&2; exit 1");
    let run = repo.run_wave("--max-workers 2").assert_exit(Reason::Config, 2);
    assert_contains!(run.get_detail(), "unknown option");
    assert_eq!(["A1", "A2", "A3", "A6"].map(|id| run.get_outcome(id)), [(Open, 0); 4]);
}

#[test]
fn sigint_kills_the_process_tree() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", &format!("{BACKGROUND_PROCESSES_SCRIPT}; hang"));
    let mut wave = repo.start_wave("");
    repo.wait_for_marker("spawned");
    wave.send_signal(Signal::SIGINT);
    wave.wait_for_stderr("stopped by signal");
    wave.send_signal(Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    assert_eq!(list_surviving_processes(&repo), [""; 0]);
}

#[test]
fn process_that_reuses_a_keeper_pid_is_not_signalled() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "if [ ! -e edit ]; then touch edit; echo $PPID >$OUT/keeper; mark began; hang; fi");
    repo.set_script("stranger.build", "hang");
    let mut unrelated_process = repo.create_command("worker");
    unrelated_process
        .env("GBFLEET_ITEM", "stranger")
        .env("GBFLEET_STEP", "build")
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut unrelated_process = unrelated_process.spawn().unwrap();
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    repo.kill_process("keeper");
    // The journal is the only record that holds a process id.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        sqlx::any::install_default_drivers();
        let url = format!("sqlite://{}/.git/gbfleet/ledger.db", repo.checkout.display());
        let mut ledger = <sqlx::AnyConnection as sqlx::Connection>::connect(&url).await.unwrap();
        let update_pid = sqlx::query("UPDATE journal SET entry = json_replace(entry, '$.launch.pid', $1)");
        update_pid.bind(i64::from(unrelated_process.id())).execute(&mut ledger).await.unwrap();
    });
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(unrelated_process.try_wait().unwrap(), None);
    unrelated_process.kill().and_then(|()| unrelated_process.wait()).unwrap();
}

#[test]
fn agent_that_loops_on_a_stub_is_parked_after_three_timeouts() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "while :; do gh pr merge; sleep 0.1; done");
    let run = repo.run_wave("--child-wall-clock 1").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_item("A1").refused_commands, ["gh"]);
    repo.run_wave("--child-wall-clock 1").assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_started_jobs().len(), 3);
}
