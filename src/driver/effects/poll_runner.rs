//! Reads the state outside the wave: the server's items, the base and its merges, and the other supervisors.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use crate::{
    driver::{
        event_sender::EventSender,
        remote_services::{MergeStatus, find_server_branch},
        wave_repository::WaveRepository,
    },
    model::{Error, Item, ItemBranch, ItemKey, PollResult, Result, Sha, SyncRequest, SyncResponse},
    repo::MergeDetector,
    source::{CompletedPrerequisite, ItemSource},
    util::{blocking::run_blocking, mutex::lock_mutex},
};

pub(in crate::driver) struct PollRunner {
    repository: Arc<WaveRepository>,
    source: Arc<dyn ItemSource>,
    /// The wave waits for items that other agents on the server are building.
    awaits_other_agents: bool,
    /// The items that were in review at the last poll, whose branches have therefore been fetched.
    items_in_review: Mutex<BTreeSet<ItemKey>>,
}

impl PollRunner {
    pub fn new(repository: &Arc<WaveRepository>, source: &Arc<dyn ItemSource>, awaits_other_agents: bool) -> Self {
        let (repository, source) = (Arc::clone(repository), Arc::clone(source));
        Self { repository, source, awaits_other_agents, items_in_review: Mutex::default() }
    }

    pub async fn sync_cluster(&self, request: SyncRequest, events: &EventSender) -> Result<SyncResponse> {
        let cluster = self
            .repository
            .get_cluster()
            .ok_or_else(|| Error::internal("cluster sync requested for a wave that is not shared"))?;
        cluster.sync_state(request, &|event| events.send_event(event)).await
    }

    /// With `fetch`, also fetches the base and reports which of the `proposed` branches are merged or closed.
    pub async fn poll_source(&self, proposed: &[(Arc<Item>, ItemBranch)], fetch: bool) -> Result<PollResult> {
        let listing = if self.has_server() { Some(self.source.list_items().await?) } else { None };
        let items = listing.as_ref().map_or(&[][..], |listing| &listing.items);
        let in_review: BTreeSet<ItemKey> = items.iter().filter(|it| it.in_review).map(|it| it.key.clone()).collect();
        // Other agents push before they request a review.
        let has_new_review = !in_review.is_subset(&self.lock_items_in_review());
        let (tip, branches) = run_blocking(|| self.read_branches(items, fetch || has_new_review))?;
        *self.lock_items_in_review() = in_review;
        let mut result = PollResult {
            has_active_peers: self.awaits_other_agents && listing.as_ref().is_some_and(|it| it.has_external_workers),
            items: listing.map(|listing| listing.items),
            branches,
            tip,
            merged: BTreeMap::new(),
            closed: Vec::new(),
        };
        if fetch {
            self.detect_merges(proposed, &mut result).await?;
        }
        Ok(result)
    }

    fn has_server(&self) -> bool {
        self.source.review_service().is_some()
    }

    fn lock_items_in_review(&self) -> MutexGuard<'_, BTreeSet<ItemKey>> {
        lock_mutex(&self.items_in_review)
    }

    /// Returns the head of the base and each item's branch.
    fn read_branches(&self, items: &[Arc<Item>], fetch: bool) -> Result<(Sha, BTreeMap<ItemKey, ItemBranch>)> {
        let (wave_branch, remote) = (self.repository.branch(), self.repository.remote());
        if let Some(remote) = remote.filter(|_| fetch) {
            remote.fetch_branches(&[self.repository.base_name()])?;
            self.repository.services().fetch_named_branches(items)?;
        }
        let (tip, mut branches) = (self.repository.get_base_commit()?, wave_branch.find_item_branches()?);
        if let Some(remote) = remote.filter(|_| self.has_server()) {
            // Read-only: an item's salvage and push run concurrently, and must be the only writers of its branch.
            branches = wave_branch.merge_remote_item_branches(remote, branches, false)?;
        }
        for item in items {
            if let Some(branch) = find_server_branch(wave_branch, remote, item, branches.get(&item.key), &tip)? {
                branches.insert(item.key.clone(), branch);
            }
        }
        Ok((tip, branches))
    }

    async fn detect_merges(&self, proposed: &[(Arc<Item>, ItemBranch)], result: &mut PollResult) -> Result<()> {
        // On a server, a signed-off item is finished. Only a merge affects it, and that requires the base to have moved.
        for (item, branch) in proposed.iter().filter(|(_, it)| !self.has_server() || it.base_commit != result.tip) {
            let completed = CompletedPrerequisite {
                id: item.id.clone(),
                commits: vec![branch.commit.clone()],
                branch: Some(branch.branch.clone()),
                pull_request_url: None,
            };
            match self.repository.services().get_merge_status(self.repository.branch(), &completed, &result.tip).await?
            {
                MergeStatus::Merged(merge_commit) => {
                    let detector = MergeDetector::new(self.repository.repo(), &result.tip, &())?;
                    result.merged.insert(item.key.clone(), detector.read_landing(&branch.commit, merge_commit)?);
                }
                MergeStatus::Closed if !self.has_server() => result.closed.push(item.key.clone()),
                _ => {}
            }
        }
        Ok(())
    }
}
