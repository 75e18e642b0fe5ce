//! What `--land`, `--push` and `--merge` mean for the wave's branch when the wave ends.

use crate::model::{Landing, Sha};

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveryPolicy {
    /// `--land pr`. Otherwise items land on the wave's branch.
    pub uses_pull_requests: bool,
    pub push: bool,
    pub merge: bool,
    /// Several supervisors share the wave's branch through the remote.
    pub is_shared: bool,
}

impl DeliveryPolicy {
    /// Whether items land on a wave branch that only this supervisor moves.
    pub fn owns_wave_branch(self) -> bool {
        !self.uses_pull_requests && !self.is_shared
    }

    /// Whether finalization moves the local base to the wave's branch.
    pub fn is_merged_locally(self) -> bool {
        self.merge && !self.push && self.owns_wave_branch()
    }

    /// Whether the forge merges the wave's branch.
    pub fn is_merged_on_forge(self) -> bool {
        self.merge && self.push && !self.uses_pull_requests
    }
}

/// How the wave's branch is brought up to date before `--merge` moves the base to it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum WaveMergeStep<'a> {
    /// This landing has a sensitive change, so the user must merge the branch.
    RequireUserMerge(&'a Sha),
    /// The base was rewritten: replay the landings on it.
    ReplayOntoBase,
    MergeBase,
}

/// `landings` are those on the wave's branch. `has_dropped_commits`: the branch has commits that the base dropped.
pub(crate) fn plan_wave_merge<'a>(
    landings: impl IntoIterator<Item = &'a Landing>,
    has_dropped_commits: bool,
) -> WaveMergeStep<'a> {
    match landings.into_iter().find(|landing| landing.sensitive) {
        Some(landing) => WaveMergeStep::RequireUserMerge(&landing.commit),
        None if has_dropped_commits => WaveMergeStep::ReplayOntoBase,
        None => WaveMergeStep::MergeBase,
    }
}
