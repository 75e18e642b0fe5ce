//! Refs that keep `git gc` from pruning commits that a wave still needs and that are on no branch.

use super::WaveBranch;
use crate::{
    model::{Result, Sha},
    repo::git::ObjectStore,
    util::text::compute_digest,
};

const PENDING_PIN_PREFIX: &str = "pending/";

impl WaveBranch {
    /// Points the pin of `owner` at `commit`, or deletes it for `None`.
    pub fn pin_pending_commit(&self, owner: &str, commit: Option<&Sha>) -> Result<()> {
        self.repo.open_objects()?.set_pin(&format!("{PENDING_PIN_PREFIX}{}", compute_digest([owner])), commit)
    }

    /// Runs `create`, and pins the commit that `get_commit` finds in its result, under the gc lock.
    pub fn create_pinned_commit<T>(
        &self,
        owner: &str,
        create: impl FnOnce() -> Result<T>,
        get_commit: impl FnOnce(&T) -> Option<&Sha>,
    ) -> Result<T> {
        let _gc_guard = self.repo.lock_gc()?;
        let created = create()?;
        self.pin_pending_commit(owner, get_commit(&created)).map(|()| created)
    }

    /// Deletes every pending pin, including those of a wave that was killed.
    pub fn unpin_pending_commits(&self) -> Result<()> {
        self.repo.delete_refs_under(&format!("refs/gbfleet/{PENDING_PIN_PREFIX}"))
    }
}

/// Pins a `head` of the wave's branch that a replay is about to replace, and returns the ref's name.
pub(super) fn pin_replaced_head(objects: &ObjectStore, wave: &str, head: &Sha) -> Result<String> {
    let name = format!("replaced/{wave}/{}", head.as_short());
    objects.set_pin(&name, Some(head)).map(|()| format!("refs/gbfleet/{name}"))
}

/// Whether `commit` was on the wave's branch before a replay.
pub(super) fn is_in_replaced_history(objects: &ObjectStore, wave: &str, commit: &Sha) -> Result<bool> {
    let pins = objects.list_refs(&format!("refs/gbfleet/replaced/{wave}/"))?;
    Ok(pins.iter().any(|(_, head)| objects.is_known_ancestor(commit, head)))
}
