//! Whether an item may start, given which of its completed prerequisites the base contains.

use crate::{
    model::{Hold, HoldKind, Item, ItemId, Reach, Sha},
    util::text::format_truncated_list,
};

/// A completed prerequisite that was not found in the base, with its first commit.
#[derive(Debug)]
pub(crate) enum PrerequisiteStatus<'a> {
    Unmerged(&'a Sha),
    /// The clone does not have the commit.
    Unknown(&'a Sha),
    NoCommit,
}

#[derive(Debug, Default)]
pub(crate) struct PrerequisiteAssessment {
    pub hold: Option<Hold>,
    /// Names the prerequisites whose merge status is unknown. They do not hold the item.
    pub warning: Option<String>,
}

/// The hold that applies to `item` whatever its prerequisites are.
pub(crate) fn find_source_or_deploy_hold(item: &Item) -> Option<Hold> {
    if item.reach == Reach::Deploy { Some(Hold::for_deploy()) } else { item.source_hold.clone() }
}

pub(crate) fn assess_prerequisites(
    statuses: &[(&ItemId, PrerequisiteStatus<'_>)],
    base: &str,
    is_shallow_clone: bool,
) -> PrerequisiteAssessment {
    let cause = if is_shallow_clone { "this clone is shallow" } else { "this clone does not have the commit" };
    let (mut blockers, mut unmerged, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
    for &(id, ref status) in statuses {
        match status {
            PrerequisiteStatus::Unmerged(commit) => {
                blockers.push(id.clone());
                unmerged.push(format!("{id} ({})", commit.as_short()));
            }
            PrerequisiteStatus::Unknown(commit) => unknown.push(format!("{id} ({}): {cause}", commit.as_short())),
            PrerequisiteStatus::NoCommit => unknown.push(format!("{id}: it names no commit")),
        }
    }
    let hold = (!blockers.is_empty()).then(|| {
        let names = format_truncated_list(&unmerged);
        let reason = format!("it comes after {names}, which is finished but not in {base}");
        Hold::new(HoldKind::AwaitingMerge, reason, format!("merge {names} first")).with_blockers(blockers)
    });
    let warning = (!unknown.is_empty())
        .then(|| format!("it is unknown whether {base} contains prerequisite {}", format_truncated_list(&unknown)));
    PrerequisiteAssessment { hold, warning }
}
