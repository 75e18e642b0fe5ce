//! Typed failures of git. This is the only module that classifies git's error output.

use std::{io, path::PathBuf, process::Output};

use super::timeout::{self, GitResource, GitTimeout};
use crate::{
    model::{Error, ErrorKind},
    util::text::truncate_to_line,
};

const MAX_SUMMARY_LENGTH: usize = 600;
/// The C library's texts for `ENOSPC` and `EDQUOT` (glibc, musl, macOS), and git's own for a short write.
const DISK_FULL_SUFFIXES: [&str; 5] = [
    ": No space left on device",
    ": Disk quota exceeded",
    ": Quota exceeded",
    ": Disc quota exceeded",
    "Out of diskspace",
];
const REMOTE_FAILURE_PATTERNS: [(&str, FailureKind); 6] = [
    ("rejected]", FailureKind::PushRejected),
    ("denied", FailureKind::AccessDenied),
    ("Authentication", FailureKind::AccessDenied),
    ("could not read Username", FailureKind::AccessDenied),
    ("returned error: 403", FailureKind::AccessDenied),
    ("/' not found", FailureKind::RepositoryNotFound),
];

/// Why git exited with an error. Only a command that contacts the remote has one of the three remote kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::repo) enum FailureKind {
    DiskFull,
    PushRejected,
    AccessDenied,
    RepositoryNotFound,
    Other,
}

#[derive(Debug, thiserror::Error)]
pub(in crate::repo) enum GitError {
    #[error("git is not on PATH")]
    NotInstalled,
    #[error("failed to run git in {}: {source}", directory.display())]
    Process { directory: PathBuf, source: io::Error },
    #[error("git {subcommand} failed ({status}): {summary}")]
    Exit { subcommand: String, status: std::process::ExitStatus, summary: String, kind: FailureKind },
    #[error("git {subcommand} in {} {timeout}", directory.display())]
    Timeout { subcommand: String, directory: PathBuf, timeout: GitTimeout, resource: GitResource },
}

impl GitError {
    pub(super) fn from_output(subcommand: String, output: &Output, resource: &GitResource) -> Self {
        let stderr = String::from_utf8_lossy(&output.stderr);
        // git's advice follows a blank line, and assumes interactive use.
        let summary = stderr.split("\n\n").next().unwrap_or_default();
        let mut summary = truncate_to_line(summary, MAX_SUMMARY_LENGTH);
        // Output of a remote or of a filter says nothing about the local disk.
        let mut git_lines = stderr.lines().filter(|line| line.starts_with("fatal: ") || line.starts_with("error: "));
        let kind = if *resource == GitResource::Remote {
            summary = strip_url_credentials(&summary);
            REMOTE_FAILURE_PATTERNS.iter().find(|(pattern, _)| summary.contains(pattern)).map(|(_, kind)| *kind)
        } else {
            git_lines.any(is_disk_full_message).then_some(FailureKind::DiskFull)
        };
        Self::Exit { subcommand, status: output.status, summary, kind: kind.unwrap_or(FailureKind::Other) }
    }

    /// Whether a failed remote command may succeed on a retry. A shutdown has no time to wait for a second timeout.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::NotInstalled => false,
            Self::Process { source, .. } => source.kind() != std::io::ErrorKind::PermissionDenied,
            Self::Exit { kind, .. } => *kind == FailureKind::Other,
            Self::Timeout { .. } => timeout::get_shutdown_level().is_none(),
        }
    }
}

impl From<GitError> for Error {
    fn from(error: GitError) -> Self {
        match &error {
            GitError::NotInstalled => Self::config(error, "Install git"),
            GitError::Exit { kind: FailureKind::DiskFull, .. } => Self::disk_full(error),
            GitError::Timeout { resource, .. } if *resource != GitResource::Remote => {
                let hint = "Fix the git filter, merge driver or special file that blocks it, then run again";
                Self::new(ErrorKind::Internal, error, hint)
            }
            _ => Self::internal(error),
        }
    }
}

impl From<git2::Error> for Error {
    fn from(error: git2::Error) -> Self {
        let message = format!("git: {}", error.message());
        if is_disk_full_message(error.message()) { Self::disk_full(message) } else { Self::internal(message) }
    }
}

/// Neither git nor libgit2 reports errno, so the text is the only evidence.
fn is_disk_full_message(message: &str) -> bool {
    DISK_FULL_SUFFIXES.iter().any(|suffix| message.ends_with(suffix))
}

/// Removes `USER:PASSWORD@` from each URL in `text`.
pub(super) fn strip_url_credentials(text: &str) -> String {
    let strip_credentials = |word: &str| {
        let (scheme, rest) = word.split_once("://")?;
        Some(format!("{scheme}://{}", rest.rsplit_once('@')?.1))
    };
    Vec::from_iter(text.split(' ').map(|word| strip_credentials(word).unwrap_or_else(|| word.to_owned()))).join(" ")
}

#[cfg(test)]
mod tests {
    use std::{assert_matches, os::unix::process::ExitStatusExt};

    use super::*;

    fn create_error(stderr: &str, resource: GitResource) -> GitError {
        let output = Output { status: ExitStatusExt::from_raw(128 << 8), stdout: Vec::new(), stderr: stderr.into() };
        GitError::from_output("push".into(), &output, &resource)
    }

    #[test]
    fn classifies_failure_by_output_and_resource() {
        use FailureKind::*;
        use GitResource::*;
        for (stderr, resource, expected) in [
            (" ! [rejected] a -> a (stale info)", Remote, PushRejected),
            ("fatal: Authentication failed", Remote, AccessDenied),
            ("fatal: repository 'https://a.invalid/b/' not found", Remote, RepositoryNotFound),
            ("fatal: write: No space left on device", Remote, Other),
            ("fatal: write: No space left on device", Checkout, DiskFull),
            ("filter: No space left on device", Checkout, Other),
            ("error: open: Permission denied", Checkout, Other),
        ] {
            assert_matches!(create_error(stderr, resource), GitError::Exit { kind, .. } if kind == expected);
        }
    }

    #[test]
    fn remote_error_omits_url_credentials() {
        let error = create_error("fatal: unable to access 'https://me:p@ss@a.invalid/b'", GitResource::Remote);
        assert!(error.to_string().ends_with("unable to access 'https://a.invalid/b'"), "{error}");
    }
}
