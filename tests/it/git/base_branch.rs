//! The wave branch and its base across waves, and the user's checkout.

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, Landed, Open},
        Reason, read_directory_tree,
    },
};

const TWO_ITEMS: &str = "- [ ] A1 First\n- [ ] A2 Second\n";

/// Two items have landed, and both changed the same line.
fn create_repo_with_two_landings() -> Fixture {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A1.build", "echo 'value = 1' >shared.txt")
        .set_script("A2.build", "echo 'value = 2' >shared.txt; touch two");
    repo.set_script("A3.build", "cp shared.txt seen");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo
}

fn commit_dependant_item(repo: &Fixture) {
    repo.commit_files(&[("BACKLOG.md", &(repo.read_file("BACKLOG.md") + "- [ ] A3 Third\n  - after: A2\n"))]);
}

#[track_caller]
fn assert_only_the_dependant_lands(repo: &Fixture, expected_content: &str) {
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spawned, 1);
    assert_eq!(run.get_outcome("A3"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), expected_content);
    assert_eq!(repo.run_git("rev-parse gbfleet/wave~1"), repo.run_git("rev-parse main"));
}

#[test]
fn only_new_item_lands_after_any_merge_kind_and_a_later_edit() {
    for merge in [
        "git merge --no-ff gbfleet/wave -m merged",
        "git merge --squash gbfleet/wave && git commit -m 'The feature'",
        "git commit --allow-empty -m first && git cherry-pick main..gbfleet/wave",
        "git merge --squash gbfleet/wave && echo 'value = 7' >shared.txt && git commit -am 'Edited on the way'",
        "git merge --squash gbfleet/wave && git commit -m 'The feature' && git branch -D gbfleet/wave",
    ] {
        let repo = create_repo_with_two_landings();
        repo.run_shell(merge);
        repo.commit_files(&[("shared.txt", "value = 9\n")]);
        commit_dependant_item(&repo);
        assert_only_the_dependant_lands(&repo, "value = 9\n");
    }
}

#[test]
fn squash_is_detected_after_done_items_are_deleted() {
    let repo = create_repo_with_two_landings();
    repo.run_shell("git merge --squash gbfleet/wave && git commit -m 'The feature'");
    repo.commit_files(&[("shared.txt", "value = 9\n"), ("BACKLOG.md", "- [ ] A3 Third\n")]);
    assert_only_the_dependant_lands(&repo, "value = 9\n");
}

#[test]
fn partial_squash_keeps_the_unmerged_landings() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A1.build", "echo 'value = 1' >shared.txt").set_script("A3.build", "cat shared.txt A2.txt >seen");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_shell("git merge --squash gbfleet/wave~1 && git commit -m 'The first half'");
    repo.commit_files(&[("shared.txt", "value = 9\n")]);
    commit_dependant_item(&repo);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "value = 9\nA2\n");
}

#[test]
fn unmerged_wave_merges_the_base_and_builds_its_new_items() {
    let repo = create_repo_with_two_landings();
    repo.commit_files(&[("news", "from main\n")]);
    commit_dependant_item(&repo);
    repo.set_script("A3.build", "cat shared.txt news >seen");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "value = 2\nfrom main\n");
    assert_eq!(
        repo.read_file_at("gbfleet/wave", "BACKLOG.md"),
        "- [x] A1 First\n- [x] A2 Second\n- [x] A3 Third\n  - after: A2\n"
    );
    repo.run_git("merge --ff-only gbfleet/wave");
}

#[test]
fn manual_check_mark_does_not_discard_unmerged_work() {
    let repo = create_repo_with_two_landings();
    repo.commit_files(&[("BACKLOG.md", &TWO_ITEMS.replace("[ ]", "[x]"))]);
    commit_dependant_item(&repo);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "value = 2\n");
}

#[test]
fn base_conflict_is_repaired_before_any_item_starts() {
    let repo = create_repo_with_two_landings();
    let head = repo.run_git("rev-parse gbfleet/wave");
    repo.commit_files(&[("shared.txt", "value = 9\n")]);
    commit_dependant_item(&repo);
    let run = repo.run_wave("").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_item("main").hold, "conflict markers are left in shared.txt", "git merge gbfleet/wave");
    assert_eq!(repo.run_git("rev-parse gbfleet/wave"), head);
    assert_eq!(run.get_outcome("A3"), (Held, 0));
    assert_eq!(repo.run_wave("").assert_exit(Reason::HandoffFailed, 1).report().spawned, 0);

    repo.commit_files(&[]);
    repo.set_script("main.repair", "echo 'value = 10' >shared.txt");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "value = 10\n");
}

