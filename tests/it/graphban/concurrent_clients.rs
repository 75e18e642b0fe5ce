//! A Graphban project that users and other agents modify during a wave.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{ALL_GENERATIONS, Generation, GraphbanFixture, HoldRule, Reason},
};

/// Registers another agent, which claims item `id`, pushes `file` to `branch`, and submits it for review.
fn submit_as_other_agent(graphban: &GraphbanFixture, id: &str, branch: &str, file: &str) -> Value {
    let agent_id = graphban.server.register_worker(None, branch);
    graphban.server.call_tool("claim_next", json!({"agent_id": agent_id}));
    graphban.repo.run_shell(&format!(
        "git clone -q ../origin.git ../theirs; cd ../theirs; git switch -q {branch} 2>/dev/null || true
        echo by hand >{file}; git add -A; git commit -qm theirs; git push -q origin HEAD:refs/heads/{branch}"
    ));
    graphban.server.call_tool("update_item", json!({"id": id, "agent_id": agent_id, "status": "review"}));
    agent_id
}

#[test]
fn item_stopped_on_the_server_during_a_build_stays_stopped() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 2);
        graphban.repo.set_script("any.build", "touch edit; mark $GBFLEET_ITEM; await go");
        let wave = graphban.start_gbfleet("until");
        ["DEMO-1", "DEMO-2"].into_iter().for_each(|id| graphban.repo.wait_for_marker(id));
        graphban.server.edit_item("DEMO-1", json!({"status": "blocked", "blocker": "legal says no"}));
        graphban.server.edit_item("DEMO-2", json!({"status": "done"}));
        graphban.repo.create_marker("go");
        let run = wave.wait_for_exit();
        assert_contains!(run.json["lease_moved"], "legal says no", "status was set to done");
        assert_eq!(graphban.get_item_status("DEMO-1"), "blocked");
        assert_eq!(graphban.repo.list_started_jobs().len(), 2);
        assert_eq!(graphban.repo.read_file_at("gb/wave-DEMO-1", "edit"), "");
    }
}

#[test]
fn judge_reads_the_pushed_branch_instead_of_an_older_local_one() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.set_script("DEMO-1.build", "echo ours >ours; mark began; hang");
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("began");
    wave.send_signal(nix::sys::signal::Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    submit_as_other_agent(&graphban, "DEMO-1", "gb/wave-DEMO-1", "theirs");
    graphban.run_gbfleet("until --max-workers 0").assert_exit(Reason::Idle, 0);
    assert_contains!(graphban.repo.read_output_file("DEMO-1.review.0.prompt"), "+by hand", "+ours");
}

#[test]
fn external_work_that_fails_verify_is_bounced_without_a_judge() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    submit_as_other_agent(&graphban, "DEMO-1", "feature/theirs", "broken");
    graphban.run_gbfleet("until --max-workers 0 --verify 'test ! -e broken'");
    assert_eq!(graphban.get_item_status("DEMO-1"), "next");
    assert_eq!(graphban.repo.list_started_jobs(), [""; 0]);
    assert_contains!(graphban.list_tool_calls("bounce")[0]["reason"], "test ! -e broken");
}

#[test]
fn dependant_waits_for_the_merge_of_external_work() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 2);
    graphban.server.add_dependency("DEMO-2", "DEMO-1");
    submit_as_other_agent(&graphban, "DEMO-1", "feature/theirs", "theirs");
    let run = graphban.run_gbfleet("until").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(graphban.get_item_status("DEMO-1"), "done");
    assert_eq!(run.get_item("DEMO-2").get_hold().rule, HoldRule::Merge);
}

#[test]
fn prerequisite_without_a_commit_is_reported_as_unknown() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 2);
    graphban.server.add_dependency("DEMO-2", "DEMO-1");
    graphban.server.edit_item("DEMO-1", json!({"status": "done"}));
    let run = graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0);
    assert_contains!(run.json["dependency_unknown"]["DEMO-2"], "DEMO-1: it names no commit");
}

#[test]
fn python_gbfleet_flags_are_accepted() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban
        .run_gbfleet("until --max-children 1 --max-children 8 --quiet-after 0 --request frontier --binary worker")
        .assert_exit(Reason::Idle, 0);
    assert_eq!(graphban.list_tool_calls("delegate")[0]["tier"], "frontier");
}

#[test]
fn work_without_a_reviewer_seat_is_unsigned() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.write_file("../seats", graphban.server.mint_seat("worker", None));
    graphban.run_gbfleet("up --seats-file ../seats").assert_exit(Reason::ReviewUnsigned, 1);
}
