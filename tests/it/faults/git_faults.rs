//! Git commands that hang or fail, refs that are locked, and FIFOs in place of input files.

use nix::sys::signal::Signal;

use crate::{
    assert_contains,
    support::{
        ALL_GENERATIONS, Fixture, GraphbanFixture,
        ItemState::{Held, Landed},
        ProcessOutput, Reason, RunningProcess, wait_until,
    },
};

const FILTERED_EDIT: &str = "echo '*.dat filter=test' >.gitattributes; echo work >work.dat";

/// A repo whose item writes a file that goes through the clean filter `script`, which can use `$OUT`.
fn create_repo_with_filter(script: &str, after_edit: &str) -> Fixture {
    let repo = Fixture::with_items(1);
    let program = format!("#!/bin/sh\nOUT='{}'\necho $$ >\"$OUT/filter\"\n{script}\n", repo.output_directory.display());
    repo.run_git(&format!("config filter.test.clean {}", repo.install_program("clean-filter", &program).display()));
    repo.set_script("A1.build", &format!("{FILTERED_EDIT}; {after_edit}"));
    repo
}

/// Puts a `git` on PATH that runs `script` first when its arguments include `subcommand`.
fn wrap_git(repo: &Fixture, subcommand: &str, script: &str) {
    std::fs::remove_file(repo.root.join("bin/git")).unwrap();
    let (git, output_directory) = (which::which("git").unwrap(), repo.output_directory.display());
    let wrapper = format!(
        "#!/bin/sh\nOUT='{output_directory}'\ncase \" $* \" in *' {subcommand} '*) {script};; esac\nexec {} \"$@\"\n",
        git.display()
    );
    repo.install_program("git", &wrapper);
}

fn add_remote(repo: &Fixture) {
    repo.run_shell("git clone -q --bare . ../remote.git; git remote add origin ../remote.git; git fetch -q origin");
}

/// Asserts that the filter is dead, that the report names the slot, and that the next wave lands the slot's edit.
#[track_caller]
fn assert_slot_is_preserved(repo: &Fixture, run: &ProcessOutput) {
    let tree = repo.find_workspace().join("slots/1/tree");
    assert_contains!(run.get_item("A1").detail, tree.to_str().unwrap());
    assert_eq!(std::fs::read_to_string(tree.join("work.dat")).unwrap(), "work\n");
    assert!(!repo.is_process_alive("filter"));
    repo.run_git("config filter.test.clean cat");
    repo.set_script("A1.build", "touch second");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "work.dat"), "work\n");
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_ends_a_salvage_whose_filter_hangs() {
    let repo = create_repo_with_filter("trap '' TERM; exec sleep 600", "true");
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("filter");
    wave.send_signal(Signal::SIGTERM);
    assert_slot_is_preserved(&repo, &wave.wait_for_exit().assert_exit(Reason::Interrupted, 143));
}

