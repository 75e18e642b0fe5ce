//! Graphban's implementation of [`LeaseService`]: a seat and a relay token for each job, and the heartbeat loop.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use serde_json::json;

use super::{
    capabilities::GraphbanServer,
    item_writer::{ItemWriter, create_note},
    registration::AgentPool,
    relay::RELAY_PATH,
    seat_allocator::SeatAllocator,
    seats::{SeatKey, SeatRecord, SeatStore, generate_token},
};
use crate::{
    model::{
        ErrorKind, Event, Hold, Item, ItemId, JobOutcome, RelayCredential, Result, ReviewDecision, SeatLine,
        ServerOutcome, Step,
    },
    source::services::{ClaimRequest, EnrolledAgent, JobResult, LeaseService},
    util::text::{truncate_middle, truncate_to_line},
};

pub(super) struct GraphbanLeases {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    agents: Arc<AgentPool>,
    allocator: Arc<SeatAllocator>,
    writer: Arc<ItemWriter>,
}

impl GraphbanLeases {
    pub fn new(
        server: Arc<GraphbanServer>,
        seats: Arc<SeatStore>,
        agents: Arc<AgentPool>,
        allocator: Arc<SeatAllocator>,
        writer: Arc<ItemWriter>,
    ) -> Self {
        Self { server, seats, agents, allocator, writer }
    }

    /// Releases every claim and retires the wave's agents. Returns notices.
    pub async fn release_all_seats(&self) -> Result<Vec<String>> {
        for seat in self.seats.filter_seats(|seat| seat.claim.is_some()) {
            self.allocator.release_seat(&seat.item, seat.step).await?;
        }
        self.agents.retire_agents().await
    }

    /// Submits the `decision` in a judge's final message.
    async fn submit_final_decision(&self, seat: &SeatRecord, decision: &ReviewDecision) -> Result<ServerOutcome> {
        let (ReviewDecision::Approve(reason) | ReviewDecision::Revise(reason)) = decision;
        let reason = truncate_middle(if reason.is_empty() { "the judge gave no reason" } else { reason }, 4000);
        let arguments = match decision {
            ReviewDecision::Approve(_) => json!({"evidence": [create_note(reason)]}),
            ReviewDecision::Revise(_) => json!({"reason": reason}),
        };
        Ok(match self.writer.submit_decision(seat, decision.clone(), arguments).await? {
            Ok(_) => ServerOutcome::VerdictAccepted(decision.clone()),
            Err(error) => ServerOutcome::VerdictRejected(error.message),
        })
    }

    async fn post_attempt_receipt(&self, enrolment_id: &str, job: JobResult<'_>) {
        let exit_meaning = match &job.exit.outcome {
            JobOutcome::Completed(_) => "finished".to_owned(),
            other => self.writer.secrets().mask_text(truncate_to_line(&json!(other).to_string(), 250)),
        };
        let (tokens_in, tokens_out) = job.exit.usage.map(|usage| (usage.tokens_in, usage.tokens_out)).unzip();
        let receipt = json!({
            "enrolment_id": enrolment_id, "wall_seconds": job.wall_time.as_secs_f64(), "exit_meaning": exit_meaning,
            "turns_used": job.exit.turns, "tokens_in": tokens_in, "tokens_out": tokens_out,
        });
        self.server.post_receipt("attempts", receipt).await;
    }

    async fn send_heartbeats(&self, on_event: &(dyn Fn(Event) + Sync)) -> Result<()> {
        self.agents.send_idle_heartbeats().await?;
        for seat in self.seats.filter_seats(|seat| seat.claim.is_some()) {
            let Some(reason) = self.allocator.renew_lease(&seat).await? else { continue };
            // A claim whose job ended while the heartbeat was in flight is not a lost lease.
            let is_same_job = self.seats.get_seat(&seat.item, seat.step).is_some_and(|current| {
                current.claim.is_some() && current.token_digest.is_some() && current.token_digest == seat.token_digest
            });
            if is_same_job {
                let end_claim = |seat: &mut SeatRecord| {
                    seat.claim = None;
                    seat.outcome.get_or_insert(ServerOutcome::LeaseLost(reason));
                };
                self.seats.update_seat(&seat.to_key(), end_claim).await?;
                on_event(Event::LeaseLost { item: seat.item });
            }
        }
        Ok(())
    }
}

