//! Memory and disk: admission, exhaustion and garbage collection.

use std::fs;

use crate::{
    assert_contains,
    support::{Fixture, GBFLEET, ItemState::Landed, Reason, RunningProcess, read_directory_tree, wait_until},
};

#[test]
fn low_memory_serializes_jobs() {
    let repo = Fixture::with_items(2);
    repo.set_script("any.build", "mkdir $OUT/running || exit 1; await go; touch $GBFLEET_ITEM; rmdir $OUT/running");
    let mut wave = repo.start_wave("--no-review --headroom 99999999");
    wave.wait_for_stderr("of memory is free, and a further job needs 99999999 MiB");
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
    assert_contains!(run.json["gated"][0], "waits");
    assert!(run.json["headroom_bytes"].as_u64() > Some(0));
}

fn measure_workspace_bytes(repo: &Fixture, subdirectory: &str) -> usize {
    read_directory_tree(&repo.find_workspace().join(subdirectory)).values().map(Vec::len).sum()
}

#[test]
fn disk_usage_scales_with_slots_not_items() {
    let repo = Fixture::with_items(40);
    repo.commit_files(&[(".gitignore", "target\n")]);
    repo.set_script(
        "any.build",
        "mkdir -p target; head -c 1000000 /dev/zero | tee target/out >$TMPDIR/$GBFLEET_ITEM; touch $GBFLEET_ITEM.txt",
    );
    repo.run_wave("--no-review --max-workers 2").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items().len(), 40);
    assert!((1_000_000..2_500_000).contains(&measure_workspace_bytes(&repo, "slots")));
}

#[test]
#[ignore = "mounts a small disk, in a user namespace"]
fn full_disk_ends_the_wave_without_losing_work() {
    // The disk is filled by cache files or by temporary files, or it also holds the repository.
    for (filler_path, full_directory) in
        [("target/junk", "workspace"), ("$TMPDIR/junk", "workspace"), ("$OUT/../disk/junk", "repo")]
    {
        let repo = Fixture::with_items(2);
        repo.commit_files(&[(".gitignore", "target\n")]);
        let fill_disk =
            format!("echo kept >first; mkdir -p target; cat /dev/zero >{filler_path}; echo lost >second; true");
        repo.set_script("A1.build", &format!("if [ -e first ]; then echo whole >second; else {fill_disk}; fi"));
        let script = format!(
            "mkdir ../disk; mount -t tmpfs -o size=16m none ../disk
            if [ {full_directory} = repo ]; then cp -a . ../disk/repo; cd ../disk/repo; fi
            wave() {{ \"$0\" until {out} --writable {top}/disk --workspace {top}/disk/slots --max-workers 1 --no-review -- worker; }}
            wave >{top}/out/full || true
            mount -o remount,size=200m {top}/disk
            wave
            git show gbfleet/wave:first gbfleet/wave:second >{top}/out/files; git fsck --no-dangling >&2",
            out = repo.format_writable_flag(),
            top = repo.root.display(),
        );
        let run = RunningProcess::new(repo.create_command("unshare").args(["-rm", "sh", "-ec", &script, GBFLEET]))
            .wait_for_exit()
            .assert_exit(Reason::Idle, 0);
        let disk_full_report: serde_json::Value = serde_json::from_str(&repo.read_output_file("full")).unwrap();
        assert_eq!(disk_full_report["reason"], "disk-full", "{filler_path}: {}", run.stderr);
        assert_eq!(disk_full_report["exit"], 1, "{filler_path}: {}", run.stderr);
        assert!(
            disk_full_report["items"]
                .as_array()
                .unwrap()
                .iter()
                .all(|item| item["state"] != "landed" && item["attempts"] == 0),
            "{disk_full_report}"
        );
        assert_eq!(run.get_outcome("A1"), (Landed, 1), "{filler_path}: {}", run.stderr);
        assert_eq!(repo.read_output_file("files"), "kept\nwhole\n", "{filler_path}: {}", run.stderr);
    }
}

#[test]
fn gc_removes_everything_except_unlanded_work() {
    let repo = Fixture::with_items(4);
    repo.set_script("A2.build", "echo unfinished >two; echo '{\"blocked\": \"which?\"}'");
    repo.set_script("A3.build", "echo stashed >shared.txt; git stash -q; touch A3.txt");
    repo.set_script("A4.build", "echo unsaved >four; echo $PPID >$OUT/keeper; mark began; await go");
    repo.set_script("A1.review", "mark judged; await on; approve");
    let mut wave = repo.start_wave("--max-workers 1");
    repo.wait_for_marker("judged");
    let built_commit = repo.run_git("rev-parse gb/wave-A1");
    repo.create_marker("on");
    repo.wait_for_marker("began");
    wave.wait_for_stderr("A3: landed");
    assert_eq!(repo.run_gbfleet("gc").exit_code, 3);
    wave.kill_and_wait();
    repo.create_marker("go");
    wait_until("the keeper's exit", || !repo.is_process_alive("keeper"));
    // As after a crash between a landing and the removal of its branch.
    repo.run_git(&format!("branch -f gb/wave-A1 {built_commit}"));
    let (idle_slot, old_logs) =
        (repo.find_workspace().join("slots/7"), repo.find_workspace().join("logs/20200101-000000.000"));
    [&idle_slot, &old_logs].into_iter().for_each(|directory| fs::create_dir_all(directory).unwrap());

    let before = (read_directory_tree(&repo.find_workspace()), repo.list_branches());
    assert_contains!(
        repo.run_gbfleet("gc --dry-run").stdout,
        "would remove the branch gb/wave-A1",
        "slots/7",
        "20200101"
    );
    assert!(before == (read_directory_tree(&repo.find_workspace()), repo.list_branches()));

    assert_contains!(
        repo.run_gbfleet("gc").stdout,
        "removed the branch gb/wave-A1",
        "kept: gb/wave-A2",
        "may hold unsaved work"
    );
    assert!(!idle_slot.exists());
    assert!(!old_logs.exists());
    assert_eq!(repo.list_branches(), ["gb/wave-A2", "gb/wave-A3", "gbfleet/wave", "main"]);
    repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", "four"), "unsaved\n");
}

#[test]
fn gc_keeps_parked_and_user_branches() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "touch same; echo '{\"blocked\": \"which?\"}'");
    repo.run_wave("--wave wave-2").assert_exit(Reason::Stuck, 1);
    repo.set_script("A1.build", "touch same");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    repo.run_shell("git merge -q gbfleet/wave; git branch gb/wave-mine");
    let before = repo.list_branches();
    assert_eq!(repo.run_gbfleet("gc").stdout.matches("gb/wave-2-A1").count(), 1);
    assert_eq!(repo.list_branches(), before);
}

