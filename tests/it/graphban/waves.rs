//! Waves against a Graphban server of each generation.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    assert_contains,
    support::{
        ALL_GENERATIONS, API_KEY, EXPORT_SEAT_SCRIPT, Fault, Generation, GraphbanFixture, HoldRule,
        ItemState::{Held, Open, Parked, Proposed},
        Reason, Verdict, read_directory_tree, wait_until,
    },
};

#[test]
fn wave_takes_every_item_from_build_to_done() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 5);
        graphban.server.set_page_limit(2);
        graphban.server.edit_item("DEMO-1", json!({"evidence": [{"kind": "note", "detail": "from before"}]}));
        let run = graphban.run_gbfleet("until --verify true").assert_exit(Reason::Idle, 0);
        assert_eq!(run.report().spawned, 10);
        assert_eq!(run.report().minted, 10);
        assert_eq!(run.get_outcome("DEMO-5"), (Proposed, 1));
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-5", "DEMO-5.txt"), "DEMO-5");
        assert_eq!(graphban.forge.list_pull_requests().len(), 5);
        assert_eq!(graphban.repo.run_git("rev-list --count origin/main..origin/gb/wave-DEMO-5"), "1");
        assert!(graphban.forge.list_pull_requests().iter().all(|pull| pull["draft"] == true));
        let item = graphban.server.get_item("DEMO-1");
        assert_eq!(item["status"], "done");
        assert_ne!(item["built_by"], item["reviewed_by"]);
        assert_contains!(
            item["evidence"],
            "from before",
            "gb/wave-DEMO-1",
            run.json["proposed"]["gb/wave-DEMO-1"]["url"].as_str().unwrap()
        );
        assert_contains!(graphban.repo.read_output_file("DEMO-2.build.1.prompt"), "Do thing 2.");
        assert!(
            graphban
                .server
                .list_calls()
                .iter()
                .all(|(tool, arguments)| tool.contains('/') || arguments["project_id"] == "demo")
        );
        assert!(graphban.server.list_seats().iter().all(|seat| seat["state"] == "revoked"));
        assert!(
            graphban.list_tool_calls("register_agent")[1..].iter().all(|call| call["capabilities"]["vendor"] == "exec")
        );

        assert_eq!(graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0).report().spawned, 0);
        assert_eq!(graphban.forge.list_pull_requests().len(), 5);
    }
}

#[test]
fn bounced_item_is_rebuilt_for_the_same_pull_request() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban
            .repo
            .set_script("DEMO-1.review.1", r#"echo '{"verdict": "revise", "reason": "say please"}'"#)
            .set_script("DEMO-1.build.2", "echo please >>DEMO-1.txt");
        assert_eq!(graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0).get_outcome("DEMO-1"), (Proposed, 2));
        assert_contains!(graphban.repo.read_output_file("DEMO-1.build.2.prompt"), "say please");
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "DEMO-1.txt"), "DEMO-1\nplease");
        assert_eq!(graphban.forge.list_pull_requests().len(), 1);
        assert_eq!(graphban.get_item_status("DEMO-1"), "done");
    }
}

