//! The claude reader, on results that are printed while background work is pending.

use gbfleet::model::{JobOutcome, OutputParser};
use serde_json::{Value, json};

fn read_records(records: &[Value]) -> Box<dyn OutputParser> {
    let mut reader = gbfleet::vendor::create_parser("claude", &Default::default()).unwrap();
    records.iter().for_each(|record| reader.parse_line(&record.to_string(), jiff::Timestamp::UNIX_EPOCH));
    reader
}

fn create_task_list(descriptions: &[&str]) -> Value {
    let tasks: Vec<Value> = descriptions.iter().map(|description| json!({"description": description})).collect();
    json!({"type": "system", "subtype": "background_tasks_changed", "tasks": tasks})
}

fn create_result(text: &str) -> Value {
    json!({"type": "result", "subtype": "success", "is_error": false, "result": text})
}

#[test]
fn result_is_not_final_while_a_task_runs() {
    let reading = read_records(&[create_task_list(&["cargo test"]), create_result("Waiting.")]).get_progress();
    assert_eq!(reading.outcome, None);
    assert_eq!(reading.activity, Some("waiting for cargo test".into()));
}

#[test]
fn result_after_the_last_task_is_final() {
    let records =
        [create_task_list(&["make"]), create_result("Waiting."), create_task_list(&[]), create_result("Done.")];
    assert_eq!(read_records(&records[..3]).get_progress().outcome, None);
    assert_eq!(read_records(&records).get_progress().outcome, Some(JobOutcome::Completed("Done.".into())));
}

#[test]
fn result_is_not_final_once_another_request_starts() {
    let request = json!({"type": "system", "subtype": "status", "status": "requesting"});
    assert_eq!(read_records(&[create_result("Waiting."), request]).get_progress().outcome, None);
}

#[test]
fn clean_exit_is_an_answer_unless_claude_stopped_the_awaited_task() {
    let stopped = json!({"type": "system", "subtype": "task_notification", "status": "stopped"});
    let records = [create_task_list(&["make"]), create_result("Waiting."), stopped, create_task_list(&[])];
    assert_eq!(read_records(&records[..2]).get_final_message(), Some("Waiting.".into()));
    let reader = read_records(&records);
    assert_eq!(reader.get_progress().outcome, None);
    assert_eq!(reader.get_final_message(), None);
}
