//! Token files, each of which contains one credential.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use secrecy::SecretString;

use crate::{
    model::{Error, ErrorKind, Result, find_well_known_credentials},
    util::text::{compute_digest, decode_text},
};

const MAX_TOKEN_BYTES: u64 = 16 << 10;

/// Whether `text`, which should be a path, may be a credential and so must not be printed.
pub fn resembles_token(text: &str) -> bool {
    let is_long_word = text.len() > 40 && !text.contains(['/', ' ']);
    text.starts_with("sk-") || is_long_word || find_well_known_credentials(text.as_bytes()).next().is_some()
}

/// Rejects a file that the group or others can access.
pub fn read_token(path: &Path) -> Result<SecretString> {
    let build_error = |detail: &dyn std::fmt::Display| {
        Error::from_message(ErrorKind::Config, format_args!("{}: {detail}", path.display()))
    };
    // A path that does not exist may be the token itself, so this message omits it.
    let metadata = path.metadata().map_err(|error| {
        Error::config(format_args!("cannot read token file: {error}"), "Check the path in fleet.toml")
    })?;
    let mode = metadata.permissions().mode() & 0o777;
    if mode & 0o077 != 0 {
        return Err(
            build_error(&format_args!("mode {mode:o} allows access by other users")).with_hint("Run chmod 600 on it")
        );
    }
    let bytes = if metadata.is_file() && metadata.len() <= MAX_TOKEN_BYTES { fs::read(path) } else { Ok(Vec::new()) };
    let token = decode_text(&bytes.map_err(|error| build_error(&error))?).trim().to_owned();
    let is_valid = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid.then(|| token.into()).ok_or_else(|| build_error(&"expected exactly one token and no other text"))
}

/// A digest that distinguishes tokens without revealing them. `providers.json` stores it.
pub fn compute_fingerprint(token: &str) -> String {
    compute_digest(["fingerprint", token])[..12].to_owned()
}
