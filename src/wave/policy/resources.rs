//! Whether the machine has the memory and disk space for another job.

use std::{path::Path, time::Duration};

use crate::model::{Error, ErrorKind, Result};

const MIB: u64 = 1 << 20;
const JOB_MEMORY_BYTES: u64 = 700 * MIB;
/// An eighth of all memory stays free, up to this amount.
const MAX_RESERVED_MEMORY_BYTES: u64 = 2048 * MIB;
/// A job has not allocated its memory this soon after its start, so it is charged `STARTING_JOB_BYTES`.
const JOB_STARTUP_DURATION: Duration = Duration::from_secs(10);
const STARTING_JOB_BYTES: u64 = 256 * MIB;
/// A tenth of a disk stays free, up to this amount.
const MAX_RESERVED_DISK_BYTES: u64 = 1024 * MIB;
const MIN_FREE_INODE_COUNT: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryUsage {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskUsage {
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// `None` if the file system has no fixed number of inodes.
    pub free_inode_count: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum DiskThreshold {
    /// The space that a job needs to start.
    JobStart,
    /// 1/32 of the `JobStart` threshold. Below it, a failure may be caused by the disk, and a file may be truncated.
    Full,
}

impl DiskUsage {
    /// Fails if the disk of `path` is below `threshold`.
    pub fn check_threshold(self, path: &Path, threshold: DiskThreshold) -> Result<()> {
        let required_bytes = (self.total_bytes / 10).min(MAX_RESERVED_DISK_BYTES);
        let min_bytes = match threshold {
            DiskThreshold::JobStart => required_bytes,
            DiskThreshold::Full => required_bytes / 32,
        };
        let shortage = if self.free_bytes < min_bytes {
            format!("has {} MiB free, and a job needs {} MiB", self.free_bytes / MIB, required_bytes / MIB)
        } else if self.free_inode_count.is_some_and(|count| count < MIN_FREE_INODE_COUNT) {
            format!("has fewer than {MIN_FREE_INODE_COUNT} free inodes")
        } else {
            return Ok(());
        };
        let hint = "Free disk space, for example with `gbfleet gc`, then run again";
        Err(Error::new(ErrorKind::DiskFull, format_args!("the disk of {} {shortage}", path.display()), hint))
    }
}

#[derive(Debug)]
pub(crate) struct JobLoad {
    /// The time since each running job was admitted.
    pub job_ages: Vec<Duration>,
    pub memory: Option<MemoryUsage>,
    pub disk_error: Option<Error>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Granted,
    /// The job must wait for a running job to release memory or disk space. The value is the reason.
    Deferred(String),
    Denied(Error),
}

/// `required_memory_bytes` is `--headroom`.
pub(crate) fn decide_admission(load: JobLoad, required_memory_bytes: Option<u64>) -> Admission {
    let memory = match (load.disk_error, load.memory) {
        (Some(error), _) if load.job_ages.is_empty() => return Admission::Denied(error),
        (Some(error), _) => return Admission::Deferred(error.message),
        (None, Some(memory)) if !load.job_ages.is_empty() => memory,
        // The first job always starts, or a small machine would never run one.
        (None, _) => return Admission::Granted,
    };
    let required_bytes =
        required_memory_bytes.unwrap_or(JOB_MEMORY_BYTES + MAX_RESERVED_MEMORY_BYTES.min(memory.total_bytes / 8));
    let starting_count = load.job_ages.iter().filter(|&&age| age < JOB_STARTUP_DURATION).count() as u64;
    let free_bytes = memory.free_bytes.saturating_sub(starting_count * STARTING_JOB_BYTES);
    if free_bytes >= required_bytes {
        return Admission::Granted;
    }
    let (free, required) = (free_bytes / MIB, required_bytes / MIB);
    Admission::Deferred(format!("{free} MiB of memory is free, and a further job needs {required} MiB (--headroom)"))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn decide_with_1024_mib_free(job_ages: &[Duration], disk_error: Option<Error>, required_mib: u64) -> Admission {
        let memory = Some(MemoryUsage { free_bytes: 1024 * MIB, total_bytes: 4096 * MIB });
        decide_admission(JobLoad { job_ages: job_ages.into(), memory, disk_error }, Some(required_mib * MIB))
    }

    #[test]
    fn first_job_is_admitted_without_enough_memory() {
        assert_eq!(decide_with_1024_mib_free(&[], None, 2048), Admission::Granted);
    }

    #[test]
    fn starting_job_is_charged_memory() {
        assert_eq!(decide_with_1024_mib_free(&[JOB_STARTUP_DURATION], None, 1024), Admission::Granted);
        assert_matches!(decide_with_1024_mib_free(&[Duration::ZERO], None, 1024), Admission::Deferred(_));
    }

    #[test]
    fn full_disk_is_an_error_only_if_no_job_runs() {
        let disk_error = Some(Error::disk_full("no space"));
        assert_matches!(decide_with_1024_mib_free(&[], disk_error.clone(), 0), Admission::Denied(_));
        assert_matches!(decide_with_1024_mib_free(&[Duration::ZERO], disk_error, 0), Admission::Deferred(_));
    }
}
