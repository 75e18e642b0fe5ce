//! `gbfleet fleet account`. Accounts are declared only in the user's `fleet.toml`; each token is in its own file.

use std::path::Path;

use clap::Subcommand;
use secrecy::ExposeSecret;

use crate::{
    cli::output::print_line,
    config::{
        fleet::{FleetPaths, ProviderEntry, token},
        name_validation::is_plain_name,
        toml_document::TomlFile,
        toml_editing::{has_key, remove_key, set_value},
    },
    model::{Error, PathContext, Result},
    vendor,
};

#[derive(Debug, Subcommand)]
pub(super) enum AccountCommand {
    /// Declare an account. Its provider then uses only declared accounts, never the CLI's own login
    Add {
        name: String,
        /// File with mode 600 that contains the token, such as the output of `claude setup-token`
        #[arg(long, value_name = "PATH", allow_hyphen_values = true)]
        token_file: String,
        /// Provider that uses the account
        #[arg(long, default_value = "claude")]
        provider: String,
    },
    /// List the accounts and their token fingerprints
    List,
    /// Remove an account. Its token file is not deleted
    Remove { name: String },
}

pub(super) fn run_account_command(paths: &FleetPaths, command: AccountCommand) -> Result<()> {
    match command {
        AccountCommand::Add { name, token_file, provider } => {
            add_account(paths, &name.to_lowercase(), &token_file, &provider.to_lowercase())
        }
        AccountCommand::Remove { name } => remove_account(paths, &name.to_lowercase()),
        AccountCommand::List => print_accounts(paths),
    }
}

fn print_accounts(paths: &FleetPaths) -> Result<()> {
    for account in paths.load_user_file()?.unwrap_or_default().accounts {
        let state = match token::read_token(&account.token_file) {
            Ok(token) => {
                format!("{}  {}", token::compute_fingerprint(token.expose_secret()), account.token_file.display())
            }
            Err(error) => error.to_string(),
        };
        print_line(&format!("{:<24} {state}", format!("{}@{}", account.provider, account.name)));
    }
    Ok(())
}

/// The errors do not quote `name` or `token_file`, because the user may have passed the token itself.
fn add_account(paths: &FleetPaths, name: &str, token_file: &str, provider: &str) -> Result<()> {
    if !is_plain_name(name) || token::resembles_token(name) {
        return Err(Error::config("invalid account name", "Use up to 40 letters, digits, dashes and underscores"));
    }
    let path = if token_file.starts_with("~/") { paths.expand_path(token_file) } else { token_file.into() };
    if token::resembles_token(token_file) || !path.exists() {
        let hint = "Put the token in a file with mode 600, and pass that file's path";
        return Err(Error::config("the value of --token-file is not the path of an existing file", hint));
    }
    let path = std::path::absolute(&path).with_path(Path::new("."))?;
    let fingerprint = token::compute_fingerprint(token::read_token(&path)?.expose_secret());
    paths.rewrite_file(&paths.user, |document| {
        let mut document = document.unwrap_or_default();
        if has_key(&document, &["accounts", name]) {
            return Err(Error::config(format_args!("the account {name} exists"), "Remove it first"));
        }
        if !has_key(&document, &["providers", provider]) {
            set_value(&mut document, &["providers", provider], "enabled", true);
        }
        set_value(&mut document, &["accounts", name], "provider", provider);
        set_value(&mut document, &["accounts", name], "token_file", &*path.to_string_lossy());
        // Parsed after the edit, because an existing routing rule may already name the account.
        let file = paths.parse_file(&TomlFile::parse_text(&paths.user, &document.to_string())?)?;
        if !file.providers.iter().any(|entry| entry.name == provider && accepts_token(entry)) {
            let message = format!("{provider} is not a provider that accepts a token");
            return Err(Error::config(message, "Pass another --provider"));
        }
        Ok(document)
    })?;
    print_line(&format!("added {provider}@{name}, with the fingerprint {fingerprint}"));
    Ok(())
}

fn accepts_token(ProviderEntry { name, definition, .. }: &ProviderEntry) -> bool {
    let vendor =
        vendor::find_vendor(definition.adapter.as_ref().unwrap_or(name)).filter(|_| definition.command.is_empty());
    definition.url.is_some() || vendor.is_some_and(|vendor| vendor.token_variable.is_some())
}

/// Disables a provider that loses its last account, so that it does not fall back to billing the CLI's own login.
fn remove_account(paths: &FleetPaths, name: &str) -> Result<()> {
    let mut disabled_providers = Vec::new();
    paths.rewrite_file(&paths.user, |document| {
        let (mut document, file) = (document.unwrap_or_default(), paths.load_user_file()?.unwrap_or_default());
        let account = file.accounts.iter().find(|account| account.name == name);
        let hint = "`gbfleet fleet account list` lists the accounts";
        let provider = &account.ok_or_else(|| Error::config("there is no such account", hint))?.provider;
        let is_last = file.accounts.iter().filter(|account| account.provider == *provider).count() == 1;
        remove_key(&mut document, &["accounts"], name);
        for entry in &file.providers {
            if entry.account.as_deref().map_or(is_last && entry.name == *provider, |pinned| pinned == name) {
                remove_key(&mut document, &["providers", &entry.name], "account");
                set_value(&mut document, &["providers", &entry.name], "enabled", false);
                disabled_providers.push(entry.name.clone());
            }
        }
        Ok(document)
    })?;
    print_line(&format!("removed the account {name}"));
    for provider in disabled_providers {
        print_line(&format!("disabled {provider}, which used it; `gbfleet fleet enable {provider}` enables it"));
    }
    Ok(())
}
