//! The wave that runs the children of `spawn`, as a background task.

use tokio::{sync::mpsc, task::JoinHandle};

use crate::{
    config::options::RunOptions,
    driver::SpawnRequest,
    model::{Error, JobId, JournalEntry, Report, Result},
    startup::{self, WaveTask},
    view::ProgressDisplay,
};

pub(super) struct WaveHandle {
    spawn_sender: mpsc::Sender<SpawnRequest>,
    entry_receiver: mpsc::UnboundedReceiver<JournalEntry>,
    task: JoinHandle<Result<Report>>,
}

impl WaveHandle {
    pub fn start_wave(options: RunOptions) -> Self {
        let (spawn_sender, spawn_receiver) = mpsc::channel(1);
        let (entry_sender, entry_receiver) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let mut progress = ProgressDisplay::new(None);
            let mut on_entry = |entry: &JournalEntry| {
                progress.show_entry(entry);
                if !matches!(entry, JournalEntry::JobProgress { .. } | JournalEntry::JobEnded { .. }) {
                    // The receiver is closed only during shutdown.
                    let _ = entry_sender.send(entry.clone());
                }
            };
            startup::run_wave(options, WaveTask::ServeSpawnRequests(spawn_receiver), &mut on_entry).await
        });
        Self { spawn_sender, entry_receiver, task }
    }

    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    /// If the wave has ended, `request` is dropped, which closes its reply channel.
    pub async fn send_request(&self, request: SpawnRequest) {
        let _ = self.spawn_sender.send(request).await;
    }

    /// Closes the request channel, which ends the wave, and returns its report.
    pub async fn finish_wave(self) -> Result<Report> {
        drop(self.spawn_sender);
        self.task.await.map_err(Error::internal)?
    }

    /// Returns the job that the wave launches on the seat of `agent_id`.
    pub async fn wait_for_launch(&mut self, agent_id: &str) -> Result<JobId> {
        let (mut is_seated, mut cause) = (false, None);
        while let Some(entry) = self.entry_receiver.recv().await {
            match entry {
                JournalEntry::SeatAdded { agent } if agent == agent_id => is_seated = true,
                JournalEntry::Launched { job, launch } if launch.agent.as_deref() == Some(agent_id) => return Ok(job),
                JournalEntry::Held { item, reason } if is_seated => cause = Some(format!("{item}: {reason}")),
                JournalEntry::Closing { detail, .. } => cause = Some(detail),
                JournalEntry::SeatsProcessed if is_seated => break,
                _ => {}
            }
        }
        let cause = cause.as_deref().unwrap_or("no item is ready for it");
        let message = format!("the seat is registered as {agent_id}, but no child was started: {cause}");
        Err(Error::config(message, "The seat is kept, and a later spawn uses it when an item is ready"))
    }
}
