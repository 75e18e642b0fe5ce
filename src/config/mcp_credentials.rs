//! Detects credentials in an `mcpServers` entry.

use std::collections::BTreeSet;

use reqwest::Url;
use serde_json::Value;

use crate::model::is_secret_name;

/// Whether `entry` clearly contains no credential. An unknown field is assumed to contain one.
pub(super) fn is_credential_free(entry: &Value) -> bool {
    entry.as_object().into_iter().flatten().all(|(field, value)| match (field.as_str(), value) {
        (_, Value::Null) | ("type", _) | ("timeout", Value::Number(_)) => true,
        ("env" | "headers", Value::Object(values)) => values.is_empty(),
        ("url", Value::String(url)) => is_credential_free_url(url),
        ("command", Value::String(command)) => is_credential_free_argument(command),
        ("args", Value::Array(words)) => {
            words.iter().all(|word| word.as_str().is_some_and(is_credential_free_argument))
        }
        _ => false,
    })
}

fn is_credential_free_url(text: &str) -> bool {
    let has_no_extras = |url: Url| !url.authority().contains('@') && url.query().is_none() && url.fragment().is_none();
    Url::parse(text).is_ok_and(has_no_extras) && !text.contains(['$', '%']) && find_random_tokens(text).next().is_none()
}

fn is_credential_free_argument(word: &str) -> bool {
    if word.contains("://") {
        return is_credential_free_url(word);
    }
    // These flags forward a value, or a file of values, under any name.
    let is_forwarding_flag =
        matches!(word, "-e" | "-H" | "-p" | "-u") || word.contains("--env") || word.contains("--header");
    let is_userinfo = word.split_once(':').is_some_and(|(_, rest)| rest.contains('@') && !rest.starts_with('@'));
    !(is_forwarding_flag
        || is_userinfo
        || word.contains('$')
        || is_secret_entry_name(word)
        || find_random_tokens(word).next().is_some())
}

/// Broader than `is_secret_name`, which must not match shell variables such as `GIT_AUTHOR_NAME`.
fn is_secret_entry_name(name: &str) -> bool {
    let name = name.to_lowercase();
    is_secret_name(&name)
        || ["auth", "bearer", "cookie"].iter().any(|keyword| name.contains(keyword))
        || name.split(|c: char| !c.is_alphanumeric()).any(|word| word == "dsn")
}

/// The substrings of `text` that look randomly generated.
fn find_random_tokens(text: &str) -> impl Iterator<Item = &str> {
    let is_random = |part: &str| {
        let count_transitions = |class: fn(&u8) -> bool| {
            part.as_bytes().windows(2).filter(|pair| class(&pair[0]) != class(&pair[1])).count()
        };
        let is_number = part.len() >= 12 && part.bytes().all(|byte| byte.is_ascii_digit());
        let is_mixed = part.len() >= 8
            && (count_transitions(u8::is_ascii_digit) >= 3 || count_transitions(u8::is_ascii_uppercase) >= 6);
        part.len() >= 24 || is_number || is_mixed
    };
    let is_long_with_digits = |run: &str| run.len() >= 16 && run.bytes().filter(u8::is_ascii_digit).count() >= 3;
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    runs.filter(move |run| is_long_with_digits(run) || run.split(['-', '_']).any(is_random))
}

/// The credentials in `entries`, sorted. A `${NAME}` reference is not one.
pub(super) fn find_secrets<'a>(entries: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let mut secrets = BTreeSet::new();
    entries.into_iter().for_each(|entry| collect_secrets("", entry, &mut secrets));
    secrets.into_iter().filter(|secret| !secret.is_empty() && !secret.contains("${")).collect()
}

/// Adds the credentials in `value` to `secrets`. `name` is the field, variable or flag that `value` belongs to.
fn collect_secrets(name: &str, value: &Value, secrets: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            for (field, value) in fields {
                let is_header = name == "headers" && !matches!(&*field.to_lowercase(), "accept" | "content-type");
                collect_secrets(if is_header { "secret" } else { field }, value, secrets);
            }
        }
        Value::Array(words) => {
            let flags =
                words.iter().map(|word| word.as_str().filter(|word| word.starts_with('-') && !word.contains('=')));
            for (flag, word) in std::iter::once(None).chain(flags).zip(words) {
                collect_secrets(flag.unwrap_or_default(), word, secrets);
            }
        }
        Value::String(text) => collect_string_secrets(name, text, secrets),
        _ => {}
    }
}

fn collect_string_secrets(name: &str, text: &str, secrets: &mut BTreeSet<String>) {
    secrets.extend(find_random_tokens(text).map(Into::into));
    let url = Url::parse(text).ok().filter(Url::has_host);
    if let Some(url) = &url {
        secrets.insert(url.password().unwrap_or(url.username()).to_owned());
        secrets.extend(
            url.query_pairs().filter(|(name, _)| is_secret_entry_name(name)).map(|(_, value)| value.into_owned()),
        );
    } else if is_secret_entry_name(name) && !text.starts_with("--") {
        // The token of `Bearer TOKEN` may be printed without the scheme.
        secrets.extend([text, text.rsplit(' ').next().unwrap_or_default()].map(Into::into));
    } else if let Some((name, text)) = text.split_once(['=', ':']).filter(|_| name != "nested") {
        let name = if is_secret_entry_name(name) { "secret" } else { "nested" };
        collect_string_secrets(name, text.trim(), secrets);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn common_entries_are_credential_free() {
        for entry in [
            json!({"type": "http", "url": "https://mcp.context7.example/v1/mcp", "headers": {}}),
            json!({"type": "stdio", "command": "npx", "args": ["-y", "@upstash/context7-mcp@1.0.14"], "env": {}}),
            json!({"command": "/usr/bin/npx", "args": ["@modelcontextprotocol/server-sequential-thinking"]}),
        ] {
            assert!(is_credential_free(&entry), "{entry}");
        }
    }

    #[test]
    fn detects_credential_in_any_field() {
        let uuid = "3f2b8c1e-77aa-4d10-9c55-0e1f2a3b4c5d";
        for (entry, secret) in [
            (json!({"url": "https://me:hunter2@a.example/mcp"}), Some("hunter2")),
            (json!({"url": "https://a.example/mcp?apiKey=hunter2&profile=default"}), Some("hunter2")),
            (json!({"url": format!("https://a.example/{uuid}/mcp")}), Some(uuid)),
            (json!({"url": "https://a.example/s/Ab3dE9xQ/mcp"}), Some("Ab3dE9xQ")),
            (json!({"url": "https://a.example", "headers": {"X-Who": "hunter2"}}), Some("hunter2")),
            (json!({"url": "https://a.example", "oauth": {"clientSecret": "hunter2"}}), Some("hunter2")),
            (json!({"url": "https://a.example", "headersHelper": "/bin/helper"}), None),
            (json!({"url": "https://a.example/${PATHWAY}"}), None),
            (json!({"command": "x", "env": {"DB_PASS": "hunter2", "MODE": "production"}}), Some("hunter2")),
            (json!({"command": "x", "args": ["--api-key", "hunter2", "verbose"]}), Some("hunter2")),
            (json!({"command": "x", "args": ["--token=hunter2"]}), Some("hunter2")),
            (json!({"command": "x", "args": ["--db=postgres://me:hunter2@db/app"]}), Some("hunter2")),
            (json!({"command": "x", "args": ["--env-file", ".env"]}), None),
        ] {
            assert!(!is_credential_free(&entry), "{entry}");
            assert_eq!(find_secrets([&entry]), Vec::from_iter(secret), "{entry}");
        }
    }
}
