//! Bugs that the simulation found, each reduced to a minimal script. A seed would lose its meaning when a simulator
//! changes its random draws.

use gbfleet::{
    model::{
        Action, AdviceState, CompletedBuild, Effect, Error, Event, Fleet, Hold, HoldKind, InitialState, Item,
        ItemRecord, ItemState, JobExit, JobId, JobOutcome, JobRequest, LedgerWrite, MergeResult, NotStartedReason,
        Operation, OperationResult, PollResult, Proposal, Provider, ProviderError, ProviderErrorKind, ReviewDecision,
        RouteTarget, ServerOutcome, Step, Tier, TokenUsage, Verdict,
    },
    wave::{ItemSourceKind, LandingMode, ReviewPolicy, TokenLimits, WaveConfig},
};
use jiff::{SignedDuration, Timestamp};

use crate::{
    fixtures::{ASK, NO_EDIT, QUESTION, create_default_config, create_item, create_response},
    harness::{WaveHarness, add_open_build, create_branch, create_initial_state, create_key, create_overlapping_item},
    repo::FakeRepo,
};

impl WaveHarness {
    fn reject_review(&mut self, job: u64) -> &mut Self {
        let server_outcome = ServerOutcome::VerdictAccepted(ReviewDecision::Revise("no".into()));
        self.end_job_with(job, create_response(""), None, Some(server_outcome))
    }

    fn send_poll_result(&mut self, items: &[Item], heads: &[(usize, &str)]) -> &mut Self {
        let InitialState { items, branches, .. } = create_initial_state(items, heads, &[]);
        let (merged, closed) = Default::default();
        let poll = PollResult { items: Some(items), branches, has_active_peers: true, tip: "0".into(), merged, closed };
        self.send_event(Event::Polled(Ok(poll)))
    }
}

/// An overlapping item with the highest priority.
fn create_urgent_item(index: usize) -> Item {
    Item { priority: 0, ..create_overlapping_item(index) }
}

fn create_item_in_review(index: usize) -> Item {
    Item { in_review: true, ..create_overlapping_item(index) }
}

fn create_build(commit: &str) -> CompletedBuild {
    CompletedBuild { commit: Some(commit.into()), ..CompletedBuild::default() }
}

fn create_submitted_build(commit: &str) -> CompletedBuild {
    CompletedBuild { proposal: Some(Proposal::Pushed(String::new())), ..create_build(commit) }
}

fn create_record(attempts: u32, build: CompletedBuild) -> ItemRecord {
    ItemRecord { attempts, completed_build: Some(build), ..ItemRecord::default() }
}

fn create_provider_error(kind: ProviderErrorKind, resets_at: Option<Timestamp>) -> JobOutcome {
    JobOutcome::Refused(ProviderError { kind, message: "no".into(), resets_at })
}

/// The state of a wave with only item 0, which has no branch and no record.
fn create_single_item_state() -> InitialState {
    create_initial_state(&[create_overlapping_item(0)], &[], &[])
}

fn create_server_config() -> WaveConfig {
    let mut config = create_default_config();
    config.source = ItemSourceKind::Server { seats: None, is_review_only: false };
    config.delivery.mode = LandingMode::PullRequest;
    config
}

#[test]
fn item_started_by_an_earlier_wave_keeps_its_paths() {
    let state = create_initial_state(&[create_urgent_item(0), create_overlapping_item(1)], &[(1, "a")], &[]);
    assert_eq!(WaveHarness::start_wave(create_default_config(), state).list_started_builds(), [(1, Some("a"))]);
}

#[test]
fn finished_build_lands_although_the_budget_blocks_another_retry() {
    let mut config = create_default_config();
    (config.limits.max_worker_count, config.limits.tokens) = (1, Some(TokenLimits { soft: 10, hard: u64::MAX }));
    let approved = create_record(1, CompletedBuild { approved: true, ..create_build("a") });
    let state = add_open_build(create_initial_state(&[0, 1].map(create_item), &[(1, "a")], &[(1, approved)]));
    let compose_id = WaveHarness::start_wave(config, state).end_job(1, JobOutcome::TimedOut).find_compose_id();
    assert_eq!(compose_id.map(|id| id.item), Some(create_key(1)));
}

