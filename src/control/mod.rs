//! Delivers the user's commands to a running wave, or stores them for the next one.
//!
//! Requests and replies are files in the git directory, which a confined child can neither read nor write. A FIFO wakes
//! the supervisor.

mod channel;
mod client;

pub(crate) use channel::{ControlChannel, is_supervisor_listening, notify_supervisor};
pub(crate) use client::send_command;
