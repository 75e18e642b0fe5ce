//! Builds the core's `InitialState` from the item source, the ledger and the repository.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use super::project_inputs::ProjectInputs;
use crate::{
    config::options::RunOptions,
    driver::find_server_branch,
    ledger::Database,
    model::{BacklogStatus, CompletedBuild, InitialState, Item, ItemKey, Landing, Proposal, Result, Verdict},
    repo::{BranchStatus, MergeDetector, Remote, WaveBranch},
    source::ItemListing,
    wave::COST_HISTORY_LENGTH,
};

/// The number of base commits that a clone with an empty ledger searches for other clones' landings.
const FIRST_RUN_COMMIT_LIMIT: usize = 20_000;

pub(super) async fn load_stored_state(database: &Database, wave: &str, listing: ItemListing) -> Result<InitialState> {
    Ok(InitialState {
        items: listing.items,
        has_active_peers: listing.has_external_workers,
        records: database.load_item_records(wave).await?,
        open_jobs: database.load_open_jobs(wave).await?,
        item_costs: database.load_recent_item_costs(COST_HISTORY_LENGTH).await?,
        last_job_id: database.get_last_job_id().await?,
        ..InitialState::default()
    })
}

/// Records that the backlog marks a landed item as done, so that the item is built again if the user reopens it.
pub(super) async fn record_completion_marks(database: &Database, wave: &str, state: &mut InitialState) -> Result<()> {
    for item in state.items.iter().filter(|item| item.status == BacklogStatus::Done) {
        if let Some(record) = state.records.get_mut(&item.key)
            && let Some(landing) = record.landed.as_mut().filter(|landing| !landing.ticked)
        {
            landing.ticked = true;
            database.save_item_record(wave, &item.key, record).await?;
        }
    }
    Ok(())
}

/// Adds item branches and landings from git to an `InitialState`.
pub(super) struct RepoStateLoader<'a> {
    project: &'a ProjectInputs,
    status: &'a BranchStatus,
    wave_branch: &'a WaveBranch,
    /// Set if item branches are pushed.
    remote: Option<&'a Remote>,
    may_update_branches: bool,
}

impl<'a> RepoStateLoader<'a> {
    /// A loader that writes nothing.
    pub fn new(
        project: &'a ProjectInputs,
        status: &'a BranchStatus,
        wave_branch: &'a WaveBranch,
        remote: Option<&'a Remote>,
    ) -> Self {
        Self { project, status, wave_branch, remote, may_update_branches: false }
    }

    /// Also updates local item branches from the remote. The caller holds the repository's lock.
    pub fn with_branch_updates(self) -> Self {
        Self { may_update_branches: true, ..self }
    }

    /// Returns the items that the base contains, and that the checkout's backlog does not mark as done yet.
    pub fn load_repo_state(&self, options: &RunOptions, state: &mut InitialState) -> Result<BTreeSet<ItemKey>> {
        self.load_branches(state)?;
        if options.location.server.is_none() {
            return self.load_landings(options.uses_pull_requests(), state);
        }
        for item in &state.items {
            let local = state.branches.get(&item.key);
            let named = find_server_branch(self.wave_branch, self.remote, item, local, self.status.base_commit())?;
            state.branches.extend(named.map(|branch| (item.key.clone(), branch)));
        }
        Ok(BTreeSet::new())
    }

    pub fn load_branches(&self, state: &mut InitialState) -> Result<()> {
        let local = self.wave_branch.find_item_branches()?;
        state.branches = match self.remote {
            Some(remote) => self.wave_branch.merge_remote_item_branches(remote, local, self.may_update_branches)?,
            None => local,
        };
        Ok(())
    }

    /// Call `load_branches` first. Returns the same keys as `load_repo_state`.
    pub fn load_landings(&self, uses_pull_requests: bool, state: &mut InitialState) -> Result<BTreeSet<ItemKey>> {
        let (repo, status, backlog) = (&self.project.repo, self.status, self.wave_branch.backlog());
        // The checkout's copy of the backlog may be older than the base's.
        if repo.open_objects()?.resolve_head().as_ref() != Some(status.base_commit()) {
            let open_items = state.items.iter().map(Arc::as_ref).filter(|item| item.status == BacklogStatus::Open);
            let done_keys = status.list_done_in_base(repo, backlog, open_items)?;
            mark_items_done(state, &done_keys);
        }
        let mut detector = MergeDetector::new(repo, status.base_commit(), backlog)?;
        if uses_pull_requests {
            return self.load_proposals(state, &mut detector).map(|()| BTreeSet::new());
        }
        state.landings = status.landings().clone();
        let landings = self.list_unmarked_landings(state, &detector)?;
        let commits = landings.iter().map(|(key, landing)| (key.clone(), landing.commit.clone()));
        let mut merged_keys = detector.filter_merged(commits.collect())?;
        // With a record, the item is built again if the user reopens it.
        for (key, landing) in landings.into_iter().filter(|(key, _)| merged_keys.contains(key)) {
            state.records.entry(key).or_default().landed.get_or_insert(landing);
        }
        mark_items_done(state, &merged_keys);
        // A parent stays open until its subtasks are done, so its landing must not be recorded as marked.
        for item in &state.items {
            if item.subtask_keys.iter().any(|key| !merged_keys.contains(key)) && merged_keys.remove(&item.key) {
                state.records.remove(&item.key);
            }
        }
        Ok(merged_keys)
    }

