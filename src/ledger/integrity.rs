//! Detects a corrupt SQLite ledger before use, and converts database errors by their result code.

use std::{
    collections::BTreeSet,
    fmt::Display,
    path::{Path, PathBuf},
    sync::Mutex,
};

use sqlx::{AnyConnection, Connection};

use super::sqlite_url::format_sqlite_url;
use crate::{
    model::{Error, ErrorKind, Result},
    util::{mutex::lock_mutex, text::truncate_to_line},
};

const SQLITE_CORRUPT: u32 = 11;
const SQLITE_FULL: u32 = 13;
const SQLITE_NOTADB: u32 = 26;

/// The check reads every page, and commands that follow a wave reopen its ledger several times a second.
static CHECKED_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let message = format!("ledger query failed: {error}");
        match get_sqlite_code(&error) {
            Some(SQLITE_FULL) => Self::disk_full(message),
            Some(SQLITE_CORRUPT | SQLITE_NOTADB) => {
                Self::new(ErrorKind::Internal, message, "Run `gbfleet status`, which names the file and how to recover")
            }
            _ => Self::internal(message),
        }
    }
}

/// Returns SQLite's primary result code. A Postgres code has five characters, and a SQLite code has fewer.
fn get_sqlite_code(error: &sqlx::Error) -> Option<u32> {
    let code = error.as_database_error()?.code().filter(|code| code.len() < 5)?;
    code.parse::<u32>().ok().map(|extended_code| extended_code & 0xff)
}

/// Fails if the database at `path` exists and is corrupt. `options` is the query string to open it with.
///
/// Any other failure is left for the caller's own connection to report.
pub(crate) async fn check_integrity(path: &Path, options: &str) -> Result<()> {
    let url = &format_sqlite_url(path, options);
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    if !metadata.is_file() {
        return Err(describe_corruption(path, "it is not a regular file"));
    }
    // An immutable connection takes no lock, so a wave that starts meanwhile can make one check fail.
    if !lock_mutex(&CHECKED_PATHS).contains(path)
        && find_corruption(url).await.is_some()
        && let Some(details) = find_corruption(url).await
    {
        return Err(describe_corruption(path, details));
    }
    lock_mutex(&CHECKED_PATHS).insert(path.to_owned());
    Ok(())
}

/// Uses no pool, which would retry a failed connection until its timeout and then hide the error.
async fn find_corruption(url: &str) -> Option<String> {
    sqlx::any::install_default_drivers();
    let run_check = async {
        let mut connection = AnyConnection::connect(url).await?;
        let result = sqlx::query_scalar::<_, String>("PRAGMA quick_check(1)").fetch_one(&mut connection).await;
        let _ = connection.close().await;
        result
    };
    match run_check.await {
        Ok(result) => (result != "ok").then_some(result),
        Err(error) => {
            matches!(get_sqlite_code(&error), Some(SQLITE_CORRUPT | SQLITE_NOTADB)).then(|| error.to_string())
        }
    }
}

pub(super) fn describe_corruption(path: &Path, details: impl Display) -> Error {
    let quote_path = |path: &Path| shlex::try_quote(&path.to_string_lossy()).map(String::from).unwrap_or_default();
    let backup = path.with_file_name(format!("corrupt-{}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S")));
    let (database, backup) = (quote_path(path), quote_path(&backup));
    Error::config(
        format_args!("the ledger {} is corrupt: {}", path.display(), truncate_to_line(&details.to_string(), 200)),
        format_args!(
            "With no wave running, move it aside with `mkdir {backup} && mv {database}* {backup}`, then run the same \
             wave again. Landed work, item branches and edits in slots are kept. Attempt counts, parked items, \
             `say` messages and the spend history that --daily-budget counts are reset"
        ),
    )
}