#[test]
fn retry_rebuilds_an_item_parked_for_needing_no_edit() {
    let config = WaveConfig { review: ReviewPolicy::Skip, ..create_default_config() };
    let mut harness = WaveHarness::start_wave(config.clone(), create_single_item_state());
    let compose_id = harness.end_job(1, create_response(NO_EDIT)).find_compose_id().unwrap();
    let mut empty_commit = FakeRepo::new(1).create_landing_commit(0, 0, &"0".into());
    empty_commit.landing.verdict = Verdict::Skipped;
    let result = OperationResult::MergedWithTip(Ok(MergeResult::Clean(empty_commit)));
    let record = harness.send_event(Event::OperationCompleted(compose_id, result)).get_saved_record(0);
    assert!(record.parked.is_some());
    let state = create_initial_state(&[create_overlapping_item(0)], &[], &[(0, record.to_reopened())]);
    assert_eq!(WaveHarness::start_wave(config, state).list_started_builds(), [(0, None)]);
}

#[test]
fn user_approval_applies_to_the_branch_head_at_wave_start() {
    let state = create_initial_state(
        &[create_overlapping_item(0)],
        &[(0, "new")],
        &[(0, create_record(1, create_build("old")))],
    );
    let record = WaveHarness::start_wave(create_default_config(), state).get_saved_record(0);
    assert_eq!(record.with_approved_commit().unwrap().approved_commit, Some("new".into()));
}

#[test]
fn item_rejected_on_the_server_gets_no_fourth_attempt() {
    let record = create_record(3, create_submitted_build("a"));
    let state = create_initial_state(&[create_overlapping_item(0)], &[(0, "a")], &[(0, record)]);
    let harness = WaveHarness::start_wave(create_server_config(), state);
    assert_eq!(
        (harness.list_started_builds(), harness.wave.build_report().items[0].state),
        (vec![], ItemState::Parked)
    );
}

#[test]
fn item_reopened_after_approval_starts_at_attempt_one() {
    let record = create_record(3, CompletedBuild { approved: true, ..create_submitted_build("a") });
    let state = create_initial_state(&[create_overlapping_item(0)], &[(0, "a")], &[(0, record)]);
    let harness = WaveHarness::start_wave(create_server_config(), state);
    assert!(harness.has_effect(|effect| matches!(effect, Effect::StartJob(JobRequest { attempt: 1, .. }))));
}

#[test]
fn item_resumes_only_after_the_job_of_an_earlier_wave_ends() {
    let claimed = Item { source_hold: Some(Hold::new(HoldKind::Running, "", "")), ..create_overlapping_item(0) };
    let mut harness =
        WaveHarness::start_wave(create_server_config(), add_open_build(create_initial_state(&[claimed], &[], &[])));
    harness.send_event(Event::Timer).send_poll_result(&[create_overlapping_item(0)], &[]);
    assert_eq!(harness.list_started_builds(), []);
    harness.end_job_with(1, JobOutcome::Stopped, Some(create_branch("a")), None);
    assert_eq!(harness.list_started_builds(), [(0, Some("a"))]);
}

#[test]
fn item_with_unsaved_edits_keeps_its_paths_when_its_listing_changes() {
    let state =
        InitialState { unsaved: [(create_key(0), Error::internal("unreadable"))].into(), ..create_single_item_state() };
    let mut harness = WaveHarness::start_wave(create_server_config(), state);
    harness.send_event(Event::Timer).send_poll_result(&[create_urgent_item(0), create_overlapping_item(1)], &[]);
    assert_eq!(harness.list_started_builds(), []);
}

#[test]
fn stale_poll_does_not_undo_a_salvage() {
    let state = create_initial_state(&[create_overlapping_item(0)], &[(0, "old")], &[]);
    let mut harness = WaveHarness::start_wave(create_server_config(), state);
    let lease_lost = Some(ServerOutcome::LeaseLost(String::new()));
    harness.send_event(Event::Timer).end_job_with(1, JobOutcome::Stopped, Some(create_branch("new")), lease_lost);
    harness.send_poll_result(&[create_urgent_item(0)], &[(0, "old")]);
    assert_eq!(harness.list_started_builds(), [(0, Some("new"))]);
}

#[test]
fn cancelled_item_does_not_restart_when_its_listing_changes() {
    let mut harness = WaveHarness::start_wave(create_server_config(), create_single_item_state());
    harness.end_job(1, JobOutcome::Cancelled).send_poll_result(&[create_urgent_item(0)], &[]);
    assert_eq!(harness.list_started_builds(), []);
}

#[test]
fn overlapping_rejected_items_are_rebuilt_sequentially() {
    let state = create_initial_state(&[0, 1].map(create_item_in_review), &[(0, "a"), (1, "b")], &[]);
    let mut harness = WaveHarness::start_wave(create_server_config(), state);
    let build_counts = [1, 2].map(|job| harness.reject_review(job).list_started_builds().len());
    assert_eq!(build_counts.iter().sum::<usize>(), 1);
}

