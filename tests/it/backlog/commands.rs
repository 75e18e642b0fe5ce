//! `init`, `add` and `items --graph`.

use insta::assert_snapshot;

use crate::{assert_contains, support::Fixture};

#[test]
fn init_writes_the_inferred_settings_once() {
    let repo =
        Fixture::with_files(&[(".kiro/specs/a \"b\"/tasks.md", "- [ ] 1. One\n"), ("Makefile", "test:\n\ttrue\n")]);
    assert_eq!(repo.run_gbfleet("init").exit_code, 0);
    let written = repo.read_file("gbfleet.toml");
    assert_contains!(written, "verify = \"make test\"", "# setup");
    repo.write_file("TODO.md", "- [ ] A rival\n");
    assert_eq!(repo.run_gbfleet("items --json").json["items"][0]["title"], "One");
    assert_contains!(repo.run_gbfleet("init --backlog TODO.md").stderr, "already exists");
    assert_eq!(repo.read_file("gbfleet.toml"), written);
}

#[test]
fn add_creates_a_backlog_with_numbered_items() {
    let repo = Fixture::with_files(&[]);
    assert_eq!(repo.run_gbfleet("add 'Add the table'").stdout, "Added A1 at BACKLOG.md:1\n");
    assert_eq!(repo.run_gbfleet("add 'Add the form' --after a1 --touches 'my src/*'").exit_code, 0);
    assert_eq!(
        repo.read_file("BACKLOG.md"),
        "- [ ] A1 Add the table\n- [ ] A2 Add the form\n  - after: a1\n  - touches: `my src/*`\n"
    );
}

#[test]
fn add_appends_in_the_style_of_the_file() {
    for (path, before, after) in [
        (
            "TODO.md",
            "- [x] T009 A\r\n  More\r\n\r\n## Notes\r\n",
            "- [x] T009 A\r\n  More\r\n- [ ] T010 New\r\n\r\n## Notes\r\n",
        ),
        ("TODO.md", "- [ ] Fix bug 7", "- [ ] Fix bug 7\n- [ ] New"),
        (".kiro/specs/a/tasks.md", "- [ ] 1. A\n  - [ ] 1.1 B\n", "- [ ] 1. A\n  - [ ] 1.1 B\n- [ ] 2. New\n"),
    ] {
        let repo = Fixture::with_files(&[(path, before)]);
        assert_eq!(repo.run_gbfleet("add New").exit_code, 0);
        assert_eq!(repo.read_file(path), after);
    }
}

#[test]
fn add_rejects_input_that_is_not_one_new_item() {
    let repo = Fixture::with_files(&[("TODO.md", "- [ ] A1 One\n"), ("plan.jsonl", r#"{"id":"a","title":"A"}"#)]);
    let get_error = |arguments: &str| {
        let run = repo.run_gbfleet(&format!("add {arguments}"));
        assert_eq!(run.exit_code, 2, "{arguments}");
        assert_eq!(repo.run_git("status --short"), "");
        repo.normalize_output(&run.stderr)
    };
    assert_snapshot!(get_error("''"), @r#"
    error: title "" does not add exactly one new item to TODO.md
      help: Use a non-empty title that no other item has
    "#);
    assert_snapshot!(get_error("One"), @r#"
    error: title "One" does not add exactly one new item to TODO.md
      help: Use a non-empty title that no other item has
    "#);
    assert_snapshot!(get_error("'A1 Again'"), @r"
    error: TODO.md:2: the id A1 is already used on line 1
      help: Give each item a unique id; if this word is not an id, put an id before it
    ");
    assert_snapshot!(get_error("Two --after A9"), @r#"
    error: TODO.md:2: A2 comes after "A9", but no item has that id
      help: Did you mean A1? Add that item, or remove it from `after`; `gbfleet items` lists the ids
    "#);
    assert_snapshot!(get_error("Two --backlog plan.jsonl"), @r"
    error: cannot add an item to plan.jsonl: it is managed by Beads
      help: Add an issue with `bd create`, then run `bd export -o .beads/issues.jsonl`
    ");
}

#[test]
fn graph_shows_prerequisites_and_list_order() {
    let repo = Fixture::with_backlog(
        "- [x] A0 Old\n- [ ] A1 Say \"hi\"\n  - after: A0\n- [ ] A2 Two\n  - after: A1\n- [ ] A3 Last\n",
    );
    assert_snapshot!(repo.run_gbfleet("items --graph").stdout, @r#"
    flowchart TD
      n1["A1 Say #34;hi#34;"]
      n2["A2 Two"]
      n3["A3 Last"]
      n1 --> n2
      n1 -.-> n3
      n2 -.-> n3
    "#);
}

#[test]
fn graph_shows_phases() {
    let repo = Fixture::with_items(1);
    repo.write_file(
        "plan.md",
        "## Phase 1\n- [ ] T1 A\n- [ ] T2 [P] B\n- [ ] T3 [P] C\n## Phase 2\n- [ ] T4 [P] D\n- [ ] T5 [P] E\n",
    );
    let graph = repo.run_gbfleet("items --graph --backlog plan.md").stdout;
    let arrows: Vec<&str> = graph.lines().map(str::trim).filter(|line| line.contains("->")).collect();
    assert_eq!(arrows, ["n0 --> n1", "n0 --> n2", "n8 --> n3", "n8 --> n4", "n1 --> n8", "n2 --> n8"]);
}
