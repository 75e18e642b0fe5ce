//! Synchronises a shared wave: reports this supervisor's items, and applies what the others have done.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    model::{
        BudgetUsage, ClaimRelease, ClaimState, ControlCommand, Effect, Hold, HoldKind, Item, ItemBranch, ItemCommand,
        ItemKey, ItemRecord, Landing, Reach, Result, SyncRequest, SyncResponse,
    },
    wave::{
        Wave,
        attempts::{AttemptStage, Interruption},
        cluster::{ClusterState, PendingCommand, SyncDemand, SyncPlan},
        item_index::ItemIndex,
    },
};

impl Wave {
    pub(super) fn join_cluster(&mut self, response: SyncResponse) {
        let (mut claimed_items, mut orphaned_claims) = (BTreeSet::new(), Vec::new());
        for key in &response.inherited {
            if let Some(index) = self.items.find_index(key) {
                claimed_items.insert(index);
                continue;
            }
            let mut record = self.items.find_unmatched_record(key).cloned().unwrap_or_default();
            record.discard_unpublished_build();
            let item = Arc::new(Item::new("".into(), key.clone(), String::new()));
            orphaned_claims.push(ClaimRelease { item, record, item_branch: None });
        }
        let cluster = self.cluster.insert(ClusterState::new(response.round.clone(), claimed_items, orphaned_claims));
        // Send local records that the shared ledger lacks, such as that of an item parked before the wave was shared.
        for (index, entry) in self.items.iter().filter(|(_, entry)| *entry.record() != ItemRecord::default()) {
            if entry.record().landed.is_none() && !response.claim_states.contains_key(&entry.item().key) {
                cluster.mark_for_sync(index);
            }
        }
        self.apply_cluster_update(response);
    }

