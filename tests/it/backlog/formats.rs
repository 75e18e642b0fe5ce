//! The backlog formats of planning tools: item order, prompt content and completion marks.

use insta::assert_snapshot;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, Landed},
        ProcessOutput, Reason,
    },
};

const WAVE_BRANCH: &str = "gbfleet/wave";

/// Runs a wave on `files`, in which `«open|done»` marks each text that must change. No other text may change.
/// Each pair in `order` is a prerequisite and a dependant that must start from a tree with its work.
#[track_caller]
fn assert_backlog_drains(
    files: &[(&str, &str)],
    landed_count: usize,
    order: &[(&str, &str)],
) -> (Fixture, ProcessOutput) {
    let repo = create_repo(files);
    repo.set_script("any.build", r#"ls >"$OUT/$GBFLEET_ITEM.saw"; echo done >"$GBFLEET_ITEM.txt""#);
    let run = repo.run_wave("--no-review --no-verify --max-workers 3");
    assert_eq!(run.exit_code, 0, "{}\n{}", run.stderr, run.stdout);
    assert_eq!(repo.list_landed_items().len(), landed_count, "{}\n{}", run.stderr, run.stdout);
    for (path, text) in files {
        assert_eq!(repo.read_file_at(WAVE_BRANCH, path), render_variant(text, 1), "{path}");
    }
    for (first, dependant) in order {
        assert!(
            repo.read_output_file(&format!("{dependant}.saw")).lines().any(|entry| entry == format!("{first}.txt")),
            "{first}, {dependant}"
        );
    }
    assert!(!run.stderr.contains("UNDECLARED"), "{}", run.stderr);
    (repo, run)
}

fn render_variant(text: &str, variant_index: usize) -> String {
    let parts = text.split(['«', '»']).enumerate();
    parts.map(|(index, part)| if index % 2 == 0 { part } else { part.split('|').nth(variant_index).unwrap() }).collect()
}

fn create_repo(files: &[(&str, &str)]) -> Fixture {
    let repo = Fixture::with_files(&[]);
    files.iter().for_each(|(path, text)| repo.write_file(path, render_variant(text, 0)));
    repo.commit_files(&[]);
    repo
}

fn run_dry_run(repo: &Fixture, flags: &str) -> Value {
    let run = repo.run_wave(&format!("--dry-run --no-verify --max-workers 8 {flags}"));
    assert_eq!(run.exit_code, 0, "{}", run.stderr);
    run.json
}

fn list_skipped_ids(run: &ProcessOutput) -> Vec<&str> {
    run.json["skipped"].as_array().unwrap().iter().map(|entry| entry["id"].as_str().unwrap()).collect()
}

const SPEC_KIT: (&str, &str) = (
    "specs/001-shop/tasks.md",
    "# Tasks
## Phase 1: Setup
- [X] T001 Make the project
- [« |x»] T002 Add the config
## Phase 2: User Story 1 - Browse
- [« |x»] T003 [P] [US1] Model in src/model.py
- [« |x»] T004 [P] [US1] View in `src/view.py`
- [« |x»] T005 [P] [US1] Index in src/model.py (depends on T003-T004)
- [« |x»] T006 [US1] Wire it
## Phase 3: User Story 2 - Pay
- [« |x»] T007 [P] [US2] Checkout
- [« |x»] T008 [P] [US2] Receipt in src/view.py
## Phase 4: Polish
- [« |x»] T009 [P] Docs
## Notes
- [P] tasks = different files
",
);

#[test]
fn spec_kit_items_run_in_phase_order() {
    let order =
        [("T002", "T003"), ("T002", "T007"), ("T004", "T005"), ("T005", "T006"), ("T006", "T009"), ("T008", "T009")];
    let (repo, _) = assert_backlog_drains(&[SPEC_KIT, ("specs/001-shop/spec.md", "Prices are in cents.")], 8, &order);
    assert_contains!(repo.read_output_file("T007.build.1.prompt"), "Prices are in cents.", "User Story 2 - Pay");
}

#[test]
fn spec_kit_stories_run_concurrently_unless_ordered_by_prose_or_files() {
    let ready = render_variant(SPEC_KIT.1, 0).replace("[ ] T002", "[x] T002");
    let repo = create_repo(&[(SPEC_KIT.0, &ready)]);
    assert_eq!(run_dry_run(&repo, "")["would_delegate"], json!(["T003", "T004", "T007"]));
    assert_eq!(run_dry_run(&repo, "--prd us2")["order"], json!(["T007", "T008"]));
    repo.write_file(SPEC_KIT.0, format!("{ready}## Dependencies\n- Phase 3 needs the model of US1\n"));
    let plan = run_dry_run(&repo, "");
    assert_eq!(plan["would_delegate"], json!(["T003", "T004"]));
    assert_contains!(plan["waiting"], "depends on T006 through its phase or a parent item");
}

#[test]
fn symlinked_document_is_excluded_from_the_prompt() {
    let repo = create_repo(&[("openspec/changes/x/tasks.md", "- [ ] 1.1 Do it\n")]);
    let secret = repo.write_home_file("secret", "hunter2");
    std::os::unix::fs::symlink(secret, repo.checkout.join("openspec/changes/x/design.md")).unwrap();
    repo.write_file("openspec/changes/x/proposal.md", "Not committed yet.");
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    let prompt = repo.read_output_file("1.1.build.1.prompt");
    assert!(prompt.contains("Not committed yet."), "{prompt}");
    assert!(!prompt.contains("hunter2"), "{prompt}");
}

#[test]
fn kiro_parent_is_marked_done_with_its_children() {
    let tasks = "\
- [x] 1. Storage
- [ ] 1.1 Left behind
- [«-|x»] 2. Logic
  - Keep it pure
  - [« |x»] 2.1 Rules
    - Priority: must have
    - [« |x»] A step
    - _Requirements: 1.2, 3.1_
  - [« |x»]* 2.2 Property test
- [« |x»] 3. Checkpoint
";
    let files = [(".kiro/specs/shop/tasks.md", tasks), (".kiro/specs/shop/requirements.md", "It SHALL round down.")];
    let (repo, run) = assert_backlog_drains(&files, 4, &[("2", "2.1"), ("2.1", "2.2"), ("2.2", "3")]);
    assert_eq!(list_skipped_ids(&run), ["1.1"]);
    assert_contains!(repo.read_output_file("2.1.build.1.prompt"), "Keep it pure", "SHALL round down", "A step");
}

#[test]
fn kiro_waves_continue_past_a_parked_optional_task() {
    let tasks = "- [ ] 1. A\n  - [ ] 1.1 B\n  - [ ]* 1.2 C\n- [ ] 2. Checkpoint\n- [ ] 3. D\n  - [ ] 3.1 E\n  - [ ] 3.2 F\n\n\
        ```json\n{\"waves\": [{\"id\": 0, \"tasks\": [\"1.1\", \"3.1\"]}, {\"id\": 1, \"tasks\": [\"1.2\"]}, {\"id\": 2, \"tasks\": [\"3.2\"]}]}\n```\n";
    let repo = create_repo(&[(".kiro/specs/shop/tasks.md", tasks)]);
    assert_eq!(run_dry_run(&repo, "")["would_delegate"], json!(["1.1", "3.1"]));
    repo.set_script("1.2.build", r#"echo '{"blocked": "how?"}'"#);
    let run = repo.run_wave("--no-review --no-verify").assert_exit(Reason::Stuck, 1);
    assert_eq!(["2", "3.2"].map(|id| run.get_outcome(id)), [(Landed, 1), (Landed, 1)]);
    assert_contains!(repo.read_file_at(WAVE_BRANCH, ".kiro/specs/shop/tasks.md"), "[ ] 1. A", "[ ]* 1.2", "[x] 3. D");
}

#[test]
fn openspec_items_run_in_file_order() {
    let tasks = "## 1. Core\r\n- [« |x»] 1.1 Parse in `a.ts`\r\n  - [« |x»] 1.1.1 Flags\r\n## 2. Docs\r\n- [« |x»] 2.1 Write b.md";
    let files =
        [("openspec/changes/cli/tasks.md", tasks), ("openspec/changes/archive/old/tasks.md", "- [ ] 1.1 Old\n")];
    let (repo, _) = assert_backlog_drains(&files, 2, &[("1.1", "2.1")]);
    assert_eq!(repo.run_gbfleet("items --json").json["items"][0]["touches"], json!(["a.ts"]));
}

const TASK_MASTER: (&str, &str) = (
    ".taskmaster/tasks/tasks.json",
    r#"{
  "master": {"tasks": [
    {"id": 3, "title": "Report", "status": «"pending"|"done"», "dependencies": ["2", 5.0], "extra": 1.50},
    {"id": 1, "title": "Schema", "status": «"in-progress"|"done"», "details": "Use UTC", "testStrategy": "Round trip"},
    {"id": "2", "title": "API", "description": "All of REST", "status": «"pending"|"done"», "dependencies": [1], "subtasks": [
      {"id": 1, "title": "Read", "status": «"pending"|"done"», "dependencies": [2]},
      {"id": 2, "title": "Write", "status": «"pending"|"done"»},
      {"id": 3, "title": "Drop", "status": "cancelled"}]},
    {"id": 4, "title": "Later", "status": "deferred", "subtasks": [{"id": 1, "title": "Part", "status": "pending"}]},
    {"id": 5, "title": "Old", "status": "done", "dependencies": [99]}]},
  "next": {"tasks": [{"id": 1, "title": "Schema", "status": "pending"}]}
}"#,
);

#[test]
fn task_master_builds_the_subtasks_of_the_current_tag() {
    let (repo, run) = assert_backlog_drains(&[TASK_MASTER], 4, &[("1", "2.2"), ("2.2", "2.1"), ("2.1", "3")]);
    assert_eq!(list_skipped_ids(&run), ["2.3", "4", "4.1"]);
    assert_contains!(repo.run_gbfleet("items --json").json["items"][6]["skipped"], "deferred");
    assert_contains!(repo.read_output_file("1.build.1.prompt"), "Use UTC", "Round trip");
    assert_contains!(repo.read_output_file("2.1.build.1.prompt"), "All of REST");
    assert_eq!(run_dry_run(&repo, "--prd next")["order"], json!(["1"]));
    repo.write_file(".taskmaster/state.json", r#"{"currentTag": "next"}"#);
    assert_eq!(run_dry_run(&repo, "")["order"], json!(["1"]));
}

#[test]
fn dependency_on_a_deleted_task_holds_only_its_dependant() {
    let tasks = r#"{"tasks": [{"id": 1, "title": "A", "status": "pending", "dependencies": [9]},
        {"id": 2, "title": "B", "status": «"pending"|"done"»}]}"#;
    let (_, run) = assert_backlog_drains(&[("tasks/tasks.json", tasks)], 1, &[]);
    assert_eq!(run.get_outcome("1"), (Held, 0));
    assert_contains!(run.get_item("1").get_hold().because, "after 9, but no item has that id");
}

