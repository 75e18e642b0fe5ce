//! Loads and edits the user's and the project's `fleet.toml`.

use std::path::{Path, PathBuf};

use toml_edit::DocumentMut;

use super::{
    entries::FleetFile,
    parse::{FleetParser, expand_path},
};
use crate::{
    config::{toml_document::TomlFile, toml_editing},
    model::{Error, Result},
};

/// The paths of both files, which need not exist.
#[derive(Clone, Debug)]
pub struct FleetPaths {
    pub user: PathBuf,
    pub project: Option<PathBuf>,
    pub home: PathBuf,
    /// The names of the agent CLIs that gbfleet has adapters for.
    pub adapters: Vec<&'static str>,
}

impl FleetPaths {
    /// The project's file if it exists, and otherwise the user's.
    pub fn get_active_path(&self) -> &Path {
        self.project.as_deref().filter(|project| project.exists()).unwrap_or(&self.user)
    }

    pub fn load_active_file(&self) -> Result<Option<FleetFile>> {
        TomlFile::read_file(self.get_active_path())?.map(|file| self.parse_file(&file)).transpose()
    }

    pub fn load_user_file(&self) -> Result<Option<FleetFile>> {
        TomlFile::read_file(&self.user)?.map(|file| self.parse_file(&file)).transpose()
    }

    /// The token and key files in the user's file. Fails if that file is malformed, since they could not be hidden.
    pub fn list_token_files(&self) -> Result<Vec<PathBuf>> {
        let explain = |error: Error| {
            let prefix = error.hint.as_ref().map_or_default(|hint| format!("{hint}. "));
            error.with_hint(format!("{prefix}Even with --no-fleet, the file is read to hide its token files"))
        };
        let FleetFile { providers, accounts, .. } = self.load_user_file().map_err(explain)?.unwrap_or_default();
        let keys = providers.into_iter().filter_map(|entry| entry.definition.key_file);
        Ok(keys.chain(accounts.into_iter().map(|account| account.token_file)).collect())
    }

    pub fn parse_file(&self, file: &TomlFile) -> Result<FleetFile> {
        let user_fleet = if file.path() == self.user { None } else { Some(self.load_user_file()?.unwrap_or_default()) };
        FleetParser::new(&self.user, &self.home, &self.adapters, user_fleet.as_ref()).parse_file(file)
    }

    /// Applies `edit` to the file at `path`, and writes the result only if it is a valid fleet.
    pub fn rewrite_file(
        &self,
        path: &Path,
        edit: impl FnOnce(Option<DocumentMut>) -> Result<DocumentMut>,
    ) -> Result<()> {
        TomlFile::rewrite_file(path, edit, |file| self.parse_file(file).map(drop))
    }

    /// Applies `edit` to the active file, which must have a table for `provider`.
    pub fn edit_provider(&self, provider: &str, edit: impl FnOnce(&mut DocumentMut)) -> Result<()> {
        let path = self.get_active_path();
        self.rewrite_file(path, |document| {
            let build_error =
                || Error::config(format_args!("{} does not exist", path.display()), "Run `gbfleet fleet init`");
            let mut document = document.ok_or_else(build_error)?;
            if !toml_editing::has_key(&document, &["providers", provider]) {
                let message = format_args!("{} has no provider {provider:?}", path.display());
                return Err(Error::config(message, "`gbfleet fleet list` lists the providers"));
            }
            edit(&mut document);
            Ok(document)
        })
    }

    /// Resolves `path` as a value in the user's file.
    pub fn expand_path(&self, path: &str) -> PathBuf {
        expand_path(path, &self.user, &self.home)
    }
}