#[test]
fn item_parked_by_its_review_releases_its_paths() {
    let items = [create_item_in_review(0), create_overlapping_item(1)];
    let state = create_initial_state(&items, &[(0, "a")], &[(0, create_record(3, create_submitted_build("a")))]);
    assert_eq!(
        WaveHarness::start_wave(create_server_config(), state).reject_review(1).list_started_builds(),
        [(1, None)]
    );
}

#[test]
fn reset_time_in_the_past_is_retried_with_backoff() {
    let config = WaveConfig { waits_for_reset: true, ..create_default_config() };
    let mut harness = WaveHarness::start_wave(config, create_single_item_state());
    let rate_limit = create_provider_error(ProviderErrorKind::Limit, Some(harness.now));
    let mut delays = Vec::new();
    for job in 1..=9 {
        let mut effects = harness.end_job(job, rate_limit.clone()).output.effects();
        let wake_at =
            effects.find_map(|effect| if let Effect::WakeAt(at) = effect { Some(*at) } else { None }).unwrap();
        drop(effects);
        delays.push(wake_at.duration_since(harness.now).as_secs());
        harness.now = wake_at;
        assert_eq!(harness.send_event(Event::Timer).list_started_builds().len(), 1);
    }
    assert!(delays.is_sorted() && (delays[0], delays[8]) == (30, 1800), "{delays:?}");
}

#[test]
fn wave_with_a_spent_budget_does_not_wait_for_a_reset() {
    let mut config = WaveConfig { waits_for_reset: true, ..create_default_config() };
    config.limits.tokens = Some(TokenLimits { soft: 10_000_000, hard: u64::MAX });
    let state = InitialState { has_active_peers: false, ..create_initial_state(&[0, 1].map(create_item), &[], &[]) };
    let mut harness = WaveHarness::start_wave(config, state);
    harness.end_job(1, create_provider_error(ProviderErrorKind::Limit, None));
    let usage = Some(TokenUsage { tokens_in: 10_000_000, ..TokenUsage::default() });
    assert!(harness.end_job_with(2, JobExit { usage, ..JobOutcome::TimedOut.into() }, None, None).is_finalizing());
}

#[test]
fn base_merge_is_abandoned_after_three_hard_budget_stops() {
    let mut config = create_default_config();
    config.limits.tokens = Some(TokenLimits { soft: 10, hard: 10 });
    let mut state = InitialState { base_to_merge: Some(create_branch("base")), ..InitialState::default() };
    let mut repair_count = 0;
    for _ in 0..5 {
        let mut harness = WaveHarness::start_wave(config.clone(), state.clone());
        let mut actions = std::mem::take(&mut harness.output).into_actions();
        while !actions.is_empty() {
            match actions.remove(0) {
                Action::Run(Effect::StartOperation(id, Operation::MergeWithTip { .. })) => {
                    let result = OperationResult::MergedWithTip(Ok(MergeResult::Conflict(Vec::new())));
                    harness.send_event(Event::OperationCompleted(id, result));
                }
                Action::Run(Effect::StartJob(request)) => {
                    repair_count += 1;
                    harness.end_job(request.job.0, JobOutcome::Stopped);
                }
                Action::Write(LedgerWrite::SaveItem { key, record }) => _ = state.records.insert(key, record),
                _ => {}
            }
            actions.extend(std::mem::take(&mut harness.output).into_actions());
        }
    }
    assert_eq!(repair_count, 3);
}

#[test]
fn item_without_a_judge_frees_its_worker_in_the_same_step() {
    let mut config = create_server_config();
    config.limits.max_worker_count = 1;
    config.fleet.routing.steps.insert(Step::Review, vec![RouteTarget::from_text("absent")]);
    let state = create_initial_state(&[create_item_in_review(0), create_item(1)], &[(0, "a")], &[]);
    assert_eq!(WaveHarness::start_wave(config, state).list_started_builds(), [(1, None)]);
}

#[test]
fn review_that_never_started_does_not_count_against_max_children() {
    let mut config = create_server_config();
    (config.limits.max_worker_count, config.limits.max_children) = (3, Some(1));
    let state = create_initial_state(&[0, 1, 2].map(create_item_in_review), &[(0, "a"), (1, "b"), (2, "c")], &[]);
    let mut harness = WaveHarness::start_wave(config, state);
    harness.send_event(Event::JobNotStarted {
        job: JobId(1),
        reason: NotStartedReason::Held(Hold::new(HoldKind::ClaimedElsewhere, "", "")),
    });
    assert!(
        harness.has_effect(|effect| matches!(effect, Effect::StartJob(request) if request.item.key == create_key(2)))
    );
}

