//! The pool of slots, and the recovery of those that an earlier supervisor left assigned.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use tokio::sync::watch;

use crate::{
    child::{KeeperHandle, KeeperSpec, PortRange, StopRequest},
    gc::list_slot_directories,
    model::{InitialState, ItemKey, JobId, Result, Salvage},
    repo::{Repo, Slot, SlotAssignment, SlotConfig},
    sandbox::{Sandbox, SandboxPolicy},
    util::{blocking::run_blocking, mutex::lock_mutex},
};

/// A slot's kind never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SlotKind {
    Agent,
    /// Only setup and verify run in it.
    Check,
}

/// Exclusive use of a slot.
#[derive(Debug)]
pub(crate) struct SlotLease {
    slot: Slot,
    kind: SlotKind,
    ports: Option<PortRange>,
    /// The slot has unsaved edits or live processes, so it must not be reused.
    is_quarantined: bool,
    /// The item whose build filled the slot's caches.
    item: Option<ItemKey>,
}

impl SlotLease {
    pub fn slot(&self) -> &Slot {
        &self.slot
    }

    pub fn is_check_slot(&self) -> bool {
        self.kind == SlotKind::Check
    }

    pub fn set_quarantined(&mut self, is_quarantined: bool) {
        self.is_quarantined = is_quarantined;
    }

    pub fn reserve_ports(&mut self) -> Result<()> {
        self.ports = Some(PortRange::reserve_ports(self.ports.take())?);
        Ok(())
    }

    /// 0 if no ports are reserved.
    pub fn get_first_port(&self) -> u16 {
        self.ports.as_ref().map_or(0, PortRange::first_port)
    }

    /// Stores `assignment` first, so that the slot is marked as in use before any process runs in it.
    pub fn start_keeper(
        &self,
        assignment: &SlotAssignment,
        spec: &KeeperSpec,
        prompt: &str,
        policy: &SandboxPolicy,
    ) -> Result<KeeperHandle> {
        self.slot.write_assignment(assignment)?;
        KeeperHandle::start_keeper(&assignment.job_directory, spec, prompt, policy)
    }
}

/// The slots of the jobs that have no end in the journal.
pub(super) type OrphanedJobs = BTreeMap<JobId, (SlotLease, SlotAssignment)>;

#[derive(Debug)]
pub(crate) struct SlotPool {
    workspace: PathBuf,
    repo: Repo,
    git_policy: SandboxPolicy,
    state: Mutex<SlotPoolState>,
}

#[derive(Debug, Default)]
struct SlotPoolState {
    /// The most recently used slot is last.
    idle: Vec<SlotLease>,
    last_number: usize,
}

impl SlotPool {
    pub fn new(workspace: PathBuf, repo: &Repo, sandbox: &Sandbox) -> Self {
        Self { workspace, repo: repo.clone(), git_policy: sandbox.base_policy().clone(), state: Mutex::default() }
    }

    pub(super) fn workspace(&self) -> &Path {
        &self.workspace
    }

    fn get_slots_directory(&self) -> PathBuf {
        self.workspace.join("slots")
    }

