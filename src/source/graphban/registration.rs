//! The wave's agents: registers the planner, redeems provided seats, mints new ones and sends idle agents' heartbeats.
//!
//! The supervisor registers an agent before its child starts. So no enrolment code reaches a child, and a conflicting
//! claim is detected before any tokens are spent.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    capabilities::GraphbanServer,
    claim::create_rejection_hold,
    client::{ToolError, ToolReply},
    json::{as_text, iter_array, remove_field, remove_null_fields},
    seats::{RegisteredAgent, SeatStore, generate_token, hash_token},
};
use crate::{
    model::{Error, Hold, HoldKind, ItemId, ProviderSelection, Result, SeatLine, SeatRole, Step},
    source::services::ClaimRequest,
    util::mutex::lock_mutex,
};

/// The older server's intervals, used until a response specifies others.
const DEFAULT_HEARTBEAT_SECONDS: u64 = 50;
const DEFAULT_PRESENCE_TTL_SECONDS: u64 = 150;
/// Bounds one wait for a busy reviewer, in case its release notification is missed.
const REVIEWER_WAIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct AgentPool {
    server: Arc<GraphbanServer>,
    seats: Arc<SeatStore>,
    wave: String,
    prd: Option<String>,
    /// Provided seats that are not registered yet.
    unredeemed_seats: Mutex<Vec<SeatLine>>,
    /// `line N: MESSAGE` for each provided seat that the server rejected.
    rejected_seats: Mutex<Vec<String>>,
    agent_released: tokio::sync::Notify,
    minted_seat_count: AtomicUsize,
    heartbeat_seconds: AtomicU64,
}

impl AgentPool {
    /// Skips those of `provided_seats` that an earlier run redeemed.
    pub fn new(
        server: Arc<GraphbanServer>,
        seats: Arc<SeatStore>,
        wave: String,
        prd: Option<String>,
        mut provided_seats: Vec<SeatLine>,
    ) -> Self {
        let redeemed: BTreeSet<_> =
            seats.list_agents().into_iter().filter_map(|agent| agent.provided_code_digest).collect();
        provided_seats.retain(|seat| !redeemed.contains(&hash_token(&seat.code)));
        server.client().set_outage_timeout(DEFAULT_PRESENCE_TTL_SECONDS);
        Self {
            server,
            seats,
            wave,
            prd,
            unredeemed_seats: Mutex::new(provided_seats),
            rejected_seats: Mutex::default(),
            agent_released: Default::default(),
            minted_seat_count: AtomicUsize::new(0),
            heartbeat_seconds: AtomicU64::new(DEFAULT_HEARTBEAT_SECONDS),
        }
    }

    pub fn get_heartbeat_interval(&self) -> Duration {
        Duration::from_secs(self.heartbeat_seconds.load(Relaxed))
    }

    pub fn count_minted_seats(&self) -> usize {
        self.minted_seat_count.load(Relaxed)
    }

    /// Returns the items that worker seats are bound to, and the number of unbound worker seats.
    pub fn count_provided_seats(&self) -> (BTreeSet<ItemId>, usize) {
        let unredeemed_seats = lock_mutex(&self.unredeemed_seats);
        let unredeemed = unredeemed_seats.iter().filter(|seat| !is_reviewer_seat(seat)).map(|seat| seat.item.clone());
        let idle = self.seats.get_pool().idle_agents.into_iter().filter(|agent| !agent.is_review_only);
        let seated = self.seats.filter_seats(|seat| seat.step == Step::Build).into_iter().map(|seat| Some(seat.item));
        let bindings: Vec<_> = unredeemed.chain(idle.map(|agent| agent.bound_item)).chain(seated).collect();
        (bindings.iter().flatten().cloned().collect(), bindings.iter().filter(|item_id| item_id.is_none()).count())
    }

