//! Selects which of the user's MCP servers children can use.
//!
//! `--mcp-server` shares an entry with its credentials. A commit can change `.gbfleet/servers`, so a server that is
//! only listed there is shared only if its entry clearly contains no credential.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs, io,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

use super::mcp_credentials::{find_secrets, is_credential_free};
use crate::{
    model::{Error, ErrorKind, Result},
    util::{
        files::read_bytes,
        text::{decode_text, find_closest_match, format_truncated_list, truncate_to_line},
    },
};

const SERVER_LIST_FILE: &str = ".gbfleet/servers";
const MAX_LIST_BYTES: u64 = 64 << 10;
/// With either server, a child would act with the user's permissions instead of its seat's.
const RESERVED_NAMES: [&str; 2] = ["graphban", "gbfleet"];

#[derive(Clone, Default)]
pub struct SharedServers {
    pub entries: Map<String, Value>,
    pub notices: Vec<String>,
}

impl fmt::Debug for SharedServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.entries.keys().collect();
        f.debug_struct("SharedServers").field("entries", &names).field("notices", &self.notices).finish()
    }
}

impl SharedServers {
    /// The credentials in `entries`, for masking.
    pub fn list_secrets(&self) -> Vec<String> {
        find_secrets(self.entries.values())
    }
}

/// `flag_names` are the values of `--mcp-server`.
pub fn select_shared_servers(
    root: &Path,
    flag_names: &[String],
    variables: &BTreeMap<String, String>,
) -> Result<SharedServers> {
    let from_flags = flag_names.iter().map(|name| ("--mcp-server".to_owned(), name.trim().to_owned()));
    let requested: Vec<(String, String)> = from_flags.chain(read_server_list(root)?).collect();
    let mut shared = SharedServers::default();
    if requested.is_empty() {
        return Ok(shared);
    }
    let (settings_path, user_servers) = load_user_servers(root, variables)?;
    let mut seen = BTreeSet::new();
    for (index, (origin, name)) in requested.iter().enumerate().filter(|(_, (_, name))| seen.insert(name)) {
        let label = truncate_to_line(name, 80);
        let entry = find_server_entry(name, &user_servers, &settings_path)
            .map_err(|(message, hint)| Error::config(format_args!("{origin}: `{label}` {message}"), hint))?;
        if index < flag_names.len() || is_credential_free(entry) {
            shared.entries.insert(name.clone(), entry.clone());
        } else {
            shared.notices.push(format!(
                "{origin} requests MCP server {label}, which may contain a credential, so it is not shared. \
                 Pass --mcp-server {label} to share it"
            ));
        }
    }
    Ok(shared)
}

fn find_server_entry<'a>(
    name: &str,
    servers: &'a Map<String, Value>,
    settings_path: &Path,
) -> Result<&'a Value, (String, String)> {
    if RESERVED_NAMES.iter().any(|reserved| name.eq_ignore_ascii_case(reserved)) {
        let hint = "Remove it; each child has its own seat";
        return Err(("would give a child the user's permissions".into(), hint.into()));
    }
    if name.contains(['*', '?', '[']) {
        return Err(("is a pattern".into(), "List each server by name, so that new servers are not shared".into()));
    }
    servers.get(name).filter(|entry| entry.is_object()).ok_or_else(|| {
        let names: Vec<&str> =
            servers.keys().map(String::as_str).filter(|name| !RESERVED_NAMES.contains(name)).collect();
        let hint = match find_closest_match(name, names.iter().copied()).filter(|&closest| closest != name) {
            Some(closest) => format!("Did you mean `{closest}`?"),
            None if names.is_empty() => "Add it with `claude mcp add`, or remove the name".to_owned(),
            None => format!("Add it with `claude mcp add`, or name one of {}", format_truncated_list(&names)),
        };
        (format!("is not an MCP server in {}", settings_path.display()), hint)
    })
}

/// Each name in `SERVER_LIST_FILE`, preceded by its `FILE:LINE`.
fn read_server_list(root: &Path) -> Result<Vec<(String, String)>> {
    let path = root.join(SERVER_LIST_FILE);
    let build_error = |detail: &dyn fmt::Display| {
        Error::config(format_args!("{SERVER_LIST_FILE}: {detail}"), "Use a regular file with one name per line")
    };
    let bytes = match fs::symlink_metadata(&path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Vec::new(),
        // Errors quote the file's lines, so a committed symlink must not be followed to a private file.
        Ok(file) if !file.is_file() => return Err(build_error(&"not a regular file")),
        Ok(file) if file.len() > MAX_LIST_BYTES => return Err(build_error(&"exceeds the limit of 64 KiB")),
        _ => fs::read(&path).map_err(|error| build_error(&error))?,
    };
    let text = decode_text(&bytes).replace("\r\n", "\n");
    let names = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    let names = (1..).zip(names).filter(|(_, name)| !name.is_empty());
    Ok(names.map(|(line, name)| (format!("{SERVER_LIST_FILE}:{line}"), name.to_owned())).collect())
}

