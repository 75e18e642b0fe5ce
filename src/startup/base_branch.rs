//! Determines the remote and the base branch of a wave.

use super::project_inputs::ProjectInputs;
use crate::{
    config::options::{LandFlag, RunOptions},
    model::{Error, Result},
    repo::{BranchStatus, Remote, Repo, choose_base},
    source::graphban::GraphbanServer,
};

/// The remote that the wave pushes to, if any. In CI, rejects a wave that pushes nothing, unless `--land branch` is given.
pub fn resolve_remote(options: &RunOptions, repo: &Repo) -> Result<Option<Remote>> {
    let remote = repo.find_remote().filter(|_| options.is_pushing());
    let ci_value = options.location.variables.get("CI");
    let is_ci = ci_value.is_some_and(|value| !matches!(value.to_lowercase().as_str(), "" | "0" | "false"));
    match remote {
        None if options.delivery.push => Err(Error::config(
            "--push needs a remote called origin, or a single remote",
            "Add one with `git remote add origin URL`",
        )),
        None if is_ci && options.delivery.land != Some(LandFlag::Branch) => Err(Error::config(
            "CI is set and this wave pushes nothing, so its work would be lost with the runner",
            "Pass --push or --land pr, or pass --land branch and save that branch yourself",
        )),
        remote => Ok(remote),
    }
}

/// The inputs that select the base branch.
#[derive(Clone, Copy, Debug)]
pub struct BaseQuery<'a> {
    pub(super) wave: &'a str,
    pub(super) uses_pull_requests: bool,
    /// `--base`, else the base of the server's project.
    pub(super) named_base: Option<&'a str>,
    /// The base that the ledger stores for `wave`.
    pub(super) stored_base: Option<&'a str>,
    pub(super) may_fetch: bool,
}

impl<'a> BaseQuery<'a> {
    /// A query that does not fetch.
    pub fn new(options: &'a RunOptions, server: Option<&'a GraphbanServer>, stored_base: Option<&'a str>) -> Self {
        Self {
            wave: &options.location.wave,
            uses_pull_requests: options.uses_pull_requests(),
            named_base: options.delivery.base.as_deref().or(server.and_then(GraphbanServer::base_branch)),
            stored_base,
            may_fetch: false,
        }
    }

    /// Pull requests start from the remote's base branch. The wave's branch starts from the local one.
    pub fn read_branch_status(&self, project: &ProjectInputs, remote: Option<&Remote>) -> Result<BranchStatus> {
        let (repo, &Self { wave, named_base, stored_base, may_fetch, .. }) = (&project.repo, self);
        if !self.uses_pull_requests {
            return BranchStatus::compute_for_wave(repo, wave, named_base, stored_base, &*project.get_backlog_writer());
        }
        let Some(remote) = remote else {
            let base = choose_base(repo, wave, named_base, stored_base)?;
            return BranchStatus::compare_with_base(repo, &base, None, None, &());
        };
        let default_branch = if named_base.is_none() { remote.find_default_branch(may_fetch)? } else { None };
        let base = choose_base(repo, wave, named_base.or(default_branch.as_deref()), stored_base)?;
        if may_fetch {
            remote.fetch_branches(&[&base])?;
        }
        let head = remote.find_branch_head(&base)?.ok_or_else(|| {
            Error::config(
                format!("{} has no branch {base:?}", remote.name()),
                "Push that branch, or select another with --base",
            )
        })?;
        Ok(BranchStatus::from_base(&base, head))
    }
}
