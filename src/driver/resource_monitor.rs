//! Measures free memory and disk space, and delays jobs until `wave::policy` admits them.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tokio::sync::watch;

use crate::{
    child::StopRequest,
    model::{NotStartedReason, Result},
    util::mutex::lock_mutex,
    wave::policy::{Admission, DiskThreshold, DiskUsage, JobLoad, MemoryUsage, decide_admission},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct ResourceMonitor {
    /// `--headroom`.
    required_memory_bytes: Option<u64>,
    /// The workspace and the git directory.
    disks: [PathBuf; 2],
    /// The admission time of each running job.
    running_jobs: Mutex<Vec<Weak<Instant>>>,
}

/// Counts a job as running until it is dropped.
pub(super) type AdmissionGuard = Arc<Instant>;

impl ResourceMonitor {
    pub fn new(required_memory_bytes: Option<u64>, disks: [PathBuf; 2]) -> Self {
        Self { required_memory_bytes, disks, running_jobs: Mutex::default() }
    }

    /// Calls `on_wait` with the reason if the job is not admitted immediately.
    pub(super) async fn wait_for_admission(
        &self,
        stop_request: &watch::Receiver<StopRequest>,
        on_wait: impl FnOnce(String),
    ) -> Result<AdmissionGuard, NotStartedReason> {
        let mut on_wait = Some(on_wait);
        while *stop_request.borrow() == StopRequest::Run {
            let guard = Arc::new(Instant::now());
            match self.request_admission(&guard) {
                Admission::Granted => return Ok(guard),
                Admission::Denied(error) => return Err(NotStartedReason::Failed(error)),
                Admission::Deferred(reason) => on_wait.take().map_or((), |on_wait| on_wait(reason)),
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(NotStartedReason::Stopped)
    }

    fn request_admission(&self, guard: &AdmissionGuard) -> Admission {
        let mut running_jobs = lock_mutex(&self.running_jobs);
        running_jobs.retain(|job| job.strong_count() > 0);
        let load = JobLoad {
            job_ages: running_jobs.iter().filter_map(Weak::upgrade).map(|admitted_at| admitted_at.elapsed()).collect(),
            memory: if running_jobs.is_empty() { None } else { read_memory_usage() },
            disk_error: self.check_disks().err(),
        };
        let admission = decide_admission(load, self.required_memory_bytes);
        if admission == Admission::Granted {
            running_jobs.push(Arc::downgrade(guard));
        }
        admission
    }

    /// Fails if a disk has too little space to start a job.
    pub fn check_disks(&self) -> Result<()> {
        self.check_threshold(DiskThreshold::JobStart)
    }

    pub(super) fn check_not_full(&self) -> Result<()> {
        self.check_threshold(DiskThreshold::Full)
    }

    fn check_threshold(&self, threshold: DiskThreshold) -> Result<()> {
        let check_disk =
            |path: &PathBuf| read_disk_usage(path).map_or(Ok(()), |it| it.check_threshold(path, threshold));
        self.disks.iter().try_for_each(check_disk)
    }
}

/// Takes a container's memory limit into account.
pub(crate) fn read_memory_usage() -> Option<MemoryUsage> {
    let refresh = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(refresh).ok()?;
    let mut usage = MemoryUsage { free_bytes: system.available_memory(), total_bytes: system.total_memory() };
    if let Some(limit) = system.cgroup_limits().filter(|limit| limit.total_memory < usage.total_bytes) {
        let free_bytes = limit.total_memory.saturating_sub(limit.rss).min(usage.free_bytes);
        usage = MemoryUsage { free_bytes, total_bytes: limit.total_memory };
    }
    (usage.total_bytes > 0).then_some(usage)
}

/// `None` if the file system reports no size, as some network file systems do.
fn read_disk_usage(path: &Path) -> Option<DiskUsage> {
    let disk = path.ancestors().find_map(|path| nix::sys::statvfs::statvfs(path).ok())?;
    // The widths of these fields differ between systems.
    let multiply = |count: u128, size: u128| u64::try_from(count * size).unwrap_or(u64::MAX);
    (disk.blocks() > 0).then(|| DiskUsage {
        free_bytes: multiply(disk.blocks_available().into(), disk.fragment_size().into()),
        total_bytes: multiply(disk.blocks().into(), disk.fragment_size().into()),
        free_inode_count: (disk.files() > 0).then(|| multiply(disk.files_available().into(), 1)),
    })
}
