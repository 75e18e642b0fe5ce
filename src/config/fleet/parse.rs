//! Parses and validates the tables of a `fleet.toml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use super::{
    entries::{AccountEntry, FleetFile, ProviderDefinition, ProviderEntry},
    token,
};
use crate::{
    config::{
        name_validation::is_plain_name,
        toml_document::{TomlField, TomlFile},
    },
    model::{Error, ModelApi, Result, RouteTarget, RoutingRules, Step},
    util::text::find_closest_match,
};

const SELECTION_KEYS: &str = "enabled default model models strength max_workers account effort turns window";
const DEFINITION_KEYS: &str = "adapter binary command reports_usage pass_env api url key_env key_file vendor";

pub(super) struct FleetParser<'a> {
    user_path: &'a Path,
    home: &'a Path,
    adapters: &'a [&'a str],
    /// The user's fleet, if the file being parsed is a project's.
    user_fleet: Option<&'a FleetFile>,
}

/// Resolves `~/` against `home`, and any other relative `path` against the directory of `user_path`.
pub(super) fn expand_path(path: &str, user_path: &Path, home: &Path) -> PathBuf {
    path.strip_prefix("~/").map_or_else(|| user_path.parent().unwrap_or(home).join(path), |rest| home.join(rest))
}

impl<'a> FleetParser<'a> {
    pub fn new(
        user_path: &'a Path,
        home: &'a Path,
        adapters: &'a [&'a str],
        user_fleet: Option<&'a FleetFile>,
    ) -> Self {
        Self { user_path, home, adapters, user_fleet }
    }

    pub fn parse_file(&self, file: &TomlFile) -> Result<FleetFile> {
        let inherited = self.user_fleet.cloned().unwrap_or_default();
        let mut fleet =
            FleetFile { path: file.path().into(), providers: Vec::new(), routing: Default::default(), ..inherited };
        let mut fields = file.get_root().list_fields()?;
        // Providers refer to accounts, and routing rules refer to both.
        fields.sort_by_key(|field| ["accounts", "providers", "routing"].iter().position(|name| *name == field.name()));
        for field in fields {
            match field.name() {
                "accounts" | "auto_disable" if self.user_fleet.is_some() => {
                    return Err(self.build_user_only_error(&field));
                }
                "auto_disable" => fleet.is_auto_disable_off = !field.parse_bool()?,
                "accounts" => fleet.accounts = field.parse_each(|table| self.parse_account(table))?,
                "providers" => fleet.providers = field.parse_each(|table| self.parse_provider(table, &fleet))?,
                "routing" => fleet.routing = parse_routing(&field, &fleet)?,
                _ => return Err(field.build_unknown_key_error("providers accounts routing auto_disable")),
            }
        }
        Ok(fleet)
    }

    fn build_user_only_error(&self, field: &TomlField<'_>) -> Error {
        let message = format!("a project's file cannot set `{}`, since a commit can change it", field.name());
        field.build_error(message).with_hint(format!("Move it to {}", self.user_path.display()))
    }

    fn parse_token_path(&self, field: &TomlField<'_>) -> Result<PathBuf> {
        let text = field.parse_string()?;
        if token::resembles_token(&text) {
            let message = format!("`{}` must be a path, but its value looks like a token", field.name());
            return Err(field
                .build_error(message)
                .with_hint("Put the token in a file with mode 600, and write its path"));
        }
        Ok(expand_path(&text, self.user_path, self.home))
    }

    fn parse_account(&self, table: &TomlField<'_>) -> Result<AccountEntry> {
        let (mut provider, mut token_file) = ("claude".to_owned(), None);
        for field in table.list_fields()? {
            match field.name() {
                "provider" => provider = field.parse_string()?.to_lowercase(),
                "token_file" => token_file = Some(self.parse_token_path(&field)?),
                _ => return Err(field.build_unknown_key_error("provider token_file")),
            }
        }
        let token_file = token_file.ok_or_else(|| table.build_error("account has no `token_file`"))?;
        Ok(AccountEntry { name: parse_table_name(table)?, provider, token_file })
    }

    fn parse_provider(&self, table: &TomlField<'_>, fleet: &FleetFile) -> Result<ProviderEntry> {
        let mut entry = ProviderEntry::with_name(&parse_table_name(table)?);
        let user_entry =
            self.user_fleet.and_then(|fleet| fleet.providers.iter().find(|other| other.name == entry.name));
        if let Some(user_entry) = user_entry {
            (entry.definition, entry.account) = (user_entry.definition.clone(), user_entry.account.clone());
        }
        for field in table.list_fields()? {
            match field.name() {
                "enabled" => entry.is_enabled = field.parse_bool()?,
                "default" => entry.is_default = field.parse_bool()?,
                "model" => entry.model = Some(parse_argument_value(&field)?),
                "models" => {
                    for tier in field.list_fields()? {
                        entry.models.insert(tier.parse_key("cheap frontier")?, parse_argument_value(&tier)?);
                    }
                }
                "strength" => entry.strength = Some(field.parse_integer(0)?),
                "max_workers" => entry.max_workers = Some(field.parse_integer(1)?),
                "account" => {
                    let account = find_account(&field, &field.parse_string()?.to_lowercase(), fleet)?;
                    // Otherwise a commit could send one vendor's token to another vendor.
                    if self.user_fleet.is_some() && !entry.can_use_account(account) {
                        let error = field.build_error("a project's file can only select an account of this provider");
                        return Err(error.with_hint(format!("Assign the account in {}", self.user_path.display())));
                    }
                    entry.account = Some(account.name.clone());
                }
                "effort" => entry.effort = Some(parse_argument_value(&field)?),
                "turns" => entry.turns = Some(field.parse_integer(1)?),
                "window" => entry.window = Some(field.parse_integer(1)?),
                name if self.user_fleet.is_some() && DEFINITION_KEYS.split(' ').any(|key| key == name) => {
                    return Err(self.build_user_only_error(&field));
                }
                _ => self.parse_definition_field(&mut entry.definition, &field)?,
            }
        }
        if let Some(user_entry) = user_entry {
            entry.is_enabled &= user_entry.is_enabled;
            entry.max_workers = entry.max_workers.into_iter().chain(user_entry.max_workers).min();
        }
        // An API requires a model, so a project's file inherits the user's if it sets none.
        let needs_model = entry.definition.url.is_some() && entry.model.is_none() && entry.models.is_empty();
        if let Some(user_entry) = user_entry.filter(|_| needs_model) {
            (entry.model, entry.models) = (user_entry.model.clone(), user_entry.models.clone());
        }
        self.validate_provider(table, &entry).map(|()| entry)
    }

    fn parse_definition_field(&self, definition: &mut ProviderDefinition, field: &TomlField<'_>) -> Result<()> {
        let check_variable = |name: String| {
            let is_valid =
                (1..=64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            is_valid.then_some(name).ok_or_else(|| field.build_value_error("the name of a variable, and not its value"))
        };
        let expand = |path: &str| expand_path(path, self.user_path, self.home);
        match field.name() {
            "adapter" => definition.adapter = Some(field.parse_string()?.to_lowercase()),
            "binary" => {
                let text = field.parse_string()?;
                definition.binary = Some(if text.contains('/') { expand(&text) } else { text.into() })
            }
            "command" => {
                definition.command = field.parse_string_list()?;
                if let Some(program) = definition.command.first_mut().filter(|program| program.contains('/')) {
                    *program = expand(program).to_string_lossy().into();
                }
            }
            "reports_usage" => definition.reports_usage = field.parse_bool()?,
            "pass_env" => {
                definition.pass_env =
                    field.parse_string_list()?.into_iter().map(check_variable).collect::<Result<_>>()?
            }
            "api" => match &*field.parse_string()?.to_lowercase() {
                "openai" => definition.api = Some(ModelApi::OpenAi),
                "anthropic" => definition.api = Some(ModelApi::Anthropic),
                _ => return Err(field.build_value_error("openai or anthropic")),
            },
            "url" => {
                let is_allowed = |url: reqwest::Url| {
                    matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none()
                };
                let url = Some(field.parse_string()?).filter(|text| text.parse().is_ok_and(is_allowed));
                definition.url =
                    Some(url.ok_or_else(|| field.build_value_error("an http or https URL without credentials"))?);
            }
            "key_env" => definition.key_env = Some(check_variable(field.parse_string()?)?),
            "key_file" => definition.key_file = Some(self.parse_token_path(field)?),
            "vendor" => definition.vendor = Some(field.parse_string()?.to_lowercase()),
            _ => return Err(field.build_unknown_key_error(&format!("{SELECTION_KEYS} {DEFINITION_KEYS}"))),
        }
        Ok(())
    }

    fn validate_provider(&self, table: &TomlField<'_>, entry: &ProviderEntry) -> Result<()> {
        let ProviderDefinition { adapter, command, url, api, key_env, key_file, .. } = &entry.definition;
        let (name, is_api) = (&entry.name, url.is_some());
        let adapter = adapter.as_ref().filter(|_| command.is_empty()).unwrap_or(name);
        let build_error = |cause: &str| table.build_error(format!("provider {name} {cause}"));
        if is_api && !command.is_empty() {
            Err(build_error("has both a `url` and a `command`"))
        } else if !is_api && (api.is_some() || key_env.is_some() || key_file.is_some()) {
            Err(build_error("is an API with no `url`"))
        } else if is_api && entry.is_enabled && entry.model.is_none() && entry.models.is_empty() {
            Err(build_error("is an API with no `model`"))
        } else if is_api || !command.is_empty() || self.adapters.contains(&adapter.as_str()) {
            Ok(())
        } else {
            Err(build_error("is not a supported agent CLI").with_hint(
                match find_closest_match(adapter, self.adapters.iter().copied()) {
                    Some(closest) => format!("Did you mean {closest}?"),
                    None => format!("Set its `adapter`, `command` or `url` in {}", self.user_path.display()),
                },
            ))
        }
    }
}

