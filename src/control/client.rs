//! The sending end of the control channel.

use std::{fs, path::Path, time::Duration};

use jiff::Timestamp;

use super::channel::{
    ACCEPTED_EXTENSION, ControlRequest, PENDING_EXTENSION, REPLY_EXTENSION, get_request_path, is_supervisor_listening,
    notify_supervisor,
};
use crate::{
    cluster::{DatabaseUrl, SharedLedger},
    ledger::{Database, MetadataKind, SupervisorLock},
    model::{ControlCommand, ControlReply, ErrorKind, ItemCommand, ItemKey, ItemRecord, LEDGER_VARIABLE, Result},
    util::json_file::{read_json, write_json},
};

const REPLY_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Sends `command` to the running supervisor. If none runs `wave`, an item command is applied to the stored record.
/// `shared_wave` is the shared ledger, and the wave's name in it.
pub(crate) async fn send_command(
    state_directory: &Path,
    wave: &str,
    shared_wave: Option<(DatabaseUrl, String)>,
    command: ControlCommand,
) -> Result<ControlReply> {
    if let ControlCommand::Item(key, item_command) = &command {
        if let Some((url, wave)) = shared_wave.filter(|_| SupervisorLock::find_holder_pid(state_directory).is_none()) {
            return apply_to_shared_ledger(&url, wave, key, item_command).await;
        }
        // An invalid command must not create a ledger.
        if !state_directory.exists()
            && let Err(reason) = ItemRecord::default().apply_command(item_command)
        {
            return Ok(Err(reason));
        }
    }
    exchange_request(state_directory, &ControlRequest { wave: wave.into(), command }).await
}

async fn exchange_request(state_directory: &Path, request: &ControlRequest) -> Result<ControlReply> {
    let request_id = format!("{}-{}", Timestamp::now().as_nanosecond(), std::process::id());
    let [pending_path, accepted_path, reply_path] = [PENDING_EXTENSION, ACCEPTED_EXTENSION, REPLY_EXTENSION]
        .map(|extension| get_request_path(state_directory, &request_id, extension));
    let reply = loop {
        if let Some(reply) = read_json::<Option<ControlReply>>(&reply_path) {
            break reply;
        }
        if is_supervisor_listening(state_directory) {
            if !pending_path.exists() && !accepted_path.exists() {
                write_json(&pending_path, request)?;
                notify_supervisor(state_directory);
            }
        } else if SupervisorLock::find_holder_pid(state_directory).is_none() {
            let needs_lock = matches!(request.command, ControlCommand::Item(..));
            match needs_lock.then(|| SupervisorLock::acquire_lock(state_directory)).transpose() {
                Err(error) if error.kind == ErrorKind::Locked => {}
                Err(error) => return Err(error),
                // A wave that has just ended may have replied first.
                Ok(_lock) if !reply_path.exists() => return apply_to_local_ledger(state_directory, request).await,
                Ok(_) => {}
            }
        }
        tokio::time::sleep(REPLY_POLL_INTERVAL).await;
    };
    [accepted_path, reply_path].iter().for_each(|path| _ = fs::remove_file(path));
    match reply {
        Some(reply) => Ok(reply),
        None => apply_to_local_ledger(state_directory, request).await,
    }
}

async fn apply_to_shared_ledger(
    url: &DatabaseUrl,
    wave: String,
    key: &ItemKey,
    command: &ItemCommand,
) -> Result<ControlReply> {
    let ledger = SharedLedger::open_read_only(url, wave.clone()).await?;
    if ledger.list_members().await?.is_empty() {
        return Ok(Err(format!("is not in a shared wave: the ledger has no wave named {wave}")));
    }
    let reply = ledger.apply_item_command(key, command).await;
    ledger.database().close_pool().await;
    reply
}

async fn apply_to_local_ledger(state_directory: &Path, request: &ControlRequest) -> Result<ControlReply> {
    let ControlRequest { wave, command: ControlCommand::Item(key, command) } = request else {
        return Ok(Err("no wave is running in this repo".into()));
    };
    let database = Database::open_read_write(state_directory).await?;
    if database.get_metadata(MetadataKind::SharedWave, wave).await?.is_some() {
        return Ok(Err(format!("is in a shared wave, so pass --ledger or export {LEDGER_VARIABLE}")));
    }
    let mut record = database.load_item_record(wave, key).await?.unwrap_or_default();
    let reply = record.apply_offline_command(command);
    if reply.is_ok() {
        database.save_item_record(wave, key, &record).await?;
    }
    database.close_pool().await;
    Ok(reply.map(|result| format!("{result}. No wave is running it, so run `gbfleet until`")))
}
