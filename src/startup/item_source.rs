//! Read-only access to a Graphban server, to an issue tracker and to a seats file.

use std::{collections::BTreeSet, sync::Arc};

use super::project_inputs::ProjectInputs;
use crate::{
    config::{
        options::{RunMode, RunOptions, WaveLocation},
        seats::read_seats_file,
    },
    fleet::ResolvedFleet,
    ledger::Database,
    model::{Error, IssueTrackerKind, Item, Result, SeatLine},
    repo::Repo,
    source::{GitHubIssueSource, IssueSource, graphban::GraphbanServer},
};

pub(super) const GRAPHBAN_API_KEY_VARIABLE: &str = "GBFLEET_API_KEY";

/// Connects to `--server`, if it is given.
pub async fn connect_server(location: &WaveLocation) -> Result<Option<GraphbanServer>> {
    let Some(url) = &location.server else { return Ok(None) };
    let key = location.variables.get(GRAPHBAN_API_KEY_VARIABLE).map(|key| key.trim());
    let key =
        key.filter(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
            let message =
                format!("{GRAPHBAN_API_KEY_VARIABLE} is not set, or contains characters other than printable ASCII");
            Error::config(message, "Set it to an API key for --server")
        })?;
    GraphbanServer::connect_server(url, key, location.project.as_deref()).await.map(Some)
}

/// As [`connect_server`], but rejects a server that cannot enforce `--prd` or `--max-workers 0`.
pub async fn connect_scoped_server(options: &RunOptions) -> Result<Option<GraphbanServer>> {
    let Some(server) = connect_server(&options.location).await? else { return Ok(None) };
    if let Some(prd) = &options.scope.prd {
        server.check_prd_support(prd).await?;
        server.check_prd(prd).await?;
    }
    if options.limits.max_workers == 0 {
        server.check_review_only_support()?;
    }
    Ok(Some(server))
}

/// Lists the issues of the tracker that `--backlog` names, if any.
pub async fn open_issue_source(
    location: &WaveLocation,
    repo: &Repo,
    prd: Option<&str>,
) -> Result<Option<Box<dyn IssueSource>>> {
    let Some(query) = &location.issue_query else { return Ok(None) };
    let remote = repo.find_remote();
    let remote_url = remote.as_ref().map(|remote| remote.url());
    Ok(Some(match query.tracker {
        IssueTrackerKind::GitHub => {
            Box::new(GitHubIssueSource::open_source(query, prd, remote_url, &location.variables).await?)
        }
    }))
}

/// The server's unfinished items, else the issues, else the backlog's items.
pub async fn list_items(location: &WaveLocation, project: &ProjectInputs) -> Result<Vec<Arc<Item>>> {
    if let Some(server) = connect_server(location).await? {
        return Ok(server.list_items(None, &BTreeSet::new()).await?.items);
    }
    Ok(open_issue_source(location, &project.repo, None)
        .await?
        .map_or_else(|| project.items.clone(), |source| source.items().to_vec()))
}

/// The seats in `--seats-file`.
pub fn read_seats(options: &RunOptions) -> Result<Vec<SeatLine>> {
    let Some(path) = &options.scope.seats_file else { return Ok(Vec::new()) };
    let seats = read_seats_file(path)?;
    if seats.is_empty() && options.mode == RunMode::Up {
        return Err(Error::config(
            format_args!("{} contains no seat", path.display()),
            "Write one enrolment code per line",
        ));
    }
    Ok(seats)
}

/// Loads model preferences from `server`, or else computes them from the job history in `database`.
pub async fn load_routing_preferences(
    fleet: &mut ResolvedFleet,
    server: Option<&GraphbanServer>,
    database: &Database,
) -> Result<()> {
    let matrix = fleet.matrix_mut();
    matrix.always_applies = server.is_some();
    match server {
        Some(server) => matrix.preferences = server.load_preferences().await?,
        None => matrix.preferences.measurements = database.compute_model_measures().await?,
    }
    Ok(())
}
