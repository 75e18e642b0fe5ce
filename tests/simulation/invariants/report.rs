//! A wave's final report matches the ground truth.

use gbfleet::model::{ExitReason, ItemReport, ItemState, Report};

use super::checker::InvariantChecker;
use crate::{
    fixtures::parse_item_index, repo::PullRequestState, runner::record_trace, server::ServerStatus,
    simulator::Simulator,
};

/// `is_stored` means that the ledger accepted all of the wave's writes.
pub fn check_report(world: &Simulator, checker: &InvariantChecker, report: &Report, is_stored: bool) {
    let Report { reason, detail, items, .. } = report;
    record_trace(world.now, || format!("wave ends as {reason:?}: {detail}; {items:?}"));
    assert!(world.agents.values().all(|agent| agent.has_exited), "an agent outlives its wave");
    assert_eq!(report.spend.tokens, checker.reported_tokens, "the report has the wrong token count");
    assert_eq!(report.spawned_job_count, checker.spawned_count, "the report has the wrong job count");
    assert!(is_exit_reason_valid(world, checker, report), "the exit reason {reason:?} is false: {detail}");
    for item in
        world.scenario.list_indices().filter(|&item| world.scenario.is_in_scope(item) && !checker.config.uses_server())
    {
        assert!(items.iter().any(|reported| parse_item_index(&reported.id) == item), "the report omits I{item}");
    }
    for item in items.iter().filter(|_| is_stored) {
        check_item_report(world, checker, item);
    }
}

/// Whether the wave has nothing more to do for `item`.
fn is_finished(world: &Simulator, checker: &InvariantChecker, item: usize) -> bool {
    let observed = &checker.items[item];
    let Some(&status) = world.server.get(item) else { return observed.has_landed || !world.scenario.is_in_scope(item) };
    // An item that was created after the last poll belongs to the next wave.
    status == ServerStatus::Done
        || observed.listing.is_none()
        || (observed.is_proposed && !checker.config.requires_review())
}

fn is_exit_reason_valid(world: &Simulator, checker: &InvariantChecker, report: &Report) -> bool {
    let (limits, uses_server, mut items) =
        (&checker.config.limits, checker.config.uses_server(), world.scenario.list_indices());
    if let Some(signal) = checker.signal {
        return (report.reason, report.exit) == (ExitReason::Interrupted, 128 + signal);
    }
    match report.reason {
        ExitReason::Idle => items.all(|item| is_finished(world, checker, item)),
        ExitReason::IdleWithWaits => {
            let is_stuck =
                |item: usize| checker.items[item].is_parked && !uses_server && !checker.items[item].has_landed;
            items.all(|item| !checker.is_startable(world, item) && !is_stuck(item))
        }
        ExitReason::Stuck if items.any(|item| checker.items[item].is_parked) => true,
        ExitReason::Budget => limits.tokens.is_some_and(|tokens| checker.spent_tokens >= tokens.soft),
        ExitReason::MaxChildren => limits
            .max_children
            .is_some_and(|cap| checker.count_items_built_here() >= cap || checker.spawned_count + 2 > 2 * cap),
        ExitReason::Deadline => limits.deadline.is_some_and(|deadline| world.get_timestamp_after(0) >= deadline),
        // Another agent can request the review of an item that has no branch.
        ExitReason::NoReviewVerdict if uses_server && items.any(|item| world.facts[item].edit_count == 0) => true,
        reason => checker.valid_exit_reasons.contains(&reason),
    }
}

fn check_item_report(world: &Simulator, checker: &InvariantChecker, report: &ItemReport) {
    let item = parse_item_index(&report.id);
    let (facts, record, uses_server) = (&world.facts[item], world.get_record(item), checker.config.uses_server());
    let is_valid = match report.state {
        ItemState::Landed => facts.edit_count > 0 && world.has_landed(item),
        ItemState::Unchanged => facts.edit_count == 0 && facts.approved.contains(&0) && world.has_landed(item),
        ItemState::Proposed => {
            !matches!(world.repo.pull_requests[item], PullRequestState::None)
                || world.has_landed(item)
                || facts.edit_count == 0
        }
        _ if checker.items[item].has_landed => false,
        ItemState::Parked => record.parked.is_some(),
        ItemState::InReview => uses_server || facts.is_built || record.completed_build.is_some(),
        ItemState::Held | ItemState::Open => record.parked.is_none() || uses_server,
    };
    assert!(is_valid, "the reported state {:?} of I{item} is false", report.state);
    assert_eq!(report.attempts, record.attempts, "the report and the ledger differ on the attempts of I{item}");
    let is_done = matches!(report.state, ItemState::Landed | ItemState::Unchanged);
    assert!(is_done || report.hold.as_ref().is_some_and(|hold| !hold.reason.is_empty()), "I{item} has no hold reason");
}

pub fn check_no_work_is_lost(world: &Simulator) {
    assert!(world.agents.is_empty() && world.ledger.open_jobs.is_empty(), "the end of a job is not in the journal");
    for item in world.scenario.list_indices() {
        let landed_edits = world.repo.landings[item].as_ref().map(|landing| world.repo.count_landing_edits(landing));
        let saved_edits = landed_edits.unwrap_or(world.repo.count_branch_edits(world.repo.branches[item].as_ref()));
        assert_eq!(saved_edits, world.facts[item].edit_count, "an edit of I{item} is neither landed nor on its branch");
    }
}
