//! Graphban's implementation of [`ItemSource`]. It creates the other components and starts the relay.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use serde_json::json;
use tokio::task::AbortHandle;

use super::{
    capabilities::GraphbanServer,
    claim::ItemClaimer,
    clusters::{fetch_clusters, prioritize_by_cluster},
    item_writer::{ItemWriter, create_note},
    leases::GraphbanLeases,
    registration::AgentPool,
    relay::start_relay,
    relay_tools::RelayTools,
    reservation::Reservations,
    reviews::GraphbanReviews,
    seat_allocator::SeatAllocator,
    seats::SeatStore,
};
use crate::{
    ledger::Database,
    model::{Item, ItemId, ItemKey, ParkReason, Result, SeatLine, Secrets, Step},
    source::{
        item_source::{ItemDetails, ItemListing, ItemSource},
        services::{LeaseService, ReviewService},
    },
    util::text::{compute_digest, truncate_middle},
};

#[derive(Debug)]
pub struct GraphbanOptions {
    pub wave: String,
    pub prd: Option<String>,
    /// Seats that another planner minted. They are used before any is minted.
    pub seats: Vec<SeatLine>,
    pub can_mint_seats: bool,
    /// Masked in everything that is written to the server.
    pub secrets: Secrets,
}

pub struct GraphbanSource {
    server: Arc<GraphbanServer>,
    prd: Option<String>,
    seats: Arc<SeatStore>,
    claimer: Arc<ItemClaimer>,
    writer: Arc<ItemWriter>,
    leases: GraphbanLeases,
    reviews: GraphbanReviews,
    relay: AbortHandle,
}

impl GraphbanSource {
    /// Resumes the seats, tokens and relay port of an earlier run of the same wave.
    pub async fn open_source(
        server: GraphbanServer,
        database: &Database,
        options: GraphbanOptions,
    ) -> Result<Arc<Self>> {
        let GraphbanOptions { wave, prd, seats: provided_seats, can_mint_seats, secrets } = options;
        let scope = compute_digest([server.url().as_str(), server.project(), &wave]);
        let (server, seats) = (Arc::new(server), Arc::new(SeatStore::load_seats(database, scope).await?));
        let agents = Arc::new(AgentPool::new(server.clone(), seats.clone(), wave, prd.clone(), provided_seats));
        if can_mint_seats {
            agents.register_planner().await?;
        } else {
            seats.update_pool(|pool| pool.planner_id = None).await?;
        }
        let claimer = Arc::new(ItemClaimer::new(server.clone()));
        let reservations = Arc::new(Reservations::new(server.clone(), claimer.clone(), prd.clone()));
        let writer = Arc::new(ItemWriter::new(server.clone(), seats.clone(), reservations.clone(), secrets));
        let allocator =
            Arc::new(SeatAllocator::new(server.clone(), seats.clone(), agents.clone(), claimer.clone(), reservations));
        let leases = GraphbanLeases::new(server.clone(), seats.clone(), agents, allocator.clone(), writer.clone());
        let reviews = GraphbanReviews::new(server.clone(), seats.clone(), allocator, writer.clone());
        let relay = start_relay(seats.clone(), RelayTools::new(server.clone(), seats.clone(), writer.clone())).await?;
        Ok(Arc::new(Self { server, prd, seats, claimer, writer, leases, reviews, relay }))
    }
}

#[async_trait]
impl ItemSource for GraphbanSource {
    async fn list_items(&self) -> Result<ItemListing> {
        let (server, prd) = (&self.server, self.prd.as_deref());
        let own_ids = self.seats.list_agents().into_iter().map(|agent| agent.id).collect();
        // On the older server a claim briefly holds other items, which a concurrent listing would report as running.
        let guard = if server.is_new_generation() { None } else { Some(self.claimer.lock_claims().await) };
        let mut listing = server.list_items(prd, &own_ids).await?;
        drop(guard);
        // Unbound seats claim with `claim_cluster`, so items must start in its order.
        if server.is_new_generation() && (self.leases.count_provided_seats().1 > 0 || !server.has_bound_seats()) {
            let clusters = fetch_clusters(server, prd).await?;
            prioritize_by_cluster(listing.items.iter_mut().map(Arc::make_mut), &clusters);
        }
        self.claimer.record_listing(&listing.items);
        Ok(listing)
    }

    async fn get_item_details(&self, item: &Arc<Item>) -> Result<ItemDetails> {
        self.server.get_item_details(item).await
    }

    /// The sign-off has already marked the item done.
    async fn mark_done(&self, _keys: &BTreeSet<ItemKey>) -> Result<()> {
        Ok(())
    }

    async fn report_parked(&self, item: &Item, reason: &ParkReason) -> Result<()> {
        let Some(seat) = self.seats.get_seat(&item.id, Step::Build) else { return Ok(()) };
        let note = create_note(format!("gbfleet parked it: {}", truncate_middle(reason.as_str(), 2000)));
        // The note is informational, so a rejection is ignored.
        self.writer.update_item(&item.id, Some(&seat.agent.id), json!({"evidence": [note]})).await.map(drop)
    }

    async fn close_source(&self) -> Result<Vec<(Option<ItemId>, String)>> {
        self.relay.abort();
        Ok(self.leases.release_all_seats().await?.into_iter().map(|text| (None, text)).collect())
    }

    fn lease_service(&self) -> Option<&dyn LeaseService> {
        Some(&self.leases)
    }

    fn review_service(&self) -> Option<&dyn ReviewService> {
        Some(&self.reviews)
    }
}
