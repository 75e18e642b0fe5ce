//! Why an item waits for the user.
//!
//! An item record stores a reason's text, which adviser prompts and issue comments also quote, and its kind. Release
//! 0.19.0 stored only the text. It ignores the kind, and drops it when it rewrites the record.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{EditedSubmodule, Failure};
use crate::util::text::{format_truncated_list, truncate_middle};

/// The prefix that release 0.19.0 gave the text of each kind, after any leading digits. Only for migration.
const LEGACY_PREFIXES: [(&str, ParkKind); 7] = [
    ("the agent asks", ParkKind::AgentQuestion),
    ("the captain asks", ParkKind::CaptainQuestion),
    (" attempts failed", ParkKind::AttemptsExhausted),
    ("it was stopped at the hard budget", ParkKind::BudgetStops),
    ("the agent says that it needs no edit", ParkKind::UnreviewedEmptyChange),
    ("it changed a submodule", ParkKind::SubmoduleChanged),
    ("its pull request was closed without a merge", ParkKind::PullRequestClosed),
];

/// The serialized names are stored in the ledger, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ParkKind {
    AgentQuestion,
    CaptainQuestion,
    AttemptsExhausted,
    BudgetStops,
    /// The builder made no edit, and under `--no-review` no judge can confirm that none is needed.
    UnreviewedEmptyChange,
    SubmoduleChanged,
    PullRequestClosed,
    /// A candidate's failure, or a kind that a later release stored.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkReason {
    kind: ParkKind,
    text: String,
}

impl ParkReason {
    pub fn from_question(question: &str) -> Self {
        Self { kind: ParkKind::AgentQuestion, text: format!("the agent asks: {question}") }
    }

    /// Puts the captain's one-line `question` before this reason.
    pub fn with_captain_question(self, question: &str) -> Self {
        Self { kind: ParkKind::CaptainQuestion, text: format!("the captain asks: {question}\n{self}") }
    }

    pub fn from_exhausted_attempts(attempt_count: u32, last_failure: Option<&Failure>) -> Self {
        let suffix = last_failure.map_or_default(|failure| {
            format!("; in the last, {}\n{}", failure.summary, truncate_middle(&failure.evidence, 2000))
        });
        Self {
            kind: ParkKind::AttemptsExhausted,
            text: format!("{attempt_count} attempts failed{}", suffix.trim_end()),
        }
    }

    pub fn from_budget_stops(stop_count: u32) -> Self {
        Self {
            kind: ParkKind::BudgetStops,
            text: format!("it was stopped at the hard budget {stop_count} times; split it, or raise --budget"),
        }
    }

    pub fn from_unreviewed_empty_change(explanation: &str) -> Self {
        let text =
            format!("the agent says that it needs no edit ({explanation}), and under --no-review no judge can agree");
        Self { kind: ParkKind::UnreviewedEmptyChange, text }
    }

    /// `branch` is the item's branch.
    pub fn from_submodules(submodules: &[EditedSubmodule], branch: &str) -> Self {
        let describe_submodule = |submodule: &EditedSubmodule| match submodule.has_own_branch {
            true => format!("{} (saved on the submodule's own branch {branch})", submodule.path),
            false => format!("{} (saved in a further parent of {branch})", submodule.path),
        };
        let list = format_truncated_list(&Vec::from_iter(submodules.iter().map(describe_submodule)));
        Self {
            kind: ParkKind::SubmoduleChanged,
            text: format!("it changed a submodule, which only a person can publish: {list}"),
        }
    }

    pub fn from_candidate_failure(failure: Failure) -> Self {
        Self { kind: ParkKind::Other, text: failure.summary }
    }

    pub fn for_closed_pull_request() -> Self {
        Self { kind: ParkKind::PullRequestClosed, text: "its pull request was closed without a merge".into() }
    }

    pub fn kind(&self) -> ParkKind {
        self.kind
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether `gbfleet say` is the way to reopen the item.
    pub fn is_question(&self) -> bool {
        matches!(self.kind, ParkKind::AgentQuestion | ParkKind::CaptainQuestion)
    }
}

/// Serializes `ItemRecord::parked` as two keys of the record.
pub(super) mod record_keys {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{LEGACY_PREFIXES, ParkKind, ParkReason};

    #[derive(Serialize, Deserialize)]
    struct StoredReason {
        parked: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        park_kind: Option<ParkKind>,
    }

