//! One supervisor's side of the cluster protocol: syncs, takeovers, landings and claim releases.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::watch;

use super::{
    checkpoint::CheckpointPusher,
    clock::{Clock, SystemClock},
    remote::{CloneRemote, GitRemote, NoticeSink},
    store::{ClaimRow, ClusterStore, SqlMember, SyncRead, SyncWrite},
};
use crate::{
    model::{
        ClaimRelease, ClaimState, CompletedBuild, Error, ErrorKind, Event, InitialState, Item, ItemBranch, ItemKey,
        ItemRecord, LandingLockState, RefUpdate, Result, Sha, SyncRequest, SyncResponse,
    },
    repo::{Checkpoint, ReceivedBranch, Remote, RemoteAdvance, Slot, SlotAssignment, WaveBranch},
    util::{mutex::lock_mutex, text::pluralize},
};

/// A sync that carries claims skips its fetch, but at most this many times in a row.
const MAX_DEFERRED_FETCHES: u32 = 3;
/// A run's job ids start at its run id times this, so they are unique across machines.
const JOB_IDS_PER_RUN: u64 = 1_000_000;

pub struct ClusterClient<S = SqlMember, R = CloneRemote, C = SystemClock> {
    store: S,
    remote: R,
    clock: C,
    sync_state: tokio::sync::Mutex<SyncState>,
    /// The newest commit of the wave's branch that the core has been given.
    tip: Mutex<Sha>,
    must_fetch: AtomicBool,
    push_outage_start: Mutex<Option<Duration>>,
    /// Set until a fetch succeeds. Meanwhile released work is not pushed, since each push would delay a shutdown.
    is_remote_unreachable: AtomicBool,
}

#[derive(Default)]
struct SyncState {
    seen_version: i64,
    has_lock_ticket: bool,
    /// Free items that are reported to the core as held, until their branch or landing has been fetched.
    unfetched: BTreeMap<ItemKey, ClaimRow>,
    deferred_fetch_count: u32,
    fetch_outage_start: Option<Duration>,
}

impl ClusterClient {
    pub fn from_member(member: SqlMember, wave_branch: Arc<WaveBranch>, remote: Arc<Remote>) -> Self {
        let remote = CloneRemote::new(wave_branch, remote, member.membership().config.checkout_id.clone());
        Self::new(member, remote, SystemClock::default())
    }

    /// Pushes the build in `slot` periodically, until the sender of `running` is dropped.
    pub async fn checkpoint_running_build(
        &self,
        running: watch::Receiver<()>,
        slot: &Slot,
        assignment: &SlotAssignment,
        on_notice: NoticeSink<'_>,
    ) {
        self.create_pusher(on_notice).push_periodically(running, slot, assignment).await
    }

    /// Deletes the remote `branch` of an item that has landed. Blocks.
    pub fn delete_checkpoints(&self, item: &Item, branch: &str) -> Result<()> {
        self.remote.delete_checkpoints(item, branch)
    }
}

impl<S: ClusterStore, R: GitRemote, C: Clock> ClusterClient<S, R, C> {
    pub fn new(store: S, remote: R, clock: C) -> Self {
        Self {
            store,
            remote,
            clock,
            sync_state: Default::default(),
            tip: Mutex::new(Sha::from("")),
            must_fetch: true.into(),
            push_outage_start: Mutex::default(),
            is_remote_unreachable: false.into(),
        }
    }

    pub fn store(&self) -> &S {
        &self.store
    }

    /// Adds the item branches, the first job id and the first sync to `state`. The wave starts from `tip`.
    pub async fn load_initial_state(
        &self,
        tip: Sha,
        state: &mut InitialState,
        notices: &mut Vec<String>,
    ) -> Result<()> {
        let membership = self.store.membership();
        let received = self.remote.receive_item_branches(|_| true)?;
        state.branches = received.into_iter().map(|(key, received)| (key, received.branch)).collect();
        state.last_job_id = state.last_job_id.max(membership.run_id as u64 * JOB_IDS_PER_RUN);
        *lock_mutex(&self.tip) = tip;
        let response = self.sync_state(SyncRequest::default(), &collect_notices(notices)).await?;
        let peers = pluralize(response.peer_count, "other supervisor");
        notices.push(format!("sharing {} as {}, beside {peers}", membership.wave, membership.config.machine));
        state.cluster_state = Some(response);
        Ok(())
    }