    /// Whether this supervisor has the claim on `index`. Always true if the wave is not shared.
    pub(super) fn holds_claim(&self, index: ItemIndex) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.claimed_items().contains(&index))
    }

    /// The hold that rejects `command` because the item's build is in another clone. Only `say` builds it again here.
    pub(super) fn find_remote_build_hold(&self, index: ItemIndex, command: &ItemCommand) -> Option<&Hold> {
        let entry = &self.items[index];
        let is_remote_build =
            self.cluster.is_some() && entry.has_hold(HoldKind::AwaitingApproval) && entry.is_build_missing();
        entry.wave_hold().filter(|_| is_remote_build && !matches!(command, ItemCommand::Say { .. }))
    }

    /// Whether `command` must claim the item first. Without the claim, another supervisor could overwrite the changed
    /// record.
    pub(super) fn needs_claim_for_command(&self, key: &ItemKey, command: &ItemCommand) -> bool {
        let is_unclaimed = |index: ItemIndex| {
            let entry = &self.items[index];
            let is_rejected = entry.remote_owner().is_some()
                || entry.landing().is_some()
                || self.find_remote_build_hold(index, command).is_some();
            !self.holds_claim(index) && !is_rejected
        };
        self.cluster.is_some() && self.items.find_index(key).is_none_or(is_unclaimed)
    }

    pub(super) fn claim_for_command(&mut self, request_id: String, key: &ItemKey, command: ItemCommand) {
        let cluster = self.cluster.as_mut().filter(|cluster| !cluster.is_disconnected() && self.lifecycle.is_working());
        let reason = match (cluster, self.items.find_index(key)) {
            (Some(cluster), Some(index)) => {
                return cluster.defer_command(PendingCommand { request_id, index, command });
            }
            (Some(_), None) => "is not in this machine's backlog; run the command on a machine that has it",
            (None, _) => "is in a wave that is ending on this machine; repeat the command after it ends",
        };
        self.context.emit_effect(Effect::Reply { request_id, reply: Err(reason.into()) });
    }

    /// Whether an idle wave keeps running because another supervisor may release an item, land a prerequisite, or leave
    /// reserved tokens unspent.
    pub(super) fn should_wait_for_peers(&self, next_ready: Option<ItemIndex>) -> bool {
        if self.cluster.is_none() {
            return false;
        }
        let peers_have_claims =
            self.items.iter_entries().any(|entry| entry.remote_owner().is_some() && entry.is_in_scope(&self.config));
        next_ready.and_then(|index| self.find_start_blocker(index)).map_or(peers_have_claims, |blocker| {
            blocker.should_wait_for_peers(self.budget.peer_usage().item_count > 0, peers_have_claims)
        })
    }

    fn list_claiming_items(&self) -> Vec<ItemIndex> {
        let claiming = self.attempts.iter().filter(|(_, attempt)| matches!(attempt.stage(), AttemptStage::Claiming));
        claiming.map(|(index, _)| index).collect()
    }

    pub(super) fn sync_cluster_if_due(&mut self) {
        let Some(cluster) = &self.cluster else { return };
        let running_tokens = self.jobs.sum_counted_tokens();
        let demand = SyncDemand {
            usage: BudgetUsage {
                spent_tokens: self.budget.own_tokens().saturating_sub(running_tokens),
                running_tokens,
                reserved_tokens: self.sum_reserved_tokens(),
                item_count: self.attempts.count_working(),
                job_count: self.jobs.len(),
            },
            claims: self.list_claiming_items(),
            releases: cluster.claimed_items().iter().copied().filter(|&index| !self.attempts.contains(index)).collect(),
            needs_landing_lock: !self.attempts.queue().is_empty(),
            has_free_worker: self.count_free_workers() > 0,
        };
        if let Some(plan) = self.cluster.as_mut().and_then(|cluster| cluster.plan_sync(demand, &mut self.context)) {
            let request = self.build_sync_request(plan);
            self.context.emit_effect(Effect::SyncCluster(request));
        }
    }

    fn build_sync_request(&mut self, plan: SyncPlan) -> SyncRequest {
        let SyncPlan { mut request, claims, releases, changed_items } = plan;
        let round = self.cluster.as_ref().map(ClusterState::round);
        for &index in releases.iter().chain(&changed_items) {
            let entry = &mut self.items[index];
            // Skip items stopped by a local backlog edit (closed, or changed to deploy): `stopped_in_round` would hold
            // them on every machine, even after the edit is undone.
            if entry.is_open() && entry.item().reach != Reach::Deploy {
                entry.record_mut().stopped_in_round = round.filter(|_| entry.is_stopped_by_user()).cloned();
            }
        }
        for index in releases {
            let entry = &mut self.items[index];
            entry.set_locally_owned(false);
            let (item, record) = (Arc::clone(entry.item()), entry.record().clone());
            let item_branch = entry.branch().filter(|_| entry.landing().is_none()).cloned();
            request.releases.push(ClaimRelease { item, record, item_branch });
        }
        for index in changed_items.into_iter().filter(|&index| self.items[index].remote_owner().is_none()) {
            let mut record = self.items[index].record().clone();
            // A claimed item's build is not pushed yet, so the shared record must not have its `completed_build`.
            if self.holds_claim(index) {
                record.discard_unpublished_build();
            }
            request.records.insert(self.items[index].item().key.clone(), record);
        }
        request.claims = claims.into_iter().map(|index| self.items[index].item().key.clone()).collect();
        request
    }

    pub(super) fn handle_sync_result(&mut self, result: Result<SyncResponse>) {
        let Some(cluster) = &mut self.cluster else { return };
        result.as_ref().err().into_iter().for_each(|_| cluster.mark_disconnected());
        let response = result.unwrap_or_else(|error| {
            self.abort_wave(&error);
            SyncResponse { peer_usage: self.budget.peer_usage(), ..SyncResponse::default() }
        });
        let reported_keys = response.claim_states.keys().chain(response.landings.keys());
        let mut changed: BTreeSet<ItemIndex> = reported_keys.filter_map(|key| self.items.find_index(key)).collect();
        // End every `Claiming` attempt, so that admission runs again on the new state. This includes claims not sent
        // yet.
        for index in self.list_claiming_items() {
            self.apply_interruption(index);
            self.attempts.remove_attempt(index, &mut self.context);
            let holds_claim = self.holds_claim(index);
            self.items[index].set_locally_owned(holds_claim);
            changed.insert(index);
        }
        let Some(cluster) = &mut self.cluster else { return };
        cluster.finish_sync(|index| response.granted.contains(&self.items[index].item().key));
        let commands = cluster.take_pending_commands();
        changed.append(&mut cluster.take_released_items());
        self.apply_cluster_update(response);
        self.reschedule_items(changed);
        self.enforce_hard_budget();
        for PendingCommand { request_id, index, command } in commands {
            let key = self.items[index].item().key.clone();
            self.handle_control_command(request_id, ControlCommand::Item(key, command));
        }
    }

    fn apply_cluster_update(&mut self, response: SyncResponse) {
        self.cluster.iter_mut().for_each(|cluster| cluster.apply_response(&response, self.context.now()));
        self.budget.set_peer_usage(response.peer_usage);
        response.tip.into_iter().for_each(|tip| self.branch.follow_external_move(tip, response.is_tip_unverified));
        response.landings.into_iter().for_each(|(key, landing)| self.apply_remote_landing(key, landing));
        self.apply_claim_states(response.claim_states);
    }

    /// The wave's branch, not the ledger, is the authority on what has landed.
    fn apply_remote_landing(&mut self, key: ItemKey, landing: Landing) {
        let Some(index) = self.items.find_index(&key) else {
            return self.items.get_unmatched_mut(key).landing = Some(landing);
        };
        let entry = &mut self.items[index];
        if landing.satisfies_item(entry.item()) {
            entry.set_remote_landing(landing);
            self.items.push_landed(index);
        } else {
            // The fingerprints differ, and this clone's backlog may be the outdated one, so the item is not built
            // again.
            let reason = "another machine has landed it, with text that differs from this clone's backlog";
            entry.set_hold(Hold::new(HoldKind::ClaimedElsewhere, reason, "pull the backlog, and start a new wave"));
        }
        if self.attempts.is_queued(index) {
            self.release_item(index, None);
        } else {
            self.interrupt_attempts(index, Interruption::Stop);
        }
    }

    /// Applies the claim states that were reported before the backlog had their items.
    pub(super) fn match_new_items_to_claims(&mut self) {
        let claim_states = self.cluster.as_mut().map_or_default(ClusterState::take_unmatched_claims);
        self.apply_claim_states(claim_states);
    }

    fn apply_claim_states(&mut self, claim_states: BTreeMap<ItemKey, ClaimState>) {
        for (key, state) in claim_states {
            match (self.items.find_index(&key), state) {
                (Some(index), ClaimState::Held(machine)) => self.items[index].set_remote_owner(Some(machine)),
                (Some(index), ClaimState::Free { machine, record, item_branch }) => {
                    self.apply_remote_release(index, &machine, *record, item_branch)
                }
                (None, state) => _ = self.cluster.as_mut().map(|cluster| cluster.store_unmatched_claim(key, state)),
            }
        }
    }

    fn apply_remote_release(
        &mut self,
        index: ItemIndex,
        machine: &str,
        record: ItemRecord,
        branch: Option<ItemBranch>,
    ) {
        let entry = &mut self.items[index];
        entry.set_remote_owner(None);
        let previous = entry.record().clone();
        // For the same landing commit, keep the local record: only it tracks whether this clone's backlog has marked
        // the item done.
        let is_same_landing =
            record.landed.as_ref().zip(previous.landed.as_ref()).is_some_and(|(new, old)| new.commit == old.commit);
        if self.attempts.contains(index) || is_same_landing {
            return;
        }
        if record.stopped_in_round.as_ref() == self.cluster.as_ref().map(ClusterState::round) {
            entry.set_hold(Hold::for_user_stop());
        } else {
            entry.clear_hold_if(|hold| hold.kind == HoldKind::StoppedByUser);
        }
        entry.apply_release(machine, record, branch, &self.config);
        if *entry.record() != previous {
            if entry.record().landed.is_some() && previous.landed.is_none() {
                self.budget.record_item_cost(entry.record().tokens);
            }
            self.context.save_record(&entry.item().key, entry.record());
        }
    }
}