#[test]
#[cfg(target_os = "linux")]
fn deadline_ends_a_salvage_whose_filter_polls_in_its_own_session() {
    let repo = create_repo_with_filter(r#"exec setsid sh -c 'while [ -d "$0" ]; do sleep 0.1; done' "$OUT""#, "true");
    let run = repo.run_wave("--no-review --deadline 5s");
    assert_eq!(run.exit_code, 1);
    assert_slot_is_preserved(&repo, &run);
}

#[test]
#[cfg(target_os = "linux")]
fn hung_merge_is_confined_to_its_item_without_a_deadline() {
    let repo = Fixture::with_files(&[
        ("BACKLOG.md", "- [ ] A1 One\n  - touches: a\n- [ ] A2 Two\n  - touches: b\n- [ ] A3 Three\n  - touches: c\n"),
        (".gitattributes", "shared.txt merge=test\n"),
        ("shared.txt", "0\n"),
    ]);
    repo.run_git("config merge.test.driver 'sleep 600'");
    repo.set_script("A1.build", "await began; echo 1 >shared.txt");
    repo.set_script("A2.build", "mark began; await go; echo 2 >shared.txt");
    let mut wave = repo.start_wave("--no-review --child-wall-clock 12s");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("go");
    let run = wave.wait_for_exit();
    assert_contains!(run.get_item("A2").detail, "git merge-tree", "made no progress for 12s");
    assert_eq!(run.get_outcome("A3"), (Landed, 1));
    assert_eq!(repo.read_file_at("gb/wave-A2", "shared.txt"), "2\n");
}

#[test]
fn first_sigint_lets_a_slow_salvage_finish() {
    let repo =
        create_repo_with_filter(r#"[ -e "$OUT/slept" ] || { touch "$OUT/slept"; sleep 4; }; cat"#, "mark began; hang");
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    wave.send_signal(Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    assert!(repo.output_directory.join("slept").exists());
    assert_eq!(repo.read_file_at("gb/wave-A1", "work.dat"), "work\n");
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_ends_a_fetch_that_hangs_while_the_wave_opens() {
    let repo = Fixture::with_items(1);
    add_remote(&repo);
    let program = format!("#!/bin/sh\necho $$ >'{}/server'\nexec sleep 600\n", repo.output_directory.display());
    repo.run_git(&format!(
        "config remote.origin.uploadpack {}",
        repo.install_program("upload-pack", &program).display()
    ));
    let wave = repo.start_wave("--push");
    repo.wait_for_marker("server");
    wave.send_signal(Signal::SIGTERM);
    let run = wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_contains!(run.get_detail(), "git fetch", "made no progress");
    assert!(!repo.is_process_alive("server"));
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_ends_a_push_that_hangs() {
    let repo = Fixture::with_items(1);
    add_remote(&repo);
    let hook = repo.install_program(
        "hook",
        &format!("#!/bin/sh\necho $$ >'{}/server'\nexec sleep 600\n", repo.output_directory.display()),
    );
    std::fs::rename(hook, repo.root.join("remote.git/hooks/pre-receive")).unwrap();
    let wave = repo.start_wave("--push --no-review");
    repo.wait_for_marker("server");
    wave.send_signal(Signal::SIGTERM);
    assert_contains!(wave.wait_for_exit().assert_exit(Reason::Interrupted, 143).stdout, "git push");
    assert!(!repo.is_process_alive("server"));
    assert_eq!(repo.list_landed_items(), ["A1"]);
}

#[test]
fn fifo_in_place_of_an_input_file_is_refused() {
    let cases = [("gbfleet.toml", ""), ("fleet.toml", ""), ("pipe.md", "--backlog pipe.md"), (".env", "--copy .env")];
    for (name, flags) in cases {
        let repo = Fixture::with_items(1);
        repo.run_shell(&format!("mkfifo {name}"));
        let worker = if name == "fleet.toml" { "" } else { "-- worker" };
        assert_contains!(
            repo.run_gbfleet(&format!("until {flags} {worker}")).expect_config_error(),
            name,
            "regular file"
        );
    }
}

#[test]
fn backlog_that_becomes_a_fifo_does_not_block_the_wave() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "mark began; await go; touch A1.txt");
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    repo.run_shell("mkfifo pipe; mv pipe BACKLOG.md");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().get_outcome("A1"), (Landed, 1));
}

#[test]
fn seats_fifo_without_a_writer_times_out() {
    let graphban = GraphbanFixture::with_items(ALL_GENERATIONS[0], 1);
    graphban.repo.run_shell("mkfifo seats.txt");
    let run = graphban.start_gbfleet("up --seats-file seats.txt").wait_for_exit();
    assert_contains!(run.assert_exit(Reason::Config, 2).get_detail(), "seats.txt", "no data arrived");
}

#[test]
fn remote_quota_error_is_not_a_full_disk() {
    let repo = Fixture::with_items(1);
    add_remote(&repo);
    wrap_git(&repo, "push", "echo 'fatal: push denied: Disk quota exceeded' >&2; exit 128");
    let run = repo.run_wave("--push --no-review").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "quota exceeded");
    assert!(!run.stdout.contains("Free some disk space"), "{}", run.stdout);
}

#[test]
fn filter_quota_error_is_confined_to_its_item() {
    let repo = create_repo_with_filter("echo 'batch response: LFS quota exceeded' >&2; exit 1", "true");
    repo.run_git("config filter.test.required true");
    let run = repo.run_wave("--no-review").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_item("A1").detail, "LFS quota exceeded");
}

