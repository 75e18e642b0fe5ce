//! The contract of `ClusterStore`, run against the simulation's tables, SQLite and Postgres.
//!
//! The simulation is evidence about the real ledger only as long as these agree.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc, time::Duration};

use gbfleet::{
    cluster::{
        ClusterStore, DatabaseUrl, ExpiredMember, MemberConfig, Membership, SharedLedger, SqlMember, SyncRead,
        SyncWrite,
    },
    model::{BudgetUsage, Error, ErrorKind, ItemCommand, ItemKey, ItemRecord, LandingLockState, Result, Sha},
};
use jiff::Timestamp;

use super::fake_tables::FakeTables;
use crate::{harness::create_key, rng::Rng, support::postgres::Postgres};

const LONG_LEASE: Duration = Duration::from_secs(3600);
/// [`wait_for_expiry`] outlasts it.
const SHORT_LEASE: Duration = Duration::from_millis(1);

/// One wave in an empty ledger.
trait Backend {
    type Store: ClusterStore;
    async fn join_with(&self, config: MemberConfig) -> Self::Store;
    /// Returns whether `command` was accepted.
    async fn apply_command(&self, key: &ItemKey, command: &ItemCommand) -> bool;

    async fn join_wave(&self, machine: &str, lease: Duration) -> Self::Store {
        self.join_with(MemberConfig { machine: machine.into(), checkout_id: machine.into(), round: None, lease }).await
    }
}

#[derive(Clone, Default)]
struct MemoryBackend(Rc<RefCell<FakeTables>>);

struct MemoryStore(MemoryBackend, Membership);

fn get_time_ms() -> u64 {
    Timestamp::now().as_millisecond() as u64
}

impl Backend for MemoryBackend {
    type Store = MemoryStore;

    async fn join_with(&self, config: MemberConfig) -> MemoryStore {
        MemoryStore(self.clone(), self.0.borrow_mut().join_wave(get_time_ms(), config))
    }

    async fn apply_command(&self, key: &ItemKey, command: &ItemCommand) -> bool {
        self.0.borrow_mut().apply_item_command(get_time_ms(), key, command).is_ok()
    }
}

impl MemoryStore {
    fn run_statement<T>(&self, statement: impl FnOnce(&mut FakeTables, usize) -> Option<T>) -> Result<T> {
        let reply = statement(&mut self.0.0.borrow_mut(), self.1.run_id as usize);
        reply.ok_or_else(|| Error::from_message(ErrorKind::Unreachable, "lease lost"))
    }
}

impl ClusterStore for MemoryStore {
    fn membership(&self) -> &Membership {
        &self.1
    }

    fn is_stopping(&self) -> bool {
        false
    }

    async fn renew_lease(&self, pushing_from: Option<&Sha>) -> Result<()> {
        self.run_statement(|tables, run| tables.renew_lease(get_time_ms(), run, pushing_from))
    }

    async fn sync_claims(&self, write: &SyncWrite) -> Result<SyncRead> {
        self.run_statement(|tables, run| tables.sync_claims(get_time_ms(), run, write))
    }

    async fn revoke_expired_leases(&self) -> Result<Vec<ExpiredMember>> {
        self.run_statement(|tables, run| Some(tables.revoke_expired_leases(get_time_ms(), run)))
    }

    async fn remove_expired_member(&self, member: &ExpiredMember) -> Result<()> {
        self.run_statement(|tables, _| Some(tables.deactivate_member(member.run_id as usize))).map(drop)
    }

    async fn leave_wave(&self) -> Result<bool> {
        self.run_statement(|tables, run| Some(tables.deactivate_member(run)))
    }
}

impl Backend for SharedLedger {
    type Store = SqlMember;

    async fn join_with(&self, config: MemberConfig) -> SqlMember {
        SqlMember::join_wave(self.clone(), config).await.unwrap()
    }

    async fn apply_command(&self, key: &ItemKey, command: &ItemCommand) -> bool {
        self.apply_item_command(key, command).await.unwrap().is_ok()
    }
}

async fn open_ledger(url: &str, wave: &str) -> SharedLedger {
    SharedLedger::open_writable(&DatabaseUrl::parse_url(url).unwrap(), format!("repo/{wave}"), LONG_LEASE)
        .await
        .unwrap()
}

fn format_sqlite_url(directory: &tempfile::TempDir) -> String {
    format!("sqlite:{}", directory.path().join("ledger.db").display())
}

