//! The shared ledger's tables in memory. `store_contract` checks that they behave as the SQL does.

use std::collections::{BTreeMap, BTreeSet};

use gbfleet::{
    cluster::{ClaimRow, ExpiredMember, MemberConfig, Membership, SyncRead, SyncWrite},
    model::{BudgetUsage, ControlReply, ItemCommand, ItemKey, ItemRecord, LandingLockState, Sha},
};

struct MemberRow {
    config: MemberConfig,
    round: String,
    is_active: bool,
    /// In milliseconds. 0 once the lease is revoked.
    lease_until: u64,
    ticket: Option<i64>,
    usage: BudgetUsage,
    pushing_from: Option<Sha>,
}

#[derive(Default)]
struct StoredClaim {
    holder: Option<usize>,
    machine: String,
    record: ItemRecord,
    version: i64,
    writer: Option<usize>,
}

/// A run's id is its index in `members`. A method returns `None` if the run's lease is lost.
#[derive(Default)]
pub struct FakeTables {
    version: i64,
    members: Vec<MemberRow>,
    claims: BTreeMap<ItemKey, StoredClaim>,
}

impl FakeTables {
    pub fn find_holder(&self, key: &ItemKey) -> Option<usize> {
        self.claims.get(key)?.holder
    }

    pub fn find_record(&self, key: &ItemKey) -> Option<&ItemRecord> {
        self.claims.get(key).map(|claim| &claim.record)
    }

    pub fn list_records(&self) -> impl Iterator<Item = (&ItemKey, &ItemRecord)> {
        self.claims.iter().map(|(key, claim)| (key, &claim.record))
    }

    pub fn has_parked_item(&self) -> bool {
        self.list_records().any(|(_, record)| record.parked.is_some())
    }

    pub fn is_revoked(&self, run: usize) -> bool {
        self.members[run].lease_until == 0
    }

    pub fn is_active(&self, run: usize) -> bool {
        self.members[run].is_active
    }

    pub fn is_same_round(&self, run: usize, other: usize) -> bool {
        self.members[run].round == self.members[other].round
    }

    /// `get_journaled_spend` returns the tokens that a run's local journal has charged.
    pub fn reconcile_spend(&mut self, checkout_id: &str, get_journaled_spend: impl Fn(usize) -> u64) {
        if let Some(previous) = self.members.iter().rposition(|member| member.config.checkout_id == checkout_id) {
            let usage = &mut self.members[previous].usage;
            usage.spent_tokens = usage.spent_tokens.max(get_journaled_spend(previous));
        }
    }

    pub fn join_wave(&mut self, now: u64, config: MemberConfig) -> Membership {
        self.version += 1;
        let running_member = self.members.iter().rfind(|member| member.is_active && member.lease_until >= now);
        let current_round = running_member.map(|member| member.round.clone());
        let round = config.round.clone().or(current_round).unwrap_or(format!("from {}", self.version));
        let (run, mut usage) = (self.members.len(), BudgetUsage::default());
        let is_previous =
            |member: &MemberRow| member.config.checkout_id == config.checkout_id && member.lease_until > 0;
        if let Some(previous) = self.members.iter().position(is_previous) {
            let member = &mut self.members[previous];
            let BudgetUsage { spent_tokens, running_tokens, reserved_tokens, item_count, job_count } = member.usage;
            (member.lease_until, member.usage) = (0, BudgetUsage { spent_tokens, ..usage });
            usage = BudgetUsage { reserved_tokens: running_tokens + reserved_tokens, item_count, job_count, ..usage };
            self.transfer_claims(previous, Some(run));
        }
        let membership =
            Membership { wave: "repo/wave".into(), run_id: run as i64, round: round.clone(), config: config.clone() };
        let lease_until = now + config.lease.as_millis() as u64;
        self.members.push(MemberRow {
            config,
            round,
            is_active: true,
            lease_until,
            ticket: None,
            usage,
            pushing_from: None,
        });
        membership
    }

    pub fn renew_lease(&mut self, now: u64, run: usize, pushing_from: Option<&Sha>) -> Option<()> {
        let member = Some(&mut self.members[run]).filter(|member| member.lease_until > 0)?;
        member.lease_until = now + member.config.lease.as_millis() as u64;
        member.pushing_from = pushing_from.cloned().or(member.pushing_from.take());
        Some(())
    }

    pub fn revoke_expired_leases(&mut self, now: u64, run: usize) -> Vec<ExpiredMember> {
        let mut expired = Vec::new();
        for (index, member) in self.members.iter_mut().enumerate() {
            if index != run && member.is_active && member.lease_until < now {
                member.lease_until = 0;
                let (machine, pushing_from) = (member.config.machine.clone(), member.pushing_from.clone());
                expired.push(ExpiredMember { run_id: index as i64, machine, pushing_from });
            }
        }
        expired
    }