#[async_trait]
impl LeaseService for GraphbanLeases {
    async fn claim_item(&self, item: &Item, request: ClaimRequest<'_>) -> Result<Result<RelayCredential, Hold>> {
        let seat = match self.allocator.acquire_seat(item, &request, request.step == Step::Build).await? {
            Ok(seat) => seat,
            Err(hold) => return Ok(Err(hold)),
        };
        let (token, token_digest) = generate_token()?;
        let begin_job = |seat: &mut SeatRecord| {
            (seat.token_digest, seat.commit) = (Some(token_digest), Some(request.base_commit.clone()));
            (seat.outcome, seat.evidence, seat.has_finished) = (None, Vec::new(), false);
        };
        self.seats.update_seat(&seat.to_key(), begin_job).await?;
        let url = format!("http://127.0.0.1:{}{RELAY_PATH}", self.seats.get_pool().relay_port.unwrap_or_default());
        Ok(Ok(RelayCredential::new(seat.agent.id, seat.agent.placeholder_code, url, token)))
    }

    async fn report_job_result(&self, job: JobResult<'_>) -> Result<Option<ServerOutcome>> {
        let key = SeatKey::new(job.item_id, job.step);
        self.seats.update_seat(&key, |seat| seat.token_digest = None).await?;
        let Some(seat) = self.seats.get_seat(job.item_id, job.step) else { return Ok(None) };
        let outcome = match (&seat.outcome, job.decision) {
            (None, Some(decision)) => Some(self.submit_final_decision(&seat, decision).await?),
            (None, None) if job.step == Step::Build && seat.claim.is_some() => {
                let stop_reason = self.allocator.find_stop_reason(job.item_id).await?;
                self.seats.update_seat(&key, |seat| _ = seat.claim.take_if(|_| stop_reason.is_some())).await?;
                stop_reason.map(ServerOutcome::LeaseLost)
            }
            (outcome, _) => outcome.clone(),
        };
        if let Some(enrolment_id) = &seat.agent.enrolment_id {
            self.post_attempt_receipt(enrolment_id, job).await;
        }
        if job.exit.outcome == JobOutcome::Cancelled && job.step == Step::Build {
            // A cancelled child's seat is not reused, so the item's next job gets a new seat.
            self.allocator.release_seat(job.item_id, Step::Build).await?;
            self.seats.remove_seat(&key).await?;
        }
        // A failed release must not discard the decision in `outcome`.
        if job.step == Step::Review
            && let Err(error) = self.allocator.release_seat(job.item_id, Step::Review).await
        {
            tracing::debug!(item = %job.item_id, %error, "ignored a failure to release a review seat");
        }
        Ok(outcome)
    }

    async fn release_item(&self, item: &Item) -> Result<()> {
        self.allocator.release_seat(&item.id, Step::Review).await?;
        self.allocator.release_seat(&item.id, Step::Build).await
    }

    async fn renew_leases(&self, on_event: &(dyn Fn(Event) + Sync)) {
        // Leases resumed from an earlier run are renewed immediately. Otherwise the first heartbeat is delayed.
        if self.seats.filter_seats(|seat| seat.claim.is_some()).is_empty() {
            tokio::time::sleep(self.agents.get_heartbeat_interval()).await;
        }
        loop {
            match self.send_heartbeats(on_event).await {
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::Internal => tracing::debug!(%error, "a heartbeat failed"),
                Err(error) => return on_event(Event::FatalError(error)),
            }
            tokio::time::sleep(self.agents.get_heartbeat_interval()).await;
        }
    }

    fn shorten_timeouts(&self) {
        self.server.client().shorten_timeouts();
    }

    async fn enrol_seat(&self, seat: &SeatLine, request: &ClaimRequest<'_>) -> Result<Result<EnrolledAgent, String>> {
        let agent = self.agents.redeem_provided_seat(seat, request).await?;
        Ok(agent.map(|agent| EnrolledAgent {
            id: agent.id,
            item_id: agent.bound_item,
            is_review_only: agent.is_review_only,
        }))
    }

    fn count_provided_seats(&self) -> (BTreeSet<ItemId>, usize) {
        self.agents.count_provided_seats()
    }

    fn count_minted_seats(&self) -> usize {
        self.agents.count_minted_seats()
    }
}