#[test]
fn unfinished_work_is_pushed_but_never_submitted_for_review() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 2);
        graphban.repo.set_script("DEMO-1.build", "echo try >>broken").set_script("DEMO-2.build", "true");
        let run = graphban.run_gbfleet("until --verify 'test ! -e broken'").assert_exit(Reason::Stuck, 1);
        assert_eq!(run.get_outcome("DEMO-1"), (Parked, 3));
        assert_eq!(run.get_outcome("DEMO-2"), (Parked, 3));
        assert_eq!(graphban.get_item_status("DEMO-1"), "next");
        assert!(graphban.list_tool_calls("update_item").iter().all(|call| call["status"] != "review"));
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "broken"), "try\ntry\ntry");
        assert_eq!(graphban.forge.list_pull_requests().len(), 1);
        assert_contains!(
            graphban.server.get_item("DEMO-1")["evidence"],
            "gbfleet parked it",
            "saved unfinished work on gb/wave-DEMO-1",
            "/pull/1"
        );

        let evidence = graphban.server.get_item("DEMO-1")["evidence"].clone();
        graphban.run_gbfleet("until").assert_exit(Reason::Stuck, 1);
        assert_eq!(graphban.server.get_item("DEMO-1")["evidence"], evidence);

        graphban.repo.run_gbfleet(&format!("retry DEMO-1 {}", graphban.format_server_flags()));
        graphban.repo.set_script("DEMO-1.build", "mv broken DEMO-1.txt");
        graphban.run_gbfleet("until").assert_exit(Reason::Stuck, 1);
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "DEMO-1.txt"), "try\ntry\ntry");
        assert_eq!(graphban.forge.list_pull_requests().len(), 1);
        assert_eq!(graphban.get_item_status("DEMO-1"), "done");
    }
}

#[test]
fn dependant_waits_for_the_merge_of_its_prerequisite() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 3);
        graphban.server.add_dependency("DEMO-2", "DEMO-1");
        graphban.repo.set_script("DEMO-2.build", "cp DEMO-1.txt DEMO-2.txt");
        for _ in 0..2 {
            let run = graphban.run_gbfleet("until").assert_exit(Reason::IdleWithWaits, 0);
            assert_eq!(run.get_outcome("DEMO-2"), (Held, 0));
            assert_eq!(run.report().waits, ["DEMO-2"]);
            assert_eq!(graphban.get_item_status("DEMO-3"), "done");
            assert_contains!(run.get_item("DEMO-2").detail, "DEMO-1", "finished but not in main");
        }
        assert_eq!(
            graphban.run_gbfleet("until --dry-run").json["dependency_holds"][0]["waiting_on"],
            json!(["DEMO-1"])
        );
        graphban.forge.squash_pull_request("gb/wave-DEMO-1");
        assert_eq!(graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0).get_outcome("DEMO-2"), (Proposed, 1));
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-2", "DEMO-2.txt"), "DEMO-1");
    }
}

#[test]
fn dependant_with_a_python_hold_starts_despite_an_unknown_commit() {
    let graphban = GraphbanFixture::with_items(Generation::New, 2);
    graphban.server.add_dependency("DEMO-2", "DEMO-1");
    graphban.server.edit_item("DEMO-1", json!({"status": "done", "evidence": [{"kind": "attestation", "commit": "0123456789abcdef0123456789abcdef01234567"}]}));
    graphban.server.edit_item("DEMO-2", json!({"blocker": "waits for DEMO-1 [gbfleet dependency hold]"}));
    let run = graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0);
    assert_contains!(run.json["dependency_unknown"]["DEMO-2"], "DEMO-1", "0123456789", "does not have the commit");
    assert_eq!(graphban.get_item_status("DEMO-2"), "done");
}

#[test]
fn prd_filter_is_rejected_by_a_server_that_ignores_it() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 2);
    assert_contains!(
        graphban.run_gbfleet("until --prd P1").expect_config_error(),
        "ignores the filter",
        "whole project",
        "DEMO-1"
    );
    assert_contains!(
        GraphbanFixture::with_items(Generation::Old, 0).run_gbfleet("until --prd P1 --dry-run").expect_config_error(),
        "prd_id"
    );
    assert!(graphban.list_tool_calls("register_agent").is_empty());
    assert!(!graphban.repo.checkout.join(".git/gbfleet").exists());
}

