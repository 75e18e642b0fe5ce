//! The result of a failed `check_invariants`.

/// A broken invariant of the core, which is always a bug in gbfleet.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("invariant violated: {0}")]
pub struct InvariantViolation(pub(super) String);

/// Returns an [`InvariantViolation`] with the formatted message unless `$condition` holds.
macro_rules! ensure_invariant {
    ($condition:expr, $($message:tt)+) => {
        $condition.ok_or_else(|| $crate::wave::invariant::InvariantViolation(format!($($message)+)))?
    };
}

pub(super) use ensure_invariant;
