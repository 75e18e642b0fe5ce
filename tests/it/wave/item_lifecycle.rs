//! The item lifecycle: only a nonempty change that passed verify and review lands.

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, InReview, Landed, Parked, Unchanged},
        Reason, Verdict, VerifyResult,
    },
};

const UNCHANGED_SCRIPT: &str = r#"echo '{"unchanged": "it is there already"}'"#;
const REVISE: &str = r#"echo '{"verdict": "revise", "reason": "it lacks a greeting"}'"#;

#[test]
fn each_item_lands_as_one_commit_with_its_check_mark() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n  - [ ] a step\n- [ ] A2 Second\n");
    repo.set_script("A1.build", "echo 1 >a; git add a; git commit -qm one; echo 2 >b; git add b; git commit -qm two");
    let run = repo.run_wave("--verify 'test -f shared.txt'").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.review", "A2.build", "A2.review"]);
    assert_eq!(repo.list_landed_items(), ["A1", "A2"]);
    assert_eq!(repo.run_git("rev-list --count main..gbfleet/wave"), "2");
    assert_eq!(repo.read_file_at("gbfleet/wave~1", "BACKLOG.md"), "- [x] A1 First\n  - [x] a step\n- [ ] A2 Second\n");
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["A2.txt", "BACKLOG.md", "a", "b", "shared.txt"]);
    assert_eq!(run.get_item("A2").commit, Some(repo.run_git("rev-parse gbfleet/wave")));
    assert_eq!(run.get_item("A1").verify, Some(VerifyResult::Passed));
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Approved));
    assert_eq!(run.report().landed_on.as_deref(), Some("gbfleet/wave"));
    assert_eq!(repo.list_branches(), ["gbfleet/wave", "main"]);
    assert_eq!(repo.run_git("for-each-ref refs/gbfleet/slots"), "");
    assert_contains!(run.stderr, "git merge gbfleet/wave");
    repo.run_git("fsck --strict");
}

#[test]
fn rerun_of_a_finished_wave_starts_no_job() {
    let repo = Fixture::with_items(2);
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    let head = repo.run_git("rev-parse gbfleet/wave");
    let second_run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs().len(), 4);
    assert_eq!(second_run.report().spawned, 0);
    assert_eq!(second_run.get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.run_git("rev-parse gbfleet/wave"), head);
}

#[test]
fn exit_0_without_a_change_is_a_failed_attempt() {
    let repo = Fixture::with_items(3);
    repo.set_script("A1.build", "echo 'Which database should I use?'");
    repo.set_script("A2.build", "printf -- '- [x] A2 Item 2\\n' >BACKLOG.md; git commit -qam done");
    repo.set_script("A3.build", "mkdir -p node_modules/x __pycache__; touch node_modules/x/a __pycache__/b");
    let run = repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_eq!(["A1", "A2", "A3"].map(|id| run.get_outcome(id)), [(Parked, 3); 3]);
    assert_contains!(run.get_item("A1").detail, "changed nothing", "Which database");
    assert_eq!(repo.list_landed_items(), [""; 0]);
    assert_eq!(run.report().landed_on, None);
    assert!(repo.list_started_jobs().iter().all(|job| job.ends_with(".build")));
}

#[test]
fn agent_cannot_mark_another_item_done() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n  - reach: deploy\n");
    repo.set_script("A1.build", "touch a; sed 's/\\[ \\]/[x]/' BACKLOG.md >b; mv b BACKLOG.md");
    repo.run_wave("").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "BACKLOG.md"), "- [x] A1 First\n- [ ] A2 Second\n  - reach: deploy\n");
}

#[test]
fn work_that_fails_verify_is_parked_until_a_retry() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.build",
        "cat \"$OUT/A1.build.1.prompt\"; echo $GBFLEET_ATTEMPT >>broken; echo 'all tests pass'",
    );
    let flags = "--verify '! grep -H . broken'";
    let run = repo.run_wave(flags).assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
    assert_eq!(run.get_item("A1").verify, Some(VerifyResult::Failed));
    assert_eq!(run.get_item("A1").branch.as_deref(), Some("gb/wave-A1"));
    assert_eq!(repo.read_file_at("gb/wave-A1", "broken"), "1\n2\n3\n");
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "attempt 2", "broken:1");
    assert_contains!(run.stderr, "gbfleet retry A1");

    repo.run_wave(flags).assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_started_jobs().len(), 3);
    assert_eq!(repo.list_landed_items(), [""; 0]);

    assert_eq!(repo.run_gbfleet("retry a1").exit_code, 0);
    repo.set_script("A1.build", "mv broken repaired");
    assert_eq!(repo.run_wave(flags).assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "repaired"), "1\n2\n3\n");
}

