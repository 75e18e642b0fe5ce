//! Whatever ends a job, its edits reach the item's branch, and the next attempt starts from them.

use nix::sys::signal::Signal;

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{self, Held, Landed, Open},
        Reason, Verdict, wait_until,
    },
};

const EDIT_SCRIPT: &str = "echo a >a; git add a; git commit -qm a; echo b >shared.txt; echo c >c; echo $$ >\"$OUT/agent\"; echo $PPID >\"$OUT/keeper\"; mark edited";
const FINISH_SCRIPT: &str = "cat a shared.txt c >all";

fn create_repo_with_edits(next_command: &str) -> Fixture {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", &format!("if [ -e a ]; then {FINISH_SCRIPT}; else {EDIT_SCRIPT}; {next_command}; fi"));
    repo
}

#[track_caller]
fn assert_finishes(repo: &Fixture, expected_outcome: (ItemState, u32)) {
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).get_outcome("A1"), expected_outcome);
    assert_eq!(repo.read_file_at("gbfleet/wave", "all"), "a\nb\nc\n");
}

#[test]
fn signal_saves_every_edit_without_costing_an_attempt() {
    for (signal, code) in [(Signal::SIGINT, 130), (Signal::SIGTERM, 143), (Signal::SIGHUP, 129)] {
        let repo = create_repo_with_edits("hang");
        let wave = repo.start_wave("");
        repo.wait_for_marker("edited");
        wave.send_signal(signal);
        let run = wave.wait_for_exit().assert_exit(Reason::Interrupted, code);
        assert_eq!(run.get_outcome("A1"), (Open, 0));
        assert_eq!(run.get_item("A1").branch.as_deref(), Some("gb/wave-A1"));
        assert!(!repo.is_process_alive("agent"));
        assert_finishes(&repo, (Landed, 1));
    }
}

#[test]
fn second_signal_kills_a_child_that_ignores_the_first() {
    let repo = create_repo_with_edits("trap 'mark asked' TERM; mark trapped; hang; hang");
    let wave = repo.start_wave("");
    repo.wait_for_marker("trapped");
    wave.send_signal(Signal::SIGINT);
    repo.wait_for_marker("asked");
    wave.send_signal(Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    assert_finishes(&repo, (Landed, 1));
}

#[test]
fn retry_starts_from_the_work_of_the_crashed_attempt() {
    for crash in ["echo 'fatal error' >&2; exit 9", "echo 'fatal error'; kill -9 $$"] {
        let repo = create_repo_with_edits(crash);
        assert_finishes(&repo, (Landed, 2));
        assert_contains!(repo.read_output_file("A1.build.2.prompt"), "fatal error");
    }
}

#[test]
fn wall_clock_timeout_keeps_the_work() {
    let repo = create_repo_with_edits("hang");
    let run = repo.run_wave("--no-review --child-wall-clock 3 --quiet-after 0.5").assert_exit(Reason::Idle, 0);
    assert_contains!(run.stderr, "A1: no output for", "reached its wall-clock limit; its work is on gb/wave-A1");
    assert_eq!(run.get_outcome("A1"), (Landed, 2));
    assert_eq!(repo.read_file_at("gbfleet/wave", "all"), "a\nb\nc\n");
}

#[test]
fn deadline_keeps_the_work() {
    let repo = create_repo_with_edits("hang");
    assert_eq!(repo.run_wave("--deadline 3s").assert_exit(Reason::Deadline, 1).get_outcome("A1"), (Open, 0));
    assert_finishes(&repo, (Landed, 1));
}

#[test]
fn next_wave_adopts_a_running_child() {
    let repo = create_repo_with_edits(&format!("await go; {FINISH_SCRIPT}"));
    let first = repo.start_wave("");
    repo.wait_for_marker("edited");
    first.kill_and_wait();
    let mut second = repo.start_wave("");
    second.wait_for_stderr("A1: adopting");
    repo.create_marker("go");
    assert_eq!(second.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.review"]);
}

#[test]
fn child_that_finished_unsupervised_is_counted_once() {
    let repo = create_repo_with_edits(&format!("await go; {FINISH_SCRIPT}; emit_result 700 Done"));
    let first = repo.start_gbfleet("until --adapter claude --binary worker --no-review");
    repo.wait_for_marker("edited");
    first.kill_and_wait();
    repo.create_marker("go");
    wait_until("the keeper's exit", || !repo.is_process_alive("keeper"));
    let run = repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spend.tokens, 700);
    assert_eq!(repo.list_started_jobs().len(), 1);
    assert_eq!(repo.list_landed_items().len(), 1);
    assert_eq!(repo.run_claude_wave("--no-review").report().spend.tokens, 0);
}

#[test]
fn adopted_review_verdict_is_applied() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.review", "mark judging; await go; approve");
    let first = repo.start_wave("--verify true");
    repo.wait_for_marker("judging");
    first.kill_and_wait();
    repo.create_marker("go");
    let run = repo.run_wave("--verify true").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Approved));
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.review"]);
}

#[test]
fn killed_supervisor_and_keeper_cost_no_attempt() {
    for removes_ledger in [false, true] {
        let repo = create_repo_with_edits("hang");
        let first = repo.start_wave("");
        repo.wait_for_marker("edited");
        first.kill_and_wait();
        repo.kill_process("keeper");
        if removes_ledger {
            repo.run_shell("rm -r .git/gbfleet");
        }
        assert_finishes(&repo, (Landed, 1));
        assert!(!repo.is_process_alive("agent"));
    }
}

