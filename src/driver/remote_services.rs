//! The git remote and the forge, and the merge status that they report.

use std::sync::Arc;

use crate::{
    forge::{self, Forge},
    model::{ErrorKind, Item, ItemBranch, PullRequestState, Result, Sha, Variables},
    repo::{MergeDetector, Remote, WaveBranch},
    source::{CompletedPrerequisite, ItemDetails},
    util::blocking::run_blocking,
    wave::policy::{self, PrerequisiteAssessment, PrerequisiteStatus},
};

pub(super) const NO_REMOTE: &str = "the repository has no remote";

pub(crate) struct RemoteServices {
    /// `None` unless the wave pushes.
    remote: Option<Arc<Remote>>,
    /// The error is why there is no forge.
    forge: Result<Box<dyn Forge>, String>,
}

/// Whether the base contains a completed item.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum MergeStatus {
    /// With the merge commit, if the forge named one.
    Merged(Option<Sha>),
    Unmerged,
    /// Its pull request was closed without a merge.
    Closed,
    Unknown,
}

impl RemoteServices {
    pub fn new(remote: Option<Remote>, variables: &Variables) -> Self {
        let forge =
            remote.as_ref().map_or(Err(NO_REMOTE.into()), |remote| forge::discover_forge(remote.url(), variables));
        Self { remote: remote.map(Arc::new), forge }
    }

    pub fn clone_remote(&self) -> Option<Arc<Remote>> {
        self.remote.clone()
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_deref()
    }

    /// The error is why there is no forge.
    pub fn forge(&self) -> Result<&dyn Forge, &str> {
        self.forge.as_deref().map_err(String::as_str)
    }

    pub fn describe_delivery(&self) -> String {
        let Some(remote) = self.remote() else { return format!("{NO_REMOTE}, so branches are not pushed") };
        let name = remote.name();
        match self.forge() {
            Ok(forge) => {
                format!("branches are pushed to {name}, with draft pull requests on {}", forge.get_display_name())
            }
            Err(reason) => format!("branches are pushed to {name}, with no pull request: {reason}"),
        }
    }

    /// Fetches the branches of those `items` in review that are outside `gb/`, which every fetch includes.
    pub fn fetch_named_branches(&self, items: &[Arc<Item>]) -> Result<()> {
        let branches = items.iter().filter(|item| item.in_review).filter_map(|item| item.branch.as_deref());
        let branches: Vec<&str> = branches.filter(|branch| !branch.starts_with("gb/")).collect();
        self.remote().filter(|_| !branches.is_empty()).map_or(Ok(()), |remote| remote.fetch_branches(&branches))
    }

    /// Looks up the completed prerequisites of an item in `base`. If `may_fetch`, an unknown commit's branch is fetched.
    pub async fn check_prerequisites(
        &self,
        wave_branch: &WaveBranch,
        details: &ItemDetails,
        base: &Sha,
        may_fetch: bool,
    ) -> Result<PrerequisiteAssessment> {
        if let Some(hold) = policy::find_source_or_deploy_hold(&details.item) {
            return Ok(PrerequisiteAssessment { hold: Some(hold), warning: None });
        }
        let mut statuses = Vec::new();
        for prerequisite in &details.completed_prerequisites {
            let Some(commit) = prerequisite.commits.first() else {
                statuses.push((&prerequisite.id, PrerequisiteStatus::NoCommit));
                continue;
            };
            let mut status = self.get_merge_status(wave_branch, prerequisite, base).await?;
            if status == MergeStatus::Unknown
                && may_fetch
                && let (Some(remote), Some(branch)) = (self.remote(), &prerequisite.branch)
            {
                run_blocking(|| remote.fetch_branches(&[branch]))?;
                status = self.get_merge_status(wave_branch, prerequisite, base).await?;
            }
            let status = match status {
                MergeStatus::Merged(_) => continue,
                MergeStatus::Unmerged | MergeStatus::Closed => PrerequisiteStatus::Unmerged(commit),
                MergeStatus::Unknown => PrerequisiteStatus::Unknown(commit),
            };
            statuses.push((&prerequisite.id, status));
        }
        Ok(policy::assess_prerequisites(&statuses, wave_branch.base(), wave_branch.repo().is_shallow()))
    }

    pub(super) async fn get_merge_status(
        &self,
        wave_branch: &WaveBranch,
        completed: &CompletedPrerequisite,
        base: &Sha,
    ) -> Result<MergeStatus> {
        // `None` if the clone has none of `commits`.
        let contains_any = |commits: &[Sha]| {
            run_blocking(|| {
                let mut detector = MergeDetector::new(wave_branch.repo(), base, wave_branch.backlog())?;
                commits.iter().try_fold(None, |best, commit| detector.contains_commit(commit).map(|it| best.max(it)))
            })
        };
        let is_in_base = contains_any(&completed.commits)?;
        if is_in_base == Some(true) {
            return Ok(MergeStatus::Merged(None));
        }
        // Only the forge knows of a merge that also changed the content.
        let pull_request = match (self.forge(), &completed.pull_request_url, &completed.branch) {
            (Ok(forge), Some(url), _) => ignore_forge_denial(forge.find_pull_request_by_url(url).await)?,
            (Ok(forge), None, Some(branch)) => ignore_forge_denial(forge.find_pull_request(branch).await)?
                .filter(|request| completed.commits.iter().any(|commit| request.head.starts_with(&**commit))),
            _ => None,
        };
        Ok(match pull_request.map(|request| request.state) {
            Some(PullRequestState::Merged(Some(commit)))
                if contains_any(std::slice::from_ref(&commit))? == Some(true) =>
            {
                MergeStatus::Merged(Some(commit))
            }
            Some(PullRequestState::Merged(_)) if wave_branch.repo().is_shallow() => MergeStatus::Unknown,
            Some(PullRequestState::Closed) => MergeStatus::Closed,
            None if is_in_base.is_none() => MergeStatus::Unknown,
            _ => MergeStatus::Unmerged,
        })
    }
}

/// With a token that cannot read pull requests, git alone determines the merge status.
fn ignore_forge_denial<T>(result: Result<Option<T>>) -> Result<Option<T>> {
    result.or_else(|error| {
        tracing::debug!(%error, "pull request lookup failed");
        if error.kind == ErrorKind::Internal { Ok(None) } else { Err(error) }
    })
}

/// The branch that a server names for `item`, if it is to be reviewed or built on and differs from `local_branch`.
pub(crate) fn find_server_branch(
    wave_branch: &WaveBranch,
    remote: Option<&Remote>,
    item: &Item,
    local_branch: Option<&ItemBranch>,
    base: &Sha,
) -> Result<Option<ItemBranch>> {
    // A review is of the pushed commit, whatever this clone has under that name.
    let name = item.branch.as_ref().or(local_branch.map(|local| &local.branch));
    let name = name.filter(|name| item.in_review || (local_branch.is_none() && name.starts_with("gb/")));
    let branch = name.map_or(Ok(None), |name| wave_branch.resolve_named_branch(remote, name, base))?;
    Ok(branch.filter(|it| local_branch.is_none_or(|local| (&local.branch, &local.commit) != (&it.branch, &it.commit))))
}
