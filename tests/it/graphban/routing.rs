//! Routing of a server's items: flags, the brief, and the policy, profile and measurements of `fleet_status`.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{Generation, GraphbanFixture, McpClient, ProcessOutput, Reason, wait_until},
};

const MATRIX: &str = r#"rows = [
    { harness = "claude", model = "small", tier = "cheap", status = "unverified", cost_class = "cheap", order = 1 },
    { harness = "claude", model = "spare", tier = "cheap", status = "unverified", cost_class = "cheap", order = 2 },
    { harness = "claude", model = "webby", tier = "cheap", status = "unverified", cost_class = "cheap", order = 0, lane = "frontend" },
    { harness = "claude", model = "big", tier = "frontier", status = "unverified" },
    { harness = "codex", model = "absent", tier = "cheap", status = "unverified", cost_class = "cheap", order = 0 },
]"#;

/// Installs a fake claude that appends its `--model` to `$OUT/models`.
fn create_fixture(item_count: usize, preferences: Value) -> GraphbanFixture {
    let graphban = GraphbanFixture::with_items(Generation::New, item_count);
    graphban.server.set_preferences(preferences);
    graphban.repo.install_program("claude", "#!/bin/sh\nexec worker \"$@\"");
    graphban.repo.write_file("../matrix.toml", MATRIX);
    let model = r#"echo "$*" | sed 's/.*--model \([^ ]*\).*/\1/'"#;
    graphban
        .repo
        .set_script("any.build", &format!(r#"{model} | tee $GBFLEET_ITEM.txt >>"$OUT/models"; emit_result 100 done"#));
    graphban
}

fn run_wave(graphban: &GraphbanFixture, flags: &str) -> ProcessOutput {
    graphban.repo.run_gbfleet(&format!(
        "until {} --no-review --max-workers 1 --matrix ../matrix.toml {flags}",
        graphban.format_server_flags()
    ))
}

fn create_quality_sample(model: &str, layer: &str, quality: f64, samples: u64) -> Value {
    json!({"vendor": "anthropic", "model": model, "layer": layer, "quality": {"value": quality, "n": samples}})
}

fn create_cost_sample(model: &str, tokens: u64) -> Value {
    json!({"vendor": "anthropic", "model": model, "cost": {"comparable": true, "tokens_to_signoff": tokens, "reported": 5}})
}

#[test]
fn flags_override_the_tier_and_lane_of_the_brief() {
    let frontier = json!({"tier": {"value": "frontier"}});
    for (brief, flags, model, tier) in [
        (json!({}), "", "small", "cheap"),
        (json!({"lane": {"value": "frontend"}}), "", "webby", "cheap"),
        (frontier.clone(), "", "big", "frontier"),
        (frontier.clone(), "--request cheap", "small", "cheap"),
        (json!({}), "--request frontier", "big", "frontier"),
        (frontier, "--tier cheap=claude:no --tier frontier=claude:named:v2", "named:v2", "frontier"),
    ] {
        let graphban = create_fixture(1, json!({}));
        graphban.server.edit_item("DEMO-1", json!({"brief": brief}));
        let run = run_wave(&graphban, flags).assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(graphban.repo.read_output_file("models"), format!("{model}\n"), "{brief} {flags}");
        let resolved_models =
            run.json["resolutions"].as_array().unwrap().iter().map(|resolution| &resolution["winner"]["model"]);
        let matrix_model = (!flags.contains("--tier")).then_some(model);
        assert_eq!(Vec::from_iter(resolved_models), Vec::from_iter(matrix_model), "{brief} {flags}");
        let registered = json!({"vendor": "anthropic", "harness": "claude", "model": model, "tier": tier});
        assert_eq!(graphban.server.list_agents().last().unwrap()["capabilities"], registered);
        assert_eq!(Vec::from_iter(graphban.list_tool_calls("delegate").iter().map(|call| &call["tier"])), [tier]);
    }
}

#[test]
fn server_preferences_change_the_selected_model() {
    let pinned = json!({"overrides": [{"harness": "claude", "tier": "cheap", "model": "spare"}]});
    let costs = json!([create_cost_sample("small", 900), create_cost_sample("spare", 400)]);
    for (preferences, model) in [
        (json!({"tier_map": pinned}), "spare"),
        (json!({"profile": {"user": "ann", "excludes": ["claude:small"]}}), "spare"),
        (json!({"measured": [create_quality_sample("spare", "project", 0.9, 4)]}), "small"),
        (json!({"measured": [create_quality_sample("spare", "platform", 0.9, 5)]}), "spare"),
        (
            json!({"measured": [create_quality_sample("spare", "org", 0.9, 50), create_quality_sample("spare", "project", 0.0, 5)]}),
            "small",
        ),
        (
            json!({"measured": [create_quality_sample("spare", "org", 0.9, 5)], "profile": {"weights": {"cost": 1}}}),
            "small",
        ),
        (json!({"measured": costs}), "spare"),
        (
            json!({"measured": [create_cost_sample("spare", 400)], "policy": {"caps": {"per_attempt_tokens": 500}}}),
            "spare",
        ),
    ] {
        let graphban = create_fixture(1, preferences.clone());
        run_wave(&graphban, "").assert_exit(Reason::IdleWithWaits, 0);
        assert_eq!(graphban.repo.read_output_file("models"), format!("{model}\n"), "{preferences}");
    }
}

#[test]
fn excluded_model_is_not_a_fallback() {
    for (preferences, step) in [
        (json!({"policy": {"local_only": true}}), "`policy`"),
        (json!({"policy": {"allowed_harnesses": ["codex"]}}), "`policy`"),
        (json!({"policy": {"caps": {"per_period_tokens": 0}}}), "`caps`"),
        (json!({"profile": {"defaults": ["codex"]}}), "`profile`"),
        (json!({"profile": {"excludes": ["claude"]}}), "`profile`"),
    ] {
        let graphban = create_fixture(1, preferences);
        graphban.repo.write_fleet_file("[providers.claude]");
        assert_contains!(run_wave(&graphban, "").expect_config_error(), step);
        assert_eq!(graphban.repo.list_started_jobs().len(), 0);
        assert_eq!(graphban.get_item_status("DEMO-1"), "next");
    }
}

#[test]
fn retry_respects_the_per_item_token_cap() {
    let graphban = create_fixture(1, json!({"policy": {"caps": {"per_item_tokens": 100}}}));
    graphban.repo.set_script("any.build", "touch half; mark began; await go; exit 1");
    let wave =
        graphban.repo.start_gbfleet(&format!("until {} --adapter claude --no-review", graphban.format_server_flags()));
    graphban.repo.wait_for_marker("began");
    graphban.server.edit_item("DEMO-1", json!({"brief": {"spend": {"item_tokens": 100}}}));
    graphban.repo.create_marker("go");
    assert_contains!(wave.wait_for_exit().expect_config_error(), "token cap");
    assert_eq!(graphban.repo.list_started_jobs().len(), 1);
}

#[test]
fn round_robin_alternates_accounts_per_item() {
    let graphban = create_fixture(2, json!({}));
    graphban.repo.run_shell("umask 077; echo first-token >~/one; echo second-token >~/two");
    graphban.repo.write_fleet_file(
        "routing.accounts = 'round-robin'\naccounts = { one.token_file = '~/one', two.token_file = '~/two' }\n\
         [providers.claude]",
    );
    let run = run_wave(&graphban, "").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!([0, 1].map(|index| run.report().spend.by_child[index].account.as_deref()), [Some("one"), Some("two")]);
}

#[test]
fn spawn_with_a_tier_explains_its_resolution() {
    let graphban = create_fixture(1, json!({"policy": {"allowed_harnesses": ["gemini"]}}));
    let mut client =
        McpClient::start(&graphban.repo, &format!("{} --matrix ../matrix.toml", graphban.format_server_flags()));
    let code = graphban.server.mint_seat("worker", Some("DEMO-1"));
    let mut spawn = |mut arguments: Value| {
        arguments["enrolment_code"] = json!(code);
        client.call_tool("spawn", arguments)
    };
    assert_contains!(spawn(json!({"tier": "cheap"}))["error"]["message"], "`policy`", "claude:small is not allowed");
    assert_contains!(spawn(json!({"tier": "best"}))["error"]["message"], "cheap or frontier");
    assert_contains!(
        spawn(json!({"tier": "cheap", "model": "mine"}))["error"]["message"],
        "--model mine requires --adapter"
    );

    graphban.server.set_preferences(json!({"policy": {}, "profile": {"user": "ann", "excludes": ["claude:small"]}}));
    let child = spawn(json!({"tier": "cheap", "lane": "backend"}));
    let resolution = &child["resolution"];
    assert_eq!(child["model"], "spare", "{child}");
    assert_eq!(resolution["source"], "matrix", "{child}");
    assert_eq!(resolution["profile"], "ann", "{child}");
    assert_contains!(resolution["dropped"]["profile"]["claude:small"], "excluded");
    assert_contains!(resolution["dropped"]["installed"]["codex:absent"], "cannot run");
    wait_until("the submission of DEMO-1", || graphban.get_item_status("DEMO-1") == "review");
    assert_eq!(graphban.repo.read_output_file("models"), "spare\n");
    assert_eq!(graphban.server.list_agents().last().unwrap()["capabilities"]["model"], "spare");
}
