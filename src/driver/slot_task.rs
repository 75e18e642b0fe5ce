//! One job's or one check's use of a slot.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{event_sender::EventSender, slot_pool::SlotLease};
use crate::{
    child::{self, KeeperHandle, KeeperMessage, StopRequest},
    model::{Item, Result},
    repo::Slot,
    sandbox::ProcessContext,
};

/// The delay between starting a child and precreating its slot's git directories, so that the disk I/O does not slow
/// children that are starting.
const PRECREATE_DELAY: Duration = Duration::from_millis(300);

/// What a task works on. The default, with no item, is for the base, the wave's branch and an adopted job.
#[derive(Clone, Default)]
pub(super) struct TaskSubject {
    item: Option<Arc<Item>>,
    attempt: u32,
    candidate_number: Option<u32>,
}

impl TaskSubject {
    pub fn new(item: Arc<Item>, attempt: u32, candidate_number: Option<u32>) -> Self {
        Self { item: Some(item), attempt, candidate_number }
    }
}

pub(super) struct SlotTask {
    /// The prefix of the names of the task's job directories.
    number: usize,
    lease: SlotLease,
    subject: TaskSubject,
    stop_request: watch::Receiver<StopRequest>,
    events: EventSender,
}

impl SlotTask {
    pub fn new(
        number: usize,
        lease: SlotLease,
        subject: TaskSubject,
        stop_request: watch::Receiver<StopRequest>,
        events: EventSender,
    ) -> Self {
        Self { number, lease, subject, stop_request, events }
    }

    /// The same task in another slot.
    pub fn with_lease(&self, lease: SlotLease) -> Self {
        Self::new(self.number, lease, self.subject.clone(), self.stop_request.clone(), self.events.clone())
    }

    pub fn into_lease(self) -> SlotLease {
        self.lease
    }

    pub fn lease(&self) -> &SlotLease {
        &self.lease
    }

    pub fn lease_mut(&mut self) -> &mut SlotLease {
        &mut self.lease
    }

    pub fn slot(&self) -> &Slot {
        self.lease.slot()
    }

    pub fn item(&self) -> Option<&Item> {
        self.subject.item.as_deref()
    }

    pub fn events(&self) -> &EventSender {
        &self.events
    }

    pub fn stop_request(&self) -> &watch::Receiver<StopRequest> {
        &self.stop_request
    }

    pub fn is_stopped(&self) -> bool {
        *self.stop_request.borrow() != StopRequest::Run
    }

    pub fn format_directory_name(&self, step: &str) -> String {
        format!("{:03}-{}-{step}", self.number, self.item().map_or("base".into(), |item| item.id.to_safe_name()))
    }

    pub fn to_process_context<'a>(&'a self, step: &'a str) -> ProcessContext<'a> {
        let slot = self.slot();
        ProcessContext {
            slot_directory: slot.directory(),
            worktree: slot.tree(),
            temp_directory: slot.temp_directory(),
            item_id: self.item().map_or("", |item| &item.id),
            step,
            attempt: self.subject.attempt,
            candidate_number: self.subject.candidate_number,
            port: self.lease.get_first_port(),
        }
    }

    /// Waits until `keeper` exits, and meanwhile prepares the slot for its next use.
    pub async fn follow_keeper(&self, keeper: &KeeperHandle, on_message: impl FnMut(KeeperMessage)) -> Result<()> {
        let mut follow = std::pin::pin!(keeper.follow_job(self.stop_request.clone(), on_message));
        if let Ok(result) = tokio::time::timeout(PRECREATE_DELAY, &mut follow).await {
            return result;
        }
        let slot = self.slot().clone();
        let precreate = tokio::task::spawn_blocking(move || {
            // A directory that is missing is created when it is needed, and a failure is reported then.
            if let Err(error) = slot.precreate_git_directories() {
                tracing::debug!(%error, "precreating git directories failed");
            }
            child::release_memory();
        });
        tokio::join!(follow, precreate).0
    }
}

/// Completes when a stop is requested, and never if the sender is dropped.
pub(super) async fn wait_for_stop(mut stop_request: watch::Receiver<StopRequest>) {
    if stop_request.wait_for(|request| *request != StopRequest::Run).await.is_err() {
        std::future::pending().await
    }
}