#[test]
fn wave_prunes_old_logs_and_idle_slots() {
    let repo = Fixture::with_items(0);
    repo.commit_files(&[("BACKLOG.md", "- [ ] A1 One\n")]);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    for number in 10..80 {
        fs::create_dir_all(repo.find_workspace().join(format!("logs/2020{number}"))).unwrap();
        fs::create_dir_all(repo.find_workspace().join(format!("slots/{number}"))).unwrap();
    }
    repo.run_wave("--max-workers 2").assert_exit(Reason::Idle, 0);
    let count_entries = |subdirectory: &str| fs::read_dir(repo.find_workspace().join(subdirectory)).unwrap().count();
    assert_eq!(count_entries("logs"), 50);
    assert_eq!(count_entries("slots"), 4);
    assert!(repo.find_workspace().join("slots/1/tree").exists());
    assert!(!repo.find_workspace().join("logs/202010").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn supervisor_memory_is_bounded_under_large_output_and_files() {
    let repo = Fixture::with_items(4);
    repo.commit_files(&[("BACKLOG.md", &(repo.read_file("BACKLOG.md") + "  - after: A1, A2, A3\n"))]);
    repo.set_script("any.build", "touch $GBFLEET_ITEM.txt; emit_result 1 Done");
    let flood = "yes $(printf %01000d 0) | head -c 100000000";
    repo.set_script(
        "A1.build",
        &format!("{flood}; {flood} >&2; head -c 67108864 /dev/zero; echo; touch a; emit_result 40 Done"),
    );
    repo.set_script("A2.build", "head -c 120000000 /dev/zero >huge; emit_result 1 Done");
    repo.set_script("A4.build", "mark last; await go; touch d; emit_result 1 Done");
    let wave = repo.start_gbfleet("until --adapter claude --binary worker --no-review");
    repo.wait_for_marker("last");
    let peak = repo.run_shell(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", wave.pid()));
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).report().spend.tokens, 43);
    assert!(peak.trim().parse::<u64>().unwrap() < 100 << 10, "{peak} KiB");
}
