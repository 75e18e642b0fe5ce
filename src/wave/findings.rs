//! Collects the report's findings, such as paths that an item changed without declaring them.

use std::collections::BTreeMap;

use super::{
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
    item_index::ItemIndex,
    scheduler::PathPattern,
};
use crate::{
    model::{
        FinalizeResult, Findings, Item, ItemBranch, ItemId, JobId, JournalEntry, Proposal, RoutingFilter,
        RoutingResolution,
    },
    util::text::{format_truncated_list, pluralize},
};

const MAX_RESOURCE_WAITS: usize = 20;
const MAX_RESOLUTIONS: usize = 1000;

/// The paths that one job changed on an item's branch.
#[derive(Clone, Copy, Debug)]
pub(super) struct JobChanges<'a> {
    pub(super) index: ItemIndex,
    pub(super) job: JobId,
    pub(super) branch: &'a str,
    pub(super) paths: &'a [String],
}

/// Invariant: the lists that grow with every job stay within their `MAX_` limits.
#[derive(Debug, Default)]
pub(super) struct FindingsCollector {
    findings: Findings,
    /// By path: the items and branches that changed it, kept while a running job's base may lack the change.
    changes_by_path: BTreeMap<String, Vec<(ItemIndex, String)>>,
    /// For each landed item, the id of the last job that started before its landing.
    last_job_before_landing: BTreeMap<ItemIndex, JobId>,
    minted_seat_count: usize,
}

impl FindingsCollector {
    pub fn findings(&self) -> &Findings {
        &self.findings
    }

    pub fn minted_seat_count(&self) -> usize {
        self.minted_seat_count
    }

    pub fn record_resource_wait(&mut self, reason: String, context: &mut EventContext) {
        if self.findings.gated.len() < MAX_RESOURCE_WAITS {
            self.findings.gated.push(reason.clone());
        }
        context.record_notice(reason);
    }

    /// `item` is `None` for a check of the base.
    pub fn record_flaky_check(&mut self, item: Option<ItemId>, context: &mut EventContext) {
        let subject = item.map_or("the base".into(), |item| item.0);
        context.record_notice(format!(
            "FLAKY: verify failed and then passed on the same tree, with {subject}; no attempt is charged"
        ));
        self.findings.flaky.push(subject);
    }

    /// Records a notice only the first time for each `item`.
    pub fn record_unknown_prerequisite(&mut self, item: &ItemId, reason: &str, context: &mut EventContext) {
        if self.findings.dependency_unknown.insert(item.clone(), reason.to_owned()).is_none() {
            context.record_item_notice(item, reason);
        }
    }

    pub fn record_give_up(&mut self, item: &ItemId, attempt: u32) {
        self.findings.give_ups.push(format!("{item}: its child gave up on attempt {attempt}"));
    }

    pub fn record_lost_lease(&mut self, item: &ItemId, reason: &str) {
        self.findings.lease_moved.push(format!("{item}: {reason}"));
    }

    pub fn record_submission(&mut self, branch: &ItemBranch) {
        self.findings.published_in_review.insert(branch.branch.clone(), branch.commit.clone());
    }

    /// Records the proposal of `item`, which for one of the wave's own branches is the name of `branch`.
    pub fn record_proposal(
        &mut self,
        item: ItemId,
        branch: Option<String>,
        proposal: Proposal,
        context: &mut EventContext,
    ) {
        branch.iter().for_each(|branch| self.findings.record_proposal(branch, &proposal));
        context.record_entry(JournalEntry::Proposed { item, branch, proposal });
    }

    pub fn record_merge(&mut self, branch: &str, base: &str, context: &mut EventContext) {
        self.findings.merged_into = Some(base.to_owned());
        context.record_notice(format!("merged {branch} into {base}"));
    }

    /// Records the routing of `job`, if the matrix scored it or a filter other than `Enabled` dropped a provider.
    pub fn record_routing(&mut self, job: JobId, item: &ItemId, resolution: &RoutingResolution) {
        let Some(winner) = resolution.ranking.first() else { return };
        let is_trivial = winner.score.is_none()
            && resolution.filter_results.iter().all(|result| result.filter == RoutingFilter::Enabled);
        if !is_trivial && self.findings.resolutions.len() < MAX_RESOLUTIONS {
            let mut explanation = resolution.to_json_explanation();
            explanation.insert("item".into(), item.0.clone().into());
            explanation.insert("job".into(), job.0.into());
            self.findings.resolutions.push(explanation);
        }
    }

    pub fn discard_routing(&mut self, job: JobId) {
        self.findings.resolutions.retain(|explanation| explanation["job"] != job.0);
    }

    pub fn record_landing(&mut self, index: ItemIndex, last_job_id: JobId) {
        self.last_job_before_landing.insert(index, last_job_id);
    }

