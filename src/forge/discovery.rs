//! Selects the forge for a remote URL. It sends no request, but can wait up to 10 s each for `gh` and `ssh`.

use super::{github::GitHub, issue_tracker::ForgeIssueApi, pull_requests::Forge, remote_url::RemoteUrl};
use crate::model::Variables;

/// The error says why no forge is available and how to configure one.
pub fn discover_forge(remote_url: &str, variables: &Variables) -> Result<Box<dyn Forge>, String> {
    let remote = RemoteUrl::parse_url(remote_url)
        .ok_or("the remote is not a repo on a forge; expected a URL such as https://github.com/OWNER/REPO")?;
    Ok(Box::new(GitHub::new(remote, variables)?))
}

/// Returns the tracker of `repo` (`OWNER/REPO`) on the host of `remote_url`, or else on github.com.
pub fn create_issue_tracker(
    repo: &str,
    remote_url: Option<&str>,
    variables: &Variables,
) -> Result<Box<dyn ForgeIssueApi>, String> {
    let public_url = RemoteUrl::parse_url(&format!("https://github.com/{repo}"));
    let public_url = public_url.filter(|url| url.path == repo).ok_or("write the backlog as github:OWNER/REPO")?;
    let url = remote_url.and_then(RemoteUrl::parse_url).map(|url| RemoteUrl { path: repo.into(), ..url });
    Ok(Box::new(GitHub::new(url.unwrap_or(public_url), variables)?))
}
