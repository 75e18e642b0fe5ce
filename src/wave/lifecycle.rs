//! Whether the wave is working, paused, shutting down or finished, and why.

use super::invariant::{InvariantViolation, ensure_invariant};
use crate::model::ExitReason;

/// What a shutdown stops. Each scope includes the earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ShutdownScope {
    NewJobs,
    /// New and running jobs. Checks and landings use no tokens, and continue.
    Agents,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ShutdownChange {
    Escalated,
    Unchanged,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum RunPhase {
    #[default]
    Working,
    /// `Effect::Finalize` is outstanding.
    Finalizing,
    Finished,
}

/// Invariant: the shutdown scope never narrows, and a signal implies `Interrupted` with `ShutdownScope::Everything`.
#[derive(Debug, Default)]
pub(super) struct Lifecycle {
    phase: RunPhase,
    scope: Option<ShutdownScope>,
    /// The exit reason and its detail. Set together with `scope`.
    cause: Option<(ExitReason, String)>,
    signal: Option<i32>,
    /// `gbfleet pause` is in effect.
    is_paused: bool,
}

impl Lifecycle {
    pub fn is_working(&self) -> bool {
        self.phase == RunPhase::Working
    }

    pub fn is_finished(&self) -> bool {
        self.phase == RunPhase::Finished
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn is_shutting_down(&self) -> bool {
        self.scope.is_some()
    }

    pub fn is_stopping_agents(&self) -> bool {
        self.scope >= Some(ShutdownScope::Agents)
    }

    /// Whether checks and landings are stopped too.
    pub fn is_halted(&self) -> bool {
        self.scope == Some(ShutdownScope::Everything)
    }

    pub fn signal(&self) -> Option<i32> {
        self.signal
    }

    pub fn get_shutdown_cause(&self) -> Option<(ExitReason, &str)> {
        self.cause.as_ref().map(|(reason, detail)| (*reason, detail.as_str()))
    }

    pub fn has_exit_reason(&self, reason: ExitReason) -> bool {
        self.get_shutdown_cause().is_some_and(|(current, _)| current == reason)
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Widens the shutdown to `scope`. The first `reason` and `detail` are kept.
    #[must_use]
    pub fn escalate_shutdown(&mut self, reason: ExitReason, detail: &str, scope: ShutdownScope) -> ShutdownChange {
        if self.scope >= Some(scope) {
            return ShutdownChange::Unchanged;
        }
        self.scope = Some(scope);
        self.cause.get_or_insert_with(|| (reason, detail.to_owned()));
        ShutdownChange::Escalated
    }

    /// Replaces the exit reason, and stops at least new jobs.
    pub fn override_exit_reason(&mut self, reason: ExitReason, detail: String) {
        self.scope.get_or_insert(ShutdownScope::NewJobs);
        self.cause = Some((reason, detail));
    }

    /// Sets the signal that is added to the exit code of an interrupted wave.
    pub fn set_signal(&mut self, signal: i32) {
        self.signal = Some(signal);
    }

    pub fn begin_finalizing(&mut self) {
        self.phase = RunPhase::Finalizing;
    }

    pub fn mark_finished(&mut self) {
        self.phase = RunPhase::Finished;
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let is_interrupted = self.is_halted() && self.has_exit_reason(ExitReason::Interrupted);
        ensure_invariant!(self.signal.is_none() || is_interrupted, "a signal did not interrupt the wave: {self:?}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{ShutdownChange::*, ShutdownScope::*, *};

    #[test]
    fn wider_shutdown_keeps_first_reason() {
        let mut lifecycle = Lifecycle::default();
        assert_eq!(lifecycle.escalate_shutdown(ExitReason::Budget, "first", Agents), Escalated);
        assert_eq!(lifecycle.escalate_shutdown(ExitReason::Deadline, "second", Everything), Escalated);
        assert_eq!(lifecycle.get_shutdown_cause(), Some((ExitReason::Budget, "first")));
        assert!(lifecycle.is_halted());
    }

    #[test]
    fn shutdown_scope_never_narrows() {
        let mut lifecycle = Lifecycle::default();
        assert_eq!(lifecycle.escalate_shutdown(ExitReason::Budget, "", Agents), Escalated);
        assert_eq!(lifecycle.escalate_shutdown(ExitReason::Config, "", NewJobs), Unchanged);
        lifecycle.override_exit_reason(ExitReason::InternalError, String::new());
        assert!(lifecycle.is_stopping_agents());
    }

    #[test]
    fn signal_without_shutdown_violates_invariant() {
        let mut lifecycle = Lifecycle::default();
        lifecycle.set_signal(2);
        assert!(lifecycle.check_invariants().is_err());
    }
}
