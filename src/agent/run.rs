//! `gbagent run`: setup before the agent loop, and cleanup after it.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::{
    agent_loop::AgentLoop,
    args::{self, RunArguments},
    file_tools::FileTools,
    mcp_client::{self, McpClient},
    model_client::ModelClient,
    output::{AgentExitReason, AgentOutput},
    seat::StandaloneSeat,
    shell,
    tools::{GRAPHBAN_SERVER_NAME, ToolRegistry},
};
use crate::{
    config::gbagent,
    model::{Error, Result, Variables},
    util::text::truncate_middle,
};

const GUIDANCE_FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const SKILL_DIRECTORIES: [&str; 2] = [".agents/skills", ".claude/skills"];
const MAX_GUIDANCE_CHARACTERS: usize = 12_000;
const SETUP_TIMEOUT: Duration = Duration::from_secs(900);

pub(super) async fn run_job(
    options: RunArguments,
    variables: &Variables,
    output: &AgentOutput,
) -> Result<AgentExitReason> {
    shell::protect_process(options.supervised).map_err(Error::internal)?;
    let client = ModelClient::new(&options.endpoint, variables)?;
    options.model.validate_name()?;
    let files = FileTools::new(&options.worktree).ok_or_else(|| {
        Error::config(
            format_args!("{} is not a directory", options.worktree.display()),
            "Pass a directory to --worktree",
        )
    })?;
    let task = args::read_prompt(options.instruction_file.as_deref())?;
    // An invalid file does not stop a supervised job, whose task can be to fix it.
    let project = gbagent::load_gbagent_file(files.root())
        .or_else(|error| options.supervised.then(Default::default).ok_or(error))?;
    let servers = connect_mcp_servers(&options, output).await?;
    let stop_signal = listen_for_stop_signal()?;
    let seat = match servers.iter().find(|(name, _)| name == GRAPHBAN_SERVER_NAME && !options.supervised) {
        Some((_, server)) => match StandaloneSeat::register_seat(server, &options, &task).await? {
            None => return Ok(AgentExitReason::LeaseLost("another agent holds the item".into())),
            seat => seat,
        },
        None => None,
    };
    let tools = ToolRegistry::new(&options, &files, project.verify.as_deref(), &servers, seat.as_ref());
    let job = async {
        if let Some(setup) = project.setup.as_ref().filter(|_| !options.supervised && !options.read_only)
            && let Err(setup_output) = shell::run_script(setup, files.root(), SETUP_TIMEOUT).await
        {
            let message = format!("the setup in .gbagent.toml failed: {}", truncate_middle(&setup_output, 2000));
            return AgentExitReason::Misconfigured(message);
        }
        let mut system_prompt = include_str!("prompts/system.md").to_owned();
        system_prompt.extend(seat.as_ref().map(|seat| seat.format_instructions(options.item.as_deref())));
        // The author can edit the guidance files, so a judge must not receive them.
        if !options.read_only && variables.get("GBFLEET_STEP").is_none_or(|step| step != "review") {
            system_prompt += &output.secrets().mask_text(load_guidance(&files));
        }
        AgentLoop::new(&options, &client, &tools, output).run_turns(system_prompt, task).await
    };
    let lease_loss = async {
        match &seat {
            Some(seat) => seat.send_heartbeats().await,
            None => std::future::pending().await,
        }
    };
    let exit_reason = tokio::select! {
        exit_reason = job => exit_reason,
        reason = lease_loss => return Ok(AgentExitReason::LeaseLost(reason)),
        signal = stop_signal => AgentExitReason::Interrupted(signal),
    };
    let reason = output.secrets().mask_text(exit_reason.get_message());
    Ok(match &seat {
        Some(seat) => seat.release_held_item(exit_reason, &reason).await,
        None => exit_reason,
    })
}

/// A server that fails to connect is skipped, unless it is Graphban.
async fn connect_mcp_servers(options: &RunArguments, output: &AgentOutput) -> Result<Vec<(String, McpClient)>> {
    let mut servers = Vec::new();
    for (name, entry) in
        options.mcp_config.as_deref().map(mcp_client::read_server_entries).transpose()?.unwrap_or_default()
    {
        match McpClient::connect_server(&entry).await {
            Ok(server) => servers.push((name, server)),
            Err(reason) if name == GRAPHBAN_SERVER_NAME => {
                return Err(Error::config(
                    format_args!("cannot connect to the Graphban server: {reason}"),
                    "Check --mcp-config",
                ));
            }
            Err(reason) => output.write_trace(&format!("skipping MCP server {name}: {reason}")),
        }
    }
    Ok(servers)
}

/// Installs the handlers immediately. The future returns the signal's number.
fn listen_for_stop_signal() -> Result<impl Future<Output = u8>> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
    let [interrupt, terminate] = kinds.map(|kind| signal(kind).map_err(Error::internal));
    let (mut interrupt, mut terminate) = (interrupt?, terminate?);
    Ok(async move {
        let kind = tokio::select! { _ = interrupt.recv() => kinds[0], _ = terminate.recv() => kinds[1] };
        kind.as_raw_value() as u8
    })
}

fn load_guidance(files: &FileTools) -> String {
    let mut sections: Vec<String> = GUIDANCE_FILES.iter().flat_map(|name| files.read_text(name)).collect();
    // One file is often a symlink to the other.
    sections.dedup();
    let skills = SKILL_DIRECTORIES
        .iter()
        .flat_map(|directory| files.walk_files(directory))
        .flatten()
        .filter(|file| file.ends_with("SKILL.md"));
    sections
        .extend(skills.map(|file| format!("A skill, to read if it applies: {}", files.format_relative_path(&file))));
    let text: String = sections.join("\n").chars().take(MAX_GUIDANCE_CHARACTERS).collect();
    if text.is_empty() { text } else { format!("\n# The project's guidance\n\n{text}") }
}
