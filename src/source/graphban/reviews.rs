//! Graphban's implementation of [`ReviewService`]: submissions, salvage notes, attestations and merge notes.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    item_parser::{SUBMITTED_NOTE_PREFIX, parse_item},
    item_writer::{ItemWriter, create_note},
    json::{as_text, iter_array},
    seat_allocator::SeatAllocator,
    seats::{RegisteredAgent, SeatStore},
};
use crate::{
    model::{Attestation, Attestations, Error, Item, ItemId, Proposal, Result, Sha, Step},
    source::services::{ClaimRequest, ReviewService, Submission},
    util::text::truncate_to_line,
};

pub(super) struct GraphbanReviews {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    allocator: Arc<SeatAllocator>,
    writer: Arc<ItemWriter>,
}

impl GraphbanReviews {
    pub fn new(
        server: Arc<GraphbanServer>,
        seats: Arc<SeatStore>,
        allocator: Arc<SeatAllocator>,
        writer: Arc<ItemWriter>,
    ) -> Self {
        Self { server, seats, allocator, writer }
    }

    /// A rejection is an error.
    async fn update_item(&self, item_id: &ItemId, agent_id: Option<&str>, fields: Value) -> Result<()> {
        self.writer
            .update_item(item_id, agent_id, fields)
            .await?
            .map(drop)
            .map_err(|error| error.into_error("update_item"))
    }

    async fn find_enrolment_id(&self, agent: &RegisteredAgent) -> Result<Value> {
        if let Some(enrolment_id) = &agent.enrolment_id {
            return Ok(json!(enrolment_id));
        }
        let fleet = self.server.fetch_fleet_status().await?;
        Ok(iter_array(&fleet["agents"])
            .find(|row| row["id"] == *agent.id)
            .map_or_default(|row| row["enrolment_id"].clone()))
    }

    /// If `submission` has a pull request, posts a receipt for it and returns its evidence entry.
    async fn report_pull_request(&self, item: &Item, submission: Submission<'_>) -> Option<Value> {
        let (Proposal::PullRequest(url), Some(work)) = (submission.proposal, submission.branch) else { return None };
        let receipt = json!({"item_id": item.id, "kind": "pr_opened", "branch": work.branch, "url": url});
        self.server.post_receipt("observations", receipt).await;
        Some(json!({"kind": "url", "detail": format!("pull request for {}", work.branch), "url": url}))
    }
}

#[async_trait]
impl ReviewService for GraphbanReviews {
    async fn submit_for_review(
        &self,
        item: &Item,
        request: ClaimRequest<'_>,
        submission: Submission<'_>,
    ) -> Result<()> {
        let seat = self.allocator.acquire_seat(item, &request, false).await?.map_err(|hold| {
            Error::internal(format!("it is pushed, but cannot be submitted for review: {}", hold.reason))
        })?;
        let mut evidence = seat.evidence.clone();
        if let Some(command) = submission.verify_command {
            evidence.push(json!({"kind": "test", "detail": format!("`{command}` passed under gbfleet")}));
        }
        evidence.push(submission.branch.map_or(
            create_note("gbfleet: the author says that it needs no edit"),
            |work| {
                let detail = format!("{SUBMITTED_NOTE_PREFIX}{} on {}", work.commit, work.branch);
                json!({"kind": "note", "detail": detail, "commit": work.commit})
            },
        ));
        evidence.extend(self.report_pull_request(item, submission).await);
        // The newer server offers no review before this receipt. It is sent first because it is idempotent.
        if self.server.is_new_generation() {
            let receipt = json!({"enrolment_id": self.find_enrolment_id(&seat.agent).await?, "branch_published": true});
            self.server.client().post_json("api/fleet/attempts", receipt).await?;
        }
        let touchpoints: BTreeSet<&String> = item.touches.iter().chain(submission.changed_paths).collect();
        let branch = submission.branch.map(|work| &work.branch);
        let fields = json!({"status": "review", "evidence": evidence, "touchpoints": touchpoints, "branch": branch});
        self.update_item(&item.id, Some(&seat.agent.id), fields).await?;
        self.seats.update_seat(&seat.to_key(), |seat| (seat.claim, seat.evidence) = (None, Vec::new())).await
    }

    async fn report_salvage(&self, item: &Item, submission: Submission<'_>, reason: &str) -> Result<()> {
        let Some(work) = submission.branch else { return Ok(()) };
        let receipt = json!({
            "item_id": item.id, "kind": "salvage", "branch": work.branch, "commit": work.commit,
            "reason": truncate_to_line(reason, 250),
        });
        self.server.post_receipt("observations", receipt).await;
        // The note has no `commit` field, or a dependent item could mistake unfinished work for the item's result.
        let note =
            create_note(format!("gbfleet saved unfinished work on {} ({})", work.branch, work.commit.as_short()));
        let evidence: Vec<Value> = [note].into_iter().chain(self.report_pull_request(item, submission).await).collect();
        let builder_id = self.seats.get_seat(&item.id, Step::Build).map(|seat| seat.agent.id);
        let agent_id = self.seats.get_pool().planner_id.or(builder_id);
        self.update_item(&item.id, agent_id.as_deref(), json!({"evidence": evidence, "branch": work.branch})).await
    }

    async fn list_signed_off_items(&self) -> Result<Vec<Item>> {
        let rows = self.server.search_by_status("done").await?;
        Ok(rows.iter().map(|row| parse_item(self.server.project(), row)).collect())
    }

    async fn load_attestations(&self, item_id: &ItemId) -> Result<Attestations> {
        let (item, fleet) = tokio::try_join!(self.server.fetch_item(item_id), self.server.fetch_fleet_status())?;
        let parse_predicate = |predicate: &Value| (as_text(&predicate["name"]).into(), predicate["passed"] == true);
        let entries =
            iter_array(&item["evidence"]).filter(|entry| entry["kind"] == "attestation").map(|entry| Attestation {
                adapter: as_text(&entry["adapter"]).into(),
                commit: as_text(&entry["commit"]).into(),
                predicates: iter_array(&entry["predicates"]).map(parse_predicate).collect(),
            });
        let release = Some(&fleet["release_ref"]).filter(|release| release["source"] == "project");
        let release = release.map(|release| as_text(&release["ref"]).trim_start_matches("refs/heads/").into());
        Ok(Attestations { is_done: item["status"] == "done", entries: entries.collect(), release })
    }

    async fn report_merge(&self, item_id: &ItemId, pull_request_url: &str, commit: &Sha) -> Result<()> {
        let entry =
            json!({"kind": "url", "detail": format!("merged as {commit}"), "url": pull_request_url, "commit": commit});
        self.update_item(item_id, self.seats.get_pool().planner_id.as_deref(), json!({"evidence": [entry]})).await
    }
}