#[test]
fn deleting_the_wave_branch_reopens_its_items() {
    let repo = create_repo_with_two_landings();
    repo.run_git("branch -D gbfleet/wave");
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spawned, 2);
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
}

#[test]
fn unchecking_a_merged_item_rebuilds_it() {
    let repo = create_repo_with_two_landings();
    repo.run_git("merge gbfleet/wave");
    repo.commit_files(&[("BACKLOG.md", "- [ ] A1 First\n- [x] A2 Second\n")]);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    assert_eq!(repo.list_landed_items(), ["A1"]);
}

#[test]
fn fresh_clone_resumes_from_the_wave_branch() {
    let mut repo = create_repo_with_two_landings();
    commit_dependant_item(&repo);
    repo.run_shell("git clone -q . ../clone && git -C ../clone branch gbfleet/wave origin/gbfleet/wave");
    repo.checkout = repo.root.join("clone");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    assert_eq!(repo.list_landed_items(), ["A1", "A2", "A3"]);
}

#[test]
fn new_plan_that_reuses_an_id_does_not_inherit_the_old_branch() {
    let repo = Fixture::with_backlog("- [ ] A1 Old\n- [ ] A2 Old too\n");
    repo.set_script("A2.build", r#"touch old; echo '{"blocked": "why?"}'"#);
    repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    repo.commit_files(&[("BACKLOG.md", "- [ ] A1 New\n- [ ] A2 New too\n")]);
    repo.set_script("any.build", "touch new-$GBFLEET_ITEM").set_script("A2.build", "touch new-A2");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["A1.txt", "BACKLOG.md", "new-A1", "new-A2", "shared.txt"]);
    assert!(repo.list_files_at("gb/wave-A2").contains(&"old".into()));
}

#[test]
fn untracked_backlog_is_marked_done_after_the_merge() {
    for merge in
        ["git merge gbfleet/wave", "git merge --squash gbfleet/wave && git commit -m all && git branch -D gbfleet/wave"]
    {
        let repo = Fixture::with_files(&[("shared.txt", "")]);
        repo.write_file("BACKLOG.md", "\u{feff}- [ ] A1 First\r\n- [ ] A2 Second");
        repo.set_script("any.build", "echo $GBFLEET_ITEM >shared.txt");
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        assert!(!repo.read_file("BACKLOG.md").contains("[x]"));
        repo.run_shell(merge);
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_file("BACKLOG.md").as_str(), "\u{feff}- [x] A1 First\r\n- [x] A2 Second");
        assert_eq!(repo.list_started_jobs().len(), 2);

        repo.write_file("BACKLOG.md", "- [ ] A1 First\n");
        assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    }
}

#[test]
fn wave_stays_bound_to_its_base() {
    let repo = create_repo_with_two_landings();
    repo.run_git("switch -c other");
    assert_contains!(repo.run_wave("").expect_config_error(), "based on main", "--base main", "--wave");
    repo.run_wave("--base main").assert_exit(Reason::Idle, 0);
    let run = repo.run_wave("--wave second --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().landed_on.as_deref(), Some("gbfleet/second"));

    repo.run_git("switch gbfleet/wave");
    commit_dependant_item(&repo);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().base.as_deref(), Some("main"));
    assert_eq!(repo.read_file("seen"), "value = 2\n");
    assert_eq!(repo.run_git("status --porcelain"), "");
}

#[test]
fn uncommitted_edit_on_the_checked_out_wave_branch_blocks_the_landing() {
    let repo = create_repo_with_two_landings();
    repo.run_git("switch gbfleet/wave");
    commit_dependant_item(&repo);
    repo.write_file("seen", "the user's own\n");
    let run = repo.run_wave("").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_item("A3").detail, "is checked out", "seen");
    assert_eq!(repo.read_file("seen"), "the user's own\n");

    repo.run_shell("rm seen");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).report().spawned, 0);
}

#[test]
fn external_commit_on_the_wave_branch_is_kept() {
    let repo = Fixture::with_backlog(TWO_ITEMS);
    repo.set_script("A2.build", "mark began; await go; touch two");
    let wave = repo.start_wave("--no-review");
    repo.wait_for_marker("began");
    repo.run_shell("git switch gbfleet/wave && touch mine && git add mine && git commit -m mine && git switch main");
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["A1.txt", "BACKLOG.md", "mine", "shared.txt", "two"]);
}

