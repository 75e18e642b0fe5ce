//! Follows one job's log files. The keeper's pipes belong to its supervisor, so only its files are read.

use std::{os::unix::fs::FileExt, path::PathBuf};

use crate::{
    child::{KeeperHandle, KeeperSpec, LineBuffer, open_regular_file},
    model::{JobExit, JobLaunch, JobOutcome, JobProgress, OutputParser, Result, SecretFingerprints, Variables},
    repo::Slot,
    util::json_file::read_json,
    vendor,
    view::{StyledLine, Transcript},
};

pub(super) struct LogTail {
    job_directory: PathBuf,
    /// `[stdout, stderr]`, like `lines`.
    offsets: [u64; 2],
    lines: [LineBuffer; 2],
    transcript: Transcript,
}

impl LogTail {
    pub fn new(launch: &JobLaunch, variables: &Variables, fingerprints: &SecretFingerprints, is_raw: bool) -> Self {
        let spec: Option<KeeperSpec> = read_json(&launch.job_directory.join("spec.json"));
        let vendor = spec.and_then(|spec| vendor::find_vendor(&spec.vendor?)).unwrap_or(vendor::EXEC);
        let parser = vendor.create_parser_with_state(variables, &Slot::locate_vendor_state_directory(&launch.worktree));
        let transcript = Transcript::new(parser, fingerprints.clone(), is_raw);
        Self { job_directory: launch.job_directory.clone(), offsets: [0; 2], lines: LineBuffer::new_pair(), transcript }
    }

    pub fn is_alive(&self) -> bool {
        KeeperHandle::from_job_directory(&self.job_directory).is_alive()
    }

    pub fn poll_progress(&mut self) -> JobProgress {
        self.read_new_lines(&mut drop);
        self.transcript.poll_transcript();
        self.transcript.get_progress()
    }

    /// Passes each line written since the last call to `on_line`.
    pub fn read_new_lines(&mut self, on_line: &mut (dyn FnMut(StyledLine) + Send)) {
        let mut buffer = vec![0; 64 << 10];
        for (stream, name) in ["stdout.log", "stderr.log"].into_iter().enumerate() {
            let Ok(file) = open_regular_file(&self.job_directory.join(name)) else { continue };
            while let Ok(length @ 1..) = file.read_at(&mut buffer, self.offsets[stream]) {
                self.offsets[stream] += length as u64;
                self.lines[stream].feed_chunk(&buffer[..length], &mut self.transcript);
                self.transcript.take_lines().into_iter().for_each(&mut *on_line);
            }
        }
    }

    pub fn finish_transcript(mut self, on_line: &mut (dyn FnMut(StyledLine) + Send)) {
        if !self.job_directory.exists() {
            return on_line(StyledLine::faint("── log files were deleted"));
        }
        self.lines.iter_mut().for_each(|lines| lines.flush_last_line(&mut self.transcript));
        let exit = match read_json::<Result<JobExit>>(&self.job_directory.join("exit.json")) {
            Some(Ok(exit)) => exit,
            Some(Err(error)) => JobOutcome::Crashed(error.to_string()).into(),
            None => JobOutcome::Stopped.into(),
        };
        self.transcript.record_exit(&exit);
        self.transcript.take_lines().into_iter().for_each(on_line);
    }
}