#[test]
fn item_keeps_its_paths_until_the_captain_decides() {
    let config = WaveConfig { is_captain_enabled: true, ..create_default_config() };
    let mut harness = WaveHarness::start_wave(config, create_initial_state(&[create_overlapping_item(1)], &[], &[]));
    harness.end_job(1, create_response(QUESTION)).end_job(2, create_provider_error(ProviderErrorKind::Transient, None));
    let items = create_initial_state(&[create_urgent_item(0), create_overlapping_item(1)], &[], &[]).items;
    assert_eq!(harness.send_event(Event::BacklogChanged(items)).list_started_builds(), []);
    assert_eq!(harness.end_job(3, create_response(ASK)).list_started_builds(), [(0, None)]);
}

#[test]
fn item_blocked_by_max_children_does_not_block_a_counted_item() {
    let mut config = WaveConfig { review: ReviewPolicy::Skip, ..create_default_config() };
    config.limits.max_children = Some(1);
    let mut harness =
        WaveHarness::start_wave(config, add_open_build(create_initial_state(&[0, 1].map(create_item), &[], &[])));
    assert_eq!(harness.list_started_builds(), [(1, None)]);
    assert_eq!(harness.end_job(1, JobOutcome::TimedOut).list_started_builds(), []);
    assert_eq!(harness.end_job(2, JobOutcome::TimedOut).list_started_builds(), [(1, None)]);
}

#[test]
fn item_waiting_for_a_busy_provider_does_not_block_later_items() {
    let mut config = create_default_config();
    config.limits.max_worker_count = 4;
    config.fleet = Fleet::new(vec![
        Provider { max_workers: Some(1), ..Provider::with_name("a") },
        Provider { is_default: false, ..Provider::with_name("b") },
    ]);
    config.fleet.routing.tiers.insert(Tier::Frontier, vec![RouteTarget::from_text("b")]);
    let mut items = [0, 1, 2, 3, 4, 5].map(create_item);
    items[2] = create_overlapping_item(2);
    for index in [0, 3] {
        items[index] = Item { tier: Some("frontier".into()), ..create_overlapping_item(index) };
    }
    let mut harness = WaveHarness::start_wave(config, create_initial_state(&items, &[], &[]));
    assert_eq!(harness.list_started_builds(), [(0, None), (1, None)]);
    assert_eq!(harness.end_job(1, create_response(QUESTION)).list_started_builds(), [(3, None)]);
    assert_eq!(harness.end_job(2, create_response(QUESTION)).list_started_builds(), [(4, None)]);
}

#[test]
fn item_unparked_by_the_server_cannot_escalate() {
    let advice = AdviceState { can_escalate: true, ..AdviceState::default() };
    let record = ItemRecord {
        parked: Some(gbfleet::model::ParkReason::from_exhausted_attempts(3, None)),
        advice,
        ..ItemRecord::default()
    };
    let state = create_initial_state(&[create_item_in_review(0)], &[(0, "a")], &[(0, record)]);
    assert!(!WaveHarness::start_wave(create_server_config(), state).get_saved_record(0).advice.can_escalate);
}

#[test]
fn item_unparked_after_a_broken_provider_cannot_escalate() {
    let mut config = create_default_config();
    config.limits.max_worker_count = 3;
    let records = [(0, ItemRecord { attempts: 2, ..ItemRecord::default() })];
    let mut harness = WaveHarness::start_wave(config, create_initial_state(&[0, 1, 2].map(create_item), &[], &records));
    let crash = JobOutcome::Crashed("exit 1".into());
    assert!(harness.end_job(1, crash.clone()).get_saved_record(0).advice.can_escalate);
    let record = harness.end_job(2, crash.clone()).end_job(3, crash).get_saved_record(0);
    assert_eq!((record.parked.is_some(), record.advice.can_escalate), (false, false));
}

/// The bound in `invariants::utilization` is this delay, which random seeds rarely reach.
#[test]
fn last_free_worker_waits_250_ms_after_a_long_job() {
    // Items 3 and 4 outrank item 2, and become ready when item 0 lands.
    let mut items = [0, 1, 2, 3, 4].map(create_item);
    items[2].priority = 3;
    for index in [3, 4] {
        items[index].after = vec![create_item(0).id];
    }
    items.iter_mut().for_each(|item| item.waits_for_earlier_items = false);
    let mut harness = WaveHarness::start_wave(create_default_config(), create_initial_state(&items, &[], &[]));
    assert_eq!(harness.list_started_builds(), [(0, None), (1, None)]);
    assert_eq!(harness.end_job(2, create_response(QUESTION)).list_started_builds(), []);
    let expected = harness.now + SignedDuration::from_millis(250);
    assert!(harness.has_effect(|effect| matches!(effect, Effect::WakeAt(at) if *at == expected)));
    assert_eq!(harness.send_event(Event::Timer).list_started_builds(), [(2, None)]);
}