    /// Resumes an earlier run's planner if it is still valid, because only it can retire that run's seats.
    pub async fn register_planner(&self) -> Result<()> {
        if let Some(planner_id) = self.seats.get_pool().planner_id
            && let Ok(reply) = self.server.client().call_tool("heartbeat", json!({"agent_id": planner_id})).await?
            && reply["directive"]["type"] != "session_expired"
        {
            self.update_intervals(&reply);
            return Ok(());
        }
        let reply = self.register_agent(json!({"role_hint": "planner"})).await?;
        let registration = reply.map_err(|error| error.into_error("register_agent"))?;
        // The server ignores a `role_hint` that exceeds the key's roles.
        let role = as_text(&registration["active_role"]);
        if !matches!(role, "planner" | "all-in-one") {
            let message = format!("GBFLEET_API_KEY registers as a {role}, which cannot mint seats");
            return Err(Error::config(message, "Use a planner's key, or `gbfleet up` with a seats file"));
        }
        self.seats.update_pool(|pool| pool.planner_id = registration["agent_id"].as_str().map(Into::into)).await
    }

    /// Sends a heartbeat for the planner and for each idle agent.
    pub async fn send_idle_heartbeats(&self) -> Result<()> {
        let pool = self.seats.get_pool();
        for agent_id in pool.planner_id.iter().chain(pool.idle_agents.iter().map(|agent| &agent.id)) {
            let reply = self.server.client().call_tool("heartbeat", json!({"agent_id": agent_id})).await?;
            reply.iter().for_each(|reply| self.update_intervals(reply));
        }
        Ok(())
    }

    fn update_intervals(&self, reply: &Value) {
        if let Some(seconds) = reply["heartbeat_interval_seconds"].as_u64() {
            self.heartbeat_seconds.store(seconds.max(1), Relaxed);
        }
        if let Some(seconds) = reply["presence_ttl_seconds"].as_u64() {
            self.server.client().set_outage_timeout(seconds);
        }
    }

    /// The agent's label identifies this supervisor. It is unique, so the agent can be found if the response is lost.
    async fn register_agent(&self, mut arguments: Value) -> Result<ToolReply> {
        let (started, (_, nonce)) = (jiff::Timestamp::now().as_millisecond() as f64 / 1e3, generate_token()?);
        let label =
            json!({"gbfleet": self.wave, "pid": std::process::id(), "started": started, "n": &nonce[..4]}).to_string();
        arguments["label"] = label.clone().into();
        let find_registration = async || {
            let fleet = self.server.fetch_fleet_status().await?;
            Ok(iter_array(&fleet["agents"]).find(|agent| agent["label"] == label).cloned().map(|mut agent| {
                agent["agent_id"] = agent["id"].clone();
                agent
            }))
        };
        let reply = self.server.client().call_tool_once("register_agent", arguments, find_registration).await?;
        Ok(reply.inspect(|reply| self.update_intervals(reply)))
    }

    /// `minted_seat` is the response that supplied `code`, or null for a provided seat.
    async fn redeem_code(
        &self,
        code: &str,
        minted_seat: &Value,
        request: &ClaimRequest<'_>,
    ) -> Result<Result<RegisteredAgent, ToolError>> {
        let (ProviderSelection { vendor, model, tier, .. }, adapter) = (request.selection, request.adapter);
        let arguments = json!({
            "enrolment_code": code, "worktree": request.worktree, "branch": request.branch,
            "capabilities": remove_null_fields(json!({"vendor": vendor, "harness": adapter, "model": model, "tier": tier})),
        });
        let winner = format!("{vendor}:{}", model.as_deref().unwrap_or_default());
        let receipt = json!({"enrolment_code": code, "adapter": adapter, "winner": winner, "source": "flag"});
        let (reply, ()) = tokio::join!(self.register_agent(arguments), self.server.post_receipt("attempts", receipt));
        let mut registration = match reply? {
            Ok(registration) => registration,
            Err(error) => return Ok(Err(ToolError { message: error.message.replace(code, "[secret]"), ..error })),
        };
        remove_field(&mut registration, "enrolment_code");
        let enrolment_ids = [&minted_seat["enrolment_id"], &minted_seat["seat_id"], &registration["enrolment_id"]];
        let enrolment_id = enrolment_ids.into_iter().find_map(Value::as_str).map(Into::into);
        Ok(Ok(RegisteredAgent {
            id: as_text(&registration["agent_id"]).to_owned(),
            enrolment_id,
            placeholder_code: create_placeholder_code(code),
            is_review_only: registration["active_role"] == "reviewer" || registration["review_only"] == true,
            provided_code_digest: None,
            bound_item: registration["assigned"]["item"].as_str().map(Into::into),
            registration,
        }))
    }

