//! Opening and validating the user's repository.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use super::{
    command::GitCommand,
    config::GitConfig,
    handle_pool::HandlePool,
    objects::{GitIdentity, ObjectStore, discover_repository},
};
use crate::model::{Error, PathContext, Result, Secrets, Sha};

/// The first version with `merge-tree --write-tree`.
const MIN_GIT_VERSION: (u32, u32) = (2, 38);

#[derive(Clone, Debug)]
pub struct Repo {
    /// The root of the user's checkout.
    root: PathBuf,
    /// The git directory that all of its worktrees share.
    common_directory: PathBuf,
    config: Arc<GitConfig>,
    identity: Option<GitIdentity>,
    /// Work that contains one of these is saved on a quarantine ref.
    secrets: Secrets,
    /// Queried on first use, since most commands never merge.
    git_version: Arc<OnceLock<String>>,
    handle_pool: HandlePool,
}

impl Repo {
    /// Opens the repository that contains `directory`. The environment `variables` can override its identity.
    pub fn discover(directory: &Path, variables: &BTreeMap<String, String>) -> Result<Self> {
        let repository = discover_repository(directory).map_err(|error| match error.code() {
            git2::ErrorCode::NotFound => Error::config(
                format_args!("{} is not in a git repository", directory.display()),
                "Run `git init` and commit there, or name a repository with --repo",
            ),
            _ => Error::config(
                format_args!("failed to open the repository at {}: {}", directory.display(), error.message()),
                "Check that `git status` works there",
            ),
        })?;
        let Some(root) = repository.workdir() else {
            let message = format_args!("{} is a bare repository", repository.path().display());
            return Err(Error::config(message, "Clone it, and run in the clone"));
        };
        let common_directory = repository.commondir().canonicalize().with_path(root)?;
        let root = root.canonicalize().with_path(root)?;
        let config = Arc::new(GitConfig::from_checkout(&root)?);
        let (identity, (secrets, git_version, handle_pool)) = (config.find_identity(variables), Default::default());
        Ok(Self { root, common_directory, config, identity, secrets, git_version, handle_pool })
    }

    /// The same repository, screening the work that is saved in it for `secrets`.
    pub fn with_secrets(&self, secrets: &Secrets) -> Self {
        Self { secrets: secrets.clone(), ..self.clone() }
    }

