//! The fleet that the core routes among, with the command and the credential of each account.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};

use super::agent_command::{AgentCommand, AgentSettings};
use crate::{
    config::provider_health::HealthFile,
    model::{
        Error, Fleet, HealthState, Matrix, ProviderSelection, Result, RoutingFilter, RoutingResolution, Step,
        Variables, format_account_key,
    },
    vendor::CredentialSource,
    wave::routing::{ProviderStatus, RoutingRequest, resolve_route},
};

#[derive(Clone, Debug)]
pub struct ResolvedFleet {
    pub(super) fleet: Fleet,
    /// The active `fleet.toml`.
    pub(super) file: Option<PathBuf>,
    pub(super) health_file: HealthFile,
    /// The usable accounts of enabled providers, by account key.
    pub(super) agents: BTreeMap<String, (AgentCommand, CredentialSource)>,
    /// Why each unusable account is unusable, by account key.
    pub(super) account_errors: BTreeMap<String, Error>,
    /// Each token or key, with a description of its source.
    pub(super) secrets: Vec<(SecretString, String)>,
    pub(super) token_files: Vec<PathBuf>,
    /// The variables that `--pass-env` or a provider's `pass_env` names.
    pub(super) passed_variables: Vec<String>,
}

impl ResolvedFleet {
    /// A fleet that can route, and has no agent to run.
    pub fn without_agents(fleet: Fleet) -> Result<Self> {
        Ok(Self {
            fleet,
            file: None,
            health_file: HealthFile::for_current_user()?,
            agents: BTreeMap::new(),
            account_errors: BTreeMap::new(),
            secrets: Vec::new(),
            token_files: Vec::new(),
            passed_variables: Vec::new(),
        })
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn matrix_mut(&mut self) -> &mut Matrix {
        &mut self.fleet.matrix
    }

    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    pub fn health_file(&self) -> &HealthFile {
        &self.health_file
    }

    pub fn token_files(&self) -> &[PathBuf] {
        &self.token_files
    }

    pub fn passed_variables(&self) -> &[String] {
        &self.passed_variables
    }

    /// The account key, the command and the credential of each usable account.
    pub fn list_agents(&self) -> impl Iterator<Item = (&str, &AgentCommand, &CredentialSource)> {
        self.agents.iter().map(|(account_key, (command, credential))| (&**account_key, command, credential))
    }

    /// The values to mask, each with a description of its source: tokens, keys and each CLI's stored login.
    pub fn list_secrets(&self, variables: &Variables) -> Vec<(String, String)> {
        let tokens = self.secrets.iter().map(|(secret, source)| (secret.expose_secret().to_owned(), source.clone()));
        let logins = self.agents.values().flat_map(|(AgentCommand { vendor, .. }, _)| {
            vendor.list_login_secrets(variables).into_iter().map(|token| (token, format!("{}'s login", vendor.name)))
        });
        tokens.chain(logins).collect()
    }

    /// The key of an account whose agent reports no token usage.
    pub fn find_unmetered_account(&self) -> Option<&str> {
        self.list_agents().find(|(_, command, _)| !command.reports_usage).map(|(account_key, ..)| account_key)
    }

    /// The command that runs `selection`, set to its model.
    pub fn get_agent_command(&self, selection: &ProviderSelection) -> Result<AgentCommand> {
        let agent = self.agents.get(&selection.format_account_key());
        let (command, _) = agent.ok_or_else(|| Error::internal(format_args!("{selection} has no agent command")))?;
        Ok(command.clone().with_settings(AgentSettings { model: selection.model.clone(), ..command.settings.clone() }))
    }

    /// The adapter name of `selection` in reports.
    pub fn get_agent_label<'a>(&'a self, selection: &'a ProviderSelection) -> &'a str {
        self.agents.get(&selection.format_account_key()).map_or(&selection.provider, |(command, _)| &command.label)
    }

    /// Runs the CLIs in parallel to detect their credentials, and removes those that are logged out.
    /// Rate-limited and disabled accounts are not probed.
    pub fn probe_credentials(&mut self, variables: &Variables) {
        let is_available = |account_key: &str| {
            self.fleet.health.get(account_key).is_none_or(|health| matches!(health.state, HealthState::Warned { .. }))
        };
        std::thread::scope(|scope| {
            for (account_key, (command, credential)) in &mut self.agents {
                if *credential == CredentialSource::Unknown && is_available(account_key) {
                    scope.spawn(|| *credential = command.probe_credential(variables));
                }
            }
        });
        for provider in &mut self.fleet.providers {
            for account in &mut provider.accounts {
                let account_key = format_account_key(&provider.name, account.account.as_deref());
                let agent = self.agents.get(&account_key);
                account.is_subscription = matches!(agent, Some((_, CredentialSource::Subscription(_))));
                if let Some((command, CredentialSource::LoggedOut)) = agent {
                    let message = format!("{} is not logged in", command.program.display());
                    let error = Error::config(message, command.vendor.login_hint);
                    account.unusable_reason = Some(error.to_string());
                    self.agents.remove(&account_key);
                    self.account_errors.insert(account_key, error);
                }
            }
        }
    }

    /// Routes `step` without regard to provider health.
    fn rank_providers(&self, step: Step, now: Timestamp) -> RoutingResolution {
        resolve_route(&self.fleet, &ProviderStatus::default(), &RoutingRequest::new(step), now)
    }

    /// Fails if no provider can build.
    pub fn require_builder(&self, now: Timestamp) -> Result<()> {
        let builders = self.rank_providers(Step::Build, now);
        let prefix = self.file.as_ref().map_or_default(|file| format!("{}: ", file.display()));
        let hint = "`gbfleet fleet list` shows the providers, and `gbfleet fleet enable NAME` enables one";
        match (builders.emptied_by, &self.fleet.providers[..]) {
            (None, _) => Ok(()),
            (_, providers) if providers.iter().all(|provider| !provider.is_enabled) => {
                Err(Error::config(format_args!("{prefix}no provider is enabled"), hint))
            }
            (Some(RoutingFilter::Installed), [provider])
                if provider.accounts.len() == 1
                    && let Some(error) = self.account_errors.values().next() =>
            {
                Err(Error::config(&error.message, error.hint.as_deref().unwrap_or(hint)))
            }
            _ => Err(Error::config(format_args!("{prefix}{}", builders.explain_empty_ranking()), hint)),
        }
    }

    /// Start-up notices that list the agents, their credentials and, if `is_review_enabled`, the judges.
    pub fn describe_providers(&self, is_review_enabled: bool, now: Timestamp) -> Vec<String> {
        let mut lines =
            Vec::from_iter(self.file.as_ref().map(|file| format!("the fleet is defined in {}", file.display())));
        let prefix = if self.agents.len() == 1 { "the worker is" } else { "the fleet has" };
        for (account_key, command, credential) in self.list_agents() {
            let program = command.program.display();
            lines.push(match self.fleet.health.get(account_key) {
                Some(health) => format!("{account_key} {}", health.describe_state(account_key)),
                None if command.vendor.program.is_some() => format!("{prefix} {account_key}: {credential}"),
                None if command.reports_usage => format!("{prefix} a command ({program})"),
                None => format!("{prefix} a command ({program}), which reports no token usage"),
            });
        }
        let judges = self.rank_providers(Step::Review, now);
        let is_pinned = self.fleet.routing.steps.contains_key(&Step::Review);
        let results =
            judges.filter_results.iter().filter(|result| is_pinned || result.filter != RoutingFilter::Enabled);
        lines.extend(results.flat_map(|result| &result.dropped).map(|(choice, reason)| format!("{choice} {reason}")));
        let names = Vec::from_iter(judges.ranking.iter().map(|choice| choice.selection.format_with_billing()));
        if is_review_enabled && names.is_empty() {
            lines.push("no judge is available, so finished builds will wait for review".into());
        } else if is_review_enabled && self.agents.len() > 1 {
            lines.push(format!("the judges are {}", names.join(", then ")));
        }
        lines
    }
}
