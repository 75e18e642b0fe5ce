//! Measures and signals a process group together with its descendants, through `/proc`.
//!
//! Without `/proc` only the group is signalled, and its activity is unknown.

use std::{collections::BTreeSet, fs};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

/// Less activity than this can be a poll loop or a keep-alive packet.
const MIN_PROGRESS_TICKS: u64 = 5;
const MIN_PROGRESS_BYTES: u64 = 1024;

/// The fields of `/proc/PID/stat` that gbfleet uses.
#[derive(Debug)]
pub(super) struct ProcessInfo {
    pub(super) pid: Pid,
    pub(super) parent: Pid,
    group: Pid,
    name: String,
    is_in_disk_wait: bool,
    cpu_ticks: u64,
    /// With `pid`, it identifies the process even after that id is reused.
    start_ticks: u64,
}

impl ProcessInfo {
    /// `None` if the process has exited.
    fn read_stat(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        // Index 0 is field 3 of proc_pid_stat(5).
        let fields: Vec<&str> = fields.split_whitespace().collect();
        let state = *fields.first().filter(|state| **state != "Z")?;
        let parse_pid = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
        let parse_ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: parse_pid(1)?,
            group: parse_pid(2)?,
            name: name.to_owned(),
            is_in_disk_wait: state == "D",
            cpu_ticks: parse_ticks(11)? + parse_ticks(12)?,
            start_ticks: parse_ticks(19)?,
        })
    }

    /// Bytes read and written so far, on pipes too.
    fn read_io_byte_count(&self) -> u64 {
        let counters = fs::read_to_string(format!("/proc/{}/io", self.pid)).unwrap_or_default();
        let values = counters.lines().filter_map(|line| line.strip_prefix("rchar: ").or(line.strip_prefix("wchar: ")));
        values.filter_map(|value| value.parse::<u64>().ok()).sum()
    }
}

/// Every live process.
pub(super) fn list_processes() -> impl Iterator<Item = ProcessInfo> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| ProcessInfo::read_stat(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

/// Adds to `pids` their descendants among `processes`.
pub(super) fn add_descendants(pids: &mut BTreeSet<Pid>, processes: &[ProcessInfo]) {
    while let Some(child) = processes.iter().find(|it| pids.contains(&it.parent) && !pids.contains(&it.pid)) {
        pids.insert(child.pid);
    }
}

/// A snapshot of a process group and its descendants.
#[derive(Debug)]
pub(crate) struct ProcessTree {
    group: Pid,
    members: Vec<ProcessInfo>,
}

impl ProcessTree {
    pub fn from_group(group: Pid) -> Self {
        let mut members: Vec<ProcessInfo> = list_processes().collect();
        let mut pids = members.iter().filter(|it| it.group == group).map(|it| it.pid).collect();
        add_descendants(&mut pids, &members);
        members.retain(|it| pids.contains(&it.pid));
        Self { group, members }
    }

    /// Signals the group, and those members of the snapshot that have left it and still run.
    pub fn send_signal(&self, signal: Signal) {
        let _ = killpg(self.group, signal);
        for member in self.members.iter().filter(|it| it.group != self.group) {
            if ProcessInfo::read_stat(member.pid).is_some_and(|current| current.start_ticks == member.start_ticks) {
                let _ = kill(member.pid, signal);
            }
        }
    }

    /// Sums the members whose name starts with `name_prefix`. `None` without `/proc`.
    pub fn measure_activity(&self, name_prefix: &str) -> Option<ProcessActivity> {
        ProcessInfo::read_stat(Pid::this())?;
        let mut activity = ProcessActivity::default();
        for member in self.members.iter().filter(|it| it.name.starts_with(name_prefix)) {
            activity.cpu_ticks += member.cpu_ticks;
            activity.io_byte_count += member.read_io_byte_count();
            activity.is_in_disk_wait |= member.is_in_disk_wait;
        }
        Some(activity)
    }
}

/// Cumulative resource use of some processes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ProcessActivity {
    cpu_ticks: u64,
    io_byte_count: u64,
    is_in_disk_wait: bool,
}

impl ProcessActivity {
    /// A counter decreases when a process exits, which is progress too.
    pub fn shows_progress_since(&self, earlier: &Self) -> bool {
        self.is_in_disk_wait
            || self.cpu_ticks.abs_diff(earlier.cpu_ticks) >= MIN_PROGRESS_TICKS
            || self.io_byte_count.abs_diff(earlier.io_byte_count) >= MIN_PROGRESS_BYTES
    }
}
