//! Which stored state belongs to an item: across new plans, renamed backlogs, reverts and clones.

use crate::support::{
    Fixture,
    ItemState::{InReview, Landed, Parked},
    Reason,
};

const TWO_ITEMS: &str = "- [ ] A1 First\n- [ ] A2 Second\n";

fn create_repo(backlog: &str, is_tracked: bool) -> Fixture {
    let repo = Fixture::with_files(&[("README", "")]);
    repo.write_file("BACKLOG.md", backlog);
    if is_tracked {
        repo.commit_files(&[]);
    }
    repo.set_script("any.build", "echo line >>$GBFLEET_ITEM.txt");
    repo
}

#[track_caller]
fn count_spawned(repo: &Fixture, flags: &str) -> usize {
    repo.run_wave(&format!("--no-review {flags}")).assert_exit(Reason::Idle, 0).report().spawned
}

fn switch_to_clone(repo: &mut Fixture, source: &str) {
    repo.run_shell(&format!("git clone -q {source} ../clone"));
    repo.checkout = repo.root.join("clone");
}

#[test]
fn new_plan_item_with_an_old_id_and_title_is_built() {
    for (is_tracked, merge) in [(true, "true"), (false, "true"), (false, "git merge gbfleet/wave")] {
        let repo = create_repo("## Login\n\nProse.\n\n- [ ] A1 Add tests\n", is_tracked);
        assert_eq!(count_spawned(&repo, ""), 1);
        repo.run_shell(merge);
        repo.write_file("BACKLOG.md", "## Payments\n\nProse.\n\n- [ ] A1 Add tests\n");
        repo.run_git("commit -qam plan --allow-empty");
        assert_eq!(count_spawned(&repo, ""), 1);
        assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "line\nline\n");
    }
}

