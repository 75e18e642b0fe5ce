//! Starts, follows and stops process trees. It does not know git or any vendor.
//!
//! Each child's parent is a keeper: another gbfleet process, which outlives the supervisor. On Linux the keeper's parent
//! is a reaper, which kills the tree if the keeper is killed. The supervisor and the keeper share a job directory, and
//! communicate through two FIFOs in it. The FIFOs close when the keeper dies, so a later supervisor can follow or stop
//! a job without relying on a process id.

mod credential_sync;
mod handle;
mod job_files;
mod keeper;
mod message_pipe;
mod output;
mod ports;
mod probe;
mod process_tree;
mod protocol;
mod reaper;
mod system;

pub(crate) use credential_sync::CredentialSync;
pub(crate) use handle::KeeperHandle;
pub(crate) use job_files::{open_regular_file, write_token_limit};
pub(crate) use keeper::run_keeper;
pub(crate) use output::{LineBuffer, read_output_tail};
pub(crate) use ports::PortRange;
pub(crate) use probe::{run_probe_command, wait_with_timeout};
pub(crate) use process_tree::{ProcessActivity, ProcessTree};
pub use protocol::KeeperMessage;
pub(crate) use protocol::{JOB_MARKER_VARIABLE, KEEPER_SUBCOMMAND, KeeperSpec, REAPER_SUBCOMMAND, StopRequest};
pub(crate) use reaper::run_reaper;
pub(crate) use system::release_memory;
