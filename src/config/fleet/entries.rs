//! The parsed content of a `fleet.toml`.

use std::{collections::BTreeMap, path::PathBuf};

use crate::model::{ModelApi, RoutingRules, Tier};

/// How a provider is run and authenticated. Only the user's file may set these keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProviderDefinition {
    pub adapter: Option<String>,
    pub binary: Option<PathBuf>,
    pub command: Vec<String>,
    pub reports_usage: bool,
    pub pass_env: Vec<String>,
    pub api: Option<ModelApi>,
    pub url: Option<String>,
    pub key_env: Option<String>,
    pub key_file: Option<PathBuf>,
    pub vendor: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProviderEntry {
    pub name: String,
    pub definition: ProviderDefinition,
    pub is_enabled: bool,
    pub is_default: bool,
    pub model: Option<String>,
    pub models: BTreeMap<Tier, String>,
    pub strength: Option<u32>,
    pub max_workers: Option<usize>,
    /// If set, the only account that the provider may use.
    pub account: Option<String>,
    pub effort: Option<String>,
    pub turns: Option<u32>,
    pub window: Option<u64>,
}

impl ProviderEntry {
    pub fn with_name(name: &str) -> Self {
        Self { name: name.into(), is_enabled: true, is_default: true, ..Self::default() }
    }

    pub fn can_use_account(&self, account: &AccountEntry) -> bool {
        self.account.as_ref().map_or(account.provider == self.name, |pinned| *pinned == account.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountEntry {
    pub name: String,
    pub provider: String,
    pub token_file: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FleetFile {
    pub path: PathBuf,
    pub providers: Vec<ProviderEntry>,
    pub accounts: Vec<AccountEntry>,
    pub routing: RoutingRules,
    /// The file sets `auto_disable = false`.
    pub is_auto_disable_off: bool,
}
