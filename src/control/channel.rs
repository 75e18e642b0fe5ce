//! The files of the control channel, and the supervisor's end of it.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nix::{libc::O_NONBLOCK, sys::stat::Mode};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use crate::{
    model::{ControlCommand, ControlReply, PathContext, Result},
    util::json_file::{read_json, write_json},
};

const CONTROL_DIRECTORY: &str = "mail";
const WAKEUP_FIFO: &str = "bell";
pub(super) const PENDING_EXTENSION: &str = "letter";
/// The supervisor renames a request to this when it reads it.
pub(super) const ACCEPTED_EXTENSION: &str = "taken";
/// The file contains an `Option<ControlReply>`, which is `None` if the request is for an item of another wave.
pub(super) const REPLY_EXTENSION: &str = "answer";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ControlRequest {
    pub(super) wave: String,
    #[serde(rename = "steer")]
    pub(super) command: ControlCommand,
}

pub(super) fn get_request_path(state_directory: &Path, request_id: &str, extension: &str) -> PathBuf {
    state_directory.join(CONTROL_DIRECTORY).join(request_id).with_extension(extension)
}

/// Fails unless a supervisor has the FIFO open for reading.
fn open_wakeup_fifo(state_directory: &Path) -> io::Result<File> {
    File::options().write(true).custom_flags(O_NONBLOCK).open(state_directory.join(CONTROL_DIRECTORY).join(WAKEUP_FIFO))
}

/// Whether a wave in this repository has finished its start-up and is still running.
pub(crate) fn is_supervisor_listening(state_directory: &Path) -> bool {
    open_wakeup_fifo(state_directory).is_ok()
}

/// Wakes the supervisor, if one is running.
pub(crate) fn notify_supervisor(state_directory: &Path) {
    let _ = open_wakeup_fifo(state_directory).and_then(|mut fifo| fifo.write(b"!"));
}

pub(crate) struct ControlChannel {
    state_directory: PathBuf,
    wave: String,
    wakeup_receiver: pipe::Receiver,
    /// Keeps `wakeup_receiver` from reading end-of-file.
    _wakeup_sender: File,
}

impl ControlChannel {
    /// Deletes existing requests: their senders have exited, or will write them again.
    pub fn open_channel(state_directory: &Path, wave: &str) -> Result<Self> {
        let directory = state_directory.join(CONTROL_DIRECTORY);
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).with_path(&directory)?;
        let path = directory.join(WAKEUP_FIFO);
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR).map_err(io::Error::from).with_path(&path)?;
        Ok(Self {
            state_directory: state_directory.to_owned(),
            wave: wave.to_owned(),
            wakeup_receiver: pipe::OpenOptions::new().open_receiver(&path).with_path(&path)?,
            _wakeup_sender: open_wakeup_fifo(state_directory).with_path(&path)?,
        })
    }

    /// Waits for a wake-up, and returns the pending commands for this wave with their request ids, oldest first.
    pub async fn receive_requests(&mut self) -> Vec<(String, ControlCommand)> {
        let _ = self.wakeup_receiver.read(&mut [0; 256]).await;
        let entries = fs::read_dir(self.state_directory.join(CONTROL_DIRECTORY)).into_iter().flatten().flatten();
        let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == PENDING_EXTENSION));
        paths.sort();
        paths.iter().filter_map(|path| self.accept_request(path)).collect()
    }

    fn accept_request(&self, path: &Path) -> Option<(String, ControlCommand)> {
        let ControlRequest { wave, command } = read_json(path)?;
        fs::rename(path, path.with_extension(ACCEPTED_EXTENSION)).ok()?;
        let request_id = path.file_stem()?.to_str()?;
        if wave != self.wave && matches!(command, ControlCommand::Item(..)) {
            self.write_reply(request_id, None);
            return None;
        }
        Some((request_id.to_owned(), command))
    }

    pub fn send_reply(&self, request_id: &str, reply: &ControlReply) {
        self.write_reply(request_id, Some(reply));
    }

    fn write_reply(&self, request_id: &str, reply: Option<&ControlReply>) {
        // After a failure, the sender waits until the wave ends.
        if let Err(error) = write_json(&get_request_path(&self.state_directory, request_id, REPLY_EXTENSION), &reply) {
            tracing::debug!(request_id, %error, "writing the control reply failed");
        }
    }
}
