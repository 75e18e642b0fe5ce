//! Which commits a later `git revert` has undone, according to commit messages. Each `commits` list is newest first.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{ItemKey, Landing, Sha},
    repo::git::Commit,
};

/// The newest landing of each item that is not reverted.
pub(in crate::repo) fn collect_landings(commits: Vec<Commit>) -> BTreeMap<ItemKey, Landing> {
    remove_reverted_commits(commits).iter().rev().filter_map(Commit::get_landing).collect()
}

pub(super) fn remove_reverted_commits(mut commits: Vec<Commit>) -> Vec<Commit> {
    let reverted = map_reverted_commits(&commits);
    commits.retain(|commit| !reverted.contains_key(&commit.id));
    commits
}

/// Maps each id that a revert message names, and each commit that a reverted merge introduced, to the revert.
/// A revert that is itself reverted does not count.
pub(super) fn map_reverted_commits(commits: &[Commit]) -> BTreeMap<Sha, Sha> {
    let mut reverted: BTreeMap<Sha, Sha> = BTreeMap::new();
    for commit in commits {
        if reverted.contains_key(&commit.id) {
            continue;
        }
        for id in commit.list_reverted_ids() {
            let target = commits.iter().find(|target| target.id.starts_with(id));
            reverted.insert(target.map_or_else(|| id.into(), |target| target.id.clone()), commit.id.clone());
            if let Some(merge) = target.filter(|target| target.parents.len() > 1) {
                // git's message names the parent that `--mainline` chose.
                let is_named = |parent: &&Sha| commit.message.contains(&***parent);
                let mainline = merge.parents.iter().find(is_named).unwrap_or(&merge.parents[0]);
                let undone = &list_reachable_commits(commits, &merge.id) - &list_reachable_commits(commits, mainline);
                reverted.extend(undone.into_iter().map(|id| (id.clone(), commit.id.clone())));
            }
        }
    }
    reverted
}

/// `head` and its ancestors, as far as `commits` contains them.
fn list_reachable_commits<'a>(commits: &'a [Commit], head: &'a Sha) -> BTreeSet<&'a Sha> {
    let parents: BTreeMap<&Sha, &[Sha]> = commits.iter().map(|commit| (&commit.id, &commit.parents[..])).collect();
    let (mut reachable, mut stack) = (BTreeSet::new(), vec![head]);
    while let Some(id) = stack.pop() {
        if let Some(parents) = parents.get(id)
            && reachable.insert(id)
        {
            stack.extend(parents.iter());
        }
    }
    reachable
}
