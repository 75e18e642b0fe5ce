//! Limits while the supervisor is suspended, blocked on its output or killed.
#![cfg(target_os = "linux")]

use std::{
    io::{BufRead, BufReader, PipeReader, PipeWriter, Write},
    path::PathBuf,
    process::{Child, Stdio},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use walkdir::os::unix::FileTypeExt;

use crate::{
    assert_contains, on_both_databases,
    support::{
        ClusterFixture, Database, Fixture, GBFLEET, ItemState::Landed, McpClient, Reason, Report, RunningProcess,
        wait_until,
    },
};

const UNREVIEWED_WAVE: &str = "until --adapter claude --binary worker --no-review";
/// Edits a file, waits for the mark `go`, and then uses 20,000 tokens every 50 ms.
const RUNAWAY_SCRIPT: &str = r#"echo edit >a; echo $$ >"$OUT/agent"; mark began; await go
    n=0; while [ -d "$OUT" ]; do n=$((n + 1)); emit_usage m$n 20000; sleep 0.05; done"#;
/// Far above the count that a keeper forwards, and far below the 17 million at which its message FIFO is full.
const MAX_RUNAWAY_TOKENS: u64 = 3_000_000;
/// A background process, and an orphan with its own session, no environment and SIGTERM ignored.
const PROCESS_TREE_SCRIPT: &str = r#"sleep 600 & echo $! >"$OUT/background"
    (env -i setsid sh -c 'trap "" TERM; echo $$ >"$0/daemon"; exec sleep 600' "$OUT" &)
    until [ -s "$OUT/daemon" ]; do sleep 0.02; done
    echo edit >a; echo $$ >"$OUT/agent"; echo $PPID >"$OUT/keeper"; mark began; hang"#;

fn create_repo(build_script: &str) -> Fixture {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", build_script);
    repo
}

fn create_full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    while writer.write(b"\n").is_ok() {}
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    (reader, writer)
}

fn spawn_wave(repo: &Fixture, flags: &str, stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Child {
    let arguments = format!("{UNREVIEWED_WAVE} {} {flags}", repo.format_writable_flag());
    repo.create_command(GBFLEET).args(arguments.split(' ')).stdout(stdout).stderr(stderr).spawn().unwrap()
}

fn read_report(wave: &mut Child) -> Report {
    serde_json::from_str(&BufReader::new(wave.stdout.take().unwrap()).lines().next().unwrap().unwrap()).unwrap()
}

fn wait_for_exit_code(mut wave: Child) -> Option<i32> {
    wait_until("the supervisor's exit", || wave.try_wait().unwrap().is_some());
    wave.wait().unwrap().code()
}

fn find_in_logs(repo: &Fixture, is_match: impl Fn(&walkdir::DirEntry) -> bool) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(repo.find_workspace().join("logs")).into_iter().flatten();
    entries.filter(is_match).map(walkdir::DirEntry::into_path).collect()
}

fn list_log_fifos(repo: &Fixture) -> Vec<PathBuf> {
    find_in_logs(repo, |entry| entry.file_type().is_fifo())
}

#[track_caller]
fn assert_stopped_at_budget(repo: &Fixture, report: &Report) {
    assert!((100_000..MAX_RUNAWAY_TOKENS).contains(&report.spend.tokens), "{report:?}");
    assert_eq!(report.reason, Reason::Budget);
    assert_eq!(repo.read_file_at("gb/wave-A1", "a"), "edit\n");
}

/// Suspends `wave` until the runaway job has exited, so that only the keeper can have enforced the budget.
#[track_caller]
fn assert_budget_holds_while_suspended(repo: &Fixture, wave: RunningProcess) {
    wave.send_signal(Signal::SIGSTOP);
    repo.create_marker("go");
    wait_until("the agent's exit", || !repo.is_process_alive("agent"));
    wave.send_signal(Signal::SIGCONT);
    assert_stopped_at_budget(repo, wave.wait_for_exit().report());
}

#[test]
fn hard_budget_holds_while_the_supervisor_is_suspended() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    let wave = repo.start_gbfleet(&format!("{UNREVIEWED_WAVE} --hard-budget 100k"));
    repo.wait_for_marker("began");
    assert_budget_holds_while_suspended(&repo, wave);
}

