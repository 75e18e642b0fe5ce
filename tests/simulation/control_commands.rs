//! User commands and backlog edits during a wave. The single-supervisor simulators send none.

use std::sync::Arc;

use gbfleet::{
    model::{
        BacklogStatus, ControlCommand, Effect, Event, InitialState, ItemCommand, ItemRecord, JobId, JobOutcome,
        JournalEntry, LedgerWrite,
    },
    wave::{ReviewPolicy, WaveConfig},
};

use crate::{
    fixtures::{DONE, create_default_config, create_response},
    harness::{WaveHarness, add_open_build, create_branch, create_initial_state, create_key, create_overlapping_item},
    repo::FakeRepo,
};

impl WaveHarness {
    fn send_command(&mut self, command: ControlCommand) -> &mut Self {
        self.send_event(Event::Control { request_id: String::new(), command })
    }

    fn stops_adopted_job(&self) -> bool {
        self.has_effect(|effect| matches!(effect, Effect::StopJob { job: JobId(1), .. }))
    }
}

/// A wave without review that adopts the build of its only item.
fn start_with_adopted_build(record: ItemRecord) -> WaveHarness {
    let state = add_open_build(create_initial_state(&[create_overlapping_item(0)], &[], &[(0, record)]));
    WaveHarness::start_wave(WaveConfig { review: ReviewPolicy::Skip, ..create_default_config() }, state)
}

fn create_record_with_message(is_immediate: bool) -> ItemRecord {
    let mut record = ItemRecord::default();
    record.apply_command(&ItemCommand::Say { message: "blue".into(), is_immediate }).unwrap();
    record
}

/// A paused wave in which the user has stopped the only item.
fn start_paused_with_stopped_item() -> WaveHarness {
    let state =
        InitialState { has_active_peers: false, ..create_initial_state(&[create_overlapping_item(0)], &[], &[]) };
    let mut harness = WaveHarness::start_wave(create_default_config(), state);
    harness.send_command(ControlCommand::Pause).send_command(ControlCommand::Item(create_key(0), ItemCommand::Stop));
    assert!(!harness.end_job_with(1, JobOutcome::Stopped, Some(create_branch("a")), None).is_finalizing());
    harness
}

#[test]
fn marking_a_landed_item_done_gives_no_notice() {
    let landings = [(create_key(0), FakeRepo::new(1).create_landing_commit(0, 1, &"0".into()).landing)].into();
    let mut items = [0, 1, 2, 3].map(create_overlapping_item);
    items[1].parent = Some(items[0].id.clone());
    let state = InitialState { landings, ..create_initial_state(&items, &[], &[]) };
    let mut harness = WaveHarness::start_wave(create_default_config(), state);
    let count_notices = |done_count: usize| {
        items[..done_count].iter_mut().for_each(|item| item.status = BacklogStatus::Done);
        let output = &harness.send_event(Event::BacklogChanged(items.iter().cloned().map(Arc::new).collect())).output;
        output.writes().filter(|write| matches!(write, LedgerWrite::Append(JournalEntry::Notice { .. }))).count()
    };
    assert_eq!([2, 3].map(count_notices), [0, 1]);
}

#[test]
fn paused_wave_builds_a_stopped_item_after_retry_and_resume() {
    let mut harness = start_paused_with_stopped_item();
    harness.send_command(ControlCommand::Item(create_key(0), ItemCommand::Retry)).send_command(ControlCommand::Resume);
    assert_eq!(harness.list_started_builds(), [(0, Some("a"))]);
}

#[test]
fn paused_wave_with_only_a_stopped_item_ends_on_resume() {
    assert!(start_paused_with_stopped_item().send_command(ControlCommand::Resume).is_finalizing());
}

#[test]
fn immediate_message_restarts_only_the_adopted_job() {
    let mut harness = start_with_adopted_build(create_record_with_message(true));
    assert!(harness.stops_adopted_job());
    harness.end_job_with(1, JobOutcome::Stopped, Some(create_branch("a")), None);
    assert_eq!(harness.list_started_builds(), [(0, Some("a"))]);
    assert!(!start_with_adopted_build(harness.get_saved_record(0)).stops_adopted_job());
}

#[test]
fn message_that_an_adopted_job_did_not_receive_starts_another_build() {
    let mut harness = start_with_adopted_build(create_record_with_message(false));
    assert!(!harness.stops_adopted_job());
    harness.end_job_with(1, create_response(DONE), Some(create_branch("a")), None);
    assert_eq!(harness.list_started_builds(), [(0, Some("a"))]);
}
