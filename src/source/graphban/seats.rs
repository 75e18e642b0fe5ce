//! The seats that a wave holds. They are stored in the ledger, so that a restarted supervisor resumes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{
    ledger::{Database, MetadataKind},
    model::{Error, ItemId, Result, SEAT_TOKEN_PREFIX, ServerOutcome, Sha, Step},
    util::mutex::lock_mutex,
};

/// An agent that has redeemed an enrolment code. The code is not stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RegisteredAgent {
    pub(super) id: String,
    /// The response to `register_agent`. Its `assigned` field describes the claim that a bound seat made.
    pub(super) registration: Value,
    #[serde(rename = "enrolment")]
    pub(super) enrolment_id: Option<String>,
    #[serde(rename = "code_shape")]
    pub(super) placeholder_code: String,
    #[serde(rename = "only_reviews")]
    pub(super) is_review_only: bool,
    /// Set if another planner minted the seat. This wave cannot replace such a seat, so it reuses the agent.
    #[serde(rename = "given")]
    pub(super) provided_code_digest: Option<String>,
    #[serde(rename = "bound")]
    pub(super) bound_item: Option<ItemId>,
}

/// An agent that is assigned to build or review one item.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SeatRecord {
    pub(super) agent: RegisteredAgent,
    pub(super) item: ItemId,
    pub(super) step: Step,
    pub(super) branch: String,
    /// The server's response to the claim, while the lease is held.
    pub(super) claim: Option<Value>,
    /// Set while a job runs. The relay authenticates the job with it.
    #[serde(rename = "token")]
    pub(super) token_digest: Option<String>,
    /// The commit that the running job started from.
    pub(super) commit: Option<Sha>,
    /// The child has requested a review.
    pub(super) has_finished: bool,
    #[serde(rename = "word")]
    pub(super) outcome: Option<ServerOutcome>,
    /// From the child's review request. It is sent to the server after the work is verified.
    pub(super) evidence: Vec<Value>,
    /// Items that `related_work` returned for the seat's item. The child may read them.
    #[serde(rename = "related")]
    pub(super) related_ids: BTreeSet<String>,
    /// Items that the child created.
    #[serde(rename = "filed")]
    pub(super) created_ids: BTreeSet<String>,
}

impl SeatRecord {
    pub fn to_key(&self) -> SeatKey {
        SeatKey::new(&self.item, self.step)
    }
}

/// The stored state that belongs to no seat.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct SeatPoolRecord {
    /// Only the planner that minted a seat can retire it.
    #[serde(rename = "planner")]
    pub(super) planner_id: Option<String>,
    #[serde(rename = "port")]
    pub(super) relay_port: Option<u16>,
    #[serde(rename = "spare")]
    pub(super) idle_agents: Vec<RegisteredAgent>,
}

/// An item has at most one seat for building and one for reviewing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SeatKey {
    item_id: ItemId,
    is_review: bool,
}

impl SeatKey {
    pub fn new(item_id: &ItemId, step: Step) -> Self {
        Self { item_id: item_id.clone(), is_review: step == Step::Review }
    }
}

/// Every change is written to the ledger before its method returns.
#[derive(Debug)]
pub(super) struct SeatStore {
    database: Database,
    /// A digest of the server, project and wave. It prefixes the names of this store's rows.
    scope: String,
    pool: Mutex<SeatPoolRecord>,
    seats: Mutex<BTreeMap<SeatKey, SeatRecord>>,
}

impl SeatStore {
    pub async fn load_seats(database: &Database, scope: String) -> Result<Self> {
        let (mut pool, mut seats) = (SeatPoolRecord::default(), BTreeMap::new());
        let convert_error = |error| Error::internal(error).with_context("cannot decode a seat in the ledger");
        for (name, json) in database.list_metadata(MetadataKind::Seat).await? {
            match name.strip_prefix(&scope) {
                Some("") => pool = serde_json::from_str(&json).map_err(convert_error)?,
                Some(_) => {
                    let seat: SeatRecord = serde_json::from_str(&json).map_err(convert_error)?;
                    seats.insert(seat.to_key(), seat);
                }
                None => {}
            }
        }
        Ok(Self { database: database.clone(), scope, pool: Mutex::new(pool), seats: Mutex::new(seats) })
    }

    pub fn get_seat(&self, item_id: &ItemId, step: Step) -> Option<SeatRecord> {
        lock_mutex(&self.seats).get(&SeatKey::new(item_id, step)).cloned()
    }

    pub fn filter_seats(&self, predicate: impl Fn(&SeatRecord) -> bool) -> Vec<SeatRecord> {
        lock_mutex(&self.seats).values().filter(|seat| predicate(seat)).cloned().collect()
    }

    pub fn find_by_token(&self, token: &str) -> Option<SeatRecord> {
        let digest = Some(hash_token(token));
        self.filter_seats(|seat| seat.token_digest == digest).pop()
    }

    /// Returns the seated agents, and then the idle ones.
    pub fn list_agents(&self) -> Vec<RegisteredAgent> {
        let seated_agents = lock_mutex(&self.seats).values().map(|seat| seat.agent.clone()).collect();
        [seated_agents, self.get_pool().idle_agents].concat()
    }

    pub async fn insert_seat(&self, seat: SeatRecord) -> Result<()> {
        let key = seat.to_key();
        lock_mutex(&self.seats).insert(key.clone(), seat);
        self.save_seat(&key).await
    }

    /// Does not call `update` if there is no such seat.
    pub async fn update_seat(&self, key: &SeatKey, update: impl FnOnce(&mut SeatRecord)) -> Result<()> {
        lock_mutex(&self.seats).get_mut(key).map(update);
        self.save_seat(key).await
    }

    pub async fn remove_seat(&self, key: &SeatKey) -> Result<()> {
        lock_mutex(&self.seats).remove(key);
        self.save_seat(key).await
    }

    async fn save_seat(&self, key: &SeatKey) -> Result<()> {
        let name = format!("{} {} {}", self.scope, key.is_review, key.item_id);
        let json = lock_mutex(&self.seats).get(key).map(serde_json::to_string);
        match json {
            Some(json) => self.database.set_metadata(MetadataKind::Seat, &name, &json.map_err(Error::internal)?).await,
            None => self.database.delete_metadata(MetadataKind::Seat, &name).await,
        }
    }

    pub fn get_pool(&self) -> SeatPoolRecord {
        lock_mutex(&self.pool).clone()
    }

    pub async fn update_pool<T>(&self, update: impl FnOnce(&mut SeatPoolRecord) -> T) -> Result<T> {
        let result = update(&mut lock_mutex(&self.pool));
        let json = serde_json::to_string(&self.get_pool()).map_err(Error::internal)?;
        self.database.set_metadata(MetadataKind::Seat, &self.scope, &json).await.map(|()| result)
    }

    pub async fn clear_seats(&self) -> Result<()> {
        for seat in self.filter_seats(|_| true) {
            self.remove_seat(&seat.to_key()).await?;
        }
        self.database.delete_metadata(MetadataKind::Seat, &self.scope).await
    }
}

/// Returns a new relay token and its digest.
pub(super) fn generate_token() -> Result<(SecretString, String)> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::internal)?;
    let token = format!("{SEAT_TOKEN_PREFIX}{}", hex::encode(bytes));
    let digest = hash_token(&token);
    Ok((token.into(), digest))
}

pub(super) fn hash_token(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}
