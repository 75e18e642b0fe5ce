//! A commit that the user drops from the base is never restored through the wave branch.

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Landed, MockForge, ProcessOutput, Reason},
};

const WAVE_BRANCH: &str = "gbfleet/wave";
const TWO_ITEMS: &str = "- [ ] A1 First\n- [ ] A2 Second\n";
const DROP_COMMIT: &str = "git reset --hard HEAD~";

/// The head of `main` adds the file `mistake`.
fn create_repo() -> Fixture {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.commit_files(&[("mistake", "oops\n")]);
    repo
}

fn add_remote(repo: &Fixture) {
    repo.run_shell("git clone -q --bare . ../origin.git; git remote add origin ../origin.git; git fetch -q origin");
}

/// Runs a wave, and the shell `command` while `item` is being built. `ending` is the rest of that build.
fn run_with_command(repo: &Fixture, flags: &str, item: &str, ending: &str, command: &str) -> ProcessOutput {
    repo.set_script(&format!("{item}.build"), &format!("mark began; await go; touch {item}.txt; {ending}"));
    let wave = repo.start_wave(&format!("--no-review {flags}"));
    repo.wait_for_marker("began");
    repo.run_shell(command);
    repo.create_marker("go");
    wave.wait_for_exit()
}

/// Asserts that `revision` has exactly these files besides the fixture's, and no `mistake` in its history.
#[track_caller]
fn assert_clean(repo: &Fixture, revision: &str, expected: &[&str]) {
    let mut files = repo.list_files_at(revision);
    files.retain(|path| !["BACKLOG.md", "shared.txt"].contains(&&**path));
    assert_eq!(files, expected);
    assert_eq!(repo.run_git(&format!("log --full-history --oneline {revision} -- mistake")), "");
}

#[test]
fn commit_dropped_before_or_after_the_first_landing_stays_dropped() {
    for item in ["A1", "A2"] {
        for (flags, revision) in [("--verify true --merge", "main"), ("", WAVE_BRANCH)] {
            let repo = create_repo();
            run_with_command(&repo, flags, item, "", DROP_COMMIT).assert_exit(Reason::Idle, 0);
            assert_clean(&repo, revision, &["A1.txt", "A2.txt"]);
            assert_eq!(repo.list_started_jobs().len(), 2);
        }
    }
}

#[test]
fn commit_amended_during_a_wave_stays_amended() {
    let repo = create_repo();
    let amend = "git mv mistake fixed; git commit --amend -m fixed";
    run_with_command(&repo, "--verify true --merge", "A2", "", amend).assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A1.txt", "A2.txt", "fixed"]);
}

#[test]
fn commit_reverted_during_a_wave_stays_reverted() {
    let repo = create_repo();
    run_with_command(&repo, "--verify true --merge", "A2", "", "git revert --no-edit HEAD")
        .assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("main"), ["A1.txt", "A2.txt", "BACKLOG.md", "shared.txt"]);
}

#[test]
fn commit_dropped_after_the_last_landing_is_removed_at_wave_end() {
    let repo = create_repo();
    run_with_command(&repo, "--verify true", "A2", r#"echo '{"blocked": "how?"}'"#, DROP_COMMIT)
        .assert_exit(Reason::Stuck, 1);
    assert_clean(&repo, WAVE_BRANCH, &["A1.txt"]);
}

#[test]
fn commit_dropped_after_a_base_merge_stays_dropped() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A1.build", "mark first; await committed; touch A1.txt");
    repo.set_script("A2.build", "mark second; await dropped; touch A2.txt");
    let mut wave = repo.start_wave("--no-review --verify true --merge");
    repo.wait_for_marker("first");
    repo.commit_files(&[("mistake", "oops\n")]);
    repo.create_marker("committed");
    wave.wait_for_stderr("merged the new commits");
    repo.run_shell(DROP_COMMIT);
    repo.create_marker("dropped");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A1.txt", "A2.txt"]);
}

#[test]
fn commit_dropped_between_waves_is_removed_without_a_rebuild() {
    let repo = create_repo();
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_shell(DROP_COMMIT);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_clean(&repo, WAVE_BRANCH, &["A1.txt", "A2.txt"]);
}

#[test]
fn replayed_landing_marks_an_untracked_backlog_done() {
    let repo = Fixture::with_files(&[("shared.txt", "")]);
    repo.commit_files(&[("mistake", "oops\n")]);
    repo.write_file("BACKLOG.md", TWO_ITEMS);
    run_with_command(&repo, "--verify true --merge", "A2", "", DROP_COMMIT).assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_eq!(repo.read_file("BACKLOG.md"), TWO_ITEMS.replace("[ ]", "[x]"));
}

#[test]
fn landing_that_conflicts_without_the_dropped_commit_is_not_merged() {
    let repo = create_repo();
    repo.set_script("A1.build", "echo more >>mistake").run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_shell(DROP_COMMIT);
    let run = repo.run_wave("--no-review --verify true --merge");
    assert_contains!(run.json.to_string(), "conflicts with it in mistake", "git rebase");
    assert_clean(&repo, "main", &[]);
}