    fn lock_state(&self) -> MutexGuard<'_, SlotPoolState> {
        lock_mutex(&self.state)
    }

    fn create_lease(&self, directory: PathBuf) -> SlotLease {
        let slot = Slot::new(directory, &self.repo, &self.git_policy);
        let kind = if slot.is_check_slot() { SlotKind::Check } else { SlotKind::Agent };
        SlotLease { slot, kind, ports: None, is_quarantined: false, item: None }
    }

    /// The idle slot of `kind` with the warmest caches for `item`, or a new slot.
    pub(super) fn acquire_slot(&self, kind: SlotKind, item: Option<&ItemKey>) -> SlotLease {
        let mut state = self.lock_state();
        let is_warm = |lease: &SlotLease| match kind {
            SlotKind::Agent => item.is_some() && lease.item.as_ref() == item,
            SlotKind::Check => lease.slot.has_cache_snapshot(),
        };
        let idle = state.idle.iter().enumerate().filter(|(_, lease)| lease.kind == kind);
        let lease = match idle.max_by_key(|(_, lease)| is_warm(lease)).map(|(index, _)| index) {
            Some(index) => state.idle.remove(index),
            None => {
                state.last_number += 1;
                self.create_lease(self.get_slots_directory().join(state.last_number.to_string()))
            }
        };
        SlotLease { item: item.cloned(), kind, ..lease }
    }

    /// An agent's slot must be released only after the journal has the end of its job.
    pub(super) fn release_slot(&self, lease: SlotLease) {
        let directory = lease.slot.directory();
        if lease.is_quarantined || lease.slot.clear_assignment().is_err() {
            return tracing::debug!(slot = %directory.display(), lease.is_quarantined, "slot is not reused");
        }
        if directory.starts_with(self.get_slots_directory()) {
            let mut state = self.lock_state();
            // The number of a slot that was never created is free for either kind.
            if directory.ends_with(state.last_number.to_string()) && !directory.exists() {
                state.last_number -= 1;
            } else {
                state.idle.push(lease);
            }
        }
    }

    /// Keeps `2 * worker_count` idle slots for their caches, at most half of them check slots, and removes the rest.
    pub(super) fn trim_idle_slots(&self, worker_count: usize, config: &SlotConfig) -> Result<()> {
        let (state, mut kept_count) = (self.lock_state(), 0);
        for (kind, max_count) in [(SlotKind::Check, worker_count), (SlotKind::Agent, 2 * worker_count)] {
            for lease in state.idle.iter().rev().filter(|lease| lease.kind == kind) {
                if kept_count < max_count {
                    lease.slot.release_resources(config)?;
                    kept_count += 1;
                } else {
                    lease.slot.remove_directory()?;
                }
            }
        }
        Ok(())
    }

    /// Returns the slots in `workspaces` that belong to open jobs. Each other slot is salvaged if it is assigned, and
    /// then becomes idle.
    pub async fn recover_slots(
        &self,
        workspaces: &[PathBuf],
        initial_state: &mut InitialState,
        notices: &mut Vec<String>,
    ) -> OrphanedJobs {
        let mut slots: Vec<_> = workspaces.iter().flat_map(|workspace| list_slot_directories(workspace)).collect();
        slots.sort_by(|a, b| b.cmp(a));
        let mut orphaned_jobs = OrphanedJobs::new();
        for (number, directory) in slots {
            if directory.starts_with(self.get_slots_directory()) {
                let mut state = self.lock_state();
                state.last_number = state.last_number.max(number);
            }
            let mut lease = self.create_lease(directory);
            if let Some(assignment) = lease.slot.read_assignment() {
                if let Some(job) = assignment.job.filter(|&job| initial_state.open_jobs.iter().any(|it| it.job == job))
                {
                    orphaned_jobs.insert(job, (lease, assignment));
                    continue;
                }
                match stop_and_salvage_slot(&lease.slot, &assignment).await {
                    Ok(salvage) => notices.extend(
                        salvage
                            .branch
                            .map(|it| format!("unsaved work of an earlier wave was salvaged to {}", it.branch)),
                    ),
                    Err(error) => {
                        lease.is_quarantined = true;
                        notices.push(format!(
                            "salvaging {} failed, so it is left unchanged: {error}",
                            lease.slot.tree().display()
                        ));
                        initial_state.unsaved.extend(assignment.start.map(|start| (start.key().clone(), error)));
                    }
                }
            } else if lease.slot.is_assigned() {
                lease.is_quarantined = true;
                notices.push(format!("{} may hold unsaved work, so it is left unchanged", lease.slot.tree().display()));
            }
            self.release_slot(lease);
        }
        orphaned_jobs
    }
}

/// Stops the processes in a slot that belongs to no open job, and saves its edits.
async fn stop_and_salvage_slot(slot: &Slot, assignment: &SlotAssignment) -> Result<Salvage> {
    let keeper = KeeperHandle::from_job_directory(&assignment.job_directory);
    let (_sender, stop_request) = watch::channel(StopRequest::Stop);
    keeper.follow_job(stop_request, drop).await?;
    run_blocking(|| {
        let _unused_exit = keeper.collect_exit(|_| None)?;
        slot.salvage_work(assignment)
    })
}
