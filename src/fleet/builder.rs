//! Builds a `ResolvedFleet` from the flags, `fleet.toml`, the token files and the installed CLIs.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};

use super::{
    agent_command::{AgentCommand, AgentSettings},
    provider_selection::{merge_agent_options, select_providers},
    resolved::ResolvedFleet,
};
use crate::{
    config::{
        find_user_directories,
        fleet::{AccountEntry, FLEET_FILE, FleetPaths, ProviderDefinition, ProviderEntry, token},
        matrix,
        options::{AgentOptions, FleetOptions},
    },
    model::{
        Error, Fleet, HealthState, Matrix, ModelApi, ModelEndpoint, Provider, ProviderAccount, Result, Variables,
        format_account_key,
    },
    util::http,
    vendor::{CredentialSource, EXEC, VENDORS},
};

/// The strength of a judge whose provider sets none.
const DEFAULT_STRENGTH: u32 = 50;

/// The paths of the user's `fleet.toml`, and of the one in the checkout at `root`.
pub fn locate_fleet_files(root: Option<&Path>) -> Result<FleetPaths> {
    let user = find_user_directories()?;
    Ok(FleetPaths {
        user: user.config_dir().join("gbfleet").join(FLEET_FILE),
        project: root.map(|root| root.join(FLEET_FILE)),
        home: user.home_dir().to_owned(),
        adapters: VENDORS.iter().filter(|vendor| vendor.program.is_some()).map(|vendor| vendor.name).collect(),
    })
}

/// Runs no program, so login states are unknown until `ResolvedFleet::probe_credentials`.
pub fn resolve_fleet(
    options: &FleetOptions,
    pass_env: &[String],
    root: Option<&Path>,
    variables: &Variables,
    now: Timestamp,
) -> Result<ResolvedFleet> {
    let paths = locate_fleet_files(root)?;
    let file = if options.no_fleet { None } else { paths.load_active_file()? };
    // The token of a provider that the project's file or a flag excludes is still a secret.
    let token_files = paths.list_token_files()?;
    let read_token = |path: &PathBuf| Some((token::read_token(path).ok()?, format!("the token in {}", path.display())));
    let rows = matrix::load_matrix(options.matrix.as_deref())?;
    let matrix = Matrix { rows, is_user_supplied: options.matrix.is_some(), ..Matrix::default() };
    let (entries, flagged_provider) = select_providers(options, file.as_ref(), &matrix, variables)?;
    let fleet = Fleet {
        flagged_provider,
        requested_tier: options.requested_tier,
        flagged_tiers: options.tiers.iter().cloned().collect(),
        matrix,
        persists_disabled: file.as_ref().is_some_and(|file| !file.is_auto_disable_off),
        routing: file.as_ref().map_or_default(|file| file.routing.clone()),
        ..Fleet::default()
    };
    let mut resolved = ResolvedFleet {
        file: file.as_ref().map(|file| file.path.clone()),
        secrets: token_files.iter().filter_map(read_token).collect(),
        passed_variables: pass_env.to_vec(),
        token_files,
        ..ResolvedFleet::without_agents(fleet)?
    };
    let accounts = file.map_or_default(|file| file.accounts);
    for entry in &entries {
        let is_flagged = resolved.fleet.flagged_provider.as_ref() == Some(&entry.name);
        let agent = merge_agent_options(entry, &options.agent, is_flagged);
        let command = AgentCommand::from_options(&agent, variables, &[pass_env, &entry.definition.pass_env].concat());
        // A provider that a flag names must be installed. Any other is only marked unusable.
        if is_flagged || options.tiers.iter().any(|(_, target)| target.provider == entry.name) {
            command.as_ref().map_err(Clone::clone)?;
        }
        let mut provider = build_provider(entry, &agent, command.as_ref().ok());
        provider.accounts = add_accounts(&mut resolved, entry, &command, &accounts, variables);
        resolved.fleet.providers.push(provider);
        resolved.passed_variables.extend(entry.definition.pass_env.iter().filter(|_| entry.is_enabled).cloned());
    }
    load_provider_health(&mut resolved, now)?;
    Ok(resolved)
}

/// The provider of `entry`, without accounts.
fn build_provider(entry: &ProviderEntry, agent: &AgentOptions, command: Option<&AgentCommand>) -> Provider {
    let url: Option<reqwest::Url> = entry.definition.url.as_ref().and_then(|url| url.parse().ok());
    // The second-level domain names the vendor, so `api.anthropic.com` has the same vendor as the claude CLI.
    let domain = url.as_ref().map(|url| url.domain().and_then(|host| host.rsplit('.').nth(1)).unwrap_or(&entry.name));
    let model_vendor = entry.definition.vendor.as_deref().or(domain).or(command.map(AgentCommand::get_model_vendor));
    Provider {
        name: entry.name.clone(),
        adapter: agent.adapter.clone().filter(|_| agent.command.is_empty()).unwrap_or(EXEC.name.into()),
        model_vendor: model_vendor.unwrap_or(&entry.name).to_owned(),
        is_api: url.is_some(),
        is_local: url.as_ref().is_some_and(http::is_loopback),
        is_enabled: entry.is_enabled,
        is_default: entry.is_default,
        model: agent.model.clone().or(entry.model.clone()),
        models: if agent.model.is_some() { BTreeMap::new() } else { entry.models.clone() },
        strength: entry.strength.unwrap_or(DEFAULT_STRENGTH),
        max_workers: entry.max_workers,
        accounts: Vec::new(),
    }
}