#[test]
fn old_check_mark_is_not_merged_onto_a_new_plan_item() {
    let format_plan = |heading: &str| format!("## {heading}\n\nProse.\n\n- [ ] A1 Add tests\n");
    let repo = create_repo(&format_plan("Login"), true);
    count_spawned(&repo, "");
    repo.commit_files(&[("BACKLOG.md", &format_plan("Payments"))]);
    repo.set_script("A1.build", r#"echo '{"blocked": "how?"}'"#).run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", "BACKLOG.md"), format_plan("Payments"));
}

#[test]
fn item_without_an_id_is_rebuilt_in_a_different_plan() {
    let repo = create_repo("## Login\n- [ ] Form\n- [ ] Tests\n", false);
    count_spawned(&repo, "");
    repo.write_file("BACKLOG.md", "## Cart\n- [ ] Basket\n- [ ] Tests\n");
    count_spawned(&repo, "");
    assert_eq!(repo.list_landed_items(), ["form", "tests", "basket", "tests"]);
}

#[test]
fn reorganizing_headings_rebuilds_nothing() {
    let items = "- [ ] A1 First\n- [ ] A2 Second\n- [ ] A3 Third\n";
    let repo = create_repo(&format!("## Logn\n{items}"), false);
    assert_eq!(count_spawned(&repo, ""), 3);
    for backlog in [format!("## Login\n{items}"), format!("# Plan\n## LOGN!\n{TWO_ITEMS}")] {
        repo.write_file("BACKLOG.md", &backlog);
        assert_eq!(count_spawned(&repo, ""), 0, "{backlog}");
    }
}

#[test]
fn landing_without_a_section_trailer_is_valid_under_any_heading() {
    let repo = create_repo("## Login\n- [ ] A1 First\n", false);
    count_spawned(&repo, "");
    repo.run_shell("message=$(git log -1 --format=%B gbfleet/wave | grep -Ev '^Gbfleet-(Section|Backlog|Base-Position)')
             git branch -f gbfleet/wave $(git commit-tree -p main -m \"$message\" gbfleet/wave^{tree}); rm -r .git/gbfleet");
    repo.write_file("BACKLOG.md", "## Payments\n- [ ] A1 First\n");
    assert_eq!(count_spawned(&repo, ""), 0);
}

#[test]
fn reverted_merge_of_any_kind_reopens_its_items() {
    for is_tracked in [false, true] {
        for merge_and_revert in [
            "git merge --no-ff -m merged gbfleet/wave; git revert --no-edit -m 1 HEAD",
            "git merge --squash gbfleet/wave; git commit -m feature; git revert --no-edit HEAD",
            "git merge --squash gbfleet/wave; git commit --no-edit; git revert --no-edit HEAD",
            "git merge --no-ff -m merged gbfleet/wave; git revert -n -m 1 HEAD; git commit -m 'Back out'",
            "git commit --allow-empty -m first; git cherry-pick main..gbfleet/wave; git revert --no-edit HEAD HEAD~",
        ] {
            let repo = create_repo(TWO_ITEMS, is_tracked);
            count_spawned(&repo, "");
            repo.run_shell(merge_and_revert);
            assert_eq!(count_spawned(&repo, ""), 2, "{merge_and_revert}");
            assert_eq!(repo.read_file("BACKLOG.md"), TWO_ITEMS, "{merge_and_revert}");
            assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "line\n");
        }
    }
}

#[test]
fn restored_or_moved_work_is_marked_done() {
    for change in [
        "git revert --no-edit -m 1 HEAD; git revert --no-edit HEAD",
        "mkdir moved; git mv A1.txt A2.txt moved; git commit -m move",
    ] {
        let repo = create_repo(TWO_ITEMS, false);
        count_spawned(&repo, "");
        repo.run_shell(&format!("git merge --no-ff -m merged gbfleet/wave; {change}"));
        assert_eq!(count_spawned(&repo, ""), 0, "{change}");
        assert_eq!(repo.read_file("BACKLOG.md"), TWO_ITEMS.replace("[ ]", "[x]"), "{change}");
    }
}

#[test]
fn renamed_backlog_keeps_its_landings() {
    for (is_tracked, path) in [(true, "TODO.md"), (true, "plans/q3.md"), (false, "plans/q3.md")] {
        let repo = create_repo(TWO_ITEMS, is_tracked);
        count_spawned(&repo, "");
        repo.run_shell("rm BACKLOG.md");
        let backlog = format!("{TWO_ITEMS}- [ ] A3 Third, with enough text that git detects no rename of the file\n");
        repo.write_file(path, &backlog);
        if is_tracked {
            repo.commit_files(&[]);
        }
        assert_eq!(count_spawned(&repo, &format!("--backlog {path}")), 1);
        assert_eq!(repo.list_landed_items(), ["A1", "A2", "A3"]);
        repo.run_git("merge gbfleet/wave");
        assert_eq!(count_spawned(&repo, &format!("--backlog {path}")), 0);
        assert_eq!(repo.read_file(path), backlog.replace("[ ]", "[x]"));
        assert!(!repo.checkout.join("BACKLOG.md").exists());
    }
}

#[test]
fn renamed_backlog_keeps_parked_state_and_item_branches() {
    let repo = create_repo("- [ ] A1 First\n", false);
    repo.set_script("A1.build", r#"touch draft; echo '{"blocked": "how?"}'"#)
        .run_wave("--no-review")
        .assert_exit(Reason::Stuck, 1);
    for rename in ["mv BACKLOG.md TODO.md", "mv TODO.md TASKS.md"] {
        repo.run_shell(rename);
        let run = repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
        assert_eq!(run.report().spawned, 0);
        assert_eq!(run.get_outcome("A1"), (Parked, 1));
    }
    assert_eq!(repo.set_script("A1.build", "touch final").run_gbfleet("retry A1").exit_code, 0);
    count_spawned(&repo, "");
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["README", "draft", "final"]);
}

#[test]
fn renamed_directory_backlog_keeps_its_landings() {
    let format_task = |number: u32| format!("---\nid: task-{number}\ntitle: Task {number}\nstatus: To Do\n---\n");
    let repo = Fixture::with_files(&[("backlog/tasks/task-1.md", &format_task(1))]);
    count_spawned(&repo, "");
    repo.run_git("mv backlog .backlog");
    repo.commit_files(&[(".backlog/tasks/task-2.md", &format_task(2))]);
    assert_eq!(count_spawned(&repo, ""), 1);
    assert_eq!(repo.read_file_at("gbfleet/wave", ".backlog/tasks/task-1.md"), format_task(1).replace("To Do", "Done"));
}

#[test]
fn fresh_clone_detects_a_rename_from_trailers() {
    let mut repo = create_repo(TWO_ITEMS, true);
    count_spawned(&repo, "");
    repo.run_shell("git mv BACKLOG.md TODO.md; git commit -m rename");
    switch_to_clone(&mut repo, ".");
    repo.run_git("branch gbfleet/wave origin/gbfleet/wave");
    assert_eq!(count_spawned(&repo, ""), 0);
}

#[test]
fn plan_that_shares_one_item_is_not_a_rename() {
    let repo = create_repo("- [ ] A1 First\n- [ ] A2 Old\n- [ ] A3 Older\n", false);
    count_spawned(&repo, "");
    repo.run_shell("rm BACKLOG.md");
    repo.write_file("TODO.md", "- [ ] A1 First\n- [ ] A2 New\n- [ ] A3 Newer\n");
    assert_eq!(count_spawned(&repo, ""), 3);
}

#[test]
fn second_clone_marks_an_untracked_backlog_done_until_it_is_unchecked() {
    for merge in [
        "git merge gbfleet/wave; git push origin :gbfleet/wave",
        "git merge --squash gbfleet/wave; git commit --no-edit; git push origin :gbfleet/wave",
        "git merge --squash gbfleet/wave; git commit -m feature",
    ] {
        let mut repo = create_repo(TWO_ITEMS, false);
        repo.run_shell("git clone -q --bare . ../origin.git; git remote add origin ../origin.git");
        assert_eq!(count_spawned(&repo, "--push"), 2);
        repo.run_shell(&format!("{merge}; git push origin main"));
        switch_to_clone(&mut repo, "../origin.git");
        repo.write_file("BACKLOG.md", TWO_ITEMS);
        assert_eq!(count_spawned(&repo, "--push"), 0, "{merge}");
        assert_eq!(repo.read_file("BACKLOG.md"), TWO_ITEMS.replace("[ ]", "[x]"), "{merge}");
        repo.write_file("BACKLOG.md", "- [ ] A1 First\n");
        assert_eq!(count_spawned(&repo, "--push"), 1, "{merge}");
    }
}

#[test]
fn task_added_to_a_large_directory_backlog_during_a_wave_is_built() {
    let repo = Fixture::with_files(&[("README", "")]);
    let write_task = |number: u32, status: &str| {
        let task = format!("---\nid: task-{number}\ntitle: Task {number}\nstatus: {status}\n---\n");
        repo.write_file(&format!("backlog/tasks/task-{number}.md"), task);
    };
    (1..=150).for_each(|number| write_task(number, if number == 1 { "To Do" } else { "Done" }));
    let wave = repo.set_script("task-1.build", "mark began; await go; touch one").start_wave("--no-review");
    repo.wait_for_marker("began");
    write_task(151, "To Do");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("task-151"), (Landed, 1));
}