    /// Pushes the released work, stores `request`, and returns the peers' changes since the previous sync.
    pub async fn sync_state(&self, request: SyncRequest, on_notice: NoticeSink<'_>) -> Result<SyncResponse> {
        let mut state = self.sync_state.lock().await;
        let (is_landing, has_claims) = (request.landing_lock == LandingLockState::Held, !request.claims.is_empty());
        let SyncRead { granted, inherited, rows, peer_usage, peer_count, has_lowest_ticket, has_expired_peer, .. } =
            self.write_request(request, &mut state, on_notice).await?;
        // A supervisor that is stopping does not need its peers' work.
        let is_stopping = self.store.is_stopping();
        if has_expired_peer && !is_stopping {
            let result = self.take_over_expired_members(on_notice).await;
            self.tolerate_outage(&mut state.fetch_outage_start, result)?;
        }
        let round = self.store.membership().round.clone();
        let mut response = SyncResponse { granted, inherited, peer_usage, peer_count, round, ..Default::default() };
        for (key, row) in rows {
            response.claim_states.insert(key.clone(), ClaimState::Held(row.machine.clone()));
            state.unfetched.remove(&key);
            self.must_fetch.fetch_or(!row.is_held, Relaxed);
            state.unfetched.extend((!row.is_held).then_some((key, row)));
        }
        // The tip must not move under a batch that is being verified.
        if is_landing || !self.must_fetch.load(Relaxed) {
            response.has_landing_lock = has_lowest_ticket;
        } else if !is_stopping && has_claims && state.deferred_fetch_count < MAX_DEFERRED_FETCHES {
            state.deferred_fetch_count += 1;
            response.is_fetch_pending = true;
        } else if !is_stopping {
            let result = self.fetch_free_items(&mut state.unfetched, &mut response).await;
            state.deferred_fetch_count = 0;
            response.has_landing_lock = has_lowest_ticket && result.is_ok();
            self.tolerate_outage(&mut state.fetch_outage_start, result)?;
        }
        Ok(response)
    }

    async fn write_request(
        &self,
        request: SyncRequest,
        state: &mut SyncState,
        on_notice: NoticeSink<'_>,
    ) -> Result<SyncRead> {
        let SyncRequest { claims, mut records, releases, usage, landing_lock } = request;
        let released_keys = releases.iter().map(|release| release.item.key.clone()).collect();
        records.extend(self.release_claims(releases, on_notice).await);
        let is_lock_released = landing_lock == LandingLockState::Released;
        let changes_ticket = landing_lock == LandingLockState::Requested || (is_lock_released && state.has_lock_ticket);
        let write = SyncWrite {
            seen_version: state.seen_version,
            claims,
            records,
            releases: released_keys,
            usage,
            landing_lock: changes_ticket.then_some(landing_lock),
        };
        let read = self.store.sync_claims(&write).await?;
        (state.seen_version, state.has_lock_ticket) = (read.seen_version, !is_lock_released);
        // A push that appeared to fail may have arrived and emptied the landing queue, which ends the outage.
        lock_mutex(&self.push_outage_start).take_if(|_| is_lock_released);
        Ok(read)
    }

    /// Fetches, and moves the items in `unfetched` to `response`, together with the new tip and its landings.
    async fn fetch_free_items(
        &self,
        unfetched: &mut BTreeMap<ItemKey, ClaimRow>,
        response: &mut SyncResponse,
    ) -> Result<()> {
        self.remote.fetch_branches().await?;
        let mut tip = lock_mutex(&self.tip);
        let RemoteAdvance { head, landings, is_verified } = self.remote.follow_wave_branch(&tip)?;
        let may_have_branch = |key: &ItemKey| unfetched.get(key).is_some_and(|row| row.record.landed.is_none());
        let mut received = match unfetched.keys().any(may_have_branch) {
            true => self.remote.receive_item_branches(may_have_branch)?,
            false => BTreeMap::new(),
        };
        for (key, row) in std::mem::take(unfetched) {
            let received = received.remove(&key).filter(|_| row.record.landed.is_none());
            response.claim_states.insert(key, to_free_state(row, received));
        }
        (*tip, response.tip, response.landings) = (head.clone(), Some(head), landings);
        response.is_tip_unverified = !is_verified;
        self.is_remote_unreachable.store(false, Relaxed);
        self.must_fetch.store(false, Relaxed);
        Ok(())
    }