const BEADS: (&str, &str) = (
    ".beads/issues.jsonl",
    r#"{"id":"s-2","title":"Pay","status":"open","owner":"ann@example.invalid","acceptance_criteria":"Cards work","dependencies":[{"depends_on_id":"s-1","type":"blocks"},{"depends_on_id":"s-e","type":"parent-child"}]}
{"id":"s-e","title":"Shop","status":"open","issue_type":"epic"}
{"id":"s-1","title":"Cart","status":"open","updated_at":"2020-01-01T00:00:00Z","dependencies":[{"depends_on_id":"s-e","type":"parent-child"},{"depends_on_id":"s-2","type":"related"}]}
{"id":"s-3","title":"Taken","status":"in_progress"}
{"id":"s-4","title":"Gone","status":"tombstone"}
{"_type":"memory","key":"k","value":"v"}
"#,
);

#[test]
fn beads_without_a_database_is_closed_in_its_file() {
    let repo = create_repo(&[BEADS]);
    let run = repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["s-1", "s-2"]);
    assert_eq!(list_skipped_ids(&run), ["s-3"]);
    let prompt = repo.read_output_file("s-2.build.1.prompt");
    assert!(prompt.contains("Cards work"), "{prompt}");
    assert!(!prompt.contains("ann@"), "{prompt}");
    let after = repo.read_file_at(WAVE_BRANCH, BEADS.0);
    let first: Value = serde_json::from_str(after.lines().next().unwrap()).unwrap();
    let now = first["closed_at"].as_str().unwrap();
    let reverted = after.replace(&format!("\"closed_at\":\"{now}\","), "").replace(now, "2020-01-01T00:00:00Z");
    assert_eq!(reverted, BEADS.1.replace("\"open\"", "\"closed\""));
}

