//! The program that runs an agent's jobs, with its arguments, environment and per-job settings.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::cli_detection::{find_executable, resolve_vendor};
use crate::{
    child,
    config::options::AgentOptions,
    model::{Error, ModelEndpoint, Result, Variables, is_secret_name},
    sandbox::SandboxPolicy,
    util::text::matches_any_pattern,
    vendor::{AGENT_SUBCOMMAND, AgentInvocation, CredentialSource, EXEC, Vendor},
};

/// Settings from flags, from `fleet.toml`, or from an MCP client's `spawn` call.
#[derive(Clone, Debug, Default)]
pub struct AgentSettings {
    pub model: Option<String>,
    pub fallback_model: Option<String>,
    pub effort: Option<String>,
    pub max_turns: Option<u32>,
    pub context_window: Option<u64>,
    pub debug: bool,
    /// Overrides `--child-wall-clock`.
    pub wall_clock: Option<Duration>,
}

#[derive(Clone)]
pub struct AgentCommand {
    pub(super) vendor: &'static Vendor,
    /// The adapter name in reports.
    pub(super) label: String,
    pub(super) reports_usage: bool,
    pub(super) program: PathBuf,
    /// Set if `program` is gbfleet itself, which runs its built-in agent under this subcommand.
    pub(super) subcommand: Option<&'static str>,
    pub(super) arguments: Vec<String>,
    pub(super) environment: SandboxPolicy,
    /// Whether `environment` contains an account's token.
    pub(super) has_token: bool,
    pub(super) endpoint: Option<ModelEndpoint>,
    pub(super) settings: AgentSettings,
}

impl AgentCommand {
    /// Locates the program of `options`. Its environment includes the variables named in `pass_env`.
    pub fn from_options(options: &AgentOptions, variables: &Variables, pass_env: &[String]) -> Result<Self> {
        let custom_program = options.command.first().map(String::as_str);
        let vendor = if custom_program.is_some() { EXEC } else { resolve_vendor(options, variables)? };
        let name = custom_program.or(vendor.program);
        let name =
            name.ok_or_else(|| Error::config("the exec adapter requires a command", "Put it last, after `--`"))?;
        let name = options.binary.as_deref().unwrap_or(Path::new(name));
        let subcommand = (vendor.is_built_in && options.binary.is_none()).then_some(AGENT_SUBCOMMAND);
        let program =
            if subcommand.is_some() { std::env::current_exe().ok() } else { find_executable(name, variables) };
        let program = program.ok_or_else(|| {
            let hint = match vendor.program {
                Some(_) => "Install it, or pass its path to --binary",
                None => "Check its path and its permissions",
            };
            Error::config(format_args!("{} is not an executable file, and not on PATH", name.display()), hint)
        })?;
        let allowed_variables = [(vendor.list_variables)(variables), pass_env.to_vec()].concat();
        Ok(Self {
            vendor,
            label: options.adapter.clone().filter(|_| custom_program.is_some()).unwrap_or_else(|| vendor.name.into()),
            reports_usage: vendor.reports_usage || (options.reports_usage && vendor.program.is_none()),
            program,
            subcommand,
            arguments: options.command.iter().skip(1).cloned().collect(),
            environment: SandboxPolicy::from_allowed_variables(variables, &allowed_variables),
            has_token: false,
            endpoint: None,
            settings: AgentSettings { model: options.model.clone(), debug: options.debug, ..AgentSettings::default() },
        })
    }

    pub fn with_settings(self, settings: AgentSettings) -> Self {
        Self { settings, ..self }
    }

    pub fn settings(&self) -> &AgentSettings {
        &self.settings
    }

    pub fn vendor(&self) -> &'static Vendor {
        self.vendor
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The fields of an invocation that are the same for all of this agent's jobs.
    pub fn to_invocation(&self) -> AgentInvocation<'_> {
        AgentInvocation {
            has_token: self.has_token,
            model: self.settings.model.as_deref(),
            fallback_model: self.settings.fallback_model.as_deref(),
            effort: self.settings.effort.as_deref(),
            turns: self.settings.max_turns,
            window: self.settings.context_window,
            endpoint: self.endpoint.as_ref(),
            ..AgentInvocation::default()
        }
    }

    /// Replaces each of `placeholders`, such as `{prompt}`, with its value in the arguments of `-- CMD`.
    pub fn build_command_line(&self, invocation: &AgentInvocation<'_>, placeholders: &[(&str, String)]) -> Vec<String> {
        // One pass, so that a value that looks like a placeholder is not replaced again.
        let substitute_chunk = |chunk: &str| {
            let replace = |(name, value): &(&str, String)| Some(format!("{}{value}", chunk.strip_suffix(name)?));
            placeholders.iter().find_map(replace).unwrap_or_else(|| chunk.to_owned())
        };
        let substitute = |argument: &String| argument.split_inclusive('}').map(substitute_chunk).collect();
        let program = [self.program.to_string_lossy().into_owned()].into_iter().chain(self.subcommand.map(Into::into));
        program.chain((self.vendor.build_arguments)(invocation)).chain(self.arguments.iter().map(substitute)).collect()
    }

    /// For a custom command, this is its label.
    pub(super) fn get_model_vendor(&self) -> &str {
        if self.vendor.program.is_some() { self.vendor.model_vendor } else { &self.label }
    }

    /// The API keys that the CLI gets from `variables`, concatenated for a fingerprint.
    pub(super) fn concatenate_api_keys(&self, variables: &Variables) -> Option<String> {
        let patterns = (self.vendor.list_variables)(variables);
        let is_api_key =
            |name: &&String| is_secret_name(name) && matches_any_pattern(name, patterns.iter().map(String::as_str));
        let keys: String = variables.keys().filter(is_api_key).map(|name| &*variables[name]).collect();
        Some(keys).filter(|keys| !keys.is_empty())
    }

    /// Runs the program with `arguments` outside a job, and returns its output.
    pub fn run_probe(&self, arguments: &[&str]) -> String {
        child::run_probe_command(&self.program, arguments, &self.environment)
    }

    /// Detects which credential the CLI would use. This can run the CLI.
    pub fn probe_credential(&self, variables: &Variables) -> CredentialSource {
        (self.vendor.detect_credential)(variables, &|arguments| self.run_probe(arguments))
    }
}

/// Omits the environment and the endpoint, which contain credentials.
impl fmt::Debug for AgentCommand {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { label, program, settings, .. } = self;
        formatter.debug_tuple("AgentCommand").field(label).field(program).field(settings).finish_non_exhaustive()
    }
}
