//! Converts labelled issues to items, with their prerequisites and PRDs. It makes no write requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::authorization::IssueAuthorizer;
use crate::{
    forge::{Issue, IssueProvenance, IssueRef, IssueState},
    model::{Hold, HoldKind, Item, ItemId, ItemKey, Prd, Reach, Result},
    util::text::{compute_digest, format_truncated_list, sanitize_text, truncate_to_line},
};

/// GitHub's limit on the nesting of sub-issues.
const MAX_ANCESTRY_DEPTH: usize = 8;
const MAX_NAMED_BLOCKERS: usize = 50;
const DEPLOY_LABEL: &str = "reach: deploy";

/// `None` for an issue that is deleted or inaccessible.
type IssueStates = BTreeMap<IssueRef, Option<IssueState>>;

pub(super) struct IssueLister<'a> {
    authorizer: &'a IssueAuthorizer,
    repo: &'a str,
    issues: BTreeMap<IssueRef, Option<Issue>>,
    blockers: BTreeMap<IssueRef, IssueStates>,
    /// Keyed by issue number. Text is never loaded from another repository, whose collaborators are not trusted here.
    provenances: BTreeMap<u64, IssueProvenance>,
}

/// GitHub autolinks this form, and unlike `#12` it does not start a shell comment.
fn format_item_id(number: u64) -> ItemId {
    ItemId(format!("GH-{number}"))
}

pub(super) fn create_untrusted_hold(reason: &str, label: &str) -> Hold {
    Hold::new(
        HoldKind::BlockedAtSource,
        reason,
        format!("as a user with write access, review the issue's text, then remove and re-add the label {label}"),
    )
}

/// Appends `reopened_at`, so that a reopened issue does not match the commit that closed it earlier.
fn format_issue_title(issue: &IssueProvenance) -> String {
    let suffix = issue.reopened_at.map_or_default(|at| format!(" (reopened {at})"));
    truncate_to_line(&issue.title, 150) + &suffix
}

impl<'a> IssueLister<'a> {
    pub fn new(authorizer: &'a IssueAuthorizer, repo: &'a str) -> Self {
        Self { authorizer, repo, issues: BTreeMap::new(), blockers: BTreeMap::new(), provenances: BTreeMap::new() }
    }

    /// Returns each item with its issue number.
    pub async fn list_items(mut self) -> Result<Vec<(u64, Item)>> {
        let mut listed = self.authorizer.tracker().list_labelled_issues(self.authorizer.label()).await?;
        listed.retain(|issue| issue.labels.iter().any(|label| self.authorizer.is_backlog_label(label)));
        self.issues.extend(listed.iter().map(|issue| (issue.reference.clone(), Some(issue.clone()))));
        let mut ancestries = Vec::new();
        for issue in &listed {
            ancestries.push(self.load_ancestry(issue).await?);
        }
        let local_issues = ancestries.iter().flatten().filter(|issue| issue.reference.repo == self.repo);
        let numbers = Vec::from_iter(local_issues.map(|issue| issue.reference.number).collect::<BTreeSet<_>>());
        self.provenances =
            numbers.iter().copied().zip(self.authorizer.tracker().load_provenances(&numbers).await?).collect();
        let listed_refs: BTreeSet<IssueRef> = listed.into_iter().map(|issue| issue.reference).collect();
        let mut items = Vec::new();
        for ancestry in &ancestries {
            items.push((ancestry[0].reference.number, self.build_item(ancestry, &listed_refs).await?));
        }
        Ok(items)
    }

    async fn get_issue(&mut self, issue_ref: &IssueRef) -> Result<Option<Issue>> {
        if !self.issues.contains_key(issue_ref) {
            self.issues.insert(issue_ref.clone(), self.authorizer.tracker().get_issue(issue_ref).await?);
        }
        Ok(self.issues[issue_ref].clone())
    }

    /// Returns `issue` and its ancestors, nearest first.
    async fn load_ancestry(&mut self, issue: &Issue) -> Result<Vec<Issue>> {
        let mut ancestry = vec![issue.clone()];
        while let Some(issue_ref) =
            ancestry.last().and_then(|last| last.parent.clone()).filter(|_| ancestry.len() < MAX_ANCESTRY_DEPTH)
        {
            let Some(parent) = self.get_issue(&issue_ref).await? else { break };
            ancestry.push(parent);
        }
        Ok(ancestry)
    }

    async fn find_trusted_provenance(&self, issue_ref: &IssueRef) -> Result<Option<&IssueProvenance>> {
        let Some(provenance) = self.provenances.get(&issue_ref.number).filter(|_| issue_ref.repo == self.repo) else {
            return Ok(None);
        };
        Ok(self.authorizer.find_rejection_reason(provenance).await?.is_none().then_some(provenance))
    }