    /// Registers `seat` and adds its agent to the idle agents. The inner error is the server's message.
    pub async fn redeem_provided_seat(
        &self,
        seat: &SeatLine,
        request: &ClaimRequest<'_>,
    ) -> Result<Result<RegisteredAgent, String>> {
        let mut agent = match self.redeem_code(&seat.code, &Value::Null, request).await? {
            Ok(agent) => agent,
            Err(error) => return Ok(Err(error.message)),
        };
        agent.is_review_only |= is_reviewer_seat(seat);
        agent.provided_code_digest = Some(hash_token(&seat.code));
        agent.bound_item = agent.bound_item.or_else(|| seat.item.clone());
        self.seats.update_pool(|pool| pool.idle_agents.push(agent.clone())).await?;
        Ok(Ok(agent))
    }

    /// Returns an agent for `request`: an idle or provided one if possible, and otherwise a newly minted one.
    pub async fn acquire_agent(
        &self,
        item_id: &ItemId,
        request: &ClaimRequest<'_>,
        lane: &str,
    ) -> Result<Result<RegisteredAgent, Hold>> {
        loop {
            let agent_released = self.agent_released.notified();
            if let Some(agent) = self.take_provided_agent(item_id, request).await? {
                return Ok(Ok(agent));
            }
            if let Some(planner_id) = self.seats.get_pool().planner_id {
                let agent = self.mint_agent(item_id, request, &planner_id, lane).await?;
                return Ok(agent.map_err(|error| create_rejection_hold(&error)));
            }
            if request.step == Step::Review {
                let agents = self.seats.list_agents();
                let has_busy_reviewer = agents.iter().any(|agent| agent.is_review_only && agent.bound_item.is_none());
                if has_busy_reviewer && !self.server.client().has_short_timeouts() {
                    let _ = tokio::time::timeout(REVIEWER_WAIT_TIMEOUT, agent_released).await;
                    continue;
                }
                // On the newer server, any worker except the author may review.
                let author_id = self.seats.get_seat(item_id, Step::Build).map(|seat| seat.agent.id);
                let other_agent = agents.into_iter().find(|agent| Some(&agent.id) != author_id.as_ref());
                if let Some(agent) = other_agent.filter(|_| self.server.is_new_generation()) {
                    return Ok(Ok(RegisteredAgent { registration: json!({}), ..agent }));
                }
            }
            return Ok(Err(match lock_mutex(&self.rejected_seats).last() {
                Some(seat) => Hold::new(
                    HoldKind::ClaimRejected,
                    format!("the server rejected the seat on {seat}"),
                    "mint a new seat",
                ),
                None => Hold::new(
                    HoldKind::NoSeat,
                    format!("no seat is left to {} it", request.step.as_str()),
                    "provide another seat",
                ),
            }));
        }
    }

    /// Makes `agent` idle, unless it has another seat.
    pub async fn release_agent(&self, agent: RegisteredAgent) -> Result<()> {
        if self.seats.list_agents().iter().all(|other| other.id != agent.id) {
            self.seats.update_pool(|pool| pool.idle_agents.push(agent)).await?;
        }
        self.agent_released.notify_waiters();
        Ok(())
    }

    /// Takes a matching idle agent, and redeems provided seats until there is one.
    async fn take_provided_agent(
        &self,
        item_id: &ItemId,
        request: &ClaimRequest<'_>,
    ) -> Result<Option<RegisteredAgent>> {
        let is_review = request.step == Step::Review;
        // A seat that is bound to this item takes precedence over an unbound one.
        for binding in [Some(item_id), None] {
            let is_match =
                |agent: &RegisteredAgent| agent.is_review_only == is_review && agent.bound_item.as_ref() == binding;
            let take_agent = |agents: &mut Vec<_>| agents.iter().rposition(is_match).map(|index| agents.remove(index));
            loop {
                if self.seats.get_pool().idle_agents.iter().any(is_match)
                    && let Some(agent) = self.seats.update_pool(|pool| take_agent(&mut pool.idle_agents)).await?
                {
                    return Ok(Some(agent));
                }
                let is_usable =
                    |seat: &mut SeatLine| is_reviewer_seat(seat) == is_review && seat.item.as_ref() == binding;
                let Some(seat) = lock_mutex(&self.unredeemed_seats).extract_if(.., is_usable).next() else { break };
                if let Err(message) = self.redeem_provided_seat(&seat, request).await? {
                    lock_mutex(&self.rejected_seats).push(format!("line {}: {message}", seat.line));
                }
            }
        }
        Ok(None)
    }