    /// Ignores an `Unreachable` error until the outage has lasted for one lease, so running agents are not stopped.
    fn tolerate_outage(&self, outage_start: &mut Option<Duration>, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if error.kind == ErrorKind::Unreachable => {
                let now = self.clock.get_uptime();
                let elapsed = now - *outage_start.get_or_insert(now);
                tracing::debug!(%error, ?elapsed, "cluster outage");
                if elapsed < self.store.membership().config.lease { Ok(()) } else { Err(error) }
            }
            result => result.map(|()| *outage_start = None),
        }
    }

    /// Revokes each expired lease, fences off its holder's last push, and only then frees its claims.
    pub async fn take_over_expired_members(&self, on_notice: NoticeSink<'_>) -> Result<()> {
        for member in self.store.revoke_expired_leases().await? {
            if let Some(from) = &member.pushing_from {
                self.must_fetch.store(true, Relaxed);
                self.remote.push_fence_commit(from).await?;
            }
            self.store.remove_expired_member(&member).await?;
            let text = format!("the lease of the supervisor on {} expired; its claims are released", member.machine);
            on_notice(Event::Notice(text));
        }
        Ok(())
    }

    /// Moves the remote's wave branch from `parent` to `to`.
    ///
    /// The renewal records `parent`, so a peer that later revokes the lease can fence off this push.
    pub async fn advance_branch(&self, parent: &Sha, to: &Sha) -> Result<RefUpdate> {
        self.store.renew_lease(Some(parent)).await?;
        let result = self.remote.move_wave_branch(parent, to).await;
        let is_applied = result == Ok(true);
        self.tolerate_outage(&mut lock_mutex(&self.push_outage_start), result.map(drop))?;
        if is_applied {
            *lock_mutex(&self.tip) = to.clone();
            return Ok(RefUpdate::Applied);
        }
        // The next sync returns the new tip and its landings.
        self.must_fetch.store(true, Relaxed);
        Ok(RefUpdate::Rejected(parent.clone()))
    }

    /// Pushes a finished build before its verify and review, unless `duration` shows that it is cheap to repeat.
    pub async fn checkpoint_finished_build(
        &self,
        item: &Item,
        branch: &ItemBranch,
        duration: Duration,
        on_notice: NoticeSink<'_>,
    ) {
        if duration >= self.create_pusher(on_notice).get_interval() {
            self.push_checkpoint(&self.remote.create_checkpoint(item, branch), on_notice).await;
        }
    }

    /// Only logs a failure: releasing the claim pushes the branch again, and reports that result.
    pub async fn push_checkpoint(&self, checkpoint: &Checkpoint, on_notice: NoticeSink<'_>) {
        let result = self.create_pusher(on_notice).push_as_holder(checkpoint, false).await;
        tracing::debug!(branch = checkpoint.branch.branch, ?result, "checkpoint push");
    }

    /// Pushes the branches of `releases`, and returns the records to store. A record loses its build if that could
    /// not be pushed to the item's own branch, unless the content is what keeps it on this machine.
    async fn release_claims(
        &self,
        releases: Vec<ClaimRelease>,
        on_notice: NoticeSink<'_>,
    ) -> Vec<(ItemKey, ItemRecord)> {
        let (pusher, mut records, mut is_holder) = (self.create_pusher(on_notice), Vec::new(), true);
        for ClaimRelease { item, mut record, item_branch } in releases {
            if let Some(branch) = item_branch {
                let checkpoint = self.remote.create_checkpoint(&item, &branch);
                let is_approved = record.approved_commit.as_ref() == Some(&branch.commit);
                let backup = WaveBranch::format_backup_branch_name(&branch.branch, &branch.commit);
                let result = if self.is_remote_unreachable.load(Relaxed) {
                    Err(Error::internal(format_args!("remote {} is unreachable", self.remote.name())))
                } else if is_holder && let Some(result) = pusher.push_as_holder(&checkpoint, is_approved).await {
                    result
                } else {
                    is_holder = false;
                    pusher.push_to_backup_branch(checkpoint, &backup, is_approved).await
                };
                if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unreachable) {
                    self.is_remote_unreachable.store(true, Relaxed);
                    self.must_fetch.store(true, Relaxed);
                }
                if !is_holder || result.is_err() {
                    record.discard_unpublished_build();
                }
                let notice = match result {
                    Ok(None) if is_holder => None,
                    Ok(None) => Some(format!("work is pushed to backup branch {backup}")),
                    Ok(Some(reason)) => Some(format!("work stays on this machine: {reason}")),
                    Err(error) => Some(format!("local branch {} is not pushed: {}", branch.branch, error.message)),
                };
                notice.into_iter().for_each(|text| on_notice(Event::ItemNotice { item: item.id.clone(), text }));
            }
            records.push((item.key.clone(), record));
        }
        records
    }

    fn create_pusher<'a>(&'a self, on_notice: NoticeSink<'a>) -> CheckpointPusher<'a, S, R> {
        CheckpointPusher::new(&self.store, &self.remote, on_notice)
    }
}

/// Translates the commit ids in `row`, which are those of the clone that wrote it, to the `received` branch.
pub(super) fn to_free_state(row: ClaimRow, received: Option<ReceivedBranch>) -> ClaimState {
    let ClaimRow { machine, mut record, .. } = row;
    if let Some(ReceivedBranch { branch, equivalent_commits, is_modified_externally }) = &received {
        let is_equivalent = |commit: &Sha| [commit, &branch.commit].iter().all(|id| equivalent_commits.contains(id));
        let build_commit = record.completed_build.iter_mut().map(|build| &mut build.commit);
        for commit in build_commit.chain([&mut record.approved_commit]).flatten().filter(|id| is_equivalent(id)) {
            commit.clone_from(&branch.commit);
        }
        // A user's commit on the branch replaces the build, and has no approval yet.
        let head = Some(branch.commit.clone());
        for build in record.completed_build.iter_mut().filter(|build| *is_modified_externally && build.commit != head) {
            *build = CompletedBuild { commit: head.clone(), ..CompletedBuild::default() };
        }
    }
    ClaimState::Free { machine, record: Box::new(record), item_branch: received.map(|received| received.branch) }
}

/// A sink for start-up, when there is no event loop yet and no claim to release.
pub(super) fn collect_notices(notices: &mut Vec<String>) -> impl Fn(Event) + Sync {
    let notices = Mutex::new(notices);
    move |event| {
        if let Event::Notice(text) = event {
            lock_mutex(&notices).push(text);
        }
    }
}
