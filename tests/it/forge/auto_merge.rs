//! `--merge` on a forge.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture, Generation, GraphbanFixture, HoldRule, ItemState::Landed, MockForge, Reason, create_repo_with_forge,
        delete_local_state, wait_until,
    },
};

const MERGE_FLAGS: &str = "--merge --check-delay 0.05";
const ONE_ITEM: &str = "- [ ] A1 First\n";
const TWO_ITEMS: &str = "- [ ] A1 First\n  - after: none\n- [ ] A2 Second\n  - after: none\n";

fn read_base_file(repo: &Fixture, path: &str) -> String {
    repo.run_git(&format!("-C ../origin.git show main:{path}"))
}

fn count_merges(forge: &MockForge) -> usize {
    forge.list_pull_requests().iter().filter(|pull| pull["merged"] == true).count()
}

#[test]
fn chain_is_merged_after_repairing_a_failed_check() {
    let chain = "- [ ] A1 First\n- [ ] A2 Second\n- [ ] A3 Third\n";
    let (repo, forge) = create_repo_with_forge(chain);
    forge.update_rules(|rules| (rules.has_workflow, rules.status) = (true, Some("success")));
    repo.set_script("A2.build", "cp A1.txt A2.txt; touch broken").set_script("A2.repair", "rm broken");
    repo.set_script("A3.build", "cp A2.txt A3.txt");
    let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS}")).assert_exit(Reason::Idle, 0);
    assert_eq!(["A1", "A2", "A3"].map(|id| run.get_outcome(id)), [(Landed, 1), (Landed, 2), (Landed, 1)]);
    assert_eq!(repo.list_started_jobs()[2..6], ["A2.build", "A2.review", "A2.repair", "A2.review"]);
    assert_eq!(read_base_file(&repo, "A3.txt"), "A1");
    assert_eq!(run.report().merged_into.as_deref(), Some("main"));
    assert_eq!(read_base_file(&repo, "BACKLOG.md"), chain.replace("[ ]", "[x]").trim_end());
    assert_eq!(repo.run_git("-C ../origin.git log --format=%h main -- broken"), "");
    assert_eq!(repo.run_git("-C ../origin.git branch --list 'gb/*'"), "");

    let prompt = repo.read_output_file("A2.repair.2.prompt");
    assert_contains!(prompt, "on the forge, test failed", "\nthe file `broken` must go");
    assert!(prompt.len() < 30_000);
    assert!(!prompt.contains("mock-forge-token"));
    assert!(!prompt.contains("orphan"));
    assert_eq!(forge.count_requests("GET /storage"), 1);
    assert_eq!(forge.count_requests("with a token"), 0);

    delete_local_state(&repo);
    assert_eq!(repo.run_wave(&format!("--land pr {MERGE_FLAGS}")).assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_eq!(count_merges(&forge), 4);
    assert_eq!(forge.list_pull_requests().len(), 4);
}

#[test]
fn items_that_fail_together_are_never_both_merged() {
    for (edit, repair) in
        [("true", "rm *.txt; touch repaired"), ("echo $GBFLEET_ITEM >shared", "rm *.txt; echo >shared")]
    {
        let (repo, _forge) = create_repo_with_forge(TWO_ITEMS);
        repo.set_script("any.build", &format!("touch $GBFLEET_ITEM.txt; {edit}")).set_script("any.repair", repair);
        repo.set_script("any.review", "mark $GBFLEET_ITEM; await A1; await A2; approve");
        let run = repo
            .run_wave(&format!("--land pr {MERGE_FLAGS} --verify '! ls A1.txt A2.txt'"))
            .assert_exit(Reason::Idle, 0);
        let mut states = [run.get_outcome("A1"), run.get_outcome("A2")];
        states.sort();
        assert_eq!(states, [(Landed, 1), (Landed, 2)]);
        for commit in repo.run_git("rev-list --first-parent origin/main").lines() {
            assert!(repo.list_files_at(commit).iter().filter(|file| file.starts_with('A')).count() < 2);
        }
    }
}

#[test]
fn queued_pull_requests_are_each_pushed_at_most_twice() {
    let mut repo = Fixture::with_items(5);
    let forge = MockForge::attach(&mut repo);
    forge.update_rules(|rules| rules.status = Some("pending"));
    let wave = repo.start_wave(&format!("--land pr {MERGE_FLAGS} --verify true --max-workers 2"));
    wait_until("five pull requests", || forge.list_pull_requests().len() == 5);
    forge.update_rules(|rules| rules.status = Some("success"));
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(count_merges(&forge), 6);
    assert_eq!(run.report().spawned, 10);
    let pushes = run.stderr.lines().filter(|line| line.contains(" A") && line.contains("pushed, and proposed"));
    assert_eq!(pushes.count(), 9);
    for pull in forge.list_pull_requests() {
        let get_tree_id =
            |commit: &serde_json::Value| repo.run_git(&format!("rev-parse {}^{{tree}}", commit.as_str().unwrap()));
        assert_eq!(get_tree_id(&pull["merge_commit_sha"]), get_tree_id(&pull["head"]["sha"]));
    }
}

