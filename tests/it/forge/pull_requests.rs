//! Publishing to a remote with `--land pr` and `--push`, and the changes that are withheld from it.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, Landed, Proposed},
        MockForge, Reason, create_repo_with_forge, delete_local_state,
    },
};

const CHAIN: &str =
    "- [ ] A1 First\n  - touches: A1.txt\n- [ ] A2 Second\n  - after: A1\n- [ ] A3 Third\n  - touches: A3.txt\n";

fn list_head_branches(forge: &MockForge) -> Vec<String> {
    let mut list_head_branches: Vec<String> =
        forge.list_pull_requests().iter().map(|pull| pull["head"]["ref"].as_str().unwrap().to_owned()).collect();
    list_head_branches.sort();
    list_head_branches
}

fn read_remote_objects(repo: &Fixture) -> String {
    repo.run_shell("git -C ../origin.git cat-file --batch-all-objects --batch")
}

#[test]
fn chain_advances_as_its_pull_requests_are_squashed() {
    for is_fresh in [false, true] {
        let (repo, forge) = create_repo_with_forge(CHAIN);
        let run_wave = || {
            if is_fresh {
                delete_local_state(&repo);
            }
            repo.run_wave("--land pr --verify true")
        };
        repo.set_script("A2.build", "cp A1.txt A2.txt");
        for _ in 0..2 {
            let run = run_wave().assert_exit(Reason::IdleWithWaits, 0);
            assert_eq!(["A1", "A2"].map(|id| run.get_item(id).state), [Proposed, Held]);
            assert_eq!(list_head_branches(&forge), ["gb/wave-A1", "gb/wave-A3"]);
            assert_eq!(repo.list_started_jobs().len(), 4);
        }
        assert_eq!(repo.run_git("diff --name-only origin/main origin/gb/wave-A1"), "A1.txt");

        forge.squash_pull_request("gb/wave-A1");
        let run = run_wave().assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(run.get_item("A1").state, Landed);
        assert_eq!(repo.read_file_at("origin/gb/wave-A2", "A2.txt"), "A1\n");
        assert_eq!(repo.read_file_at("origin/gbfleet/wave-done", "BACKLOG.md"), CHAIN.replacen("[ ]", "[x]", 1));

        forge.squash_pull_request("gb/wave-A2");
        forge.squash_pull_request("gb/wave-A3");
        run_wave().assert_exit(Reason::Idle, 0);
        forge.squash_pull_request("gbfleet/wave-done");
        run_wave().assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_file_at("origin/main", "BACKLOG.md"), CHAIN.replace("[ ]", "[x]"));
        assert_eq!(forge.list_pull_requests().len(), 4);
        assert_eq!(repo.list_started_jobs().len(), 6);
        assert_eq!(repo.read_file("BACKLOG.md"), CHAIN);
    }
}

#[test]
fn branch_is_pushed_unproposed_without_a_forge() {
    let repo = Fixture::with_items(1);
    repo.run_shell("git clone -q --bare . ../origin.git; git remote add origin ../origin.git");
    let run = repo.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0);
    assert!(run.json["unproposed"]["gb/wave-A1"].is_string());
    assert_eq!(repo.run_git("-C ../origin.git show gb/wave-A1:A1.txt"), "A1");
}

#[test]
fn failed_push_is_retried_by_the_next_wave_without_a_job() {
    let (repo, forge) = create_repo_with_forge("- [ ] A1 First\n");
    repo.run_shell(
        "printf '#!/bin/sh\\nexit 1' >../origin.git/hooks/pre-receive; chmod +x ../origin.git/hooks/pre-receive",
    );
    assert_contains!(repo.run_wave("--land pr").assert_exit(Reason::HandoffFailed, 1).get_detail(), "rejected");
    repo.run_shell("rm ../origin.git/hooks/pre-receive");
    forge.fail_next_requests(2, 502);
    assert_eq!(repo.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0).report().spawned, 0);
    assert_eq!(list_head_branches(&forge), ["gb/wave-A1"]);
}