#[test]
fn beads_with_a_database_is_closed_through_bd_after_the_merge() {
    let repo = create_repo(&[BEADS, (".beads/.gitignore", "*.db\n")]);
    repo.write_file(".beads/beads.db", "");
    assert_contains!(
        repo.run_wave("--no-verify").expect_config_error(),
        "`bd`, which closes its items, is not on PATH"
    );
    repo.install_program(
        "bd",
        &format!("#!/bin/sh\n[ -d .beads ] && echo \"$1 $5\" >>'{}/bd'\n", repo.output_directory.display()),
    );
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("bd"), "");
    assert_eq!(repo.read_file_at(WAVE_BRANCH, BEADS.0), BEADS.1);
    repo.run_git("merge -q gbfleet/wave");
    for _ in 0..2 {
        repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_output_file("bd"), "close s-1\nclose s-2\nclose s-e\n");
        assert_eq!(repo.list_started_jobs().len(), 2);
    }
}

#[test]
fn ralph_items_run_in_priority_order() {
    let prd = r#"{"project": "Shop", "branchName": "ralph/cart", "userStories": [
    {"id": "US-001", "title": "Second", "priority": 2, "passes": «false|true», "acceptanceCriteria": ["It adds up"]},
    {«| "passes": true,» "id": "US-002", "title": "First", "priority": 1}]}"#;
    let (repo, _) = assert_backlog_drains(&[("prd.json", prd)], 2, &[("US-002", "US-001")]);
    assert_contains!(repo.read_output_file("US-001.build.1.prompt"), "It adds up");
    repo.run_git("merge -q gbfleet/wave");
    repo.commit_files(&[("prd.json", &render_variant(prd, 0).replace("cart", "pay"))]);
    repo.set_script("any.build", r#"echo again >>"$GBFLEET_ITEM.txt""#)
        .run_wave("--no-review --no-verify")
        .assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["US-002", "US-001"]);
}