    /// Returns whether no active member remains.
    pub fn deactivate_member(&mut self, run: usize) -> bool {
        self.version += 1;
        let member = &mut self.members[run];
        if std::mem::take(&mut member.is_active) {
            let running_tokens = member.usage.running_tokens + member.usage.reserved_tokens;
            member.usage =
                BudgetUsage { spent_tokens: member.usage.spent_tokens, running_tokens, ..BudgetUsage::default() };
            (member.lease_until, member.ticket) = (0, None);
        }
        self.transfer_claims(run, None);
        !self.members.iter().any(|member| member.is_active)
    }

    fn transfer_claims(&mut self, from: usize, to: Option<usize>) {
        for claim in self.claims.values_mut().filter(|claim| claim.holder == Some(from)) {
            (claim.holder, claim.version, claim.writer) = (to, self.version, None);
        }
    }

    pub fn apply_item_command(&mut self, now: u64, key: &ItemKey, command: &ItemCommand) -> ControlReply {
        let holder = self.find_holder(key);
        if holder.is_some_and(|holder| self.members[holder].lease_until >= now) {
            return Err("is in progress".into());
        }
        let mut record = self.find_record(key).cloned().unwrap_or_default();
        let reply = record.apply_offline_command(command)?;
        holder.into_iter().for_each(|holder| self.members[holder].lease_until = 0);
        self.version += 1;
        let claim = self.claims.entry(key.clone()).or_default();
        (claim.record, claim.version, claim.writer) = (record, self.version, None);
        Ok(reply)
    }

    pub fn sync_claims(&mut self, now: u64, run: usize, write: &SyncWrite) -> Option<SyncRead> {
        let member = &mut self.members[run];
        if !member.is_active || (member.lease_until == 0 && (write.needs_version() || write.usage.is_some())) {
            return None;
        }
        self.version += i64::from(write.needs_version());
        member.usage = write.usage.unwrap_or(member.usage);
        if let Some(lock) = write.landing_lock {
            member.ticket = (lock == LandingLockState::Requested).then_some(self.version);
        }
        let granted = self.write_claims(run, write);
        Some(self.read_changes(now, run, write, granted))
    }

    fn write_claims(&mut self, run: usize, write: &SyncWrite) -> BTreeSet<ItemKey> {
        let mut granted = BTreeSet::new();
        for key in write.records.keys().chain(&write.claims).collect::<BTreeSet<_>>() {
            let (claim, is_claim) = (self.claims.entry(key.clone()).or_default(), write.claims.contains(key));
            let is_unchanged = claim.version <= write.seen_version || claim.writer == Some(run);
            if !claim.holder.map_or(is_unchanged, |holder| holder == run) {
                continue;
            }
            if is_claim || write.releases.contains(key) {
                claim.holder = is_claim.then_some(run);
            }
            write.records.get(key).into_iter().for_each(|record| claim.record = record.clone());
            claim.machine.clone_from(&self.members[run].config.machine);
            (claim.version, claim.writer) = (self.version, Some(run));
            granted.extend(is_claim.then(|| key.clone()));
        }
        granted
    }

    fn read_changes(&self, now: u64, run: usize, write: &SyncWrite, granted: BTreeSet<ItemKey>) -> SyncRead {
        let own = &self.members[run];
        let peers = || self.members.iter().enumerate().filter(|&(index, _)| index != run).map(|(_, peer)| peer);
        let active_peers = || peers().filter(|peer| peer.is_active);
        let is_lowest = |ticket: i64| active_peers().all(|peer| peer.ticket.is_none_or(|other| other > ticket));
        let round_usage = peers().filter(|peer| peer.round == own.round).map(|peer| peer.usage);
        let mut read = SyncRead {
            seen_version: write.seen_version,
            granted,
            peer_usage: round_usage.fold(BudgetUsage::default(), BudgetUsage::saturating_add),
            peer_count: active_peers().count(),
            has_lowest_ticket: own.ticket.is_some_and(is_lowest),
            has_expired_peer: active_peers().any(|peer| peer.lease_until < now),
            ..SyncRead::default()
        };
        for (key, claim) in
            self.claims.iter().filter(|(key, claim)| claim.version > write.seen_version || write.claims.contains(key))
        {
            read.seen_version = read.seen_version.max(claim.version);
            if claim.writer != Some(run) && claim.holder == Some(run) {
                read.inherited.insert(key.clone());
            } else if claim.writer != Some(run) {
                let (machine, record) = (claim.machine.clone(), claim.record.clone());
                read.rows.insert(key.clone(), ClaimRow { is_held: claim.holder.is_some(), machine, record });
            }
        }
        read
    }
}