#[test]
fn dirty_checkout_is_not_modified() {
    let repo = Fixture::with_items(2);
    repo.run_shell("echo stashed >shared.txt; git stash; echo staged >staged; git add staged; echo mine >shared.txt; echo mine >A1.txt");
    repo.run_shell("touch .git/index.lock .git/config.lock");
    repo.set_script("A2.build", "cat shared.txt >\"$OUT/seen\"; echo theirs >shared.txt");
    let read_user_files = || {
        let mut files = read_directory_tree(&repo.checkout);
        let gbfleet_paths = [".git/objects", ".git/gbfleet", ".git/packed-refs"];
        files.retain(|path, _| {
            !gbfleet_paths.iter().any(|gbfleet_paths| path.starts_with(repo.checkout.join(gbfleet_paths)))
        });
        files.retain(|path, _| {
            !path.strip_prefix(&repo.checkout).unwrap().iter().any(|name| name == "gbfleet" || name == "gb")
        });
        files
    };
    let before = read_user_files();
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(read_user_files(), before);
    assert_contains!(run.stderr, "will not see your uncommitted changes to shared.txt, staged, A1.txt");
    assert_eq!(repo.read_output_file("seen"), "value = 0\n");
}

#[test]
fn failing_base_verify_starts_no_agent() {
    let repo = Fixture::with_items(1);
    let flags = "--verify 'echo looking for A1.txt; test -f A1.txt'";
    let run = repo.run_wave(flags).assert_exit(Reason::BaseFailing, 1);
    assert_contains!(run.get_detail(), "looking for A1.txt", "--fix-base");
    assert_eq!(run.get_outcome("A1"), (Open, 0));
    assert_eq!(repo.list_started_jobs(), [""; 0]);
}

#[test]
fn failing_base_setup_ends_the_wave() {
    let repo = Fixture::with_items(1);
    let run = repo.run_wave("--setup 'echo no network; false'").assert_exit(Reason::BaseFailing, 1);
    assert_contains!(run.get_detail(), "setup", "no network");
}

#[test]
fn fix_base_flag_continues_despite_a_failing_base() {
    let repo = Fixture::with_items(1);
    let flags = "--verify 'test -f A1.txt'";
    repo.run_wave(flags).assert_exit(Reason::BaseFailing, 1);
    let run = repo.run_wave(&format!("{flags} --fix-base")).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
}

#[test]
fn manual_check_mark_with_an_edit_is_not_detected_as_a_merge() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A2 Append\n"), ("app", "1\n2\n3\n4\n5\n")]);
    repo.set_script("A2.build", "echo appended >>app").set_script("A3.build", "cp app seen");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.commit_files(&[("BACKLOG.md", "- [x] A2 Append\n"), ("app", "one\n2\n3\n4\n5\n")]);
    commit_dependant_item(&repo);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "one\n2\n3\n4\n5\nappended\n");
}

#[test]
fn landing_reverted_on_the_wave_branch_reopens_its_item() {
    let repo = create_repo_with_two_landings();
    repo.run_shell("git switch -q gbfleet/wave; git revert --no-edit HEAD; git switch -q main");
    commit_dependant_item(&repo);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "value = 2\n");
}

#[test]
fn landing_reverted_on_the_base_stays_open_in_an_untracked_backlog() {
    let repo = Fixture::with_files(&[("shared.txt", "")]);
    repo.write_file("BACKLOG.md", TWO_ITEMS);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.run_shell("git merge gbfleet/wave; git revert --no-edit HEAD");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 1);
    assert_eq!(repo.read_file("BACKLOG.md"), "- [x] A1 First\n- [ ] A2 Second\n");
}

#[test]
fn commit_dropped_from_the_base_is_not_restored() {
    for merge_command in ["true", "git merge gbfleet/wave"] {
        let repo = Fixture::with_backlog("- [ ] A2 Second\n");
        repo.set_script("A3.build", "ls >seen");
        if merge_command != "true" {
            repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        }
        repo.run_shell(merge_command);
        repo.commit_files(&[("regret", "oops\n")]);
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        repo.run_git("reset --hard HEAD~1");
        commit_dependant_item(&repo);
        let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        assert_eq!(run.report().spawned, 1);
        assert_eq!(repo.run_git("log --oneline gbfleet/wave -- regret"), "");
        assert_contains!(repo.read_file_at("gbfleet/wave", "seen"), "A2.txt");
    }
}

#[test]
fn heading_edit_reopens_no_item() {
    let repo = Fixture::with_backlog("# Monday\n\n- [ ] Add the form\n");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    repo.commit_files(&[("BACKLOG.md", "# Tuesday\n\n- [ ] Add the form\n")]);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 0);
}