#[test]
fn wave_killed_during_verify_does_not_rebuild() {
    let repo = Fixture::with_items(1);
    let output_directory = repo.output_directory.display();
    let flags = format!(
        "--verify 'test ! -e A1.txt || test -e {output_directory}/check || {{ echo $$ >{output_directory}/pid; touch {output_directory}/check; sleep 600; }}'"
    );
    let first = repo.start_wave(&flags);
    repo.wait_for_marker("check");
    first.kill_and_wait();
    assert_eq!(repo.run_wave(&flags).assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_started_jobs().len(), 2);
    assert!(!repo.is_process_alive("pid"));
}

#[test]
fn work_is_saved_despite_a_damaged_git_directory() {
    for damage in [
        "git checkout -q --detach; git add -A; git commit -qm detached",
        "git checkout -qb mine; git add -A; git commit -qm elsewhere",
        "git add -A; git commit -qm all; git checkout -q main",
        "touch .git/index.lock",
        "rm -rf .git",
        "echo garbage >.git/HEAD; echo garbage >.git/index; rm -r .git/objects",
        "git update-index --assume-unchanged shared.txt; echo c >>.git/info/exclude",
        "mkdir .git/hooks; for hook in pre-commit post-commit reference-transaction; do printf '#!/bin/sh\\ntouch %s/hooked; exit 1' \"$OUT\" >.git/hooks/$hook; done; chmod +x .git/hooks/*; git config core.fsmonitor .git/hooks/pre-commit",
        "mkdir inner; git -C inner init -q; touch inner/file; chmod 000 inner c",
    ] {
        let repo = create_repo_with_edits(&format!("{damage}; exit 1"));
        assert_finishes(&repo, (Landed, 2));
        assert!(!repo.output_directory.join("hooked").exists());
        repo.run_git("fsck --strict");
    }
}

#[test]
fn stash_and_interrupted_rebase_stay_reachable_from_the_item_branch() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build.1",
        "echo tracked-stash >shared.txt; echo untracked-stash >new; git stash -qu
         git checkout -qb side; echo side >shared.txt; git commit -qam side; git checkout -q -
         echo own >shared.txt; git commit -qam own; echo not-replayed-yet >later; git add later; git commit -qm later
         git rebase side; exit 1",
    );
    repo.set_script("A1.build.2", "echo settled >shared.txt");
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_item("A1").branch.as_deref(), Some("gb/wave-A1"));
    assert_contains!(repo.run_git("log -p gb/wave-A1"), "+tracked-stash", "+untracked-stash", "+not-replayed-yet");
}

#[test]
fn branching_from_the_base_reverts_no_landing() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n");
    repo.set_script("A2.build", "git checkout -qb feature main; touch two");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["A1.txt", "BACKLOG.md", "shared.txt", "two"]);
}

#[test]
fn force_added_ignored_file_is_kept() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 Add a sample\n"), (".gitignore", "*.log\n")]);
    repo.set_script("A1.build", "touch sample.log noise.log; git add -f sample.log");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("gbfleet/wave"), [".gitignore", "BACKLOG.md", "sample.log"]);
}

#[test]
fn slot_with_a_failed_salvage_is_saved_by_the_next_wave() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", &format!("if [ -e a ]; then {FINISH_SCRIPT}; else {EDIT_SCRIPT}; fi"));
    // A file would be cleared as a stale lock.
    repo.run_shell("mkdir -p .git/refs/heads/gb/wave-A1.lock; touch -d yesterday .git/refs/heads/gb/wave-A1.lock");
    let run = repo.run_wave("--no-review --max-workers 1").assert_exit(Reason::HandoffFailed, 1);
    assert_eq!(run.get_outcome("A1"), (Held, 0));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
    let tree = repo.find_workspace().join("slots/1/tree");
    assert_contains!(run.get_item("A1").detail, tree.to_str().unwrap(), "wave-A1.lock");
    assert!(tree.join("c").exists());

    repo.run_shell("rmdir .git/refs/heads/gb/wave-A1.lock");
    assert_finishes(&repo, (Landed, 1));
}

#[test]
fn retry_starts_from_a_user_commit_on_the_item_branch() {
    let repo = create_repo_with_edits(r#"echo '{"blocked": "help"}'"#);
    repo.run_wave("").assert_exit(Reason::Stuck, 1);
    repo.run_shell("git switch gb/wave-A1; echo repaired >c; git commit -am repair");
    repo.run_gbfleet("retry A1");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "all"), "a\nb\nrepaired\n");
    assert_eq!(repo.run_git("status --porcelain"), "");
}

#[test]
fn amending_the_last_landing_keeps_the_whole_change() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n");
    repo.set_script("A2.build", "git rm -q A1.txt; touch two; git add -A; git commit -q --amend --no-edit");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["BACKLOG.md", "shared.txt", "two"]);
}

#[test]
fn user_conflict_resolution_is_kept() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await second; echo one >shared.txt");
    repo.set_script("A2.build", r#"echo two >shared.txt; mark second; echo '{"blocked": "help"}'"#);
    repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    repo.run_shell("git switch -q gb/wave-A2; git merge gbfleet/wave || true; echo both >shared.txt; git commit -qam settled; git switch -q main");
    repo.run_gbfleet("retry A2");
    repo.set_script("A2.build", "true");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "shared.txt"), "both\n");
}

#[test]
fn new_ignored_file_is_reported() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 Add a helper\n"), (".gitignore", "lib/\ntarget\n")]);
    repo.set_script("A1.build", "mkdir -p src/lib target; touch src/lib/util.js src/main.js target/cache");
    assert_contains!(
        repo.run_wave("--no-review").stderr,
        "A1: git ignores src/lib/, so it is excluded from the item's branch"
    );
}
