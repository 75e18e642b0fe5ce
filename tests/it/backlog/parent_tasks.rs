//! Parents whose children do not cover their work.

use serde_json::json;

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Held, Reason},
};

const KIRO_PATH: &str = ".kiro/specs/cart/tasks.md";
const KIRO_PLAN: &str = "\
- [ ] 1. Implement the cart
  - Create the Cart class
  - [ ] 1.1 Add discounts
  - [ ]* 1.2 Write unit tests
- [ ] 2. Wire it up
  - _Requirements: 2.1_
  - [ ] 2.1 Add the route
";

#[test]
fn kiro_parent_with_instructions_is_built_before_its_children() {
    let repo = Fixture::with_files(&[(KIRO_PATH, KIRO_PLAN)]);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["1", "1.1", "1.2", "2.1"]);
    assert_eq!(repo.read_file_at("gbfleet/wave", KIRO_PATH), KIRO_PLAN.replace("[ ]", "[x]"));
    assert_contains!(
        repo.read_output_file("1.build.1.prompt"),
        "Create the Cart class",
        "leave them out",
        "1.1 Add discounts"
    );
}

#[test]
fn parked_parent_holds_its_children() {
    let repo = Fixture::with_files(&[(KIRO_PATH, KIRO_PLAN)]);
    repo.set_script("1.build", r#"echo '{"blocked": "how?"}'"#);
    let run = repo.run_wave("--no-review --unordered").assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_landed_items(), ["2.1"]);
    assert_eq!(run.get_outcome("1.1"), (Held, 0));
    assert_contains!(repo.read_file_at("gbfleet/wave", KIRO_PATH), "[ ] 1. Implement");
}

#[test]
fn merged_parent_is_not_rebuilt_while_a_child_is_open() {
    for is_tracked in [true, false] {
        let repo = Fixture::with_files(&[("README", "")]);
        repo.write_file(KIRO_PATH, KIRO_PLAN);
        if is_tracked {
            repo.commit_files(&[]);
        }
        repo.set_script("1.1.build", r#"echo '{"blocked": "how?"}'"#);
        repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
        repo.run_git("merge gbfleet/wave");
        for _ in 0..2 {
            assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1).report().spawned, 0);
        }
        assert_eq!(repo.read_file(KIRO_PATH), KIRO_PLAN);

        repo.set_script("1.1.build", "touch discounts").run_gbfleet("retry 1.1");
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.list_landed_items(), ["1.1", "1.2", "2.1"]);
        repo.run_git("merge gbfleet/wave");
        assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).report().spawned, 0);
        assert_eq!(repo.read_file(KIRO_PATH), KIRO_PLAN.replace("[ ]", "[x]"));
    }
}

#[test]
fn kiro_parent_joins_the_wave_of_its_earliest_child() {
    let plan = "- [ ] 1. A\n  - Make A\n  - [ ] 1.1 B\n- [ ] 2. C\n  - Make C\n  - [ ] 2.1 D\n\n\
        ```json\n{\"waves\": [{\"id\": 0, \"tasks\": [\"2.1\"]}, {\"id\": 1, \"tasks\": [\"1.1\"]}]}\n```\n";
    let repo = Fixture::with_files(&[(KIRO_PATH, plan)]);
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["2", "2.1", "1", "1.1"]);
}

#[test]
fn task_master_parent_with_only_test_subtasks_is_built() {
    let path = ".taskmaster/tasks/tasks.json";
    let tasks = json!({"tasks": [
        {"id": 1, "title": "Cart", "status": "pending", "subtasks": [{"id": 1, "title": "Unit tests", "status": "pending"}]},
        {"id": 2, "title": "Checkout", "status": "pending", "dependencies": [1]},
    ]});
    let repo = Fixture::with_files(&[(path, &tasks.to_string())]);
    repo.set_script("2.build", "cat 1.txt 1.1.txt >seen");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "seen"), "1\n1.1\n");
    assert_eq!(repo.read_file_at("gbfleet/wave", path), tasks.to_string().replace("pending", "done"));
}

#[test]
fn beads_parent_with_only_a_test_child_is_built_unless_it_is_an_epic() {
    for (issue_type, expected) in [("feature", &["b-1", "b-2"][..]), ("epic", &["b-2"])] {
        let parent = json!({"id": "b-1", "title": "Cart", "status": "open", "issue_type": issue_type});
        let edge = json!({"depends_on_id": "b-1", "type": "parent-child"});
        let child = json!({"id": "b-2", "title": "Test it", "status": "open", "dependencies": [edge]});
        let repo = Fixture::with_files(&[(".beads/issues.jsonl", &format!("{parent}\n{child}\n"))]);
        repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.list_landed_items(), expected);
    }
}