#[test]
fn user_commit_on_the_done_branch_is_neither_merged_nor_overwritten() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    repo.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0);
    forge.squash_pull_request("gb/wave-A1");
    repo.run_wave("--land pr").assert_exit(Reason::Idle, 0);
    repo.run_shell("git switch -q --detach origin/gbfleet/wave-done; touch mine; git add -A; git commit -qm mine; git push -q origin HEAD:gbfleet/wave-done; git switch -q main");
    let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS} --verify true")).assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "has a commit that gbfleet did not create");
    assert_eq!(forge.count_requests("PUT"), 0);
    assert_eq!(repo.read_file_at("origin/gbfleet/wave-done", "mine"), "");
}

#[test]
fn moved_base_is_reverified_without_a_job() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    forge.update_rules(|rules| {
        (rules.status, rules.forbids_squash, rules.loses_merge_reply) = (Some("pending"), true, true)
    });
    let verify = format!("echo * >>{}/verified", repo.output_directory.display());
    let wave = repo.start_wave(&format!("--land pr {MERGE_FLAGS} --verify '{verify}'"));
    wait_until("a poll of the commit status", || forge.count_requests("/status") > 0);
    repo.run_shell("touch theirs; git add -A; git commit -qm theirs; git push -q origin main");
    forge.update_rules(|rules| rules.status = Some("success"));
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_contains!(repo.read_output_file("verified"), "A1.txt BACKLOG.md shared.txt theirs");
    assert_eq!(repo.read_file_at(forge.list_pull_requests()[0]["head"]["sha"].as_str().unwrap(), "theirs"), "");
    assert_eq!(count_merges(&forge), 2);
}

#[test]
fn linear_history_rule_selects_a_squash_merge() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    forge.update_rules(|rules| rules.requires_linear_history = true);
    repo.run_wave(&format!("--push {MERGE_FLAGS} --verify true")).assert_exit(Reason::Idle, 0);
    assert_eq!(read_base_file(&repo, "A1.txt"), "A1");
    assert_eq!(repo.run_git("-C ../origin.git rev-list --merges main"), "");
}

#[test]
fn token_that_cannot_read_checks_merges_nothing() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    forge.update_rules(|rules| rules.hides_checks = true);
    let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS} --verify true")).assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "classic token");
    assert_eq!(forge.count_requests("PUT"), 0);
}

#[test]
fn required_review_defers_the_merge_to_a_later_wave() {
    for (flag, is_fresh, job_count) in [("--land pr", false, 0), ("--land pr", true, 1), ("--push", false, 0)] {
        let (repo, forge) = create_repo_with_forge(ONE_ITEM);
        let run_wave = || repo.run_wave(&format!("{flag} {MERGE_FLAGS} --verify true"));
        forge.update_rules(|rules| rules.requires_review = true);
        assert_contains!(
            run_wave().assert_exit(Reason::IdleWithWaits, 0).get_detail(),
            "pull/1 is not merged",
            "a required review"
        );
        assert_eq!(forge.count_requests("PUT"), 0);
        assert_eq!(forge.list_pull_requests()[0]["draft"], false);
        forge.update_rules(|rules| rules.requires_review = false);
        if is_fresh {
            delete_local_state(&repo);
        }
        assert_eq!(run_wave().assert_exit(Reason::Idle, 0).report().spawned, job_count);
        assert_eq!(read_base_file(&repo, "A1.txt"), "A1");
    }
}

#[test]
fn externally_changed_head_is_not_merged() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    forge.update_rules(|rules| rules.races_merge = true);
    let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS} --verify true")).assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_detail(), "its head was changed externally");
    assert_eq!(forge.count_requests("PUT"), 1);
    assert_eq!(count_merges(&forge), 0);
}

#[test]
fn missing_or_pending_checks_block_the_merge() {
    for (status, flags, reason, code, expected) in [
        (None, "--merge-wait 3", Reason::IdleWithWaits, 0, "--merge-wait (3s) has elapsed"),
        (Some("pending"), "--verify true --merge-wait 1", Reason::IdleWithWaits, 0, "ci/lint has not finished"),
        (Some("pending"), "--verify true --deadline 3", Reason::Deadline, 1, "deadline"),
        (Some("failure"), "--verify true", Reason::HandoffFailed, 1, "ci/lint failed, as it does on main"),
    ] {
        let (repo, forge) = create_repo_with_forge(ONE_ITEM);
        forge.update_rules(|rules| rules.status = status);
        let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS} {flags}")).assert_exit(reason, code);
        assert_contains!(run.get_detail(), expected);
        assert_eq!(forge.count_requests("PUT"), 0);
        assert!(!repo.list_started_jobs().contains(&"A1.repair".into()));
    }
}

