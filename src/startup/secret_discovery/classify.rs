//! Classifies a value as secret or not, from its name and its form.

use std::path::Path;

use serde_json::Value;

use crate::model::{MIN_SECRET_LENGTH, MIN_SUBSTRING_LENGTH, is_secret_name};

/// Default credentials and boolean values, which also occur in ordinary code.
const PLACEHOLDERS: &str = "password postgres changeme admin root user guest test testing dev local demo example \
    sample dummy fake mock secret token key pass passwd default mysql mariadb mongo mongodb redis docker ollama app \
    master develop true false yes no on off none null nil empty unset todo tbd fixme 1234 12345 123456 1234567 \
    mailpit mailhog minio minioadmin abc123 foo bar foobar";
/// Words that make a name refer to a setting (`TOKEN_TTL`) or to a key that is not a credential (`SORT_KEY`).
const SETTING_WORDS: &str = "type kind name id prefix suffix header field file path dir url algorithm alg format mode \
    version length size min max limit count ttl timeout expiry expires expiration lifetime rounds use enable enabled \
    required public sort primary partition cache backend storage store host uri endpoint region realm";
/// A lower-case word or a number of fewer bytes is too common to search for without its name.
const MIN_PLAIN_WORD_LENGTH: usize = 6;

/// Whether `value` is a number, one word, a path or a URL, all of which occur in ordinary code.
pub(super) fn is_ordinary_value(value: &str) -> bool {
    let is_address =
        value.contains("://") && parse_url_password(value).is_none_or(is_placeholder) && !has_random_word(value);
    is_address
        || is_path(value)
        || value.chars().all(|c| c.is_ascii_lowercase())
        || value.chars().all(|c| c.is_ascii_digit() || matches!(c, '.' | ':'))
}

/// The text to search for if `value` is a secret under `name`: the value, or `name=value` if it is too short for that.
pub(crate) fn select_secret(name: &str, value: &str) -> Option<String> {
    if value.is_empty() || is_placeholder(value) || is_path(value) {
        return None;
    }
    if value.len() >= MIN_SUBSTRING_LENGTH {
        let is_ordinary = is_ordinary_value(value) || is_identifier(value) || value.contains(' ');
        let is_secret = (is_secret_name(name) && !is_setting_name(name)) || is_passphrase(value) || !is_ordinary;
        return is_secret.then(|| value.to_owned());
    }
    // A plain word can be a password, but under a name such as `SESSION_KEY` it is an identifier.
    let is_word = value.bytes().all(|byte| byte.is_ascii_lowercase());
    let min_length = match is_ordinary_value(value) {
        true if is_word && !["pass", "pw", "secret"].iter().any(|marker| name.to_lowercase().contains(marker)) => {
            MIN_SUBSTRING_LENGTH
        }
        true => MIN_PLAIN_WORD_LENGTH,
        false => MIN_SECRET_LENGTH,
    };
    is_credential_name(name)
        .then(|| if value.len() >= min_length { value.to_owned() } else { format!("{}={value}", name.trim()) })
}

/// Whether a short value that has no name is distinctive enough to search for.
pub(crate) fn is_short_secret(value: &str) -> bool {
    value.len() >= MIN_PLAIN_WORD_LENGTH && has_letter_and_digit(value) && !is_placeholder(value)
}

pub(crate) fn find_url_password(url: &str) -> Option<String> {
    let password = parse_url_password(url)?;
    select_secret("password", password).filter(|selected| selected == password)
}

fn parse_url_password(url: &str) -> Option<&str> {
    Some(url.split_once("://")?.1.split('/').next()?.rsplit_once('@')?.0.split_once(':')?.1)
}

/// `headers` has `Name: value` pairs, separated by newlines or commas.
pub(crate) fn find_header_secrets(headers: &str) -> impl Iterator<Item = &str> {
    headers.split(['\n', ',']).filter_map(|header| {
        let (name, value) = header.split_once([':', '='])?;
        // The last word skips a scheme such as `Bearer`.
        let (name, value) = (name.to_lowercase(), value.split_whitespace().last()?);
        let is_named = is_secret_name(&name) || name.contains("auth") || name.contains("cookie");
        let is_distinctive = value.len() >= MIN_SUBSTRING_LENGTH || is_short_secret(value);
        ((is_named && is_distinctive) || has_random_word(value)).then_some(value)
    })
}

/// The secrets in a `.env`, JSON, YAML or key file. `file_name` names the value of a file that holds only one.
pub(crate) fn find_file_secrets(file_name: &str, text: &str) -> Vec<String> {
    let mut found = Vec::new();
    let json = serde_json::from_str::<Value>(text).ok().filter(|json| json.is_object() || json.is_array());
    if let Some(json) = &json {
        collect_json_secrets(file_name, json, &mut found);
    } else if !text.trim().contains(['\n', '\0', '=', ':', char::REPLACEMENT_CHARACTER]) {
        collect_assigned_secrets(file_name, text.trim(), &mut found);
    }
    for line in text.split(|c: char| (c.is_control() && c != '\t') || c == char::REPLACEMENT_CHARACTER) {
        if let Some((name, value)) = parse_assignment(line).filter(|_| json.is_none()) {
            collect_assigned_secrets(name, value, &mut found);
        }
        let words = line.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-".contains(c));
        found.extend(words.filter(|word| word.split(['/', '_', '-']).any(is_random)).map(str::to_owned));
    }
    found
}

