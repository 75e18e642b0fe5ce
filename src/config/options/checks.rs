//! Flags for the checks that work must pass before it lands.

use std::time::Duration;

use clap::Args;

use crate::config::units::parse_duration;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Checks")]
pub struct CheckOptions {
    /// Command that must pass on the tree that lands [default: inferred]
    #[arg(long, value_name = "CMD", value_parser = parse_verify_command)]
    pub verify: Option<String>,
    /// Command that prepares a slot; skipped while its inputs are unchanged [default: inferred]
    #[arg(long, value_name = "CMD")]
    pub setup: Option<String>,
    /// Land work without running a verify command
    #[arg(long, conflicts_with = "verify")]
    pub no_verify: bool,
    /// Land work without a judge's review
    #[arg(long)]
    pub no_review: bool,
    /// Stop a judge that produces no output for this long, and use the next judge
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
    pub judge_timeout: Duration,
    /// Continue even if the base branch fails verify
    #[arg(long)]
    pub fix_base: bool,
}

/// Rejects an empty command, which an unset shell variable produces and which always passes.
fn parse_verify_command(text: &str) -> Result<String, &'static str> {
    let is_empty = text.trim().is_empty();
    if is_empty { Err("expected a non-empty command; pass --no-verify to skip the check") } else { Ok(text.into()) }
}
