//! Lists the credentials that a wave holds, and builds the `Secrets` that it masks and screens for.

use std::path::PathBuf;

use secrecy::ExposeSecret;

use super::{
    inputs::WaveInputs,
    item_source::GRAPHBAN_API_KEY_VARIABLE,
    secret_discovery::{SecretSources, SourcedValue, collect_secrets},
};
use crate::{
    ledger::Database,
    model::{LEDGER_VARIABLE, Result, Secrets, Sha},
};

/// `copies` are the resolved `--copy` paths.
pub(super) async fn build_wave_secrets(
    inputs: &WaveInputs,
    database: &Database,
    base: &Sha,
    copies: &[PathBuf],
) -> Result<Secrets> {
    let (repo, location) = (&inputs.project.repo, &inputs.options.location);
    let fingerprints = database.load_secret_fingerprints().await?;
    let sources = SecretSources {
        variables: &location.variables,
        passed_variables: inputs.fleet.passed_variables(),
        copies,
        known: list_credentials(inputs),
        quarantined: repo.recover_quarantined_values(&location.wave, &fingerprints)?,
    };
    collect_secrets(repo, base, sources)
}

fn list_credentials(inputs: &WaveInputs) -> Vec<SourcedValue> {
    let (variables, mut credentials) = (&inputs.options.location.variables, Vec::new());
    let mut add_credential = |value: &str, source: &str| credentials.push((value.to_owned(), source.to_owned()));
    inputs.seats.iter().for_each(|seat| add_credential(&seat.code, "a seat's code"));
    for value in inputs.mcp_servers.list_secrets() {
        add_credential(&value, "a shared MCP server's credential");
    }
    if let Ok(forge) = inputs.services.forge() {
        add_credential(forge.get_token().expose_secret(), "the forge's token");
    }
    for (value, description) in inputs.issue_source.iter().flat_map(|source| source.list_credentials()) {
        add_credential(value.expose_secret(), description);
    }
    variables.get(GRAPHBAN_API_KEY_VARIABLE).iter().for_each(|key| add_credential(key, "the server's key"));
    if inputs.shared_wave.as_ref().is_some_and(|(url, _)| url.get_password().is_some()) {
        variables.get(LEDGER_VARIABLE).iter().for_each(|url| add_credential(url, "the ledger's URL"));
    }
    credentials.extend(inputs.fleet.list_secrets(variables));
    credentials
}