    pub fn serialize<S: Serializer>(reason: &Option<ParkReason>, serializer: S) -> Result<S::Ok, S::Error> {
        let (parked, park_kind) = reason.as_ref().map(|reason| (reason.text.clone(), reason.kind)).unzip();
        StoredReason { parked, park_kind }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ParkReason>, D::Error> {
        let StoredReason { parked, park_kind } = StoredReason::deserialize(deserializer)?;
        Ok(parked.map(|text| ParkReason { kind: park_kind.unwrap_or_else(|| infer_legacy_kind(&text)), text }))
    }

    fn infer_legacy_kind(text: &str) -> ParkKind {
        let text = text.trim_start_matches(|character: char| character.is_ascii_digit());
        let legacy_entry = LEGACY_PREFIXES.into_iter().find(|(prefix, _)| text.starts_with(prefix));
        legacy_entry.map_or(ParkKind::Other, |(_, kind)| kind)
    }
}

impl fmt::Display for ParkReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::ItemRecord;

    fn load_reason(record_json: Value) -> Option<ParkReason> {
        serde_json::from_value::<ItemRecord>(record_json).unwrap().parked
    }

    #[test]
    fn stored_kind_overrides_text_prefix() {
        for (text, stored_kind, expected_kind) in [
            ("question from the builder: which?", "agent_question", ParkKind::AgentQuestion),
            ("the agent asks: which?", "other", ParkKind::Other),
            ("the agent asks: which?", "kind_from_later_release", ParkKind::Other),
        ] {
            let reason = load_reason(json!({ "parked": text, "park_kind": stored_kind })).unwrap();
            assert_eq!((reason.kind(), reason.as_str()), (expected_kind, text));
        }
    }

    #[test]
    fn unparked_record_has_no_kind() {
        let record_json = serde_json::to_value(ItemRecord::default()).unwrap();
        assert_eq!((record_json.get("parked"), record_json.get("park_kind")), (Some(&Value::Null), None));
        for record_json in [record_json, json!({}), json!({ "parked": null, "park_kind": "agent_question" })] {
            assert_eq!(load_reason(record_json), None);
        }
    }

    #[test]
    fn reasons_stored_by_earlier_releases_load_with_their_kind() {
        for (text, expected_kind) in [
            ("the agent asks: which one?", ParkKind::AgentQuestion),
            ("the captain asks: Red or blue?\n3 attempts failed", ParkKind::CaptainQuestion),
            ("3 attempts failed", ParkKind::AttemptsExhausted),
            ("3 attempts failed; in the last, the agent failed\nthe agent asks", ParkKind::AttemptsExhausted),
            ("it was stopped at the hard budget 3 times; split it, or raise --budget", ParkKind::BudgetStops),
            ("the agent says that it needs no edit (done), and under --no-review", ParkKind::UnreviewedEmptyChange),
            ("it changed a submodule, which only a person can publish: vendor", ParkKind::SubmoduleChanged),
            ("its pull request was closed without a merge", ParkKind::PullRequestClosed),
            ("the agent changed nothing, the backlog apart", ParkKind::Other),
        ] {
            let record: ItemRecord = serde_json::from_value(json!({ "parked": text })).unwrap();
            assert_eq!(record.parked.as_ref().map(ParkReason::kind), Some(expected_kind), "{text}");
            assert_eq!(serde_json::to_value(&record).unwrap()["parked"], text);
        }
    }

    #[test]
    fn reason_in_stored_ledger_loads_as_exhausted_attempts() {
        let dump = include_str!("../../tests/stored_formats/0.19.0/local/ledger.sql");
        let (_, rest) = dump.split_once(r#""parked":""#).expect("the fixture has a parked item");
        let text = String::deserialize(&mut serde_json::Deserializer::from_str(&format!("\"{rest}"))).unwrap();
        assert_eq!(load_reason(json!({ "parked": text })).unwrap().kind(), ParkKind::AttemptsExhausted);
    }

    #[test]
    fn each_constructor_survives_storage() {
        let failure = Failure { summary: "verify failed".into(), evidence: String::new() };
        for reason in [
            ParkReason::from_question("which?"),
            ParkReason::from_question("which?").with_captain_question("this one?"),
            ParkReason::from_exhausted_attempts(3, Some(&failure)),
            ParkReason::from_budget_stops(3),
            ParkReason::from_unreviewed_empty_change("done"),
            ParkReason::from_submodules(&[], "gb/a"),
            ParkReason::from_candidate_failure(failure.clone()),
            ParkReason::for_closed_pull_request(),
        ] {
            let record = ItemRecord { parked: Some(reason.clone()), tokens: u64::MAX, ..ItemRecord::default() };
            let stored_text = serde_json::to_string(&record).unwrap();
            assert_eq!(serde_json::from_str::<ItemRecord>(&stored_text).unwrap(), record);
            // Release 0.19.0 requires `parked` to be a string.
            let record_json: Value = serde_json::from_str(&stored_text).unwrap();
            assert_eq!(record_json["parked"], reason.as_str());
            assert!(record_json["park_kind"].is_string());
        }
    }
}