fn parse_table_name(table: &TomlField<'_>) -> Result<String> {
    let hint = "Write up to 40 letters, digits, dashes and underscores";
    is_plain_name(table.name())
        .then(|| table.name().to_owned())
        .ok_or_else(|| table.build_error("invalid name").with_hint(hint))
}

fn parse_routing(table: &TomlField<'_>, fleet: &FleetFile) -> Result<RoutingRules> {
    let mut routing = RoutingRules::default();
    let mut set_step = |step: Step, field: &TomlField<'_>| match routing
        .steps
        .insert(step, parse_targets(field, fleet)?)
    {
        Some(_) => Err(field.build_error("`judges` and `steps.review` are the same setting").with_hint("Delete one")),
        None => Ok(()),
    };
    for field in table.list_fields()? {
        match field.name() {
            "judges" => set_step(Step::Review, &field)?,
            "steps" => {
                for step in field.list_fields()? {
                    set_step(step.parse_key("plan build review repair rule")?, &step)?;
                }
            }
            "kinds" => routing.kinds = parse_rules(&field, "qa docs code-small code-large", fleet)?,
            "tiers" => routing.tiers = parse_rules(&field, "cheap frontier", fleet)?,
            "accounts" => match &*field.parse_string()?.to_lowercase() {
                "first" => {}
                "round-robin" => routing.rotates_accounts = true,
                _ => return Err(field.build_value_error("first or round-robin")),
            },
            _ => return Err(field.build_unknown_key_error("judges steps kinds tiers accounts")),
        }
    }
    Ok(routing)
}