#[test]
fn prd_filter_is_never_widened() {
    let graphban = GraphbanFixture::with_items(Generation::New, 2);
    graphban.server.edit_item("DEMO-2", json!({"prd_id": "P1"}));
    assert_contains!(graphban.run_gbfleet("until --prd P2").expect_config_error(), "matches no item");
    graphban.repo.write_file("../seats", "WORKER-AAAAAA\n");
    assert_contains!(graphban.run_gbfleet("until --prd P1 --seats ../seats").expect_config_error(), "seats file");
    graphban.server.fail_next_call("collision_clusters", Fault::ToolError("unavailable"));
    assert_contains!(graphban.run_gbfleet("until --prd P1").expect_config_error(), "probe failed");
    graphban.run_gbfleet("until --prd P1").assert_exit(Reason::Idle, 0);
    assert_eq!(graphban.get_item_status("DEMO-1"), "next");
    assert_eq!(graphban.get_item_status("DEMO-2"), "done");
    assert!(
        [graphban.list_tool_calls("delegate"), graphban.list_tool_calls("mint_enrolment")]
            .concat()
            .iter()
            .all(|call| call["scope"] == "P1")
    );
    graphban.server.hide_tool("delegate");
    assert_contains!(graphban.run_gbfleet("until --prd P1").expect_config_error(), "delegate");
}

#[test]
fn deployment_item_is_never_started_or_acknowledged() {
    let graphban = GraphbanFixture::with_items(Generation::New, 3);
    graphban.server.edit_item("DEMO-1", json!({"reach": "deploy"}));
    graphban.server.edit_item("DEMO-2", json!({"description": "Tidy up.\nThen rotate the production key."}));
    let run = graphban.run_gbfleet("until").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(run.report().waits, ["DEMO-1", "DEMO-2"]);
    assert_eq!(graphban.repo.list_started_jobs(), ["DEMO-3.build", "DEMO-3.review"]);
    assert_contains!(run.get_item("DEMO-2").detail, "Then rotate the production key.");
    assert!(graphban.list_tool_calls("delegate").iter().all(|call| call.get("acknowledge_reach").is_none()));
}

#[test]
fn rejected_delegation_ends_the_wave_as_stuck() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.server.fail_next_call("delegate", Fault::ToolError("conflict"));
    let run = graphban.run_gbfleet("until").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_item("DEMO-1").get_hold().rule, HoldRule::Refused);
}

#[test]
fn wave_without_a_budget_stops_at_eight_items() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 9);
    let run = graphban.run_gbfleet("until").assert_exit(Reason::Cap, 1);
    assert_eq!(run.report().spawned, 16);
    assert_eq!(run.report().review, [""; 0]);
    assert_eq!(graphban.get_item_status("DEMO-8"), "done");
    assert_eq!(graphban.get_item_status("DEMO-9"), "next");
}

#[test]
fn wave_reviews_work_submitted_under_another_lease() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    let other_agent = graphban.server.register_worker(None, "feature/theirs");
    graphban.server.call_tool("claim_next", json!({"agent_id": other_agent}));
    let mut wave = graphban.start_gbfleet("until --max-workers 0");
    wave.wait_for_stderr("0 items to do");
    graphban.repo.run_shell("git clone -q ../origin.git ../theirs; cd ../theirs; echo by hand >theirs; git add theirs; git commit -qm theirs; git push -q origin HEAD:refs/heads/feature/theirs");
    graphban.server.call_tool("update_item", json!({"id": "DEMO-1", "agent_id": other_agent, "status": "review"}));
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_contains!(graphban.repo.read_output_file("DEMO-1.review.0.prompt"), "+by hand");
    assert_eq!(graphban.get_item_status("DEMO-1"), "done");
}

#[test]
fn unreadable_or_unsignable_review_ends_the_wave_as_unsigned() {
    let graphban = GraphbanFixture::with_items(Generation::New, 2);
    graphban.server.edit_item("DEMO-1", json!({"status": "review", "branch": "gb/lost"}));
    graphban.server.edit_item("DEMO-2", json!({"effort": 3}));
    let run = graphban.run_gbfleet("until").assert_exit(Reason::ReviewUnsigned, 1);
    assert_eq!(run.report().review, ["DEMO-2", "DEMO-1"]);
    assert_eq!(run.json["review_unreadable"], json!({"gb/lost": ["DEMO-1"]}));
    assert_contains!(run.get_item("DEMO-2").detail, "the server refused the verdict");
    assert_contains!(graphban.repo.read_output_file("DEMO-2.review.1.prompt"), "sabotage");
}

