//! Commits of a wave's branch that its base once had, and that the user has since dropped or rewritten.
//!
//! The evidence is the base's reflog, the pin `refs/gbfleet/base/<wave>`, and the branch's own trailers and merges.
//! A fresh clone has only the last two.

use std::collections::{BTreeMap, BTreeSet};

use super::merge_detection::MergeDetector;
use crate::{
    model::{Result, Sha},
    repo::git::{Commit, ObjectStore, ReflogEntry, Repo},
    util::text::compute_digest,
};

/// How many discarded heads of the base are searched for a squash of the branch.
const MAX_DISCARDED_HEAD_COUNT: usize = 16;

/// The local and the remote-tracking ref of a base.
pub(in crate::repo) struct BaseRefs {
    /// Without a remote's prefix.
    branch: String,
    /// The one of the two that the base's name resolves to.
    reference: String,
    counterpart: String,
}

fn digest_entry(entry: &ReflogEntry) -> String {
    compute_digest([&*entry.old, &*entry.new, &*entry.seconds.to_string()])[..8].to_owned()
}

impl BaseRefs {
    pub fn new(repo: &Repo, objects: &ObjectStore, base: &str) -> Self {
        let remote = repo.find_remote().map_or_else(|| "origin".to_owned(), |remote| remote.name().to_owned());
        let is_local = objects.resolve_branch(base).is_some();
        let branch = base.strip_prefix(&format!("{remote}/")).filter(|_| !is_local).unwrap_or(base).to_owned();
        let (local, tracking) = (format!("refs/heads/{branch}"), format!("refs/remotes/{remote}/{branch}"));
        let (reference, counterpart) = if is_local { (local, tracking) } else { (tracking, local) };
        Self { branch, reference, counterpart }
    }

    /// The value for `BasePosition::reflog_cursor`.
    pub fn read_cursor(&self, objects: &ObjectStore) -> Result<String> {
        Ok(objects.read_reflog(&self.reference, |_| false)?.first().map_or_default(digest_entry))
    }
}

impl MergeDetector<'_> {
    /// Those of a branch's unmerged `commits`, which are newest first, that the base had and has dropped.
    /// `pinned_base` is the commit of the base that this clone last saw in the branch.
    pub(super) fn find_dropped_commits(
        &mut self,
        refs: &BaseRefs,
        commits: &[Commit],
        pinned_base: Option<Sha>,
    ) -> Result<Vec<Sha>> {
        let branch_ids: BTreeSet<&Sha> = commits.iter().map(|commit| &commit.id).collect();
        let cursor = commits.iter().find_map(Commit::get_base_position).map(|position| position.reflog_cursor);
        let oldest_seconds = commits.iter().map(|commit| commit.commit_seconds).min().unwrap_or_default();
        let mut replaced_at: BTreeMap<Sha, i64> = BTreeMap::new();
        let mut list_former_heads = |reference: &str| -> Result<Vec<Sha>> {
            let is_new = |entry: &ReflogEntry| entry.seconds >= oldest_seconds && Some(digest_entry(entry)) != cursor;
            let mut entries = self.objects.read_reflog(reference, is_new)?;
            entries.retain(|entry| is_new(entry) && self.objects.has_object(&entry.old));
            replaced_at.extend(entries.iter().rev().map(|entry| (entry.old.clone(), entry.seconds)));
            Ok(entries.into_iter().map(|entry| entry.old).collect())
        };
        let mut heads = list_former_heads(&refs.reference)?;
        heads.extend(pinned_base.filter(|id| branch_ids.contains(id)));
        let mut discarded = self.objects.list_commit_ids(&heads, &[self.base])?;

        // These may come from another clone, so a base that is only behind its counterpart has not dropped them.
        let mut other_heads = list_former_heads(&refs.counterpart)?;
        other_heads.extend(self.list_recorded_heads(refs, commits)?.into_iter().filter(|id| branch_ids.contains(id)));
        let counterpart = self.objects.resolve_ref(&refs.counterpart);
        let hidden: Vec<&Sha> = counterpart.iter().chain([self.base]).collect();
        discarded.extend(self.objects.list_commit_ids(&other_heads, &hidden)?);

        let mut dropped: Vec<Sha> = branch_ids.iter().copied().filter(|id| discarded.contains(id)).cloned().collect();
        let squashes = heads.iter().chain(&other_heads).filter(|id| discarded.contains(id) && !branch_ids.contains(id));
        for head in squashes.take(MAX_DISCARDED_HEAD_COUNT) {
            let absorbed = self.with_base(head)?.find_absorbed_commit(commits)?;
            if let Some(absorbed) = absorbed
                // A newer commit is a rebuild after the drop.
                && replaced_at.get(head) >= Some(&self.objects.read_commit(&absorbed)?.commit_seconds)
                && !self.has_commit(&absorbed)?
            {
                dropped.push(absorbed);
            }
        }
        Ok(dropped)
    }

    /// The commits of the base that gbfleet's own `commits` were built on or merged.
    fn list_recorded_heads(&self, refs: &BaseRefs, commits: &[Commit]) -> Result<Vec<Sha>> {
        let mut own_commits = commits.iter().filter(|commit| commit.get_base_name() == Some(&refs.branch));
        let get_recorded_head =
            |commit: &Commit| commit.parents.get(1).cloned().or_else(|| Some(commit.get_base_position()?.commit));
        let mut heads: Vec<Sha> = own_commits.clone().filter_map(get_recorded_head).collect();
        // Without a position or a pin, the first landing's parent is assumed to be a commit of the base.
        if let Some(first) = own_commits.rfind(|commit| commit.is_wave_landing())
            && first.get_base_position().is_none()
            && self.objects.list_refs("refs/gbfleet/base/")?.is_empty()
        {
            heads.extend(first.parents.first().cloned());
        }
        Ok(heads)
    }
}
