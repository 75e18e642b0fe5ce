//! Assembles the [`SandboxPolicy`] of every agent and every setup or verify command of a wave.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{
    checkout_isolation::{CheckoutIsolation, IsTracked},
    filesystem_policy::FilesystemPolicy,
    known_paths,
    level::SandboxLevel,
    policy::SandboxPolicy,
    stubs::CommandStubs,
};
use crate::{
    model::{PathContext, Result, Variables},
    util::files::{FileMode, write_atomically},
};

const PYTHON_HOOK: &str = include_str!("../../stubs/sitecustomize.py");

/// The user's options for the sandbox.
pub(crate) struct SandboxInputs<'a> {
    /// The supervisor's environment.
    pub variables: &'a Variables,
    /// The names given to `--pass-env`.
    pub pass_env: &'a [String],
    /// `pass_env` and the variables that providers pass on.
    pub passed_variables: &'a [String],
    pub level: SandboxLevel,
    /// `--readable` and `--writable`.
    pub extra_paths: FilesystemPolicy,
    /// The seats file and token files.
    pub secret_files: Vec<PathBuf>,
    pub stubs: CommandStubs,
}

/// The facts about the user's checkout that the sandbox depends on.
pub(crate) struct CheckoutLayout {
    pub root: PathBuf,
    /// Every worktree and the git directory.
    pub hidden_paths: Vec<PathBuf>,
    /// What git reads from a slot, such as the object directories.
    pub readable_paths: Vec<PathBuf>,
    /// The user's global git configuration without credentials, and whether it had any.
    pub git_config: (String, bool),
    pub has_python_files: bool,
    pub is_tracked: IsTracked,
}

/// Where a process runs, and the values of its `GBFLEET_*` variables.
pub(crate) struct ProcessContext<'a> {
    pub slot_directory: &'a Path,
    pub worktree: &'a Path,
    pub temp_directory: &'a Path,
    pub item_id: &'a str,
    pub step: &'a str,
    pub attempt: u32,
    pub candidate_number: Option<u32>,
    pub port: u16,
}

/// What an agent needs beyond the base policy.
#[derive(Debug)]
pub(crate) struct AgentAccess {
    /// The base policy with the vendor's variables.
    pub environment: SandboxPolicy,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}

pub(crate) struct Sandbox {
    level: SandboxLevel,
    base_policy: SandboxPolicy,
    checkout: CheckoutIsolation,
    stubs: CommandStubs,
    /// Holds a short symlink to each slot's temporary directory, since a socket path is limited to 107 bytes.
    temp_links: Option<tempfile::TempDir>,
}

impl Sandbox {
    /// Writes the configuration files that children read to `workspace`.
    pub fn new(inputs: SandboxInputs<'_>, checkout: CheckoutLayout, workspace: &Path) -> Result<Self> {
        let base_policy = build_base_policy(&inputs, &checkout, workspace)?;
        let python_hook = checkout.has_python_files.then(|| workspace.join("settings/python"));
        if let Some(directory) = &python_hook {
            install_file(&directory.join("sitecustomize.py"), PYTHON_HOOK)?;
        }
        Ok(Self {
            level: inputs.level,
            base_policy,
            checkout: CheckoutIsolation::new(checkout.root, checkout.is_tracked, inputs.passed_variables, python_hook),
            stubs: inputs.stubs,
            temp_links: tempfile::Builder::new().prefix("gb").tempdir().ok(),
        })
    }

    pub fn level(&self) -> &SandboxLevel {
        &self.level
    }

    /// The policy that every other one extends. It has no vendor's variables and no access to a slot.
    pub fn base_policy(&self) -> &SandboxPolicy {
        &self.base_policy
    }

    /// The policy of setup and verify. In a check slot, they cannot read the checkout's tracked files.
    pub fn build_command_policy(&self, process: &ProcessContext<'_>, is_check_slot: bool) -> SandboxPolicy {
        let policy = self.add_slot_access(self.base_policy.clone(), process);
        let policy = if is_check_slot { self.checkout.hide_tracked_files(policy) } else { policy };
        // With `CI` set, test runners neither prompt nor watch for changes.
        policy.with_variable("CI", "true").with_writable([process.worktree.to_owned()])
    }

    /// `uses_relay`: the agent connects to the supervisor's MCP relay on the loopback interface.
    pub fn build_agent_policy(
        &self,
        process: &ProcessContext<'_>,
        access: AgentAccess,
        uses_relay: bool,
    ) -> SandboxPolicy {
        let policy = if uses_relay { access.environment.with_loopback_unproxied() } else { access.environment };
        self.add_slot_access(policy, process)
            .with_readable(access.readable.into_iter().chain([process.worktree.to_owned()]))
            .with_writable(access.writable)
    }

    /// A hint for a denial in the `output` of a command that ran with `policy`.
    pub fn explain_command_denial(&self, policy: &SandboxPolicy, output: &str) -> Option<String> {
        let hint = policy.explain_denial(output)?;
        Some(self.checkout.explain_denial(output).unwrap_or(hint))
    }

