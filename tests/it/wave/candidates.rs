//! `--candidates`: several builds of one item, of which the best lands.

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Landed, MockForge, Reason},
};

const VERIFY_FLAG: &str = "--verify '! grep -qs wrong A1.txt'";
/// A judge that prefers the change containing `best`, in either position.
const UNBIASED_JUDGE: &str = r#"prompt=$OUT/$job.$GBFLEET_ATTEMPT.prompt
grep -q '^# Change B' "$prompt" || { approve; exit; }
sed '/^# Change B/q' "$prompt" | grep -q +best && echo '{"winner": "A"}' || echo '{"winner": "B"}'"#;

fn create_repo_with_candidates(builds: &[&str]) -> Fixture {
    let repo = Fixture::with_items(1);
    let cases: String = builds.iter().zip(1..).map(|(build, number)| format!("{number}) {build} ;;\n")).collect();
    repo.set_script("A1.build", &format!("case $GBFLEET_CANDIDATE in\n{cases}*) echo repaired >A1.txt ;;\nesac"));
    repo
}

#[test]
fn passing_candidate_lands_in_any_order() {
    let builds = ["echo 'All done, and it is flawless'", "echo wrong >A1.txt", "echo right >A1.txt"];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let repo = create_repo_with_candidates(&order.map(|index| builds[index]));
        let run = repo.run_wave(&format!("--candidates 3 {VERIFY_FLAG}")).assert_exit(Reason::Idle, 0);
        assert_eq!(run.get_outcome("A1"), (Landed, 1));
        assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "right\n");
        let chosen =
            run.get_item("A1").candidates.as_array().unwrap().iter().position(|candidate| candidate["chosen"] == true);
        assert_eq!(chosen, order.iter().position(|&index| index == 2));
        assert_eq!(run.report().items.len(), 1);
        assert_contains!(repo.read_file_at("gbfleet/wave", "BACKLOG.md"), "[x] A1");
    }
}

#[test]
fn judge_compares_candidates_in_both_orders() {
    let repo = create_repo_with_candidates(&["echo good >A1.txt", "echo best >A1.txt", "echo fair >A1.txt"]);
    repo.set_script("A1.review", UNBIASED_JUDGE);
    repo.run_wave("--candidates 3").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "best\n");
    assert_eq!(repo.list_started_jobs().iter().filter(|job| *job == "A1.review").count(), 5);
}

#[test]
fn losing_candidate_branches_are_kept_until_gc() {
    let repo = create_repo_with_candidates(&["echo good >A1.txt", "echo best >A1.txt", "echo fair >A1.txt"]);
    repo.set_script("A1.review", UNBIASED_JUDGE).run_wave("--candidates 3").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_branches(), ["gb/wave-A1+candidate1", "gb/wave-A1+candidate3", "gbfleet/wave", "main"]);
    repo.run_gbfleet("gc");
    assert_eq!(repo.list_branches(), ["gbfleet/wave", "main"]);
}

#[test]
fn position_biased_judge_does_not_affect_the_choice() {
    let landed = [["echo one >A1.txt", "echo two >A1.txt"], ["echo two >A1.txt", "echo one >A1.txt"]].map(|builds| {
        let repo = create_repo_with_candidates(&builds);
        repo.set_script("A1.review", r#"echo '{"winner": "A", "verdict": "approve"}'"#);
        let run = repo.run_wave("--candidates 2").assert_exit(Reason::Idle, 0);
        assert_contains!(run.stderr, "neither is preferred in both orders");
        repo.read_file_at("gbfleet/wave", "A1.txt")
    });
    assert_eq!(landed[0], landed[1]);
}

#[test]
fn candidates_run_concurrently_on_different_providers() {
    let repo = Fixture::with_backlog("- [ ] A1 One\n- [ ] A2 Two\n  - after: A1\n");
    repo.write_fleet_file("providers.a.command = ['worker', 'a']\nproviders.b.command = ['worker', 'b']");
    repo.set_script("A1.build", "mark $1; await a; await b; echo $1 >A1.txt")
        .set_script("A2.build", "cp A1.txt A2.txt");
    let run = repo.run_gbfleet("until --candidates 2").assert_exit(Reason::Idle, 0);
    assert_eq!([0, 1].map(|index| &run.get_item("A1").candidates[index]["author"]["provider"]), ["a", "b"]);
    assert_eq!(repo.list_landed_items(), ["A1", "A2"]);
}

#[test]
fn retry_starts_from_a_nonempty_candidate_if_none_passes() {
    let repo = create_repo_with_candidates(&["true", "echo wrong >A1.txt; echo kept >kept.txt"]);
    let run = repo.run_wave(&format!("--candidates 2 {VERIFY_FLAG}")).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 2));
    assert_eq!(repo.read_file_at("gbfleet/wave", "kept.txt"), "kept\n");
}

#[test]
fn killed_wave_rebuilds_no_candidate() {
    let repo = create_repo_with_candidates(&["echo good >A1.txt", "mark began; await go; echo best >A1.txt"]);
    repo.set_script("A1.review", UNBIASED_JUDGE);
    let mut wave = repo.start_wave("--candidates 2 --verify true");
    wave.wait_for_stderr("A1: verify passed");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    repo.create_marker("go");
    repo.run_wave("--verify true").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "best\n");
    assert_eq!(repo.list_started_jobs().iter().filter(|job| *job == "A1.build").count(), 2);
}

#[test]
fn capped_waves_repeat_no_comparison() {
    let repo = create_repo_with_candidates(&["echo good >A1.txt", "echo best >A1.txt", "echo fair >A1.txt"]);
    repo.set_script("A1.review", UNBIASED_JUDGE);
    for _ in 0..4 {
        repo.run_wave("--candidates 3 --max-children 1").assert_exit(Reason::Cap, 1);
    }
    repo.run_wave("--candidates 3 --max-children 1").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "best\n");
    assert_eq!(repo.list_started_jobs().len(), 3 + 4 + 1);
}

#[test]
fn split_with_an_unchanged_first_part_starts_no_new_candidates() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.rule", r#"echo '{"split": [{"title": "PART-none"}, {"title": "PART-all"}]}'"#);
    repo.set_script(
        "A1.build",
        r#"case $(grep -x 'PART-[a-z]*' "$OUT/$job.$GBFLEET_ATTEMPT.prompt") in
        PART-none) echo 'Nothing to do.' ;; PART-all) echo all >A1.txt ;; *) echo '{"blocked": "too big"}' ;; esac"#,
    );
    repo.run_wave("--candidates 2 --captain --no-review --max-children 4").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.build", "A1.rule", "A1.build", "A1.build"]);
}

#[test]
fn only_the_chosen_candidate_of_an_issue_is_pushed() {
    let mut repo = Fixture::with_files(&[("shared.txt", "value = 0\n")]);
    let forge = MockForge::attach(&mut repo);
    forge.open_issue("maintainer", "Task", Some("maintainer"));
    repo.set_script("GH-1.build", "[ $GBFLEET_CANDIDATE = 2 ] && echo best >A1.txt || echo good >A1.txt");
    repo.set_script("GH-1.review", UNBIASED_JUDGE);
    repo.run_wave("--backlog github:acme/widgets --candidates 2 --merge --check-delay 0.05 --verify true")
        .assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_git("-C ../origin.git show main:A1.txt"), "best");
    assert!(!repo.run_git("-C ../origin.git branch").contains("candidate"));
}
