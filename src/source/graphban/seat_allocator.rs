//! Pairs an agent with a claimed item to form a seat, renews that seat's lease, and releases it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    claim::ItemClaimer,
    item_parser::{LEGACY_HOLD_SUFFIX, find_blocker},
    json::as_text,
    registration::AgentPool,
    reservation::Reservations,
    seats::{RegisteredAgent, SeatRecord, SeatStore},
};
use crate::{
    model::{Hold, HoldKind, Item, ItemId, Result, Step},
    source::services::ClaimRequest,
    util::text::truncate_to_line,
};

pub(super) struct SeatAllocator {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    agents: Arc<AgentPool>,
    claimer: Arc<ItemClaimer>,
    reservations: Arc<Reservations>,
}

impl SeatAllocator {
    pub fn new(
        server: Arc<GraphbanServer>,
        seats: Arc<SeatStore>,
        agents: Arc<AgentPool>,
        claimer: Arc<ItemClaimer>,
        reservations: Arc<Reservations>,
    ) -> Self {
        Self { server, seats, agents, claimer, reservations }
    }

    /// Returns the seat that holds `item` for `request.step`. If `reserves_areas`, a new claim also reserves the
    /// item's areas, which only a build that is about to run needs.
    pub async fn acquire_seat(
        &self,
        item: &Item,
        request: &ClaimRequest<'_>,
        reserves_areas: bool,
    ) -> Result<Result<SeatRecord, Hold>> {
        let previous_seat = self.seats.get_seat(&item.id, request.step);
        if let Some(seat) = previous_seat.as_ref().filter(|seat| seat.claim.is_some())
            && self.renew_lease(seat).await?.is_none()
        {
            return Ok(Ok(seat.clone()));
        }
        if reserves_areas && let Some(hold) = self.reservations.check_own_reservations(item) {
            return Ok(Err(hold));
        }
        let previous_agent = previous_seat.map(|seat| seat.agent);
        let (claim, agent) = match self.claim_item(&item.id, request, previous_agent, reserves_areas).await? {
            Ok(claimed) => claimed,
            Err(hold) => return Ok(Err(hold)),
        };
        self.reservations.record_claim(&item.id, &claim);
        let seat = SeatRecord {
            agent,
            item: item.id.clone(),
            step: request.step,
            branch: request.branch.into(),
            claim: Some(claim),
            token_digest: None,
            commit: None,
            has_finished: false,
            outcome: None,
            evidence: Vec::new(),
            related_ids: Default::default(),
            created_ids: Default::default(),
        };
        self.seats.insert_seat(seat.clone()).await?;
        if request.step == Step::Build {
            let receipt =
                json!({"item_id": item.id, "kind": "cut_from", "branch": request.branch, "base": request.base_commit});
            self.server.post_receipt("observations", receipt).await;
        }
        Ok(Ok(seat))
    }

    /// Returns the server's reply to the claim, and the agent that made it.
    async fn claim_item(
        &self,
        item_id: &ItemId,
        request: &ClaimRequest<'_>,
        previous_agent: Option<RegisteredAgent>,
        reserves_areas: bool,
    ) -> Result<Result<(Value, RegisteredAgent), Hold>> {
        let needs_details = request.step == Step::Build && self.server.is_new_generation();
        let details = if needs_details { self.clear_legacy_hold(item_id).await? } else { Value::Null };
        let claim_with_agent = async |agent_id: &str| match reserves_areas {
            true => self.reservations.claim_and_reserve(agent_id, item_id).await,
            false => self.claimer.claim_by_id(agent_id, item_id, request.step).await,
        };
        // After a bounce only the author may claim, so the item's previous agent is tried first.
        let is_reusable =
            |agent: &RegisteredAgent| agent.provided_code_digest.is_some() || self.server.has_tool("claim_next");
        if let Some(agent) = previous_agent.filter(is_reusable) {
            if reserves_areas && self.server.has_bound_seats() && agent.provided_code_digest.is_none() {
                // A bound seat reserves only when it registers, so the author frees the item for a new seat. If that
                // fails, `delegate` reports the hold.
                let _ = self.claimer.requeue_item(&agent.id, item_id).await?;
            } else {
                match claim_with_agent(&agent.id).await? {
                    Ok(claim) => return Ok(Ok((claim, agent))),
                    Err(hold) if self.seats.get_pool().planner_id.is_none() => return Ok(Err(hold)),
                    Err(_) => {}
                }
            }
        }
        let lane = details["brief"]["lane"]["value"].as_str().unwrap_or("mixed");
        let mut agent = match self.agents.acquire_agent(item_id, request, lane).await? {
            Ok(agent) => agent,
            Err(hold) => return Ok(Err(hold)),
        };
        // Registering a bound seat also claims its item.
        let assignment = agent.registration["assigned"].take();
        let claim = match as_text(&assignment["state"]) {
            "claimed" if assignment["item"] == **item_id => Ok(assignment),
            "taken" => {
                let holder = assignment["held_by"].as_str().unwrap_or("another agent");
                Err(Hold::new(
                    HoldKind::ClaimedElsewhere,
                    format!("{holder} claimed it first"),
                    "wait for that agent to release it",
                ))
            }
            _ => claim_with_agent(&agent.id).await?,
        };
        if claim.is_err() && (agent.provided_code_digest.is_some() || agent.bound_item.is_none()) {
            self.agents.release_agent(agent.clone()).await?;
        }
        Ok(claim.map(|claim| (claim, agent)))
    }

