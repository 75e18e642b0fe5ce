//! Start-up of a shared wave: its name in the ledger, membership, and the remote's wave branch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    client::{ClusterClient, collect_notices, to_free_state},
    store::{ClusterStore, DatabaseUrl, MemberConfig, SharedLedger, SqlMember},
};
use crate::{
    forge,
    ledger::Database,
    model::{ClaimState, Error, InitialState, LEDGER_VARIABLE, Result, Secrets, Sha, SyncResponse},
    repo::{BacklogWriter, BaseUpdate, BranchStatus, Remote, Repo, WaveBranch},
    util::text::{compute_digest, truncate_to_line},
};

/// Parses the ledger's `url`, and returns it with the name of `wave` there. Every URL of one remote gives one name.
pub fn locate_wave(url: &str, repo: &Repo, wave: &str) -> Result<(DatabaseUrl, String)> {
    let url = DatabaseUrl::parse_url(url)?;
    let remote = repo.find_remote().ok_or_else(|| {
        Error::config(
            "a shared wave requires a git remote, and this repo has none",
            format_args!("Add one with `git remote add origin URL`, or omit --ledger and {LEDGER_VARIABLE}"),
        )
    })?;
    let get_last_segment = || {
        let path = remote.url().trim_end_matches('/').trim_end_matches(".git").trim_end_matches('/');
        path.rsplit(['/', ':', '@']).next().unwrap_or_default().to_owned()
    };
    let repo_name = forge::RemoteUrl::parse_url(remote.url()).map_or_else(get_last_segment, |hosted| hosted.path);
    Ok((url, format!("{}/{wave}", repo_name.to_lowercase())))
}

/// Joins the wave in `ledger`, which is named `local_wave` in `local_database`. The caller holds the repo's lock.
///
/// The lease is renewed until the last clone of the result is dropped.
pub async fn join_wave(
    ledger: SharedLedger,
    repo: &Repo,
    local_database: &Database,
    local_wave: &str,
    round: Option<String>,
    lease: Duration,
) -> Result<SqlMember> {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let directory = repo.root().file_name().unwrap_or_default().to_string_lossy();
    // The salt alone is not unique, since a disk image may hold a copy of it.
    let salt = local_database.get_or_create_salt().await?.to_string();
    let checkout_id = compute_digest([&salt, &host, &*repo.common_directory().to_string_lossy()]);
    ledger.reconcile_spend(&checkout_id, local_database, local_wave).await?;
    let config =
        MemberConfig { machine: truncate_to_line(&format!("{host}:{directory}"), 100), checkout_id, round, lease };
    Ok(SqlMember::join_wave(ledger, config).await?.with_heartbeat())
}

/// Updates the remote's branch of `wave` from `base`, which the items were read from, and marks `member` as running.
pub async fn update_remote_branch(
    member: &SqlMember,
    repo: &Repo,
    remote: &Arc<Remote>,
    (wave, base): (&str, &str),
    backlog: Arc<dyn BacklogWriter>,
    notices: &mut Vec<String>,
) -> Result<BranchStatus> {
    let open_branch =
        |status: &_| WaveBranch::new(repo.clone(), wave, status, Arc::clone(&backlog), Secrets::default());
    let wave_branch = Arc::new(open_branch(&BranchStatus::from_base(base, Sha::from(""))));
    let client = ClusterClient::from_member(member.clone(), wave_branch, Arc::clone(remote));
    client.take_over_expired_members(&collect_notices(notices)).await?;
    remote.fetch_branches(&[base])?;
    loop {
        let status = repo.compute_shared_status(remote, wave, base, &*backlog)?;
        let wave_branch = open_branch(&status);
        let update = wave_branch.update_from_base(&status, member.is_alone().await?)?;
        let BaseUpdate { tip, notice, pending_base_merge: None, .. } = update else {
            return Err(Error::config(
                format_args!(
                    "{base} conflicts with {}, and a shared wave does not repair conflicts",
                    wave_branch.branch()
                ),
                "Run once with --push and no ledger, or merge the branches manually and push the result",
            ));
        };
        if status.head() == Some(&tip) {
            return member.mark_running().await.map(|()| status);
        }
        member.renew_lease(status.head()).await?;
        if wave_branch.move_remote_branch(remote, status.head(), &tip)? {
            // A branch that restarted from the base is not a fast-forward, so the push did not move the local one.
            if let Err(error) = wave_branch.move_to_tip(&tip) {
                tracing::debug!(%error, "local wave branch not moved");
            }
            notices.extend(notice);
            member.mark_running().await?;
            let remote_base = format!("{}/{base}", remote.name());
            return Ok(BranchStatus::compare_with_base(repo, &remote_base, Some(tip), None, &*backlog)?.with_base(base));
        }
    }
}

/// Adds the records of items that peers landed, by which an untracked backlog is marked once the base has the work.
pub async fn load_landed_records(member: &SqlMember, state: &mut InitialState) -> Result<()> {
    for (key, row) in member.ledger().list_claims().await?.into_iter().filter(|(_, row)| row.record.landed.is_some()) {
        let record = state.records.entry(key).or_default();
        if record.landed.is_none() {
            *record = row.record;
        }
    }
    Ok(())
}

/// Reads the claims for a dry run. That does not fetch, so landings come from the ledger and not from the branch.
pub async fn load_cluster_state(url: &DatabaseUrl, wave: String, state: &mut InitialState) -> Result<()> {
    let ledger = SharedLedger::open_read_only(url, wave).await?;
    let rows = ledger.list_claims().await;
    ledger.database().close_pool().await;
    let (mut claim_states, mut landings) = (BTreeMap::new(), BTreeMap::new());
    for (key, mut row) in rows? {
        row.record.discard_unpublished_build();
        landings.extend(row.record.landed.clone().map(|landing| (key.clone(), landing)));
        claim_states.insert(key, if row.is_held { ClaimState::Held(row.machine) } else { to_free_state(row, None) });
    }
    state.cluster_state = Some(SyncResponse { claim_states, landings, ..SyncResponse::default() });
    Ok(())
}
