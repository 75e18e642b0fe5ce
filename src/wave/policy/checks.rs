//! When setup and verify are repeated, and what a failure is attributed to.

use std::time::Duration;

use crate::model::CheckOutcome;

/// Whether the wave may build on a base whose check had `outcome`.
pub(crate) fn is_base_accepted(outcome: &CheckOutcome, fix_base: bool) -> bool {
    *outcome == CheckOutcome::Passed || (fix_base && matches!(outcome, CheckOutcome::Failed(_)))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckPolicy {
    fix_base: bool,
    /// `--child-wall-clock`. A command that ran for this long is too slow to repeat.
    wall_clock: Duration,
}

impl CheckPolicy {
    pub fn new(fix_base: bool, wall_clock: Duration) -> Self {
        Self { fix_base, wall_clock }
    }

    pub fn is_base_accepted(self, outcome: &CheckOutcome) -> bool {
        is_base_accepted(outcome, self.fix_base)
    }

    /// Whether the tip is known to pass verify, so that it can warm caches and distinguish an outage from an item's
    /// failure.
    pub fn is_tip_verified(self) -> bool {
        !self.fix_base
    }

    /// Whether to rerun a check to detect flakiness. `verify_duration` is `None` if setup failed, which has its own
    /// retries.
    pub fn should_repeat_check(self, outcome: &CheckOutcome, verify_duration: Option<Duration>) -> bool {
        matches!(outcome, CheckOutcome::Failed(_)) && verify_duration.is_some_and(|it| it < self.wall_clock)
    }

    pub fn should_retry_setup(self, setup_duration: Duration) -> bool {
        setup_duration < self.wall_clock
    }

    /// Whether a builder starts although setup failed: its earlier work, or the base that it must fix, may be the cause.
    pub fn should_build_without_setup(self, has_earlier_work: bool) -> bool {
        has_earlier_work || self.fix_base
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Failure;

    const WALL_CLOCK: Duration = Duration::from_secs(60);

    fn create_failure() -> CheckOutcome {
        CheckOutcome::Failed(Failure { summary: "verify failed".into(), evidence: String::new() })
    }

    #[test]
    fn only_a_verify_failure_within_the_wall_clock_is_repeated() {
        let policy = CheckPolicy::new(false, WALL_CLOCK);
        assert!(policy.should_repeat_check(&create_failure(), Some(WALL_CLOCK / 2)));
        assert!(!policy.should_repeat_check(&create_failure(), Some(WALL_CLOCK)));
        assert!(!policy.should_repeat_check(&create_failure(), None));
        assert!(!policy.should_repeat_check(&CheckOutcome::Stopped, Some(Duration::ZERO)));
    }

    #[test]
    fn fix_base_accepts_a_failed_base_but_not_a_stopped_check() {
        assert!(!CheckPolicy::new(false, WALL_CLOCK).is_base_accepted(&create_failure()));
        assert!(CheckPolicy::new(true, WALL_CLOCK).is_base_accepted(&create_failure()));
        assert!(!CheckPolicy::new(true, WALL_CLOCK).is_base_accepted(&CheckOutcome::Stopped));
    }
}
