//! Finds the secret values in the environment and in `--copy` files, so that a wave can mask and screen for them.

mod classify;
mod copies;

use std::path::PathBuf;

use self::{
    classify::{
        find_header_secrets, find_url_password, is_identifier, is_ordinary_value, is_short_secret, select_secret,
    },
    copies::{CopiedFile, read_copied_files},
};
use crate::{
    model::{MIN_SUBSTRING_LENGTH, Result, Secrets, Sha, Variables, find_well_known_credentials, is_secret_name},
    repo::Repo,
};

/// A value, and the description of its source.
pub(super) type SourcedValue = (String, String);

/// Where a wave's secrets come from.
pub(super) struct SecretSources<'a> {
    pub(super) variables: &'a Variables,
    /// The names of the variables that child processes receive.
    pub(super) passed_variables: &'a [String],
    /// The `--copy` paths.
    pub(super) copies: &'a [PathBuf],
    /// Credentials that gbfleet holds.
    pub(super) known: Vec<SourcedValue>,
    /// Values that earlier waves found in work that is still quarantined.
    pub(super) quarantined: Vec<String>,
}

/// Collects the secrets of a wave on `base`.
///
/// A short value, an identifier or a passed variable can be a false positive, such as a default from `.env.example`.
/// Such a candidate is dropped if a file of `base` contains it.
pub(super) fn collect_secrets(repo: &Repo, base: &Sha, sources: SecretSources<'_>) -> Result<Secrets> {
    let (mut unpassed, mut candidates) = (Vec::new(), Vec::new());
    candidates.extend(sources.quarantined.into_iter().map(|value| (value, "a secret of an earlier wave".into())));
    for (name, value) in sources.variables {
        let is_passed = sources.passed_variables.contains(name);
        for found in find_variable_secrets(name, value.trim(), is_passed) {
            let is_candidate = is_passed || found.0.len() < MIN_SUBSTRING_LENGTH || is_identifier(&found.0);
            if is_candidate { &mut candidates } else { &mut unpassed }.push(found);
        }
    }
    let files = read_copied_files(repo.root(), sources.copies)?;
    for CopiedFile { values, copy_path, .. } in &files {
        candidates.extend(values.iter().map(|value| (value.clone(), format!("a value from {}", copy_path.display()))));
    }
    let (short, long): (Vec<_>, Vec<_>) =
        sources.known.into_iter().partition(|(value, _)| value.len() < MIN_SUBSTRING_LENGTH);
    candidates.extend(short.into_iter().filter(|(value, _)| is_short_secret(value)));
    if candidates.is_empty() && files.is_empty() {
        return Ok(Secrets::with_signatures(unpassed.into_iter().chain(long), Vec::new()));
    }

    let signatures = files.iter().filter_map(|file| file.signature.clone()).collect();
    let includes_binary = files.iter().any(|file| file.is_binary);
    let in_base =
        repo.scan_commit_files(base, &Secrets::with_signatures(candidates.clone(), signatures), includes_binary)?;
    candidates.extend(unpassed);
    candidates.retain(|(value, _)| !in_base.contains_value(value));
    // A file that has a secret value needs no signature, because that value identifies a copy.
    let needs_signature =
        |file: &CopiedFile| !file.is_fully_parsed || file.values.iter().all(|value| in_base.contains_value(value));
    let signatures = files.into_iter().filter(needs_signature).filter_map(|file| file.signature);
    let signatures = signatures.filter(|signature| !in_base.contains_file(signature)).collect();
    Ok(Secrets::with_signatures(candidates.into_iter().chain(long), signatures))
}

/// Whether `text` contains a credential of a well-known format, or the value of a variable with a secret's name.
pub fn contains_credential(text: &str, variables: &Variables) -> bool {
    let secrets = variables.iter().filter(|(name, value)| is_secret_name(name) && !is_ordinary_value(value));
    Secrets::new(secrets.map(|(name, value)| (value.clone(), name.clone()))).mask_text(text) != text
        || find_well_known_credentials(text.as_bytes()).next().is_some()
}

fn find_variable_secrets(name: &str, value: &str, is_passed: bool) -> Vec<SourcedValue> {
    let is_eligible = is_passed || (is_secret_name(name) && !is_ordinary_value(value));
    let whole = select_secret(name, value).filter(|_| is_eligible);
    let headers = find_header_secrets(value).filter(|_| name.ends_with("_HEADERS"));
    let mut found = Vec::from_iter(whole.map(|secret| (secret, format!("the value of {name}"))));
    found.extend(find_url_password(value).map(|password| (password, format!("the password in {name}"))));
    found.extend(headers.map(|header| (header.to_owned(), format!("a header in {name}"))));
    found
}