    /// Opens the repository at `path`, absolute or relative to `root`, with this one's identity and secrets.
    pub(in crate::repo) fn open_submodule(&self, path: &Path) -> Result<Self> {
        let submodule = Self::discover(&self.root.join(path), &BTreeMap::new())?;
        Ok(Self { identity: self.identity.clone(), secrets: self.secrets.clone(), ..submodule })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn common_directory(&self) -> &Path {
        &self.common_directory
    }

    pub(in crate::repo) fn config(&self) -> &GitConfig {
        &self.config
    }

    pub(in crate::repo) fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    pub fn require_identity(&self) -> Result<&GitIdentity> {
        self.identity.as_ref().ok_or_else(|| {
            Error::config(
                format_args!("git has no identity in {}, so gbfleet cannot commit", self.root.display()),
                "Run `git config user.name NAME` and `git config user.email ADDRESS`",
            )
        })
    }

    pub fn check_has_commits(&self) -> Result<()> {
        let objects = self.open_objects()?;
        if objects.resolve_head().is_none() && objects.list_refs("refs/")?.is_empty() {
            let message = format_args!("{} has no commits", self.root.display());
            return Err(Error::config(message, "Commit the project first: agents start from a commit"));
        }
        Ok(())
    }

    /// git cannot have a branch and a directory of branches under one name.
    pub fn check_branch_names(&self) -> Result<()> {
        let objects = self.open_objects()?;
        match ["gb", "gbfleet"].into_iter().find(|name| objects.resolve_branch(name).is_some()) {
            Some(name) => Err(Error::config(
                format_args!("branch {name} conflicts with gbfleet's branch prefix {name}/"),
                format_args!("Rename it with `git branch -m {name} NEW`"),
            )),
            None => Ok(()),
        }
    }

    pub fn is_shallow(&self) -> bool {
        self.common_directory.join("shallow").exists()
    }

    /// Returns the version of the `git` program, and fails if it is older than `MIN_GIT_VERSION`.
    pub fn check_git_version(&self) -> Result<String> {
        let (version, (major, minor)) = (self.get_git_version()?, MIN_GIT_VERSION);
        if !self.has_git_version(MIN_GIT_VERSION)? {
            let message = format_args!("git {version} does not support `merge-tree --write-tree`");
            return Err(Error::config(message, format_args!("Install git {major}.{minor} or later")));
        }
        Ok(version.to_owned())
    }

    /// Whether git's major and minor version are at least `minimum`.
    pub(super) fn has_git_version(&self, minimum: (u32, u32)) -> Result<bool> {
        let mut numbers = self.get_git_version()?.split('.').map(|number| number.parse().unwrap_or(0));
        Ok((numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= minimum)
    }

    fn get_git_version(&self) -> Result<&str> {
        if let Some(version) = self.git_version.get() {
            return Ok(version);
        }
        let output = self.build_git_command().arg("--version").read_text()?;
        Ok(self.git_version.get_or_init(|| output.split_whitespace().nth(2).unwrap_or_default().to_owned()))
    }

    /// The directory of the ledger and the supervisor's lock.
    pub fn get_state_directory(&self) -> PathBuf {
        self.common_directory.join("gbfleet")
    }

    pub fn open_objects(&self) -> Result<ObjectStore> {
        // A fetch can deepen a shallow clone, and a libgit2 handle reads the shallow boundary only once.
        let pool = if self.is_shallow() { &HandlePool::default() } else { &self.handle_pool };
        ObjectStore::new(pool, &self.root, self.identity.clone())
    }

    /// `None` if `HEAD` is detached.
    pub fn get_current_branch(&self) -> Result<Option<String>> {
        Ok(self.open_objects()?.get_head_branch())
    }

    /// The head of the local branch `name`, or else of a remote-tracking one.
    pub fn find_branch(&self, name: &str) -> Result<Option<Sha>> {
        let (objects, prefixes) = (self.open_objects()?, ["refs/heads/", "refs/remotes/origin/", "refs/remotes/"]);
        Ok(prefixes.iter().find_map(|prefix| objects.resolve_ref(&format!("{prefix}{name}"))))
    }

    /// The paths that differ from `HEAD`, including untracked ones. The index is not written.
    pub fn list_uncommitted_paths(&self) -> Result<Vec<String>> {
        let arguments = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal"];
        let status = self.build_git_command().args(arguments).read_text()?;
        Ok(status.split_terminator('\0').filter_map(|entry| entry.get(3..)).map(Into::into).collect())
    }

    pub fn has_file_with_suffix(&self, commit: &Sha, suffix: &str) -> Result<bool> {
        Ok(!self.open_objects()?.find_entries(commit, |name, _| name.ends_with(suffix))?.is_empty())
    }

    /// Creates a repository with one commit of the files in `directory`.
    pub fn init_repository(directory: &Path, identity: &GitIdentity) -> Result<()> {
        let commands: [&[&str]; 5] = [
            &["init", "-q", "--template=", "-b", "main"],
            &["config", "user.name", &identity.name],
            &["config", "user.email", &identity.email],
            &["add", "-Af"],
            &["commit", "-q", "--no-gpg-sign", "-m", "Start"],
        ];
        commands.iter().try_for_each(|command| GitCommand::in_checkout(directory).args(*command).run_to_completion())
    }

    /// The git directory of each linked worktree.
    pub(super) fn list_linked_git_directories(&self) -> impl Iterator<Item = PathBuf> {
        let entries = std::fs::read_dir(self.common_directory.join("worktrees")).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    }

    pub(in crate::repo) fn build_git_command(&self) -> GitCommand {
        GitCommand::in_checkout(&self.root)
    }
}