#[test]
fn up_uses_only_the_seats_in_its_file() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 4);
        let bound_code = graphban.server.mint_seat("worker", (generation == Generation::New).then_some("DEMO-3"));
        let codes =
            [bound_code, graphban.server.mint_seat("worker", None), graphban.server.mint_seat("reviewer", None)];
        graphban.repo.write_file(
            "../seats",
            format!("# tonight\n{} item=DEMO-3\n{}\n{} role=reviewer\n", codes[0], codes[1], codes[2]),
        );
        let run = graphban.run_gbfleet("up --seats-file ../seats").assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(["DEMO-1", "DEMO-2", "DEMO-3"].map(|id| graphban.get_item_status(id)), ["done", "next", "done"]);
        assert_eq!(run.report().minted, 0);
        assert_eq!(run.get_item("DEMO-2").get_hold().rule, HoldRule::Seats);
        for code in &codes {
            assert!(!run.stderr.contains(code));
            assert_eq!(graphban.repo.run_shell(&format!("grep -rl {code} .git ../home ../out || true")), "");
        }
        let run = graphban.run_gbfleet("up --seats-file ../seats").assert_exit(Reason::HandoffFailed, 1);
        assert_contains!(run.get_detail(), "rejected the seat on line");
    }
}

#[test]
fn invalid_seats_key_or_project_is_rejected_before_any_side_effect() {
    let mut graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.write_file("../seats", "WORKER-AAAAAA\nWORKER-BBBBBB itme=DEMO-1\n");
    let run = graphban.run_gbfleet("up --seats-file ../seats").assert_exit(Reason::Config, 2);
    assert_contains!(run.get_detail(), "seats:2");
    assert!(!(run.stderr + &run.stdout).contains("BBBBBB"));
    assert_contains!(
        graphban
            .repo
            .run_gbfleet(&format!("until --server {} --project other -- worker", graphban.server.url()))
            .expect_config_error(),
        "other"
    );
    graphban.server.set_down(true);
    assert_contains!(graphban.run_gbfleet("until").expect_config_error(), "no response from");
    graphban.server.set_down(false);
    graphban.repo.environment.insert("GBFLEET_API_KEY".into(), "wrong".into());
    assert_contains!(graphban.run_gbfleet("until").expect_config_error(), "does not accept GBFLEET_API_KEY");
    graphban.repo.environment.remove("GBFLEET_API_KEY");
    assert_contains!(graphban.run_gbfleet("until").expect_config_error(), "GBFLEET_API_KEY is not set");
    assert!(!graphban.repo.checkout.join(".git/gbfleet").exists());
}

