//! Area reservations on a Graphban server, as another agent's `claim_cluster` sees them.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{ALL_GENERATIONS, Generation, GraphbanFixture, Reason, RunningProcess},
};

const BLOCKING_BUILD: &str = "echo $GBFLEET_ATTEMPT >>$GBFLEET_ITEM.txt; mark building; await resume";

fn register_other_agent(graphban: &GraphbanFixture) -> Value {
    graphban.server.call_tool("register_agent", json!({"label": "other"}))["agent_id"].clone()
}

/// Adds an item that overlaps `DEMO-1` while that is being built. Another agent gets it only after the wave.
#[track_caller]
fn assert_area_is_reserved(graphban: &GraphbanFixture, wave: RunningProcess) {
    graphban.repo.wait_for_marker("building");
    let overlapping_id = graphban.server.add_item(json!({"title": "Overlap", "touchpoints": ["DEMO-1.txt"]}));
    let agent_id = register_other_agent(graphban);
    let claim_cluster = || graphban.server.call_tool("claim_cluster", json!({"agent_id": agent_id}));
    let reply = claim_cluster();
    assert_eq!(reply["claimed"], false);
    assert_eq!(reply["held_by"], json!([graphban.server.get_item("DEMO-1")["claimed_by"]]));

    graphban.server.edit_item(&overlapping_id, json!({"status": "blocked"}));
    graphban.repo.create_marker("resume");
    let run = wave.wait_for_exit();
    assert_eq!(graphban.get_item_status("DEMO-1"), "done", "{}", run.stderr);
    graphban.server.edit_item(&overlapping_id, json!({"status": "next"}));
    assert_eq!(claim_cluster()["items"][0]["id"], overlapping_id);
}

#[test]
fn minted_seat_reserves_its_areas() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban.repo.set_script("DEMO-1.build", BLOCKING_BUILD);
        assert_area_is_reserved(&graphban, graphban.start_gbfleet("until"));
    }
}

#[test]
fn key_without_delegate_in_its_tool_list_reserves_its_areas() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.server.hide_tool("delegate");
    graphban.server.set_context(json!({"missing_tiers": [{"tier": "fleet", "tools": ["delegate"]}]}));
    graphban.repo.set_script("DEMO-1.build", BLOCKING_BUILD);
    assert_area_is_reserved(&graphban, graphban.start_gbfleet("until"));
    assert_eq!(graphban.list_tool_calls("delegate").len(), 1);
}

#[test]
fn given_seat_reserves_its_areas() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        let reviewer_role = if generation == Generation::Old { "reviewer" } else { "worker" };
        let [worker, reviewer] = ["worker", reviewer_role].map(|role| graphban.server.mint_seat(role, None));
        graphban.repo.write_file("../seats", format!("{worker}\n{reviewer} role=reviewer\n"));
        graphban.repo.set_script("DEMO-1.build", BLOCKING_BUILD);
        assert_area_is_reserved(&graphban, graphban.start_gbfleet("up --seats-file ../seats"));
    }
}

#[test]
fn bounced_item_is_reserved_again() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban.repo.set_script("DEMO-1.review.1", r#"echo '{"verdict": "revise", "reason": "incomplete"}'"#);
        graphban.repo.set_script("DEMO-1.build.2", BLOCKING_BUILD);
        assert_area_is_reserved(&graphban, graphban.start_gbfleet("until"));
    }
}

#[test]
fn item_with_an_expired_lease_is_taken_over_and_reserved() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.server.call_tool("claim_next", json!({"agent_id": register_other_agent(&graphban)}));
    graphban.server.advance_clock(700);
    graphban.repo.set_script("DEMO-1.build", BLOCKING_BUILD);
    assert_area_is_reserved(&graphban, graphban.start_gbfleet("until"));
}

#[test]
fn reservation_on_the_older_server_outlasts_the_default_lease() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.set_script("DEMO-1.build", BLOCKING_BUILD);
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("building");
    graphban.server.advance_clock(3600);
    graphban
        .server
        .call_tool("heartbeat", json!({"agent_id": graphban.server.get_item("DEMO-1")["claimed_by"], "id": "DEMO-1"}));
    assert_area_is_reserved(&graphban, wave);
}

#[test]
fn item_in_an_area_that_another_agent_reserved_is_not_built() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.server.call_tool("claim_cluster", json!({"agent_id": register_other_agent(&graphban)}));
    graphban.server.edit_item("DEMO-1", json!({"status": "blocked", "touchpoints": []}));
    let overlapping_id = graphban.server.add_item(json!({"title": "Overlap", "touchpoints": ["DEMO-1.txt"]}));
    let free_id = graphban.server.add_item(json!({"title": "Free", "touchpoints": ["DEMO-3.txt"]}));

    let run = graphban.run_gbfleet("until").assert_exit(Reason::IdleWithWaits, 0);
    assert_contains!(run.get_item(&overlapping_id).detail, "reserved on the server");
    assert_eq!(graphban.get_item_status(&overlapping_id), "next");
    assert_eq!(graphban.get_item_status(&free_id), "done");
}

#[test]
fn items_of_one_cluster_are_all_built_in_one_wave() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 3);
    for number in 1..=3 {
        graphban.server.edit_item(&format!("DEMO-{number}"), json!({"touchpoints": [format!("src/{number}.rs")]}));
    }
    graphban.run_gbfleet("until --max-workers 3").assert_exit(Reason::Idle, 0);
    assert_eq!(["DEMO-1", "DEMO-2", "DEMO-3"].map(|id| graphban.get_item_status(id)), ["done"; 3]);
    assert!(graphban.list_tool_calls("claim_next").is_empty());
}

#[test]
fn incidentally_claimed_item_keeps_its_status() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 2);
    graphban.server.edit_item("DEMO-1", json!({"status": "backlog"}));
    graphban.server.add_dependency("DEMO-1", "DEMO-2");
    graphban.repo.set_script("DEMO-2.build", BLOCKING_BUILD);
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("building");
    assert_eq!(graphban.list_tool_calls("release_item")[0]["id"], "DEMO-1");
    assert_eq!(graphban.get_item_status("DEMO-1"), "backlog");
    assert_eq!(graphban.server.get_item("DEMO-1")["claimed_by"], Value::Null);
    graphban.repo.create_marker("resume");
    wave.wait_for_exit();
}
