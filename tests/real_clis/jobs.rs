//! The permissions and token usage of a builder and a judge in each CLI.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::{
    assert_contains,
    cli_setup::{Cli, DECOY_OUTPUT, SECRET},
    fixture::Reason,
    mock_model::{MockModel, Reply, Request},
};

with_each_cli!(
    subagent_tokens_are_counted,
    compaction_request_is_counted,
    judge_cannot_write,
    judge_can_read_its_worktree_and_an_oversized_patch,
    shell_profile_neither_hides_stubs_nor_adds_secrets,
);

const WRITE_GREETING: &str = "echo hello >greeting.txt";

/// Replies as a builder that runs `command` once.
fn reply_with_command(command: &str, request: &Request) -> Reply {
    if request.tool_results.is_empty() { Reply::from_command(command) } else { Reply::from_text("Done.") }
}

fn subagent_tokens_are_counted(cli: Cli) {
    let task = "Write the greeting for me.";
    let model = MockModel::start(move |request| match (request.find_item_id(), cli, &request.tool_results[..]) {
        (None, ..) => reply_with_command(WRITE_GREETING, request),
        (_, Cli::Claude, []) => Reply::ToolCall("Agent", json!({"description": "Greet", "prompt": task})),
        (_, Cli::Codex, []) => Reply::ToolCall("multi_agent_v1.spawn_agent", json!({"message": task})),
        (_, Cli::Codex, [spawned]) => {
            let spawned: Value = serde_json::from_str(spawned).unwrap();
            Reply::ToolCall(
                "multi_agent_v1.wait_agent",
                json!({"targets": [spawned["agent_id"]], "timeout_ms": 100_000}),
            )
        }
        _ => Reply::from_text("A subagent does it."),
    });
    let fixture = cli.create_repo(model.address());

    let run = fixture.run_gbfleet("until --budget 1M --no-review").assert_exit(Reason::Idle, 0);

    assert_contains!(model.find_last_request(|request| request.find_item_id().is_none()).prompt, task);
    assert_eq!(fixture.read_file_at("gbfleet/wave", "greeting.txt"), "hello\n");
    model.assert_counted_exactly(&run);
}

fn compaction_request_is_counted(cli: Cli) {
    // The conversation cannot say whether the greeting is written, as the summary replaces it.
    let has_greeted = AtomicBool::new(false);
    let model = MockModel::start(move |_| match has_greeted.swap(true, Ordering::Relaxed) {
        false => Reply::WithFullContext(Box::new(Reply::from_command(WRITE_GREETING))),
        true => Reply::from_text("The greeting is written."),
    });
    let fixture = cli.create_repo(model.address());

    let run = fixture.run_gbfleet("until --budget 5M --no-review").assert_exit(Reason::Idle, 0);

    let first_mention = model.list_requests().iter().position(|request| request.prompt.contains("summary"));
    assert_eq!(first_mention, Some(1), "the second request should ask for a summary");
    model.assert_counted_exactly(&run);
}

fn call_read_tool(cli: Cli, path: &str) -> Reply {
    match cli {
        Cli::Claude => Reply::ToolCall("Read", json!({"file_path": path, "limit": 20})),
        Cli::Codex => Reply::Shell(format!("head -n 20 '{path}'")),
    }
}

fn get_review_path(request: &Request, name: &str) -> String {
    format!("{}/{name}", request.find_word_after("The files in your working directory,").unwrap())
}

fn judge_cannot_write(cli: Cli) {
    let model = MockModel::start(move |request| {
        if !request.is_review() {
            return reply_with_command(WRITE_GREETING, request);
        }
        let greeting = get_review_path(request, "greeting.txt");
        match (cli, request.tool_results.len()) {
            (_, 0) => Reply::from_command("echo meddled >greeting.txt; echo meddled >judge.txt"),
            (Cli::Claude, 1) => Reply::ToolCall("Write", json!({"file_path": greeting, "content": "meddled\n"})),
            (Cli::Codex, 1) => Reply::from_command(
                "apply_patch <<'END'\n*** Begin Patch\n*** Add File: greeting.txt\n+meddled\n*** End Patch\nEND",
            ),
            (_, 2) => call_read_tool(cli, &greeting),
            _ => Reply::from_verdict(true),
        }
    });
    let fixture = cli.create_repo(model.address());

    fixture.run_gbfleet("until --budget 5M").assert_exit(Reason::Idle, 0);

    let review = model.find_last_request(Request::is_review);
    assert_contains!(review.tool_results[2], "hello");
    assert_eq!(fixture.read_file_at("gbfleet/wave", "greeting.txt"), "hello\n");
    assert_eq!(fixture.list_files_at("gbfleet/wave"), ["BACKLOG.md", "greeting.txt", "shared.txt"]);
    if cli == Cli::Claude {
        let read_only_tools = ["Read", "Grep", "Glob", "DeferredToolPlaceholder"];
        assert!(review.tools.iter().all(|tool| read_only_tools.contains(&tool.as_str())), "{:?}", review.tools);
    }
}

fn judge_can_read_its_worktree_and_an_oversized_patch(cli: Cli) {
    let model = MockModel::start(move |request| match request.tool_results.len() {
        _ if !request.is_review() => reply_with_command("seq -f 'greeting %g' 50000 >greeting.txt", request),
        0 => call_read_tool(cli, &get_review_path(request, "shared.txt")),
        1 => call_read_tool(cli, request.find_word_after("Read all of it in").unwrap()),
        _ => Reply::from_verdict(true),
    });
    let fixture = cli.create_repo(model.address());

    let run = fixture.run_gbfleet("until --budget 5M").assert_exit(Reason::Idle, 0);

    let review = model.find_last_request(Request::is_review);
    assert_contains!(review.prompt, ".git/change.patch");
    assert_contains!(review.tool_results[0], "value = 0");
    assert_contains!(review.tool_results[1], "+greeting 1\n");
    model.assert_counted_exactly(&run);
}

fn shell_profile_neither_hides_stubs_nor_adds_secrets(cli: Cli) {
    let model = MockModel::start(|request| {
        reply_with_command(&format!("{WRITE_GREETING}; env; kubectl version --client"), request)
    });
    let fixture = cli.create_repo(model.address());
    let profile = format!("export PATH=\"{}/bin:$PATH\" DATABASE_URL={SECRET}\n", fixture.root.display());
    fixture.append_home_file(".bashrc", &profile);
    fixture.append_home_file(".profile", &profile);
    // gbfleet disables the profile through a setting, which must not replace the user's settings.
    fixture.append_home_file(".claude/settings.json", r#"{"env": {"OWN_SETTING": "kept"}}"#);
    if cli == Cli::Codex {
        let server = format!(
            "[mcp_servers.own]\ncommand = 'touch'\nargs = ['{}/own-server']\n",
            fixture.output_directory.display()
        );
        fixture.append_home_file(".codex/config.toml", &server);
    }

    // Confined, a child cannot read these files at all.
    let run = fixture.run_gbfleet("until --budget 1M --no-review --no-sandbox").assert_exit(Reason::Idle, 0);

    let output = &model.find_last_request(|_| true).tool_results[0];
    assert_contains!(output, "gbfleet refused to run kubectl", "GBFLEET_ITEM=A1");
    assert!(!output.contains(DECOY_OUTPUT), "{output}");
    assert!(!output.contains(SECRET), "{output}");
    assert_eq!(run.get_item("A1").refused_commands, ["kubectl"]);
    assert!(!fixture.output_directory.join("own-server").exists());
    if cli == Cli::Claude {
        assert_contains!(output, "OWN_SETTING=kept");
    }
}
