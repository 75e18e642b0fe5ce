//! The trait that every item source implements, and its result types.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;

use super::services::{LeaseService, ReviewService};
use crate::model::{Hold, Item, ItemId, ItemKey, ParkReason, Result, RoutingHints, Sha};

/// Lists a wave's items and records their results. Any method may make a network request, and must be idempotent.
#[async_trait]
pub trait ItemSource: Send + Sync {
    /// Returns the items to schedule.
    async fn list_items(&self) -> Result<ItemListing>;

    /// Called before each job on `item`.
    async fn get_item_details(&self, item: &Arc<Item>) -> Result<ItemDetails> {
        Ok(ItemDetails::new(Arc::clone(item)))
    }

    /// Called once the work of the items in `keys` has reached the base.
    async fn mark_done(&self, keys: &BTreeSet<ItemKey>) -> Result<()>;

    /// Called before the item's lease, if any, is released.
    async fn report_parked(&self, _item: &Item, _reason: &ParkReason) -> Result<()> {
        Ok(())
    }

    /// The line of a pull request's body that closes `item` on merge.
    fn format_closing_line(&self, _item: &Item) -> Option<String> {
        None
    }

    /// Releases the wave's leases and seats. Returns notices, each with an optional item id.
    async fn close_source(&self) -> Result<Vec<(Option<ItemId>, String)>> {
        Ok(Vec::new())
    }

    /// `None` if items need no claim, because the repository's lock already excludes other supervisors.
    fn lease_service(&self) -> Option<&dyn LeaseService> {
        None
    }

    /// `None` if the source does not track reviews.
    fn review_service(&self) -> Option<&dyn ReviewService> {
        None
    }
}

#[derive(Clone, Debug, Default)]
pub struct ItemListing {
    /// In backlog order.
    pub items: Vec<Arc<Item>>,
    /// An agent outside this wave is working on an item in the wave's scope.
    pub has_external_workers: bool,
}

/// The data that a listing omits, read immediately before a job starts.
#[derive(Clone, Debug)]
pub struct ItemDetails {
    pub item: Arc<Item>,
    /// Set if no job may start on the item. Unlike `item.source_hold`, it also applies to a review.
    pub hold: Option<Hold>,
    pub completed_prerequisites: Vec<CompletedPrerequisite>,
    /// The judge must be able to edit files and run commands.
    pub needs_write_tools: bool,
    pub routing_hints: Option<RoutingHints>,
}

impl ItemDetails {
    pub(super) fn new(item: Arc<Item>) -> Self {
        Self { item, hold: None, completed_prerequisites: Vec::new(), needs_write_tools: false, routing_hints: None }
    }
}

/// A prerequisite that the source reports as done. The caller checks whether the base contains its work.
#[derive(Clone, Debug)]
pub struct CompletedPrerequisite {
    pub id: ItemId,
    pub commits: Vec<Sha>,
    pub branch: Option<String>,
    pub pull_request_url: Option<String>,
}