#[test]
fn new_title_under_an_old_id_is_built_in_every_format() {
    for (path, text) in [
        (SPEC_KIT.0, "## Phase 1\n- [ ] T001 «Cart|Pay»\n"),
        (".kiro/specs/a/tasks.md", "- [ ] 1. «Cart|Pay»\n"),
        ("openspec/changes/a/tasks.md", "- [ ] 1.1 «Cart|Pay»\n"),
        (TASK_MASTER.0, r#"{"tasks": [{"id": 1, "title": "«Cart|Pay»", "status": "pending"}]}"#),
        (BEADS.0, r#"{"id": "s-1", "title": "«Cart|Pay»", "status": "open"}"#),
        ("tasks.yaml", "tasks:\n- title: A1 «Cart|Pay»\n"),
        ("backlog/tasks/task-1.md", "---\nid: task-1\ntitle: «Cart|Pay»\nstatus: To Do\n---\n"),
    ] {
        let repo = create_repo(&[(path, text)]);
        repo.set_script("any.build", "echo more >>work.txt")
            .run_wave("--no-review --no-verify")
            .assert_exit(Reason::Idle, 0);
        repo.run_git("merge -q gbfleet/wave");
        repo.commit_files(&[(path, &render_variant(text, 1))]);
        repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_file_at(WAVE_BRANCH, "work.txt"), "more\nmore\n", "{path}");
    }
}

#[test]
fn ralphy_items_run_in_group_order() {
    let tasks = "# The plan
tasks:
  - title: Last
    parallel_group: 2
    completed: «false|true» # not yet
  - title: >
      Left
    parallel_group: 1
    verify: |
      make left«|
    completed: true»

  - {«|\"completed\":true,»title: Right, parallel_group: 1}
  - title: No
    completed:«| true»
";
    let (repo, _) =
        assert_backlog_drains(&[("tasks.yaml", tasks)], 4, &[("no", "left"), ("left", "last"), ("right", "last")]);
    assert_contains!(repo.read_output_file("left.build.1.prompt"), "make left");
}

const BACKLOG_MD_FILES: [(&str, &str); 6] = [
    ("backlog/config.yml", "statuses: [To Do, In Progress, Done, Abandoned]\n"),
    ("backlog/completed/back-1 - Old.md", "---\nid: BACK-1\ntitle: Old\nstatus: To Do\n---\n"),
    ("backlog/tasks/back-2 - Q&A.md", "---\nid: BACK-2\ntitle: Q&A\nstatus: «To Do|Done»\nassignee: @ann\n---\n"),
    (
        "backlog/tasks/back-2.1 - \"It\".md",
        "---\ntitle: \"It's\"\nstatus: «'In Progress'|Done»\nparent_task_id: task-2\ndependencies:\n  - task-1\n---\n- [ ] #1 It is fast\n",
    ),
    ("backlog/tasks/back-3.md", "---\nid: BACK-3\ntitle: Next\nstatus: «To Do|Done»\ndependencies: [task-002]\n---\n"),
    ("backlog/tasks/back-4.md", "---\nid: BACK-4\ntitle: No\nstatus: Abandoned\n---\n"),
];

#[test]
fn backlog_md_directory_is_marked_done_per_file() {
    let (repo, run) = assert_backlog_drains(&BACKLOG_MD_FILES, 2, &[("back-2.1", "BACK-3")]);
    assert_eq!(list_skipped_ids(&run), ["BACK-4"]);
    assert_contains!(repo.read_output_file("back-2.1.build.1.prompt"), "It is fast");
}

#[test]
fn agent_edits_of_a_backlog_directory_never_land() {
    let repo = create_repo(&BACKLOG_MD_FILES);
    repo.set_script(
        "any.build",
        "rm backlog/tasks/back-4.md; echo x >backlog/tasks/new.md; echo $GBFLEET_ITEM >>backlog/notes.md",
    );
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_git("diff --name-status --diff-filter=AD main gbfleet/wave"), "A\tbacklog/notes.md");
}

#[test]
fn marking_an_untracked_directory_done_keeps_user_edits() {
    let repo = Fixture::with_files(&[(".gitignore", "backlog\n")]);
    BACKLOG_MD_FILES.iter().for_each(|(path, text)| repo.write_file(path, render_variant(text, 0)));
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    repo.run_shell("git merge -q gbfleet/wave; echo >>backlog/tasks/back-3.md");
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file(BACKLOG_MD_FILES[2].0), render_variant(BACKLOG_MD_FILES[2].1, 1));
    assert_eq!(repo.read_file(BACKLOG_MD_FILES[4].0), render_variant(BACKLOG_MD_FILES[4].1, 1) + "\n");
}

