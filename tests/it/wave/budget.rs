//! Budgets and caps.

use crate::{
    assert_contains,
    support::{
        Fixture, HoldRule,
        ItemState::{InReview, Open, Parked},
        Reason, wait_until,
    },
};

const APPROVAL: &str = r#"'{\"verdict\": \"approve\"}'"#;
/// Edits a file, then reports 20,000 tokens every 50 ms until it is stopped.
const RUNAWAY_SCRIPT: &str =
    "echo more >>a; n=0; while [ -d \"$OUT\" ]; do n=$((n + 1)); emit_usage m$n 20000; sleep 0.05; done";

fn create_repo_with_costs(item_count: usize, build_tokens: u64, review_tokens: u64) -> Fixture {
    let repo = Fixture::with_items(item_count);
    repo.set_script("any.build", &format!("touch $GBFLEET_ITEM.txt; emit_result {build_tokens} Done"));
    repo.set_script("any.review", &format!("emit_result {review_tokens} {APPROVAL}"));
    repo
}

#[test]
fn build_and_review_tokens_are_counted() {
    let repo = create_repo_with_costs(2, 1000, 50);
    let run = repo.run_claude_wave("").assert_exit(Reason::Idle, 0);
    let spend = &run.report().spend;
    assert_eq!(spend.tokens, 2100);
    assert_eq!(spend.tokens_in, 2100);
    assert_eq!(spend.reported, 4);
    assert_eq!(spend.unreported, 0);
}

#[test]
fn budget_is_rejected_for_a_worker_that_reports_no_usage() {
    let repo = Fixture::with_items(1);
    assert_contains!(repo.run_wave("--budget 1M").expect_config_error(), "reports no token usage", "--max-children");
}

#[test]
fn jobs_without_usage_are_counted_as_unreported() {
    let repo = Fixture::with_items(1);
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spend.unreported, 2);
    assert_eq!(run.report().spend.by_child[0].tokens_in, None);
    assert_contains!(run.stderr, "may run 6 jobs", "2 jobs reported no usage");
}

#[test]
fn jobs_start_only_while_their_expected_cost_fits() {
    let repo = create_repo_with_costs(9, 300_000, 0);
    let count_startable_items = |budget: &str| {
        repo.run_claude_wave(&format!("--dry-run --budget {budget}")).json["would_delegate"].as_array().unwrap().len()
    };
    assert_eq!(count_startable_items("100k"), 1);
    assert_eq!(count_startable_items("2M"), 2);
    assert_eq!(count_startable_items("3.5M"), 3);

    let run = repo.run_claude_wave("--budget 500k --no-review").assert_exit(Reason::Budget, 1);
    assert_eq!(run.report().spend.tokens, 600_000);
    assert_eq!(repo.list_landed_items().len(), 2);
    assert_eq!(run.get_item("A3").get_hold().rule, HoldRule::Budget);
    // The expected cost now comes from this repository's history.
    assert_eq!(count_startable_items("899k"), 2);
    assert_eq!(count_startable_items("900k"), 3);
}

#[test]
fn work_built_past_the_budget_is_reviewed_by_the_next_wave() {
    let repo = create_repo_with_costs(1, 150_000, 10);
    let run = repo.run_claude_wave("--budget 100k").assert_exit(Reason::Budget, 1);
    assert_eq!(run.get_outcome("A1"), (InReview, 1));
    assert_eq!(repo.list_landed_items(), [""; 0]);
    assert_eq!(repo.run_claude_wave("--budget 100k").assert_exit(Reason::Idle, 0).report().spend.tokens, 10);
}

#[test]
fn third_hard_budget_stop_parks_the_item() {
    let repo = Fixture::with_items(3);
    repo.set_script("any.build", RUNAWAY_SCRIPT);
    for outcome in [(Open, 0), (Open, 0), (Parked, 0)] {
        let run = repo.run_claude_wave("--budget 100k").assert_exit(Reason::Budget, 1);
        assert_eq!(run.get_outcome("A1"), outcome);
        assert_eq!(run.report().spawned, 1);
        assert!(run.report().spend.tokens_cached >= 200_000);
    }
    assert_eq!(repo.read_file_at("gb/wave-A1", "a"), "more\nmore\nmore\n");
}

#[test]
fn unsupervised_child_stops_at_the_hard_budget() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", &format!("echo $$ >\"$OUT/agent\"; mark began; await go; {RUNAWAY_SCRIPT}"));
    let wave = repo.start_gbfleet("until --adapter claude --binary worker --hard-budget 100k");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    repo.create_marker("go");
    wait_until("the agent's exit", || !repo.is_process_alive("agent"));
}

#[test]
fn crashed_job_without_usage_is_charged() {
    let repo = Fixture::with_items(2);
    repo.set_script("any.build", "exit 1");
    let run = repo.run_claude_wave("--budget 1.5M").assert_exit(Reason::Budget, 1);
    assert_eq!(run.report().spawned, 2);
    assert_eq!(run.report().spend.unreported, 2);
}

#[test]
fn max_children_limits_items() {
    let repo = Fixture::with_items(4);
    let run = repo.run_wave("--max-children 2").assert_exit(Reason::Cap, 1);
    assert_eq!(run.report().spawned, 4);
    assert_eq!(repo.list_landed_items().len(), 2);
    assert_eq!(run.get_outcome("A3"), (Open, 0));
}

#[test]
fn max_children_limits_jobs_to_twice_its_value() {
    let repo = Fixture::with_items(4);
    repo.set_script("any.build", "exit 1");
    assert_eq!(repo.run_wave("--max-children 1 --no-review").assert_exit(Reason::Cap, 1).report().spawned, 2);
}

#[test]
fn unsupervised_children_share_the_hard_budget() {
    let repo = Fixture::with_items(4);
    let usage_loop = "n=0; while [ -d \"$OUT\" ]; do n=$((n + 1)); emit_usage m$n 100000; sleep 0.05; done";
    repo.set_script(
        "any.build",
        &format!("echo $$ >\"$OUT/$GBFLEET_ITEM.pid\"; mark $GBFLEET_ITEM; await go; {usage_loop}"),
    );
    let wave = repo.start_gbfleet("until --adapter claude --binary worker --budget 5M");
    let ids = ["A1", "A2", "A3", "A4"];
    ids.iter().for_each(|id| repo.wait_for_marker(id));
    wave.kill_and_wait();
    repo.create_marker("go");
    wait_until("the exit of all agents", || ids.iter().all(|id| !repo.is_process_alive(&format!("{id}.pid"))));
    let spent = repo.run_claude_wave("--budget 5M").assert_exit(Reason::Budget, 1).report().spend.tokens;
    assert!((10_000_000..20_000_000).contains(&spent), "{spent}");
}
