//! Pushes unfinished work, so that another machine can resume from it.

use std::time::Duration;

use tokio::sync::watch;

use super::{
    remote::{CloneRemote, GitRemote, NoticeSink},
    store::{ClusterStore, SqlMember},
};
use crate::{
    model::{ErrorKind, Event, Result, Sha},
    repo::{Checkpoint, Slot, SlotAssignment},
    util::blocking::run_blocking,
};

/// `Ok(Some(reason))` means that the content must not leave this machine.
pub(super) type PushResult = Result<Option<String>>;

pub(super) struct CheckpointPusher<'a, S, R> {
    store: &'a S,
    remote: &'a R,
    on_notice: NoticeSink<'a>,
}

impl<'a, S: ClusterStore, R: GitRemote> CheckpointPusher<'a, S, R> {
    pub(super) fn new(store: &'a S, remote: &'a R, on_notice: NoticeSink<'a>) -> Self {
        Self { store, remote, on_notice }
    }

    /// The most agent time that is lost with a machine.
    pub(super) fn get_interval(&self) -> Duration {
        self.store.membership().config.lease / 2
    }

    /// Pushes to the item's own branch. Returns `None` if the lease cannot be renewed.
    ///
    /// Each push is on top of a head that was read before a renewal. However late it arrives, it therefore cannot
    /// replace the work of a supervisor that has taken the item over.
    pub(super) async fn push_as_holder(&self, checkpoint: &Checkpoint, is_approved: bool) -> Option<PushResult> {
        let find_head = || self.remote.find_branch_head(&checkpoint.branch.branch);
        let known_head = find_head();
        let result = self.renew_and_push(checkpoint, known_head.clone(), is_approved).await?;
        let is_rejected = result.as_ref().is_err_and(|error| error.kind == ErrorKind::Internal);
        if !is_rejected {
            return Some(result);
        }
        let fetched_head = self.remote.fetch_branches().await.and_then(|()| find_head());
        if fetched_head == known_head {
            Some(result)
        } else {
            self.renew_and_push(checkpoint, fetched_head, is_approved).await
        }
    }

    async fn renew_and_push(
        &self,
        checkpoint: &Checkpoint,
        onto: Result<Option<Sha>>,
        is_approved: bool,
    ) -> Option<PushResult> {
        self.store.renew_lease(None).await.ok()?;
        Some(match onto {
            Ok(onto) => self.remote.push_checkpoint(checkpoint, onto.as_ref(), is_approved, self.on_notice).await,
            Err(error) => Err(error),
        })
    }

    /// For a supervisor without a lease: the item's own branch may belong to another supervisor by now.
    pub(super) async fn push_to_backup_branch(
        &self,
        mut checkpoint: Checkpoint,
        branch: &str,
        is_approved: bool,
    ) -> PushResult {
        checkpoint.branch.branch = branch.to_owned();
        let onto = self.remote.find_branch_head(branch)?;
        self.remote.push_checkpoint(&checkpoint, onto.as_ref(), is_approved, self.on_notice).await
    }
}

impl CheckpointPusher<'_, SqlMember, CloneRemote> {
    /// Pushes the files in `slot` at each interval in which they changed, until the sender of `running` is dropped.
    pub(super) async fn push_periodically(
        &self,
        mut running: watch::Receiver<()>,
        slot: &Slot,
        assignment: &SlotAssignment,
    ) {
        let (mut pushed_tree, mut has_warned) = (None, false);
        while tokio::time::timeout(self.get_interval(), running.changed()).await.is_err() {
            // A snapshot can fail when the agent changes files during it.
            let snapshot = run_blocking(|| slot.snapshot_running_build(assignment))
                .inspect_err(|error| tracing::debug!(%error, "snapshot for a checkpoint failed"));
            let Ok(Some(checkpoint)) = snapshot else { continue };
            let tree = self.remote.find_tree(&checkpoint.branch.commit);
            if tree == pushed_tree {
                continue;
            }
            let Some(result) = self.push_as_holder(&checkpoint, false).await else { continue };
            match result.unwrap_or_else(|error| Some(error.message)) {
                None => pushed_tree = tree,
                Some(_) if std::mem::replace(&mut has_warned, true) => {}
                Some(reason) => {
                    (self.on_notice)(Event::Notice(format!("{} has no checkpoint: {reason}", checkpoint.branch.branch)))
                }
            }
        }
    }
}