#[test]
fn lowered_hard_budget_holds_while_the_supervisor_is_suspended() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    let wave = repo.start_gbfleet(&format!("{UNREVIEWED_WAVE} --hard-budget 900M"));
    repo.wait_for_marker("began");
    assert_eq!(repo.run_gbfleet("set --budget 100k --hard-budget 100k").exit_code, 0);
    wait_until("the new token limit", || !find_in_logs(&repo, |entry| entry.file_name() == "ceiling.json").is_empty());
    assert_budget_holds_while_suspended(&repo, wave);
}

#[test]
fn job_over_its_share_lowers_the_token_limit_of_the_other_job() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await began; emit_usage m1 8000000; await go; touch a; emit_result 8000000 Done");
    repo.set_script("A2.build", "mark began; await go; touch b; emit_result 1 Done");
    let wave = repo.start_gbfleet(&format!("{UNREVIEWED_WAVE} --max-workers 2 --budget 10M --hard-budget 10M"));
    repo.wait_for_marker("began");
    let find_limit_files =
        || find_in_logs(&repo, |entry| entry.path().to_string_lossy().ends_with("A2-build/ceiling.json"));
    wait_until("the new token limit", || !find_limit_files().is_empty());
    assert_eq!(std::fs::read_to_string(&find_limit_files()[0]).unwrap(), "1000000");
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spawned, 2);
    assert_eq!(repo.list_landed_items().len(), 2);
}

#[test]
fn hard_budget_holds_and_no_progress_line_is_lost_while_stderr_is_full() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    repo.create_marker("go");
    let (reader, writer) = create_full_pipe();
    let mut wave = spawn_wave(&repo, "--hard-budget 100k", Stdio::piped(), writer);
    assert_stopped_at_budget(&repo, &read_report(&mut wave));
    assert_contains!(std::io::read_to_string(reader).unwrap(), "building on main", "the hard budget was reached");
    assert_eq!(wait_for_exit_code(wave), Some(1));
}

#[test]
fn deadline_ends_the_process_while_stderr_is_full() {
    let repo = create_repo("hang");
    let (_reader, writer) = create_full_pipe();
    let mut wave = spawn_wave(&repo, "--deadline 2s", Stdio::piped(), writer);
    assert_eq!(read_report(&mut wave).reason, Reason::Deadline);
    assert_eq!(wait_for_exit_code(wave), Some(1));
}

#[test]
fn sigterm_saves_the_work_and_ends_the_process_while_stdout_and_stderr_are_full() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    let (_reader, writer) = create_full_pipe();
    let wave = spawn_wave(&repo, "--max-workers 1", writer.try_clone().unwrap(), writer);
    repo.wait_for_marker("began");
    kill(Pid::from_raw(wave.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(wait_for_exit_code(wave), Some(143));
    assert_eq!(repo.read_file_at("gb/wave-A1", "a"), "edit\n");
}

#[test]
fn events_fifo_without_a_reader_does_not_block_the_wave() {
    let repo = Fixture::with_items(1);
    repo.run_shell("mkfifo ../events");
    let mut wave = repo.start_wave("--no-review --events ../events");
    wave.wait_for_stderr("A1: landed");
    assert_contains!(repo.run_shell("cat ../events"), "wave_started", "wave_ended");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
}

#[test]
fn process_tree_dies_when_supervisor_and_keeper_are_killed() {
    let repo = create_repo(PROCESS_TREE_SCRIPT);
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    repo.kill_process("keeper");
    wait_until("the tree's exit", || ["agent", "background", "daemon"].iter().all(|name| !repo.is_process_alive(name)));
    wait_until("the removal of the FIFOs", || list_log_fifos(&repo).is_empty());
    repo.set_script("A1.build", "touch b");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "a"), "edit\n");
}

