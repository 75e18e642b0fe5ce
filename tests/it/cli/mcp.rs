//! `gbfleet mcp`, driven by an MCP client over stdio.

use serde_json::json;

use crate::{
    assert_contains,
    support::{ALL_GENERATIONS, Fixture, Generation, GraphbanFixture, ItemState::Open, McpClient, wait_until},
};

fn attach_client(graphban: &GraphbanFixture) -> McpClient {
    McpClient::start(&graphban.repo, &format!("{} --max-workers 2 -- worker", graphban.format_server_flags()))
}

#[test]
fn client_spawns_lists_and_stops_children() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 3);
        graphban.repo.set_script("DEMO-2.build", "touch half; echo working; mark began; hang");
        let mut client = attach_client(&graphban);
        assert_eq!(client.send_request("tools/list", json!({}))["result"]["tools"].as_array().unwrap().len(), 18);
        assert_eq!(client.send_request("tools/call", json!({"name": "dance"}))["error"]["code"], -32601);
        assert_contains!(
            client.call_tool("spawn", json!({"enrolment_code": "WORKER-NOSUCH"}))["error"]["message"],
            "refused the seat"
        );

        let code = graphban.server.mint_seat("worker", (generation == Generation::New).then_some("DEMO-2"));
        let child = client.call_tool("spawn", json!({"enrolment_code": code, "item": "DEMO-2"}));
        assert_eq!(child["assigned"]["item"], "DEMO-2");
        assert_eq!(child["branch"], "gb/wave-DEMO-2");
        assert_eq!(child["running"], true);
        assert_eq!(child["base"]["source"], "remote_default");
        graphban.repo.wait_for_marker("began");
        wait_until("the child's output", || {
            client.call_tool("ps", json!({}))["children"][0]["output"]["total_bytes"] == 8
        });

        assert_eq!(client.call_tool("stop", json!({"pid": 1}))["stopped"], false);
        let stopped =
            client.call_tool("stop", json!({"agent_id": child["agent_id"], "item": null, "reason": "scaled_down"}));
        assert_eq!(stopped["stopped"], true);
        assert_eq!(stopped["escalated"], false);
        assert_eq!(stopped["child"]["stopped_because"], "scaled_down");
        let orphan = client.call_tool("orphans", json!({}))["orphans"][0].clone();
        assert_eq!(orphan["branch"], "gb/wave-DEMO-2");
        assert_eq!(orphan["salvaged"], true);
        assert_eq!(orphan["item_keys"], json!(["DEMO-2"]));
        wait_until("the release of DEMO-2", || graphban.get_item_status("DEMO-2") == "next");

        assert_eq!(
            client.call_tool("spawn", json!({"enrolment_code": graphban.server.mint_seat("worker", None)}))["assigned"]
                ["item"],
            "DEMO-1"
        );
        wait_until("the submission of DEMO-1", || graphban.get_item_status("DEMO-1") == "review");
        if generation == Generation::Old {
            client.call_tool("spawn", json!({"enrolment_code": graphban.server.mint_seat("reviewer", None)}));
        }
        wait_until("the review of DEMO-1", || {
            graphban.get_item_status("DEMO-1") == "done" || generation == Generation::New
        });
        assert_eq!(graphban.repo.list_started_jobs().iter().filter(|job| job.ends_with(".build")).count(), 2);
    }
}

#[test]
fn client_of_a_running_wave_can_stop_but_not_spawn() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.set_script("DEMO-1.build", "touch half; mark began; hang");
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("began");
    let mut client = attach_client(&graphban);
    wait_until("a running child", || client.call_tool("ps", json!({}))["running"] == 1);
    assert_contains!(
        client.call_tool("spawn", json!({"enrolment_code": graphban.server.mint_seat("worker", None)}))["error"]["message"],
        "another gbfleet"
    );
    let pid = client.call_tool("ps", json!({}))["children"][0]["pid"].clone();
    assert_eq!(client.call_tool("stop", json!({"pid": pid}))["stopped"], true);
    assert_eq!(wave.wait_for_exit().get_outcome("DEMO-1"), (Open, 0));
}

#[test]
fn client_disconnect_stops_children_with_their_work_saved() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.set_script("DEMO-1.build", "touch half; echo $$ >\"$OUT/pid\"; mark began; hang");
    let mut client = attach_client(&graphban);
    client.call_tool("spawn", json!({"enrolment_code": graphban.server.mint_seat("worker", None)}));
    graphban.repo.wait_for_marker("began");
    drop(client);
    assert!(!graphban.repo.is_process_alive("pid"));
    assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "half"), "");
    assert_eq!(graphban.get_item_status("DEMO-1"), "next");
}

#[test]
fn client_controls_a_wave_without_a_server() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", r#"grep -q -- --blue "$OUT/$job.1.prompt" || { mark began; hang; }; touch A1.txt"#);
    let mut client = McpClient::start(&repo, "--wave night -- worker");
    assert_contains!(client.call_tool("until", json!({"no_sandbox": true}))["error"], "has no input");
    assert_eq!(client.call_tool("until", json!({"max_workers": 1}))["detached"], true);
    repo.wait_for_marker("began");
    assert_contains!(client.call_tool("stop", json!({}))["error"], "stop has no target");
    assert_contains!(client.call_tool("pause", json!({}))["text"], "paused");
    assert_contains!(client.call_tool("set", json!({"max_workers": 2}))["text"], "2 workers");
    assert_contains!(client.call_tool("say", json!({"item": "A9", "words": "x"}))["error"], "there is no item");
    assert_contains!(
        client.call_tool("say", json!({"item": "A1", "words": "--blue", "now": true}))["text"],
        "restarts from its saved work"
    );
    client.call_tool("resume", json!({}));
    let report = client.call_tool("wait", json!({}));
    assert_eq!(report["reason"], "idle");
    assert_eq!(report["landed_on"], "gbfleet/night");
    assert_eq!(client.call_tool("status", json!({}))["state"], "ended");
    assert_contains!(client.call_tool("show", json!({"item": "A1"})).to_string(), "--blue");
    assert_contains!(client.call_tool("diff", json!({"item": "A2"}))["text"], "+++ b/A2.txt");
    assert_contains!(client.call_tool("logs", json!({"item": "A2"}))["text"], "approve");
    assert_contains!(client.call_tool("report", json!({}))["text"], "A1", "A2");
    assert_contains!(client.call_tool("stats", json!({})).to_string(), "exec");
}
