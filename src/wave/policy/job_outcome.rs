//! The outcome of a job, from its exit record and what the driver observed afterwards.

use crate::{
    model::{Failure, JobExit, JobOutcome, ReviewDecision, Salvage, Step, TokenUsage},
    wave::parse_review_decision,
};

#[derive(Debug, Default)]
pub(crate) struct JobObservations {
    pub is_disk_full: bool,
    /// A judge's final JSON object also occurs in the patch that it was shown.
    pub quotes_diff: bool,
    /// Why a planner's final message is not a valid plan.
    pub plan_error: Option<String>,
}

pub(crate) fn resolve_job_outcome(reported: JobOutcome, observations: JobObservations) -> JobOutcome {
    match observations {
        // A full disk may have truncated the job's files, so the outcome is `Stopped`, which does not increment
        // `attempts`.
        JobObservations { is_disk_full: true, .. } => JobOutcome::Stopped,
        JobObservations { quotes_diff: true, .. } => {
            JobOutcome::Crashed("the judge's verdict is copied from the diff".into())
        }
        JobObservations { plan_error: Some(error), .. } => JobOutcome::Crashed(error),
        _ => reported,
    }
}

/// Whether a builder that ended with `message` made no progress, so that a sandbox denial in it is worth a notice.
/// `salvage` is `None` if salvage failed.
pub(crate) fn is_builder_blocked(message: &str, salvage: Option<&Salvage>) -> bool {
    salvage.is_some_and(|salvage| !salvage.has_edits) || message.contains("\"blocked\"")
}

/// The step and the decision that a server is told for a job, or `None` if the job holds no claim.
pub(crate) fn get_server_report(step: Step, outcome: &JobOutcome) -> Option<(Step, Option<ReviewDecision>)> {
    match (step, outcome) {
        (Step::Advise | Step::Plan, _) => None,
        (Step::Build | Step::Repair, _) => Some((Step::Build, None)),
        (Step::Review, JobOutcome::Completed(message)) => Some((step, parse_review_decision(message))),
        (Step::Review, _) => Some((step, None)),
    }
}

/// The result of a review whose commit fails its check. No judge runs, so it uses no tokens.
pub(crate) fn reject_without_judge(failure: &Failure) -> (JobExit, ReviewDecision) {
    let reason = format!("{}\n{}", failure.summary, failure.evidence);
    let exit = JobExit { usage: Some(TokenUsage::default()), ..JobOutcome::Completed(reason.clone()).into() };
    (exit, ReviewDecision::Revise(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    const APPROVAL: &str = r#"{"verdict": "approve", "reason": "correct"}"#;

    #[test]
    fn full_disk_overrides_every_other_observation() {
        let observations = JobObservations { is_disk_full: true, quotes_diff: true, plan_error: None };
        assert_eq!(resolve_job_outcome(JobOutcome::Completed(APPROVAL.into()), observations), JobOutcome::Stopped);
    }

    #[test]
    fn approval_quoted_from_the_diff_is_not_reported() {
        let report_review = |quotes_diff| {
            let observations = JobObservations { quotes_diff, ..JobObservations::default() };
            get_server_report(Step::Review, &resolve_job_outcome(JobOutcome::Completed(APPROVAL.into()), observations))
        };
        assert_eq!(report_review(false), Some((Step::Review, Some(ReviewDecision::Approve("correct".into())))));
        assert_eq!(report_review(true), Some((Step::Review, None)));
    }
}
