//! Decides from one status whether an open pull request can be merged. It knows nothing of other pull requests.

use crate::{
    model::{Attestation, Attestations, CheckState, ForgeCheck, Mergeability, PullRequestStatus, Sha},
    util::text::format_truncated_list,
};

#[derive(Debug, PartialEq, Eq)]
pub enum MergeAssessment {
    /// It may become mergeable without any action.
    Pending(String),
    /// Only the user can make it mergeable.
    Blocked(String),
    Failing(Vec<ForgeCheck>),
    Draft,
    Outdated,
    Mergeable,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MergeContext<'a> {
    pub(super) head: &'a Sha,
    pub(super) base: &'a str,
    /// The forge has had `check_start_delay` to start its checks, since the last push or the end of the draft.
    pub(super) is_check_delay_over: bool,
    pub(super) is_overdue: bool,
    /// The forge's checks must pass in addition to verify.
    pub(super) needs_checks: bool,
    /// The base has commits that the head was not verified with.
    pub(super) is_stale: bool,
}

pub(super) fn assess_pull_request(status: &PullRequestStatus, context: MergeContext<'_>) -> MergeAssessment {
    let PullRequestStatus { pull_request, checks, attestations, .. } = status;
    let iter_checks = |state| checks.iter().filter(move |check| check.state == state);
    let format_names = |state| format_truncated_list(&Vec::from_iter(iter_checks(state).map(|check| &check.name)));
    let has_check = |state| iter_checks(state).next().is_some();
    // A forge's status lags a push, so `Blocked` is returned only once `is_check_delay_over`.
    let block_after_delay = |reason: String| {
        if context.is_check_delay_over { MergeAssessment::Blocked(reason) } else { MergeAssessment::Pending(reason) }
    };
    if pull_request.head != *context.head {
        return block_after_delay(format!(
            "its head was changed externally, to the unverified commit {}",
            pull_request.head.as_short()
        ));
    }
    if pull_request.base != context.base {
        return MergeAssessment::Blocked(format!("its base was changed externally, to {}", pull_request.base));
    }
    let is_outdated = pull_request.mergeability == Mergeability::Outdated && context.is_stale;
    match () {
        // Waits for all checks, since one repair for all failures costs less than one for each.
        () if has_check(CheckState::Failed) && (context.is_overdue || !has_check(CheckState::Pending)) => {
            MergeAssessment::Failing(iter_checks(CheckState::Failed).cloned().collect())
        }
        // GitHub runs no workflow on a pull request that conflicts.
        () if is_outdated && !has_check(CheckState::Failed) => MergeAssessment::Outdated,
        () if has_check(CheckState::Pending) => {
            MergeAssessment::Pending(format!("{} has not finished", format_names(CheckState::Pending)))
        }
        () if has_check(CheckState::Halted) => {
            block_after_delay(format!("{} awaits approval, or was cancelled", format_names(CheckState::Halted)))
        }
        () if !context.is_check_delay_over => MergeAssessment::Pending("the forge may still start more checks".into()),
        // Some checks skip drafts.
        () if pull_request.is_draft => MergeAssessment::Draft,
        () if context.needs_checks && !has_check(CheckState::Passed) => {
            MergeAssessment::Pending("no check has been reported".into())
        }
        () => attestations.as_ref().and_then(|attestations| assess_attestations(attestations, context)).unwrap_or(
            match pull_request.mergeability {
                Mergeability::Clean => MergeAssessment::Mergeable,
                // An administrator's token would bypass the rule, so the merge is not attempted.
                Mergeability::Protected => MergeAssessment::Blocked(format!(
                    "a rule of {}, such as a required review, is not met",
                    context.base
                )),
                Mergeability::Outdated | Mergeability::Unknown => {
                    MergeAssessment::Pending("the forge has not reported it as mergeable".into())
                }
            },
        ),
    }
}

fn assess_attestations(
    attestations: &Attestations,
    MergeContext { head, base, .. }: MergeContext<'_>,
) -> Option<MergeAssessment> {
    let is_on_head = |entry: &&Attestation| entry.commit.len() >= 7 && head.starts_with(&entry.commit);
    let review = attestations.entries.iter().rfind(|entry| entry.adapter == "fleet.sign_off");
    if !attestations.is_done || review.filter(is_on_head).is_none() {
        return Some(MergeAssessment::Blocked(format!("the server has no sign-off of {}", head.as_short())));
    }
    let gates =
        ["suite_green"].into_iter().chain((attestations.release.as_deref() == Some(base)).then_some("scans_clean"));
    gates.into_iter().find_map(|gate| {
        let has_gate = |entry: &&Attestation| entry.predicates.iter().any(|(name, _)| name == gate);
        match attestations.entries.iter().filter(is_on_head).rfind(has_gate) {
            None => {
                Some(MergeAssessment::Pending(format!("the server has no {gate} attestation of {}", head.as_short())))
            }
            Some(entry) if entry.predicates.iter().all(|(_, passed)| *passed) => None,
            Some(_) => {
                Some(MergeAssessment::Blocked(format!("the server's {gate} attestation of {} failed", head.as_short())))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_attestation_of_head_decides() {
        let head = Sha::from("abcdef0123");
        let assess_entries = |base, entries: &[(&str, &str, bool)]| {
            let entries = entries.iter().map(|&(name, commit, passed)| Attestation {
                adapter: name.into(),
                commit: commit.into(),
                predicates: vec![(name.into(), passed)],
            });
            let attestations =
                Attestations { is_done: true, entries: entries.collect(), release: Some("release".into()) };
            let (is_check_delay_over, is_overdue, needs_checks, is_stale) = (true, false, false, false);
            assess_attestations(
                &attestations,
                MergeContext { head: &head, base, is_check_delay_over, is_overdue, needs_checks, is_stale },
            )
        };
        let (signed, green) = (("fleet.sign_off", "abcdef0", true), ("suite_green", "abcdef0123", true));
        let (clean, dirty) = (("scans_clean", "abcdef0", true), ("scans_clean", "abcdef0", false));
        assert_eq!(
            [assess_entries("main", &[signed, green]), assess_entries("release", &[signed, green, dirty, clean])],
            [None, None]
        );
        for entries in [&[signed, ("suite_green", "abc", true), clean][..], &[signed, green]] {
            assert!(matches!(assess_entries("release", entries), Some(MergeAssessment::Pending(_))), "{entries:?}");
        }
        for entries in [[signed, green, clean, dirty], [signed, green, clean, ("fleet.sign_off", "1234567", true)]] {
            assert!(matches!(assess_entries("release", &entries), Some(MergeAssessment::Blocked(_))), "{entries:?}");
        }
    }
}