#[test]
fn mark_done_preserves_utf16_and_crlf() {
    let encode_utf16 = |variant_index| {
        let text = render_variant("\u{feff}tasks:\r\n- title: Café 😀«|\r\n  completed: true»\r\n", variant_index);
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))
    };
    let repo = Fixture::with_files(&[]);
    repo.write_file("tasks.yaml", encode_utf16(0));
    repo.commit_files(&[]);
    repo.run_wave("--no-review --no-verify").assert_exit(Reason::Idle, 0);
    repo.run_git("merge -q gbfleet/wave");
    assert_eq!(std::fs::read(repo.checkout.join("tasks.yaml")).unwrap(), encode_utf16(1));
}

#[test]
fn mark_done_is_skipped_if_a_yaml_alias_shares_the_value() {
    let tasks = "tasks:\n- title: A\n  completed: &no false\n- title: B\n  completed: *no\n";
    let repo = create_repo(&[("tasks.yaml", tasks)]);
    repo.set_script("b.build", r#"echo '{"blocked": "how?"}'"#)
        .run_wave("--no-review --no-verify")
        .assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_landed_items(), ["a"]);
    assert_eq!(repo.read_file_at(WAVE_BRANCH, "tasks.yaml"), tasks);
}

#[test]
fn backlog_fingerprint_changes_with_any_backlog_file() {
    let repo = create_repo(&BACKLOG_MD_FILES);
    let backlog = gbfleet::backlog::Backlog::require_backlog(&repo.checkout, None).unwrap();
    for edit in
        ["echo >>backlog/config.yml", "echo >>backlog/tasks/back-3.md", "mv backlog/tasks/back-4.md backlog/completed"]
    {
        let before = backlog.compute_fingerprint();
        repo.write_file("other.txt", edit);
        assert_eq!(backlog.compute_fingerprint(), before);
        repo.run_shell(edit);
        assert_ne!(backlog.compute_fingerprint(), before, "{edit}");
    }
}

