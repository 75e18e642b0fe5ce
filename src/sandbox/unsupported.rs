//! Replaces `landlock.rs` on systems other than Linux.

use std::{io, process::Command};

use super::{filesystem_policy::FilesystemPolicy, level::SandboxLevel};

pub fn detect_sandbox_level() -> SandboxLevel {
    SandboxLevel::None("Landlock requires Linux")
}

pub(crate) fn restrict_command(_: &mut Command, _: &FilesystemPolicy) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