#[test]
fn relay_restricts_a_child_to_its_own_seat_and_item() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 2);
        let dump_script =
            r#"{ env; echo "$@"; cat "$1" "$2"; ls -l "$1"; tr '\0' ' ' </proc/$PPID/environ; } >"$OUT/dump" 2>&1"#;
        graphban
            .repo
            .set_script("DEMO-1.build", &format!("{dump_script}; touch DEMO-1.txt; {EXPORT_SEAT_SCRIPT}"))
            .set_script("DEMO-1.review", EXPORT_SEAT_SCRIPT);
        let wave = graphban.start_gbfleet("until --max-workers 1");
        let builder = graphban.wait_for_seat("DEMO-1.build");
        assert_contains!(
            graphban.repo.read_output_file("dump"),
            "on=gb/wave-DEMO-1",
            "-rw-------",
            "enrolment_code='WORKER-S00000'",
            "NO_PROXY=127.0.0.1"
        );
        assert!(!graphban.repo.read_output_file("dump").contains(API_KEY));
        assert!(!graphban.repo.read_output_file("dump").contains("GH_TOKEN"));
        let (before, planner) = (graphban.server.list_calls().len(), graphban.server.list_agents()[0]["id"].clone());
        for (tool, arguments) in [
            ("mint_enrolment", json!({"agent_id": planner, "role": "worker"})),
            ("sign_off", json!({"id": "DEMO-1"})),
            ("update_item", json!({"id": "DEMO-1", "status": "done"})),
            ("update_item", json!({"id": "DEMO-2", "blocker": "mine"})),
            ("get_item_details", json!({"id": "DEMO-2"})),
        ] {
            assert_eq!(builder.call_tool(tool, arguments)["error"]["code"], "unauthorized");
        }
        assert!(
            graphban.server.list_calls()[before..].iter().all(|(tool, _)| ![
                "mint_enrolment",
                "sign_off",
                "update_item"
            ]
            .contains(&&**tool))
        );
        assert!(!builder.send_request("tools/list", json!({})).1.to_string().contains("\"sign_off\""));
        assert_eq!(
            builder.call_tool("register_agent", json!({}))["assigned"],
            json!({"item": "DEMO-1", "state": "claimed"})
        );
        builder.call_tool("update_item", json!({"id": "DEMO-1", "agent_id": planner, "effort": 9, "evidence": [{"kind": "note", "detail": "early"}]}));
        builder.call_tool(
            "update_item",
            json!({"id": "DEMO-1", "status": "review", "evidence": [{"kind": "note", "detail": "late"}]}),
        );
        assert_eq!(graphban.get_item_status("DEMO-1"), "in_progress");
        assert_eq!(graphban.server.get_item("DEMO-1")["effort"], 1);
        assert_ne!(graphban.list_tool_calls("update_item")[0]["agent_id"], planner);
        graphban.repo.create_marker("DEMO-1.build.go");

        let reviewer = graphban.wait_for_seat("DEMO-1.review");
        assert_eq!(builder.send_request("ping", json!({})).0, 401);
        assert_contains!(graphban.server.get_item("DEMO-1")["evidence"], "early", "late");
        assert_eq!(reviewer.call_tool("claim_review", json!({}))["branch"], "gb/wave-DEMO-1");
        assert_eq!(
            reviewer.call_tool("update_item", json!({"id": "DEMO-1", "status": "done"}))["error"]["code"],
            "unauthorized"
        );
        reviewer.call_tool("sign_off", json!({"id": "DEMO-1"}));
        graphban.repo.create_marker("DEMO-1.review.go");
        let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
        assert_eq!(run.get_item("DEMO-1").verdict, Some(Verdict::Approved));
        assert_eq!(graphban.repo.run_shell(&format!("grep -rlE '{API_KEY}|gbfleet_seat_' .git ../home || true")), "");
    }
}

