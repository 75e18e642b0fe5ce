//! The channels on which running tasks receive stop requests.

use std::collections::BTreeMap;

use tokio::sync::watch::{Receiver, Sender};

use crate::{
    child::StopRequest,
    model::{JobId, OperationId},
};

#[derive(Default)]
pub(super) struct StopRequests {
    jobs: BTreeMap<JobId, Sender<StopRequest>>,
    /// Has only the operations that can stop early, which are the checks.
    operations: BTreeMap<OperationId, Sender<StopRequest>>,
    /// Applies to every task that is not a job, including those that start later.
    wave: Sender<StopRequest>,
}

impl StopRequests {
    pub fn subscribe_job(&mut self, job: JobId) -> Receiver<StopRequest> {
        self.jobs.entry(job).or_default().subscribe()
    }

    pub fn subscribe_operation(&mut self, id: &OperationId) -> Receiver<StopRequest> {
        self.operations.entry(id.clone()).or_insert_with(|| Sender::new(*self.wave.borrow())).subscribe()
    }

    pub fn subscribe_wave(&self) -> Receiver<StopRequest> {
        self.wave.subscribe()
    }

    pub fn remove_job(&mut self, job: JobId) {
        self.jobs.remove(&job);
    }

    pub fn remove_operation(&mut self, id: &OperationId) {
        self.operations.remove(id);
    }

    pub fn stop_job(&self, job: JobId, force: bool) {
        self.jobs.get(&job).map(|sender| sender.send_replace(StopRequest::from_force(force)));
    }

    /// Does not weaken an earlier request.
    pub fn cancel_operation(&self, id: &OperationId) {
        if let Some(sender) = self.operations.get(id).filter(|sender| *sender.borrow() == StopRequest::Run) {
            sender.send_replace(StopRequest::Stop);
        }
    }

    pub fn stop_checks(&self, force: bool) {
        for sender in self.operations.values().chain([&self.wave]) {
            sender.send_replace(StopRequest::from_force(force));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ItemKey;

    fn create_id(sequence: u64) -> OperationId {
        OperationId { item: ItemKey("key".into()), sequence }
    }

    #[test]
    fn cancellation_stops_only_its_operation() {
        let mut requests = StopRequests::default();
        let receivers = [1, 2].map(|sequence| requests.subscribe_operation(&create_id(sequence)));
        requests.cancel_operation(&create_id(1));
        assert_eq!(receivers.map(|receiver| *receiver.borrow()), [StopRequest::Stop, StopRequest::Run]);
    }

    #[test]
    fn forced_stop_reaches_running_and_later_operations_despite_cancellation() {
        let mut requests = StopRequests::default();
        let running = requests.subscribe_operation(&create_id(1));
        requests.stop_checks(true);
        requests.cancel_operation(&create_id(1));
        let later = requests.subscribe_operation(&create_id(2));
        assert_eq!([*running.borrow(), *later.borrow()], [StopRequest::Kill; 2]);
    }
}
