//! Fetching from the remote and pushing to it, with the user's own git credentials.

use std::{
    sync::{PoisonError, RwLock},
    time::Duration,
};

use backon::BlockingRetryable;
use secrecy::{ExposeSecret, SecretString};

use super::{error::GitError, repository::Repo};
use crate::model::{Error, ErrorKind, Result, Sha};

/// A signal cannot interrupt these delays, so they are short.
const RETRY_DELAYS: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(3), Duration::from_secs(6)];
const PUSH_ARGUMENTS: [&str; 6] =
    ["push", "-q", "--no-verify", "--no-follow-tags", "--no-signed", "--recurse-submodules=no"];
const FETCH_ARGUMENTS: [&str; 7] =
    ["fetch", "-q", "--prune", "--no-prune-tags", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"];

#[derive(Debug)]
pub struct Remote {
    name: String,
    url: SecretString,
    repo: Repo,
    /// A fetch takes it exclusively: it would prune the tracking ref of a concurrent push.
    fetch_lock: RwLock<()>,
}

impl Repo {
    /// `origin`, or else the only remote.
    pub fn find_remote(&self) -> Option<Remote> {
        let remotes = self.config().list_remote_values(".url");
        let &(name, url) = remotes.iter().find(|(name, _)| *name == "origin" || remotes.len() == 1)?;
        Some(Remote { name: name.into(), url: url.into(), repo: self.clone(), fetch_lock: RwLock::default() })
    }
}

impl Remote {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The URL as configured, which may contain a credential.
    pub fn url(&self) -> &str {
        self.url.expose_secret()
    }

    /// The prefix of its remote-tracking refs.
    pub(in crate::repo) fn format_ref_prefix(&self) -> String {
        format!("refs/remotes/{}/", self.name)
    }

    /// The head of `branch` at the last fetch or push.
    pub fn find_branch_head(&self, branch: &str) -> Result<Option<Sha>> {
        Ok(self.repo.open_objects()?.resolve_ref(&(self.format_ref_prefix() + branch)))
    }

    /// If the clone has not recorded it, the remote is queried only with `may_query`.
    pub fn find_default_branch(&self, may_query: bool) -> Result<Option<String>> {
        let prefix = self.format_ref_prefix();
        let target = self.repo.open_objects()?.read_symbolic_ref(&format!("{prefix}HEAD"));
        let recorded = target.and_then(|target| Some(target.strip_prefix(&prefix)?.to_owned()));
        if recorded.is_some() || !may_query {
            return Ok(recorded);
        }
        let output = self.run_with_retry(["ls-remote", "--symref", "--", &self.name, "HEAD"])?;
        Ok(output.lines().find_map(|line| Some(line.strip_prefix("ref: refs/heads/")?.split('\t').next()?.to_owned())))
    }

    /// Fetches gbfleet's own branches, and those of `branches` that the remote has.
    pub fn fetch_branches(&self, branches: &[&str]) -> Result<()> {
        let _guard = self.fetch_lock.write().unwrap_or_else(PoisonError::into_inner);
        let branches = branches.iter().filter(|branch| {
            git2::Reference::is_valid_name(&format!("refs/heads/{branch}")) && !branch.starts_with("gb/")
        });
        // Unlike a plain name, a pattern that matches nothing is no error.
        let format_refspec = |prefix| format!("+refs/heads/{prefix}*:{}{prefix}*", self.format_ref_prefix());
        let refspecs = Vec::from_iter(["gb/", "gbfleet/"].iter().chain(branches).map(format_refspec));
        let arguments = FETCH_ARGUMENTS.into_iter().chain(["--", &self.name]);
        self.run_with_retry(arguments.chain(refspecs.iter().map(String::as_str))).map(drop)
    }

    /// Fast-forwards `branch` to `commit`. With `replaceable`, it overwrites the branch if that is its head.
    pub(in crate::repo) fn push_commit(&self, commit: &Sha, branch: &str, replaceable: Option<&Sha>) -> Result<()> {
        let _guard = self.fetch_lock.read().unwrap_or_else(PoisonError::into_inner);
        // Hooks are disabled, and the pre-push hook is what uploads LFS objects.
        let has_lfs_objects = self.repo.common_directory().join("lfs/objects").exists();
        if has_lfs_objects && self.repo.config().get_value("filter.lfs.clean").is_some() {
            self.run_with_retry(["lfs", "push", &self.name, commit])?;
        }
        self.push_refspec(commit, branch, replaceable)?;
        // A single-branch clone does not update the tracking ref.
        if self.find_branch_head(branch)?.as_ref() != Some(commit) {
            self.repo.set_ref(&(self.format_ref_prefix() + branch), commit)?;
        }
        Ok(())
    }

    /// Deletes `branch` only if it is at `expected`.
    pub fn delete_branch(&self, branch: &str, expected: &Sha) -> Result<()> {
        let _guard = self.fetch_lock.read().unwrap_or_else(PoisonError::into_inner);
        self.push_refspec("", branch, Some(expected))
    }

    fn push_refspec(&self, source: &str, branch: &str, expected: Option<&Sha>) -> Result<()> {
        let lease = expected.map(|expected| format!("--force-with-lease=refs/heads/{branch}:{expected}"));
        let refspec = format!("{source}:refs/heads/{branch}");
        let arguments = PUSH_ARGUMENTS.into_iter().chain(lease.as_deref());
        self.run_with_retry(arguments.chain(["--", &self.name, &refspec])).map(drop)
    }

    /// A rejection is an `ErrorKind::Internal` error, and a remote that does not respond is `ErrorKind::Unreachable`.
    fn run_with_retry<'a>(&self, arguments: impl IntoIterator<Item = &'a str> + Clone) -> Result<String> {
        let run_once = || self.repo.build_git_command().args(arguments.clone()).read_remote_text();
        run_once.retry(RETRY_DELAYS.into_iter()).when(GitError::is_transient).call().map_err(|error| {
            let is_unreachable = error.is_transient() || matches!(error, GitError::Timeout { .. });
            let hint = format_args!("Run again when {} is reachable: all work is saved", self.name);
            if is_unreachable { Error::new(ErrorKind::Unreachable, error, hint) } else { error.into() }
        })
    }
}
