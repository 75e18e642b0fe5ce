//! Values that all simulators use. Item `index` has the id and key `I<index>`.

use gbfleet::{
    model::{
        Failure, Fleet, Item, ItemKey, JobOutcome, Landing, Provider, RouteTarget, Sha, Step, Verdict, VerifyResult,
    },
    wave::{ReviewPolicy, WaveConfig},
};

use crate::rng::Rng;

// The final messages of agents.
pub const DONE: &str = "Done.";
pub const NO_EDIT: &str = r#"{"unchanged": "it is there already"}"#;
pub const QUESTION: &str = r#"{"blocked": "which one?"}"#;
pub const APPROVE: &str = r#"{"verdict": "approve", "reason": "good"}"#;
pub const REVISE: &str = r#"{"verdict": "revise", "reason": "bad"}"#;
pub const RETRY: &str = r#"{"retry": "try the other way"}"#;
pub const ASK: &str = r#"{"ask": "which way?"}"#;
pub const UNPARSABLE: &str = "Hm.";

pub fn create_response(message: &str) -> JobOutcome {
    JobOutcome::Completed(message.into())
}

pub fn create_item(index: usize) -> Item {
    let name = format!("I{index}");
    Item::new(name.as_str().into(), ItemKey(name.clone()), name)
}

/// The inverse of [`create_item`], for an id or a key.
pub fn parse_item_index(name: &str) -> usize {
    name[1..].parse().expect("an id or key of this backlog")
}

/// Two workers, one provider, review and no verify.
pub fn create_default_config() -> WaveConfig {
    WaveConfig::new(Fleet::new(vec![Provider::with_name("fake")]))
}

pub fn to_review_policy(is_required: bool) -> ReviewPolicy {
    if is_required { ReviewPolicy::Required } else { ReviewPolicy::Skip }
}

/// One to three providers, of which the first is always enabled. Sometimes a routing rule pins the judge.
pub fn generate_fleet(rng: &mut Rng) -> Fleet {
    let names = &["a", "b", "c"][..rng.choose_from(&[1, 1, 2, 3])];
    let generate_provider = |&name: &&str| Provider {
        is_enabled: name == "a" || rng.draw_bool(900),
        max_workers: rng.draw_bool(300).then(|| 1 + rng.draw_index(2)),
        ..Provider::with_name(name)
    };
    let mut fleet = Fleet::new(names.iter().map(generate_provider).collect());
    let judge = fleet.providers.iter().rfind(|provider| provider.is_enabled).filter(|_| rng.draw_bool(300));
    fleet.routing.steps.extend(judge.map(|judge| (Step::Review, vec![RouteTarget::from_text(&judge.name)])));
    fleet
}

pub fn create_check_failure() -> Failure {
    Failure { summary: "verify failed".into(), evidence: String::new() }
}

/// A landing that changes files and has passed verify.
pub fn create_landing(commit: Sha, verdict: Verdict) -> Landing {
    let verify = VerifyResult::Passed;
    Landing { commit, unchanged: false, verify, verdict, ticked: false, sensitive: false, text_digest: None }
}
