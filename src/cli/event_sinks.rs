//! `--events` and `--notify`: publishes journal entries to a file, a command or a webhook.

use std::{
    fs::File,
    io::{Seek, Write},
    os::unix::{
        fs::{FileTypeExt, OpenOptionsExt},
        process::CommandExt,
    },
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use clap::Args;
use jiff::Timestamp;
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{
    blocked_output,
    output::{format_json_line, print_error, write_stderr},
    process::block_on,
};
use crate::{
    child,
    model::{Error, ErrorKind, ExitReason, HealthState, JournalEntry, OWN_SECRET_VARIABLES, Result, Variables},
    util::{http, mutex::lock_mutex, text::truncate_to_line},
    view::{self, OutputQueue},
};

/// An alternative to `--notify`, because a webhook URL is a secret and other users can read process arguments.
pub(super) const NOTIFY_VARIABLE: &str = "GBFLEET_NOTIFY";
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Args)]
pub(super) struct EventSinkOptions {
    /// Append each journal entry to this file as one line of JSON
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Command to run, or URL to POST to, when an item is parked, a provider hits a limit or the wave ends [default: $GBFLEET_NOTIFY]
    #[arg(long, value_name = "CMD|URL")]
    notify: Option<SecretString>,
}

impl EventSinkOptions {
    pub fn has_webhook(&self) -> bool {
        self.notify.as_ref().is_some_and(|target| is_webhook(target.expose_secret()))
    }

    pub fn open_sinks(self, variables: &Variables) -> Result<EventSinks> {
        let target = self.notify.or_else(|| variables.get(NOTIFY_VARIABLE).map(|target| target.as_str().into()));
        let target = target.filter(|target| !target.expose_secret().trim().is_empty());
        Ok(EventSinks {
            notifier: target.map(Notifier::start_thread).transpose()?,
            event_log: self.events.map(EventLog::open_file).transpose()?,
        })
    }
}

#[derive(Default)]
pub(super) struct EventSinks {
    event_log: Option<EventLog>,
    notifier: Option<Notifier>,
}

impl EventSinks {
    pub fn publish_entry(&mut self, entry: &JournalEntry) {
        let notification_kind = match entry {
            JournalEntry::JobProgress { .. } => return,
            JournalEntry::Parked { .. } => Some("parked"),
            JournalEntry::ProviderHealthChanged { health, .. } => {
                (!matches!(health.state, HealthState::Warned { .. })).then_some("limit")
            }
            // A `locked` wave did not run: another supervisor holds the repository.
            JournalEntry::WaveEnded { report } if report.reason != ExitReason::Locked => Some("end"),
            _ => None,
        };
        let build_json = || {
            let mut value = json!(entry);
            value["at"] = json!(Timestamp::now());
            value
        };
        if let Some(log) = &self.event_log {
            log.append_line(format_json_line(&build_json()));
        }
        if let Some((notifier, kind)) = self.notifier.as_ref().zip(notification_kind) {
            let text = format!("gbfleet: {}", truncate_to_line(&view::format_notification(entry), 1000));
            let _ = notifier.sender.send(json!({"kind": kind, "text": text, "entry": build_json()}));
        }
    }

    /// Waits until every notification and event is delivered. `exit_code` is the process's pending exit code.
    pub fn flush_and_close(self, exit_code: i32) {
        if let Some(Notifier { sender, thread }) = self.notifier {
            drop(sender);
            let _ = thread.join();
        }
        if let Some(log) = self.event_log {
            blocked_output::flush_before_exit(&log.queue, exit_code);
        }
    }
}

/// The `--events` file. Writes are queued, because it can be a pipe without a reader.
struct EventLog {
    queue: OutputQueue,
    /// `None` until a FIFO has a reader, and after a failed write.
    file: Arc<Mutex<Option<File>>>,
}

