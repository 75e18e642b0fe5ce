//! The supervisor's side of a keeper.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use nix::sys::stat::Mode;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
    sync::watch,
};
use tracing::debug;

use super::{
    job_files::{
        CONTROL_FIFO, EXIT_FILE, MESSAGE_FIFO, PROMPT_FILE, SPEC_FILE, open_fifo_reader, open_fifo_writer, remove_fifos,
    },
    output::replay_logs,
    protocol::{JOB_MARKER_VARIABLE, KEEPER_SUBCOMMAND, KeeperMessage, KeeperSpec, REAPER_SUBCOMMAND, StopRequest},
    system,
};
use crate::{
    model::{JobExit, JobOutcome, OutputParser, PathContext, Result},
    sandbox::SandboxPolicy,
    util::json_file::{read_json, write_json},
};

/// A job directory, whose keeper may be running.
#[derive(Debug)]
pub(crate) struct KeeperHandle {
    job_directory: PathBuf,
    /// The reaper, or on macOS the keeper, if this process started it and so must wait for it.
    process: Option<Child>,
    /// Without a reader on the message FIFO, the keeper would conclude that it has no supervisor.
    _message_reader: Option<File>,
}

impl KeeperHandle {
    /// The keeper gets the variables of `policy`, and confines its child according to `spec`.
    pub fn start_keeper(job_directory: &Path, spec: &KeeperSpec, prompt: &str, policy: &SandboxPolicy) -> Result<Self> {
        fs::create_dir_all(job_directory).with_path(job_directory)?;
        // An earlier job's exit record in this directory must not be read as this job's.
        let _ = fs::remove_file(job_directory.join(EXIT_FILE));
        write_json(&job_directory.join(SPEC_FILE), spec)?;
        fs::write(job_directory.join(PROMPT_FILE), prompt).with_path(job_directory)?;
        Self::spawn_process(job_directory, policy).inspect_err(|_| remove_fifos(job_directory))
    }

    fn spawn_process(job_directory: &Path, policy: &SandboxPolicy) -> Result<Self> {
        // The FIFOs are opened before the keeper starts, so that a starting keeper never appears dead.
        let [control_path, message_path] = [CONTROL_FIFO, MESSAGE_FIFO].map(|name| job_directory.join(name));
        for path in [&control_path, &message_path] {
            nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR).map_err(io::Error::from).with_path(path)?;
        }
        let control_pipe = File::options().read(true).write(true).open(&control_path).with_path(&control_path)?;
        let message_reader = open_fifo_reader(&message_path).with_path(&message_path)?;
        let message_writer = open_fifo_writer(&message_path).with_path(&message_path)?;
        let program = system::get_own_executable().with_path(Path::new("gbfleet"))?;
        let mut command = Command::new(&program);
        policy.apply_variables(&mut command);
        if cfg!(target_os = "linux") {
            command.arg0(REAPER_SUBCOMMAND).arg(REAPER_SUBCOMMAND);
        } else {
            command.arg0("gbfleet").arg(KEEPER_SUBCOMMAND).arg(job_directory);
        }
        command.env(JOB_MARKER_VARIABLE, job_directory).current_dir(job_directory);
        let process =
            command.stdin(control_pipe).stdout(message_writer).stderr(Stdio::null()).spawn().with_path(&program)?;
        debug!(pid = process.id(), job_directory = %job_directory.display(), "started keeper");
        Ok(Self {
            job_directory: job_directory.to_owned(),
            process: Some(process),
            _message_reader: Some(message_reader),
        })
    }

    /// The handle of a job that another process started.
    pub fn from_job_directory(job_directory: &Path) -> Self {
        Self { job_directory: job_directory.to_owned(), process: None, _message_reader: None }
    }

    /// The id of the job's root process. It is only displayed, never signalled.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    pub fn is_alive(&self) -> bool {
        self.open_control_pipe().is_ok()
    }

    /// Waits until the keeper exits. Meanwhile forwards `stop_request` to it, and its messages to `on_message`.
    pub async fn follow_job(
        &self,
        mut stop_request: watch::Receiver<StopRequest>,
        mut on_message: impl FnMut(KeeperMessage),
    ) -> Result<()> {
        let Some(pipe) = self.open_message_pipe().with_path(&self.job_directory)? else { return Ok(()) };
        let mut lines = BufReader::new(pipe).split(b'\n');
        // `StopRequest::Run` makes the keeper repeat its progress, which an adopting supervisor needs.
        stop_request.mark_changed();
        loop {
            tokio::select! {
                Ok(()) = stop_request.changed() => self.send_stop_request(*stop_request.borrow_and_update()),
                line = lines.next_segment() => match line.with_path(&self.job_directory)? {
                    Some(line) => serde_json::from_slice(&line).into_iter().for_each(&mut on_message),
                    None => return Ok(()),
                },
            }
        }
    }

    /// `None` if the keeper has exited.
    fn open_message_pipe(&self) -> io::Result<Option<pipe::Receiver>> {
        let mut file = match open_fifo_reader(&self.job_directory.join(MESSAGE_FIFO)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        // A FIFO that had no writer when it was opened never polls as closed, so a read must detect that. Each message
        // starts with a newline, so the read consumes no data.
        match file.read(&mut [0]) {
            Ok(0) => Ok(None),
            _ => pipe::Receiver::from_file(file).map(Some),
        }
    }

    /// Fails if the keeper has exited.
    fn open_control_pipe(&self) -> io::Result<File> {
        open_fifo_writer(&self.job_directory.join(CONTROL_FIFO))
    }

    /// Has no effect if the keeper has exited.
    pub fn send_stop_request(&self, request: StopRequest) {
        if let Err(error) = self.open_control_pipe().and_then(|mut pipe| pipe.write_all(&[request as u8])) {
            debug!(?request, %error, "keeper did not receive the request");
        }
    }

    /// Reads the exit record of a keeper that has exited. No process of the job is alive afterwards.
    /// The inner error means that the child could not be started.
    pub fn collect_exit(
        self,
        create_parser: impl FnOnce(&str) -> Option<Box<dyn OutputParser>>,
    ) -> Result<Result<JobExit>> {
        let job_directory = &self.job_directory;
        if let Some(mut process) = self.process {
            process.wait().with_path(job_directory)?;
        }
        remove_fifos(job_directory);
        if let Some(record) = read_json(&job_directory.join(EXIT_FILE)) {
            return Ok(record);
        }
        // The keeper was killed. Its processes survive if the reaper was killed too, and only the logs have the usage.
        debug!(job_directory = %job_directory.display(), "keeper left no exit record");
        system::kill_marked_processes(JOB_MARKER_VARIABLE, job_directory)?;
        let spec: Option<KeeperSpec> = read_json(&job_directory.join(SPEC_FILE));
        let parser = spec.and_then(|spec| create_parser(&spec.vendor?));
        let progress = parser.map_or_default(|parser| replay_logs(job_directory, parser));
        let exit = progress.outcome.unwrap_or(JobOutcome::Stopped).into();
        Ok(Ok(JobExit { usage: progress.usage, cost_usd: progress.cost_usd, ..exit }))
    }
}