#[test]
fn relay_negotiates_the_protocol_version_and_lists_the_servers_tools() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.repo.set_script("DEMO-1.build", &format!("touch DEMO-1.txt; {EXPORT_SEAT_SCRIPT}"));
    let wave = graphban.start_gbfleet("until");
    let seat = graphban.wait_for_seat("DEMO-1.build");
    for (requested, expected) in
        [("2025-03-26", "2025-03-26"), ("2025-06-18", "2025-06-18"), ("2099-01-01", "2025-11-25")]
    {
        let params =
            json!({"protocolVersion": requested, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        let (status, response) = seat.send_request("initialize", params);
        assert_eq!((status, &response["result"]["protocolVersion"]), (200, &json!(expected)));
    }
    assert_contains!(seat.send_request("tools/list", json!({})).1["result"]["tools"], "update_item", "inputSchema");
    assert_eq!(seat.send_request("no/such/method", json!({})).1["error"]["code"], -32601);
    graphban.repo.create_marker("DEMO-1.build.go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
}

#[test]
fn relay_rejects_a_body_that_arrives_after_its_job_has_ended() {
    use std::io::{BufRead, BufReader, Write};

    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.repo.set_script("DEMO-1.build", &format!("touch DEMO-1.txt; {EXPORT_SEAT_SCRIPT}"));
    graphban.repo.set_script("DEMO-1.review", EXPORT_SEAT_SCRIPT);
    let wave = graphban.start_gbfleet("until");
    let params = json!({"name": "release_item", "arguments": {"id": "DEMO-1"}});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
    let stream = graphban.wait_for_seat("DEMO-1.build").send_headers("HTTP/1.1\r\nExpect: 100-continue", body.len());
    let mut status_lines = BufReader::new(&stream).lines().map(Result::unwrap).filter(|line| line.starts_with("HTTP/"));
    assert_eq!(status_lines.next().unwrap(), "HTTP/1.1 100 Continue");
    graphban.repo.create_marker("DEMO-1.build.go");
    graphban.wait_for_seat("DEMO-1.review");
    (&stream).write_all(body.as_bytes()).unwrap();
    assert_eq!(status_lines.next().unwrap(), "HTTP/1.1 401 Unauthorized");
    wave.send_signal(nix::sys::signal::Signal::SIGTERM);
    wave.wait_for_exit();
}

#[test]
fn child_can_block_its_item_on_a_new_wait_item() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban.repo.set_script("DEMO-1.build", &format!("touch half; {EXPORT_SEAT_SCRIPT}"));
        let wave = graphban.start_gbfleet("until");
        let seat = graphban.wait_for_seat("DEMO-1.build");
        let wait_item_id = seat
            .call_tool("create_item", json!({"title": "Which database?", "tags": ["wait:decision"], "status": "next"}))
            ["id"]
            .clone();
        seat.call_tool("link_items", json!({"a": "DEMO-1", "b": wait_item_id, "type": "dependency"}));
        seat.call_tool("update_item", json!({"id": "DEMO-1", "status": "blocked", "blocker": "needs a decision"}));
        graphban.repo.create_marker("DEMO-1.build.go");
        let run = wave.wait_for_exit().assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(run.report().waits, ["DEMO-1", "DEMO-2"]);
        assert_eq!(run.get_outcome("DEMO-1"), (Held, 0));
        assert_eq!(graphban.get_item_status("DEMO-2"), "blocked");
        assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "half"), "");
    }
}

#[test]
fn lost_lease_stops_the_child() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.server.set_intervals(1, 60);
    graphban.repo.set_script("DEMO-1.build", "touch half; hang");
    let mut wave = graphban.start_gbfleet("until");
    wait_until("two heartbeats", || {
        graphban.list_tool_calls("heartbeat").iter().filter(|call| call["id"] == "DEMO-1").count() >= 2
    });
    graphban.server.edit_item("DEMO-1", json!({"claimed_by": null, "status": "done"}));
    wave.wait_for_stderr("DEMO-1: set aside");
    assert_contains!(wave.wait_for_exit().json["lease_moved"], "DEMO-1");
    assert!(graphban.repo.list_files_at("gb/wave-DEMO-1").contains(&"half".into()));
}

#[test]
fn restarted_supervisor_restores_the_relay_and_planner() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        graphban.repo.set_script("DEMO-1.build", &format!("touch DEMO-1.txt; {EXPORT_SEAT_SCRIPT}"));
        let first = graphban.start_gbfleet("until");
        let seat = graphban.wait_for_seat("DEMO-1.build");
        first.kill_and_wait();
        let mut second = graphban.start_gbfleet("until");
        second.wait_for_stderr("adopting");
        assert_eq!(seat.call_tool("get_item_details", json!({"id": "DEMO-1"}))["title"], "Item 1");
        graphban.repo.create_marker("DEMO-1.build.go");
        second.wait_for_exit().assert_exit(Reason::Idle, 0);
        assert_eq!(graphban.get_item_status("DEMO-1"), "done");
        assert_eq!(graphban.repo.list_started_jobs().len(), 2);
        assert_eq!(graphban.server.list_agents().len(), 3);
        assert!(graphban.server.list_seats().iter().all(|seat| seat["state"] == "revoked"));
    }
}