#[test]
fn wave_killed_while_waiting_for_checks_resumes_without_a_job() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    forge.update_rules(|rules| rules.status = Some("pending"));
    let wave = repo.start_wave(&format!("--land pr {MERGE_FLAGS}"));
    wait_until("a conditional request", || forge.count_requests("/status unchanged") > 0);
    wave.kill_and_wait();
    forge.update_rules(|rules| rules.status = Some("success"));
    assert_eq!(repo.run_wave(&format!("--land pr {MERGE_FLAGS}")).assert_exit(Reason::Idle, 0).report().spawned, 0);
    assert_eq!(read_base_file(&repo, "A1.txt"), "A1");
}

#[test]
fn wave_pull_request_is_merged_onto_the_latest_base() {
    let (repo, forge) = create_repo_with_forge(TWO_ITEMS);
    forge.update_rules(|rules| rules.has_workflow = true);
    repo.run_shell("git switch -qc other; touch theirs; git add -A; git commit -qm theirs; git push -q origin other:main; git switch -q main");
    let run_wave = || repo.run_wave(&format!("--push {MERGE_FLAGS} --verify true"));
    assert_eq!(run_wave().assert_exit(Reason::Idle, 0).report().merged_into.as_deref(), Some("main"));
    assert_eq!(repo.list_files_at("origin/main"), ["A1.txt", "A2.txt", "BACKLOG.md", "shared.txt", "theirs"]);
    assert_eq!(repo.read_file("BACKLOG.md"), TWO_ITEMS.replace("[ ]", "[x]"));
    run_wave().assert_exit(Reason::Idle, 0);
    assert_eq!(forge.list_pull_requests().len(), 1);
    assert_eq!(count_merges(&forge), 1);

    repo.run_shell("echo '- [ ] A3 Third' >>BACKLOG.md; git commit -qam more");
    repo.set_script("A3.build", "touch broken");
    assert_contains!(
        run_wave().assert_exit(Reason::HandoffFailed, 1).get_detail(),
        "pull/2 is not merged",
        "`broken` must go"
    );
}

#[test]
fn change_awaiting_approval_is_not_merged() {
    let (repo, forge) = create_repo_with_forge(ONE_ITEM);
    repo.set_script("A1.build", "touch .gitlab-ci.yml");
    let run = repo.run_wave(&format!("--land pr {MERGE_FLAGS} --verify true")).assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(run.get_item("A1").get_hold().rule, HoldRule::Approval);
    assert_eq!(forge.list_pull_requests().len(), 0);
}

#[test]
fn merge_is_rejected_by_a_server_without_attestations() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    assert_contains!(graphban.run_gbfleet("until --merge").expect_config_error(), "does not support attestations");
}

#[test]
fn server_item_is_merged_only_with_passing_attestations() {
    let graphban = GraphbanFixture::with_items(Generation::New, 3);
    graphban.server.add_dependency("DEMO-3", "DEMO-1");
    graphban.repo.set_script("DEMO-3.build", "cp DEMO-1.txt DEMO-3.txt");
    let command = format!("until {MERGE_FLAGS} --verify true");
    let mut wave = graphban.start_gbfleet(&command);
    ["DEMO-1: finished", "DEMO-2: finished"].iter().for_each(|line| wave.wait_for_stderr(line));
    wave.kill_and_wait();
    let wave = graphban.start_gbfleet(&command);
    for (id, passed) in [("DEMO-1", true), ("DEMO-2", false), ("DEMO-3", true)] {
        let find_pull = || {
            graphban.forge.list_pull_requests().into_iter().find(|pull| pull["head"]["ref"] == format!("gb/wave-{id}"))
        };
        wait_until("a pull request that is ready for review", || {
            find_pull().is_some_and(|pull| pull["draft"] == false)
        });
        let pull = find_pull().unwrap();
        assert_eq!(pull["merged"], false);
        let mut evidence = graphban.server.get_item(id)["evidence"].as_array().unwrap().clone();
        let predicates = json!([{"name": "suite_green", "passed": passed}]);
        evidence.push(json!({"kind": "attestation", "commit": pull["head"]["sha"], "predicates": predicates}));
        graphban.server.edit_item(id, json!({"evidence": evidence}));
    }
    let run = wave.wait_for_exit().assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_detail(), "DEMO-2", "suite_green");
    assert_eq!(graphban.repo.list_files_at("origin/main"), ["DEMO-1.txt", "DEMO-3.txt", "shared.txt"]);
    assert_contains!(
        graphban.server.get_item("DEMO-3")["evidence"],
        &format!("merged as {}", graphban.repo.run_git("rev-parse origin/main"))
    );
}
