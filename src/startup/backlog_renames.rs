//! Tracks a backlog across renames. Item keys are derived from its original path, so stored records stay valid.
//!
//! A backlog is a rename of another if the other's path no longer exists and they share most of their items. The
//! evidence is this clone's `backlogs.json`, or else the trailers of gbfleet's commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    backlog::Backlog,
    model::{BacklogStatus, Item, ItemCommitMetadata, ItemKey, Result},
    repo::Repo,
    util::json_file::{read_json, write_json},
};

/// The number of recent commit traces that are compared with a backlog's items.
const SAMPLED_TRACE_COUNT: usize = 8;
/// Each candidate path costs one parse of the backlog.
const MAX_REMOVED_PATHS: usize = 16;

/// A backlog as its most recent wave read it.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct BacklogRecord {
    origin: String,
    former_names: Vec<String>,
    open_keys: BTreeSet<ItemKey>,
}

/// Keyed by the backlog's path.
type BacklogRecords = BTreeMap<String, BacklogRecord>;

fn get_records_path(repo: &Repo) -> PathBuf {
    repo.get_state_directory().join("backlogs.json")
}

/// Stores which backlog a wave runs. The caller holds the repository's lock.
pub(super) fn record_backlog(repo: &Repo, backlog: &Backlog, items: &[Arc<Item>]) -> Result<()> {
    let path = get_records_path(repo);
    let mut records: BacklogRecords = read_json(&path).unwrap_or_default();
    let open_items = items.iter().filter(|item| item.status == BacklogStatus::Open && item.is_schedulable());
    let record = BacklogRecord {
        origin: backlog.get_origin().to_owned(),
        former_names: backlog.get_former_names().to_vec(),
        open_keys: open_items.map(|item| item.key.clone()).collect(),
    };
    if records.get(backlog.name()) == Some(&record) {
        return Ok(());
    }
    records.retain(|name, other| other.origin != record.origin || has_backlog_at(repo, backlog, name));
    records.insert(backlog.name().to_owned(), record);
    write_json(&path, &records)
}

/// Reads `located` under its original path. With `is_shared`, it uses only evidence that every clone has.
pub(super) fn read_backlog(
    repo: &Repo,
    located: &Backlog,
    prd: Option<&str>,
    is_shared: bool,
) -> Result<(Backlog, Vec<Item>)> {
    let reader = RenamedBacklogReader { repo, located, prd };
    let records: BacklogRecords =
        if is_shared { BTreeMap::new() } else { read_json(&get_records_path(repo)).unwrap_or_default() };
    let record = records.get(located.name());
    let current = match record {
        Some(record) => reader.read_with_origin(&record.origin, &record.former_names)?,
        None => reader.read_with_origin(located.name(), &[])?,
    };
    if record.is_some_and(|record| current.1.iter().any(|item| record.open_keys.contains(&item.key))) {
        return Ok(current);
    }
    for (name, other) in records.iter().filter(|(name, _)| !has_backlog_at(repo, located, name)) {
        let renamed =
            reader.read_with_origin(&other.origin, &[std::slice::from_ref(name), &other.former_names[..]].concat())?;
        let match_count = renamed.1.iter().filter(|item| other.open_keys.contains(&item.key)).count();
        if is_majority(match_count, other.open_keys.len(), &renamed.1) {
            return Ok(renamed);
        }
    }
    if record.is_some() {
        return Ok(current);
    }
    Ok(reader.find_origin_in_commits(&repo.list_item_traces(is_shared)?, &current.1)?.unwrap_or(current))
}

fn has_backlog_at(repo: &Repo, backlog: &Backlog, name: &str) -> bool {
    repo.root().join(&backlog.list_parts_at(name)[0]).exists()
}

/// Whether `match_count` is over half of the `known_count` old items, or of the jobs among `items`.
fn is_majority(match_count: usize, known_count: usize, items: &[Item]) -> bool {
    match_count * 2 > known_count.min(items.iter().filter(|item| item.is_schedulable()).count())
}

struct RenamedBacklogReader<'a> {
    repo: &'a Repo,
    located: &'a Backlog,
    prd: Option<&'a str>,
}

impl RenamedBacklogReader<'_> {
    /// A former name remains part of the backlog only while a wave's branch tracks it and the checkout does not have it.
    fn read_with_origin(&self, origin: &str, former_names: &[String]) -> Result<(Backlog, Vec<Item>)> {
        let mut tracked_names = Vec::new();
        for name in former_names.iter().filter(|name| !has_backlog_at(self.repo, self.located, name)) {
            tracked_names.extend(self.repo.is_tracked_by_any_wave(name)?.then(|| name.clone()));
        }
        let backlog = self.located.with_origin(origin, tracked_names);
        backlog.read_items(self.prd).map(|items| (backlog, items))
    }

    /// The keys of `items` are derived from the backlog's current path.
    fn find_origin_in_commits(
        &self,
        traces: &[ItemCommitMetadata],
        items: &[Item],
    ) -> Result<Option<(Backlog, Vec<Item>)>> {
        let keys: BTreeSet<&ItemKey> = items.iter().map(|item| &item.key).collect();
        if traces.is_empty() || traces.iter().any(|trace| keys.contains(&trace.key)) {
            return Ok(None);
        }
        let mut origins: Vec<String> = traces.iter().filter_map(|trace| trace.backlog_origin.clone()).collect();
        if traces.iter().any(|trace| trace.backlog_origin.is_none()) {
            origins.extend(self.list_removed_names(traces)?.into_iter().chain(Backlog::list_conventional_names()));
        }
        let mut seen = BTreeSet::new();
        origins.retain(|origin| seen.insert(origin.clone()) && !has_backlog_at(self.repo, self.located, origin));
        for origin in &origins {
            let renamed = self.read_with_origin(origin, std::slice::from_ref(origin))?;
            let by_key: BTreeMap<&ItemKey, &Item> = renamed.1.iter().map(|item| (&item.key, item)).collect();
            let relevant = traces
                .iter()
                .filter(|trace| trace.backlog_origin.as_ref().is_none_or(|trace_origin| trace_origin == origin));
            let sample: Vec<&ItemCommitMetadata> = relevant.take(SAMPLED_TRACE_COUNT).collect();
            let is_match = |trace: &&&ItemCommitMetadata| {
                by_key.get(&trace.key).is_some_and(|item| item.matches_fingerprint(trace.fingerprint.as_ref()))
            };
            if is_majority(sample.iter().filter(is_match).count(), sample.len(), &renamed.1) {
                return Ok(Some(renamed));
            }
        }
        Ok(None)
    }

    /// The paths that a backlog of this format could have had in the newest traces, and that `HEAD` lacks.
    fn list_removed_names(&self, traces: &[ItemCommitMetadata]) -> Result<Vec<String>> {
        let current = std::path::Path::new(self.located.name());
        let mut names = BTreeSet::new();
        for trace in traces.iter().take(SAMPLED_TRACE_COUNT) {
            let paths = self.repo.list_removed_paths(&trace.commit)?;
            names.extend(paths.iter().filter_map(|path| self.located.infer_name(path)).map(PathBuf::from));
        }
        let mut names: Vec<PathBuf> =
            names.into_iter().filter(|name| name.extension() == current.extension()).collect();
        names.sort_by_key(|name| name.file_name() != current.file_name());
        Ok(names.iter().take(MAX_REMOVED_PATHS).map(|name| name.to_string_lossy().into_owned()).collect())
    }
}
