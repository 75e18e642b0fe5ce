//! Validates names that become part of branch, file and service unit names.

pub fn is_plain_name(name: &str) -> bool {
    (1..=40).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Returns the name in lowercase, because it may name a file.
pub fn parse_plain_name(text: &str) -> Result<String, String> {
    (is_plain_name(text) && text.starts_with(|c: char| c.is_ascii_alphanumeric()))
        .then(|| text.to_lowercase())
        .ok_or("expected up to 40 letters, digits, dashes and underscores".into())
}

pub fn parse_wave_name(text: &str) -> Result<String, String> {
    let has_valid_characters = text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
    let is_valid_ref = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !text.ends_with('.')
        && !text.contains("..")
        && !text.ends_with(".lock");
    (has_valid_characters && is_valid_ref && text.len() <= 64)
        .then(|| text.to_owned())
        .ok_or("expected a valid branch name of up to 64 letters, digits, dashes, underscores and dots".into())
}
