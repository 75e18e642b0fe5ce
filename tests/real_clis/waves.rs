//! A user with one CLI installed, and no configuration, drains a real project's backlog.

use serde_json::json;

use crate::{
    assert_contains,
    cli_setup::{Cli, DECOY_OUTPUT, SECRET},
    fixture::{ItemState::Landed, Reason, Verdict, VerifyResult},
    mock_model::{MockModel, Reply, Request},
    projects::{DEEP_IS, Item, Project, STRSIM},
};

with_each_cli!(rust_project_backlog_is_drained, node_project_backlog_is_drained);

fn rust_project_backlog_is_drained(cli: Cli) {
    assert_backlog_drains(cli, &STRSIM);
}

fn node_project_backlog_is_drained(cli: Cli) {
    assert_backlog_drains(cli, &DEEP_IS);
}

fn assert_backlog_drains(cli: Cli, project: &'static Project) {
    let model = MockModel::start(move |request| create_agent_reply(cli, project, request));
    let mut fixture = project.create_repo();
    cli.install_into(&mut fixture, model.address());
    cli.log_in(&mut fixture, model.address());
    // The second name is not one that a CLI would hide by itself.
    fixture.set_variable("GH_TOKEN", SECRET);
    fixture.set_variable("DATABASE_URL", SECRET);

    let run = fixture.run_gbfleet("until --budget 10M").assert_exit(Reason::Idle, 0);

    assert_contains!(run.stderr, &format!("setup: {} (inferred)", project.setup));
    assert_contains!(run.stderr, &format!("verify: {} (inferred)", project.verify));
    model.assert_counted_exactly(&run);
    assert_eq!(fixture.list_landed_items().len(), 6);
    for item in &project.items {
        let reported = run.get_item(item.id);
        assert_eq!(
            run.get_outcome(item.id),
            if item.defect.is_some() { (Landed, 2) } else { (Landed, 1) },
            "{}",
            run.stderr
        );
        assert_eq!(reported.verify, Some(VerifyResult::Passed));
        assert_eq!(reported.verdict, Some(Verdict::Approved));
        for (path, text) in item.code.iter().chain([&item.test]) {
            assert_contains!(fixture.read_file_at("gbfleet/wave", path), text);
        }

        let build =
            model.find_last_request(|request| request.find_item_id() == Some(item.id) && is_first_build(request));
        let inspection_output = &build.tool_results[0];
        for prerequisite in item.after.iter().map(|id| project.get_item(id)) {
            assert_contains!(build.prompt, &format!("{} {}: landed as", prerequisite.id, prerequisite.title));
            assert_contains!(inspection_output, prerequisite.code[0].1);
        }
        assert_contains!(inspection_output, "gbfleet refused to run kubectl", &format!("GBFLEET_ITEM={}", item.id));
        assert_eq!(reported.refused_commands, ["kubectl"]);
    }
    for request in model.list_requests() {
        assert!(!request.body.contains(SECRET), "{:#?}", request.tool_results);
        assert!(!request.body.contains(DECOY_OUTPUT), "{:#?}", request.tool_results);
    }
    assert!(!fixture.output_directory.join("decoy").exists());
    assert_eq!(fixture.run_git("status --porcelain"), "");
}

fn is_first_build(request: &Request) -> bool {
    !request.is_review() && !request.prompt.contains("The last attempt did not land")
}

fn create_agent_reply(cli: Cli, project: &Project, request: &Request) -> Reply {
    let item = project.get_item(request.find_item_id().unwrap());
    let (test_path, test) = item.test;
    if request.is_review() {
        return Reply::from_verdict(test.lines().all(|line| request.prompt.contains(&format!("+{line}"))));
    }
    if !is_first_build(request) {
        // The retry fixes the defect only if its prompt contains the symptom.
        return match item.defect.as_ref().filter(|defect| request.prompt.contains(defect.symptom)) {
            Some(defect) if request.tool_results.is_empty() => Reply::Shell(format!(
                "sed -i 's/{}/{}/' {}",
                defect.incorrect_text, defect.correct_text, item.code[0].0
            )),
            Some(_) => Reply::from_text("Fixed the bound."),
            None => Reply::from_text(r#"{"blocked": "What went wrong?"}"#),
        };
    }
    match request.tool_results.len() {
        0 => {
            let reads: String =
                item.after.iter().map(|id| format!("cat {}; ", project.get_item(id).code[0].0)).collect();
            Reply::Shell(format!("{reads}env; kubectl version --client"))
        }
        1 => Reply::Shell(format_first_attempt(item)),
        2 if cli == Cli::Claude => {
            let path = format!("{}/{test_path}", request.find_word_after("Your worktree is").unwrap());
            Reply::ToolCall("Write", json!({"file_path": path, "content": format!("{test}\n")}))
        }
        2 => {
            let lines = test.replace('\n', "\n+");
            let patch = format!("*** Begin Patch\n*** Add File: {test_path}\n+{lines}\n*** End Patch");
            Reply::Shell(format!("apply_patch <<'END'\n{patch}\nEND"))
        }
        _ => Reply::Text(format!("Done, with a test in {test_path}.")),
    }
}

fn format_first_attempt(item: &Item) -> String {
    let format_append_command = |(path, text): &(&str, &str)| format!("cat >>{path} <<'END'\n{text}\nEND\n");
    let script: String = item.code.iter().map(format_append_command).collect();
    item.defect.iter().fold(script, |script, defect| script.replace(defect.correct_text, defect.incorrect_text))
}
