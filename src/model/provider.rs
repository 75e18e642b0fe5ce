//! Providers, their accounts and models, and the provider that is selected for a job.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Matrix, ProviderHealth, Step, Tier};

/// An item's category, inferred from its text and paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskKind {
    Qa,
    Docs,
    CodeSmall,
    CodeLarge,
}

/// The value of a routing rule: `provider[@account][:model]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteTarget {
    pub provider: String,
    pub account: Option<String>,
    pub model: Option<String>,
}

impl RouteTarget {
    /// Splits at the first colon, since a model name can contain more.
    pub fn from_text(text: &str) -> Self {
        let part = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let (account_key, model) = text.split_once(':').unwrap_or((text, ""));
        let account_key = account_key.to_lowercase();
        let (provider, account) = account_key.split_once('@').unwrap_or((&account_key, ""));
        Self { provider: provider.trim().to_owned(), account: part(account), model: part(model) }
    }
}

impl fmt::Display for RouteTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_account_key(&self.provider, self.account.as_deref()))?;
        self.model.iter().try_for_each(|model| write!(f, ":{model}"))
    }
}

/// `provider` or `provider@account`. Usage limits and provider errors are tracked by this key.
pub fn format_account_key(provider: &str, account: Option<&str>) -> String {
    account.map_or(provider.to_owned(), |account| format!("{provider}@{account}"))
}

/// One credential of a provider.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProviderAccount {
    /// `None` for the provider's own login or key.
    pub account: Option<String>,
    /// A digest that distinguishes one token or API key from another.
    pub fingerprint: Option<String>,
    pub is_subscription: bool,
    /// Why the account cannot run jobs on this machine.
    pub unusable_reason: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Provider {
    pub name: String,
    pub adapter: String,
    /// The company that makes its models.
    pub model_vendor: String,
    pub is_api: bool,
    pub is_local: bool,
    pub is_enabled: bool,
    /// It runs builds that no routing rule assigns.
    pub is_default: bool,
    pub model: Option<String>,
    pub models: BTreeMap<Tier, String>,
    pub strength: u32,
    pub max_workers: Option<usize>,
    /// Never empty.
    pub accounts: Vec<ProviderAccount>,
}

impl Provider {
    /// An enabled default provider that uses its CLI's own login.
    pub fn with_name(name: &str) -> Self {
        Self {
            name: name.into(),
            adapter: name.into(),
            model_vendor: name.into(),
            is_enabled: true,
            is_default: true,
            accounts: vec![ProviderAccount::default()],
            ..Self::default()
        }
    }

    pub fn get_tier_model(&self, tier: Tier) -> Option<&String> {
        self.models.get(&tier).or(self.model.as_ref()).or(self.models.values().next())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutingRules {
    /// A step with an entry here is routed only to its targets, in order.
    pub steps: BTreeMap<Step, Vec<RouteTarget>>,
    pub kinds: BTreeMap<TaskKind, Vec<RouteTarget>>,
    pub tiers: BTreeMap<Tier, Vec<RouteTarget>>,
    /// Select accounts round-robin. Otherwise the first usable account is selected.
    pub rotates_accounts: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fleet {
    /// In the order of `fleet.toml`.
    pub providers: Vec<Provider>,
    pub routing: RoutingRules,
    /// From `--tier`.
    pub flagged_tiers: BTreeMap<Tier, RouteTarget>,
    /// The provider that `--adapter` or `-- CMD` names.
    pub flagged_provider: Option<String>,
    /// From `--request`.
    pub requested_tier: Option<Tier>,
    pub matrix: Matrix,
    /// An account that a billing or authentication error disables stays disabled in later waves.
    pub persists_disabled: bool,
    /// By account key, as earlier waves stored it.
    pub health: BTreeMap<String, ProviderHealth>,
}

impl Fleet {
    pub fn new(providers: Vec<Provider>) -> Self {
        Self { providers, ..Self::default() }
    }

    pub fn find_provider(&self, name: &str) -> Option<&Provider> {
        self.providers.iter().find(|provider| provider.name == name)
    }
}

/// The provider, account and model of one job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ProviderSelection {
    pub provider: String,
    pub account: Option<String>,
    pub fingerprint: Option<String>,
    pub model: Option<String>,
    pub vendor: String,
    pub tier: Tier,
    pub subscription: bool,
}

impl ProviderSelection {
    pub fn format_with_billing(&self) -> String {
        format!("{self}{}", if self.subscription { " (it bills a subscription)" } else { "" })
    }

    pub fn format_account_key(&self) -> String {
        format_account_key(&self.provider, self.account.as_deref())
    }
}

impl fmt::Display for ProviderSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        RouteTarget { provider: self.provider.clone(), account: self.account.clone(), model: self.model.clone() }.fmt(f)
    }
}

/// The variables that pass a model endpoint to gbagent.
pub const URL_VARIABLE: &str = "GBAGENT_BASE_URL";
pub const KEY_VARIABLE: &str = "GBAGENT_API_KEY";

/// The wire format of a model's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelApi {
    OpenAi,
    Anthropic,
}

#[derive(Clone, Debug)]
pub struct ModelEndpoint {
    pub api: ModelApi,
    /// The base URL, in the form that the API's official clients use.
    pub url: String,
    pub key: Option<secrecy::SecretString>,
}