impl EventLog {
    fn open_file(path: PathBuf) -> Result<Self> {
        let is_fifo = path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
        let log = Self { queue: OutputQueue::new(), file: Arc::default() };
        let shared_file = Arc::clone(&log.file);
        let open_file = move || {
            let file = File::options().create(true).append(true).mode(0o600).open(&path).map_err(|error| {
                Error::config(format_args!("--events {}: {error}", path.display()), "Pass a writable file")
            });
            file.map(|file| *lock_mutex(&shared_file) = Some(file))
        };
        // Opening a FIFO blocks until it has a reader.
        if is_fifo {
            log.queue.submit_write(move || _ = open_file().inspect_err(print_error));
        } else {
            open_file()?;
        }
        Ok(log)
    }

    fn append_line(&self, line: String) {
        let file = Arc::clone(&self.file);
        self.queue.submit_write(move || {
            let mut file = lock_mutex(&file);
            if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(line.as_bytes())) {
                write_stderr(&format!("--events failed, and is disabled for this wave: {error}\n"));
                *file = None;
            }
        });
    }
}

/// Delivers notifications in order on its own thread, so that a slow target does not block the wave.
struct Notifier {
    sender: mpsc::Sender<Value>,
    thread: JoinHandle<()>,
}

impl Notifier {
    /// `target` is a webhook URL or a shell command.
    fn start_thread(target: SecretString) -> Result<Self> {
        let url = is_webhook(target.expose_secret()).then(|| target.expose_secret().parse::<Url>()).transpose();
        let url =
            url.map_err(|error| Error::from_message(ErrorKind::Config, format!("invalid --notify URL: {error}")))?;
        let (sender, notifications) = mpsc::channel::<Value>();
        let thread = std::thread::spawn(move || {
            for notification in notifications {
                let result = match &url {
                    Some(url) => block_on(post_webhook(url, &notification)),
                    None => run_notify_command(target.expose_secret(), &notification),
                };
                if let Err(error) = result {
                    write_stderr(&format!("--notify failed: {}\n", error.message));
                }
            }
        });
        Ok(Self { sender, thread })
    }
}

fn is_webhook(target: &str) -> bool {
    target.starts_with("http://") || target.starts_with("https://")
}

/// Passes `notification` on stdin and in variables, so that the shell never interprets its text.
fn run_notify_command(command: &str, notification: &Value) -> Result<()> {
    tracing::debug!(kind = %notification["kind"], "running the --notify command");
    let mut input = tempfile::tempfile().map_err(Error::internal)?;
    writeln!(input, "{notification}").and_then(|()| input.rewind()).map_err(Error::internal)?;
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).stdin(input).stdout(Stdio::null()).process_group(0);
    OWN_SECRET_VARIABLES.iter().for_each(|name| _ = shell.env_remove(name));
    for (name, key) in [("GBFLEET_EVENT", "kind"), ("GBFLEET_TEXT", "text")] {
        shell.env(name, notification[key].as_str().unwrap_or_default());
    }
    match child::wait_with_timeout(NOTIFY_TIMEOUT, shell.spawn().map_err(Error::internal)?) {
        Some(output) if output.status.success() => Ok(()),
        Some(output) => Err(Error::internal(output.status)),
        None => Err(Error::internal(format_args!("the command timed out after {} s", NOTIFY_TIMEOUT.as_secs()))),
    }
}

async fn post_webhook(url: &Url, notification: &Value) -> Result<()> {
    tracing::debug!(kind = %notification["kind"], "posting to the --notify webhook");
    // Chat services parse `text` as markup, in which an agent's output could mention everyone or disguise a link.
    let text = notification["text"].as_str().unwrap_or_default();
    let text = text.replace('<', "‹").replace('>', "›").replace('@', "@\u{200b}");
    let body = json!({"kind": notification["kind"], "text": text, "entry": notification["entry"]});
    let response = http::send_to_secret_url(http::build_client(url)?.post(url.clone()).json(&body)).await;
    let status = response.map_err(|error| Error::internal(http::describe_request_error(&error)))?.status();
    status.is_success().ok_or_else(|| Error::internal(format_args!("the webhook returned {status}")))
}
