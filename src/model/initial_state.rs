//! Everything that the core is given when a wave starts.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Error, Item, ItemBranch, ItemId, ItemKey, ItemRecord, JobId, Landing, ProviderSelection, Step, SyncResponse,
};

/// A job whose start is in the journal, and whose end is not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenJob {
    pub job: JobId,
    pub key: ItemKey,
    pub item: ItemId,
    pub step: Step,
    pub selection: ProviderSelection,
}

/// The input of `Wave::new`, besides the configuration and the tip.
#[derive(Clone, Debug, Default)]
pub struct InitialState {
    /// In file order, with steps and finished items.
    pub items: Vec<Arc<Item>>,
    pub records: BTreeMap<ItemKey, ItemRecord>,
    pub branches: BTreeMap<ItemKey, ItemBranch>,
    pub landings: BTreeMap<ItemKey, Landing>,
    pub open_jobs: Vec<OpenJob>,
    /// Items whose last edits are still in a slot. Building again would start without them.
    pub unsaved: BTreeMap<ItemKey, Error>,
    /// The tokens that each recently finished item took, oldest first.
    pub item_costs: Vec<u64>,
    pub last_job_id: u64,
    /// Other clients hold leases on the server, so more items may arrive for review.
    pub has_active_peers: bool,
    /// The base, if the wave's branch conflicts with it.
    pub base_to_merge: Option<ItemBranch>,
    /// Set if the wave is shared.
    pub cluster_state: Option<SyncResponse>,
}
