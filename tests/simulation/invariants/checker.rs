//! The checker's state for one wave.

use std::{collections::BTreeMap, sync::Arc};

use gbfleet::{
    model::{ExitReason, InitialState, Item, ItemRecord, JobId, Step},
    wave::{COST_HISTORY_LENGTH, WaveConfig},
};

use super::{routing::ObservedProvider, utilization::IdleTracker};
use crate::{fixtures::parse_item_index, simulator::Simulator};

/// What one wave has been told about an item, and has done with it.
#[derive(Clone, Default)]
pub struct ObservedItem {
    /// Its entry in the latest listing.
    pub listing: Option<Arc<Item>>,
    /// A job or an operation is running for it.
    pub is_busy: bool,
    /// This wave has started it, and not released it.
    pub is_held: bool,
    pub was_released: bool,
    pub was_built_here: bool,
    pub has_landed: bool,
    pub is_parked: bool,
    /// It is parked, and the captain has not decided yet.
    pub awaits_captain: bool,
    pub is_unsaved: bool,
    /// A user stopped its agent, which holds it for this wave.
    pub is_cancelled: bool,
    /// Its record has a completed build.
    pub has_build: bool,
    pub is_proposed: bool,
    pub has_passed: bool,
    /// Its last merge was on top of work that has not landed.
    pub is_batched: bool,
    /// Over this wave and all earlier ones.
    pub max_charged_tokens: u64,
}

impl ObservedItem {
    pub fn update_from_record(&mut self, record: &ItemRecord, config: &WaveConfig) {
        (self.is_parked, self.has_build) = (record.parked.is_some(), record.completed_build.is_some());
        self.awaits_captain = config.is_captain_enabled && self.is_parked && record.advice.can_escalate;
    }

    /// Whether the source lists it as available for a build.
    pub fn is_offered(&self) -> bool {
        self.listing.as_ref().is_some_and(|item| item.source_hold.is_none() && !item.in_review)
    }

    /// A parked item keeps its paths until the captain has decided.
    pub fn has_given_up_paths(&self) -> bool {
        self.has_landed || (self.is_parked && !self.awaits_captain)
    }
}

pub struct ObservedJob {
    pub item: usize,
    pub provider: String,
    pub step: Step,
    /// When this wave started or adopted it.
    pub started_at: u64,
    pub counted_tokens: u64,
    pub is_stopped: bool,
}

pub struct InvariantChecker {
    pub(super) config: WaveConfig,
    pub(super) items: Vec<ObservedItem>,
    pub(super) jobs: BTreeMap<JobId, ObservedJob>,
    pub(super) item_costs: Vec<u64>,
    /// Includes an estimate for each job that reported no usage.
    pub(super) spent_tokens: u64,
    pub(super) reported_tokens: u64,
    pub(super) spawned_count: usize,
    pub(super) signal: Option<i32>,
    /// The exit reasons that the events so far would justify.
    pub(super) valid_exit_reasons: Vec<ExitReason>,
    /// The items that land together with the one that is advancing the branch.
    pub(super) batched_items: Vec<usize>,
    pub(super) is_shutting_down: bool,
    pub(super) idle_tracker: IdleTracker,
    pub(super) providers: BTreeMap<String, ObservedProvider>,
    pub(super) last_inherited_job_id: u64,
    pub(super) is_first_step: bool,
}

impl InvariantChecker {
    pub fn new(world: &Simulator, state: &InitialState, config: &WaveConfig) -> Self {
        let observe_item = |item: usize| {
            let record = world.get_record(item);
            let mut observed = ObservedItem {
                has_landed: !config.uses_server() && world.has_landed(item),
                is_unsaved: state.unsaved.contains_key(&world.scenario.items[item].key),
                is_proposed: record.completed_build.as_ref().is_some_and(|build| build.proposal.is_some()),
                max_charged_tokens: world.facts[item].tokens.max,
                ..ObservedItem::default()
            };
            observed.update_from_record(&record, config);
            observed
        };
        let mut checker = Self {
            config: config.clone(),
            items: world.scenario.list_indices().map(observe_item).collect(),
            jobs: BTreeMap::new(),
            item_costs: state.item_costs.clone(),
            spent_tokens: 0,
            reported_tokens: 0,
            spawned_count: 0,
            signal: None,
            valid_exit_reasons: Vec::from_iter((!state.unsaved.is_empty()).then_some(ExitReason::InternalError)),
            batched_items: Vec::new(),
            is_shutting_down: false,
            idle_tracker: IdleTracker::default(),
            providers: BTreeMap::new(),
            last_inherited_job_id: state.last_job_id,
            is_first_step: true,
        };
        checker.record_listing(&state.items);
        checker
    }

    pub(super) fn record_listing(&mut self, items: &[Arc<Item>]) {
        self.items.iter_mut().for_each(|observed| observed.listing = None);
        items.iter().for_each(|item| self.items[parse_item_index(&item.key)].listing = Some(Arc::clone(item)));
    }

    pub(super) fn estimate_item_cost(&self) -> u64 {
        let recent = &self.item_costs[self.item_costs.len().saturating_sub(COST_HISTORY_LENGTH)..];
        recent.iter().sum::<u64>().checked_div(recent.len() as u64).unwrap_or(1_000_000)
    }

    pub(super) fn count_items_built_here(&self) -> usize {
        self.items.iter().filter(|observed| observed.was_built_here).count()
    }
}