#[test]
fn replay_replaces_the_pushed_branch() {
    let repo = create_repo();
    add_remote(&repo);
    let drop_once_pushed =
        format!("until git rev-parse -q --verify origin/{WAVE_BRANCH}; do sleep 0.02; done; {DROP_COMMIT}");
    run_with_command(&repo, "--push", "A2", "", &drop_once_pushed).assert_exit(Reason::Idle, 0);
    repo.run_git("fetch origin");
    assert_clean(&repo, "origin/gbfleet/wave", &["A1.txt", "A2.txt"]);
}

#[test]
fn parked_item_branch_does_not_restore_its_dropped_parent() {
    let repo = create_repo();
    repo.set_script("A1.build", r#"touch draft; echo '{"blocked": "how?"}'"#)
        .run_wave("--no-review")
        .assert_exit(Reason::Stuck, 1);
    repo.run_shell(DROP_COMMIT);
    repo.set_script("A1.build", "touch final").run_gbfleet("retry A1");
    repo.run_wave("--no-review --verify true --merge").assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A2.txt", "draft", "final"]);
}

#[test]
fn clones_converge_on_one_replay() {
    let mut repo = create_repo();
    add_remote(&repo);
    repo.run_wave("--no-review --push").assert_exit(Reason::Idle, 0);
    repo.run_shell(&format!("{DROP_COMMIT}; git push -f origin main; git clone -q ../origin.git ../clone"));
    for clone in ["clone", "repo"] {
        repo.checkout = repo.root.join(clone);
        assert_eq!(repo.run_wave("--no-review --push").assert_exit(Reason::Idle, 0).report().spawned, 0);
        assert_clean(&repo, "origin/gbfleet/wave", &["A1.txt", "A2.txt"]);
        assert_eq!(repo.run_git("rev-parse gbfleet/wave"), repo.run_git("rev-parse origin/gbfleet/wave"));
    }
}

#[test]
fn outdated_clone_drops_no_commit() {
    let mut repo = Fixture::with_backlog(TWO_ITEMS);
    add_remote(&repo);
    repo.run_shell("git clone -q ../origin.git ../clone");
    repo.commit_files(&[("news", "")]);
    repo.run_git("push origin main");
    repo.run_wave("--no-review --push").assert_exit(Reason::Idle, 0);
    let head = repo.run_git("rev-parse gbfleet/wave");
    repo.checkout = repo.root.join("clone");
    repo.run_wave("--no-review --push").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_git("rev-parse gbfleet/wave"), head);
}

#[test]
fn merged_landing_that_is_dropped_is_not_restored() {
    for merge in [
        "git merge gbfleet/wave",
        "git merge --no-ff -m merged gbfleet/wave",
        "git merge --squash gbfleet/wave; git commit -m all",
    ] {
        let repo = Fixture::with_backlog("- [ ] A1 First\n");
        repo.set_script("A1.build", "touch mistake").run_wave("--no-review").assert_exit(Reason::Idle, 0);
        let old_head = repo.run_git("rev-parse gbfleet/wave");
        repo.run_shell(&format!("{merge}; {DROP_COMMIT}"));
        repo.set_script("A1.build", "touch better")
            .run_wave("--no-review --verify true --merge")
            .assert_exit(Reason::Idle, 0);
        assert_clean(&repo, "main", &["better"]);
        assert_eq!(repo.run_git("for-each-ref --format='%(objectname)' refs/gbfleet/replaced"), old_head);
    }
}

#[test]
fn identical_rebuild_of_a_dropped_landing_is_kept() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_shell(&format!("git merge --squash gbfleet/wave; git commit -m all; {DROP_COMMIT}"));
    for expected_count in [1, 0] {
        assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, expected_count);
    }
}

#[test]
fn amended_landing_stays_amended_with_or_without_a_reflog() {
    for expire in ["true", "rm -r .git/logs"] {
        let repo = Fixture::with_backlog("- [ ] A1 First\n");
        repo.set_script("A1.build", "touch mistake kept").run_wave("--no-review").assert_exit(Reason::Idle, 0);
        repo.run_shell(&format!("git merge gbfleet/wave; git rm mistake; git commit --amend --no-edit; {expire}"));
        repo.commit_files(&[("BACKLOG.md", "- [x] A1 First\n- [ ] A2 Second\n")]);
        assert_eq!(repo.run_wave("--no-review --verify true --merge").assert_exit(Reason::Idle, 0).report().spawned, 1);
        assert_clean(&repo, "main", &["A2.txt", "kept"]);
    }
}

#[test]
fn landing_dropped_during_a_wave_is_rebuilt_by_the_next_wave() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A1.build", "touch mistake");
    let run =
        run_with_command(&repo, "--verify true --merge", "A2", "", &format!("git merge gbfleet/wave; {DROP_COMMIT}"));
    assert_contains!(run.assert_exit(Reason::Config, 2).get_detail(), "dropped 1 landing");
    assert_clean(&repo, "main", &[]);
    repo.set_script("A1.build", "touch better")
        .run_wave("--no-review --verify true --merge")
        .assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A2.txt", "better"]);
}