/// The path of the user's settings file, and its servers. As in claude, project-scoped entries take precedence.
fn load_user_servers(root: &Path, variables: &BTreeMap<String, String>) -> Result<(PathBuf, Map<String, Value>)> {
    let directory =
        ["CLAUDE_CONFIG_DIR", "HOME"].iter().find_map(|name| variables.get(*name).filter(|value| !value.is_empty()));
    let directory =
        directory.ok_or_else(|| Error::from_message(ErrorKind::Config, "cannot find MCP servers: HOME is not set"))?;
    let path = Path::new(directory).join(".claude.json");
    let build_error = |detail: &dyn fmt::Display| {
        Error::config(format_args!("{}: {detail}", path.display()), "Fix the file, or share no MCP server")
    };
    let settings: Value = match read_bytes(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Value::Null,
        Err(error) => return Err(build_error(&error)),
        Ok(bytes) => serde_json::from_str(&decode_text(&bytes)).map_err(|error| build_error(&error))?,
    };
    let resolved = root.canonicalize().unwrap_or_else(|_| root.to_owned());
    let project = |root: &Path| &settings["projects"][&*root.to_string_lossy()];
    let scopes = [&settings, project(&resolved), project(root)].map(|scope| scope["mcpServers"].as_object().cloned());
    Ok((path, scopes.into_iter().flatten().flatten().collect()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Uses one temporary directory as both the configuration directory and the repository.
    fn select_from_fixture(flag_names: &[&str], list: &str) -> Result<SharedServers> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().to_str().unwrap();
        let settings = json!({
            "mcpServers": {
                "docs": {"type": "http", "url": "https://docs.example/mcp"},
                "tracker": {"type": "http", "url": "https://t.example/mcp", "headers": {"Authorization": "Bearer hunter2"}},
                "graphban": {"url": "https://g.example/mcp"},
            },
            "projects": {
                path: {"mcpServers": {"docs": {"url": "https://ours.example/mcp"}}},
                "/elsewhere": {"mcpServers": {"theirs": {"command": "x"}}},
            },
        });
        fs::write(directory.path().join(".claude.json"), settings.to_string()).unwrap();
        fs::create_dir(directory.path().join(".gbfleet")).unwrap();
        fs::write(directory.path().join(SERVER_LIST_FILE), list).unwrap();
        let variables = [("HOME", "/nowhere"), ("CLAUDE_CONFIG_DIR", path)].map(|(a, b)| (a.into(), b.into()));
        select_shared_servers(
            directory.path(),
            &flag_names.iter().map(|&name| name.into()).collect::<Vec<_>>(),
            &variables.into(),
        )
    }

    #[test]
    fn only_flag_shares_server_with_credential() {
        let list = "\u{feff}# ours\r\ndocs # for look-ups\r\ntracker\r\n";
        let from_list = select_from_fixture(&[], list).unwrap();
        assert_eq!(json!(from_list.entries), json!({"docs": {"url": "https://ours.example/mcp"}}));
        assert!(matches!(&from_list.notices[..], [notice] if notice.contains("--mcp-server tracker")));
        let from_flag = select_from_fixture(&["tracker"], list).unwrap();
        assert_eq!((from_flag.entries.len(), from_flag.notices.len()), (2, 0));
        assert_eq!(from_flag.list_secrets(), ["Bearer hunter2", "hunter2"]);
        assert!(!format!("{from_flag:?}").contains("hunter2"));
    }

    #[test]
    fn rejects_patterns_and_unknown_or_reserved_names() {
        for (name, expected) in [
            ("doc*", "is a pattern"),
            ("trakcer", "Did you mean `tracker`?"),
            ("theirs", "name one of docs, tracker"),
            ("graphban", "the user's permissions"),
            ("GBFleet", "the user's permissions"),
        ] {
            for (origin, result) in [
                ("--mcp-server", select_from_fixture(&[name], "")),
                (".gbfleet/servers:1", select_from_fixture(&[], name)),
            ] {
                let message = result.unwrap_err().to_string();
                assert!(message.starts_with(origin) && message.contains(expected), "{message}");
            }
        }
    }
}