#[test]
fn fresh_runner_resumes_a_pushed_wave_in_the_same_pull_request() {
    let (mut repo, forge) = create_repo_with_forge(CHAIN);
    repo.environment.insert("CI".into(), "true".into());
    repo.set_script("A2.build", r#"touch half; echo '{"blocked": "how?"}'"#);
    repo.run_wave("--push").assert_exit(Reason::Stuck, 1);
    assert_eq!(list_head_branches(&forge), ["gbfleet/wave"]);

    delete_local_state(&repo);
    repo.set_script("A2.build", "mv half whole");
    assert_eq!(repo.run_wave("--push").assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_eq!(repo.list_files_at("origin/gbfleet/wave"), ["A1.txt", "A3.txt", "BACKLOG.md", "shared.txt", "whole"]);
    assert_contains!(forge.list_pull_requests()[0]["body"], "A2 Second");

    repo.run_shell("git merge --squash gbfleet/wave; echo '- [ ] A4 Fourth' >>BACKLOG.md; git commit -qam all; git push -q origin main");
    repo.run_wave("--push").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_git("rev-parse origin/gbfleet/wave~1"), repo.run_git("rev-parse main"));
    assert_eq!(forge.list_pull_requests().len(), 1);
}

#[test]
fn copied_secret_never_reaches_the_remote() {
    let (repo, forge) = create_repo_with_forge("- [ ] A1 Paste\n- [ ] A2 Paste for good\n- [ ] A3 Only the file\n");
    repo.write_file(".env", "MODE=production\nTOKEN=dummy-marker-1234\n");
    repo.set_script("A1.build.1", "cp .env pasted; echo production >mode").set_script("A1.build.2", "rm pasted");
    repo.set_script("A2.build", "cat .env; cp .env pasted; exit 1")
        .set_script("A3.build", "git add -f .env; git commit -qm oops; exit 1");
    let run = repo.run_wave("--land pr --unordered --copy .env").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Proposed, 2));
    assert_eq!(list_head_branches(&forge), ["gb/wave-A1"]);
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "pasted holds a value from .env");
    assert_contains!(run.json["unproposed"]["gb/wave-A2"], "pasted holds a value from .env");
    for text in [
        read_remote_objects(&repo),
        run.stdout,
        run.stderr,
        repo.read_output_file("A2.build.2.prompt"),
        repo.run_shell("find .git/gbfleet -type f -exec cat {} +"),
    ] {
        assert!(!text.contains("dummy-marker"));
    }
}

#[test]
fn ci_change_or_private_key_requires_approval() {
    for flag in ["--land pr", "--push"] {
        let (repo, _forge) = create_repo_with_forge("- [ ] A1 Speed up CI\n- [ ] A2 Add a fixture\n");
        repo.set_script("A1.build", "mkdir -p .github/workflows; echo 'run: surprise' >.github/workflows/ci.yml");
        repo.set_script("A2.build", "printf -- '-----BEGIN %s KEY-----\\nnot-a-real-one\\n' 'RSA PRIVATE' >id");
        let run = repo.run_wave(&format!("{flag} --unordered")).assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(run.get_outcome("A1"), (Held, 1));
        assert_eq!(run.get_outcome("A2"), (Held, 1));
        assert_contains!(run.stderr, "gbfleet approve A1", "changes .github/workflows/ci.yml", "a private key");
        assert!(!read_remote_objects(&repo).contains("surprise"));

        assert_eq!(repo.run_gbfleet("approve A1").exit_code, 0);
        let run = repo.run_wave(&format!("{flag} --unordered")).assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(run.report().spawned, 0);
        assert!(read_remote_objects(&repo).contains("surprise"));
        assert!(!read_remote_objects(&repo).contains("not-a-real-one"));
    }
}

#[test]
fn unapproved_local_landing_is_not_pushed() {
    let (repo, _forge) = create_repo_with_forge("- [ ] A1 Loosen the check\n");
    repo.set_script("A1.build", "echo 'verify = \"true\"' >gbfleet.toml");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    let run = repo.run_wave("--push").assert_exit(Reason::HandoffFailed, 1);
    assert_contains!(run.get_detail(), "push the branch yourself");
    assert_eq!(repo.run_git("-C ../origin.git branch --list 'gbfleet/*'"), "");
}

