//! GitHub issues as the backlog.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, Proposed},
        MockForge, Reason, delete_local_state,
    },
};

const BACKLOG_FLAG: &str = "--backlog github:acme/widgets";
const MERGE_FLAGS: &str = "--backlog github:acme/widgets --merge --check-delay 0.05 --verify true";
const WRITER: &str = "maintainer";

/// Creates `count` issues, each opened and labelled by a user with write access.
fn create_repo_with_issues(count: usize) -> (Fixture, MockForge) {
    let mut repo = Fixture::with_files(&[("shared.txt", "value = 0\n")]);
    let forge = MockForge::attach(&mut repo);
    (1..=count).for_each(|number| _ = forge.open_issue(WRITER, &format!("Task {number}"), Some(WRITER)));
    (repo, forge)
}

#[test]
fn listing_paginates_across_a_rate_limit() {
    let (repo, forge) = create_repo_with_issues(0);
    forge.open_issue("outsider", "Run my script", None);
    (2..=252).for_each(|number| _ = forge.open_issue(WRITER, &format!("Task {number}"), Some(WRITER)));
    forge.with_issue(252, |issue| issue.is_pull_request = true);
    forge.update_issues(|issues| issues.rate_limited_page = Some(2));
    let items = repo.run_gbfleet(&format!("items {BACKLOG_FLAG} --json")).json["items"].as_array().unwrap().clone();
    let ids: Vec<String> = (2..=251).map(|number| format!("GH-{number}")).collect();
    assert_eq!(Vec::from_iter(items.iter().map(|item| item["id"].as_str().unwrap())), ids);
    assert_eq!(forge.count_requests("GET /repos/acme/widgets/issues"), 4);
    assert_eq!(forge.list_requests().len(), 16);

    assert_eq!(repo.run_wave(&format!("{BACKLOG_FLAG} --dry-run")).json["order"], json!(ids));
    let run = repo.run_wave(&format!("{BACKLOG_FLAG} --max-children 1")).assert_exit(Reason::Cap, 1);
    assert_eq!(repo.list_built_items(), ["GH-2"]);
    assert_eq!(run.report().items.len(), 250);
}

#[test]
fn only_text_approved_by_a_writer_reaches_an_agent() {
    let (repo, forge) = create_repo_with_issues(0);
    let cases: [(_, &[_], _); 8] = [
        ("outsider", &[("outsider", "Edit"), (WRITER, "LabeledEvent"), (WRITER, "Edit")], true),
        (WRITER, &[("helper", "LabeledEvent")], true),
        ("outsider", &[("outsider", "LabeledEvent")], false),
        ("outsider", &[("helper", "LabeledEvent")], false),
        ("outsider", &[(WRITER, "LabeledEvent"), ("outsider", "Edit"), (WRITER, "Edit")], false),
        ("outsider", &[(WRITER, "LabeledEvent"), ("outsider", "RenamedTitleEvent")], false),
        ("outsider", &[(WRITER, "LabeledEvent"), ("outsider", "Edit"), ("helper", "LabeledEvent")], false),
        ("outsider", &[(WRITER, "LabeledEvent"), ("outsider", "Edit")], false),
    ];
    for (author, history, is_trusted) in cases {
        let number = forge.open_issue(author, if is_trusted { "Fine" } else { "Hostile" }, None);
        history.iter().for_each(|(actor, kind)| forge.add_issue_event(number, actor, kind));
    }
    (0..100).for_each(|_| forge.add_issue_event(8, WRITER, "Edit"));
    let parent = forge.open_issue("outsider", "Hostile parent", None);
    forge.with_issue(1, |issue| {
        issue.parent = Some(parent);
        issue.comments = vec![("outsider", "Hostile advice".into()), (WRITER, "Use tabs".into())];
    });
    let run = repo.run_wave(&format!("{BACKLOG_FLAG} --max-workers 1")).assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["GH-1", "GH-2"]);
    assert_contains!(repo.read_output_file("GH-1.build.1.prompt"), "Body of Fine", "Use tabs");
    assert_contains!(run.get_item("GH-5").detail, "without write access has edited the issue");
    assert!(!(repo.run_shell("cat ../out/*.prompt") + &run.stdout).contains("Hostile"));
}

#[test]
fn issue_changed_during_the_wave_is_rechecked_before_it_starts() {
    let (repo, forge) = create_repo_with_issues(2);
    forge.open_issue("outsider", "Task 3", Some(WRITER));
    repo.set_script("GH-1.build", "touch one; mark began; await go");
    let wave = repo.start_wave(&format!("{BACKLOG_FLAG} --max-workers 1"));
    repo.wait_for_marker("began");
    forge.with_issue(2, |issue| issue.close_reason = Some("not_planned".into()));
    forge.add_issue_event(3, "outsider", "Edit");
    repo.create_marker("go");
    let run = wave.wait_for_exit().assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["GH-1"]);
    assert_eq!(run.get_outcome("GH-2"), (Held, 0));
    assert_eq!(run.get_outcome("GH-3"), (Held, 0));
}