    fn add_slot_access(&self, policy: SandboxPolicy, process: &ProcessContext<'_>) -> SandboxPolicy {
        let (slot_name, temp_directory) =
            (process.slot_directory.file_name().unwrap_or_default(), process.temp_directory);
        let temp_link = self.temp_links.as_ref().map(|links| links.path().join(slot_name)).filter(|link| {
            // The link exists if the slot has been used before.
            let _ = symlink(temp_directory, link);
            link.read_link().is_ok_and(|target| target == temp_directory)
        });
        self.stubs
            .add_to_policy(self.checkout.redirect_paths(policy, process.worktree), temp_directory)
            .with_writable([temp_directory.to_owned()])
            .with_variable("TMPDIR", temp_link.as_deref().unwrap_or(temp_directory))
            // `uvx` locks this directory, and the user's own contains executables.
            .with_variable("UV_TOOL_DIR", temp_directory.join("uv-tools"))
            // If a child deletes its `.git`, git must not discover a repository above the slot.
            .with_variable("GIT_CEILING_DIRECTORIES", process.slot_directory)
            .with_variable("GBFLEET_ITEM", process.item_id)
            .with_variable("GBFLEET_STEP", process.step)
            .with_variable("GBFLEET_ATTEMPT", process.attempt.to_string())
            .with_variable("GBFLEET_CANDIDATE", process.candidate_number.map_or_default(|number| number.to_string()))
            .with_variable("GBFLEET_SLOT", slot_name)
            .with_variable("GBFLEET_PORT", process.port.to_string())
    }
}

fn build_base_policy(inputs: &SandboxInputs<'_>, checkout: &CheckoutLayout, workspace: &Path) -> Result<SandboxPolicy> {
    let variables = inputs.variables;
    let mut policy = SandboxPolicy::from_allowed_variables(variables, inputs.pass_env);
    if let SandboxLevel::None(_) = inputs.level {
        return Ok(policy);
    }
    let (mut filesystem, settings) = (inputs.extra_paths.clone(), workspace.join("settings"));
    let mut hidden: Vec<PathBuf> = known_paths::list_credential_paths(variables).collect();
    hidden.extend(checkout.hidden_paths.iter().chain(&inputs.secret_files).cloned().chain([workspace.to_owned()]));

    // git and npm need their configuration files, so children get copies without the tokens.
    let (git_config, has_tokens) = &checkout.git_config;
    let git_config_paths =
        ["$GIT_CONFIG_GLOBAL", "$XDG_CONFIG_HOME/git/config"].map(|path| known_paths::expand_path(path, variables));
    hidden.extend(git_config_paths.into_iter().flatten().filter(|_| *has_tokens));
    policy = policy.with_variable("GIT_CONFIG_GLOBAL", install_file(&settings.join("gitconfig"), git_config)?);
    if let Some((path, npm_config)) = strip_npm_tokens(variables).filter(|(path, _)| !filesystem.is_granted(path)) {
        policy = policy.with_variable("npm_config_userconfig", install_file(&settings.join("npmrc"), &npm_config)?);
        hidden.push(path);
    }

    filesystem.hidden = hidden.iter().flat_map(fs::canonicalize).collect();
    filesystem.readable.extend(checkout.readable_paths.iter().cloned().chain([settings, workspace.join("stubs")]));
    // An activated virtual environment is a toolchain, even inside the checkout.
    let path_entries = std::env::split_paths(variables.get("PATH").map_or("", String::as_str));
    let prefixes = path_entries.filter_map(|entry| entry.parent()?.canonicalize().ok());
    let is_virtualenv = |prefix: &PathBuf| prefix.join("pyvenv.cfg").exists() && !checkout.root.starts_with(prefix);
    filesystem.readable.extend(prefixes.filter(is_virtualenv));
    // A cache variable that points at the home directory would make all of it writable.
    let mut caches: Vec<PathBuf> =
        known_paths::create_cache_paths(variables).iter().flat_map(fs::canonicalize).collect();
    caches.retain(|cache| !filesystem.contains_hidden_path(cache));
    filesystem.writable.extend(caches.into_iter().chain(known_paths::list_device_paths()));
    Ok(policy.with_filesystem_policy(filesystem))
}

/// The path of the user's `.npmrc` and its text without tokens. `None` if it has no token.
fn strip_npm_tokens(variables: &Variables) -> Option<(PathBuf, String)> {
    let path = known_paths::expand_path("~/.npmrc", variables)?.canonicalize().ok()?;
    let text = fs::read_to_string(&path).ok()?;
    // npm expands `${NAME}` from a variable, which a child gets only through --pass-env.
    let has_token = |line: &&str| ["_auth", "_password"].iter().any(|key| line.contains(key)) && !line.contains("${");
    let stripped: String = text.split_inclusive('\n').filter(|line| !has_token(line)).collect();
    (stripped != text).then_some((path, stripped))
}

/// Writes `text` atomically and returns `path`. A child of an earlier wave may be reading the file.
fn install_file(path: &Path, text: &str) -> Result<PathBuf> {
    fs::create_dir_all(path.parent().unwrap_or(path)).with_path(path)?;
    if !fs::read_to_string(path).is_ok_and(|current| current == text) {
        write_atomically(path, text.as_bytes(), FileMode::Private).with_path(path)?;
    }
    Ok(path.to_owned())
}