/// Adds each of `accounts` that `entry` can use, or its default credential if there is none.
fn add_accounts(
    resolved: &mut ResolvedFleet,
    entry: &ProviderEntry,
    command: &Result<AgentCommand>,
    accounts: &[AccountEntry],
    variables: &Variables,
) -> Vec<ProviderAccount> {
    let mut accounts = Vec::from_iter(accounts.iter().filter(|account| entry.can_use_account(account)).map(Some));
    accounts.extend(accounts.is_empty().then_some(None));
    let add = |account: Option<&AccountEntry>| {
        let name = account.map(|account| account.name.clone());
        let account_key = format_account_key(&entry.name, name.as_deref());
        let result = command.clone().and_then(|command| {
            let key = read_key(&entry.definition, account, variables)?;
            add_agent(resolved, entry, &account_key, command, key, variables)
        });
        let unusable_reason = result.as_ref().err().map(Error::to_string);
        resolved.account_errors.extend(result.as_ref().err().map(|error| (account_key, error.clone())));
        ProviderAccount { account: name, fingerprint: result.ok().flatten(), is_subscription: false, unusable_reason }
    };
    accounts.into_iter().map(add).collect()
}

/// The token of `account`, else the provider's `key_file` or `key_env`, with the name of that file or variable.
fn read_key(
    definition: &ProviderDefinition,
    account: Option<&AccountEntry>,
    variables: &Variables,
) -> Result<Option<(SecretString, String)>> {
    if let Some(path) = account.map(|account| &account.token_file).or(definition.key_file.as_ref()) {
        return Ok(Some((token::read_token(path)?, path.display().to_string())));
    }
    let Some(name) = &definition.key_env else { return Ok(None) };
    let key = variables.get(name).map(|key| key.trim()).filter(|key| !key.is_empty());
    // A name with lower-case letters is not quoted, because it may be a key that was pasted into `key_env`.
    let description = if name.contains(char::is_lowercase) { "the variable of its `key_env`" } else { name };
    let key = key.ok_or_else(|| Error::config(format_args!("{description} is not set"), "Export the key"))?;
    Ok(Some((key.into(), name.clone())))
}

/// Configures `command` with `key`, and stores it if `entry` is enabled. Returns the credential's fingerprint.
fn add_agent(
    resolved: &mut ResolvedFleet,
    entry: &ProviderEntry,
    account_key: &str,
    mut command: AgentCommand,
    key: Option<(SecretString, String)>,
    variables: &Variables,
) -> Result<Option<String>> {
    let (key, source) = key.unzip();
    resolved.secrets.extend(key.clone().map(|key| (key, format!("the token of {account_key}"))));
    let (key, vendor) = (key.as_ref().map(ExposeSecret::expose_secret), command.vendor);
    let (effort, max_turns, context_window) = (entry.effort.clone(), entry.turns, entry.window);
    command.settings = AgentSettings { effort, max_turns, context_window, ..command.settings };
    let mut credential = CredentialSource::Unknown;
    if let Some(url) = &entry.definition.url {
        let api = entry.definition.api.unwrap_or(ModelApi::OpenAi);
        command.endpoint = Some(ModelEndpoint { api, url: url.clone(), key: key.map(Into::into) });
        credential = source.map_or(CredentialSource::Provider(url.clone()), CredentialSource::ApiKey);
    } else if let Some((key, source)) = key.zip(source) {
        let variable = vendor.token_variable.ok_or_else(|| {
            Error::config(format!("the {} adapter does not accept an account token", vendor.name), "Remove the account")
        })?;
        credential = match (vendor.detect_credential)(&[(variable.into(), key.into())].into(), &|_| String::new()) {
            CredentialSource::Subscription(_) => CredentialSource::Subscription(source),
            _ => CredentialSource::ApiKey(source),
        };
        command = command.with_token(key);
    }
    let Fleet { flagged_tiers, matrix, .. } = &resolved.fleet;
    let tier_models = flagged_tiers.values().filter(|target| target.provider == entry.name).map(|target| &target.model);
    let row_models = matrix.rows.iter().filter(|row| row.harness == entry.name).map(|row| &row.model);
    let models = [&command.settings.model, &entry.model].into_iter().chain(tier_models).chain(row_models).flatten();
    let model = models.chain(entry.models.values()).next();
    vendor.check_model(model.map(String::as_str), command.endpoint.as_ref(), variables)?;
    let keys = key.map(str::to_owned).or_else(|| command.concatenate_api_keys(variables));
    resolved.agents.extend(entry.is_enabled.then(|| (account_key.to_owned(), (command, credential))));
    Ok(keys.map(|keys| token::compute_fingerprint(&keys)))
}

/// A stored limit applies only to the credential that hit it, so it is ignored if the fingerprint has changed.
fn load_provider_health(resolved: &mut ResolvedFleet, now: Timestamp) -> Result<()> {
    let (fleet, mut stored) = (&mut resolved.fleet, resolved.health_file.read_entries(now)?);
    for provider in fleet.providers.iter().filter(|provider| provider.is_enabled) {
        for account in &provider.accounts {
            let entry = stored.remove_entry(&format_account_key(&provider.name, account.account.as_deref()));
            fleet.health.extend(entry.filter(|(_, health)| match health.state {
                HealthState::Disabled { .. } => fleet.persists_disabled,
                _ => health.fingerprint == account.fingerprint,
            }));
        }
    }
    Ok(())
}
