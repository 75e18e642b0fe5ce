//! The keeper process. It owns one child's logs, timers, token limit and process tree.
//!
//! It is a single-threaded `poll` loop. Each iteration reads a bounded amount of output, so heavy output never delays a
//! signal or an exit.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{signal::SigSet, wait::WaitStatus},
};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use super::{
    credential_sync::SYNC_INTERVAL,
    job_files::{EXIT_FILE, LOG_FILES, MESSAGE_FIFO, PROMPT_FILE, SPEC_FILE, TOKEN_LIMIT_FILE, open_regular_file},
    message_pipe::{MessagePipe, SupervisorState},
    output::{BoundedLog, LineBuffer, read_output_tail},
    protocol::{KeeperMessage, KeeperSpec, StopRequest},
    system::{self, SupervisedTree},
};
use crate::{
    model::{Error, JobExit, JobOutcome, JobProgress, OutputParser, PathContext, Result},
    sandbox::{REFUSED_LOG_VARIABLE, restrict_command},
    util::{
        json_file::{read_json, write_json},
        text::truncate_to_line,
    },
};

/// The time from SIGTERM to SIGKILL, and the time that a child may keep running after it has reported its outcome.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The time from SIGTERM to SIGKILL for the processes that a finished child left running.
const ORPHAN_GRACE_PERIOD: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const TRANSCRIPT_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// While stopping, the keeper polls for orphans, since they are reparented to it without a signal.
const ORPHAN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_REFUSED_COMMAND_COUNT: usize = 32;

/// Runs the job in `job_directory` to its end, and writes its exit record there.
pub(crate) fn run_keeper(
    job_directory: &Path,
    create_parser: impl FnOnce(&str) -> Option<Box<dyn OutputParser>>,
) -> Result<()> {
    let spec: KeeperSpec = read_json(&job_directory.join(SPEC_FILE)).ok_or_else(|| {
        Error::internal(format_args!(
            "no valid {SPEC_FILE} in {}; only gbfleet starts a keeper",
            job_directory.display()
        ))
    })?;
    let parser = spec.vendor.as_deref().and_then(create_parser);
    let record = Keeper::start_child(job_directory, spec, parser).map(Keeper::run_until_exit);
    write_json(&job_directory.join(EXIT_FILE), &record)
}

struct OutputStream {
    /// `None` after end-of-file.
    pipe: Option<PipeReader>,
    log: BoundedLog,
    lines: LineBuffer,
}

/// When each action is next due.
#[derive(Default)]
struct KeeperTimers {
    progress_at: Option<Instant>,
    silence_at: Option<Instant>,
    credential_sync_at: Option<Instant>,
    /// The child has reported its outcome, and is stopped if it is still running at this time.
    linger_until: Option<Instant>,
    /// Set once the tree is being stopped.
    kill_at: Option<Instant>,
}

struct Keeper {
    job_directory: PathBuf,
    spec: KeeperSpec,
    tree: SupervisedTree,
    /// Becomes readable on each signal.
    signal_pipe: UnixStream,
    has_stop_signal: Arc<AtomicBool>,
    control_pipe: File,
    messages: MessagePipe,
    /// Stdout, then stderr.
    outputs: [OutputStream; 2],
    parser: Option<Box<dyn OutputParser>>,
    started_at: Instant,
    timers: KeeperTimers,
    /// Why the keeper stopped the child, if it did.
    forced_outcome: Option<JobOutcome>,
}

