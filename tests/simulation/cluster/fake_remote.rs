//! `GitRemote` on the in-memory git, with latency, outages and lost replies.

use std::collections::BTreeMap;

use gbfleet::{
    cluster::{GitRemote, NoticeSink},
    model::{Error, ErrorKind, Item, ItemBranch, ItemKey, Result, Sha},
    repo::{Checkpoint, ReceivedBranch, RemoteAdvance},
};

use super::{executor::SupervisorProcess, fake_git::format_branch_name, world::ClusterWorld};

impl SupervisorProcess {
    /// Passes the index of this process's machine to `action`.
    fn with_machine<T>(&self, action: impl FnOnce(&mut ClusterWorld, usize) -> T) -> T {
        self.with_world(|world| action(world, world.runs[self.run].machine))
    }

    pub async fn call_remote<T>(&self, request: impl FnOnce(&mut ClusterWorld, usize) -> T) -> Result<T> {
        self.simulate_latency().await;
        let reply = self.with_machine(|world, machine| {
            let is_reachable = world.now >= world.machines[machine].remote_outage_end;
            world.runs[self.run].history.has_seen_remote_outage |= !is_reachable;
            is_reachable.then(|| request(world, machine))
        });
        self.simulate_latency().await;
        reply.ok_or_else(|| Error::from_message(ErrorKind::Unreachable, "remote outage"))
    }
}

impl ClusterWorld {
    /// Delivers the pending push of `run`, and returns whether the remote accepted it.
    pub fn receive_push(&mut self, run: usize) -> bool {
        let push = self.runs[run].pending_push.take();
        let Some((from, to)) = push.filter(|(from, _)| from == self.git.get_remote_head()) else { return false };
        self.check_landing(run, &from, &to);
        self.git.move_remote_head(&to);
        true
    }
}

impl GitRemote for SupervisorProcess {
    fn name(&self) -> &str {
        "origin"
    }

    async fn fetch_branches(&self) -> Result<()> {
        self.call_remote(|world, machine| world.git.fetch_branches(machine)).await
    }

    fn find_branch_head(&self, branch: &str) -> Result<Option<Sha>> {
        Ok(self.with_machine(|world, machine| Some(world.git.find_fetched_branch(machine, branch)?.commit.clone())))
    }

    fn follow_wave_branch(&self, tip: &Sha) -> Result<RemoteAdvance> {
        self.with_machine(|ClusterWorld { git, .. }, machine| {
            let head = git.get_fetched_head(machine).clone();
            assert!(git.is_ancestor(tip, &head), "the wave's branch at {head} does not contain the tip {tip}");
            let landings = git.list_landings(Some(tip), &head).into_iter().collect();
            Ok(RemoteAdvance { landings, is_verified: head == *tip || git.is_landing(&head), head })
        })
    }

    fn receive_item_branches(
        &self,
        is_requested: impl Fn(&ItemKey) -> bool,
    ) -> Result<BTreeMap<ItemKey, ReceivedBranch>> {
        self.with_machine(|world, machine| {
            let keys = world.scenario.items.iter().map(|item| &item.key).filter(|key| is_requested(key));
            Ok(keys.filter_map(|key| Some((key.clone(), world.git.receive_branch(machine, key)?))).collect())
        })
    }

    async fn move_wave_branch(&self, from: &Sha, to: &Sha) -> Result<bool> {
        self.with_world(|world| world.runs[self.run].pending_push = Some((from.clone(), to.clone())));
        self.maybe_inject_fault();
        let push_branch = |world: &mut ClusterWorld, machine| {
            let is_accepted = world.receive_push(self.run);
            // The real operation fetches after a rejection.
            if !is_accepted {
                world.git.fetch_branches(machine);
            }
            is_accepted
        };
        let result = self.call_remote(push_branch).await;
        self.with_machine(|world, machine| {
            world.runs[self.run].pending_push = None;
            if world.rng.draw_bool(world.scenario.fault_rates.reply_loss) {
                return Err(Error::from_message(ErrorKind::Unreachable, "reply lost"));
            }
            if result == Ok(true) {
                world.git.record_pushed_head(machine, to);
            }
            result
        })
    }

    async fn push_fence_commit(&self, from: &Sha) -> Result<()> {
        let push_fence = |world: &mut ClusterWorld, machine| {
            world.git.push_fence(from);
            world.git.fetch_branches(machine);
        };
        self.call_remote(push_fence).await
    }

    fn create_checkpoint(&self, _: &Item, branch: &ItemBranch) -> Checkpoint {
        Checkpoint { branch: branch.clone(), message: String::new() }
    }

    async fn push_checkpoint(
        &self,
        Checkpoint { branch, .. }: &Checkpoint,
        onto: Option<&Sha>,
        is_approved: bool,
        _: NoticeSink<'_>,
    ) -> Result<Option<String>> {
        // A backup branch's name contains that of the item's branch, without `gb/`.
        let is_branch_of = |item: &Item| branch.branch.contains(format_branch_name(&item.key).trim_prefix("gb/"));
        let (item, is_sensitive) = self.with_world(|ClusterWorld { scenario, .. }| {
            let item = scenario.items.iter().position(|item| is_branch_of(item)).expect("the branch of an item");
            (item, scenario.sensitive_item == Some(item))
        });
        if is_sensitive && !is_approved {
            return Ok(Some("the change is sensitive".into()));
        }
        self.maybe_inject_fault();
        let push_branch = |world: &mut ClusterWorld, machine| {
            world.git.push_checkpoint(machine, branch, onto).then(|| world.record_checkpoint(self.run, item, branch))
        };
        self.call_remote(push_branch).await?.map(|()| None).ok_or_else(|| Error::internal("not a fast-forward"))
    }
}