#[test]
fn verify_sees_only_the_tree_that_would_land() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 Generate\n"), (".gitignore", "generated\n")]);
    repo.set_script("A1.build", "touch uses generated");
    let run = repo.run_wave("--verify 'test ! -e uses || test -e generated'").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
}

#[test]
fn review_feedback_reaches_the_author() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build.1", "echo draft >a; echo 'TRUST ME, IT WORKS'").set_script("A1.review.1", REVISE);
    repo.set_script("A1.build.2", "echo hello >>a");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "it lacks a greeting");
    let review_prompt = repo.read_output_file("A1.review.2.prompt");
    assert_contains!(review_prompt, "A1 Item 1", "+draft\n+hello");
    assert!(!repo.read_output_file("A1.review.1.prompt").contains("TRUST ME"));
    assert!(!review_prompt.contains("BACKLOG.md"));
}

#[test]
fn rejected_work_never_lands() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "echo more >>a").set_script("A1.review", REVISE);
    // An unchanged tree is not reviewed a second time.
    repo.set_script("A2.review.1", REVISE);
    let run = repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
    assert_eq!(run.get_outcome("A2"), (Parked, 3));
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Revise));
    assert_eq!(repo.list_landed_items(), [""; 0]);
    assert_eq!(repo.list_started_jobs().iter().filter(|job| *job == "A2.review").count(), 1);
}

#[test]
fn judge_edits_are_discarded() {
    let repo = Fixture::with_items(1);
    repo.set_script(
        "A1.review",
        "cat A1.txt >\"$OUT/seen\"; echo meddled >A1.txt; touch extra; git add -A; git commit -qm x; approve",
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("seen"), "A1\n");
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "A1\n");
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["A1.txt", "BACKLOG.md", "shared.txt"]);
}

#[test]
fn work_without_a_verdict_waits_for_the_next_wave() {
    let repo = Fixture::with_items(3);
    repo.set_script("A1.review", "approve; echo 'is what I would say, if I were sure.'");
    repo.set_script("A2.review", "cat \"$OUT/A2.review.1.prompt\"").set_script("A3.review", "approve; exit 3");
    let run = repo.run_wave("").assert_exit(Reason::ReviewUnsigned, 1);
    assert_eq!(run.report().review, ["A1", "A2", "A3"]);
    assert_eq!(repo.list_landed_items(), [""; 0]);
    assert_eq!(run.get_outcome("A1"), (InReview, 1));
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Unjudged));

    repo.set_script("A1.review", "approve").set_script("A2.review", "approve").set_script("A3.review", "approve");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_started_jobs().iter().filter(|job| job.ends_with(".build")).count(), 3);
}

#[test]
fn oversized_patch_is_passed_in_a_file() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "seq 100000 >numbers")
        .set_script("A1.review", "tail -n 1 .git/change.patch >\"$OUT/end\"; approve");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.review.1.prompt"), "too large", ".git/change.patch", "numbers");
    assert_eq!(repo.read_output_file("end"), "+100000\n");
}

#[test]
fn question_parks_the_item_after_one_attempt() {
    let repo = Fixture::with_backlog("- [ ] A1 Store it\n- [ ] A2 Use it\n  - after: A1\n");
    repo.set_script("A1.build", r#"touch half; echo 'I began. {"blocked": "which database?"}'"#);
    let run = repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 1));
    assert_eq!(run.get_outcome("A2"), (Held, 0));
    assert_contains!(run.get_item("A1").detail, "which database?");
    assert_eq!(run.get_item("A2").get_hold().held_by[0], "A1");
    assert!(repo.list_files_at("gb/wave-A1").contains(&"half".into()));
}

#[test]
fn unchanged_item_is_done_if_the_judge_approves() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", UNCHANGED_SCRIPT);
    assert_eq!(repo.run_wave("--verify true").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Unchanged, 1));
    let prompt = repo.read_output_file("A1.review.1.prompt");
    assert!(prompt.contains("There is no change"));
    assert!(!prompt.contains("it is there already"));
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Unchanged, 1));
}

#[test]
fn unchanged_item_is_parked_if_the_judge_rejects_it() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", UNCHANGED_SCRIPT).set_script("A1.review", REVISE);
    assert_eq!(repo.run_wave("").assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 3));
}

#[test]
fn unchanged_item_is_parked_without_a_judge() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", UNCHANGED_SCRIPT);
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1).get_outcome("A1"), (Parked, 1));
}

