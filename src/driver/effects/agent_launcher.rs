//! Starts an agent's process in a prepared slot, with its command line, files and sandbox policy.

use std::{fs, path::Path, sync::Arc};

use serde_json::{Map, Value, json};

use super::{disable_instruction_files::disable_instruction_files, job_preparer::PreparedJob};
use crate::{
    child::{KeeperHandle, KeeperSpec},
    driver::{slot_runner::SlotRunner, slot_task::SlotTask, wave_repository::WaveRepository},
    fleet::AgentCommand,
    model::{Event, JobLaunch, JobRequest, OutputParser, PathContext, Result, Variables},
    repo::{Slot, SlotAssignment},
    sandbox::SandboxPolicy,
    vendor::{self, AgentInvocation, JobServers},
};

pub(in crate::driver) struct AgentLauncher {
    repository: Arc<WaveRepository>,
    slots: Arc<SlotRunner>,
    /// The supervisor's environment.
    variables: Variables,
    shared_mcp_servers: Map<String, Value>,
    base_source: &'static str,
}

impl AgentLauncher {
    pub fn new(
        repository: &Arc<WaveRepository>,
        slots: &Arc<SlotRunner>,
        variables: Variables,
        shared_mcp_servers: Map<String, Value>,
        base_source: &'static str,
    ) -> Self {
        Self {
            repository: Arc::clone(repository),
            slots: Arc::clone(slots),
            variables,
            shared_mcp_servers,
            base_source,
        }
    }

    pub(super) fn launch_agent(
        &self,
        task: &SlotTask,
        request: &JobRequest,
        agent: &AgentCommand,
        mut job: PreparedJob,
    ) -> Result<(KeeperHandle, SlotAssignment)> {
        let (slot, step) = (task.slot(), request.step.as_str());
        let assignment = self.slots.create_assignment(task, step, Some(request.job), job.start.clone());
        let state = agent.vendor().state.as_ref().filter(|_| !job.has_write_tools);
        let (file_names, copies) = (state.map_or_default(|state| state.instruction_files), &self.slots.config().copies);
        let prompt =
            disable_instruction_files(self.repository.repo(), slot, &job.commit, file_names, copies, job.prompt)?;
        job.prompt = self.repository.secrets().mask_text(prompt);
        let (spec, policy) = self.build_process(task, request, agent, &job, &assignment.job_directory)?;
        let base = (self.repository.base_name().to_owned(), self.repository.get_base_commit()?);
        let keeper = task.lease().start_keeper(&assignment, &spec, &job.prompt, &policy)?;
        let launch = JobLaunch {
            pid: keeper.pid().unwrap_or(0),
            adapter: agent.label().into(),
            worktree: slot.tree().to_owned(),
            job_directory: assignment.job_directory.clone(),
            branch: job.start.map(|start| start.branch().to_owned()),
            start: job.commit,
            base,
            base_source: self.base_source.into(),
            writes_debug_log: spec.command.iter().any(|argument| argument.ends_with("debug.log")),
            agent: job.relay_credential.map(|credential| credential.agent_id),
            wall_clock: spec.wall_clock,
        };
        task.events().send_event(Event::JobLaunched { job: request.job, launch });
        Ok((keeper, assignment))
    }

    /// A parser for the logs of a job whose keeper died, which also reads the CLI's state in `slot`.
    pub(super) fn create_output_parser(&self, vendor_name: &str, slot: &Slot) -> Option<Box<dyn OutputParser>> {
        let vendor = vendor::find_vendor(vendor_name)?;
        Some(vendor.create_parser_with_state(&self.variables, &slot.get_vendor_state_directory()))
    }

    fn write_mcp_config(&self, slot: &Slot, job: &PreparedJob) -> Result<JobServers> {
        // A job that only reads, and has no claim on a server, gets no MCP server that could have side effects.
        let has_shared_servers = job.start.is_some() || job.relay_credential.is_some();
        let mut entries = if has_shared_servers { self.shared_mcp_servers.clone() } else { Map::new() };
        entries.extend(job.relay_credential.iter().map(|it| ("graphban".to_owned(), it.to_mcp_server())));
        let file = slot.write_private_file("mcp.json", &json!({"mcpServers": entries}).to_string())?;
        Ok(JobServers { file, entries })
    }

    /// Writes the files that the agent's CLI reads, and returns its keeper's spec and its policy.
    fn build_process(
        &self,
        task: &SlotTask,
        request: &JobRequest,
        agent: &AgentCommand,
        job: &PreparedJob,
        job_directory: &Path,
    ) -> Result<(KeeperSpec, SandboxPolicy)> {
        let (slot, sandbox) = (task.slot(), self.slots.sandbox());
        let servers = self.write_mcp_config(slot, job)?;
        let prompt_file = slot.write_private_file("instructions.md", &job.prompt)?;
        let debug_log = agent.settings().debug.then(|| job_directory.join("debug.log"));
        let state_directory =
            agent.needs_private_state(sandbox.base_policy()).then(|| slot.get_vendor_state_directory());
        let invocation = AgentInvocation {
            has_write_tools: job.has_write_tools,
            is_confined: sandbox.base_policy().is_confined(),
            state_directory: state_directory.as_deref(),
            variables: Some(&self.variables),
            servers: (!servers.entries.is_empty()).then_some(&servers),
            worktree: Some(slot.tree()),
            prompt_file: Some(&prompt_file),
            debug_log: debug_log.as_deref(),
            ..agent.to_invocation()
        };
        let write_file = |path: &Path, text: &str| slot.write_private_file(path, text).map(drop);
        let (mut access, credential_sync) =
            agent.build_agent_environment(sandbox.base_policy(), &self.variables, &invocation, write_file)?;
        access.readable.push(slot.private_directory().to_owned());
        // A custom command may need to write even as a judge. A judge's edits are discarded.
        if job.has_write_tools || agent.vendor().program.is_none() {
            access.writable.push(slot.tree().to_owned());
        }
        if let Some(path) = &debug_log {
            fs::create_dir_all(job_directory).and_then(|()| fs::write(path, "")).with_path(path)?;
            access.writable.push(path.clone());
        }
        let process = task.to_process_context(request.step.as_str());
        let policy = sandbox.build_agent_policy(&process, access, job.relay_credential.is_some());
        let placeholders = [
            ("{seat_file}", servers.file.to_string_lossy().into_owned()),
            ("{instruction_file}", prompt_file.to_string_lossy().into_owned()),
            ("{worktree}", slot.tree().to_string_lossy().into_owned()),
            ("{branch}", job.start.as_ref().map_or_default(|start| start.branch().to_owned())),
        ];
        let spec = self.slots.create_keeper_spec(task, agent.build_command_line(&invocation, &placeholders), &policy);
        let spec = KeeperSpec {
            vendor: Some(agent.vendor().name.into()),
            token_limit: request.token_limit,
            wall_clock: agent.settings().wall_clock.unwrap_or(spec.wall_clock),
            silence_timeout: job.silence_timeout,
            credential_sync,
            ..spec
        };
        Ok((spec, policy))
    }
}
