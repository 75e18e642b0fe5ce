//! Follows the logs of all of an item's jobs.

use std::collections::BTreeMap;

use super::{log_tail::LogTail, watcher::WaveWatcher};
use crate::{
    model::{JobId, Result, StatusCategory},
    view::{RunState, StyledLine, Transcript},
};

pub struct ItemLogs {
    id: String,
    is_raw: bool,
    /// `None` for a job whose logs have been read to the end.
    tails: BTreeMap<JobId, Option<LogTail>>,
}

impl ItemLogs {
    pub fn new(id: &str, is_raw: bool) -> Self {
        Self { id: id.to_owned(), is_raw, tails: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.tails.is_empty()
    }

    /// Passes each new line to `on_line`, oldest job first. Returns whether more lines can follow.
    pub async fn read_new_lines(
        &mut self,
        watcher: &mut WaveWatcher,
        on_line: &mut (dyn FnMut(StyledLine) + Send),
    ) -> Result<bool> {
        let reader = watcher.open_local_reader().await?;
        let (fingerprints, state) = (reader.fingerprints().clone(), reader.state());
        let result = async {
            let history = reader.read_item_history(&self.id).await?;
            Ok((reader.database().load_item_jobs(&watcher.target().wave, &history.id).await?, history))
        }
        .await;
        let (jobs, history) = reader.close_database(result).await?;
        for job in jobs.iter().filter(|job| job.title == history.title) {
            let Some(launch) = &job.launch else { continue };
            let tail = self.tails.entry(job.job).or_insert_with(|| {
                on_line(Transcript::render_heading(job));
                Some(LogTail::new(launch, &watcher.target().variables, &fingerprints, self.is_raw))
            });
            // Checked before reading, so that no output of a finished job is missed.
            let is_alive = tail.as_ref().is_some_and(LogTail::is_alive);
            tail.iter_mut().for_each(|tail| tail.read_new_lines(on_line));
            tail.take_if(|_| !is_alive).into_iter().for_each(|tail| tail.finish_transcript(on_line));
        }
        let will_run = history.snapshot.is_some_and(|item| {
            matches!(item.category, StatusCategory::Working | StatusCategory::Queued | StatusCategory::Held)
        });
        Ok(self.tails.values().any(Option::is_some) || (will_run && state == RunState::Running))
    }
}
