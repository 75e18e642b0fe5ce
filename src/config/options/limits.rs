//! Flags that limit tokens, concurrency, time and memory.

use std::time::Duration;

use clap::Args;

use crate::config::{
    name_validation::parse_wave_name,
    units::{parse_duration, parse_token_count},
};

const MAX_WORKER_COUNT: usize = 256;

#[derive(Clone, Copy, Debug, Args)]
pub struct BudgetOptions {
    /// Soft token limit, such as 500k or 5M: a job starts only if its estimated cost fits
    #[arg(long, value_name = "TOKENS", value_parser = parse_token_count)]
    pub budget: Option<u64>,
    /// Hard token limit, at which running jobs are stopped [default: twice --budget]
    #[arg(long, value_name = "TOKENS", value_parser = parse_token_count)]
    pub hard_budget: Option<u64>,
    /// Token limit for all waves of this repository in any 24 hours
    #[arg(long, value_name = "TOKENS", value_parser = parse_token_count)]
    pub daily_budget: Option<u64>,
    /// `until --all` computed `hard_budget` from `--budget`, so `gbfleet set --budget` may recompute it.
    #[arg(skip)]
    pub is_hard_budget_derived: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitOptions {
    #[command(flatten)]
    pub tokens: BudgetOptions,
    /// With --ledger: supervisors in the same round share one budget [default: those that overlap in time]
    #[arg(long, value_name = "NAME", value_parser = parse_wave_name)]
    pub round: Option<String>,
    /// With --ledger: timeout after which other supervisors take over an unresponsive supervisor's items
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_lease)]
    pub lease: Duration,
    /// When every provider is at its usage limit, wait until one resets
    #[arg(long)]
    pub wait_for_reset: bool,
    /// Maximum number of concurrent items. With --server, 0 runs only reviews
    #[arg(long, value_name = "N", default_value = "4", value_parser = parse_worker_count)]
    pub max_workers: usize,
    /// Start at most N items and 2N agent processes [default: unlimited; 8 with --server and no budget]
    #[arg(long, value_name = "N")]
    pub max_children: Option<usize>,
    /// Stop the wave and save all work after this duration, such as 8h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub deadline: Option<Duration>,
    /// Timeout for each agent, setup or verify process
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    pub child_wall_clock: Duration,
    /// Free memory required to start an additional job [default: 700 + min(total / 8, 2048)]
    #[arg(long, value_name = "MIB")]
    headroom: Option<u64>,
    /// Report an agent that produces no output for this long; 0 disables the report
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_optional_timeout)]
    pub quiet_after: Duration,
}

impl LimitOptions {
    /// `--headroom` in bytes.
    pub fn get_headroom_bytes(&self) -> Option<u64> {
        self.headroom.map(|mebibytes| mebibytes.saturating_mul(1 << 20))
    }
}

pub fn parse_worker_count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| *count <= MAX_WORKER_COUNT);
    count.ok_or(format!("expected an integer from 0 to {MAX_WORKER_COUNT}"))
}

fn parse_lease(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(2)..=Duration::from_hours(24);
    let lease = Some(parse_duration(text)?).filter(|lease| allowed.contains(lease));
    lease.ok_or("expected a duration from 2s to 24h".into())
}

fn parse_optional_timeout(text: &str) -> Result<Duration, String> {
    if text.parse() == Ok(0.0) { Ok(Duration::from_secs(u32::MAX.into())) } else { parse_duration(text) }
}
