//! Determines which items of one ship have landed. It writes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    base_branch::BaseQuery,
    initial_state::{RepoStateLoader, load_stored_state},
    project_inputs::load_project,
};
use crate::{
    config::{options::WaveLocation, ships::Ship},
    ledger::{Database, MetadataKind},
    model::{BacklogStatus, Item, ItemKey, MAX_PARENT_DEPTH, Result, Secrets, Variables},
    repo::WaveBranch,
    source::ItemListing,
};

/// A ship's backlog, in which every landed item has the status `Done`.
pub(super) struct ShipProgress {
    backlog_name: String,
    items: Vec<Arc<Item>>,
    /// Keys are in lower case.
    index_by_id: BTreeMap<String, usize>,
}

impl ShipProgress {
    pub async fn load_progress(ship: &Ship, variables: &Variables) -> Result<Self> {
        let project = load_project(&WaveLocation::from_ship(ship, variables))?;
        let (repo, wave) = (&project.repo, &*ship.wave);
        let database = Database::open_read_only(&repo.get_state_directory()).await?;
        let base = database.get_metadata(MetadataKind::Base, wave).await?;
        let listing = ItemListing { items: project.items.clone(), has_external_workers: false };
        let stored_state = load_stored_state(&database, wave, listing).await?;
        database.close_pool().await;
        let list_landed_keys = |uses_pull_requests: bool| -> Result<Vec<ItemKey>> {
            let (mut state, remote) = (stored_state.clone(), repo.find_remote().filter(|_| uses_pull_requests));
            let query = BaseQuery {
                wave,
                uses_pull_requests,
                named_base: base.as_deref(),
                stored_base: None,
                may_fetch: false,
            };
            let status = query.read_branch_status(&project, remote.as_ref())?;
            let wave_branch =
                WaveBranch::new(repo.clone(), wave, &status, project.get_backlog_writer(), Secrets::default());
            let loader = RepoStateLoader::new(&project, &status, &wave_branch, remote.as_ref());
            loader.load_branches(&mut state)?;
            loader.load_landings(uses_pull_requests, &mut state)?;
            let done_items = state.items.iter().filter(|item| item.status == BacklogStatus::Done);
            Ok(done_items.map(|item| item.key.clone()).chain(state.landings.into_keys()).collect())
        };
        // The ship's waves may use either `--land` mode, so both are read. One of them must succeed.
        let landed_keys: BTreeSet<_> =
            match (list_landed_keys(false), repo.find_remote().map(|_| list_landed_keys(true))) {
                (Err(error), None | Some(Err(_))) => return Err(error),
                (on_branch, merged) => merged.into_iter().chain([on_branch]).flatten().flatten().collect(),
            };
        let mut progress = Self {
            backlog_name: project.backlog.map_or_default(|backlog| backlog.name().to_owned()),
            index_by_id: project
                .items
                .iter()
                .enumerate()
                .map(|(index, item)| (item.id.to_lowercase(), index))
                .collect(),
            items: project.items,
        };
        progress.mark_done(|item| landed_keys.contains(&item.key));
        progress.propagate_done_status();
        Ok(progress)
    }

    pub fn backlog_name(&self) -> &str {
        &self.backlog_name
    }

    pub fn items(&self) -> &[Arc<Item>] {
        &self.items
    }

    /// Ignores the case of `id`.
    pub fn find_index(&self, id: &str) -> Option<usize> {
        self.index_by_id.get(&id.to_lowercase()).copied()
    }

    /// The index of the item whose job implements the item at `index`: its outermost parent, or itself.
    pub fn find_job_index(&self, index: usize) -> usize {
        let find_parent = |&index: &usize| self.find_index(self.items[index].parent.as_ref()?);
        std::iter::successors(Some(index), find_parent).take(MAX_PARENT_DEPTH + 1).last().unwrap_or(index)
    }

    /// Returns the number of open items that were marked.
    fn mark_done(&mut self, is_done: impl Fn(&Item) -> bool) -> usize {
        let items = self.items.iter_mut().filter(|item| item.status == BacklogStatus::Open && is_done(item));
        items.map(|item| Arc::make_mut(item).status = BacklogStatus::Done).count()
    }

    /// A group is done when all its members are, and a step is done when its parent is.
    fn propagate_done_status(&mut self) {
        loop {
            let unfinished = self.items.iter().filter(|item| item.status != BacklogStatus::Done);
            let (ids, groups): (BTreeSet<_>, BTreeSet<_>) =
                unfinished.map(|item| (item.id.clone(), item.group.clone())).unzip();
            let is_done = |item: &Item| {
                (item.is_group && !groups.contains(&Some(item.id.clone())))
                    || item.parent.as_ref().is_some_and(|parent| !ids.contains(parent))
            };
            if self.mark_done(is_done) == 0 {
                return;
            }
        }
    }
}