#[test]
fn finished_build_of_an_old_plan_is_not_reused() {
    let repo = Fixture::with_backlog("## Login\n- [ ] T1 Add tests\n");
    repo.set_script("T1.review", "echo no verdict");
    assert_eq!(repo.run_wave("").assert_exit(Reason::ReviewUnsigned, 1).get_outcome("T1"), (InReview, 1));
    repo.commit_files(&[("BACKLOG.md", "## Billing\n- [ ] T1 Add tests\n")]);
    repo.set_script("T1.build", "touch billing").set_script("T1.review", "approve");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("T1"), (Landed, 1));
    assert!(repo.list_files_at("gbfleet/wave").contains(&"billing".into()));
}

/// The number of builds after the backlog has changed from `before`, which was built, to `after`.
fn count_builds_after_edit(before: &str, after: &str) -> usize {
    let repo = create_repo(before, true);
    count_spawned(&repo, "");
    repo.commit_files(&[("BACKLOG.md", after)]);
    count_spawned(&repo, "")
}

#[test]
fn template_section_of_a_new_plan_is_built() {
    let template = "## Wrap-up\n- [ ] Add tests\n- [ ] Update the docs\n- [ ] Clean up\n";
    for (before, after, expected_count) in [
        ("# Login\n## Build\n- [ ] Add the form\n", "# Billing\n## Build\n- [ ] Add invoices\n", 4),
        ("## Build\n- [ ] Add the form\n", "# Billing\n## Build\n- [ ] Add invoices\n", 4),
        ("# Release 1\n", "# Release 2\n", 3),
        ("# Release 1\n", "# Release 2\n- [ ] Announce it\n", 4),
    ] {
        let build_count = count_builds_after_edit(&format!("{before}{template}"), &format!("{after}{template}"));
        assert_eq!(build_count, expected_count, "{after}");
    }
}

#[test]
fn heading_edit_within_one_plan_builds_only_new_items() {
    let three_items = format!("{TWO_ITEMS}- [ ] A3 Third\n");
    for (before, after, expected_count) in [
        (format!("## Sgn-in\n{TWO_ITEMS}"), format!("## Sign-in\n{TWO_ITEMS}"), 0),
        (format!("## Todo\n{TWO_ITEMS}"), "## Todo\n- [ ] A2 Second\n## In review\n- [ ] A1 First\n".into(), 0),
        (format!("## Auth\n{TWO_ITEMS}"), format!("## Auth and users\n{three_items}"), 1),
        (format!("## Auth\n{three_items}"), format!("## Accounts\n{three_items}- [ ] A4 Fourth\n"), 1),
    ] {
        assert_eq!(count_builds_after_edit(&before, &after), expected_count, "{after}");
    }
}

#[test]
fn amended_landing_without_trailers_is_done_only_if_its_paths_match() {
    for (amend, expected_count) in [
        ("echo edit >>A2.txt; git commit -a --amend -m reworded", 0),
        ("git commit --amend -m reworded; echo edit >>A2.txt; git commit -a --amend -m again", 0),
        ("git rm A2.txt; echo edit >README; git commit -a --amend -m unrelated", 1),
    ] {
        let repo = create_repo(TWO_ITEMS, false);
        count_spawned(&repo, "");
        repo.run_shell(&format!("git merge gbfleet/wave; {amend}"));
        assert_eq!(count_spawned(&repo, ""), expected_count, "{amend}");
    }
}
