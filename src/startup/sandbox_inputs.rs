//! Resolves the sandbox flags against the file system. It writes nothing.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::{
    config::options::{RunOptions, SandboxOptions},
    gc::workspaces,
    model::{Error, Result},
    repo::{BranchStatus, Repo},
    sandbox::{self, CommandStubs, FilesystemPolicy, SandboxLevel, resolve_path, validate_pass_env},
};

/// The length of the repository's name in the name of its workspace.
const MAX_WORKSPACE_PREFIX_LENGTH: usize = 16;

pub struct ResolvedSandbox {
    /// This repository's directory for slots and logs.
    pub workspace: PathBuf,
    pub(super) stubs: CommandStubs,
    /// `--readable` and `--writable`.
    pub(super) extra_paths: FilesystemPolicy,
}

pub fn get_sandbox_level(options: &SandboxOptions) -> SandboxLevel {
    if options.no_sandbox { SandboxLevel::None("--no-sandbox was given") } else { sandbox::detect_sandbox_level() }
}

pub fn resolve_sandbox(options: &RunOptions, repo: &Repo) -> Result<ResolvedSandbox> {
    let flags = &options.sandbox;
    let workspace = resolve_workspace(flags.workspace.as_deref(), repo)?;
    flags.pass_env.iter().try_for_each(|name| validate_pass_env(name, &options.location.variables))?;
    let extra_paths = FilesystemPolicy::from_flags(&flags.readable, &flags.writable)?;
    Ok(ResolvedSandbox { stubs: CommandStubs::new(&workspace, &flags.allow, &flags.deny)?, workspace, extra_paths })
}

/// `flag` is `--workspace`, which contains one workspace per repository.
fn resolve_workspace(flag: Option<&Path>, repo: &Repo) -> Result<PathBuf> {
    let get_default = || Some(etcetera::choose_base_strategy().ok()?.state_dir()?.join("gbfleet"));
    let parent = flag.map(Path::to_owned).or_else(get_default);
    let parent = resolve_path(&parent.ok_or_else(|| {
        Error::config("cannot determine the default workspace: there is no home directory", "Pass --workspace DIR")
    })?);
    // Build tools search parent directories, and would find the checkout's manifests and dependencies.
    if parent.starts_with(repo.root()) && flag.is_some() {
        let message = format!("the workspace {} is inside the checkout", parent.display());
        return Err(Error::config(message, "Pass a directory outside it to --workspace"));
    }
    let repo_name = repo.root().file_name().unwrap_or_default().to_string_lossy();
    let prefix: String =
        repo_name.chars().filter(char::is_ascii_alphanumeric).take(MAX_WORKSPACE_PREFIX_LENGTH).collect();
    let workspace = parent.join(prefix + &workspaces::get_name_suffix(repo));
    let existing = workspace.ancestors().find(|path| path.exists()).unwrap_or(&workspace);
    let is_writable = existing.is_dir() && nix::unistd::access(existing, nix::unistd::AccessFlags::W_OK).is_ok();
    if !is_writable || workspace.to_str().is_none_or(|path| path.contains(':')) {
        let message = format!("the workspace {} is not writable, or is not a valid PATH entry", parent.display());
        return Err(Error::config(message, "Pass a writable directory, with no colon in its path, to --workspace"));
    }
    Ok(workspace)
}

/// The `--copy` paths, relative to the root of the checkout. Rejects a path that the wave's tip tracks.
pub fn resolve_copy_paths(options: &RunOptions, repo: &Repo, status: &BranchStatus) -> Result<Vec<PathBuf>> {
    let create_error = |path: &Path, reason: &str| {
        Error::config(
            format!("--copy {}: {reason}", path.display()),
            "Pass an ignored file or directory of the checkout",
        )
    };
    let resolve = |path: &PathBuf| {
        let candidates = [options.location.directory.join(path), repo.root().join(path)];
        let found = candidates.iter().find(|path| path.exists()).ok_or_else(|| create_error(path, "no such file"))?;
        if !found.is_file() && !found.is_dir() {
            return Err(create_error(path, "it is neither a regular file nor a directory"));
        }
        // Only the parent is resolved, because the file itself may be a symlink that leaves the checkout.
        let absolute = found.file_name().map(|name| resolve_path(found.parent().unwrap_or(found)).join(name));
        let relative = absolute.as_deref().and_then(|absolute| absolute.strip_prefix(repo.root()).ok());
        let relative = relative.filter(|relative| relative.file_name().is_some() && !relative.starts_with(".git"));
        relative.map(Path::to_owned).ok_or_else(|| create_error(path, "it is not inside the checkout"))
    };
    let (objects, paths) =
        (repo.open_objects()?, options.sandbox.copies.iter().map(resolve).collect::<Result<Vec<_>>>()?);
    match paths.iter().find(|path| objects.has_path(status.get_tip(), path)) {
        Some(path) => Err(create_error(path, "git tracks it, or a file in it, so every slot already has it")),
        None => Ok(paths),
    }
}
