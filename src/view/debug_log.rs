//! The `GBFLEET_LOG` output: gbfleet's `tracing` records on stderr, with secrets masked.

use std::{
    io::{self, Write},
    sync::{PoisonError, RwLock},
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::output_queue::STDERR_QUEUE;
use crate::{
    model::{Error, Result, Secrets, Variables, is_secret_name, mask_credential_patterns},
    util::text::sanitize_text,
};

pub const LOG_VARIABLE: &str = "GBFLEET_LOG";

/// Every set of secrets that this process has registered. `until --all` registers one for each ship.
static SECRET_SETS: RwLock<Vec<Secrets>> = RwLock::new(Vec::new());

/// Installs the subscriber if `GBFLEET_LOG` names a level. Libraries' records are off: they include whole messages.
pub fn install_debug_log(variables: &Variables) -> Result<()> {
    let Some(value) = variables.get(LOG_VARIABLE).map(|value| value.trim()).filter(|value| !value.is_empty()) else {
        return Ok(());
    };
    let level: LevelFilter = value.parse().map_err(|_| {
        Error::config(
            format_args!("{LOG_VARIABLE}={value:?} is not a log level"),
            "Set it to off, error, warn, info, debug or trace",
        )
    })?;
    let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(|| MaskingWriter).finish();
    subscriber.with(Targets::new().with_target("gbfleet", level)).try_init().map_err(Error::internal)?;
    // A wave finds its secrets only after it has run git, and other commands never do.
    let named_secrets = variables.iter().filter(|(name, _)| is_secret_name(name));
    register_log_secrets(&Secrets::new(named_secrets.map(|(name, value)| (value.trim().into(), name.clone()))));
    Ok(())
}

/// Masks `secrets` in every later record.
pub fn register_log_secrets(secrets: &Secrets) {
    SECRET_SETS.write().unwrap_or_else(PoisonError::into_inner).push(secrets.clone());
}

/// The subscriber passes each record to one `write` call.
struct MaskingWriter;

impl Write for MaskingWriter {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let mut line = String::from_utf8_lossy(record).into_owned();
        for secrets in SECRET_SETS.read().unwrap_or_else(PoisonError::into_inner).iter() {
            secrets.mask_in_place(&mut line);
        }
        let line = sanitize_text(&mask_credential_patterns(&line));
        STDERR_QUEUE.submit_write(move || _ = io::stderr().write_all(line.as_bytes()));
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
