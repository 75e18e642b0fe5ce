//! Claims items for jobs, reports their results to the item source, and enrols the seats that an MCP client adds.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use crate::{
    driver::wave_repository::WaveRepository,
    fleet::{AgentCommand, ResolvedFleet},
    model::{
        Error, Event, ItemId, NotStartedReason, ProviderSelection, RelayCredential, Result, SeatLine, ServerOutcome,
        Sha, Step,
    },
    source::{ClaimRequest, EnrolledAgent, ItemDetails, ItemSource, JobResult},
    util::mutex::lock_mutex,
};

/// An MCP client's request for one agent, on a seat that the client has minted.
pub(crate) struct SpawnRequest {
    pub enrolment_code: String,
    pub item: Option<ItemId>,
    pub agent_command: AgentCommand,
    pub selection: ProviderSelection,
    /// Receives the result of the enrolment. The job's progress is then in the journal.
    pub reply: oneshot::Sender<Result<EnrolledAgent>>,
}

pub(in crate::driver) struct SeatRegistry {
    repository: Arc<WaveRepository>,
    source: Arc<dyn ItemSource>,
    fleet: Arc<ResolvedFleet>,
    /// Maps an agent id to the provider that the MCP client chose for it.
    provider_overrides: Mutex<BTreeMap<String, (AgentCommand, ProviderSelection)>>,
}

impl SeatRegistry {
    pub fn new(repository: &Arc<WaveRepository>, source: &Arc<dyn ItemSource>, fleet: &Arc<ResolvedFleet>) -> Self {
        let (repository, source, fleet) = (Arc::clone(repository), Arc::clone(source), Arc::clone(fleet));
        Self { repository, source, fleet, provider_overrides: Mutex::default() }
    }

    pub fn create_claim_request<'a>(
        &'a self,
        selection: &'a ProviderSelection,
        step: Step,
        branch: &'a str,
        base_commit: &'a Sha,
    ) -> ClaimRequest<'a> {
        let adapter = self.fleet.get_agent_label(selection);
        ClaimRequest { step, worktree: None, branch, base_commit, adapter, selection }
    }

    /// Returns the job's access to the server, if the source has one.
    pub async fn claim_item(
        &self,
        details: &ItemDetails,
        worktree: &Path,
        request: ClaimRequest<'_>,
    ) -> Result<Option<RelayCredential>, NotStartedReason> {
        let Some(leases) = self.source.lease_service() else {
            return details.hold.clone().map_or(Ok(None), |hold| Err(NotStartedReason::Held(hold)));
        };
        let request = ClaimRequest { worktree: Some(worktree), ..request };
        leases.claim_item(&details.item, request).await?.map(Some).map_err(NotStartedReason::Held)
    }

    pub async fn report_job_result(&self, result: JobResult<'_>) -> Result<Option<ServerOutcome>> {
        let Some(leases) = self.source.lease_service() else { return Ok(None) };
        leases.report_job_result(result).await
    }

    pub fn find_provider_override(&self, agent_id: &str) -> Option<(AgentCommand, ProviderSelection)> {
        lock_mutex(&self.provider_overrides).get(agent_id).cloned()
    }

    /// Replies to `request`, and returns `Event::SeatAdded` if the server accepted its seat.
    pub async fn handle_spawn_request(&self, request: SpawnRequest) -> Option<Event> {
        let SpawnRequest { enrolment_code, item, agent_command, selection, reply } = request;
        let result = self.enrol_seat(SeatLine { line: 0, code: enrolment_code, item, role: None }, &selection).await;
        let event = result.as_ref().ok().map(|agent| {
            let mut overrides = lock_mutex(&self.provider_overrides);
            overrides.insert(agent.id.clone(), (agent_command, selection));
            Event::SeatAdded { agent: agent.id.clone(), item: agent.item_id.clone(), is_reviewer: agent.is_review_only }
        });
        // The client may have disconnected.
        let _ = reply.send(result);
        event
    }

    async fn enrol_seat(&self, seat: SeatLine, selection: &ProviderSelection) -> Result<EnrolledAgent> {
        let leases = self
            .source
            .lease_service()
            .ok_or_else(|| Error::config("enrolling a seat requires a server", "Pass --server"))?;
        let base_commit = self.repository.get_base_commit()?;
        let request = self.create_claim_request(selection, Step::Build, "", &base_commit);
        let result = leases.enrol_seat(&seat, &request).await?;
        result.map_err(|reason| Error::config(format_args!("the server refused the seat: {reason}"), "Mint a new seat"))
    }
}
