//! `kill -9` at a random moment, and then a rerun. `KILL_ROUNDS` and `KILL_SEED` choose the rounds.
#![cfg(target_os = "linux")]

use std::{collections::BTreeSet, fs, os::unix::ffi::OsStrExt, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sha2::{Digest, Sha256};

use crate::support::{
    ALL_GENERATIONS, Fixture, GraphbanFixture, ItemState::Landed, ProcessOutput, Reason, RunningProcess, wait_until,
};

/// Makes three uniquely named edits, and records each in `$OUT/edits` after it is written.
const BUILD_SCRIPT: &str = r#"for step in 1 2 3; do
    name=$GBFLEET_ITEM-$$-$step; echo $step >$name && echo $name >>$OUT/edits
    if [ $step = 2 ]; then git add -A; git commit -qm step; fi; sleep 0.03
done"#;
const FLAGS: &str = "--max-workers 2 --verify 'sleep 0.02'";

/// Lists the fixture's keepers and their children, found by `GBFLEET_JOB`, as `(pid, is_keeper)`.
fn list_job_processes(repo: &Fixture) -> Vec<(Pid, bool)> {
    let job_variable = [b"GBFLEET_JOB=", repo.root.as_os_str().as_bytes(), b"/"].concat();
    let read_process = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        fs::read(entry.path().join("environ"))
            .ok()?
            .split(|&byte| byte == 0)
            .find(|entry| entry.starts_with(&job_variable))?;
        Some((pid, fs::read(entry.path().join("cmdline")).ok()?.starts_with(b"gbfleet\0keeper")))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(read_process).collect()
}

/// Starts a wave, kills the processes that `random_bytes` selects, and returns the output of the rerun.
fn kill_and_rerun(repo: &Fixture, random_bytes: &[u8], start: impl Fn() -> RunningProcess) -> ProcessOutput {
    repo.set_script("any.build", BUILD_SCRIPT);
    let wave = start();
    // The kill comes up to 60 ms after the start or after one of the first nine edits.
    wait_until("an edit", || repo.read_output_file("edits").lines().count() >= usize::from(random_bytes[0] % 10));
    std::thread::sleep(Duration::from_micros(u64::from(random_bytes[1]) * 240));
    let [supervisor, keepers, children] =
        [[true, false, false], [false, true, false], [false, false, true], [true; 3]][usize::from(random_bytes[2] % 4)];
    if supervisor {
        wave.send_signal(Signal::SIGKILL);
    }
    let targets =
        list_job_processes(repo).into_iter().filter(|(_, is_keeper)| if *is_keeper { keepers } else { children });
    targets.for_each(|(pid, _)| _ = kill(pid, Signal::SIGKILL));
    wave.wait_for_exit();
    let run = start().wait_for_exit();
    assert_eq!(list_job_processes(repo), [], "{}", run.stderr);
    assert_eq!(repo.run_shell("git fsck --no-dangling 2>&1; git status --porcelain"), "");
    run
}

#[test]
fn kill_at_a_random_moment_is_fully_recovered() {
    #[allow(clippy::disallowed_methods, reason = "a longer run is asked for by hand")]
    let read_setting = |name: &str, default: u32| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    for seed in (read_setting("KILL_SEED", 0)..).take(read_setting("KILL_ROUNDS", 8) as usize) {
        #[allow(clippy::print_stdout, reason = "a failure shows its seed")]
        {
            println!("KILL_SEED={seed}");
        }
        let random_bytes = Sha256::digest(seed.to_be_bytes());
        let (repo, files, run) = if seed % 4 == 3 {
            let graphban = GraphbanFixture::with_items(ALL_GENERATIONS[usize::from(random_bytes[3] % 2)], 3);
            let run = kill_and_rerun(&graphban.repo, &random_bytes, || {
                graphban.start_gbfleet(&format!("until {FLAGS} --max-children 20"))
            });
            let ids = ["DEMO-1", "DEMO-2", "DEMO-3"];
            assert_eq!(ids.map(|id| graphban.get_item_status(id)), ["done"; 3], "{}", run.stderr);
            let list_pushed_files =
                |id| graphban.repo.run_git(&format!("-C ../origin.git ls-tree -r --name-only gb/wave-{id}")) + "\n";
            let files = ids.map(list_pushed_files).concat().lines().map(Into::into).collect();
            (graphban.repo, files, run)
        } else {
            let repo = Fixture::with_items(3);
            let run = kill_and_rerun(&repo, &random_bytes, || repo.start_wave(FLAGS));
            let mut landed = repo.list_landed_items();
            landed.sort();
            assert_eq!(landed, ["A1", "A2", "A3"], "{}", run.stderr);
            let files = BTreeSet::from_iter(repo.list_files_at("gbfleet/wave"));
            (repo, files, run)
        };
        let lost: Vec<String> =
            repo.read_output_file("edits").lines().filter(|name| !files.contains(*name)).map(Into::into).collect();
        assert!(lost.is_empty(), "{lost:?}\n{}", run.stderr);
        run.assert_exit(Reason::Idle, 0);
    }
}

#[test]
fn repeated_kills_of_all_processes_leak_no_slot() {
    let repo = Fixture::with_items(2);
    repo.set_script("any.build", "echo $$ >>$GBFLEET_ITEM.txt; echo >>$OUT/edits; await go");
    for round in 1..=5 {
        let wave = repo.start_wave("--no-review --max-workers 2");
        wait_until("two builds", || repo.read_output_file("edits").len() == 2 * round);
        wave.kill_and_wait();
        let mut targets = list_job_processes(&repo);
        targets.sort_by_key(|(_, is_keeper)| !is_keeper);
        targets.into_iter().for_each(|(pid, _)| _ = kill(pid, Signal::SIGKILL));
    }
    let wave = repo.start_wave("--no-review --max-workers 2");
    wait_until("two builds", || repo.read_output_file("edits").len() == 12);
    repo.run_shell("git switch -qc mine; git commit -qm mine --allow-empty");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_landed_items().len(), 2);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A2.txt").lines().count(), 6);
    assert_eq!(repo.run_git("branch --show-current"), "mine");
    assert_eq!(repo.run_git("status --porcelain"), "");
    assert_eq!(fs::read_dir(repo.find_workspace().join("slots")).unwrap().count(), 2);
}

#[test]
fn stale_ref_locks_do_not_block_the_wave() {
    let repo = Fixture::with_items(1);
    repo.run_shell(
        "cd .git/refs; mkdir -p gbfleet/base heads/gb heads/gbfleet; touch gbfleet/base/wave.lock
        touch heads/gbfleet/wave.lock; touch -d yesterday heads/gb/wave-A1.lock heads/theirs.lock",
    );
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert!(repo.checkout.join(".git/refs/heads/theirs.lock").exists());
}

#[test]
fn kill_after_a_landing_does_not_rebuild_the_item() {
    let repo = Fixture::with_files(&[("shared.txt", "")]);
    repo.write_file("BACKLOG.md", "- [ ] A1 First\n- [ ] A2 Second\n");
    let mut wave = repo.start_wave("--no-review");
    wave.wait_for_stderr("A1: landed");
    wave.kill_and_wait();
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["A1", "A2"]);
    assert_eq!(repo.read_output_file("starts").matches("A1.build").count(), 1);
}