fn parse_rules<K: DeserializeOwned + Ord>(
    table: &TomlField<'_>,
    known_keys: &str,
    fleet: &FleetFile,
) -> Result<BTreeMap<K, Vec<RouteTarget>>> {
    table.parse_each(|rule| Ok((rule.parse_key(known_keys)?, parse_targets(rule, fleet)?)))
}

fn parse_targets(field: &TomlField<'_>, fleet: &FleetFile) -> Result<Vec<RouteTarget>> {
    let targets = Vec::from_iter(field.parse_string_list()?.iter().map(|text| RouteTarget::from_text(text)));
    let names = || fleet.providers.iter().map(|provider| provider.name.as_str());
    for (index, target) in targets.iter().enumerate() {
        if !names().any(|name| name == target.provider) {
            let hint = find_closest_match(&target.provider, names())
                .map_or("Add a table for it under [providers]".into(), |closest| format!("Did you mean {closest}?"));
            return Err(field.build_error(format!("provider {} is not in this file", target.provider)).with_hint(hint));
        }
        if targets[..index].contains(target) {
            return Err(field.build_error(format!("duplicate target {target}")));
        }
        if target.model.as_ref().is_some_and(|model| model.starts_with('-')) {
            return Err(field.build_value_error("a model name after the colon"));
        }
        target.account.iter().try_for_each(|name| find_account(field, name, fleet).map(drop))?;
    }
    Some(targets).filter(|targets| !targets.is_empty()).ok_or_else(|| field.build_value_error("at least one provider"))
}

/// The value becomes an argument of an agent CLI, so it must not parse as a flag.
fn parse_argument_value(field: &TomlField<'_>) -> Result<String> {
    Some(field.parse_string()?)
        .filter(|name| !name.is_empty() && !name.starts_with('-'))
        .ok_or_else(|| field.build_value_error("a name"))
}

fn find_account<'a>(field: &TomlField<'_>, name: &str, fleet: &'a FleetFile) -> Result<&'a AccountEntry> {
    let account = fleet.accounts.iter().find(|account| account.name == name);
    account.ok_or_else(|| field.build_error("unknown account").with_hint("Declare it with `gbfleet fleet account add`"))
}
