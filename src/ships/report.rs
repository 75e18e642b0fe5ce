//! The combined report of `until --all`.

use std::{cmp::Reverse, collections::BTreeSet, path::PathBuf};

use serde::Serialize;

use crate::{
    config::ships::Ship,
    model::{ExitReason, ItemId, ItemReport, JobUsage, REPORT_SCHEMA_VERSION, Report, Spend},
    wave,
};

#[derive(Debug, Serialize)]
pub struct ShipReport {
    pub name: String,
    path: PathBuf,
    /// The report of its last wave. `None` if the run ended before its first wave.
    pub report: Option<Report>,
    /// The reports of its previous waves, oldest first.
    pub earlier: Vec<Report>,
}

/// The keys of a wave's report that apply across repositories. Each item id has the prefix `SHIP#`.
#[derive(Debug, Serialize)]
pub struct ShipsReport {
    schema: u32,
    ok: bool,
    pub reason: ExitReason,
    pub exit: i32,
    pub detail: String,
    spawned: usize,
    waits: Vec<ItemId>,
    review: Vec<ItemId>,
    resets_at: Option<jiff::Timestamp>,
    pub spend: Spend,
    items: Vec<ItemReport>,
    pub ships: Vec<ShipReport>,
}

impl ShipReport {
    pub(super) fn new(ship: &Ship) -> Self {
        Self { name: ship.name.clone(), path: ship.path.clone(), report: None, earlier: Vec::new() }
    }

    pub(super) fn add_wave_report(&mut self, report: Report) {
        self.earlier.extend(self.report.replace(report));
    }

    pub(super) fn list_wave_reports(&self) -> impl DoubleEndedIterator<Item = &Report> {
        self.earlier.iter().chain(&self.report)
    }

    fn qualify_id(&self, id: &ItemId) -> ItemId {
        ItemId(format!("{}#{id}", self.name))
    }

    /// The latest report of each item. A wave's report omits the items that an earlier wave merged.
    fn list_item_reports(&self) -> impl Iterator<Item = ItemReport> {
        let mut seen = BTreeSet::new();
        let latest =
            self.list_wave_reports().rev().flat_map(|wave| &wave.items).filter(move |item| seen.insert(&item.id));
        latest.map(|item| ItemReport { id: self.qualify_id(&item.id), ..item.clone() })
    }

    fn list_job_usage(&self) -> impl Iterator<Item = JobUsage> {
        self.list_wave_reports()
            .flat_map(|wave| &wave.spend.by_child)
            .map(|job| JobUsage { item: self.qualify_id(&job.item), ..job.clone() })
    }
}

impl ShipsReport {
    /// `early_exit` is set if the run ended while a ship could still make progress. The highest exit code wins.
    pub(super) fn new(ships: Vec<ShipReport>, early_exit: Option<Report>) -> Self {
        let list_last_reports = || ships.iter().filter_map(|ship| Some((ship, ship.report.as_ref()?)));
        let ship_outcomes =
            list_last_reports().map(|(ship, report)| (format!("in the ship {}, {}", ship.name, report.detail), report));
        let outcomes = early_exit.iter().map(|report| (report.detail.clone(), report)).chain(ship_outcomes);
        let unfinished = outcomes.filter(|(_, report)| report.reason != ExitReason::Idle);
        let idle = Report::empty(ExitReason::Idle, "nothing is left to do in any ship".into());
        let (detail, outcome) =
            unfinished.min_by_key(|(_, report)| Reverse(report.exit)).unwrap_or((idle.detail.clone(), &idle));
        let collect_ids = |get_ids: fn(&Report) -> &[ItemId]| {
            list_last_reports()
                .flat_map(|(ship, report)| get_ids(report).iter().map(|id| ship.qualify_id(id)))
                .collect()
        };
        Self {
            schema: REPORT_SCHEMA_VERSION,
            ok: outcome.ok,
            reason: outcome.reason,
            exit: outcome.exit,
            detail,
            spawned: ships.iter().flat_map(ShipReport::list_wave_reports).map(|wave| wave.spawned_job_count).sum(),
            waits: collect_ids(|report| &report.waiting_item_ids),
            review: collect_ids(|report| &report.in_review_item_ids),
            resets_at: outcome.resets_at,
            spend: wave::sum_spend(&Vec::from_iter(ships.iter().flat_map(ShipReport::list_job_usage))),
            items: ships.iter().flat_map(ShipReport::list_item_reports).collect(),
            ships,
        }
    }
}
