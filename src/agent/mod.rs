//! gbagent: a small coding agent for a model API, and a single-request mode. `docs/gbagent.md` is its manual.
//!
//! It does not depend on waves. A supervisor reads only the records on its stdout.

mod agent_loop;
mod args;
mod conversation;
mod error_classification;
mod file_tools;
mod mcp_client;
mod model_client;
mod output;
mod run;
mod seat;
mod shell;
mod tool_call_parser;
mod tools;

use std::{ffi::OsString, process::ExitCode};

use clap::Parser;
use serde_json::json;

use self::{
    args::{AskArguments, EndpointOptions, GbagentCli, GbagentCommand},
    error_classification::create_context_error,
    model_client::ModelClient,
    output::{AgentExitReason, AgentOutput},
};
use crate::model::{Error, KEY_VARIABLE, Result, Secrets, Variables};

/// Takes the arguments that follow `vendor::AGENT_SUBCOMMAND`.
pub fn main(arguments: &[OsString], variables: &Variables) -> ExitCode {
    let cli = GbagentCli::parse_from(std::iter::once("gbagent".into()).chain(arguments.iter().cloned()));
    let api_key = variables.get(KEY_VARIABLE).map(|api_key| (api_key.trim().to_owned(), KEY_VARIABLE.to_owned()));
    let output = AgentOutput::new(Secrets::new(api_key));
    let command = async {
        match cli.command {
            GbagentCommand::Run(options) => run::run_job(options, variables, &output).await.map(Some),
            GbagentCommand::Ask(options) => answer_prompt(options, variables, &output).await.map(Some),
            GbagentCommand::Models(endpoint) => list_models(&endpoint, variables, &output).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::internal);
    let exit_reason = runtime.and_then(|runtime| runtime.block_on(command));
    let exit_reason = exit_reason.unwrap_or_else(|error| Some(AgentExitReason::Misconfigured(error.to_string())));
    exit_reason.map_or(ExitCode::SUCCESS, |exit_reason| output.report_exit(exit_reason).into())
}

/// Prints nothing before the reply, so that a supervisor's silence timeout detects an unresponsive model.
async fn answer_prompt(options: AskArguments, variables: &Variables, output: &AgentOutput) -> Result<AgentExitReason> {
    let client = ModelClient::new(&options.endpoint, variables)?;
    let model = options.model.validate_name()?;
    let messages = [
        json!({"role": "user", "content": format!("{}\n\n{}", args::read_prompt(None)?, include_str!("prompts/ask.md"))}),
    ];
    Ok(match client.request_answer(model, &messages, output).await {
        Ok(reply) if reply.is_truncated => {
            AgentExitReason::ProviderFailed(create_context_error("the reply was truncated at its token limit"))
        }
        Ok(reply) if reply.text.is_empty() => AgentExitReason::Stuck("the model's reply is empty".into()),
        Ok(reply) => AgentExitReason::Finished(reply.text),
        Err(error) => error.into(),
    })
}

async fn list_models(
    endpoint: &EndpointOptions,
    variables: &Variables,
    output: &AgentOutput,
) -> Result<Option<AgentExitReason>> {
    let names = ModelClient::new(endpoint, variables)?.list_models().await;
    Ok(names.map(|names| names.iter().for_each(|name| output.print_line(name))).err().map(Into::into))
}