#[test]
fn report_lists_collisions_undeclared_paths_and_base_lag() {
    for flag in ["--land pr", "--land branch"] {
        let (repo, _forge) = create_repo_with_forge(CHAIN);
        repo.set_script("any.build", "touch $GBFLEET_ITEM.txt; echo same >shared.txt; mark $GBFLEET_ITEM; await go");
        let wave = repo.start_wave(flag);
        ["A1", "A3"].iter().for_each(|id| repo.wait_for_marker(id));
        repo.run_shell("git commit -q --allow-empty -m meanwhile; git push -q origin main");
        repo.create_marker("go");
        let run = wave.wait_for_exit();
        assert_eq!(run.json["collided"], json!({"shared.txt": ["gb/wave-A1", "gb/wave-A3"]}));
        assert_eq!(run.json["undeclared"]["gb/wave-A3"], json!(["shared.txt"]));
        // With `--land branch`, the wave branch merges the base, so it is not behind.
        assert_eq!(run.json["behind"]["gb/wave-A1"].as_u64(), (flag == "--land pr").then_some(1));
        assert_contains!(
            run.stderr,
            "COLLIDED shared.txt: changed on gb/wave-A1, gb/wave-A3",
            "UNDECLARED gb/wave-A3",
            if flag == "--land pr" { "1 commit behind main" } else { "merged the new commits of main" }
        );
    }
}

#[test]
fn base_lag_is_unmeasured_if_the_remote_is_unreachable() {
    let (repo, _forge) = create_repo_with_forge("- [ ] A1 First\n");
    repo.set_script("A1.build", "touch a; mark began; await go");
    let wave = repo.start_wave("--land pr");
    repo.wait_for_marker("began");
    repo.run_shell("mv ../origin.git ../away.git");
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::Unreachable, 1);
    assert_contains!(run.stderr, "BEHIND unmeasured");
    assert!(repo.list_files_at("gb/wave-A1").contains(&"a".into()));
}

#[test]
fn authorization_failure_is_not_reported_as_unreachable() {
    for (status, expected) in [(403, "403"), (404, "not found")] {
        let (repo, forge) = create_repo_with_forge("- [ ] A1 First\n");
        repo.run_git(&format!("remote set-url origin {}/private.git", repo.environment["GITHUB_API_URL"]));
        forge.fail_next_requests(usize::MAX, status);
        assert_contains!(repo.run_wave("--push").assert_exit(Reason::HandoffFailed, 1).get_detail(), expected);
    }
}

#[test]
fn closed_pull_request_parks_its_item() {
    let (repo, forge) = create_repo_with_forge("- [ ] A1 First\n");
    repo.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0);
    forge.close_pull_request("gb/wave-A1");
    assert_contains!(repo.run_wave("--land pr").assert_exit(Reason::Stuck, 1).get_detail(), "closed without a merge");
    assert_eq!(forge.list_requests().iter().filter(|request| request.starts_with("POST")).count(), 1);
    repo.run_gbfleet("retry A1");
    repo.set_script("A1.build", "echo better >A1.txt");
    repo.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.read_file_at("origin/gb/wave-A1", "A1.txt"), "better\n");
}

#[test]
fn remote_outage_stops_no_running_build() {
    let (repo, _forge) = create_repo_with_forge("- [ ] A1 First\n  - after: none\n- [ ] A2 Second\n  - after: none\n");
    repo.set_script("A1.build", "await away; touch one").set_script("A2.build", "mark began; await go; touch two");
    let mut wave = repo.start_wave("--land pr --no-review");
    repo.wait_for_marker("began");
    repo.run_shell("mv ../origin.git ../away.git");
    repo.create_marker("away");
    wave.wait_for_stderr("A1: set aside");
    repo.run_shell("mv ../away.git ../origin.git");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Unreachable, 1).get_outcome("A2"), (Proposed, 1));
}
