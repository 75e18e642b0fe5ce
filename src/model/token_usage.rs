//! Token counts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `tokens_in` includes cache reads and writes, and `tokens_out` includes reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TokenUsage {
    pub tokens_in: u64,
    pub tokens_out: u64,
    /// The part of `tokens_in` that was read from cache.
    pub tokens_cached: u64,
}

impl TokenUsage {
    pub fn sum_tokens(self) -> u64 {
        self.tokens_in.saturating_add(self.tokens_out)
    }
}

impl std::ops::Add for TokenUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tokens_in: self.tokens_in.saturating_add(other.tokens_in),
            tokens_out: self.tokens_out.saturating_add(other.tokens_out),
            tokens_cached: self.tokens_cached.saturating_add(other.tokens_cached),
        }
    }
}

impl std::iter::Sum for TokenUsage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| sum + part)
    }
}

/// A token count that displays with a unit suffix: `950`, `12.5k`, `5M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount(pub u64);

impl std::fmt::Display for TokenCount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (unit, suffix) = match self.0 {
            0..1_000 => (1.0, ""),
            1_000..999_950 => (1e3, "k"),
            _ => (1e6, "M"),
        };
        let number = format!("{:.1}", self.0 as f64 / unit);
        f.pad(&format!("{}{suffix}", number.trim_end_matches(".0")))
    }
}
