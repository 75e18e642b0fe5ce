//! Concurrent access to an item's branch while gbfleet pushes it.

use crate::support::{
    Fixture, Generation, GraphbanFixture, ItemState::Proposed, Reason, create_repo_with_forge, wait_until,
};

/// Wraps git so that `script` runs after the first push, before git's exit reaches gbfleet.
fn run_after_first_push(fixture: &Fixture, script: &str) {
    let wrapper_path = fixture.root.join("bin/git");
    let git_path = std::fs::read_link(&wrapper_path).unwrap();
    std::fs::remove_file(wrapper_path).unwrap();
    let (git, output_directory) = (git_path.display(), fixture.output_directory.display());
    let wrapper = format!(
        r#"#!/bin/sh
OUT='{output_directory}'
case " $* " in *" push "*) [ -e "$OUT/pushed" ] || is_first_push=1 ;; esac
[ -n "$is_first_push" ] || exec '{git}' "$@"
'{git}' "$@" || exit
: >"$OUT/pushed"
{script}
"#
    );
    fixture.install_program("git", &wrapper);
}

#[test]
fn polling_the_server_during_a_push_does_not_move_the_branch() {
    let graphban = GraphbanFixture::with_items(Generation::New, 1);
    run_after_first_push(&graphban.repo, r#"until [ -e "$OUT/resume" ] || [ ! -d "$OUT" ]; do sleep 0.02; done"#);
    let wave = graphban.start_gbfleet("until --max-workers 2");
    graphban.repo.wait_for_marker("pushed");
    // Polls do not overlap, so the first is complete when the second starts.
    let count_polls = || graphban.list_tool_calls("get_backlog").len();
    let poll_count = count_polls();
    wait_until("two polls", || count_polls() >= poll_count + 2);
    let read_heads =
        || ["gb/wave-DEMO-1", "origin/gb/wave-DEMO-1"].map(|name| graphban.repo.run_git(&format!("rev-parse {name}")));
    let [local_head, pushed_head] = read_heads();
    graphban.repo.create_marker("resume");

    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("DEMO-1"), (Proposed, 1));
    assert_ne!(local_head, pushed_head);
    assert_eq!(read_heads(), [pushed_head.clone(), pushed_head]);
    assert_eq!(graphban.get_item_status("DEMO-1"), "done");
}

#[test]
fn commit_made_during_a_push_is_kept_and_the_item_is_proposed() {
    let (fixture, forge) = create_repo_with_forge("- [ ] A1 First\n");
    let commit = "git commit-tree -m Mine -p gb/wave-A1 'gb/wave-A1^{tree}'";
    run_after_first_push(&fixture, &format!("git update-ref refs/heads/gb/wave-A1 $({commit})"));

    assert_eq!(fixture.run_wave("--land pr").assert_exit(Reason::IdleWithWaits, 0).get_outcome("A1"), (Proposed, 1));
    assert_eq!(fixture.run_git("log -1 --format=%s gb/wave-A1"), "Mine");
    assert_eq!(fixture.read_file_at("origin/gb/wave-A1", "A1.txt"), "A1\n");
    assert_eq!(forge.list_pull_requests().len(), 1);
}