    /// Records how far each branch is behind `base`, and the other totals of the final pushes.
    pub fn record_finalization(&mut self, result: &FinalizeResult, base: &str, context: &mut EventContext) {
        for (branch, &commit_count) in &result.behind {
            let distance = pluralize(commit_count, "commit");
            context.record_notice(format!("BEHIND {branch}: its base commit is {distance} behind {base}"));
        }
        result
            .behind_unmeasured
            .iter()
            .for_each(|reason| context.record_notice(format!("BEHIND unmeasured: {reason}")));
        self.findings.behind.clone_from(&result.behind);
        self.findings.behind_unmeasured = result.behind_unmeasured.clone().unwrap_or_default();
        self.findings.has_dropped_commits = result.has_dropped_commits;
        self.minted_seat_count = result.minted_seat_count;
    }

    /// Records the changed paths that the `touches` of `item` do not cover, if it has any `touches`.
    pub fn record_undeclared_paths(&mut self, item: &Item, changes: JobChanges<'_>, context: &mut EventContext) {
        let JobChanges { branch, paths, .. } = changes;
        let declared: Vec<PathPattern> = item.touches.iter().map(|text| PathPattern::new(text)).collect();
        let is_undeclared =
            |path: &&String| !declared.is_empty() && !declared.iter().any(|pattern| pattern.covers_file(path));
        let undeclared: Vec<String> = paths.iter().filter(is_undeclared).cloned().collect();
        let previous = self.findings.undeclared.remove(branch);
        if undeclared.is_empty() {
            return;
        }
        if previous.as_ref() != Some(&undeclared) {
            context.record_notice(format!(
                "UNDECLARED {branch}: changed {} that no touchpoint covers: {}",
                pluralize(undeclared.len(), "file"),
                format_truncated_list(&undeclared)
            ));
        }
        self.findings.undeclared.insert(branch.to_owned(), undeclared);
    }

    /// Records the changed paths that another item changed concurrently. Changes of items that are parked, or that
    /// landed before `oldest_job` started, are dropped.
    pub fn record_collisions(
        &mut self,
        changes: JobChanges<'_>,
        oldest_job: JobId,
        is_parked: impl Fn(ItemIndex) -> bool,
        context: &mut EventContext,
    ) {
        let is_unseen_by = |job: JobId, other: ItemIndex| {
            self.last_job_before_landing.get(&other).is_none_or(|&last_job_id| job <= last_job_id)
        };
        for path in changes.paths {
            let others = self.changes_by_path.entry(path.clone()).or_default();
            others.retain(|&(other, _)| other != changes.index && is_unseen_by(oldest_job, other) && !is_parked(other));
            let concurrent = others.iter().filter(|&&(other, _)| is_unseen_by(changes.job, other));
            let concurrent: Vec<String> = concurrent.map(|(_, branch)| branch.clone()).collect();
            if !concurrent.is_empty() {
                let branches = self.findings.collided.entry(path.clone()).or_default();
                let known_count = branches.len();
                branches.extend(concurrent.into_iter().chain([changes.branch.to_owned()]));
                branches.sort();
                branches.dedup();
                if branches.len() > known_count {
                    context.record_notice(format!("COLLIDED {path}: changed on {}", format_truncated_list(branches)));
                }
            }
            others.push((changes.index, changes.branch.to_owned()));
        }
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let (wait_count, resolution_count) = (self.findings.gated.len(), self.findings.resolutions.len());
        ensure_invariant!(
            wait_count <= MAX_RESOURCE_WAITS && resolution_count <= MAX_RESOLUTIONS,
            "the findings hold {wait_count} resource waits and {resolution_count} routing resolutions"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wave::test_support::{FIRST, SECOND, build_item};

    fn record_change(collector: &mut FindingsCollector, index: ItemIndex, job: u64, branch: &str) {
        let changes = JobChanges { index, job: JobId(job), branch, paths: &["a.rs".into()] };
        collector.record_collisions(changes, JobId(job), |_| false, &mut EventContext::default());
    }

    #[test]
    fn change_collides_only_with_work_that_its_job_has_not_seen() {
        for (last_job_before_landing, expected_collision) in [(1, false), (2, true)] {
            let mut collector = FindingsCollector::default();
            record_change(&mut collector, FIRST, 1, "gb/a");
            collector.record_landing(FIRST, JobId(last_job_before_landing));
            record_change(&mut collector, SECOND, 2, "gb/b");
            assert_eq!(collector.findings().collided.contains_key("a.rs"), expected_collision);
        }
    }

    #[test]
    fn undeclared_paths_are_reported_once() {
        let (mut collector, mut context) = (FindingsCollector::default(), EventContext::default());
        let item = Item { touches: vec!["src".into()], ..(*build_item("A")).clone() };
        let paths = &["src/a.rs".into(), "README.md".into()];
        for job in [JobId(1), JobId(2)] {
            collector.record_undeclared_paths(
                &item,
                JobChanges { index: FIRST, job, branch: "gb/a", paths },
                &mut context,
            );
        }
        assert_eq!(collector.findings().undeclared["gb/a"], ["README.md"]);
        assert_eq!(context.take_output().writes().count(), 1);
    }

    #[test]
    fn resource_waits_are_bounded() {
        let mut collector = FindingsCollector::default();
        (0..=MAX_RESOURCE_WAITS).for_each(|_| collector.record_resource_wait("disk".into(), &mut Default::default()));
        assert_eq!(collector.check_invariants(), Ok(()));
    }
}