    /// Mints and registers a seat, which is bound to `item_id` if the server supports that.
    async fn mint_agent(
        &self,
        item_id: &ItemId,
        request: &ClaimRequest<'_>,
        planner_id: &str,
        lane: &str,
    ) -> Result<Result<RegisteredAgent, ToolError>> {
        // The code in a lost response cannot be recovered. Another seat is minted once the server responds, and
        // `retire_wave` retires the lost one.
        let wait_for_server = async || self.server.fetch_fleet_status().await.map(|_| None);
        let (client, mut seat) = (self.server.client(), Value::Null);
        if request.step == Step::Build && self.server.has_bound_seats() {
            // `acknowledge_reach` is never sent: only the user may approve deployment work.
            let arguments = json!({
                "id": item_id, "lane": lane, "tier": request.selection.tier, "agent_id": planner_id,
                "note": format!("gbfleet wave {}", self.wave), "seat": true, "wave": self.wave, "scope": self.prd,
            });
            seat = match client.call_tool_once("delegate", arguments, wait_for_server).await? {
                Ok(seat) => seat,
                Err(error) => return Ok(Err(error)),
            };
        }
        if !seat["enrolment_code"].is_string() {
            let is_review = request.step == Step::Review;
            let role = if is_review && !self.server.is_new_generation() { "reviewer" } else { "worker" };
            let arguments = json!({
                "agent_id": planner_id, "role": role, "wave": self.wave, "review_only": is_review.then_some(true),
                "scope": self.prd,
            });
            let reply = client.call_tool_once("mint_enrolment", arguments, wait_for_server).await?;
            seat = reply.map_err(|error| error.into_error("mint_enrolment"))?;
        }
        self.minted_seat_count.fetch_add(1, Relaxed);
        self.redeem_code(as_text(&seat["enrolment_code"]), &seat, request).await
    }

    /// Releases the items of idle agents, retires the minted seats and clears the store. Returns notices, or an error
    /// if the server rejected a provided seat during the wave.
    pub async fn retire_agents(&self) -> Result<Vec<String>> {
        let (client, pool) = (self.server.client(), self.seats.get_pool());
        for agent in pool.idle_agents.iter().filter(|agent| agent.registration["assigned"]["state"] == "claimed") {
            let _ = client.call_tool("release_item", json!({"id": agent.bound_item, "agent_id": agent.id})).await?;
        }
        let unredeemed_seats = std::mem::take(&mut *lock_mutex(&self.unredeemed_seats));
        let format_notice = |seat: &SeatLine| format!("UNREDEEMED: the seat on line {} was not needed", seat.line);
        let mut notices: Vec<String> = unredeemed_seats.iter().map(format_notice).collect();
        if let Some(planner_id) = pool.planner_id
            && let Err(error) =
                client.call_tool("retire_wave", json!({"agent_id": planner_id, "wave": self.wave})).await?
        {
            notices.push(format!("this wave's seats could not be retired: {}", error.message));
        }
        self.seats.clear_seats().await?;
        let rejected_seats = lock_mutex(&self.rejected_seats).join("; on ");
        if rejected_seats.is_empty() {
            return Ok(notices);
        }
        Err(Error::internal(format!("the server rejected the seat on {rejected_seats}")).with_hint("Mint a new seat"))
    }
}

fn is_reviewer_seat(seat: &SeatLine) -> bool {
    seat.role.map_or_else(|| seat.code.to_uppercase().starts_with("REVIEWER"), |role| role == SeatRole::Reviewer)
}

/// For example, `WORKER-K48BN2` gives `WORKER-K00000`.
fn create_placeholder_code(code: &str) -> String {
    let prefix_length = code.rfind('-').map_or(0, |index| index + 2);
    code.char_indices().map(|(index, c)| if index < prefix_length { c } else { '0' }).collect()
}
