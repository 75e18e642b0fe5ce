//! Decides which issue text may reach an agent: only text that a user with write access wrote or labelled.
//! Text whose history is incomplete is rejected.

use std::collections::BTreeMap;

use tokio::sync::Mutex;

use crate::{
    forge::{ForgeIssueApi, IssueProvenance},
    model::Result,
};

pub(super) struct IssueAuthorizer {
    tracker: Box<dyn ForgeIssueApi>,
    label: String,
    /// Caches `has_write_access`, keyed by login.
    write_access: Mutex<BTreeMap<String, bool>>,
}

impl IssueAuthorizer {
    pub fn new(tracker: Box<dyn ForgeIssueApi>, label: &str) -> Self {
        Self { tracker, label: label.into(), write_access: Mutex::default() }
    }

    pub fn tracker(&self) -> &dyn ForgeIssueApi {
        &*self.tracker
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn is_backlog_label(&self, name: &str) -> bool {
        name.to_lowercase() == self.label.to_lowercase()
    }

    pub async fn has_write_access(&self, login: Option<&str>) -> Result<bool> {
        let Some(login) = login else { return Ok(false) };
        let mut cache = self.write_access.lock().await;
        if !cache.contains_key(login) {
            cache.insert(login.into(), self.tracker.has_write_access(login).await?);
        }
        Ok(cache[login])
    }

    /// Returns the reason if the text of `issue` must not reach an agent.
    pub async fn find_rejection_reason(&self, issue: &IssueProvenance) -> Result<Option<&'static str>> {
        let mut authorized_at = self.has_write_access(issue.author.as_deref()).await?.then_some(jiff::Timestamp::MIN);
        for (_, event) in issue.label_events.iter().filter(|(label, _)| self.is_backlog_label(label)) {
            if self.has_write_access(event.actor.as_deref()).await? {
                authorized_at = authorized_at.max(Some(event.at));
            }
        }
        if authorized_at.is_none() {
            return Ok(Some("no user with write access wrote or labelled the issue"));
        }
        if issue.history_truncated_at >= authorized_at {
            return Ok(Some("the issue's edit history is truncated, so its editors cannot be verified"));
        }
        // Timestamps have one-second resolution, so an edit in the same second counts as later.
        for edit in issue.edits.iter().filter(|edit| Some(edit.at) >= authorized_at) {
            if !self.has_write_access(edit.actor.as_deref()).await? {
                return Ok(Some("a user without write access has edited the issue since it was authorized"));
            }
        }
        Ok(None)
    }
}