#[test]
fn forge_merge_excludes_a_dropped_unpushed_commit() {
    let mut repo = Fixture::with_backlog(TWO_ITEMS);
    let _forge = MockForge::attach(&mut repo);
    repo.commit_files(&[("mistake", "oops\n")]);
    run_with_command(&repo, "--verify true --push --merge --check-delay 0.05", "A2", "", DROP_COMMIT)
        .assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "origin/main", &["A1.txt", "A2.txt"]);
}

const NEEDS_MISTAKE: &str = "test ! -e A1.txt || test -e mistake || test -e replacement";
const AMEND_SHARED: &str = "echo fixed >shared.txt; git commit -a --amend --no-edit";

/// Verify fails if `A1.txt` has neither `mistake` nor `replacement` beside it.
fn create_repo_with_dependency() -> Fixture {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.commit_files(&[("Makefile", &format!("test:\n\t@{NEEDS_MISTAKE}\n"))]);
    repo.commit_files(&[("mistake", "oops\n")]);
    repo
}

/// A1 conflicts with `AMEND_SHARED`.
fn create_repo_with_conflict() -> Fixture {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.commit_files(&[("shared.txt", "typo\n")]);
    repo.set_script("A1.build", "echo A1 >>shared.txt").set_script("main.repair", "printf 'fixed\\nA1\\n' >shared.txt");
    repo
}

#[test]
fn replay_keeps_an_edit_made_in_a_merge_commit() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.commit_files(&[("mistake", "oops\n")]);
    repo.run_shell(&format!(
        "git switch {WAVE_BRANCH}; git merge --no-commit main; touch edit; git add edit; git commit -m merge; git switch main; {DROP_COMMIT}"
    ));
    repo.run_wave("--no-review --verify true --merge").assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A1.txt", "A2.txt", "edit"]);
}

#[test]
fn replay_keeps_the_repair_of_a_base_merge() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A1.build", "echo agent >shared.txt").run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.commit_files(&[("shared.txt", "user\n")]);
    repo.set_script("main.repair", "echo both >shared.txt").run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_git("commit --amend -m reworded");
    assert_eq!(repo.run_wave("--no-review --verify true --merge").assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_eq!(repo.read_file_at("main", "shared.txt"), "both\n");
}

#[test]
fn replay_conflict_is_repaired_during_and_between_waves() {
    for is_mid_wave in [true, false] {
        let repo = create_repo_with_conflict();
        let dropped = repo.run_git("rev-parse main");
        if is_mid_wave {
            run_with_command(&repo, "--verify true --merge", "A2", "", AMEND_SHARED).assert_exit(Reason::Idle, 0);
        } else {
            repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
            repo.run_shell(AMEND_SHARED);
            repo.run_wave("--no-review --verify true --merge").assert_exit(Reason::Idle, 0);
        }
        assert_eq!(repo.read_file_at("main", "shared.txt"), "fixed\nA1\n");
        assert_eq!(repo.read_file_at("main", "BACKLOG.md"), TWO_ITEMS.replace("[ ]", "[x]"));
        assert!(!repo.run_git("rev-list main").contains(dropped.trim()));
    }
}

#[test]
fn unrepaired_replay_conflict_blocks_only_the_push() {
    let repo = create_repo();
    repo.run_shell(
        "git init -q --bare ../origin.git; git remote add origin ../origin.git; git push origin main~:refs/heads/main",
    );
    let run = run_with_command(&repo, "--push", "A1", "echo more >>mistake", DROP_COMMIT);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
    assert_contains!(run.json.to_string(), "conflicts with it in mistake");
    assert_eq!(repo.run_git("-C ../origin.git log --all --oneline -- mistake"), "");
}

#[test]
fn replay_that_fails_verify_is_repaired() {
    let repo = create_repo_with_dependency();
    repo.set_script("main.repair", "touch replacement");
    run_with_command(&repo, "--merge", "A2", "", DROP_COMMIT).assert_exit(Reason::Idle, 0);
    assert_clean(&repo, "main", &["A1.txt", "A2.txt", "Makefile", "replacement"]);
}

#[test]
fn wave_branch_never_moves_to_a_replay_that_fails_verify() {
    let repo = create_repo_with_dependency();
    for run in [run_with_command(&repo, "--merge", "A2", "", DROP_COMMIT), repo.run_wave("--no-review --merge")] {
        assert_contains!(run.json.to_string(), "depends on what was dropped");
        assert_eq!(run.json["has_dropped_commits"], true);
        assert_eq!(
            repo.list_files_at(WAVE_BRANCH),
            ["A1.txt", "A2.txt", "BACKLOG.md", "Makefile", "mistake", "shared.txt"]
        );
        assert_clean(&repo, "main", &["Makefile"]);
    }
}