/// Defines a module for each case, with one test for each backend.
macro_rules! contract_tests {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use super::*;

            #[tokio::test]
            async fn memory() {
                $case(MemoryBackend::default()).await;
            }

            #[tokio::test]
            async fn sqlite() {
                let directory = tempfile::tempdir().unwrap();
                $case(open_ledger(&format_sqlite_url(&directory), "wave").await).await;
            }

            #[tokio::test]
            #[ignore = "needs Postgres"]
            async fn postgres() {
                let server = Postgres::new();
                $case(open_ledger(&server.format_url(), "wave").await).await;
            }
        }
    )*};
}

contract_tests!(
    claim_is_granted_to_one_member,
    repeated_sync_keeps_its_grant,
    claim_on_an_unread_record_is_rejected,
    record_of_a_held_item_is_written_only_by_its_holder,
    landing_lock_is_granted_in_request_order,
    usage_is_summed_within_a_round,
    expired_lease_is_valid_until_revoked,
    revoked_member_cannot_write,
    claims_stay_held_until_the_expired_member_is_removed,
    restarted_clone_inherits_its_claims,
    leaving_reports_the_last_member,
    command_is_rejected_for_a_held_item,
    command_revokes_an_expired_holder,
);

async fn wait_for_expiry() {
    tokio::time::sleep(5 * SHORT_LEASE).await;
}

fn create_claim(seen_version: i64) -> SyncWrite {
    SyncWrite { seen_version, claims: [create_key(0)].into(), ..SyncWrite::default() }
}

/// Releases item 0 with `attempts` in its record.
fn create_release(attempts: u32) -> SyncWrite {
    let records = [(create_key(0), ItemRecord { attempts, ..ItemRecord::default() })].into();
    SyncWrite { records, releases: [create_key(0)].into(), ..SyncWrite::default() }
}

fn create_say_command() -> ItemCommand {
    ItemCommand::Say { message: "blue".into(), is_immediate: false }
}

async fn read_changes(member: &impl ClusterStore) -> SyncRead {
    member.sync_claims(&SyncWrite::default()).await.unwrap()
}

/// Returns whether item 0 was granted.
async fn claim_item(member: &impl ClusterStore, seen_version: i64) -> bool {
    member.sync_claims(&create_claim(seen_version)).await.unwrap().granted.contains(&create_key(0))
}