fn collect_json_secrets(name: &str, json: &Value, found: &mut Vec<String>) {
    match json {
        Value::Object(fields) => fields.iter().for_each(|(name, value)| collect_json_secrets(name, value, found)),
        Value::Array(values) => values.iter().for_each(|value| collect_json_secrets(name, value, found)),
        Value::String(text) => collect_assigned_secrets(name, text.trim(), found),
        Value::Number(number) => collect_assigned_secrets(name, &number.to_string(), found),
        Value::Null | Value::Bool(_) => {}
    }
}

fn collect_assigned_secrets(name: &str, value: &str, found: &mut Vec<String>) {
    found.extend(select_secret(name, value).into_iter().chain(find_url_password(value)));
}

/// Parses `name=value` or `name: value`, without the value's quotes or a trailing comment.
fn parse_assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.trim_start().split_once(['=', ':']).filter(|(name, _)| !name.starts_with('#'))?;
    let value = value.trim_start();
    let unquote = |quote: char| {
        let inner = value.strip_prefix(quote)?;
        let (end, _) = inner.match_indices(quote).find(|(offset, _)| !inner[..*offset].ends_with('\\'))?;
        Some(&inner[..end]).filter(|text| !text.is_empty())
    };
    let unquoted = unquote('"').or_else(|| unquote('\''));
    let parse_unquoted = || value.split(" #").next().unwrap_or(value).trim_matches([' ', '\t', '"', '\'', ',', ';']);
    Some((name.trim_start_matches("export "), unquoted.unwrap_or_else(parse_unquoted)))
}

/// Stricter than `is_secret_name`, which also accepts `MAX_TOKENS` and `KEYBOARD_LAYOUT`.
fn is_credential_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let words = || name.split(|c: char| !c.is_alphabetic());
    let suffixes = ["password", "passwd", "passphrase", "passcode", "secret", "token", "apikey", "credential"];
    let is_credential_word = |word: &str| {
        matches!(word, "key" | "pass" | "pwd" | "pw" | "pin" | "pat" | "credentials")
            || suffixes.iter().any(|suffix| word.ends_with(suffix))
    };
    // In `CACHE_PASSWORD`, the last word says what the value is.
    let last_word = words().rfind(|word| !word.is_empty()).filter(|word| *word != "key");
    last_word.is_some_and(is_credential_word)
        || (words().any(is_credential_word)
            && !words().any(|word| SETTING_WORDS.split(' ').any(|setting| setting == word)))
}

/// Whether the last word of `name` says that the value configures a credential, as in `TOKEN_HEADER`.
fn is_setting_name(name: &str) -> bool {
    let last_word = name.split(|c: char| !c.is_alphabetic()).rfind(|word| !word.is_empty()).unwrap_or_default();
    SETTING_WORDS.split(' ').any(|word| word.eq_ignore_ascii_case(last_word))
}

/// Up to four words or small numbers, as in `us-east-1`, `localhost:6379` or `Authorization`.
pub(crate) fn is_identifier(value: &str) -> bool {
    let is_word = |part: &str| {
        let mut bytes = part.bytes();
        part.len() <= 14
            && bytes.next().is_some_and(|byte| byte.is_ascii_alphabetic())
            && bytes.all(|byte| byte.is_ascii_lowercase())
    };
    let is_number = |part: &str| part.len() <= 5 && part.bytes().all(|byte| byte.is_ascii_digit());
    let parts: Vec<&str> = value.split(['-', '_', '.', ':']).collect();
    parts.len() <= 4 && parts.iter().all(|part| is_word(part) || is_number(part))
}

fn is_placeholder(value: &str) -> bool {
    let is_short = value.len() < MIN_SUBSTRING_LENGTH;
    PLACEHOLDERS
        .split(' ')
        .any(|placeholder| placeholder == value || (is_short && placeholder.eq_ignore_ascii_case(value)))
        || (is_short && value.chars().all(|c| value.starts_with(c)))
}

/// Four or more lower-case words, as passphrase generators and wallets write them.
fn is_passphrase(value: &str) -> bool {
    let is_word = |word: &str| word.len() >= 3 && word.bytes().all(|byte| byte.is_ascii_lowercase());
    value.len() >= 20 && value.split(' ').count() >= 4 && value.split(' ').all(is_word)
}

/// Excludes base64 keys, of which 1 in 64 starts with a slash.
fn is_path(value: &str) -> bool {
    let has_byte = |class: fn(&u8) -> bool| value.as_bytes().iter().any(class);
    let is_base64 = value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    let is_mixed = has_byte(u8::is_ascii_uppercase) && has_byte(u8::is_ascii_lowercase);
    let has_long_run = value.split('/').any(|name| name.len() >= 16);
    let has_path_prefix = ["/", "./", "../", "~/"].iter().any(|prefix| value.starts_with(prefix));
    let is_dotfile = value.starts_with('.') && !has_byte(u8::is_ascii_uppercase) && !has_byte(u8::is_ascii_digit);
    let has_only_path_characters = value.chars().all(|c| c.is_alphanumeric() || "/._-~+=@: ".contains(c));
    let is_key = is_base64 && is_mixed && has_long_run;
    (has_path_prefix || is_dotfile) && ((has_only_path_characters && !is_key) || Path::new(value).exists())
}

fn has_random_word(value: &str) -> bool {
    value.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
}

fn is_random(word: &str) -> bool {
    word.len() >= 16 && has_letter_and_digit(word)
}

fn has_letter_and_digit(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit()) && word.contains(|c: char| c.is_ascii_alphabetic())
}