#[test]
fn lost_replies_and_transient_errors_repeat_no_write() {
    for generation in ALL_GENERATIONS {
        let graphban = GraphbanFixture::with_items(generation, 1);
        for tool in ["register_agent", "claim_next", "update_item", "claim_review", "sign_off"] {
            graphban.server.fail_next_call(tool, Fault::Status(429));
            graphban.server.fail_next_call(tool, Fault::LoseReply);
        }
        graphban.server.fail_next_call("mint_enrolment", Fault::LoseReply);
        graphban.server.fail_next_call("search_items", Fault::Status(503));
        graphban.forge.lose_next_create_reply();
        graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0);
        assert_eq!(graphban.get_item_status("DEMO-1"), "done");
        assert_eq!(graphban.server.list_agents().len(), 3);
        assert_eq!(graphban.forge.list_pull_requests().len(), 1);
        assert_eq!(graphban.server.get_item("DEMO-1")["evidence"].to_string().matches("gbfleet submitted").count(), 1);
        assert!(graphban.server.list_seats().iter().all(|seat| seat["state"] == "revoked"));
    }
}

#[test]
fn short_server_outage_does_not_fail_the_wave() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.repo.set_script("DEMO-1.build", "touch a b c d; mark edited; await go");
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("edited");
    graphban.server.set_down(true);
    graphban.repo.create_marker("go");
    wait_until("the salvage", || graphban.repo.list_branches().contains(&"gb/wave-DEMO-1".into()));
    graphban.server.set_down(false);
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(graphban.get_item_status("DEMO-1"), "done");
    assert_eq!(graphban.repo.list_started_jobs().len(), 2);
}

#[test]
fn long_server_outage_saves_the_work() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    graphban.server.set_intervals(1, 2);
    graphban.repo.set_script("DEMO-1.build", "if [ -e a ]; then touch e; else touch a b c d; mark edited; hang; fi");
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("edited");
    graphban.server.set_down(true);
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Unreachable, 1).get_outcome("DEMO-1"), (Open, 0));
    graphban.server.set_down(false);
    graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0);
    assert_eq!(graphban.repo.list_files_at("origin/gb/wave-DEMO-1"), ["a", "b", "c", "d", "e", "shared.txt"]);
}

#[test]
fn sigint_releases_the_item_with_its_work_pushed() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.repo.set_script("DEMO-1.build", "touch half; mark edited; hang");
    let wave = graphban.start_gbfleet("until");
    graphban.repo.wait_for_marker("edited");
    wave.send_signal(Signal::SIGINT);
    wave.wait_for_exit().assert_exit(Reason::Interrupted, 130);
    assert_eq!(graphban.get_item_status("DEMO-1"), "next");
    assert_eq!(graphban.read_remote_file("gb/wave-DEMO-1", "half"), "");
}

#[test]
fn dry_run_shows_clusters_and_holders_without_registering() {
    let graphban = GraphbanFixture::with_items(Generation::New, 3);
    graphban.server.edit_item("DEMO-2", json!({"touchpoints": ["DEMO-1.txt"]}));
    let other_agent = graphban.server.register_worker(Some("DEMO-1"), "");
    let before = read_directory_tree(&graphban.repo.root);
    let plan = graphban.run_gbfleet("until --dry-run");
    assert_eq!(plan.json["would_delegate"], json!(["DEMO-3"]));
    assert_eq!(plan.json["held"][0]["items"], json!(["DEMO-2"]));
    assert_eq!(plan.json["held"][0]["held_by"], json!([other_agent]));
    assert_eq!(plan.json["holders"][0]["state"], "live");
    assert_eq!(plan.json["holds"][0]["area"], "DEMO-1.txt");
    assert_eq!(plan.json["clusters_free"], 1);
    assert_contains!(plan.stderr, "would delegate 1: DEMO-3");
    assert_eq!(read_directory_tree(&graphban.repo.root), before);
    assert_eq!(graphban.server.list_agents().len(), 1);
}