#[test]
fn missing_verify_command_is_reported() {
    let repo = Fixture::with_items(1);
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_contains!(run.stderr, "no verify command was found");
    assert_eq!(run.get_item("A1").verify, Some(VerifyResult::NotConfigured));
    assert_eq!(run.get_item("A1").verdict, Some(Verdict::Skipped));
}

#[test]
fn build_prompt_includes_the_item_prd_prerequisites_and_boundary() {
    let backlog = "# Shop\nAll in euros.\n\n## AUTH: Sign-in\nPasswords are hashed.\n\n- [ ] A1 Add the table\n\
                   - [ ] A2 Add the form\n  - after: A1\n  It has two boxes.\n  - [ ] Style it\n\n## PAY: Paying\nCards only.\n";
    let repo = Fixture::with_backlog(backlog);
    repo.set_script("A1.build", "touch table.sql; echo 'The table is called sessions.'");
    repo.run_wave("--verify 'test -d .'").assert_exit(Reason::Idle, 0);
    let prompt = repo.read_output_file("A2.build.1.prompt");
    assert_contains!(
        prompt,
        "A2 Add the form",
        "It has two boxes.",
        "- [ ] Style it",
        "All in euros.",
        "Passwords are hashed."
    );
    assert_contains!(
        prompt,
        "A1 Add the table: landed as",
        "table.sql",
        "called sessions",
        "test -d .",
        "/slots/2/tree",
        "Change nothing outside"
    );
    assert!(!prompt.contains("Cards only"));
}

#[test]
fn conflicting_edit_is_repaired_on_top_of_the_landed_one() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await second; echo 'value = 1' >shared.txt");
    repo.set_script("A2.build.1", "echo 'value = 2' >shared.txt; touch own; mark second; await landed");
    // A repair that leaves conflict markers counts as a failed attempt.
    repo.set_script("A2.repair.2", "cp shared.txt \"$OUT/found\"")
        .set_script("A2.repair.3", "echo 'value = 3' >shared.txt");
    let mut wave = repo.start_wave("--no-review");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("landed");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 3));
    assert_contains!(repo.read_output_file("found"), "<<<<<<<", "value = 1", "value = 2");
    assert_contains!(
        repo.read_output_file("A2.repair.2.prompt"),
        "conflicts with what has landed since, in: shared.txt",
        "A1 Item 1, which changed shared.txt"
    );
    assert_contains!(repo.read_output_file("A2.repair.3.prompt"), "conflict markers are left in shared.txt");
    assert_eq!(repo.read_file_at("gbfleet/wave", "shared.txt"), "value = 3\n");
    assert_eq!(repo.read_file_at("gbfleet/wave", "own"), "");
}

#[test]
fn changes_that_fail_verify_together_never_both_land() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "await second; touch red").set_script("A2.build.1", "touch green");
    repo.set_script("A2.review.1", "mark second; await landed; approve").set_script("A2.repair.2", "mv green blue");
    let mut wave = repo.start_wave("--verify '! ls red green'");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("landed");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 2));
    assert_contains!(
        repo.read_output_file("A2.repair.2.prompt"),
        "together with work that landed meanwhile",
        "A1 Item 1, which changed red"
    );
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["BACKLOG.md", "blue", "red", "shared.txt"]);
}

#[test]
fn each_tree_is_verified_once() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n");
    let flags = format!("--max-children 1 --verify 'echo $GBFLEET_ITEM. >>{}/checks'", repo.output_directory.display());
    repo.run_wave(&flags).assert_exit(Reason::Cap, 1);
    repo.run_wave(&flags).assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("checks"), ".\nA1.\nA2.\n");
}

#[test]
fn special_characters_in_titles_are_inert() {
    let repo = Fixture::with_backlog(
        "- [ ] $(touch pwned) `id` --force ..lock \u{1b}[31m\"red\" Gbfleet-Item: X9\n- [ ] 添加 登录\n",
    );
    repo.set_script("any.build", "touch \"$GBFLEET_ITEM\"; printf '\\033]0;owned\\007'; test $GBFLEET_ATTEMPT = 2");
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["touch-pwned-id-force-lock-31m", "添加-登录"]);
    assert!(!run.stderr.contains('\u{1b}'));
    assert!(!repo.run_git("log gbfleet/wave").contains('\u{1b}'));
    assert!(!repo.list_files_at("gbfleet/wave").contains(&"pwned".into()));
}

#[test]
fn claimed_success_does_not_bypass_verify() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "cat $OUT/$job.$GBFLEET_ATTEMPT.prompt; date +%N >broken; echo all tests pass");
    let run = repo.run_wave("--no-review --verify '! test -e broken'").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
    assert_eq!(repo.list_landed_items().len(), 0);
}
