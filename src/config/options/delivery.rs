//! Flags for the base branch, and for where finished work goes.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::config::units::parse_duration;

/// The value of `--land`. The core's equivalent is `wave::LandingMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LandFlag {
    /// The local branch gbfleet/<wave>
    Branch,
    /// One pushed branch and one draft pull request per item
    Pr,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Delivery")]
pub struct DeliveryOptions {
    /// Base branch to build on [default: the checked-out branch]
    #[arg(long, value_name = "BRANCH")]
    pub base: Option<String>,
    /// Destination of finished work [default: branch; pr with --server or issues]
    #[arg(long, value_name = "WHERE")]
    pub land: Option<LandFlag>,
    /// Also push the wave's branch and unfinished work, and maintain one draft pull request
    #[arg(long)]
    pub push: bool,
    /// Merge the work into the base: on the forge if it is pushed, otherwise locally. Requires a check
    #[arg(long)]
    pub merge: bool,
    /// Timeout for a pull request's checks
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration, requires = "merge")]
    pub merge_wait: Duration,
    /// Minimum delay before a merge, which lets the forge start its checks
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_duration, requires = "merge")]
    pub check_delay: Duration,
}
