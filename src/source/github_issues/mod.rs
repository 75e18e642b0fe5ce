//! The item source for labelled GitHub issues. They are listed once, and each is reloaded before a job.

mod authorization;
mod listing;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use secrecy::SecretString;
use tokio::sync::Mutex;

use self::{authorization::IssueAuthorizer, listing::IssueLister};
use crate::{
    forge::{self, IssueRef, IssueState},
    model::{
        Error, ErrorKind, Hold, HoldKind, IssueQuery, Item, ItemId, ItemKey, ParkReason, Result, Secrets, Variables,
    },
    source::{
        issue_source::IssueSource,
        item_source::{ItemDetails, ItemListing, ItemSource},
        park_comment::{ParkComment, is_park_comment},
    },
    util::text::{sanitize_text, truncate_middle},
};

const MAX_COMMENT_BYTES: usize = 64 << 10;

pub struct GitHubIssueSource {
    authorizer: IssueAuthorizer,
    repo: String,
    items: Vec<Arc<Item>>,
    issue_numbers: BTreeMap<ItemKey, u64>,
    /// Masked in the comments that gbfleet posts.
    secrets: Secrets,
    notices: Mutex<Vec<(Option<ItemId>, String)>>,
}

impl GitHubIssueSource {
    /// Lists the issues, and makes no write request. `remote_url` selects the GitHub host.
    pub async fn open_source(
        query: &IssueQuery,
        prd: Option<&str>,
        remote_url: Option<&str>,
        variables: &Variables,
    ) -> Result<Self> {
        let tracker = forge::create_issue_tracker(&query.repository_name, remote_url, variables)
            .map_err(|cause| Error::from_message(ErrorKind::Config, format!("{query} cannot be read: {cause}")))?;
        let source =
            Self::load_issues(IssueAuthorizer::new(tracker, &query.label)).await.map_err(|error| match error.kind {
                ErrorKind::Internal => Error { kind: ErrorKind::Config, ..error },
                _ => error,
            })?;
        if let Some(prd) = prd.filter(|prd| !source.items.iter().any(|item| item.is_in_prd(prd))) {
            let message = format!("--prd {prd:?} matches no open issue among {query}");
            return Err(Error::config(message, "Pass a milestone's title, or a parent issue's id such as GH-12"));
        }
        Ok(source)
    }

    async fn load_issues(authorizer: IssueAuthorizer) -> Result<Self> {
        let (repo, label) = (authorizer.tracker().get_repo_name().await?, authorizer.label());
        let listed = IssueLister::new(&authorizer, &repo).list_items().await?;
        // A misspelled label must not look like a finished backlog.
        if listed.is_empty() && !authorizer.tracker().has_label(label).await? {
            let hint = "Add that label to the issues to run, or select another label with --label";
            return Err(Error::config(format!("{repo} has no label {label:?}"), hint));
        }
        let issue_numbers = listed.iter().map(|(number, item)| (item.key.clone(), *number)).collect();
        let items = listed.into_iter().map(|(_, item)| Arc::new(item)).collect();
        Ok(Self { authorizer, repo, items, issue_numbers, secrets: Secrets::default(), notices: Mutex::default() })
    }

    fn get_issue_number(&self, key: &ItemKey) -> Result<u64> {
        self.issue_numbers
            .get(key)
            .copied()
            .ok_or_else(|| Error::internal(format!("no listed issue has the key {key}")))
    }

    /// Returns the issue's current body with its trusted comments, or a hold if no job may start on it.
    async fn reload_description(&self, number: u64) -> Result<Result<String, Hold>> {
        let (authorizer, tracker, label) = (&self.authorizer, self.authorizer.tracker(), self.authorizer.label());
        let issue = tracker.get_issue(&IssueRef { repo: self.repo.clone(), number }).await?;
        let labels = issue.filter(|issue| issue.state == IssueState::Open).map_or_default(|issue| issue.labels);
        if !labels.iter().any(|label| authorizer.is_backlog_label(label)) {
            let reason = format!("its issue was closed during the wave, or the label {label} was removed");
            return Ok(Err(Hold::new(HoldKind::BlockedAtSource, reason, "reopen the issue, or re-add the label")));
        }
        let mut body = String::new();
        for provenance in tracker.load_provenances(&[number]).await? {
            if let Some(reason) = authorizer.find_rejection_reason(&provenance).await? {
                return Ok(Err(listing::create_untrusted_hold(reason, label)));
            }
            body = provenance.body;
        }
        let (comments, mut trusted_text) = (tracker.list_comments(number).await?, String::new());
        for comment in comments.iter().filter(|comment| !is_park_comment(&comment.body)) {
            let mut is_trusted = true;
            for author in &comment.authors {
                is_trusted &= authorizer.has_write_access(author.as_deref()).await?;
            }
            trusted_text.extend(is_trusted.then(|| format!("A maintainer commented:\n\n{}\n\n", comment.body)));
        }
        Ok(Ok(sanitize_text(format!("{body}\n\n{}", truncate_middle(&trusted_text, MAX_COMMENT_BYTES)).trim())))
    }

    async fn post_parked_comment(&self, item: &Item, reason: &ParkReason) -> Result<()> {
        let ParkComment { marker, body } = ParkComment::new(item, reason, &self.secrets);
        self.authorizer.tracker().post_comment_once(self.get_issue_number(&item.key)?, &marker, &body).await
    }
}

impl IssueSource for GitHubIssueSource {
    fn items(&self) -> &[Arc<Item>] {
        &self.items
    }

    fn list_credentials(&self) -> Vec<(&SecretString, &'static str)> {
        vec![(self.authorizer.tracker().get_token(), "the forge's token")]
    }

    fn set_secrets(&mut self, secrets: Secrets) {
        self.secrets = secrets;
    }
}

#[async_trait]
impl ItemSource for GitHubIssueSource {
    async fn list_items(&self) -> Result<ItemListing> {
        Ok(ItemListing { items: self.items.clone(), has_external_workers: false })
    }

    async fn get_item_details(&self, listed: &Arc<Item>) -> Result<ItemDetails> {
        let mut item = Item::clone(listed);
        // A candidate build has its item's id but a different key.
        let issue = self.items.iter().find(|issue| issue.id == item.id).unwrap_or(listed);
        match self.reload_description(self.get_issue_number(&issue.key)?).await? {
            Ok(description) => item.description = description,
            Err(hold) => item.source_hold = Some(hold),
        }
        Ok(ItemDetails { hold: item.source_hold.clone(), ..ItemDetails::new(Arc::new(item)) })
    }

    fn format_closing_line(&self, item: &Item) -> Option<String> {
        Some(format!("Closes {}#{}", self.repo, self.issue_numbers.get(&item.key)?))
    }

    async fn report_parked(&self, item: &Item, reason: &ParkReason) -> Result<()> {
        // The report also has the reason, so a token that cannot comment does not end the wave.
        if let Err(error) = self.post_parked_comment(item, reason).await {
            let text = format!("cannot post the park reason on its issue: {error}");
            self.notices.lock().await.push((Some(item.id.clone()), text));
        }
        Ok(())
    }

    /// Closes the issues explicitly: GitHub applies `Closes #N` only on the default branch, and an item that needed no
    /// edit has no pull request.
    async fn mark_done(&self, keys: &BTreeSet<ItemKey>) -> Result<()> {
        for key in keys {
            self.authorizer.tracker().close_issue(self.get_issue_number(key)?).await?;
        }
        Ok(())
    }

    async fn close_source(&self) -> Result<Vec<(Option<ItemId>, String)>> {
        Ok(std::mem::take(&mut *self.notices.lock().await))
    }
}
