//! What a supervisor and a keeper exchange. A keeper can outlive an upgrade, so these are stored formats.

use std::{path::PathBuf, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::credential_sync::CredentialSync;
use crate::{model::JobProgress, sandbox::FilesystemPolicy};

/// The first argument that makes this program a keeper.
pub(crate) const KEEPER_SUBCOMMAND: &str = "keeper";
/// The only argument of a reaper. Its command line omits "gbfleet", so that `pkill -f gbfleet` leaves it running.
pub(crate) const REAPER_SUBCOMMAND: &str = "job-reaper";
/// Holds the job directory. It identifies a job's processes if both the keeper and the reaper are killed.
pub(crate) const JOB_MARKER_VARIABLE: &str = "GBFLEET_JOB";

/// What a keeper runs. It is written to disk, so secrets are passed in the environment instead.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeeperSpec {
    pub command: Vec<String>,
    pub directory: PathBuf,
    /// Selects the output parser. With `None`, the exit status alone determines the outcome.
    pub vendor: Option<String>,
    pub wall_clock: Duration,
    pub deadline: Option<Timestamp>,
    #[serde(rename = "quiet_after")]
    pub silence_timeout: Duration,
    /// Applies only while no supervisor reads the keeper's messages.
    #[serde(rename = "ceiling")]
    pub token_limit: Option<u64>,
    #[serde(rename = "login")]
    pub credential_sync: Option<CredentialSync>,
    /// `None` if the child is not confined.
    #[serde(rename = "rights")]
    pub filesystem_policy: Option<FilesystemPolicy>,
}

/// Sent as one byte, its discriminant, so the order of the variants must not change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum StopRequest {
    /// Makes the keeper repeat its last progress message.
    #[default]
    Run,
    /// SIGTERM, and SIGKILL after a grace period.
    Stop,
    Kill,
    /// Like `Stop`, but requested by the user.
    Cancel,
}

impl StopRequest {
    pub fn from_force(force: bool) -> Self {
        if force { Self::Kill } else { Self::Stop }
    }
}

/// Sent by a keeper while its child runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum KeeperMessage {
    #[serde(rename = "Reading")]
    Progress(JobProgress),
    /// The child has printed nothing for this long.
    #[serde(rename = "Quiet")]
    Silence(Duration),
}