    /// The landings of open items that did not edit the backlog, and that the base may contain. The ledger stores this
    /// clone's landings. Commit trailers identify other clones' landings, and replayed, rebased or amended commits.
    fn list_unmarked_landings(
        &self,
        state: &InitialState,
        detector: &MergeDetector<'_>,
    ) -> Result<Vec<(ItemKey, Landing)>> {
        let (objects, base) = (self.project.repo.open_objects()?, self.status.base_commit());
        let is_tracked =
            self.wave_branch.backlog().list_paths().iter().any(|path| objects.has_path(base, Path::new(path)));
        let is_marked_in_checkout =
            self.project.backlog.as_ref().is_some_and(|backlog| !is_tracked || backlog.is_database_export());
        let get_landing = |key: &ItemKey| state.records.get(key)?.landed.as_ref();
        let is_pending = |item: &&Arc<Item>| {
            let is_open =
                item.status == BacklogStatus::Open && item.is_schedulable() && !state.landings.contains_key(&item.key);
            let may_be_unmarked = is_marked_in_checkout || !item.subtask_keys.is_empty();
            is_open && get_landing(&item.key).map_or(may_be_unmarked, |landing| !landing.ticked)
        };
        let pending = BTreeMap::from_iter(state.items.iter().filter(is_pending).map(|item| (&item.key, item)));
        if pending.is_empty() {
            return Ok(Vec::new());
        }
        // If a landing precedes this clone's last build of the item, the item was reopened after it.
        let is_current = |(key, landing): &(ItemKey, Landing)| {
            let branch_base = state.branches.get(key).map(|branch| &branch.base_commit);
            let last_build = get_landing(key).map(|landing| &landing.commit).or(branch_base);
            last_build.map_or(!state.records.contains_key(key), |commit| !detector.is_ancestor(&landing.commit, commit))
        };
        let mut landings =
            Vec::from_iter(pending.keys().filter_map(|&key| Some((key.clone(), get_landing(key)?.clone()))));
        let keys = pending.keys().copied().collect();
        let commit_limit =
            if state.records.is_empty() { FIRST_RUN_COMMIT_LIMIT } else { MergeDetector::RECENT_COMMIT_COUNT };
        for head in [base].into_iter().chain(self.status.get_absorbed_commit()) {
            landings.extend(detector.find_landings(head, &keys, commit_limit)?.into_iter().filter(is_current));
        }
        landings.retain(|(key, landing)| !landing.ticked && landing.satisfies_item(pending[key]));
        Ok(landings)
    }

    /// With pull requests, an item counts as landed from when the base contains it until the backlog marks it as done.
    fn load_proposals(&self, state: &mut InitialState, detector: &mut MergeDetector<'_>) -> Result<()> {
        let is_open = |item: &&Item| item.status == BacklogStatus::Open && item.parent.is_none();
        let open_items = Vec::from_iter(state.items.iter().map(Arc::as_ref).filter(is_open));
        state.landings = detector.find_named_landings(&open_items)?;
        for Item { key, .. } in open_items {
            let has_record = state.records.contains_key(key);
            let record = state.records.entry(key.clone()).or_default();
            if let Some(landing) = record.landed.clone().filter(|landing| !landing.ticked)
                && (landing.unchanged
                    || !detector.filter_merged(vec![(key.clone(), landing.commit.clone())])?.is_empty())
            {
                state.landings.insert(key.clone(), landing);
            }
            let Some(branch) = state.branches.get(key) else { continue };
            let Some(proposed) = self.wave_branch.read_proposed_landing(branch)? else { continue };
            if let Some(landing) = state.landings.get_mut(key).filter(|landing| landing.verdict == Verdict::Unjudged) {
                *landing = Landing { commit: landing.commit.clone(), ..proposed };
            } else if !has_record {
                // In a new clone, the branch's trailers are the only record of the build.
                record.completed_build = Some(CompletedBuild {
                    commit: Some(branch.commit.clone()),
                    unchanged: None,
                    approved: proposed.verdict == Verdict::Approved,
                    verify: Some(proposed.verify),
                    text_digest: proposed.text_digest,
                    proposal: Some(Proposal::Pushed("an earlier wave proposed it".into())),
                });
            }
        }
        Ok(())
    }
}

fn mark_items_done(state: &mut InitialState, keys: &BTreeSet<ItemKey>) {
    for item in state.items.iter_mut().filter(|item| item.status == BacklogStatus::Open && keys.contains(&item.key)) {
        Arc::make_mut(item).status = BacklogStatus::Done;
    }
}