#[test]
fn dry_run_shows_an_offline_holder() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 1);
    let offline_agent = graphban.server.register_worker(None, "");
    graphban.server.call_tool("claim_next", json!({"agent_id": offline_agent}));
    graphban.server.advance_clock(200);
    assert_eq!(graphban.run_gbfleet("until --dry-run").json["holders"][0]["state"], "offline");
}

#[test]
fn base_is_the_project_or_remote_default_branch() {
    let graphban = GraphbanFixture::with_items(Generation::New, 2);
    graphban.repo.run_shell("git switch -qc develop; touch develop; git add develop; git commit -qm develop; git push -q origin develop; touch local; git add local; git commit -qm local");
    assert_contains!(graphban.run_gbfleet("until --base nowhere").expect_config_error(), "origin has no branch");
    assert_eq!(graphban.run_gbfleet("until --max-children 1").report().base.as_deref(), Some("main"));
    graphban.server.set_context(json!({"gitops": {"base_branch": {"value": "develop", "source": "project"}}}));
    graphban.run_gbfleet("until").assert_exit(Reason::Idle, 0);
    assert_eq!(graphban.repo.list_files_at("origin/gb/wave-DEMO-2"), ["DEMO-2.txt", "develop", "shared.txt"]);
    assert_eq!(graphban.forge.list_pull_requests()[1]["base"]["ref"], "develop");
}

#[test]
fn doctor_checks_the_server_and_seats() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.repo.commit_files(&[("seats", "WORKER-AAAAAA\n")]);
    let unhealthy = graphban.run_gbfleet("doctor --seats-file seats");
    assert_eq!(unhealthy.exit_code, 1);
    assert_contains!(unhealthy.stdout, "FAIL    seats", "PASS    server", "PASS    project", "deterministic");
    assert_eq!(graphban.run_gbfleet("doctor").exit_code, 0);
}

#[test]
fn surface_posts_mcp_servers_without_their_credentials() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    graphban.repo.install_program("claude", "#!/bin/sh\n");
    graphban.repo.write_file(
        "../home/.claude.json",
        r#"{"mcpServers": {"docs": {"url": "http://127.0.0.1:1", "headers": {"key": "dummy-docs-key"}}}}"#,
    );
    assert_contains!(
        graphban.repo.run_gbfleet(&format!("surface {}", graphban.format_server_flags())).stdout,
        "claude",
        "docs"
    );
    let posted = graphban.list_tool_calls("/api/harness/surface")[0].to_string();
    assert!(posted.contains("docs"));
    assert!(!posted.contains("dummy-docs-key"));
}

#[test]
fn mcp_server_credential_is_shared_only_by_flag() {
    let graphban = GraphbanFixture::with_items(Generation::Old, 2);
    graphban.repo.write_file("../home/.claude.json", r#"{"mcpServers": {"docs": {"type": "http", "url": "http://127.0.0.1:1", "headers": {"key": "dummy-docs-key"}}}}"#);
    graphban.repo.write_file(".gbfleet/servers", "docs\n");
    graphban.repo.write_file(".gbagent.toml", "[setup]\ncommands = [['touch', 'ready now']]\n");
    graphban.repo.set_script("any.build", r#"cp "$1" "$OUT/$job.seat"; ls >$GBFLEET_ITEM.txt"#);
    assert_contains!(graphban.run_gbfleet("until --max-children 1").stderr, "--mcp-server docs");
    graphban.run_gbfleet("until --mcp-server docs").assert_exit(Reason::Idle, 0);
    assert!(!graphban.repo.read_output_file("DEMO-1.build.seat").contains("dummy-docs-key"));
    assert!(graphban.repo.read_output_file("DEMO-2.build.seat").contains("dummy-docs-key"));
    assert_contains!(graphban.read_remote_file("gb/wave-DEMO-1", "DEMO-1.txt"), "ready now");
}
