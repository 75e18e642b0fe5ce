//! Choosing the name of an item's branch, and finding the item that a branch belongs to.

use crate::{
    model::{ItemBranch, ItemId, ItemKey, QUARANTINE_PREFIX, Result, Sha},
    repo::git::ObjectStore,
};

/// How many commits a user may add on top of gbfleet's last commit.
const MAX_OWNER_SEARCH_DEPTH: usize = 200;

/// The item whose work in `wave` the branch at `head` has, and the commit that the work is based on.
pub(super) fn find_branch_owner(objects: &ObjectStore, wave: &str, head: &Sha) -> Option<(ItemKey, Sha)> {
    let mut commits = objects.walk_first_parents(head).take(MAX_OWNER_SEARCH_DEPTH);
    let origin = commits.find(|commit| commit.get_item_key().is_some())?.get_work_origin(wave);
    origin.filter(|(_, base_commit)| objects.has_object(base_commit))
}

/// The item branches of `wave` among the refs that start with `prefix`. Their names omit `prefix`.
pub(in crate::repo) fn list_item_branches_under(
    objects: &ObjectStore,
    wave: &str,
    prefix: &str,
) -> Result<Vec<(ItemKey, ItemBranch)>> {
    // The name of another wave may start with this one's.
    let to_item_branch = |(reference, commit): (String, Sha)| {
        let (key, base_commit) = find_branch_owner(objects, wave, &commit)?;
        Some((key, ItemBranch { branch: reference.trim_prefix(prefix).to_owned(), commit, base_commit }))
    };
    Ok(objects.list_refs(&format!("{prefix}gb/{wave}-"))?.into_iter().filter_map(to_item_branch).collect())
}

pub(in crate::repo) fn choose_branch_name(
    objects: &ObjectStore,
    wave: &str,
    id: &ItemId,
    candidate_number: Option<u32>,
) -> String {
    let suffix = candidate_number.map_or_default(|number| format!("+candidate{number}"));
    find_unused_branch_name(objects, &format!("gb/{wave}-{}{suffix}", id.to_safe_name()))
}

/// `preferred`, or else `preferred` with the suffix `+2`, `+3` and so on.
pub(super) fn find_unused_branch_name(objects: &ObjectStore, preferred: &str) -> String {
    let prefixes = ["refs/heads/", "refs/remotes/origin/", QUARANTINE_PREFIX];
    let is_unused =
        |name: &String| prefixes.iter().all(|prefix| objects.resolve_ref(&format!("{prefix}{name}")).is_none());
    let mut names = std::iter::once(preferred.to_owned()).chain((2u32..).map(|number| format!("{preferred}+{number}")));
    names.find(is_unused).unwrap_or_default()
}
