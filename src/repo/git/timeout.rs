//! Timeouts for git processes, which shorten during a shutdown.
//!
//! git runs deep inside blocking calls, and a process runs one wave at a time, so the policy is process-wide.

use std::{
    collections::BTreeSet,
    io,
    path::PathBuf,
    process::{Child, Output},
    sync::{Mutex, mpsc},
    time::Duration,
};

use jiff::Timestamp;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use crate::{
    child::{ProcessActivity, ProcessTree},
    util::mutex::lock_mutex,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The time from SIGTERM, on which git removes its lock files, to SIGKILL.
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// How long a git command may run: without progress, and in total.
#[derive(Clone, Copy, Debug)]
struct CommandTimeouts {
    idle: Duration,
    total: Duration,
}

impl CommandTimeouts {
    const LOCAL: Self = Self::from_secs(600, 3600);
    const NETWORK: Self = Self::from_secs(600, 600);
    /// The shutdown timeouts count from the start of the shutdown, or of the command if that is later.
    const LOCAL_SHUTDOWN: Self = Self::from_secs(10, 120);
    const NETWORK_SHUTDOWN: Self = Self::from_secs(20, 120);
    const FORCED_SHUTDOWN: Self = Self::from_secs(2, 10);

    const fn from_secs(idle: u64, total: u64) -> Self {
        Self { idle: Duration::from_secs(idle), total: Duration::from_secs(total) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownLevel {
    /// A signal, the deadline or `gbfleet stop`. Commands that make progress continue.
    Graceful,
    /// A second signal.
    Forced,
}

/// What a git command depends on, and can therefore be blocked by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::repo) enum GitResource {
    Checkout,
    Slot(PathBuf),
    Remote,
    /// Another git process writes its stdin. It is idle while that one works, and reads EOF when that one exits.
    Pipe,
}

struct TimeoutPolicy {
    wall_clock: Option<Duration>,
    deadline: Option<Timestamp>,
    shutdown: Option<ShutdownLevel>,
    /// The resources on which a command has timed out during the shutdown.
    unresponsive: BTreeSet<GitResource>,
}

impl TimeoutPolicy {
    const DEFAULT: Self = Self { wall_clock: None, deadline: None, shutdown: None, unresponsive: BTreeSet::new() };

    fn get_shutdown_level(&self) -> Option<ShutdownLevel> {
        let is_overdue = self.deadline.is_some_and(|deadline| deadline <= Timestamp::now());
        self.shutdown.or(is_overdue.then_some(ShutdownLevel::Graceful))
    }

    fn get_timeouts(&self, resource: &GitResource) -> CommandTimeouts {
        let timeouts = match (self.get_shutdown_level(), resource) {
            (Some(ShutdownLevel::Forced), _) => CommandTimeouts::FORCED_SHUTDOWN,
            (Some(ShutdownLevel::Graceful), GitResource::Remote) => CommandTimeouts::NETWORK_SHUTDOWN,
            // One hung filter blocks every slot, and their timeouts must not add up.
            (Some(ShutdownLevel::Graceful), _) if !self.unresponsive.is_empty() => {
                CommandTimeouts { idle: CommandTimeouts::FORCED_SHUTDOWN.idle, ..CommandTimeouts::LOCAL_SHUTDOWN }
            }
            (Some(ShutdownLevel::Graceful), _) => CommandTimeouts::LOCAL_SHUTDOWN,
            (None, GitResource::Remote) => CommandTimeouts::NETWORK,
            (None, _) => {
                let wall_clock = self.wall_clock.unwrap_or(CommandTimeouts::LOCAL.total);
                CommandTimeouts {
                    idle: wall_clock.clamp(CommandTimeouts::LOCAL_SHUTDOWN.idle, CommandTimeouts::LOCAL.idle),
                    total: wall_clock.max(CommandTimeouts::LOCAL.total),
                }
            }
        };
        if *resource == GitResource::Pipe { CommandTimeouts { idle: timeouts.total, ..timeouts } } else { timeouts }
    }
}

static TIMEOUT_POLICY: Mutex<TimeoutPolicy> = Mutex::new(TimeoutPolicy::DEFAULT);
static RUNNING_GROUPS: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

/// Applies a wave's limits to every git command of this process, until it is dropped.
#[derive(Debug)]
pub struct GitTimeouts(());

impl GitTimeouts {
    /// `wall_clock` is `--child-wall-clock`. A graceful shutdown starts at `deadline`.
    pub fn new(wall_clock: Duration, deadline: Option<Timestamp>) -> Self {
        *lock_mutex(&TIMEOUT_POLICY) =
            TimeoutPolicy { wall_clock: Some(wall_clock), deadline, ..TimeoutPolicy::DEFAULT };
        Self(())
    }

    /// Shortens the timeouts of running and later commands. The level never decreases.
    pub fn begin_shutdown(&self, level: ShutdownLevel) {
        let mut policy = lock_mutex(&TIMEOUT_POLICY);
        policy.shutdown = policy.shutdown.max(Some(level));
    }
}

impl Drop for GitTimeouts {
    fn drop(&mut self) {
        let policy = std::mem::replace(&mut *lock_mutex(&TIMEOUT_POLICY), TimeoutPolicy::DEFAULT);
        // A forced shutdown abandons finalization, whose git processes must not outlive the wave.
        if policy.shutdown == Some(ShutdownLevel::Forced) {
            lock_mutex(&RUNNING_GROUPS).iter().for_each(|&group| _ = killpg(group, Signal::SIGTERM));
        }
    }
}

pub(super) fn get_shutdown_level() -> Option<ShutdownLevel> {
    lock_mutex(&TIMEOUT_POLICY).get_shutdown_level()
}

#[derive(Debug, thiserror::Error)]
pub(in crate::repo) enum GitTimeout {
    #[error("made no progress for {}, and was killed", humantime::format_duration(*.0))]
    Idle(Duration),
    #[error("did not finish within {}, and was killed", humantime::format_duration(*.0))]
    Total(Duration),
    #[error("was not started, because an earlier git command there timed out during the shutdown")]
    Unresponsive,
}

/// Fails if `resource` has already delayed the shutdown, so that retries and fallbacks do not delay it again.
pub(super) fn check_responsive(resource: &GitResource) -> Result<(), GitTimeout> {
    let is_unresponsive = matches!(resource, GitResource::Slot(_) | GitResource::Remote)
        && lock_mutex(&TIMEOUT_POLICY).unresponsive.contains(resource);
    if is_unresponsive { Err(GitTimeout::Unresponsive) } else { Ok(()) }
}

/// Collects the output of `child`, which leads its own process group. On a timeout, kills it and its descendants.
pub(super) fn wait_with_timeout(child: Child, resource: &GitResource) -> Result<io::Result<Output>, GitTimeout> {
    let group = Pid::from_raw(child.id() as i32);
    let (sender, receiver) = mpsc::channel();
    lock_mutex(&RUNNING_GROUPS).insert(group);
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    let result = poll_output(group, resource, &receiver);
    if result.is_err() {
        let process_tree = ProcessTree::from_group(group);
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            process_tree.send_signal(signal);
            let _ = receiver.recv_timeout(KILL_GRACE_PERIOD);
        }
        let mut policy = lock_mutex(&TIMEOUT_POLICY);
        if policy.get_shutdown_level().is_some() {
            policy.unresponsive.insert(resource.clone());
        }
    }
    lock_mutex(&RUNNING_GROUPS).remove(&group);
    result
}

/// Time is counted in polls, so that none elapses while the supervisor is suspended.
fn poll_output(
    group: Pid,
    resource: &GitResource,
    receiver: &mpsc::Receiver<io::Result<Output>>,
) -> Result<io::Result<Output>, GitTimeout> {
    let (mut idle, mut total, mut last_activity) = (Duration::ZERO, Duration::ZERO, ProcessActivity::default());
    let mut is_shutting_down = false;
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok(output) => return Ok(output),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(error) => return Ok(Err(io::Error::other(error))),
        }
        if !is_shutting_down && get_shutdown_level().is_some() {
            (is_shutting_down, idle, total) = (true, Duration::ZERO, Duration::ZERO);
        }
        (idle, total) = (idle + POLL_INTERVAL, total + POLL_INTERVAL);
        // Only git's own programs count as progress: a filter in a busy loop is hung too.
        match ProcessTree::from_group(group).measure_activity("git") {
            Some(activity) if !activity.shows_progress_since(&last_activity) => {}
            activity => (idle, last_activity) = (Duration::ZERO, activity.unwrap_or_default()),
        }
        let timeouts = lock_mutex(&TIMEOUT_POLICY).get_timeouts(resource);
        if total >= timeouts.total {
            return Err(GitTimeout::Total(timeouts.total));
        } else if idle >= timeouts.idle {
            return Err(GitTimeout::Idle(timeouts.idle));
        }
    }
}
