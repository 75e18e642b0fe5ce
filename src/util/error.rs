//! The error that a user sees: a kind, a message and an optional hint.

use std::{
    fmt::{self, Display},
    io,
    path::Path,
};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The causes that a caller treats differently. Each maps to one exit reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorKind {
    /// A flag, file or credential is invalid, and the user must correct it.
    Config,
    /// Another supervisor holds the repository's lock.
    Locked,
    DiskFull,
    /// A server did not respond within the retry deadline.
    Unreachable,
    /// The operating system, git or the database failed. No item caused it.
    #[serde(rename = "fault")]
    Internal,
}

/// Callers branch on `kind`, or on a module's own error enum before it is converted. They never inspect `message`,
/// which can quote a server or an agent. A job's `exit.json` stores this type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// The operation that failed, and the values involved.
    #[serde(rename = "cause")]
    pub message: String,
    /// A specific remedy, if there is one.
    #[serde(rename = "remedy")]
    pub hint: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display, hint: impl Display) -> Self {
        Self::from_message(kind, message).with_hint(hint)
    }

    /// An error with no hint.
    pub fn from_message(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().trim_end().trim_end_matches('.').to_owned(), hint: None }
    }

    pub fn config(message: impl Display, hint: impl Display) -> Self {
        Self::new(ErrorKind::Config, message, hint)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::from_message(ErrorKind::Internal, message)
    }

    pub fn disk_full(message: impl Display) -> Self {
        Self::new(ErrorKind::DiskFull, message, "Free some disk space, then run again")
    }

    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Prefixes the message with `context`, such as the operation or the file.
    pub fn with_context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// The hint, for output that requires one, such as a hold's `frees` key.
    pub fn get_resolution(&self) -> &str {
        self.hint.as_deref().unwrap_or("Fix the cause, then run again")
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, ". {hint}"))
    }
}

impl std::error::Error for Error {}

/// Converts an I/O error, adding the path that the standard library omits.
pub trait PathContext<T> {
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T> PathContext<T> for io::Result<T> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let message = format!("{}: {error}", path.display());
            match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::disk_full(message),
                _ => Error::internal(message),
            }
        })
    }
}
