//! gbagent's flags.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, Parser, Subcommand, builder::TypedValueParser};

use crate::{
    config::units,
    model::{Error, ModelApi, Result},
};

/// A small coding agent for any OpenAI-compatible endpoint
#[derive(Debug, Parser)]
#[command(name = "gbagent", version, after_help = "Set GBAGENT_API_KEY if the endpoint requires an API key.")]
pub(super) struct GbagentCli {
    #[command(subcommand)]
    pub(super) command: GbagentCommand,
}

#[derive(Debug, Subcommand)]
pub(super) enum GbagentCommand {
    /// Run a task in a worktree, with tools
    Run(RunArguments),
    /// Answer the prompt on stdin with one request and no tools
    Ask(AskArguments),
    /// List the endpoint's models
    Models(EndpointOptions),
}

#[derive(Debug, Args)]
pub(super) struct EndpointOptions {
    /// The endpoint, such as http://localhost:11434/v1 [default: $GBAGENT_BASE_URL]
    #[arg(long, value_name = "URL")]
    pub(super) base_url: Option<String>,
    /// The endpoint's API format
    #[arg(long, default_value = "openai", value_parser = create_api_parser())]
    pub(super) api: ModelApi,
    /// Timeout for one model request
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = units::parse_duration)]
    pub(super) timeout: Duration,
}

fn create_api_parser() -> impl TypedValueParser<Value = ModelApi> {
    let names = clap::builder::PossibleValuesParser::new(["openai", "anthropic"]);
    names.map(|name| if name == "anthropic" { ModelApi::Anthropic } else { ModelApi::OpenAi })
}

#[derive(Debug, Args)]
pub(super) struct ModelOptions {
    /// The model; `gbagent models` lists them
    #[arg(long = "model", value_name = "MODEL", default_value = "", hide_default_value = true)]
    pub(super) name: String,
    /// Maximum tokens in a reply [default: the endpoint's own, or 8192 with `--api anthropic`]
    #[arg(long, value_name = "TOKENS", value_parser = units::parse_token_count)]
    pub(super) reply_tokens: Option<u64>,
}

impl ModelOptions {
    pub fn validate_name(&self) -> Result<&Self> {
        let create_error = || Error::config("--model is required", "`gbagent models` lists the endpoint's models");
        Some(self).filter(|model| !model.name.trim().is_empty()).ok_or_else(create_error)
    }
}

#[derive(Debug, Args)]
pub(super) struct AskArguments {
    #[command(flatten)]
    pub(super) model: ModelOptions,
    #[command(flatten)]
    pub(super) endpoint: EndpointOptions,
}

#[derive(Debug, Args)]
pub(super) struct RunArguments {
    /// The directory to work in
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(super) worktree: PathBuf,
    /// The prompt [default: stdin]
    #[arg(long, value_name = "FILE")]
    pub(super) instruction_file: Option<PathBuf>,
    #[command(flatten)]
    pub(super) model: ModelOptions,
    #[command(flatten)]
    pub(super) endpoint: EndpointOptions,
    /// Maximum number of model replies
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) turns: u32,
    /// Context window [default: 32k plus twice the prompt, reduced if the endpoint rejects it]
    #[arg(long, value_name = "TOKENS", value_parser = units::parse_token_count)]
    pub(super) window: Option<u64>,
    /// Stop before a turn whose prompt would take total usage above this limit
    #[arg(long, value_name = "TOKENS", value_parser = units::parse_token_count)]
    pub(super) max_tokens: Option<u64>,
    /// Timeout for one shell command
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = units::parse_duration)]
    pub(super) command_timeout: Duration,
    /// Disable the tools that edit files or run commands
    #[arg(long)]
    pub(super) read_only: bool,
    /// A JSON file with `mcpServers`; gbagent registers its seat on the one named graphban
    #[arg(long, value_name = "FILE")]
    pub(super) mcp_config: Option<PathBuf>,
    /// The Graphban item to work on
    #[arg(long, value_name = "ID")]
    pub(super) item: Option<String>,
    /// Act as this registered agent [default: register with the prompt's enrolment code]
    #[arg(long, value_name = "ID")]
    pub(super) agent_id: Option<String>,
    /// The branch to register with
    #[arg(long)]
    pub(super) branch: Option<String>,
    /// gbfleet has run the setup and manages the seat
    #[arg(long, hide = true)]
    pub(super) supervised: bool,
}

/// Reads `file`, or stdin if it is `None`.
pub(super) fn read_prompt(file: Option<&Path>) -> Result<String> {
    let source = file.map_or("stdin".into(), Path::to_string_lossy);
    let text = file.map_or_else(|| std::io::read_to_string(std::io::stdin()), std::fs::read_to_string);
    match text {
        Ok(text) if !text.trim().is_empty() => Ok(text),
        Ok(_) => Err(Error::config(format_args!("the prompt in {source} is empty"), "Write the task there")),
        Err(error) => {
            Err(Error::config(format_args!("cannot read {source}: {error}"), "Give the prompt as UTF-8 text"))
        }
    }
}
