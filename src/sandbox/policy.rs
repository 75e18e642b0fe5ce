//! The environment variables and filesystem policy of one process. Variables are passed by allowlist.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fmt, io,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    filesystem_policy::{FilesystemPolicy, resolve_path},
    landlock::restrict_command,
};
use crate::{
    model::{Error, Result, Variables},
    util::text::matches_any_pattern,
};

/// A final `*` matches any suffix. Build directories such as `CARGO_TARGET_DIR` and `VIRTUAL_ENV` are omitted, since
/// slots that shared one would test each other's code.
const ALLOWED_VARIABLES: &str = "\
    PATH HOME USER LOGNAME SHELL LANG LANGUAGE LC_* TZ TZDIR TERM COLORTERM NO_COLOR \
    XDG_CONFIG_HOME XDG_CACHE_HOME XDG_DATA_HOME XDG_STATE_HOME \
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR NIX_SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS \
    GIT_SSL_CAINFO PIP_CERT CARGO_HTTP_CAINFO \
    GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_CONFIG_NOSYSTEM GIT_EXEC_PATH \
    CARGO_HOME CARGO_BUILD_JOBS CARGO_NET_OFFLINE CARGO_INCREMENTAL RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTFLAGS RUSTC_WRAPPER \
    NVM_DIR VOLTA_HOME PNPM_HOME COREPACK_HOME COREPACK_ENABLE_* NODE_OPTIONS npm_config_cache npm_config_offline \
    PYENV_ROOT PYENV_VERSION CONDA_PREFIX UV_CACHE_DIR UV_PYTHON UV_PYTHON_INSTALL_DIR UV_OFFLINE PIP_CACHE_DIR \
    GOROOT GOPATH GOCACHE GOMODCACHE GOFLAGS GOTOOLCHAIN JAVA_HOME GRADLE_USER_HOME ANDROID_HOME DOTNET_ROOT \
    ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR RBENV_ROOT GEM_HOME GEM_PATH \
    CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS PKG_CONFIG_PATH LD_LIBRARY_PATH LIBRARY_PATH CPATH SDKROOT DEVELOPER_DIR";

/// `--pass-env` cannot pass these.
const FORBIDDEN_VARIABLES: [&str; 2] = ["GBFLEET_*", "SSH_AUTH_SOCK"];

#[derive(Clone, Default)]
pub struct SandboxPolicy {
    variables: BTreeMap<String, OsString>,
    /// `None` if the process is not confined.
    filesystem: Option<FilesystemPolicy>,
}

/// Omits the variables' values, which include credentials.
impl fmt::Debug for SandboxPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.variables.keys();
        f.debug_struct("SandboxPolicy").field("variables", &names).field("filesystem", &self.filesystem).finish()
    }
}

impl SandboxPolicy {
    /// An unconfined policy with those of `variables` that are on the allowlist or match `extra_patterns`.
    pub(crate) fn from_allowed_variables(variables: &Variables, extra_patterns: &[String]) -> Self {
        let patterns = || ALLOWED_VARIABLES.split_whitespace().chain(extra_patterns.iter().map(String::as_str));
        let is_allowed =
            |name: &str| matches_any_pattern(name, patterns()) && !matches_any_pattern(name, FORBIDDEN_VARIABLES);
        let allowed = variables.iter().filter(|(name, _)| is_allowed(name));
        Self { variables: allowed.map(|(name, value)| (name.clone(), value.into())).collect(), filesystem: None }
    }

    pub(super) fn with_filesystem_policy(mut self, filesystem: FilesystemPolicy) -> Self {
        // A hidden `PATH` entry, such as the checkout's `.venv`, would shadow programs that can be executed.
        if let Some(path) = self.variables.get_mut("PATH") {
            let visible = std::env::split_paths(path).filter(|entry| !filesystem.is_hidden(&resolve_path(entry)));
            *path = std::env::join_paths(visible).unwrap_or_default();
        }
        Self { filesystem: Some(filesystem), ..self }
    }

    pub(crate) fn filesystem(&self) -> Option<&FilesystemPolicy> {
        self.filesystem.as_ref()
    }

    pub(super) fn filesystem_mut(&mut self) -> Option<&mut FilesystemPolicy> {
        self.filesystem.as_mut()
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.filesystem.is_some()
    }

    /// A hint for a denied access in `output`. `None` if there is none, or the process is not confined.
    pub(crate) fn explain_denial(&self, output: &str) -> Option<String> {
        self.filesystem.as_ref()?.explain_denial(output)
    }

    /// Takes the filesystem policy of `overlay`, and its variables in preference to those of `self`.
    pub(crate) fn with_overlay(mut self, overlay: &Self) -> Self {
        self.variables.extend(overlay.variables.clone());
        Self { filesystem: overlay.filesystem.clone(), ..self }
    }

    pub(super) fn with_readable(mut self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        if let Some(filesystem) = &mut self.filesystem {
            filesystem.readable.extend(paths);
        }
        self
    }

    pub(crate) fn with_writable(mut self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        if let Some(filesystem) = &mut self.filesystem {
            filesystem.writable.extend(paths);
        }
        self
    }

    pub(crate) fn with_variable(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.to_owned(), value.into());
        self
    }

    pub(crate) fn get_variable(&self, name: &str) -> Option<&OsString> {
        self.variables.get(name)
    }

    /// A final `*` in one of `patterns` matches any suffix.
    pub(crate) fn without_variables(mut self, patterns: &[String]) -> Self {
        self.variables.retain(|name, _| !matches_any_pattern(name, patterns.iter().map(String::as_str)));
        self
    }

    pub(super) fn with_first_on_path(self, directory: &Path) -> Self {
        let mut path = directory.as_os_str().to_owned();
        path.push(":");
        path.push(self.variables.get("PATH").map_or("/usr/local/bin:/usr/bin:/bin".as_ref(), OsString::as_os_str));
        self.with_variable("PATH", path)
    }

    /// Adds 127.0.0.1 to `NO_PROXY`, since a proxy cannot reach the relay.
    pub(super) fn with_loopback_unproxied(self) -> Self {
        let mut values = ["no_proxy", "NO_PROXY"].iter().filter_map(|name| self.variables.get(*name)?.to_str());
        let hosts = match values.find(|hosts| !hosts.is_empty()) {
            None => "127.0.0.1".to_owned(),
            Some("*") => "*".to_owned(),
            Some(hosts) => format!("{hosts},127.0.0.1"),
        };
        self.with_variable("NO_PROXY", &hosts).with_variable("no_proxy", hosts)
    }

    /// Replaces the environment of `command`, without confining it.
    pub(crate) fn apply_variables(&self, command: &mut Command) {
        command.env_clear().envs(&self.variables);
    }

    pub(crate) fn confine_command(&self, command: &mut Command) -> io::Result<()> {
        self.filesystem.as_ref().map_or(Ok(()), |filesystem| restrict_command(command, filesystem))
    }
}

pub(crate) fn validate_pass_env(name: &str, variables: &Variables) -> Result<()> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        // `name` may be `NAME=secret`, so the message omits it.
        Err(Error::config("--pass-env takes only a variable name", "Export the variable, and write --pass-env NAME"))
    } else if matches_any_pattern(name, FORBIDDEN_VARIABLES) {
        Err(Error::config(
            format_args!("--pass-env {name}: this variable is never passed to children"),
            "Omit the flag",
        ))
    } else if !variables.contains_key(name) {
        Err(Error::config(format_args!("--pass-env {name}: that variable is not set"), "Export it, or omit the flag"))
    } else {
        Ok(())
    }
}