impl Keeper {
    fn start_child(job_directory: &Path, mut spec: KeeperSpec, parser: Option<Box<dyn OutputParser>>) -> Result<Self> {
        system::become_subreaper(c"gbfleet-keeper").with_path(job_directory)?;
        let (signal_pipe, has_stop_signal) = install_signal_handlers().with_path(job_directory)?;
        let create_stream = |log_file: &str, lines: LineBuffer| -> Result<(OutputStream, PipeWriter)> {
            let (reader, writer) = io::pipe().with_path(job_directory)?;
            let log = BoundedLog::create_file(&job_directory.join(log_file))?;
            Ok((OutputStream { pipe: Some(reader), log, lines }, writer))
        };
        let [stdout_lines, stderr_lines] = LineBuffer::new_pair();
        let (stdout, stdout_writer) = create_stream(LOG_FILES[0], stdout_lines)?;
        let (stderr, mut stderr_writer) = create_stream(LOG_FILES[1], stderr_lines)?;
        if parser.is_none() {
            // A check's stdout and stderr share one pipe, which preserves their order.
            stderr_writer = stdout_writer.try_clone().with_path(job_directory)?;
        }
        let (program, arguments) =
            spec.command.split_first().ok_or_else(|| Error::internal("the keeper's spec has no command"))?;
        let (mut command, prompt_path) = (Command::new(program), job_directory.join(PROMPT_FILE));
        command.args(arguments).current_dir(&spec.directory).env("PWD", &spec.directory);
        command.stdin(File::open(&prompt_path).with_path(&prompt_path)?).stdout(stdout_writer).stderr(stderr_writer);
        let duplicate = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from).with_path(job_directory);
        let (control_pipe, message_writer) = (duplicate(io::stdin().as_fd())?, duplicate(io::stdout().as_fd())?);
        if let Some(policy) = &mut spec.filesystem_policy {
            // Opening `/dev/stdin` opens the file again.
            policy.add_readable(prompt_path);
            restrict_command(&mut command, policy).with_path(job_directory)?;
        }
        // A user with no login file authenticates with a key.
        spec.credential_sync.take_if(|sync| sync.sync_files().is_err() && !sync.has_user_file());
        let tree = SupervisedTree::spawn_root(command).map_err(|error| {
            Error::config(
                format_args!("{program} could not be started: {error}"),
                "Run it manually to diagnose the failure",
            )
        })?;
        let started_at = Instant::now();
        let timers = KeeperTimers {
            silence_at: started_at.checked_add(spec.silence_timeout),
            credential_sync_at: spec.credential_sync.is_some().then_some(started_at),
            ..KeeperTimers::default()
        };
        Ok(Self {
            job_directory: job_directory.to_owned(),
            spec,
            tree,
            signal_pipe,
            has_stop_signal,
            control_pipe,
            messages: MessagePipe::new(message_writer, job_directory.join(MESSAGE_FIFO)),
            outputs: [stdout, stderr],
            parser,
            started_at,
            timers,
            forced_outcome: None,
        })
    }

    fn run_until_exit(mut self) -> JobExit {
        while self.tree.reap_children() {
            let now = Instant::now();
            self.handle_timers(now);
            let KeeperTimers { progress_at, silence_at, credential_sync_at, linger_until, kill_at } = self.timers;
            let phase_timers = match kill_at {
                Some(_) => [Some(now + ORPHAN_POLL_INTERVAL), None, None],
                None => [Some(self.get_time_limit(now).0), linger_until, silence_at],
            };
            let wake_at = phase_timers.into_iter().chain([progress_at, credential_sync_at]).flatten().min();
            self.poll_descriptors(wake_at.map_or(Duration::MAX, |at| at.saturating_duration_since(now)));
        }
        // A process outside the tree may hold a pipe open, so this reads only the output that is already there.
        let drain_deadline = Instant::now() + ORPHAN_GRACE_PERIOD;
        while self.poll_descriptors(Duration::ZERO) && Instant::now() < drain_deadline {}
        self.create_exit_record()
    }

    /// The earlier of the wall clock limit and the wave's deadline, with the outcome of reaching it.
    fn get_time_limit(&self, now: Instant) -> (Instant, JobOutcome) {
        let wall_clock = (self.started_at + self.spec.wall_clock, JobOutcome::TimedOut);
        let remaining = |deadline: Timestamp| deadline.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        let deadline = self.spec.deadline.map(|deadline| (now + remaining(deadline), JobOutcome::Stopped));
        deadline.filter(|(at, _)| *at < wall_clock.0).unwrap_or(wall_clock)
    }

    fn handle_timers(&mut self, now: Instant) {
        let take_if_due = |timer: &mut Option<Instant>| timer.take_if(|at| *at <= now).is_some();
        if take_if_due(&mut self.timers.progress_at) {
            self.update_progress(now);
        }
        if take_if_due(&mut self.timers.credential_sync_at) {
            self.sync_credentials();
            self.timers.credential_sync_at = Some(now + SYNC_INTERVAL);
        }
        if take_if_due(&mut self.timers.silence_at) {
            let _ = self.messages.send_message(&KeeperMessage::Silence(self.spec.silence_timeout));
        }
        let (time_limit, outcome) = self.get_time_limit(now);
        if self.tree.status().is_some() {
            self.timers.kill_at.get_or_insert(now + ORPHAN_GRACE_PERIOD);
        } else if time_limit <= now {
            self.stop_child(outcome, STOP_GRACE_PERIOD);
        } else if self.has_stop_signal.load(Ordering::Relaxed) {
            self.stop_child(JobOutcome::Stopped, STOP_GRACE_PERIOD);
        } else if self.timers.linger_until.is_some_and(|until| until <= now) {
            self.stop_child(JobOutcome::Stopped, ORPHAN_GRACE_PERIOD);
        }
        if let Some(kill_at) = self.timers.kill_at {
            self.tree.signal_processes(kill_at <= now);
        }
    }

    /// The next call retries after a failure.
    fn sync_credentials(&mut self) {
        self.spec.credential_sync.iter_mut().for_each(|sync| _ = sync.sync_files());
    }

    fn stop_child(&mut self, outcome: JobOutcome, grace_period: Duration) {
        if self.tree.status().is_none() {
            self.forced_outcome.get_or_insert(outcome);
        }
        schedule_earliest(&mut self.timers.kill_at, Instant::now() + grace_period);
    }

    /// Waits up to `timeout` for a signal, a stop request or output. Returns whether more output may be pending.
    fn poll_descriptors(&mut self, timeout: Duration) -> bool {
        let [stdout, stderr] = self.outputs.each_ref().map(|output| output.pipe.as_ref().map(AsFd::as_fd));
        let descriptors = [Some(self.signal_pipe.as_fd()), Some(self.control_pipe.as_fd()), stdout, stderr];
        let mut poll_fds: Vec<_> = descriptors.iter().flatten().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // Rounded up, so that the loop does not spin for the last fraction of a millisecond.
        let timeout_millis = timeout.as_nanos().div_ceil(1_000_000);
        if poll(&mut poll_fds, PollTimeout::try_from(timeout_millis).unwrap_or(PollTimeout::MAX)).is_err() {
            return true;
        }
        let mut readiness = poll_fds.iter().map(|poll_fd| poll_fd.any().unwrap_or(true));
        let [has_signal, has_request, has_output @ ..] =
            descriptors.map(|fd| fd.is_some() && readiness.next() == Some(true));
        let mut buffer = [0; 64 << 10];
        if has_signal {
            let _ = self.signal_pipe.read(&mut buffer);
        }
        if has_request {
            let length = self.control_pipe.read(&mut buffer).unwrap_or(0);
            buffer[..length].iter().for_each(|&request| self.handle_stop_request(request));
        }
        for stream_index in (0..has_output.len()).filter(|&index| has_output[index]) {
            self.read_output(stream_index, &mut buffer);
        }
        has_output.contains(&true)
    }

    fn handle_stop_request(&mut self, request: u8) {
        match request {
            _ if request == StopRequest::Stop as u8 => self.stop_child(JobOutcome::Stopped, STOP_GRACE_PERIOD),
            _ if request == StopRequest::Cancel as u8 => self.stop_child(JobOutcome::Cancelled, STOP_GRACE_PERIOD),
            _ if request == StopRequest::Kill as u8 => self.stop_child(JobOutcome::Stopped, Duration::ZERO),
            _ => {
                self.messages.reset_progress();
                self.timers.progress_at = Some(Instant::now());
            }
        }
    }

    fn read_output(&mut self, stream_index: usize, buffer: &mut [u8]) {
        let output = &mut self.outputs[stream_index];
        let chunk = match output.pipe.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(length @ 1..)) => &buffer[..length],
            Some(Err(error)) if error.kind() == io::ErrorKind::Interrupted => return,
            _ => return output.pipe = None,
        };
        output.log.append_chunk(chunk);
        let now = Instant::now();
        self.timers.silence_at = now.checked_add(self.spec.silence_timeout);
        if let Some(parser) = &mut self.parser {
            output.lines.feed_chunk(chunk, parser.as_mut());
            schedule_earliest(&mut self.timers.progress_at, now + PROGRESS_INTERVAL);
        }
    }

    fn update_progress(&mut self, now: Instant) {
        let Some(parser) = &mut self.parser else { return };
        self.timers.progress_at = parser.poll_transcript().then_some(now + TRANSCRIPT_POLL_INTERVAL);
        parser.advance_clock(Timestamp::now());
        let mut progress = parser.get_progress();
        progress.outcome.take_if(|_| parser.may_recover());
        let linger_until = self.timers.linger_until.unwrap_or(now + STOP_GRACE_PERIOD);
        self.timers.linger_until = progress.outcome.is_some().then_some(linger_until);
        // Only a provider error is urgent, and a message must fit in one atomic write to a pipe.
        progress.outcome.take_if(|outcome| !matches!(outcome, JobOutcome::Refused(_)));
        if let Some(JobOutcome::Refused(error)) = &mut progress.outcome {
            error.message = truncate_to_line(&error.message, 500);
            self.stop_child(JobOutcome::Refused(error.clone()), ORPHAN_GRACE_PERIOD);
        }
        match self.messages.publish_progress(&progress, now) {
            // The supervisor enforces the wave's total instead of this job's limit.
            SupervisorState::Reading { recheck_at } => {
                recheck_at.into_iter().for_each(|at| schedule_earliest(&mut self.timers.progress_at, at));
            }
            SupervisorState::DeadOrSuspended => {
                if progress.usage.is_some_and(|usage| self.has_reached_token_limit(usage.sum_tokens())) {
                    self.stop_child(JobOutcome::TokenLimitExceeded, STOP_GRACE_PERIOD);
                }
            }
        }
    }

    fn has_reached_token_limit(&self, token_count: u64) -> bool {
        let token_limit = read_json(&self.job_directory.join(TOKEN_LIMIT_FILE)).or(self.spec.token_limit);
        token_limit.is_some_and(|limit| token_count >= limit)
    }

    fn create_exit_record(mut self) -> JobExit {
        self.sync_credentials();
        let mut progress = JobProgress::default();
        if let Some(parser) = &mut self.parser {
            self.outputs.iter_mut().for_each(|output| output.lines.flush_last_line(parser.as_mut()));
            parser.poll_transcript();
            progress = parser.get_progress();
        }
        self.outputs.iter_mut().for_each(|output| output.log.join_tail_files());
        let mut outcome = match (progress.outcome, self.forced_outcome.take()) {
            // A CLI that is stopped may report that as its own failure.
            (None | Some(JobOutcome::Crashed(_)), Some(forced_outcome)) => forced_outcome,
            (Some(reported_outcome), _) => reported_outcome,
            (None, None) => self.infer_outcome(),
        };
        if let (JobOutcome::Crashed(output), Some(policy), Some(_)) =
            (&mut outcome, &self.spec.filesystem_policy, &self.parser)
        {
            output.extend(policy.explain_denial(output).map(|hint| format!("\n({hint})")));
        }
        let status = match self.tree.status() {
            Some(WaitStatus::Exited(_, code)) => Some(code),
            Some(WaitStatus::Signaled(_, signal, _)) => Some(-(signal as i32)),
            _ => None,
        };
        let JobProgress { usage, cost_usd, turns, warning, .. } = progress;
        JobExit { outcome, status, usage, cost_usd, turns, warning, refused_commands: take_refused_commands() }
    }

    /// The outcome of a child that reported none and was not stopped.
    fn infer_outcome(&self) -> JobOutcome {
        let suffix = match self.tree.status() {
            Some(WaitStatus::Exited(_, 0)) => {
                match self.parser.as_ref().map_or(Some(String::new()), |parser| parser.get_final_message()) {
                    Some(message) => return JobOutcome::Completed(message),
                    None => "\n(exit status 0, with no result)".into(),
                }
            }
            Some(WaitStatus::Exited(_, code)) => format!("\n(exit status {code})"),
            Some(WaitStatus::Signaled(_, signal, _)) => format!("\n(killed by {signal})"),
            _ => String::new(),
        };
        JobOutcome::Crashed(read_output_tail(&self.job_directory) + &suffix)
    }
}