/// Returns a live member, and one that holds item 0 with an expired lease.
async fn join_with_expired_holder<B: Backend>(backend: &B) -> (B::Store, B::Store) {
    let (live, expired) = (backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", SHORT_LEASE).await);
    assert!(claim_item(&expired, 0).await);
    expired.renew_lease(Some(&"parent".into())).await.unwrap();
    wait_for_expiry().await;
    (live, expired)
}

async fn claim_is_granted_to_one_member(backend: impl Backend) {
    let (first, second) = (backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", LONG_LEASE).await);
    assert!(claim_item(&first, 0).await);
    // The rejected row is returned even if the member has read it before.
    let read = second.sync_claims(&create_claim(read_changes(&second).await.seen_version)).await.unwrap();
    let row = &read.rows[&create_key(0)];
    assert_eq!((read.granted.len(), row.is_held, &*row.machine), (0, true, "a"));
}

async fn repeated_sync_keeps_its_grant(backend: impl Backend) {
    let member = backend.join_wave("a", LONG_LEASE).await;
    assert_eq!([claim_item(&member, 0).await, claim_item(&member, 0).await], [true, true]);
}

async fn claim_on_an_unread_record_is_rejected(backend: impl Backend) {
    let (first, second) = (backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", LONG_LEASE).await);
    assert!(claim_item(&first, 0).await);
    first.sync_claims(&create_release(2)).await.unwrap();
    let read = second.sync_claims(&create_claim(0)).await.unwrap();
    let row = &read.rows[&create_key(0)];
    assert_eq!((read.granted.len(), row.is_held, row.record.attempts), (0, false, 2));
    assert!(claim_item(&second, read.seen_version).await);
}

async fn record_of_a_held_item_is_written_only_by_its_holder(backend: impl Backend) {
    let (holder, other) = (backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", LONG_LEASE).await);
    assert!(claim_item(&holder, 0).await);
    other.sync_claims(&SyncWrite { seen_version: i64::MAX, ..create_release(2) }).await.unwrap();
    let row = &read_changes(&other).await.rows[&create_key(0)];
    assert_eq!((row.is_held, row.record.attempts), (true, 0));
}

async fn landing_lock_is_granted_in_request_order(backend: impl Backend) {
    let members = [backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", LONG_LEASE).await];
    let set_lock = async |index: usize, landing_lock| {
        members[index].sync_claims(&SyncWrite { landing_lock, ..SyncWrite::default() }).await.unwrap().has_lowest_ticket
    };
    let (requested, released) = (Some(LandingLockState::Requested), Some(LandingLockState::Released));
    assert_eq!([set_lock(1, requested).await, set_lock(0, requested).await], [true, false]);
    // A second request moves to the back of the queue.
    assert_eq!([set_lock(1, requested).await, set_lock(0, None).await], [false, true]);
    assert_eq!([set_lock(0, released).await, set_lock(1, None).await], [false, true]);
}

async fn usage_is_summed_within_a_round(backend: impl Backend) {
    let reader = backend.join_wave("a", LONG_LEASE).await;
    let other_round =
        MemberConfig { round: Some("other".into()), checkout_id: "c".into(), ..reader.membership().config.clone() };
    let peers = [backend.join_wave("b", LONG_LEASE).await, backend.join_with(other_round).await];
    let usage = BudgetUsage { spent_tokens: 100, running_tokens: 20, reserved_tokens: 3, item_count: 1, job_count: 1 };
    for peer in &peers {
        peer.sync_claims(&SyncWrite { usage: Some(usage), ..SyncWrite::default() }).await.unwrap();
    }
    assert_eq!(read_changes(&reader).await.peer_usage, usage);
    peers[0].leave_wave().await.unwrap();
    let expected = BudgetUsage { spent_tokens: 100, running_tokens: 23, ..BudgetUsage::default() };
    assert_eq!(read_changes(&reader).await.peer_usage, expected);
}

async fn expired_lease_is_valid_until_revoked(backend: impl Backend) {
    let (live, expired) = join_with_expired_holder(&backend).await;
    assert!(read_changes(&live).await.has_expired_peer);
    assert!(claim_item(&expired, 0).await);
    assert_eq!(expired.renew_lease(None).await, Ok(()));
}

async fn revoked_member_cannot_write(backend: impl Backend) {
    let (live, expired) = join_with_expired_holder(&backend).await;
    live.revoke_expired_leases().await.unwrap();
    assert_eq!(expired.renew_lease(None).await.unwrap_err().kind, ErrorKind::Unreachable);
    assert_eq!(expired.sync_claims(&create_release(2)).await.unwrap_err().kind, ErrorKind::Unreachable);
    assert_eq!(read_changes(&live).await.rows[&create_key(0)].record.attempts, 0);
}

async fn claims_stay_held_until_the_expired_member_is_removed(backend: impl Backend) {
    let (live, expired) = join_with_expired_holder(&backend).await;
    let expected =
        ExpiredMember { run_id: expired.membership().run_id, machine: "b".into(), pushing_from: Some("parent".into()) };
    assert_eq!(live.revoke_expired_leases().await.unwrap(), std::slice::from_ref(&expected));
    assert!(read_changes(&live).await.rows[&create_key(0)].is_held);
    live.remove_expired_member(&expected).await.unwrap();
    let read = read_changes(&live).await;
    assert_eq!((read.rows[&create_key(0)].is_held, read.peer_count, read.has_expired_peer), (false, 0, false));
}

async fn restarted_clone_inherits_its_claims(backend: impl Backend) {
    let previous = backend.join_wave("a", LONG_LEASE).await;
    assert!(claim_item(&previous, 0).await);
    let current = backend.join_wave("a", LONG_LEASE).await;
    assert_eq!(read_changes(&current).await.inherited, [create_key(0)].into());
    assert_eq!(current.membership().round, previous.membership().round);
    assert!(previous.renew_lease(None).await.is_err());
}

async fn leaving_reports_the_last_member(backend: impl Backend) {
    let (first, second) = (backend.join_wave("a", LONG_LEASE).await, backend.join_wave("b", LONG_LEASE).await);
    assert_eq!([first.leave_wave().await, second.leave_wave().await], [Ok(false), Ok(true)]);
}

async fn command_is_rejected_for_a_held_item(backend: impl Backend) {
    assert!(claim_item(&backend.join_wave("a", LONG_LEASE).await, 0).await);
    assert!(!backend.apply_command(&create_key(0), &create_say_command()).await);
}

async fn command_revokes_an_expired_holder(backend: impl Backend) {
    let (_, expired) = join_with_expired_holder(&backend).await;
    assert!(backend.apply_command(&create_key(0), &create_say_command()).await);
    assert!(expired.renew_lease(None).await.is_err());
}

#[tokio::test]
async fn sqlite_matches_memory_on_random_operations() {
    let directory = tempfile::tempdir().unwrap();
    compare_with_memory(&format_sqlite_url(&directory)).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn postgres_matches_memory_on_random_operations() {
    compare_with_memory(&Postgres::new().format_url()).await;
}

async fn compare_with_memory(url: &str) {
    for seed in 0..20 {
        let expected = run_random_operations(MemoryBackend::default(), seed).await;
        let ledger = open_ledger(url, &format!("wave{seed}")).await;
        let actual = run_random_operations(ledger.clone(), seed).await;
        ledger.database().close_pool().await;
        for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(actual, expected, "seed {seed}, step {step}");
        }
    }
}

/// Returns each operation's result, without the run ids and error messages that differ between backends.
async fn run_random_operations(backend: impl Backend, seed: u64) -> Vec<String> {
    let (rng, mut members, mut results) = (&mut Rng(seed), Vec::new(), Vec::new());
    for _ in 0..60 {
        if members.is_empty() || rng.draw_bool(120) {
            let machine = rng.choose_from(&["a", "b", "c", "d"]).to_owned();
            let (round, lease) =
                (rng.draw_bool(200).then(|| "named".into()), rng.choose_from(&[LONG_LEASE, LONG_LEASE, SHORT_LEASE]));
            let member = backend.join_with(MemberConfig { checkout_id: machine.clone(), machine, round, lease }).await;
            results.push(format!("join {}", member.membership().round));
            members.push((member, 0));
            wait_for_expiry().await;
        }
        // Older members are usually revoked, so the newest three act.
        let index = members.len() - 1 - rng.draw_index(members.len().min(3));
        let (member, seen_version) = &mut members[index];
        results.push(match rng.draw_index(20) {
            0 => format!("leave {:?}", member.leave_wave().await.ok()),
            1 | 2 => {
                let pushing_from = rng.draw_bool(500).then(|| Sha(rng.draw_index(9).to_string()));
                let result = member.renew_lease(pushing_from.as_ref()).await;
                wait_for_expiry().await;
                format!("renew {}", result.is_ok())
            }
            3 | 4 => {
                let mut expired = member.revoke_expired_leases().await.unwrap();
                expired.sort_by_key(|peer| peer.run_id);
                for peer in expired.iter().filter(|_| rng.draw_bool(700)) {
                    member.remove_expired_member(peer).await.unwrap();
                }
                format!("revoke {:?}", Vec::from_iter(expired.iter().map(|peer| (&peer.machine, &peer.pushing_from))))
            }
            5 | 6 => {
                let command = rng.choose_from(&[create_say_command(), ItemCommand::Retry]);
                format!("command {}", backend.apply_command(&create_key(rng.draw_index(3)), &command).await)
            }
            _ => {
                let write = generate_write(rng, *seen_version);
                let read = member.sync_claims(&write).await.ok();
                // Otherwise the reply counts as lost.
                *seen_version =
                    read.as_ref().filter(|_| rng.draw_bool(800)).map_or(*seen_version, |read| read.seen_version);
                format!("{write:?} {read:?}")
            }
        });
    }
    results
}

fn generate_write(rng: &mut Rng, seen_version: i64) -> SyncWrite {
    let mut draw_keys = || -> BTreeSet<ItemKey> { (0..3).filter(|_| rng.draw_bool(200)).map(create_key).collect() };
    let (claims, releases, changed) = (draw_keys(), draw_keys(), draw_keys());
    let mut draw_count = || rng.draw_range(0, 99);
    let records =
        releases.union(&changed).map(|key| (key.clone(), ItemRecord { tokens: draw_count(), ..ItemRecord::default() }));
    let records = records.collect();
    let [spent_tokens, running_tokens, reserved_tokens, item_count, job_count] = std::array::from_fn(|_| draw_count());
    let (item_count, job_count) = (item_count as usize, job_count as usize);
    let usage = rng.draw_bool(400).then_some(BudgetUsage {
        spent_tokens,
        running_tokens,
        reserved_tokens,
        item_count,
        job_count,
    });
    let landing_lock =
        rng.choose_from(&[None, None, Some(LandingLockState::Requested), Some(LandingLockState::Released)]);
    SyncWrite { seen_version, claims, records, releases, usage, landing_lock }
}
