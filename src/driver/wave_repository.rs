//! The git state that effects share: the wave's branch, its base, the remote, and the cluster of a shared wave.

use std::sync::Arc;

use super::remote_services::RemoteServices;
use crate::{
    cluster::ClusterClient,
    model::{Error, Result, Secrets, Sha},
    repo::{Remote, Repo, WaveBranch},
    wave::policy::DeliveryPolicy,
};

pub(super) struct WaveRepository {
    branch: Arc<WaveBranch>,
    services: RemoteServices,
    cluster: Option<Arc<ClusterClient>>,
    delivery: DeliveryPolicy,
}

impl WaveRepository {
    pub fn new(
        branch: Arc<WaveBranch>,
        services: RemoteServices,
        cluster: Option<Arc<ClusterClient>>,
        delivery: DeliveryPolicy,
    ) -> Self {
        Self { branch, services, cluster, delivery }
    }

    pub fn branch(&self) -> &WaveBranch {
        &self.branch
    }

    pub fn repo(&self) -> &Repo {
        self.branch.repo()
    }

    pub fn wave_name(&self) -> &str {
        self.branch.wave()
    }

    pub fn branch_name(&self) -> &str {
        self.branch.branch()
    }

    pub fn base_name(&self) -> &str {
        self.branch.base()
    }

    pub fn secrets(&self) -> &Secrets {
        self.branch.secrets()
    }

    pub fn services(&self) -> &RemoteServices {
        &self.services
    }

    /// `None` unless the wave pushes.
    pub fn remote(&self) -> Option<&Remote> {
        self.services.remote()
    }

    pub fn delivery(&self) -> DeliveryPolicy {
        self.delivery
    }

    /// `None` unless the wave is shared.
    pub fn get_cluster(&self) -> Option<&ClusterClient> {
        self.cluster.as_deref()
    }

    /// The head of the base. With `--land pr`, that is the remote's as of the last fetch.
    pub fn get_base_commit(&self) -> Result<Sha> {
        let base = self.base_name();
        let head = match self.remote().filter(|_| self.delivery.uses_pull_requests) {
            Some(remote) => remote.find_branch_head(base)?,
            None => self.repo().find_branch(base)?,
        };
        head.ok_or_else(|| {
            Error::config(format_args!("base branch {base} no longer exists"), "Pass another branch with --base")
        })
    }

    /// The head of the wave's branch if items land on one, and then the head of the base.
    pub fn list_landed_heads(&self) -> Result<Vec<Sha>> {
        let branch_head = self.branch.find_branch_head()?.filter(|_| !self.delivery.uses_pull_requests);
        Ok(branch_head.into_iter().chain([self.get_base_commit()?]).collect())
    }

    /// The commit that items build on.
    pub fn get_landed_tip(&self) -> Result<Sha> {
        Ok(self.list_landed_heads()?.swap_remove(0))
    }

    pub fn get_tree_id(&self, commit: &Sha) -> Result<Sha> {
        self.repo().open_objects()?.get_tree_id(commit)
    }
}
