//! The git operations that the cluster client needs, and their implementation on a real clone.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{Event, Item, ItemBranch, ItemKey, Result, Sha},
    repo::{Checkpoint, ReceivedBranch, Remote, RemoteAdvance, WaveBranch},
    util::blocking::run_blocking,
};

/// Receives `Event::Notice` and `Event::ItemNotice`.
pub type NoticeSink<'a> = &'a (dyn Fn(Event) + Sync);

/// One clone and its remote. Async methods use the network, and the others read the result of the last fetch or push.
///
/// An outage is `ErrorKind::Unreachable`.
#[expect(async_fn_in_trait, reason = "the simulation's futures are not `Send`")]
pub trait GitRemote {
    fn name(&self) -> &str;
    async fn fetch_branches(&self) -> Result<()>;
    fn find_branch_head(&self, branch: &str) -> Result<Option<Sha>>;
    /// Lists the landings after `tip`. Fails if the wave's branch no longer contains `tip`.
    fn follow_wave_branch(&self, tip: &Sha) -> Result<RemoteAdvance>;
    /// Updates the local branches of the items that `is_requested` accepts.
    fn receive_item_branches(
        &self,
        is_requested: impl Fn(&ItemKey) -> bool,
    ) -> Result<BTreeMap<ItemKey, ReceivedBranch>>;
    /// Compare-and-swap. Returns `false` if the wave's branch is not at `from`.
    async fn move_wave_branch(&self, from: &Sha, to: &Sha) -> Result<bool>;
    /// Adds an empty commit if the wave's branch is at `from`, so that a delayed push from there is rejected.
    async fn push_fence_commit(&self, from: &Sha) -> Result<()>;
    fn create_checkpoint(&self, item: &Item, branch: &ItemBranch) -> Checkpoint;
    /// Pushes `checkpoint` as a child of `onto`. Fails with `ErrorKind::Internal` if the branch has moved past `onto`.
    ///
    /// Returns the reason if the content must not leave this machine. `is_approved` allows a sensitive change.
    async fn push_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        onto: Option<&Sha>,
        is_approved: bool,
        on_notice: NoticeSink<'_>,
    ) -> Result<Option<String>>;
}

pub struct CloneRemote {
    wave_branch: Arc<WaveBranch>,
    remote: Arc<Remote>,
    checkout_id: String,
}

impl CloneRemote {
    pub(super) fn new(wave_branch: Arc<WaveBranch>, remote: Arc<Remote>, checkout_id: String) -> Self {
        Self { wave_branch, remote, checkout_id }
    }

    pub(super) fn find_tree(&self, commit: &Sha) -> Option<Sha> {
        self.wave_branch.repo().open_objects().and_then(|objects| objects.get_tree_id(commit)).ok()
    }

    pub(super) fn delete_checkpoints(&self, item: &Item, branch: &str) -> Result<()> {
        self.wave_branch.delete_checkpoint_branch(&self.remote, item, branch)
    }
}

impl GitRemote for CloneRemote {
    fn name(&self) -> &str {
        self.remote.name()
    }

    async fn fetch_branches(&self) -> Result<()> {
        run_blocking(|| self.remote.fetch_branches(&[]))
    }

    fn find_branch_head(&self, branch: &str) -> Result<Option<Sha>> {
        self.remote.find_branch_head(branch)
    }

    fn follow_wave_branch(&self, tip: &Sha) -> Result<RemoteAdvance> {
        run_blocking(|| self.wave_branch.follow_remote_branch(&self.remote, tip))
    }

    fn receive_item_branches(
        &self,
        is_requested: impl Fn(&ItemKey) -> bool,
    ) -> Result<BTreeMap<ItemKey, ReceivedBranch>> {
        run_blocking(|| self.wave_branch.receive_item_branches(&self.remote, &self.checkout_id, is_requested))
    }

    async fn move_wave_branch(&self, from: &Sha, to: &Sha) -> Result<bool> {
        run_blocking(|| self.wave_branch.move_remote_branch(&self.remote, Some(from), to))
    }

    async fn push_fence_commit(&self, from: &Sha) -> Result<()> {
        run_blocking(|| self.wave_branch.push_fence_commit(&self.remote, from))
    }

    fn create_checkpoint(&self, item: &Item, branch: &ItemBranch) -> Checkpoint {
        self.wave_branch.create_checkpoint(item, branch)
    }

    async fn push_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        onto: Option<&Sha>,
        is_approved: bool,
        on_notice: NoticeSink<'_>,
    ) -> Result<Option<String>> {
        let Self { wave_branch, remote, checkout_id } = self;
        let on_text = |text| on_notice(Event::Notice(text));
        run_blocking(|| wave_branch.push_checkpoint(remote, checkpoint, onto, is_approved, checkout_id, &on_text))
    }
}
