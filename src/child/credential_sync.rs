//! Synchronizes a child's copy of a CLI's login file with the user's.
//!
//! A refresh token is valid once, so a child's refresh must reach the user's file, and through it the other children, or
//! they are all logged out. A symlink cannot do this: a Landlock rule applies to one inode, and CLIs replace the file.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::job_files::open_regular_file;
use crate::util::files::{FileMode, write_atomically};

pub(super) const SYNC_INTERVAL: Duration = Duration::from_millis(100);
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct CredentialSync {
    #[serde(rename = "users")]
    user_path: PathBuf,
    #[serde(rename = "childs")]
    child_path: PathBuf,
    /// A JSON pointer to the refresh token. With a leading `/*`, it and `refreshable_keys` apply to each top-level entry.
    #[serde(rename = "token")]
    token_pointer: String,
    /// The keys that a refresh rewrites. The child's changes to other keys are discarded.
    #[serde(rename = "renewed")]
    refreshable_keys: Vec<String>,
    /// In a file with several logins, the only entry that the child gets.
    #[serde(default)]
    entry: Option<String>,
    /// The shared part of the user's file after the last successful sync.
    #[serde(skip)]
    last_synced: Option<Value>,
}

impl CredentialSync {
    pub fn new(
        user_path: PathBuf,
        child_path: PathBuf,
        token_pointer: &str,
        refreshable_keys: &[&str],
        entry: Option<String>,
    ) -> Self {
        let refreshable_keys = refreshable_keys.iter().map(|&key| key.into()).collect();
        Self { user_path, child_path, token_pointer: token_pointer.into(), refreshable_keys, entry, last_synced: None }
    }

    pub(super) fn has_user_file(&self) -> bool {
        self.user_path.exists()
    }

    /// Copies a refresh from the child's file to the user's, unless that has changed too. Then updates the child's file.
    pub(super) fn sync_files(&mut self) -> io::Result<()> {
        // The user's file may be a symlink, and must stay one.
        let user_path = self.user_path.canonicalize()?;
        let mut user_login = read_credentials(&user_path)?;
        let child_login = read_credentials(&self.child_path).map_or_default(Value::Object);
        let mut shared = self.select_shared_keys(&user_login);
        if self.last_synced.as_ref() == Some(&shared) {
            self.merge_refreshed_keys(&mut user_login, &shared, &child_login);
            if self.select_shared_keys(&user_login) != shared {
                write_credentials(&user_path, &user_login)?;
                shared = self.select_shared_keys(&user_login);
            }
        }
        if child_login != shared {
            write_credentials(&self.child_path, &shared)?;
        }
        self.last_synced = Some(shared);
        Ok(())
    }

    fn merge_refreshed_keys(&self, user_login: &mut Map<String, Value>, shared: &Value, child_login: &Value) {
        let pointer = self.token_pointer.trim_prefix("/*");
        let has_token = |login: &Value| login.pointer(pointer).and_then(Value::as_str).is_some_and(|it| !it.is_empty());
        let merge_entry = |user_entry: &mut Map<String, Value>, shared: &Value, child_entry: &Value| {
            // A child that loses a concurrent refresh clears its token, which must not log out the others.
            if has_token(shared) && has_token(child_entry) {
                let keys = self.refreshable_keys.iter();
                user_entry.extend(keys.filter_map(|key| Some((key.clone(), child_entry.get(key)?.clone()))));
            }
        };
        if !self.token_pointer.starts_with("/*") {
            return merge_entry(user_login, shared, child_login);
        }
        for (name, entry) in user_login.iter_mut().filter_map(|(name, entry)| Some((name, entry.as_object_mut()?))) {
            merge_entry(entry, &shared[name], &child_login[name]);
        }
    }

    /// Omits the user's logins to MCP servers and to other providers, which the same file may contain.
    fn select_shared_keys(&self, login: &Map<String, Value>) -> Value {
        let is_shared =
            |key: &String| self.entry.as_ref().map_or(!key.to_lowercase().contains("mcp"), |entry| entry == key);
        login.clone().into_iter().filter(|(key, _)| is_shared(key)).collect()
    }
}

fn read_credentials(path: &Path) -> io::Result<Map<String, Value>> {
    Ok(serde_json::from_reader(io::BufReader::new(open_regular_file(path)?.take(MAX_FILE_BYTES)))?)
}

fn write_credentials(path: &Path, login: &impl Serialize) -> io::Result<()> {
    write_atomically(path, &serde_json::to_vec(login)?, FileMode::Private)
}
