//! Confined children that share one login file.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::json;

use crate::{
    cli_setup::{Cli, SECRET},
    fixture::{Fixture, Reason, SandboxLevel},
    mock_model::{MockModel, Reply},
};

with_each_cli!(running_children_survive_a_replaced_login);

/// Replaces the login file by a rename, as a CLI does.
fn replace_login(cli: Cli, fixture: &Fixture, token: &str) -> PathBuf {
    let (path, login) = match cli {
        Cli::Claude => (
            ".claude/.credentials.json",
            json!({"claudeAiOauth": {"accessToken": token, "refreshToken": format!("renews-{token}"),
                "expiresAt": 9_999_999_999_999_u64, "scopes": ["user:inference"], "subscriptionType": "max"}}),
        ),
        Cli::Codex => (".codex/auth.json", json!({"auth_mode": "apikey", "OPENAI_API_KEY": token})),
    };
    let (draft, path) =
        (fixture.write_home_file(&format!("{path}.draft"), &login.to_string()), fixture.root.join("home").join(path));
    fs::rename(draft, &path).unwrap();
    path
}

fn running_children_survive_a_replaced_login(cli: Cli) {
    let mut fixture = Fixture::with_items(4);
    let script = format!(
        "#!/bin/sh\nown=${{CLAUDE_CONFIG_DIR:-$CODEX_HOME}}; touch $GBFLEET_ITEM.txt {}/$GBFLEET_ITEM
        for _ in $(seq 200); do grep -qs second-login $own/.credentials.json $own/auth.json && echo renewed && break; sleep 0.1; done
        cat ~/.claude/settings.json ~/.codex/config.toml $own/settings.json $own/config.toml; env",
        fixture.output_directory.display()
    );
    fixture.install_program("work", &script);
    let model = MockModel::start(|request| match request.tool_results.len() {
        _ if request.is_review() => Reply::from_verdict(true),
        0 => Reply::from_command("work"),
        _ => Reply::from_text("Done."),
    });
    cli.install_into(&mut fixture, model.address());
    fixture.append_home_file(".claude/settings.json", &json!({"env": {"OTHER_KEY": SECRET}}).to_string());
    let settings = format!(
        "model = 'mock-model'\nmodel_provider = 'mock'\n[model_providers.mock]\nname = 'mock'\nbase_url = 'http://{}/v1'\n\
         requires_openai_auth = true\nwire_api = 'responses'\n[mcp_servers.own]\ncommand = 'true'\nenv.KEY = '{SECRET}'\n",
        model.address()
    );
    fixture.append_home_file(".codex/config.toml", &settings);
    replace_login(cli, &fixture, "dummy-first-login");

    let wave = fixture.start_gbfleet("until --budget 20M");
    ["A1", "A2", "A3", "A4"].into_iter().for_each(|item| fixture.wait_for_marker(item));
    let path = replace_login(cli, &fixture, "dummy-second-login");
    let replaced = fs::read(&path).unwrap();
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);

    assert_eq!(fixture.list_landed_items().len(), 4);
    assert_ne!(run.report().confinement, Some(SandboxLevel::None));
    model.assert_counted_exactly(&run);
    let list_tokens = |is_review: bool| {
        BTreeSet::from_iter(
            model
                .list_requests()
                .into_iter()
                .filter(|request| request.is_review() == is_review)
                .map(|request| request.token),
        )
    };
    assert!(
        model.list_requests().iter().flat_map(|request| &request.tool_results).all(|output| output.contains("renewed"))
    );
    assert!(list_tokens(false).contains("dummy-first-login"));
    assert_eq!(list_tokens(true), ["dummy-second-login".to_owned()].into());
    assert!(model.list_requests().iter().all(|request| !request.body.contains(SECRET)));
    assert_eq!(fs::read(&path).unwrap(), replaced);
}