#[test]
fn local_git_quota_error_is_a_full_disk() {
    let repo = Fixture::with_items(1);
    wrap_git(
        &repo,
        "unpack-objects",
        "cat >/dev/null; echo 'fatal: unable to write loose object file: Disk quota exceeded' >&2; exit 128",
    );
    repo.run_wave("--no-review").assert_exit(Reason::DiskFull, 1);
}

/// Starts a wave, and creates `lock_file` in the git directory during the step `step` of A1, which then proceeds.
fn start_wave_with_lock(repo: &Fixture, step: &str, lock_file: &str) -> RunningProcess {
    let action = if step == "review" { "approve" } else { "touch A1.txt" };
    repo.set_script(&format!("A1.{step}"), &format!("mark began; await go; {action}"));
    let wave = repo.start_wave("");
    repo.wait_for_marker("began");
    repo.write_file(&format!(".git/{lock_file}"), "");
    repo.create_marker("go");
    wave
}

#[test]
fn branch_update_is_retried_until_its_lock_is_released() {
    let cases = [
        ("build", "refs/heads/gb/wave-A1.lock"),
        ("review", "refs/heads/gbfleet/wave.lock"),
        ("review", "refs/heads/gb/wave-A1.lock"),
    ];
    for (step, lock_file) in cases {
        let repo = Fixture::with_items(1);
        // This also skips git's own wait for the lock.
        let lock_path = repo.checkout.join(".git").join(lock_file);
        let fail_if_locked = format!(r#"[ ! -e {lock_path:?} ] || {{ echo >>"$OUT/attempts"; exit 128; }}"#);
        wrap_git(&repo, "update-ref", &fail_if_locked);
        let wave = start_wave_with_lock(&repo, step, lock_file);
        wait_until("five attempts", || repo.read_output_file("attempts").len() >= 5);
        std::fs::remove_file(lock_path).unwrap();
        assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1), "{lock_file}");
        assert_eq!(repo.list_branches(), ["gbfleet/wave", "main"], "{lock_file}");
    }
}

/// Runs a wave in which libgit2 finds the wave's branch locked, so that `git update-ref` moves it. Immediately before
/// that command, the lock is released and `script` runs once.
fn run_wave_with_racing_update(repo: &Fixture, script: &str) -> ProcessOutput {
    let lock_file = "refs/heads/gbfleet/wave.lock";
    wrap_git(repo, "update-ref", &format!("[ ! -e .git/{lock_file} ] || {{ rm .git/{lock_file}; {script}; }}"));
    start_wave_with_lock(repo, "review", lock_file).wait_for_exit()
}

#[test]
fn branch_update_that_took_effect_despite_an_error_is_a_landing() {
    let repo = Fixture::with_items(1);
    let run = run_wave_with_racing_update(&repo, r#"git "$@"; : >"$OUT/raced"; exit 128"#);
    assert_eq!(run.assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert!(repo.output_directory.join("raced").exists());
    assert_eq!(repo.list_landed_items(), ["A1"]);
}

#[test]
fn item_lands_on_a_commit_that_races_with_the_branch_update() {
    let repo = Fixture::with_items(1);
    let run = run_wave_with_racing_update(&repo, "git branch gbfleet/wave $(git commit-tree -p main -m Race main:)");
    assert_eq!(run.assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.run_git("log --format=%s main..gbfleet/wave"), "Item 1\nRace");
}

#[test]
fn pin_is_retried_until_its_lock_is_released() {
    let repo = Fixture::with_items(1);
    let mut wave = start_wave_with_lock(&repo, "review", "refs/gbfleet/base/wave.lock");
    wave.wait_for_stderr("approve");
    // A failed pin has no observable event, so this is how long the lock is held.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(repo.list_landed_items(), [] as [String; 0]);
    std::fs::remove_file(repo.checkout.join(".git/refs/gbfleet/base/wave.lock")).unwrap();
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn lock_that_is_never_released_is_confined_to_its_item() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "mark began; await go; touch A1.txt");
    let wave = repo.start_wave("--no-review --max-workers 1");
    repo.wait_for_marker("began");
    repo.run_shell("mkdir -p .git/refs/heads/gb; touch -d '25 seconds ago' .git/refs/heads/gb/wave-A1.lock");
    repo.create_marker("go");
    let run = wave.wait_for_exit();
    assert_eq!(run.get_outcome("A1"), (Held, 0));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
    assert_contains!(run.get_item("A1").detail, "wave-A1.lock");
}
