//! Converts the path of a SQLite database to a connection URL.

use std::{os::unix::ffi::OsStrExt, path::Path};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

/// `options` is the query string.
pub(crate) fn format_sqlite_url(path: &Path, options: &str) -> String {
    format!("sqlite://{}?{options}", percent_encode(path.as_os_str().as_bytes(), ESCAPED_BYTES))
}
