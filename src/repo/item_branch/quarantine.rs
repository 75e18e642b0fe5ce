//! Keeping work that contains a secret outside `refs/heads`, where `git push --all` would publish it.
//!
//! An item's work is on its branch or on its quarantine ref. When a later attempt removes the secret, the work returns
//! to the branch without the attempts that had it. Those stay on a history ref until `gc` finds the item landed.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
};

use super::naming::list_item_branches_under;
use crate::{
    model::{QUARANTINE_PREFIX, Result, SecretFingerprints, Sha, encodings::search_views, strip_quarantine_prefix},
    repo::git::{Commit, ObjectStore, Repo, TreeEntry},
};

pub(super) const QUARANTINE_HISTORY_PREFIX: &str = "refs/gbfleet/quarantine/history/";

/// Where a new commit of an item's work belongs.
#[derive(Debug, PartialEq)]
pub(super) enum CommitPlacement {
    Branch,
    /// On the branch, with these parents instead: only earlier attempts contain a secret.
    RewrittenBranch(Vec<Sha>),
    /// Its tree contains a secret, or an ancestor does that is not an earlier attempt, such as a stash.
    Quarantine,
}

impl Repo {
    /// Screens `tree` against `base`, and the history of `parents` down to `base` and `tip`.
    pub(super) fn choose_placement(
        &self,
        tree: &Sha,
        parents: &[&Sha],
        base: &Sha,
        tip: &Sha,
    ) -> Result<CommitPlacement> {
        if !self.scan_change(base, tree, self.secrets())?.leaks.is_empty() {
            return Ok(CommitPlacement::Quarantine);
        }
        let mut tainted = BTreeMap::new();
        for commit in self.open_objects()?.list_commits(parents, &[base, tip])?.into_iter().rev() {
            let has_leak = !self.find_commit_leaks(&commit, base, self.secrets())?.is_empty();
            let is_tainted = has_leak || commit.parents.iter().any(|parent| tainted.contains_key(parent));
            // A rewrite would drop it, and `tree` supersedes only gbfleet's own attempts.
            if is_tainted && commit.get_item_key().is_none() {
                return Ok(CommitPlacement::Quarantine);
            }
            tainted.extend(is_tainted.then(|| (commit.id.clone(), commit)));
        }
        Ok(match tainted.is_empty() {
            true => CommitPlacement::Branch,
            false => CommitPlacement::RewrittenBranch(find_clean_ancestors(parents, &tainted, tip)),
        })
    }

    /// Saves `head`, which `branch` is about to lose, on a history ref.
    pub(super) fn archive_head(&self, objects: &ObjectStore, branch: &str, head: &Sha) -> Result<()> {
        let reference = format!("{QUARANTINE_HISTORY_PREFIX}{}-{}", strip_quarantine_prefix(branch), head.as_short());
        let is_archived = objects.resolve_ref(&reference).as_ref() == Some(head);
        if is_archived { Ok(()) } else { self.move_branch(&reference, None, head) }
    }

    /// Deletes `branch`, whose work continues on another ref at `successor`. No commit becomes unreachable.
    pub(in crate::repo) fn retire_branch(
        &self,
        objects: &ObjectStore,
        branch: &str,
        head: &Sha,
        successor: &Sha,
    ) -> Result<()> {
        if !objects.is_ancestor(head, successor)? && !self.is_checked_out(branch) {
            self.archive_head(objects, branch, head)?;
        }
        self.delete_branch(branch, head)
    }

    /// The values that match `fingerprints` in the quarantined work of `wave`. A later wave may lack the variable or
    /// the `--copy` file that they came from, and must still reject them.
    pub fn recover_quarantined_values(&self, wave: &str, fingerprints: &SecretFingerprints) -> Result<Vec<String>> {
        let (objects, mut values) = (self.open_objects()?, BTreeSet::new());
        let mut collect_values = |content: &[u8]| {
            search_views(content, |view, encoding| {
                let ranges = fingerprints.find_values(view, encoding).into_iter();
                values.extend(ranges.filter_map(|range| Some(str::from_utf8(&view[range]).ok()?.to_owned())));
                Vec::new()
            });
            Ok(())
        };
        for (_, branch) in list_item_branches_under(&objects, wave, QUARANTINE_PREFIX)? {
            for commit in objects.list_commits(&[&branch.commit], &[&branch.base_commit])? {
                collect_values(commit.message.as_bytes())?;
                for change in objects.list_changes(commit.parents.first().unwrap_or(&branch.base_commit), &commit.id)? {
                    collect_values(change.path.as_os_str().as_bytes())?;
                    // Screening rejects a file that cannot be read, so the wave can still start.
                    if let Some(id) = change.new.as_ref().and_then(TreeEntry::get_blob_id)
                        && let Err(error) = self.read_file_windows(&objects, id, &mut collect_values)
                    {
                        tracing::debug!(%id, %error, "skipping unreadable quarantined blob");
                    }
                }
            }
        }
        Ok(Vec::from_iter(values))
    }
}

/// The nearest commits of `parents` and their ancestors that are not `tainted`, first parents first. `tip` if none is.
fn find_clean_ancestors(parents: &[&Sha], tainted: &BTreeMap<Sha, Commit>, tip: &Sha) -> Vec<Sha> {
    let (mut clean, mut visited) = (Vec::new(), BTreeSet::new());
    let mut stack = Vec::from_iter(parents.iter().rev().copied());
    while let Some(id) = stack.pop() {
        match tainted.get(id) {
            _ if !visited.insert(id) => {}
            Some(commit) => stack.extend(commit.parents.iter().rev()),
            None => clean.push(id.clone()),
        }
    }
    if clean.is_empty() { vec![tip.clone()] } else { clean }
}