#[test]
fn wall_clock_holds_when_the_keeper_is_suspended() {
    let repo = create_repo(r#"echo $$ >"$OUT/agent"; echo $PPID >"$OUT/keeper"; mark began; hang"#);
    let wave = repo.start_wave("--child-wall-clock 4s");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    kill(Pid::from_raw(repo.read_output_file("keeper").trim().parse().unwrap()), Signal::SIGSTOP).unwrap();
    wait_until("the agent's exit", || !repo.is_process_alive("agent"));
}

#[test]
fn finished_jobs_leave_no_fifo() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build.1", "exit 1");
    assert_eq!(repo.run_wave("--setup true --verify true").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
    assert!(find_in_logs(&repo, |entry| entry.file_name() == "exit.json").len() >= 5);
    assert_eq!(list_log_fifos(&repo), [] as [PathBuf; 0]);
}

#[test]
fn set_budget_keeps_an_explicit_hard_budget() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    let wave = repo.start_gbfleet(&format!("{UNREVIEWED_WAVE} --budget 50k --hard-budget 100k"));
    repo.wait_for_marker("began");
    assert_contains!(repo.run_gbfleet("set --budget 90k").stdout, "a budget of 90k and a hard stop at 100k");
    let rejected = repo.run_gbfleet("set --budget 50M");
    assert_contains!(rejected.stderr, "above the wave's --hard-budget of 100k");
    repo.create_marker("go");
    assert_stopped_at_budget(&repo, wave.wait_for_exit().report());
}

#[test]
fn set_budget_doubles_a_default_hard_budget_until_set_gives_one() {
    let repo = create_repo(RUNAWAY_SCRIPT);
    let wave = repo.start_gbfleet(&format!("{UNREVIEWED_WAVE} --budget 1M"));
    repo.wait_for_marker("began");
    assert_contains!(repo.run_gbfleet("set --budget 3M").stdout, "hard stop at 6M");
    assert_contains!(repo.run_gbfleet("set --hard-budget 5M").stdout, "hard stop at 5M");
    let mut client = McpClient::start(&repo, "-- worker");
    assert_contains!(
        client.call_tool("set", serde_json::json!({"budget": "4M"})),
        "a budget of 4M and a hard stop at 5M"
    );
    assert_contains!(repo.run_gbfleet("set --budget 8M --hard-budget 9M").stdout, "hard stop at 9M");
    wave.send_signal(Signal::SIGTERM);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
}

#[test]
fn tokens_of_a_job_that_outlives_two_supervisors_are_counted_once() {
    let repo = create_repo("emit_usage m1 700; mark began; await go; touch a; emit_result 5000 Done");
    let wave = repo.start_gbfleet(UNREVIEWED_WAVE);
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    let mut wave = repo.start_gbfleet(UNREVIEWED_WAVE);
    wave.wait_for_stderr("adopting");
    wave.kill_and_wait();
    repo.create_marker("go");
    assert_eq!(repo.run_gbfleet(UNREVIEWED_WAVE).assert_exit(Reason::Idle, 0).report().spend.tokens, 5000);
    assert_contains!(
        repo.run_gbfleet(&format!("{UNREVIEWED_WAVE} --daily-budget 1M")).stderr,
        "5k of the daily budget"
    );
}

on_both_databases!(tokens_that_a_killed_successor_did_not_publish_are_recovered);

fn tokens_that_a_killed_successor_did_not_publish_are_recovered(database: Database) {
    let cluster = ClusterFixture::new(database, Fixture::with_backlog("- [ ] A1 One\n- [ ] A2 Two\n  - after: A1\n"));
    cluster.set_script("A1.build", "mark began; await go; touch a; emit_result 5000 Done");
    cluster.set_script("A2.build", "mark second; await finish; touch b; emit_result 30 Done");
    let start_wave = || cluster.start_gbfleet(&format!("{UNREVIEWED_WAVE} --repo ../ann --round night"));
    let wave = start_wave();
    cluster.wait_for_marker("began");
    wave.kill_and_wait();
    let wave = start_wave();
    cluster.create_marker("go");
    cluster.wait_for_marker("second");
    wave.kill_and_wait();
    // The state after a kill between the local commit of the job's end and the next exchange.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        sqlx::any::install_default_drivers();
        let mut ledger =
            <sqlx::AnyConnection as sqlx::Connection>::connect(&cluster.environment["GBFLEET_LEDGER"]).await.unwrap();
        let reset = if cluster.postgres.is_some() {
            "UPDATE gbfleet.members SET spent = 0"
        } else {
            "UPDATE members SET spent = 0"
        };
        sqlx::query(reset).execute(&mut ledger).await.unwrap();
    });
    cluster.create_marker("finish");
    let run = start_wave().wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spend.tokens, 30, "{}", run.stdout);
    assert_eq!(run.report().tokens_elsewhere, Some(5000), "{}", run.stdout);
}