#[test]
fn format_error_names_its_file_and_line() {
    let oversized_text = "x".repeat(257 << 10);
    let alias_bomb: String = (1..9).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let cycle = r#"{"tasks": [{"id": 1, "title": "A", "subtasks": [{"id": 1, "title": "B", "dependencies": [2]}]},
        {"id": 2, "title": "C", "dependencies": [1]}]}"#;
    let get_error = |path: &str, text: &str| {
        let repo = create_repo(&[(path, text)]);
        repo.normalize_output(&repo.run_wave("--no-verify").expect_config_error())
    };
    assert_snapshot!(
        get_error("tasks/tasks.json", cycle),
        @"tasks/tasks.json:1: dependency cycle among 1, 1.1, 2. Remove one of these dependencies"
    );
    assert_snapshot!(
        get_error(TASK_MASTER.0, "{\"tasks\": [\n{\"id\": 1, \"title\": \"A\",}]}"),
        @".taskmaster/tasks/tasks.json:2: invalid JSON: key must be a string. JSON requires straight quotes, and allows no comments or trailing commas"
    );
    assert_snapshot!(
        get_error(TASK_MASTER.0, "{\"tasks\": [\n{\"id\": 1}]}"),
        @".taskmaster/tasks/tasks.json:2: task has no `title`. Set it to a string"
    );
    assert_snapshot!(
        get_error(TASK_MASTER.0, r#"{"master": {"tasks": []}}"#),
        @".taskmaster/tasks/tasks.json contains no item. Add a task with `task-master add-task`, or choose another tag with --prd"
    );
    assert_snapshot!(
        get_error(TASK_MASTER.0, &format!(r#"{{"tasks": [{}0]}}"#, "0,".repeat(100_000))),
        @".taskmaster/tasks/tasks.json:1: the backlog exceeds the limit of 100,000 items. Split it into several backlogs"
    );
    assert_snapshot!(
        get_error("prd.json", r#"{"userStories": [{"id": 1, "title": "A", "passes": "soon"}]}"#),
        @r#"prd.json:1: invalid value "soon" for `passes`. Write true or false"#
    );
    assert_snapshot!(
        get_error("prd.json", &format!(r#"{{"userStories": [{{"notes": "{oversized_text}"}}]}}"#)),
        @"prd.json:1: item exceeds the limit of 256 KiB. Move its details to a file, and refer to that file"
    );
    assert_snapshot!(
        get_error(BEADS.0, "{\"id\":\"a\",\"title\":\"A\"}\n<<<<<<< HEAD\n"),
        @".beads/issues.jsonl:2: expected a task. Write each task as a JSON object"
    );
    assert_snapshot!(
        get_error("tasks.yaml", "tasks:\n- title: A\n- title: B: C\n"),
        @"tasks.yaml:3: invalid YAML: mapping values are not allowed in this context. Indent with spaces, and quote any string that contains `: ` or starts with a symbol"
    );
    assert_snapshot!(
        get_error("tasks.yaml", &format!("tasks:\n- title: A\n- title: {oversized_text}\n")),
        @"tasks.yaml:3: item exceeds the limit of 256 KiB. Move its details to a file, and refer to that file"
    );
    assert_snapshot!(
        get_error("tasks.yaml", &format!("a0: &a0 lol\n{alias_bomb}tasks:\n- title: A\n")),
        @"tasks.yaml:6: item exceeds the limit of 256 KiB. Move its details to a file, and refer to that file"
    );
    assert_snapshot!(
        get_error("tasks.yaml", "tasks:\n- name: Install nginx\n"),
        @r#"no backlog in [root]/repo: expected BACKLOG.md, TODO.md, TASKS.md, PRD.md or a plan of Backlog.md, Beads, ralph, ralphy, Task Master, Spec Kit, Kiro, OpenSpec. Create one with `gbfleet add "Add the login form"`, or pass --backlog FILE"#
    );
    assert_snapshot!(
        get_error("backlog/tasks/task-1 - A.md", "# A\n"),
        @"backlog/tasks/task-1 - A.md:1: task file has no front matter. Start the file with `id`, `title` and `status` between two `---` lines, or move it out of the directory"
    );
    assert_snapshot!(
        get_error("backlog/tasks/a.md", "---\nid: t-1\ntitle: A\nparent_task_id: t-1\n---\n"),
        @"backlog/tasks/a.md:2: the parents of t-1 form a cycle or exceed depth 32. Change or remove the parent of one of them"
    );
    assert_snapshot!(
        get_error(SPEC_KIT.0, "- [ ] T001 A\n-[ ] T002 B\n"),
        @"specs/001-shop/tasks.md:2: line looks like a task, but is not a Markdown list item. Write it as `- [ ] Title`, indented at most four spaces past the item above, or put it in a fenced code block"
    );
}

#[test]
fn ambiguous_backlog_requires_the_backlog_flag() {
    let repo = create_repo(&[SPEC_KIT, BEADS]);
    assert_contains!(
        repo.run_wave("").expect_config_error(),
        "multiple backlogs found: .beads/issues.jsonl and specs/001-shop/tasks.md"
    );
    assert_eq!(run_dry_run(&repo, "--backlog specs/001-shop")["would_delegate"], json!(["T002"]));
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn kiro_order_respects_any_mix_of_waves_parents_and_list_order(
        parents in prop::collection::vec(prop::collection::vec(prop::option::of(0..4usize), 1..4), 1..6),
    ) {
        let (mut text, mut leaves) = (String::new(), Vec::new());
        for (parent, children) in (1..).zip(&parents) {
            text += &format!("- [ ] {parent}. Parent\n");
            for (child, &wave) in (1..).zip(children) {
                text += &format!("  - [ ] {parent}.{child} Child\n");
                leaves.push((format!("{parent}.{child}"), wave));
            }
        }
        let list_tasks = |wave| Vec::from_iter(leaves.iter().filter(|(_, other_wave)| *other_wave == Some(wave)).map(|(id, _)| id));
        let waves = Vec::from_iter((0..4).map(|wave| json!({"id": wave, "tasks": list_tasks(wave)})));
        let repo = create_repo(&[(".kiro/specs/a/tasks.md", &format!("{text}\n```json\n{}\n```\n", json!({"waves": waves})))]);
        let order: Vec<String> = serde_json::from_value(run_dry_run(&repo, "")["order"].take()).unwrap();
        prop_assert_eq!(order.len(), leaves.len());
        let find_index = |id: &String| order.iter().position(|other| other == id);
        for (line, (id, wave)) in leaves.iter().enumerate() {
            for (other_line, (other, other_wave)) in leaves.iter().enumerate() {
                let is_before = wave.map_or(other_line < line, |wave| other_wave.is_some_and(|other_wave| other_wave < wave));
                prop_assert!(!is_before || find_index(other) < find_index(id), "{other}, {id}: {order:?}");
            }
        }
    }
}