    async fn build_item(&mut self, ancestry: &[Issue], listed: &BTreeSet<IssueRef>) -> Result<Item> {
        let (issue, number) = (&ancestry[0], ancestry[0].reference.number);
        let provenance = &self.provenances[&number];
        let reopened = provenance.reopened_at.map_or_default(|at| at.to_string());
        let key = ItemKey(compute_digest(["github", self.repo, &number.to_string(), &reopened]));
        // The title is withheld too, because it appears in other items' prompts.
        let mut item = Item::new(format_item_id(number), key, "(its text is not trusted)".into());
        item.prd = self.build_prd(ancestry).await?;
        if let Some(reason) = self.authorizer.find_rejection_reason(provenance).await? {
            item.source_hold = Some(create_untrusted_hold(reason, self.authorizer.label()));
            return Ok(item);
        }
        (item.title, item.description) = (format_issue_title(provenance), sanitize_text(&provenance.body));
        if issue.labels.iter().any(|label| label.eq_ignore_ascii_case(DEPLOY_LABEL)) {
            item.reach = Reach::Deploy;
        }
        let mut blockers = IssueStates::new();
        // An ancestor's blockers also block its sub-issues.
        for issue in ancestry {
            blockers.extend(self.load_blockers(issue).await?);
        }
        if issue.has_sub_issues {
            let sub_issues = self.authorizer.tracker().list_sub_issues(&issue.reference).await?.into_iter();
            blockers.extend(
                sub_issues
                    .filter(|sub_issue| sub_issue.state == IssueState::Open)
                    .map(|sub_issue| (sub_issue.reference, Some(sub_issue.state))),
            );
        }
        blockers.retain(|issue_ref, state| *state != Some(IssueState::Completed) && *issue_ref != issue.reference);
        let (in_backlog, external): (IssueStates, IssueStates) =
            blockers.into_iter().partition(|(issue_ref, _)| listed.contains(issue_ref));
        item.after = in_backlog.keys().map(|issue_ref| format_item_id(issue_ref.number)).collect();
        item.source_hold = self.create_blocker_hold(&external);
        Ok(item)
    }

    fn create_blocker_hold(&self, external: &IssueStates) -> Option<Hold> {
        let describe_blocker = |(issue_ref, state): (&IssueRef, &Option<IssueState>)| {
            let detail = match state {
                Some(IssueState::Open) => "open, and not in this backlog",
                Some(_) => "closed, but not as completed",
                None => "which cannot be read",
            };
            format!(
                "{}#{} ({detail})",
                if issue_ref.repo == self.repo { "" } else { &issue_ref.repo },
                issue_ref.number
            )
        };
        let reason =
            format!("it comes after {}", format_truncated_list(&Vec::from_iter(external.iter().map(describe_blocker))));
        (!external.is_empty()).then(|| {
            Hold::new(
                HoldKind::BlockedAtSource,
                reason,
                "close each blocking issue as completed, or remove the dependency",
            )
        })
    }

    async fn load_blockers(&mut self, issue: &Issue) -> Result<IssueStates> {
        if !self.blockers.contains_key(&issue.reference) {
            let linked = if issue.has_blockers {
                self.authorizer.tracker().list_blockers(&issue.reference).await?
            } else {
                Vec::new()
            };
            let mut states: IssueStates =
                linked.into_iter().map(|other| (other.reference, Some(other.state))).collect();
            let body_numbers = self
                .find_trusted_provenance(&issue.reference)
                .await?
                .map(|provenance| parse_blocker_numbers(&provenance.body));
            for number in body_numbers.unwrap_or_default() {
                let issue_ref = IssueRef { repo: self.repo.into(), number };
                states.insert(issue_ref.clone(), self.get_issue(&issue_ref).await?.map(|other| other.state));
            }
            self.blockers.insert(issue.reference.clone(), states);
        }
        Ok(self.blockers[&issue.reference].clone())
    }

    /// Builds the PRD chain: the ancestors, under the nearest milestone. Only users with write access edit milestones.
    async fn build_prd(&self, ancestry: &[Issue]) -> Result<Option<Arc<Prd>>> {
        let iter_local = || ancestry.iter().filter(|issue| issue.reference.repo == self.repo);
        let mut prd = iter_local().find_map(|issue| issue.milestone.as_ref()).map(|milestone| {
            let (title, text) =
                (truncate_to_line(&milestone.title, 200), milestone.description.as_deref().unwrap_or_default());
            Arc::new(Prd { id: title.clone(), title, text: sanitize_text(text), parent: None })
        });
        for parent in Vec::from_iter(iter_local().skip(1)).into_iter().rev() {
            let (id, provenance) =
                (format_item_id(parent.reference.number).0, self.find_trusted_provenance(&parent.reference).await?);
            let (title, text) = provenance.map_or((id.clone(), String::new()), |provenance| {
                (format_issue_title(provenance), sanitize_text(&provenance.body))
            });
            prd = Some(Arc::new(Prd { id, title, text, parent: prd }));
        }
        Ok(prd)
    }
}

/// Parses lines such as `Blocked by #12, #13`, for older servers that have no dependency links.
fn parse_blocker_numbers(body: &str) -> Vec<u64> {
    let lowercase = body.to_lowercase();
    let lists = lowercase.lines().filter_map(|line| {
        let words = line.trim_start_matches(|c: char| !c.is_alphanumeric());
        ["blocked by", "depends on"].iter().find_map(|prefix| words.strip_prefix(prefix))
    });
    let words = lists.flat_map(|list| list.split(|c: char| c.is_whitespace() || ",.:;*()".contains(c)));
    words.filter_map(|word| word.strip_prefix('#')?.parse().ok()).take(MAX_NAMED_BLOCKERS).collect()
}