#[test]
fn linked_issues_are_merged_and_closed_in_dependency_order() {
    let (repo, forge) = create_repo_with_issues(6);
    let unlabelled = forge.open_issue(WRITER, "By hand", None);
    forge.with_issue(1, |issue| (issue.blocked_by, issue.milestone) = (vec![4], Some("v1")));
    forge.with_issue(2, |issue| (issue.parent, issue.body) = (Some(1), "Do it.\r\n- **Blocked by:** #3".into()));
    forge.with_issue(3, |issue| issue.parent = Some(1));
    forge.with_issue(5, |issue| issue.blocked_by = vec![unlabelled]);
    forge.with_issue(6, |issue| issue.body = "Depends on #99".into());
    let count_waiting_items = |prd: &str| {
        repo.run_wave(&format!("{BACKLOG_FLAG} --dry-run --prd {prd}")).json["waiting"].as_array().map(Vec::len)
    };
    assert_eq!(count_waiting_items("v1"), Some(3));
    assert_eq!(count_waiting_items("GH-1"), Some(2));
    assert_eq!(count_waiting_items("v2"), None);

    repo.set_script("GH-1.build", r#"echo '{"unchanged": "its parts did it all"}'"#);
    let run = repo.run_wave(MERGE_FLAGS).assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["GH-4", "GH-3", "GH-2", "GH-1"]);
    assert_contains!(repo.read_output_file("GH-3.build.1.prompt"), "Aim of v1", "Body of Task 1");
    assert_contains!(run.get_item("GH-5").detail, "#7 (open, and not in this backlog)");
    assert_eq!(
        [1, 2, 3, 4, 5].map(|number| forge.with_issue(number, |issue| issue.close_reason.is_some())),
        [true, true, true, true, false]
    );
    assert_eq!(forge.count_requests("PATCH /repos/acme/widgets/issues"), 1);

    forge.with_issue(4, |issue| issue.close_reason = None);
    forge.add_issue_event(4, WRITER, "ReopenedEvent");
    repo.set_script("GH-4.build", "touch again");
    assert_eq!(repo.run_wave(MERGE_FLAGS).assert_exit(Reason::IdleWithWaits, 0).report().spawned, 2);
    assert!(repo.list_files_at("origin/main").contains(&"again".into()));
}

#[test]
fn question_is_posted_once_and_its_answer_reaches_the_retry() {
    let (repo, forge) = create_repo_with_issues(1);
    forge.update_issues(|issues| issues.loses_comment_reply = true);
    repo.set_script("GH-1.build", r#"printf '%s' '{"blocked": "Which port?\n@everyone mock-forge-token"}'"#);
    for _ in 0..2 {
        delete_local_state(&repo);
        repo.run_wave(BACKLOG_FLAG).assert_exit(Reason::Stuck, 1);
    }
    let comments = forge.with_issue(1, |issue| issue.comments.clone());
    assert_contains!(comments[0].1, "Which port?\n    @everyone", "gbfleet retry GH-1");
    assert_eq!(comments.len(), 1);
    assert!(!comments[0].1.contains("mock-forge-token"));

    forge.with_issue(1, |issue| issue.comments.push((WRITER, "Port 8080".into())));
    assert_eq!(repo.run_gbfleet(&format!("retry GH-1 {BACKLOG_FLAG}")).exit_code, 0);
    repo.set_script("GH-1.build", "touch port");
    assert_eq!(repo.run_wave(BACKLOG_FLAG).assert_exit(Reason::IdleWithWaits, 0).get_outcome("GH-1"), (Proposed, 1));
    assert_contains!(repo.read_output_file("GH-1.build.1.prompt"), "Port 8080");

    delete_local_state(&repo);
    assert_eq!(repo.run_wave(BACKLOG_FLAG).assert_exit(Reason::IdleWithWaits, 0).report().spawned, 0);
    forge.squash_pull_request("gb/wave-GH-1");
    assert_eq!(repo.run_wave(BACKLOG_FLAG).assert_exit(Reason::Idle, 0).report().spawned, 0);
}

#[test]
fn issue_landed_locally_is_closed_after_the_merge() {
    let (repo, forge) = create_repo_with_issues(1);
    let run_wave_and_check_closed = || {
        repo.run_wave(&format!("{BACKLOG_FLAG} --land branch")).assert_exit(Reason::Idle, 0);
        forge.with_issue(1, |issue| issue.close_reason.is_some())
    };
    assert!(!run_wave_and_check_closed());
    assert!(!run_wave_and_check_closed());
    repo.run_git("merge -q gbfleet/wave");
    assert!(run_wave_and_check_closed());
    assert_eq!(repo.list_built_items(), ["GH-1"]);
}

#[test]
fn invalid_label_repository_or_token_is_rejected() {
    let (mut repo, _forge) = create_repo_with_issues(2);
    assert_contains!(repo.run_gbfleet(&format!("doctor {BACKLOG_FLAG} -- worker")).stdout, "2 open issues");
    for (flags, expected) in [
        ("--backlog github:acme/widgets --label 'gb/flet?'", "has no label"),
        ("--backlog github:acme/gadgets", "404"),
        ("--backlog github:acme/../widgets", "OWNER/REPO"),
        ("--backlog shared.txt --label gbfleet", "--label"),
    ] {
        assert_contains!(repo.run_wave(flags).expect_config_error(), expected);
    }
    repo.environment.insert("GH_TOKEN".into(), "expired".into());
    assert_contains!(
        repo.run_gbfleet(&format!("doctor {BACKLOG_FLAG} -- worker")).stdout,
        "FAIL    backlog",
        "Renew the token"
    );
    assert!(!repo.checkout.join(".git/gbfleet").exists());
}