/// Returns a socket that becomes readable on each signal, and a flag that each termination signal sets.
fn install_signal_handlers() -> io::Result<(UnixStream, Arc<AtomicBool>)> {
    let (has_stop_signal, (reader, writer)) = (Arc::<AtomicBool>::default(), UnixStream::pair()?);
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGCHLD] {
        if signal != SIGCHLD {
            signal_hook::flag::register(signal, Arc::clone(&has_stop_signal))?;
        }
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    // A signal that the reaper forwarded before the handlers were installed has been pending until now.
    SigSet::empty().thread_set_mask()?;
    Ok((reader, has_stop_signal))
}

/// Sets `timer` to `due_at`, unless it is due earlier.
fn schedule_earliest(timer: &mut Option<Instant>, due_at: Instant) {
    *timer = Some(timer.map_or(due_at, |at| at.min(due_at)));
}

/// Reads and deletes the list of commands that stubs refused to run.
fn take_refused_commands() -> Vec<String> {
    let Some(path) = std::env::var_os(REFUSED_LOG_VARIABLE) else { return Vec::new() };
    let mut text = String::new();
    let _ = open_regular_file(Path::new(&path)).and_then(|file| file.take(64 << 10).read_to_string(&mut text));
    let names: BTreeSet<String> = text.lines().map(|name| truncate_to_line(name, 64)).collect();
    let _ = fs::remove_file(path);
    names.into_iter().take(MAX_REFUSED_COMMAND_COUNT).collect()
}
