//! `gbfleet fleet init`: generates `fleet.toml`, or adds missing providers to it.

use std::path::Path;

use clap::Args;
use toml_edit::DocumentMut;

use super::{context::FleetCommandContext, inspect::print_providers};
use crate::{
    cli::output::print_line,
    config::{
        fleet::{FleetFile, FleetPaths},
        toml_editing::{has_key, set_value},
    },
    model::{Error, Result},
    util::user_file::{lock_directory, replace_file},
    vendor::CredentialSource,
};

const FLEET_FILE_HEADER: &str = "\
# The providers that gbfleet may use. A provider that is absent or disabled here is never used.
# `gbfleet fleet list` shows them, and `gbfleet fleet route ITEM` shows where an item is routed.
#
# [routing]
# judges = [\"codex\", \"claude:opus\"]
# tiers = { cheap = [\"claude:sonnet\"], frontier = [\"claude:opus\"] }
";

/// APIs with a conventional key variable: provider name, API format, URL and variable name.
const KNOWN_APIS: [[&str; 4]; 4] = [
    ["claude-api", "anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"],
    ["openai-api", "openai", "https://api.openai.com/v1", "OPENAI_API_KEY"],
    ["deepseek", "openai", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"],
    ["openrouter", "openai", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"],
];

#[derive(Debug, Args)]
pub(super) struct FleetInitArgs {
    /// Replace an existing file
    #[arg(long)]
    force: bool,
    /// Only add the missing providers, as disabled
    #[arg(long, conflicts_with_all = ["force", "accounts_only"])]
    merge: bool,
    /// Enable only the providers that have declared accounts
    #[arg(long)]
    accounts_only: bool,
    /// Write the project's fleet.toml [default: the active file]
    #[arg(long)]
    project: bool,
}

pub(super) fn run_init(context: &FleetCommandContext, arguments: &FleetInitArgs) -> Result<()> {
    let paths = &context.paths;
    let path = if arguments.project { paths.project.as_deref() } else { Some(paths.get_active_path()) };
    let path = path.ok_or_else(|| Error::config("--project requires a git repository", "Pass --repo DIR"))?;
    let is_user_file = path == paths.user;
    if path.exists() && !arguments.force && !arguments.merge {
        let hint = "Pass --merge to add to it, or --force to replace it";
        return Err(Error::config(format_args!("{} exists", path.display()), hint));
    }
    let user_file = match paths.load_user_file() {
        Err(_) if is_user_file && arguments.force => FleetFile::default(),
        result => result?.unwrap_or_default(),
    };
    if arguments.accounts_only && user_file.accounts.is_empty() {
        let hint = "Run `gbfleet fleet account add NAME --token-file PATH`";
        return Err(Error::config(format_args!("{} declares no account", paths.user.display()), hint));
    }
    let mut text = FLEET_FILE_HEADER.to_owned() + &render_providers(context, arguments, &user_file, is_user_file);
    text.extend(is_user_file.then(|| render_credentials(context, &user_file)));
    let generated: DocumentMut = text.parse().map_err(Error::internal)?;
    if arguments.merge {
        return merge_providers(paths, path, &generated);
    }
    let _lock = lock_directory(path.parent().unwrap_or(path))?;
    replace_file(&path.canonicalize().unwrap_or(path.into()), &generated.to_string())?;
    print_line(&format!("wrote {}", path.display()));
    print_providers(context)
}

/// Adds the providers of `generated` that the file at `path` lacks.
fn merge_providers(paths: &FleetPaths, path: &Path, generated: &DocumentMut) -> Result<()> {
    let mut added_names = Vec::new();
    paths.rewrite_file(path, |document| {
        let mut document = document.unwrap_or_default();
        for (name, table) in generated.get("providers").and_then(|item| item.as_table()).into_iter().flatten() {
            if !has_key(&document, &["providers", name]) {
                let values =
                    table.as_table().into_iter().flatten().filter_map(|(key, item)| Some((key, item.as_value()?)));
                values.for_each(|(key, value)| set_value(&mut document, &["providers", name], key, value.clone()));
                added_names.push(name);
            }
        }
        Ok(document)
    })?;
    for name in added_names {
        print_line(&format!("added {name}, disabled; `gbfleet fleet enable {name}` enables it"));
    }
    print_line(&format!("{} lists every detected provider", path.display()));
    Ok(())
}

/// One table per installed CLI and per provider with an account. A project's file also gets the user's providers.
fn render_providers(
    context: &FleetCommandContext,
    arguments: &FleetInitArgs,
    user_file: &FleetFile,
    is_user_file: bool,
) -> String {
    let mut names = Vec::from_iter(context.list_installed_clis());
    let inherited = if is_user_file { &[][..] } else { &user_file.providers };
    let account_providers = user_file.accounts.iter().map(|account| &*account.provider);
    for name in account_providers.chain(inherited.iter().map(|entry| &*entry.name)) {
        // In the user's file, which is being replaced, only a built-in adapter needs no definition.
        let is_defined = !is_user_file || context.paths.adapters.contains(&name);
        names.extend((is_defined && !names.contains(&name)).then_some(name));
    }
    let is_logged_in = |name| {
        let credential = context.find_cli(name).map(|cli| cli.probe_credential(&context.location.variables));
        credential.is_some_and(|credential| credential != CredentialSource::LoggedOut)
    };
    let render_provider = |name| {
        let has_account = user_file.accounts.iter().any(|account| account.provider == name);
        let is_enabled = match inherited.iter().find(|entry| entry.name == name) {
            _ if arguments.merge => false,
            _ if arguments.accounts_only => has_account,
            Some(entry) => entry.is_enabled,
            None => has_account || is_logged_in(name),
        };
        format!("\n[providers.{name}]\nenabled = {is_enabled}\n")
    };
    names.into_iter().map(render_provider).collect()
}

/// The APIs whose keys are exported, and the existing accounts. Only the user's file may declare these, so `--force` keeps them.
fn render_credentials(context: &FleetCommandContext, user_file: &FleetFile) -> String {
    let apis = KNOWN_APIS.iter().filter(|[.., variable]| context.location.variables.contains_key(*variable));
    let apis = apis.map(|[name, api, url, variable]| {
        format!(
            "\n[providers.{name}]\nenabled = false # first: gbfleet fleet set-model {name} MODEL\n\
             api = \"{api}\"\nurl = \"{url}\"\nkey_env = \"{variable}\"\n"
        )
    });
    let accounts = user_file.accounts.iter().map(|account| {
        let token_file = toml_edit::Value::from(&*account.token_file.to_string_lossy());
        let provider = toml_edit::Value::from(&account.provider);
        format!("\n[accounts.{}]\nprovider = {provider}\ntoken_file = {token_file}\n", account.name)
    });
    apis.chain(accounts).collect()
}
