//! The user's git config, and the parts of it that a slot may see.

use std::{collections::BTreeMap, path::Path};

use super::{command::GitCommand, objects::GitIdentity};
use crate::model::Result;

/// The keys and key prefixes that a slot inherits. Others can contain tokens, as remote URLs do.
const INHERITED_CONFIG_KEYS: [&str; 11] = [
    "core.autocrlf",
    "core.eol",
    "core.safecrlf",
    "core.whitespace",
    "core.ignorecase",
    "core.precomposeunicode",
    "core.attributesfile",
    "core.excludesfile",
    "core.hookspath",
    "filter.",
    "merge.",
];

#[derive(Clone, Default)]
pub(in crate::repo) struct GitConfig {
    /// The last value of each key, in any scope.
    values: BTreeMap<String, String>,
    /// The entries of the global scope, in order.
    global_entries: Vec<(String, String)>,
}

/// The values can contain credentials.
impl std::fmt::Debug for GitConfig {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("GitConfig")
    }
}

impl GitConfig {
    pub(super) fn from_checkout(root: &Path) -> Result<Self> {
        let output = GitCommand::in_checkout(root).args(["config", "--list", "--show-scope", "-z"]).read_text()?;
        let (fields, mut config) = (Vec::from_iter(output.split_terminator('\0')), Self::default());
        // The `command` scope has only gbfleet's own overrides.
        for [scope, entry] in fields.as_chunks().0.iter().filter(|[scope, _]| *scope != "command") {
            let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            config.values.insert(key.into(), value.into());
            config.global_entries.extend((*scope == "global").then(|| (key.into(), value.into())));
        }
        Ok(config)
    }

    pub(super) fn get_value(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// The name and value of each remote that has the key `remote.NAME{suffix}`.
    pub fn list_remote_values(&self, suffix: &str) -> Vec<(&str, &str)> {
        self.iter_entries().filter_map(|(key, value)| Some((key.strip_circumfix("remote.", suffix)?, value))).collect()
    }

    fn iter_entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(key, value)| (&**key, &**value))
    }

    /// The identity in the environment `variables` or the config. git's guess from the hostname is not accepted.
    pub(super) fn find_identity(&self, variables: &BTreeMap<String, String>) -> Option<GitIdentity> {
        let find_value = |variable: &str, keys: &[&str]| {
            let configured = keys.iter().filter_map(|key| self.values.get(*key));
            let is_valid = |value: &&String| git2::Signature::now(value, "x").is_ok();
            variables.get(variable).into_iter().chain(configured).find(is_valid).cloned()
        };
        let email =
            find_value("GIT_AUTHOR_EMAIL", &["author.email", "user.email"]).or_else(|| find_value("EMAIL", &[]));
        Some(GitIdentity { name: find_value("GIT_AUTHOR_NAME", &["author.name", "user.name"])?, email: email? })
    }

    pub fn iter_inherited_entries(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_inherited = |key: &str| {
            INHERITED_CONFIG_KEYS.iter().any(|known| key == *known || (known.ends_with('.') && key.starts_with(known)))
        };
        self.iter_entries().filter(move |(key, _)| is_inherited(key))
    }

    /// See `Repo::format_global_config`.
    pub(super) fn format_global_entries(&self) -> (String, bool) {
        // Includes are already expanded, and signing needs keys that the sandbox hides.
        let is_unusable =
            |key: &str| key.starts_with("include") || key.starts_with("credential.") || key.ends_with(".gpgsign");
        let (omitted, entries): (Vec<_>, Vec<_>) =
            self.global_entries.iter().partition(|(key, value)| may_contain_token(key, value));
        let entries = entries.into_iter().filter(|(key, _)| !is_unusable(key));
        (entries.filter_map(|(key, value)| format_config_entry(key, value)).collect(), !omitted.is_empty())
    }
}

fn may_contain_token(key: &str, value: &str) -> bool {
    let has_url_user = |text: &str| {
        text.split_once("://").is_some_and(|(scheme, rest)| {
            scheme.contains("http") && rest.split('/').next().is_some_and(|host| host.contains('@'))
        })
    };
    ["token", "pass", "secret", "extraheader", "apikey"].iter().any(|word| key.to_lowercase().contains(word))
        || has_url_user(key)
        || has_url_user(value)
        || (key.starts_with("credential.") && value.contains("password"))
}

/// One entry in the syntax of a git config file. `None` if `key` has no section.
pub(in crate::repo) fn format_config_entry(key: &str, value: &str) -> Option<String> {
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
    let (section, name) = key.rsplit_once('.')?;
    let header =
        section.split_once('.').map_or(section.to_owned(), |(outer, inner)| format!("{outer} {}", quote(inner)));
    Some(format!("[{header}]\n\t{name} = {}\n", quote(value)))
}