    /// Clears the blocker that the Python gbfleet set for an unmerged prerequisite, which the caller has found to be
    /// merged. Returns the item's details.
    async fn clear_legacy_hold(&self, item_id: &ItemId) -> Result<Value> {
        let details = self.server.fetch_item(item_id).await?;
        if as_text(&details["blocker"]).trim_end().ends_with(LEGACY_HOLD_SUFFIX) {
            let arguments = json!({"id": item_id, "agent_id": self.seats.get_pool().planner_id, "blocker": ""});
            self.server.client().query_tool("update_item", arguments).await?;
        }
        Ok(details)
    }

    /// Returns the reason if the lease of `seat` is lost.
    pub async fn renew_lease(&self, seat: &SeatRecord) -> Result<Option<String>> {
        let (agent_id, is_build) = (&seat.agent.id, seat.step == Step::Build);
        let arguments = json!({"agent_id": agent_id, "id": is_build.then_some(&seat.item)});
        Ok(match self.server.client().call_tool("heartbeat", arguments).await? {
            Ok(reply) if reply["directive"]["type"] == "session_expired" => Some("its seat was revoked".to_owned()),
            Err(error) if matches!(&*error.code, "conflict" | "not_found") || error.is_authorization_error() => {
                Some(format!("its lease was lost: {}", error.message))
            }
            Err(error) => return Err(error.into_error("heartbeat")),
            Ok(_) if is_build => {
                let receipt =
                    json!({"item_id": seat.item, "kind": "lease", "branch": seat.branch, "agent_id": agent_id});
                self.server.post_receipt("observations", receipt).await;
                self.find_stop_reason(&seat.item).await?
            }
            // The older server renews a review only when it is claimed again.
            Ok(_) if !self.server.is_new_generation() => {
                self.claimer.claim_by_id(agent_id, &seat.item, Step::Review).await?.err().map(|hold| hold.reason)
            }
            Ok(_) => None,
        })
    }

    /// Returns the reason if a user changed the item's status or added a blocker. Neither change ends the lease.
    pub async fn find_stop_reason(&self, item_id: &ItemId) -> Result<Option<String>> {
        let item = self.server.fetch_item(item_id).await?;
        Ok(match (as_text(&item["status"]), find_blocker(&item)) {
            (_, Some(blocker)) => Some(format!("it was blocked on the server: {}", truncate_to_line(blocker, 300))),
            ("in_progress", None) => None,
            (status, None) => Some(format!("its status was set to {} on the server", truncate_to_line(status, 40))),
        })
    }

    pub async fn release_seat(&self, item_id: &ItemId, step: Step) -> Result<()> {
        let Some(seat) = self.seats.get_seat(item_id, step) else { return Ok(()) };
        let result =
            if seat.claim.is_some() { self.server.release_item(item_id, &seat.agent.id).await } else { Ok(()) };
        // A builder's seat is kept, because only its agent may claim the item after a bounce.
        if step == Step::Build {
            self.reservations.remove_item(item_id);
            result?;
            return self.seats.update_seat(&seat.to_key(), |seat| (seat.claim, seat.token_digest) = (None, None)).await;
        }
        // The agent is freed even if the call failed: other reviews may be waiting for it, and its claim expires.
        self.seats.remove_seat(&seat.to_key()).await?;
        if seat.agent.provided_code_digest.is_some() {
            self.agents.release_agent(RegisteredAgent { bound_item: None, ..seat.agent }).await?;
        }
        result
    }
}
