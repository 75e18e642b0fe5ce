//! Scheduling: prerequisites, list order, `touches`, rank and scope.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture, HoldRule,
        ItemState::{Held, Landed, Parked},
        Reason,
    },
};

#[test]
fn dependant_starts_from_its_prerequisites_work() {
    let repo = Fixture::with_backlog("- [ ] B1 Second\n  - after: a1\n- [ ] A1 First\n");
    repo.set_script("B1.build", "cp A1.txt B1.txt");
    assert_eq!(repo.run_wave("--verify true").assert_exit(Reason::Idle, 0).get_outcome("B1"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "B1.txt"), "A1\n");
}

#[test]
fn items_with_disjoint_paths_run_concurrently() {
    let repo = Fixture::with_items(3);
    repo.set_script(
        "any.build",
        "mark $GBFLEET_ITEM; await A1; await A2; await A3; echo $GBFLEET_SLOT >$GBFLEET_ITEM.txt",
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    let mut slots = ["A1", "A2", "A3"].map(|id| repo.read_file_at("gbfleet/wave", &format!("{id}.txt")));
    slots.sort();
    assert_eq!(slots, ["1\n", "2\n", "3\n"]);
}

#[test]
fn overlapping_items_run_sequentially_across_a_retry() {
    let repo = Fixture::with_backlog(
        "- [ ] A1 One\n  - touches: src/*\n- [ ] A2 Two\n  - touches: src/b.rs\n- [ ] A3 Three\n  - touches: src\n",
    );
    repo.set_script("A1.build.1", "exit 1");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), ["A1", "A1", "A2", "A3"]);
    assert_eq!(repo.list_landed_items(), ["A1", "A2", "A3"]);
}

#[test]
fn parked_item_releases_its_paths() {
    let repo = Fixture::with_backlog("- [ ] A1 One\n  - touches: a\n- [ ] A2 Two\n  - touches: a\n");
    repo.set_script("A1.build", "exit 1");
    let run = repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
}

#[test]
fn plain_list_runs_in_file_order() {
    let backlog = "- [ ] A1 One\n- [ ] A2 Two\n- [ ] A3 Three\n";
    let repo = Fixture::with_backlog(backlog);
    repo.set_script("A2.build", "exit 1");
    let run = repo.run_wave("--no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A3"), (Held, 0));
    assert_eq!(run.get_item("A3").get_hold().rule, HoldRule::ListOrder);
    assert_contains!(run.stderr, "workers may idle", "--unordered");
}

#[test]
fn unordered_flag_runs_a_plain_list_concurrently() {
    let backlog = "- [ ] A1 One\n- [ ] A2 Two\n- [ ] A3 Three\n";
    let repo = Fixture::with_backlog(backlog);
    repo.set_script("A1.build", "await third; touch a").set_script("A3.build", "mark third; touch c");
    repo.run_wave("--no-review --unordered").assert_exit(Reason::Idle, 0);
}

#[test]
fn ready_items_are_ranked_by_priority_then_critical_path_then_file_order() {
    let repo = Fixture::with_backlog(
        "- [ ] L1 Loose\n  - touches: l1\n- [ ] L2 Loose\n  - touches: l2\n- [ ] Z1 Unimportant\n  - touches: z\n  - priority: low\n\
         - [ ] C1 Chain\n  - touches: c\n- [ ] C2 Chain\n  - after: C1\n- [ ] C3 Chain\n  - after: C2\n- [ ] P1 Urgent\n  - touches: p\n  - priority: 1\n",
    );
    let expected = ["P1", "C1", "C2", "L1", "L2", "C3", "Z1"];
    assert_eq!(repo.run_wave("--max-workers 1 --dry-run").json["order"], json!(expected));
    repo.run_wave("--max-workers 1 --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), expected);
}

#[test]
fn prerequisite_outside_the_prd_is_never_built() {
    let repo = Fixture::with_backlog(
        "## DB: Storage\n- [ ] D1 Table\n## AUTH: Sign-in\n- [ ] A1 Form\n### Later\n- [ ] A2 Query\n  - after: D1\n- [ ] A3 Help\n  - after: A1\n",
    );
    let run = repo.run_wave("--prd auth --no-review").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["A1", "A3"]);
    assert_eq!(run.report().waits, ["A2"]);
    assert_eq!(run.get_item("A2").get_hold().rule, HoldRule::OutsidePrd);
    assert_eq!(run.get_item("A2").get_hold().held_by[0], "D1");
    assert_eq!(run.report().items.len(), 3);
}

#[test]
fn deploy_item_is_never_started() {
    let repo = Fixture::with_backlog(
        "- [ ] A1 Rotate the key\n  - reach: deploy\n- [ ] A2 Use it\n  - after: A1\n- [ ] A3 Other\n  - touches: x\n",
    );
    let run = repo.run_wave("").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["A3"]);
    assert_eq!(run.report().waits, ["A1"]);
    assert_eq!(run.get_outcome("A1"), (Held, 0));
    assert_eq!(run.get_outcome("A2"), (Held, 0));

    repo.commit_files(&[("BACKLOG.md", &repo.read_file("BACKLOG.md").replacen("[ ]", "[x]", 1))]);
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 1));
}

#[test]
fn cancelled_items_and_open_steps_of_done_items_are_skipped() {
    let repo = Fixture::with_backlog(
        "- [-] A1 Dropped\n- [x] A2 Finished\n  - [ ] S1 Forgotten\n- [ ] A3 Real\n- [ ] A4 Needs it\n  - after: A1\n- [ ] A5 ~~Drop the table~~ no\n- [o] A6 Odd\n",
    );
    let run = repo.run_wave("--no-review").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(repo.list_built_items(), ["A3"]);
    assert_eq!(run.get_outcome("A4"), (Held, 0));
    assert_eq!([0, 1, 2, 3].map(|index| &run.json["skipped"][index]["id"]), ["A1", "S1", "A5", "A6"]);
}
