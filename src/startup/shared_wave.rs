//! Locates a wave's shared ledger, for a wave, a query or a control command.

use super::{
    project_inputs::{ProjectInputs, discover_repo},
    secret_discovery::contains_credential,
};
use crate::{
    cluster::{self, DatabaseUrl},
    config::options::WaveLocation,
    control,
    ledger::Database,
    model::{ControlCommand, ControlReply, Error, ItemCommand, LEDGER_VARIABLE, Result},
    query::QueryTarget,
    repo::Repo,
};

/// The URL of the shared ledger and the wave's name in it, if the wave is shared.
fn locate_shared_wave(location: &WaveLocation, repo: &Repo) -> Result<Option<(DatabaseUrl, String)>> {
    location.variables.get(LEDGER_VARIABLE).map(|url| cluster::locate_wave(url, repo, &location.wave)).transpose()
}

/// As `locate_shared_wave`, but rejects a backlog with uncommitted edits.
pub fn resolve_shared_wave(location: &WaveLocation, project: &ProjectInputs) -> Result<Option<(DatabaseUrl, String)>> {
    if location.is_shared()
        && let Some(path) = project.find_edited_backlog_file()?
    {
        let message = format!("{path} has uncommitted edits, which no other machine would see");
        return Err(Error::config(message, "Commit and push them"));
    }
    locate_shared_wave(location, &project.repo)
}

pub fn build_query_target(location: &WaveLocation) -> Result<QueryTarget> {
    let repo = discover_repo(location)?;
    let ledger = locate_shared_wave(location, &repo)?;
    Ok(QueryTarget { ledger, repo, wave: location.wave.clone(), variables: location.variables.clone() })
}

/// Sends `command` to the wave at `location`. Rejects a message that would put a credential in a shared ledger.
pub async fn send_control_command(location: &WaveLocation, command: ControlCommand) -> Result<ControlReply> {
    let repo = discover_repo(location)?;
    let state_directory = repo.get_state_directory();
    if let ControlCommand::Item(_, ItemCommand::Say { message, .. }) = &command
        && location.is_shared()
    {
        let fingerprints = Database::open_read_only(&state_directory).await?.load_secret_fingerprints().await?;
        if fingerprints.mask_text(message) != *message || contains_credential(message, &location.variables) {
            let reason = "did not get the message: it contains a credential, and the shared ledger stores messages";
            return Ok(Err(reason.into()));
        }
    }
    control::send_command(&state_directory, &location.wave, locate_shared_wave(location, &repo)?, command).await
}
